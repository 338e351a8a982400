"""The model and the data that a command names."""

import inspect
import pkgutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrobust.cli import common, options
from jaxrobust.core.rows import evenly_spaced
from jaxrobust.errors import InputError, check_count
from jaxrobust.io.data import load_dataset
from jaxrobust.io.dataset import Dataset
from jaxrobust.io.models import load_model
from jaxrobust.models import Model, as_model, with_normalization
from jaxrobust.runtime import check_model


def read_split(command: options.Common, split: str) -> Dataset:
    if len(command.size) > 2:
        raise InputError("--size takes one side, or a height and a width")
    size = (command.size[0], command.size[-1]) if command.size else None
    reading = common.named(command, "max_bytes", "channels", "scale")
    dataset = load_dataset(command.data, split, size=size, **reading)
    check_count(f"the number of examples in {command.data}", len(dataset.x))
    return dataset


def first_rows(y: np.ndarray, wanted: int) -> np.ndarray:
    """The start of data that is stored class by class would leave most classes out."""
    grouped = np.count_nonzero(np.diff(y)) < len(np.unique(y))
    return evenly_spaced(len(y), wanted) if grouped else np.arange(min(wanted, len(y)))


def read_examples(command: options.Evaluation, model: Model | None) -> tuple[Dataset, np.ndarray]:
    """The examples to evaluate, and their rows in the split."""
    if command.limit is not None:
        check_count("--limit", command.limit)
    dataset = read_split(command, command.split)
    rows = first_rows(dataset.y, command.limit or len(dataset.y))
    if len(rows) < len(dataset.y):
        files = dataset.file_names and tuple(dataset.file_names[row] for row in rows)
        dataset = replace(dataset, x=dataset.x[rows], y=dataset.y[rows], file_names=files)
    if model is not None:
        dataset = replace(dataset, x=fit_grey(dataset.x, model))
        _check_class_order(dataset, model)
    return dataset, rows


def _check_class_order(dataset: Dataset, model: Model) -> None:
    """Named classes get their labels by position, which a missing class would shift."""
    names = dataset.class_names
    if names is None or all(name == str(label) for label, name in enumerate(names)):
        return
    if len(names) != (classes := check_model(model, dataset.x)):
        raise InputError(
            f"the data names {len(names)} classes and the model has {classes}, so their labels are "
            "unknown: in a folder of images, add an empty folder for each missing class"
        )


def fit_grey(x: np.ndarray, model: Model) -> np.ndarray:
    """Grey images are the same in one channel or three, so use the form that the model takes."""
    if x.ndim != 4 or x.shape[-1] not in (1, 3) or _takes(model, x.shape[1:]):
        return x
    channels = 3 if x.shape[-1] == 1 else 1
    if _takes(model, (*x.shape[1:3], channels)) and (x == x[..., :1]).all():
        return x[..., :1].repeat(channels, axis=-1)
    return x


def _takes(model: Model, shape: tuple[int, ...]) -> bool:
    try:
        jax.eval_shape(model, jax.ShapeDtypeStruct((2, *shape), np.float32))
    except Exception:  # The checks that follow report the cause.
        return False
    return True


def is_import_path(source: Path) -> bool:
    return ":" in source.name and not source.exists()


def import_object(source: Path) -> Any:
    # As `python -m` does, so that a file in the working folder can be named.
    sys.path.insert(0, "")
    try:
        return pkgutil.resolve_name(str(source))
    except Exception as error:  # The user's module may raise anything.
        raise InputError(f"cannot import {source}: {type(error).__name__}: {error}") from error


def read_model(command: options.Evaluation) -> Model:
    if is_import_path(command.model):
        found = import_object(command.model)
        if inspect.isfunction(found) and not inspect.signature(found).parameters:
            found = found()
        is_pair = isinstance(found, tuple) and len(found) == 2
        model = as_model(*found) if is_pair else as_model(found)
    else:
        layouts = {"auto": None, "first": True, "last": False}
        model = load_model(command.model, channels_first=layouts[command.model_channels])
    if command.mean or command.std:
        return with_normalization(model, command.mean or 0, command.std or 1)
    return model
