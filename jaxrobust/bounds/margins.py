"""Lower bounds on one example's lead over each class, by the cheapest means that prove it."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy import sparse

from jaxrobust.bounds import through_head
from jaxrobust.bounds.allowance import Allowance, Exhausted
from jaxrobust.bounds.ascent import STEPS_PER_ROUND, Schedule
from jaxrobust.bounds.folding import Fold, Refine
from jaxrobust.bounds.layers import Layer
from jaxrobust.bounds.lines import Lines
from jaxrobust.bounds.network import Network
from jaxrobust.bounds.problem import Problem, Rows
from jaxrobust.bounds.region import Region
from jaxrobust.bounds.solver import INNER, ONE_PASS, Solver
from jaxrobust.bounds.through_head import Known
from jaxrobust.bounds.tree import Tree
from jaxrobust.bounds.values import Ends, Unbounded
from jaxrobust.models.heads import Head

Method = Literal["ibp", "crown", "alpha-crown"]

# Branching first tries with the intervals of only such small layers optimised. It goes on for
# this share of the work that the others would take, and then starts again with them all.
_FEW_ROWS, _FIRST_TREE = 128, 0.5
# For a large network's sake, branching also gets this many times the work of the first bounds.
_FOLDS = 8
# The first bounds get this many times branching's work, or a transformer's would take hours.
_FIRST_BOUNDS = 30
# The leads that a head may need, if it is not to round them away.
_GOALS = np.r_[2.0**-100, 2.0 ** np.arange(-24, 12)]


@dataclass(frozen=True)
class Effort:
    """`certify.bounds` describes the first four fields."""

    method: Method = "alpha-crown"
    steps: int = 40
    neurons: int = 1024
    stop_early: bool = True
    work: float = 0
    """What branching may do for one example, in multiplications."""

    @classmethod
    def complete(cls, work: float = math.inf) -> "Effort":
        return cls(steps=12, neurons=sys.maxsize, work=work)


class Refuted(Exception):
    """The model itself is wrong at a point that the threat allows."""


class Attempt:
    """`known` always holds, however `run` ends."""

    def __init__(
        self, network: Network, head: Head, region: Region, y: int, allowance: Allowance
    ) -> None:
        self._network, self._head, self._region = network, head, region
        self._y, self._allowance, count = y, allowance, network.layers[-1].size
        rivals, classes = np.delete(np.arange(count), y), sparse.eye_array(count, format="csr")
        self._leads = classes[:, np.full(count - 1, y)] - classes[:, rivals]
        self._logits = sparse.hstack([classes, -classes], format="csr")
        self._floors, self._ends = np.full(count - 1, -np.inf), np.full(2 * count, -np.inf)
        self._intervals: dict[Layer, Ends] = {}
        self._stop_early, self.branches = True, 0
        self._put_off = 0.0
        """The work of the inner intervals that the latest fold did not optimise."""

    @property
    def known(self) -> Known:
        lower, negated = self._ends.reshape(2, -1)
        return Known(lower, -negated, np.insert(self._floors, self._y, np.inf))

    def run(self, effort: Effort, confirm: Callable[[np.ndarray], None]) -> None:
        """`confirm` is shown inputs that may be adversarial, and raises `Refuted` if one is."""
        final = Schedule(math.ceil(effort.steps / STEPS_PER_ROUND) * (effort.method != "crown"))
        stages: list[Callable[[], object]] = [self._by_intervals]
        if effort.method != "ibp":
            stages.append(partial(self._by_lines, effort.neurons, None, final))
        if effort.work:
            self._allowance.work = _FIRST_BOUNDS * effort.work
            stages.append(partial(self._by_branching, effort, confirm))
        elif effort.method != "ibp":
            crown = partial(self._refine, ONE_PASS, math.inf)
            stages.append(partial(self._by_lines, effort.neurons, crown, final))
        self._stop_early = effort.stop_early
        # Whatever overflows or is no number gives a bound of -inf.
        with np.errstate(all="ignore"), suppress(Exhausted, Refuted):
            for stage in stages:
                with suppress(Unbounded):
                    stage()
                if self._floors.min() > self._goal():
                    break

    def _goal(self) -> float:
        """The least lead that is sure to survive the head."""
        if not self._stop_early:
            return math.inf
        lower, upper, _ = (np.tile(part, (len(_GOALS), 1)) for part in self.known)
        gaps = np.where(np.arange(lower.shape[1]) == self._y, np.inf, _GOALS[:, None])
        labels = np.full(len(_GOALS), self._y)
        holds = through_head.keeps_the_label(self._head, Known(lower, upper, gaps), labels)
        return _GOALS[holds].min(initial=math.inf)

    def _fold(self, neurons: int, refine: Refine | None) -> Lines:
        empty = Lines(self._network, self._region, self._allowance)
        lines = Fold(empty, neurons, refine, self._intervals).run()
        lower, upper = lines.values[self._network.layers[-1]].ends
        np.fmax(self._ends, np.r_[lower, -upper], out=self._ends)
        return lines

    def _by_intervals(self) -> None:
        lines = self._fold(0, None)
        np.fmax(self._floors, lines.by_intervals(self._leads), out=self._floors)
        if through_head.needs_ranges(self._head):
            np.fmax(self._ends, lines.by_intervals(self._logits), out=self._ends)

    def _by_lines(
        self, neurons: int, refine: Refine | None, schedule: Schedule | None
    ) -> tuple[Solver, Rows]:
        """Fold the network, and with a `schedule` optimise the bounds that its rows give."""
        lines = self._fold(neurons, refine)
        solver = Solver(lines.problem.or_idle(), self._allowance)

        def raise_floors(
            weights: Any, floors: np.ndarray, how: Schedule | None, goal: float
        ) -> Rows:
            rows = lines.rows([(1.0, self._network.layers[-1])], weights)
            np.fmax(floors, lines.ends(rows)[0], out=floors)
            if how and len(chosen := np.flatnonzero(floors <= goal)):
                found = solver.lowest(rows, chosen, np.ones(len(chosen)), how, goal=goal)
                floors[chosen] = np.maximum(floors[chosen], found)
            return rows

        if through_head.needs_ranges(self._head):
            raise_floors(self._logits, self._ends, schedule or INNER, math.inf)
        return solver, raise_floors(self._leads, self._floors, schedule, self._goal())

    def _by_branching(self, effort: Effort, confirm: Callable[[np.ndarray], None]) -> None:
        allowance = self._allowance
        allowance.work = effort.work + _FOLDS * allowance.spent
        for most_rows in _FEW_ROWS, math.inf:
            self._put_off = 0.0
            refine = partial(self._refine, INNER, most_rows)
            solver, leads = self._by_lines(effort.neurons, refine, None)
            until = allowance.spent + _FIRST_TREE * self._put_off
            # Starting again is of no use without the allowance to get further.
            is_last = not self._put_off or until + 2 * self._put_off > allowance.work
            goal, lowest = self._goal(), self._floors.min()
            if not -math.inf < lowest <= goal < math.inf:
                return
            tree = Tree(solver, leads, self._floors, goal, lambda t: confirm(self._region.point(t)))
            try:
                tree.search(math.inf if is_last else until)
            finally:
                self.branches += tree.count
            if is_last or self._floors.min() > goal:
                return

    def _refine(self, schedule: Schedule, most_rows: float, problem: Problem, rows: Rows) -> Ends:
        solver, count = Solver(problem, self._allowance), len(rows.offset)
        if count > most_rows:
            self._put_off += solver.cost(2 * count, schedule.passes)
            return np.full(count, -np.inf), np.full(count, np.inf)
        found = solver.lowest(
            rows, np.arange(count).repeat(2), np.tile([1.0, -1.0], count), schedule
        )
        return found[::2], -found[1::2]
