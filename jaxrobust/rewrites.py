"""The same model with other gradients: faster ones, or ones that see through rounding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import fast_layers, jaxprs
from jaxrobust.model import Model

_STAIRCASES = "round", "floor", "ceil", "sign", "stop_gradient"


def with_fast_gradients(model: Model) -> Model:
    """Route a user's convolutions and pools through `fast_layers`, where those cover them."""
    return Model(_FastGradients(model.apply), model.params)


def with_straight_through(model: Model, x: Any) -> Model | None:
    """Give rounding the gradient of the identity (Athalye et al., arXiv:1802.00420).

    The values stay the same. Returns None if nothing rounds a function of the input `x`.
    """
    moving: set[jaxprs.Node] = set()
    for node in jaxprs.in_order(jaxprs.trace(model, x[:1])):
        if node.operation == "input" or moving.intersection(node.inputs):
            moving.add(node)
            if _rounded_value(node) is not None and not _is_softmax_shift(node):
                return Model(_StraightThrough(model.apply), model.params)
    return None


def fast_conv(params: Mapping[str, Any], types: list[Any]) -> Callable[..., Array] | None:
    """A replacement for one `conv_general_dilated`, in any layout."""
    plain = (
        {*params["lhs_dilation"], *params["rhs_dilation"]} == {1}
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and len(params["padding"]) <= 3
        and np.min(params["padding"]) >= 0
        and params["precision"] is None
        and params["preferred_element_type"] in (None, np.float32)
        and all(operand.dtype == np.float32 for operand in types)
    )
    if not plain:
        return None
    inputs, kernels, outputs = params["dimension_numbers"]

    def conv(x: Array, kernel: Array) -> Array:
        x = jnp.transpose(x, (inputs[0], *inputs[2:], inputs[1]))
        kernel = jnp.transpose(kernel, (*kernels[2:], kernels[1], kernels[0]))
        y = fast_layers.conv(x, kernel, params["padding"], params["window_strides"])
        return jnp.transpose(y, np.argsort((outputs[0], *outputs[2:], outputs[1])).tolist())

    return conv


def fast_pool(params: Mapping[str, Any], types: list[Any]) -> Callable[..., Array] | None:
    """A replacement for one `reduce_window_max` whose windows tile the input."""
    window = tuple(params["window_dimensions"])
    tiled = (
        window == tuple(params["window_strides"])
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
        and not np.any(params["padding"])
        and np.prod(window) <= 16
        and types[0].dtype == np.float32
    )
    if not tiled or len(window) < 3 or window[0] != 1:
        return None
    if window[-1] == 1:
        return lambda x: fast_layers.max_pool(x, window[1:-1])
    if window[1] == 1:
        return lambda x: jnp.moveaxis(
            fast_layers.max_pool(jnp.moveaxis(x, 1, -1), window[2:]), -1, 1
        )
    return None


@dataclass(frozen=True)
class _FastGradients:
    apply: Callable[[Any, Array], Array]

    def __call__(self, params: Any, x: Array) -> Array:
        rules = {"conv_general_dilated": fast_conv, "reduce_window_max": fast_pool}
        return jaxprs.rewritten(Model(self.apply, params), rules)(x)


@dataclass(frozen=True)
class _StraightThrough:
    apply: Callable[[Any, Array], Array]

    def __call__(self, params: Any, x: Array) -> Array:
        output = jaxprs.trace(Model(self.apply, params), x)
        values: dict[jaxprs.Node, Any] = {}
        for node in jaxprs.in_order(output):
            value = x if node.operation == "input" else node.apply(*map(values.get, node.inputs))
            source = _rounded_value(node)
            if source is not None:
                value = _with_gradient_of(lax.stop_gradient(value), values[source])
            values[node] = value
        return values[output]


def _rounded_value(node: jaxprs.Node) -> jaxprs.Node | None:
    """What `node` is a rounded copy of, by a staircase function or a trip through integers."""
    if not node.inputs or not jnp.issubdtype(node.type.dtype, jnp.floating):
        return None
    source = node
    while source.operation == "convert_element_type":
        source = source.inputs[0]
        if jnp.issubdtype(source.type.dtype, jnp.floating):
            return None if source is node.inputs[0] else source
    return node.inputs[0] if node.operation in _STAIRCASES else None


def _is_softmax_shift(node: jaxprs.Node) -> bool:
    """Softmax stops the gradient of the maximum that it subtracts, which hides nothing."""
    if node.operation != "stop_gradient":
        return False
    source = node.inputs[0]
    while source.operation in ("broadcast_in_dim", "reshape", "max", "select_n"):
        source = source.inputs[-1]
    return source.operation == "reduce_max"


@jax.custom_jvp
def _with_gradient_of(value: Array, source: Array) -> Array:
    return value


_with_gradient_of.defjvp(lambda values, tangents: (values[0], tangents[1].astype(values[0].dtype)))
