"""Box-constrained L-BFGS (Szegedy et al., arXiv:1312.6199)."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.arrays import per_row, where_rows
from jaxrobust.attacks.base import Problem, value_and_gradient
from jaxrobust.attacks.boundary import (
    BISECTIONS,
    Boundary,
    MinimumNormAttack,
    Nearest,
    against,
    dot,
    linear_distance,
    rank_rivals,
)
from jaxrobust.errors import check_count
from jaxrobust.threats import L2, Threat

_MEMORY = 5


@dataclass(frozen=True)
class LBFGS(MinimumNormAttack):
    """Minimise c * |delta|^2 + cross-entropy to the target in the box, searching over c.

    Untargeted, the loss is between the label and the class with the nearest linearised boundary.
    The penalty is always the L2 norm; the threat's norm picks and measures the result.

    Args:
        steps: Evaluations for each value of c.
        searches: Values of c to try, for each example apart.
    """

    steps: int = 20
    _: KW_ONLY
    searches: int = 10

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("searches", self.searches)

    def search(self, problem: Problem) -> tuple[Array, int]:
        x, boundary, box = problem.x, Boundary.of(problem), L2(bounds=problem.threat.bounds)
        queries = 1 + self.searches * self.steps + BISECTIONS
        loss: losses.Loss = losses.log_odds
        if problem.target is None:
            rivals = rank_rivals(problem, box)
            loss, queries = against(rivals[0]), queries + len(rivals)

        def search_step(_: Array, state: tuple[Array, Array, Array, Array, Nearest]) -> tuple:
            start, weight, too_low, enough, nearest = state

            def penalised(x_adv: Array) -> tuple[Array, Array]:
                # Szegedy's objective over 2c, so that its curvature starts from the identity.
                gain, success = boundary.objective(loss)(x_adv)
                squared = dot(x_adv - x, x_adv - x).reshape(-1)
                return squared / 2 + weight * jax.nn.softplus(boundary.slack - gain), success

            end, found = _minimise(penalised, start, box, problem, self.steps)
            worked = jnp.isfinite(found.distance) & (end.success | jnp.isinf(enough))
            too_low, enough = where_rows(worked, (too_low, weight), (weight, enough))
            between = jnp.where(too_low > 0, jnp.sqrt(too_low) * jnp.sqrt(enough), enough / 4)
            weight = jnp.where(jnp.isinf(enough), weight * 4, between)
            nearest = where_rows(found.distance <= nearest.distance, found, nearest)
            return end.x, weight, too_low, enough, nearest

        # On a linear model, half this weight puts the minimum on the boundary.
        distance = linear_distance(box, x, boundary.margin + boundary.slack, boundary.gradient)
        weight = jnp.nan_to_num(4 * distance / box.slope(boundary.gradient, x), posinf=0.0)
        state = x, weight, jnp.zeros_like(weight), jnp.full_like(weight, jnp.inf), Nearest.none(x)
        nearest = lax.fori_loop(0, self.searches, search_step, state)[-1]
        return boundary.bisect(x, nearest.x), queries


class _Iterate(NamedTuple):
    x: Array
    value: Array
    success: Array
    gradient: Array
    moves: Array
    """The latest changes of x, (N, memory, ...), newest first."""
    turns: Array
    """The changes of the gradient that went with them."""


def _minimise(
    fn: Callable[[Array], tuple[Array, Array]], x: Array, box: Threat, problem: Problem, steps: int
) -> tuple[_Iterate, Nearest]:
    """Projected L-BFGS. A step is one evaluation: each example either moves or backtracks."""

    def step(_: Array, state: tuple[_Iterate, Array, Nearest]) -> tuple[_Iterate, Array, Nearest]:
        at, length, nearest = state
        trial = box.clip(at.x + per_row(length, x) * _direction(at, box))
        value, success, gradient = value_and_gradient(fn, trial)
        move, turn = trial - at.x, gradient - at.gradient
        accepted = value <= at.value + 1e-4 * jnp.minimum(dot(at.gradient, move).reshape(-1), 0)
        moves, turns = (
            jnp.concatenate([new[:, None], old[:, :-1]], axis=1)
            for new, old in ((move, at.moves), (turn, at.turns))
        )
        at = where_rows(accepted, _Iterate(trial, value, success, gradient, moves, turns), at)
        return at, jnp.where(accepted, 1.0, length / 3), nearest.update(problem, trial, success)

    # With no gradient yet, the first step only evaluates the start.
    memory, ones = jnp.zeros((len(x), _MEMORY, *x.shape[1:]), x.dtype), jnp.ones(len(x), x.dtype)
    start = _Iterate(x, ones * jnp.inf, ones < 0, jnp.zeros_like(x), memory, memory)
    end, _, nearest = lax.fori_loop(0, steps, step, (start, ones, Nearest.none(x)))
    return end, nearest


def _direction(at: _Iterate, box: Threat) -> Array:
    """The two-loop recursion, over the features that are not pressed against the box."""
    free = box.room(at.x, -at.gradient) > 0
    direction, pairs = -at.gradient * free, []
    for index in range(_MEMORY):
        move, turn = at.moves[:, index] * free, at.turns[:, index] * free
        curvature = dot(move, turn)
        inverse = jnp.where(curvature > 1e-30, 1 / curvature, 0.0)
        share = inverse * dot(move, direction)
        direction -= share * turn
        pairs.append((move, turn, inverse, share))
    for move, turn, inverse, share in reversed(pairs):
        direction += (share - inverse * dot(turn, direction)) * move
    return jnp.nan_to_num(direction, posinf=0.0, neginf=0.0)
