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
from jaxrobust.training.history import Progress
from jaxrobust.training.several import Several, parts_of
from jaxrobust.training.step import TrainState

# What a run had before there were settings of these names.
_BEFORE = dict.fromkeys(
    ("ema", "weight_perturbation", "label_smoothing", "clip_norm", "validation")
)


def flatten_settings(name: str, value: Any) -> dict[str, Any]:
    """Flat JSON values by dotted name, so that a difference can be named."""
    if isinstance(value, Threat):
        arrays, settings = value.fields()
        value = {"norm": type(value).__name__, **arrays, **settings}
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = {"type": type(value).__name__, **fields}
    elif name.endswith("objectives"):
        value = {"count": len(value), **dict(enumerate(parts_of(Several(value)), 1))}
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

    def save(self, progress: Progress) -> None:
        state = progress.state
        run = {"step": int(state.step), "settings": self.settings, "start": self.sketch}
        run["epoch"] = {"steps": progress.steps, "totals": progress.totals}
        run["history"] = progress.history
        sections = {"optimizer": state.optimizer_state, "average": state.average}
        if state.average is not None or progress.best is not None:
            sections["latest"] = checkpoints.weights_of(state.net)
        overwrite = self.overwrite or self.saved_step is not None
        checkpoints.write(self.path, progress.kept, run, overwrite=overwrite, **sections)
        self.saved_step = int(state.step)

    def resume(self, start: TrainState) -> Progress:
        checkpoint = checkpoints.open_checkpoint(self.path)
        with refusing(
            f"{self.path} holds no training run to resume", KeyError, TypeError, ValueError
        ):
            run = checkpoint.metadata["training"]
            step, settings = int(run["step"]), _BEFORE | run["settings"]
            epoch = run.get("epoch", {"steps": 0, "totals": {}})
            steps, totals = int(epoch["steps"]), dict(epoch["totals"])
            history = tuple(map(dict, run.get("history", ())))
        old_hash = settings.pop("initial_weights", None)  # Version 1 has it in place of "start".
        # Only the saved names are compared, so that a later release may add settings.
        for name, saved in settings.items():
            if self.settings.get(name) != saved:
                raise InputError(
                    f"cannot resume {self.path}: it was trained with {name} = {saved}, "
                    f"and this run has {self.settings.get(name)}"
                )
        has_best = bool(history) and "best_epoch" in history[-1]
        kept = weights = checkpoint.restore("net", self.start)
        if has_best or start.average is not None:
            weights = checkpoint.restore("latest", self.start)
        if old_hash is None:
            same_start = _sketches_agree(run.get("start", []), self.sketch)
        else:
            same_start = old_hash == fingerprint(self.start) or _resembles(weights, self.start)
        if not same_start:
            raise InputError(f"cannot resume {self.path}: it began with other initial_weights")
        state = TrainState.create(checkpoints.with_weights(start.net, weights), start.optimizer)
        state = dataclasses.replace(
            state,
            optimizer_state=checkpoint.restore("optimizer", state.optimizer_state),
            average=checkpoint.restore("average", start.average),
            step=jnp.int32(step),
        )
        self.saved_step = step
        best = checkpoints.with_weights(start.net, kept) if has_best else None
        return Progress(state, steps, totals, history, best)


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
