"""What a teacher's answers mean: logits, probabilities or labels, for all classes or a few."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from scipy import special

from jaxrobust.blackbox.results import TeacherError
from jaxrobust.errors import check_choice, check_count

Outputs = Literal["auto", "logits", "probabilities", "labels"]

_MOST_CLASSES = 100_000
# Probabilities that fall short of 1 by less than this show only float32's rounding.
_LEAST_MISSING = 1e-6
# A class with no logit is put this far below the largest, unless its row shows a lower one.
_UNSEEN = np.log(_LEAST_MISSING) - 2
# Rounded to one decimal, the probabilities of several classes can add up to this.
_MOST_ROUNDED_SUM = 1.35


class Answers(NamedTuple):
    logits: np.ndarray
    """Each row's largest is 0, and -inf is too small to tell. NaN marks an unusable row."""
    predicted: np.ndarray

    @property
    def usable(self) -> np.ndarray:
        return ~np.isnan(self.logits).any(axis=1)


class Reader:
    """Holds a teacher to the form of its first answer.

    Labels and the top few do not tell how many classes there are, so `classes` grows with them.
    """

    def __init__(self, outputs: Outputs, classes: int | None, least: int) -> None:
        check_choice("outputs", outputs, get_args(Outputs))
        if classes is not None:
            check_count("num_classes", classes, max(least, 2))
        self.outputs, self.is_known = outputs, classes is not None
        self.classes, self.least_classes = classes or max(least, 2), least

    def __call__(self, rows: Sequence[Any]) -> Answers:
        """Each row is a vector, or a mapping from some classes to their scores."""
        if all(isinstance(row, Mapping) for row in rows):
            return self._from_top_few(rows)
        if any(isinstance(row, Mapping) or len(row) != len(rows[0]) for row in rows):
            raise TeacherError("the teacher's answers have changed their form")
        values = np.array(rows)
        if self.outputs == "auto":
            self.outputs = _recognise(values)
        values = values.astype(np.float64)
        return self._from_labels(values) if self.outputs == "labels" else self._from_all(values)

    def _from_labels(self, values: np.ndarray) -> Answers:
        if values.shape[1] != 1:
            raise TeacherError(f"the teacher returned shape {values.shape}, not one label a row")
        usable = np.isfinite(values[:, 0])
        labels = np.where(usable, values[:, 0], 0)
        if ((labels < 0) | (labels != np.floor(labels))).any():
            raise TeacherError("the teacher's labels must be whole numbers from 0")
        self._make_room(int(labels.max()) + 1)
        logits = np.where(usable[:, None], one_hot_logits(labels, self.classes), np.nan)
        return Answers(logits.astype(np.float32), labels.astype(np.int32))

    def _from_all(self, values: np.ndarray) -> Answers:
        if values.shape[1] == 1:
            other = 1 - values if self.outputs == "probabilities" else np.zeros_like(values)
            values = np.hstack([other, values])
        if not self.is_known and values.shape[1] >= self.least_classes:
            self.classes, self.is_known = values.shape[1], True
        if values.shape[1] != self.classes:
            raise TeacherError(
                f"the teacher returned shape {values.shape}, where {self.classes} classes were "
                "expected"
            )
        return Answers(self._logits(values), values.argmax(axis=1).astype(np.int32))

    def _from_top_few(self, rows: Sequence[Mapping[int, float]]) -> Answers:
        if self.outputs == "labels":
            raise TeacherError("the teacher returned classes with scores, not one label a row")
        highest = max(max(row, default=0) for row in rows)
        # One spare class stands for all that were never named.
        self._make_room(highest + 1 if self.is_known else highest + 2)
        values = np.zeros((len(rows), self.classes))
        shown = np.zeros(values.shape, bool)
        for index, row in enumerate(rows):
            values[index, list(row)], shown[index, list(row)] = list(row.values()), True
        if self.outputs == "auto":
            self.outputs = _kind_of_scores(values, is_cut=True)
        values[~shown] = 0 if self.outputs == "probabilities" else -np.inf
        # Of scores that rounding has made equal, the teacher lists its own choice first.
        predicted = [max(row, key=row.__getitem__, default=0) for row in rows]
        return Answers(self._logits(values), np.array(predicted, np.int32))

    def _make_room(self, classes: int) -> None:
        if classes > max(_MOST_CLASSES, self.classes):
            raise TeacherError(
                f"the teacher's classes must be numbered from 0, and below {_MOST_CLASSES:,}"
            )
        self.classes = max(self.classes, classes)

    def _logits(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            logits = (
                np.log(_with_missing_mass(values)) if self.outputs == "probabilities" else values
            )
            return (logits - logits.max(axis=1, keepdims=True)).astype(np.float32)


def one_hot_logits(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.where(labels[:, None] == np.arange(classes), np.float32(0), np.float32(-np.inf))


def with_classes(logits: np.ndarray, classes: int) -> np.ndarray:
    """Cut or widened. A row whose only class is cut off then says "none of these"."""
    missing = max(classes - logits.shape[1], 0)
    logits = np.pad(logits[:, :classes], [(0, 0), (0, missing)], constant_values=-np.inf)
    return np.where(np.isneginf(logits).all(axis=1, keepdims=True), np.float32(0), logits)


def floored(logits: np.ndarray, floor: float = _UNSEEN) -> np.ndarray:
    """With each -inf at `floor`, or at the least that its row shows if that is lower."""
    shown = np.isfinite(logits)
    least = np.where(shown, logits, 0).min(axis=-1, keepdims=True)
    return np.where(shown, logits, np.minimum(least, np.float32(max(floor, _UNSEEN))))


def gains(logits: np.ndarray, goal: np.ndarray, targeted: bool) -> np.ndarray:
    """What an attack raises: the log-odds of the target, or those against the label."""
    is_goal = goal[:, None] == np.arange(logits.shape[1])
    odds = logits[is_goal] - special.logsumexp(np.where(is_goal, -np.inf, logits), axis=1)
    return odds if targeted else -odds


def _with_missing_mass(probabilities: np.ndarray) -> np.ndarray:
    """What the classes that are shown leave of 1 is shared among the rest."""
    hidden = probabilities == 0
    missing = 1 - probabilities.sum(axis=1, keepdims=True)
    least_shown = np.where(hidden, np.inf, probabilities).min(axis=1, keepdims=True)
    each = np.minimum(missing / hidden.sum(axis=1, keepdims=True), least_shown)
    fill = hidden & (missing > _LEAST_MISSING) & np.isfinite(least_shown)
    return np.where(fill, each, probabilities)


def _kind_of_scores(values: np.ndarray, *, is_cut: bool = False) -> Outputs:
    """Probabilities need not sum to 1 if they were cut or rounded, which leaves mostly zeros."""
    known = values[np.isfinite(values).all(axis=1)]
    sums, zeros = known.sum(axis=1), (known == 0).sum(axis=1)
    is_sparse = (zeros >= max(values.shape[1] / 2, 2)) & sums.any()
    fits = np.isclose(sums, 1, atol=0.05) | ((is_cut | is_sparse) & (sums <= _MOST_ROUNDED_SUM))
    in_unit_range = ((known >= 0) & (known <= 1)).all()
    return "probabilities" if len(known) and in_unit_range and fits.all() else "logits"


def _recognise(values: np.ndarray) -> Outputs:
    if values.shape[1] > 1:
        if (values <= 0).all() and (values < 0).any() and ((values == 0).sum(axis=1) > 1).all():
            raise TeacherError(
                "the teacher returns negative scores among zeros, and the zeros would win: give "
                "the classes that it leaves out -inf, or say outputs='logits'"
            )
        return _kind_of_scores(values)
    if values.dtype.kind in "biu":
        return "labels"
    known = values[np.isfinite(values)]
    if ((known >= 0) & (known <= 1)).all() or (known == np.floor(known)).all():
        raise TeacherError(
            "the teacher returns one float a row, which could be a logit, a probability or a "
            "label: say which with outputs='logits', 'probabilities' or 'labels'"
        )
    return "logits"
