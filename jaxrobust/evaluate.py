"""Run a model or an attack over a whole data set, with every input checked."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxrobust import checks, devices, precision, tracing
from jaxrobust.arrays import example_keys
from jaxrobust.attacks import PGD, Attack, AttackResult, Stage, StagedAttack, masking
from jaxrobust.attacks.base import achieved, exact_logits, solve
from jaxrobust.batching import batch_size_for, each_batch, map_batches
from jaxrobust.errors import InputError, check_seed, keeping
from jaxrobust.model import Model, as_model
from jaxrobust.searchable import searchable
from jaxrobust.threats import Threat

_SMALL_BATCH = 16


class Batch(NamedTuple):
    """Everything in a task that has one row per example."""

    index: Any
    x: Any
    y: Any
    target: Any
    threat: Threat


@dataclass(frozen=True)
class _Version:
    apply: Callable[[Any, Array], Array]
    computation: str

    def __call__(self, params: Any, x: Array) -> Array:
        return self.apply(params, x)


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
    computation: str | None = None
    """After `afresh`, a hash of the model's operations and of all that it closes over."""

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

    def afresh(self) -> "Task":
        """For verdicts. Like jit, the rest would not notice a change to a function's globals."""
        apply, params = self.model.apply, self.model.params
        pair = jax.ShapeDtypeStruct((2, *self.x.shape[1:]), np.float32)
        with jax.default_matmul_precision("highest"):
            digest = tracing.digest(tracing.trace(apply, params, pair))
        return replace(self, model=Model(_Version(apply, digest), params), computation=digest)

    def with_bfloat16_gradients(self) -> "Task":
        return replace(self, model=precision.with_bfloat16_gradients(self.model))

    def logits(self, x: np.ndarray) -> np.ndarray:
        """Of inputs like the task's."""
        return _all_logits(self.model, x, batch_size_for(self.model, self.x, len(self.x), None))

    def batch(self, rows: np.ndarray) -> Batch:
        target = None if self.target is None else self.target[rows]
        threat = self.threat.take(rows, self.x.shape)
        return Batch(rows.astype(np.int32), self.x[rows], self.y[rows], target, threat)

    def attack(
        self, stage: Stage, run: int, rows: np.ndarray, size: int, progress: bool | None
    ) -> Iterator[tuple[np.ndarray, AttackResult, np.ndarray]]:
        """One run on some rows, in batches of exactly `size`. Keys follow the rows' indices.

        Yields each batch's rows, its results, and which survived at a point with no gradient.
        """
        common = stage.attack, self.model, np.uint32(self.seed), run
        batches = each_batch(
            lambda part: _solve_batch(common, self.batch(part)), rows, size, stage.name, progress
        )
        return ((rows[place], found, flat) for place, (found, flat) in batches)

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

    Raises:
        NoGradient: If the attack needs gradients, and they do not reach the input.
        Interrupted: On Ctrl-C, with the results so far.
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
    count = len(task.x)
    size = batch_size_for(task.model, task.x, count, batch_size)
    if attack.needs_gradients:
        shape = size // devices.local_count() or 1, *task.x.shape[1:]
        masking.refuse_disconnected(searchable(task.model), jax.ShapeDtypeStruct(shape, "float32"))
    result = AttackResult(
        task.x.copy(), np.zeros(count, bool), np.full(count, np.inf, "f4"), np.zeros(count, "i4")
    )
    runs, flat = np.zeros(count, int), np.zeros(count, bool)
    every_run = sum(stage.runs for stage in stages)
    with keeping(lambda: (result, result.success | (runs == every_run))):
        for stage in stages:
            if stage is not stages[0]:
                size = task.stage_batch_size(batch_size, int((~result.success).sum()))
            for run in range(stage.runs):
                survivors = np.flatnonzero(~result.success)
                for rows, found, at_zero in task.attack(stage, run, survivors, size, progress):
                    result.x_adv[rows], result.distance[rows] = found.x_adv, found.distance
                    result.queries[rows] += found.queries
                    result.success[rows], flat[rows] = found.success, at_zero
                    runs[rows] += 1
    if attack.needs_gradients and flat.any():
        logits, is_flat, varies = map_batches(
            lambda rows: _probe_batch(task.model, task.batch(rows)),
            np.arange(count),
            size,
            "",
            False,
        )
        masking.refuse(masking.masked(logits, flat & is_flat, varies))
    return result


def predict(model: Any, x: Any, *, batch_size: int | None = None) -> np.ndarray:
    """The logits of every example; for a model that returns probabilities, those beneath them."""
    model, x = placed_model(model), checks.check_inputs(x)
    checks.check_model(model, x)
    devices.check_same(weights=model, data=x)
    return _all_logits(model, x, batch_size_for(model, x, len(x), batch_size))


def accuracy(model: Any, x: Any, y: Any, *, batch_size: int | None = None) -> float:
    """The share of examples classified correctly, with finite logits."""
    logits = predict(model, x, batch_size=batch_size)
    y = checks.check_labels(y, *logits.shape)
    return float(np.mean(~achieved(logits, y))) if len(y) else float("nan")


def placed_model(model: Any) -> Model:
    """With its weights copied to each local device once, rather than with every batch."""
    return devices.place(as_model(model), devices.local_mesh())


def _all_logits(model: Model, x: np.ndarray, size: int) -> np.ndarray:
    return map_batches(lambda batch: _batch_logits(model, batch), x, size, "predict", False)


_batch_logits = devices.split_rows(exact_logits)


@devices.split_rows
def _solve_batch(
    common: tuple[Attack, Model, Any, int], batch: Batch
) -> tuple[AttackResult, Array]:
    attack, model, seed, run = common
    keys = example_keys(jax.random.key(seed), batch.index)
    return solve(attack, model, batch.x, batch.y, batch.target, batch.threat, keys, run)


@devices.split_rows
def _probe_batch(model: Model, batch: Batch) -> tuple[Array, Array, Array]:
    keys = example_keys(jax.random.key(0), batch.index)
    return masking.probe(searchable(model), batch.x, batch.threat, keys)
