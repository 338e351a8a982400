"""Checks on data and models that would otherwise give a misleading result."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import TraceContextError
from jax import Array

from jaxrobust.arrays import is_traced
from jaxrobust.errors import InputError, first_line
from jaxrobust.heads import refusals
from jaxrobust.model import Model
from jaxrobust.threats import Threat

# Undoing a normalisation leaves values a few roundings outside their range.
_ROUNDING = 2.0**-20


def check_inputs(x: Any, threat: Threat | None = None, name: str = "x") -> np.ndarray:
    """Return `x` as a float32 batch that is finite and inside the threat's box."""
    x = _numeric(name, x)
    if x.ndim < 2 or 0 in x.shape[1:]:
        raise InputError(f"{name} must have shape (examples, features...), got {x.shape}")
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    if threat is not None:
        check_threat(threat, x.shape)
    if len(x) == 0:
        return x
    lowest, highest = x.min(), x.max()
    if not (np.isfinite(lowest) and np.isfinite(highest)):
        first = np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(axis=1))[0]
        raise InputError(f"{name} is not finite: example {first} has NaN or infinity")
    if threat is None or (lowest >= threat.lower.max() and highest <= threat.upper.min()):
        return x
    if not is_in_box(x, threat).all():
        box = f"[{threat.lower!s}, {threat.upper!s}]"
        if threat.lower.ndim or threat.upper.ndim:
            box = "set per feature"
        raise InputError(
            f"{name} ranges over [{lowest!s}, {highest!s}], outside the bounds {box}: "
            "rescale the data, or pass bounds=(lower, upper)"
        )
    return np.clip(x, *threat.bounds)


def is_in_box(x: Any, threat: Threat) -> Any:
    """For each value, to within rounding; in NumPy or JAX."""
    xp = jnp if is_traced((x, threat)) else np
    size = xp.maximum(*(xp.where(xp.isfinite(b), abs(b), 0) for b in threat.bounds))
    slack = _ROUNDING * xp.where(size > 0, size, 1)
    return (x >= threat.lower - slack) & (x <= threat.upper + slack)


def check_threat(threat: Threat, shape: tuple[int, ...]) -> None:
    if not isinstance(threat, Threat):
        raise InputError(f"expected a threat such as jaxrobust.Linf(0.1), got {threat!r}")
    for bound in threat.bounds:
        if not _broadcasts_to(bound.shape, shape):
            raise InputError(f"bounds of shape {bound.shape} do not fit inputs of shape {shape}")
    eps, is_known = threat.eps, not is_traced(threat.eps)
    by_example = 0 < eps.ndim < len(shape) and eps.shape == (shape[0], *[1] * (eps.ndim - 1))
    broadcasts = _broadcasts_to(eps.shape, shape)
    if not by_example and not broadcasts:
        found = f"{len(eps)} values for {shape[0]} examples" if eps.ndim == 1 else eps.shape
        raise InputError(f"eps does not fit inputs of shape {shape}: it has {found}")
    if by_example and broadcasts and eps.size > 1 and not (is_known and eps.min() == eps.max()):
        by_feature = (1,) * (len(shape) - eps.ndim) + eps.shape
        raise InputError(
            f"eps of shape {eps.shape} is ambiguous for inputs of shape {shape}: give it shape "
            f"{(shape[0], *[1] * (len(shape) - 1))} for examples, or {by_feature} for features"
        )
    if is_known and (eps := threat.aligned(shape).eps).ndim > 1:
        rows = eps.reshape(len(eps), math.prod(eps.shape[1:]))
        if (np.isinf(rows).any(axis=1) & (np.isfinite(rows) & (rows > 0)).any(axis=1)).any():
            raise InputError("an eps that is infinite for some features must be 0 for the others")


def _broadcasts_to(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    sizes = zip(given[::-1], shape[::-1], strict=False)
    return len(given) <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)


def check_finite_eps(threat: Threat, user: str) -> None:
    if not np.isfinite(threat.eps).all():
        raise InputError(f"{user} needs a finite eps, such as {type(threat).__name__}(0.1)")


def check_labels(y: Any, count: int, classes: int | None = None, name: str = "y") -> np.ndarray:
    """Return int32 labels of shape (count,), from that shape, a column or one-hot rows."""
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
    targets = np.full(count, target) if np.ndim(target) == 0 else target
    return check_labels(targets, count, classes, "target")


def check_model(model: Model, x: np.ndarray) -> int:
    """Refuse a model that is not a fixed map from each example to logits; return its classes."""
    first, last = (x[0], x[-1]) if len(x) else np.zeros((2, *x.shape[1:]), np.float32)
    try:
        logits = np.asarray(jax.block_until_ready(_probe(model, first, last)))
    except InputError:
        raise
    except TraceContextError as error:
        raise InputError(
            "the model changes a module's state when called: pass the module itself to as_model"
        ) from error
    except jax.errors.JAXTypeError as error:
        raise InputError(f"the model is not a JAX function: {first_line(error)}") from error
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the model fails on examples of shape {x.shape[1:]}: {first_line(error)}"
        ) from error
    if len(x) == 0:
        return logits.shape[-1]
    if not np.isfinite(logits).all():
        raise InputError("the model returns NaN or infinity on clean inputs: check its weights")
    if np.ptp(logits, axis=1).max() > 1e-4 * np.abs(logits).max() + 1e-6:
        raise InputError(
            "the model's output for an example varies between calls or with the rest of the batch: "
            "turn off noise, dropout and batch statistics"
        )
    refusals.check_values(model.apply, model.params, np.stack([first, last]), logits)
    return logits.shape[-1]


@jax.jit
def _probe(model: Model, a: Array, b: Array) -> Array:
    """Logits of two examples, each from three positions in two different batches."""
    with jax.default_matmul_precision("highest"):
        one, other = model(jnp.stack([a, a, b])), model(jnp.stack([b, b, a]))
    return jnp.stack([one.at[2].set(other[2]), other.at[2].set(one[2])])


def _numeric(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has rows of different shapes") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise InputError(f"{name} must hold real numbers, got {array.dtype}")
    return array
