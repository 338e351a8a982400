"""The sigma-zero attack (Cinà et al., arXiv:2402.01879)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import Problem, sparse_threat, value_and_gradient
from jaxrobust.attacks.boundary import Boundary, MinimumNormAttack, Nearest, against
from jaxrobust.attacks.staged import likely_rival
from jaxrobust.core.rows import flat_rows, per_row, where_rows
from jaxrobust.core.shapes import Counts, Inputs
from jaxrobust.errors import check_count
from jaxrobust.threats import SparseThreat, Threat, geometry

# Changes are in widths of the box. The count of them is smoothed as d^2 / (d^2 + sigma).
_SIGMA = 0.1
_ADAM = optax.scale_by_adam(b1=0.8)
_FIRST_STEP, _LAST_STEP = 0.8, 0.25
# Changes under the threshold are undone. It moves by this share of each step.
_FIRST_THRESHOLD, _THRESHOLD_RATE = 0.3, 0.03
# The margin's weight against the count's falls by this factor with each success in a row.
_YIELDING = 0.75
# More steps than this gain less than a new start against another class.
_ROUND = 250
# A round's gradient steps: this share of it, and no more than this, past which they gain little.
_DESCENT_SHARE, _LONGEST_DESCENT = 0.45, 90


@dataclass(frozen=True)
class SigmaZero(MinimumNormAttack):
    """For `L0`: descend a smooth count of the changes, and undo those under a moving threshold.

    This is the attack of Cinà et al. (arXiv:2402.01879), with three changes. The margin keeps a
    weight after a success, which holds the changes that matter in place. Under half of the steps
    take a gradient; the rest try undoing one change at a time, until none is left to try. And after
    each 250 steps it starts again, against another class.

    Args:
        steps: The most evaluations of the model.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x.sum(axis=1) - 0.5  # Class 1 if the sum is above 0.5.
        >>> x, attack = [[0.1, 0.9], [0.8, 0.9]], jrb.attacks.SigmaZero()
        >>> jrb.run_attack(model, x, [1, 1], jrb.L0(), attack).distance
        array([1., 2.], dtype=float32)
    """

    steps: int = 500

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 4)

    def check(self, threat: Threat, *, targeted: bool) -> None:
        threat.variant("SigmaZero", l0=None)

    def search(self, problem: Problem) -> tuple[Inputs, Counts]:
        boundary, x = Boundary.of(problem), problem.x
        rounds = max(self.steps // _ROUND, 1)
        each = (self.steps - 2) // rounds
        descent = min(math.ceil(_DESCENT_SHARE * each), _LONGEST_DESCENT)
        rivals = min(rounds, jax.eval_shape(problem.model, x).shape[1] - 1)
        rival_for = jax.vmap(lambda place: likely_rival(problem, rivals, place))(jnp.arange(rivals))

        def one_round(index: Array, state: tuple[Nearest, Array]) -> tuple[Nearest, Array]:
            def loss(logits: Array, y: Array) -> Array:
                aimed = against(rival_for[index % rivals])(logits, y)
                is_aimed = (index > 0) & (problem.target is None)
                return jnp.where(is_aimed, aimed, losses.margin(logits, y))

            # A rival that comes round again meets another threshold, and so takes another path.
            threshold = _FIRST_THRESHOLD * (1 + jnp.sin(jnp.float32(index // rivals)) / 2)
            found = _descend(boundary, loss, threshold, descent)
            nearest, spent = _prune(boundary, *found, each - descent)
            return state[0].or_nearer(nearest), state[1] + descent + spent

        start = Nearest.none(x), jnp.full(len(x), 2, jnp.int32)
        nearest, queries = lax.fori_loop(0, rounds, one_round, start)
        return nearest.x, queries


class _Descent(NamedTuple):
    at: Array
    adam: optax.OptState
    threshold: Array
    weight: Array
    nearest: Nearest
    gradient: Array
    """Of the margin, at the nearest success."""


def _descend(
    boundary: Boundary, loss: losses.Loss, threshold: Array, steps: int
) -> tuple[Nearest, Array]:
    problem = boundary.problem
    x, threat = problem.x, sparse_threat(problem.threat, "SigmaZero")
    width, by_peak = threat.upper - threat.lower, jax.vmap(geometry.unit_peak)

    def change_at(point: Array) -> tuple[Array, Array]:
        """In widths, and its square summed over each place."""
        change = (point - x) / jnp.maximum(width, 1e-30)
        return change, threat.by_feature(threat.by_place(change**2), x)

    def step(index: Array, state: _Descent) -> _Descent:
        _, success, gradient = value_and_gradient(boundary.objective(loss), state.at)
        nearest = state.nearest.update(problem, state.at, success)
        is_nearest = success & (threat.norm(state.at - x) <= state.nearest.distance)
        change, squares = change_at(state.at)
        thinning = per_row(success, x) * by_peak(change / (squares + _SIGMA) ** 2)
        uphill = per_row(jnp.where(success, state.weight, 1), x) * by_peak(gradient * width)
        heading, adam = _ADAM.update(uphill - thinning, state.adam)
        cosine = (1 + jnp.cos(jnp.pi * jnp.float32(index / steps))) / 2
        length = _LAST_STEP + (_FIRST_STEP - _LAST_STEP) * cosine
        moved = threat.clip(state.at + length * width * heading)
        threshold = state.threshold + jnp.where(success, 1, -1) * _THRESHOLD_RATE * length
        threshold = jnp.clip(threshold, 0, 1)
        at = jnp.where(change_at(moved)[1] < per_row(threshold, x) ** 2, x, moved)
        weight = jnp.where(success, state.weight * _YIELDING, 1)
        kept = where_rows(is_nearest, gradient, state.gradient)
        return _Descent(at, adam, threshold, weight, nearest, kept)

    ones = jnp.ones(len(x), jnp.float32)
    start = _Descent(x, _ADAM.init(x), threshold * ones, ones, Nearest.none(x), jnp.zeros_like(x))
    end = lax.fori_loop(0, steps, step, start)
    return end.nearest, end.gradient


class _Pruning(NamedTuple):
    nearest: Nearest
    worth: Array
    """What each place's change adds to the margin; infinite if it is not left to try."""
    queries: Array


def _prune(
    boundary: Boundary, nearest: Nearest, gradient: Array, steps: int
) -> tuple[Nearest, Array]:
    """Undo the least useful change, and make up for it by taking the others as far as they go."""
    problem = boundary.problem
    x, threat = problem.x, sparse_threat(problem.threat, "SigmaZero")
    corner = jnp.where(gradient > 0, threat.upper, threat.lower)
    worth = threat.by_place(gradient * (nearest.x - x))
    to_try = _changed(threat, nearest.x, x) & per_row(jnp.isfinite(nearest.distance), worth)

    def is_open(state: _Pruning) -> Array:
        return jnp.isfinite(flat_rows(state.worth)).any(axis=1) & (state.queries < steps)

    def step(state: _Pruning) -> _Pruning:
        least, current = flat_rows(state.worth).argmin(axis=1), state.nearest.x
        undone = jax.nn.one_hot(least, worth[0].size, dtype=bool).reshape(worth.shape)
        stretched = jnp.where(gradient * (current - x) > 0, corner, current)
        trial = jnp.where(threat.by_feature(undone, x), x, stretched)
        nearest = state.nearest.update(problem, trial, boundary.crossed(problem.model(trial)))
        onward = _Pruning(nearest, jnp.where(undone, jnp.inf, state.worth), state.queries + 1)
        return where_rows(is_open(state), onward, state)

    start = _Pruning(nearest, jnp.where(to_try, worth, jnp.inf), jnp.zeros(len(x), jnp.int32))
    end = lax.while_loop(lambda state: is_open(state).any(), step, start)
    return end.nearest, end.queries


def _changed(threat: SparseThreat, point: Array, x: Array) -> Array:
    return threat.by_place(jnp.abs(point - x)) > 0
