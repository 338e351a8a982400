"""What all attacks share: the call form, the goal, and the step that judges the result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Integer

from jaxrobust.attacks import masking, on_draws
from jaxrobust.core.checks import check_target
from jaxrobust.core.display import Summarised, median, on_fresh_draws, share
from jaxrobust.core.rows import example_keys, flat_rows, is_traced, per_row, where_rows
from jaxrobust.core.shapes import (
    Array,
    Counts,
    Inputs,
    InputsLike,
    Keys,
    Labels,
    Logits,
    Mask,
    PerExample,
    RandomKey,
    Scalar,
    TargetLike,
)
from jaxrobust.errors import InputError
from jaxrobust.losses import Loss
from jaxrobust.models import Model, ModelLike, achieved, as_model, exact_logits, labels_for, ready
from jaxrobust.models.noise import noise_of, one_draw, with_noise
from jaxrobust.models.searchable import Searchable, searchable
from jaxrobust.threats import (
    Parameters,
    SparseThreat,
    Threat,
    Units,
    check_finite_eps,
    check_inputs,
    check_threat,
    is_in_box,
)

Scorer = Callable[[Inputs], tuple[PerExample, Mask]]
"""From a batch of inputs to the value to maximise, and whether the goal is met."""

# Takes the place of an infinite gradient, and leaves room to scale it.
_STEEPEST = 1e30


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class AttackResult(Summarised):
    """What an attack found, one row per example. A failed attack proves nothing.

    `run_attack` fills it with NumPy arrays, and calling an attack with JAX arrays.
    """

    x_adv: Float[Array | np.ndarray, " batch *features"]
    """An allowed point: the adversarial example, or else the best attempt."""
    success: Bool[Array | np.ndarray, " batch"]
    """Whether the model, run again on `x_adv`, does what the attacker wants."""
    distance: Float[Array | np.ndarray, " batch"]
    """The norm of `x_adv - x` on success, and infinity on failure."""
    queries: Integer[Array | np.ndarray, " batch"]
    """The search's evaluations of the model, without the two that check its result."""
    labelled: bool = field(default=True, kw_only=True, metadata={"static": True})
    """False if `y` was None. The figures then measure stability, not accuracy."""
    alpha: float | None = field(default=None, kw_only=True, metadata={"static": True})
    """For a model that draws noise: the chance that an example's success is only luck."""
    parameters: Float[Array | np.ndarray, "batch count"] | None = field(default=None, kw_only=True)
    """Under a transformation: those that gave `x_adv`, in order; NaN where that is the input."""

    @property
    def robust_accuracy(self) -> float:
        """The share that survived. Untargeted, it is an upper bound on true robust accuracy."""
        return float((~self.success).mean()) if len(self.success) else float("nan")

    def _lines(self) -> list[str]:
        if is_traced(self.success) or not isinstance(self.success, Array | np.ndarray):
            return [f"{type(self).__name__}({vars(self)})"]
        success, distance = np.asarray(self.success), np.asarray(self.distance)
        return [
            f"The attack succeeded on {share(success)} examples.",
            f"Median distance on success: {median(distance[success])}.",
            *([] if self.alpha is None else [on_fresh_draws(self.alpha)]),
            "A stronger attack may succeed on more.",
        ]


@dataclass(frozen=True)
class Problem:
    """A batch to attack, as `Attack.search` receives it."""

    model: Model
    """Gives the logits beneath the model's head, with gradients that pass through rounding."""
    x: Inputs
    y: Labels
    target: Labels | None
    """None if any wrong class will do."""
    threat: Threat
    keys: Keys
    """A random key for each example."""
    run: Scalar | int = 0
    """Which of a stage's runs this is."""
    test: Callable[[Inputs], Mask] | None = None
    """For a model that draws noise: the verdict on fresh draws. A search must not use it."""

    @classmethod
    def of(
        cls,
        model: Model,
        x: Inputs,
        y: Labels,
        target: Labels | None,
        threat: Threat,
        keys: Keys,
        run: Scalar | int = 0,
    ) -> "Problem":
        """From any model. One that draws noise is averaged over draws."""
        test = None
        if noise_of(model) is not None:
            test = partial(on_draws.goal_holds, searchable(model), y, target, keys)
        return cls(on_draws.for_search(model, keys), x, y, target, threat, keys, run, test)

    def achieved(self, logits: Logits) -> Mask:
        """Whether these logits meet the attacker's goal. A mean over a few draws cannot tell."""
        if self.test is not None:
            return ~jnp.isfinite(logits).all(axis=1)
        return achieved(logits, self.y, self.target)

    def holds_at(self, point: Inputs) -> Mask:
        """The verdict on a run's last word."""
        return self.achieved(self.model(point)) if self.test is None else self.test(point)

    def evened(self) -> tuple["Problem", Units]:
        """The same problem in units with one eps for each example, as searches expect."""
        ball, units = self.threat.evened(self.x)
        if units.changes_nothing:
            return replace(self, threat=ball), units
        model = Searchable(lambda inner, point: inner(units.actual(point)), self.model)
        test = None if (own := self.test) is None else lambda point: own(units.actual(point))
        return replace(self, model=model, x=units.x, threat=ball, test=test), units

    def feasible(self, candidate: Inputs) -> Inputs:
        """The allowed point nearest to `candidate`. What is not finite goes back to the input."""
        return feasible(candidate, self.x, self.threat)

    def gain(self, loss: Loss, logits: Logits) -> PerExample:
        """The value to ascend: the loss of the label, or minus the loss of the target."""
        values = loss(logits, self.y if self.target is None else self.target)
        if jnp.shape(values) != self.y.shape:
            raise InputError(f"a loss returns one value per example, got shape {jnp.shape(values)}")
        return values if self.target is None else -values

    def objective(self, loss: Loss) -> Scorer:
        """A function from candidates to their `gain`, and whether they have `achieved` the goal."""

        def score(x_adv: Array) -> tuple[Array, Array]:
            logits = self.model(x_adv)
            return self.gain(loss, logits), self.achieved(logits)

        return score


class Attack(ABC):
    """The base of all attacks. A subclass is a frozen dataclass of settings that defines `search`.

    The search only proposes. Each candidate is projected on the threat and the model is run on it
    again, so no search is trusted on feasibility or success.
    """

    needs_gradients: ClassVar[bool] = True
    """If so, it is refused a model whose gradients do not reach the input."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    @abstractmethod
    def search(self, problem: Problem) -> tuple[Inputs, Counts | int]:
        """Return one candidate per example, and the model evaluations spent on each."""

    def check(self, threat: Threat, *, targeted: bool) -> None:
        """Refuse a threat or a goal that this attack cannot serve."""
        if not is_traced(threat.eps):
            check_finite_eps(threat, type(self).__name__)

    def candidates(self, threat: Threat, classes: int, *, targeted: bool) -> int:
        """How many points are judged for one example. On a noisy model they share alpha."""
        return 1

    def __call__(
        self,
        model: ModelLike,
        x: InputsLike,
        y: TargetLike | None,
        threat: Threat,
        *,
        key: RandomKey | None = None,
        target: TargetLike | None = None,
    ) -> AttackResult:
        """Attack one batch. This is pure, so it works under `jax.jit`.

        The arguments are those of `run_attack`, which also checks the model and makes batches.
        `key` defaults to that of seed 0.
        """
        if is_traced((x, threat)):
            check_threat(threat, jnp.asarray(x).shape)
        else:
            x = check_inputs(x, threat)
        x, labelled = jnp.asarray(x, jnp.float32), y is not None
        whole = ready(as_model(model), x)
        model, targeted = searchable(whole), target is not None
        threat = threat.fitted(x.shape, channels_first=whole.card.has_channels_first(x.shape))
        self.check(threat, targeted=targeted)
        classes = jax.eval_shape(jax.jit(exact_logits), one_draw(model), x).shape[1]
        model = with_noise(model, tests=1 + self.candidates(threat, classes, targeted=targeted))
        if labelled:
            y = _labels(y, len(x), classes, partial(labels_for, whole.card))
        else:
            y = jax.jit(scores)(model, x).argmax(axis=1)
        if target is not None:
            target = _labels(target, len(x), classes, check_target)
        keys = example_keys(jax.random.key(0) if key is None else key, jnp.arange(len(x)))
        threat = threat.aligned(x.shape)
        if self.needs_gradients:
            masking.refuse_disconnected(one_draw(model), x)
        result, flat = solve(self, model, x, y, target, threat, keys)
        result = replace(result, labelled=labelled)
        if not self.needs_gradients:
            return result
        if is_traced(flat):
            return _voided(result, masking.masked_rows(model, x, threat, keys, flat))
        if flat.any():
            masking.refuse(masking.masked_rows(model, x, threat, keys, flat))
        return result


def scores(model: Model, x: Array) -> Array:
    """Those whose largest is the prediction: logits, or for a noisy model its shares of votes."""
    return exact_logits(model, x) if noise_of(model) is None else on_draws.vote_shares(model, x)


def sparse_threat(threat: Threat, attack: str) -> SparseThreat:
    if not isinstance(threat, SparseThreat):
        raise threat.declined(attack)
    return threat


def feasible(candidate: Array, x: Array, threat: Threat) -> Array:
    candidate = jnp.where(jnp.isfinite(candidate), candidate, x)
    return jnp.clip(threat.project(candidate, x), *threat.bounds)


def value_and_gradient(score: Scorer, x: Array) -> tuple[Array, Array, Array]:
    """Return values, successes and input gradients, the last made finite."""
    values, pull_back, success = jax.vjp(score, x, has_aux=True)
    (gradient,) = pull_back(jnp.ones_like(values))
    return values, success, finite(gradient)


def finite(gradient: Array) -> Array:
    return jnp.nan_to_num(gradient, posinf=_STEEPEST, neginf=-_STEEPEST)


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
    valid = flat_rows(is_in_box(x, threat) & (threat.eps_for(x) >= 0)).all(axis=1)
    x, noise, parameters = jnp.clip(x, *threat.bounds), noise_of(model), None
    with jax.default_matmul_precision("highest"):
        problem = Problem.of(model, x, y, target, threat, keys, run)
        even, units = problem.evened()
        candidate, queries = attack.search(even)
        if isinstance(units, Parameters):
            # They cannot be read from a point, so it is they that are projected.
            candidate = even.feasible(candidate)
            found, parameters = units.actual(candidate), units.values(candidate)
        else:
            found = problem.feasible(units.actual(candidate))
        if problem.test is None:
            already, holds = problem.holds_at(x), None
        else:  # In a loop, so that the test is compiled once.
            already, holds = jax.lax.map(problem.test, jnp.stack([x, found]))
        x_adv = where_rows(already, x, found)
        if attack.needs_gradients:
            logits, flat = masking.logits_and_flatness(problem.model, x_adv)
        else:
            logits, flat = problem.model(x_adv), jnp.zeros(len(x), bool)
    success = already | (problem.achieved(logits) if holds is None else holds)
    if parameters is not None:
        parameters = jnp.where(already[:, None], jnp.nan, parameters)
    distance = jnp.where(success, threat.norm(x_adv - x), jnp.inf)
    queries = jnp.broadcast_to(jnp.asarray(queries, jnp.int32), len(x))
    alpha = None if noise is None else noise.alpha
    result = AttackResult(x_adv, success, distance, queries, alpha=alpha, parameters=parameters)
    return _voided(result, ~valid), flat & ~success


def _voided(result: AttackResult, rows: Array) -> AttackResult:
    x_adv = jnp.where(per_row(rows, result.x_adv), jnp.nan, result.x_adv)
    distance = jnp.where(rows, jnp.nan, result.distance)
    return replace(result, x_adv=x_adv, success=result.success | rows, distance=distance)


def _labels(labels: Any, count: int, classes: int, check: Callable[..., Any]) -> Array:
    if not is_traced(labels):
        return check(labels, count, classes)
    if labels.shape == (count, classes):
        return labels.argmax(axis=1)
    if labels.shape not in ((), (count,), (count, 1)):
        raise InputError(f"expected one label for each of {count} examples, got {labels.shape}")
    return jnp.broadcast_to(labels.reshape(-1), count).astype(jnp.int32)
