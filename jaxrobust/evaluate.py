"""Run a model or an attack over a whole data set, with every input checked."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust import checks, devices, precision
from jaxrobust.arrays import example_keys
from jaxrobust.attacks import PGD, Attack, AttackResult, Stage, StagedAttack
from jaxrobust.attacks.base import achieved, exact_logits, solve
from jaxrobust.batching import batch_size_for, map_batches
from jaxrobust.errors import InputError, check_seed
from jaxrobust.model import Model, as_model
from jaxrobust.threats import Threat

_SMALL_BATCH = 16


class Batch(NamedTuple):
    """Everything in a task that has one row per example."""

    index: Any
    x: Any
    y: Any
    target: Any
    eps: Any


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
        model, x = placed_model(model), checks.check_inputs(x, threat)
        classes = checks.check_model(model, x)
        y, target = (
            checks.check_labels(y, len(x), classes),
            checks.check_target(target, len(x), classes),
        )
        devices.check_same(weights=model, data=(x, y, target), threat=threat, seed=seed)
        return cls(model, x, y, target, threat, classes, seed)

    def with_bfloat16_gradients(self) -> "Task":
        return replace(self, model=precision.with_bfloat16_gradients(self.model))

    @property
    def box(self) -> Threat:
        """The threat without its eps, which travels with each batch."""
        return self.threat.with_eps(0)

    def batch(self, rows: np.ndarray) -> Batch:
        target = None if self.target is None else self.target[rows]
        eps = np.broadcast_to(self.threat.eps, len(self.x))[rows]
        return Batch(rows.astype(np.int32), self.x[rows], self.y[rows], target, eps)

    def attack(
        self, stage: Stage, run: int, rows: np.ndarray, size: int, progress: bool | None
    ) -> AttackResult:
        """One run on some rows, in batches of exactly `size`. Keys follow the rows' indices."""
        common = stage.attack, self.model, self.box, np.uint32(self.seed), run
        if not len(rows):
            return AttackResult(self.x[:0], *(np.zeros(0, kind) for kind in (bool, "f4", "i4")))
        return map_batches(
            lambda part: _solve_batch(common, self.batch(part)),
            rows,
            size,
            stage.name,
            progress,
        )

    def stage_batch_size(self, batch_size: int | None, survivors: int) -> int:
        """One size for all of a stage's runs. By default, few survivors get small batches."""
        if batch_size is None and survivors <= 3 * _SMALL_BATCH:
            batch_size = min(_SMALL_BATCH, batch_size_for(self.model, self.x, len(self.x), None))
        count = survivors if batch_size is None else len(self.x)
        return batch_size_for(self.model, self.x, count, batch_size)


def run_attack(
    model: Any,
    x: Any,
    y: Any,
    threat: Threat,
    attack: Attack | None = None,
    target: Any = None,
    seed: int = 0,
    *,
    bfloat16: bool = False,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> AttackResult:
    """Attack every example, by default with `PGD()`, and return NumPy arrays, one row each.

    `target` is one class, or one per example; without it the attack is untargeted. `bfloat16`
    applies to gradients only: logits, and so verdicts, stay float32.
    """
    attack = PGD() if attack is None else attack
    if not isinstance(attack, Attack):
        raise InputError(f"expected an attack such as jaxrobust.attacks.PGD(), got {attack!r}")
    task, targeted = Task.of(model, x, y, threat, target, seed), target is not None
    attack.check(threat, targeted=targeted)
    task = task.with_bfloat16_gradients() if bfloat16 else task
    stages = [Stage(type(attack).__name__, attack)]
    if isinstance(attack, StagedAttack):
        stages = attack.stages(threat, task.classes, targeted=targeted)
    rows, result = np.arange(len(task.x)), None
    for stage in stages:
        size = batch_size_for(task.model, task.x, len(rows), batch_size)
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
    model, x = placed_model(model), checks.check_inputs(x)
    checks.check_model(model, x)
    devices.check_same(weights=model, data=x)
    size = batch_size_for(model, x, len(x), batch_size)
    return map_batches(lambda batch: _logits(model, batch), x, size, "predict", False)


def accuracy(model: Any, x: Any, y: Any, *, batch_size: int | None = None) -> float:
    """The share of examples classified correctly, with finite logits."""
    logits = predict(model, x, batch_size=batch_size)
    y = checks.check_labels(y, *logits.shape)
    return float(np.mean(~achieved(logits, y))) if len(y) else float("nan")


def placed_model(model: Any) -> Model:
    """With its weights copied to each local device once, rather than with every batch."""
    return devices.place(as_model(model), devices.local_mesh())


_logits = devices.split_rows(exact_logits)


@devices.split_rows
def _solve_batch(common: tuple[Attack, Model, Threat, Any, int], batch: Batch) -> AttackResult:
    attack, model, box, seed, run = common
    keys = example_keys(jax.random.key(seed), batch.index)
    return solve(attack, model, batch.x, batch.y, batch.target, box.with_eps(batch.eps), keys, run)
