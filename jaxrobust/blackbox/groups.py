"""Run a compiled proposal for a changing set of targets, at one fixed shape."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrobust.attacks import PGD, Problem
from jaxrobust.blackbox.ledger import Ledger
from jaxrobust.core.rows import example_keys, padded

GROUP_SIZE = 128
"""Targets whose candidates are found together. More would only take more memory."""


def groups(ledger: Ledger) -> Iterator[np.ndarray]:
    """The attacked targets, a group at a time."""
    rows = np.flatnonzero(ledger.attacked)
    return (rows[start : start + GROUP_SIZE] for start in range(0, len(rows), GROUP_SIZE))


def propose(
    fn: Callable[..., Array],
    ledger: Ledger,
    rows: np.ndarray,
    size: int,
    model: Any,
    *arguments: Any,
) -> np.ndarray:
    """`fn(problem, best, *arguments)` for `rows`, padded to `size`; the padding is dropped.

    Each candidate is projected here, so the teacher only ever sees feasible points. Each entry of
    `rows` has its own key, fresh for the query that it would be.
    """
    repeats = np.arange(len(rows)) - np.searchsorted(rows, rows)
    full, counts = padded((rows, ledger.queries[rows] + repeats), size)
    target = None if ledger.target is None else ledger.target[full]
    threat = ledger.threat.take(full, ledger.x.shape)
    data = ledger.x[full], ledger.y[full], target, threat
    found = _propose(fn, model, data, ledger.key, full, counts, ledger.best[full], arguments)
    return np.asarray(found.block_until_ready())[: len(rows)]


def attack_student(problem: Problem, best: Array, attack: PGD) -> Array:
    return attack.search(problem)[0]


@jax.jit(static_argnums=0)
def _propose(
    fn: Callable[..., Array],
    model: Any,
    data: tuple[Array, Array, Array | None, Any],
    key: Array,
    rows: Array,
    counts: Array,
    best: Array,
    arguments: tuple[Any, ...],
) -> Array:
    keys = jax.vmap(jax.random.fold_in)(example_keys(key, rows), counts)
    problem = Problem(model, *data, keys)
    even, units = problem.evened()
    return problem.feasible(units.actual(fn(even, units.even(best), *arguments)))
