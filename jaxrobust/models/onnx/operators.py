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

from jaxrobust.models.onnx import layers


def _library(*values: Any) -> Any:
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def _either(name: str) -> Callable[..., Any]:
    return lambda *values: getattr(_library(*values), name)(*values)


def _whole(values: Any) -> list[int]:
    return np.ravel(values).tolist()


def _cast(x: Any, dtype: Any) -> Any:
    return x.astype(jax.dtypes.canonicalize_dtype(dtype) if _library(x) is jnp else dtype)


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
        return jnp.pad(x, widths.tolist(), mode.decode())  # type: ignore[arg-type]
    fill = jnp.asarray(0 if value is None else value, x.dtype).reshape(())
    return jax.lax.pad(x, fill, [(before, after, 0) for before, after in widths.tolist()])


def _reduce(
    name: str, x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    chosen = () if axes is None else tuple(_whole(axes))
    if not chosen and noop_with_empty_axes:
        return x
    return getattr(x, name)(axis=chosen or None, keepdims=bool(keepdims))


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
    "LessOrEqual": "less_equal",
}  # fmt: skip

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _either(function) for name, function in _SAME_AS_NUMPY.items()},
    **{f"Reduce{name.title()}": partial(_reduce, name) for name in ("max", "mean", "prod", "sum")},
    "ArgMax": _argmax,
    "AveragePool": partial(layers.pool, "mean"),
    "BatchNormalization": layers.batch_norm,
    "Cast": lambda x, to, **_: _cast(x, onnx.helper.tensor_dtype_to_np_dtype(to)),
    "CastLike": lambda x, like, **_: _cast(x, like.dtype),
    "Clip": _clip,
    "Concat": lambda *parts, axis: _library(*parts).concatenate(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": lambda shape, value=None: np.full(
        _whole(shape), np.float32(0) if value is None else value.ravel()[0]
    ),
    "Conv": layers.conv,
    "Div": _divide,
    "Dropout": lambda x, *_, **__: x,
    "Elu": lambda x, alpha=1.0: jax.nn.elu(x, alpha),
    "Erf": jax.lax.erf,
    "Expand": lambda x, shape: _library(x).broadcast_to(
        x, np.broadcast_shapes(x.shape, _whole(shape))
    ),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, indices, axis=0: _library(x, indices).take(x, indices, axis),
    "Gelu": lambda x, approximate=b"none": jax.nn.gelu(x, approximate == b"tanh"),
    "Gemm": layers.gemm,
    "GlobalAveragePool": lambda x: _reduce("mean", x, range(2, x.ndim)),
    "GlobalMaxPool": lambda x: _reduce("max", x, range(2, x.ndim)),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "Hardmax": partial(_along_classes, _hardmax),
    "Identity": lambda x: x,
    "InstanceNormalization": layers.instance_norm,
    "LayerNormalization": layers.layer_norm,
    "LeakyRelu": _leaky_relu,
    "LogSoftmax": partial(_along_classes, jax.nn.log_softmax),
    "Max": lambda *values: reduce(_either("maximum"), values),
    "MaxPool": partial(layers.pool, "max"),
    "Min": lambda *values: reduce(_either("minimum"), values),
    "Mod": lambda a, b, fmod=0: _either("fmod" if fmod else "mod")(a, b),
    "OneHot": _one_hot,
    "PRelu": _leaky_relu,
    "Pad": _pad,
    "Pow": lambda x, exponent: _cast(_either("power")(x, exponent), x.dtype),
    "Range": lambda start, limit, delta: np.arange(start, limit, delta, dtype=start.dtype),
    "Relu": jax.nn.relu,
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Sigmoid": jax.nn.sigmoid,
    "Slice": _slice,
    "Softmax": partial(_along_classes, jax.nn.softmax),
    "Softplus": jax.nn.softplus,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(_whole(axes))),
    "Tile": lambda x, repeats: _library(x).tile(x, _whole(repeats)),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: _library(x).expand_dims(x, tuple(_whole(axes))),
}
