"""The training loop: checks, shuffling, progress and checkpoints round `train_step`."""

import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from jaxrobust import checks, devices
from jaxrobust.arrays import fingerprint
from jaxrobust.batching import progress_bar
from jaxrobust.errors import InputError, TrainingDiverged, check_count, check_positive, check_seed
from jaxrobust.io import checkpoints
from jaxrobust.io.files import PathLike, check_writable
from jaxrobust.model import Model, as_model
from jaxrobust.training.objectives import Objective, Standard
from jaxrobust.training.resume import flatten_settings, resume_run, save_run
from jaxrobust.training.sharded import Trainer
from jaxrobust.training.step import Recipe, TrainState
from jaxrobust.transforms import checked_transform


def train(
    net: nnx.Module,
    x: Any,
    y: Any,
    objective: Objective | None = None,
    *,
    epochs: int = 10,
    batch_size: int = 128,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    weight_decay: float = 0.0,
    l1_decay: float = 0.0,
    ramp_epochs: float = 0.0,
    augment: Any = None,
    bfloat16: bool = False,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    resume: bool = False,
    overwrite: bool = False,
    on_epoch: Callable[[int, float, Any], None] | None = None,
    progress: bool | None = None,
) -> Any:
    """Return a trained copy of `net`, in evaluation mode.

    Args:
        objective: `Standard()` by default; `SaddlePoint(threat)` trains robustly.
        learning_rate: Of the default optimiser, Adam with a cosine decay to zero; 0.002 if unset.
        optimizer: Any optax optimiser, instead of the default.
        weight_decay: Times the sum of squared kernel weights, added to the loss.
        l1_decay: The same with absolute values.
        ramp_epochs: eps grows linearly from 0 over this many epochs.
        augment: A `transform(key, one_input)`, drawn afresh for each example at each step.
        bfloat16: Run matrix products and convolutions in it. The weights stay float32.
        checkpoint: A file written after each epoch, and every `checkpoint_seconds` within one.
        resume: Continue from `checkpoint` if it exists. The other arguments must be the same.
        on_epoch: Called with the epoch (from 1), its mean loss and the network.

    Raises:
        TrainingDiverged: On a non-finite loss or weight. The last good checkpoint is kept.
    """
    if not isinstance(net, nnx.Module):
        raise InputError(f"train takes a Flax NNX module, got {type(net).__name__}")
    graph, weights = nnx.split(net)
    net = nnx.merge(graph, devices.unplaced(weights))
    objective = Standard() if objective is None else objective
    check_count("epochs", epochs)
    check_count("batch_size", batch_size)
    check_seed(seed)
    x, y = _check_data(net, x, y, objective)
    batch_size = min(batch_size, len(x))
    per_epoch = math.ceil(len(x) / batch_size)
    total = epochs * per_epoch
    numbers = {"ramp_epochs": ramp_epochs, "weight_decay": weight_decay, "l1_decay": l1_decay}
    for name, number in numbers.items():
        check_positive(name, number, zero=True)
    if ramp_epochs > epochs:
        raise InputError(f"a ramp of {ramp_epochs:g} epochs would not reach eps in {epochs}")
    augment = None if augment is None else checked_transform(augment, x)
    decays = float(weight_decay), float(l1_decay)
    recipe = Recipe(objective, float(ramp_epochs * per_epoch), *decays, augment, bool(bfloat16))
    settings: dict[str, Any] = {name: float(number) for name, number in numbers.items()}
    settings |= {"seed": int(seed), "batch_size": int(batch_size), "objective": objective}
    settings["bfloat16"] = recipe.bfloat16
    if optimizer is None:
        learning_rate = 2e-3 if learning_rate is None else learning_rate
        check_positive("learning_rate", learning_rate)
        optimizer = _cosine_adam(float(learning_rate), total)
        settings |= {"learning_rate": float(learning_rate), "epochs": int(epochs)}
    elif learning_rate is not None:
        raise InputError("give learning_rate or optimizer, not both")

    state = TrainState.create(net, optimizer)
    saved_step = None
    if checkpoint is not None:
        check_writable(checkpoint, overwrite=overwrite or resume)
        settings["architecture"] = checkpoints.describe_architecture(net)
        settings["augment"] = None if augment is None else augment.settings()
        settings["data"] = fingerprint((x, y))
        settings["initial_weights"] = fingerprint(checkpoints.weights_of(net))
        settings = flatten_settings("", settings)
        if resume and Path(checkpoint).exists():
            state = resume_run(checkpoint, state, settings)
            saved_step = int(state.step)
            if saved_step > total:
                raise InputError(f"{checkpoint} is already past epoch {epochs}")
    elif resume:
        raise InputError("resume needs the checkpoint to resume from")

    first, saved_at = int(state.step), time.monotonic()
    devices.check_same(checkpoint=first, weights=state.params, data=(x, y), seed=seed)
    devices.check_same(settings=(recipe, epochs, batch_size, learning_rate or 0))
    trainer = Trainer(state, recipe, seed)
    with progress_bar(total - first, "train", progress, "step") as bar, devices.losing_a_process():
        for epoch in range(first // per_epoch, epochs):
            batches = _shuffled_batches(len(x), batch_size, seed, epoch)
            losses, running = [], []
            for step in range(max(first, epoch * per_epoch) + 1, (epoch + 1) * per_epoch + 1):
                rows = batches[(step - 1) % per_epoch]
                running.append(trainer.step(x[rows], y[rows]))
                due = step % per_epoch == 0 or time.monotonic() - saved_at >= checkpoint_seconds
                # One step stays under way, so that the device does not wait for the host.
                while len(running) > (0 if due else 1):
                    losses.append(float(running.pop(0)))
                    if not math.isfinite(losses[-1]):
                        raise _diverged(step - len(running), checkpoint, saved_step)
                    bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
                if due:
                    if not _is_healthy(state := trainer.state, x[rows]):
                        raise _diverged(step, checkpoint, saved_step)
                    if checkpoint is not None:
                        replacing = overwrite or saved_step is not None
                        save_run(checkpoint, state, settings, overwrite=replacing)
                        saved_step = step
                    saved_at = time.monotonic()
                bar.update()
            if on_epoch is not None:
                on_epoch(epoch + 1, float(np.mean(losses)), state.net)
    devices.wait_for_all()
    return state.net


def _check_data(net: nnx.Module, x: Any, y: Any, objective: Objective) -> tuple[Any, Any]:
    if not callable(objective) or isinstance(objective, type):
        raise InputError(f"expected an objective such as SaddlePoint(threat), got {objective!r}")
    if hasattr(objective, "check"):
        objective.check()
    threat = getattr(objective, "threat", None)
    x = checks.check_inputs(x, threat)
    if threat is not None:
        checks.check_finite_eps(threat, "training")
        if threat.eps.ndim:
            raise InputError("training takes one eps for all examples")
    check_count("the number of training examples", len(x))
    return x, checks.check_labels(y, len(x), checks.check_model(as_model(net), x))


@functools.lru_cache(maxsize=32)
def _cosine_adam(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """Cached, because a new optimiser object would compile the step again."""
    return optax.adam(optax.cosine_decay_schedule(learning_rate, steps))


def _shuffled_batches(count: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """Every example once. The last batch is filled from the first, so batch norm sees real data."""
    order = np.random.RandomState([seed, epoch]).permutation(count)  # NumPy never changes this one
    return np.resize(order, (math.ceil(count / batch_size), batch_size))


_logits = jax.jit(Model.__call__)


def _is_healthy(state: TrainState, x: np.ndarray) -> bool:
    leaves = jax.tree.leaves((state.params, state.statistics))
    return all(np.isfinite(leaf).all() for leaf in (*leaves, _logits(as_model(state.net), x)))


def _diverged(step: int, checkpoint: PathLike | None, saved_step: int | None) -> TrainingDiverged:
    kept = "" if saved_step is None else f"; {checkpoint} keeps the last good step, {saved_step}"
    return TrainingDiverged(f"training diverged at step {step}: lower the learning rate{kept}")
