"""The audit's order of work: the cheapest way to decide an example comes first."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust import checks, devices, losses
from jaxrobust.arrays import flat_rows
from jaxrobust.attacks import FMN, PGD, AutoAttack, Stage
from jaxrobust.attacks.base import exact_logits, value_and_gradient
from jaxrobust.auditing.result import BOUNDS, CLEAN, Audit
from jaxrobust.auditing.state import State, kept_in
from jaxrobust.batching import batch_size_for, map_batches
from jaxrobust.certify.deterministic import Effort, Prover
from jaxrobust.errors import UnsupportedOperation, check_count
from jaxrobust.evaluate import Batch, Task
from jaxrobust.io.files import PathLike
from jaxrobust.model import Model
from jaxrobust.searchable import has_steps, searchable
from jaxrobust.threats import Threat

_CHEAP = Stage("PGD", PGD(10))
_PILOT, _MORE_STARTS = 8, 10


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
    task = Task.of(model, x, y, threat, seed=seed).afresh()
    checks.check_finite_eps(threat, "an audit")
    check_count("the number of examples", len(task.x))
    logits, safety, flat = map_batches(
        lambda rows: _inspect(task.model, task.batch(rows)),
        np.arange(len(task.x)),
        batch_size_for(task.model, task.x, len(task.x), batch_size),
        "predict",
        progress,
    )
    first, *rest = AutoAttack().stages(threat, task.classes, targeted=False)
    # New starts of APGD go on breaking examples that AutoAttack as a whole misses.
    strong = [first._replace(runs=first.runs + _MORE_STARTS), Stage("FMN", FMN()), *rest]
    plan = [_CHEAP.name, BOUNDS, *(stage.name for stage in strong for _ in range(stage.runs))]
    state, notes = State(task, logits, plan), []
    if has_steps(task.model, task.x[np.zeros(2, int)]):
        notes.append("The model rounds or stops gradients, so attacks took them straight through.")
    attacked = task.with_bfloat16_gradients() if bfloat16 else task
    with kept_in(checkpoint, state, resume=resume, overwrite=overwrite):
        _attack(attacked, state, _CHEAP, 0, batch_size, progress)
        notes += _certify(task, state, safety, batch_size, progress)
        for stage in strong:
            _attack(attacked, state, stage, plan.index(stage.name), batch_size, progress)
    flat &= state.stage != CLEAN
    stages = state.stage.astype(str)
    return Audit(threat, seed, task.y, stages, state.x_adv, state.margin, flat, tuple(notes))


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
        if not len(waiting := state.waiting(first_step + run)):
            continue
        for rows, found, _ in task.attack(stage, run, waiting, size, progress):
            state.record_attack(first_step + run, rows, found)


def _certify(
    task: Task, state: State, safety: np.ndarray, batch_size: int | None, progress: bool | None
) -> list[str]:
    """Try the safest examples first. If bounds prove none of those, they are hopeless."""
    step = state.plan.index(BOUNDS)
    survivors = np.flatnonzero(~np.isin(state.stage, (CLEAN, _CHEAP.name)))
    ranked = survivors[np.argsort(-safety[survivors], kind="stable")]
    try:
        prover = Prover(task, Effort(), batch_size=batch_size)
        for group in ranked[:_PILOT], ranked[_PILOT:]:
            for rows, margin in prover.margins(
                np.intersect1d(group, state.waiting(step)), progress
            ):
                state.record_bounds(step, rows, margin)
            if len(ranked) > _PILOT and not (state.stage == BOUNDS).any():
                return [
                    f"Bounds proved none of the {_PILOT} safest examples, so the rest were not "
                    "tried. Interval-bound training gives a model that can be certified."
                ]
    except UnsupportedOperation as error:
        return [f"Nothing is certified: {error}."]
    return []


@devices.split_rows
def _inspect(model: Model, batch: Batch) -> tuple[Array, Array, Array]:
    """The logits; how many times eps the linearised model is from its boundary; if it is flat."""
    x, y, threat = batch.x, batch.y, batch.threat
    beneath = searchable(model, straight_through=False)
    margin, _, gradient = value_and_gradient(lambda x: (losses.margin(beneath(x), y), y), x)
    drop = jnp.linalg.norm(flat_rows(gradient * threat.limits(x)), threat.dual_order, axis=1)
    return exact_logits(model, x), -margin / drop, ~flat_rows(gradient != 0).any(axis=1)
