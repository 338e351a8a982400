"""The two kinds of layer that bounds know: affine maps, and maxima of two values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust.bounds.constants import Constant
from jaxrobust.compiler import Node
from jaxrobust.compiler.pooling import windows
from jaxrobust.core.rows import is_traced
from jaxrobust.errors import UnsupportedOperation


@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """One operation of the graph that bounds read; the model's input, if of neither kind below."""

    shape: tuple[int, ...]
    inputs: tuple["Layer", ...] = ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Affine(Layer):
    apply: Callable[..., Array]
    absolute: Callable[..., Array]
    """Its linear part with every coefficient made positive."""
    terms: int = 0
    """The most terms in one result; 0 if it only moves values."""
    fan_out: int = 1
    """The most results that one of its inputs goes into."""
    only_adds: bool = False
    """If so its terms may be summed in among those of its inputs, as a bias is."""
    offset: Any = None
    """The magnitude of the constant that it adds."""
    doubt: Callable[..., Array] | None = None
    """From its inputs' magnitudes: how far constants that are not exact may move it."""
    stretch: Any = None
    """If it only relabels, shifts or rescales values: the most that it lengthens a vector."""
    row_norms: Callable[[], Array] | None = None
    """For a weight layer, the L2 norm of each output's weights."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Maximum(Layer):
    """max(a, b) = b + relu(a - b). The inputs are a - b, a and b; or only a, when b is 0."""

    pooling: tuple[Layer, Callable[[Array], Array]] | None = None
    """If this ends a max-pool: its input and the whole pool, a quicker way for intervals."""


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
    """A sum or a selection of `operands`. `unsigned` is `fn` with any minus made a plus."""
    inputs = tuple(operand for operand in operands if isinstance(operand, Layer))
    constants = [operand for operand in operands if isinstance(operand, Constant)]

    def of_constants(value_of: Callable[[Constant], Any]) -> Array:
        zeros = (jnp.zeros(layer.shape, jnp.float32) for layer in inputs)
        return with_constants(unsigned, operands, value_of)(*zeros)

    def nothing(constant: Constant) -> Array:
        return jnp.zeros(np.shape(constant.value), jnp.float32)

    if any(constant.ends for constant in constants):
        doubt = of_constants(lambda c: c.doubt if c.ends else nothing(c))
        fields["doubt"] = lambda *_: doubt
    if constants and fields.get("terms"):
        fields["offset"] = of_constants(lambda constant: jnp.abs(constant.real))
    smallest = min(math.prod(layer.shape) for layer in inputs)
    fields.setdefault("fan_out", math.ceil(math.prod(shape) / max(smallest, 1)))
    apply = with_constants(fn, operands, lambda constant: constant.real)
    absolute = with_constants(unsigned, operands, nothing)
    return Affine(shape, inputs, apply=apply, absolute=absolute, **fields)


def select(layer: Layer, fn: Callable[[Array], Array], fan_out: int = 1) -> Affine:
    shape = jax.eval_shape(lambda x: fn(x), jax.ShapeDtypeStruct(layer.shape, jnp.float32)).shape
    return Affine(shape, (layer,), apply=fn, absolute=fn, fan_out=fan_out)


def negated(value: Any) -> Any:
    if isinstance(value, Constant):
        return value.negated()
    return combination(value.shape, jnp.negative, jnp.positive, [value], terms=1, stretch=1.0)


def minimum(shape: tuple[int, ...], a: Operand, b: Operand) -> Layer:
    return negated(maximum(shape, negated(a), negated(b)))


def maximum(shape: tuple[int, ...], a: Any, b: Any) -> Layer:
    """At least one of the two is a layer."""
    a, b = (a, b) if isinstance(a, Layer) else (b, a)
    spread = partial(select, fn=partial(jnp.broadcast_to, shape=shape), fan_out=math.prod(shape))
    a, b = (spread(v) if isinstance(v, Layer) and v.shape != shape else v for v in (a, b))
    if isinstance(b, Constant) and not (b.ends or is_traced(b.value)):
        if not np.any(np.asarray(b.value)):
            return Maximum(shape, (a,))
        if np.all(np.asarray(b.value) == -np.inf):
            return a
    gap = combination(shape, jnp.subtract, jnp.add, [a, b], terms=2)
    if isinstance(b, Layer):
        return Maximum(shape, (gap, a, b))
    return combination(shape, jnp.add, jnp.add, [Maximum(shape, (gap,)), b], terms=2)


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
            copies = 1 if tiled else width
            layer = _tournament([select(layer, partial(cell, i), copies) for i in range(width)])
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
