"""Model Mimic: attack a student that is distilled from the teacher's answers."""

from typing import Any, Protocol, runtime_checkable

from flax import nnx

from jaxrobust.blackbox.answers import Outputs
from jaxrobust.blackbox.guides import Surrogates, check_guides
from jaxrobust.blackbox.ledger import Ledger, Terms
from jaxrobust.blackbox.published import Published
from jaxrobust.blackbox.results import QueryResult
from jaxrobust.blackbox.shared import Shared
from jaxrobust.blackbox.student import Start
from jaxrobust.blackbox.teacher import TeacherFunction
from jaxrobust.blackbox.transfer import Transfer
from jaxrobust.core.shapes import HoldoutLike, InputsLike, LabelsLike, TargetLike
from jaxrobust.errors import InputError
from jaxrobust.runtime import PathLike
from jaxrobust.threats import Threat, check_inputs


@runtime_checkable
class Method(Protocol):
    def run(self, ledger: Ledger, start: Start) -> None:
        """Attack the ledger's targets."""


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
    surrogates: Surrogates | None = None,
    method: Method | None = None,
    outputs: Outputs = "auto",
    num_classes: int | None = None,
    log: PathLike | None = None,
    resume: bool = False,
    batch_size: int = 256,
    progress: bool | None = None,
) -> QueryResult:
    """Attack a model that can only be queried.

    Each round distils a student from the teacher's answers, and lets it guide the next queries
    (after Lukyanov et al., arXiv:2410.15889).

    Args:
        teacher: From a float32 NumPy batch to logits, probabilities, the top few of either, or
            labels. It is never traced. A PyTorch module or a `Model` serves as it is.
        x: The inputs to attack.
        y: Their labels. With None the model's predictions stand in, which measures stability.
        threat: Where an attacker may move each input, such as `Linf(0.1)`.
        holdout: Unlabelled inputs, each sent once, to give the student a start.
        max_queries: The most rows sent for each target, its clean input included.
        seed: For the student and the search.
        target: The class to aim for, or one for each example. Without it any wrong class will do.
        student: Any NNX module, which is copied. By default a small convolutional network for
            images, and a dense one for tables.
        surrogates: Trained models with the teacher's inputs and classes, as a head start: anything
            that `as_model` takes, or a list. They are never changed.
        method: `blackbox.Shared()` by default, `blackbox.Published()` or `blackbox.Transfer()`.
        outputs: "logits", "probabilities" or "labels", if the first answer does not tell.
        num_classes: For a teacher of labels or of the top few. By default those of the student or
            the surrogates, or else the classes seen first.
        log: A new file, in which every query and answer is written as it happens.
        resume: Go on from `log`, if it exists, without sending again what it holds.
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
    models, classes = check_guides(student, surrogates, check_inputs(x, threat), num_classes)
    if models and isinstance(method, Published):
        raise InputError("the published method takes no surrogates")
    terms = Terms(max_queries, seed, outputs, batch_size, classes, log, resume)
    if threat.is_sparse:
        raise threat.declined("Model Mimic, whose students learn from small steps: use Square")
    ledger = Ledger(teacher, x, y, threat, target, terms, holdout)
    with ledger.session("Model Mimic", type(method).__name__, progress):
        clean = ledger.ask_clean()
        if ledger.attacked.any():
            method.run(ledger, Start(student, models, clean, ledger.ask_holdout()))
    return ledger.result()


def transfer_attack(
    teacher: TeacherFunction,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat,
    holdout: HoldoutLike | None = None,
    seed: int = 0,
    *,
    surrogates: Surrogates | None = None,
    **options: Any,
) -> QueryResult:
    """Send one example for each target, made on `surrogates` or on a student distilled once.

    The options are those of `model_mimic`, and `method` is `Transfer()` by default.

    Examples:
        >>> import jaxrobust as jrb
        >>> teacher = lambda batch: batch * 2  # The class is that of the larger feature.
        >>> x, y, similar = [[0.55, 0.5], [0.9, 0.1]], [0, 0], lambda x: x * 3 - 1
        >>> jrb.blackbox.transfer_attack(teacher, x, y, jrb.Linf(0.1), surrogates=similar).success
        array([ True, False])
    """
    options = {"method": Transfer(), "surrogates": surrogates, **options}
    return model_mimic(teacher, x, y, threat, holdout, 2, seed, **options)
