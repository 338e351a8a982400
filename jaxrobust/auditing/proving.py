"""Bounds within an audit, which gives them up as early as it can where they are hopeless."""

import threading
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from jax import Array

from jaxrobust.auditing.ledger import Ledger
from jaxrobust.auditing.methods import Finding, Method
from jaxrobust.auditing.result import CERTIFIED
from jaxrobust.bounds import forecast
from jaxrobust.bounds.margins import Effort
from jaxrobust.certify.prover import Outcome, Prover, single_head
from jaxrobust.errors import UnsupportedOperation
from jaxrobust.models import Model
from jaxrobust.runtime import Batch, devices

# Bounds that prove none of this many of the safest examples are hopeless.
_PILOT = 8
# On published networks proved examples have forecasts under 4, and unprovable networks over 250.
_HOPELESS_LOOSENESS, _FORECAST = 40.0, 4
_BRANCHING = "branching"
_REMEDY = "Interval-bound training gives a model that can be certified."


class Proving(Method):
    """The budget is what branching may do for one example, in billions of multiplications."""

    name = "bounds"

    def __init__(
        self, ledger: Ledger, safety: Callable[[np.ndarray], np.ndarray], batch_size: int | None
    ) -> None:
        self._ledger, self._safety, self._batch_size = ledger, safety, batch_size
        self._tried = np.zeros(len(ledger.task.x), bool)
        self.memory = {"tried": self._tried}
        self._reading, self._prover = threading.Lock(), list[Prover]()

    def warm_up(self) -> None:
        task, logits = self._ledger.task, np.sort(self._ledger.logits, axis=1)
        leads = np.where(self._ledger.undecided, logits[:, -1] - logits[:, -2], -np.inf)
        batch = task.batch(np.full(devices.local_count(), leads.argmax()))
        if _forecast_batch(task.model, batch)[0] <= _HOPELESS_LOOSENESS:
            self._read().warm_up()

    def work(self, rows: np.ndarray, budget: int) -> Iterator[Finding]:
        # With those already tried, so that a resumed audit has the same pilot.
        survivors = np.flatnonzero(rows | self._tried)
        ranked = survivors[np.argsort(-self._safety(survivors), kind="stable")]
        try:
            if (rows & ~self._tried).any():
                yield from self._safest_first(ranked, Effort.complete(budget * 1e9))
        except UnsupportedOperation as error:
            self.notes = (f"Nothing is certified: {error}.",)

    def _read(self) -> Prover:
        with self._reading:
            self._prover = self._prover or [Prover(self._ledger.task, self._batch_size)]
        return self._prover[0]

    def _safest_first(self, ranked: np.ndarray, effort: Effort) -> Iterator[Finding]:
        if not self._tried.any() and not self._has_proofs() and self._looks_hopeless(ranked):
            self.notes = (f"Bounds would be far too loose, so they were not run. {_REMEDY}",)
            return
        done = self._tried[ranked].mean()
        for group in ranked[:_PILOT], ranked[_PILOT:]:
            for row, found in self._read().outcomes(group[~self._tried[group]], effort, False):
                done += 1 / len(ranked)
                yield self._finding(np.array([row]), found, done)
            if len(ranked) > _PILOT and not self._has_proofs():
                self.notes = (
                    f"Bounds proved none of the {_PILOT} safest examples, so the rest were not "
                    f"tried. {_REMEDY}",
                )
                return

    def _finding(self, rows: np.ndarray, found: Outcome, done: float) -> Finding:
        stage = _BRANCHING if found.branches else self.name
        evidence = np.array([found.broken]), found.x_adv[None], False, np.array([found.margin])
        return Finding(rows, stage, *evidence, partial(self._tried.put, rows, True), done)

    def _has_proofs(self) -> bool:
        return CERTIFIED in self._ledger.verdicts

    def _looks_hopeless(self, ranked: np.ndarray) -> bool:
        task = self._ledger.task
        single_head(task)
        batches = task.each(_forecast_batch, ranked[:_FORECAST], 1, "", False)
        return not any((looseness <= _HOPELESS_LOOSENESS).any() for _, looseness in batches)


@devices.split_rows
def _forecast_batch(model: Model, batch: Batch) -> Array:
    return forecast.looseness(model, batch.x, batch.y, batch.threat)
