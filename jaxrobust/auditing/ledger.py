"""The verdicts so far, for one threat."""

import numpy as np

from jaxrobust.auditing.judge import Judge
from jaxrobust.auditing.methods import Finding
from jaxrobust.auditing.result import BROKEN, CERTIFIED, MISCLASSIFIED, UNDECIDED
from jaxrobust.errors import InputError
from jaxrobust.runtime import Task
from jaxrobust.threats import BUILT_IN, Threat


class Ledger:
    """Only findings change it, and only those of undecided examples."""

    def __init__(self, task: Task, judge: Judge, logits: np.ndarray) -> None:
        count = len(task.x)
        wrong = judge.is_wrong(np.arange(count), task.x, logits)
        self.task, self.judge, self.logits, self.undecided = task, judge, logits, ~wrong
        self.verdicts = np.where(wrong, MISCLASSIFIED, UNDECIDED).astype(object)
        self.stage = np.where(wrong, "clean", "").astype(object)
        self.x_adv, self.without_gradients = task.x.copy(), np.zeros(count, bool)
        self.margin = np.full(count, -np.inf, np.float32)

    def record(self, found: Finding) -> None:
        is_open, stage = self.undecided[found.rows], np.broadcast_to(found.stage, len(found.rows))
        if found.broken is not None and found.x_adv is not None:
            broken = is_open & found.broken
            self.x_adv[found.rows[broken]] = found.x_adv[broken]
            self.without_gradients[found.rows] |= broken & found.without_gradients
            self._decide(found.rows[broken], BROKEN, stage[broken])
        if found.margin is not None:
            if (refuted := (found.margin > 0) & (self.verdicts[found.rows] == BROKEN)).any():
                row = found.rows[refuted.argmax()]
                raise InputError(f"example {row} was both proved and broken, so nothing is proved")
            rows, margin = found.rows[is_open], found.margin[is_open]
            self.margin[rows] = np.fmax(self.margin[rows], margin)
            self._decide(rows[margin > 0], CERTIFIED, stage[is_open][margin > 0])
        found.remember()

    def rejudged(
        self, x_adv: np.ndarray, stage: np.ndarray, without_gradients: np.ndarray
    ) -> Finding:
        """Of examples that were found under another threat or other software, those that hold."""
        moved = (x_adv != self.task.x).reshape(len(x_adv), -1).any(axis=1)
        if not len(rows := np.flatnonzero(moved & self.undecided)):
            return Finding(rows)
        broken, points = self.judge(rows, x_adv[rows])
        return Finding(rows, stage[rows], broken, points, without_gradients[rows])

    def proofs_from(self, other: "Ledger") -> Finding:
        """Its certificates, if they are sure to cover this threat too."""
        covers = _contains(other.task.threat, self.task.threat, self.task.x.shape)
        # Each threat clips an input that rounding left just outside its own box.
        is_same = (other.task.x == self.task.x).reshape(len(self.task.x), -1).all(axis=1)
        rows = np.flatnonzero((other.verdicts == CERTIFIED) & is_same & covers)
        return Finding(rows, other.stage[rows], margin=other.margin[rows])

    def _decide(self, rows: np.ndarray, verdict: str, stage: np.ndarray) -> None:
        self.verdicts[rows], self.stage[rows], self.undecided[rows] = verdict, stage, False


def _contains(outer: Threat, inner: Threat, shape: tuple[int, ...]) -> bool:
    """A threat of a user's own need not grow with eps."""
    if type(outer) is not type(inner) or type(outer) not in BUILT_IN:
        return False
    if outer.fields()[1] != inner.fields()[1]:
        return False
    like = np.broadcast_to(np.float32(0), shape)
    is_wider = np.all(np.asarray(outer.eps_for(like)) >= np.asarray(inner.eps_for(like)))
    box_is_wider = np.all(outer.lower <= inner.lower) and np.all(outer.upper >= inner.upper)
    return bool(is_wider and box_is_wider)
