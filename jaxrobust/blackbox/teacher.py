"""Reading the answers of a user's function: logits, probabilities or labels."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Float

from jaxrobust.blackbox.results import TeacherError
from jaxrobust.core.checks import from_tensor
from jaxrobust.errors import InputError, check_choice, check_count
from jaxrobust.models import Output, is_pytorch

Outputs = Literal["auto", "logits", "probabilities", "labels"]
TeacherFunction = Callable[[Float[np.ndarray, " batch *features"]], Any]
"""From a float32 NumPy batch to logits, probabilities or labels."""


class Answers(NamedTuple):
    logits: np.ndarray
    """Up to a constant per row; -inf for a probability of zero. NaN marks an unusable row."""
    predicted: np.ndarray


class Teacher:
    """Calls `fn` with NumPy arrays only, and holds it to the form of its first answer."""

    def __init__(
        self, fn: TeacherFunction, outputs: Outputs, classes: int | None, least: int
    ) -> None:
        if not callable(fn):
            raise InputError("the teacher must be a function, such as classifier.predict_proba")
        check_choice("outputs", outputs, get_args(Outputs))
        if classes is not None:
            check_count("num_classes", classes, max(least, 2))
        self.fn, self.outputs = as_function(fn), outputs
        self.classes, self.least_classes = classes, least

    def __call__(self, batch: np.ndarray) -> Answers:
        try:
            # A copy, since the teacher may write to it.
            values = np.array(from_tensor(self.fn(batch.copy())))
        except Exception as error:
            raise TeacherError(f"the teacher raised {type(error).__name__}: {error}") from error
        if values.ndim not in (1, 2) or len(values) != len(batch) or not values.size:
            raise TeacherError(f"the teacher returned shape {values.shape} for {len(batch)} rows")
        if values.dtype.kind in "OSUc":
            raise TeacherError(f"the teacher must return real numbers, got {values.dtype}")
        values = values.reshape(len(batch), -1)
        if self.outputs == "auto":
            self.outputs = _recognise(values)
        values = values.astype(np.float64)
        return self._from_labels(values) if self.outputs == "labels" else self._from_scores(values)

    def _from_labels(self, values: np.ndarray) -> Answers:
        if values.shape[1] != 1:
            raise TeacherError(f"the teacher returned shape {values.shape}, not one label a row")
        usable = np.isfinite(values[:, 0])
        labels = np.where(usable, values[:, 0], 0)
        if ((labels < 0) | (labels != np.floor(labels))).any():
            raise TeacherError("the teacher's labels must be whole numbers from 0")
        self.classes = self.classes or max(self.least_classes, int(labels.max()) + 1, 2)
        # A class first seen now is still judged rightly, and teaches the student "none of these".
        known = (labels[:, None] == np.arange(self.classes)) | (labels[:, None] >= self.classes)
        logits = np.where(usable[:, None], np.where(known, 0.0, -np.inf), np.nan)
        return Answers(np.float32(logits), labels.astype(np.int32))  # type: ignore[arg-type]

    def _from_scores(self, values: np.ndarray) -> Answers:
        probabilities = self.outputs == "probabilities"
        if values.shape[1] == 1:
            values = np.hstack([1 - values if probabilities else np.zeros_like(values), values])
        self.classes = self.classes or values.shape[1]
        if values.shape[1] != self.classes or self.classes < self.least_classes:
            raise TeacherError(
                f"the teacher returned shape {values.shape}, where "
                f"{max(self.classes, self.least_classes)} classes were expected"
            )
        with np.errstate(divide="ignore", invalid="ignore"):
            logits = np.log(values) if probabilities else values
            logits = logits - logits.max(axis=1, keepdims=True)
        return Answers(logits.astype(np.float32), values.argmax(axis=1).astype(np.int32))


def as_function(teacher: Any, output: Output = None) -> TeacherFunction:
    """A PyTorch module takes tensors, and may be in training mode."""
    if not is_pytorch(teacher):
        return teacher
    from jaxrobust.models.pytorch.modules import Snapshot

    return Snapshot(teacher, output).answer


def _recognise(values: np.ndarray) -> Outputs:
    known = values[np.isfinite(values).all(axis=1)]
    in_unit_range = ((known >= 0) & (known <= 1)).all()
    if values.shape[1] > 1:
        sums_to_one = len(known) and np.allclose(known.sum(axis=1), 1, atol=0.05)
        return "probabilities" if in_unit_range and sums_to_one else "logits"
    if values.dtype.kind in "biu":
        return "labels"
    if in_unit_range or (known == np.floor(known)).all():
        raise TeacherError(
            "the teacher returns one float a row, which could be a logit, a probability or a "
            "label: say which with outputs='logits', 'probabilities' or 'labels'"
        )
    return "logits"
