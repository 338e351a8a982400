"""The same model with gradients that see through rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import jaxprs
from jaxrobust.model import Model
from jaxrobust.routing import Routed

_STAIRCASES = "round", "floor", "ceil", "sign", "stop_gradient"


def with_straight_through(model: Model, x: Any) -> Model | None:
    """Give rounding the gradient of the identity (Athalye et al., arXiv:1802.00420).

    The values stay the same. Returns None if nothing rounds a function of the input `x`.
    """
    for node in jaxprs.moving(jaxprs.trace(model, x[:1])):
        if _rounded_value(node) is not None and not _is_softmax_shift(node):
            return Model(Routed(_StraightThrough(model.apply)), model.params)
    return None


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
