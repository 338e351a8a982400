"""Monotone functions of one value as NumPy functions."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from jaxrobust.compiler import Node, tracing

Range = tuple[float, float]

_AS_IN_NUMPY = "tanh exp exp2 expm1 log log1p sqrt round floor ceil sign add"
RISING: dict[str, Callable[..., Any]] = {name: getattr(np, name) for name in _AS_IN_NUMPY.split()}
RISING |= {"logistic": special.expit, "erf": special.erf, "max": np.maximum, "min": np.minimum}
_FIRST_RISING = {"sub": operator.sub, "gt": np.greater, "ge": np.greater_equal}
_FIRST_FALLING = {"neg": np.negative, "lt": np.less, "le": np.less_equal}
SAME_VALUES = tracing.IDENTITIES | {"broadcast_in_dim", "reshape", "squeeze"}


class Monotone(NamedTuple):
    operand: Node
    fn: Callable[[Any], Any]
    """In float64, with the other operands filled in. NaN where the model's would be."""
    sign: int


def scalar(node: Node) -> float | None:
    """The one number that fills `node`, if that is known before the code runs."""
    while node.operation in SAME_VALUES:
        node = node.inputs[node.index]
    if node.moving or (node.operation != "constant" and node.type.size != 1):
        return None
    if not all(map(tracing.is_known, tracing.in_order(node))):
        return None
    if node.operation == "convert_element_type" and node.inputs[0].operation == "constant":
        # This common case needs no compilation.
        values = np.asarray(node.inputs[0].apply()).astype(node.type.dtype)
    else:
        with jax.ensure_compile_time_eval():
            values = tracing.evaluate(node, {})
    if jax.dtypes.issubdtype(node.type.dtype, jax.dtypes.extended) or not node.type.size:
        return None
    values = np.asarray(values, node.type.dtype)
    is_one_number = values.dtype.kind != "c" and (values == values.flat[0]).all()
    return float(values.flat[0]) if is_one_number else None


def monotone(node: Node, range_of: Callable[[Node], Range]) -> Monotone | None:
    """`node` as a function of its one moving operand, if it rises or falls with that."""
    places = [place for place, operand in enumerate(node.inputs) if operand.moving]
    if len(places) != 1 or node.inputs[places[0]].type.size != node.type.size:
        return None
    (place,), name = places, node.operation
    operand, sign = node.inputs[place], 1
    fn: Any = None
    if name == "convert_element_type":
        fn = conversion(node)
    elif not tracing.is_real(node if name == "select_n" else operand):
        return None  # Integers wrap round.
    elif name in RISING:
        fn = RISING[name]
    elif name in _FIRST_RISING | _FIRST_FALLING:
        fn = (_FIRST_RISING | _FIRST_FALLING)[name]
        sign = 1 if (name in _FIRST_RISING) == (place == 0) else -1
    elif name == "clamp" and place == 1:
        fn = clamp
    elif name == "select_n" and operand.type.dtype == bool and place == 0:
        fn = _choose
    elif name in ("mul", "div"):
        fn = np.multiply if name == "mul" else np.divide
    if fn is None:
        return None
    others = [scalar(other) for other in node.inputs if other is not operand]
    numbers = [number for number in others if number is not None]
    if len(numbers) < len(others):
        return None
    if name in ("mul", "div", "select_n"):
        sign = int(np.sign(numbers[-1] - numbers[0] if name == "select_n" else numbers[0]))
    if name == "div" and place == 1:
        sign = -sign if range_of(operand)[0] >= 0 else 0
    return Monotone(operand, partial(_filled_in, fn, numbers, place), sign) if sign else None


def _filled_in(fn: Callable[..., Any], numbers: list[float], place: int, value: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.float64(fn(*numbers[:place], np.float64(value), *numbers[place:]))


def clamp(lower: float, value: Any, upper: float) -> Any:
    return np.minimum(np.maximum(value, lower), upper)


def _choose(condition: Any, otherwise: float, chosen: float) -> Any:
    return otherwise + condition * (chosen - otherwise)


def conversion(node: Node) -> Callable[[Any], Any] | None:
    source, dtype = node.inputs[0], node.type.dtype
    if source.type.dtype.kind == "c":
        return None
    if tracing.is_real(node) or source.type.dtype == bool:
        return np.positive
    if tracing.is_real(source) and dtype.kind in "iu":
        return lambda value: np.trunc(np.clip(value, np.iinfo(dtype).min, np.iinfo(dtype).max))
    return None


def is_same(a: Node, b: Node, depth: int = 8) -> bool:
    """Also true of one short expression that was written twice."""
    if a is b or (a.operation == b.operation == "constant" and scalar(a) == scalar(b) is not None):
        return True
    return (
        depth > 0
        and (a.operation, a.type, a.index, a.params) == (b.operation, b.type, b.index, b.params)
        and tracing.is_known(a)
        and len(a.inputs) == len(b.inputs) > 0
        and all(is_same(*pair, depth - 1) for pair in zip(a.inputs, b.inputs, strict=True))
    )
