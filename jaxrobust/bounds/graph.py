"""Read a model as a graph of layers. An operation or an effect without a rule is refused."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.bounds import constants, layers
from jaxrobust.bounds.constants import Constant
from jaxrobust.bounds.layers import Affine, Layer, Maximum
from jaxrobust.bounds.rules import translate
from jaxrobust.compiler import Node, tracing
from jaxrobust.errors import UnsupportedOperation
from jaxrobust.models.heads import Head

_HARMLESS_EFFECTS = {"DebugEffect", "OrderedDebugEffect"}


def read_layers(head: Head, params: Any, x: Array, *, rounding: bool = True) -> list[Layer]:
    """The layers from `x`, which comes first, to the logits that `head` offers to bounds.

    Without `rounding` whatever is computed from the weights alone is taken as exact.
    """
    for call in head.program.every_call():
        if any(type(effect).__name__ not in _HARMLESS_EFFECTS for effect in call.effects):
            raise UnsupportedOperation(call.name)
    depth = head.for_bounds

    def logits(x: Array) -> Array:
        return head.logits_at(depth, head.program.run((params, x), head.node_at(depth)))

    output, source = tracing.trace(logits, x).outputs, Layer(x.shape)
    values: dict[Node, Any] = {}
    for node in tracing.in_order(output):
        operands = [values[operand] for operand in node.inputs]
        if node.operation == "input":
            values[node] = source
        elif node.operation in tracing.IDENTITIES:
            values[node] = operands[node.index]
        elif any(isinstance(operand, Layer) for operand in operands):
            values[node] = translate(node, operands, rounding)
        elif rounding:
            values[node] = constants.computed(node, operands)
        else:
            values[node] = Constant(node.apply(*(operand.value for operand in operands)))
    last = values[output]
    if isinstance(last, Constant):
        last = layers.combination(output.type.shape, _second, _second, [source, last])
    return tracing.in_order(last)


def evaluate(graph: list[Layer], x: Array, maximum: Callable[..., Array] = jnp.maximum) -> Array:
    """The logits that the layers give."""
    values = {graph[0]: x}
    for layer in graph[1:]:
        inputs = [values[operand] for operand in layer.inputs]
        if isinstance(layer, Maximum):
            values[layer] = maximum(*(inputs[1:] or (inputs[0], 0)))
        elif isinstance(layer, Affine):
            values[layer] = layer.apply(*inputs)
    return values[graph[-1]]


def mixes_rows(graph: list[Layer]) -> Array:
    """Whether any row of the logits depends on another row of the input."""
    source = graph[0]
    # Any two rows differ in some bit of their numbers, so one of these groups parts them.
    bits = np.arange(source.shape[0]) >> np.arange(source.shape[0].bit_length())[:, None] & 1
    groups = np.vstack([bits, 1 - bits], dtype=np.float32)

    def reached(group: Array) -> Array:
        marks = {source: jnp.broadcast_to(group, source.shape[::-1]).T}
        for layer in graph[1:]:
            inputs = [marks[operand] for operand in layer.inputs]
            mark = layer.absolute(*inputs) if isinstance(layer, Affine) else inputs[0]
            marks[layer] = jnp.float32(mark != 0)
        return marks[graph[-1]].any(axis=1)

    return (lax.map(reached, groups) & (groups == 0)).any()


def _second(_: Array, constant: Array) -> Array:
    return jnp.asarray(constant)
