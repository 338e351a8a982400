"""An attack on the folded problem, from the points where branches' bounds are least."""

import numpy as np

from jaxrobust.bounds.matrices import clip, single
from jaxrobust.bounds.problem import Objective
from jaxrobust.bounds.solver import Solver

_STEPS, _FIRST_RATE, _LAST_RATE = 24, 0.5, 0.01
# Slopes are measured across this share of a neuron's interval, which also smooths a kink.
_SPAN = 0.01


def descend(solver: Solver, objective: Objective, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least value that each column reached, and where. The model has yet to confirm it."""
    problem, weights = solver.problem, solver.problem.rough_weights
    solver.pay(t.shape[1], _STEPS // 2)
    on_input, on_neurons, constant = map(single, objective)
    span = single(_SPAN * (problem.whole.upper - problem.whole.lower))
    t = best = single(clip(t, -1, 1))
    least, e, slopes = np.full(t.shape[1], np.inf), *np.zeros((2, *on_neurons.shape), np.float32)
    for rate in np.geomspace(_FIRST_RATE, _LAST_RATE, _STEPS, dtype=np.float32):
        direct = weights.on_input.times(t) + weights.offset
        for own, on_earlier, activation in weights.blocks:
            z = direct[own] + on_earlier.times(e)
            e[own] = activation.value(z)
            rise = activation.value(z + span[own]) - activation.value(z - span[own])
            slopes[own] = rise / (2 * span[own])
        value = constant + (on_input * t).sum(axis=0) + (on_neurons * e).sum(axis=0)
        best, least = np.where(value < least, t, best), np.fmin(value, least)
        pending = on_neurons.copy()
        for own, on_earlier, _ in reversed(weights.blocks):
            pending[own] *= slopes[own]
            on_earlier.add_transposed(pending, pending[own])
        gradient = weights.on_input.add_transposed(on_input.copy(), pending)
        if problem.region.threat.is_box:
            t = clip(t - rate * np.sign(gradient), -1, 1)
        else:
            t = t + rate * (single(problem.region.furthest(-gradient)) - t)
    return least, best
