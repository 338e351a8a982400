"""The only way to the teacher: counts every row, keeps the budget, and judges every answer."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from jaxrobust.blackbox.results import Diagnostics, QueryResult, TeacherError
from jaxrobust.blackbox.teacher import Outputs, Teacher, TeacherFunction
from jaxrobust.core.checks import check_labels, check_target
from jaxrobust.errors import InputError, check_count, check_seed, keeping
from jaxrobust.models import NO_CLASS, meets_goal
from jaxrobust.runtime import progress_bar
from jaxrobust.threats import Linf, Threat, check_finite_eps, check_inputs

# Stands in for the logarithm of zero when candidates are compared.
_LOWEST_LOGIT = -1e4


@dataclass(frozen=True)
class Terms:
    """How the teacher may be asked."""

    max_queries: int
    seed: int
    outputs: Outputs
    batch_size: int
    num_classes: int | None = None

    def __post_init__(self) -> None:
        check_count("max_queries", self.max_queries, 2)
        check_count("batch_size", self.batch_size)
        check_seed(self.seed)


class _Find(NamedTuple):
    """A candidate that fooled the teacher."""

    x: np.ndarray
    transferred: bool


class Ledger:
    """All that a query attack knows of its targets. `model_mimic` describes the arguments."""

    def __init__(
        self, teacher: TeacherFunction, x: Any, y: Any, threat: Threat, target: Any, terms: Terms
    ) -> None:
        self.x, self.threat, self.terms = check_inputs(x, threat), threat, terms
        check_finite_eps(threat, "a query attack")
        count, self.key = len(self.x), jax.random.key(terms.seed)
        # Without labels, each target's first answer takes the place of its zero.
        self.labelled = y is not None
        self.y = check_labels(np.zeros(count) if y is None else y, count, terms.num_classes)
        self.target = check_target(target, count, terms.num_classes)
        self.goal = self.y if self.target is None else self.target
        least_classes = int(max(self.y.max(initial=0), self.goal.max(initial=0))) + 1
        self.teacher = Teacher(teacher, terms.outputs, terms.num_classes, least_classes)

        self.queries, self.holdout_queries = np.zeros(count, np.int32), 0
        self.attacked, self.success = np.zeros((2, count), bool)
        self.best, self.best_gain = self.x.copy(), np.full(count, -np.inf)
        self.found: list[list[_Find]] = [[] for _ in range(count)]
        self.students: list[Any] = []
        self.diagnostics: list[Diagnostics] = []

    @property
    def budget(self) -> int:
        """The queries that each target has after its clean input."""
        return self.terms.max_queries - 1

    @contextlib.contextmanager
    def session(self, label: str, progress: bool | None) -> Iterator[None]:
        """Show progress, and attach the results so far to whatever stops the run."""
        total = len(self.x) * self.terms.max_queries
        with progress_bar(total, label, progress, "query") as self.bar:
            try:
                with keeping(lambda: (self.result(complete=False), None)):
                    yield
            except TeacherError as error:
                error.partial = self.result(complete=False)
                error.add_note("The results so far are in this error's .partial.")
                raise

    def check_holdout(self, holdout: Any) -> np.ndarray:
        if holdout is None:
            return self.x[:0]
        # Hold-out inputs belong to no target, so may lie anywhere that some target may.
        lower, upper = self.threat.aligned(self.x.shape).bounds
        box = lower.min(axis=0) if lower.ndim else lower, upper.max(axis=0) if upper.ndim else upper
        holdout = check_inputs(holdout, Linf(0, box), "holdout")
        if holdout.shape[1:] != self.x.shape[1:]:
            raise InputError(
                f"holdout has examples of {holdout.shape[1:]}, x of {self.x.shape[1:]}"
            )
        return holdout

    def open_rows(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that are not fooled yet and have queries left."""
        return rows[~self.success[rows] & (self.queries[rows] < self.terms.max_queries)]

    def ask_holdout(self, inputs: np.ndarray) -> np.ndarray:
        logits = []
        for part in self._parts(len(inputs)):
            self.holdout_queries += len(inputs[part])
            logits.append(_refuse_nan(self.teacher(inputs[part]).logits))
        return np.concatenate(logits) if logits else np.zeros((0, self.teacher.classes or 0), "f4")

    def ask_clean(self) -> np.ndarray:
        logits = self.ask(np.arange(len(self.x)), self.x)
        # A search starts from its own first point, even if that is worse than the clean input.
        self.best_gain[:] = -np.inf
        return logits

    def ask(self, rows: np.ndarray, candidates: np.ndarray, expected: Any = None) -> np.ndarray:
        """Send one feasible candidate per entry of `rows`, and return the teacher's logits.

        `expected` is the student's class for each, or `NO_CLASS` if it errs on the clean input.
        """
        if (self.queries + np.bincount(rows, minlength=len(self.x)) > self.terms.max_queries).any():
            raise AssertionError("a search tried to pass max_queries")
        expected = np.full(len(rows), NO_CLASS) if expected is None else expected
        parts = self._parts(len(rows))
        logits = [self._ask_once(rows[part], candidates[part], expected[part]) for part in parts]
        return np.concatenate(logits) if logits else np.zeros((0, 0), np.float32)

    def has_transferred(self, row: int) -> bool:
        return any(find.transferred for find in self.found[row])

    def result(self, *, complete: bool = True) -> QueryResult:
        distance = np.where(self.success, self.threat.norm(self.best - self.x), np.float32(np.inf))
        points = [np.array([find.x for find in row], np.float32) for row in self.found]
        flags = [np.array([find.transferred for find in row], bool) for row in self.found]
        return QueryResult(
            x_adv=self.best,
            success=self.success,
            distance=distance,
            queries=self.queries,
            attacked=self.attacked,
            transferred=np.array([row.any() for row in flags], bool),
            holdout_queries=self.holdout_queries,
            examples=[row.reshape(-1, *self.x.shape[1:]) for row in points],
            examples_transferred=flags,
            students=self.students,
            diagnostics=self.diagnostics,
            complete=complete,
            labelled=self.labelled,
        )

    def _ask_once(self, rows: np.ndarray, x: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Charge before the call, and keep each usable answer even if another is not."""
        is_clean = self.queries[rows] == 0
        np.add.at(self.queries, rows, 1)
        self.bar.update(len(rows))
        logits, predicted = self.teacher(x)
        if not self.labelled:
            self.y[rows[is_clean]] = predicted[is_clean]
        target = None if self.target is None else self.target[rows]
        fooled, gains = meets_goal(predicted, self.y[rows], target), self._gains(rows, logits)
        for i in np.flatnonzero(~np.isnan(logits).any(axis=1)):
            row = rows[i]
            if not self.success[row] and (fooled[i] or gains[i] > self.best_gain[row]):
                self.best[row], self.best_gain[row], self.success[row] = x[i], gains[i], fooled[i]
            if fooled[i]:
                self.found[row].append(_Find(x[i].copy(), predicted[i] == expected[i]))
            self.attacked[row] |= is_clean[i] and not self.success[row]
        return _refuse_nan(logits)

    def _parts(self, count: int) -> list[slice]:
        size = self.terms.batch_size
        return [slice(i, i + size) for i in range(0, count, size)]

    def _gains(self, rows: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """The margin over the label, or the log-odds of the target."""
        logits = np.maximum(logits, _LOWEST_LOGIT)
        is_goal = self.goal[rows, None] == np.arange(logits.shape[1])
        others = np.where(is_goal, -np.inf, logits)
        if self.target is None:
            return others.max(axis=1) - logits[is_goal]
        return logits[is_goal] - special.logsumexp(others, axis=1)


def _refuse_nan(logits: np.ndarray) -> np.ndarray:
    if bad := np.isnan(logits).any(axis=1).sum():
        raise TeacherError(
            f"the teacher returned NaN, infinity or a negative probability for {bad} of "
            f"{len(logits)} rows"
        )
    return logits
