"""The audit's own attack: runs the rounds that `schedule` plans, with two compiled programs."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust.attacks import Problem, Square
from jaxrobust.attacks.climb import Climbed, Style, climb
from jaxrobust.attacks.pgd import Best
from jaxrobust.auditing.judge import Judge
from jaxrobust.auditing.methods import Finding, Method
from jaxrobust.auditing.schedule import MOST_QUERIES, MOVES, Schedule
from jaxrobust.errors import InputError
from jaxrobust.models import Model
from jaxrobust.models.searchable import has_steps, searchable
from jaxrobust.runtime import Batch, Task, devices
from jaxrobust.runtime.batching import multiplications
from jaxrobust.threats import Units

_SQUARE = Square(MOST_QUERIES)
_STYLES = Style(*np.array([move.style for move in MOVES], np.float32).T)
_FROM_BEST = np.array([move.from_best for move in MOVES])
# A gradient fails a check if it leaves this share of the squared changes unexplained.
_UNEXPLAINED = 0.05


class _Clock(NamedTuple):
    seed: Any
    """The round's own."""
    round: Any
    steps: Any


class Search(Method):
    """The budget is its patience: it stops after that many rounds of trials without a find."""

    name = "search"

    def __init__(self, task: Task, attacked: Task, judge: Judge) -> None:
        """`attacked` is `task`, with whatever shortcut its gradients may take."""
        self._task, self._attacked, self._judge = task, attacked, judge
        cost = multiplications(task.model, task.x)
        self._schedule = schedule = Schedule(_can_move(task), task.classes, task.seed, cost)
        schedule.is_box = task.threat.is_box
        self._has_steps = has_steps(task.model, task.x[np.zeros(2, int)])
        if self._has_steps:
            schedule.may_check = False
            self.notes += (
                "The model rounds or stops gradients, so attacks took them straight through.",
            )
        try:
            task.threat.variant("Square", linf=None, l2=None, l1=None)
        except InputError as error:
            schedule.may_query = False
            # For these, stages of their own follow.
            if task.threat.name not in ("l0", "patch"):
                self.notes += (f"Only PGD attacked, so the upper end may be loose: {error}.",)
        self._known, self._now = schedule.known, schedule.now
        self._best, self.zero_gradient = task.x.copy(), np.zeros(len(task.x), bool)
        self.memory = vars(self._known) | vars(self._now)
        self.memory |= {"best": self._best, "zero_gradient": self.zero_gradient}

    @property
    def false_gradient(self) -> np.ndarray:
        return self._schedule.has_false_gradient & ~self.zero_gradient

    def safety(self, rows: np.ndarray) -> np.ndarray:
        """How many times what the search removed is left of each example's lead."""
        return self._known.shortfall(rows).min(axis=1)

    def warm_up(self) -> None:
        batch = self._task.batch(np.zeros(self._judge.size, int))
        self._query(_Clock(np.uint32(0), np.int32(0), np.int32(0)), self._attacked.model, batch)

    def work(self, rows: np.ndarray, budget: int) -> Iterator[Finding]:
        schedule = self._schedule
        schedule.patience = budget
        while schedule.stage != "end":
            done = schedule.share_done(np.flatnonzero(rows))
            if len(pending := np.flatnonzero(self._now.pending)):
                yield from self._round(pending, done)
            begin = partial(schedule.begin, *schedule.next_round(np.flatnonzero(rows)))
            yield Finding(pending[:0], remember=begin, done=done)

    def _round(self, rows: np.ndarray, done: float) -> Iterator[Finding]:
        now, stage = self._now, self._schedule.stage
        seeds = np.random.SeedSequence([self._task.seed, int(now.stage), int(now.round)])
        clock = _Clock(seeds.generate_state(1)[0], np.int32(now.round), np.int32(now.steps))
        by_queries = stage in ("probe", "query")
        name = "Square" if by_queries else "Targeted PGD" if stage in ("screen", "try") else "PGD"
        trial = partial(self._query if by_queries else self._climb, clock)
        for part, found in self._attacked.each(trial, rows, self._judge.size, "", False):
            best = found if by_queries else found.best
            broken, x_adv = best.success.copy(), best.x.copy()
            if broken.any():
                broken[best.success], x_adv[best.success] = self._judge(part[broken], x_adv[broken])
            remember = partial(self._remember, part, found, broken)
            yield Finding(part, name, broken, x_adv, by_queries, remember=remember, done=done)

    def _remember(self, rows: np.ndarray, found: Any, broken: np.ndarray) -> None:
        best = found if isinstance(found, Best) else found.best
        is_better = -best.value < self._known.best_lead[rows]
        lead = np.where(is_better, -best.value, self._known.best_lead[rows])
        self._best[rows[is_better]] = best.x[is_better]
        if isinstance(found, Best):
            self._known.credit_queries(rows, lead, int(self._now.round) + 1)
        else:
            self._learn_from_gradients(rows, found)
        self._schedule.finish(rows, lead, broken)

    def _learn_from_gradients(self, rows: np.ndarray, found: Any) -> None:
        known, now = self._known, self._now
        known.is_flat[rows] &= found.flat
        match self._schedule.stage:
            case "measure":
                self.zero_gradient[rows] = found.flat
                return
            case "spread":
                known.choose_rivals(rows, self._task.y[rows], found.first_leads, found.leads)
            case "try":
                known.credit(rows, now.slot[rows], now.move[rows], found.leads)
            case "check":
                known.failed_checks[rows] += found.unexplained > _UNEXPLAINED * found.change
        known.see(rows, found.leads)

    def _climb(self, clock: _Clock, model: Model, batch: Batch) -> Climbed:
        rows = batch.index
        move, slot = self._now.move[rows], self._now.slot[rows]
        rival = np.where(slot < 0, slot, self._known.rivals[rows, slot.clip(0)])
        start = batch.x.copy()
        start[_FROM_BEST[move]] = self._best[rows[_FROM_BEST[move]]]
        if self._has_steps and self._schedule.stage == "measure":
            # The sign of masking is about the gradient that the model's other users get.
            model = searchable(self._task.model, straight_through=False)
        style = Style(*(values[move] for values in _STYLES))
        return _climb_batch((model, clock), (batch, start, rival, style))

    def _query(self, clock: _Clock, model: Model, batch: Batch) -> Best:
        rows = batch.index
        return _query_batch((model, clock), (batch, self._best[rows], self._known.best_lead[rows]))


def _can_move(task: Task) -> np.ndarray:
    eps = task.threat.aligned(task.x.shape).eps
    by_row = eps.reshape(len(eps) if eps.ndim else 1, -1).any(axis=1)
    return np.broadcast_to(by_row, len(task.x))


def _problem(model: Model, clock: _Clock, batch: Batch) -> tuple[Problem, Units]:
    # Folding these two into a key would compile the generator twice more.
    words = jnp.stack(jnp.broadcast_arrays(clock.seed, jnp.uint32(batch.index)), axis=1)
    keys = jax.random.wrap_key_data(words, impl="threefry2x32")
    return Problem(searchable(model), batch.x, batch.y, None, batch.threat, keys).evened()


@devices.split_rows
def _climb_batch(common: tuple[Model, _Clock], rows: tuple[Batch, Array, Array, Style]) -> Climbed:
    (model, clock), (batch, start, rival, style) = common, rows
    with jax.default_matmul_precision("highest"):
        problem, units = _problem(model, clock, batch)
        end = climb(problem, units.even(start), rival, style, clock.steps)
    return end._replace(best=end.best._replace(x=units.actual(end.best.x)))


@devices.split_rows
def _query_batch(common: tuple[Model, _Clock], rows: tuple[Batch, Array, Array]) -> Best:
    (model, clock), (batch, start, lead) = common, rows
    with jax.default_matmul_precision("highest"):
        problem, units = _problem(model, clock, batch)
        steps = clock.round * clock.steps, (clock.round + 1) * clock.steps
        best = Best(units.even(start), -lead, jnp.zeros(len(lead), bool))
        end, _ = _SQUARE.improve(problem, best, *steps)
    return end._replace(x=units.actual(end.x))
