"""The fast minimum-norm attack (Pintor et al., arXiv:2102.12827)."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import Problem, value_and_gradient
from jaxrobust.attacks.boundary import Boundary, MinimumNormAttack, Nearest, against, rank_rivals
from jaxrobust.core.rows import where_rows
from jaxrobust.core.shapes import Inputs
from jaxrobust.errors import check_counts

# The first and last values of the cosine schedules, as shares of the current radius.
_STEP_LENGTH = 1.0, 0.01
_RADIUS_CHANGE = 0.25, 0.001
_FEWEST_TRIAL_STEPS = 10


@dataclass(frozen=True)
class FMN(MinimumNormAttack):
    """Ascend the margin inside a ball that shrinks after a success and grows after a failure.

    This is the fast minimum-norm attack of Pintor et al. (arXiv:2102.12827). Unlike the paper's,
    the steps are the threat's steepest, sized by the current radius, and the projection respects
    the box, so there is no step size to tune.

    Args:
        steps: Gradient steps in all.
        rivals: Untargeted, up to half the steps try this many near classes, and the rest refine
            the best. The runner-up class often does not have the nearest boundary.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> result = jrb.run_attack(model, [[0.6], [0.9]], [1, 1], jrb.L2(), jrb.attacks.FMN())
        >>> print(result.distance.round(2))
        [0.1 0.4]
    """

    steps: int = 100
    _: KW_ONLY
    rivals: int = 3

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, rivals=self.rivals)

    def search(self, problem: Problem) -> tuple[Inputs, int]:
        boundary, nearest = Boundary.of(problem), Nearest.none(problem.x)
        queries = 1 + self.steps + boundary.BISECTIONS
        if problem.target is not None:
            nearest = _descend(boundary, losses.margin, nearest, self.steps)
            return boundary.bisect(problem.x, nearest.x), queries
        rivals = rank_rivals(problem, problem.threat)
        trials = min(self.rivals, len(rivals), self.steps // (2 * _FEWEST_TRIAL_STEPS))
        trials = trials if trials > 1 else 0
        trial_steps = self.steps // (2 * max(trials, 1))

        def run(index: Array, state: tuple[Nearest, Array]) -> tuple[Nearest, Array]:
            best, winner = state
            last = index == trials
            rival = jnp.where(last, winner, rivals[index])
            start = where_rows(last & jnp.isfinite(best.distance), best, nearest)
            steps = jnp.where(last, self.steps - trials * trial_steps, trial_steps)
            found = _descend(boundary, against(rival), start, steps)
            better = (found.distance < best.distance) | last
            return where_rows(better, (found, rival), state)

        best, _ = lax.fori_loop(0, trials + 1, run, (nearest, rivals[0]))
        return boundary.bisect(problem.x, best.x), queries + len(rivals)


class _Ball(NamedTuple):
    x_adv: Array
    radius: Array
    nearest: Nearest


def _descend(boundary: Boundary, loss: losses.Loss, start: Nearest, steps: Array | int) -> Nearest:
    problem = boundary.problem
    x, threat = problem.x, problem.threat
    cap = jnp.minimum(threat.eps, threat.reach(x))

    def step(index: Array, state: _Ball) -> _Ball:
        x_adv, radius, nearest = state
        gain, success, gradient = value_and_gradient(boundary.objective(loss), x_adv)
        nearest = nearest.update(problem, x_adv, success)
        cosine = (1 + jnp.cos(jnp.pi * jnp.float32(index / steps))) / 2
        length, change = (end + (top - end) * cosine for top, end in (_STEP_LENGTH, _RADIUS_CHANGE))
        remaining = threat.linear_distance(x_adv, boundary.slack - gain, gradient)
        # Until the first success, overshoot the linearised boundary: coming back from outside
        # meets ReLUs that are off near the input.
        remaining = jnp.where(jnp.isfinite(nearest.distance), 0.0, 2 * remaining)
        grown = radius * (1 + change) + remaining
        radius = jnp.where(success, jnp.minimum(radius * (1 - change), nearest.distance), grown)
        ball = threat.with_eps(jnp.minimum(radius, cap))
        length = jnp.maximum(length * ball.eps, remaining)
        return _Ball(ball.project(ball.ascend(x_adv, x, gradient, length), x), ball.eps, nearest)

    return lax.fori_loop(0, steps, step, _Ball(start.x, threat.norm(start.x - x), start)).nearest
