"""Interval bounds (Gowal et al., arXiv:1810.12715), and each step's allowance for rounding.

Every step also has an anchor: its value at the clean input, as computed here. Linear bounds are on
the distance from it, so all that they sum are costs, which cannot cancel.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import geometry
from jaxrobust.certify.propagation.rounding import DUST, FOLDED, LARGEST, UNIT, gamma
from jaxrobust.certify.propagation.steps import Affine, Maximum, Step
from jaxrobust.threats import Threat

# Besides its own sum, a step has this many roundings in finding its centre, radius and ends.
_OTHER_ROUNDINGS = 5

WIDER_BALL = 1 + 2.0**-18
"""Proofs cover this times eps, and so any point that passes a float32 test of its norm."""


class Sum(NamedTuple):
    """A value that is a sum: how many roundings it may hold, and its terms' total magnitude."""

    roundings: Any
    size: Array
    is_shared: bool = False


class Interval(NamedTuple):
    lower: Array
    upper: Array
    anchor: Any = None
    noise: Any = None
    """What a linear bound pays per unit of coefficient for this step's rounding, and its own."""
    total: Sum | None = None
    radius: Any = None
    """While values are only a rescaled input: an L2 bound on their distance from `anchor`."""

    @property
    def magnitude(self) -> Array:
        """Never so small that factors whose product overflows could leave it under `LARGEST`."""
        return jnp.maximum(jnp.abs(self.lower), jnp.abs(self.upper)) + FOLDED

    @property
    def width(self) -> Array:
        return self.upper - self.lower


class Intervals:
    """Fills `known`, step by step. Without `rounding` it is the plain method, for training."""

    def __init__(self, steps: list[Step], x: Array, threat: Threat, *, rounding: bool) -> None:
        self._uses, self._rounding = Counter(i for step in steps for i in step.inputs), rounding
        eps = threat.limits(x) * (WIDER_BALL if rounding else 1)
        box = Interval(threat.clip(x - eps), threat.clip(x + eps), x)
        if rounding:
            # The user's bounds, and x + eps, have been rounded too.
            noise = jnp.where(box.magnitude < LARGEST, 4 * UNIT * box.magnitude, jnp.inf)
            box = Interval(box.lower - noise, box.upper + noise, x, noise)
        if threat.order != math.inf:
            box = box._replace(radius=eps.max() + (2 * geometry.l2_norm(noise) if rounding else 0))
        self.known = {steps[0]: box}

    @classmethod
    def of(cls, steps: list[Step], x: Array, threat: Threat, *, rounding: bool) -> "Intervals":
        intervals = cls(steps, x, threat, rounding=rounding)
        for step in steps[1:]:
            intervals.add(step)
        return intervals

    def add(self, step: Step) -> None:
        inputs = [self.known[operand] for operand in step.inputs]
        if isinstance(step, Maximum):
            interval = self._maximum(step, inputs)
        else:
            assert isinstance(step, Affine)
            interval = self._affine(step, inputs)
        self.known[step] = interval

    def _maximum(self, step: Maximum, inputs: list[Interval]) -> Interval:
        if step.pooling:
            source, pool = step.pooling
            ends = [pool(part) for part in self.known[source][:3]]
        else:
            a, b = inputs[1:] or (inputs[0], [jnp.float32(0)] * 3)
            ends = list(map(jnp.maximum, a[:3], b[:3]))
        interval = Interval(ends[0], ends[1], anchor=ends[2])
        if not self._rounding:
            return interval
        # The lines round a ReLU are found with a few roundings, and their slopes multiply in one.
        gap, passed_on = inputs[0], sum(base.width for base in inputs[2:])
        span = jnp.where(gap.upper > 0, gap.upper - jnp.minimum(gap.lower, 0), 0.0)
        noise = gamma(8 + self._siblings(step)) * (span + passed_on) + DUST
        return interval._replace(noise=noise)

    def _affine(self, step: Affine, inputs: list[Interval]) -> Interval:
        anchor = step.apply(*(i.anchor for i in inputs))
        if step.terms:
            centre = step.apply(*(i.lower / 2 + i.upper / 2 for i in inputs))
            spread = step.absolute(*(i.width / 2 for i in inputs))
            lower, upper = centre - spread, centre + spread
        else:
            lower, upper = (step.apply(*(i[end] for i in inputs)) for end in range(2))
            spread = (upper - lower) / 2
        radius, growth = inputs[0].radius, 1 + self._rounding * gamma(step.terms + 8)
        if radius is not None and step.row_norms is not None:
            reach = radius * step.row_norms() * growth
            lower, upper = jnp.fmax(lower, anchor - reach), jnp.fmin(upper, anchor + reach)
        radius = None if radius is None or step.stretch is None else radius * step.stretch * growth
        if not self._rounding:
            return Interval(lower, upper, anchor, radius=radius)
        # Or XLA might compute the anchor twice, and round the two differently.
        anchor = lax.optimization_barrier(anchor) if step.terms else anchor
        noise, total = self._forward_noise(step, inputs)
        if noise is not None:
            lower, upper = lower - noise, upper + noise
            if radius is not None:
                radius += 2 * geometry.l2_norm(noise)
        # A coefficient on its way back is summed over the fan-out, and with those from other uses.
        roundings = step.fan_out - (not step.terms) + self._siblings(step)
        if roundings:
            backward = gamma(roundings + 2) * 2 * spread + DUST
            noise = backward if noise is None else noise + backward
        return Interval(lower, upper, anchor, noise, total, radius)

    def _forward_noise(self, step: Affine, inputs: list[Interval]) -> tuple[Any, Sum | None]:
        """How far rounding can move the model's value and our own, together."""
        doubt = step.doubt and step.doubt(*(i.magnitude for i in inputs))
        if doubt is not None:
            doubt *= 1 + gamma(step.terms + _OTHER_ROUNDINGS)
        merged = self._sums_that_go_on(step, inputs)
        parts = [part or Sum(0, i.magnitude) for part, i in zip(merged, inputs, strict=True)]
        if not step.terms:
            if not any(merged):
                return doubt, None
            counts, sizes, shared = zip(*parts, strict=True)
            return doubt, Sum(sum(counts), step.absolute(*sizes), any(shared))
        terms: Any = step.terms
        if step.row_norms is not None:
            # The zeros from dead ReLUs add no rounding.
            alive = jnp.count_nonzero((inputs[0].lower != 0) | (inputs[0].upper != 0))
            terms = jnp.float32(jnp.minimum(alive, terms))
        repeats = step.terms if len(parts) == 1 and step.offset is None else 1
        roundings = repeats * sum(part.roundings for part in parts) + terms + _OTHER_ROUNDINGS
        offset = 0 if step.offset is None else step.offset
        size = step.absolute(*(part.size for part in parts)) + offset
        error = gamma(roundings) * size
        if any(merged):
            # A part has paid for its own rounding, unless another use rounds it differently.
            unpaid = (
                p.size * (gamma(roundings) + gamma(p.roundings) * (1 if p.is_shared else -1))
                for p in parts
            )
            error = step.absolute(*unpaid) + gamma(roundings) * offset
        noise = 2 * error + step.terms * FOLDED
        if doubt is not None:
            noise, size = noise + doubt, size + doubt
        return jnp.where(size < LARGEST, noise, jnp.inf), Sum(roundings, size + FOLDED)

    def _sums_that_go_on(self, step: Affine, inputs: list[Interval]) -> list[Sum | None]:
        """A sum that is only moved, scaled or added to may never be formed by itself.

        A product may start from its bias, and XLA drops idle steps and then regroups the rest.
        """
        goes_on = step.only_adds or step.terms <= 1
        return [
            total._replace(is_shared=total.is_shared or self._uses[operand] * step.fan_out > 1)
            if goes_on and (total := interval.total)
            else None
            for operand, interval in zip(step.inputs, inputs, strict=True)
        ]

    def _siblings(self, step: Step) -> int:
        return max(self._uses[operand] for operand in step.inputs) - 1
