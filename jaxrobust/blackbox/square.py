"""Search with no student: what Model Mimic is compared with, and falls back on."""

from dataclasses import replace

import numpy as np
from jax import Array

from jaxrobust.attacks import Problem, SparseRS, Square
from jaxrobust.blackbox.answers import Outputs
from jaxrobust.blackbox.groups import Group, groups
from jaxrobust.blackbox.ledger import Ledger, Terms
from jaxrobust.blackbox.results import QueryResult
from jaxrobust.blackbox.teacher import TeacherFunction
from jaxrobust.core.shapes import InputsLike, LabelsLike, TargetLike
from jaxrobust.runtime import PathLike
from jaxrobust.threats import Threat

# With few queries these did best, on dense and on convolutional networks: in L-infinity first
# windows of this share, and otherwise the schedule for at least this many queries.
_FIRST_SHARE, _SHORTEST_SCHEDULE = 0.3, 3000


def square_attack(
    teacher: TeacherFunction,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat,
    max_queries: int = 1000,
    seed: int = 0,
    *,
    target: TargetLike | None = None,
    initial_share: float | None = None,
    outputs: Outputs = "auto",
    num_classes: int | None = None,
    log: PathLike | None = None,
    resume: bool = False,
    batch_size: int = 256,
    progress: bool | None = None,
) -> QueryResult:
    """`attacks.Square` on an opaque teacher, with windows that suit small budgets.

    For `L0` and `Patch` it is `attacks.SparseRS`.

    Args:
        initial_share: The share of the image that the first windows cover. By default 0.3 in
            L-infinity, and otherwise 0.8.

    The other arguments are those of `model_mimic`.
    """
    terms = Terms(max_queries, seed, outputs, batch_size, num_classes, log, resume)
    ledger = Ledger(teacher, x, y, threat, target, terms)
    square = square_for(ledger)
    square = square if initial_share is None else replace(square, initial_share=initial_share)
    with ledger.session("Square", "Square", progress):
        ledger.ask_clean()
        for group in groups(ledger):
            while len(rows := ledger.open_rows(group.rows)):
                ledger.ask(rows, redrawn(group, rows, square, ledger.best[rows]))
    return ledger.result()


def square_for(ledger: Ledger) -> Square:
    smaller_windows = Square(ledger.budget, initial_share=_FIRST_SHARE)
    slower = Square(max(ledger.budget, _SHORTEST_SCHEDULE))
    sparse = dict.fromkeys(("l0", "patch"), SparseRS(ledger.budget))
    return ledger.threat.variant("Square", linf=smaller_windows, l2=slower, l1=slower, **sparse)


def redrawn(group: Group, rows: np.ndarray, square: Square, best: np.ndarray) -> np.ndarray:
    """Square's next change to `best`, for rows that have all had the same number of queries."""
    index = group.ledger.queries[rows[0]] - 1
    return group.propose(_step, rows, None, square, index, best=best)


def _step(problem: Problem, best: Array, square: Square, index: Array) -> Array:
    return square.propose(problem.threat, problem.x, best, problem.keys, index)
