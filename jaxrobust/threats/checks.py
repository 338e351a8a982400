"""Checks that a threat and the data fit each other."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core.checks import check_batch
from jaxrobust.core.rows import is_traced
from jaxrobust.errors import InputError
from jaxrobust.threats.base import Threat

# Undoing a normalisation leaves values a few roundings outside their range.
_ROUNDING = 2.0**-20


def check_inputs(x: Any, threat: Threat, name: str = "x") -> np.ndarray:
    """Return `x` as a float32 batch that is finite and inside the threat's box."""
    x = check_batch(x, name)
    check_threat(threat, x.shape)
    if len(x) == 0 or (x.min() >= threat.lower.max() and x.max() <= threat.upper.min()):
        return x
    if not is_in_box(x, threat).all():
        box = f"[{threat.lower!s}, {threat.upper!s}]"
        if threat.lower.ndim or threat.upper.ndim:
            box = "set per feature"
        raise InputError(
            f"{name} ranges over [{x.min()!s}, {x.max()!s}], outside the bounds {box}: "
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
    for name, arrays in threat.fields()[0].items():
        name = "bounds" if name in ("lower", "upper") else f"the values of {name}"
        for array in jax.tree.leaves(arrays):
            if array is not threat.eps and not _broadcasts_to(np.shape(array), shape):
                raise InputError(
                    f"{name} of shape {array.shape} do not fit inputs of shape {shape}"
                )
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
