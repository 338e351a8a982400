"""Auto-PGD (Croce and Hein, arXiv:2003.01690; for L1, arXiv:2103.01208)."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import Attack, Problem, Scorer, value_and_gradient
from jaxrobust.attacks.pgd import Best
from jaxrobust.attacks.staged import Stage, StagedAttack, likely_rival
from jaxrobust.core.rows import flat_rows, fold_keys, per_row, where_rows
from jaxrobust.core.shapes import Counts, Inputs
from jaxrobust.errors import check_choice, check_count, check_counts
from jaxrobust.threats import Threat, geometry

# The first stretch between checkpoints, how much each is shorter than the last, and the shortest,
# as shares of the run. Long stretches with large steps explore, and short ones refine.
_FIRST_STRETCH, _STRETCH_DECREASE, _SHORTEST_STRETCH = 0.22, 0.03, 0.06
# The paper's rho: with no more than this share of rises in a stretch, the step overshoots.
_RISES_WANTED = 0.75
# The paper's 1 - alpha: the weight of the previous move.
_MOMENTUM = 0.25

# L1 searches balls of 3, 2 and 1 times eps, since wider ones find features that the last would not.
_BALLS, _WIDE_BALL_SHARE, _FEWEST_STEPS_FOR_WIDE_BALLS = 3, 0.3, 10
_CHECKPOINTS_PER_BALL = 25
# A step changes this many times fewer features than the best point has changed.
_THINNING = 1.5
# If the best point keeps under this share of its features it is still moving, so steps stay long.
_STILL_SPARSIFYING = 0.95
# Otherwise the step shrinks by this factor, until it is this many times shorter than eps.
_STEP_DECAY, _MOST_DECAY = 1.5, 10


@dataclass(frozen=True)
class APGD(StagedAttack):
    """PGD that sets each example's step size from its own progress. It stops at success.

    The step starts at 2 eps. It is halved at each checkpoint that ends a stretch in which the loss
    seldom rose (Croce and Hein, arXiv:2003.01690; for L1, arXiv:2103.01208).

    Args:
        steps: Gradient steps per run.
        loss: Cross-entropy, or the difference of logits ratio.
        restarts: Runs, each from a new random start.
        targets: Untargeted, aim at this many likely classes in turn. APGD-T is
            `APGD(loss="dlr", targets=9)`.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> attack = jrb.attacks.APGD()
        >>> jrb.run_attack(model, [[0.55], [0.9]], [1, 1], jrb.Linf(0.1), attack).success
        array([ True, False])
    """

    steps: int = 100
    _: KW_ONLY
    loss: Literal["ce", "dlr"] = "ce"
    restarts: int = 1
    targets: int = 0

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, restarts=self.restarts)
        check_count("targets", self.targets, 0)
        check_choice("loss", self.loss, ("ce", "dlr"))

    def stages(self, threat: Threat, classes: int, *, targeted: bool) -> list[Stage]:
        targets = 0 if targeted else min(self.targets, classes - 1)
        name = "APGD-T" if targets else f"APGD-{self.loss.upper()}"
        return [Stage(name, _Run(self.steps, self.loss, targets), self.restarts * max(targets, 1))]


@dataclass(frozen=True)
class _Run(Attack):
    """One start, towards one class."""

    steps: int
    loss: str
    targets: int

    def search(self, problem: Problem) -> tuple[Inputs, Counts]:
        # Losses get streams of their own, so that in an ensemble they do not share their starts.
        keys = fold_keys(problem.keys, 2 * problem.run + (self.loss == "dlr"))
        x, threat = problem.x, problem.threat
        form: Any = threat.variant("APGD", linf=MomentumAscent, l2=MomentumAscent, l1=SparseAscent)
        end = form(self._scorer(problem), x, threat, self.steps).search(threat.noise(keys, x))
        return end.found.x, end.queries

    def _scorer(self, problem: Problem) -> Scorer:
        aim = problem.target
        if self.targets:
            aim = likely_rival(problem, self.targets, problem.run)

        def score(x_adv: Array) -> tuple[Array, Array]:
            logits = problem.model(x_adv)
            if aim is None:
                value = (losses.dlr if self.loss == "dlr" else losses.log_odds)(logits, problem.y)
            elif self.loss == "ce":
                value = -losses.log_odds(logits, aim)
            else:
                # A target of the user's has to beat every class, and not only the label.
                leader = losses.split_logits(logits, aim)[1].argmax(axis=1)
                value = losses.targeted_dlr(logits, problem.y if self.targets else leader, aim)
            return value, problem.achieved(logits)

        return score


class _Point(NamedTuple):
    x: Array
    value: Array
    gradient: Array


class _Trail(NamedTuple):
    """What both forms of the ascent remember of the points that they have visited."""

    visits: Array
    at: _Point
    highest: _Point
    found: Best
    queries: Array

    @classmethod
    def before(cls, x: Array) -> "_Trail":
        """With a zero gradient the first step stays put, and so evaluates the start."""
        point = _Point(x, Best.none(x).value, jnp.zeros_like(x))
        return cls(jnp.int32(0), point, point, Best.none(x), jnp.zeros(len(x), jnp.int32))

    def visit(self, score: Scorer, x: Array) -> "_Trail":
        value, success, gradient = value_and_gradient(score, x)
        at, done = _Point(x, value, gradient), self.found.success
        highest = where_rows(value > self.highest.value, at, self.highest)
        found = where_rows(done, self.found, self.found.update(x, value, success))
        return _Trail(self.visits + 1, at, highest, found, self.queries + ~done)

    def back_to_highest(self, rows: Array) -> "_Trail":
        return self._replace(at=where_rows(rows, self.highest, self.at))


@dataclass(frozen=True)
class _Ascent:
    score: Scorer
    x: Array
    threat: Threat
    steps: Any


def _climb(ascent: Any, start: Array, stop: Array | bool) -> _Trail:
    """Evaluate the start and take every step; with `stop`, end once every row has succeeded."""

    def unfinished(state: MomentumState | SparseState) -> Array:
        return (state.trail.visits <= ascent.steps) & ~(stop & state.trail.found.success.all())

    return lax.while_loop(unfinished, ascent.step, ascent.init(start)).trail


def checkpoints(steps: int) -> np.ndarray:
    """At each step that ends a stretch, that stretch's length; 0 at the others."""
    shares = _FIRST_STRETCH, _STRETCH_DECREASE, _SHORTEST_STRETCH
    length, decrease, shortest = (max(int(share * steps), 1) for share in shares)
    lengths, end = np.zeros(steps + 1, np.int32), 0
    while (end := end + length) <= steps:
        lengths[end], length = length, max(length - decrease, shortest)
    return lengths


class MomentumState(NamedTuple):
    trail: _Trail
    previous: Array
    size: Array
    rises: Array
    """The steps since the last checkpoint that raised the value."""
    to_beat: Array
    """The highest value at the last checkpoint; -inf if the step was halved there."""


class MomentumAscent(_Ascent):
    """Algorithm 1 of the paper. A stretch that stalls halves the step and returns to the best."""

    def search(self, noise: Array) -> _Trail:
        start = self.x + per_row(self.threat.eps, noise) * self.threat.unit(noise)
        return _climb(self, self.threat.project(start, self.x), True)

    def init(self, start: Array) -> MomentumState:
        trail, size = _Trail.before(start), jnp.broadcast_to(2 * self.threat.eps, len(start))
        return MomentumState(trail, start, size, jnp.zeros_like(trail.queries), trail.at.value)

    def step(self, state: MomentumState) -> MomentumState:
        x, threat, at, index = self.x, self.threat, state.trail.at, state.trail.visits
        ahead = threat.project(at.x + per_row(state.size, x) * threat.steepest(at.gradient), x)
        pull = jnp.where(index > 1, _MOMENTUM, 0.0) * (2 * at.x - state.previous - ahead)
        trail = state.trail.visit(self.score, threat.project(ahead + pull, x))
        rises = state.rises + ((trail.at.value > at.value) & (index > 0))

        stretch, highest = jnp.asarray(checkpoints(self.steps))[index], trail.highest.value
        due = stretch > 0
        halve = due & ((rises <= _RISES_WANTED * stretch) | (highest <= state.to_beat))
        to_beat = jnp.where(due, jnp.where(halve, -jnp.inf, highest), state.to_beat)
        size, rises = jnp.where(halve, state.size / 2, state.size), jnp.where(due, 0, rises)
        return MomentumState(trail.back_to_highest(halve), at.x, size, rises, to_beat)


class SparseState(NamedTuple):
    trail: _Trail
    size: Array
    support: Array
    """How many features the best point had changed at the last checkpoint."""


class SparseAscent(_Ascent):
    """The L1 form: sign steps on the features with the largest gradients."""

    def search(self, noise: Array) -> _Trail:
        has_wide_balls = self.steps >= _FEWEST_STEPS_FOR_WIDE_BALLS
        wide_steps = math.ceil(_WIDE_BALL_SHARE * self.steps) * has_wide_balls

        def in_next_ball(number: Array, earlier: _Trail) -> _Trail:
            eps = jnp.broadcast_to(self.threat.eps * (_BALLS - number), len(noise))
            ball, is_last = self.threat.with_eps(eps), number == _BALLS - 1
            steps = jnp.where(is_last, self.steps - (_BALLS - 1) * wide_steps, wide_steps)
            start = ball.project(earlier.highest.x, self.x)
            trail = _climb(replace(self, threat=ball, steps=steps), start, is_last)
            spent = jnp.where(is_last, trail.queries, steps + 1)
            return trail._replace(queries=earlier.queries + spent)

        return lax.fori_loop(0, _BALLS, in_next_ball, _Trail.before(self.x + noise))

    def init(self, start: Array) -> SparseState:
        return SparseState(_Trail.before(start), self.threat.eps, self._support(start))

    def step(self, state: SparseState) -> SparseState:
        x, ball, at, index = self.x, self.threat, state.trail.at, state.trail.visits
        gains, count = flat_rows(jnp.abs(at.gradient)), jnp.ceil(state.support / _THINNING)
        chosen = jax.vmap(geometry.spend_l1)(gains, jnp.ones_like(gains), count).reshape(x.shape)
        moved = at.x + per_row(state.size, x) * ball.unit(chosen * jnp.sign(at.gradient))
        trail = state.trail.visit(self.score, ball.project(moved, x))

        due = (index % jnp.maximum(self.steps // _CHECKPOINTS_PER_BALL, 1) == 0) & (index > 0)
        support = self._support(trail.highest.x)
        sparser = support < _STILL_SPARSIFYING * state.support
        decayed = jnp.maximum(state.size / _STEP_DECAY, ball.eps / _MOST_DECAY)
        size = jnp.where(due, jnp.where(sparser, ball.eps, decayed), state.size)
        support = jnp.where(due, support, state.support)
        return SparseState(trail.back_to_highest(due & sparser), size, support)

    def _support(self, point: Array) -> Array:
        return jnp.float32(jnp.maximum(jnp.count_nonzero(flat_rows(point - self.x), axis=1), 1))
