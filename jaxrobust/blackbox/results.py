"""What a query attack returns, whole or cut short."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrobust.attacks import AttackResult
from jaxrobust.errors import JaxRobustError


@dataclass(frozen=True)
class Diagnostics:
    """The quantities in Model Mimic's convergence theorem after one round. They prove nothing."""

    targets: tuple[int, ...]
    """The rows attacked in this round."""
    agreement: float
    """The share of the student's data on which it predicts as the teacher does."""
    deviation: float
    """The largest difference between their probabilities on that data."""
    gap: float
    """The smallest gap between the student's top two probabilities on the new candidates."""
    beta: float
    """A lower estimate of the Lipschitz constant of student minus teacher, from the candidates."""


@dataclass(frozen=True)
class QueryResult(AttackResult):
    """Every success is the teacher's own answer. `queries` counts the clean input too."""

    attacked: np.ndarray
    """The teacher was asked, and its answer on the clean input left something to attack."""
    transferred: np.ndarray
    """Student and teacher, both right on the clean input, agreed on the same adversarial class."""
    holdout_queries: int
    """Rows sent once for all targets, which `queries` leaves out."""
    examples: list[np.ndarray]
    """For each target, every candidate that fooled the teacher."""
    examples_transferred: list[np.ndarray]
    """For each of those, whether it transferred."""
    students: list[Any]
    """NNX modules: the shared student, or for `Published` one for each entry of `diagnostics`."""
    diagnostics: list[Diagnostics]
    complete: bool
    """False if the run was cut short; its failures then say little."""

    @property
    def robust_accuracy(self) -> float:
        return super().robust_accuracy if self.complete else math.nan

    @property
    def total_queries(self) -> int:
        return int(self.queries.sum()) + self.holdout_queries

    @property
    def fooled_rate(self) -> float:
        """Of the attacked targets."""
        return _summarise(np.mean, self.success[self.attacked])

    @property
    def transferred_rate(self) -> float:
        """Of the attacked targets."""
        return _summarise(np.mean, self.transferred[self.attacked])

    @property
    def mean_queries(self) -> float:
        """Over the attacked targets that were fooled."""
        return _summarise(np.mean, self.queries[self.attacked & self.success])

    @property
    def median_queries(self) -> float:
        """Over the attacked targets that were fooled."""
        return _summarise(np.median, self.queries[self.attacked & self.success])


class TeacherError(JaxRobustError):
    """The teacher raised or gave an unusable answer. `partial` holds what was already paid for."""

    partial: QueryResult


def _summarise(statistic: Any, values: np.ndarray) -> float:
    return float(statistic(values)) if len(values) else math.nan
