"""Model Mimic for few queries: one student for all targets, which also guides a local search."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust import losses
from jaxrobust.attacks import PGD, Problem, Square
from jaxrobust.attacks.base import value_and_gradient
from jaxrobust.blackbox.groups import GROUP_SIZE, attack_student, groups, propose
from jaxrobust.blackbox.ledger import Ledger
from jaxrobust.blackbox.student import Student
from jaxrobust.core.rows import flat_rows, fold_keys
from jaxrobust.errors import check_count
from jaxrobust.runtime.batching import choose_batch_size
from jaxrobust.threats import L2
from jaxrobust.training import LogitMatching, Objective

# A round has at least this many queries, or one for this many spent, so that training stays cheap.
_SHORTEST_ROUND, _SPENT_PER_QUERY = 4, 8
# One query in this many is noisy, with noise this many times as long as the student's gradient.
_EXPLORE_EVERY, _NOISE = 8, 2.0
# The student picks among this many local changes. One under this share of eps is no change at all.
_CHANGES_SCREENED, _LEAST_CHANGE = 8, 1e-3
# The windows of those changes shrink as in a search of this many queries.
_SQUARE = Square(2000)


@dataclass(frozen=True)
class Shared:
    """The default. Every answer, for any target, trains one warm-started student.

    A round trains the student, then asks about its adversarial example, a noisy form of that, and
    local changes to the best point so far. A target stops once fooled; rounds lengthen over time.

    Args:
        train_steps: The student's training steps per round.
        attack: The white-box attack on the student.
        objective: What the student minimises, given the teacher's logits.
    """

    train_steps: int = 200
    attack: PGD = field(default=PGD(10))
    objective: Objective = field(default=LogitMatching())

    def __post_init__(self) -> None:
        check_count("train_steps", self.train_steps)

    def run(self, ledger: Ledger, net: Any, holdout: Any, clean: np.ndarray, seed: int) -> None:
        """Called by `model_mimic`."""
        student = Student(net, holdout, (ledger.x, clean), len(ledger.x) * ledger.budget, seed)
        size = choose_batch_size(GROUP_SIZE, len(ledger.x))
        for group in groups(ledger):
            while len(ledger.open_rows(group)):
                key = jax.random.fold_in(ledger.key, len(ledger.x) + len(ledger.diagnostics))
                student.fit(self.objective, self.train_steps, key, finite=True)
                ledger.students[:] = [student.state.net]
                rows, x, logits = self._round(ledger, student, group, size)
                ledger.diagnostics.append(student.diagnose(ledger, clean, rows, x, logits))
                student.add(x, logits)

    def _round(self, ledger: Ledger, student: Student, group: np.ndarray, size: int) -> list[Any]:
        asked = []
        for turn in range(max(_SHORTEST_ROUND, ledger.queries[group].max() // _SPENT_PER_QUERY)):
            rows = ledger.open_rows(group)
            if not len(rows):
                break
            if turn == 0:
                move: tuple[Any, ...] = attack_student, self.attack
            elif turn % _EXPLORE_EVERY == 1:
                move = _explore, self.attack
            else:
                move = _search_locally, ledger.queries[rows[0]]
            x = propose(move[0], ledger, rows, size, student.model, move[1])
            asked.append((rows, x, ledger.ask(rows, x, student.expected(ledger, rows, x))))
        return [np.concatenate(part) for part in zip(*asked, strict=True)]


def _explore(problem: Problem, best: Array, attack: PGD) -> Array:
    """A noisy form of the student's example: near-copies would teach the student nothing."""
    x, threat, objective = problem.x, problem.threat, problem.objective(attack.loss)
    gradient = value_and_gradient(objective, attack.perturb(objective, x, threat, problem.keys))[2]
    draws = jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))(fold_keys(problem.keys, 1))
    return threat.extreme(L2().unit(gradient) + _NOISE * L2().unit(draws), x)


def _search_locally(problem: Problem, best: Array, spent: Array) -> Array:
    """Of several of Square's changes to the best point so far, the one the student favours."""
    threat = problem.threat
    _, _, gradient = value_and_gradient(problem.objective(losses.log_odds), best)

    def change(index: Array) -> tuple[Array, Array]:
        moved = _SQUARE.propose(threat, problem.x, best, fold_keys(problem.keys, index), spent)
        gain = flat_rows((moved - best) * gradient).sum(axis=1)
        is_new = threat.norm(moved - best) > _LEAST_CHANGE * threat.eps
        return moved, jnp.where(is_new, gain, -jnp.inf)

    moved, gains = jax.lax.map(change, jnp.arange(_CHANGES_SCREENED))
    return moved[gains.argmax(axis=0), jnp.arange(len(best))]
