"""The bracket against eps. Every point is an audit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxrobust.auditing import Audit, audit
from jaxrobust.core.rows import evenly_spaced
from jaxrobust.models import Model, by_position
from jaxrobust.runtime.batching import multiplications
from jaxrobust.threats import BUILT_IN

_FACTORS = 0.25, 0.5, 1, 1.5, 2
# The sample costs no more than this many multiplications for each pass through the model.
_WORK, _FEWEST_EXAMPLES, _MOST_EXAMPLES = 4e8, 8, 48


class Point(NamedTuple):
    eps: float
    label: str
    lower: float
    upper: float


@dataclass(frozen=True)
class Curve:
    points: list[Point]
    examples: int
    is_sampled: bool


def from_audits(audits: Sequence[Audit]) -> Curve:
    points = [Point(_mean_eps(one), one.limit(), *one.bracket) for one in audits]
    return Curve(sorted(points), len(audits[0].y), is_sampled=False)


def can_vary(first: Audit) -> bool:
    """A threat of a user's own need not grow with eps."""
    return type(first.threat) in BUILT_IN and _mean_eps(first) > 0


def from_a_sample(model: Model, x: np.ndarray, first: Audit) -> Curve | None:
    """Quick audits at multiples of its eps. There are none for a model that would take minutes."""
    if (affordable := int(_WORK // multiplications(model, x))) < _FEWEST_EXAMPLES:
        return None
    rows = evenly_spaced(len(x), min(affordable, _MOST_EXAMPLES))
    base, labels = first.threat.take(rows, x.shape), _labels(first)
    factors = sorted(labels)
    own = factors.index(1)
    threats = [base.with_eps(factor * base.eps_for(x[rows])) for factor in factors if factor != 1]
    how = {"effort": "quick", "prove": first.proofs_sought, "progress": False}
    others = audit(by_position(model), x[rows], first.y[rows], threats, first.seed, **how)
    verdicts = np.insert(
        [one.verdicts.astype(object) for one in others], own, first.verdicts[rows], 0
    )
    # A proof holds at every smaller eps, and an adversarial example at every larger one.
    fallen = np.logical_or.accumulate(np.isin(verdicts, ("broken", "misclassified")))
    proved = np.logical_or.accumulate(verdicts[::-1] == "certified")[::-1] & ~fallen
    sizes, names = np.multiply(factors, _mean_eps(first)), [labels[f] for f in factors]
    columns = sizes, names, proved.mean(axis=1), (~fallen).mean(axis=1)
    return Curve([Point(*row) for row in zip(*columns, strict=True)], len(rows), is_sampled=True)


def _labels(first: Audit) -> dict[float, str]:
    """By factor. Where sizes are whole numbers, factors that give the same one are left out."""
    if first.threat.eps.size > 1:
        return {factor: f"{factor:g}\u00d7 this audit's" for factor in _FACTORS}
    eps = _mean_eps(first)
    factors = {first.threat.size_in_words(factor * eps): factor for factor in (*_FACTORS, 1)}
    return {factor: label for label, factor in factors.items()} | {1: first.limit()}


def _mean_eps(one: Audit) -> float:
    return float(np.mean(one.threat.eps, dtype=np.float64))
