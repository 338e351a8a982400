"""The audit's order of work: the cheapest way to decide an example comes first."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust import checks, devices, losses
from jaxrobust.arrays import flat_rows
from jaxrobust.attacks import FMN, PGD, AutoAttack, Stage
from jaxrobust.attacks.base import achieved, exact_logits, finite
from jaxrobust.auditing.result import BOUNDS, CLEAN, Audit
from jaxrobust.auditing.state import State
from jaxrobust.batching import batch_size_for, map_batches
from jaxrobust.certify.deterministic import Effort, bound_rows
from jaxrobust.errors import UnsupportedOperation, check_count
from jaxrobust.evaluate import Batch, Task
from jaxrobust.io.files import PathLike
from jaxrobust.model import Model
from jaxrobust.rewrites import with_straight_through
from jaxrobust.threats import Threat

_CHEAP = Stage("PGD", PGD(10))
_PILOT, _MORE_STARTS = 8, 10
_ROWS_BETWEEN_SAVES = 512


def audit(
    model: Any,
    x: Any,
    y: Any,
    threat: Threat,
    seed: int = 0,
    *,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    bfloat16: bool = False,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Audit:
    """Say of each example whether it is misclassified, broken, certified or undecided.

    A cheap attack runs first, then bound propagation, then AutoAttack and FMN on what is left.

    Args:
        checkpoint: A file that keeps the verdicts so far.
        resume: Continue from `checkpoint` if it exists.
        bfloat16: Take the attacks' gradients in bfloat16. Logits and bounds stay float32.
    """
    task = Task.of(model, x, y, threat, seed=seed)
    checks.check_finite_eps(threat, "an audit")
    check_count("the number of examples", len(task.x))
    logits, lead, slope = map_batches(
        lambda rows: _inspect((task.model, task.box), task.batch(rows)),
        np.arange(len(task.x)),
        batch_size_for(task.model, task.x, len(task.x), batch_size),
        "predict",
        progress,
    )
    first, *rest = AutoAttack().stages(threat, task.classes, targeted=False)
    # New starts of APGD go on breaking examples that AutoAttack as a whole misses.
    strong = [first._replace(runs=first.runs + _MORE_STARTS), Stage("FMN", FMN()), *rest]
    plan = [_CHEAP.name, BOUNDS, *(stage.name for stage in strong for _ in range(stage.runs))]
    state, notes = State(task, logits, plan, checkpoint, resume=resume, overwrite=overwrite), []
    state.stage[achieved(logits, task.y)] = CLEAN

    attacked = task
    if (surrogate := with_straight_through(task.model, task.x)) is not None:
        attacked = replace(task, model=surrogate)
        notes.append("The model rounds or stops gradients, so attacks took them straight through.")
    if bfloat16:
        attacked = attacked.with_bfloat16_gradients()
    try:
        _attack(attacked, state, _CHEAP, 0, batch_size, progress)
        # By the linearised model: how many times eps it would take to reach the boundary.
        with np.errstate(divide="ignore", invalid="ignore"):
            safety = lead / (slope * threat.eps)
        notes += _certify(task, state, safety, progress)
        for stage in strong:
            _attack(attacked, state, stage, plan.index(stage.name), batch_size, progress)
    finally:
        state.save()
    devices.wait_for_all()
    flat = (slope == 0) & (state.stage != CLEAN)
    stages = state.stage.astype(str)
    return Audit(threat, seed, task.y, stages, state.x_adv, state.margin, flat, tuple(notes))


def _in_turn(state: State, step: int, rows: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(rows), _ROWS_BETWEEN_SAVES):
        part = rows[start : start + _ROWS_BETWEEN_SAVES]
        yield part
        state.passed[part] = step + 1
        state.save(only_if_due=True)


def _attack(
    task: Task,
    state: State,
    stage: Stage,
    first_step: int,
    batch_size: int | None,
    progress: bool | None,
) -> None:
    size = task.stage_batch_size(batch_size, int((state.stage == "").sum()))
    for run in range(stage.runs):
        for rows in _in_turn(state, first_step + run, state.waiting(first_step + run)):
            found = task.attack(stage, run, rows, size, progress)
            state.x_adv[rows[found.success]] = found.x_adv[found.success]
            state.stage[rows[found.success]] = stage.name


def _certify(task: Task, state: State, safety: np.ndarray, progress: bool | None) -> list[str]:
    """Try the safest examples first. If bounds prove none of those, they are hopeless."""
    step = state.plan.index(BOUNDS)
    survivors = np.flatnonzero(~np.isin(state.stage, (CLEAN, _CHEAP.name)))
    ranked = survivors[np.argsort(-safety[survivors], kind="stable")]
    for group in ranked[:_PILOT], ranked[_PILOT:]:
        try:
            for rows in _in_turn(state, step, np.intersect1d(group, state.waiting(step))):
                found = bound_rows(task, rows, Effort(), progress)
                state.margin[rows] = found.margin
                state.stage[rows[found.certified]] = BOUNDS
        except UnsupportedOperation as error:
            return [f"Nothing is certified: {error}."]
        if len(ranked) > _PILOT and not (state.stage == BOUNDS).any():
            return [
                f"Bounds proved none of the {_PILOT} safest examples, so the rest were not tried. "
                "Interval-bound training gives a model that can be certified."
            ]
    return []


@devices.split_rows
def _inspect(common: tuple[Model, Threat], batch: Batch) -> tuple[Array, Array, Array]:
    """The logits, the label's lead, and the dual norm of the lead's gradient."""
    (model, threat), x, y = common, batch.x, batch.y
    gradient = jax.grad(lambda x: losses.margin(model(x), y).sum())(x)
    slope = jnp.linalg.norm(flat_rows(finite(gradient)), threat.dual_order, axis=1)
    logits = exact_logits(model, x)
    return logits, -losses.margin(logits, y), slope
