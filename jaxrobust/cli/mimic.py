"""`jaxrobust mimic`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxrobust import blackbox
from jaxrobust.cli import common, inputs, options
from jaxrobust.errors import InputError, check_count
from jaxrobust.models import Model
from jaxrobust.runtime import predict

_METHODS: dict[str, Callable[..., blackbox.QueryResult]] = {
    "shared": blackbox.model_mimic,
    "published": partial(blackbox.model_mimic, method=blackbox.Published()),
    "square": blackbox.square_attack,
    "transfer": blackbox.transfer_attack,
}


def run(command: options.Mimic) -> None:
    threat, (teacher, model) = common.threat_of(command), _teacher(command)
    data, index = inputs.read_examples(command, model)
    known = {"y": data.y, "index": index}
    settings = common.named(command, "target", "outputs", "seed")
    attack = partial(_METHODS[command.method], teacher, data.x, data.y, threat, **settings)
    holdout = None
    if command.method != "square" or command.holdout is not None:
        holdout = _holdout(command, index, model)
    try:
        result = common.build(
            command.method, attack, holdout=holdout, max_queries=command.max_queries
        )
    except (blackbox.TeacherError, blackbox.Interrupted) as stop:
        _report(command, stop.partial, known)
        raise
    _report(command, result, known)


def _teacher(command: options.Mimic) -> tuple[Callable[[np.ndarray], Any], Model | None]:
    if not inputs.is_import_path(command.model):
        model = inputs.read_model(command)
        return partial(predict, model), model
    if command.mean or command.std:
        raise InputError("--mean and --std do not apply to a function: normalise inside it")
    return inputs.import_object(command.model), None


def _holdout(command: options.Mimic, targets: np.ndarray, model: Model | None) -> np.ndarray:
    count = 300 if command.holdout is None else command.holdout
    check_count("--holdout", count, 0)
    train = inputs.read_split(command, "train")
    spare = np.delete(np.arange(len(train.y)), targets if command.split == "train" else [])
    if command.holdout is not None and count > len(spare):
        raise InputError(f"--holdout is {count}, but only {len(spare)} training inputs are spare")
    x = train.x[spare[inputs.first_rows(train.y[spare], count)]]
    return x if model is None else inputs.fit_grey(x, model)


def _report(command: options.Mimic, result: blackbox.QueryResult, known: dict[str, Any]) -> None:
    summary = {"method": command.method, **common.describe_threat(common.threat_of(command))}
    summary |= {"complete": result.complete, "attacked": int(result.attacked.sum())}
    figures = "fooled_rate", "transferred_rate", "mean_queries", "median_queries"
    summary |= common.named(result, *figures, "holdout_queries", "total_queries")
    columns = "x_adv", "success", "distance", "queries", "attacked", "transferred"
    rows = known | common.named(result, *columns)
    caveat = "Mean and median are over fooled targets. A target that was not fooled may yet be."
    common.finish_evaluation(command, summary, rows, caveat)
