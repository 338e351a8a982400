"""What all attacks share: the call form, the goal, and the step that judges the result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust import checks
from jaxrobust.arrays import example_keys, flat_rows, is_traced, per_row, where_rows
from jaxrobust.attacks import masking
from jaxrobust.errors import InputError
from jaxrobust.losses import Loss
from jaxrobust.model import Model, as_model
from jaxrobust.searchable import Searchable, searchable
from jaxrobust.threats import Threat, Units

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

    def evened(self) -> tuple["Problem", Units]:
        """The same problem in units with one eps for each example, as searches expect."""
        ball, units = self.threat.evened(self.x)
        if units.weights is None:
            return replace(self, threat=ball), units
        model = Searchable(lambda inner, point: inner(units.actual(point)), self.model)
        return replace(self, model=model, threat=ball), units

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

    needs_gradients: ClassVar[bool] = True
    """If so, it is refused a model whose gradients do not reach the input."""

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
        model = searchable(as_model(model))
        if is_traced((x, threat)):
            checks.check_threat(threat, x.shape)
        else:
            x = checks.check_inputs(x, threat)
        self.check(threat, targeted=target is not None)
        classes = jax.eval_shape(jax.jit(exact_logits), model, x).shape[1]
        y = _labels(y, len(x), classes, checks.check_labels)
        if target is not None:
            target = _labels(target, len(x), classes, checks.check_target)
        keys = example_keys(jax.random.key(0) if key is None else key, jnp.arange(len(x)))
        x, threat = jnp.asarray(x, jnp.float32), threat.aligned(x.shape)
        if self.needs_gradients:
            masking.refuse_disconnected(model, x)
        result, flat = solve(self, model, x, y, target, threat, keys)
        if not self.needs_gradients:
            return result
        if is_traced(flat):
            masked = masking.masked_rows(model, x, threat, keys, flat)
            return _voided(result, masked)
        if flat.any():
            masking.refuse(masking.masked_rows(model, x, threat, keys, flat))
        return result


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
) -> tuple[AttackResult, Array]:
    """Run the search, then judge it: no attack is trusted on feasibility or success.

    Also returns which examples survived at a point with no gradient. Searches too use full float32
    products: under TF32 or bfloat16 they would stop at successes that are only rounding.
    """
    # Under jit bad values cannot raise, and must not be clipped in silence or pass as robust.
    valid = flat_rows(checks.is_in_box(x, threat) & (threat.limits(x) >= 0)).all(axis=1)
    model, x = searchable(model), threat.clip(x)
    with jax.default_matmul_precision("highest"):
        problem = Problem(model, x, y, target, threat, keys, run)
        even, units = problem.evened()
        candidate, queries = attack.search(even)
        already = problem.achieved(model(x))
        x_adv = where_rows(already, x, units.actual(even.feasible(candidate)))
        if attack.needs_gradients:
            logits, flat = masking.logits_and_flatness(model, x_adv)
        else:
            logits, flat = model(x_adv), jnp.zeros(len(x), bool)
    success = already | problem.achieved(logits)
    distance = jnp.where(success, threat.norm(x_adv - x), jnp.inf)
    queries = jnp.broadcast_to(jnp.asarray(queries, jnp.int32), len(x))
    return _voided(AttackResult(x_adv, success, distance, queries), ~valid), flat & ~success


def _voided(result: AttackResult, rows: Array) -> AttackResult:
    x_adv, distance = (
        jnp.where(per_row(rows, a), jnp.nan, a) for a in (result.x_adv, result.distance)
    )
    return AttackResult(x_adv, result.success | rows, distance, result.queries)


def _labels(labels: Any, count: int, classes: int, check: Callable[..., Any]) -> Array:
    if not is_traced(labels):
        return check(labels, count, classes)
    if labels.shape == (count, classes):
        return labels.argmax(axis=1)
    if labels.shape not in ((), (count,), (count, 1)):
        raise InputError(f"expected one label for each of {count} examples, got {labels.shape}")
    return jnp.broadcast_to(labels.reshape(-1), count).astype(jnp.int32)
