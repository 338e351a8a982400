"""Model Mimic: attack a student that is distilled from the teacher's answers."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
from flax import nnx

from jaxrobust.blackbox.ledger import Ledger, Terms
from jaxrobust.blackbox.results import QueryResult
from jaxrobust.blackbox.shared import Shared
from jaxrobust.blackbox.student import check_student
from jaxrobust.blackbox.teacher import Outputs, TeacherFunction
from jaxrobust.core.shapes import HoldoutLike, InputsLike, LabelsLike, TargetLike
from jaxrobust.errors import InputError
from jaxrobust.threats import Threat, check_inputs


@runtime_checkable
class Method(Protocol):
    def run(self, ledger: Ledger, net: Any, holdout: Any, clean: np.ndarray, seed: int) -> None:
        """Attack, given the hold-out inputs with their logits, and the targets' logits."""


def model_mimic(
    teacher: TeacherFunction,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat,
    holdout: HoldoutLike | None = None,
    max_queries: int = 100,
    seed: int = 0,
    *,
    target: TargetLike | None = None,
    student: nnx.Module | None = None,
    method: Method | None = None,
    outputs: Outputs = "auto",
    num_classes: int | None = None,
    batch_size: int = 256,
    progress: bool | None = None,
) -> QueryResult:
    """Attack a model that can only be queried.

    Each round distils a student from the teacher's answers, attacks the student, and asks the
    teacher about the result (Lukyanov et al., arXiv:2410.15889).

    Args:
        teacher: From a float32 NumPy batch to logits, probabilities or labels. Never traced.
            A PyTorch module serves as it is.
        x: The inputs to attack.
        y: Their labels. With None the model's predictions stand in, which measures stability.
        threat: Where an attacker may move each input, such as `Linf(0.1)`.
        holdout: Unlabelled inputs, each sent once, to give the student a start.
        max_queries: The most rows sent for each target, its clean input included.
        seed: For the student and the search.
        target: The class to aim for, or one for each example. Without it any wrong class will do.
        student: Any NNX module, which is copied; by default a dense network.
        method: `blackbox.Shared()` by default, or `blackbox.Published()`.
        outputs: "logits", "probabilities" or "labels", if the first answer does not tell.
        num_classes: For a teacher of labels; by default the student's, or the classes seen first.
        batch_size: The most rows in one call to the teacher.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        What fooled the teacher, and the queries that it cost.

    Raises:
        TeacherError: If the teacher fails, with the results so far in `.partial`.
        Interrupted: On Ctrl-C, likewise.

    Examples:
        >>> import jaxrobust as jrb
        >>> teacher = lambda batch: batch * 2  # The class is that of the larger feature.
        >>> x, y = [[0.55, 0.5], [0.9, 0.1]], [0, 0]
        >>> jrb.model_mimic(teacher, x, y, jrb.Linf(0.1), max_queries=10).success
        array([ True, False])
    """
    method = Shared() if method is None else method
    if not isinstance(method, Method) or isinstance(method, type):
        raise InputError(f"expected a method such as blackbox.Published(), got {method!r}")
    classes = check_student(student, check_inputs(x, threat)) or num_classes
    terms = Terms(max_queries, seed, outputs, batch_size, classes)
    ledger = Ledger(teacher, x, y, threat, target, terms)
    holdout = ledger.check_holdout(holdout)
    with ledger.session("Model Mimic", progress):
        clean = ledger.ask_clean()
        if ledger.attacked.any():
            method.run(ledger, student, (holdout, ledger.ask_holdout(holdout)), clean, seed)
    return ledger.result()
