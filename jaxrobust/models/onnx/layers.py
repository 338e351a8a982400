"""ONNX's layers, channels first. Arguments follow the operators' inputs and attributes."""

import functools
import math
from typing import Any, NamedTuple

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


def per_channel(values: Any, x: Array) -> Array:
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
    return y if bias is None else y + per_channel(bias, y)


def conv_transpose(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    auto_pad: bytes = b"NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Array:
    """A convolution of the spread-out input with the mirrored kernel."""
    sizes, window = np.array(x.shape[2:]), np.array(kernel.shape[2:])
    strides, dilations = (given or [1] * len(sizes) for given in (strides, dilations))
    reach, extra = (window - 1) * dilations, np.array(output_padding or 0)
    before, after = np.reshape(pads or [0] * 2 * len(sizes), (2, -1))
    if output_shape or auto_pad.startswith(b"SAME"):
        wanted = output_shape[-len(sizes) :] if output_shape else sizes * strides
        cut = (sizes - 1) * strides + reach + 1 + extra - wanted
        before = np.maximum(cut // 2 if auto_pad == b"SAME_UPPER" else cut - cut // 2, 0)
        after = cut - before
    padding = np.stack([reach - before, reach - after + extra], axis=1).tolist()
    by_group = kernel.reshape(group, -1, *kernel.shape[1:]).swapaxes(1, 2)
    mirrored = jnp.flip(lax.collapse(by_group, 0, 2), range(2, x.ndim))
    ones = [1] * len(sizes)
    y = lax.conv_general_dilated(x, mirrored, ones, padding, strides, dilations, None, group)
    return y if bias is None else y + per_channel(bias, y)


class _Windows(NamedTuple):
    sizes: Any
    strides: Any
    dilations: Any
    declared: list[tuple[int, int]]
    padding: list[tuple[int, int]]
    """What was declared, and what rounding the number of windows up adds."""

    @classmethod
    def of(
        cls,
        x: Array,
        *,
        kernel_shape: Any,
        auto_pad: bytes = b"NOTSET",
        ceil_mode: int = 0,
        dilations: Any = None,
        pads: Any = None,
        strides: Any = None,
    ) -> "_Windows":
        strides, dilations = (given or [1] * (x.ndim - 2) for given in (strides, dilations))
        declared = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
        padding = []
        for axis, (before, after) in enumerate(declared):
            size, stride = x.shape[axis + 2], strides[axis]
            left_over = size + before + after - (kernel_shape[axis] - 1) * dilations[axis] - 1
            # Rounding up adds one window, unless it would start past the input.
            extra = ceil_mode and math.ceil(left_over / stride) * stride < size + before
            padding.append((before, after + (-left_over % stride if extra else 0)))
        return cls(kernel_shape, strides, dilations, declared, padding)

    def reduce(self, x: Array, start: float, operation: Any, edges: Any) -> Array:
        window, steps, gaps = ((1, 1, *by_axis) for by_axis in self[:3])
        edges = "VALID" if edges is None else [(0, 0), (0, 0), *edges]
        return lax.reduce_window(x, start, operation, window, steps, edges, None, gaps)

    def taps(self, x: Array, outside: float) -> list[Array]:
        """For each place in a window, what every window has there."""
        parts = [jnp.pad(x, [(0, 0), (0, 0), *self.padding], constant_values=outside)]
        for axis, (width, stride, gap) in enumerate(zip(*self[:3], strict=True), 2):
            last = parts[0].shape[axis] - (width - 1) * gap
            ends = [(tap * gap, last + tap * gap) for tap in range(width)]
            parts = [lax.slice_in_dim(part, *end, stride, axis) for part in parts for end in ends]
        return parts


def max_pool(x: Array, *, with_indices: bool = False, storage_order: int = 0, **how: Any) -> Any:
    windows = _Windows.of(x, **how)
    # JAX has no gradient for its own dilated pooling.
    if max(windows.dilations) > 1:
        largest = functools.reduce(jnp.maximum, windows.taps(x, -np.inf))
    else:
        largest = windows.reduce(x, -np.inf, lax.max, windows.padding)
    if not with_indices:
        return largest
    area = math.prod(x.shape[2:])
    within = np.arange(area, dtype=np.int32).reshape(x.shape[2:], order="CF"[storage_order])  # type: ignore[call-overload]
    planes = jnp.arange(x.size // area).reshape(*x.shape[:2], *[1] * within.ndim)
    places = jnp.stack(windows.taps(planes * area + within, -1))
    chosen = jnp.stack(windows.taps(x, -np.inf)).argmax(axis=0, keepdims=True)
    return [largest, jnp.take_along_axis(places, chosen, axis=0)[0]]


def average_pool(x: Array, *, count_include_pad: int = 0, **how: Any) -> Array:
    windows = _Windows.of(x, **how)
    counted = jnp.ones((1, 1, *x.shape[2:]), x.dtype)
    edges: Any = windows.padding
    if count_include_pad:
        counted = jnp.pad(counted, [(0, 0), (0, 0), *windows.declared], constant_values=1)
        edges = np.subtract(windows.padding, windows.declared).tolist()
        # ONNX then counts the overhang too. onnxruntime does not, so such a file is refused.
        if max(windows.dilations) > 1:
            counted, edges = jnp.pad(counted, [(0, 0), (0, 0), *edges], constant_values=1), None
    total = windows.reduce(x, 0.0, lax.add, windows.padding)
    return total / windows.reduce(counted, 0.0, lax.add, edges)


def global_average_pool(x: Array) -> Array:
    # Scaled last, a huge mean would fuse into a softmax's subtraction, and overflow there.
    return (x / math.prod(x.shape[2:])).sum(tuple(range(2, x.ndim)), keepdims=True)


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
    along = max(a.ndim - (2 if transA else 1), 0), 1 if transB else 0
    y = jnp.tensordot(a, b, along)
    y = y if alpha == 1 else alpha * y
    return y if c is None else y + (c if beta == 1 else beta * c)


def linear_classifier(
    x: Array, coefficients: Any, intercepts: Any, *, post_transform: bytes = b"NONE", **_: Any
) -> list[Any]:
    """Its scores. The reader takes those in the place of its label."""
    scores = x @ coefficients.reshape(-1, x.shape[-1]).T
    scores = scores if intercepts is None else scores + intercepts
    heads: Any = {b"NONE": jnp.asarray, b"SOFTMAX": jax.nn.softmax, b"LOGISTIC": jax.nn.sigmoid}
    return [None, heads[post_transform](scores)]
