"""One short gradient ascent in which each example has a rival class and a style of its own.

All of that is traced, and so is the number of steps, so one compiled program serves a whole search.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks import square
from jaxrobust.attacks.base import Attack, Problem, value_and_gradient
from jaxrobust.attacks.pgd import Best
from jaxrobust.attacks.staged import likely_rival
from jaxrobust.core.rows import flat_rows, per_row, row_products

ANY_RIVAL, ALL_RIVALS = -1, -2
"""In place of a class: ascend cross-entropy, or the mean logit's lead over the label."""

# Blur and widening fade out over this share of the steps. Only the rest visit allowed points.
_FADING = 0.65
# A repainted window covers between these shares of the input, evenly on a log scale.
_SMALLEST_PATCH, _LARGEST_PATCH = 0.01, 0.3
# Each step reads its blur this much further along one draw. A draw costs more than a small model.
_STRIDE = 97
# Rounding may change a logit by this share of its size.
_ROUNDING = 1e-5


class Style(NamedTuple):
    """How to start and how to step. Lengths are multiples of eps."""

    noise: Any = 0.0
    """The length of a random change to the start."""
    patch: Any = 0.0
    """The length of a change to one random window of the start."""
    blur: Any = 0.0
    """Early gradients are taken this far away, at random, where dead units may be alive."""
    widening: Any = 0.0
    """Early steps are in a ball that is larger by this much."""
    momentum: Any = 0.0
    """The weight of earlier gradients."""
    step: Any = 1.0
    """The first step's length, which falls to 0 along a cosine."""


class Climbed(NamedTuple):
    best: Best
    """The point with the highest margin over any rival."""
    leads: Array
    """For each class, the least lead over it that the label had at an allowed point."""
    first_leads: Array
    flat: Array
    """Whether every gradient was zero or not a number."""
    change: Array
    """The squared changes in the objective from one step to the next, summed."""
    unexplained: Array
    """If the steps have no length: how much of that the gradient fails to predict from the blur."""


@dataclass(frozen=True)
class ClimbRun(Attack):
    """`climb` as a stage: run 0 is against any rival, and the rest against likely ones."""

    first_steps: int
    targets: int
    targeted_steps: int

    def search(self, problem: Problem) -> tuple[Array, Array]:
        x, rival = problem.x, jnp.full(len(problem.x), ANY_RIVAL)
        if self.targets:
            aimed = likely_rival(problem, self.targets, problem.run - 1)
            rival = jnp.where(problem.run == 0, rival, aimed)
        steps = jnp.where(problem.run == 0, self.first_steps, self.targeted_steps)
        style = Style(*(jnp.full(len(x), value, jnp.float32) for value in _STEADY))
        return climb(problem, x, rival, style, steps).best.x, steps


# Momentum averages a noisy model's gradients over more draws than one step has.
_STEADY = Style(momentum=0.8)


class _State(NamedTuple):
    at: Array
    heading: Array
    value: Array
    unblurred: Array
    """What the value would be without the blur, if the gradient is right."""
    seen: Climbed


def climb(problem: Problem, start: Array, rival: Array, style: Style, steps: Array) -> Climbed:
    """Take `steps` gradients of the lead of `rival` over the label."""
    x, y, threat = problem.x, problem.y, problem.threat
    eps, (noise, patch) = threat.radius(x), _draws(problem)

    def objective(logits: Array) -> Array:
        own, theirs = (losses.split_logits(logits, classes)[0] for classes in (y, rival))
        aimed = jnp.where(rival == ALL_RIVALS, logits.mean(axis=1), theirs) - own
        return jnp.where(rival == ANY_RIVAL, losses.log_odds(logits, y), aimed)

    def score(point: Array) -> tuple[Array, Array]:
        return objective(logits := problem.model(point)), logits

    def faded(index: Array) -> Array:
        return jnp.maximum(1 - jnp.float32(index / steps) / _FADING, 0)

    def step(index: Array, state: _State) -> _State:
        blur, width = style.blur * faded(index), 1 + style.widening * faded(index - 1)
        shifted = jnp.roll(flat_rows(noise), (index + 1) * _STRIDE, axis=1).reshape(x.shape)
        point = jnp.clip(state.at + per_row(blur, x) * shifted, *threat.bounds)
        value, logits, gradient = value_and_gradient(score, point)
        seen = _with_visit(problem, state.seen, point, logits, (blur == 0) & (width == 1))
        peak = flat_rows(jnp.abs(gradient)).max(axis=1)
        unblurred = value - row_products(gradient, point - state.at).ravel()
        rounding = _ROUNDING * (jnp.abs(value) + jnp.abs(losses.split_logits(logits, y)[0]))
        error = jnp.maximum(jnp.abs(unblurred - state.unblurred) - rounding, 0)
        seen = seen._replace(
            first_leads=jnp.where(index == 0, seen.leads, seen.first_leads),
            flat=seen.flat & (peak == 0),
            change=jnp.where(index == 0, 0, seen.change + (value - state.value) ** 2),
            unexplained=jnp.where(index == 0, 0, seen.unexplained + error**2),
        )
        heading = gradient / per_row(jnp.where(peak > 0, peak, 1), x)
        heading += per_row(style.momentum, x) * state.heading

        next_width = 1 + style.widening * faded(index)
        ball = threat.with_eps(eps * next_width)
        at = state.at - per_row(1 - next_width / width, x) * (state.at - x)
        length = ball.eps * style.step * (1 + jnp.cos(jnp.pi * jnp.float32(index / steps))) / 2
        moved = jnp.clip(ball.ascend(at, x, heading, length), *threat.bounds)
        return _State(moved, heading, value, unblurred, seen)

    change = per_row(style.noise, x) * noise + per_row(style.patch, x) * patch
    leads = jnp.full(jax.eval_shape(problem.model, x).shape, jnp.inf, jnp.float32)
    zeros = jnp.zeros(len(x), jnp.float32)
    nothing = Climbed(Best.none(x), leads, leads, zeros == 0, zeros, zeros)
    first = _State(problem.feasible(start + change), jnp.zeros_like(x), zeros, zeros, nothing)
    return lax.fori_loop(0, steps, step, first).seen


def _draws(problem: Problem) -> tuple[Array, Array]:
    """Noise with the L2 length of a farthest point, and a window of length eps in one colour."""
    x, axis = problem.x, square.channel_axis(problem.x)
    last = jnp.moveaxis(x, axis, -1)
    shape = square.image_shape(last)

    def draw(key: Array) -> tuple[Array, Array]:
        draws = jax.random.uniform(key, (x[0].size + 3 + shape[2],), jnp.float32)
        noise, size, place, signs = jnp.split(draws, [x[0].size, x[0].size + 1, x[0].size + 3])
        share = _SMALLEST_PATCH * (_LARGEST_PATCH / _SMALLEST_PATCH) ** size[0]
        *_, inside = square.window(shape, square.window_sides(shape, share), place)
        return 2 * noise - 1, inside * jnp.sign(signs - 0.5)

    noise, patch = jax.vmap(draw)(problem.keys)
    patch = jnp.moveaxis(patch.reshape(last.shape), -1, axis)
    noise, threat = noise.reshape(x.shape), problem.threat
    # Dense noise of L1 length eps would be too faint to wake any unit.
    far = jnp.linalg.norm(flat_rows(threat.extreme(noise, x) - x), axis=1)
    noise *= per_row(far / jnp.maximum(jnp.linalg.norm(flat_rows(noise), axis=1), 1e-30), x)
    return noise, threat.unit(patch) * per_row(threat.radius(x), x)


def _with_visit(
    problem: Problem, seen: Climbed, point: Array, logits: Array, is_allowed: Array
) -> Climbed:
    leads = losses.split_logits(logits, problem.y)[0][:, None] - logits
    margin = jnp.where(is_allowed, losses.margin(logits, problem.y), jnp.nan)
    best = seen.best.update(point, margin, is_allowed & problem.achieved(logits))
    leads = jnp.where(is_allowed[:, None], jnp.fmin(seen.leads, leads), seen.leads)
    return seen._replace(best=best, leads=leads)
