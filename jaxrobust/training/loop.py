"""The training loop: checks, shuffling, progress and checkpoints round `train_step`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import optax
from flax import nnx

from jaxrobust.core.checks import check_batch, check_labels, check_logits
from jaxrobust.core.rows import fingerprint
from jaxrobust.core.shapes import InputsLike, LabelsLike
from jaxrobust.errors import InputError, check_count, check_positive
from jaxrobust.models import as_model
from jaxrobust.runtime import check_model, checkpoints, devices
from jaxrobust.runtime.files import PathLike, claimed_checkpoint
from jaxrobust.threats import check_finite_eps, check_inputs
from jaxrobust.training.objectives import Objective, Standard
from jaxrobust.training.resume import RunFile
from jaxrobust.training.run import Run, Schedule
from jaxrobust.training.step import Recipe, TrainState
from jaxrobust.transforms import checked_transform
from jaxrobust.transforms.distributions import TransformLike

Net = TypeVar("Net", bound=nnx.Module)

_LEARNING_RATE = 2e-3


def train(
    net: Net,
    x: InputsLike,
    y: LabelsLike,
    objective: Objective | None = None,
    *,
    epochs: int = 10,
    batch_size: int = 128,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    weight_decay: float = 0.0,
    l1_decay: float = 0.0,
    ramp_epochs: float = 0.0,
    augment: TransformLike | None = None,
    bfloat16: bool = False,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    resume: bool = False,
    overwrite: bool = False,
    on_epoch: Callable[[int, float, Net], object] | None = None,
    progress: bool | None = None,
) -> Net:
    """Train a copy of a network, plainly or robustly.

    Args:
        net: Any Flax NNX module. It is not changed.
        x: The inputs.
        y: Their labels, or a teacher's logits for the objectives that take those.
        objective: `Standard()` by default; `SaddlePoint(threat)` trains robustly.
        epochs: Passes over the data.
        batch_size: Examples in a step, over all devices.
        learning_rate: Of the default optimiser, Adam with a cosine decay to zero; 0.002 if unset.
        optimizer: Any optax optimiser, instead of the default.
        weight_decay: Times the sum of squared kernel weights, added to the loss.
        l1_decay: The same with absolute values.
        ramp_epochs: eps grows linearly from 0 over this many epochs.
        augment: A `transform(key, one_input)`, drawn afresh for each example at each step.
        bfloat16: Run matrix products and convolutions in it. The weights stay float32.
        seed: For the order of the data, dropout, augmentation and the attack.
        checkpoint: A file written after each epoch, and on Ctrl-C.
        checkpoint_seconds: It is also written this often.
        resume: Continue from `checkpoint` if it exists. The other arguments must be the same.
        overwrite: Replace `checkpoint` if it exists.
        on_epoch: Called with the epoch (from 1), its mean loss and the network.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        The trained copy, in evaluation mode.

    Raises:
        TrainingDiverged: On a non-finite loss or weight. The last good checkpoint is kept.

    Examples:
        >>> import jaxrobust as jrb
        >>> from flax import nnx
        >>> x, y, threat = [[0.2], [0.8]], [0, 1], jrb.Linf(0.2)
        >>> net = jrb.nets.LogisticRegression((1,), 2, rngs=nnx.Rngs(0))
        >>> robustly = jrb.training.SaddlePoint(threat)
        >>> net = jrb.train(net, x, y, robustly, epochs=200, learning_rate=0.1)
        >>> jrb.certify.bounds(net, x, y, threat).certified_accuracy
        1.0
    """
    objective = Standard() if objective is None else objective
    net, x, y = _checked(net, x, y, objective)
    schedule = Schedule.of(len(x), epochs, batch_size, ramp_epochs, seed)
    augment = None if augment is None else checked_transform(augment, x)
    decays = _checked_decays(weight_decay=weight_decay, l1_decay=l1_decay)
    ramp_steps = schedule.ramp_epochs * schedule.per_epoch
    recipe = Recipe(objective, ramp_steps, **decays, augment=augment, bfloat16=bool(bfloat16))
    optimizer, tuning = _chosen_optimizer(optimizer, learning_rate, schedule)
    settings = {"objective": objective, "bfloat16": recipe.bfloat16, **decays, **tuning}

    state, file = TrainState.create(net, optimizer), None
    with claimed_checkpoint(checkpoint or None, resume=resume, overwrite=overwrite) as path:
        if path is not None:
            settings |= _subject(net, x, y, schedule, augment)
            file = RunFile(path, net, settings, overwrite=overwrite)
            state = file.resume(state) if resume and path.exists() else state
        if int(state.step) > epochs * schedule.per_epoch:
            raise InputError(f"{checkpoint} is already past epoch {epochs}")
        devices.check_same(checkpoint=int(state.step), weights=state.params, data=(x, y), seed=seed)
        devices.check_same(settings=(recipe, schedule, learning_rate or 0))
        run = Run(state, recipe, (x, y), schedule, file, checkpoint_seconds)
        run.to_the_end(on_epoch, progress)
    return cast(Net, run.state.net)


def _checked(net: Any, x: Any, y: Any, objective: Objective) -> tuple[Any, np.ndarray, np.ndarray]:
    if not isinstance(net, nnx.Module):
        raise InputError(f"train takes a Flax NNX module, got {type(net).__name__}")
    graph, weights = nnx.split(net)
    net = nnx.merge(graph, devices.unplaced(weights))
    if not callable(objective) or isinstance(objective, type):
        raise InputError(f"expected an objective such as SaddlePoint(threat), got {objective!r}")
    if hasattr(objective, "check"):
        objective.check()
    threat = getattr(objective, "threat", None)
    x = check_batch(x) if threat is None else check_inputs(x, threat)
    if threat is not None:
        check_finite_eps(threat, "training")
        by_rows = threat.eps.ndim or threat.varies_by_example(x.shape)
        if by_rows and not dataclasses.is_dataclass(objective):
            raise InputError("an objective must be a dataclass for its threat to hold arrays")
    check_count("the number of training examples", len(x))
    check = check_logits if getattr(objective, "takes_logits", False) else check_labels
    return net, x, check(y, len(x), check_model(as_model(net), x))


def _checked_decays(**decays: float) -> dict[str, float]:
    for name, decay in decays.items():
        check_positive(name, decay, zero=True)
    return {name: float(decay) for name, decay in decays.items()}


def _chosen_optimizer(
    given: Any, learning_rate: Any, schedule: Schedule
) -> tuple[Any, dict[str, Any]]:
    """The optimiser, and what a checkpoint can record of it."""
    if given is not None and learning_rate is not None:
        raise InputError("give learning_rate or optimizer, not both")
    if given is not None:
        return given, {}
    rate = _LEARNING_RATE if learning_rate is None else learning_rate
    check_positive("learning_rate", rate)
    tuning = {"learning_rate": float(rate), "epochs": schedule.epochs}
    return _cosine_adam(float(rate), schedule.epochs * schedule.per_epoch), tuning


def _subject(net: Any, x: Any, y: Any, schedule: Schedule, augment: Any) -> dict[str, Any]:
    """For a checkpoint: what was trained, on what, and in which order."""
    subject = {name: getattr(schedule, name) for name in ("seed", "batch_size", "ramp_epochs")}
    subject["architecture"] = checkpoints.describe_architecture(net)
    return subject | {"augment": augment and augment.settings(), "data": fingerprint((x, y))}


@functools.lru_cache(maxsize=32)
def _cosine_adam(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """Cached, because a new optimiser object would compile the step again."""
    return optax.adam(optax.cosine_decay_schedule(learning_rate, steps))
