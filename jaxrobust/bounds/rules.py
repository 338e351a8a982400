"""The operations that bounds trust, each with the rule that turns it into layers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.bounds import layers, products
from jaxrobust.bounds.constants import Constant
from jaxrobust.bounds.layers import Affine, Layer
from jaxrobust.bounds.rounding import FLOOR
from jaxrobust.compiler import Node, tracing
from jaxrobust.errors import UnsupportedOperation

# From an operation, its operands and whether to allow for rounding. Some operand is a layer.
Rule = Callable[[Node, list[Any], bool], Layer]

# Bounds are computed in float32, and their allowance covers anything more precise.
_TYPES = np.float32, np.float64
_RELABELS = {"reshape", "transpose", "squeeze", "rev"}
_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "reduce_window_sum"}


def translate(node: Node, operands: list[Any], rounding: bool) -> Layer:
    name, dtype = node.operation, node.type.dtype
    if dtype not in _TYPES:
        converts = name == "convert_element_type"
        raise UnsupportedOperation(f"conversion to {dtype}" if converts else f"{name} in {dtype}")
    if name not in RULES:
        raise UnsupportedOperation(name)
    if rounding and RULES[name] in (_sum, _product):
        operands = [o.hidden() if isinstance(o, Constant) else o for o in operands]
    return RULES[name](node, operands, rounding)


def _convert(node: Node, operands: list[Any], _: bool) -> Affine:
    same = jnp.positive
    return layers.combination(node.type.shape, same, same, operands, terms=1, stretch=1.0)


def _clamp(node: Node, operands: list[Any], _: bool) -> Layer:
    (lower, value, upper), shape = operands, node.type.shape
    if isinstance(lower, Constant) and isinstance(value, Constant):
        raise UnsupportedOperation("clamp of a constant")
    return layers.minimum(shape, layers.maximum(shape, value, lower), upper)


def _move(node: Node, operands: list[Any], _: bool) -> Affine:
    name, fields, apply = node.operation, dict[str, Any](), node.apply
    indices = {i: o for i, o in enumerate(operands) if not tracing.is_data(node, i)}
    if name == "pad" and isinstance(operands[1], Layer):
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
        given, places = iter(data), range(len(operands))
        return apply(*(indices[i].value if i in indices else next(given) for i in places))

    data = [operand for place, operand in enumerate(operands) if place not in indices]
    for place, operand in enumerate(data):
        if isinstance(operand, Layer) and any(index.ends for index in indices.values()):
            data[place] = _unless_doubtful(operand, list(indices.values()))
    return layers.combination(node.type.shape, move, move, data, **fields)


def _unless_doubtful(layer: Layer, indices: list[Constant]) -> Affine:
    """`layer`, or anything at all if rounding could change an index that was found from weights."""
    certain = jnp.array([(i.ends[0] == i.ends[1]).all() for i in indices if i.ends]).all()
    doubt = jnp.full(layer.shape, jnp.where(certain, 0, jnp.inf), jnp.float32)
    same = jnp.positive
    return layers.combination(layer.shape, same, same, [layer], doubt=lambda _: doubt)


def _sum(node: Node, operands: list[Any], _: bool) -> Affine:
    name, shape = node.operation, node.type.shape
    if name.startswith("reduce"):
        terms = tracing.terms(node)
        fields: dict[str, Any] = {"terms": terms, "fan_out": terms if "window" in name else 1}
        return layers.combination(shape, node.apply, node.apply, operands, only_adds=True, **fields)
    shifts = [layer.shape for layer in operands if isinstance(layer, Layer)] == [shape]
    fields = {"terms": len(operands), "stretch": 1.0 if shifts else None}
    signed: Any = {"sub": jnp.subtract, "neg": jnp.negative}.get(name, jnp.add)
    unsigned = jnp.positive if name == "neg" else jnp.add
    return layers.combination(shape, signed, unsigned, operands, only_adds=True, **fields)


def _product(node: Node, operands: list[Any], rounding: bool) -> Affine:
    name, shape = node.operation, node.type.shape
    place = int(isinstance(operands[1], Layer))
    moving, factor = operands[place], operands[1 - place]
    if isinstance(factor, Layer) or (name == "div" and place):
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
    has_weights = name in tracing.PRODUCTS
    return Affine(
        shape,
        (moving,),
        apply=by(weights),
        absolute=by(sizes),
        terms=max(terms, 1),
        fan_out=fan_out,
        doubt=by(factor.doubt) if factor.ends else None,
        stretch=sizes.max(initial=0) if not has_weights and moving.shape == shape else None,
        row_norms=(lambda: jnp.sqrt(by(sizes**2 + FLOOR)(ones))) if has_weights else None,
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(tracing.MOVES, _move),
    **dict.fromkeys(_SUMS, _sum),
    **dict.fromkeys((*tracing.PRODUCTS, "mul", "div"), _product),
    "convert_element_type": _convert,
    "clamp": _clamp,
    "max": lambda node, pair, _: layers.maximum(node.type.shape, *pair),
    "min": lambda node, pair, _: layers.minimum(node.type.shape, *pair),
    "abs": lambda node, one, _: layers.maximum(node.type.shape, one[0], layers.negated(one[0])),
    "reduce_window_max": lambda node, one, _: layers.pool(node, one[0]),
    "reduce_max": lambda node, one, _: layers.maximum_over_axes(node, one[0]),
}
