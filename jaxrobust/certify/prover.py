"""Run bounds over a task, and accept no margin that the model itself is seen to contradict."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxrobust.bounds import comparison, through_head
from jaxrobust.bounds.margins import Effort, prove
from jaxrobust.bounds.through_head import Known
from jaxrobust.core.rows import take_rows
from jaxrobust.errors import InputError, UnsupportedOperation, first_line
from jaxrobust.models import Model
from jaxrobust.models.heads import Head
from jaxrobust.runtime import Batch, Task, devices, map_batches
from jaxrobust.threats import Linf

# Examples are bounded one after another, so a batch only spreads the cost of a call.
_BATCH = 4
# Past this share of the logits, a difference between graph and model has to be explained.
_PLAIN_ROUNDING = 1e-4


class Prover:
    """Bounds a task's examples, and holds each bound against what the model is seen to do."""

    def __init__(
        self, task: Task, effort: Effort, *, stop_early: bool = True, batch_size: int | None = None
    ) -> None:
        self._task, self._effort, self._goal = task, effort, 0.0 if stop_early else np.inf
        self._size = max(task.batch_size(batch_size), 2)
        self._bounded_at_once = _BATCH * devices.local_count()
        self._head = single_head(task)
        comparison.check_same_arithmetic(task.model, task.x, self._size)

    def margins(
        self, rows: np.ndarray, progress: bool | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A few rows at a time, with their proved margins."""
        least_seen, seen_wrong = self._observe(rows)
        bound = partial(self._bound, self._goal)
        for part, known in self._task.each(bound, rows, self._bounded_at_once, "bounds", progress):
            margin = self._through_head(part, known)
            refuted = (known.gap.min(axis=1) > least_seen[part]) | (seen_wrong[part] & (margin > 0))
            if refuted.any():
                row = part[first := refuted.argmax()]
                raise InputError(
                    f"bounds give example {row} a lead of at least {margin[first]:.6g}, but the "
                    f"model was seen to have {least_seen[row]:.6g}: they misread it, so nothing is "
                    "proved"
                )
            yield part, margin

    def _bound(self, goal: float, model: Model, batch: Batch) -> Known:
        return _bound_batch((model, self._effort, np.float32(goal)), batch)

    def _tightest(self, batch: Batch) -> Known:
        bound = partial(self._bound, np.inf, self._task.model)
        return map_batches(bound, batch, self._bounded_at_once, "", False)

    def _through_head(self, rows: np.ndarray, known: Known) -> np.ndarray:
        """The margins, made 0 where the head might turn that lead into a tie."""
        margin, y = known.gap.min(axis=1), self._task.y[rows]
        holds = through_head.keeps_the_label(self._head, known, y)
        if (again := (margin > 0) & ~holds).any() and self._goal == 0:
            known = self._tightest(self._task.batch(rows[again]))
            holds[again] = through_head.keeps_the_label(self._head, known, y[again])
        return np.where(holds, margin, np.minimum(margin, 0))

    def _observe(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By row of the task: the least lead seen near it, and whether a wrong prediction was."""
        task = self._task
        least, wrong = np.empty(len(task.x)), np.empty(len(task.x), bool)
        for part, found in task.each(_observe_batch, rows, self._size, "", False):
            if found.escapes.any():
                raise InputError("the threat projects beyond its own limits, so nothing is proved")
            is_rival = task.y[part, None, None] != np.arange(task.classes)
            leads = np.nan_to_num(found.seen, nan=-np.inf)
            least[part] = leads.min(axis=(1, 2), where=is_rival, initial=np.inf)
            wrong[part] = found.wrong.any(axis=1)
            with np.errstate(invalid="ignore"):
                apart = np.abs(found.seen - found.read).max(axis=2) > _PLAIN_ROUNDING * found.size
            if apart.any():
                self._explain(part[apart.nonzero()[0]], take_rows(found, apart))
        return least, wrong

    def _explain(self, rows: np.ndarray, found: comparison.Observations) -> None:
        """Long sums can differ a lot by rounding. A bound at the very point shows by how much."""
        batch = self._task.batch(rows)
        threat = Linf(0, None).take(rows, self._task.x.shape)
        batch = batch._replace(x=found.points, threat=threat)
        least = self._tightest(batch).gap
        too_low = (found.seen < least) & np.isfinite(least)
        # An upper bound costs a pass for each rival, so only the one that differs most gets it.
        each, rival = np.arange(len(rows)), np.abs(found.seen - found.read).argmax(axis=1)
        most = -self._tightest(batch._replace(y=rival.astype(np.int32))).gap[each, batch.y]
        if (unexplained := too_low.any(axis=1) | (found.seen[each, rival] > most)).any():
            raise InputError(
                f"near example {rows[unexplained.argmax()]}, the model on a batch of {self._size} "
                "differs from the graph that bounds read for one example, so nothing is proved: "
                "its output must not depend on the batch"
            )


def single_head(task: Task) -> Head:
    """Bounds read the model on one example, on which it may fail."""
    try:
        return comparison.head_for(task.model, 1, task.x)
    except (TypeError, ValueError) as error:
        raise UnsupportedOperation(f"on a single example: {first_line(error)}") from error


@devices.split_rows
def _observe_batch(model: Model, batch: Batch) -> comparison.Observations:
    return comparison.observe(model, batch.x, batch.y, batch.threat, batch.keys())


@devices.split_rows
def _bound_batch(common: tuple[Model, Effort, Any], batch: Batch) -> Known:
    return prove(*common, batch.x, batch.y, batch.threat)
