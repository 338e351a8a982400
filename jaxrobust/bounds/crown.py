"""Linear bounds, passed backwards through the graph.

CROWN is Zhang et al., arXiv:1811.00866; optimising its slopes is Xu et al., arXiv:2011.13824.
No layer becomes a matrix: coefficients go through each layer's own transpose, a chunk at a time.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxrobust.bounds.intervals import WIDER_BALL, Interval, Intervals
from jaxrobust.bounds.layers import Affine, Layer, Maximum
from jaxrobust.bounds.rounding import DUST, LARGEST, UNIT, gamma
from jaxrobust.compiler import tracing
from jaxrobust.core.rows import inner, padded, round_up
from jaxrobust.threats import Threat

# A backward pass takes the memory of a batch this large.
_NEURONS_AT_ONCE = _CLASSES_AT_ONCE = 32
# Slopes lie between 0 and 1. Adam's first steps can cross that range, and its last are this share.
_FIRST_RATE, _LAST_SHARE = 0.3, 0.03


@dataclass(frozen=True)
class Bounds:
    """What is known of one example `x`, which has a batch axis of 1."""

    known: dict[Layer, Interval]
    x: Array
    threat: Threat

    def lowest(self, output: Layer, weights: Array, slopes: dict[Layer, Array] | None) -> Array:
        """A lower bound on sum(weights * output), for weights of 0 but for a 1, a -1 or both.

        `slopes` overrides CROWN's choice for some maxima. With None, intervals take over at the
        first maximum on the way back. The bound is the value at the anchors less a sum of costs.
        """
        at_anchor, graph = inner(weights, self.known[output].anchor), tracing.in_order(output)
        pending, cost = {output: weights}, 2 * UNIT * jnp.abs(at_anchor)
        for layer in reversed(graph):
            if layer not in pending:
                continue
            weights, interval = pending.pop(layer), self.known[layer]
            passed: Any = ()
            if isinstance(layer, Maximum) and interval.noise is None:
                # Only in training, where the anchor is the lower end and nothing lies below it.
                cost -= inner(weights, jnp.where(weights < 0, interval.width, 0))
            elif isinstance(layer, Maximum):
                falls, rises, passed = self._relaxed(layer, weights, slopes)
                cost += inner(jnp.maximum(weights, 0), falls + interval.noise)
                cost += inner(jnp.maximum(-weights, 0), rises + interval.noise)
            elif interval.noise is not None:
                cost += inner(jnp.abs(weights), interval.noise)
            if isinstance(layer, Affine):
                zeros = (jnp.zeros(operand.shape, jnp.float32) for operand in layer.inputs)
                passed = zip(layer.inputs, jax.vjp(layer.apply, *zeros)[1](weights), strict=True)
            elif not layer.inputs:
                cost += self.threat.worst_drop(weights, self.x) * WIDER_BALL
            for operand, share in passed:
                pending[operand] = pending[operand] + share if operand in pending else share
        additions = max(math.prod(layer.shape) for layer in graph) + 3 * len(graph)
        # Any product on the way may have underflowed, and lost that much of a coefficient.
        products = sum(math.prod(s.shape) * (getattr(s, "terms", 0) + 2) for s in graph)
        found = at_anchor - cost * (1 + gamma(additions + 8)) - products * DUST * LARGEST
        # A value that is too large, or is not a number, has made some cost infinite or NaN.
        return jnp.where(jnp.isnan(found), -jnp.inf, found)

    def _relaxed(
        self, layer: Maximum, weights: Array, slopes: dict[Layer, Array] | None
    ) -> tuple[Array, Array, list[tuple[Layer, Array]]]:
        """How far a maximum's lines lie below and above its anchor, and what they pass on."""
        if slopes is None:
            own = self.known[layer]
            return own.anchor - own.lower, own.upper - own.anchor, []
        gap = self.known[layer.inputs[0]]
        below, above, intercept = relaxation(gap, slopes.get(layer))
        value = jax.nn.relu(gap.anchor)
        on_gap = weights * jnp.where(weights > 0, below, above)
        passed = [(layer.inputs[0], on_gap), *((base, weights) for base in layer.inputs[2:])]
        return value - below * gap.anchor, above * gap.anchor + intercept - value, passed

    def floors(self, logits: Layer, rows: Array, slopes: dict[Layer, Array] | None) -> Array:
        """A lower bound for each row of weights: -inf if there is none, and inf for all zeros."""

        def lowest(weights: Array) -> Array:
            return self.lowest(logits, weights[None], slopes)

        if len(rows) <= _CLASSES_AT_ONCE:
            found = jax.vmap(lowest)(rows)
        else:
            chunks = padded(rows, round_up(len(rows), _CLASSES_AT_ONCE))
            chunks = chunks.reshape(-1, _CLASSES_AT_ONCE, rows.shape[1])
            found = lax.map(jax.vmap(lowest), chunks).ravel()[: len(rows)]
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


def tightened(layers: list[Layer], x: Array, threat: Threat, neurons: Array, most: int) -> Bounds:
    """Intervals, with CROWN's bounds at each maximum whose winner they leave open.

    Each layer's loosest `neurons` are tightened. That number may be traced, up to `most`.
    """
    intervals = Intervals(layers, x, threat, rounding=True)
    bounds = Bounds(intervals.known, x, threat)
    gaps = {layer.inputs[0] for layer in layers if isinstance(layer, Maximum)}
    for layer in layers[1:]:
        intervals.add(layer)
        if layer in gaps and not _interval_is_exact(layer, threat):
            bounds.known[layer] = _tighten(bounds, layer, neurons, most)
    return bounds


def _interval_is_exact(layer: Layer, threat: Threat) -> bool:
    """True up to the first weight layer, and straight after it if the threat is a box."""
    mixing = [s for s in tracing.in_order(layer)[1:] if getattr(s, "stretch", None) is None]
    one_layer = len(mixing) == 1 and getattr(mixing[0], "row_norms", None) is not None
    return not mixing or (one_layer and threat.is_box)


def _tighten(bounds: Bounds, layer: Layer, wanted: Array, most: int) -> Interval:
    """The end nearer zero goes first: that often settles the sign, and the other is not needed."""
    interval = bounds.known[layer]
    # Lower bounds on each neuron, and on its negation.
    floors = jnp.stack([interval.lower.ravel(), -interval.upper.ravel()])
    nearer, size = floors.argmax(axis=0), floors.shape[1]
    loosest = lax.top_k(-floors.max(axis=0), min(most, size))[1]

    def sweep(turn: Array, floors: Array) -> Array:
        is_open = (floors.max(axis=0)[loosest] < 0) & (jnp.arange(len(loosest)) < wanted)
        queue = loosest[jnp.nonzero(is_open, size=len(loosest))[0]]

        def chunk(index: Array, floors: Array) -> Array:
            places = index * _NEURONS_AT_ONCE + jnp.arange(_NEURONS_AT_ONCE)
            neurons = queue.take(places, mode="clip")
            ends = (nearer[neurons] + turn) % 2
            units = jax.nn.one_hot(neurons, size, dtype=jnp.float32)
            units = (units * jnp.float32(1 - 2 * ends[:, None])).reshape(-1, *layer.shape)
            found = jax.vmap(partial(bounds.lowest, layer, slopes={}))(units)
            return floors.at[ends, neurons].max(found)

        return lax.fori_loop(0, -(-is_open.sum() // _NEURONS_AT_ONCE), chunk, floors)

    lower, negated_upper = lax.fori_loop(0, 2, sweep, floors).reshape(2, *layer.shape)
    return interval._replace(lower=lower, upper=-negated_upper)


class _Tuning(NamedTuple):
    step: Any
    best: Array
    slopes: list[Array]
    memory: optax.OptState


def optimise(
    bounds: Bounds, logits: Layer, leads: Array, margins: Array, goal: Array, steps: int
) -> Array:
    """Raise the lowest margins by tuning the lower slopes, until all pass `goal` or one fails.

    `leads` has the weights on the logits for each margin.
    """
    maxima = [layer for layer in bounds.known if isinstance(layer, Maximum)]
    start = [relaxation(bounds.known[layer.inputs[0]], None)[0] for layer in maxima]
    rate = optax.cosine_decay_schedule(_FIRST_RATE, steps, alpha=_LAST_SHARE)
    adam = optax.adam(lambda count: jnp.float32(rate(count)))

    def raise_lowest(state: tuple[Array, Array]) -> tuple[Array, Array]:
        margins, tried = state
        rival = margins.argmin()

        def lead(slopes: list[Array]) -> Array:
            return bounds.lowest(logits, leads[rival, None], dict(zip(maxima, slopes, strict=True)))

        def ascend(state: _Tuning) -> _Tuning:
            value, gradient = jax.value_and_grad(lead)(state.slopes)
            updates, memory = adam.update(gradient, state.memory)
            slopes = jax.tree.map(lambda s, u: jnp.clip(s - u, 0, 1), state.slopes, updates)
            return _Tuning(state.step + 1, jnp.fmax(state.best, value), slopes, memory)

        first = _Tuning(0, margins[rival], start, adam.init(start))
        best = lax.while_loop(lambda s: (s.step < steps) & (s.best <= goal), ascend, first).best
        return margins.at[rival].set(best), tried.at[rival].set(True)

    def worth_trying(state: tuple[Array, Array]) -> Array:
        margins, tried = state
        return (margins.min() <= goal) & ~tried[margins.argmin()]

    return lax.while_loop(worth_trying, raise_lowest, (margins, jnp.zeros(len(margins), bool)))[0]
