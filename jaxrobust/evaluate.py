"""Run a model or an attack over a whole data set, with every input checked."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrobust import checks
from jaxrobust.arrays import example_keys
from jaxrobust.attacks import PGD, Attack, AttackResult, Stage, StagedAttack
from jaxrobust.attacks.base import achieved, exact_logits, solve
from jaxrobust.batching import choose_batch_size, map_batches
from jaxrobust.errors import InputError, check_seed
from jaxrobust.model import Model, as_model
from jaxrobust.threats import Threat

_SMALL_BATCH = 16


@dataclass(frozen=True)
class Task:
    """A model, data and threat that have passed every check."""

    model: Model
    x: np.ndarray
    y: np.ndarray
    target: np.ndarray | None
    threat: Threat
    classes: int
    seed: int

    @classmethod
    def of(
        cls, model: Any, x: Any, y: Any, threat: Threat, target: Any = None, seed: int = 0
    ) -> "Task":
        check_seed(seed)
        model, x = as_model(model), checks.check_inputs(x, threat)
        classes = checks.check_model(model, x)
        y, target = (
            checks.check_labels(y, len(x), classes),
            checks.check_target(target, len(x), classes),
        )
        return cls(model, x, y, target, threat, classes, seed)

    def threat_for(self, rows: np.ndarray) -> Threat:
        return self.threat.with_eps(np.broadcast_to(self.threat.eps, len(self.x))[rows])

    def attack(
        self, stage: Stage, run: int, rows: np.ndarray, size: int, progress: bool | None
    ) -> AttackResult:
        """One run on some rows, in batches of exactly `size`. Keys follow the rows' indices."""
        key = jax.random.key(self.seed)

        def attack_batch(batch: np.ndarray) -> AttackResult:
            data = self.x[batch], self.y[batch], None if self.target is None else self.target[batch]
            return _solve_rows(
                stage.attack, self.model, data, self.threat_for(batch), key, batch, run
            )

        if not len(rows):
            return AttackResult(self.x[:0], *(np.zeros(0, kind) for kind in (bool, "f4", "i4")))
        return map_batches(
            attack_batch, rows.astype(np.int32), size, stage.name, progress, exact=True
        )

    def stage_batch_size(self, batch_size: int | None, survivors: int) -> int:
        """One size for all of a stage's runs. By default, few survivors get small batches."""
        if batch_size is None and survivors <= 3 * _SMALL_BATCH:
            batch_size = _SMALL_BATCH
        return choose_batch_size(batch_size, len(self.x))


def run_attack(
    model: Any,
    x: Any,
    y: Any,
    threat: Threat,
    attack: Attack | None = None,
    target: Any = None,
    seed: int = 0,
    *,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> AttackResult:
    """Attack every example, by default with `PGD()`, and return NumPy arrays, one row each.

    `target` is one class, or one per example; without it the attack is untargeted.
    """
    attack = PGD() if attack is None else attack
    if not isinstance(attack, Attack):
        raise InputError(f"expected an attack such as jaxrobust.attacks.PGD(), got {attack!r}")
    task, targeted = Task.of(model, x, y, threat, target, seed), target is not None
    attack.check(threat, targeted=targeted)
    stages = [Stage(type(attack).__name__, attack)]
    if isinstance(attack, StagedAttack):
        stages = attack.stages(threat, task.classes, targeted=targeted)
    rows, result = np.arange(len(task.x)), None
    for stage in stages:
        size = choose_batch_size(batch_size, len(rows))
        size = size if result is None else task.stage_batch_size(batch_size, len(rows))
        for run in range(stage.runs):
            found = task.attack(stage, run, rows, size, progress)
            if result is None:
                result = found
            else:
                result.x_adv[rows], result.distance[rows] = found.x_adv, found.distance
                result.success[rows] = found.success
                result.queries[rows] += found.queries
            rows = rows[~found.success]
    assert result is not None
    return result


def predict(model: Any, x: Any, *, batch_size: int | None = None) -> np.ndarray:
    """The logits of every example."""
    model, x = as_model(model), checks.check_inputs(x)
    checks.check_model(model, x)
    return map_batches(lambda batch: _logits(model, batch), x, batch_size, "predict", False)


def accuracy(model: Any, x: Any, y: Any, *, batch_size: int | None = None) -> float:
    """The share of examples classified correctly, with finite logits."""
    logits = predict(model, x, batch_size=batch_size)
    y = checks.check_labels(y, *logits.shape)
    return float(np.mean(~achieved(logits, y))) if len(y) else float("nan")


_logits = jax.jit(exact_logits)


@jax.jit
def _solve_rows(
    attack: Attack, model: Model, data: Any, threat: Threat, key: Array, rows: Array, run: int
) -> AttackResult:
    return solve(attack, model, *data, threat, example_keys(key, rows), run)
