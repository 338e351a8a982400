"""Bounds on one folded problem: each is searched for, paid for, and checked."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxrobust.bounds import accelerator, ascent
from jaxrobust.bounds.activations import Band
from jaxrobust.bounds.allowance import CALL_WORK, ELEMENT_WORK, THREAT_WORK, Allowance
from jaxrobust.bounds.ascent import Found, Schedule, Splits, Task, Tuning
from jaxrobust.bounds.check import Checked, Multipliers, check
from jaxrobust.bounds.problem import Domain, Objective, Problem, Rows

ONE_PASS, INNER = Schedule(0), Schedule(4)
"""CROWN itself, and enough to optimise an inner neuron's interval."""

# Enough bounds at once for a good matrix product, and few enough to stay in a CPU's cache.
_FEWEST_COLUMNS, _MOST_COLUMNS, _CACHED_VALUES = 64, 256, 2**16
# Array operations in one pass: for each feature, each neuron, each curve and each block.
_FEATURE_STEPS, _NEURON_STEPS, _CURVE_STEPS, _BLOCK_STEPS = 25, 90, 250, 40
# Only an example that has taken this much work is likely to repay compiling for it.
_WORTH_ACCELERATING = 5e10


def columns(tree: Any, chosen: Any) -> Any:
    return jax.tree.map(lambda part: part[..., chosen], tree)


def domain_columns(domain: Domain, chosen: Any) -> Domain:
    """A column that all bounds share stays as it is."""
    return Domain(*(part if part.shape[1] == 1 else part[:, chosen] for part in domain))


@dataclass(frozen=True, eq=False)
class Solver:
    problem: Problem
    allowance: Allowance

    @property
    def width(self) -> int:
        """How many bounds to find at once. It grows when the search moves to an accelerator."""
        if self._can_accelerate:
            return accelerator.WIDTH
        size = self.problem.neurons + len(self.problem.region.middle)
        return int(np.clip(_CACHED_VALUES // size // 16 * 16, _FEWEST_COLUMNS, _MOST_COLUMNS))

    @cached_property
    def before_each_block(self) -> list["Solver"]:
        region, blocks = self.problem.region, self.problem.blocks
        problems = (Problem(region, blocks[:count]).or_idle() for count in range(len(blocks)))
        return [Solver(problem, self.allowance) for problem in problems]

    def search(
        self,
        domain: Domain,
        objective: Objective,
        splits: Splits,
        tuning: Tuning,
        schedule: Schedule,
        goal: float = np.inf,
    ) -> Found:
        self.pay(count := len(objective.constant), schedule.passes)
        rough, region = jax.tree.map(np.float32, (domain, objective)), self.problem.region
        task = Task(self.problem.rough_weights, rough[0], rough[1], splits)
        if self._can_accelerate and count > _FEWEST_COLUMNS:
            return self._accelerated.ascend(task, tuning, schedule, goal)
        furthest = None if region.threat.is_box else region.furthest
        return ascent.ascend(task, tuning, schedule, goal, furthest)

    def check(self, domain: Domain, objective: Objective, found: Multipliers) -> Checked:
        self.pay(len(objective.constant), 1)
        return check(self.problem, domain, objective, found)

    def lowest(
        self,
        rows: Rows,
        chosen: np.ndarray,
        signs: np.ndarray,
        schedule: Schedule,
        domain: Domain | None = None,
        splits: Splits | None = None,
        goal: float = np.inf,
    ) -> np.ndarray:
        """Proved lower bounds on those rows times their signs, each searched for from scratch."""
        problem, bounds = self.problem, np.empty(len(chosen))
        domain, splits = domain or problem.whole, splits or ascent.no_splits(len(chosen))
        for start in range(0, len(chosen), width := self.width):
            own = slice(start, start + width)
            objective = rows.objective(chosen[own], signs[own], problem.neurons)
            where, own_splits = domain_columns(domain, own), columns(splits, own)
            tuning = ascent.first_tuning(problem, where, own_splits, cuts=schedule.rounds > 0)
            found = Multipliers(0 * tuning.under)
            if objective.on_neurons.any() or own_splits.sign.any():
                found = self.search(
                    where, objective, own_splits, tuning, schedule, goal
                ).multipliers
            bounds[own] = self.check(where, objective, found).bound
        return bounds

    def pay(self, bounds: int, passes: int) -> None:
        self.allowance.spend(self.cost(bounds, passes))

    def cost(self, bounds: int, passes: int) -> int:
        calls = CALL_WORK * _BLOCK_STEPS * (len(self.problem.blocks) + 3)
        return passes * (bounds * self._pass_work + calls)

    @cached_property
    def _pass_work(self) -> int:
        problem = self.problem
        curves = sum(len(b.lower) for b in problem.blocks if isinstance(b.activation, Band))
        elements = _NEURON_STEPS * problem.neurons + _CURVE_STEPS * curves
        elements += _FEATURE_STEPS * len(problem.region.middle)
        asking = 0 if problem.region.threat.is_box else THREAT_WORK * len(problem.region.middle)
        return 4 * problem.weights.size + ELEMENT_WORK * elements + asking

    @property
    def _can_accelerate(self) -> bool:
        is_worth_it = self.allowance.spent >= _WORTH_ACCELERATING
        return is_worth_it and self.problem.region.threat.is_box and accelerator.is_present()

    @cached_property
    def _accelerated(self) -> accelerator.Accelerated:
        return accelerator.Accelerated(self.problem.rough_weights, len(self.problem.region.middle))
