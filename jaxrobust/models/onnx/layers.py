"""ONNX's layers, channels first. Arguments follow the operators' inputs and attributes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _padding(
    x: Array, window: Any, strides: Any, dilations: Any, pads: Any, auto_pad: bytes
) -> list[tuple[int, int]]:
    if auto_pad in (b"SAME_UPPER", b"SAME_LOWER"):
        spans = [(size - 1) * gap + 1 for size, gap in zip(window, dilations, strict=True)]
        kind = "SAME" if auto_pad == b"SAME_UPPER" else "SAME_LOWER"
        return list(lax.padtype_to_pads(x.shape[2:], spans, strides, kind))
    pads = pads or [0] * 2 * len(window)
    return list(zip(pads[: len(window)], pads[len(window) :], strict=True))


def _per_channel(values: Any, x: Array) -> Array:
    return jnp.reshape(values, (-1,) + (1,) * (x.ndim - 2))


def conv(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    auto_pad: bytes = b"NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Array:
    strides, dilations = (given or [1] * (x.ndim - 2) for given in (strides, dilations))
    padding = _padding(x, kernel.shape[2:], strides, dilations, pads, auto_pad)
    y = lax.conv_general_dilated(x, kernel, strides, padding, None, dilations, None, group)
    return y if bias is None else y + _per_channel(bias, y)


def pool(
    kind: str,
    x: Array,
    *,
    kernel_shape: Any,
    auto_pad: bytes = b"NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Array:
    strides, dilations = (given or [1] * (x.ndim - 2) for given in (strides, dilations))
    declared = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    padding = []
    for axis, (before, after) in enumerate(declared):
        size, stride = x.shape[axis + 2], strides[axis]
        left_over = size + before + after - (kernel_shape[axis] - 1) * dilations[axis] - 1
        # Rounding up adds one window, unless it would start past the input.
        extra = ceil_mode and math.ceil(left_over / stride) * stride < size + before
        padding.append((before, after + (-left_over % stride if extra else 0)))

    def reduce(values: Array, start: float, operation: Any, edges: Any) -> Array:
        window, steps, gaps = ((1, 1, *sizes) for sizes in (kernel_shape, strides, dilations))
        edges = [(0, 0), (0, 0), *edges]
        return lax.reduce_window(values, start, operation, window, steps, edges, None, gaps)

    if kind == "max" and max(dilations) > 1:
        return _dilated_max_pool(x, kernel_shape, strides, dilations, padding)
    if kind == "max":
        return reduce(x, -np.inf, lax.max, padding)
    counted = jnp.ones((1, 1, *x.shape[2:]), x.dtype)
    if not count_include_pad:
        return reduce(x, 0.0, lax.add, padding) / reduce(counted, 0.0, lax.add, padding)
    counted = jnp.pad(counted, [(0, 0), (0, 0), *declared], constant_values=1)
    beyond = np.subtract(padding, declared).tolist()
    return reduce(x, 0.0, lax.add, padding) / reduce(counted, 0.0, lax.add, beyond)


def _dilated_max_pool(x: Array, window: Any, strides: Any, dilations: Any, padding: Any) -> Array:
    """From shifted slices, one axis at a time: JAX has no gradient for its own."""
    x = jnp.pad(x, [(0, 0), (0, 0), *padding], constant_values=-np.inf)
    for axis, (width, stride, gap) in enumerate(zip(window, strides, dilations, strict=True), 2):
        ends = ((tap * gap, x.shape[axis] - (width - 1 - tap) * gap) for tap in range(width))
        x = functools.reduce(jnp.maximum, [lax.slice_in_dim(x, *end, stride, axis) for end in ends])
    return x


def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = jnp.einsum(f"{'ki' if transA else 'ik'},{'jk' if transB else 'kj'}->ij", a, b)
    y = y if alpha == 1 else alpha * y
    return y if c is None else y + (c if beta == 1 else beta * c)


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
    return x * _per_channel(factor, x) + _per_channel(bias - mean * factor, x)


def layer_norm(
    x: Array,
    scale: Array,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    y = _standardise(x, axis % x.ndim, epsilon) * scale
    return y if bias is None else y + bias


def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return _standardise(x, 2, epsilon) * _per_channel(scale, x) + _per_channel(bias, x)


def _standardise(x: Array, first_axis: int, epsilon: float) -> Array:
    axes = tuple(range(first_axis, x.ndim))
    return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + epsilon)
