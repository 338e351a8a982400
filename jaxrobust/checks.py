"""Checks on data and models that would otherwise give a misleading result."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import TraceContextError
from jax import Array

from jaxrobust import jaxprs
from jaxrobust.errors import InputError
from jaxrobust.model import Model
from jaxrobust.threats import Threat

_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "slice", "transpose"}
_PROBABILITIES = (
    "the model returns probabilities, which hide gradients and would make it look robust: "
    "return the logits from before the final softmax or sigmoid"
)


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
    lowest, highest = x.min(axis=0), x.max(axis=0)
    if not (np.isfinite(lowest).all() and np.isfinite(highest).all()):
        first = np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(axis=1))[0]
        raise InputError(f"{name} is not finite: example {first} has NaN or infinity")
    if threat is not None and ((lowest < threat.lower).any() or (highest > threat.upper).any()):
        box = f"[{threat.lower!s}, {threat.upper!s}]"
        if threat.lower.ndim or threat.upper.ndim:
            box = "set per feature"
        raise InputError(
            f"{name} ranges over [{lowest.min()!s}, {highest.max()!s}], outside the bounds {box}: "
            "rescale the data, or pass bounds=(lower, upper)"
        )
    return x


def check_threat(threat: Threat, shape: tuple[int, ...]) -> None:
    if not isinstance(threat, Threat):
        raise InputError(f"expected a threat such as jaxrobust.Linf(0.1), got {threat!r}")
    if threat.eps.shape not in ((), shape[:1]):
        raise InputError(f"eps has {len(threat.eps)} values for {shape[0]} examples")
    for bound in threat.bounds:
        sizes = zip(bound.shape[::-1], (1, *shape[1:])[::-1], strict=False)
        if bound.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
            raise InputError(f"bounds of shape {bound.shape} do not fit examples of {shape[1:]}")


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
        logits = np.asarray(_probe(model, first, last))
    except InputError:
        raise
    except TraceContextError as error:
        raise InputError(
            "the model changes a module's state when called: pass the module itself to as_model"
        ) from error
    except jax.errors.JAXTypeError as error:
        raise InputError(f"the model is not a JAX function: {_first_line(error)}") from error
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the model fails on examples of shape {x.shape[1:]}: {_first_line(error)}"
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
    # Catches what the shape of the computation does not show, such as a mean of softmaxes.
    if (logits >= 0).all() and np.allclose(logits.sum(axis=-1), 1, atol=1e-4):
        used = jaxprs.operations(jaxprs.trace(Model.__call__, model, x[:1]))
        if used & {"exp", "logistic", "argmax"}:
            raise InputError(_PROBABILITIES)
    return logits.shape[-1]


def refuse_final_softmax(model: Model, x: Array) -> None:
    """Needs no values, so it also guards attacks that are called under jit."""
    output = _skip_reshapes(jaxprs.trace(model.apply, model.params, x))
    if output.operation == "logistic":
        raise InputError(_PROBABILITIES)
    if output.operation == "div":
        divisor = _skip_reshapes(output.inputs[1])
        terms = divisor.inputs if divisor.operation in ("reduce_sum", "add") else ()
        if any(_skip_reshapes(term).operation == "exp" for term in terms):
            raise InputError(_PROBABILITIES)


@jax.jit
def _probe(model: Model, a: Array, b: Array) -> Array:
    """Logits of two examples, each from three positions in two different batches."""
    one, other = model(jnp.stack([a, a, b])), model(jnp.stack([b, b, a]))
    refuse_final_softmax(model, jnp.stack([a, a, b]))
    return jnp.stack([one.at[2].set(other[2]), other.at[2].set(one[2])])


def _skip_reshapes(node: jaxprs.Node) -> jaxprs.Node:
    while node.operation in _RESHAPES:
        node = node.inputs[0]
    return node


def _numeric(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has rows of different shapes") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise InputError(f"{name} must hold real numbers, got {array.dtype}")
    return array


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
