"""Run bounds over a task, and accept no margin that the model itself is seen to contradict."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxrobust.attacks.base import feasible
from jaxrobust.bounds import comparison, graph, through_head
from jaxrobust.bounds.allowance import Allowance
from jaxrobust.bounds.margins import Attempt, Effort, Refuted
from jaxrobust.bounds.network import Network
from jaxrobust.bounds.region import Region
from jaxrobust.bounds.through_head import Known
from jaxrobust.core.rows import round_up, take_rows
from jaxrobust.errors import InputError, UnsupportedOperation, first_line
from jaxrobust.models import Model, achieved, exact_logits, noise_of
from jaxrobust.models.heads import Head
from jaxrobust.runtime import Batch, Task, devices, timing
from jaxrobust.runtime.batching import progress_bar, side_by_side
from jaxrobust.threats import Linf, Threat
from jaxrobust.transforms.threat import Transformed

MEMORY = 2**30
"""The default for each example's matrices and open branches, in bytes."""

# Past this share of the logits, a difference between graph and model has to be explained.
_PLAIN_ROUNDING = 1e-4


class Outcome(NamedTuple):
    """Of one example."""

    margin: Any
    broken: Any
    x_adv: Any
    branches: Any


class Prover:
    """Bounds a task's examples, and holds each bound against what the model is seen to do."""

    def __init__(self, task: Task, batch_size: int | None = None) -> None:
        if noise_of(task.model) is not None:
            raise UnsupportedOperation("drawing noise")
        if isinstance(task.threat, Transformed):
            raise InputError("bounds do not apply to a transformation: use certify.monte_carlo")
        self._task, self._size = task, max(task.batch_size(batch_size), 2)
        self._head = single_head(task)
        # Both mostly wait for the compiler, which keeps only one core busy.
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(devices.with_callers_settings(self._read))
            try:
                comparison.check_same_arithmetic(task.model, task.x, self._size)
            finally:
                self._network = reading.result()  # Its error is the clearer one.

    def warm_up(self) -> None:
        """Compile what `outcomes` will want."""
        rows = np.zeros(round_up(self._size, devices.local_count()), int)
        _observe_batch(self._task.model, self._task.batch(rows))

    def outcomes(
        self,
        rows: np.ndarray,
        effort: Effort,
        progress: bool | None,
        *,
        seconds: float | None = None,
        memory: float = MEMORY,
    ) -> Iterator[tuple[int, Outcome]]:
        """Each row in turn, with what was found of it within those limits."""
        least_seen, seen_wrong, wrong_in_source = self._observe(rows)

        def decide(row: int, cancelled: threading.Event) -> tuple[Outcome, float]:
            allowance = Allowance(timing.deadline_in(seconds), memory, cancelled)
            return self._decide(row, effort, allowance)

        with progress_bar(len(rows), "bounds", progress) as bar:
            for row, (found, lead) in zip(rows, side_by_side(decide, rows), strict=True):
                if lead > least_seen[row] or (found.margin > 0 and seen_wrong[row]):
                    raise InputError(
                        f"bounds give example {row} a lead of at least {lead:.6g}, but the model "
                        f"was seen to have {least_seen[row]:.6g}: they misread it, so nothing is "
                        "proved"
                    )
                if found.margin > 0 and wrong_in_source[row]:
                    raise InputError(
                        f"bounds prove example {row} for the exported model, but the module itself "
                        "changes its prediction there: the export differs, so nothing is proved"
                    )
                yield row, found
                bar.update()

    def _read(self) -> Network:
        model, one = self._task.model, jax.ShapeDtypeStruct((1, *self._task.x.shape[1:]), "f4")
        with jax.default_matmul_precision("highest"):
            return Network(graph.read_layers(self._head, model.params, one))

    def _decide(self, row: int, effort: Effort, allowance: Allowance) -> tuple[Outcome, float]:
        """With the least lead of the logits, which the head may yet turn into a tie."""
        batch, model, found = self._task.batch(np.array([row])), self._task.model, list[Any]()

        def confirm(point: np.ndarray) -> None:
            is_wrong, point = jax.device_get(_judge(model, batch, point))
            if is_wrong:
                found.append(point[0])
                raise Refuted

        attempt = self._attempt(batch.x, batch.y[0], batch.threat, allowance)
        attempt.run(effort, confirm)
        known = attempt.known
        lead = float(known.gap.min())
        (holds,) = through_head.keeps_the_label(self._head, take_rows(known, None), batch.y)
        margin = _rounded_down(lead if holds and not found else min(lead, 0))
        return Outcome(margin, bool(found), [*found, batch.x[0]][0], attempt.branches), lead

    def _attempt(self, x: np.ndarray, y: int, threat: Threat, allowance: Allowance) -> Attempt:
        region = Region.round(self._task.model, x, threat)
        return Attempt(self._network, self._head, region, y, allowance)

    def _observe(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By row: the least lead seen near it, and whether the model, or its source, was wrong."""
        task, source = self._task, self._task.model.card.source
        least, (wrong, in_source) = np.empty(len(task.x)), np.zeros((2, len(task.x)), bool)
        for part, found in task.each(_observe_batch, rows, self._size, "", False):
            if found.escapes.any():
                raise InputError("the threat projects beyond its own limits, so nothing is proved")
            is_rival = task.y[part, None, None] != np.arange(task.classes)
            leads = np.nan_to_num(found.seen, nan=-np.inf)
            least[part] = leads.min(axis=(1, 2), where=is_rival, initial=np.inf)
            wrong[part] = found.wrong.any(axis=1)
            for place, row in enumerate(part):
                self._compare(row, take_rows(found, place))
                if source is not None:
                    points = found.points[place]
                    predicted = self._head.predictions(source(points), len(points))
                    in_source[row] = (predicted != task.y[row]).any()
        return least, wrong, in_source

    def _compare(self, row: int, found: comparison.Observations) -> None:
        """Long sums can differ a lot by rounding. Bounds at the very point show by how much."""
        y = self._task.y[row]
        with np.errstate(all="ignore"):
            logits = self._network.evaluate(found.points)
            apart = np.abs(found.seen - (logits[:, [y]] - logits))
        for place in np.flatnonzero(apart.max(axis=1) > _PLAIN_ROUNDING * found.size):
            point, seen, rival = found.points[[place]], found.seen[place], apart[place].argmax()
            least, most = self._at_point(point, y).gap, -self._at_point(point, rival).gap[y]
            if (np.delete(seen < least, y)).any() or seen[rival] > most:
                raise InputError(
                    f"near example {row}, the model on a batch of {self._size} differs from the "
                    "graph that bounds read for one example, so nothing is proved: its output "
                    "must not depend on the batch"
                )

    def _at_point(self, point: np.ndarray, y: int) -> Known:
        threat = Linf(0, None).take(np.zeros(1, int), point.shape)
        attempt = self._attempt(point, y, threat, Allowance(memory=MEMORY))
        attempt.run(Effort("crown", stop_early=False), lambda _: None)
        return attempt.known


def single_head(task: Task) -> Head:
    """Bounds read the model on one example, on which it may fail."""
    try:
        return comparison.head_for(task.model, 1, task.x)
    except (TypeError, ValueError) as error:
        raise UnsupportedOperation(f"on a single example: {first_line(error)}") from error


def _rounded_down(value: float) -> np.float32:
    with np.errstate(over="ignore"):
        nearest = np.float32(value)
    return np.nextafter(nearest, np.float32(-math.inf)) if float(nearest) > value else nearest


@devices.split_rows
def _observe_batch(model: Model, batch: Batch) -> comparison.Observations:
    return comparison.observe(model, batch.x, batch.y, batch.threat, batch.keys())


@jax.jit
def _judge(model: Model, batch: Batch, point: Array) -> tuple[Array, Array]:
    """Whether the model is wrong at the allowed point nearest to that one, and that point."""
    point = feasible(point, batch.x, batch.threat)
    return achieved(exact_logits(model, point), batch.y)[0], point
