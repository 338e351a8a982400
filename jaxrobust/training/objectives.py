"""What a training step minimises. Each objective is a pytree, so a new eps compiles nothing."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import linear, losses
from jaxrobust.arrays import example_keys
from jaxrobust.attacks import PGD, Problem
from jaxrobust.errors import InputError, check_positive
from jaxrobust.model import as_model, checked_logits, mode_flags
from jaxrobust.nets import LogisticRegression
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


def FastAdversarial(threat: Threat) -> SaddlePoint:
    """One step of 1.25 * eps from a random start (Wong et al., arXiv:2001.03994)."""
    return SaddlePoint(threat, PGD(1, relative_step=1.25))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TRADES:
    """Clean cross-entropy + beta * the worst KL from the clean output (arXiv:1901.08573).

    The attack ascends that divergence in place of its own loss.
    """

    threat: Threat
    attack: PGD = field(default=PGD(4, relative_step=0.5))
    beta: float = 6.0

    def check(self) -> None:
        check_positive("beta", self.beta, zero=True)
        if not self.attack.random_start:
            raise InputError("TRADES needs a random start: at x its divergence has no gradient")

    def __call__(self, net: Any, x: Array, y: Array, key: Array, strength: Array) -> Array:
        problem = pose(net, x, y, self.threat, key, strength)
        reference = problem.model(x)

        def divergence(x_adv: Array) -> tuple[Array, Array]:
            return losses.kl_divergence(reference, problem.model(x_adv)), jnp.zeros(len(x), bool)

        x_adv = self.attack.perturb(divergence, x, problem.threat, problem.keys)
        clean, attacked = training_logits(net, x), training_logits(net, x_adv)
        return losses.cross_entropy(clean, y) + self.beta * losses.kl_divergence(clean, attacked)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RobustLogistic:
    """The worst-case loss of a two-class `LogisticRegression` in closed form, with no attack."""

    threat: Threat

    def __call__(self, net: Any, x: Array, y: Array, key: Array, strength: Array) -> Array:
        if not isinstance(net, LogisticRegression) or net.num_classes != 2:
            raise InputError("RobustLogistic needs a LogisticRegression with two classes")
        layer: Any = net.output
        threat = self.threat.with_eps(self.threat.eps * strength)
        return linear.robust_logistic_loss(
            layer.kernel[...], layer.bias[0], net.dropout(x), y, threat
        )


def training_logits(net: Any, x: Array) -> Array:
    """Call the module itself, so that dropout draws and batch statistics move."""
    return checked_logits(net(x, **mode_flags(net, training=True)), x)


def pose(net: Any, x: Array, y: Array, threat: Threat, key: Array, strength: Array) -> Problem:
    """The inner attack: on the network in evaluation mode, with no gradient to its weights."""
    model = lax.stop_gradient(as_model(net))
    keys = example_keys(key, jnp.arange(len(x)))
    return Problem(model, x, y, None, threat.with_eps(threat.eps * strength), keys)
