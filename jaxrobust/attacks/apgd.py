"""Auto-PGD (Croce and Hein, arXiv:2003.01690; for L1, arXiv:2103.01208)."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import geometry, losses
from jaxrobust.arrays import flat_rows, fold_keys, per_row, where_rows
from jaxrobust.attacks.base import Attack, Objective, Problem, value_and_gradient
from jaxrobust.attacks.pgd import Best
from jaxrobust.attacks.staged import Stage, StagedAttack, likely_rival
from jaxrobust.errors import check_choice, check_count
from jaxrobust.threats import Threat


@dataclass(frozen=True)
class APGD(StagedAttack):
    """PGD that sets each example's step size from its own progress. It stops at success.

    Args:
        steps: Gradient steps per run.
        loss: Cross-entropy, or the difference of logits ratio.
        restarts: Runs, each from a new random start.
        targets: Untargeted, aim at this many likely classes in turn. APGD-T is
            `APGD(loss="dlr", targets=9)`.
    """

    steps: int = 100
    _: KW_ONLY
    loss: Literal["ce", "dlr"] = "ce"
    restarts: int = 1
    targets: int = 0

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("restarts", self.restarts)
        check_count("targets", self.targets, 0)
        check_choice("loss", self.loss, ("ce", "dlr"))

    def stages(self, threat: Threat, classes: int, *, targeted: bool) -> list[Stage]:
        targets = 0 if targeted else min(self.targets, classes - 1)
        name = "APGD-T" if targets else f"APGD-{self.loss.upper()}"
        return [Stage(name, _Run(self.steps, self.loss, targets), self.restarts * max(targets, 1))]


@dataclass(frozen=True)
class _Run(Attack):
    steps: int
    loss: str
    targets: int

    def search(self, problem: Problem) -> tuple[Array, Array]:
        x, threat = problem.x, problem.threat
        # Losses get streams of their own, so that in an ensemble they do not share their starts.
        keys = fold_keys(problem.keys, 2 * problem.run + (self.loss == "dlr"))
        draw = jax.random.uniform if threat.order == math.inf else jax.random.normal
        noise = jax.vmap(lambda key: draw(key, x.shape[1:], jnp.float32))(keys)
        if threat.order == 1:
            end = _sparse_ascent(self._objective(problem), x + noise, x, threat, self.steps)
        else:
            noise = threat.unit(2 * noise - 1 if threat.order == math.inf else noise)
            start = threat.project(x + per_row(threat.eps, x) * noise, x)
            end = _ascent(self._objective(problem), start, x, threat, self.steps)
        return end.found.x, end.queries

    def _objective(self, problem: Problem) -> Objective:
        aim = likely_rival(problem, self.targets) if self.targets else problem.target

        def evaluate(x_adv: Array) -> tuple[Array, Array]:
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

        return evaluate


class _Point(NamedTuple):
    x: Array
    value: Array
    gradient: Array


class _Search(NamedTuple):
    at: _Point
    highest: _Point
    found: Best
    queries: Array

    @classmethod
    def before(cls, x: Array) -> "_Search":
        """With a zero gradient the first step stays put, and so evaluates the start."""
        point = _Point(x, Best.none(x).value, jnp.zeros_like(x))
        return cls(point, point, Best.none(x), jnp.zeros(len(x), jnp.int32))

    def visit(self, objective: Objective, x: Array) -> "_Search":
        value, success, gradient = value_and_gradient(objective, x)
        at, done = _Point(x, value, gradient), self.found.success
        highest = where_rows(value > self.highest.value, at, self.highest)
        found = where_rows(done, self.found, self.found.update(x, value, success))
        return _Search(at, highest, found, self.queries + ~done)

    def back_to_highest(self, rows: Array) -> "_Search":
        return self._replace(at=where_rows(rows, self.highest, self.at))


def _iterate(
    step: Callable[..., tuple], state: tuple, steps: Array | int, stop: Array | bool
) -> _Search:
    """Evaluate the start and take `steps` steps; with `stop`, end once every row has succeeded."""
    _, (search, *_) = lax.while_loop(
        lambda s: (s[0] <= steps) & ~(stop & s[1][0].found.success.all()),
        lambda s: (s[0] + 1, step(s[0], *s[1])),
        (jnp.int32(0), state),
    )
    return search


def _checkpoints(steps: int) -> np.ndarray:
    """At each step that ends a stretch, that stretch's length; 0 at the others."""
    lengths, length, end = np.zeros(steps + 1, np.int32), max(int(0.22 * steps), 1), 0
    while (end := end + length) <= steps:
        lengths[end] = length
        length = max(length - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
    return lengths


def _ascent(objective: Objective, start: Array, x: Array, threat: Threat, steps: int) -> _Search:
    """Steps with momentum. A stretch with too few rises halves the step and returns to the best."""

    def step(
        index: Array, search: _Search, previous: Array, size: Array, rises: Array, stale_at: Array
    ) -> tuple:
        at = search.at
        heading = jnp.sign(at.gradient) if threat.order == math.inf else threat.unit(at.gradient)
        ahead = threat.project(at.x + per_row(size, x) * heading, x)
        momentum = jnp.where(index > 1, 0.25, 0.0)
        search = search.visit(
            objective, threat.project(ahead + momentum * (2 * at.x - previous - ahead), x)
        )
        rises += (search.at.value > at.value) & (index > 0)
        stretch = jnp.asarray(_checkpoints(steps))[index]
        halve = (stretch > 0) & ((rises <= 0.75 * stretch) | (search.highest.value <= stale_at))
        stale_at = jnp.where(
            stretch > 0, jnp.where(halve, -jnp.inf, search.highest.value), stale_at
        )
        size, rises = jnp.where(halve, size / 2, size), jnp.where(stretch > 0, 0, rises)
        return search.back_to_highest(halve), at.x, size, rises, stale_at

    search = _Search.before(start)
    size = jnp.broadcast_to(2 * threat.eps, len(x))
    return _iterate(step, (search, start, size, search.queries, search.at.value), steps, True)


def _sparse_ascent(
    objective: Objective, start: Array, x: Array, threat: Threat, steps: int
) -> _Search:
    """L1: sign steps on the largest gradients, in balls of 3, 2 and then 1 times eps."""
    wide_steps = math.ceil(0.3 * steps) if steps >= 10 else 0

    def support(point: Array) -> Array:
        return jnp.maximum(jnp.count_nonzero(flat_rows(point - x), axis=1), 1).astype(jnp.float32)

    def phase(number: Array, earlier: _Search) -> _Search:
        ball = threat.with_eps(jnp.broadcast_to(threat.eps * (3 - number), len(x)))
        length = jnp.where(number == 2, steps - 2 * wide_steps, wide_steps)

        def step(index: Array, search: _Search, size: Array, width: Array) -> tuple:
            gains = flat_rows(jnp.abs(search.at.gradient))
            chosen = jax.vmap(geometry.spend_l1)(gains, jnp.ones_like(gains), jnp.ceil(width / 1.5))
            heading = ball.unit(chosen.reshape(x.shape) * jnp.sign(search.at.gradient))
            search = search.visit(
                objective, ball.project(search.at.x + per_row(size, x) * heading, x)
            )
            due = (index % jnp.maximum(length // 25, 1) == 0) & (index > 0)
            sparser = support(search.highest.x) < 0.95 * width
            next_size = jnp.where(sparser, ball.eps, jnp.maximum(size / 1.5, ball.eps / 10))
            size, width = (
                jnp.where(due, next_size, size),
                jnp.where(due, support(search.highest.x), width),
            )
            return search.back_to_highest(due & sparser), size, width

        first = ball.project(earlier.highest.x, x)
        search = _iterate(
            step, (_Search.before(first), ball.eps, support(first)), length, number == 2
        )
        return search._replace(
            queries=earlier.queries + jnp.where(number == 2, search.queries, length + 1)
        )

    return lax.fori_loop(0, 3, phase, _Search.before(start))
