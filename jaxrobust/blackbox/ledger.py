"""The books of a query attack: it counts every row, keeps the budget, and judges every answer."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.blackbox import log
from jaxrobust.blackbox.answers import Answers, Outputs, Reader, gains, with_classes
from jaxrobust.blackbox.exchange import exchange
from jaxrobust.blackbox.results import Diagnostics, QueryResult, TeacherError
from jaxrobust.blackbox.teacher import TeacherFunction, as_function, weights_of
from jaxrobust.core.checks import check_labels, check_target
from jaxrobust.core.rows import fingerprint
from jaxrobust.errors import InputError, check_count, check_seed, keeping
from jaxrobust.models import meets_goal
from jaxrobust.runtime import PathLike, progress_bar
from jaxrobust.threats import Linf, Threat, check_finite_eps, check_inputs

# Stands in for the logarithm of zero when candidates are compared.
_LOWEST_LOGIT = -1e4

Expectation = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From rows and candidates to a student's classes, or `NO_CLASS` if it errs on the clean input."""


@dataclass(frozen=True)
class Terms:
    """How the teacher may be asked."""

    max_queries: int
    seed: int
    outputs: Outputs
    batch_size: int
    num_classes: int | None
    log: PathLike | None
    resume: bool

    def __post_init__(self) -> None:
        check_count("max_queries", self.max_queries, 2)
        check_count("batch_size", self.batch_size)
        check_seed(self.seed)
        if self.resume and self.log is None:
            raise InputError("resume needs the log to resume from")


class Reply(NamedTuple):
    x: np.ndarray
    """What was answered: the candidates, or on resuming those in the log."""
    logits: np.ndarray
    predicted: np.ndarray


@dataclass
class Find:
    """A candidate that fooled the teacher."""

    x: np.ndarray
    transferred: bool = False


class Ledger:
    """All that a query attack knows of its targets. `model_mimic` describes the arguments."""

    def __init__(
        self,
        teacher: TeacherFunction,
        x: Any,
        y: Any,
        threat: Threat,
        target: Any,
        terms: Terms,
        holdout: Any = None,
    ) -> None:
        self.x, self.terms = check_inputs(x, threat), terms
        self.threat = threat.fitted(self.x.shape, channels_first=False)
        self._check_threat()
        count, self.key = len(self.x), jax.random.key(terms.seed)
        # Without labels, each target's first answer takes the place of its zero.
        self.labelled = y is not None
        self.y = check_labels(np.zeros(count) if y is None else y, count, terms.num_classes)
        self.target = check_target(target, count, terms.num_classes)
        self.goal = self.y if self.target is None else self.target
        least_classes = int(max(self.y.max(initial=0), self.goal.max(initial=0))) + 1
        self.model, self.teacher = teacher, as_function(teacher)
        self.reader = Reader(terms.outputs, terms.num_classes, least_classes)
        self.holdout = self._checked_holdout(holdout)
        self.log: log.QueryLog | None = None

        self.queries, self.holdout_queries = np.zeros(count, np.int32), 0
        self.attacked, self.success = np.zeros((2, count), bool)
        self.best, self.best_gain = self.x.copy(), np.full(count, -np.inf)
        self.found: list[list[Find]] = [[] for _ in range(count)]
        self.students: list[Any] = []
        self.diagnostics: list[Diagnostics] = []

    @property
    def budget(self) -> int:
        """The queries that each target has after its clean input."""
        return self.terms.max_queries - 1

    @contextlib.contextmanager
    def session(self, label: str, method: str, progress: bool | None) -> Iterator[None]:
        """Open the log, show progress, and attach the results so far to whatever stops the run."""
        total = len(self.x) * self.terms.max_queries
        with (
            self._opened_log(method) as self.log,
            progress_bar(total, label, progress, "query") as self.bar,
        ):
            try:
                with keeping(lambda: (self.result(complete=False), None)):
                    yield
                    self._judge_rest_of_log()
            except Exception as error:
                error.partial = self.result(complete=False)  # type: ignore[attr-defined]
                error.add_note("The results so far are in this error's .partial.")
                raise

    def open_rows(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that are not fooled yet and have queries left."""
        return rows[~self.success[rows] & (self.queries[rows] < self.terms.max_queries)]

    def ask_holdout(self) -> Reply:
        """Its logits have the classes that a student is to have."""

        def charge(count: int) -> None:
            self.holdout_queries += count

        replies = []
        for part in self._parts(len(self.holdout)):
            x = self.holdout[part]
            keys = [(log.HOLDOUT, part.start + index) for index in range(len(x))]
            x, answers = self._exchange(keys, x, partial(charge, len(x)))
            replies.append(Reply(x, *_all_usable(answers)))
        reply = self._joined(replies)
        classes = self.terms.num_classes or self.reader.classes
        return reply._replace(logits=with_classes(reply.logits, classes))

    def ask_clean(self) -> Reply:
        reply = self.ask(np.arange(len(self.x)), self.x)
        if (classes := self.terms.num_classes) and self.y.max(initial=0) >= classes:
            raise TeacherError(f"the teacher named class {self.y.max()}, of only {classes}")
        # A search starts from its own first point, even if that is worse than the clean input.
        self.best_gain[:] = -np.inf
        return reply

    def ask(self, rows: np.ndarray, x: np.ndarray, expect: Expectation | None = None) -> Reply:
        """Send one candidate for each entry of `rows`, which are in order."""
        if (self.queries[rows] + repeats(rows) >= self.terms.max_queries).any():
            raise AssertionError("a search tried to pass max_queries")
        return self._joined([self._ask_once(rows[p], x[p], expect) for p in self._parts(len(rows))])

    def fooled(self, rows: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        target = None if self.target is None else self.target[rows]
        return meets_goal(predicted, self.y[rows], target)

    def has_transferred(self, row: int) -> bool:
        return any(find.transferred for find in self.found[row])

    def result(self, *, complete: bool = True) -> QueryResult:
        distance = np.where(self.success, self.threat.norm(self.best - self.x), np.float32(np.inf))
        points = [np.array([find.x for find in row], np.float32) for row in self.found]
        flags = [np.array([find.transferred for find in row], bool) for row in self.found]
        used = int(self.queries.sum()) + self.holdout_queries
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
            lost_queries=0 if self.log is None else self.log.count - used,
        )

    def _check_threat(self) -> None:
        check_finite_eps(self.threat, "a query attack")

    def _checked_holdout(self, holdout: Any) -> np.ndarray:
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

    def _opened_log(self, method: str) -> contextlib.AbstractContextManager[Any]:
        terms = self.terms
        if terms.log is None:
            return contextlib.nullcontext()
        arrays = {
            "x": self.x,
            "y": self.y if self.labelled else None,
            "target": self.target,
            "holdout": self.holdout,
            "threat": self.threat,
            "model": weights_of(self.model, self.x),
        }
        identity: dict[str, Any] = {name: fingerprint(value) for name, value in arrays.items()}
        settings = json.dumps(self.threat.fields()[1], default=lambda value: type(value).__name__)
        identity["threat"] += type(self.threat).__name__ + settings
        identity |= {"method": method, "seed": int(terms.seed)}
        return log.opened(
            terms.log, self.x.shape[1:], identity, int(terms.max_queries), terms.resume
        )

    def _judge_rest_of_log(self) -> None:
        """A search with other settings may end before the logged one did."""
        rows = np.arange(len(self.x))
        while self.log is not None and len(rows):
            rows = rows[[self.log.recall((int(r), int(self.queries[r]))) is not None for r in rows]]
            self.ask(rows, self.x[rows])

    def _exchange(
        self, keys: list[log.Key], x: np.ndarray, charge: Callable[[], None]
    ) -> tuple[np.ndarray, Answers]:
        return exchange(self.teacher, self.reader, self.log, keys, x, charge)

    def _ask_once(self, rows: np.ndarray, x: np.ndarray, expect: Expectation | None) -> Reply:
        """Charge before the call, and keep each usable answer even if another is not."""
        numbers = self.queries[rows] + repeats(rows)
        keys = list(zip(rows.tolist(), numbers.tolist(), strict=True))
        x, answers = self._exchange(keys, x, partial(np.add.at, self.queries, rows, 1))
        self.bar.update(len(rows))
        usable, clean = answers.usable, answers.usable & (numbers == 0)
        if not self.labelled:
            self.y[rows[clean]] = answers.predicted[clean]
        reply = Reply(x, *answers)
        self.attacked[rows[clean]] = ~self.fooled(rows[clean], answers.predicted[clean])
        self._keep(rows[usable], Reply(*(part[usable] for part in reply)), expect)
        _all_usable(answers)
        return reply

    def _keep(self, rows: np.ndarray, reply: Reply, expect: Expectation | None) -> None:
        fooled, scores = self.fooled(rows, reply.predicted), self._scores(rows, reply.logits)
        for row, x, wins, score in zip(rows, reply.x, fooled, scores, strict=True):
            if not self.success[row] and (wins or score > self.best_gain[row]):
                self.best[row], self.best_gain[row], self.success[row] = x, score, wins
        finds = [Find(x.copy()) for x in reply.x[fooled]]
        for row, find in zip(rows[fooled], finds, strict=True):
            self.found[row].append(find)
        if finds and expect is not None:
            agreed = expect(rows[fooled], reply.x[fooled]) == reply.predicted[fooled]
            for find, transferred in zip(finds, agreed, strict=True):
                find.transferred = transferred

    def _parts(self, count: int) -> list[slice]:
        size = self.terms.batch_size
        return [slice(i, i + size) for i in range(0, count, size)]

    def _joined(self, replies: list[Reply]) -> Reply:
        classes = self.reader.classes
        none = Reply(self.x[:0], np.zeros((0, classes), np.float32), np.zeros(0, np.int32))
        replies = [reply._replace(logits=with_classes(reply.logits, classes)) for reply in replies]
        return Reply(*map(np.concatenate, zip(none, *replies, strict=True)))

    def _scores(self, rows: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """The margin over the label, or the log-odds of the target."""
        logits, goal = np.maximum(logits, _LOWEST_LOGIT), self.goal[rows]
        if self.target is not None:
            return gains(logits, goal, targeted=True)
        is_goal = goal[:, None] == np.arange(logits.shape[1])
        return np.where(is_goal, -np.inf, logits).max(axis=1) - logits[is_goal]


def repeats(rows: np.ndarray) -> np.ndarray:
    """For each entry of sorted `rows`, how many equal ones come before it."""
    return np.arange(len(rows)) - np.searchsorted(rows, rows)


def _all_usable(answers: Answers) -> Answers:
    if bad := np.count_nonzero(~answers.usable):
        raise TeacherError(
            "the teacher returned NaN, infinity, a negative probability or no class for "
            f"{bad} of {len(answers.logits)} rows"
        )
    return answers
