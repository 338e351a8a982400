"""Searches propose, and the model itself decides."""

import jax
import numpy as np
from jax import Array

from jaxrobust.attacks.base import Problem, feasible
from jaxrobust.core.rows import round_up
from jaxrobust.models import Model, achieved, noise_of
from jaxrobust.runtime import Batch, Task, devices, map_batches
from jaxrobust.runtime.batching import multiplications
from jaxrobust.runtime.tasks import all_logits

# A round of the search is for few of the examples, and should still keep two batches under way.
_BATCHES_IN_TASK, _SMALL_BATCH = 32, 8
# A batch of this many multiplications keeps a core busy, and a larger one only adds padding.
_ENOUGH_WORK = 250_000_000


class Judge:
    """It works in batches of `size`, as the search does, so each program is compiled once."""

    def __init__(self, task: Task, batch_size: int | None) -> None:
        self._task, size = task, task.batch_size(batch_size)
        if batch_size is None and jax.default_backend() == "cpu":
            share = max(1 << (len(task.x) // _BATCHES_IN_TASK).bit_length(), _SMALL_BATCH)
            enough = max(_ENOUGH_WORK // multiplications(task.model, task.x), 2)
            size = min(size, share, 1 << (enough.bit_length() - 1))
        self.size = round_up(size, devices.local_count())

    def logits(self, x: np.ndarray) -> np.ndarray:
        return all_logits(self._task.model, x, self.size)

    def __call__(self, rows: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether the model is wrong at the allowed point nearest to each, and those points."""

        def nearest(part: tuple[np.ndarray, np.ndarray]) -> Array:
            return _feasible_batch(self._task.model, (self._task.batch(part[0]), part[1]))

        points = map_batches(nearest, (rows, points), self.size, "", False)
        return self.is_wrong(rows, points), points

    def is_wrong(
        self, rows: np.ndarray, points: np.ndarray, logits: np.ndarray | None = None
    ) -> np.ndarray:
        """`logits` are those of the points, if known. A noisy model is tested on fresh draws."""
        task = self._task
        if noise_of(task.model) is None:
            return achieved(self.logits(points) if logits is None else logits, task.y[rows])

        def test(part: tuple[np.ndarray, np.ndarray]) -> Array:
            return _test_batch((task.model, np.uint32(task.seed)), (task.batch(part[0]), part[1]))

        return map_batches(test, (rows, points), self.size, "", False)


@devices.split_rows
def _test_batch(common: tuple[Model, Array], rows: tuple[Batch, Array]) -> Array:
    (model, seed), (batch, points) = common, rows
    return Problem.of(model, batch.x, batch.y, None, batch.threat, batch.keys(seed)).holds_at(
        points
    )


@devices.split_rows
def _feasible_batch(model: Model, rows: tuple[Batch, Array]) -> Array:
    """A task's model changes with its threat's code too, and so keeps jit from using stale code."""
    batch, points = rows
    return feasible(points, batch.x, batch.threat)
