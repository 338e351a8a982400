"""`jaxrobust mimic`."""

import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust import blackbox
from jaxrobust.cli import common, options
from jaxrobust.errors import InputError, check_count
from jaxrobust.evaluate import predict
from jaxrobust.io.data import load_data
from jaxrobust.io.models import load_model

_METHODS: dict[str, Callable[..., blackbox.QueryResult]] = {
    "shared": blackbox.model_mimic,
    "published": partial(blackbox.model_mimic, method=blackbox.Published()),
    "square": blackbox.square_attack,
    "transfer": blackbox.transfer_attack,
}


def run(command: options.Mimic) -> None:
    threat, (x, y) = common.threat_of(command), common.load_examples(command)
    attack = partial(_METHODS[command.method], target=command.target, outputs=command.outputs)
    holdout = None
    if command.method != "square" or command.holdout is not None:
        holdout = _holdout(command, len(x))
    try:
        result = common.build(
            command.method,
            partial(attack, _teacher(command.model), x, y, threat, seed=command.seed),
            holdout=holdout,
            max_queries=command.max_queries,
        )
    except (blackbox.TeacherError, blackbox.Interrupted) as stop:
        _report(command, stop.partial, y)
        raise
    _report(command, result, y)


def _teacher(source: Path) -> Callable[[np.ndarray], Any]:
    if source.exists() or ":" not in source.name:
        return partial(predict, load_model(source))
    # As `python -m` does, so that a file in the working folder can be named.
    sys.path.insert(0, "")
    try:
        return pkgutil.resolve_name(str(source))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {source}: {error}") from error


def _holdout(command: options.Mimic, targets: int) -> np.ndarray:
    count = 300 if command.holdout is None else command.holdout
    check_count("--holdout", count, 0)
    spare = load_data(command.data, "train")[0][targets if command.split == "train" else 0 :]
    if command.holdout is not None and count > len(spare):
        raise InputError(f"--holdout is {count}, but only {len(spare)} training inputs are spare")
    return spare[:count]


def _report(command: options.Mimic, result: blackbox.QueryResult, y: np.ndarray) -> None:
    summary = {"method": command.method, **common.describe_threat(common.threat_of(command))}
    summary |= {"complete": result.complete, "attacked": int(result.attacked.sum())}
    figures = "fooled_rate", "transferred_rate", "mean_queries", "median_queries"
    summary |= {
        name: getattr(result, name) for name in (*figures, "holdout_queries", "total_queries")
    }
    columns = "x_adv", "success", "distance", "queries", "attacked", "transferred"
    rows = {"y": y, **{name: getattr(result, name) for name in columns}}
    caveat = "Mean and median are over fooled targets. A target that was not fooled may yet be."
    common.finish_evaluation(command, summary, rows, caveat)
