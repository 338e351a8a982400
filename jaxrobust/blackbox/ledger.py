"""The only way to the teacher: counts every row, keeps the budget, and judges every answer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxrobust import checks
from jaxrobust.batching import progress_bar
from jaxrobust.blackbox.results import Diagnostics, QueryResult, TeacherError
from jaxrobust.blackbox.teacher import Outputs, Teacher
from jaxrobust.errors import InputError, check_count, check_seed, keeping
from jaxrobust.threats import Linf, Threat

# Stands in for the logarithm of zero when candidates are compared.
_LOWEST_LOGIT = -1e4


class Ledger:
    def __init__(
        self,
        teacher: Callable[[np.ndarray], Any],
        x: Any,
        y: Any,
        threat: Threat,
        *,
        target: Any,
        max_queries: int,
        seed: int,
        outputs: Outputs,
        num_classes: int | None,
        batch_size: int,
    ) -> None:
        self.x = checks.check_inputs(x, threat)
        checks.check_finite_eps(threat, "a query attack")
        check_count("max_queries", max_queries, 2)
        check_count("batch_size", batch_size)
        check_seed(seed)
        count = len(self.x)
        self.y = checks.check_labels(y, count, num_classes)
        self.target = checks.check_target(target, count, num_classes)
        self.goal = self.y if self.target is None else self.target
        least_classes = int(max(self.y.max(initial=0), self.goal.max(initial=0))) + 1
        self.teacher = Teacher(teacher, outputs, num_classes, least_classes)
        self.threat, self.max_queries, self.batch_size = threat, max_queries, batch_size
        self.key = jax.random.key(seed)

        self.queries, self.holdout_queries = np.zeros(count, np.int32), 0
        self.attacked, self.success, self.transferred = np.zeros((3, count), bool)
        self.best, self.gain = self.x.copy(), np.full(count, -np.inf)
        self.found: list[list[tuple[np.ndarray, bool]]] = [[] for _ in range(count)]
        self.students: list[Any] = []
        self.diagnostics: list[Diagnostics] = []

    @contextlib.contextmanager
    def session(self, label: str, progress: bool | None) -> Iterator[None]:
        """Show progress, and attach the results so far to whatever stops the run."""
        with progress_bar(len(self.x) * self.max_queries, label, progress, "query") as self.bar:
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
        holdout = checks.check_inputs(holdout, Linf(0, box), "holdout")
        if holdout.shape[1:] != self.x.shape[1:]:
            raise InputError(
                f"holdout has examples of {holdout.shape[1:]}, x of {self.x.shape[1:]}"
            )
        return holdout

    def open_rows(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that are not fooled yet and have queries left."""
        return rows[~self.success[rows] & (self.queries[rows] < self.max_queries)]

    def ask_holdout(self, inputs: np.ndarray) -> np.ndarray:
        logits = []
        for part in self._parts(len(inputs)):
            self.holdout_queries += len(inputs[part])
            logits.append(_refuse_nan(self.teacher(inputs[part]).logits))
        return np.concatenate(logits) if logits else np.zeros((0, self.teacher.classes or 0), "f4")

    def ask_clean(self) -> np.ndarray:
        logits = self.ask(np.arange(len(self.x)), self.x)
        # A search starts from its own first point, even if that is worse than the clean input.
        self.gain[:] = -np.inf
        return logits

    def ask(self, rows: np.ndarray, candidates: np.ndarray, expected: Any = None) -> np.ndarray:
        """Send one feasible candidate per entry of `rows`, and return the teacher's logits.

        `expected` is the student's class for each, or -1 where it is wrong on the clean input.
        """
        if (self.queries + np.bincount(rows, minlength=len(self.x)) > self.max_queries).any():
            raise AssertionError("a search tried to pass max_queries")
        expected = np.full(len(rows), -1) if expected is None else expected
        answers = []
        for part in self._parts(len(rows)):
            clean = self.queries[rows[part]] == 0
            np.add.at(self.queries, rows[part], 1)
            self.bar.update(len(clean))
            logits, predicted = self.teacher(candidates[part])
            gains = self._gains(rows[part], logits)
            for i in np.flatnonzero(~np.isnan(logits).any(axis=1)):
                row, transferred = rows[part][i], predicted[i] == expected[part][i]
                self._record(row, candidates[part][i], predicted[i], gains[i], transferred)
                self.attacked[row] |= clean[i] and not self.success[row]
            answers.append(_refuse_nan(logits))
        return np.concatenate(answers) if answers else np.zeros((0, 0), np.float32)

    def result(self, *, complete: bool = True) -> QueryResult:
        distance = np.where(self.success, self.threat.norm(self.best - self.x), np.float32(np.inf))
        shape = (-1, *self.x.shape[1:])
        return QueryResult(
            self.best,
            self.success,
            distance,
            self.queries,
            self.attacked,
            self.transferred,
            self.holdout_queries,
            [np.array([x for x, _ in found], np.float32).reshape(shape) for found in self.found],
            [np.array([flag for _, flag in found], bool) for found in self.found],
            self.students,
            self.diagnostics,
            complete,
        )

    def _parts(self, count: int) -> list[slice]:
        return [slice(i, i + self.batch_size) for i in range(0, count, self.batch_size)]

    def _gains(self, rows: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """The margin over the label, or the log-odds of the target."""
        logits = np.maximum(logits, _LOWEST_LOGIT)
        is_goal = self.goal[rows, None] == np.arange(logits.shape[1])
        others = np.where(is_goal, -np.inf, logits)
        if self.target is None:
            return others.max(axis=1) - logits[is_goal]
        return logits[is_goal] - special.logsumexp(others, axis=1)

    def _record(self, row: int, x: np.ndarray, predicted: int, gain: float, agreed: bool) -> None:
        fooled = (predicted == self.goal[row]) == (self.target is not None)
        if not self.success[row] and (fooled or gain > self.gain[row]):
            self.best[row], self.gain[row], self.success[row] = x, gain, fooled
        if fooled:
            self.found[row].append((x.copy(), agreed))
            self.transferred[row] |= agreed


def _refuse_nan(logits: np.ndarray) -> np.ndarray:
    if bad := np.isnan(logits).any(axis=1).sum():
        raise TeacherError(
            f"the teacher returned NaN, infinity or a negative probability for {bad} of "
            f"{len(logits)} rows"
        )
    return logits
