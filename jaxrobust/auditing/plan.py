"""What each effort does, and in which order."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxrobust.attacks import Stage
from jaxrobust.auditing.ledger import Ledger
from jaxrobust.auditing.methods import Method, Runs
from jaxrobust.auditing.proving import Proving
from jaxrobust.auditing.result import MISCLASSIFIED, Audit
from jaxrobust.auditing.search import Search
from jaxrobust.auditing.stages import (
    EffortName,
    first_stages,
    needs_stages_alone,
    published_stages,
)
from jaxrobust.models import noise_of
from jaxrobust.runtime import chance_hint


class Budgets(NamedTuple):
    patience: int
    branching: int
    with_autoattack: bool = False


EFFORTS: dict[EffortName, Budgets] = {
    "quick": Budgets(patience=5, branching=3),
    "standard": Budgets(patience=36, branching=30),
    "thorough": Budgets(patience=180, branching=600, with_autoattack=True),
}
# Under a sparse threat the search only takes the easy examples, and ranks the rest for proofs.
_SPARSE_PATIENCE = 1


@dataclass
class Step:
    method: Method
    budget: int
    proves: bool = False
    is_finished: bool = False


class Plan:
    """The steps for one threat. Attacks are first, so that the upper end is known early."""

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
        self.steps, self._notes = list[Step](), list[str]()

        def add(stages: list[Stage]) -> None:
            self.steps += [Step(Runs(attacked, stage, batch_size), stage.runs) for stage in stages]

        self._search = None if needs_stages_alone(task) else Search(task, attacked, ledger.judge)
        if self._search is not None:
            patience = _SPARSE_PATIENCE if task.threat.is_sparse else budgets.patience
            self.steps.append(Step(self._search, patience))
        add(first_stages(task, effort))
        self.attacks_first = len(self.steps)
        if not prove:
            self._notes.append("No proof was asked for.")
        elif self._search is None:
            what = "a model that draws noise" if noise_of(task.model) else "a transformation"
            self._notes.append(f"Nothing is certified: bounds do not apply to {what}.")
        else:
            bounds = Proving(ledger, self._search.safety, batch_size)
            self.steps.append(Step(bounds, budgets.branching, proves=True))
        if budgets.with_autoattack and self._search is not None:
            add(published_stages(task))

    def memory(self) -> dict[str, np.ndarray]:
        methods = [step.method for step in self.steps]
        return {f"{m.name}/{name}": array for m in methods for name, array in m.memory.items()}

    def result(self) -> Audit:
        """So far. It shares the ledger's arrays."""
        ledger, task, noise = self.ledger, self.ledger.task, noise_of(self.ledger.task.model)
        is_idle = not ledger.undecided.any()
        return Audit(
            threat=task.given_threat or task.threat,
            seed=task.seed,
            y=task.y,
            stage=ledger.stage.astype(str),
            x_adv=task.as_given(ledger.x_adv),
            margin=ledger.margin,
            zero_gradient=self.steps[0].method.memory["zero_gradient"]
            & (ledger.verdicts != MISCLASSIFIED),
            notes=(*(note for step in self.steps for note in step.method.notes), *self._notes),
            verdicts=ledger.verdicts.astype(str),
            without_gradients=ledger.without_gradients,
            false_gradient=self._search is not None and self._search.false_gradient,
            cut_short=tuple(s.method.name for s in self.steps if not (s.is_finished or is_idle)),
            labelled=task.labelled,
            proofs_sought=any(step.proves for step in self.steps),
            hint=chance_hint(ledger.logits, task.y) if task.labelled else "",
            alpha=None if noise is None else noise.alpha,
            when_noisy="" if noise is None else noise.in_words(),
        )
