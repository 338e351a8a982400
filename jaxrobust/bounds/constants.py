"""Weights, and what a model computes from them alone, such as batch norm's factors.

Such a result depends on how the compiler rounds it, so it is enclosed rather than taken as given.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.bounds import products
from jaxrobust.bounds.rounding import APPROXIMATION, DUST, FLOOR, UNIT, approximation_error, gamma
from jaxrobust.compiler import tracing
from jaxrobust.compiler.tracing import Node, apply_to_data
from jaxrobust.core.rows import is_traced
from jaxrobust.errors import UnsupportedOperation


def _compare(test: Callable[..., Array], a: Array, b: Array) -> Array:
    """An end of NaN means that nothing is known, which must not become a certain answer."""
    return jnp.where(jnp.isnan(a) | jnp.isnan(b), jnp.nan, test(a, b))


def _choose(which: Array, otherwise: Array, chosen: Array) -> Array:
    return jnp.where(jnp.isnan(which), jnp.nan, jnp.where(which > 0, chosen, otherwise))


# Elementwise functions whose extremes over an interval are at its ends or at zero.
_SELECTING: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in ("abs", "sign", "floor", "ceil")},
    **{name: partial(_compare, getattr(lax, name)) for name in ("lt", "le", "gt", "ge")},
    "neg": lax.neg,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "clamp": lambda lower, x, upper: jnp.clip(x, lower, upper),
    "select_n": _choose,
}
_ROUNDED: dict[str, Callable[..., Array]] = {
    name: getattr(lax, name) for name in ("add", "sub", "mul", "div", "sqrt", "rsqrt", "square")
}
# Each platform has its own approximations of these.
_APPROXIMATED: dict[str, Callable[..., Array]] = {
    name: getattr(lax, name)
    for name in ("exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "erf", "pow")
}
_KINDS = jnp.floating, jnp.integer, jnp.bool_
# A denormal may count as zero, and these jump there.
_JUMP_AT_ZERO = {"sign", "floor", "ceil", "lt", "le", "gt", "ge", "eq", "ne"}
_SUMS = {"reduce_sum", "reduce_window_sum", "cumsum"}
_EXTREMES = {"reduce_max", "reduce_min"}
# These do no arithmetic, or none that rounds if their operands are integers.
_EXACT = tracing.MOVES | _EXTREMES | {*_SELECTING, "round", "eq", "ne", "is_finite", "iota"}
_EXACT |= {"argmax", "argmin", "sort", "top_k", "reduce_and", "reduce_or", "bitcast_convert_type"}
_EXACT_IF_WHOLE = _SUMS | {"add", "sub", "mul", "div", "rem", "integer_pow", "convert_element_type"}
_EXACT_IF_WHOLE |= {"and", "or", "xor", "not", "shift_left", "shift_right_logical"}
_EXACT_IF_WHOLE |= {"shift_right_arithmetic", "dot_general"}


class Constant(NamedTuple):
    value: Any
    ends: tuple[Array, Array] | None = None
    """In float32: what it lies between, however it is computed. None if it is exact."""

    @property
    def real(self) -> Any:
        """In float32. One more rounding, which the allowance of whatever uses it includes."""
        if not is_traced(self.value) and np.size(self.value) == 1:
            with np.errstate(over="ignore"):
                return np.asarray(self.value).astype(np.float32)
        return jnp.asarray(self.value).astype(jnp.float32)

    @property
    def doubt(self) -> Array | None:
        """How far it may be from `real`."""
        if self.ends is None:
            return None
        reach = jnp.maximum(self.ends[1] - self.real, self.real - self.ends[0])
        return reach + 2 * UNIT * jnp.abs(self.real) + FLOOR

    def negated(self) -> "Constant":
        return Constant(-self.real, self.ends and (-self.ends[1], -self.ends[0]))

    def reciprocal(self) -> "Constant":
        return Constant(1 / self.real, self.ends and _extremes(jnp.reciprocal, [self]))


def computed(node: Node, operands: list[Constant]) -> Constant:
    """The result of `node`, which does not depend on the input."""
    name, values = node.operation, [operand.value for operand in operands]
    if name == "convert_element_type" and (literal := _converted_literal(node, operands[0])):
        return literal
    is_whole = not any(map(tracing.is_real, (node, *node.inputs)))
    for part in (node, *node.inputs):
        if not any(jnp.issubdtype(part.type.dtype, kind) for kind in _KINDS):
            raise UnsupportedOperation(f"{name} of {part.type.dtype}")
    if _tests_for_nan(node) and operands[0].ends is None:
        return Constant(node.apply(*values))
    jumps = (name in _JUMP_AT_ZERO or _tests_for_zero(node)) and not is_whole
    if (
        not jumps
        and all(operand.ends is None for operand in operands)
        and (
            name == "constant"
            or (name in _EXACT and (name != "iota" or _holds_exactly(node, node.type.size)))
            or (name in _EXACT_IF_WHOLE and is_whole)
            or (name == "convert_element_type" and _converts_exactly(node))
            or (name == "scatter" and node.params["unique_indices"])
        )
    ):
        return Constant(node.apply(*values))
    ends = _ends(node, operands)
    return Constant(node.apply(*values), ends)


def _tests_for_nan(node: Node) -> bool:
    return node.operation == "ne" and node.inputs[0] is node.inputs[1]


def _tests_for_zero(node: Node) -> bool:
    return node.operation == "convert_element_type" and node.type.dtype == bool


def _converted_literal(node: Node, operand: Constant) -> Constant | None:
    """Kept out of the trace, so that `maximum(x, 0)` is seen to be a ReLU."""
    if is_traced(operand.value) or operand.ends or node.type.size != 1:
        return None
    with np.errstate(all="ignore"):
        value = np.asarray(operand.value).astype(node.type.dtype)
    return Constant(value) if value.item() == np.asarray(operand.value).item() else None


def _holds_exactly(node: Node, whole_number: int) -> bool:
    return not tracing.is_real(node) or whole_number <= 2 ** (jnp.finfo(node.type.dtype).nmant + 1)


def _converts_exactly(node: Node) -> bool:
    source = node.inputs[0]
    if not tracing.is_real(node):
        return True
    if not tracing.is_real(source):
        largest = 1 if source.type.dtype == bool else jnp.iinfo(source.type.dtype).max
        return _holds_exactly(node, int(largest))
    before, after = jnp.finfo(source.type.dtype), jnp.finfo(node.type.dtype)
    return before.nmant <= after.nmant and before.nexp <= after.nexp


def _ends(node: Node, operands: list[Constant]) -> tuple[Array, Array]:
    name, boxes = node.operation, [_box(operand) for operand in operands]
    if name in tracing.MOVES | _EXTREMES and not _has_doubtful_index(node, operands):
        indices = [operand.value for operand in operands]
        lowers, uppers = zip(*boxes, strict=True)
        return apply_to_data(node, lowers, indices), apply_to_data(node, uppers, indices)
    if name == "convert_element_type" and tracing.is_real(node):
        return _widened(node, boxes[0], _magnitude(boxes[0]), 1)
    if name == "convert_element_type" and node.type.dtype.kind in "iu":
        limits = jnp.iinfo(node.type.dtype)
        fits = (boxes[0][0] > float(limits.min) - 1) & (boxes[0][1] < float(limits.max) + 1)
        lower, upper = (jnp.where(fits, jnp.trunc(end), jnp.nan) for end in boxes[0])
        return lower, upper
    if not (tracing.is_real(node) or node.type.dtype == bool):
        raise UnsupportedOperation(f"{name} of integers that were rounded from weights")
    if name in ("and", "or", "not") and node.type.dtype == bool:
        logic = {"and": jnp.minimum, "or": jnp.maximum}.get(name, lambda x: 1 - x)
        return _extremes(logic, operands)
    if _tests_for_nan(node):
        return _extremes(lambda x: _compare(lax.ne, x, x), operands[:1])
    if name in ("eq", "ne") or _tests_for_zero(node):
        pair = [*operands, Constant(np.float32(0))][:2]
        either_way = (_extremes(_SELECTING[test], pair) for test in ("lt", "gt"))
        lower, upper = map(jnp.maximum, *either_way)
        return (1 - upper, 1 - lower) if name == "eq" else (lower, upper)
    if name == "round":
        return jnp.ceil(boxes[0][0] - 0.5), jnp.floor(boxes[0][1] + 0.5)
    if name in _SELECTING and (name != "select_n" or node.inputs[0].type.dtype == bool):
        return _extremes(_SELECTING[name], operands)
    if name in _SUMS:
        sums = node.apply(boxes[0][0]), node.apply(boxes[0][1])
        return _widened(node, sums, node.apply(_magnitude(boxes[0]) + FLOOR), tracing.terms(node))
    if name in tracing.PRODUCTS:
        return _product_ends(node, operands)
    if name in ("sin", "cos"):
        centre = getattr(jnp, name)(operands[0].real)
        reach = boxes[0][1] - boxes[0][0] + APPROXIMATION * (1 + _magnitude(boxes[0]))
        return _widened(node, (centre - reach, centre + reach), jnp.abs(centre), 1)
    if name in _APPROXIMATED:
        ends = _extremes(_APPROXIMATED[name], operands)
        error = approximation_error(name, _magnitude(ends))
        return _widened(node, (ends[0] - error, ends[1] + error), _magnitude(ends), 4)
    if name == "integer_pow":
        ends = _extremes(partial(lax.integer_pow, y=node.params["y"]), operands)
        return _widened(node, ends, _magnitude(ends), abs(node.params["y"]) + 4)
    if name not in _ROUNDED:
        raise UnsupportedOperation(f"{name} of weights")
    ends = _extremes(_ROUNDED[name], operands)
    if name in ("add", "sub"):
        return _widened(node, ends, _magnitude(boxes[0]) + _magnitude(boxes[1]), 1)
    if name == "div":  # It may multiply by a reciprocal that has underflowed.
        return _widened(node, ends, _magnitude(ends) + FLOOR * _magnitude(boxes[0]), 4)
    # Accelerators divide and take roots to within a few roundings.
    return _widened(node, ends, _magnitude(ends), 1 if name in ("mul", "square") else 4)


def _has_doubtful_index(node: Node, operands: list[Constant]) -> bool:
    return any(o.ends and not tracing.is_data(node, i) for i, o in enumerate(operands))


def _box(constant: Constant) -> tuple[Array, Array]:
    if constant.ends is not None:
        return constant.ends
    value, dtype = jnp.asarray(constant.real), jnp.result_type(constant.value)
    if dtype.itemsize > 2 and dtype != jnp.float32:
        error = 2 * UNIT * jnp.abs(value) + jnp.where(jnp.asarray(constant.value) == 0, 0, DUST)
    else:
        bits = lax.bitcast_convert_type(value, jnp.int32) & 0x7FFFFFFF
        error = jnp.where((bits > 0) & (bits < 2**23), DUST, 0)  # Denormals may count as zero.
    return value - jnp.float32(error), value + jnp.float32(error)


def _magnitude(box: tuple[Array, Array]) -> Array:
    return jnp.maximum(jnp.abs(box[0]), jnp.abs(box[1]))


def _extremes(fn: Callable[..., Array], operands: list[Constant]) -> tuple[Array, Array]:
    boxes = map(_box, operands)
    points = [(lower, jnp.clip(0.0, lower, upper), upper) for lower, upper in boxes]
    results = [fn(*corner).astype(jnp.float32) for corner in itertools.product(*points)]
    return reduce(jnp.minimum, results), reduce(jnp.maximum, results)


def _product_ends(node: Node, operands: list[Constant]) -> tuple[Array, Array]:
    multiply, (a, b) = products.direct(node), (jnp.asarray(o.real) for o in operands)
    size_a, size_b = (_magnitude(_box(operand)) + FLOOR for operand in operands)
    doubt_a, doubt_b = (jnp.subtract(*_box(operand)[::-1]) for operand in operands)
    count, centre = tracing.terms(node), multiply(a, b)
    reach = (multiply(doubt_a, size_b) + multiply(size_a, doubt_b)) * (1 + gamma(count + 4))
    return _widened(node, (centre - reach, centre + reach), multiply(size_a, size_b), count)


def _widened(node: Node, ends: Any, size: Array, roundings: int) -> tuple[Array, Array]:
    """Allow for the model's roundings, in its own type, and for ours in finding `ends`."""
    kind = jnp.finfo(node.type.dtype)
    coarser = max(math.ceil(float(kind.eps) / 2 / UNIT), 1)
    underflow = max(float(kind.smallest_subnormal), DUST)
    error = gamma(roundings * (coarser + 1) + 2) * size + roundings * underflow
    error = jnp.where(size + error < min(float(kind.max), 2.0**127), error, jnp.inf)
    return ends[0] - error, ends[1] + error
