"""What a model's operations alone say about the range of a value."""

import math
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxrobust.compiler import Node, tracing
from jaxrobust.models.heads import elementwise
from jaxrobust.models.heads.elementwise import RISING, SAME_VALUES, Range, clamp, is_same, scalar

ANYTHING: Range = (-math.inf, math.inf)

_SELECTIONS = tracing.MOVES | {"reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"}
_PRODUCTS = tracing.PRODUCTS | {"mul", "reduce_sum", "reduce_window_sum"}
_OTHERS = {"neg", "sub", "div", "clamp", "abs", "erfc", "square", "integer_pow", "reduce_prod"}
_OTHERS |= {"sign"}
_WITH_RULES = _SELECTIONS | _PRODUCTS | _OTHERS | {*RISING, "input", "convert_element_type"}
_MAY_BOUND = {"logistic", "exp", "tanh", "erf", "min", "clamp", "sin", "cos", "atan"}
_MAY_BOUND |= {"scan", "cond", "while", "pure_callback"}
# JAX computes these from polynomials and bits, whose range is not plain.
_SPECIAL_RANGES: dict[str | None, Range] = {"ndtr": (0, 1), "log_ndtr": (-math.inf, 0)}


def tail(output: Node) -> set[str]:
    """The operations on real numbers between the last weight layers and `output`."""
    return {node.operation for node in _tail_nodes(output)}


def _tail_nodes(output: Node) -> list[Node]:
    layers = {node for node in tracing.in_order(output) if node.operation in tracing.PRODUCTS}
    return [n for n in tracing.in_order(output, layers) if n.moving and tracing.is_real(n)]


def unread(output: Node) -> list[str]:
    """Operations for want of whose rules `value_range` may have missed that `output` is bounded."""
    lowest, highest = value_range(output)
    used = tail(output)
    if math.isfinite(highest - lowest):
        return []
    # A quotient of two functions of one number may be bounded, as z / sqrt(1 + z * z) is.
    if "reduce_sum" not in used and any(map(_divides_by_a_value, _tail_nodes(output))):
        return ["division"]
    return sorted(used - _WITH_RULES) if used & _MAY_BOUND else []


def _divides_by_a_value(node: Node) -> bool:
    return node.operation == "rsqrt" or (node.operation == "div" and node.inputs[1].moving)


def value_range(output: Node) -> Range:
    """What `output` lies between whatever the input and the weights, rounding apart."""
    # Only the last weight layer is looked into: it may be the mean of an ensemble.
    layers = [node for node in tracing.in_order(output) if node.operation in tracing.PRODUCTS]
    ranges = dict.fromkeys(layers[:-1], ANYTHING)
    for node in tracing.in_order(output, ranges):
        with np.errstate(all="ignore"):
            lower, upper = ranges.get(node) or _range(node, ranges)
        ranges[node] = float(np.fmax(lower, -math.inf)), float(np.fmin(upper, math.inf))
    return ranges[output]


def _range(node: Node, ranges: dict[Node, Range]) -> Range:
    name, operands = node.operation, [ranges[operand] for operand in node.inputs]
    if node.type.dtype == bool:
        return 0, 1
    if (function := tracing.jax_function(node)) in _SPECIAL_RANGES:
        return _SPECIAL_RANGES[function]
    if name == "sign":
        return np.sign(operands[0][0]), np.sign(operands[0][1])
    if name == "constant" and tracing.is_known(node) and _is_number(node) and node.type.size:
        values = np.asarray(node.apply(), np.float64)
        return values.min(), values.max()
    if not node.moving and (number := scalar(node)) is not None:
        return number, number
    if name == "select_n":
        test = node.inputs[0]
        tests_for_nan = test.operation == "ne" and test.inputs[0] is test.inputs[1]
        return _hull(operands[1:2] if tests_for_nan else operands[1:])
    if name in _SELECTIONS:
        data = zip(operands, node.inputs, strict=True)
        return _hull([ends for ends, operand in data if operand.type.dtype == node.type.dtype])
    if name == "convert_element_type" and (convert := elementwise.conversion(node)):
        return convert(operands[0][0]), convert(operands[0][1])
    if not tracing.is_real(node):
        return ANYTHING
    if name in RISING:
        return RISING[name](*(r[0] for r in operands)), RISING[name](*(r[1] for r in operands))
    if name in ("neg", "sub"):
        first, second = [(0.0, 0.0), *operands][-2:]
        return first[0] - second[1], first[1] - second[0]
    if name == "clamp":
        return clamp(*(r[0] for r in operands)), clamp(*(r[1] for r in operands))
    if name == "erfc":
        return special.erfc(operands[0][1]), special.erfc(operands[0][0])
    if name in ("square", "integer_pow") and (power := node.params.get("y", 2)) > 0:
        return _hull([np.power([*operands[0], np.clip(0, *operands[0])], power)])
    if name == "reduce_prod" and 0 <= operands[0][0] <= operands[0][1] <= 1:
        return 0, operands[0][1]
    if name == "abs":
        return 0, max(np.abs(operands[0]))
    if name in _PRODUCTS:
        return _range_of_products(node, operands)
    if name == "div" and operands[1][0] >= 0:
        if operands[0][0] >= 0 and _is_share(node.inputs[0], node.inputs[1], ranges):
            return 0, 1
        if _is_soft_sign(node.inputs[0], node.inputs[1], ranges):
            return -float(operands[0][0] < 0), float(operands[0][1] > 0)
        return _range_of_products(node, [operands[0], 1 / np.abs(operands[1])[::-1]])
    return ANYTHING


def _is_number(node: Node) -> bool:
    return tracing.is_real(node) or jax.dtypes.issubdtype(node.type.dtype, np.integer)


def _hull(ranges: list[Any]) -> Range:
    return np.min(ranges), np.max(ranges)


def _range_of_products(node: Node, operands: list[Any]) -> Range:
    terms = 1 if node.operation in ("mul", "div") else tracing.terms(node)
    corners = np.multiply.outer(*[*operands, (1, 1)][:2])
    ends = terms * np.where(np.isnan(corners), 0, corners).ravel()
    # Padding leaves some terms out.
    return _hull([np.append(ends, [0] * ("padding" in node.params))])


def _is_soft_sign(part: Node, whole: Node, ranges: dict[Node, Range]) -> bool:
    """Whether `whole` is `abs(part)` plus something that is never negative."""
    return (
        whole.operation == "add"
        and all(ranges[term][0] >= 0 for term in whole.inputs)
        and any(term.operation == "abs" and is_same(term.inputs[0], part) for term in whole.inputs)
    )


def _is_share(part: Node, whole: Node, ranges: dict[Node, Range]) -> bool:
    """Whether `whole` is a sum of terms that are never negative, with `part` among them."""
    while whole.operation in SAME_VALUES:
        whole = whole.inputs[whole.index]
    return (
        whole.operation in ("add", "reduce_sum")
        and all(ranges[term][0] >= 0 for term in whole.inputs)
        and any(is_same(term, part) for term in whole.inputs)
    )
