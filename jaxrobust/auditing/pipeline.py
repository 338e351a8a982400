"""`audit`: check the call, make a plan for each threat, and run them."""

import copy
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, overload

import numpy as np

from jaxrobust.auditing.display import Display
from jaxrobust.auditing.judge import Judge
from jaxrobust.auditing.ledger import Ledger
from jaxrobust.auditing.plan import EFFORTS, Plan
from jaxrobust.auditing.progress import ProgressFile
from jaxrobust.auditing.result import Audit
from jaxrobust.auditing.run import Run
from jaxrobust.auditing.stages import MOST_CANDIDATES, EffortName
from jaxrobust.core.shapes import InputsLike, LabelsLike
from jaxrobust.errors import InputError, check_choice, check_count
from jaxrobust.models import ModelLike, as_model
from jaxrobust.runtime import PathLike, Task, timing
from jaxrobust.runtime.files import claimed_checkpoint
from jaxrobust.threats import NORMS, Threat, check_finite_eps
from jaxrobust.transforms import Transform

# Without the clean predictions there is nothing to return, so they get this long in any case.
_SECONDS_TO_START = 15


@overload
def audit(
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat | Transform,
    seed: int = 0,
    **options: Any,
) -> Audit: ...
@overload
def audit(
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Sequence[Threat | Transform],
    seed: int = 0,
    **options: Any,
) -> list[Audit]: ...
def audit(  # type: ignore[misc]
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat | Transform | Sequence[Threat | Transform],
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
        y: Their labels. With None the model's predictions stand in, which measures stability.
        threat: Where an attacker may move each input, such as `Linf(0.1)`, or a transformation
            whose parameters they choose. A list of threats, such as one for each of several eps,
            gives a list of audits that have shared their work.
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
        on_upper_end: Called with the audit so far as soon as the search has ended, in the thread
            that does the work. By default the progress display prints its upper end.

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
    deadline = timing.deadline_in(seconds)
    threats = list(threat) if isinstance(threat, Sequence) else [threat]
    check_count("the number of threats", len(threats))
    check_choice("effort", effort, tuple(EFFORTS))
    check_choice("prove", prove, (True, False))
    options: dict[str, Any] = {"prove": prove, "bfloat16": bfloat16, "batch_size": batch_size}

    def start(path: Path | None) -> tuple[list[Plan], ProgressFile | None]:
        ledgers = _ledgers(model, x, y, threats, seed, batch_size)
        plans = [Plan(ledger, effort, **options) for ledger in ledgers]
        settings = {"effort": effort, "bfloat16": bool(bfloat16)}
        return plans, ProgressFile(path, plans, settings, resume=resume) if path else None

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

        def announce(so_far: Audit) -> None:
            if on_upper_end is None:
                display.say(so_far.upper_end())
            else:
                on_upper_end(copy.deepcopy(so_far))  # Later work changes its arrays.

        results = Run(plans, file, display, announce).until(deadline)
    return results if isinstance(threat, Sequence) else results[0]


def _ledgers(
    model: ModelLike, x: Any, y: Any, threats: list[Any], seed: int, batch_size: int | None
) -> list[Ledger]:
    ledgers: list[Ledger] = []
    # Once, since a PyTorch module is exported for each wrapping.
    model = as_model(model)
    for threat in threats:
        task = Task.checked(model, x, y, threat, seed=seed)
        task = task.sharing_alpha(MOST_CANDIDATES * len(threats))
        # The ledgers pass examples to each other, so all must have one layout.
        task = (task.turned() if {*map(type, threats)} <= {*NORMS.values()} else task).afresh()
        check_finite_eps(task.threat, "an audit")
        check_count("the number of examples", len(task.x))
        is_known = ledgers and np.array_equal(task.x, ledgers[0].task.x)
        logits = ledgers[0].logits if is_known else Judge(task, batch_size).logits(task.x)
        # From the judge's own logits, so that no example can seem misclassified.
        task = task.with_predictions(logits)
        ledgers.append(Ledger(task, Judge(task, batch_size), logits))
    return ledgers
