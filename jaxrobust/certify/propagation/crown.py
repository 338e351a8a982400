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

from jaxrobust import jaxprs
from jaxrobust.certify.propagation.graph import Affine, Maximum, Step
from jaxrobust.certify.propagation.intervals import (
    ALLOWANCE,
    Interval,
    input_interval,
    step_interval,
)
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
        """A lower bound on sum(weights * output).

        `slopes` overrides CROWN's choice for some maxima. With None, intervals take over at the
        first maximum on the way back.
        """
        pending, total = {output: weights}, jnp.float32(0)
        for step in reversed(jaxprs.in_order(output)):
            if step not in pending:
                continue
            weights, interval = pending.pop(step), self.known[step]
            if interval.noise is not None:
                total -= _dot(jnp.abs(weights), interval.noise)
            passed: Any = ()
            if isinstance(step, Affine):
                zeros = (jnp.zeros(operand.shape, jnp.float32) for operand in step.inputs)
                offset, transpose = jax.vjp(step.apply, *zeros)
                total += _dot(weights, offset)
                passed = zip(step.inputs, transpose(weights), strict=True)
            elif not isinstance(step, Maximum):
                total += self._lowest_on_input(weights)
            elif slopes is None:
                total += jnp.sum(weights * jnp.where(weights > 0, interval.lower, interval.upper))
            else:
                below, above, intercept = relaxation(self.known[step.inputs[0]], slopes.get(step))
                total += _dot(jnp.minimum(weights, 0), intercept)
                on_gap = weights * jnp.where(weights > 0, below, above)
                passed = [(step.inputs[0], on_gap), *((b, weights) for b in step.inputs[2:])]
            for operand, share in passed:
                pending[operand] = pending[operand] + share if operand in pending else share
        return total

    def margins(self, logits: Step, label: Array, slopes: dict[Step, Array] | None) -> Array:
        """A lower bound on the label's lead over each class; infinite for the label itself."""
        classes = jnp.arange(logits.shape[1])

        def lead(rival: Array) -> Array:
            return self.lowest(logits, _lead_weights(logits, label, rival), slopes)

        if len(classes) <= _CLASSES_AT_ONCE:
            return jnp.where(classes == label, jnp.inf, jax.vmap(lead)(classes))
        chunks = jnp.resize(classes, (math.ceil(len(classes) / _CLASSES_AT_ONCE), _CLASSES_AT_ONCE))
        return jnp.where(
            classes == label, jnp.inf, lax.map(jax.vmap(lead), chunks).ravel()[classes]
        )

    def is_finite(self) -> Array:
        """A comparison with NaN can pass for a dead ReLU, so no bound counts unless this holds."""
        return jnp.isfinite(sum(jnp.sum(i.upper - i.lower) for i in self.known.values()))

    def _lowest_on_input(self, weights: Array) -> Array:
        up, down = (self.threat.room(self.x, jnp.float32(sign)) for sign in (1, -1))
        drop = _dot(jnp.maximum(weights, 0), jnp.minimum(down, self.threat.eps))
        drop -= _dot(jnp.minimum(weights, 0), jnp.minimum(up, self.threat.eps))
        if self.threat.order != math.inf:
            movable = jnp.where(jnp.where(weights > 0, down, up) > 0, weights, 0.0).ravel()
            dual = optax.safe_norm(movable, 1e-15, ord=self.threat.dual_order)
            drop = jnp.minimum(drop, self.threat.eps * dual)
        return _dot(weights, self.x) - drop


def relaxation(gap: Interval, slope: Array | None) -> tuple[Array, Array, Array]:
    """Lines round relu on an interval: the lower slope, the upper slope and its intercept."""
    lower, upper = jnp.minimum(gap.lower, 0), jnp.maximum(gap.upper, 0)
    chord = jnp.where(upper > lower, upper / (upper - lower), 0.0)
    slope = jnp.float32(upper > -lower) if slope is None else slope
    return jnp.where((lower < 0) & (upper > 0), slope, chord), chord, -chord * lower


def tightened(steps: list[Step], x: Array, threat: Threat, neurons: Array, most: int) -> Bounds:
    """Intervals, with CROWN's bounds at each maximum whose winner they leave open.

    Each layer's loosest `neurons` are tightened. That number may be traced, up to `most`.
    """
    bounds = Bounds({steps[0]: input_interval(x, threat, ALLOWANCE)}, x, threat)
    gaps = {step.inputs[0] for step in steps if isinstance(step, Maximum)}
    for step in steps[1:]:
        bounds.known[step] = step_interval(step, bounds.known, ALLOWANCE)
        if step in gaps and not _interval_is_exact(step, threat):
            bounds.known[step] = _tighten(bounds, step, neurons, most)
    return bounds


def _interval_is_exact(step: Step, threat: Threat) -> bool:
    """True up to the first weight layer, and straight after it in L-infinity."""
    mixing = [s for s in jaxprs.in_order(step)[1:] if getattr(s, "stretch", None) is None]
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
    bounds: Bounds, logits: Step, label: Array, margins: Array, goal: Array, steps: int
) -> Array:
    """Raise the lowest margins by tuning the lower slopes, until all pass `goal` or one fails."""
    maxima = [step for step in bounds.known if isinstance(step, Maximum)]
    start = [relaxation(bounds.known[step.inputs[0]], None)[0] for step in maxima]
    adam = optax.adam(optax.cosine_decay_schedule(0.3, steps, alpha=0.03))

    def raise_lowest(state: tuple[Array, Array]) -> tuple[Array, Array]:
        margins, tried = state
        rival = margins.argmin()

        def lead(slopes: list[Array]) -> Array:
            weights = _lead_weights(logits, label, rival)
            return bounds.lowest(logits, weights, dict(zip(maxima, slopes, strict=True)))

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


def _dot(a: Array, b: Array) -> Array:
    """On a CPU this is several times faster than a sum of products."""
    return a.ravel() @ b.ravel()


def _lead_weights(logits: Step, label: Array, rival: Array) -> Array:
    classes = jnp.arange(logits.shape[1])[None]
    return jnp.float32(classes == label) - jnp.float32(classes == rival)
