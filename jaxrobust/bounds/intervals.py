"""Interval bounds (Gowal et al., arXiv:1810.12715) for training: differentiable, and no proof.

They leave out rounding, and take a curve's range from a few points on it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust.bounds.graph import read_layers
from jaxrobust.bounds.layers import Affine, Curve, Layer, Maximum
from jaxrobust.core.rows import inner
from jaxrobust.models import Model, heads
from jaxrobust.threats import Threat

_CURVE_POINTS = 9


class Interval(NamedTuple):
    lower: Array
    upper: Array
    anchor: Array
    """At the input, the clean one. After an activation it is the lower end, which saves a pass."""
    radius: Any = None
    """While values are only a rescaled input: an L2 bound on their distance from `anchor`."""
    halves: tuple[Array, Array] | None = None
    """The centre and half the width, where known. The next affine layer then needs no ends."""

    def centred(self) -> tuple[Array, Array]:
        return self.halves or (self.lower / 2 + self.upper / 2, (self.upper - self.lower) / 2)


class Ranges(NamedTuple):
    """What intervals find for a batch. Each range is a pair (lower, upper)."""

    leads: Array
    """Each label's least lead over each class, and 0 over itself."""
    input: tuple[Array, Array]
    relus: list[tuple[Array, Array]]
    """Of what enters each ReLU."""


def interval_margins(model: Model, x: Array, y: Array, threat: Threat) -> Array:
    """Each label's least lead over each class, and infinity for the label itself."""
    return over_rivals(interval_ranges(model, x, y, threat).leads, y)


def over_rivals(leads: Array, y: Array) -> Array:
    return jnp.where(y[:, None] == jnp.arange(leads.shape[1]), jnp.inf, leads)


def interval_ranges(model: Model, x: Array, y: Array, threat: Threat) -> Ranges:
    head = heads.read_head(model.apply, model.params, x[:1])
    layers = read_layers(head, model.params, x[:1], rounding=False)
    classes = jnp.eye(layers[-1].shape[1], dtype=jnp.float32)
    relus = [one for one in layers if isinstance(one, Maximum) and len(one.inputs) == 1]

    def ranges(x: Array, y: Array, threat: Threat) -> Ranges:
        x, threat = jax.tree.map(lambda part: part[None], (x, threat))
        known = _intervals(layers, x, threat)
        leads = jax.vmap(lambda on: _lowest(known, on[None], threat))(classes[y] - classes)
        leads = jnp.where(classes[y] > 0, 0.0, leads)
        return Ranges(leads, known[layers[0]][:2], [known[one.inputs[0]][:2] for one in relus])

    return jax.vmap(ranges)(x, y, threat.take(np.arange(len(x)), x.shape))


def curve_points(layer: Curve, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Evenly spaced inputs from one end to the other, and the curve's values there."""
    places = jnp.linspace(lower, upper, _CURVE_POINTS)
    return places, jax.vmap(layer.formula)(places)


def _intervals(layers: list[Layer], x: Array, threat: Threat) -> dict[Layer, Interval]:
    ends = (jnp.clip(x + sign * threat.limits(x), *threat.bounds) for sign in (-1, 1))
    known = {layers[0]: Interval(next(ends), next(ends), x, threat.l2_radius(x))}
    for layer in layers[1:]:
        inputs = [known[operand] for operand in layer.inputs]
        if isinstance(layer, Affine):
            known[layer] = _affine(layer, inputs)
            continue
        if isinstance(layer, Maximum) and layer.pooling:
            source, pool = layer.pooling
            lower, upper = map(pool, known[source][:2])
        elif isinstance(layer, Maximum):
            a, b = inputs[1:] or (inputs[0], [jnp.float32(0)] * 2)
            lower, upper = map(jnp.maximum, a[:2], b[:2])
        else:
            if isinstance(layer, Curve):
                values = curve_points(layer, *inputs[0][:2])[1]
            else:
                values = jnp.stack([a * b for a in inputs[0][:2] for b in inputs[1][:2]])
            lower, upper = values.min(axis=0), values.max(axis=0)
        known[layer] = Interval(lower, upper, anchor=lower)
    return known


def _affine(layer: Affine, inputs: list[Interval]) -> Interval:
    anchor = layer.apply(*(i.anchor for i in inputs))
    centres, spreads = zip(*(i.centred() for i in inputs), strict=True)
    centre, spread = layer.apply(*centres), layer.absolute(*spreads)
    lower, upper, radius = centre - spread, centre + spread, inputs[0].radius
    if radius is not None and layer.row_norms is not None:
        reach = radius * layer.row_norms()
        return Interval(jnp.fmax(lower, anchor - reach), jnp.fmin(upper, anchor + reach), anchor)
    radius = None if radius is None or layer.stretch is None else radius * layer.stretch
    return Interval(lower, upper, anchor, radius, (centre, spread))


def _lowest(known: dict[Layer, Interval], weights: Array, threat: Threat) -> Array:
    """The weights go back through the last affine layers, whose intervals would lose much."""
    logits = next(reversed(known))
    found, pending = inner(weights, known[logits].anchor), {logits: weights}
    for layer, own in reversed(known.items()):
        if (on := pending.pop(layer, None)) is None:
            continue
        if isinstance(layer, Affine):
            zeros = (jnp.zeros(operand.shape, jnp.float32) for operand in layer.inputs)
            shares = jax.vjp(layer.apply, *zeros)[1](on)
            for operand, share in zip(layer.inputs, shares, strict=True):
                pending[operand] = pending.get(operand, 0) + share
        elif layer.inputs:
            found += inner(on, jnp.where(on < 0, own.upper - own.lower, 0))
        else:
            found -= threat.worst_drop(on, own.anchor)
    return found
