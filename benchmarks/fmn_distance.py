"""FMN's median distance beside adv-lib's, on a checkpoint of FC, at the same number of steps."""

import itertools
import sys
from unittest.mock import MagicMock

import numpy as np
import torch
from torch_nets import from_checkpoint, to_tensors

import jaxrobust as jrb

# adv-lib imports these for features that FMN does not use.
sys.modules.update(torchvision=MagicMock(), visdom=MagicMock())
from adv_lib.attacks import fmn  # noqa: E402

net = jrb.load_net(sys.argv[1])
x, y = (part[:500] for part in jrb.load_data("mnist-sample"))
module, (images, labels) = from_checkpoint(sys.argv[1]), to_tensors(x, y)


# From the clean input adv-lib aims exactly at the linearised boundary. The box cuts steps short,
# so it often never crosses. Its remedy is to start from an image that is seen as another class.
seen_as_other = module(images).argmax(1) != labels[:, None]
apart = torch.cdist(images.flatten(1), images.flatten(1)).where(seen_as_other, torch.inf)
STARTS = None, images[apart.argmin(1)].contiguous()


def peer_distances(order, steps, step_size, start):
    options = {"steps": steps, "α_init": step_size, "starting_points": start}  # noqa: RUF001
    found = fmn(module, images.contiguous(), labels, order, **options).detach()
    distance = (found - images).flatten(1).norm(order, dim=1)
    # Its examples lie on the boundary to within rounding, so give them the benefit of the doubt.
    success = np.asarray(jrb.losses.margin(module(found).numpy(), y)) > -1e-3
    return np.where(success, distance, np.inf)


for steps in map(int, sys.argv[2:] or [100]):
    for threat in jrb.Linf(), jrb.L2(), jrb.L1():
        ours = jrb.run_attack(net, x, y, threat, jrb.attacks.FMN(steps)).distance
        settings = itertools.product((1, 5, 10), STARTS)
        peer = np.min([peer_distances(threat.order, steps, *s) for s in settings], axis=0)
        both = np.isfinite(ours) & np.isfinite(peer)
        print(
            f"{type(threat).__name__:5}{steps:5} steps: "
            f"median {np.median(ours):.4f} against {np.median(peer):.4f}, "
            f"failures {np.isinf(ours).sum()} against {np.isinf(peer).sum()}, "
            f"ratio where both succeed {np.median(ours[both]) / np.median(peer[both]):.3f}"
        )
