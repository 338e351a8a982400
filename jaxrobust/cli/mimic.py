"""`jaxrobust mimic`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust import blackbox
from jaxrobust.blackbox.teacher import TeacherFunction, as_function
from jaxrobust.cli import common, inputs, options
from jaxrobust.cli.limits import Limits, check_eps, limits_of
from jaxrobust.errors import InputError, Interrupted, JaxRobustError, check_count
from jaxrobust.io.matching import fitted_to
from jaxrobust.models import Model, is_pytorch

_METHODS: dict[str, Callable[..., blackbox.QueryResult]] = {
    "shared": blackbox.model_mimic,
    "published": partial(blackbox.model_mimic, method=blackbox.Published()),
    "decision": blackbox.decision_attack,
    "square": blackbox.square_attack,
    "transfer": blackbox.transfer_attack,
}


def run(command: options.Mimic) -> None:
    uncapped = command.method == "decision" and command.eps is None and not command.feature_eps
    eps = options.Typed("inf") if uncapped else command.eps
    check_eps(command, eps)
    if command.log and command.out and command.log.expanduser().resolve() == command.out.resolve():
        raise InputError("--log and --out must be different files")
    teacher, model = _teacher(command)
    examples = inputs.read_examples(command, model)
    data, index = examples.data, examples.index
    limits = limits_of(command, eps, examples.split)
    known = {"index": index} | ({} if data.y is None else {"y": data.y})
    settings = common.named(command, "target", "outputs", "num_classes", "seed", "log", "resume")
    attack = partial(_METHODS[command.method], teacher, data.x, data.y, limits.threat, **settings)
    given: dict[str, Any] = {"max_queries": command.max_queries}
    if command.holdout is not None or _learns_from_holdout(command):
        given["holdout"] = _holdout(command, index, model)
    if command.surrogates:
        given["surrogates"] = [_surrogate(command, source) for source in command.surrogates]
    try:
        result = common.build(command.method, attack, **given)
    except (JaxRobustError, Interrupted) as stop:
        if hasattr(stop, "partial"):
            _report(command, stop.partial, limits, known)
        raise
    _report(command, result, limits, known)


def _teacher(command: options.Mimic) -> tuple[TeacherFunction, Model | None]:
    if not inputs.is_import_path(command.model):
        model = inputs.read_model(command)
        return model, model
    if command.mean or command.std:
        raise InputError("--mean and --std do not apply to a function: normalise inside it")
    teacher = inputs.import_object(command.model)
    if not is_pytorch(teacher):
        return teacher, None
    reply = as_function(teacher, command.model_output)

    @wraps(teacher, updated=())  # So that a log knows its weights.
    def answer(x: np.ndarray) -> Any:
        return reply(x if command.model_channels == "last" else np.moveaxis(x, -1, 1))

    return answer, None


def _surrogate(command: options.Mimic, source: Path) -> Model:
    plain = replace(command, mean=(), std=(), model_channels="auto", model_output=None)
    return inputs.read_model(replace(plain, model=source))


def _learns_from_holdout(command: options.Mimic) -> bool:
    return command.method != "square" and not (command.method == "transfer" and command.surrogates)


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
    figures = ["fooled_rate", "transferred_rate", "mean_queries", "median_queries"]
    caveat = "Mean and median are over fooled targets. A target that was not fooled may yet be."
    if isinstance(result, blackbox.DecisionResult):
        figures = ["fooled_rate", "median_distance"]
        caveat = "Distances are upper bounds: nearer examples may exist."
    counts = ["holdout_queries", *["lost_queries"] * bool(command.log), "total_queries"]
    summary |= common.named(result, *figures, *counts)
    columns = "x_adv", "success", "distance", "queries", "attacked", "transferred"
    rows = known | common.named(result, *columns)
    common.finish_evaluation(command, summary, rows, caveat, result.labelled)
