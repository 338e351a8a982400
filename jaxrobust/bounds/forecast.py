"""A guess, from one forward pass, at how loose linear bounds would be. It proves nothing.

A weighted sum of Cauchy draws has the weights' L1 norm as its scale, and that is how far a linear
function moves over a box. So a few draws, passed through each ReLU's chord and joined there by new
ones for its error, estimate every neuron's radius at once (Wong et al., arXiv:1805.12514).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.bounds import comparison
from jaxrobust.bounds.graph import read_layers
from jaxrobust.bounds.intervals import curve_points
from jaxrobust.bounds.layers import Affine, Curve, Layer, Maximum
from jaxrobust.models import Model
from jaxrobust.threats import Threat

_DRAWS = 12
# The layers share one table of draws, which repeats, and each reads from further along it.
_PERIOD, _STRIDE = 16_381, 101
# The rows of `_Spread.points`. The rest are the centre of the linear bound, moved by each draw.
_CLEAN, _MIDDLE, _CENTRE, _MOVED = 0, 1, 2, slice(3, None)


class _Spread(NamedTuple):
    points: Array
    radius: Array
    """Of the interval round the point `_MIDDLE`."""

    def ends(self) -> tuple[Array, Array]:
        centre, middle = self.points[_CENTRE], self.points[_MIDDLE]
        scale = jnp.exp(jnp.log(jnp.abs(self.points[_MOVED] - centre)).mean(axis=0))
        least, most = middle - self.radius, middle + self.radius
        # Where the draws have overflowed, the interval stands.
        lower, upper = jnp.fmax(centre - scale, least), jnp.fmin(centre + scale, most)
        return jnp.minimum(lower, most), jnp.maximum(upper, least)


def looseness(model: Model, x: Array, y: Array, threat: Threat) -> Array:
    """For a batch of 1: how many times its lead the bounds would lose. Under 1 would be a proof."""
    layers = read_layers(comparison.head_for(model, 1, x), model.params, x, rounding=False)
    width = max(math.prod(layer.shape) for layer in layers) + _STRIDE * len(layers)
    table = np.zeros((_MOVED.start + _DRAWS, _PERIOD), np.float32)
    table[_MOVED] = np.random.default_rng(0).standard_cauchy((_DRAWS, _PERIOD))
    repeated = jnp.tile(table, (1, math.ceil(width / _PERIOD)))
    logits = _through(layers, x, threat, lax.optimization_barrier(repeated))
    own = jax.tree.map(lambda part: part[..., y], logits)
    leads = _Spread(own.points - logits.points, own.radius + logits.radius)
    clean = leads.points[_CLEAN]
    return jnp.where(jnp.arange(clean.size) == y, 0, 1 - leads.ends()[0] / clean).max(axis=1)


def _through(layers: list[Layer], x: Array, threat: Threat, table: Array) -> _Spread:
    def draws(place: int, shape: tuple[int, ...]) -> Array:
        return table[:, place * _STRIDE :][:, : math.prod(shape)].reshape(-1, *shape)

    lower, upper = threat.inner_box(x)
    middle, radius = (upper + lower) / 2, (upper - lower) / 2
    points = (middle + radius * draws(0, x.shape)).at[_CLEAN].set(x)
    known = {layers[0]: _Spread(points, radius)}
    for place, layer in enumerate(layers[1:], 1):
        inputs = [known[operand] for operand in layer.inputs]
        if isinstance(layer, Affine):
            points = jax.vmap(layer.apply)(*(i.points for i in inputs))
            known[layer] = _Spread(points, layer.absolute(*(i.radius for i in inputs)))
        elif isinstance(layer, Maximum):
            known[layer] = _maximum(inputs, draws(place, layer.shape))
        elif isinstance(layer, Curve):
            known[layer] = _curve(layer, inputs[0], draws(place, layer.shape))
        else:
            known[layer] = _product(*inputs, draws=draws(place, layer.shape))
    return known[layers[-1]]


def _maximum(inputs: list[_Spread], draws: Array) -> _Spread:
    """max(a, b) is b + relu(a - b), and the inputs are a - b, a and b; or only a."""
    gap, (lower, upper) = inputs[0], inputs[0].ends()
    above = jax.nn.relu(upper)
    slope = jnp.where(above > 0, above / (above + jax.nn.relu(-lower)), 0)
    # Or XLA finds the ends again for every draw.
    slope, lower, above = lax.optimization_barrier((slope, lower, above))
    points = slope * (gap.points + jnp.maximum(-lower, 0) / 2 * (1 + draws))
    clean, ends = jax.nn.relu(gap.points[_CLEAN]), (jax.nn.relu(lower), above)
    if len(inputs) > 1:
        points, clean = points + inputs[2].points, clean + inputs[2].points[_CLEAN]
        a, b = ([i.points[_MIDDLE] + sign * i.radius for sign in (-1, 1)] for i in inputs[1:])
        ends = jnp.maximum(a[0], b[0]), jnp.maximum(a[1], b[1])
    return _spread(points, clean, *ends)


def _curve(layer: Curve, source: _Spread, draws: Array) -> _Spread:
    places, values = curve_points(layer, *lax.optimization_barrier(source.ends()))
    width = places[-1] - places[0]
    slope = jnp.where(width > 0, (values[-1] - values[0]) / width, 0)
    rest = values - slope * places
    slope, least, most = lax.optimization_barrier((slope, rest.min(axis=0), rest.max(axis=0)))
    points = slope * source.points + (most + least + (most - least) * draws) / 2
    clean = layer.formula(source.points[_CLEAN])
    return _spread(points, clean, values.min(axis=0), values.max(axis=0))


def _product(*factors: _Spread, draws: Array) -> _Spread:
    (a, b), (ends_a, ends_b) = factors, lax.optimization_barrier([f.ends() for f in factors])
    middle_a, middle_b = sum(ends_a) / 2, sum(ends_b) / 2
    error = (ends_a[1] - middle_a) * (ends_b[1] - middle_b)
    points = middle_a * b.points + middle_b * (a.points - middle_a) + error * draws
    corners = jnp.stack([first * second for first in ends_a for second in ends_b])
    clean = a.points[_CLEAN] * b.points[_CLEAN]
    return _spread(points, clean, corners.min(axis=0), corners.max(axis=0))


def _spread(points: Array, clean: Array, lower: Array, upper: Array) -> _Spread:
    row = lax.broadcasted_iota(jnp.int32, points.shape, 0)
    points = jnp.where(row == _CLEAN, clean, jnp.where(row == _MIDDLE, (lower + upper) / 2, points))
    return _Spread(points, (upper - lower) / 2)
