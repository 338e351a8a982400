"""Search for good multipliers, for many bounds at once. Nothing here is part of a proof.

Coefficients go back through a line on one side of each neuron (CROWN: Zhang et al.,
arXiv:1811.00866). The lines' slopes, and a multiplier for each split, climb the bound (beta-CROWN:
Wang et al., arXiv:2103.06624), whose gradient is a forward pass from the point where it is least.
So does each neuron's cut, which `check` explains. It approximates the neuron's convex hull over the
whole box (Anderson et al., arXiv:1811.01988) with one more matrix product.

These are pure functions of arrays. They run in NumPy as they are, and under jit on an accelerator.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.bounds.activations import Near, Side
from jaxrobust.bounds.check import Multipliers
from jaxrobust.bounds.matrices import clip, namespace
from jaxrobust.bounds.problem import Domain, Objective, Problem, Weights

STEPS_PER_ROUND = 3
"""After this many steps the anchor moves, and the lines are drawn again."""

# The decays of the mean gradient and of its mean size, whose ratio is the step, much as in Adam.
_MOMENTUM, _MEMORY = 0.5, 0.9
# The latest point's weight in the mean of those where the bound was least.
_LATEST = 0.3
# A split's multiplier moves in steps of at least this times what would outweigh the objective.
_LEAST_PUSH = 1.5
_TINY = 1e-12


class Splits(NamedTuple):
    """Each says that sign * (z - edge) >= 0. There is a row for each; a sign of 0 is none."""

    neuron: Any
    sign: Any
    edge: Any


class Tuning(NamedTuple):
    under: Any
    over: Any
    """Each neuron's mix of lines, on that side."""
    pushes: Any
    """Each split's multiplier."""
    anchor: Any = None


class Point(NamedTuple):
    t: Any
    z: Any
    e: Any


class Found(NamedTuple):
    bound: Any
    multipliers: Multipliers
    tuning: Tuning
    point: Point
    """Roughly where the relaxed problem has its least value."""
    on_neurons: Any


class Schedule(NamedTuple):
    rounds: Any
    first_rate: Any = 0.4
    last_rate: Any = 0.04

    @property
    def passes(self) -> Any:
        return self.rounds * STEPS_PER_ROUND + 1


class Task(NamedTuple):
    """All that stays the same through an ascent."""

    weights: Weights
    domain: Domain
    objective: Objective
    splits: Splits


class _Coefficients(NamedTuple):
    multipliers: Multipliers
    on_input: Any
    on_neurons: Any
    on_sides: tuple[Any, Any]
    """The positive and the negative part of `on_neurons`, for the lines under and over."""
    slopes: list[Any]
    """Of each block's chosen lines."""
    best_anchor: Any


class _Pass(NamedTuple):
    bound: Any
    back: _Coefficients
    point: Point
    gradients: tuple[Any, Any]
    """For the mixes and the pushes."""
    push_scales: Any


class _State(NamedTuple):
    step: Any
    tuning: Tuning
    means: Any
    sizes: Any
    found: Found
    best_anchor: Any


Furthest = Callable[[Any], Any] | None
"""`Region.furthest`, unless the threat is a box."""


def no_splits(count: int) -> Splits:
    return Splits(np.zeros((0, count), np.int32), *np.zeros((2, 0, count), np.float32))


def first_tuning(problem: Problem, domain: Domain, splits: Splits, *, cuts: bool) -> Tuning:
    """CROWN's own choices. Cuts rest on the corners of a box, so a ball has none."""
    count, is_box = splits.sign.shape[1], problem.region.threat.is_box
    under = np.float32(domain.upper > -domain.lower) + np.zeros(count, np.float32)
    zeros = np.zeros((len(domain.input_lower), count), np.float32)
    anchor = zeros if is_box and cuts else None
    return Tuning(under, np.zeros_like(under), np.zeros_like(splits.sign), anchor)


def ascend(task: Task, tuning: Tuning, schedule: Schedule, goal: Any, furthest: Furthest) -> Found:
    """One pass, and then the schedule's rounds, until every bound is above the `goal`."""
    xp, lines = namespace(tuning.under), _lines(task, tuning.anchor)
    first = _pass(task, lines, tuning, furthest)
    found = Found(first.bound, first.back.multipliers, tuning, first.point, first.back.on_neurons)
    zeros = jax.tree.map(xp.zeros_like, first.gradients)
    state = _climb(_State(0, tuning, zeros, zeros, found, None), first, first.push_scales, schedule)

    def is_unfinished(state: _State) -> Any:
        return (state.step < schedule.passes) & xp.any(state.found.bound <= goal)

    def one_round(state: _State) -> _State:
        own = lines if (anchor := state.best_anchor) is None else _lines(task, anchor)
        state = state._replace(tuning=state.tuning._replace(anchor=anchor))

        def one_step(state: _State) -> _State:
            last = _pass(task, own, state.tuning, furthest)
            return _climb(state, last, first.push_scales, schedule)

        end = state.step + STEPS_PER_ROUND
        return repeat(lambda state: state.step < end, one_step, state)

    repeat = _while if xp is np else jax.lax.while_loop
    state = repeat(is_unfinished, one_round, state)
    # A push can overshoot by far, so the next ascent starts from the best ones.
    best = state.found.tuning
    return state.found._replace(tuning=state.tuning._replace(pushes=best.pushes))


def _while(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    while condition(state):
        state = body(state)
    return state


def _lines(task: Task, anchor: Any) -> tuple[Side, Side]:
    weights, (lower, upper), xp = task.weights, task.domain[2:], namespace(task.domain.lower)
    at_anchor = None if anchor is None else weights.offset + weights.on_input.times(anchor)
    pairs, sizes = [], [len(activation.slope) for activation in weights.activations]
    for own, _, activation in weights.blocks:
        slack = weights.slack[own]
        near = None if at_anchor is None else Near(at_anchor[own] - slack, at_anchor[own] + slack)
        pairs.append(activation.lines(lower[own], upper[own], near))

    def joined(*parts: Any) -> Any:
        if not (widths := [part.shape[1] for part in parts if part is not None]):
            return None
        filled = (np.float32(0) if part is None else part for part in parts)
        return xp.concat(list(map(xp.broadcast_to, filled, ((n, max(widths)) for n in sizes))))

    under, over = (Side(*map(joined, *side)) for side in zip(*pairs, strict=True))
    return under, over


def _pass(task: Task, lines: tuple[Side, Side], tuning: Tuning, furthest: Furthest) -> _Pass:
    """The bound is the objective's value, with the splits' costs, where its lines make it least."""
    (weights, domain, objective, splits), xp = task, namespace(tuning.under)
    back = _backward(task, lines, tuning)
    t = _lowest_point(domain, back.on_input, furthest)
    point, gains = _forward(weights, lines, tuning, back, t)

    at_splits = splits.neuron, xp.arange(t.shape[1])
    broken = splits.sign * (splits.edge - point.z[at_splits])
    inner = partial(xp.einsum, "ij,ij->j")
    bound = objective.constant + inner(objective.on_input, t) + inner(objective.on_neurons, point.e)
    bound += inner(tuning.pushes, broken) - weights.noise[:, 0] @ abs(back.multipliers.on_rows)

    sides = zip(back.on_sides, gains, strict=True)
    gradients = sum(on * gain for on, gain in sides if gain is not None), broken
    ranges = (weights.reach + weights.slack + _TINY)[splits.neuron, 0]
    outweighs = abs(back.on_input).sum(axis=0) / ranges
    push_scales = abs(back.on_neurons[at_splits]) + tuning.pushes + _LEAST_PUSH * outweighs
    return _Pass(bound, back, point, gradients, push_scales)


def _backward(task: Task, lines: tuple[Side, Side], tuning: Tuning) -> _Coefficients:
    (weights, _, objective, splits), xp = task, namespace(tuning.under)
    under = _plus(lines[0].slope, tuning.under, lines[0].more_slope)
    over = _plus(lines[1].slope, tuning.over, lines[1].more_slope)
    pushed = _scattered(xp.zeros_like(tuning.under), splits, splits.sign * tuning.pushes)
    on_neurons, slopes, on_rows = objective.on_neurons.copy(), list[Any](), list[Any]()
    for own, on_earlier, _ in reversed(weights.blocks):
        slopes.insert(0, over[own] + (on_neurons[own] > 0) * (under[own] - over[own]))
        on_rows.insert(0, on_neurons[own] * slopes[0] - pushed[own])
        on_neurons = on_earlier.add_transposed(on_neurons, on_rows[0])
    found = Multipliers(xp.concat(on_rows), anchor=tuning.anchor)
    on_input = weights.on_input.add_transposed(objective.on_input.copy(), found.on_rows)
    positive = xp.maximum(on_neurons, 0)
    on_sides, best_anchor = (positive, on_neurons - positive), None
    if tuning.anchor is not None:
        cuts = zip(on_sides, (tuning.under, tuning.over), lines, strict=True)
        price = -sum(on * m * s.per_distance for on, m, s in cuts if s.per_distance is not None)
        pull = weights.sizes.add_transposed(xp.zeros_like(on_input), price)
        # As far as it goes, the anchor then cancels each feature's coefficient.
        best_anchor = clip(on_input / (-_TINY - pull), -1, 1)
        on_input, found = on_input + tuning.anchor * pull, found._replace(on_distances=price)
    return _Coefficients(found, on_input, on_neurons, on_sides, slopes, best_anchor)


def _forward(
    weights: Weights, lines: tuple[Side, Side], tuning: Tuning, back: _Coefficients, t: Any
) -> tuple[Point, list[Any]]:
    """Along the chosen lines from t. With how far each side's line rises with its mix."""
    xp, distance = namespace(t), None
    if tuning.anchor is not None:
        distance = weights.reach - weights.sizes.times(tuning.anchor * t)
    extras = [_plus(side.more_intercept, distance, side.per_distance) for side in lines]
    under = _plus(lines[0].intercept, tuning.under, extras[0])
    over = _plus(lines[1].intercept, tuning.over, extras[1])
    intercept = over + (back.on_neurons > 0) * (under - over)
    direct, inputs, e = weights.on_input.times(t) + weights.offset, [], back.on_neurons[:0]
    for (own, on_earlier, _), slope in zip(weights.blocks, back.slopes, strict=True):
        inputs.append(direct[own] + on_earlier.times(e) if len(e) else direct[own])
        e = xp.concat([e, slope * inputs[-1] + intercept[own]])
    z = xp.concat(inputs)
    gains = [_plus(extra, z, side.more_slope) for extra, side in zip(extras, lines, strict=True)]
    return Point(t, z, e), gains


def _lowest_point(domain: Domain, on_input: Any, furthest: Furthest) -> Any:
    """In the box or in the ball, whichever gives the better bound."""
    corner = domain.input_lower + (on_input < 0) * (domain.input_upper - domain.input_lower)
    if furthest is None:
        return corner
    in_ball = np.float32(furthest(-on_input))
    return np.where((on_input * (in_ball - corner)).sum(axis=0) > 0, in_ball, corner)


def _climb(state: _State, last: _Pass, push_scales: Any, schedule: Schedule) -> _State:
    xp, (step, tuning) = namespace(last.bound), state[:2]
    is_better, best = last.bound > state.found.bound, state.found

    def better(new: Any, old: Any) -> Any:
        return new if xp is np and is_better.all() else xp.where(is_better, new, old)

    latest = xp.maximum(1 / xp.float32(step + 1), _LATEST)
    found = Found(
        better(last.bound, best.bound),
        jax.tree.map(better, last.back.multipliers, best.multipliers),
        best.tuning._replace(pushes=better(tuning.pushes, best.tuning.pushes)),
        jax.tree.map(lambda new, mean: mean + latest * (new - mean), last.point, best.point),
        last.back.on_neurons,
    )
    means = jax.tree.map(lambda mean, g: _MOMENTUM * mean + g, state.means, last.gradients)
    sizes = jax.tree.map(lambda size, g: _MEMORY * size + abs(g), state.sizes, last.gradients)
    progress = step / schedule.passes
    rate = schedule.first_rate * (schedule.last_rate / schedule.first_rate) ** progress
    rate *= _weight(_MEMORY, step) / _weight(_MOMENTUM, step)
    mix, push = jax.tree.map(lambda mean, size: rate * mean / (size + _TINY), means, sizes)
    under = mix * (last.back.on_neurons > 0)
    tuning = tuning._replace(
        under=clip(tuning.under + under, 0, 1),
        over=clip(tuning.over + (mix - under), 0, 1),
        pushes=xp.maximum(tuning.pushes + push_scales * push, 0),
    )
    return _State(step + 1, tuning, means, sizes, found, last.back.best_anchor)


def _weight(decay: float, step: Any) -> Any:
    """The sum of the weights in a running total."""
    return (1 - decay ** (step + 1)) / (1 - decay)


def _plus(base: Any, factor: Any, more: Any) -> Any:
    """base + factor * more, where either term may be None."""
    if more is None:
        return base
    return factor * more if base is None else base + factor * more


def _scattered(zeros: Any, splits: Splits, values: Any) -> Any:
    places = splits.neuron, np.arange(zeros.shape[1])
    if isinstance(zeros, np.ndarray):
        np.add.at(zeros, places, values)
        return zeros
    return zeros.at[places].add(values)
