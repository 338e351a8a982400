"""Functions of one number, such as GELU, enclosed operation by operation as the model wrote them.

No function is known by name, so none can be mistaken for another. Over a short cell of the input,
each value is a line and a bound on its distance from that line: affine arithmetic, with one symbol.
The distance includes all that float32 may lose.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from scipy import special

from jaxrobust.bounds.constants import Constant
from jaxrobust.bounds.rounding import DUST, FOLDED, LARGEST, UNIT, approximation_error
from jaxrobust.compiler import Node, tracing

# Accelerators divide and take roots to within a few roundings, and XLA may regroup a few steps.
_ROUNDING = 8 * UNIT

REGROUPED = DUST * LARGEST**2
"""What a product of two values may lose if XLA first multiplies their constant factors."""


class Strip(NamedTuple):
    """centre + slope * t, give or take `error`, where t runs from -1 to 1 across a cell."""

    centre: Any
    slope: Any = 0.0
    error: Any = 0.0

    @classmethod
    def between(cls, lower: Any, upper: Any, slope: Any = 0.0) -> "Strip":
        return cls((lower + upper) / 2, slope, (upper - lower) / 2)

    @property
    def radius(self) -> Any:
        return np.abs(self.slope) + self.error

    @property
    def magnitude(self) -> Any:
        return np.abs(self.centre) + self.radius


class Truth(NamedTuple):
    """Of a condition: where it may hold somewhere in the cell, and where it may fail."""

    may_hold: Any
    may_fail: Any


def _rounded(exact: Strip, size: Any, lost: Any = 0.0) -> Strip:
    error = exact.error + _ROUNDING * size + lost + FOLDED
    return exact._replace(error=np.where(size < LARGEST, error, np.inf))


def _negated(a: Strip) -> Strip:
    return Strip(-a.centre, -a.slope, a.error)


def _sum(a: Strip, b: Strip) -> Strip:
    return _rounded(Strip(*map(np.add, a, b)), a.magnitude + b.magnitude)


def _product(a: Strip, b: Strip) -> Strip:
    # The square of t is a half, give or take a half.
    bend = a.slope * b.slope / 2
    error = np.abs(bend) + a.error * b.magnitude + b.error * (a.magnitude - a.error)
    exact = Strip(a.centre * b.centre + bend, a.centre * b.slope + b.centre * a.slope, error)
    # A denormal factor may count as zero.
    return _rounded(exact, exact.magnitude, DUST * (a.magnitude + b.magnitude))


def _smooth(name: str, fn: Callable[[Any], Any], slope_of: Callable[[Any], Any], a: Strip) -> Strip:
    """For a function that is flattest, and has any turn or pole, at an end of the range or at 0.

    Less its flattest slope it still only rises or only falls, so those three points enclose it.
    """
    lower, upper = a.centre - a.radius, a.centre + a.radius
    points = np.array([lower, np.clip(0.0, lower, upper), upper])
    slopes = slope_of(points)
    slope = np.clip(0.0, slopes.min(axis=0), slopes.max(axis=0))
    values = fn(points)
    rest, size = values - slope * (points - a.centre), np.abs(values).max(axis=0)
    exact = Strip.between(rest.min(axis=0), rest.max(axis=0), slope * a.slope)
    exact = exact._replace(error=exact.error + np.abs(slope) * a.error)
    return _rounded(exact, size, approximation_error(name, size) if name else 0.0)


def _power(a: Strip, y: float) -> Strip:
    found = _smooth("", lambda z: z**y, lambda z: y * z ** (y - 1) if y else 0 * z, a)
    return _rounded(found, abs(y) * found.magnitude / 4)


def _general_power(a: Strip, exponent: Strip) -> Strip:
    if np.ndim(exponent.centre) or exponent.error:
        return Strip(np.nan)
    found = _power(a, exponent.centre)
    return _rounded(found, found.magnitude, approximation_error("pow", found.magnitude))


def _sigmoid_slope(z: Any) -> Any:
    return special.expit(z) * special.expit(-z)


def _bell(z: Any) -> Any:
    return 2 / np.sqrt(np.pi) * np.exp(-z * z)


def _exceeds(a: Strip, b: Strip) -> Truth:
    """A tie may go either way, as may a comparison with a denormal or with no number at all."""
    gap, reach = a.centre - b.centre, np.abs(a.slope - b.slope) + a.error + b.error
    reach = reach + DUST + 2.0**-50 * (a.magnitude + b.magnitude)
    return Truth(~(gap + reach < 0), ~(gap - reach > 0))


def _differs(a: Strip, b: Strip) -> Truth:
    if a is b:  # The test for NaN.
        return Truth(~np.isfinite(a.magnitude), np.True_)
    if np.ndim(b.centre) == 0 and np.isinf(b.centre) and np.isnan(b.error):  # That for infinity.
        return Truth(np.True_, ~np.less(a.magnitude, LARGEST))
    return Truth(np.True_, np.logical_and(*_exceeds(a, b)))


def _choice(which: Truth, otherwise: Strip, chosen: Strip) -> Strip:
    slope = (otherwise.slope + chosen.slope) / 2
    cases = [(c.centre, c.error + np.abs(c.slope - slope)) for c in (otherwise, chosen)]
    lower, upper = np.minimum(*(c - r for c, r in cases)), np.maximum(*(c + r for c, r in cases))
    parts = zip(Strip.between(lower, upper, slope), otherwise, chosen, strict=True)
    may_hold, may_fail = which
    return Strip(*(np.where(may_hold, np.where(may_fail, e, c), o) for e, o, c in parts))


def _larger(a: Strip, b: Strip) -> Strip:
    return _choice(_exceeds(a, b), b, a)


def _smaller(a: Strip, b: Strip) -> Strip:
    return _choice(_exceeds(a, b), a, b)


def _sign(a: Strip) -> Strip:
    found = _choice(_exceeds(a, Strip(0.0)), Strip(-1.0), Strip(1.0))
    return found._replace(error=np.where(np.isfinite(a.magnitude), found.error, np.inf))


_FUNCTIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "exp": (np.exp, np.exp),
    "exp2": (np.exp2, lambda z: np.log(2) * np.exp2(z)),
    "expm1": (np.expm1, np.exp),
    "log": (np.log, np.reciprocal),
    "log1p": (np.log1p, lambda z: 1 / (1 + z)),
    "tanh": (np.tanh, lambda z: 4 * _sigmoid_slope(2 * z)),
    "logistic": (special.expit, _sigmoid_slope),
    "erf": (special.erf, _bell),
    "erfc": (special.erfc, lambda z: -_bell(z)),
}

BENDS: dict[str, Callable[..., Strip]] = {
    **{name: partial(_smooth, name, *pair) for name, pair in _FUNCTIONS.items()},
    "sign": _sign,
    "integer_pow": _power,
    "pow": _general_power,
    "square": partial(_power, y=2),
    "sqrt": partial(_power, y=0.5),
    "rsqrt": partial(_power, y=-0.5),
}
"""The operations that only a formula can hold."""

TESTS: dict[str, Callable[..., Truth]] = {
    **dict.fromkeys(("gt", "ge"), _exceeds),
    **dict.fromkeys(("lt", "le"), lambda a, b: _exceeds(b, a)),
    "ne": _differs,
    "eq": lambda a, b: Truth(*_differs(a, b)[::-1]),
    "not": lambda a: Truth(*a[::-1]),
    "and": lambda a, b: Truth(a.may_hold & b.may_hold, a.may_fail | b.may_fail),
    "or": lambda a, b: Truth(a.may_hold | b.may_hold, a.may_fail & b.may_fail),
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **BENDS,
    **TESTS,
    **dict.fromkeys(("copy", "name", "stop_gradient"), lambda a: a),
    "convert_element_type": lambda a: _rounded(a, a.magnitude),
    "neg": _negated,
    "add": _sum,
    "sub": lambda a, b: _sum(a, _negated(b)),
    "mul": _product,
    "div": lambda a, b: _product(a, _power(b, -1)),
    "max": _larger,
    "min": _smaller,
    "abs": lambda a: _larger(a, _negated(a)),
    "clamp": lambda lower, a, upper: _smaller(_larger(a, lower), upper),
    "select_n": _choice,
}


def square(cells: Strip) -> Strip:
    return _product(cells, cells)


@dataclass(frozen=True, eq=False)
class Formula:
    """`output` as a function of `source`, by operations on single elements."""

    source: Node
    output: Node
    constants: Mapping[Node, Constant]

    def __call__(self, x: Array) -> Array:
        given = {node: constant.value for node, constant in self.constants.items()}
        given[self.source] = x.astype(self.source.type.dtype)
        return tracing.evaluate(self.output, given).astype(x.dtype)

    @cached_property
    def reuses_a_value(self) -> bool:
        """If so, XLA may regroup each use with the sum before it, and round them differently."""
        nodes = tracing.in_order(self.output, {self.source, *self.constants})
        users = [node for node in nodes if node is not self.source and node.moving]
        uses = Counter(operand for node in users for operand in node.inputs if operand.moving)
        return max(uses.values()) > 1

    def enclose(self, cells: Strip) -> Strip:
        """Its values over those of the source, which have a last axis for the elements."""
        values = self._known | {self.source: cells}
        for node in tracing.in_order(self.output, values):
            if node not in values:
                values[node] = _applied(node, [values[operand] for operand in node.inputs])
        return values[self.output]

    @cached_property
    def _known(self) -> dict[Node, Any]:
        def flat(value: Any) -> np.ndarray:
            value = np.asarray(value, np.float64)
            is_uniform = value.size and (value == value.flat[0]).all()
            return value.flat[0] if is_uniform else np.broadcast_to(value, shape).ravel()

        shape, known = self.source.type.shape, dict[Node, Any]()
        for node, constant in self.constants.items():
            lower, upper = map(flat, constant.ends or [constant.value] * 2)
            is_truth = node.type.dtype == bool
            known[node] = Truth(upper != 0, lower != 1) if is_truth else Strip.between(lower, upper)
        return known


def _applied(node: Node, operands: list[Any]) -> Any:
    name = node.operation
    if name == "integer_pow":
        return _power(operands[0], node.params["y"])
    if name == "mul" and node.inputs[0] is node.inputs[1]:
        return _power(operands[0], 2)
    found = OPERATIONS[name](*operands)
    if name in ("mul", "div") and all(operand.moving for operand in node.inputs):
        return found._replace(error=found.error + REGROUPED)
    return found
