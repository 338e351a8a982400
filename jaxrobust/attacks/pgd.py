"""Projected gradient descent (Madry et al., arXiv:1706.06083), and its presets."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import Attack, Problem, Scorer, value_and_gradient
from jaxrobust.core.rows import fold_keys, per_row, where_rows
from jaxrobust.core.shapes import Inputs, Keys
from jaxrobust.errors import InputError, check_choice, check_counts, check_positive
from jaxrobust.threats import Threat

Direction = Literal["steepest", "sign", "gradient"]


class Best(NamedTuple):
    """The best point so far per example: a success beats a failure, then the higher value wins."""

    x: Array
    value: Array
    success: Array

    @classmethod
    def none(cls, x: Array) -> "Best":
        return cls(x, jnp.full(len(x), -jnp.inf, jnp.float32), jnp.zeros(len(x), bool))

    def update(self, x: Array, value: Array, success: Array) -> "Best":
        better = jnp.where(success == self.success, value >= self.value, success)
        return where_rows(better, Best(x, value.astype(jnp.float32), success), self)


@dataclass(frozen=True)
class PGD(Attack):
    """Repeat a gradient step and a projection, and keep the best point of any step and restart.

    Each step is `x_adv = project(x_adv + length * direction)` (Madry et al., arXiv:1706.06083).

    Args:
        steps: Gradient steps per run.
        step_size: A constant step length, in input units. By default the length falls from
            2 * eps to nearly 0 along a cosine, which needs no tuning.
        relative_step: A constant step length as a multiple of eps, instead of `step_size`.
        random_start: Start from a uniform draw in the ball. Later runs always do.
        restarts: The number of runs, the first included.
        loss: `loss(logits, labels)`, one value per example: ascended on the label, or descended
            on the target. The default is cross-entropy in a form that does not underflow.
        direction: "steepest" in the threat's norm, the gradient's "sign", or the "gradient".

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> attack = jrb.attacks.PGD(steps=20, restarts=2)
        >>> jrb.run_attack(model, [[0.55], [0.9]], [1, 1], jrb.Linf(0.1), attack).success
        array([ True, False])
    """

    steps: int = 40
    _: KW_ONLY
    step_size: float | None = None
    relative_step: float | None = None
    random_start: bool = True
    restarts: int = 1
    loss: losses.Loss = losses.log_odds
    direction: Direction = "steepest"

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, restarts=self.restarts)
        check_choice("direction", self.direction, get_args(Direction))
        if self.step_size is not None and self.relative_step is not None:
            raise InputError("give step_size or relative_step, not both")
        for name in ("step_size", "relative_step"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))

    def check(self, threat: Threat, *, targeted: bool) -> None:
        super().check(threat, targeted=targeted)
        if threat.is_sparse and self.direction != "steepest":
            raise threat.declined(f"steps in the direction {self.direction!r}")

    def search(self, problem: Problem) -> tuple[Inputs, int]:
        best = self.maximise(problem.objective(self.loss), problem.x, problem.threat, problem.keys)
        return best.x, self.restarts * (self.steps + 1)

    def maximise(self, score: Scorer, x: Inputs, threat: Threat, keys: Keys) -> Best:
        """The search itself, on any objective, with one key per example."""

        def run(restart: Array | int, best: Best) -> Best:
            start = self._start(restart, x, threat, keys)
            last, best = self._climb(score, start, x, threat, best)
            return best.update(last, *score(last))

        if self.restarts == 1:
            return run(0, Best.none(x))
        return lax.fori_loop(0, self.restarts, run, Best.none(x))

    def perturb(self, score: Scorer, x: Inputs, threat: Threat, keys: Keys) -> Inputs:
        """The point to train on: a single run's last, which saves a forward pass, or the best."""
        if self.restarts > 1:
            return self.maximise(score, x, threat, keys).x
        return self._climb(score, self._start(0, x, threat, keys), x, threat, Best.none(x))[0]

    def _start(self, restart: Array | int, x: Array, threat: Threat, keys: Array) -> Array:
        drawn = threat.sample(fold_keys(keys, restart), x)
        return jnp.where((restart > 0) | self.random_start, drawn, x)

    def _climb(
        self, score: Scorer, start: Array, x: Array, threat: Threat, best: Best
    ) -> tuple[Array, Best]:
        def step(index: Array, state: tuple[Array, Best]) -> tuple[Array, Best]:
            x_adv, best = state
            value, success, gradient = value_and_gradient(score, x_adv)
            length = self._length(index, threat.eps)
            moved = take_step(self.direction, threat, x_adv, x, gradient, length)
            return moved, best.update(x_adv, value, success)

        return lax.fori_loop(0, self.steps, step, (start, best))

    def _length(self, index: Array, eps: Array) -> Array:
        if self.step_size is not None:
            return jnp.float32(self.step_size)
        if self.relative_step is not None:
            return eps * jnp.float32(self.relative_step)
        return eps * (1 + jnp.cos(jnp.pi * jnp.float32(index) / self.steps))


def take_step(
    direction: Direction, threat: Threat, x_adv: Array, x: Array, gradient: Array, length: Array
) -> Array:
    """One feasible step whose length is measured in the threat's norm."""
    if direction == "steepest":
        return threat.ascend(x_adv, x, gradient, length)
    heading = threat.unit(jnp.sign(gradient) if direction == "sign" else gradient)
    return threat.project(x_adv + per_row(length, x) * heading, x)


def FGSM(*, loss: losses.Loss = losses.log_odds, random_start: bool = False) -> PGD:
    """One steepest step of length eps; in L-infinity, `x + eps * sign(gradient)`."""
    return PGD(1, relative_step=1.0, random_start=random_start, loss=loss)


def FastGradient(*, loss: losses.Loss = losses.log_odds, random_start: bool = False) -> PGD:
    """One step of length eps along the gradient; in L2, `x + eps * gradient / |gradient|`."""
    return PGD(1, relative_step=1.0, random_start=random_start, loss=loss, direction="gradient")


def IterativeSign(
    steps: int = 10, *, step_size: float | None = None, loss: losses.Loss = losses.log_odds
) -> PGD:
    """Sign steps of length eps / steps from the input: enough to train, too weak to evaluate."""
    walk = PGD(steps, step_size=step_size, random_start=False, loss=loss, direction="sign")
    return replace(walk, relative_step=1 / steps) if step_size is None else walk
