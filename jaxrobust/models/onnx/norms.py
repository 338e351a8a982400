"""ONNX's normalisations, channels first. Arguments follow the operators' inputs and attributes."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.models.onnx.layers import per_channel


def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    **_: Any,
) -> Array:
    """Always on the stored statistics, even if the graph was exported in training mode."""
    factor = scale / jnp.sqrt(variance + epsilon)
    return x * per_channel(factor, x) + per_channel(bias - mean * factor, x)


def layer_norm(
    x: Array,
    scale: Array,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Array]:
    y, *statistics = _standardise(x, axis % x.ndim, epsilon)
    return [y * scale if bias is None else y * scale + bias, *statistics]


def rms_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    return x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + epsilon) * scale


def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return _standardise(x, 2, epsilon)[0] * per_channel(scale, x) + per_channel(bias, x)


def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    """Before opset 21 the scale and the bias are by group, and not by channel."""
    y = _standardise(x.reshape(len(x), num_groups, -1), 2, epsilon)[0]
    y = y.reshape(len(x), len(scale), -1)
    return (y * per_channel(scale, y) + per_channel(bias, y)).reshape(x.shape)


def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    window, edges = [1] * x.ndim, [(0, 0)] * x.ndim
    window[1], edges[1] = size, ((size - 1) // 2, size // 2)
    nearby = lax.reduce_window(jnp.square(x), 0.0, lax.add, window, [1] * x.ndim, edges)
    return x / (bias + alpha / size * nearby) ** beta


def lp_norm(x: Array, *, axis: int = -1, p: Any = 2) -> Array:
    """A vector of zeros stays as it is."""
    length = jnp.linalg.vector_norm(x, axis=axis, keepdims=True, ord=p)
    return x / jnp.maximum(length, jnp.finfo(x.dtype).tiny)


def _standardise(x: Array, first_axis: int, epsilon: float) -> tuple[Array, Array, Array]:
    axes = tuple(range(first_axis, x.ndim))
    mean, factor = x.mean(axes, keepdims=True), lax.rsqrt(x.var(axes, keepdims=True) + epsilon)
    return (x - mean) * factor, mean, factor
