"""Read a model as a graph of steps. Only the operations, types and effects here are trusted."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import tracing
from jaxrobust.certify.propagation import constants, products, steps
from jaxrobust.certify.propagation.constants import Constant
from jaxrobust.certify.propagation.rounding import FLOOR
from jaxrobust.certify.propagation.steps import Affine, Maximum, Step
from jaxrobust.errors import UnsupportedOperation
from jaxrobust.heads import Head
from jaxrobust.tracing import Node

# Bounds are computed in float32, and their allowance covers anything more precise.
_TYPES = np.float32, np.float64
_HARMLESS_EFFECTS = {"DebugEffect", "OrderedDebugEffect"}
_RELABELS = {"reshape", "transpose", "squeeze", "rev"}
_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "reduce_window_sum"}


def read_steps(head: Head, params: Any, x: Array, *, rounding: bool = True) -> list[Step]:
    """The steps from `x`, which comes first, to the logits that `head` offers to bounds.

    Without `rounding` whatever is computed from the weights alone is taken as exact.
    """
    for call in head.program.every_call():
        if any(type(effect).__name__ not in _HARMLESS_EFFECTS for effect in call.effects):
            raise UnsupportedOperation(call.name)
    depth = head.for_bounds

    def logits(x: Array) -> Array:
        return head.logits_at(depth, head.program.run((params, x), head.node_at(depth)))

    output, source = tracing.trace(logits, x).outputs, Step(x.shape)
    values: dict[Node, Any] = {}
    for node in tracing.in_order(output):
        operands = [values[operand] for operand in node.inputs]
        if node.operation == "input":
            values[node] = source
        elif node.operation in tracing.IDENTITIES:
            values[node] = operands[node.index]
        elif any(isinstance(operand, Step) for operand in operands):
            values[node] = _translate(node, operands, rounding)
        elif rounding:
            values[node] = constants.computed(node, operands)
        else:
            values[node] = Constant(node.apply(*(operand.value for operand in operands)))
    last = values[output]
    if isinstance(last, Constant):
        last = steps.combination(output.type.shape, _second, _second, [source, last])
    return tracing.in_order(last)


def evaluate(graph: list[Step], x: Array, maximum: Callable[..., Array] = jnp.maximum) -> Array:
    """The logits that the steps give."""
    values = {graph[0]: x}
    for step in graph[1:]:
        inputs = [values[operand] for operand in step.inputs]
        if isinstance(step, Maximum):
            values[step] = maximum(*(inputs[1:] or (inputs[0], 0)))
        elif isinstance(step, Affine):
            values[step] = step.apply(*inputs)
    return values[graph[-1]]


def mixes_rows(graph: list[Step]) -> Array:
    """Whether any row of the logits depends on another row of the input."""
    source = graph[0]
    # Any two rows differ in some bit of their numbers, so one of these groups parts them.
    bits = np.arange(source.shape[0]) >> np.arange(source.shape[0].bit_length())[:, None] & 1
    groups = np.vstack([bits, 1 - bits], dtype=np.float32)

    def reached(group: Array) -> Array:
        marks = {source: jnp.broadcast_to(group, source.shape[::-1]).T}
        for step in graph[1:]:
            inputs = [marks[operand] for operand in step.inputs]
            mark = step.absolute(*inputs) if isinstance(step, Affine) else inputs[0]
            marks[step] = jnp.float32(mark != 0)
        return marks[graph[-1]].any(axis=1)

    return (lax.map(reached, groups) & (groups == 0)).any()


def _second(_: Array, constant: Array) -> Array:
    return jnp.asarray(constant)


def _translate(node: Node, operands: list[Any], rounding: bool) -> Step:
    name, shape = node.operation, node.type.shape
    if node.type.dtype not in _TYPES:
        converts = name == "convert_element_type"
        raise UnsupportedOperation(
            f"conversion to {node.type.dtype}" if converts else f"{name} in {node.type.dtype}"
        )
    if name == "convert_element_type":
        return steps.combination(shape, jnp.positive, jnp.positive, operands, terms=1, stretch=1.0)
    if name in tracing.MOVES:
        return _move(node, operands)
    if rounding and name in _SUMS | {"mul", "div"} | tracing.PRODUCTS:
        operands = [o.hidden() if isinstance(o, Constant) else o for o in operands]
    if name in _SUMS:
        return _sum(node, operands)
    if name in tracing.PRODUCTS | {"mul", "div"}:
        return _product(node, operands, rounding)
    if name in ("max", "min"):
        return (steps.maximum if name == "max" else steps.minimum)(shape, *operands)
    if name == "clamp":
        lower, value, upper = operands
        if isinstance(lower, Constant) and isinstance(value, Constant):
            raise UnsupportedOperation("clamp of a constant")
        return steps.minimum(shape, steps.maximum(shape, value, lower), upper)
    if name == "abs":
        return steps.maximum(shape, operands[0], steps.negated(operands[0]))
    if name == "reduce_window_max":
        return steps.pool(node, operands[0])
    if name == "reduce_max":
        return steps.maximum_over_axes(node, operands[0])
    raise UnsupportedOperation(name)


def _move(node: Node, operands: list[Any]) -> Affine:
    name, fields, apply = node.operation, dict[str, Any](), node.apply
    indices = {i: o for i, o in enumerate(operands) if not tracing.is_data(node, i)}
    if name == "pad" and isinstance(operands[1], Step):
        raise UnsupportedOperation("pad with a value that depends on the input")
    # These two clamp an index that is out of range, and their transposes would drop it.
    if name == "gather":
        fills = node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        if fills and np.nan_to_num(node.params["fill_value"] or 0):
            raise UnsupportedOperation("gather with a fill value")
        mode = node.params["mode"] if fills else lax.GatherScatterMode.CLIP
        apply = partial(apply, mode=mode, unique_indices=False, indices_are_sorted=False)
        fields["fan_out"] = node.type.size
    if name == "select_n" and node.inputs[0].type.dtype != bool:
        indices[0] = indices[0]._replace(value=jnp.clip(indices[0].value, 0, len(operands) - 2))
    if name in _RELABELS:
        fields["stretch"] = 1.0

    def move(*data: Array) -> Array:
        given = iter(data)
        return apply(
            *(indices[i].value if i in indices else next(given) for i in range(len(operands)))
        )

    data = [operand for place, operand in enumerate(operands) if place not in indices]
    for place, operand in enumerate(data):
        if isinstance(operand, Step) and any(index.ends for index in indices.values()):
            data[place] = _unless_doubtful(operand, list(indices.values()))
    return steps.combination(node.type.shape, move, move, data, **fields)


def _unless_doubtful(step: Step, indices: list[Constant]) -> Affine:
    """`step`, or anything at all if rounding could change an index that was found from weights."""
    certain = jnp.array([(i.ends[0] == i.ends[1]).all() for i in indices if i.ends]).all()
    doubt = jnp.full(step.shape, jnp.where(certain, 0, jnp.inf), jnp.float32)
    return steps.combination(step.shape, jnp.positive, jnp.positive, [step], doubt=lambda _: doubt)


def _sum(node: Node, operands: list[Any]) -> Affine:
    name, shape = node.operation, node.type.shape
    if name.startswith("reduce"):
        terms = tracing.terms(node)
        fields: dict[str, Any] = {"terms": terms, "fan_out": terms if "window" in name else 1}
        return steps.combination(shape, node.apply, node.apply, operands, only_adds=True, **fields)
    shifts = [step.shape for step in operands if isinstance(step, Step)] == [shape]
    fields = {"terms": len(operands), "stretch": 1.0 if shifts else None}
    signed: Any = {"sub": jnp.subtract, "neg": jnp.negative}.get(name, jnp.add)
    unsigned = jnp.positive if name == "neg" else jnp.add
    return steps.combination(shape, signed, unsigned, operands, only_adds=True, **fields)


def _product(node: Node, operands: list[Any], rounding: bool) -> Affine:
    name, shape = node.operation, node.type.shape
    place = int(isinstance(operands[1], Step))
    moving, factor = operands[place], operands[1 - place]
    if isinstance(factor, Step) or (name == "div" and place):
        raise UnsupportedOperation(f"{name} by a value that depends on the input")
    factor = factor.reciprocal() if name == "div" else factor
    multiply: Callable[..., Array] = jnp.multiply
    terms, fan_out = 1, math.ceil(node.type.size / max(math.prod(moving.shape), 1))
    if name in tracing.PRODUCTS:
        multiply = products.direct(node) if rounding else node.apply
        terms, fan_out = tracing.terms(node), products.fan_out(node, place)

    def by(weights: Array) -> Callable[[Array], Array]:
        return lambda x: multiply(weights, x) if place else multiply(x, weights)

    weights = factor.real
    sizes, ones = jnp.abs(weights) + FLOOR, jnp.ones(moving.shape, jnp.float32)
    is_layer = name in tracing.PRODUCTS
    return Affine(
        shape,
        (moving,),
        apply=by(weights),
        absolute=by(sizes),
        terms=max(terms, 1),
        fan_out=fan_out,
        doubt=by(factor.doubt) if factor.ends else None,
        stretch=sizes.max(initial=0) if not is_layer and moving.shape == shape else None,
        row_norms=(lambda: jnp.sqrt(by(sizes**2 + FLOOR)(ones))) if is_layer else None,
    )
