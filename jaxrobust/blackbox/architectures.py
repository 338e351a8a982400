"""The default students. Each standardises its inputs, so that it suits data of any scale."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxrobust.attacks.square import channel_axis, image_shape
from jaxrobust.blackbox.answers import floored
from jaxrobust.core.rows import flat_rows
from jaxrobust.nets import FC

# A probability of zero has no logit, so it is put this far below the least that is shown.
_BELOW_THE_LEAST = 3
# A class that is masked by a logit such as -1e9 would drown all the others, so logits are cut at
# this many typical gaps between the top two, and this much more.
_GAPS_KEPT, _ALWAYS_KEPT = 8, 30
# The first convolution strides down to at most this many cells a side, so its cost stays small.
_MOST_CELLS = 16
# Weights start small, since what is left of their random start is noise in the student's slopes.
_SMALL = nnx.initializers.variance_scaling(0.1, "fan_in", "normal")


class _Standardised(nnx.Module):
    def __init__(self, x: np.ndarray, logits: np.ndarray, deviations: float) -> None:
        # The features of a table have their own units; pixels share one.
        spread = x.std(axis=0) if x.ndim == 2 else x.std()
        self.spread = nnx.Variable(jnp.float32(np.where(spread > 0, deviations * spread, 1)))
        self.scale = nnx.Variable(jnp.float32(logits.std(axis=1).mean() or 1))


class DenseStudent(_Standardised):
    """That of `Published`: 256-128 with ReLU, on inputs that are mostly between -1 and 1."""

    def __init__(self, x: np.ndarray, logits: np.ndarray, rngs: nnx.Rngs) -> None:
        super().__init__(x, finite_by_row(logits), deviations=3)
        self.mean = nnx.Variable(jnp.asarray(x.mean(axis=0)))
        self.body = FC(x.shape[1:], logits.shape[1], hidden=(256, 128), rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.body((x - self.mean[...]) / self.spread[...]) * self.scale[...]


class SmoothStudent(_Standardised):
    """Two strided convolutions for images, or a wide layer for tables, and then a dense layer."""

    def __init__(self, x: np.ndarray, logits: np.ndarray, rngs: nnx.Rngs) -> None:
        super().__init__(x, finite_overall(logits), deviations=1)
        self.mean = nnx.Variable(jnp.float32(x.mean(axis=0) if x.ndim == 2 else x.mean()))
        dense = partial(nnx.Linear, kernel_init=_SMALL, rngs=rngs)
        self.trunk: nnx.List[Any]
        if x.ndim == 2:
            self.trunk, width = nnx.List([dense(x.shape[1], 128)]), 128
        else:
            *sides, channels = jax.eval_shape(_as_images, x[:1]).shape[1:]
            strides = [min(side, max(2, math.ceil(side / _MOST_CELLS))) for side in sides]
            first = nnx.Conv(channels, 16, [2 * stride for stride in strides], strides, rngs=rngs)
            self.trunk = nnx.List([first, nnx.Conv(16, 32, (4, 4), (2, 2), rngs=rngs)])
            cells = (math.ceil(side / (2 * s)) for side, s in zip(sides, strides, strict=True))
            width = 32 * math.prod(cells)
        self.hidden, self.output = dense(width, 64), dense(64, logits.shape[1])

    def __call__(self, x: Array) -> Array:
        x = (x - self.mean[...]) / self.spread[...]
        x = x if x.ndim == 2 else _as_images(x)
        for layer in self.trunk:
            x = _bend(layer(x))
        return self.output(_bend(self.hidden(flat_rows(x)))) * self.scale[...]


def finite_by_row(logits: np.ndarray) -> np.ndarray:
    shown = np.isfinite(logits)
    least = np.where(shown, logits, 0).min(axis=1, keepdims=True)
    return np.where(shown, logits, least - _BELOW_THE_LEAST)


def finite_overall(logits: np.ndarray) -> np.ndarray:
    """With one floor for all rows, so that a probability that is rounded to 0 never rises."""
    runners_up = np.partition(logits, -2, axis=1)[:, -2]
    runners_up = runners_up[np.isfinite(runners_up)]
    lowest = _GAPS_KEPT * np.median(runners_up) - _ALWAYS_KEPT if len(runners_up) else -np.inf
    logits = np.where(np.isfinite(logits), np.maximum(logits, np.float32(lowest)), logits)
    return floored(logits, logits.min(where=np.isfinite(logits), initial=0) - _BELOW_THE_LEAST)


def _as_images(x: Array) -> Array:
    x = jnp.moveaxis(x, channel_axis(x), -1)
    return x.reshape(len(x), *image_shape(x))


def _bend(x: Array) -> Array:
    """A smooth ReLU through 0. Its slopes carry over to a teacher better than ReLU's or GELU's."""
    return jax.nn.squareplus(x, 0.25) - 0.25
