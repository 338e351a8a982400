"""A branch in which every ReLU is settled is a linear program, which HiGHS solves exactly.

A few of a ball's points stand in for it, and the one that would help most is added until none does
(Dantzig and Wolfe's column generation).
"""

import time
from typing import Any

import numpy as np
from scipy import optimize, sparse

from jaxrobust.bounds.activations import Relu
from jaxrobust.bounds.check import Multipliers
from jaxrobust.bounds.problem import Domain, Objective, Problem
from jaxrobust.bounds.solver import Solver

# What one solve costs, in passes of the search.
_PASSES = 10
_MOST_POINTS = 100
# A row may be broken at this price, as a multiple of the objective's range over the row's own. An
# empty branch then has large multipliers, which prove it so.
_PENALTY = 1e3


def can_solve(problem: Problem) -> bool:
    return all(isinstance(block.activation, Relu) for block in problem.blocks)


def solve(
    solver: Solver, domain: Domain, objective: Objective, goal: float
) -> tuple[float, np.ndarray]:
    """For one column: a proved bound, and the place in the box where the objective is least."""
    region, program = solver.problem.region, _Program(solver.problem, domain, objective)
    points = None if region.threat.is_box else region.furthest(-objective.on_input)
    bound, t = -np.inf, 0 * objective.on_input
    for _ in range(_MOST_POINTS):
        solver.pay(solver.width, _PASSES)
        if not (found := program.solved(points, solver.allowance.deadline - time.monotonic())):
            break
        on_rows, t = found
        checked = solver.check(domain, objective, Multipliers(on_rows))
        if (bound := max(bound, checked.bound[0])) > goal or points is None:
            break
        best = region.furthest(-checked.on_input)
        if (checked.on_input * (t - best)).sum() <= 1e-6 * np.abs(checked.on_input).sum():
            break
        points = np.hstack([points, best])
    return bound, t


class _Program:
    """Besides t, its variables are z, each row's noise, and how far a row is broken either way."""

    def __init__(self, problem: Problem, domain: Domain, objective: Objective) -> None:
        weights, count, self._box = problem.weights, problem.neurons, np.hstack(domain[:2])
        slopes = ((domain.lower >= 0) - problem.column(lambda block: block.activation.slope))[:, 0]
        middle = problem.column(lambda block: block.activation.middle)[:, 0]
        on_earlier = [sparse.csr_array(b.rows.on_earlier, copy=True) for b in problem.blocks]
        for matrix in on_earlier:
            matrix.resize((matrix.shape[0], count))
        on_neurons, each = sparse.vstack(on_earlier), sparse.eye_array(count)
        self._on_input = sparse.vstack([sparse.csr_array(b.rows.on_input) for b in problem.blocks])
        self._rest = sparse.hstack(
            [on_neurons @ sparse.diags_array(slopes) - each, each, each, -each]
        )
        self._totals = on_neurons @ middle - weights.offset[:, 0]

        self._input_costs, on_values = objective.on_input[:, 0], objective.on_neurons[:, 0]
        span = np.abs(self._input_costs).sum() + np.abs(on_values) @ middle
        penalty = (
            _PENALTY * span / (weights.reach + weights.slack + 1e-30)[:, 0].clip(min=1e-6 * span)
        )
        self._costs = np.concatenate([on_values * slopes, 0 * penalty, penalty, penalty])
        noise, unlimited = weights.noise * [-1, 1], np.tile([0, np.inf], (2 * count, 1))
        self._limits = np.vstack([np.hstack(domain[2:]), noise, unlimited])

    def solved(
        self, points: np.ndarray | None, seconds: float
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The rows' multipliers and t, which is in the box or else is a mean of the `points`."""
        blocks: list[Any] = [[self._on_input, self._rest]]
        costs, limits, totals = self._input_costs, self._box, self._totals
        if points is not None:
            count = points.shape[1]
            blocks = [[self._on_input @ points, self._rest], [np.ones((1, count)), None]]
            costs, limits, totals = costs @ points, np.tile([0, 1], (count, 1)), np.r_[totals, 1]
        found = optimize.linprog(
            np.r_[costs, self._costs],
            A_eq=sparse.block_array(blocks),
            b_eq=totals,
            bounds=np.vstack([limits, self._limits]),
            options={"time_limit": max(seconds, 0.0)},
        )
        if not found.success:
            return None
        on_rows, first = (
            -found.eqlin.marginals[: len(self._totals), None],
            found.x[: len(costs), None],
        )
        return on_rows, first if points is None else points @ first
