"""Channels-last convolution and pooling with gradients that are fast on a CPU.

XLA's CPU gradients for both cost several times the forward pass. The values here are XLA's own,
and other platforms keep their native gradients.
"""

import itertools
import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Padding = tuple[tuple[int, int], ...]
Strides = tuple[int, ...] | None

# With so few input channels a convolution back to them leaves the vector units idle.
_FEW_CHANNELS = 4


def _stock_conv(x: Array, kernel: Array, padding: Padding, strides: Strides = None) -> Array:
    spatial = "DHW"[-len(padding) :]
    layout = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    strides = strides or (1,) * len(padding)
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def conv(x: Array, kernel: Array, padding: Padding, strides: Strides = None) -> Array:
    """The convolution of (N, *space, C) with (*window, C, features)."""
    return _stock_conv(x, kernel, padding, strides)


def _conv_forward(x: Array, kernel: Array, padding: Padding, strides: Strides) -> tuple[Array, Any]:
    return _stock_conv(x, kernel, padding, strides), (x, kernel)


def _conv_backward(padding: Padding, strides: Strides, saved: Any, g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    _, stock = jax.vjp(partial(_stock_conv, padding=padding, strides=strides), x, kernel)

    def on_cpu(g: Array) -> Array:
        if strides is None or max(strides) == 1:
            return _transposed_conv(g, x, kernel, padding)
        # Folding each stride's cells into channels leaves a stride-1 convolution, with no zeros
        # between the entries of its gradient.
        window = [-(-size // step) for size, step in zip(kernel.shape, strides, strict=False)]
        cells = [size + width - 1 for size, width in zip(g.shape[1:], window, strict=False)]
        folded, unfold = jax.vjp(lambda x: _fold(x, [lo for lo, _ in padding], cells, strides), x)
        folded_kernel = _fold(jnp.moveaxis(kernel, -1, 0), [0] * len(window), window, strides)
        valid = ((0, 0),) * len(window)
        return unfold(_transposed_conv(g, folded, jnp.moveaxis(folded_kernel, 0, -1), valid))[0]

    return lax.platform_dependent(g, cpu=on_cpu, default=lambda g: stock(g)[0]), stock(g)[1]


conv.defvjp(_conv_forward, _conv_backward)


def _fold(x: Array, before: list[int], cells: list[int], strides: tuple[int, ...]) -> Array:
    """Pad or crop each spatial axis to cells * stride, and move the strides into the channels."""
    axes = list(zip(before, cells, strides, x.shape[1:-1], strict=True))
    edges = [(lo, count * step - size - lo, 0) for lo, count, step, size in axes]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    x = x.reshape(len(x), *itertools.chain(*zip(cells, strides, strict=True)), -1)
    x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
    return x.reshape(len(x), *cells, -1)


def _transposed_conv(g: Array, x: Array, kernel: Array, padding: Padding) -> Array:
    """The input gradient of a stride-1 convolution, from forward operations only."""
    window = kernel.shape[:-2]
    if x.shape[-1] <= _FEW_CHANNELS:
        return jax.vjp(lambda x: _conv_by_patches(x, kernel, padding), x)[1](g)[0]
    flipped = jnp.flip(kernel, tuple(range(len(window)))).swapaxes(-1, -2)
    full = tuple((k - 1 - lo, k - 1 - hi) for k, (lo, hi) in zip(window, padding, strict=True))
    return _stock_conv(g, flipped, full)


def _conv_by_patches(x: Array, kernel: Array, padding: Padding) -> Array:
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    shifts = [
        [slice(start, size - k + 1 + start) for start in range(k)]
        for size, k in zip(x.shape[1:-1], kernel.shape[:-2], strict=True)
    ]
    patches = jnp.concatenate([x[:, *shift] for shift in itertools.product(*shifts)], axis=-1)
    return patches @ kernel.reshape(-1, kernel.shape[-1])


def _stock_pool(x: Array, window: tuple[int, ...]) -> Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, *window, 1), (1, *window, 1), "VALID")


def max_pool(x: Array, window: tuple[int, ...]) -> Array:
    """The maximum over windows that do not overlap; a ragged edge is dropped."""
    counts = [size // width for size, width in zip(x.shape[1:-1], window, strict=True)]
    covered = x[:, *(slice(count * width) for count, width in zip(counts, window, strict=True))]
    return lax.platform_dependent(
        covered, cpu=lambda x: _cpu_pool(x, window), default=lambda x: _stock_pool(x, window)
    )


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _cpu_pool(x: Array, window: tuple[int, ...]) -> Array:
    return _stock_pool(x, window)


def _pool_forward(x: Array, window: tuple[int, ...]) -> tuple[Array, Array]:
    # Axes (N, windows, offset, windows, offset, ..., C).
    split = [(size // width, width) for size, width in zip(x.shape[1:-1], window, strict=True)]
    blocks = x.reshape(len(x), *itertools.chain(*split), x.shape[-1])
    cells = [
        blocks[:, *itertools.chain(*((slice(None), i) for i in offset))]
        for offset in itertools.product(*map(range, window))
    ]
    peak = reduce(jnp.maximum, cells)
    # Ties go to the first cell, as in XLA.
    winner = jnp.full(peak.shape, len(cells) - 1, np.min_scalar_type(len(cells)))
    for index in reversed(range(len(cells) - 1)):
        winner = jnp.where(cells[index] == peak, index, winner)
    return peak, winner


def _pool_backward(window: tuple[int, ...], winner: Array, cotangent: Array) -> tuple[Array]:
    offsets = tuple(range(2, 2 * len(window) + 1, 2))
    positions = jnp.arange(math.prod(window), dtype=winner.dtype)
    positions = positions.reshape(*itertools.chain(*((1, width) for width in window)), 1)
    won = jnp.expand_dims(winner, offsets) == positions[None]
    routed = jnp.where(won, jnp.expand_dims(cotangent, offsets), 0)
    return (routed.reshape(np.multiply(cotangent.shape, (1, *window, 1))),)


_cpu_pool.defvjp(_pool_forward, _pool_backward)
