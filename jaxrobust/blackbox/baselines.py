"""What Model Mimic is compared with: search with no student, and a student with no search."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from jaxrobust.attacks import PGD, Problem, Square
from jaxrobust.batching import choose_batch_size
from jaxrobust.blackbox.groups import GROUP_SIZE, attack_student, groups, propose
from jaxrobust.blackbox.ledger import Ledger
from jaxrobust.blackbox.mimic import model_mimic
from jaxrobust.blackbox.results import QueryResult
from jaxrobust.blackbox.student import Student
from jaxrobust.blackbox.teacher import Outputs
from jaxrobust.threats import Linf, Threat
from jaxrobust.training import LogitMatching

_TRANSFER_TRAIN_STEPS = 1000


def square_attack(
    teacher: Callable[[np.ndarray], Any],
    x: Any,
    y: Any,
    threat: Threat,
    max_queries: int = 1000,
    seed: int = 0,
    *,
    target: Any = None,
    outputs: Outputs = "auto",
    batch_size: int = 256,
    progress: bool | None = None,
) -> QueryResult:
    """`attacks.Square` on an opaque teacher, with windows that suit small budgets.

    The arguments are those of `model_mimic`.
    """
    ledger = Ledger(
        teacher,
        x,
        y,
        threat,
        target=target,
        max_queries=max_queries,
        seed=seed,
        outputs=outputs,
        num_classes=None,
        batch_size=batch_size,
    )
    # With few queries these schedules did best, on dense and on convolutional networks.
    square = Square(max(max_queries - 1, 3000))
    if isinstance(threat, Linf):
        square = Square(max_queries - 1, initial_share=0.3)
    size = choose_batch_size(GROUP_SIZE, len(ledger.x))
    with ledger.session("Square", progress):
        ledger.ask_clean()
        for group in groups(ledger):
            while len(rows := ledger.open_rows(group)):
                index = ledger.queries[rows[0]] - 1
                ledger.ask(rows, propose(_square_step, ledger, rows, size, None, square, index))
    return ledger.result()


def transfer_attack(
    teacher: Callable[[np.ndarray], Any],
    x: Any,
    y: Any,
    threat: Threat,
    holdout: Any,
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
