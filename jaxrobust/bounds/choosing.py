"""What to divide next. A poor choice costs only time."""

from collections.abc import Callable

import numpy as np

from jaxrobust.bounds.ascent import Point
from jaxrobust.bounds.branches import Branches
from jaxrobust.bounds.matrices import single
from jaxrobust.bounds.problem import Weights

_CANDIDATES = 3
# A feature is not halved past this share of its range.
_NARROWEST = 2.0**-16
# A side's gain counts between these shares of what its parent lacks.
_LEAST_GAIN, _MOST_GAIN = 0.1, 1.2


def neurons(weights: Weights, branches: Branches, point: Point, on_neurons: np.ndarray) -> Branches:
    """By the geometric mean of what a neuron's lines could cost the bound, and of what they do."""
    lower, upper = map(single, branches.domain[2:])
    scores, points, gains = np.empty((3, *on_neurons.shape), np.float32)
    for own, _, activation in weights.blocks:
        on, split = on_neurons[own], activation.split(lower[own], upper[own])
        possible = np.maximum(on * split.under, -on * split.over)
        actual = np.maximum(on * (activation.value(point.z[own]) - point.e[own]), 0)
        # The small terms order those that cost nothing just now.
        score = np.sqrt(possible * (actual + 1e-3 * possible)) + 1e-9 * (split.under + split.over)
        is_open = activation.is_open(lower[own], upper[own])
        scores[own], points[own] = np.where(is_open, np.fmax(score, 0), -1), split.point
        gains[own] = possible * is_open
    reached = np.sort(gains, axis=0)[::-1].cumsum(axis=0)
    needs = np.minimum((reached < -branches.estimate).sum(axis=0), (scores >= 0).sum(axis=0) // 2)
    best, each = np.empty((_CANDIDATES, scores.shape[1]), int), np.arange(scores.shape[1])
    for row in best:
        highest = scores.argmax(axis=0)
        row[:], scores[highest, each] = np.where(scores[highest, each] < 0, -1, highest), -1
    best = np.where(best < 0, best[0], best)
    return branches._replace(candidates=best, points=points[best, each], needs=needs)


def look_ahead(
    parents: Branches, goal: float, bound: Callable[[Branches], np.ndarray]
) -> np.ndarray:
    """The candidate whose two sides gain most by a quick `bound` (De Palma et al., 2104.06718)."""
    count, lack, gains = len(parents.rival), np.maximum(goal - parents.estimate, 1e-9), []
    for place in range(len(parents.candidates)):
        gain = bound(parents.split(np.full(count, place))).reshape(2, count) - parents.estimate
        gains.append(np.clip(gain / lack + _LEAST_GAIN, 1e-3, _MOST_GAIN).prod(axis=0))
    return np.argmax(gains, axis=0)


def feature(
    weights: Weights, branches: Branches, on_input: np.ndarray, on_neurons: np.ndarray
) -> Branches:
    """The one that does most to widen the lead's range, and those of the neurons that matter."""
    lower, upper, *ends = branches.domain
    is_open = np.vstack([a.is_open(*(end[own] for end in ends)) for own, _, a in weights.blocks])
    effects = weights.sizes.add_transposed(np.abs(on_input), np.abs(on_neurons) * is_open)
    best = (effects * (upper - lower)).argmax(axis=0, keepdims=True)
    start, end = (np.take_along_axis(part, best, axis=0) for part in (lower, upper))
    can_split = is_open.any(axis=0) & (end - start > _NARROWEST)
    return branches._replace(candidates=np.where(can_split, best, -1), points=(start + end) / 2)
