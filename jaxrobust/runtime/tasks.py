"""A checked job, and the one way in which its rows reach compiled code."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxrobust.attacks.base import Attack, AttackResult, scores, solve
from jaxrobust.attacks.staged import Stage
from jaxrobust.compiler import tracing
from jaxrobust.core.checks import check_batch, check_target
from jaxrobust.core.rows import example_keys
from jaxrobust.errors import check_seed
from jaxrobust.models import (
    Model,
    StaticPartial,
    as_model,
    labels_for,
    noise_of,
    one_draw,
    precision,
    ready,
    with_channels_last,
    with_noise,
)
from jaxrobust.runtime import devices
from jaxrobust.runtime.batching import batch_size_for, choose_batch_size, each_batch, map_batches
from jaxrobust.runtime.checks import check_model
from jaxrobust.threats import NORMS, Threat, check_inputs
from jaxrobust.transforms import Transform
from jaxrobust.transforms.threat import Transformed

# The few survivors of an attack get batches this small, so that little of their work is padding.
_SMALL_BATCH, _FEW_SURVIVORS = 16, 48


class Batch(NamedTuple):
    """Everything in a task that has one row per example."""

    index: Any
    x: Any
    y: Any
    target: Any
    threat: Threat

    def keys(self, seed: Any = 0) -> Array:
        return example_keys(jax.random.key(seed), self.index)


RowsFunction = Callable[[Model, Batch], Any]


class Attacked(NamedTuple):
    """One batch of one of a stage's runs."""

    run: int
    rows: np.ndarray
    found: AttackResult
    flat: np.ndarray
    """Which survived at a point with no gradient."""


def _versioned(version: tuple[Callable[..., Array], str], params: Any, x: Array) -> Array:
    return version[0](params, x)


def _geometry(threat: Threat, x: Array) -> tuple[Array | None, ...]:
    radii = threat.l2_radius(x), threat.l1_radius(x)
    if isinstance(threat, Transformed):
        _, units = threat.evened(x)
        return (units.actual(units.x),)
    return threat.project(-x, x), threat.limits(x), threat.worst_drop(-x, x), *radii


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
    labelled: bool = True
    """If not, `y` holds the model's own predictions."""
    given_threat: Threat | None = None
    """After `turned` has moved the channels: the threat in the user's layout."""
    computation: str | None = None
    """After `afresh`, a hash of the model's and the threat's operations, and all they use."""

    @classmethod
    def of(
        cls, model: Any, x: Any, y: Any, threat: Any, target: Any = None, seed: int = 0
    ) -> "Task":
        task = cls.checked(model, x, y, threat, target, seed)
        if task.labelled:
            return task
        return task.with_predictions(all_logits(task.model, task.x, task.batch_size(None)))

    @classmethod
    def checked(
        cls, model: Any, x: Any, y: Any, threat: Any, target: Any = None, seed: int = 0
    ) -> "Task":
        """Without labels it is not complete until `with_predictions`."""
        check_seed(seed)
        if isinstance(threat, Transform):
            threat.check(x := check_batch(x))
            threat = Transformed(threat)
        x, labelled = check_inputs(x, threat), y is not None
        model = placed_model(model, x)
        threat = threat.fitted(x.shape, channels_first=model.card.has_channels_first(x.shape))
        classes = check_model(model, x)
        y = labels_for(model.card, y, len(x), classes) if labelled else np.zeros(len(x), np.int32)
        target = check_target(target, len(x), classes)
        devices.check_same(weights=model, data=(x, y, target), threat=threat, seed=seed)
        return cls(model, x, y, target, threat, classes, seed, labelled)

    def with_predictions(self, logits: np.ndarray) -> "Task":
        return self if self.labelled else replace(self, y=logits.argmax(axis=1).astype(np.int32))

    def turned(self) -> "Task":
        """With channels last, if the threat is sure to be the same either way.

        Neighbouring pixels are then neighbours in the bounds' matrices, which halves their work.
        """
        shape = self.x.shape
        if not self.model.card.has_channels_first(shape) or type(self.threat) not in NORMS.values():
            return self

        def turn(array: Any) -> Any:
            is_whole = np.ndim(array) == len(shape)
            return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if is_whole else array

        x, threat = jax.tree.map(turn, (self.x, self.threat.aligned(shape)))
        model = with_channels_last(self.model)
        return replace(self, model=model, x=x, threat=threat, given_threat=self.threat)

    def as_given(self, inputs: np.ndarray) -> np.ndarray:
        """A view in the user's layout."""
        return inputs if self.given_threat is None else np.moveaxis(inputs, -1, 1)

    def afresh(self) -> "Task":
        """For verdicts. Like jit, the rest would not notice a change to a function's globals."""
        apply, params = self.model.apply, self.model.params
        pair = jax.ShapeDtypeStruct((2, *self.x.shape[1:]), np.float32)
        with jax.default_matmul_precision("highest"):
            digest = tracing.digest(tracing.trace(apply, one_draw(self.model).params, pair))
        digest += str(noise_of(self.model) or "")
        if len(self.x) and type(self.threat) not in NORMS.values():
            one = self.batch(np.zeros(1, int))
            digest += tracing.digest(tracing.trace(_geometry, one.threat, one.x))
        model = Model(StaticPartial(_versioned, (apply, digest)), params, self.model.card)
        return replace(self, model=model, computation=digest)

    def sharing_alpha(self, tests: int) -> "Task":
        """If the model draws noise: for a job that judges so many points for each example."""
        return replace(self, model=with_noise(self.model, tests=tests))

    def with_bfloat16_gradients(self) -> "Task":
        return replace(self, model=precision.with_bfloat16_gradients(self.model))

    def batch(self, rows: np.ndarray) -> Batch:
        target = None if self.target is None else self.target[rows]
        threat = self.threat.take(rows, self.x.shape)
        return Batch(rows.astype(np.int32), self.x[rows], self.y[rows], target, threat)

    def batch_size(self, asked: int | None, survivors: int | None = None) -> int:
        """For all of the rows, or for that many of them."""
        if asked is not None:
            return choose_batch_size(asked, len(self.x))
        if survivors is None or survivors == len(self.x):
            return self._usual_size
        size = batch_size_for(self.model, self.x, survivors, None)
        return min(size, _SMALL_BATCH) if survivors <= _FEW_SURVIVORS else size

    def each(
        self, fn: RowsFunction, rows: np.ndarray, size: int, label: str, progress: bool | None
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield some of `rows` at a time, with `fn(model, batch)` for them."""
        batches = each_batch(partial(self._apply, fn), rows, size, label, progress)
        return ((rows[place], results) for place, results in batches)

    def map(self, fn: RowsFunction, size: int, label: str, progress: bool | None) -> Any:
        """`fn(model, batch)` for all of the rows."""
        return map_batches(partial(self._apply, fn), np.arange(len(self.x)), size, label, progress)

    def attack_survivors(
        self,
        stage: Stage,
        survivors: Callable[[int], np.ndarray],
        batch_size: int | None,
        progress: bool | None,
    ) -> Iterator[Attacked]:
        """Give each run of `stage` the rows `survivors(run)`, once the last run is recorded."""
        size = self.batch_size(batch_size, len(survivors(stage.runs - 1)))
        for run in range(stage.runs):
            if len(waiting := survivors(run)):
                solve_run = partial(_solve_run, stage.attack, np.uint32(self.seed), run)
                for rows, results in self.each(solve_run, waiting, size, stage.name, progress):
                    yield Attacked(run, rows, *results)

    @cached_property
    def _usual_size(self) -> int:
        return batch_size_for(self.model, self.x, len(self.x), None)

    def _apply(self, fn: RowsFunction, rows: np.ndarray) -> Any:
        return fn(self.model, self.batch(rows))


def placed_model(model: Any, x: np.ndarray) -> Model:
    """With its weights copied to each local device once, rather than with every batch."""
    return devices.place(ready(as_model(model), x), devices.local_mesh())


def all_logits(model: Model, x: np.ndarray, size: int) -> np.ndarray:
    return map_batches(lambda batch: _batch_logits(model, batch), x, size, "predict", False)


_batch_logits = devices.split_rows(scores)


def _solve_run(attack: Attack, seed: Any, run: int, model: Model, batch: Batch) -> Any:
    return _solve_batch((attack, model, seed, run), batch)


@devices.split_rows
def _solve_batch(
    common: tuple[Attack, Model, Any, int], batch: Batch
) -> tuple[AttackResult, Array]:
    attack, model, seed, run = common
    return solve(attack, model, batch.x, batch.y, batch.target, batch.threat, batch.keys(seed), run)
