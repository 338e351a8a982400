"""Points at a chosen distance in a chosen direction, and books that keep the nearest find."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrobust.attacks.base import feasible
from jaxrobust.blackbox.groups import GROUP_SIZE, in_fixed_batches
from jaxrobust.blackbox.ledger import Expectation, Find, Ledger, Reply
from jaxrobust.blackbox.results import DecisionResult
from jaxrobust.core.rows import per_row
from jaxrobust.runtime.batching import choose_batch_size
from jaxrobust.threats import Threat
from jaxrobust.threats.base import FAR


class NearestLedger(Ledger):
    """Queries may lie anywhere in the box, and eps only decides what counts as a success.

    Directions are flat, and a feature with half the largest eps moves half as far along one.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        count, eps = len(self.x), np.asarray(self.threat.eps_for(self.x))
        largest = eps.max(axis=tuple(range(1, eps.ndim)), keepdims=True)
        self.weights = np.divide(eps, largest, np.ones_like(eps), where=eps != largest)
        self.unit_threat = self.threat.with_eps(self.weights)
        self.cap = np.broadcast_to(largest.ravel(), count)
        self.size = choose_batch_size(GROUP_SIZE, count)
        self.nearest, self.nearest_x = np.full(count, np.inf, np.float32), self.x.copy()
        self.improvements: list[list[tuple[int, float]]] = [[] for _ in range(count)]

    def flat_weights(self, rows: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.weights, self.x.shape)[rows].reshape(len(rows), -1)

    def directions_to(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        weights = self.flat_weights(rows)
        changes = (x - self.x[rows]).reshape(len(x), weights.shape[1])
        return np.divide(changes, weights, np.zeros_like(changes), where=weights > 0)

    def points(self, rows: np.ndarray, directions: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """The nearest point to each input plus its direction, within its radius and the box."""
        changes = (directions * self.flat_weights(rows)).reshape(len(rows), *self.x.shape[1:])
        return self._at_fixed_size(_within, rows, changes, np.minimum(radii, FAR))

    def probe(self, rows: np.ndarray, directions: np.ndarray, radii: np.ndarray) -> Reply:
        return self.ask(rows, self.points(rows, directions, radii))

    def lengths(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._at_fixed_size(_lengths, rows, x)

    def settle(self, rows: np.ndarray, reply: Reply) -> None:
        """Where these fooled the teacher, they are the result, even if something was nearer."""
        fooled, lengths = self.fooled(rows, reply.predicted), self.lengths(rows, reply.x)
        for i in np.flatnonzero(fooled & (lengths <= self.cap[rows])):
            self._record(rows[i], reply.x[i], lengths[i])

    def result(self, *, complete: bool = True) -> DecisionResult:
        fields = vars(super().result(complete=complete))
        fields["distance"] = np.where(self.success, self.nearest, np.float32(np.inf))
        finds = [np.array(row, np.float64).reshape(-1, 2) for row in self.improvements]
        return DecisionResult(**fields, improvements=finds)

    def _check_threat(self) -> None:
        self.threat.variant("decision_attack", linf=None, l2=None)

    def _keep(self, rows: np.ndarray, reply: Reply, expect: Expectation | None) -> None:
        fooled = self.fooled(rows, reply.predicted)
        if fooled.any():
            rows, x = rows[fooled], reply.x[fooled]
            for row, point, length in zip(rows, x, self.lengths(rows, x), strict=True):
                if length < self.nearest[row]:
                    self._record(row, point, length)

    def _record(self, row: int, x: np.ndarray, length: float) -> None:
        self.nearest[row], self.nearest_x[row] = length, x
        self.improvements[row].append((int(self.queries[row]), length))
        if length <= self.cap[row]:
            self.best[row], self.success[row], self.found[row] = x, True, [Find(x.copy())]

    def _at_fixed_size(self, fn: Any, rows: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        def run(rows: np.ndarray, *arrays: np.ndarray) -> Array:
            return fn(self.unit_threat.take(rows, self.x.shape), self.x[rows], *arrays)

        return in_fixed_batches(run, self.size, rows, *arrays)


@jax.jit
def _within(unit: Threat, x: Array, changes: Array, radii: Array) -> Array:
    eps = unit.eps_for(x) * per_row(radii, x)
    return feasible(x + changes, x, unit.with_eps(eps).aligned(x.shape))


@jax.jit
def _lengths(unit: Threat, x: Array, points: Array) -> Array:
    return unit.norm(points - x)
