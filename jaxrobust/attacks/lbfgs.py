"""Box-constrained L-BFGS (Szegedy et al., arXiv:1312.6199)."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import Problem, value_and_gradient
from jaxrobust.attacks.boundary import Boundary, MinimumNormAttack, Nearest, against, rank_rivals
from jaxrobust.core.rows import per_row, row_products, where_rows
from jaxrobust.core.shapes import Inputs
from jaxrobust.errors import check_counts
from jaxrobust.threats import L2, Threat

# Past moves that shape the next direction. Each costs two more copies of the batch.
_MEMORY = 5
# Armijo's rule: a move must gain this share of what its gradient promised, or is made shorter.
_SUFFICIENT_DECREASE, _BACKTRACKING = 1e-4, 3
# Until one weight has worked and another has failed, the next is this many times larger or smaller.
_WEIGHT_FACTOR = 4


@dataclass(frozen=True)
class LBFGS(MinimumNormAttack):
    """Minimise `c |delta|^2 + cross-entropy to the target` in the box, searching over c.

    This is the attack of Szegedy et al. (arXiv:1312.6199). Untargeted, the loss is between the
    label and the class with the nearest linearised boundary. The penalty is always the L2 norm;
    the threat's norm picks and measures the result.

    Args:
        steps: Evaluations for each value of c.
        searches: Values of c to try, for each example apart.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> result = jrb.run_attack(model, [[0.6], [0.9]], [1, 1], jrb.L2(), jrb.attacks.LBFGS())
        >>> print(result.distance.round(2))
        [0.1 0.4]
    """

    steps: int = 20
    _: KW_ONLY
    searches: int = 10

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, searches=self.searches)

    def search(self, problem: Problem) -> tuple[Inputs, int]:
        boundary, box = Boundary.of(problem), L2(bounds=problem.threat.bounds)
        queries = 1 + self.searches * self.steps + boundary.BISECTIONS
        loss: losses.Loss = losses.log_odds
        if problem.target is None:
            rivals = rank_rivals(problem, box)
            loss, queries = against(rivals[0]), queries + len(rivals)
        search = _PenaltySearch(boundary, loss, box, self.steps)
        end = lax.fori_loop(0, self.searches, lambda _, state: search.step(state), search.init())
        return boundary.bisect(problem.x, end.nearest.x), queries


class _PenaltyState(NamedTuple):
    x: Array
    """Where the last minimisation ended, and the next starts."""
    weight: Array
    """Of the loss: 1 / 2c."""
    too_low: Array
    enough: Array
    nearest: Nearest


@dataclass(frozen=True)
class _PenaltySearch:
    """Bisect, for each example, on the least weight at which the minimum is adversarial."""

    boundary: Boundary
    loss: losses.Loss
    box: Threat
    steps: int

    def init(self) -> _PenaltyState:
        boundary, x = self.boundary, self.boundary.problem.x
        distance = self.box.linear_distance(x, boundary.margin + boundary.slack, boundary.gradient)
        # On a linear model, half this weight puts the minimum on the boundary.
        weight = jnp.nan_to_num(4 * distance / self.box.slope(boundary.gradient, x), posinf=0.0)
        too_low, enough = jnp.zeros_like(weight), jnp.full_like(weight, jnp.inf)
        return _PenaltyState(x, weight, too_low, enough, Nearest.none(x))

    def step(self, state: _PenaltyState) -> _PenaltyState:
        descent = _Descent(partial(self._penalised, state.weight), self.box, self.boundary.problem)
        end = lax.fori_loop(0, self.steps, lambda _, s: descent.step(s), descent.init(state.x))
        worked = jnp.isfinite(end.nearest.distance) & (end.at.success | jnp.isinf(state.enough))
        too_low = jnp.where(worked, state.too_low, state.weight)
        enough = jnp.where(worked, state.weight, state.enough)
        between = jnp.sqrt(too_low) * jnp.sqrt(enough)
        weight = jnp.where(too_low > 0, between, enough / _WEIGHT_FACTOR)
        weight = jnp.where(jnp.isinf(enough), state.weight * _WEIGHT_FACTOR, weight)
        nearest = state.nearest.or_nearer(end.nearest)
        return _PenaltyState(end.at.x, weight, too_low, enough, nearest)

    def _penalised(self, weight: Array, x_adv: Array) -> tuple[Array, Array]:
        """Szegedy's objective over 2c, so that its curvature starts from the identity."""
        gain, success = self.boundary.objective(self.loss)(x_adv)
        delta, loss = x_adv - self.boundary.problem.x, jax.nn.softplus(self.boundary.slack - gain)
        return row_products(delta, delta).reshape(-1) / 2 + weight * loss, success


class _Iterate(NamedTuple):
    x: Array
    value: Array
    success: Array
    gradient: Array
    moves: Array
    """The latest changes of x, (N, memory, ...), newest first."""
    turns: Array
    """The changes of the gradient that went with them."""


class _DescentState(NamedTuple):
    at: _Iterate
    length: Array
    nearest: Nearest


@dataclass(frozen=True)
class _Descent:
    """Projected L-BFGS. A step is one evaluation: each example either moves or backtracks."""

    to_minimise: Callable[[Array], tuple[Array, Array]]
    box: Threat
    problem: Problem

    def init(self, x: Array) -> _DescentState:
        """With no gradient yet, the first step only evaluates the start."""
        memory = jnp.zeros((len(x), _MEMORY, *x.shape[1:]), x.dtype)
        ones = jnp.ones(len(x), x.dtype)
        at = _Iterate(x, ones * jnp.inf, ones < 0, jnp.zeros_like(x), memory, memory)
        return _DescentState(at, ones, Nearest.none(x))

    def step(self, state: _DescentState) -> _DescentState:
        at = state.at
        trial = self.box.clip(at.x + per_row(state.length, at.x) * _direction(at, self.box))
        value, success, gradient = value_and_gradient(self.to_minimise, trial)
        move, turn = trial - at.x, gradient - at.gradient
        promised = jnp.minimum(row_products(at.gradient, move).reshape(-1), 0)
        accepted = value <= at.value + _SUFFICIENT_DECREASE * promised
        moves = jnp.concatenate([move[:, None], at.moves[:, :-1]], axis=1)
        turns = jnp.concatenate([turn[:, None], at.turns[:, :-1]], axis=1)
        at = where_rows(accepted, _Iterate(trial, value, success, gradient, moves, turns), at)
        length = jnp.where(accepted, 1.0, state.length / _BACKTRACKING)
        return _DescentState(at, length, state.nearest.update(self.problem, trial, success))


def _direction(at: _Iterate, box: Threat) -> Array:
    """The two-loop recursion, over the features that are not pressed against the box."""
    free = box.room(at.x, -at.gradient) > 0
    direction, pairs = -at.gradient * free, []
    for index in range(_MEMORY):
        move, turn = at.moves[:, index] * free, at.turns[:, index] * free
        curvature = row_products(move, turn)
        inverse = jnp.where(curvature > 1e-30, 1 / curvature, 0.0)
        share = inverse * row_products(move, direction)
        direction -= share * turn
        pairs.append((move, turn, inverse, share))
    for move, turn, inverse, share in reversed(pairs):
        direction += (share - inverse * row_products(turn, direction)) * move
    return jnp.nan_to_num(direction, posinf=0.0, neginf=0.0)
