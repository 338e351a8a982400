"""Linear bounds, passed backwards through the graph.

CROWN is Zhang et al., arXiv:1811.00866; optimising its slopes is Xu et al., arXiv:2011.13824.
No layer becomes a matrix: coefficients go through each layer's own transpose, a chunk at a time.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxrobust import tracing
from jaxrobust.arrays import inner
from jaxrobust.certify.propagation.intervals import WIDER_BALL, Interval, Intervals
from jaxrobust.certify.propagation.rounding import DUST, LARGEST, UNIT, gamma
from jaxrobust.certify.propagation.steps import Affine, Maximum, Step
from jaxrobust.threats import Threat

_NEURONS_AT_ONCE = 32
_CLASSES_AT_ONCE = 32


@dataclass(frozen=True)
class Bounds:
    """What is known of one example `x`, which has a batch axis of 1."""

    known: dict[Step, Interval]
    x: Array
    threat: Threat

    def lowest(self, output: Step, weights: Array, slopes: dict[Step, Array] | None) -> Array:
        """A lower bound on sum(weights * output), for weights of 0 but for a 1, a -1 or both.

        `slopes` overrides CROWN's choice for some maxima. With None, intervals take over at the
        first maximum on the way back. The bound is the value at the anchors less a sum of costs.
        """
        at_anchor, graph = inner(weights, self.known[output].anchor), tracing.in_order(output)
        pending, cost = {output: weights}, 2 * UNIT * jnp.abs(at_anchor)
        for step in reversed(graph):
            if step not in pending:
                continue
            weights, interval = pending.pop(step), self.known[step]
            passed: Any = ()
            if isinstance(step, Maximum):
                falls, rises, passed = self._relaxed(step, weights, slopes)
                cost += inner(jnp.maximum(weights, 0), falls + interval.noise)
                cost += inner(jnp.maximum(-weights, 0), rises + interval.noise)
            elif interval.noise is not None:
                cost += inner(jnp.abs(weights), interval.noise)
            if isinstance(step, Affine):
                zeros = (jnp.zeros(operand.shape, jnp.float32) for operand in step.inputs)
                passed = zip(step.inputs, jax.vjp(step.apply, *zeros)[1](weights), strict=True)
            elif not step.inputs:
                cost += self.threat.worst_drop(weights, self.x) * WIDER_BALL
            for operand, share in passed:
                pending[operand] = pending[operand] + share if operand in pending else share
        additions = max(math.prod(step.shape) for step in graph) + 3 * len(graph)
        # Any product on the way may have underflowed, and lost that much of a coefficient.
        products = sum(math.prod(s.shape) * (getattr(s, "terms", 0) + 2) for s in graph)
        found = at_anchor - cost * (1 + gamma(additions + 8)) - products * DUST * LARGEST
        # A value that is too large, or is not a number, has made some cost infinite or NaN.
        return jnp.where(jnp.isnan(found), -jnp.inf, found)

    def _relaxed(
        self, step: Maximum, weights: Array, slopes: dict[Step, Array] | None
    ) -> tuple[Array, Array, list[tuple[Step, Array]]]:
        """How far a maximum's lines lie below and above its anchor, and what they pass on."""
        if slopes is None:
            own = self.known[step]
            return own.anchor - own.lower, own.upper - own.anchor, []
        gap = self.known[step.inputs[0]]
        (below, above, intercept), value = (
            relaxation(gap, slopes.get(step)),
            jax.nn.relu(gap.anchor),
        )
        on_gap = weights * jnp.where(weights > 0, below, above)
        passed = [(step.inputs[0], on_gap), *((base, weights) for base in step.inputs[2:])]
        return value - below * gap.anchor, above * gap.anchor + intercept - value, passed

    def floors(self, logits: Step, rows: Array, slopes: dict[Step, Array] | None) -> Array:
        """A lower bound for each row of weights: -inf if there is none, and inf for all zeros."""

        def lowest(weights: Array) -> Array:
            return self.lowest(logits, weights[None], slopes)

        chunks = math.ceil(len(rows) / _CLASSES_AT_ONCE)
        if chunks == 1:
            found = jax.vmap(lowest)(rows)
        else:
            padded = jnp.resize(rows, (chunks, _CLASSES_AT_ONCE, rows.shape[1]))
            found = lax.map(jax.vmap(lowest), padded).ravel()[: len(rows)]
        return jnp.where(rows.any(axis=1), found, jnp.inf)


def relaxation(gap: Interval, slope: Array | None) -> tuple[Array, Array, Array]:
    """Lines round relu on an interval: the lower slope, the upper slope and its intercept."""
    lower, upper = jnp.minimum(gap.lower, 0), jnp.maximum(gap.upper, 0)
    is_open, settled = (lower < 0) & (upper > 0), jnp.float32(upper > 0)
    chord = jnp.where(is_open, upper / (upper - lower), settled)
    slope = jnp.float32(upper > -lower) if slope is None else slope
    # However the chord's slope was rounded, the line must clear both ends.
    intercept = jnp.maximum(-chord * lower, upper - chord * upper)
    return jnp.where(is_open, slope, settled), chord, intercept


def tightened(steps: list[Step], x: Array, threat: Threat, neurons: Array, most: int) -> Bounds:
    """Intervals, with CROWN's bounds at each maximum whose winner they leave open.

    Each layer's loosest `neurons` are tightened. That number may be traced, up to `most`.
    """
    intervals = Intervals(steps, x, threat, rounding=True)
    bounds = Bounds(intervals.known, x, threat)
    gaps = {step.inputs[0] for step in steps if isinstance(step, Maximum)}
    for step in steps[1:]:
        intervals.add(step)
        if step in gaps and not _interval_is_exact(step, threat):
            bounds.known[step] = _tighten(bounds, step, neurons, most)
    return bounds


def _interval_is_exact(step: Step, threat: Threat) -> bool:
    """True up to the first weight layer, and straight after it in L-infinity."""
    mixing = [s for s in tracing.in_order(step)[1:] if getattr(s, "stretch", None) is None]
    one_layer = len(mixing) == 1 and getattr(mixing[0], "row_norms", None) is not None
    return not mixing or (one_layer and threat.order == math.inf)


def _tighten(bounds: Bounds, step: Step, wanted: Array, most: int) -> Interval:
    """The end nearer zero goes first: that often settles the sign, and the other is not needed."""
    interval = bounds.known[step]
    # Lower bounds on each neuron, and on its negation.
    floors = jnp.stack([interval.lower.ravel(), -interval.upper.ravel()])
    nearer, size = floors.argmax(axis=0), floors.shape[1]
    loosest = lax.top_k(-floors.max(axis=0), min(most, size))[1]

    def sweep(turn: Array, floors: Array) -> Array:
        is_open = (floors.max(axis=0)[loosest] < 0) & (jnp.arange(len(loosest)) < wanted)
        queue = loosest[jnp.nonzero(is_open, size=len(loosest))[0]]

        def chunk(index: Array, floors: Array) -> Array:
            neurons = queue.take(
                index * _NEURONS_AT_ONCE + jnp.arange(_NEURONS_AT_ONCE), mode="clip"
            )
            ends = (nearer[neurons] + turn) % 2
            units = jax.nn.one_hot(neurons, size, dtype=jnp.float32) * jnp.float32(
                1 - 2 * ends[:, None]
            )
            found = jax.vmap(partial(bounds.lowest, step, slopes={}))(
                units.reshape(-1, *step.shape)
            )
            return floors.at[ends, neurons].max(found)

        return lax.fori_loop(0, -(-is_open.sum() // _NEURONS_AT_ONCE), chunk, floors)

    lower, negated_upper = lax.fori_loop(0, 2, sweep, floors).reshape(2, *step.shape)
    return interval._replace(lower=lower, upper=-negated_upper)


def optimise(
    bounds: Bounds, logits: Step, leads: Array, margins: Array, goal: Array, steps: int
) -> Array:
    """Raise the lowest margins by tuning the lower slopes, until all pass `goal` or one fails.

    `leads` has the weights on the logits for each margin.
    """
    maxima = [step for step in bounds.known if isinstance(step, Maximum)]
    start = [relaxation(bounds.known[step.inputs[0]], None)[0] for step in maxima]
    rate = optax.cosine_decay_schedule(0.3, steps, alpha=0.03)
    adam = optax.adam(lambda count: jnp.float32(rate(count)))

    def raise_lowest(state: tuple[Array, Array]) -> tuple[Array, Array]:
        margins, tried = state
        rival = margins.argmin()

        def lead(slopes: list[Array]) -> Array:
            return bounds.lowest(logits, leads[rival, None], dict(zip(maxima, slopes, strict=True)))

        def ascend(state: tuple[Any, ...]) -> tuple[Any, ...]:
            index, best, slopes, memory = state
            value, gradient = jax.value_and_grad(lead)(slopes)
            updates, memory = adam.update(gradient, memory)
            slopes = jax.tree.map(lambda s, u: jnp.clip(s - u, 0, 1), slopes, updates)
            return index + 1, jnp.fmax(best, value), slopes, memory

        first = 0, margins[rival], start, adam.init(start)
        best = lax.while_loop(lambda s: (s[0] < steps) & (s[1] <= goal), ascend, first)[1]
        return margins.at[rival].set(best), tried.at[rival].set(True)

    def worth_trying(state: tuple[Array, Array]) -> Array:
        margins, tried = state
        return (margins.min() <= goal) & ~tried[margins.argmin()]

    return lax.while_loop(worth_trying, raise_lowest, (margins, jnp.zeros(len(margins), bool)))[0]
