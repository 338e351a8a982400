"""Convolution with derivatives that are fast on a CPU.

XLA's own cost several times the forward pass there. Each derivative here is a linear function
written so that its transpose, which is the gradient, is made of operations that XLA runs well.
Inside a loop that means convolutions laid out as NHWC and HWIO: any other gets a naive kernel.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxrobust.compiler.jaxprs import cpu_or_stock

Padding = tuple[tuple[int, int], ...]
Sizes = tuple[int, ...]

# Each position in a window is one more operation to compile.
_MOST_TAPS = 49
# With so few input channels a convolution leaves the vector units idle.
_FEW_CHANNELS = 4
# With fewer than this the input gradient's product is too narrow, so taps join the channels.
_NARROW = 24
# Up to this many values in a patch, one matrix product is quicker than a convolution.
_SHORT_PATCH = 32


def fast_conv(params: Mapping[str, Any], types: list[Any]) -> Callable[..., Array] | None:
    """What replaces a `conv_general_dilated`, or None if this file does not cover it."""
    window = np.array([types[1].shape[axis] for axis in params["dimension_numbers"][1][2:]])
    covered = (
        1 <= len(window) <= 3
        and np.prod(np.ceil(window / params["window_strides"])) <= _MOST_TAPS
        and {*params["lhs_dilation"], *params["rhs_dilation"]} == {1}
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and np.min(params["padding"]) >= 0
        and params["preferred_element_type"] in (None, np.float32)
        and all(operand.dtype == np.float32 and operand.size for operand in types)
    )
    return partial(_conv, tuple(params.items())) if covered else None


@partial(jax.jit, static_argnums=0)
def _conv(settings: Any, x: Array, kernel: Array) -> Array:
    params = dict(settings)
    inputs, kernels, outputs = params["dimension_numbers"]

    def on_cpu(x: Array, kernel: Array) -> Array:
        x = jnp.transpose(x, (inputs[0], *inputs[2:], inputs[1]))
        kernel = jnp.transpose(kernel, (*kernels[2:], kernels[1], kernels[0]))
        y = _cpu_conv(x, kernel, params["padding"], params["window_strides"])
        return jnp.transpose(y, np.argsort((outputs[0], *outputs[2:], outputs[1])).tolist())

    stock = partial(lax.conv_general_dilated_p.bind, **params)
    return cpu_or_stock(on_cpu, stock, x, kernel)


def _conv_in(layouts: Any, x: Array, kernel: Array, padding: Padding, strides: Sizes) -> Array:
    layouts = tuple(layout.replace("*", "DHW"[-len(padding) :]) for layout in layouts)
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layouts)


_stock_conv = partial(_conv_in, ("N*C", "*IO", "N*C"))


def _is_smaller(image: Sequence[int], kernel: Array) -> bool:
    """XLA swaps a kernel with a smaller image, which makes it some fifty times slower."""
    return math.prod(image) < math.prod(kernel.shape[:-2])


def _suits_patches(x: Array, kernel: Array) -> bool:
    return _is_smaller(x.shape[1:-1], kernel) or math.prod(kernel.shape[:-1]) <= _SHORT_PATCH


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _cpu_conv(x: Array, kernel: Array, padding: Padding, strides: Sizes) -> Array:
    form = _conv_by_patches if _suits_patches(x, kernel) else _stock_conv
    return form(x, kernel, padding, strides)


@partial(_cpu_conv.defjvp, symbolic_zeros=True)
def _conv_derivative(padding: Padding, strides: Sizes, at: Any, change: Any) -> tuple[Array, Array]:
    (x, kernel), (dx, dkernel), terms = at, change, []
    if not isinstance(dx, SymbolicZero):
        form = _conv_by_patches if _is_smaller(x.shape[1:-1], kernel) else _conv_for_input_gradient
        terms.append(form(dx, kernel, padding, strides))
    if not isinstance(dkernel, SymbolicZero):
        form = _conv_by_patches if _suits_patches(x, kernel) else _conv_for_kernel_gradient
        terms.append(form(x, dkernel, padding, strides))
    return _cpu_conv(x, kernel, padding, strides), reduce(jnp.add, terms)


def _conv_for_input_gradient(x: Array, kernel: Array, padding: Padding, strides: Sizes) -> Array:
    """Folding each stride's cell into channels leaves no zeros between a gradient's entries."""
    sizes = output_sizes(x, kernel.shape[:-2], padding, strides)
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
    sizes = output_sizes(x, kernel.shape[:-2], padding, strides)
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


def _fold(x: Array, padding: Padding, cells: list[int], strides: Sizes) -> Array:
    """Pad or crop each spatial axis to cells * stride, and move the strides into the channels."""
    axes = zip(padding, cells, strides, x.shape[1:-1], strict=True)
    edges = [(lo, count * step - length - lo, 0) for (lo, _), count, step, length in axes]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    x = x.reshape(len(x), *itertools.chain(*zip(cells, strides, strict=True)), -1)
    x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
    return x.reshape(len(x), *cells, -1)


def output_sizes(x: Array, window: Sizes, padding: Padding, strides: Sizes) -> list[int]:
    axes = zip(x.shape[1:-1], window, padding, strides, strict=True)
    return [(length + sum(edges) - width) // step + 1 for length, width, edges, step in axes]
