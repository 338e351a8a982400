"""What all attacks share: the call form, the goal, and the step that judges the result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust import checks
from jaxrobust.arrays import example_keys, flat_rows, is_traced, per_row, where_rows
from jaxrobust.errors import InputError
from jaxrobust.losses import Loss
from jaxrobust.model import Model, as_model
from jaxrobust.threats import Threat

# From a batch of inputs to the value to maximise and whether the goal is met, per example.
Objective = Callable[[Array], tuple[Array, Array]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttackResult:
    """Empirical evidence, one row per example. A failed attack proves nothing."""

    x_adv: Any
    """A feasible point: the adversarial example, or else the best attempt."""
    success: Any
    """Whether the model, run again on `x_adv`, does what the attacker wants."""
    distance: Any
    """The norm of `x_adv - x` on success, and infinity on failure."""
    queries: Any
    """The search's evaluations of the model, without the two that check its result."""

    @property
    def robust_accuracy(self) -> float:
        """The share that survived. Untargeted, it is an upper bound on true robust accuracy."""
        return float((~self.success).mean()) if len(self.success) else float("nan")


@dataclass(frozen=True)
class Problem:
    """A batch to attack, with one random key per example."""

    model: Model
    x: Array
    y: Array
    target: Array | None
    threat: Threat
    keys: Array
    run: Array | int = 0
    """Which of a stage's runs this is."""

    def achieved(self, logits: Array) -> Array:
        return achieved(logits, self.y, self.target)

    def feasible(self, candidate: Array) -> Array:
        return self.threat.project(jnp.where(jnp.isfinite(candidate), candidate, self.x), self.x)

    def gain(self, loss: Loss, logits: Array) -> Array:
        """The value to ascend: the loss of the label, or minus the loss of the target."""
        values = loss(logits, self.y if self.target is None else self.target)
        if jnp.shape(values) != self.y.shape:
            raise InputError(f"a loss returns one value per example, got shape {jnp.shape(values)}")
        return values if self.target is None else -values

    def objective(self, loss: Loss) -> Objective:
        def evaluate(x_adv: Array) -> tuple[Array, Array]:
            logits = self.model(x_adv)
            return self.gain(loss, logits), self.achieved(logits)

        return evaluate


class Attack(ABC):
    """Subclasses are frozen dataclasses of settings that implement `search`."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    @abstractmethod
    def search(self, problem: Problem) -> tuple[Array, Array | int]:
        """Return one candidate per example, and the model evaluations spent on each."""

    def check(self, threat: Threat, *, targeted: bool) -> None:
        """Refuse a threat or a goal that this attack cannot serve."""
        if not is_traced(threat.eps):
            checks.check_finite_eps(threat, type(self).__name__)

    def __call__(
        self, model: Any, x: Any, y: Any, threat: Threat, *, key: Any = None, target: Any = None
    ) -> AttackResult:
        """Attack one batch. Pure, so it works under `jax.jit`; `key` defaults to seed 0."""
        model = as_model(model)
        if is_traced((x, threat)):
            checks.check_threat(threat, x.shape)
        else:
            x = checks.check_inputs(x, threat)
        self.check(threat, targeted=target is not None)
        classes = _shape_of_logits(model, x).shape[1]
        y = _labels(y, len(x), classes, checks.check_labels)
        if target is not None:
            target = _labels(target, len(x), classes, checks.check_target)
        keys = example_keys(jax.random.key(0) if key is None else key, jnp.arange(len(x)))
        return solve(self, model, jnp.asarray(x, jnp.float32), y, target, threat, keys)


def achieved(logits: Any, y: Any, target: Any = None) -> Any:
    """Whether the attacker has won, in NumPy or JAX. Non-finite logits are never robust."""
    xp = logits.__array_namespace__()
    predicted = logits.argmax(axis=1)
    hit = predicted != y if target is None else predicted == target
    return hit | ~xp.isfinite(logits).all(axis=1)


def exact_logits(model: Model, x: Array) -> Array:
    """Verdicts use full float32 products, which GPUs and TPUs do not by default."""
    with jax.default_matmul_precision("highest"):
        return model(x)


def value_and_gradient(objective: Objective, x: Array) -> tuple[Array, Array, Array]:
    """Return values, successes and input gradients, the last made finite."""
    values, pull_back, success = jax.vjp(objective, x, has_aux=True)
    (gradient,) = pull_back(jnp.ones_like(values))
    return values, success, finite(gradient)


def finite(gradient: Array) -> Array:
    return jnp.nan_to_num(gradient, posinf=1e30, neginf=-1e30)


@jax.jit
def solve(
    attack: Attack,
    model: Model,
    x: Array,
    y: Array,
    target: Array | None,
    threat: Threat,
    keys: Array,
    run: int = 0,
) -> AttackResult:
    """Run the search, then judge it: no attack is trusted on feasibility or success."""
    checks.refuse_final_softmax(model, x)
    problem = Problem(model, x, y, target, threat, keys, run)
    candidate, queries = attack.search(problem)
    already = problem.achieved(exact_logits(model, x))
    x_adv = where_rows(already, x, problem.feasible(candidate))
    success = already | problem.achieved(exact_logits(model, x_adv))
    distance = jnp.where(success, threat.norm(x_adv - x), jnp.inf)
    # Under jit bad values cannot raise, and must not be clipped in silence or pass as robust.
    valid = flat_rows(threat.clip(x) == x).all(axis=1) & (threat.eps >= 0)
    x_adv, distance = (jnp.where(per_row(valid, a), a, jnp.nan) for a in (x_adv, distance))
    queries = jnp.broadcast_to(jnp.asarray(queries, jnp.int32), len(x))
    return AttackResult(x_adv, success | ~valid, distance, queries)


_shape_of_logits = jax.jit(Model.__call__).eval_shape


def _labels(labels: Any, count: int, classes: int, check: Callable[..., Any]) -> Array:
    if not is_traced(labels):
        return check(labels, count, classes)
    if labels.shape == (count, classes):
        return labels.argmax(axis=1)
    if labels.shape not in ((), (count,), (count, 1)):
        raise InputError(f"expected one label for each of {count} examples, got {labels.shape}")
    return jnp.broadcast_to(labels.reshape(-1), count).astype(jnp.int32)
