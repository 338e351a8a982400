"""The targeted Fast Adaptive Boundary attack (Croce and Hein, arXiv:1907.02044)."""

from dataclasses import KW_ONLY, dataclass, replace

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import Problem, value_and_gradient
from jaxrobust.attacks.boundary import Boundary, MinimumNormAttack, Nearest, against
from jaxrobust.attacks.staged import likely_rival
from jaxrobust.core.rows import per_row, row_products, where_rows
from jaxrobust.core.shapes import Inputs
from jaxrobust.errors import check_counts

# The paper's alpha_max, eta and beta.
_MOST_BIAS, _OVERSHOOT, _RETREAT = 0.1, 1.05, 0.9


@dataclass(frozen=True)
class FAB(MinimumNormAttack):
    """Project on the linearised boundary within the box, with a bias towards the clean input.

    This is the targeted attack of Croce and Hein (arXiv:1907.02044).

    Args:
        steps: Steps per target, each of two model evaluations.
        targets: Untargeted, try this many likely classes and keep the nearest result.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> result = jrb.run_attack(model, [[0.6], [0.9]], [1, 1], jrb.L2(), jrb.attacks.FAB())
        >>> print(result.distance.round(2))
        [0.1 0.4]
    """

    steps: int = 100
    _: KW_ONLY
    targets: int = 9

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, targets=self.targets)

    def search(self, problem: Problem) -> tuple[Inputs, int]:
        classes = problem.model(problem.x).shape[1]
        runs = min(self.targets, classes - 1) if problem.target is None else 1
        boundary = Boundary.of(problem)

        def run(index: Array, nearest: Nearest) -> Nearest:
            own = replace(boundary, problem=replace(problem, run=index))
            return _approach(own, runs, self.steps, nearest)

        nearest = lax.fori_loop(0, runs, run, Nearest.none(problem.x))
        queries = 1 + runs * 2 * self.steps + boundary.BISECTIONS
        return boundary.bisect(problem.x, nearest.x), queries


@dataclass(frozen=True)
class FABRun(MinimumNormAttack):
    """FAB towards one of `targets` classes, as a stage."""

    steps: int
    targets: int

    def search(self, problem: Problem) -> tuple[Inputs, int]:
        nearest = _approach(Boundary.of(problem), self.targets, self.steps, Nearest.none(problem.x))
        return nearest.x, 1 + 2 * self.steps


def _approach(boundary: Boundary, targets: int, steps: int, nearest: Nearest) -> Nearest:
    problem = boundary.problem
    x, threat = problem.x, problem.threat
    loss: losses.Loss = losses.margin
    if problem.target is None:
        loss = against(likely_rival(problem, targets, problem.run))

    def step(_: Array, state: tuple[Array, Nearest]) -> tuple[Array, Nearest]:
        current, nearest = state
        gain, _, gradient = value_and_gradient(boundary.objective(loss), current)
        lacking = boundary.slack - gain
        lacking_at_x = lacking + row_products(gradient, current - x).reshape(-1)
        from_here = threat.shortest_step(current, gradient, lacking)
        from_x = threat.shortest_step(x, gradient, lacking_at_x)
        near, far = threat.norm(from_here), threat.norm(from_x)
        bias = per_row(jnp.minimum(near / jnp.maximum(near + far, 1e-30), _MOST_BIAS), x)
        moved = (1 - bias) * (current + _OVERSHOOT * from_here) + bias * (x + _OVERSHOOT * from_x)
        moved = threat.clip(jnp.where(jnp.isfinite(moved), moved, x))
        success = boundary.crossed(problem.model(moved))
        retreated = where_rows(success, x + _RETREAT * (moved - x), moved)
        return retreated, nearest.update(problem, moved, success)

    return lax.fori_loop(0, steps, step, (x, nearest))[1]
