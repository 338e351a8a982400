"""Model Mimic as published (Lukyanov et al., arXiv:2410.15889): one target at a time."""

from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np
from flax import nnx
from jax import Array

from jaxrobust.attacks import PGD, Problem
from jaxrobust.blackbox.answers import with_classes
from jaxrobust.blackbox.architectures import DenseStudent
from jaxrobust.blackbox.groups import Group
from jaxrobust.blackbox.ledger import Ledger
from jaxrobust.blackbox.student import Start, Student, expected
from jaxrobust.errors import InputError, check_count, check_counts
from jaxrobust.training import Distillation, Objective


@dataclass(frozen=True)
class Published:
    """The method as published, by Lukyanov et al. (arXiv:2410.15889).

    Each round trains a new student on the target's data, and queries its adversarial examples.
    A target costs 1 + rounds * candidates queries, or `max_queries` if that is less.

    Args:
        rounds: N in the paper. By default as many as `max_queries` allows.
        candidates: l in the paper.
        train_steps: Training steps for each student.
        attack: The attack on the student. The paper's is `PGD(direction="sign")`.
        objective: What the student minimises, given the teacher's logits.
        stop_early: Leave a target after the first round in which a candidate transfers.
    """

    rounds: int | None = None
    candidates: int = 10
    train_steps: int = 300
    attack: PGD = field(default=PGD(20, direction="sign"))
    objective: Objective = field(default=Distillation())
    stop_early: bool = False

    def __post_init__(self) -> None:
        check_count("rounds", 1 if self.rounds is None else self.rounds)
        check_counts(candidates=self.candidates, train_steps=self.train_steps)
        if not self.attack.random_start and self.candidates > 1:
            raise InputError("the attack needs a random start, or all candidates are the same")

    def run(self, ledger: Ledger, start: Start) -> None:
        """Called by `model_mimic`."""
        budget = min(ledger.budget, (self.rounds or ledger.budget) * self.candidates)
        finite = not isinstance(self.objective, Distillation)
        # Its students have the classes that were seen on the targets.
        logits = with_classes(start.holdout.logits, start.clean.logits.shape[1])
        start = start._replace(holdout=start.holdout._replace(logits=logits))
        for row in np.flatnonzero(ledger.attacked).tolist():
            data, net = start.data([row]), start.net
            net = DenseStudent(*data, nnx.Rngs(ledger.terms.seed)) if net is None else net
            student = Student(net, *data, budget)
            group = Group(ledger, np.array([row]), self.candidates)
            for spent in range(0, budget, self.candidates):
                student.restart()
                key = jax.random.fold_in(ledger.key, len(ledger.x) + spent)
                student.fit(self.objective, self.train_steps, key, finite=finite)
                rows = np.full(min(self.candidates, budget - spent), row)
                x = group.propose(_attack, rows, student.model, self.attack)
                x, logits, _ = ledger.ask(rows, x, partial(expected, student.model, ledger))
                ledger.diagnostics.append(student.diagnose(ledger, start.clean, rows, x, logits))
                ledger.students.append(student.state.net)
                student.add(x, logits)
                if self.stop_early and ledger.has_transferred(row):
                    break


def _attack(problem: Problem, best: Array, attack: PGD) -> Array:
    return attack.search(problem)[0]
