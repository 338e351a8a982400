"""`train`: the checks and settings round a run."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, cast

import numpy as np
import optax
from flax import nnx

from jaxrobust.core.checks import check_batch, check_logits, check_soft_labels
from jaxrobust.core.shapes import InputsLike, LabelsLike
from jaxrobust.errors import InputError, check_count, check_positive, check_share
from jaxrobust.models import as_model
from jaxrobust.runtime import check_model, checkpoints, devices
from jaxrobust.runtime.files import PathLike, claimed_checkpoint
from jaxrobust.threats import check_finite_eps, check_inputs
from jaxrobust.training.examples import InMemory, Schedule, Source, Streamed, sample_of
from jaxrobust.training.history import Progress, Record
from jaxrobust.training.objectives import Objective, Standard, check_objective
from jaxrobust.training.optimizers import chosen_optimizer
from jaxrobust.training.resume import RunFile
from jaxrobust.training.run import Plan, Run
from jaxrobust.training.several import parts_of, threats_of
from jaxrobust.training.step import Recipe, TrainState
from jaxrobust.training.validation import Validation, Validator
from jaxrobust.transforms import checked_transform
from jaxrobust.transforms.distributions import TransformLike


def train[Net: nnx.Module](
    net: Net,
    x: InputsLike | Source,
    y: LabelsLike | None = None,
    objective: Objective | None = None,
    *,
    validation: tuple[Any, Any] | list[Any] | Validation | None = None,
    patience: int | None = None,
    epochs: int = 10,
    batch_size: int = 128,
    learning_rate: float | None = None,
    optimizer: Literal["adam", "sgd"] | optax.GradientTransformation | None = None,
    clip_norm: float | None = None,
    weight_decay: float = 0.0,
    l1_decay: float = 0.0,
    ema: float | None = None,
    weight_perturbation: float | None = None,
    label_smoothing: float | None = None,
    ramp_epochs: float = 0.0,
    augment: TransformLike | None = None,
    bfloat16: bool = False,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    resume: bool = False,
    overwrite: bool = False,
    on_epoch: Callable[[int, float, Net], object] | None = None,
    log: Callable[[Record], object] | None = None,
    progress: bool | None = None,
) -> Net:
    """Train a copy of a network, plainly or robustly.

    Args:
        net: Any Flax NNX module. It is not changed.
        x: The inputs. With no `y`, a `Source` of examples, which is streamed.
        y: Their labels, hard or soft, or a teacher's logits for the objectives that take those.
        objective: `Standard()` by default; `SaddlePoint(threat)` trains robustly.
        validation: Held-out `(x, y)`, or a `Validation`. The epoch that does best there is kept.
        patience: Stop after this many epochs with no better one, not counting the ramp.
        epochs: Passes over the data.
        batch_size: Examples in a step, over all devices.
        learning_rate: It decays to zero along a cosine. By default 0.002, or 0.1 for "sgd".
        optimizer: "adam", the default; "sgd", with Nesterov momentum 0.9; or any from optax.
        clip_norm: Longer gradients are scaled down to this L2 norm.
        weight_decay: Times the sum of squared kernel weights, added to the loss.
        l1_decay: The same with absolute values.
        ema: Validate and return a moving average of the weights with this decay, such as 0.995.
        weight_perturbation: Take each gradient after moving every kernel uphill by this share of
            its norm, such as 0.005.
        label_smoothing: The share of each label to spread over all classes.
        ramp_epochs: eps grows from 0 over this many epochs.
        augment: A `transform(key, one_input)`, drawn afresh for each example at each step.
        bfloat16: Run matrix products and convolutions in it. The weights stay float32.
        seed: For the order of the data, dropout, augmentation and the attack.
        checkpoint: A file written after each epoch, and on Ctrl-C.
        checkpoint_seconds: It is also written this often.
        resume: Continue from `checkpoint` if it exists. The other arguments must be the same.
        overwrite: Replace `checkpoint` if it exists.
        on_epoch: Called with the epoch (from 1), its mean loss and the network.
        log: Called with a dictionary of each epoch's figures, as `wandb.log` or `list.append` is.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        The trained copy, in evaluation mode. With `validation` it is that of the best epoch.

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
    check_objective(objective)
    net = _unplaced(net)
    data, sample = _checked_data(net, x, y, objective)
    schedule = Schedule.of(len(data), epochs, batch_size, ramp_epochs, seed)
    numbers = _checked_decays(weight_decay=weight_decay, l1_decay=l1_decay)
    numbers |= _checked_shares(
        ema=ema, weight_perturbation=weight_perturbation, label_smoothing=label_smoothing
    )
    if label_smoothing and getattr(objective, "takes_logits", False):
        raise InputError("label_smoothing does not apply to an objective that takes logits")
    augment = None if augment is None else checked_transform(augment, sample)
    ramp_steps = schedule.ramp_epochs * schedule.per_epoch
    in_use = {name: number or None for name, number in numbers.items()}
    recipe = Recipe(objective, ramp_steps, **in_use, augment=augment, bfloat16=bool(bfloat16))
    optimizer, tuning = chosen_optimizer(optimizer, learning_rate, clip_norm, schedule)
    settings = {"objective": objective, "bfloat16": recipe.bfloat16, **numbers, **tuning}

    shape = len(data), *sample.shape[1:]
    validator = None if validation is None else Validator(validation, objective, net, shape)
    _check_patience(patience, validator)
    plan = Plan(recipe, data, shape, schedule, validator, patience, checkpoint_seconds)

    def report(record: Record, net: Any) -> None:
        if on_epoch is not None:
            on_epoch(record["epoch"], record["loss"], net)
        if log is not None:
            log(record)

    start, file = Progress(TrainState.create(net, optimizer, averaged=bool(ema))), None
    with claimed_checkpoint(checkpoint or None, resume=resume, overwrite=overwrite) as path:
        if path is not None:
            file = RunFile(path, net, settings | _subject(net, plan), overwrite=overwrite)
            start = file.resume(start.state) if resume and path.exists() else start
        if (step := int(start.state.step)) > epochs * schedule.per_epoch:
            raise InputError(f"{checkpoint} is already past epoch {epochs}")
        same_data = sample, getattr(data, "y", 0)
        devices.check_same(checkpoint=step, weights=start.state.params, data=same_data, seed=seed)
        devices.check_same(settings=(recipe, schedule, learning_rate or 0, patience or 0))
        run = Run(plan, start, file)
        run.to_the_end(report, progress)
    return cast(Net, run.progress.kept)


def _unplaced(net: Any) -> Any:
    if not isinstance(net, nnx.Module):
        raise InputError(f"train takes a Flax NNX module, got {type(net).__name__}")
    graph, weights = nnx.split(net)
    return nnx.merge(graph, devices.unplaced(weights))


def _checked_data(
    net: nnx.Module, x: Any, y: Any, objective: Objective
) -> tuple[InMemory | Streamed, np.ndarray]:
    """Also returns the inputs, or a sample of them if they are streamed."""
    source, threats = x if y is None else None, threats_of(objective)
    if source is not None:
        x, y = sample_of(source)
    x = check_batch(x)
    for threat in threats:
        x = check_inputs(x, threat)
        check_finite_eps(threat, "training")
        threat.fitted(x.shape, channels_first=False)
        if source is not None and threat.varies_by_example(x.shape):
            raise InputError("a threat for streamed examples cannot have a row for each")
    if any(threat.eps.ndim or threat.varies_by_example(x.shape) for threat in threats):
        holders = filter(threats_of, parts_of(objective))
        if not all(map(dataclasses.is_dataclass, holders)):
            raise InputError("an objective must be a dataclass for its threat to hold arrays")
    check_count("the number of training examples", len(x))
    classes = check_model(as_model(net), x)
    check = check_logits if getattr(objective, "takes_logits", False) else check_soft_labels
    y = check(y, len(x), classes)
    if source is None:
        return InMemory(x, y), x

    def checked(inputs: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
        inputs = check_batch(inputs)
        for threat in threats:
            inputs = check_inputs(inputs, threat.aligned(x.shape))
        return inputs, check(labels, len(inputs), classes)

    return Streamed(source, checked), x


def _checked_decays(**decays: float) -> dict[str, Any]:
    for name, decay in decays.items():
        check_positive(name, decay, zero=True)
    return {name: float(decay) for name, decay in decays.items()}


def _checked_shares(**shares: float | None) -> dict[str, float | None]:
    for name, share in shares.items():
        check_share(name, 0 if share is None else share)
    return {name: float(share) if share else None for name, share in shares.items()}


def _check_patience(patience: int | None, validator: Validator | None) -> None:
    if patience is not None:
        check_count("patience", patience)
        if validator is None:
            raise InputError("patience needs validation examples, on which to see no gain")


def _subject(net: nnx.Module, plan: Plan) -> dict[str, Any]:
    """For a checkpoint: what was trained, on what, and in which order."""
    schedule, augment = plan.schedule, plan.recipe.augment
    subject = {name: getattr(schedule, name) for name in ("seed", "batch_size", "ramp_epochs")}
    subject["architecture"] = checkpoints.describe_architecture(net)
    subject |= {"augment": augment and augment.settings(), "data": plan.data.fingerprint(schedule)}
    return subject | (plan.validator.settings() if plan.validator else {"validation": None})
