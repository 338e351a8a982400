"""Channels-last convolution and max pooling with derivatives that are fast on a CPU.

XLA's own cost several times the forward pass there. Each derivative here is a linear function
written so that its transpose, which is the gradient, is made of operations that XLA runs well.
Inside a loop that means convolutions laid out as NHWC and HWIO: any other gets a naive kernel.
Other platforms keep their native kernels.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxrobust.jaxprs import cpu_or_stock

Padding = tuple[tuple[int, int], ...]
Sizes = tuple[int, ...]

# With so few input channels a convolution leaves the vector units idle.
_FEW_CHANNELS = 4
_NARROW = 24
_SHORT_PATCH = 32


def conv(x: Array, kernel: Array, padding: Padding) -> Array:
    """The stride-1 convolution of (N, *space, C) with (*window, C, features)."""
    geometry = {"padding": padding, "strides": (1,) * len(padding)}
    return cpu_or_stock(partial(cpu_conv, **geometry), partial(_stock_conv, **geometry), x, kernel)


def max_pool(x: Array, window: Sizes) -> Array:
    """The maximum over windows that do not overlap; a ragged edge is dropped."""
    geometry: dict[str, Any] = {
        "window": window,
        "padding": ((0, 0),) * len(window),
        "strides": window,
    }
    return cpu_or_stock(partial(cpu_pool, **geometry), partial(_stock_pool, **geometry), x)


def _conv_in(layouts: Any, x: Array, kernel: Array, padding: Padding, strides: Sizes) -> Array:
    layouts = tuple(layout.replace("*", "DHW"[-len(padding) :]) for layout in layouts)
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layouts)


_stock_conv = partial(_conv_in, ("N*C", "*IO", "N*C"))


def _stock_pool(x: Array, window: Sizes, padding: Padding, strides: Sizes) -> Array:
    edges = ((0, 0), *padding, (0, 0))
    return lax.reduce_window(x, -np.inf, lax.max, (1, *window, 1), (1, *strides, 1), edges)


def _is_smaller(image: Sequence[int], kernel: Array) -> bool:
    """XLA swaps a kernel with a smaller image, which makes it some fifty times slower."""
    return math.prod(image) < math.prod(kernel.shape[:-2])


def _suits_patches(x: Array, kernel: Array) -> bool:
    return _is_smaller(x.shape[1:-1], kernel) or math.prod(kernel.shape[:-1]) <= _SHORT_PATCH


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def cpu_conv(x: Array, kernel: Array, padding: Padding, strides: Sizes) -> Array:
    form = _conv_by_patches if _suits_patches(x, kernel) else _stock_conv
    return form(x, kernel, padding, strides)


@partial(cpu_conv.defjvp, symbolic_zeros=True)
def _conv_derivative(padding: Padding, strides: Sizes, at: Any, change: Any) -> tuple[Array, Array]:
    (x, kernel), (dx, dkernel), terms = at, change, []
    if not isinstance(dx, SymbolicZero):
        form = _conv_by_patches if _is_smaller(x.shape[1:-1], kernel) else _conv_for_input_gradient
        terms.append(form(dx, kernel, padding, strides))
    if not isinstance(dkernel, SymbolicZero):
        form = _conv_by_patches if _suits_patches(x, kernel) else _conv_for_kernel_gradient
        terms.append(form(x, dkernel, padding, strides))
    return cpu_conv(x, kernel, padding, strides), reduce(jnp.add, terms)


def _conv_for_input_gradient(x: Array, kernel: Array, padding: Padding, strides: Sizes) -> Array:
    """Folding each stride's cell into channels leaves no zeros between a gradient's entries."""
    sizes = _output_sizes(x, kernel.shape[:-2], padding, strides)
    if max(strides) > 1:
        window, valid = kernel.shape[:-2], ((0, 0),) * len(strides)
        spans = [-(-width // step) for width, step in zip(window, strides, strict=True)]
        cells = np.add(sizes, spans) - 1
        x = _fold(x, padding, cells.tolist(), strides)
        kernel = jnp.moveaxis(_fold(jnp.moveaxis(kernel, -1, 0), valid, spans, strides), 0, -1)
        padding, strides = valid, (1,) * len(strides)
    if x.shape[-1] <= _FEW_CHANNELS or _is_smaller(sizes, kernel):
        return _conv_by_patches(x, kernel, padding, strides)
    if x.shape[-1] < _NARROW:
        # With the last axis's taps as channels too, the gradient's product is wide enough.
        x, width = jnp.pad(x, [(0, 0)] * len(padding) + [padding[-1], (0, 0)]), kernel.shape[-3]
        count = x.shape[-2] - width + 1
        x = jnp.concatenate([x[..., tap : tap + count, :] for tap in range(width)], axis=-1)
        kernel = kernel.reshape(*kernel.shape[:-3], 1, -1, kernel.shape[-1])
        padding = (*padding[:-1], (0, 0))
    return _conv_in(("N*C", "*OI", "N*C"), x, kernel.swapaxes(-1, -2), padding, strides)


def _conv_for_kernel_gradient(x: Array, kernel: Array, padding: Padding, strides: Sizes) -> Array:
    x, kernel = x.swapaxes(0, -1), jnp.moveaxis(kernel, -2, 0)
    return jnp.moveaxis(_conv_in(("C*N", "I*O", "*NC"), x, kernel, padding, strides), -2, 0)


def _conv_by_patches(x: Array, kernel: Array, padding: Padding, strides: Sizes) -> Array:
    """One matrix product, without the kernel's edges that only ever meet padding."""
    sizes = _output_sizes(x, kernel.shape[:-2], padding, strides)
    axes = zip(kernel.shape, padding, strides, sizes, x.shape[1:], strict=False)
    taps = [
        range(min(max(before - (count - 1) * step, 0), width - 1), min(width, before + length))
        for width, (before, _), step, count, length in axes
    ]
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    shifts = [
        [slice(tap, tap + (count - 1) * step + 1, step) for tap in used]
        for used, step, count in zip(taps, strides, sizes, strict=True)
    ]
    views = [x[:, *shift] for shift in itertools.product(*shifts)]
    matrix = lax.collapse(kernel[tuple(slice(used.start, used.stop) for used in taps)], 0, -1)
    # Plain matrices, because XLA copies any other operand that it needs transposed.
    y = lax.collapse(jnp.concatenate(views, axis=-1), 0, -1) @ matrix
    return y.reshape(len(x), *sizes, kernel.shape[-1])


@partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def cpu_pool(x: Array, window: Sizes, padding: Padding, strides: Sizes) -> Array:
    return _stock_pool(x, window, padding, strides)


@cpu_pool.defjvp
def _pool_derivative(
    window: Sizes, padding: Padding, strides: Sizes, at: Any, change: Any
) -> tuple[Array, Array]:
    """One axis at a time. With the last axis first, ties go to the same position as in XLA."""
    (x,), (dx,) = at, change
    sizes = _output_sizes(x, window, padding, strides)
    for axis in reversed(range(len(window))):
        x, dx = _pool_axis(
            x, dx, axis + 1, window[axis], padding[axis][0], strides[axis], sizes[axis]
        )
    return x, dx


def _pool_axis(
    x: Array, dx: Array, axis: int, width: int, before: int, step: int, count: int
) -> tuple[Array, Array]:
    """Remember which position won each window, and pass on the change at that position."""
    span = -(-width // step)

    def cells(values: Array, fill: float) -> list[Array]:
        """For each cell that a window touches: that cell of every window, as a further axis."""
        edges = [(0, 0, 0)] * x.ndim
        edges[axis] = before, (count + span - 1) * step - before - x.shape[axis], 0
        values = lax.pad(values, np.array(fill, x.dtype), edges)
        values = values.reshape(*x.shape[:axis], -1, step, *x.shape[axis + 1 :])
        return [lax.slice_in_dim(values, shift, shift + count, axis=axis) for shift in range(span)]

    entries = [entry for cell in cells(x, -np.inf) for entry in jnp.split(cell, step, axis + 1)][
        :width
    ]
    peak = reduce(jnp.maximum, entries)
    winner = jnp.full(peak.shape, width - 1, np.uint8)
    for position in reversed(range(width - 1)):
        winner = jnp.where(entries[position] == peak, position, winner)
    positions = np.arange(span * step, dtype=np.uint8).reshape(
        span, step, *[1] * (x.ndim - axis - 1)
    )
    terms = (
        jnp.where(winner == here, cell, 0).sum(axis + 1)
        for here, cell in zip(positions, cells(dx, 0), strict=True)
    )
    return peak.squeeze(axis + 1), reduce(jnp.add, terms)


def _output_sizes(x: Array, window: Sizes, padding: Padding, strides: Sizes) -> list[int]:
    axes = zip(x.shape[1:-1], window, padding, strides, strict=True)
    return [(length + sum(edges) - width) // step + 1 for length, width, edges, step in axes]


def _fold(x: Array, padding: Padding, cells: list[int], strides: Sizes) -> Array:
    """Pad or crop each spatial axis to cells * stride, and move the strides into the channels."""
    axes = zip(padding, cells, strides, x.shape[1:-1], strict=True)
    edges = [(lo, count * step - length - lo, 0) for (lo, _), count, step, length in axes]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    x = x.reshape(len(x), *itertools.chain(*zip(cells, strides, strict=True)), -1)
    x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
    return x.reshape(len(x), *cells, -1)
