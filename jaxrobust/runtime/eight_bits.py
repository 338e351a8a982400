"""Adversarial examples that survive being saved as 8-bit images."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import AttackResult, Problem, value_and_gradient
from jaxrobust.core.rows import flat_rows, per_row, where_rows
from jaxrobust.core.shapes import InputsLike, LabelsLike, TargetLike
from jaxrobust.errors import InputError, check_count
from jaxrobust.models import Model, ModelLike, achieved, noise_of
from jaxrobust.models.searchable import searchable
from jaxrobust.runtime import devices
from jaxrobust.runtime.batching import map_batches
from jaxrobust.runtime.tasks import Batch, Task, all_logits
from jaxrobust.threats import BUILT_IN, Threat

WHITE = 255
# In float32, 255 times a byte over 255 is not quite that byte, and nor is 255 times 2/255 quite 2.
_NEAR_A_LEVEL, _SLACK = 1e-4, 1 + 1e-6
_BISECTIONS = 12
# A step of the repair, as a share of the change so far.
_STEP = 0.1
# A smaller lead than this share of a logit may not survive another batch's rounding.
_CLEAR = 1e-4


def round_to_8_bits(
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat,
    result: AttackResult,
    target: TargetLike | None = None,
    *,
    steps: int = 30,
    batch_size: int | None = None,
) -> AttackResult:
    """Move an attack's examples to multiples of 1/255 that are still allowed and adversarial.

    Plain rounding often leaves the ball or undoes the attack. Each example is rounded within the
    ball, and where that is not enough, gradient steps look for another 8-bit image.

    Args:
        model: The one that was attacked.
        x: The inputs that were attacked, in [0, 1].
        y: Their labels, or None.
        threat: `Linf`, `L2`, `L1`, `L0` or `Patch`, as it was attacked.
        result: What the attack returned.
        target: The attack's, if it had one.
        steps: The most gradient steps for an example. With 0 the model needs no gradient.
        batch_size: Inputs at once.

    Returns:
        The same form of result. Where `success` holds, `round(255 * x_adv)` loses nothing.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> x, threat = [[128 / 255], [130 / 255]], jrb.Linf(2.7 / 255)
        >>> result = jrb.run_attack(model, x, None, threat)
        >>> print(result.success, jrb.round_to_8_bits(model, x, None, threat, result).success)
        [ True  True] [ True False]
    """
    check_count("steps", steps, 0)
    task = Task.of(model, x, y, threat, target)
    threat = task.threat
    if noise_of(task.model) is not None:
        raise InputError("8-bit images need a model that draws no noise")
    if type(threat) not in BUILT_IN or threat.lower.min() < 0 or threat.upper.max() > 1:
        raise InputError("8-bit images need Linf, L2, L1, L0 or Patch, with bounds within [0, 1]")
    if result.x_adv.shape != task.x.shape:
        raise InputError(f"x has shape {task.x.shape}, the attacked inputs {result.x_adv.shape}")
    x_adv, rows = np.array(result.x_adv), np.flatnonzero(result.success)
    success, size = np.zeros(len(x_adv), bool), task.batch_size(batch_size)

    def search(part: np.ndarray) -> Any:
        return _search((task.model, _Steps(steps)), (task.batch(part), x_adv[part]))

    if len(rows):
        levels, is_allowed = map_batches(search, rows, size, "8 bits", False)
        images = np.divide(levels, np.float32(WHITE))  # Just as a saved file is read.
        goal = task.y[rows], None if task.target is None else task.target[rows]
        success[rows] = is_allowed & achieved(all_logits(task.model, images, size), *goal)
        x_adv[success] = images[success[rows]]
    distance = np.where(success, threat.aligned(x_adv.shape).norm(x_adv - task.x), np.inf)
    queries = np.array(result.queries)
    return AttackResult(x_adv, success, distance.astype("f4"), queries, labelled=task.labelled)


@jax.tree_util.register_static
class _Steps(int):
    """Static, so that without steps no gradient is traced."""


class _State(NamedTuple):
    step: Array
    point: Array
    """Not rounded, so that small steps add up."""
    levels: Array
    is_done: Array


@devices.split_rows
def _search(common: tuple[Model, int], rows: tuple[Batch, Array]) -> tuple[Array, Array]:
    (model, steps), (batch, x_adv) = common, rows
    x, threat, rounded = batch.x, batch.threat, partial(_rounded, batch.threat, batch.x)
    problem = Problem(searchable(model), x, batch.y, batch.target, threat, batch.keys())
    loss = losses.margin if batch.target is None else losses.log_odds
    length = _STEP * jnp.maximum(threat.norm(x_adv - x), 1 / WHITE)

    def score(point: Array) -> tuple[Array, Array]:
        logits = problem.model(point)
        return problem.gain(loss, logits), logits

    def step(state: _State) -> _State:
        levels = rounded(state.point)
        _, logits, gradient = value_and_gradient(score, levels / WHITE)
        success, (best, next_best) = problem.achieved(logits), lax.top_k(logits, 2)[0].T
        is_clear = success & (best - next_best > _CLEAR * jnp.maximum(jnp.abs(best), 1))
        kept = where_rows(success & ~state.is_done, levels, state.levels)
        point = threat.ascend(state.point, x, gradient, length)
        return _State(state.step + 1, point, kept, state.is_done | is_clear)

    def unfinished(state: _State) -> Array:
        return (state.step <= steps) & ~state.is_done.all()

    state = _State(jnp.int32(0), x_adv, rounded(x_adv), jnp.zeros(len(x), bool))
    if steps:
        with jax.default_matmul_precision("highest"):
            state = lax.while_loop(unfinished, step, state)
    return state.levels, _is_allowed(threat, x, state.levels)


def _in_levels(values: Array) -> Array:
    levels = WHITE * values
    return jnp.where(jnp.abs(levels - jnp.rint(levels)) < _NEAR_A_LEVEL, jnp.rint(levels), levels)


def _rounded(threat: Threat, x: Array, point: Array) -> Array:
    """The levels nearest to `point`, or to the last place on the way there that is allowed."""
    start, reach = _in_levels(x), _in_levels(threat.limits(x))
    lowest = jnp.ceil(jnp.maximum(start - reach, _in_levels(threat.lower)))
    highest = jnp.floor(jnp.minimum(start + reach, _in_levels(threat.upper)))

    def at(share: Array) -> Array:
        return jnp.clip(jnp.rint(start + per_row(share, x) * WHITE * (point - x)), lowest, highest)

    def narrow(halvings: Array, share: Array) -> Array:
        further = share + 0.5**halvings
        return jnp.where((further <= 1) & _is_allowed(threat, x, at(further)), further, share)

    return at(lax.fori_loop(0, _BISECTIONS, narrow, jnp.zeros(len(x), jnp.float32)))


def _is_allowed(threat: Threat, x: Array, levels: Array) -> Array:
    change, eps = (levels - _in_levels(x)) / WHITE, threat.eps_for(x)
    in_box = (levels >= _in_levels(threat.lower)) & (levels <= _in_levels(threat.upper))
    may_move = flat_rows(in_box & ((change == 0) | (eps > 0))).all(axis=1)
    return may_move & (threat.norm(change) <= threat.radius(x) * _SLACK)
