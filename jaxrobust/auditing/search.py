"""The audit's own attack: runs the rounds that `schedule` plans, with two compiled programs."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust.attacks import Problem, Square
from jaxrobust.attacks.climb import ANY_RIVAL, Climbed, Style, climb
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
        self._has_steps = has_steps(task.model, task.x[np.zeros(2, int)])
        if self._has_steps:
            self.notes += (
                "The model rounds or stops gradients, so attacks took them straight through.",
            )
        may_query = _can_move(task)
        try:
            task.threat.variant("Square", linf=None, l2=None, l1=None)
        except InputError as error:
            may_query[:] = False
            self.notes += (f"Only PGD attacked, so the upper end may be loose: {error}.",)
        cost = multiplications(task.model, task.x)
        self._schedule = Schedule(task.y, task.classes, task.seed, may_query, cost)
        self._known, self._best = self._schedule.known, task.x.copy()
        self.zero_gradient = np.zeros(len(task.x), bool)
        self.memory = vars(self._known) | {"best": self._best, "zero_gradient": self.zero_gradient}

    def safety(self, rows: np.ndarray) -> np.ndarray:
        """How many times what the search removed is left of each example's lead."""
        return self._known.shortfall(rows).min(axis=1)

    def warm_up(self) -> None:
        batch = self._task.batch(np.zeros(self._judge.size, int))
        self._query(_Clock(np.uint32(0), np.int32(0), np.int32(0)), self._attacked.model, batch)

    def work(self, rows: np.ndarray, budget: int) -> Iterator[Finding]:
        schedule, nobody = self._schedule, np.zeros(0, int)
        done = schedule.share_done(rows.sum(), budget)
        while True:
            if len(pending := np.flatnonzero(self._known.pending)):
                yield from self._round(pending, done)
            if (planned := schedule.next_round(np.flatnonzero(rows), budget)) is None:
                return
            yield Finding(nobody, remember=partial(schedule.begin, *planned), done=done)
            done = schedule.share_done(rows.sum(), budget)

    def _round(self, rows: np.ndarray, done: float) -> Iterator[Finding]:
        known, stage = self._known, self._schedule.stage
        (seed,) = np.random.SeedSequence(
            [self._task.seed, int(known.stage), int(known.round)]
        ).generate_state(1)
        clock = _Clock(seed, np.int32(known.round), np.int32(known.steps))
        by_queries = stage in ("probe", "query")
        name = "Square" if by_queries else "PGD" if stage == "open" else "Targeted PGD"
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
            self._schedule.learn_from_queries(rows, lead)
        else:
            self._schedule.learn_from_gradients(rows, found.leads, found.flat)
            if self._schedule.stage == "measure":
                self.zero_gradient[rows] = found.flat
        self._schedule.finish(rows, lead, broken)

    def _climb(self, clock: _Clock, model: Model, batch: Batch) -> Climbed:
        known, rows = self._known, batch.index
        move, slot = known.move[rows], known.slot[rows]
        rival = np.where(slot == ANY_RIVAL, slot, known.rivals[rows, slot])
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
    return np.broadcast_to(
        eps.reshape(len(eps) if eps.ndim else 1, -1).any(axis=1), len(task.x)
    ).copy()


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
