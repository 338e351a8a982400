"""Read a model as a graph of layers. An operation or an effect without a rule is refused."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.bounds import constants, formulas, layers
from jaxrobust.bounds.constants import Constant
from jaxrobust.bounds.curves import Curves
from jaxrobust.bounds.formulas import Formula
from jaxrobust.bounds.layers import Affine, Curve, Layer
from jaxrobust.bounds.rules import as_kink, translate
from jaxrobust.compiler import Node, tracing
from jaxrobust.errors import UnsupportedOperation
from jaxrobust.models.heads import Head

_HARMLESS_EFFECTS = {"DebugEffect", "OrderedDebugEffect"}
_MOST_PAIRS = 2**24


def read_layers(head: Head, params: Any, x: Any, *, rounding: bool = True) -> list[Layer]:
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
    order, values = tracing.in_order(output), dict[Node, Any]()
    _check_pairs(order, x.shape[0])
    curves = Curves(order, values)
    for node in order:
        operands = [values[operand] for operand in node.inputs]
        try:
            if node.operation == "input":
                values[node] = source
            elif node.moving and (formula := curves.formula_for(node)):
                values[node] = _curve(formula, values[formula.source], rounding)
            elif node.operation in tracing.IDENTITIES:
                values[node] = operands[node.index]
            elif not all(isinstance(operand, Constant) for operand in operands):
                values[node] = _layer(node, operands, rounding)
            elif rounding:
                values[node] = constants.computed(node, operands)
            else:
                values[node] = Constant(node.apply(*(operand.value for operand in operands)))
        except UnsupportedOperation as error:
            raise UnsupportedOperation(error.operation, tracing.written_as(node)) from None
    last = values[output]
    if isinstance(last, Constant):
        last = layers.combination(output.type.shape, _second, _second, [source, last])
    return tracing.in_order(last)


def _check_pairs(order: list[Node], examples: int) -> None:
    """In attention every product is a value, so there are far more than the model itself holds."""
    dots = (node for node in order if node.operation == "dot_general")
    moving = (dot for dot in dots if all(operand.moving for operand in dot.inputs))
    if sum(dot.type.size * tracing.terms(dot) for dot in moving) > _MOST_PAIRS * examples:
        raise UnsupportedOperation(f"attention with over {_MOST_PAIRS:,} products an example")


def _curve(formula: Formula, source: Layer, rounding: bool) -> Layer:
    return as_kink(formula, source, rounding) or Curve(source.shape, (source,), formula=formula)


def _layer(node: Node, operands: list[Any], rounding: bool) -> Layer | None:
    """None for a condition on the input, which only a curve can use."""
    if node.operation in formulas.TESTS and node.type.dtype == bool:
        return None
    if any(operand is None for operand in operands):
        raise UnsupportedOperation("a condition that depends on the input")
    return translate(node, operands, rounding)


def blended(graph: list[Layer], x: Array) -> Array:
    """The logits, with a blend in place of each activation, which could hide its input."""
    values = {graph[0]: x}
    for layer in graph[1:]:
        inputs = [values[operand] for operand in layer.inputs]
        if isinstance(layer, Affine):
            values[layer] = layer.apply(*inputs)
        else:
            values[layer] = 0.7 * inputs[-1] + 0.4 * (inputs[-2] if len(inputs) > 1 else 1)
        if isinstance(layer, Curve):
            values[layer] += _likeness(layer, inputs[0])
    return values[graph[-1]]


def _likeness(curve: Curve, x: Array) -> Array:
    """Its constants count by themselves too, since one may matter only far from `x`."""
    found = jnp.tanh(jnp.nan_to_num(curve.formula(jnp.tanh(x))))
    for place, constant in enumerate(curve.formula.constants.values()):
        found += jnp.arcsinh(jnp.nan_to_num(constant.real, posinf=1e9, neginf=-1e9)) / (place + 2)
    return found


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
            mark = layer.absolute(*inputs) if isinstance(layer, Affine) else sum(inputs)
            marks[layer] = jnp.float32(mark != 0)
        return marks[graph[-1]].any(axis=1)

    return (lax.map(reached, groups) & (groups == 0)).any()


def _second(_: Array, constant: Array) -> Array:
    return jnp.asarray(constant)
