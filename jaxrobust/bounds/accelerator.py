"""The search for multipliers on a GPU or a TPU, padded so that few shapes are ever compiled."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrobust.bounds import ascent
from jaxrobust.bounds.ascent import Found, Point, Schedule, Splits, Task, Tuning
from jaxrobust.bounds.problem import Domain, Objective, Weights
from jaxrobust.bounds.tiles import Tiles

WIDTH = 512
"""How many bounds it finds at once."""

_LEAST_BLOCK, _SPLITS_AT_ONCE = 256, 64

_ascend = jax.jit(partial(ascent.ascend, furthest=None))


def is_present() -> bool:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device or jax.default_backend()) != "cpu"


class Accelerated:
    """One problem's weights, on the device. Padding is neurons that do nothing."""

    def __init__(self, weights: Weights, features: int) -> None:
        counts = [own.stop - own.start for own, *_ in weights.blocks]
        sizes = [max(1 << (count - 1).bit_length(), _LEAST_BLOCK) for count in counts]
        starts = np.cumsum([0, *sizes])
        self._places = np.concatenate(
            [s + np.arange(n) for s, n in zip(starts, counts, strict=False)]
        )
        self._size, on_earlier, activations = starts[-1], [], []
        for (own, tiles, activation), start, size in zip(
            weights.blocks, starts, sizes, strict=False
        ):
            matrix = np.zeros((size, start), np.float32)
            matrix[: own.stop - own.start, self._places[: own.start]] = tiles.whole(own.start)
            on_earlier.append(Tiles.single(matrix))
            activations.append(jax.tree.map(partial(_with_rows, rows=size), activation))
        on_input, magnitudes = (Tiles.single(self._spread(t.whole(features))) for t in weights[:2])
        padded = on_input, magnitudes, tuple(on_earlier), tuple(activations)
        self._weights = jax.device_put(Weights(*padded, *map(self._spread, weights[4:])))

    def ascend(self, task: Task, tuning: Tuning, schedule: Schedule, goal: float) -> Found:
        """As `ascent.ascend` does, for up to `WIDTH` bounds in a box."""
        (_, domain, objective, splits), count = task, len(task.objective.constant)
        depth, (under, over) = len(splits.sign), map(self._spread, tuning[:2])
        deeper = partial(_with_rows, rows=(depth // _SPLITS_AT_ONCE + 1) * _SPLITS_AT_ONCE)
        padded = (
            Domain(*domain[:2], *map(self._spread, domain[2:])),
            Objective(objective.on_input, self._spread(objective.on_neurons), objective.constant),
            Splits(*map(deeper, (np.int32(self._places[splits.neuron]), *splits[1:]))),
            Tuning(under, over, deeper(tuning.pushes), tuning.anchor),
        )
        *rest, tuning = jax.tree.map(partial(_with_columns, count=count), padded)
        schedule = Schedule(np.int32(schedule.rounds), *map(np.float32, schedule[1:]))
        # Rounded products would leave multipliers that the check values lower.
        with jax.default_matmul_precision("highest"):
            found = _ascend(Task(self._weights, *rest), tuning, schedule, np.float32(goal))
        found = jax.tree.map(lambda part: part[..., :count], jax.device_get(found))
        own, (t, z, e), (rows, distances, anchor) = self._places, found.point, found.multipliers
        tuning = found.tuning
        return Found(
            found.bound,
            found.multipliers._make(
                [rows[own], None if anchor is None else distances[own], anchor]
            ),
            Tuning(tuning.under[own], tuning.over[own], tuning.pushes[:depth], tuning.anchor),
            Point(t, z[own], e[own]),
            found.on_neurons[own],
        )

    def _spread(self, by_neuron: np.ndarray) -> np.ndarray:
        spread = np.zeros((self._size, by_neuron.shape[1]), by_neuron.dtype)
        spread[self._places] = by_neuron
        return spread


def _with_rows(array: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(array, [(0, rows - len(array)), (0, 0)])


def _with_columns(array: Any, count: int) -> np.ndarray:
    """The last bound is repeated, so padding ends the search no later. A shared column stays."""
    if array.shape[-1] != count or count == WIDTH:
        return array
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, WIDTH - count)], mode="edge")
