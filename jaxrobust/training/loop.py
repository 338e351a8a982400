"""The training loop: checks, shuffling, progress and checkpoints round `train_step`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import optax
from flax import nnx

from jaxrobust import checks, devices
from jaxrobust.arrays import fingerprint
from jaxrobust.batching import progress_bar
from jaxrobust.errors import InputError, check_count, check_positive, check_seed
from jaxrobust.io import checkpoints
from jaxrobust.io.files import PathLike, claimed
from jaxrobust.model import as_model
from jaxrobust.training.objectives import Objective, Standard
from jaxrobust.training.resume import RunFile
from jaxrobust.training.run import Run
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
        checkpoint: A file written after each epoch, every `checkpoint_seconds`, and on Ctrl-C.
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

    if resume and checkpoint is None:
        raise InputError("resume needs the checkpoint to resume from")

    state, file = TrainState.create(net, optimizer), None
    claim = claimed(checkpoint, overwrite=overwrite or resume) if checkpoint else nullcontext()
    with claim as path:
        if path is not None:
            settings["architecture"] = checkpoints.describe_architecture(net)
            settings["augment"] = None if augment is None else augment.settings()
            settings["data"] = fingerprint((x, y))
            file = RunFile(path, net, settings, overwrite=overwrite)
            state = file.resume(state) if resume and path.exists() else state
            if int(state.step) > total:
                raise InputError(f"{checkpoint} is already past epoch {epochs}")
        devices.check_same(checkpoint=int(state.step), weights=state.params, data=(x, y), seed=seed)
        devices.check_same(settings=(recipe, epochs, batch_size, learning_rate or 0))
        run = Run(state, recipe, (x, y), batch_size, seed, file, checkpoint_seconds)
        bar = progress_bar(total - int(state.step), "train", progress, "step")
        with bar, devices.losing_a_process(), run.saving_if_interrupted():
            for epoch in range(int(state.step) // per_epoch, epochs):
                loss = run.epoch(epoch, bar)
                if on_epoch is not None:
                    on_epoch(epoch + 1, loss, run.state.net)
    devices.wait_for_all()
    return run.state.net


def _check_data(net: nnx.Module, x: Any, y: Any, objective: Objective) -> tuple[Any, Any]:
    if not callable(objective) or isinstance(objective, type):
        raise InputError(f"expected an objective such as SaddlePoint(threat), got {objective!r}")
    if hasattr(objective, "check"):
        objective.check()
    threat = getattr(objective, "threat", None)
    x = checks.check_inputs(x, threat)
    if threat is not None:
        checks.check_finite_eps(threat, "training")
        by_rows = threat.eps.ndim or threat.varies_by_example(x.shape)
        if by_rows and not dataclasses.is_dataclass(objective):
            raise InputError("an objective must be a dataclass for its threat to hold arrays")
    check_count("the number of training examples", len(x))
    classes = checks.check_model(as_model(net), x)
    if getattr(objective, "takes_logits", False):
        return x, checks.check_logits(y, len(x), classes)
    return x, checks.check_labels(y, len(x), classes)


@functools.lru_cache(maxsize=32)
def _cosine_adam(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """Cached, because a new optimiser object would compile the step again."""
    return optax.adam(optax.cosine_decay_schedule(learning_rate, steps))
