"""Each supported operator, as a function of its inputs and attributes.

Arithmetic on shapes has to stay concrete, so it runs in NumPy whenever no operand is a JAX array.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from jaxrobust.models.onnx import attention, layers, norms, recurrent, resize

_LARGE = 1024


def _library(*values: Any) -> Any:
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def _either(name: str) -> Callable[..., Any]:
    return lambda *values: getattr(_library(*values), name)(*values)


def _whole(values: Any) -> list[int]:
    return np.ravel(values).tolist()


def is_half(dtype: Any) -> bool:
    return dtype in (np.float16, jnp.bfloat16)


def widened(array: np.ndarray) -> np.ndarray:
    """All floating-point values are held in float32."""
    if not is_half(array.dtype) and array.dtype != np.float64:
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def cast(x: Any, dtype: Any) -> Any:
    if _library(x) is np:
        return widened(np.asarray(x).astype(dtype))
    if is_half(dtype):
        return _rounded(x.astype(jnp.float32), dtype)
    return x.astype(jnp.float32 if dtype == np.float64 else jax.dtypes.canonicalize_dtype(dtype))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: Any, dtype: Any) -> Any:
    """Bounds refuse this, as they must. Gradients are not rounded, or small ones would be lost."""
    return x.astype(dtype).astype(jnp.float32)


_rounded.defjvp(lambda dtype, values, tangents: (_rounded(*values, dtype), *tangents))


def _cast_to(x: Any, *, to: int, traced: bool = False, **_: Any) -> Any:
    result = cast(x, onnx.helper.tensor_dtype_to_np_dtype(to))
    return jnp.asarray(result) if traced else result


def _divide(a: Any, b: Any) -> Any:
    if np.issubdtype(a.dtype, np.integer):
        return (a - _either("fmod")(a, b)) // b
    return _either("divide")(a, b)


def _clip(x: Any, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if low is None else low, max if high is None else high
    return _library(x, low, high).clip(x, low, high)


def _reshape(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(_whole(shape))])


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    count, index = len(starts), [slice(None)] * x.ndim
    axes, steps = range(count) if axes is None else axes, [1] * count if steps is None else steps
    for axis, *limits in zip(*map(_whole, (axes, starts, ends, steps)), strict=True):
        kept = range(x.shape[axis])[slice(*limits)]
        index[axis] = slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step)
    return x[tuple(index)]


def _split(x: Any, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Any]:
    if split is None:
        split = [math.ceil(x.shape[axis] / num_outputs)] * num_outputs
    return _library(x).split(x, np.cumsum(split)[:-1].clip(max=x.shape[axis]).tolist(), axis)


def _pad(
    x: Any, pads: Any, value: Any = None, axes: Any = None, *, mode: bytes = b"constant"
) -> Any:
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else _whole(axes)] = np.reshape(pads, (2, -1)).T
    if mode != b"constant":
        cuts = np.maximum(-widths, 0)
        x = _slice(x, cuts[:, 0], x.shape - cuts[:, 1]) if cuts.any() else x
        return jnp.pad(x, (widths + cuts).tolist(), mode.decode())  # type: ignore[arg-type]
    fill = jnp.asarray(0 if value is None else value).astype(jnp.asarray(x).dtype).reshape(())
    return jax.lax.pad(x, fill, [(before, after, 0) for before, after in widths.tolist()])


def _reduce(
    fn: Callable[..., Any],
    x: Any,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Any:
    chosen = () if axes is None else tuple(_whole(axes))
    every = () if noop_with_empty_axes else None
    return fn(x, axis=chosen or every, keepdims=bool(keepdims)).astype(x.dtype)


def _largest(x: Any, **where: Any) -> Any:
    return x.max(**where, **({} if x.size else {"initial": False if x.dtype == bool else -np.inf}))


def _smallest(x: Any, **where: Any) -> Any:
    """By the largest, for which bounds have a rule."""
    return -_largest(-x, **where) if x.dtype.kind == "f" else ~_largest(~x, **where)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "L1": lambda x, **where: abs(x).sum(**where),
    "L2": lambda x, **where: _either("sqrt")(_either("square")(x).sum(**where)),
    "LogSum": lambda x, **where: jnp.log(x.sum(**where)),
    "LogSumExp": jax.nn.logsumexp,
    "Max": _largest,
    "Mean": lambda x, **where: x.mean(**where),
    "Min": _smallest,
    "Prod": lambda x, **where: x.prod(**where),
    "Sum": lambda x, **where: x.sum(**where),
    "SumSquare": lambda x, **where: _either("square")(x).sum(**where),
}


def _filled(shape: Any, *, value: Any = None) -> Any:
    fill, sizes = np.float32(0) if value is None else value.ravel()[0], _whole(shape)
    if fill.dtype != np.float32 or math.prod(sizes) <= _LARGE:
        return np.full(sizes, fill)
    # A large constant would be copied into every compiled program. Without the barrier, YNNPACK
    # has convolved wrongly with a kernel that is a broadcast.
    return jax.lax.optimization_barrier(jnp.full(sizes, fill))


def _cumulative_sum(x: Any, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Any:
    (axis,), xp = _whole(axis), _library(x)
    x = xp.flip(x, axis) if reverse else x
    sums = xp.cumulative_sum(x, axis=axis, dtype=x.dtype, include_initial=bool(exclusive))
    sums = _slice(sums, [0], [x.shape[axis]], [axis])
    return xp.flip(sums, axis) if reverse else sums


def _gather_nd(x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    if batch_dims:
        return jax.vmap(partial(_gather_nd, batch_dims=batch_dims - 1))(x, indices)
    xp = _library(x, indices)
    return xp.asarray(x)[tuple(xp.moveaxis(indices, -1, 0))]


def _gather_elements(x: Any, indices: Any, *, axis: int = 0) -> Any:
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return _library(x, indices).asarray(x)[tuple(index)]


def _triangle(x: Any, diagonal: Any = None, *, upper: int = 1) -> Any:
    return _either("triu" if upper else "tril")(x, 0 if diagonal is None else _whole(diagonal)[0])


def _depth_to_space(x: Any, *, blocksize: int, mode: bytes = b"DCR") -> Any:
    (count, _, height, width), side = x.shape, blocksize
    depth, order = (side, side, -1), (0, 3, 4, 1, 5, 2)
    if mode == b"CRD":
        depth, order = (-1, side, side), (0, 1, 4, 2, 5, 3)
    blocks = x.reshape(count, *depth, height, width).transpose(order)
    return blocks.reshape(count, -1, height * side, width * side)


def _space_to_depth(x: Any, *, blocksize: int, mode: bytes = b"DCR") -> Any:
    (count, depth, height, width), side = x.shape, blocksize
    blocks = x.reshape(count, depth, height // side, side, width // side, side)
    order = (0, 1, 3, 5, 2, 4) if mode == b"CRD" else (0, 3, 5, 1, 2, 4)
    return blocks.transpose(order).reshape(count, -1, height // side, width // side)


def _split_to_sequence(x: Any, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    """A tuple, since a list stands for several outputs."""
    if split is None:
        parts = _split(x, axis=axis, num_outputs=x.shape[axis])
        return tuple(part if keepdims else part.squeeze(axis) for part in parts)
    sizes = split if split.ndim else [int(split)] * math.ceil(x.shape[axis] / int(split))
    return tuple(_split(x, sizes, axis=axis, num_outputs=len(sizes)))


def _selu(x: Any, *, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232) -> Any:
    return gamma * jax.nn.elu(x, alpha)


def _scaler(x: Any, offset: Any, scale: Any) -> Any:
    x = x if offset is None else x - offset
    return x if scale is None else x * scale


def _columns(x: Any, indices: Any) -> Any:
    return _either("atleast_2d")(_either("take")(x, indices.ravel(), -1))


def _imputer(x: Any, *, replaced_value_float: float = 0.0, imputed_value_floats: Any) -> Any:
    if math.isnan(replaced_value_float):
        return x  # Inputs are finite.
    return jnp.where(x == replaced_value_float, np.float32(imputed_value_floats), x)


def _constant(**attribute: Any) -> np.ndarray:
    ((name, value),) = attribute.items()
    return np.asarray(value, np.float32 if "float" in name else None)


def _hard_sigmoid(x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return jnp.clip(alpha * x + beta, 0, 1)


def _leaky_relu(x: Any, alpha: Any = 0.01) -> Any:
    # In this form bound propagation can read it.
    return (1 - alpha) * jax.nn.relu(x) + alpha * x


def _argmax(x: Any, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    if select_last_index:
        return x.shape[axis] - 1 - _argmax(jnp.flip(x, axis), axis=axis, keepdims=keepdims)
    return x.argmax(axis, keepdims=bool(keepdims))


def _one_hot(indices: Any, depth: Any, values: Any, *, axis: int = -1) -> Any:
    (count,) = map(int, _whole(depth))
    indices = jnp.asarray(indices, jnp.int32)
    chosen = jax.nn.one_hot(indices + count * (indices < 0), count, dtype=bool, axis=axis)
    return jnp.where(chosen, values[1], values[0])


def _along_classes(fn: Callable[..., Any], x: Any, *, axis: int = -1, flat: bool = False) -> Any:
    """With `flat`, as before opset 13, `axis` and all the axes after it count as one."""
    if flat and axis % x.ndim != x.ndim - 1:
        return fn(x.reshape(*x.shape[:axis], -1), axis=-1).reshape(x.shape)
    return fn(x, axis=axis)


def _hardmax(x: Any, axis: int) -> Any:
    return jax.nn.one_hot(x.argmax(axis), x.shape[axis], dtype=x.dtype, axis=axis)


_SAME_AS_NUMPY = {
    "Abs": "abs", "Add": "add", "And": "logical_and", "Ceil": "ceil", "Equal": "equal",
    "Exp": "exp", "Floor": "floor", "Greater": "greater", "IsNaN": "isnan", "Less": "less",
    "Log": "log", "MatMul": "matmul", "Mul": "multiply", "Neg": "negative", "Not": "logical_not",
    "Reciprocal": "reciprocal", "Round": "round", "Sqrt": "sqrt", "Sub": "subtract",
    "Tanh": "tanh", "Where": "where", "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal", "Cos": "cos", "Sin": "sin", "Or": "logical_or", "Sign": "sign",
    "Xor": "logical_xor",
}  # fmt: skip

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _either(function) for name, function in _SAME_AS_NUMPY.items()},
    **{f"Reduce{name}": partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    "ArgMax": _argmax,
    "ArgMin": lambda x, **where: _argmax(-x, **where),
    "Attention": attention.attention,
    "AveragePool": layers.average_pool,
    "BatchNormalization": norms.batch_norm,
    "Cast": _cast_to,
    "CastLike": lambda x, like, **_: cast(x, like.dtype),
    "Celu": lambda x, alpha=1.0: jax.nn.celu(x, alpha),
    "Clip": _clip,
    "Concat": lambda *parts, axis: _library(*parts).concatenate(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Conv": layers.conv,
    "ConvTranspose": layers.conv_transpose,
    "CumSum": _cumulative_sum,
    "DepthToSpace": _depth_to_space,
    "Div": _divide,
    "Dropout": lambda x, *_, **__: [x, np.broadcast_to(True, x.shape)],
    "Einsum": lambda *operands, equation: jnp.einsum(equation.decode(), *operands),
    "Elu": lambda x, alpha=1.0: jax.nn.elu(x, alpha),
    "Erf": jax.lax.erf,
    "Expand": lambda x, shape: _library(x).broadcast_to(
        x, np.broadcast_shapes(x.shape, _whole(shape))
    ),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "GRU": recurrent.gru,
    "Gather": lambda x, indices, axis=0: _library(x, indices).take(x, indices, axis),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gelu": lambda x, approximate=b"none": jax.nn.gelu(x, approximate == b"tanh"),
    "Gemm": layers.gemm,
    "GlobalAveragePool": layers.global_average_pool,
    "GlobalMaxPool": lambda x: _reduce(jnp.max, x, range(2, x.ndim)),
    "GroupNormalization": norms.group_norm,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "Hardmax": partial(_along_classes, _hardmax),
    "Identity": lambda x: x,
    "InstanceNormalization": norms.instance_norm,
    "LRN": norms.local_response_norm,
    "LSTM": recurrent.lstm,
    "LayerNormalization": norms.layer_norm,
    "LeakyRelu": _leaky_relu,
    "LogSoftmax": partial(_along_classes, jax.nn.log_softmax),
    "LpNormalization": norms.lp_norm,
    "Max": lambda *values: reduce(_either("maximum"), values),
    "MaxPool": layers.max_pool,
    "Mean": lambda *values: reduce(_either("add"), values) / len(values),
    "Min": lambda *values: reduce(_either("minimum"), values),
    "Mish": jax.nn.mish,
    "Mod": lambda a, b, fmod=0: _either("fmod" if fmod else "mod")(a, b),
    "OneHot": _one_hot,
    "PRelu": _leaky_relu,
    "Pad": _pad,
    "Pow": lambda x, exponent: cast(_either("power")(x, exponent), x.dtype),
    "RMSNormalization": norms.rms_norm,
    "RNN": recurrent.rnn,
    "Range": lambda start, limit, delta: np.arange(start, limit, delta, dtype=start.dtype),
    "Relu": jax.nn.relu,
    "Reshape": _reshape,
    "Resize": resize.resize,
    "Selu": _selu,
    "SequenceAt": lambda sequence, place: sequence[int(place)],
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Sigmoid": jax.nn.sigmoid,
    "Size": lambda x: np.array(x.size, np.int64),
    "Slice": _slice,
    "Softmax": partial(_along_classes, jax.nn.softmax),
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(_whole(axes))),
    "Sum": lambda *values: reduce(_either("add"), values),
    "Swish": lambda x, alpha=1.0: x * jax.nn.sigmoid(alpha * x),
    "Tile": lambda x, repeats: _library(x).tile(x, _whole(repeats)),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Trilu": _triangle,
    "Unsqueeze": lambda x, axes: _library(x).expand_dims(x, tuple(_whole(axes))),
    "Upsample": resize.upsample,
    "ai.onnx.ml.ArrayFeatureExtractor": _columns,
    "ai.onnx.ml.Imputer": _imputer,
    "ai.onnx.ml.LinearClassifier": layers.linear_classifier,
    "ai.onnx.ml.Normalizer": lambda x, norm=b"MAX": norms.lp_norm(
        x, p={b"L1": 1, b"L2": 2, b"MAX": np.inf}[norm]
    ),
    "ai.onnx.ml.Scaler": _scaler,
}
