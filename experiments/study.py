"""What the experiments share: options, trained networks, saved steps and figures."""

import hashlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from flax import nnx
from matplotlib.figure import Figure

import jaxrobust as jrb

THREAT = jrb.Linf(0.1)

# Network options and training options.
VARIANTS = {
    "plain": ({}, {}),
    "dropout": ({"dropout": 0.2}, {}),
    "decay 1e-6": ({}, {"weight_decay": 1e-6}),
    "decay 1e-8": ({}, {"weight_decay": 1e-8}),
}
EPOCHS = {"fc": 10, "cnn": 3}
ROBUST_EPOCHS = {"fc": 12, "cnn": 3}


@dataclass(frozen=True)
class Study:
    """Run again with the same options to resume."""

    mode: Literal["quick", "full"] = "quick"
    """Quick only checks that the script runs; its figures mean little."""
    data: str = "mnist-sample"
    """A folder of MNIST's IDX files, for the full mode."""
    zoo: Path | None = None
    """A folder of published networks, as for benchmarks/zoo.py, for the scripts that use them."""
    out: Path = Path("runs")
    """Results go into a folder under this one, named after the mode."""

    def pick(self, quick, full):
        return quick if self.mode == "quick" else full

    @cached_property
    def train_set(self):
        return tuple(a[: self.pick(1024, None)] for a in jrb.load_data(self.data, "train"))

    @cached_property
    def test_set(self):
        return tuple(a[: self.pick(64, None)] for a in jrb.load_data(self.data, "test"))

    @cached_property
    def folder(self) -> Path:
        digest = hashlib.sha256()
        for array in (*self.train_set, *self.test_set):
            digest.update(array)
        folder = self.out / self.mode
        folder.mkdir(parents=True, exist_ok=True)
        stamp = folder / "data.sha256"
        if not stamp.exists():
            _write(stamp, digest.hexdigest())
        if stamp.read_text() != digest.hexdigest():
            raise jrb.InputError(f"{folder} holds results for other data: choose another --out")
        return folder

    def seeds(self, architecture: str) -> range:
        return range(self.pick(1, 3 if architecture == "fc" else 1))

    def train(self, name: str, net, objective=None, *, epochs: int, data=None, **options):
        """Train once: a later call loads the checkpoint, or resumes from it."""
        path = self.folder / "models" / f"{name.replace(' ', '-')}.safetensors"
        x, y = data or self.train_set
        epochs = self.pick(1, epochs)
        return jrb.train(
            net, x, y, objective, epochs=epochs, checkpoint=path, resume=True, **options
        )

    def network(self, architecture: str, variant: str = "plain", seed: int = 0):
        """One of the study's networks. "robust" retrains the plain one with PGD."""
        name = f"{architecture} {variant} {seed}"
        if variant == "robust":
            plain, objective = (
                self.network(architecture, seed=seed),
                jrb.training.SaddlePoint(THREAT),
            )
            epochs = ROBUST_EPOCHS[architecture]
            return self.train(name, plain, objective, epochs=epochs, ramp_epochs=1, seed=seed)
        net_options, options = VARIANTS[variant]
        net = jrb.nets.ARCHITECTURES[architecture](rngs=nnx.Rngs(seed), **net_options)
        return self.train(name, net, epochs=EPOCHS[architecture], seed=seed, **options)

    def step(self, name: str, compute: Callable[..., object], *args):
        """`compute(*args)` as JSON values, computed once."""
        path = self.folder / "steps" / f"{name.replace(' ', '-')}.json"
        if not path.exists():
            print(name, file=sys.stderr, flush=True)
            _write(path, _to_json(compute(*args)))
        return json.loads(path.read_text())

    def save(self, name: str, results: object, figure: Figure | None = None) -> None:
        _write(self.folder / f"{name}.json", _to_json(results))
        if figure is not None:
            figure.savefig(self.folder / f"{name}.png", dpi=110)
        print(f"wrote {self.folder / name}.*")


def run(experiment: Callable[[Study], object]) -> None:
    try:
        experiment(tyro.cli(Study, description=sys.modules["__main__"].__doc__))
    except jrb.JaxRobustError as error:
        sys.exit(f"error: {error}")


def spread(values) -> dict[str, float]:
    return {"mean": np.mean(values), "min": np.min(values), "max": np.max(values)}


def _to_json(value: object) -> str:
    """NaN and infinity, which JSON lacks, become null."""
    plain = json.loads(
        json.dumps(value, default=lambda a: a.tolist()), parse_constant=lambda _: None
    )
    return json.dumps(plain, indent=1)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    partial.replace(path)
