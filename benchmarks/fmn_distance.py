"""FMN's median distance beside adv-lib's, on a checkpoint of FC, at the same number of steps."""

import sys
from unittest.mock import MagicMock

import numpy as np
from peers import to_tensors, to_torch

import jaxrobust as jrb

# adv-lib imports these for features that FMN does not use.
sys.modules.update(torchvision=MagicMock(), visdom=MagicMock())
from adv_lib.attacks import fmn  # noqa: E402

net = jrb.load_net(sys.argv[1])
x, y = (part[:500] for part in jrb.load_data("mnist-sample"))
module, (images, labels) = to_torch(net), to_tensors(x, y)


def peer_median(order, steps, step_size):
    found = fmn(module, images.contiguous(), labels, order, steps=steps, α_init=step_size).detach()
    distance = (found - images).flatten(1).norm(order, dim=1)
    # Its examples lie on the boundary to within rounding, so give them the benefit of the doubt.
    success = np.asarray(jrb.losses.margin(module(found).numpy(), y)) > -1e-3
    return np.median(np.where(success, distance, np.inf))


for steps in map(int, sys.argv[2:] or [100]):
    for threat in jrb.Linf(), jrb.L2(), jrb.L1():
        ours = np.median(jrb.run_attack(net, x, y, threat, jrb.attacks.FMN(steps)).distance)
        peer = min(peer_median(threat.order, steps, step_size) for step_size in (1, 10))
        name = type(threat).__name__
        print(f"{name:5}{steps:5} steps: {ours:.4f} against {peer:.4f}, ratio {ours / peer:.3f}")
