"""The one function that turns a search's multipliers into a proved bound.

Any multipliers at all give a true bound, so the search that finds them need not be trusted. Each
neuron has two constraints, which are added to the objective with those multipliers:

1. Its input z is what its row says, give or take the row's noise.
2. Where t is near some anchor, z is near its value at that anchor. The distance is at most
   sum |weight| * |t - anchor|, and in the box |t - anchor| is at most 1 - anchor * t.

The sum then separates, and its least value is found for each neuron and each feature alone. It is
worked out in float64, whose rounding is part of each row's noise.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxrobust.bounds.activations import Near
from jaxrobust.bounds.matrices import double
from jaxrobust.bounds.problem import Domain, Objective, Problem


class Multipliers(NamedTuple):
    """With a column for each bound."""

    on_rows: Any
    on_distances: Any = None
    anchor: Any = None


class Checked(NamedTuple):
    bound: np.ndarray
    in_box: np.ndarray
    """The bound that the box alone gives."""
    on_input: np.ndarray
    """The objective exceeds `in_box` by these times each feature's distance from its best end."""


def check(problem: Problem, domain: Domain, objective: Objective, found: Multipliers) -> Checked:
    weights, on_rows = problem.weights, double(found.on_rows)
    on_input = weights.on_input.add_transposed(objective.on_input.copy(), on_rows)
    on_neurons = objective.on_neurons.copy()
    total = objective.constant + (weights.offset.T @ on_rows - weights.noise.T @ abs(on_rows))[0]
    near: Any = ()
    if found.anchor is not None:
        price, anchor = abs(double(found.on_distances)), double(found.anchor).clip(-1, 1)
        at_anchor = weights.offset + weights.on_input.times(anchor)
        near = at_anchor - weights.slack, at_anchor + weights.slack, price
        on_input += anchor * weights.sizes.add_transposed(np.zeros_like(on_input), price)
        total -= (weights.reach + weights.noise)[:, 0] @ price
    for own, on_earlier, activation in reversed(weights.blocks):
        on_earlier.add_transposed(on_neurons, on_rows[own])
        ends = domain.lower[own], domain.upper[own]
        nearby = Near(*(part[own] for part in near)) if near else None
        total += activation.least(*ends, on_neurons[own], -on_rows[own], nearby).sum(axis=0)
    corners = on_input * domain.input_lower, on_input * domain.input_upper
    bound = in_box = total + np.minimum(*corners).sum(axis=0)
    if not problem.region.threat.is_box:
        bound = np.fmax(in_box, total + problem.region.least(on_input))
    bound, in_box = (np.where(np.isfinite(value), value, -np.inf) for value in (bound, in_box))
    return Checked(bound, in_box, on_input)
