"""Teach a student a teacher's outputs. These objectives take the teacher's logits as `y`."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrobust import losses
from jaxrobust.core.shapes import Inputs, Labels, Logits, PerExample, RandomKey, Scalar
from jaxrobust.training.objectives import training_logits
from jaxrobust.training.step import Recipe, TrainState, train_step


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Distillation:
    """`losses.distillation`, with the teacher's own predictions as labels."""

    label_weight: float = 0.5
    temperature: float = 4.0
    takes_logits: ClassVar[bool] = True

    def __call__(
        self,
        net: nnx.Module,
        x: Inputs,
        y: Logits | tuple[Logits, Labels],
        key: RandomKey,
        strength: Scalar,
    ) -> PerExample:
        teacher_logits, labels = y if isinstance(y, tuple) else (y, y.argmax(axis=1))
        weights = self.label_weight, self.temperature
        return losses.distillation(training_logits(net, x), teacher_logits, labels, *weights)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LogitMatching:
    """The squared error of centred logits: distillation's limit at a high temperature."""

    takes_logits: ClassVar[bool] = True

    def __call__(
        self, net: nnx.Module, x: Inputs, y: Logits, key: RandomKey, strength: Scalar
    ) -> PerExample:
        return jnp.var(training_logits(net, x) - y, axis=1)


def distill_step(
    state: TrainState,
    x: Inputs,
    teacher_logits: Logits,
    key: RandomKey,
    labels: Labels | None = None,
    *,
    label_weight: float = 0.5,
    temperature: float = 4.0,
) -> tuple[TrainState, Scalar]:
    """One jitted step of distillation. For probabilities pass their logarithm; -inf is fine."""
    recipe = Recipe(Distillation(jnp.float32(label_weight), jnp.float32(temperature)))  # type: ignore[arg-type]
    targets = teacher_logits if labels is None else (teacher_logits, labels)
    return train_step(state, recipe, x, targets, key)
