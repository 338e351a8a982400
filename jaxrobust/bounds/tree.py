"""Branch and bound: divide the threat until a checked bound closes every part of it.

A branch closes once the label's lead over its rival is proved to be above the goal there, or once
it is proved empty.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxrobust.bounds import ascent, choosing, leaves, tightening
from jaxrobust.bounds.ascent import Found, Point, Schedule
from jaxrobust.bounds.branches import Branches, joined
from jaxrobust.bounds.descent import descend
from jaxrobust.bounds.problem import Domain, Objective, Rows
from jaxrobust.bounds.solver import INNER, Solver, columns, domain_columns

_ROOT, _UNSPLITTABLE = Schedule(8), Schedule(30, 0.15, 0.002)
# A child starts from its parent's multipliers. In a ball they take longer to settle, and with few
# neurons each split moves them far, while steps cost little.
_CHILD, _UNSETTLED_CHILD, _FEW_NEURONS = Schedule(2, 0.08, 0.04), Schedule(12, 0.3, 0.02), 64
# With no more features than this that can move, halving them closes branches soonest.
_FEW_FEATURES, _FEW_FEATURES_IN_BALL = 8, 3
# The attack starts from this many branches, in the first batch and then in one of so many.
_ATTACKED, _ATTACK_EVERY = 8, 12
# A branch may drop its points whose lead exceeds the goal by this share of what the root lacked.
_HEADROOM = 1 / 64
# After a branch that can neither close nor be divided, only the attack can still succeed.
_MOST_TIES = 8
# A tree is uneven, so its deepest branch may have this many times the splits of a full one's.
_UNEVEN = 1.4


class Tree:
    """`floors` has a proved bound for each rival, and is raised in place."""

    def __init__(
        self,
        solver: Solver,
        leads: Rows,
        floors: np.ndarray,
        goal: float,
        confirm: Callable[[np.ndarray], None],
    ) -> None:
        """`confirm` is shown places in the box where the lead may be lost, and raises if it is."""
        self._solver, self._problem, self._leads = solver, solver.problem, leads
        self._floors, self._goal, self._confirm = floors, goal, confirm
        self._ceiling = goal + _HEADROOM * (goal - floors.min())
        self._finished = np.full(len(floors), self._ceiling)
        """For each rival, the least bound among the branches that are no longer open."""
        is_box, moving = self._problem.region.threat.is_box, self._problem.region.radius > 0
        self._by_features = moving.sum() <= (_FEW_FEATURES if is_box else _FEW_FEATURES_IN_BALL)
        self._child = (
            _CHILD if is_box and self._problem.neurons > _FEW_NEURONS else _UNSETTLED_CHILD
        )
        self._open = list[Branches]()
        self._batches = self._ties = self.count = 0

    def search(self, until: float = math.inf) -> None:
        """Until no branch is open, or the allowance has `spent` that much."""
        solver, waiting = self._solver, np.flatnonzero(self._floors <= self._goal)
        for start in range(0, len(waiting), width := solver.width):
            rivals = waiting[start : start + width]
            self._bound(self._roots(rivals), _ROOT, is_root=True)
            if self._open and until == math.inf and not self._by_features:
                if self._is_out_of_reach():
                    return
                self._tighten_roots()
            while self._open:
                if solver.allowance.spent > until or self._ties >= _MOST_TIES:
                    return
                self._expand(self._take(self._solver.width // 2))
            self._floors[rivals] = np.maximum(self._floors[rivals], self._finished[rivals])

    def _roots(self, rivals: np.ndarray) -> Branches:
        whole, splits = self._problem.whole, ascent.no_splits(len(rivals))
        domain = Domain(*(part.repeat(len(rivals), axis=1) for part in whole))
        if not self._by_features:
            domain = domain._replace(input_lower=None, input_upper=None)
        tuning = ascent.first_tuning(self._problem, whole, splits, cuts=True)
        return Branches(rivals, domain, splits, tuning)

    def _is_out_of_reach(self) -> bool:
        """Within a limit on work, which then is better not spent."""
        allowance, each = self._solver.allowance, self._solver.cost(64, self._child.passes) / 64
        depth = math.log2(max((allowance.work - allowance.spent) / each, 2))
        return self._open[0].needs.max() > _UNEVEN * depth

    def _tighten_roots(self) -> None:
        """Unless that would cost more than all the work so far."""
        (roots,), solver = self._open, self._solver
        bounds = 2 * len(roots.rival) * len(self._problem.blocks[-1].lower)
        if solver.cost(bounds, INNER.passes) < solver.allowance.spent:
            leads = self._leads.take(roots.rival)
            tightening.last_block(solver, leads, self._domain(roots), self._ceiling)
            self._bound(self._open.pop(), _ROOT, is_root=True)

    def _domain(self, branches: Branches) -> Domain:
        own, whole = branches.domain, self._problem.whole
        return own if self._by_features else whole._replace(lower=own.lower, upper=own.upper)

    def _objective(self, branches: Branches) -> Objective:
        return self._leads.objective(branches.rival, neurons=self._problem.neurons)

    def _search(self, branches: Branches, schedule: Schedule) -> tuple[Objective, Found]:
        domain, objective = self._domain(branches), self._objective(branches)
        start = branches.splits, branches.tuning
        return objective, self._solver.search(domain, objective, *start, schedule, self._goal)

    def _bound(self, branches: Branches, schedule: Schedule, *, is_root: bool = False) -> None:
        """Close those that can be, and keep the rest."""
        objective, found = self._search(branches, schedule)
        branches = branches._replace(tuning=found.tuning, estimate=found.bound)
        bounds, self.count = np.full(len(found.bound), -np.inf), self.count + len(found.bound)
        chosen = np.flatnonzero((found.bound > self._goal) | is_root | self._by_features)
        if len(chosen):
            domain = domain_columns(self._domain(branches), chosen)
            checked = self._solver.check(domain, *columns((objective, found.multipliers), chosen))
            bounds[chosen] = checked.bound
            if self._by_features:
                branches = branches._replace(
                    domain=tightening.shrunk_box(domain, checked, self._ceiling)
                )
        if is_root:
            np.maximum.at(self._floors, branches.rival, np.minimum(bounds, self._ceiling))
        is_open = bounds <= self._goal
        np.minimum.at(self._finished, branches.rival[~is_open], bounds[~is_open])
        if is_open.any():
            self._keep(*columns((branches, objective, found.point, found.on_neurons), is_open))

    def _keep(
        self, branches: Branches, objective: Objective, point: Point, on_neurons: np.ndarray
    ) -> None:
        if self._batches % _ATTACK_EVERY == 0:
            lowest = np.argsort(branches.estimate)[:_ATTACKED]
            least, t = descend(self._solver, *columns((objective, point.t), lowest))
            if least.min() <= self._goal:
                self._confirm(t[:, [least.argmin()]])
        self._batches, weights = self._batches + 1, self._problem.rough_weights
        if self._by_features:
            self._open.append(choosing.feature(weights, branches, objective.on_input, on_neurons))
        else:
            self._open.append(choosing.neuron(weights, branches, point, on_neurons))
        each = self._open[-1].nbytes / len(branches.rival)
        self._solver.allowance.hold(branches=each * sum(len(part.rival) for part in self._open))

    def _take(self, count: int) -> Branches:
        """The deepest, so that few are ever open."""
        taken = [self._open.pop()]
        while self._open and sum(len(part.rival) for part in taken) < count:
            taken.insert(0, self._open.pop())
        branches = joined(taken)
        if len(branches.rival) > count:
            self._open.append(columns(branches, np.arange(len(branches.rival) - count)))
        return columns(branches, slice(-count, None))

    def _expand(self, parents: Branches) -> None:
        is_whole = parents.choice < 0
        for place in np.flatnonzero(is_whole):
            self._finish(columns(parents, [place]))
        if is_whole.all():
            return
        parents = columns(parents, ~is_whole) if is_whole.any() else parents
        if self._by_features:
            children = parents.halved()
            children = columns(children, ~tightening.every_block(self._solver, children.domain))
        else:
            children = parents.split()
        if len(children.rival):
            self._bound(children, self._child)

    def _finish(self, branch: Branches) -> None:
        """With nothing left to divide it only needs solving. If it stays open, it is a near tie."""
        objective, domain = self._objective(branch), self._domain(branch)
        if leaves.can_solve(self._problem):
            bound, t = leaves.solve(self._solver, domain, objective, self._goal)
        else:
            found = self._search(branch, _UNSPLITTABLE)[1]
            (bound,), t = (
                self._solver.check(domain, objective, found.multipliers).bound,
                found.point.t,
            )
        np.minimum.at(self._finished, branch.rival, bound)
        if bound <= self._goal:
            self._confirm(t)
            self._ties += 1
