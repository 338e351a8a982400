"""Checks on arrays of inputs and labels, which would otherwise give a misleading result."""

import sys
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrobust.errors import InputError, refusing

# Probabilities that were stored in half precision, or to two decimals, miss 1 by this much.
_ROUNDED_SHARES = 0.02


def check_batch(x: Any, name: str = "x") -> np.ndarray:
    """Return `x` as a float32 batch that is finite."""
    x = _numeric(name, x)
    if x.ndim < 2 or 0 in x.shape[1:]:
        raise InputError(f"{name} must have shape (examples, features...), got {x.shape}")
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    if not (np.isfinite(x.min(initial=0)) and np.isfinite(x.max(initial=0))):
        first = np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(axis=1))[0]
        raise InputError(f"{name} is not finite: example {first} has NaN or infinity")
    return x


def check_labels(y: Any, count: int, classes: int | None = None, name: str = "y") -> np.ndarray:
    """Return int32 labels of shape (count,), from that shape, a column or one-hot rows."""
    if y is None:
        raise InputError(f"{name} is None, and labels are needed here")
    y = _numeric(name, y)
    if y.ndim not in (1, 2) or len(y) != count:
        raise InputError(f"{name} must have one label for each of {count} examples, got {y.shape}")
    if y.ndim == 2 and y.shape[1] != 1:
        if not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
            raise InputError(f"{name} has shape {y.shape}, but its rows are not one-hot")
        if classes is not None and y.shape[1] != classes:
            raise InputError(
                f"{name} is one-hot over {y.shape[1]} classes, the model has {classes}"
            )
        y = y.argmax(axis=1)
    y = y.reshape(count).astype(np.float64)
    wrong = ~((y >= 0) & (y < (classes or 2**31)) & (y == np.floor(y)))
    if wrong.any():
        allowed = "from 0" if classes is None else f"from 0 to {classes - 1}"
        first = wrong.argmax()
        raise InputError(f"{name}[{first}] is {y[first]:g}; labels are whole numbers {allowed}")
    return y.astype(np.int32)


def check_soft_labels(y: Any, count: int, classes: int, name: str = "y") -> np.ndarray:
    """Like `check_labels`, but rows of probabilities that are not all one-hot stay as they are."""
    rows = None if y is None else _numeric(name, y)
    if rows is None or rows.shape != (count, classes) or np.isin(rows, (0, 1)).all():
        return check_labels(y, count, classes, name)
    rows = rows.astype(np.float32)
    totals = rows.sum(axis=1, keepdims=True)
    if (wrong := ~((rows >= 0) & (abs(totals - 1) <= _ROUNDED_SHARES)).all(axis=1)).any():
        raise InputError(
            f"{name}[{wrong.argmax()}] is no soft label: its values must be at least 0 and sum to 1"
        )
    return rows / totals


def check_logits(y: Any, count: int, classes: int) -> np.ndarray:
    """A teacher's logits, for objectives that take those in place of labels."""
    y = _numeric("y", y).astype(np.float32)
    if y.shape != (count, classes):
        raise InputError(
            f"y must be the teacher's logits, of shape {count, classes}, got {y.shape}"
        )
    if not (y < np.inf).all():
        raise InputError("the teacher's logits hold NaN or infinity")
    return y


def check_target(target: Any, count: int, classes: int | None) -> np.ndarray | None:
    """Like `check_labels`, but also takes None or one class for every example."""
    if target is None:
        return None
    target = from_tensor(target)
    targets = np.full(count, target) if np.ndim(target) == 0 else target
    return check_labels(targets, count, classes, "target")


def check_probability(name: str, value: Any) -> None:
    """Refuse a `value` that is not strictly between 0 and 1."""
    if not np.all((np.asarray(value) > 0) & (np.asarray(value) < 1)):
        raise InputError(f"{name} must lie strictly between 0 and 1, got {value}")


def from_tensor(values: Any) -> Any:
    """A PyTorch tensor as an array, from any device and with or without a gradient."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _numeric(name: str, values: Any) -> np.ndarray:
    with refusing(f"{name} has rows of different shapes", ValueError):
        array = np.asarray(from_tensor(values))
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise InputError(f"{name} must hold real numbers, got {array.dtype}")
    return array
