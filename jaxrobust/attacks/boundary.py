"""What minimum-norm attacks share: finding a near decision boundary and landing just past it."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import Attack, Problem, Scorer, finite, value_and_gradient
from jaxrobust.core.rows import flat_rows, where_rows
from jaxrobust.errors import InputError
from jaxrobust.losses import split_logits
from jaxrobust.threats import Threat

# Each costs a gradient, and a class with a lower logit seldom has the nearest boundary.
_RIVALS_RANKED = 9
# How far past the boundary an example must lie, relative to the terms that make up its logits.
_ROUNDING = 4e-6


class MinimumNormAttack(Attack):
    """Looks for the nearest adversarial example. eps is only a cap, and may be infinite."""

    def check(self, threat: Threat, *, targeted: bool) -> None:
        if threat.is_sparse:
            raise threat.declined(type(self).__name__)


class Nearest(NamedTuple):
    """The nearest success so far per example; until there is one, the latest attempt."""

    x: Array
    distance: Array

    @classmethod
    def none(cls, x: Array) -> "Nearest":
        return cls(x, jnp.full(len(x), jnp.inf, jnp.float32))

    def update(self, problem: Problem, x_adv: Array, success: Array) -> "Nearest":
        distance = jnp.where(success, problem.threat.norm(x_adv - problem.x), jnp.inf)
        return self.or_nearer(Nearest(x_adv, distance))

    def or_nearer(self, other: "Nearest") -> "Nearest":
        return where_rows(other.distance <= self.distance, other, self)


@dataclass(frozen=True)
class Boundary:
    """A problem whose successes have enough margin to survive rounding in another batch."""

    BISECTIONS: ClassVar[int] = 10
    """The last segment is halved this often, to a thousandth of its length."""

    problem: Problem
    slack: Array
    margin: Array
    """How far the clean logits are from the goal."""
    gradient: Array
    """The direction in which that margin shrinks."""

    @classmethod
    def of(cls, problem: Problem) -> "Boundary":
        if problem.test is not None:
            raise InputError(
                "a minimum-norm attack cannot serve a model that draws noise, whose boundary moves "
                "with each draw: audit it at several eps"
            )

        def margin(x: Array) -> tuple[Array, Array]:
            logits = problem.model(x)
            return problem.gain(losses.margin, logits), logits

        gain, logits, gradient = value_and_gradient(margin, problem.x)
        terms = flat_rows(jnp.abs(gradient * problem.x)).sum(axis=1)
        # A gradient that is all but infinite says nothing about rounding.
        size = jnp.abs(logits).max(axis=1)
        return cls(problem, _ROUNDING * (size + jnp.minimum(terms, 1e3 * size)), -gain, gradient)

    def crossed(self, logits: Array) -> Array:
        return ~(self.problem.gain(losses.margin, logits) <= self.slack)

    def objective(self, loss: losses.Loss) -> Scorer:
        def score(x_adv: Array) -> tuple[Array, Array]:
            logits = self.problem.model(x_adv)
            return self.problem.gain(loss, logits), self.crossed(logits)

        return score

    def bisect(self, inside: Array, beyond: Array) -> Array:
        """The point nearest `inside` that still crosses, on the segment to `beyond`."""

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            inside, beyond = ends
            middle = (inside + beyond) / 2
            crossed = self.crossed(self.problem.model(middle))
            return where_rows(crossed, (inside, middle), (middle, beyond))

        return lax.fori_loop(0, self.BISECTIONS, halve, (inside, beyond))[1]


def rank_rivals(problem: Problem, threat: Threat) -> Array:
    """Up to nine likely wrong classes, (rivals, N), the nearest first by the linearised model."""
    logits, pull_back = jax.vjp(problem.model, problem.x)
    own, others = split_logits(logits, problem.y)
    scores, rivals = lax.top_k(others, min(_RIVALS_RANKED, logits.shape[1] - 1))

    def slope(rival: Array) -> Array:
        signs = jnp.diff(jax.nn.one_hot(jnp.stack([problem.y, rival]), logits.shape[1]), axis=0)
        return threat.slope(finite(pull_back(signs[0].astype(logits.dtype))[0]), problem.x)

    distances = (own - scores.T) / lax.map(slope, rivals.T)
    return jnp.take_along_axis(rivals.T, jnp.argsort(distances, axis=0), axis=0)


def against(rival: Array) -> losses.Loss:
    """The loss that is positive once the class `rival` beats the label."""
    return lambda logits, y: split_logits(logits, rival)[0] - split_logits(logits, y)[0]
