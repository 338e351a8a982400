"""The kinds of layer that bounds know: affine maps, maxima, curves and products of two values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust.bounds import matrices
from jaxrobust.bounds.constants import Constant
from jaxrobust.bounds.formulas import Formula
from jaxrobust.bounds.matrices import Chain, Matrices
from jaxrobust.compiler import Node
from jaxrobust.compiler.pooling import windows
from jaxrobust.core.rows import is_traced
from jaxrobust.errors import UnsupportedOperation

# Layers are read by passing each element's index through them, in float32.
_MOST_ELEMENTS = 2**24 - 1

Arithmetic = Literal["move", "scale", "add", "reduce", "dot", "convolve"]


@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """One operation of the graph that bounds read; the model's input, if of no kind below."""

    shape: tuple[int, ...]
    inputs: tuple["Layer", ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Affine(Layer):
    apply: Callable[..., Array]
    absolute: Callable[..., Array]
    """Its linear part with every coefficient made positive."""
    as_matrices: Callable[[], Matrices]
    """The same on the host, which needs the weights' values."""
    arithmetic: Arithmetic = "move"
    terms: int = 0
    """The most terms in one result; 0 if it only moves values."""
    stretch: Any = None
    """If it only relabels, shifts or rescales values: the most that it lengthens a vector."""
    row_norms: Callable[[], Array] | None = None
    """For a weight layer, the L2 norm of each output's weights."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Maximum(Layer):
    """max(a, b) = b + relu(a - b). The inputs are a - b, a and b; or only a, when b is 0."""

    pooling: tuple[Layer, Callable[[Array], Array]] | None = None
    """If this ends a max-pool: its input and the whole pool, a quicker way for intervals."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Curve(Layer):
    """A function of one number, such as GELU, applied to each element of its input."""

    formula: Formula


@dataclass(frozen=True, eq=False, repr=False)
class Product(Layer):
    """Its two inputs, both of its own shape, multiplied element by element."""


Operand = Layer | Constant


def with_constants(
    fn: Callable[..., Array], operands: list[Operand], value_of: Callable[[Constant], Any]
) -> Callable[..., Array]:
    """`fn` of the moving operands alone."""

    def apply(*values: Array) -> Array:
        given = iter(values)
        return fn(*(next(given) if isinstance(o, Layer) else value_of(o) for o in operands))

    return apply


def combination(
    shape: tuple[int, ...],
    fn: Callable[..., Array],
    unsigned: Callable[..., Array],
    operands: list[Operand],
    **fields: Any,
) -> Affine:
    """A sum or a selection, in which a result has at most one element of each operand.

    `unsigned` is `fn` with any minus made a plus.
    """
    inputs = tuple(operand for operand in operands if isinstance(operand, Layer))
    constants = [operand for operand in operands if isinstance(operand, Constant)]

    def nothing(constant: Constant) -> np.ndarray:
        return np.zeros(np.shape(constant.value), np.float32)

    def of_constants(fn: Callable[..., Array], value_of: Callable[[Constant], Any]) -> np.ndarray:
        zeros = (np.zeros(layer.shape, np.float32) for layer in inputs)
        return np.asarray(with_constants(fn, operands, value_of)(*zeros), np.float64).ravel()

    def as_matrices() -> Matrices:
        found = Matrices(_probed(with_constants(fn, operands, nothing), inputs))
        if constants:
            found = found._replace(offset=of_constants(fn, lambda constant: constant.real))
        if any(constant.ends for constant in constants):
            doubt = of_constants(unsigned, lambda c: c.doubt if c.ends else nothing(c))
            found = found._replace(offset_doubt=doubt)
        return found

    apply = with_constants(fn, operands, lambda constant: constant.real)
    absolute = with_constants(unsigned, operands, nothing)
    return Affine(shape, inputs, apply=apply, absolute=absolute, as_matrices=as_matrices, **fields)


def _probed(linear: Callable[..., Array], inputs: tuple[Layer, ...]) -> tuple[Chain, ...]:
    """Number one input's elements from 1, and each result shows which it took, with what sign."""
    chains = []
    for place, layer in enumerate(inputs):
        if layer.size > _MOST_ELEMENTS:
            raise UnsupportedOperation(f"a layer of over {_MOST_ELEMENTS:,} values")
        probes = [np.zeros(other.shape, np.float32) for other in inputs]
        probes[place] = np.array(matrices.places(layer.shape) + 1, np.float32)
        if np.isnan(taken := np.asarray(linear(*probes))).any():
            raise UnsupportedOperation("an index that is out of range, and gives NaN")
        taken = taken.astype(int).reshape(-1, 1)
        chains.append((matrices.gather(np.abs(taken) - 1, layer.size, np.sign(taken)),))
    return tuple(chains)


def select(layer: Layer, fn: Callable[[Array], Array]) -> Affine:
    shape = jax.eval_shape(lambda x: fn(x), jax.ShapeDtypeStruct(layer.shape, jnp.float32)).shape
    return combination(shape, fn, fn, [layer])


def spread(value: Any, shape: tuple[int, ...]) -> Any:
    """A layer broadcast to `shape`. A constant is left as it is."""
    if isinstance(value, Constant) or value.shape == shape:
        return value
    return select(value, partial(jnp.broadcast_to, shape=shape))


def added(shape: tuple[int, ...], a: Operand, b: Operand, sign: int = 1) -> Affine:
    signed = jnp.add if sign > 0 else jnp.subtract
    shifts = [operand.shape for operand in (a, b) if isinstance(operand, Layer)] == [shape]
    fields = {"arithmetic": "add", "terms": 2, "stretch": 1.0 if shifts else None}
    return combination(shape, signed, jnp.add, [a, b], **fields)


def summed(layer: Layer, shape: tuple[int, ...], fn: Any, table: Any, terms: int) -> Affine:
    """`fn` adds up the elements that each row of `table()` names."""

    def as_matrices() -> Matrices:
        return Matrices(((matrices.gather(table(), layer.size),),))

    fields: dict[str, Any] = {"as_matrices": as_matrices, "arithmetic": "reduce", "terms": terms}
    return Affine(shape, (layer,), apply=fn, absolute=fn, **fields)


def negated(value: Any) -> Any:
    if isinstance(value, Constant):
        return value.negated()
    return combination(value.shape, jnp.negative, jnp.positive, [value], stretch=1.0)


def minimum(shape: tuple[int, ...], a: Operand, b: Operand) -> Layer:
    return negated(maximum(shape, negated(a), negated(b)))


def is_all(operand: Operand, number: float) -> bool:
    """Whether it is sure to hold that number everywhere."""
    if isinstance(operand, Layer) or operand.ends or is_traced(operand.value):
        return False
    return bool(np.all(np.asarray(operand.value) == number))


def maximum(shape: tuple[int, ...], a: Any, b: Any) -> Layer:
    """At least one of the two is a layer."""
    a, b = (a, b) if isinstance(a, Layer) else (b, a)
    a, b = spread(a, shape), spread(b, shape)
    if is_all(b, 0):
        return Maximum(shape, (a,))
    if is_all(b, -np.inf):
        return a
    gap = added(shape, a, b, -1)
    if isinstance(b, Layer):
        return Maximum(shape, (gap, a, b))
    return added(shape, Maximum(shape, (gap,)), b)


def _tournament(layers: list[Layer]) -> Layer:
    while len(layers) > 1:
        pairs = zip(layers[::2], layers[1::2], strict=False)
        layers = [*(maximum(a.shape, a, b) for a, b in pairs), *layers[len(layers) // 2 * 2 :]]
    return layers[0]


def pool(node: Node, source: Layer) -> Layer:
    """One axis at a time. An edge value stands in for padding, which changes no maximum."""
    params, layer = node.params, source
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        raise UnsupportedOperation("dilated max pooling")
    for axis, (width, (before, after), stride) in enumerate(windows(params)):
        if min(before, after) < 0 or max(before, after) >= width:
            raise UnsupportedOperation("max pooling with a window of padding alone")
        if (width, stride) != (1, 1):
            starts = np.arange(node.type.shape[axis]) * stride - before
            tiled = width == stride and len(starts) * width == layer.shape[axis] and not before
            cell = partial(_tile_cell, axis, width) if tiled else partial(_edge_cell, axis, starts)
            layer = _tournament([select(layer, partial(cell, i)) for i in range(width)])
    if isinstance(layer, Maximum) and layer is not source:
        return replace(layer, pooling=(source, node.apply))
    return layer


def _tile_cell(axis: int, width: int, offset: int, x: Array) -> Array:
    tiles = x.reshape(*x.shape[:axis], -1, width, *x.shape[axis + 1 :])
    return jax.lax.index_in_dim(tiles, offset, axis + 1, keepdims=False)


def _edge_cell(axis: int, starts: np.ndarray, offset: int, x: Array) -> Array:
    return jnp.take(x, starts + offset, axis, mode="clip")


def maximum_over_axes(node: Node, layer: Layer) -> Layer:
    axes = tuple(node.params["axes"])
    to_front = partial(jnp.moveaxis, source=axes, destination=range(len(axes)))
    layer = select(layer, lambda x: to_front(x).reshape(-1, *node.type.shape))
    while (count := layer.shape[0]) > 1:
        # With an odd count the halves share their middle row.
        halves = slice(math.ceil(count / 2)), slice(count // 2, None)
        layer = _tournament([select(layer, itemgetter(half)) for half in halves])
    return select(layer, itemgetter(0))
