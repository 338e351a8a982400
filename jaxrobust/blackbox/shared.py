"""Model Mimic for few queries: one student for all targets, which guides a search at each."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from jaxrobust.attacks import PGD
from jaxrobust.blackbox.belief import WINDOW
from jaxrobust.blackbox.groups import GROUP_SIZE, groups
from jaxrobust.blackbox.ledger import Ledger
from jaxrobust.blackbox.prior import Prior
from jaxrobust.blackbox.search import Search
from jaxrobust.blackbox.slopes import SharedStudent
from jaxrobust.blackbox.student import Start, expected
from jaxrobust.blackbox.transfer import Transfer
from jaxrobust.core.rows import evenly_spaced
from jaxrobust.errors import check_count
from jaxrobust.training import LogitMatching, Objective

# A round has this many queries, and one more for this many spent, so that training stays cheap.
_SHORTEST_ROUND, _SPENT_PER_QUERY = 3, 5
# An untrained student gets this many rounds' worth of steps.
_FIRST_TRAINING = 3
# A group's recent queries take at most this much memory.
_GROUP_BYTES = 2**29
_DIAGNOSED = 512


@dataclass(frozen=True)
class Shared:
    """The default. Every answer, for any target, trains one student in values and in slopes.

    A round trains the student and attacks it. Each further query follows the slope that the
    student, any surrogates and the target's own answers agree on, each trusted as far as it has
    foretold answers. Where plain search makes more progress, it gets more of the queries. A target
    stops once fooled.

    Args:
        train_steps: The student's training steps per round.
        attack: The white-box attack on the student.
        objective: What the student minimises, given the teacher's logits. The error in its slopes
            is added to this.
    """

    train_steps: int = 60
    attack: PGD = field(default=PGD(10))
    objective: Objective = field(default=LogitMatching())

    def __post_init__(self) -> None:
        check_count("train_steps", self.train_steps)

    def run(self, ledger: Ledger, start: Start) -> None:
        """Called by `model_mimic`."""
        student = SharedStudent(ledger, start, self.objective, ledger.budget)
        prior = Prior(ledger.x, student.random)
        student.learn((_FIRST_TRAINING - 1) * self.train_steps)
        each = min(WINDOW, ledger.budget) * ledger.x[0].nbytes
        for group in groups(ledger, int(np.clip(_GROUP_BYTES // each, 1, GROUP_SIZE))):
            search = Search(group, start.clean, (student.model, *start.surrogates), prior)
            while len(rows := ledger.open_rows(group.rows)):
                student.learn(self.train_steps)
                search.refresh(rows, (student.model, *start.surrogates))
                rows, x, logits = self._round(search, student, start)
                sample = evenly_spaced(student.size, _DIAGNOSED)
                ledger.diagnostics.append(
                    student.diagnose(ledger, start.clean, rows, x, logits, sample)
                )
                student.add_answers(rows, x, logits)

    def _round(self, search: Search, student: SharedStudent, start: Start) -> list[np.ndarray]:
        ledger, group, asked = search.ledger, search.group, []
        spent = ledger.queries[group.rows].max()
        for turn in range(min(_SHORTEST_ROUND + spent // _SPENT_PER_QUERY, WINDOW)):
            if not len(rows := ledger.open_rows(group.rows)):
                break
            if spent + turn == 1 and start.surrogates:
                x = Transfer().candidates(group, rows, start.surrogates)
            else:
                x = search.step(rows) if turn else search.attack_guides(rows, self.attack)
            reply = ledger.ask(rows, x, partial(expected, student.model, ledger))
            search.record(rows, reply)
            asked.append((rows, reply.x, student.cut(reply.logits)))
        return [np.concatenate(part) for part in zip(*asked, strict=True)]
