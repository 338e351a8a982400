"""Interval bounds (Gowal et al., arXiv:1810.12715), and each layer's allowance for rounding.

Every layer also has an anchor: its value at the clean input, as computed here. Linear bounds are on
the distance from it, so all that they sum are costs, which cannot cancel.
"""

from collections import Counter
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.bounds.layers import Affine, Layer, Maximum
from jaxrobust.bounds.rounding import DUST, FOLDED, LARGEST, UNIT, gamma
from jaxrobust.threats import Threat, geometry

# Besides its own sum, a layer has this many roundings in finding its centre, radius and ends.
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
    """What a linear bound pays per unit of coefficient for this layer's rounding, and its own."""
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
    """Fills `known`, layer by layer. Without `rounding` it is the plain method, for training."""

    def __init__(self, layers: list[Layer], x: Array, threat: Threat, *, rounding: bool) -> None:
        self._uses, self._rounding = Counter(i for layer in layers for i in layer.inputs), rounding
        eps = threat.limits(x) * (WIDER_BALL if rounding else 1)
        box = Interval(jnp.clip(x - eps, *threat.bounds), jnp.clip(x + eps, *threat.bounds), x)
        if rounding:
            # The user's bounds, and x + eps, have been rounded too.
            noise = jnp.where(box.magnitude < LARGEST, 4 * UNIT * box.magnitude, jnp.inf)
            box = Interval(box.lower - noise, box.upper + noise, x, noise)
        if (radius := threat.l2_radius(x)) is not None and rounding:
            radius = radius * WIDER_BALL + 2 * geometry.l2_norm(noise)
        self.known = {layers[0]: box._replace(radius=radius)}

    @classmethod
    def of(cls, layers: list[Layer], x: Array, threat: Threat, *, rounding: bool) -> "Intervals":
        intervals = cls(layers, x, threat, rounding=rounding)
        for layer in layers[1:]:
            intervals.add(layer)
        return intervals

    def add(self, layer: Layer) -> None:
        inputs = [self.known[operand] for operand in layer.inputs]
        if isinstance(layer, Maximum):
            interval = self._maximum(layer, inputs)
        else:
            assert isinstance(layer, Affine)
            interval = self._affine(layer, inputs)
        self.known[layer] = interval

    def _maximum(self, layer: Maximum, inputs: list[Interval]) -> Interval:
        if layer.pooling:
            source, pool = layer.pooling
            ends = [pool(part) for part in self.known[source][:3]]
        else:
            a, b = inputs[1:] or (inputs[0], [jnp.float32(0)] * 3)
            ends = list(map(jnp.maximum, a[:3], b[:3]))
        if not self._rounding:
            # Interval margins hold from any anchor, and this one saves training a forward pass.
            return Interval(ends[0], ends[1], anchor=ends[0])
        # The lines round a ReLU are found with a few roundings, and their slopes multiply in one.
        gap, passed_on = inputs[0], sum(base.width for base in inputs[2:])
        span = jnp.where(gap.upper > 0, gap.upper - jnp.minimum(gap.lower, 0), 0.0)
        noise = gamma(8 + self._siblings(layer)) * (span + passed_on) + DUST
        return Interval(ends[0], ends[1], ends[2], noise)

    def _affine(self, layer: Affine, inputs: list[Interval]) -> Interval:
        anchor = layer.apply(*(i.anchor for i in inputs))
        if layer.terms:
            centre = layer.apply(*(i.lower / 2 + i.upper / 2 for i in inputs))
            spread = layer.absolute(*(i.width / 2 for i in inputs))
            lower, upper = centre - spread, centre + spread
        else:
            lower, upper = (layer.apply(*(i[end] for i in inputs)) for end in range(2))
            spread = (upper - lower) / 2
        radius, growth = inputs[0].radius, 1 + self._rounding * gamma(layer.terms + 8)
        if radius is not None and layer.row_norms is not None:
            reach = radius * layer.row_norms() * growth
            lower, upper = jnp.fmax(lower, anchor - reach), jnp.fmin(upper, anchor + reach)
        stretch = layer.stretch
        radius = None if radius is None or stretch is None else radius * stretch * growth
        if not self._rounding:
            return Interval(lower, upper, anchor, radius=radius)
        # Or XLA might compute the anchor twice, and round the two differently.
        anchor = lax.optimization_barrier(anchor) if layer.terms else anchor
        noise, total = self._forward_noise(layer, inputs)
        if noise is not None:
            lower, upper = lower - noise, upper + noise
            if radius is not None:
                radius += 2 * geometry.l2_norm(noise)
        # A coefficient on its way back is summed over the fan-out, and with those from other uses.
        roundings = layer.fan_out - (not layer.terms) + self._siblings(layer)
        if roundings:
            backward = gamma(roundings + 2) * 2 * spread + DUST
            noise = backward if noise is None else noise + backward
        return Interval(lower, upper, anchor, noise, total, radius)

    def _forward_noise(self, layer: Affine, inputs: list[Interval]) -> tuple[Any, Sum | None]:
        """How far rounding can move the model's value and our own, together."""
        doubt = layer.doubt and layer.doubt(*(i.magnitude for i in inputs))
        if doubt is not None:
            doubt *= 1 + gamma(layer.terms + _OTHER_ROUNDINGS)
        merged = self._sums_that_go_on(layer, inputs)
        parts = [part or Sum(0, i.magnitude) for part, i in zip(merged, inputs, strict=True)]
        if not layer.terms:
            if not any(merged):
                return doubt, None
            counts, sizes, shared = zip(*parts, strict=True)
            return doubt, Sum(sum(counts), layer.absolute(*sizes), any(shared))
        terms: Any = layer.terms
        if layer.row_norms is not None:
            # The zeros from dead ReLUs add no rounding.
            alive = jnp.count_nonzero((inputs[0].lower != 0) | (inputs[0].upper != 0))
            terms = jnp.float32(jnp.minimum(alive, terms))
        repeats = layer.terms if len(parts) == 1 and layer.offset is None else 1
        roundings = repeats * sum(part.roundings for part in parts) + terms + _OTHER_ROUNDINGS
        offset = 0 if layer.offset is None else layer.offset
        size = layer.absolute(*(part.size for part in parts)) + offset
        error = gamma(roundings) * size
        if any(merged):
            # A part has paid for its own rounding, unless another use rounds it differently.
            unpaid = (
                p.size * (gamma(roundings) + gamma(p.roundings) * (1 if p.is_shared else -1))
                for p in parts
            )
            error = layer.absolute(*unpaid) + gamma(roundings) * offset
        noise = 2 * error + layer.terms * FOLDED
        if doubt is not None:
            noise, size = noise + doubt, size + doubt
        return jnp.where(size < LARGEST, noise, jnp.inf), Sum(roundings, size + FOLDED)

    def _sums_that_go_on(self, layer: Affine, inputs: list[Interval]) -> list[Sum | None]:
        """A sum that is only moved, scaled or added to may never be formed by itself.

        A product may start from its bias, and XLA drops idle layers and then regroups the rest.
        """
        goes_on = layer.only_adds or layer.terms <= 1
        return [
            total._replace(is_shared=total.is_shared or self._uses[operand] * layer.fan_out > 1)
            if goes_on and (total := interval.total)
            else None
            for operand, interval in zip(layer.inputs, inputs, strict=True)
        ]

    def _siblings(self, layer: Layer) -> int:
        return max(self._uses[operand] for operand in layer.inputs) - 1
