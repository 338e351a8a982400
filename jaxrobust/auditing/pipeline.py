"""The audit's order of work: the cheapest way to decide an example comes first."""

from functools import partial

import numpy as np
from jax import Array

from jaxrobust import losses
from jaxrobust.attacks import FMN, PGD, AutoAttack, Stage
from jaxrobust.attacks.base import value_and_gradient
from jaxrobust.auditing.progress import AuditProgress, kept_in
from jaxrobust.auditing.result import CERTIFIED, MISCLASSIFIED, UNDECIDED, Audit
from jaxrobust.bounds.margins import Effort
from jaxrobust.certify.prover import Prover
from jaxrobust.core.rows import flat_rows
from jaxrobust.core.shapes import InputsLike, LabelsLike
from jaxrobust.errors import InputError, UnsupportedOperation, check_count
from jaxrobust.models import Model, ModelLike, exact_logits
from jaxrobust.models.searchable import has_steps, searchable
from jaxrobust.runtime import Batch, PathLike, Task, devices
from jaxrobust.threats import Threat, check_finite_eps

_CHEAP = Stage("PGD", PGD(10))
_BOUNDS = "bounds"
# Bounds that prove none of this many of the safest examples are hopeless.
_PILOT = 8
# New starts of APGD go on breaking examples that AutoAttack as a whole misses.
_MORE_STARTS = 10
_FOR_ANY_THREAT = Stage("Long PGD", PGD(100, restarts=_MORE_STARTS))


def audit(
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike,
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

    A cheap attack runs first, then bound propagation, then AutoAttack and FMN on what is left. True
    robust accuracy lies between the share that is certified and the share that is not broken.

    Args:
        model: A classifier, or what `as_model` or `load_model` returned.
        x: The inputs.
        y: Their labels.
        threat: Where an attacker may move each input, such as `Linf(0.1)`.
        seed: Each example's draws come from this and its row.
        checkpoint: A file that keeps the verdicts so far.
        resume: Continue from `checkpoint` if it exists.
        overwrite: Replace `checkpoint` if it exists.
        bfloat16: Take the attacks' gradients in bfloat16. Logits and bounds stay float32.
        batch_size: Inputs at once. By default it follows the model's widest layer.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        The verdicts, the evidence for them, and the `bracket` that follows.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> result = jrb.audit(model, [[0.2], [0.55], [0.8], [0.9]], [1, 1, 1, 1], jrb.Linf(0.1))
        >>> print(result.verdicts, result.bracket)
        ['misclassified' 'broken' 'certified' 'certified'] (0.5, 0.5)
    """
    task = Task.of(model, x, y, threat, seed=seed).afresh()
    check_finite_eps(threat, "an audit")
    check_count("the number of examples", len(task.x))
    logits, safety, flat = task.map(_inspect, task.batch_size(batch_size), "predict", progress)
    strong, notes = _strong_attacks(task)
    plan = [_CHEAP.name, _BOUNDS, *(stage.name for stage in strong for _ in range(stage.runs))]
    state = AuditProgress(task, logits, plan)
    if has_steps(task.model, task.x[np.zeros(2, int)]):
        notes.append("The model rounds or stops gradients, so attacks took them straight through.")
    attacked = task.with_bfloat16_gradients() if bfloat16 else task

    def attack(stage: Stage) -> None:
        first = plan.index(stage.name)
        waiting = partial(state.waiting, first)
        runs = attacked.attack_survivors(stage, waiting, batch_size, progress)
        for run, rows, found, _ in runs:
            state.record_attack(first + run, rows, found)

    with kept_in(checkpoint, state, resume=resume, overwrite=overwrite):
        attack(_CHEAP)
        notes += _certify(task, state, safety, batch_size, progress)
        for stage in strong:
            attack(stage)
    verdicts, stages = state.verdicts.astype(str), state.stage.astype(str)
    evidence = state.x_adv, state.margin, flat & (verdicts != MISCLASSIFIED)
    return Audit(threat, seed, task.y, stages, *evidence, tuple(notes), verdicts)


def _strong_attacks(task: Task) -> tuple[list[Stage], list[str]]:
    """The stages that follow bounds, and a note if the threat rules out the usual ones."""
    try:
        first, *rest = AutoAttack().stages(task.threat, task.classes, targeted=False)
    except InputError as error:
        return [_FOR_ANY_THREAT], [f"Only PGD attacked, so the upper end may be loose: {error}."]
    return [first._replace(runs=first.runs + _MORE_STARTS), Stage("FMN", FMN()), *rest], []


def _certify(
    task: Task,
    state: AuditProgress,
    safety: np.ndarray,
    batch_size: int | None,
    progress: bool | None,
) -> list[str]:
    """Try the safest examples first. If bounds prove none of those, they are hopeless."""
    step = state.plan.index(_BOUNDS)
    # With those that later steps decided, so that a resumed audit has the same pilot.
    survivors = np.flatnonzero((state.verdicts == UNDECIDED) | (state.passed > step))
    ranked = survivors[np.argsort(-safety[survivors], kind="stable")]
    try:
        prover = Prover(task, Effort(), batch_size=batch_size)
        for group in ranked[:_PILOT], ranked[_PILOT:]:
            waiting = np.intersect1d(group, state.waiting(step))
            for rows, margin in prover.margins(waiting, progress):
                state.record_bounds(step, rows, margin)
            if len(ranked) > _PILOT and CERTIFIED not in state.verdicts:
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
    safety = -margin / threat.ball_drop(gradient, x)
    return exact_logits(model, x), safety, ~flat_rows(gradient != 0).any(axis=1)
