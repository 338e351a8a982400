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

from jaxrobust.compiler import Node, Routed, tracing
from jaxrobust.errors import UnsupportedOperation

_FULL_PRECISION = (lax.Precision.HIGHEST,) * 2


def fan_out(node: Node, operand: int) -> int:
    """The most results of a product that one number in that operand goes into."""
    if node.operation == "dot_general":
        return node.type.size * tracing.terms(node) // max(node.inputs[operand].type.size, 1)
    kernel = node.inputs[1].type
    in_features = kernel.shape[node.params["dimension_numbers"].rhs_spec[1]]
    return node.type.size if operand else kernel.size // max(in_features, 1)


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
