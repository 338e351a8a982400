"""What each effort does, and in which order."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from jaxrobust.attacks import FMN, AutoAttack, Stage
from jaxrobust.auditing.ledger import Ledger
from jaxrobust.auditing.methods import Method, Runs
from jaxrobust.auditing.proving import Proving
from jaxrobust.auditing.result import MISCLASSIFIED, Audit
from jaxrobust.auditing.search import Search
from jaxrobust.errors import InputError
from jaxrobust.runtime import Task, chance_hint

EffortName = Literal["quick", "standard", "thorough"]


class Budgets(NamedTuple):
    patience: int
    branching: int
    with_autoattack: bool = False


EFFORTS: dict[EffortName, Budgets] = {
    "quick": Budgets(patience=5, branching=3),
    "standard": Budgets(patience=36, branching=30),
    "thorough": Budgets(patience=180, branching=600, with_autoattack=True),
}


@dataclass
class Step:
    method: Method
    budget: int
    proves: bool = False
    is_finished: bool = False


class Plan:
    """The steps for one threat. The search is first, so that the upper end is known early."""

    def __init__(
        self,
        ledger: Ledger,
        effort: EffortName,
        *,
        prove: bool,
        bfloat16: bool,
        batch_size: int | None,
    ) -> None:
        task, budgets, self.ledger = ledger.task, EFFORTS[effort], ledger
        attacked = task.with_bfloat16_gradients() if bfloat16 else task
        self._search = Search(task, attacked, ledger.judge)
        self.steps, self._notes = [Step(self._search, budgets.patience)], []
        if prove:
            bounds = Proving(ledger, self._search.safety, batch_size)
            self.steps.append(Step(bounds, budgets.branching, proves=True))
        else:
            self._notes.append("No proof was asked for.")
        for stage in _published_stages(task) if budgets.with_autoattack else ():
            self.steps.append(Step(Runs(attacked, stage, batch_size), stage.runs))

    def memory(self) -> dict[str, np.ndarray]:
        methods = [step.method for step in self.steps]
        return {f"{m.name}/{name}": array for m in methods for name, array in m.memory.items()}

    def result(self) -> Audit:
        """So far. It shares the ledger's arrays."""
        ledger, task = self.ledger, self.ledger.task
        is_idle = not ledger.undecided.any()
        return Audit(
            threat=task.given_threat or task.threat,
            seed=task.seed,
            y=task.y,
            stage=ledger.stage.astype(str),
            x_adv=task.as_given(ledger.x_adv),
            margin=ledger.margin,
            zero_gradient=self._search.zero_gradient & (ledger.verdicts != MISCLASSIFIED),
            notes=(*(note for step in self.steps for note in step.method.notes), *self._notes),
            verdicts=ledger.verdicts.astype(str),
            without_gradients=ledger.without_gradients,
            false_gradient=self._search.false_gradient,
            cut_short=tuple(s.method.name for s in self.steps if not (s.is_finished or is_idle)),
            labelled=task.labelled,
            proofs_sought=any(step.proves for step in self.steps),
            hint=chance_hint(ledger.logits, task.y) if task.labelled else "",
        )


def _published_stages(task: Task) -> list[Stage]:
    """AutoAttack's, with its own draws, and FMN. There are none for a threat that they decline."""
    try:
        *by_gradients, square = AutoAttack().stages(task.threat, task.classes, targeted=False)
    except InputError:
        return []
    return [*by_gradients, Stage("FMN", FMN()), square]
