"""Training under way: the steps of each epoch, and the moments at which they are saved."""

import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

from jaxrobust.errors import TrainingDiverged
from jaxrobust.models import as_model, jitted_logits
from jaxrobust.runtime import devices, progress_bar
from jaxrobust.training.examples import InMemory, Schedule, Streamed
from jaxrobust.training.history import Progress, Record
from jaxrobust.training.resume import RunFile
from jaxrobust.training.several import threats_of, with_threats
from jaxrobust.training.sharded import Trainer
from jaxrobust.training.step import Recipe, TrainState
from jaxrobust.training.validation import Validator


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    data: InMemory | Streamed
    shape: tuple[int, ...]
    """Of all the inputs."""
    schedule: Schedule
    validator: Validator | None
    patience: int | None
    seconds_between_saves: float


class Run:
    def __init__(self, plan: Plan, start: Progress, file: RunFile | None) -> None:
        self.plan, self.finished, self.file = plan, start, file
        self.saved_at, self.first_step = time.monotonic(), int(start.state.step)
        recipe, threats = plan.recipe, threats_of(plan.recipe.objective)
        if any(threat.eps.ndim for threat in threats):
            # Within a batch, a vector by feature could pass for one by example.
            threats = [threat.aligned(plan.shape) for threat in threats]
            recipe = replace(recipe, objective=with_threats(recipe.objective, threats))
        varies = any(threat.varies_by_example(plan.shape) for threat in threats)
        self.threats_by_row = threats if varies else []
        self.trainer = Trainer(start.state, recipe, plan.schedule.seed)

    @property
    def progress(self) -> Progress:
        """After the last finished step. Needs no other process, so each may ask at its own time."""
        return replace(self.finished, state=devices.unplaced(self.finished.state))

    def to_the_end(self, on_epoch: Callable[[Record, nnx.Module], Any], bar: bool | None) -> None:
        epochs, per_epoch = self.plan.schedule.epochs, self.plan.schedule.per_epoch
        steps = progress_bar(epochs * per_epoch - self.first_step, "train", bar, "step")
        with steps, devices.losing_a_process(), self._saving_if_interrupted():
            for epoch in range((self.first_step - self.finished.steps) // per_epoch, epochs):
                if self._should_stop():
                    break
                self._take_steps(epoch, steps)
                net = self._close(epoch + 1)
                on_epoch(dict(self.finished.history[-1]), net)
        self._warn_of_collapse()

    def _take_steps(self, epoch: int, bar: tqdm) -> None:
        """Those that are left of that epoch."""
        schedule, running = self.plan.schedule, deque[Any]()
        first, last = (
            max(self.first_step, epoch * schedule.per_epoch),
            (epoch + 1) * schedule.per_epoch,
        )
        if first == last:
            return
        batches: Any = self.plan.data.batches(schedule, epoch, first % schedule.per_epoch)
        with closing(batches):
            for step, (rows, x, y) in enumerate(batches, first + 1):
                threats = [threat.take(rows, self.plan.shape) for threat in self.threats_by_row]
                figures = self.trainer.step(x, y, threats)
                running.append((self.trainer.state, figures))
                late = time.monotonic() - self.saved_at >= self.plan.seconds_between_saves
                due = step == last or late
                # One step stays under way, so that the device does not wait for the host.
                while len(running) > (0 if due else 1):
                    state, figures = running.popleft()
                    if not math.isfinite(loss := float(figures["loss"].block_until_ready())):
                        raise self._diverged(step - len(running))
                    self.finished = self.finished.after_step(state, figures)
                    bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                if due:
                    state = self.progress.state
                    if not _is_finite(state, jitted_logits(as_model(state.net), x)):
                        raise self._diverged(step)
                    if step < last:
                        self._save()
                bar.update()

    def _close(self, epoch: int) -> nnx.Module:
        """Validate, record and save that epoch, counted from 1. Return its network."""
        net, schedule, figures = self.progress.state.averaged_net, self.plan.schedule, {}
        if self.plan.validator is not None:
            is_ramping = epoch <= schedule.ramp_epochs
            figures = self.plan.validator.measure(net, schedule.seed, is_ramping=is_ramping)
        self.finished = self.finished.after_epoch(epoch, net, figures)
        self._save()
        return nnx.clone(net)

    def _should_stop(self) -> bool:
        """From the history alone, so that a run that has stopped stays so when it is resumed."""
        if self.plan.validator is None or not self.finished.history:
            return False
        latest = self.finished.history[-1]
        if latest.get("collapsed") and self.plan.validator.stop_on_collapse:
            return True
        waited = latest["epoch"] - max(latest["best_epoch"], self.plan.schedule.ramp_epochs)
        return self.plan.patience is not None and waited >= self.plan.patience

    def _warn_of_collapse(self) -> None:
        if self.finished.history and (latest := self.finished.history[-1]).get("collapsed"):
            warnings.warn(
                f"training collapsed: after epoch {latest['epoch']} its own attack leaves "
                f"{latest['validation_own_attack_accuracy']:.1%} of the validation examples, and a "
                f"stronger one {latest['validation_robust_accuracy']:.1%}. The network is that of "
                f"epoch {latest['best_epoch']}. Train with more attack steps",
                stacklevel=4,
            )

    def _save(self) -> None:
        if self.file is not None:
            self.file.save(self.progress)
        self.saved_at = time.monotonic()

    @contextmanager
    def _saving_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            state = self.progress.state
            if int(state.step) > self.first_step and _is_finite(state):
                self._save()
            raise

    def _diverged(self, step: int) -> TrainingDiverged:
        kept = ""
        if self.file is not None and self.file.saved_step is not None:
            kept = f"; {self.file.path} keeps the last good step, {self.file.saved_step}"
        return TrainingDiverged(f"training diverged at step {step}: lower the learning rate{kept}")


def _is_finite(state: TrainState, *more: Any) -> bool:
    leaves = jax.tree.leaves((state.params, state.statistics, more))
    return all(np.isfinite(leaf).all() for leaf in leaves)
