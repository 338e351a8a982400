"""Whether a lead among the logits survives the head, whose saturation and rounding can make ties.

This runs on the host, in float64, on one row of numbers for each example.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxrobust.bounds.rounding import DUST
from jaxrobust.errors import UnsupportedOperation
from jaxrobust.models.heads import Head
from jaxrobust.models.heads.links import Link

# Each platform has its own approximations of these functions. All are far closer than this.
_RELATIVE_ERROR = 2.0**-16
_ABSOLUTE_ERRORS = {"logistic": 2.0**-21, "tanh": 2.0**-21, "erf": 2.0**-21, "expm1": 2.0**-21}
_ABSOLUTE_ERRORS |= {"log": 2.0**-14, "log1p": 2.0**-14}
_EXPONENTIALS = {"exp", "exp2", "expm1", "logistic", "tanh", "erf"}
_STAIRS = {"round", "floor", "ceil", "truncate"}
_EXACT = _STAIRS | {"max", "min", "clamp", "neg", "sign", "gt", "ge", "lt", "le", "select_n"}
_IGNORE_SHIFTS = {"minus max", "minus logsumexp", "argmax", "hardmax"}


class Known(NamedTuple):
    """For each example and class, over the whole threat."""

    lower: Any
    upper: Any
    gap: Any
    """The label is at least this far ahead of the class; infinite for the label itself."""


def needs_ranges(head: Head) -> bool:
    """Whether the logits' own size matters, and not only their differences."""
    links = head.links[: head.for_bounds]
    return bool(links) and links[-1].width > 1 and links[-1].name not in _IGNORE_SHIFTS


def keeps_the_label(head: Head, logits: Known, y: np.ndarray) -> np.ndarray:
    """Of each example whose gaps are positive: whether the model's real output names the label."""
    links, is_label = head.links[: head.for_bounds], y[:, None] == np.arange(head.classes)
    known = Known(*(np.float64(part) for part in logits))
    holds = (known.gap > DUST).all(axis=1)
    if len(links) <= (head.threshold is not None):
        return holds
    holds &= _scaling(links) < 1 / DUST
    with np.errstate(all="ignore"):
        if any(link.name == "fork" for link in links):
            known, links = _through_fork(head, known, is_label)
        elif _sign(links) < 0:
            known = Known(-known.upper, -known.lower, known.gap)
        while links:
            holds &= (known.gap > 0).all(axis=1)
            known, links = _through(links, known, is_label)
        return holds & (known.gap > 0).all(axis=1) & (known.upper < math.inf).all(axis=1)


def _sign(links: list[Link]) -> int:
    return math.prod(link.sign for link in links)


def _scaling(links: list[Link]) -> float:
    """The furthest from 1 that XLA could get by multiplying their constant factors together."""
    factors = [abs(link.fn(1.0)) for link in links if link.fn and link.name in ("mul", "div")]
    chains = [chain for link in links for chain in link.columns if isinstance(chain, list)]
    return math.prod([*np.maximum(factors, np.reciprocal(factors)), *map(_scaling, chains)])


def _through_fork(head: Head, logits: Known, is_label: np.ndarray) -> tuple[Known, list[Link]]:
    """From the range of the one number beneath, the ranges of the two classes."""
    depth, margin = head.for_bounds, logits.gap.min(axis=1)
    place = next(i for i, link in enumerate(head.links) if link.name == "fork")
    lower = np.where(is_label[:, 1], np.maximum(logits.lower[:, 1], margin), logits.lower[:, 1])
    upper = np.where(is_label[:, 1], logits.upper[:, 1], np.minimum(logits.upper[:, 1], -margin))
    ends = np.array([lower, upper])[:: _sign(head.links[:depth])] * _sign(head.links[:depth])
    ends += np.float32(head.boundary_at(depth))
    columns = []
    for column in head.links[place].columns:
        found = np.full_like(ends, column) if isinstance(column, float) else ends
        if isinstance(column, list):
            for link in reversed([*column, *head.links[place + 1 : depth]]):
                found = _image(link, *found)
        columns.append(found)
    lower, upper = np.stack(columns, axis=-1)
    above = head.links[:place]
    return Known(lower, upper, _apart(lower, upper, is_label, _sign(above))), above


def _apart(lower: np.ndarray, upper: np.ndarray, is_label: np.ndarray, sign: int) -> np.ndarray:
    """The gaps that the ranges alone show. With a `sign` of -1 the label is to be the least."""
    lower, upper = (lower, upper) if sign > 0 else (-upper, -lower)
    gap = np.where(is_label, math.inf, lower[is_label][:, None] - upper)
    return np.where(np.isnan(lower) | np.isnan(upper), np.nan, gap)


def _through(links: list[Link], known: Known, is_label: np.ndarray) -> tuple[Known, list[Link]]:
    """Pass the innermost of `links`, and return those that are left."""
    *rest, link = links
    if link.name == "exp" and rest and rest[-1].name == "normalise" and _sign(links) > 0:
        return _softmax(link, known, is_label), rest[:-1]
    if link.fn is not None:
        return _elementwise(link, known, is_label, _sign(links)), rest
    if link.name == "minus" or _sign(links) < 0:
        raise UnsupportedOperation(f"{link.name}, in its head")
    if link.name in ("argmax", "hardmax"):
        return Known(1.0 * is_label, 1.0 * is_label, np.where(is_label, math.inf, 1)), rest
    rule = {"minus max": _minus_max, "normalise": _normalise}.get(link.name, _minus_logsumexp)
    return rule(link, known, is_label), rest


def _unit(link: Link) -> float:
    """Two roundings in the link's type."""
    is_real = jnp.issubdtype(link.dtype, jnp.floating)
    return max(float(jnp.finfo(link.dtype).eps) if is_real else 0, 2.0**-23)


def _smallest(link: Link) -> float:
    is_real = jnp.issubdtype(link.dtype, jnp.floating)
    return max(float(jnp.finfo(link.dtype).smallest_normal) if is_real else 0, DUST)


def _largest(link: Link) -> float:
    """A division may multiply by the reciprocal, so that must not underflow either."""
    is_real = jnp.issubdtype(link.dtype, jnp.floating)
    return min(float(jnp.finfo(link.dtype).max) if is_real else math.inf, 2.0**125)


def _error(link: Link, value: np.ndarray) -> np.ndarray:
    """How far the model's result may be from the link's exact `value`."""
    if link.name in _EXACT:
        return np.zeros_like(value)
    share = 2 * _unit(link) + _RELATIVE_ERROR * (link.name in _EXPONENTIALS)
    # No finite logarithm of a float32 is larger than this.
    size = np.minimum(np.abs(value), 104 if link.name in ("log", "log1p") else 2.0**128)
    absolute = _ABSOLUTE_ERRORS.get(link.name, 0) * _unit(link) / 2.0**-23
    return share * size + absolute + _smallest(link)


def _image(link: Link, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    assert link.fn is not None
    if link.name == "reciprocal":
        lower = np.where(lower > _smallest(link), lower, np.nan)  # A zero may be a negative one.
    low, high = np.array([link.fn(lower), link.fn(upper)])[:: link.sign]
    if link.name == "round":  # Halves may go either way.
        low, high = np.ceil(lower - 0.5), np.floor(upper + 0.5)
    is_defined = ~np.isnan(lower) & ~np.isnan(upper)
    if link.name == "truncate":  # Past its limits an integer sticks, or wraps round.
        is_defined &= (lower > np.iinfo(link.dtype).min - 1) & (upper < np.iinfo(link.dtype).max)
    low, high = np.where(is_defined, [low, high], np.nan)
    ends = np.array([low - _error(link, low), high + _error(link, high)])
    if link.name == "logistic":
        return ends.clip(0, 1)
    if link.name not in _ABSOLUTE_ERRORS:  # Rounding keeps a sign.
        ends = np.where([low >= 0, high <= 0], [ends[0].clip(min=0), ends[1].clip(max=0)], ends)
    overflows = np.array([ends[0] < -_largest(link), ends[1] > _largest(link)])
    has_infinity = np.dtype(link.dtype).itemsize > 1
    return np.where(overflows, np.copysign(math.inf if has_infinity else np.nan, ends), ends)


def _elementwise(link: Link, known: Known, is_label: np.ndarray, sign: int) -> Known:
    """Each of these functions is convex, concave or S-shaped, so is flattest at one end."""
    assert link.fn is not None
    lower, upper = (known.lower, known.upper) if sign > 0 else (-known.upper, -known.lower)
    least, most = lower[is_label][:, None], upper[is_label][:, None]
    gap = np.fmax(known.gap, least - upper)
    rivals = np.array([np.maximum(least - gap, lower), np.minimum(upper, most - gap)])
    ahead, behind = (sign * link.sign * link.fn(sign * at) for at in (rivals + gap, rivals))
    error = np.maximum(_error(link, ahead), _error(link, behind)).max(axis=0)
    gap = gap - 2 if link.name in _STAIRS else (ahead - behind).min(axis=0) - 2 * error
    lower, upper = ends = _image(link, known.lower, known.upper)
    apart = _apart(lower, upper, is_label, sign * link.sign)
    # Two values that have overflowed are equal.
    overflows = (np.isinf(ends) & np.isinf(ends[:, is_label][..., None])).any(axis=0)
    gap = np.where(overflows | np.isnan(gap), -math.inf, gap)
    return Known(lower, upper, np.maximum(apart, gap))


def _minus_max(link: Link, known: Known, is_label: np.ndarray) -> Known:
    gap = known.gap * (1 - _unit(link)) - _smallest(link)
    lower = (known.lower - known.upper[is_label][:, None]) * (1 + _unit(link))
    lower = np.where(lower < -_largest(link), -math.inf, lower)
    gap = np.where(np.isfinite(known.upper).all(axis=1, keepdims=True), gap, np.nan)
    return Known(np.where(is_label, 0, lower), np.where(is_label, 0, -gap), gap)


def _in_reach_of_exp(link: Link, known: Known, is_label: np.ndarray) -> np.ndarray:
    """Whether no sum of exponentials overflows, and the label's own does not underflow."""
    fits = known.upper.max(axis=1) < math.log(_largest(link) / is_label.shape[1]) - 1
    return (fits & (known.lower[is_label] > math.log(_smallest(link)) + 2))[:, None]


def _softmax(link: Link, known: Known, is_label: np.ndarray) -> Known:
    error = _RELATIVE_ERROR + 4 * _unit(link)
    total_error = 1 + error + is_label.shape[1] * _unit(link)
    odds = np.exp(4 * error - known.gap) + _smallest(link) / np.exp(known.lower[is_label])[:, None]
    odds = np.where(is_label, 0, odds + _smallest(link) * is_label.shape[1])
    own = 1 / (1 + odds.sum(axis=1, keepdims=True)) / total_error
    gap = np.where(_in_reach_of_exp(link, known, is_label), own * (1 - odds), np.nan)
    upper = np.minimum(odds / (1 + odds) * total_error, 1)
    return Known(own * is_label, np.where(is_label, 1, upper), np.where(is_label, math.inf, gap))


def _minus_logsumexp(link: Link, known: Known, is_label: np.ndarray) -> Known:
    size = np.maximum(np.abs(known.lower), np.abs(known.upper))[is_label][:, None]
    error = 4 * _RELATIVE_ERROR + _unit(link) * (2 * size + 16 * is_label.shape[1])
    own = -np.log1p(np.exp(-known.gap).sum(axis=1, keepdims=True)) - error
    gap = known.gap * (1 - _unit(link)) - 2 * _unit(link) * np.abs(own) - _smallest(link)
    fits = np.isfinite(known.upper).all(axis=1, keepdims=True)
    if link.name == "minus log of sum":
        fits = _in_reach_of_exp(link, known, is_label)
    lower = (known.lower - known.upper[is_label][:, None] + own) * (1 + _unit(link))
    upper = (special.log_expit(-known.gap) + error) * (1 - _unit(link))
    ends = np.where(is_label, own, lower), np.where(is_label, error, upper)
    return Known(*ends, np.where(fits, gap, np.nan))


def _normalise(link: Link, known: Known, is_label: np.ndarray) -> Known:
    total_error = 1 + (is_label.shape[1] + 2) * _unit(link)
    most = known.upper.sum(axis=1, keepdims=True) * total_error
    least = known.lower.clip(min=0).sum(axis=1, keepdims=True) / total_error
    gap = known.gap / most - 4 * _unit(link)
    fits = (least > _smallest(link)) & (most < _largest(link))
    lower = (known.lower / most - _smallest(link)).clip(min=0)
    upper = np.minimum(known.upper / least, total_error) + _smallest(link)
    return Known(lower, upper, np.where(fits, gap, np.nan))
