"""`train_step` with each batch split over every device of every process."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxrobust.core.rows import padded, round_up, take_rows
from jaxrobust.runtime import devices
from jaxrobust.training.several import with_threats
from jaxrobust.training.step import Recipe, TrainState, measured_step


class Trainer:
    """Holds a copy of the state on each device. The batch's loss and statistics stay global."""

    def __init__(self, state: TrainState, recipe: Recipe, seed: int) -> None:
        self._mesh = devices.global_mesh()
        everything = state, recipe, np.uint32(seed)
        self.state, self._recipe, self._seed = devices.place(everything, self._mesh)

    def step(self, x: np.ndarray, y: np.ndarray, threats: Any) -> dict[str, Array]:
        """Start on one batch, and return its loss and metrics without waiting for them.

        `threats`, if any, have a row for each example, and replace the objective's.
        """
        mesh, batch = self._mesh, (x, y, threats)
        if mesh is not None:
            # Arrays can only be sent in equal shares. The step drops the extra rows again.
            batch = devices.place(padded(batch, round_up(len(x), mesh.size)), mesh, devices.ROWS)
        self.state, figures = _step(mesh, len(x), self.state, self._recipe, batch, self._seed)
        return figures


@partial(jax.jit, static_argnums=(0, 1))
def _step(
    mesh: Mesh | None, count: int, state: TrainState, recipe: Recipe, batch: Any, seed: Array
) -> tuple[TrainState, dict[str, Array]]:
    def kept(tree: Any, spec: Any) -> Any:
        sharding = None if mesh is None else NamedSharding(mesh, spec)
        return tree if sharding is None else lax.with_sharding_constraint(tree, sharding)

    x, y, threats = kept(take_rows(batch, slice(count)), devices.ROWS)
    if threats:
        recipe = replace(recipe, objective=with_threats(recipe.objective, threats))
    return kept(measured_step(state, recipe, x, y, jax.random.key(seed)), devices.WHOLE)
