"""What a query attack returns, whole or cut short."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Bool, Float

from jaxrobust.attacks import AttackResult
from jaxrobust.core.display import share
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


@dataclass(frozen=True, repr=False)
class QueryResult(AttackResult):
    """Every success is the teacher's own answer. `queries` counts the clean input too."""

    attacked: Bool[np.ndarray, " batch"]
    """The teacher was asked, and its answer on the clean input left something to attack."""
    transferred: Bool[np.ndarray, " batch"]
    """Student and teacher, both right on the clean input, agreed on the same adversarial class."""
    holdout_queries: int
    """Rows sent once for all targets, which `queries` leaves out."""
    examples: list[Float[np.ndarray, " _found *features"]]
    """For each target, every candidate that fooled the teacher."""
    examples_transferred: list[Bool[np.ndarray, " _found"]]
    """For each of those, whether it transferred."""
    students: list[nnx.Module]
    """NNX modules: the shared student, or for `Published` one for each entry of `diagnostics`."""
    diagnostics: list[Diagnostics]
    """One for each round."""
    complete: bool
    """False if the run was cut short; its failures then say little."""
    lost_queries: int = 0
    """Rows that an earlier run sent, and whose answers never reached its log."""

    @property
    def robust_accuracy(self) -> float:
        """The share that survived; NaN if the run was cut short."""
        return super().robust_accuracy if self.complete else math.nan

    @property
    def total_queries(self) -> int:
        """Every row that was sent, by this run and by those that it resumed."""
        return int(self.queries.sum()) + self.holdout_queries + self.lost_queries

    @property
    def fooled_rate(self) -> float:
        """The share of the attacked targets on which the teacher was fooled."""
        return _summarise(np.mean, self.success[self.attacked])

    @property
    def transferred_rate(self) -> float:
        """The share of the attacked targets that `transferred`."""
        return _summarise(np.mean, self.transferred[self.attacked])

    @property
    def mean_queries(self) -> float:
        """Over the attacked targets that were fooled."""
        return _summarise(np.mean, self.queries[self.attacked & self.success])

    @property
    def median_queries(self) -> float:
        """Over the attacked targets that were fooled."""
        return _summarise(np.median, self.queries[self.attacked & self.success])

    def _lines(self) -> list[str]:
        return [
            f"The teacher was fooled on {share(self.success[self.attacked])} attacked targets.",
            f"Queries: {self.total_queries:,} in all; median to fool, {self.median_queries:g}.",
            "A stronger attack may fool it on more." if self.complete else "The run was cut short.",
        ]


@dataclass(frozen=True, repr=False, kw_only=True)
class DecisionResult(QueryResult):
    """`x_adv` is the nearest input on which the teacher was seen to be fooled, if within eps."""

    improvements: list[Float[np.ndarray, "_found 2"]]
    """For each target, the count of queries and the distance at each nearer find, eps aside.

    The last may be 0.05% farther, so that it does not rest on the teacher's rounding.
    """

    def distance_after(self, queries: int) -> Float[np.ndarray, " batch"]:
        """How near each target had come after that many queries, eps aside; infinity if nowhere."""
        so_far = (finds[finds[:, 0] <= queries, 1] for finds in self.improvements)
        return np.array([row[-1] if len(row) else np.inf for row in so_far], np.float32)

    @property
    def median_distance(self) -> float:
        """Over the attacked targets, with a failure counted as infinity."""
        return _summarise(np.median, self.distance[self.attacked])

    def _lines(self) -> list[str]:
        return [
            f"The teacher was fooled on {share(self.success[self.attacked])} attacked targets.",
            f"Median distance: {self.median_distance:.4g}. Queries: {self.total_queries:,} in all.",
            "Nearer examples may exist." if self.complete else "The run was cut short.",
        ]


class TeacherError(JaxRobustError):
    """The teacher raised or gave an unusable answer. `partial` holds what was already paid for."""

    partial: QueryResult


def _summarise(statistic: Any, values: Any) -> float:
    return float(statistic(values)) if len(values) else math.nan
