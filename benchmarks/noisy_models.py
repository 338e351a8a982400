"""`audit` beside AutoAttack's rand version, on networks of the zoo with Gaussian input noise.

The peer calls an example broken after one wrong draw. So its examples are also judged as ours are:
broken if the model is wrong in more than half of many fresh draws.
"""

import time
from pathlib import Path

import jax
import numpy as np
import torch
import tyro
from networks import NETWORKS, images_for
from pyautoattack import AutoAttack
from torch_nets import to_tensors
from torch_onnx import FromOnnx

import jaxrobust as jrb

SIGMAS = {"mnist_mlp_5x100": 0.1, "cifar_cnn_a_mix": 0.05, "mnist_cnn_a_adv": 0.05}


class Noisy(FromOnnx):
    def forward(self, x):
        return super().forward(x + self.sigma * torch.randn_like(x))


def peer(path, x, y, eps, sigma):
    module, (images, labels) = Noisy(path), to_tensors(x, y, torch.contiguous_format)
    module.sigma = sigma
    attack = AutoAttack(module, norm="Linf", eps=eps, seed=0, version="rand")
    found, predicted = attack.run_standard_evaluation(images, labels, batch_size=100)
    return found.permute(0, 2, 3, 1).numpy(), int((predicted == labels).sum())


def measure(folder, name, images):
    path, (x, y) = folder / "zoo" / f"{name}.onnx", images_for(name, folder)
    x, y, eps, sigma = x[:images], y[:images], NETWORKS[name].eps["Linf"], SIGMAS[name]
    plain = jrb.load_model(path)
    model = jrb.randomized(lambda key, x: plain(x + sigma * jax.random.normal(key, x.shape)))
    start = time.perf_counter()
    ours = jrb.audit(model, x, y, jrb.Linf(eps)).undecided.sum()
    middle = time.perf_counter()
    found, own_count = peer(path, x, y, eps, sigma)
    end = time.perf_counter()
    right = np.minimum(*(jrb.predict(model, a)[np.arange(len(y)), y] for a in (x, found)))
    cells = sigma, ours, f"{middle - start:.0f}", (right >= 0.5).sum(), own_count
    print(f"| `{name}` | {' | '.join(map(str, cells))} | {end - middle:.0f} |", flush=True)


def main(
    folder: tyro.conf.Positional[Path], networks: tuple[str, ...] = tuple(SIGMAS), images: int = 100
):
    """Print sigma; our survivors and seconds; the peer's as judged, as it counts, and seconds."""
    for name in networks:
        measure(folder, name, images)


tyro.cli(main)
