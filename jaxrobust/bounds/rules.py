"""The operations that bounds trust, each with the rule that turns it into layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.bounds import layers, matrices, products
from jaxrobust.bounds.constants import Constant
from jaxrobust.bounds.formulas import Formula
from jaxrobust.bounds.layers import Affine, Arithmetic, Curve, Layer, Product
from jaxrobust.bounds.matrices import Chain, Matrices, Window, grouped, places
from jaxrobust.bounds.rounding import FLOOR
from jaxrobust.compiler import Node, tracing
from jaxrobust.errors import UnsupportedOperation

# From an operation, its operands and whether to allow for rounding. Some operand is a layer.
Rule = Callable[[Node, list[Any], bool], Layer]

# The allowance is for float32, and covers anything more precise.
_TYPES = np.float32, np.float64
_RELABELS = {"reshape", "transpose", "squeeze", "rev"}
_ARITHMETIC: dict[str, Arithmetic] = {"dot_general": "dot", "conv_general_dilated": "convolve"}


def translate(node: Node, operands: list[Any], rounding: bool) -> Layer:
    name, dtype = node.operation, node.type.dtype
    if dtype not in _TYPES:
        converts = name == "convert_element_type"
        raise UnsupportedOperation(f"conversion to {dtype}" if converts else f"{name} in {dtype}")
    if name not in RULES:
        raise UnsupportedOperation(name)
    return RULES[name](node, operands, rounding)


def _convert(node: Node, operands: list[Any], _: bool) -> Affine:
    fields: dict[str, Any] = {"arithmetic": "scale", "terms": 1, "stretch": 1.0}
    return layers.combination(node.type.shape, jnp.positive, jnp.positive, operands, **fields)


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
    if name == "gather":
        fills = node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        if fills and np.nan_to_num(node.params["fill_value"] or 0):
            raise UnsupportedOperation("gather with a fill value")
        mode = node.params["mode"] if fills else lax.GatherScatterMode.CLIP
        apply = partial(apply, mode=mode, unique_indices=False, indices_are_sorted=False)
    if name == "select_n" and node.inputs[0].type.dtype != bool:
        indices[0] = indices[0]._replace(value=jnp.clip(indices[0].value, 0, len(operands) - 2))
    if name in _RELABELS:
        fields["stretch"] = 1.0

    def move(*data: Array) -> Array:
        given, places = iter(data), range(len(operands))
        return apply(*(indices[i].value if i in indices else next(given) for i in places))

    def as_matrices() -> Matrices:
        """Anything at all, if rounding could change an index that was found from weights."""
        is_certain = all(np.array_equal(*index.ends) for index in indices.values() if index.ends)
        found = layer.as_matrices()
        return found if is_certain else found._replace(offset_doubt=np.inf)

    data = [operand for place, operand in enumerate(operands) if place not in indices]
    layer = layers.combination(node.type.shape, move, move, data, **fields)
    return replace(layer, as_matrices=as_matrices)


def _sum_over_axes(node: Node, operands: list[Any], _: bool) -> Affine:
    (layer,), axes = operands, node.params["axes"]
    kept = [axis for axis in range(len(layer.shape)) if axis not in axes]

    def table() -> np.ndarray:
        return grouped(places(layer.shape), kept, axes)

    return layers.summed(layer, node.type.shape, node.apply, table, tracing.terms(node))


def _sum_over_windows(node: Node, operands: list[Any], _: bool) -> Affine:
    (layer,), params = operands, node.params

    def table() -> np.ndarray:
        before = [padding[0] for padding in params["padding"]]
        steps = params["window_strides"], before, params["base_dilation"], params["window_dilation"]
        axes = list(map(Window, params["window_dimensions"], node.type.shape, *steps))
        found = matrices.windows(places(layer.shape), axes)
        return grouped(found, range(0, found.ndim, 2), range(1, found.ndim, 2))

    return layers.summed(layer, node.type.shape, node.apply, table, tracing.terms(node))


def _product(node: Node, operands: list[Any], rounding: bool) -> Layer:
    name, shape = node.operation, node.type.shape
    place = int(isinstance(operands[1], Layer))
    moving, factor = operands[place], operands[1 - place]
    has_weights = name in tracing.PRODUCTS
    multiply: Callable[..., Array] = jnp.multiply
    if has_weights:
        multiply = products.direct(node) if rounding else node.apply
    if isinstance(factor, Layer) or (name == "div" and place):
        return _of_two_values(node, operands, rounding)
    factor = factor.reciprocal() if name == "div" else factor

    def by(weights: Array, x: Array) -> Array:
        return multiply(weights, x) if place else multiply(x, weights)

    def sizes() -> Array:
        return jnp.abs(factor.real) + FLOOR

    def chain(weights: Any) -> Chain:
        weights = np.asarray(weights, np.float64)
        if has_weights:
            return products.as_chain(node, place, weights)
        table, weights = (np.broadcast_to(a, shape) for a in (places(moving.shape), weights))
        return (matrices.gather(table.reshape(-1, 1), moving.size, weights.reshape(-1, 1)),)

    def as_matrices() -> Matrices:
        return Matrices((chain(factor.real),), doubt=chain(factor.doubt) if factor.ends else None)

    def row_norms() -> Array:
        return jnp.sqrt(by(sizes() ** 2 + FLOOR, jnp.ones(moving.shape, jnp.float32)))

    rescales = not (has_weights or rounding) and moving.shape == shape
    return Affine(
        shape,
        (moving,),
        apply=lambda x: by(factor.real, x),
        absolute=lambda x: by(sizes(), x),
        as_matrices=as_matrices,
        arithmetic=_ARITHMETIC.get(name, "scale"),
        terms=max(tracing.terms(node), 1) if has_weights else 1,
        stretch=sizes().max(initial=0) if rescales else None,
        row_norms=row_norms if has_weights else None,
    )


def _of_two_values(node: Node, operands: list[Any], rounding: bool) -> Layer:
    (a, b), name, shape = operands, node.operation, node.type.shape
    if name == "conv_general_dilated":
        raise UnsupportedOperation("convolution of two values that depend on the input")
    if name == "dot_general":
        return _matrix_product(node, a, b)
    if name == "div":
        source, reciprocal = node.inputs[1], partial(lax.integer_pow, y=-1)
        power = Node("integer_pow", source.type, (source,), {"y": -1}, reciprocal, moving=True)
        b = Curve(b.shape, (b,), formula=Formula(source, power, {}))
    if isinstance(a, Constant):
        return _product(replace(node, operation="mul"), [a, b], rounding)
    return Product(shape, (layers.spread(a, shape), layers.spread(b, shape)))


def _matrix_product(node: Node, a: Layer, b: Layer) -> Layer:
    """Every pair's product is a value of its own, and they are then summed."""
    shape, terms = node.type.shape, tracing.terms(node)

    def factor(side: int, values: Array) -> Array:
        operands = [values if side == n else jnp.zeros(o.shape) for n, o in enumerate((a, b))]
        left, right = products.as_batched_matrices(node, *operands)
        both = jnp.broadcast_arrays(left[:, :, None], right.swapaxes(1, 2)[:, None])
        return both[side].reshape(*shape, terms)

    factors = layers.select(a, partial(factor, 0)), layers.select(b, partial(factor, 1))
    pairs = Product((*shape, terms), factors)
    table = partial(places, (node.type.size, terms))
    return layers.summed(pairs, shape, partial(jnp.sum, axis=-1), table, terms)


RULES: dict[str, Rule] = {
    **dict.fromkeys(tracing.MOVES, _move),
    **dict.fromkeys((*tracing.PRODUCTS, "mul", "div"), _product),
    **dict.fromkeys(("add", "add_any"), lambda node, pair, _: layers.added(node.type.shape, *pair)),
    "sub": lambda node, pair, _: layers.added(node.type.shape, pair[0], pair[1], -1),
    "neg": lambda node, one, _: layers.negated(one[0]),
    "reduce_sum": _sum_over_axes,
    "reduce_window_sum": _sum_over_windows,
    "convert_element_type": _convert,
    "clamp": _clamp,
    "max": lambda node, pair, _: layers.maximum(node.type.shape, *pair),
    "min": lambda node, pair, _: layers.minimum(node.type.shape, *pair),
    "abs": lambda node, one, _: layers.maximum(node.type.shape, one[0], layers.negated(one[0])),
    "reduce_window_max": lambda node, one, _: layers.pool(node, one[0]),
    "reduce_max": lambda node, one, _: layers.maximum_over_axes(node, one[0]),
}
"""Any other operation must be part of a function of one number: see `formulas`."""


def as_kink(formula: Formula, source: Layer, rounding: bool) -> Layer | None:
    """A choice between two multiples of x by its sign, as in leaky ReLU, is exactly one ReLU."""
    x, node, shape = formula.source, formula.output, source.shape
    if node.operation != "select_n" or node.inputs[0].operation not in ("gt", "ge", "lt", "le"):
        return None
    test, *cases = node.inputs

    def is_zero(operand: Node) -> bool:
        return operand in formula.constants and layers.is_all(formula.constants[operand], 0)

    def is_multiple(case: Node) -> bool:
        moving = [operand for operand in case.inputs if operand.moving]
        return case is x or is_zero(case) or (case.operation == "mul" and moving == [x])

    if x not in test.inputs or not any(map(is_zero, test.inputs)):
        return None
    if not all(map(is_multiple, cases)):
        return None
    above = layers.Maximum(shape, (source,))
    below = layers.added(shape, source, above, -1)
    holds_above = (test.operation in ("gt", "ge")) == (test.inputs[0] is x)
    parts: list[Any] = []
    for case, side in zip(cases, (below, above) if holds_above else (above, below), strict=True):
        if case is x or not case.moving:
            parts.append(formula.constants.get(case, side))
        else:
            parts.append(
                _product(case, [formula.constants.get(n, side) for n in case.inputs], rounding)
            )
    return layers.added(shape, *parts) if any(isinstance(part, Layer) for part in parts) else None
