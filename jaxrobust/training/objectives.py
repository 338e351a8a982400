"""What a training step minimises. Each objective is a pytree, so a new eps compiles nothing."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.arrays import example_keys
from jaxrobust.attacks import PGD, Problem
from jaxrobust.model import Model, as_model, mode_flags
from jaxrobust.threats import Threat


class Objective(Protocol):
    def __call__(self, net: Any, x: Array, y: Array, key: Array, strength: Array) -> Array:
        """One loss per example. `net` is in training mode; `strength` ramps from 0 to 1."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Standard:
    """Cross-entropy on the clean batch."""

    def __call__(self, net: Any, x: Array, y: Array, key: Array, strength: Array) -> Array:
        return losses.cross_entropy(training_logits(net, x), y)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SaddlePoint:
    """Cross-entropy on the batch as PGD perturbs it (Madry et al., arXiv:1706.06083)."""

    threat: Threat
    attack: PGD = field(default=PGD(4, relative_step=0.5))

    def __call__(self, net: Any, x: Array, y: Array, key: Array, strength: Array) -> Array:
        problem = pose(net, x, y, self.threat, key, strength)
        objective = problem.objective(self.attack.loss)
        x_adv = self.attack.perturb(objective, x, problem.threat, problem.keys)
        return losses.cross_entropy(training_logits(net, x_adv), y)


def training_logits(net: Any, x: Array) -> Array:
    """Call the module itself, so that dropout draws and batch statistics move."""
    return Model(lambda _, x: net(x, **mode_flags(net, training=True)), None)(x)


def pose(net: Any, x: Array, y: Array, threat: Threat, key: Array, strength: Array) -> Problem:
    """The inner attack: on the network in evaluation mode, with no gradient to its weights."""
    model = lax.stop_gradient(as_model(net))
    keys = example_keys(key, jnp.arange(len(x)))
    return Problem(model, x, y, None, threat.with_eps(threat.eps * strength), keys)
