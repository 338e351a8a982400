"""Gradient ascent on both the places that change and their content."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import Attack, Problem, sparse_threat, value_and_gradient
from jaxrobust.attacks.boundary import against
from jaxrobust.attacks.pgd import Best
from jaxrobust.attacks.staged import Stage, StagedAttack, likely_rival
from jaxrobust.core.rows import per_row, quick_uniform, where_rows
from jaxrobust.core.shapes import Counts, Inputs
from jaxrobust.errors import check_count, check_counts
from jaxrobust.threats import Threat, geometry

# The weights of earlier gradients in the content's heading, and of earlier gains in a score.
_MOMENTUM, _MEMORY = 0.6, 0.85
# The content's step falls between these shares of the box, along a cosine.
_FIRST_STEP, _LAST_STEP = 0.5, 0.1
# The weight at first of a long-tailed random factor in each score, which gives other places a turn.
_JITTER = 2.0
# A place where the units are dead has no gradient until it has changed. So runs take turns to start
# with no other place changed, with all changed in part, and with a tenth changed in full.
_IN_PART, _IN_FULL = np.float32([[0, 1, 0], [0, 0, 0.1]])
_STYLES = len(_IN_PART)
# That fades out over this share of the steps. Only the rest visit allowed points.
_FADING = 0.65


@dataclass(frozen=True)
class SparsePGD(StagedAttack):
    """For `L0` and `Patch`: search the places and their content together. It stops at success.

    As in Zhong et al. (arXiv:2405.05075), every place has a content that follows the gradient,
    whether or not it is in use. The places in use are those whose content has lately promised the
    most. The first step is the worst case of the linearised model.

    Args:
        steps: Gradient steps per run.
        targets: Untargeted, after three runs against any class, aim at this many likely ones.
        restarts: How often to go through all of those runs.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x.sum(axis=1) - 0.5  # Class 1 if the sum is above 0.5.
        >>> x, attack = [[0.1, 0.9], [0.8, 0.9]], jrb.attacks.SparsePGD()
        >>> jrb.run_attack(model, x, [1, 1], jrb.L0(1), attack).success
        array([ True, False])
    """

    steps: int = 40
    _: KW_ONLY
    targets: int = 9
    restarts: int = 1

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, restarts=self.restarts)
        check_count("targets", self.targets, 0)

    def stages(self, threat: Threat, classes: int, *, targeted: bool) -> list[Stage]:
        sparse_threat(threat, "SparsePGD")
        targets = 0 if targeted or classes == 2 else min(self.targets, classes - 1)
        return [Stage("Sparse PGD", _Run(self.steps, targets), self.restarts * (_STYLES + targets))]


class _State(NamedTuple):
    step: Array
    at: Array
    is_allowed: Array
    content: Array
    heading: Array
    scores: Array
    best: Best
    queries: Array


@dataclass(frozen=True)
class _Run(Attack):
    steps: int
    targets: int

    def search(self, problem: Problem) -> tuple[Inputs, Counts]:
        x, threat = problem.x, sparse_threat(problem.threat, "SparsePGD")
        restart, turn = jnp.divmod(problem.run, _STYLES + self.targets)
        in_part, in_full = (
            jnp.asarray(a)[(turn + restart) % _STYLES] for a in (_IN_PART, _IN_FULL)
        )
        loss, first_draw = self._loss(problem, turn - _STYLES), problem.run * (self.steps + 1)

        def score(point: Array) -> tuple[Array, Array]:
            logits = problem.model(point)
            return problem.gain(loss, logits), logits

        def step(state: _State) -> _State:
            _, logits, gradient = value_and_gradient(score, state.at)
            margin = jnp.where(state.is_allowed, problem.gain(losses.margin, logits), jnp.nan)
            found = state.best.update(state.at, margin, state.is_allowed & problem.achieved(logits))
            best = where_rows(state.best.success, state.best, found)

            is_first, progress = state.step == 0, jnp.float32(state.step / self.steps)
            cosine = jnp.where(is_first, 0, (1 + jnp.cos(jnp.pi * progress)) / 2)
            length = jnp.where(is_first, 1, _LAST_STEP + (_FIRST_STEP - _LAST_STEP) * cosine)
            gradient /= per_row(jnp.maximum(jax.vmap(geometry.l2_norm)(gradient), 1e-30), x)
            heading = _MOMENTUM * state.heading + gradient
            move = length * (threat.upper - threat.lower) * jnp.sign(heading)
            # Twice the box's width, since rounding could leave one width just short of its far end.
            content = threat.clip(state.content + (1 + is_first) * move)
            scores = _MEMORY * state.scores + threat.by_place(gradient * (content - x))

            draws = quick_uniform(problem.keys, first_draw + state.step, scores.shape[1:])
            chosen = threat.chosen(scores * (1 + _JITTER * cosine * (lax.rsqrt(draws) - 1)), x)
            fade = jnp.where(is_first, 0, jnp.maximum(1 - progress / _FADING, 0))
            others = threat.by_feature(jnp.flip(draws, range(1, draws.ndim)), x)
            shares = jnp.where(others < in_full * fade, 1, in_part * fade * others)
            at = jnp.where(chosen, content, threat.clip(x + shares * (content - x)))
            is_allowed, queries = (
                (in_part + in_full) * fade == 0,
                state.queries + ~state.best.success,
            )
            return _State(state.step + 1, at, is_allowed, content, heading, scores, best, queries)

        def unfinished(state: _State) -> Array:
            return (state.step <= self.steps) & ~state.best.success.all()

        zeros, none = jnp.zeros_like(x), (Best.none(x), jnp.zeros(len(x), jnp.int32))
        start = _State(jnp.int32(0), x, jnp.bool_(True), x, zeros, threat.by_place(zeros), *none)
        end = lax.while_loop(unfinished, step, start)
        return end.best.x, end.queries

    def _loss(self, problem: Problem, place: Array) -> losses.Loss:
        """Against the rival in that place among the likeliest; if it is negative, against any."""
        if not self.targets:
            return losses.log_odds
        aimed = against(likely_rival(problem, self.targets, jnp.maximum(place, 0)))
        return lambda logits, y: jnp.where(place < 0, losses.log_odds(logits, y), aimed(logits, y))
