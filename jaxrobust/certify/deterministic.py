"""Prove that no perturbation in a threat changes a prediction."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import checks, devices
from jaxrobust.arrays import take_rows
from jaxrobust.batching import batch_size_for, each_batch, map_batches
from jaxrobust.certify.propagation import comparison, crown, through_head
from jaxrobust.certify.propagation.graph import read_steps
from jaxrobust.certify.propagation.intervals import Intervals
from jaxrobust.certify.propagation.through_head import Known
from jaxrobust.errors import (
    InputError,
    UnsupportedOperation,
    check_choice,
    check_count,
    first_line,
    keeping,
)
from jaxrobust.evaluate import Batch, Task
from jaxrobust.model import Model
from jaxrobust.threats import Threat

Method = Literal["ibp", "crown", "alpha-crown"]

# Examples are bounded one after another, so a batch only spreads the cost of a call.
_BATCH = 4
# A first round of CROWN tightens only this many neurons a layer, which proves the easy examples.
_FIRST_NEURONS = 128
# Past this share of the logits, a difference between graph and model has to be explained.
_PLAIN_ROUNDING = 1e-4


@dataclass(frozen=True)
class BoundCertificate:
    """Deterministic evidence, one row per example. A failed proof shows nothing."""

    certified: np.ndarray
    """The label wins everywhere in the ball and the box."""
    margin: np.ndarray
    """A lower bound on its lead there, after the allowance for rounding; -inf if none is known."""

    @property
    def certified_accuracy(self) -> float:
        """A lower bound on true robust accuracy."""
        return float(self.certified.mean()) if len(self.certified) else float("nan")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Effort:
    method: Method = "alpha-crown"
    steps: int = 40
    neurons: int = 1024


def bounds(
    model: Any,
    x: Any,
    y: Any,
    threat: Threat,
    method: Method = "alpha-crown",
    *,
    steps: int = Effort.steps,
    neurons: int = Effort.neurons,
    stop_early: bool = True,
    progress: bool | None = None,
) -> BoundCertificate:
    """Bound each label's lead over the threat, by reading the model's own operations.

    Args:
        method: The strongest to try: intervals, then CROWN, then CROWN with optimised slopes.
        steps: Optimisation steps for each class that is left open.
        neurons: The most neurons per layer whose intervals CROWN tightens, the loosest first.
        stop_early: Leave an example once it is certified. Turn it off for the tightest margins.

    Raises:
        UnsupportedOperation: Naming an operation, a type or an effect that cannot be bounded.
        InputError: If the model is seen to do what the graph as read does not.
    """
    check_choice("method", method, get_args(Method))
    check_count("steps", steps)
    check_count("neurons", neurons)
    task = Task.of(model, x, y, threat).afresh()
    checks.check_finite_eps(threat, "a certificate")
    prover = Prover(task, Effort(method, steps, neurons), stop_early=stop_early)
    count = len(task.x)
    result = BoundCertificate(np.zeros(count, bool), np.full(count, -np.inf, np.float32))
    finished = np.zeros(count, bool)
    with keeping(lambda: (result, finished)):
        for rows, margin in prover.margins(np.arange(count), progress):
            result.margin[rows], result.certified[rows], finished[rows] = margin, margin > 0, True
    return result


class Prover:
    """Bounds a task's examples, and holds each bound against what the model is seen to do."""

    def __init__(
        self, task: Task, effort: Effort, *, stop_early: bool = True, batch_size: int | None = None
    ) -> None:
        self._task, self._effort, self._goal = task, effort, 0.0 if stop_early else np.inf
        self._size = max(batch_size_for(task.model, task.x, len(task.x), batch_size), 2)
        try:
            self._head = comparison.head_for(task.model, 1, task.x)
        except (TypeError, ValueError) as error:
            raise UnsupportedOperation(f"on a single example: {first_line(error)}") from error
        comparison.check_same_arithmetic(task.model, task.x, self._size)

    def margins(
        self, rows: np.ndarray, progress: bool | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A few rows at a time, with their proved margins."""
        task = self._task
        if not len(rows):
            return
        least_seen, seen_wrong = self._observe(rows)
        batches = each_batch(
            lambda part: self._bound(task.batch(part), self._goal),
            rows,
            _size(),
            "bounds",
            progress,
        )
        for place, known in batches:
            margin = self._through_head(rows[place], known)
            refuted = (known.gap.min(axis=1) > least_seen[place]) | (
                seen_wrong[place] & (margin > 0)
            )
            if refuted.any():
                first = refuted.argmax()
                raise InputError(
                    f"bounds give example {rows[place][first]} a lead of at least "
                    f"{margin[first]:.6g}, but the model was seen to have "
                    f"{least_seen[place][first]:.6g}: they misread it, so nothing is proved"
                )
            yield rows[place], margin

    def _bound(self, batch: Batch, goal: float) -> Known:
        return _bound_batch((self._effort, self._task.model, np.float32(goal)), batch)

    def _tightest(self, batch: Batch) -> Known:
        return map_batches(lambda part: self._bound(part, np.inf), batch, _size(), "", False)

    def _through_head(self, rows: np.ndarray, known: Known) -> np.ndarray:
        """The margins, made 0 where the head might turn that lead into a tie."""
        margin, y = known.gap.min(axis=1), self._task.y[rows]
        holds = through_head.keeps_the_label(self._head, known, y)
        if (again := (margin > 0) & ~holds).any() and self._goal == 0:
            known = self._tightest(self._task.batch(rows[again]))
            holds[again] = through_head.keeps_the_label(self._head, known, y[again])
        return np.where(holds, margin, np.minimum(margin, 0))

    def _observe(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least lead seen near each example, and whether a wrong prediction was."""
        task, least, wrong = self._task, np.empty(len(rows)), np.empty(len(rows), bool)
        batches = each_batch(
            lambda part: _observe_batch(task.model, task.batch(part)), rows, self._size, "", False
        )
        for place, found in batches:
            is_label = task.y[rows[place], None, None] == np.arange(task.classes)
            least[place] = np.nan_to_num(found.seen, nan=-np.inf).min(
                axis=(1, 2), where=~is_label, initial=np.inf
            )
            wrong[place] = found.wrong.any(axis=1)
            with np.errstate(invalid="ignore"):
                apart = np.abs(found.seen - found.read).max(axis=2) > _PLAIN_ROUNDING * found.size
            if apart.any():
                self._explain(rows[place][apart.nonzero()[0]], take_rows(found, apart))
        return least, wrong

    def _explain(self, rows: np.ndarray, found: comparison.Observations) -> None:
        """Long sums can differ a lot by rounding. A bound at the very point shows by how much."""
        batch = self._task.batch(rows)
        batch = batch._replace(x=found.points, threat=batch.threat.with_eps(0 * batch.threat.eps))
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


def _size() -> int:
    return _BATCH * devices.local_count()


_observe_batch = devices.split_rows(comparison.observe)


@devices.split_rows
def _bound_batch(common: tuple[Effort, Model, Array], batch: Batch) -> Known:
    effort, model, goal = common
    head = comparison.head_for(model, 1, batch.x)
    classes = jnp.eye(head.classes, dtype=jnp.float32)

    def one(example: Batch) -> Known:
        x, threat = jax.tree.map(lambda part: part[None], (example.x, example.threat))
        # Weights on the logits: for the label's lead over each class, then for each one's own ends.
        leads = classes[example.y] - classes
        rows = jnp.vstack([leads, classes, -classes]) if through_head.needs_ranges(head) else leads

        def by_crown(state: tuple[Array, Array]) -> tuple[Array, Array]:
            neurons, floors = state
            bounds = crown.tightened(steps, x, threat, neurons, effort.neurons)
            floors = jnp.maximum(floors, bounds.floors(steps[-1], rows, {}))
            if effort.method == "alpha-crown":
                aim = jnp.where(neurons < effort.neurons, -jnp.inf, goal)
                margins = floors[: len(leads)]
                margins = crown.optimise(bounds, steps[-1], leads, margins, aim, effort.steps)
                floors = floors.at[: len(leads)].max(margins)
            return jnp.where(neurons < effort.neurons, jnp.int32(effort.neurons), 0), floors

        known = Intervals.of(steps, x, threat, rounding=True).known
        floors = crown.Bounds(known, x, threat).floors(steps[-1], rows, None)
        if effort.method != "ibp":
            first = jnp.where(goal > 0, effort.neurons, min(_FIRST_NEURONS, effort.neurons))
            _, floors = lax.while_loop(
                lambda state: (state[0] > 0) & (state[1][: len(leads)].min() <= goal),
                by_crown,
                (jnp.int32(first), floors),
            )
        margins, *ends = floors.reshape(-1, len(leads))
        lower, upper = known[steps[-1]].lower[0], known[steps[-1]].upper[0]
        return Known(ends[0], -ends[1], margins) if ends else Known(lower, upper, margins)

    with jax.default_matmul_precision("highest"):
        steps = read_steps(head, model.params, batch.x[:1])
        return lax.map(one, batch)
