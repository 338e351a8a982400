"""What a training step minimises. Each objective is a pytree, so a new eps compiles nothing."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import PyTree

from jaxrobust import linear, losses
from jaxrobust.attacks import PGD, Attack, Problem
from jaxrobust.core.rows import example_keys
from jaxrobust.core.shapes import Inputs, PerExample, RandomKey, Scalar, Targets
from jaxrobust.errors import InputError, check_positive
from jaxrobust.models import achieved, as_model, heads, logits_among, mode_flags
from jaxrobust.models.searchable import searchable
from jaxrobust.nets import LogisticRegression
from jaxrobust.threats import Threat

Measured = tuple[PerExample, dict[str, Any]]
"""Each example's loss, and metrics by name. The history holds the mean of each."""


@runtime_checkable
class Objective(Protocol):
    """What `train` minimises the mean of. Any function with these arguments will do."""

    def __call__(
        self, net: nnx.Module, x: Inputs, y: Targets, key: RandomKey, strength: Scalar
    ) -> PerExample | Measured:
        """One loss per example, alone or with a dictionary of metrics.

        `net` is in training mode, and `strength` ramps from 0 to 1.
        """


class TwoPart(ABC):
    """An objective whose attack is apart from its loss, so that one attack serves two gradients."""

    def search(
        self, net: nnx.Module, x: Inputs, y: Targets, key: RandomKey, strength: Scalar
    ) -> PyTree:
        """The part that takes no gradient, such as the attacked batch."""
        return x

    @abstractmethod
    def measure(
        self, net: nnx.Module, x: Inputs, y: Targets, found: PyTree, strength: Scalar
    ) -> Measured:
        """The losses and the metrics, given what `search` found."""

    def __call__(
        self, net: nnx.Module, x: Inputs, y: Targets, key: RandomKey, strength: Scalar
    ) -> PerExample:
        return self.measure(net, x, y, self.search(net, x, y, key, strength), strength)[0]


@dataclass(frozen=True)
class _InOnePart(TwoPart):
    objective: Objective

    def search(self, net: nnx.Module, x: Array, y: Any, key: Array, strength: Any) -> Array:
        return key

    def measure(self, net: nnx.Module, x: Array, y: Any, found: Any, strength: Any) -> Measured:
        returned = self.objective(net, x, y, found, strength)
        return returned if isinstance(returned, tuple) else (returned, {})


def in_two_parts(objective: Any) -> TwoPart:
    """A user's subclass that has a `__call__` of its own must be called."""
    return objective if type(objective).__call__ is TwoPart.__call__ else _InOnePart(objective)


def as_pytree(objective: Any) -> Any:
    is_pytree = not jax.tree_util.all_leaves([objective])
    return objective if is_pytree or not callable(objective) else jax.tree_util.Partial(objective)


def check_objective(objective: Any) -> None:
    if not callable(objective) or isinstance(objective, type):
        raise InputError(f"expected an objective such as SaddlePoint(threat), got {objective!r}")
    if hasattr(objective, "check"):
        objective.check()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Standard(TwoPart):
    """Cross-entropy on the clean batch."""

    def measure(
        self, net: nnx.Module, x: Inputs, y: Targets, found: PyTree, strength: Scalar
    ) -> Measured:
        logits = training_logits(net, x)
        return losses.cross_entropy(logits, y), {"accuracy": is_right(logits, y)}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SaddlePoint(TwoPart):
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

    def search(
        self, net: nnx.Module, x: Inputs, y: Targets, key: RandomKey, strength: Scalar
    ) -> PyTree:
        problem, units = _inner_problem(net, x, y, self.threat, key, strength).evened()
        if isinstance(self.attack, PGD):
            score = problem.objective(self.attack.loss)
            x_adv = self.attack.perturb(score, x, problem.threat, problem.keys)
        else:
            x_adv = problem.feasible(self.attack.search(problem)[0])
        return units.actual(x_adv)

    def measure(
        self, net: nnx.Module, x: Inputs, y: Targets, found: PyTree, strength: Scalar
    ) -> Measured:
        logits = training_logits(net, found)
        return losses.cross_entropy(logits, y), {"robust_accuracy": is_right(logits, y)}


def FastAdversarial(threat: Threat) -> SaddlePoint:
    """One step of 1.25 * eps from a random start (Wong et al., arXiv:2001.03994)."""
    return SaddlePoint(threat, PGD(1, relative_step=1.25))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TRADES(TwoPart):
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

    def search(
        self, net: nnx.Module, x: Inputs, y: Targets, key: RandomKey, strength: Scalar
    ) -> PyTree:
        problem, units = _inner_problem(net, x, y, self.threat, key, strength).evened()
        reference = problem.model(x)

        def divergence(x_adv: Array) -> tuple[Array, Array]:
            return losses.kl_divergence(reference, problem.model(x_adv)), jnp.zeros(len(x), bool)

        return units.actual(self.attack.perturb(divergence, x, problem.threat, problem.keys))

    def measure(
        self, net: nnx.Module, x: Inputs, y: Targets, found: PyTree, strength: Scalar
    ) -> Measured:
        clean, attacked = training_logits(net, x), training_logits(net, found)
        divergence = losses.kl_divergence(clean, attacked)
        metrics = {"accuracy": is_right(clean, y), "robust_accuracy": is_right(attacked, y)}
        loss = losses.cross_entropy(clean, y) + self.beta * divergence
        return loss, metrics | {"divergence": divergence}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RobustLogistic:
    """The worst-case loss of a two-class `LogisticRegression` in closed form, with no attack."""

    threat: Threat

    def __call__(
        self, net: nnx.Module, x: Inputs, y: Targets, key: RandomKey, strength: Scalar
    ) -> PerExample:
        if not isinstance(net, LogisticRegression) or net.num_classes != 2:
            raise InputError("RobustLogistic needs a LogisticRegression with two classes")
        layer: Any = net.output
        threat = ramped(self.threat, strength)
        loss = partial(
            linear.robust_logistic_loss, layer.kernel[...], layer.bias[0], net.dropout(x)
        )
        if y.ndim == 1:
            return loss(y, threat)
        return y[:, 0] * loss(jnp.zeros(len(x)), threat) + y[:, 1] * loss(jnp.ones(len(x)), threat)


def hardened(y: Any) -> Any:
    """The likeliest class of soft labels, which is the one that attacks and bounds defend."""
    return y if y.ndim == 1 else y.argmax(axis=1)


def is_right(logits: Any, y: Any) -> Any:
    return ~achieved(logits, hardened(y))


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
    return Problem(model, x, hardened(y), None, ramped(threat, strength), keys)
