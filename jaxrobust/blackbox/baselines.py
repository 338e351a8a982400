"""What Model Mimic is compared with: search with no student, and a student with no search."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from jaxrobust.attacks import PGD, Problem, Square
from jaxrobust.blackbox.groups import GROUP_SIZE, attack_student, groups, propose
from jaxrobust.blackbox.ledger import Ledger, Terms
from jaxrobust.blackbox.mimic import model_mimic
from jaxrobust.blackbox.results import QueryResult
from jaxrobust.blackbox.student import Student
from jaxrobust.blackbox.teacher import Outputs, TeacherFunction
from jaxrobust.core.shapes import HoldoutLike, InputsLike, LabelsLike, TargetLike
from jaxrobust.runtime.batching import choose_batch_size
from jaxrobust.threats import Threat
from jaxrobust.training import LogitMatching

# With few queries these did best, on dense and on convolutional networks: in L-infinity first
# windows of this share, and otherwise the schedule for at least this many queries.
_FIRST_SHARE, _SHORTEST_SCHEDULE = 0.3, 3000
_TRANSFER_TRAIN_STEPS = 1000


def square_attack(
    teacher: TeacherFunction,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat,
    max_queries: int = 1000,
    seed: int = 0,
    *,
    target: TargetLike | None = None,
    outputs: Outputs = "auto",
    batch_size: int = 256,
    progress: bool | None = None,
) -> QueryResult:
    """`attacks.Square` on an opaque teacher, with windows that suit small budgets.

    The arguments are those of `model_mimic`.
    """
    ledger = Ledger(teacher, x, y, threat, target, Terms(max_queries, seed, outputs, batch_size))
    smaller_windows = Square(ledger.budget, initial_share=_FIRST_SHARE)
    slower = Square(max(ledger.budget, _SHORTEST_SCHEDULE))
    square = threat.variant("Square", linf=smaller_windows, l2=slower, l1=slower)
    size = choose_batch_size(GROUP_SIZE, len(ledger.x))
    with ledger.session("Square", progress):
        ledger.ask_clean()
        for group in groups(ledger):
            while len(rows := ledger.open_rows(group)):
                index = ledger.queries[rows[0]] - 1
                ledger.ask(rows, propose(_square_step, ledger, rows, size, None, square, index))
    return ledger.result()


def transfer_attack(
    teacher: TeacherFunction,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat,
    holdout: HoldoutLike | None,
    seed: int = 0,
    **options: Any,
) -> QueryResult:
    """Distil a student once, and send one PGD example per target. Options are `model_mimic`'s."""
    return model_mimic(teacher, x, y, threat, holdout, 2, seed, method=_OneShot(), **options)


def _square_step(problem: Problem, best: Array, square: Square, index: Array) -> Array:
    return square.propose(problem.threat, problem.x, best, problem.keys, index)


@dataclass(frozen=True)
class _OneShot:
    def run(self, ledger: Ledger, net: Any, holdout: Any, clean: np.ndarray, seed: int) -> None:
        student = Student(net, holdout, (ledger.x, clean), 0, seed)
        size = choose_batch_size(GROUP_SIZE, len(ledger.x))
        student.fit(LogitMatching(), _TRANSFER_TRAIN_STEPS, ledger.key, finite=True)
        ledger.students.append(student.state.net)
        for rows in groups(ledger):
            x = propose(attack_student, ledger, rows, size, student.model, PGD())
            ledger.ask(rows, x, student.expected(ledger, rows, x))
