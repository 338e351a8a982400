"""Max pooling with a derivative that is fast on a CPU, where XLA's costs several forward passes."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.compiler.convolution import Padding, Sizes, output_sizes
from jaxrobust.compiler.jaxprs import cpu_or_stock

# Each position in a window is one more operation to compile.
_WIDEST_POOL = 8


def windows(params: Mapping[str, Any]) -> list[tuple[int, tuple[int, int], int]]:
    """A `reduce_window`'s width, padding and stride, for each axis."""
    names = "window_dimensions", "padding", "window_strides"
    return list(zip(*(params[name] for name in names), strict=True))


def fast_pool(params: Mapping[str, Any], types: list[Any]) -> Callable[..., Array] | None:
    """What replaces a `reduce_window_max`, or None if this file does not cover it."""
    untouched = [axis == (1, (0, 0), 1) for axis in windows(params)]
    covered = (
        {*params["base_dilation"], *params["window_dilation"]} == {1}
        and np.min(params["padding"]) >= 0
        and max(*params["window_dimensions"], *params["window_strides"]) <= _WIDEST_POOL
        and types[0].dtype == np.float32
        and len(untouched) >= 3
        and untouched[0]
        and any(untouched[1:])
    )
    if not covered:
        return None
    channels = max(axis for axis, plain in enumerate(untouched) if plain)
    return partial(_pool, tuple(params.items()), channels)


@partial(jax.jit, static_argnums=(0, 1))
def _pool(settings: Any, channels: int, x: Array) -> Array:
    params = dict(settings)
    space = [axis for index, axis in enumerate(windows(params)) if index not in (0, channels)]

    def on_cpu(x: Array) -> Array:
        y = _cpu_pool(jnp.moveaxis(x, channels, -1), *zip(*space, strict=True))
        return jnp.moveaxis(y, -1, channels)

    stock = partial(lax.reduce_window_max_p.bind, **params)
    return cpu_or_stock(on_cpu, stock, x)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _cpu_pool(x: Array, window: Sizes, padding: Padding, strides: Sizes) -> Array:
    edges = ((0, 0), *padding, (0, 0))
    return lax.reduce_window(x, -np.inf, lax.max, (1, *window, 1), (1, *strides, 1), edges)


@_cpu_pool.defjvp
def _pool_derivative(
    window: Sizes, padding: Padding, strides: Sizes, at: Any, change: Any
) -> tuple[Array, Array]:
    """One axis at a time. With the last axis first, ties go to the same position as in XLA."""
    (x,), (dx,) = at, change
    axes = zip(window, padding, strides, output_sizes(x, window, padding, strides), strict=True)
    for axis, (width, (before, _), step, count) in reversed(list(enumerate(axes, 1))):
        x, dx = _pool_axis(x, dx, axis, width, before, step, count)
    return x, dx


def _pool_axis(
    x: Array, dx: Array, axis: int, width: int, before: int, step: int, count: int
) -> tuple[Array, Array]:
    """Remember which position won each window, and pass on the change at that position."""
    span, later_axes = -(-width // step), x.ndim - axis - 1

    def cells(values: Array, fill: float) -> list[Array]:
        """For each cell that a window touches: that cell of every window, as a further axis."""
        edges = [(0, 0, 0)] * x.ndim
        edges[axis] = before, (count + span - 1) * step - before - x.shape[axis], 0
        values = lax.pad(values, np.array(fill, x.dtype), edges)
        values = values.reshape(*x.shape[:axis], -1, step, *x.shape[axis + 1 :])
        return [lax.slice_in_dim(values, shift, shift + count, axis=axis) for shift in range(span)]

    parts = (jnp.split(cell, step, axis + 1) for cell in cells(x, -np.inf))
    entries = [entry for part in parts for entry in part][:width]
    peak = reduce(jnp.maximum, entries)
    winner = jnp.full(peak.shape, width - 1, np.uint8)
    for position in reversed(range(width - 1)):
        winner = jnp.where(entries[position] == peak, position, winner)
    positions = np.arange(span * step, dtype=np.uint8).reshape(span, step, *[1] * later_axes)
    terms = (
        jnp.where(winner == here, cell, 0).sum(axis + 1)
        for here, cell in zip(positions, cells(dx, 0), strict=True)
    )
    return peak.squeeze(axis + 1), reduce(jnp.add, terms)
