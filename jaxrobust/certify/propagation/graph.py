"""Read a model's jaxpr as a graph of two kinds of step: affine maps, and maxima of two values."""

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

from jaxrobust import jaxprs
from jaxrobust.errors import UnsupportedOperation
from jaxrobust.model import Model
from jaxrobust.routing import fast_conv, fast_pool

_RELABELS = {"reshape", "transpose", "squeeze", "rev", "copy", "stop_gradient", "name"}
_RELABELS |= {"convert_element_type", "optimization_barrier", "sharding_constraint"}
_COPIES = {"broadcast_in_dim", "slice", "split", "unstack", "gather", "dynamic_slice", "tile"}
_JOINS = {"concatenate", "stack", "pad", "select_n"}
_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "reduce_window_sum"}
_PRODUCTS = {"dot_general", "conv_general_dilated"}


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """The model's input, if it is of neither kind below."""

    shape: tuple[int, ...]
    inputs: tuple["Step", ...] = ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Affine(Step):
    apply: Callable[..., Array]
    absolute: Callable[..., Array]
    """Its linear part with every coefficient made positive."""
    rounds: bool = False
    """Whether it does arithmetic, rather than only move values."""
    stretch: Any = None
    """If it only relabels, shifts or rescales values: the most that it lengthens a vector."""
    row_norms: Callable[[], Array] | None = None
    """For a weight layer, the L2 norm of each output's weights."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Maximum(Step):
    """max(a, b) = b + relu(a - b). The inputs are a - b, a and b; or only a, when b is 0."""

    pooling: tuple[Step, Callable[[Array], Array]] | None = None
    """If this ends a max-pool: its input and the whole pool, a quicker way for intervals."""


def read_model(model: Model, example: Array) -> list[Step]:
    """The steps from a batch shaped like `example` to its logits; the input comes first."""
    output, source = jaxprs.trace(model, example), Step(example.shape)
    values: dict[jaxprs.Node, Any] = {}
    for node in jaxprs.in_order(output):
        operands = [values[operand] for operand in node.inputs]
        if node.operation == "input":
            values[node] = source
        elif any(isinstance(operand, Step) for operand in operands):
            values[node] = _translate(node, operands)
        elif node.operation in ("pure_callback", "io_callback"):
            raise UnsupportedOperation(node.operation)
        else:
            values[node] = node.apply(*operands)
    logits = values[output]
    if not isinstance(logits, Step):
        constant, zero = logits, jnp.zeros(output.type.shape)
        logits = Affine(zero.shape, (source,), apply=lambda _: constant, absolute=lambda _: zero)
    return jaxprs.in_order(logits)


def _translate(node: jaxprs.Node, operands: list[Any]) -> Step:
    name, shape = node.operation, node.type.shape
    moving = [isinstance(operand, Step) for operand in operands]
    if name == "convert_element_type" and node.type.dtype != np.float32:
        raise UnsupportedOperation(f"conversion to {node.type.dtype}")
    step: Step
    if name in _RELABELS | _COPIES | _JOINS | _SUMS:
        step = _sum_or_move(node, operands)
    elif (name in _PRODUCTS | {"mul"} and sum(moving) == 1) or (name == "div" and not moving[1]):
        step = _product(node, operands)
    elif name in ("max", "min"):
        step = (_maximum if name == "max" else _minimum)(shape, *operands)
    elif name == "clamp":
        step = _minimum(shape, _maximum(shape, operands[1], operands[0]), operands[2])
    elif name == "abs":
        step = _maximum(shape, operands[0], _negated(operands[0]))
    elif name == "reduce_window_max":
        step = _pool(node, operands[0])
    elif name == "reduce_max":
        step = _maximum_over_axes(node, operands[0])
    elif name in _PRODUCTS | {"mul", "div"}:
        raise UnsupportedOperation(f"{name} by a value that depends on the input")
    else:
        raise UnsupportedOperation(name)
    if node.type.dtype != np.float32:
        raise UnsupportedOperation(f"{name} in {node.type.dtype}")
    return step


def _with_constants(fn: Callable[..., Array], operands: list[Any], change: Any = None) -> Any:
    """`fn` of the moving operands alone; `change` alters the real-valued constants."""

    def constant(value: Any) -> Any:
        return (
            change(value)
            if change and jnp.issubdtype(jnp.result_type(value), jnp.floating)
            else value
        )

    def apply(*values: Array) -> Array:
        given = iter(values)
        return fn(*(next(given) if isinstance(o, Step) else constant(o) for o in operands))

    return apply


def _steps(operands: Any) -> tuple[Step, ...]:
    return tuple(operand for operand in operands if isinstance(operand, Step))


def _sum_or_move(node: jaxprs.Node, operands: list[Any]) -> Affine:
    name, inputs = node.operation, _steps(operands)
    if name == "gather" and np.nan_to_num(node.params["fill_value"] or 0):
        raise UnsupportedOperation("gather with a fill value")
    unsigned = {"sub": jnp.add, "neg": jnp.positive}.get(name, node.apply)
    shifts = name in ("add", "sub", "neg") and [step.shape for step in inputs] == [node.type.shape]
    return Affine(
        node.type.shape,
        inputs,
        apply=_with_constants((lambda x: x) if name == "stop_gradient" else node.apply, operands),
        absolute=_with_constants(unsigned, operands, jnp.zeros_like),  # type: ignore[arg-type]
        rounds=name in _SUMS,
        stretch=1.0 if shifts or name in _RELABELS else None,
    )


def _product(node: jaxprs.Node, operands: list[Any]) -> Affine:
    name, (moving,) = node.operation, _steps(operands)
    fn = partial(node.apply, precision=None) if name in _PRODUCTS else node.apply
    if name == "conv_general_dilated":
        fn = fast_conv({**node.params, "precision": None}, [i.type for i in node.inputs]) or fn
    if name in _PRODUCTS:
        fn = _exactly(node, fn)
    absolute, squared = (_with_constants(fn, operands, change) for change in (jnp.abs, jnp.square))
    ones = jnp.ones(moving.shape, jnp.float32)
    rescales = name not in _PRODUCTS and moving.shape == node.type.shape
    return Affine(
        node.type.shape,
        (moving,),
        apply=_with_constants(fn, operands),
        absolute=absolute,
        rounds=True,
        stretch=absolute(ones).max() if rescales else None,
        row_norms=(lambda: jnp.sqrt(squared(ones) + 1e-30)) if name in _PRODUCTS else None,
    )


def _exactly(node: jaxprs.Node, fn: Callable[..., Array]) -> Callable[..., Array]:
    """A CPU multiplies in full float32 as it is; other platforms have to be told."""
    highest = (jax.lax.Precision.HIGHEST,) * 2
    return fn if jax.default_backend() == "cpu" else partial(node.apply, precision=highest)


def _select(step: Step, fn: Callable[[Array], Array]) -> Affine:
    shape = jax.eval_shape(lambda x: fn(x), jax.ShapeDtypeStruct(step.shape, jnp.float32)).shape
    return Affine(shape, (step,), apply=fn, absolute=fn)


def _negated(value: Any) -> Any:
    if not isinstance(value, Step):
        return -value
    return Affine(
        value.shape, (value,), apply=jnp.negative, absolute=jnp.positive, rounds=True, stretch=1.0
    )


def _minimum(shape: tuple[int, ...], a: Any, b: Any) -> Step:
    return _negated(_maximum(shape, _negated(a), _negated(b)))


def _maximum(shape: tuple[int, ...], a: Any, b: Any) -> Any:
    if not _steps((a, b)):
        return jnp.maximum(a, b)
    a, b = (a, b) if isinstance(a, Step) else (b, a)
    a, b = (
        _select(v, partial(jnp.broadcast_to, shape=shape))
        if _steps([v]) and v.shape != shape
        else v
        for v in (a, b)
    )
    if not isinstance(b, Step | jax.core.Tracer) and not np.any(b):
        return Maximum(shape, (a,))

    def combined(fn: Callable[..., Array], *operands: Any) -> Affine:
        apply = _with_constants(fn, list(operands))
        absolute = _with_constants(jnp.add, list(operands), jnp.zeros_like)
        return Affine(shape, _steps(operands), apply=apply, absolute=absolute, rounds=True)

    if isinstance(b, Step):
        return Maximum(shape, (combined(jnp.subtract, a, b), a, b))
    return combined(jnp.add, Maximum(shape, (combined(jnp.subtract, a, b),)), b)


def _tournament(steps: list[Step]) -> Step:
    while len(steps) > 1:
        pairs = zip(steps[::2], steps[1::2], strict=False)
        steps = [*(_maximum(a.shape, a, b) for a, b in pairs), *steps[len(steps) // 2 * 2 :]]
    return steps[0]


def _pool(node: jaxprs.Node, source: Step) -> Step:
    """One axis at a time. An edge value stands in for padding, which changes no maximum."""
    params, step = node.params, source
    geometry = zip(
        params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        raise UnsupportedOperation("dilated max pooling")
    for axis, (width, stride, (before, after)) in enumerate(geometry):
        if min(before, after) < 0 or max(before, after) >= width:
            raise UnsupportedOperation("max pooling with a window of padding alone")
        if (width, stride) != (1, 1):
            starts = np.arange(node.type.shape[axis]) * stride - before
            tiled = width == stride and len(starts) * width == step.shape[axis] and not before
            cell = partial(_tile_cell, axis, width) if tiled else partial(_edge_cell, axis, starts)
            step = _tournament([_select(step, partial(cell, offset)) for offset in range(width)])
    whole = fast_pool(params, [node.inputs[0].type]) or node.apply
    return (
        replace(step, pooling=(source, whole))
        if isinstance(step, Maximum) and step is not source
        else step
    )


def _tile_cell(axis: int, width: int, offset: int, x: Array) -> Array:
    tiles = x.reshape(*x.shape[:axis], -1, width, *x.shape[axis + 1 :])
    return jax.lax.index_in_dim(tiles, offset, axis + 1, keepdims=False)


def _edge_cell(axis: int, starts: np.ndarray, offset: int, x: Array) -> Array:
    return jnp.take(x, starts + offset, axis, mode="clip")


def _maximum_over_axes(node: jaxprs.Node, step: Step) -> Step:
    axes = tuple(node.params["axes"])
    step = _select(
        step, lambda x: jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *node.type.shape)
    )
    while (count := step.shape[0]) > 1:
        # With an odd count the halves share their middle row.
        half = math.ceil(count / 2)
        step = _tournament(
            [_select(step, itemgetter(s)) for s in (slice(half), slice(-half, None))]
        )
    return _select(step, itemgetter(0))
