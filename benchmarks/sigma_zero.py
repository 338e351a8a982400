"""SigmaZero beside adv-lib's, at the same steps. Ours runs twice, to show its compilation."""

import sys
import time
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
import tyro
from networks import images_for
from torch_nets import to_tensors
from torch_onnx import FromOnnx

import jaxrobust as jrb

# adv-lib imports these for features that sigma-zero does not use.
sys.modules.update(torchvision=MagicMock(), visdom=MagicMock())
from adv_lib.attacks import sigma_zero  # noqa: E402


def peer(module, x, y, steps, size):
    images, labels = to_tensors(x, y, torch.contiguous_format)
    batches = zip(images.split(size), labels.split(size), strict=True)
    found = torch.cat([sigma_zero(module, *batch, steps) for batch in batches])
    return np.where(module(found).argmax(1) != labels, (found != images).flatten(1).sum(1), np.inf)


def timed(fn, *arguments):
    start = time.perf_counter()
    return fn(*arguments), time.perf_counter() - start


def ours(model, x, y, steps):
    return jrb.run_attack(model, x, y, jrb.L0(), jrb.attacks.SigmaZero(steps)).distance


def main(
    folder: tyro.conf.Positional[Path],
    networks: tuple[str, ...] = ("mnist_trades", "cifar_resnet20"),
    steps: tuple[int, ...] = (100, 1000),
    images: int = 64,
):
    """Print a row for each network and number of steps. The peer gets its fastest batch size."""
    for name in networks:
        path, (x, y) = folder / "zoo" / f"{name}.onnx", images_for(name, folder)
        x, y, model, module = x[:images], y[:images], jrb.load_model(path), FromOnnx(path)
        size = min((16, 32, 64), key=lambda size: timed(peer, module, x, y, 8, size)[1])
        for count in steps:
            (own, first), (_, again) = (timed(ours, model, x, y, count) for _ in range(2))
            theirs, seconds = timed(peer, module, x, y, count, size)
            cells = [f"{of(own):.1f} / {of(theirs):.1f}" for of in (np.median, np.mean)]
            cells += [f"{first:.1f}", f"{again:.1f}", f"{seconds:.1f}"]
            print(f"| `{name}` | {count} | {' | '.join(cells)} |", flush=True)


tyro.cli(main)
