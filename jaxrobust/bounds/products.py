"""Matrix products and convolutions as plain sums of products, whose rounding has a bound."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.bounds import matrices
from jaxrobust.bounds.matrices import Chain, Window, grouped, places
from jaxrobust.compiler import Node, Routed
from jaxrobust.errors import UnsupportedOperation

_FULL_PRECISION = (lax.Precision.HIGHEST,) * 2


def as_chain(node: Node, moving: int, weights: np.ndarray) -> Chain:
    """`node`'s product as a map of that operand, where the other is `weights`."""
    operands = [weights, weights]
    operands[moving], results = places(node.inputs[moving].type.shape), places(node.type.shape)
    size = operands[moving].size
    if node.operation == "dot_general":
        left, right = as_batched_matrices(node, *operands)
        results = results.reshape(*left.shape[:2], right.shape[2])
    else:
        image = places(operands[0].shape)
        table, right, results = _convolution_as_matrices(node, image, operands[1], results)
        left = np.append(operands[0], 0 if moving else -1)[table]
    if moving:
        left, right, results = (part.swapaxes(1, 2) for part in (right, left, results))
    return matrices.product(left, right, results, size)


def as_batched_matrices(dot: Node, left: Any, right: Any) -> tuple[Any, Any]:
    """A `dot_general`'s operands as (batch, rows, terms) and (batch, terms, columns)."""
    (summed, batch), free = dot.params["dimension_numbers"], []
    for side, operand in enumerate(dot.inputs):
        free.append(sorted({*range(operand.type.ndim)} - {*summed[side], *batch[side]}))
    return grouped(left, batch[0], free[0], summed[0]), grouped(right, batch[1], summed[1], free[1])


def _convolution_as_matrices(
    conv: Node, image: np.ndarray, kernel: np.ndarray, results: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    params, groups = conv.params, conv.params["feature_group_count"]
    layouts = zip((image, kernel, results), params["dimension_numbers"], strict=True)
    image, kernel, results = (array.transpose(layout) for array, layout in layouts)
    before = [padding[0] for padding in params["padding"]]
    steps = params["window_strides"], before, params["lhs_dilation"], params["rhs_dilation"]
    axes = list(map(Window, kernel.shape[2:], results.shape[2:], *steps))
    table = matrices.windows(image.reshape(len(image), groups, -1, *image.shape[2:]), axes)
    table = grouped(table, [1], [0, *range(3, table.ndim, 2)], [2, *range(4, table.ndim, 2)])
    weights = kernel.reshape(groups, len(kernel) // groups, -1).swapaxes(1, 2)
    results = results.reshape(len(results), groups, len(kernel) // groups, -1)
    return table, weights, grouped(results, [1], [0, 3], [2])


def direct(node: Node) -> Callable[[Array, Array], Array]:
    """`node`'s product for float32 operands, at full precision."""
    asked = node.params["precision"]
    hints = asked if isinstance(asked, tuple) else ()
    on_cpu = jax.default_backend() == "cpu"
    # A CPU ignores hints that less precision will do.
    if asked not in (None, _FULL_PRECISION, lax.DotAlgorithmPreset.F32_F32_F32) and not (
        hints and on_cpu
    ):
        raise UnsupportedOperation(f"{node.operation} at precision {hints[0] if hints else asked}")
    exactly = {"precision": _FULL_PRECISION, "preferred_element_type": np.dtype(np.float32)}
    if node.operation == "dot_general":
        return partial(node.apply, **exactly)
    if node.params["batch_group_count"] != 1:
        raise UnsupportedOperation("convolution with groups of examples")
    if not on_cpu or _crops(node):
        return partial(_conv_by_taps, tuple(node.params.items()))
    # Bounds apply a layer many times, and jit has it routed only once.
    return jax.jit(Routed(partial(node.apply, **exactly)))


def _crops(conv: Node) -> bool:
    """Whether it or its transpose has negative padding, for which XLA's CPU kernel can be wrong."""
    params, kernel = conv.params, conv.inputs[1].type.shape
    widths = [kernel[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
    axes = zip(params["padding"], widths, params["rhs_dilation"], strict=True)
    return any(not 0 <= pad <= (width - 1) * gap for pads, width, gap in axes for pad in pads)


@partial(jax.jit, static_argnums=0)
def _conv_by_taps(settings: Any, x: Array, kernel: Array) -> Array:
    """An accelerator's own convolution may be a Winograd or Fourier one, which errs differently."""
    params: Mapping[str, Any] = dict(settings)
    inputs, kernels, outputs = params["dimension_numbers"]
    x, kernel = x.transpose(inputs), kernel.transpose(kernels)
    groups, strides = params["feature_group_count"], params["window_strides"]
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    x = lax.pad(x, np.float32(0), [(0, 0, 0)] * 2 + [(*pads, gap - 1) for pads, gap in edges])
    axes = zip(x.shape[2:], kernel.shape[2:], params["rhs_dilation"], strides, strict=True)
    shifts = [
        [slice(tap * gap, length - (width - 1 - tap) * gap, step) for tap in range(width)]
        for length, width, gap, step in axes
    ]
    taps = jnp.stack([x[:, :, *shift] for shift in itertools.product(*shifts)], axis=2)
    space = taps.shape[3:]
    taps = taps.reshape(len(x), groups, -1, math.prod(space))
    weights = kernel.reshape(groups, len(kernel) // groups, -1)
    y = jnp.einsum("ngks,gok->ngos", taps, weights, precision=_FULL_PRECISION)
    return y.reshape(len(x), len(kernel), *space).transpose(np.argsort(outputs).tolist())
