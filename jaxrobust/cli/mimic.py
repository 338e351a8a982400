"""`jaxrobust mimic`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxrobust import blackbox
from jaxrobust.blackbox.teacher import as_function
from jaxrobust.cli import common, inputs, options
from jaxrobust.cli.limits import Limits, check_eps, limits_of
from jaxrobust.errors import InputError, check_count
from jaxrobust.io.matching import fitted_to
from jaxrobust.models import Model, is_pytorch
from jaxrobust.runtime import predict

_METHODS: dict[str, Callable[..., blackbox.QueryResult]] = {
    "shared": blackbox.model_mimic,
    "published": partial(blackbox.model_mimic, method=blackbox.Published()),
    "square": blackbox.square_attack,
    "transfer": blackbox.transfer_attack,
}


def run(command: options.Mimic) -> None:
    check_eps(command, command.eps)
    teacher, model = _teacher(command)
    examples = inputs.read_examples(command, model)
    data, index = examples.data, examples.index
    limits = limits_of(command, command.eps, examples.split)
    known = {"index": index} | ({} if data.y is None else {"y": data.y})
    settings = common.named(command, "target", "outputs", "seed")
    attack = partial(_METHODS[command.method], teacher, data.x, data.y, limits.threat, **settings)
    holdout = None
    if command.method != "square" or command.holdout is not None:
        holdout = _holdout(command, index, model)
    try:
        result = common.build(
            command.method, attack, holdout=holdout, max_queries=command.max_queries
        )
    except (blackbox.TeacherError, blackbox.Interrupted) as stop:
        _report(command, stop.partial, limits, known)
        raise
    _report(command, result, limits, known)


def _teacher(command: options.Mimic) -> tuple[Callable[[np.ndarray], Any], Model | None]:
    if not inputs.is_import_path(command.model):
        model = inputs.read_model(command)
        return partial(predict, model), model
    if command.mean or command.std:
        raise InputError("--mean and --std do not apply to a function: normalise inside it")
    teacher = inputs.import_object(command.model)
    if is_pytorch(teacher) and command.model_channels != "last":
        answer = as_function(teacher, command.model_output)
        return lambda x: answer(np.ascontiguousarray(np.moveaxis(x, -1, 1))), None
    return as_function(teacher, command.model_output), None


def _holdout(command: options.Mimic, targets: np.ndarray, model: Model | None) -> np.ndarray:
    count = 300 if command.holdout is None else command.holdout
    check_count("--holdout", count, 0)
    train = inputs.read_split(command, "train", model)
    spare = np.delete(np.arange(len(train.x)), targets if command.split == "train" else [])
    if command.holdout is not None and count > len(spare):
        raise InputError(f"--holdout is {count}, but only {len(spare)} training inputs are spare")
    labels = None if train.y is None else train.y[spare]
    chosen = train.take(spare[inputs.first_rows(labels, len(spare), count)]).without_labels()
    return fitted_to(chosen, model, None, inputs.reading_of(command, model)).x


def _report(
    command: options.Mimic, result: blackbox.QueryResult, limits: Limits, known: dict[str, Any]
) -> None:
    summary = {"method": command.method, **limits.summary(command.json)}
    summary |= {"complete": result.complete, "attacked": int(result.attacked.sum())}
    figures = "fooled_rate", "transferred_rate", "mean_queries", "median_queries"
    summary |= common.named(result, *figures, "holdout_queries", "total_queries")
    columns = "x_adv", "success", "distance", "queries", "attacked", "transferred"
    rows = known | common.named(result, *columns)
    caveat = "Mean and median are over fooled targets. A target that was not fooled may yet be."
    common.finish_evaluation(command, summary, rows, caveat, result.labelled)
