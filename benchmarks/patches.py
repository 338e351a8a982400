"""A 5x5 patch on ResNet-20, beside ART's AdversarialPatchPyTorch with at least as much time.

Patches are fitted to 100 images. Our times include compilation.
"""

import time
from pathlib import Path

import jax
import numpy as np
import torch
import tyro
from art.attacks.evasion import AdversarialPatchPyTorch
from art.estimators.classification import PyTorchClassifier
from torch_onnx import FromOnnx

import jaxrobust as jrb

SIDE, PLACINGS = 5, 10
torch.set_flush_denormal(True)


def peer_patch(path, x, y, seconds, learning_rate, optimizer):
    """Upright and square, at one scale, which is the case that is measured."""
    torch.manual_seed(0)
    model = PyTorchClassifier(
        FromOnnx(path), torch.nn.CrossEntropyLoss(), (3, 32, 32), 10, clip_values=(0, 1)
    )
    # At its full size the patch is not resampled twice. It is pasted at 5/32 of that.
    attack = AdversarialPatchPyTorch(
        model,
        rotation_max=0,
        scale_min=SIDE / 32,
        scale_max=SIDE / 32,
        learning_rate=learning_rate,
        max_iter=1,
        batch_size=32,
        patch_shape=(3, 32, 32),
        patch_type="square",
        optimizer=optimizer,
        targeted=False,
        verbose=False,
    )
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        attack.generate(channels_first(x), np.eye(10, dtype=np.float32)[y])
    return lambda x: np.moveaxis(attack.apply_patch(channels_first(x), SIDE / 32), 1, -1)


def channels_first(x):
    return np.ascontiguousarray(np.moveaxis(x, -1, 1))


def fooled(model, stick, x, y):
    """The share of correctly classified images, at a random place and at the best of several."""
    correct = jrb.predict(model, x).argmax(axis=1) == y
    x, y = np.tile(x[correct], (PLACINGS, 1, 1, 1)), y[correct]
    wrong = jrb.predict(model, stick(x)).argmax(axis=1).reshape(PLACINGS, -1) != y
    return f"{wrong.mean():.1%} | {wrong.any(axis=0).mean():.1%}"


def main(folder: tyro.conf.Positional[Path]):
    """Print the table."""

    path = folder / "zoo" / "cifar_resnet20.onnx"
    model, (x, y) = jrb.load_model(path), jrb.load_data(folder / "zoo" / "cifar200.npz")
    seen, unseen = (x[100:], y[100:]), (x[:100], y[:100])
    start = time.perf_counter()
    patch = jrb.fit_patch(model, *seen, jrb.Patch(SIDE))
    seconds = time.perf_counter() - start

    def stick(x):
        return jax.vmap(patch)(jax.random.split(jax.random.key(0), len(x)), x)

    def show(name, stick):
        print(f"| {name} | {fooled(model, stick, *seen)} | {fooled(model, stick, *unseen)} |")

    show(f"`fit_patch`, {seconds:.0f} s", stick)
    for setting in [(0.03, "Adam"), (0.2, "Adam"), (5.0, "Adam"), (0.02, "pgd")]:
        show(f"ART, {setting}", peer_patch(path, *seen, seconds, *setting))
    start = time.perf_counter()
    result = jrb.run_attack(model, *unseen, jrb.Patch(SIDE))
    correct = result.distance > 0
    print(
        f"A patch for each image fools {result.success[correct].sum()} of {correct.sum()}, "
        f"in {time.perf_counter() - start:.0f} s"
    )


tyro.cli(main)
