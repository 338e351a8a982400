"""What a training step minimises. Each objective is a pytree, so a new eps compiles nothing."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxrobust import linear, losses
from jaxrobust.attacks import PGD, Attack, Problem
from jaxrobust.core.rows import example_keys
from jaxrobust.core.shapes import Inputs, Labels, PerExample, RandomKey, Scalar
from jaxrobust.errors import InputError, check_positive
from jaxrobust.models import as_model, heads, logits_among, mode_flags
from jaxrobust.models.searchable import searchable
from jaxrobust.nets import LogisticRegression
from jaxrobust.threats import Threat


@runtime_checkable
class Objective(Protocol):
    """What `train` minimises the mean of. Any function with these arguments will do."""

    def __call__(
        self, net: nnx.Module, x: Inputs, y: Labels, key: RandomKey, strength: Scalar
    ) -> PerExample:
        """One loss per example. `net` is in training mode; `strength` ramps from 0 to 1."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Standard:
    """Cross-entropy on the clean batch."""

    def __call__(
        self, net: nnx.Module, x: Inputs, y: Labels, key: RandomKey, strength: Scalar
    ) -> PerExample:
        return losses.cross_entropy(training_logits(net, x), y)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SaddlePoint:
    """Cross-entropy on the batch as an attack perturbs it.

    The loss is `max CE(f(x'), y)`, over all x' in the threat (Madry et al., arXiv:1706.06083).

    Args:
        threat: What to train against.
        attack: Finds the inner maximum. By default four steps of eps / 2 from a random start.
    """

    threat: Threat
    attack: Attack = field(default=PGD(4, relative_step=0.5))

    def check(self) -> None:
        """Refuse settings that would train something else."""
        if not isinstance(self.attack, Attack):
            raise InputError(f"expected an attack such as attacks.PGD(4), got {self.attack!r}")

    def __call__(
        self, net: nnx.Module, x: Inputs, y: Labels, key: RandomKey, strength: Scalar
    ) -> PerExample:
        problem, units = _inner_problem(net, x, y, self.threat, key, strength).evened()
        if isinstance(self.attack, PGD):
            score = problem.objective(self.attack.loss)
            x_adv = self.attack.perturb(score, x, problem.threat, problem.keys)
        else:
            x_adv = problem.feasible(self.attack.search(problem)[0])
        return losses.cross_entropy(training_logits(net, units.actual(x_adv)), y)


def FastAdversarial(threat: Threat) -> SaddlePoint:
    """One step of 1.25 * eps from a random start (Wong et al., arXiv:2001.03994)."""
    return SaddlePoint(threat, PGD(1, relative_step=1.25))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TRADES:
    """Clean cross-entropy, plus the most that an attack can move the output.

    The loss is `CE(f(x), y) + beta * max KL(f(x) || f(x'))`, over all x' in the threat (Zhang et
    al., arXiv:1901.08573).

    Args:
        threat: What to train against.
        attack: It ascends that divergence in place of its own loss.
        beta: The weight of robustness against clean accuracy.
    """

    threat: Threat
    attack: PGD = field(default=PGD(4, relative_step=0.5))
    beta: float = 6.0

    def check(self) -> None:
        """Refuse settings that would train something else."""
        check_positive("beta", self.beta, zero=True)
        if not isinstance(self.attack, PGD):
            raise InputError("TRADES needs PGD as its attack, which can ascend any objective")
        if not self.attack.random_start:
            raise InputError("TRADES needs a random start: at x its divergence has no gradient")

    def __call__(
        self, net: nnx.Module, x: Inputs, y: Labels, key: RandomKey, strength: Scalar
    ) -> PerExample:
        problem, units = _inner_problem(net, x, y, self.threat, key, strength).evened()
        reference = problem.model(x)

        def divergence(x_adv: Array) -> tuple[Array, Array]:
            return losses.kl_divergence(reference, problem.model(x_adv)), jnp.zeros(len(x), bool)

        x_adv = units.actual(self.attack.perturb(divergence, x, problem.threat, problem.keys))
        clean, attacked = training_logits(net, x), training_logits(net, x_adv)
        return losses.cross_entropy(clean, y) + self.beta * losses.kl_divergence(clean, attacked)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RobustLogistic:
    """The worst-case loss of a two-class `LogisticRegression` in closed form, with no attack."""

    threat: Threat

    def __call__(
        self, net: nnx.Module, x: Inputs, y: Labels, key: RandomKey, strength: Scalar
    ) -> PerExample:
        if not isinstance(net, LogisticRegression) or net.num_classes != 2:
            raise InputError("RobustLogistic needs a LogisticRegression with two classes")
        layer: Any = net.output
        threat = ramped(self.threat, strength)
        w, b = layer.kernel[...], layer.bias[0]
        return linear.robust_logistic_loss(w, b, net.dropout(x), y, threat)


def ramped(threat: Threat, strength: Array) -> Threat:
    return threat.with_eps(threat.eps * strength)


def training_logits(net: Any, x: Array) -> Array:
    """Call the module itself, so that dropout draws and batch statistics move."""
    graph, state = nnx.split(net)

    def call(state: nnx.State, x: Array) -> tuple[Array, nnx.State]:
        copy = nnx.merge(graph, state, copy=True)
        returned = copy(x, **mode_flags(copy, training=True))
        return logits_among(returned, len(x)), nnx.state(copy, nnx.Not(nnx.Param))

    head = heads.read_head(call, state, x, aux=True)
    cut = head.run(head.for_callers, (state, x))
    nnx.update(net, cut.aux)
    return cut.logits


def _inner_problem(
    net: Any, x: Array, y: Array, threat: Threat, key: Array, strength: Array
) -> Problem:
    """The inner attack: on the network in evaluation mode, with no gradient to its weights."""
    model = lax.stop_gradient(searchable(as_model(net)))
    keys = example_keys(key, jnp.arange(len(x)))
    return Problem(model, x, y, None, ramped(threat, strength), keys)
