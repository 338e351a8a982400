"""Prove that no perturbation in a threat changes a prediction."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import checks, devices
from jaxrobust.batching import map_batches
from jaxrobust.certify.propagation import crown
from jaxrobust.certify.propagation.graph import read_model
from jaxrobust.certify.propagation.intervals import ALLOWANCE, all_intervals
from jaxrobust.errors import check_choice, check_count
from jaxrobust.evaluate import Batch, Task
from jaxrobust.model import Model
from jaxrobust.threats import Threat

Method = Literal["ibp", "crown", "alpha-crown"]

# Examples are bounded one after another, so a batch only spreads the cost of a call.
_BATCH = 4
# A first round of CROWN tightens only this many neurons a layer, which proves the easy examples.
_FIRST_NEURONS = 128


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
    stop_early: bool = True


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
        UnsupportedOperation: Naming an operation that cannot be bounded.
    """
    check_choice("method", method, get_args(Method))
    check_count("steps", steps)
    check_count("neurons", neurons)
    task = Task.of(model, x, y, threat)
    checks.check_finite_eps(threat, "a certificate")
    return bound_rows(
        task, np.arange(len(task.x)), Effort(method, steps, neurons, stop_early), progress
    )


def bound_rows(
    task: Task, rows: np.ndarray, effort: Effort, progress: bool | None
) -> BoundCertificate:
    def bound_batch(batch: np.ndarray) -> Array:
        return _margins((effort, task.model, task.box), task.batch(batch))

    margin = np.zeros(0, np.float32)
    if len(rows):
        size = _BATCH * devices.local_count()
        margin = map_batches(bound_batch, rows, size, "bounds", progress)
    return BoundCertificate(margin > 0, margin)


@devices.split_rows
def _margins(common: tuple[Effort, Model, Threat], batch: Batch) -> Array:
    effort, model, threat = common
    goal = jnp.float32(0 if effort.stop_early else jnp.inf)

    def one(example: tuple[Array, Array, Array]) -> Array:
        x, label, ball = example[0][None], example[1], threat.with_eps(example[2])

        def sound(bounds: crown.Bounds, margins: Array) -> Array:
            return jnp.where(bounds.is_finite() & ~jnp.isnan(margins), margins, -jnp.inf)

        def by_crown(state: tuple[Array, Array]) -> tuple[Array, Array]:
            neurons, margins = state
            bounds = crown.tightened(steps, x, ball, neurons, effort.neurons)
            found = jnp.maximum(margins, sound(bounds, bounds.margins(steps[-1], label, {})))
            if effort.method == "alpha-crown":
                aim = jnp.where(neurons < effort.neurons, -jnp.inf, goal)
                found = crown.optimise(bounds, steps[-1], label, found, aim, effort.steps)
            following = jnp.where(neurons < effort.neurons, effort.neurons, 0)
            return following, jnp.maximum(margins, sound(bounds, found))

        intervals = crown.Bounds(all_intervals(steps, x, ball, ALLOWANCE), x, ball)
        margins = sound(intervals, intervals.margins(steps[-1], label, None))
        if effort.method != "ibp":
            first = min(_FIRST_NEURONS, effort.neurons) if effort.stop_early else effort.neurons
            _, margins = lax.while_loop(
                lambda state: (state[0] > 0) & (state[1].min() <= goal),
                by_crown,
                (jnp.int32(first), margins),
            )
        return margins.min()

    with jax.default_matmul_precision("highest"):
        steps = read_model(model, batch.x[:1])
        return lax.map(one, (batch.x, batch.y, batch.eps))
