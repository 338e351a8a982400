"""Small gradient steps until the first success."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, get_args

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import Problem, value_and_gradient
from jaxrobust.attacks.boundary import Boundary, MinimumNormAttack
from jaxrobust.attacks.pgd import Direction, take_step
from jaxrobust.core.rows import where_rows
from jaxrobust.core.shapes import Counts, Inputs
from jaxrobust.errors import check_choice, check_count, check_positive

# The first steps would reach the linearised boundary in this many. Where the model is nearly flat
# that is too far to trust, so it counts as no more than one of this many parts of the box.
_STEPS_TO_ESTIMATE, _BOX_PARTS = 30, 10
# Steps lengthen so that far boundaries are reached, and stop doing so long before they overflow.
_GROWTH, _GROWING_STEPS = 1.02, 500


class _Walk(NamedTuple):
    before: Array
    current: Array
    done: Array
    queries: Array


@dataclass(frozen=True)
class FirstSuccess(MinimumNormAttack):
    """Walk uphill until the prediction gives way, then bisect the last step.

    Args:
        steps: The most steps to take.
        step_size: A constant step length. By default it starts at a thirtieth of the linearised
            distance to the boundary and grows by 2% a step, so that far boundaries are reached.
        loss: As for `PGD`.
        direction: As for `PGD`.
    """

    steps: int = 300
    _: KW_ONLY
    step_size: float | None = None
    loss: losses.Loss = losses.log_odds
    direction: Direction = "steepest"

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_choice("direction", self.direction, get_args(Direction))
        if self.step_size is not None:
            check_positive("step_size", self.step_size)

    def search(self, problem: Problem) -> tuple[Inputs, Counts]:
        x, threat, boundary = problem.x, problem.threat, Boundary.of(problem)
        estimate = threat.linear_distance(x, boundary.margin + boundary.slack, boundary.gradient)
        first_length = jnp.minimum(estimate, jnp.minimum(threat.eps, threat.reach(x) / _BOX_PARTS))
        first_length /= _STEPS_TO_ESTIMATE

        def step(walk: _Walk) -> _Walk:
            _, done, gradient = value_and_gradient(boundary.objective(self.loss), walk.current)
            grown = jnp.float32(jnp.minimum(walk.queries, _GROWING_STEPS))
            length = first_length * _GROWTH**grown
            if self.step_size is not None:
                length = jnp.full_like(length, self.step_size)
            local = threat.with_eps(length)
            moved = take_step(self.direction, local, walk.current, walk.current, gradient, length)
            onward = _Walk(walk.current, threat.project(moved, x), done, walk.queries + 1)
            return where_rows(walk.done | done, walk._replace(done=walk.done | done), onward)

        start = _Walk(x, x, jnp.zeros(len(x), bool), jnp.zeros(len(x), jnp.int32))
        walk = lax.while_loop(lambda w: jnp.any(~w.done & (w.queries < self.steps)), step, start)
        queries = 1 + walk.queries + walk.done + boundary.BISECTIONS
        return boundary.bisect(walk.before, walk.current), queries
