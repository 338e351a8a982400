"""Send a function's own convolutions and pools through `fast_layers`, where those cover them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import fast_layers, jaxprs
from jaxrobust.arrays import is_traced

# Each position in a window is one more operation to compile.
_MOST_TAPS, _WIDEST_POOL = 49, 8


@dataclass(frozen=True)
class Routed:
    """`apply(params, x)`, with the same values and faster gradients on a CPU."""

    apply: Callable[[Any, Array], Array]

    def __call__(self, params: Any, x: Array) -> Array:
        apply = partial(self.apply, params)
        return routed(apply)(x) if is_traced((params, x)) else apply(x)


def routed(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Code that has a derivative of its own, or already depends on the platform, is left alone."""
    rules = {"conv_general_dilated": fast_conv, "reduce_window_max": fast_pool}
    return jaxprs.rewritten(fn, rules, within=("jit", "scan", "checkpoint", "remat2"))


def fast_conv(params: Mapping[str, Any], types: list[Any]) -> Callable[..., Array] | None:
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
        y = fast_layers.cpu_conv(x, kernel, params["padding"], params["window_strides"])
        return jnp.transpose(y, np.argsort((outputs[0], *outputs[2:], outputs[1])).tolist())

    stock = partial(lax.conv_general_dilated_p.bind, **params)
    return jaxprs.cpu_or_stock(on_cpu, stock, x, kernel)


def fast_pool(params: Mapping[str, Any], types: list[Any]) -> Callable[..., Array] | None:
    axes = zip(
        params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    untouched = [axis == (1, 1, (0, 0)) for axis in axes]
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
    geometry = [
        (*params[name][1:channels], *params[name][channels + 1 :])
        for name in ("window_dimensions", "padding", "window_strides")
    ]

    def on_cpu(x: Array) -> Array:
        y = fast_layers.cpu_pool(jnp.moveaxis(x, channels, -1), *geometry)
        return jnp.moveaxis(y, -1, channels)

    stock = partial(lax.reduce_window_max_p.bind, **params)
    return jaxprs.cpu_or_stock(on_cpu, stock, x)
