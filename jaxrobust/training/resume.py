"""Saving a run, and taking it up again only if it is the same run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrobust.core.rows import fingerprint
from jaxrobust.errors import InputError, refusing
from jaxrobust.runtime import checkpoints
from jaxrobust.threats import Threat
from jaxrobust.training.step import TrainState


def flatten_settings(name: str, value: Any) -> dict[str, Any]:
    """Flat JSON values by dotted name, so that a difference can be named."""
    if isinstance(value, Threat):
        arrays, settings = value.fields()
        value = {"norm": type(value).__name__, **arrays, **settings}
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = {"type": type(value).__name__, **fields}
    if isinstance(value, dict):
        parts = (flatten_settings(f"{name}.{key}".lstrip("."), v) for key, v in value.items())
        return {key: setting for part in parts for key, setting in part.items()}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = str(value) if value.ndim == 0 else fingerprint(value)
    return {name: json.loads(json.dumps(value, default=_name_of))}


class RunFile:
    """The checkpoint of the run that these settings and this starting network describe."""

    def __init__(
        self, path: Path, start: nnx.Module, settings: dict[str, Any], *, overwrite: bool
    ) -> None:
        self.path, self.overwrite = path, overwrite
        self.saved_step: int | None = None
        self.start, self.settings = checkpoints.weights_of(start), flatten_settings("", settings)
        self.sketch = _sketch(self.start)

    def save(self, state: TrainState) -> None:
        run = {"step": int(state.step), "settings": self.settings, "start": self.sketch}
        overwrite = self.overwrite or self.saved_step is not None
        checkpoints.write(self.path, state.net, state.optimizer_state, run, overwrite=overwrite)
        self.saved_step = int(state.step)

    def resume(self, start: TrainState) -> TrainState:
        checkpoint = checkpoints.open_checkpoint(self.path)
        with refusing(
            f"{self.path} holds no training run to resume", KeyError, TypeError, ValueError
        ):
            run = checkpoint.metadata["training"]
            step, settings = int(run["step"]), dict(run["settings"])
        old_hash = settings.pop("initial_weights", None)  # Version 1 has it in place of "start".
        # Only the saved names are compared, so that a later release may add settings.
        for name, saved in settings.items():
            if self.settings.get(name) != saved:
                raise InputError(
                    f"cannot resume {self.path}: it was trained with {name} = {saved}, "
                    f"and this run has {self.settings.get(name)}"
                )
        weights = checkpoint.restore("net", self.start)
        if old_hash is None:
            same_start = _sketches_agree(run.get("start", []), self.sketch)
        else:
            same_start = old_hash == fingerprint(self.start) or _resembles(weights, self.start)
        if not same_start:
            raise InputError(f"cannot resume {self.path}: it began with other initial_weights")
        state = TrainState.create(checkpoints.with_weights(start.net, weights), start.optimizer)
        optimizer_state = checkpoint.restore("optimizer", state.optimizer_state)
        self.saved_step = step
        return dataclasses.replace(state, optimizer_state=optimizer_state, step=jnp.int32(step))


def _sketch(weights: Any) -> list[list[float]]:
    """Each tensor's length, and its shadows on fixed directions.

    A hash would not do: one seed gives weights that differ in their last bits from CPU to CPU.
    """
    sketch = []
    for leaf in jax.tree.leaves(weights):
        values = np.asarray(leaf, np.float64).ravel()
        shadows = [values @ np.cos(pace * np.arange(len(values))) for pace in (0, 1, 2**0.5)]
        sketch.append([float(np.linalg.norm(values)), *map(float, shadows)])
    return sketch


def _sketches_agree(a: list[list[float]], b: list[list[float]]) -> bool:
    agree = (np.allclose(one, other, 0, 1e-4 * other[0]) for one, other in zip(a, b, strict=True))
    return len(a) == len(b) and all(agree)


def _resembles(trained: Any, start: Any) -> bool:
    """Trained kernels stay correlated with the random ones they began as, and with no others."""
    pairs = zip(jax.tree.leaves(trained), jax.tree.leaves(start), strict=True)
    products = [np.ravel(np.float64(a) * np.float64(b)) for a, b in pairs if np.ndim(a) > 1]
    return bool(sum(map(np.sum, products)) > 5 * np.sqrt(sum(part @ part for part in products)))


def _name_of(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)
