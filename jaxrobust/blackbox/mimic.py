"""Model Mimic: attack a student that is distilled from the teacher's answers."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from jaxrobust.blackbox.ledger import Ledger
from jaxrobust.blackbox.results import QueryResult
from jaxrobust.blackbox.shared import Shared
from jaxrobust.blackbox.student import check_student
from jaxrobust.blackbox.teacher import Outputs
from jaxrobust.checks import check_inputs
from jaxrobust.errors import InputError
from jaxrobust.threats import Threat


class Method(Protocol):
    def run(self, ledger: Ledger, net: Any, holdout: Any, clean: np.ndarray, seed: int) -> None:
        """Attack, given the hold-out inputs with their logits, and the targets' logits."""


def model_mimic(
    teacher: Callable[[np.ndarray], Any],
    x: Any,
    y: Any,
    threat: Threat,
    holdout: Any = None,
    max_queries: int = 100,
    seed: int = 0,
    *,
    target: Any = None,
    student: Any = None,
    method: Method | None = None,
    outputs: Outputs = "auto",
    num_classes: int | None = None,
    batch_size: int = 256,
    progress: bool | None = None,
) -> QueryResult:
    """Attack a model that can only be queried.

    Args:
        teacher: From a float32 NumPy batch to logits, probabilities or labels. Never traced.
        holdout: Unlabelled inputs, each sent once, to give the student a start.
        max_queries: The most rows sent for each target, its clean input included.
        target: One class, or one per example; untargeted without it.
        student: Any NNX module, which is copied; by default a dense network.
        method: `blackbox.Shared()` by default, or `blackbox.Published()`.
        outputs: What the teacher returns, where that cannot be told from its first answer.
        num_classes: For a teacher of labels; by default the student's, or the classes seen first.
        batch_size: The most rows in one call to the teacher.

    Raises:
        TeacherError, Interrupted: With the results so far in `.partial`.
    """
    method = Shared() if method is None else method
    if not hasattr(method, "run") or isinstance(method, type):
        raise InputError(f"expected a method such as blackbox.Published(), got {method!r}")
    ledger = Ledger(
        teacher,
        x,
        y,
        threat,
        target=target,
        max_queries=max_queries,
        seed=seed,
        outputs=outputs,
        num_classes=check_student(student, check_inputs(x, threat)) or num_classes,
        batch_size=batch_size,
    )
    holdout = ledger.check_holdout(holdout)
    with ledger.session("Model Mimic", progress):
        clean = ledger.ask_clean()
        if ledger.attacked.any():
            method.run(ledger, student, (holdout, ledger.ask_holdout(holdout)), clean, seed)
    return ledger.result()
