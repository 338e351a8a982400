"""`train_step` with each batch split over every device of every process."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxrobust import devices
from jaxrobust.training.step import Recipe, TrainState, train_step


class Trainer:
    """Holds a copy of the state on each device. The batch's loss and statistics stay global."""

    def __init__(self, state: TrainState, recipe: Recipe, seed: int) -> None:
        self._mesh = devices.global_mesh()
        self._state, self._recipe, self._seed = devices.place(
            (state, recipe, np.uint32(seed)), self._mesh
        )

    @property
    def state(self) -> TrainState:
        """Needs no other process, so each may ask at its own time."""
        return devices.unplaced(self._state)

    def step(self, x: np.ndarray, y: np.ndarray) -> Array:
        """Start on one batch, and return its loss without waiting for it."""
        mesh, batch = self._mesh, (x, y)
        if mesh is not None:
            # Arrays can only be sent in equal shares. The step drops the extra rows again.
            rows = np.arange(len(x) + -len(x) % mesh.size) % len(x)
            batch = devices.place((x[rows], y[rows]), mesh, devices.ROWS)
        self._state, loss = _step(mesh, len(x), self._state, self._recipe, batch, self._seed)
        return loss


@partial(devices.tuned_jit, static_argnums=(0, 1))
def _step(
    mesh: Mesh | None, count: int, state: TrainState, recipe: Recipe, batch: Any, seed: Array
) -> tuple[TrainState, Array]:
    def kept(tree: Any, spec: Any) -> Any:
        return (
            tree if mesh is None else lax.with_sharding_constraint(tree, NamedSharding(mesh, spec))
        )

    x, y = kept([part[:count] for part in batch], devices.ROWS)
    return kept(train_step(state, recipe, x, y, jax.random.key(seed)), devices.WHOLE)
