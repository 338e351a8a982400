"""What to divide next. A poor choice costs only time."""

import numpy as np

from jaxrobust.bounds.ascent import Point
from jaxrobust.bounds.branches import Branches
from jaxrobust.bounds.matrices import single
from jaxrobust.bounds.problem import Weights

# A feature is not halved past this share of its range.
_NARROWEST = 2.0**-16


def neuron(weights: Weights, branches: Branches, point: Point, on_neurons: np.ndarray) -> Branches:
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
    best = scores.argmax(axis=0), np.arange(scores.shape[1])
    choice = np.where(scores[best] < 0, -1, best[0])
    return branches._replace(choice=choice, point=points[best], needs=needs)


def feature(
    weights: Weights, branches: Branches, on_input: np.ndarray, on_neurons: np.ndarray
) -> Branches:
    """The one that does most to widen the lead's range, and those of the neurons that matter."""
    lower, upper, *ends = branches.domain
    is_open = np.vstack([a.is_open(*(end[own] for end in ends)) for own, _, a in weights.blocks])
    effects = weights.sizes.add_transposed(np.abs(on_input), np.abs(on_neurons) * is_open)
    best = (effects * (upper - lower)).argmax(axis=0), np.arange(lower.shape[1])
    can_split = is_open.any(axis=0) & (upper[best] - lower[best] > _NARROWEST)
    choice = np.where(can_split, best[0], -1)
    return branches._replace(choice=choice, point=(lower[best] + upper[best]) / 2)
