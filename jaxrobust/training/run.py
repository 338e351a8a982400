"""Training under way: the steps of each epoch, and the moments at which they are saved."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from jaxrobust.core.rows import padded
from jaxrobust.errors import InputError, TrainingDiverged, check_counts, check_positive, check_seed
from jaxrobust.models import as_model, jitted_logits
from jaxrobust.runtime import devices, progress_bar
from jaxrobust.training.resume import RunFile
from jaxrobust.training.sharded import Trainer
from jaxrobust.training.step import Recipe, TrainState


class Schedule(NamedTuple):
    """Which examples each step takes."""

    examples: int
    epochs: int
    batch_size: int
    ramp_epochs: float
    seed: int

    @classmethod
    def of(cls, examples: int, epochs: int, batch_size: int, ramp: float, seed: int) -> "Schedule":
        check_counts(epochs=epochs, batch_size=batch_size)
        check_positive("ramp_epochs", ramp, zero=True)
        check_seed(seed)
        if ramp > epochs:
            raise InputError(f"a ramp of {ramp:g} epochs would not reach eps in {epochs}")
        return cls(examples, int(epochs), int(min(batch_size, examples)), float(ramp), int(seed))

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    def batches(self, epoch: int) -> np.ndarray:
        """Every example once. The last batch is padded, so batch norm sees only real data."""
        random = np.random.RandomState([self.seed, epoch])  # NumPy never changes this one.
        order = padded(random.permutation(self.examples), self.per_epoch * self.batch_size)
        return order.reshape(self.per_epoch, self.batch_size)


class Run:
    def __init__(
        self,
        state: TrainState,
        recipe: Recipe,
        data: tuple[np.ndarray, np.ndarray],
        schedule: Schedule,
        file: RunFile | None,
        seconds_between_saves: float,
    ) -> None:
        (self.x, self.y), self.schedule = data, schedule
        self.file, self.seconds_between_saves = file, seconds_between_saves
        self.saved_at, self.first_step = time.monotonic(), int(state.step)
        self.finished, objective = state, recipe.objective
        self.threat = getattr(objective, "threat", None)
        if self.threat is not None and self.threat.eps.ndim:
            # Within a batch, a vector by feature could pass for one by example.
            aligned = self.threat.aligned(self.x.shape)
            recipe = replace(recipe, objective=replace(objective, threat=aligned))  # type: ignore[type-var]
        if self.threat is not None and not self.threat.varies_by_example(self.x.shape):
            self.threat = None
        self.trainer = Trainer(state, recipe, schedule.seed)

    @property
    def state(self) -> TrainState:
        """After the last finished step. Needs no other process, so each may ask at its own time."""
        return devices.unplaced(self.finished)

    def to_the_end(self, on_epoch: Callable[..., Any] | None, progress: bool | None) -> None:
        epochs, per_epoch = self.schedule.epochs, self.schedule.per_epoch
        bar = progress_bar(epochs * per_epoch - self.first_step, "train", progress, "step")
        with bar, devices.losing_a_process(), self._saving_if_interrupted():
            for epoch in range(self.first_step // per_epoch, epochs):
                loss = self._epoch(epoch, bar)
                if on_epoch is not None:
                    on_epoch(epoch + 1, loss, self.state.net)

    def _epoch(self, number: int, bar: tqdm) -> float:
        """Take what is left of that epoch's steps, and return their mean loss."""
        batches = self.schedule.batches(number)
        losses, running, before = [], deque[Any](), number * len(batches)
        for step in range(max(self.first_step, before) + 1, before + len(batches) + 1):
            rows = batches[step - before - 1]
            threat = self.threat and self.threat.take(rows, self.x.shape)
            loss = self.trainer.step(self.x[rows], self.y[rows], threat)
            running.append((self.trainer.state, loss))
            late = time.monotonic() - self.saved_at >= self.seconds_between_saves
            due = step % len(batches) == 0 or late
            # One step stays under way, so that the device does not wait for the host.
            while len(running) > (0 if due else 1):
                state, loss = running.popleft()
                losses.append(float(loss.block_until_ready()))
                if not math.isfinite(losses[-1]):
                    raise self._diverged(step - len(running))
                self.finished = state
                bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            if due:
                state = self.state
                if not _is_finite(state, jitted_logits(as_model(state.net), self.x[rows])):
                    raise self._diverged(step)
                if self.file is not None:
                    self.file.save(state)
                self.saved_at = time.monotonic()
            bar.update()
        return float(np.mean(losses))

    @contextmanager
    def _saving_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            state = self.state
            if self.file is not None and int(state.step) > self.first_step and _is_finite(state):
                self.file.save(state)
            raise

    def _diverged(self, step: int) -> TrainingDiverged:
        kept = ""
        if self.file is not None and self.file.saved_step is not None:
            kept = f"; {self.file.path} keeps the last good step, {self.file.saved_step}"
        return TrainingDiverged(f"training diverged at step {step}: lower the learning rate{kept}")


def _is_finite(state: TrainState, *more: Any) -> bool:
    leaves = jax.tree.leaves((state.params, state.statistics, more))
    return all(np.isfinite(leaf).all() for leaf in leaves)
