"""Saving a run, and taking it up again only if it is the same run."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.arrays import fingerprint
from jaxrobust.errors import InputError
from jaxrobust.io import checkpoints
from jaxrobust.io.files import PathLike
from jaxrobust.threats import Threat
from jaxrobust.training.step import TrainState


def flatten_settings(name: str, value: Any) -> dict[str, Any]:
    """Flat JSON values by dotted name, so that a difference can be named."""
    if isinstance(value, Threat):
        value = {"norm": type(value).__name__, **vars(value)}
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = {"type": type(value).__name__, **fields}
    if isinstance(value, dict):
        parts = (flatten_settings(f"{name}.{key}".lstrip("."), v) for key, v in value.items())
        return {key: setting for part in parts for key, setting in part.items()}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = str(value) if value.ndim == 0 else fingerprint(value)
    return {name: json.loads(json.dumps(value, default=_name_of))}


def save_run(
    path: PathLike, state: TrainState, settings: dict[str, Any], *, overwrite: bool
) -> None:
    checkpoints.write_checkpoint(
        path,
        state.net,
        optimizer_state=state.optimizer_state,
        training={"step": int(state.step), "settings": settings},
        overwrite=overwrite,
    )


def resume_run(path: PathLike, start: TrainState, settings: dict[str, Any]) -> TrainState:
    checkpoint = checkpoints.open_checkpoint(path)
    try:
        run = checkpoint.metadata["training"]
        step, saved_settings = int(run["step"]), dict(run["settings"])
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} holds no training run to resume") from None
    # Only the saved names are compared, so that a later release may add settings.
    for name, saved in saved_settings.items():
        if settings.get(name) != saved:
            raise InputError(
                f"cannot resume {path}: it was trained with {name} = {saved}, "
                f"and this run has {settings.get(name)}"
            )
    weights = checkpoint.restore("net", checkpoints.weights_of(start.net))
    state = TrainState.create(checkpoints.with_weights(start.net, weights), start.optimizer)
    optimizer_state = checkpoint.restore("optimizer", state.optimizer_state)
    return dataclasses.replace(state, optimizer_state=optimizer_state, step=jnp.int32(step))


def _name_of(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)
