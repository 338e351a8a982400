"""Run a compiled function for a changing set of targets, at one fixed shape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrobust.attacks import Problem
from jaxrobust.blackbox.ledger import Ledger, repeats
from jaxrobust.core.rows import example_keys, padded, round_up, take_rows

GROUP_SIZE = 128
"""Targets whose candidates are found together. More would only take more memory."""

# Counts of targets that round up to the same multiple of this share their compiled code.
_GRAIN = 8


@dataclass(frozen=True)
class Group:
    """Targets that are attacked side by side."""

    ledger: Ledger
    rows: np.ndarray
    size: int
    """What any number of its rows is padded to."""

    def propose(
        self,
        fn: Callable[..., Array],
        rows: np.ndarray,
        model: Any,
        *shared: Any,
        best: np.ndarray | None = None,
        each: Any = (),
    ) -> np.ndarray:
        """`fn(problem, best, *shared, *each)`, where `best` and the arrays in `each` have `rows`.

        `fn` works in units with one eps for each example. Each candidate is projected here, so the
        teacher only ever sees feasible points. Each entry of `rows` has its own key, fresh for the
        query that it would be.
        """
        ledger = self.ledger
        counts = ledger.queries[rows] + repeats(rows)
        best = ledger.best[rows] if best is None else best
        full, counts, best, each = padded((rows, counts, best, tuple(each)), self.size)
        target = None if ledger.target is None else ledger.target[full]
        data = ledger.x[full], ledger.y[full], target, ledger.threat.take(full, ledger.x.shape)
        found = _propose(fn, model, data, (ledger.key, full, counts), best, (*shared, *each))
        return np.asarray(found.block_until_ready())[: len(rows)]


def groups(ledger: Ledger, most: int = GROUP_SIZE) -> Iterator[Group]:
    """The attacked targets, in groups of nearly equal size."""
    rows = np.flatnonzero(ledger.attacked)
    parts = np.array_split(rows, -(-len(rows) // most)) if len(rows) else []
    return (Group(ledger, part, min(round_up(len(parts[0]), _GRAIN), most)) for part in parts)


def in_fixed_batches(fn: Callable[..., Array], size: int, *arrays: np.ndarray) -> np.ndarray:
    """Unlike `map_batches`, on this process alone, since each makes its own queries."""
    count = len(arrays[0])
    parts = (take_rows(arrays, slice(start, start + size)) for start in range(0, count, size))
    return np.concatenate([fn(*padded(part, size)) for part in parts])[:count]


@jax.jit(static_argnums=0)
def _propose(
    fn: Callable[..., Array],
    model: Any,
    data: tuple[Any, ...],
    draws: tuple[Array, Array, Array],
    best: Array,
    arguments: tuple[Any, ...],
) -> Array:
    key, rows, counts = draws
    keys = jax.vmap(jax.random.fold_in)(example_keys(key, rows), counts)
    problem = Problem(model, *data, keys)  # type: ignore[call-arg]
    even, units = problem.evened()
    return problem.feasible(units.actual(fn(even, units.even(best), *arguments)))
