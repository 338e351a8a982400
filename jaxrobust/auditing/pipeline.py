"""The audit: every threat's plan, run in order, on time, and kept in a file."""

import copy
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, overload

import numpy as np

from jaxrobust.auditing.display import Display
from jaxrobust.auditing.judge import Judge
from jaxrobust.auditing.ledger import Ledger
from jaxrobust.auditing.methods import Finding
from jaxrobust.auditing.plan import EFFORTS, EffortName, Plan
from jaxrobust.auditing.progress import ProgressFile
from jaxrobust.auditing.result import Audit
from jaxrobust.core.shapes import InputsLike, LabelsLike
from jaxrobust.errors import InputError, check_choice, check_count
from jaxrobust.models import ModelLike
from jaxrobust.runtime import PathLike, Task, timing
from jaxrobust.runtime.files import claimed_checkpoint
from jaxrobust.threats import Threat, check_finite_eps

# Without the clean predictions there is nothing to return, so they get this long in any case.
_SECONDS_TO_START = 15


@overload
def audit(
    model: ModelLike, x: InputsLike, y: LabelsLike, threat: Threat, seed: int = 0, **options: Any
) -> Audit: ...
@overload
def audit(
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike,
    threat: Sequence[Threat],
    seed: int = 0,
    **options: Any,
) -> list[Audit]: ...
def audit(  # type: ignore[misc]
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike,
    threat: Threat | Sequence[Threat],
    seed: int = 0,
    *,
    effort: EffortName = "standard",
    prove: bool = True,
    seconds: float | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    bfloat16: bool = False,
    batch_size: int | None = None,
    progress: bool | None = None,
    on_upper_end: Callable[[Audit], object] | None = None,
) -> Audit | list[Audit]:
    """Say of each example whether it is misclassified, broken, certified or undecided.

    A search gives gradients to the examples most likely to fall, and bounds then try to prove the
    rest. True robust accuracy lies between the share that is certified and the share not broken.

    Args:
        model: A classifier, or what `as_model` or `load_model` returned.
        x: The inputs.
        y: Their labels.
        threat: Where an attacker may move each input, such as `Linf(0.1)`. A list of threats, such
            as one for each of several eps, gives a list of audits that have shared their work.
        seed: Each example's draws come from this and its row.
        effort: "quick", "standard" or "thorough", which includes all of AutoAttack's runs. It
            counts work and not time, so it means the same on any machine.
        prove: Whether to seek certificates. Without them the lower end is 0.
        seconds: A cap on the whole call. `Audit.cut_short` names the work that it stopped.
        checkpoint: A file that keeps the work so far.
        resume: Continue from `checkpoint` if it exists.
        overwrite: Replace `checkpoint` if it exists.
        bfloat16: Take the attacks' gradients in bfloat16. Logits and bounds stay float32.
        batch_size: Inputs at once. By default it follows the model's widest layer.
        progress: Whether to show the bracket as it narrows. By default, only on a terminal.
        on_upper_end: Called with the audit so far once the search has ended, if more work is to
            come. By default the progress display prints its upper end.

    Returns:
        The verdicts, the evidence for them, and the `bracket` that follows.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> x, y = [[0.2], [0.55], [0.8], [0.9]], [1, 1, 1, 1]
        >>> result = jrb.audit(model, x, y, jrb.Linf(0.1))
        >>> print(result.verdicts, result.bracket)
        ['misclassified' 'broken' 'certified' 'certified'] (0.5, 0.5)
        >>> [a.bracket for a in jrb.audit(model, x, y, [jrb.Linf(0.01), jrb.Linf(0.35)])]
        [(0.75, 0.75), (0.25, 0.25)]
    """
    deadline, is_several = timing.deadline_in(seconds), isinstance(threat, Sequence)
    threats = list(threat) if isinstance(threat, Sequence) else [threat]
    check_count("the number of threats", len(threats))
    check_choice("effort", effort, tuple(EFFORTS))
    check_choice("prove", prove, (True, False))
    options: dict[str, Any] = {"prove": prove, "bfloat16": bfloat16, "batch_size": batch_size}

    def start(path: Any) -> tuple[list[Plan], ProgressFile | None]:
        ledgers = _ledgers(model, x, y, threats, seed, batch_size)
        plans = [Plan(ledger, effort, **options) for ledger in ledgers]
        settings = {"effort": effort, "bfloat16": bool(bfloat16)}
        return plans, path and ProgressFile(path, plans, settings, resume=resume)

    with (
        claimed_checkpoint(checkpoint, resume=resume, overwrite=overwrite) as path,
        closing(Display(progress, deadline)) as display,
    ):
        try:
            latest = max(deadline, timing.deadline_in(_SECONDS_TO_START))
            plans, file = timing.by_deadline(latest, lambda: start(path))
        except timing.OutOfTime:
            raise InputError(
                f"{seconds:g} seconds are too few to check the model and classify the examples: "
                "allow more, or give fewer examples"
            ) from None
        announce = on_upper_end or (lambda so_far: display.say(so_far.upper_end()))
        results = _Run(plans, file, display, announce).until(deadline)
    return results if is_several else results[0]


def _ledgers(
    model: ModelLike, x: Any, y: Any, threats: list[Threat], seed: int, batch_size: int | None
) -> list[Ledger]:
    ledgers: list[Ledger] = []
    for threat in threats:
        task = Task.of(model, x, y, threat, seed=seed).afresh()
        check_finite_eps(threat, "an audit")
        check_count("the number of examples", len(task.x))
        judge = Judge(task, batch_size)
        is_known = ledgers and np.array_equal(task.x, ledgers[0].task.x)
        ledgers.append(Ledger(task, judge, ledgers[0].logits if is_known else judge.logits(task.x)))
    return ledgers


class _Run:
    """The work goes on in one thread, while the caller's draws, saves and watches the clock."""

    def __init__(
        self,
        plans: list[Plan],
        file: ProgressFile | None,
        display: Display,
        announce: Callable[[Audit], object],
    ) -> None:
        self._plans, self._file, self._display, self._announce = plans, file, display, announce
        self._lock, self._has_ended = threading.Lock(), False

    def until(self, deadline: float) -> list[Audit]:
        try:
            with suppress(timing.OutOfTime):
                timing.by_deadline(deadline, self._work, self._tick)
        finally:
            with self._lock:
                self._has_ended = True
                results = [plan.result() for plan in self._plans]
            if self._file:
                self._file.save(self._lock)
        return results

    def _tick(self) -> None:
        self._display.draw()
        if self._file and self._file.is_due():
            self._file.save(self._lock)

    def _work(self) -> None:
        """Attacks go up from the smallest eps and proofs go down, each handing on its finds."""
        rising = sorted(self._plans, key=lambda plan: plan.ledger.task.threat.eps.max())
        # A compilation keeps only one core busy.
        with timing.meanwhile(step.method.warm_up for step in rising[0].steps):
            for place in range(max(len(plan.steps) for plan in rising)):
                plans = [plan for plan in rising if place < len(plan.steps)]
                plans = plans[::-1] if plans[0].steps[place].proves else plans
                for index, plan in enumerate(plans):
                    self._step(plan, place, [earlier.ledger for earlier in plans[:index]])

    def _step(self, plan: Plan, place: int, earlier: list[Ledger]) -> None:
        step, ledger = plan.steps[place], plan.ledger
        name = step.method.name
        if len(self._plans) > 1:
            name += f" at {ledger.task.threat.eps.max():.4g}"
        self._display.begin(name, ledger)
        for other in earlier:
            examples = other.x_adv, other.stage, other.without_gradients
            self._take(
                ledger, [ledger.proofs_from(other) if step.proves else ledger.rejudged(*examples)]
            )
        self._take(ledger, step.method.work(ledger.undecided, step.budget))
        step.is_finished = True
        if place == 0 and len(plan.steps) > 1 and not self._has_ended:
            self._announce(replace(copy.deepcopy(plan.result()), cut_short=()))

    def _take(self, ledger: Ledger, findings: Iterable[Finding]) -> None:
        for found in findings:
            with self._lock:
                if self._has_ended:
                    raise timing.OutOfTime
                ledger.record(found)
            self._display.advance(found.done)
