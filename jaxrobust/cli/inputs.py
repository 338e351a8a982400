"""The model and the data that a command names."""

import inspect
import json
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.cli import common, options
from jaxrobust.core.rows import evenly_spaced, fingerprint
from jaxrobust.errors import InputError, check_count, refusing
from jaxrobust.io.data import read_dataset
from jaxrobust.io.dataset import Dataset, Reading
from jaxrobust.io.matching import fitted_to, with_columns
from jaxrobust.io.models import is_on_hub, load_model
from jaxrobust.models import Model, as_model, with_channels_last, with_normalization
from jaxrobust.models.noise import Noise, with_input_noise


@dataclass(frozen=True)
class Examples:
    data: Dataset
    """Those to evaluate, in the model's terms."""
    index: np.ndarray
    """Their rows in the split."""
    split: Dataset
    source_hash: str
    """Of the examples as they are stored, so the same whichever model takes them."""


def reading_of(command: options.Common, model: Model | None = None) -> Reading:
    if len(command.size) > 2:
        raise InputError("--size takes one side, or a height and a width")
    size = (command.size[0], command.size[-1]) if command.size else None
    for_images = common.named(command, "max_bytes", "channels", "scale")
    for_tables = common.named(command, "label", "ignore", "header_row", "decimal", "encoding")
    framing = None if model is None else model.card.framing
    return Reading(size=size, framing=framing, **for_images, **for_tables)


def read_split(command: options.Common, split: str, model: Model | None = None) -> Dataset:
    dataset = read_dataset(command.data, split, reading_of(command, model))
    check_count(f"the number of examples in {command.data}", len(dataset.x))
    return dataset


def first_rows(y: np.ndarray | None, count: int, wanted: int) -> np.ndarray:
    """The start of data that is stored class by class would leave most classes out."""
    grouped = y is not None and np.count_nonzero(np.diff(y)) < len(np.unique(y))
    return evenly_spaced(count, wanted) if grouped else np.arange(min(wanted, count))


def read_examples(command: options.Evaluation, model: Model | None) -> Examples:
    if command.limit is not None:
        check_count("--limit", command.limit)
    names = _class_names(command.class_names)
    split = read_split(command, command.split, model)
    rows = first_rows(split.y, len(split.x), command.limit or len(split.x))
    data = split.take(rows) if len(rows) < len(split.x) else split
    data = data.without_labels() if command.no_labels else data
    source_hash = fingerprint((data.x, data.y))
    if data.checksums is not None:
        source_hash = fingerprint((data.checksums, data.y, command.scale, command.size))
    data = fitted_to(data, model, names, reading_of(command, model))
    return Examples(data, rows, split if model is None else with_columns(split, model), source_hash)


def _class_names(given: str | None) -> list[str] | None:
    if given is None:
        return None
    file = Path(given).expanduser()
    if "," in given and not (len(given) < 256 and file.is_file()):
        return [name.strip() for name in given.split(",")]
    problem = f"cannot read the class names in {given}:"
    with refusing(problem, OSError, ValueError, KeyError, TypeError):
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix.lower() != ".json":
            return [name.strip() for name in text.strip().splitlines()]
        names = json.loads(text)
        return names if isinstance(names, list) else [names[str(n)] for n in range(len(names))]


def is_import_path(source: Path) -> bool:
    return ":" in source.name and not source.exists() and not is_on_hub(source)


def import_object(source: Path) -> Any:
    # As `python -m` does, so that a file in the working folder can be named.
    sys.path.insert(0, "")
    try:
        return pkgutil.resolve_name(str(source))
    except Exception as error:  # The user's module may raise anything.
        raise InputError(f"cannot import {source}: {type(error).__name__}: {error}") from error


def read_attacked_model(command: Any) -> Model:
    """With any noise that the command adds."""
    if command.noise is None:
        if command.alpha is not None:
            raise InputError("--alpha needs --noise: a randomized model of your own has its own")
        return read_model(command)
    noise = Noise() if command.alpha is None else Noise.checked(alpha=command.alpha)
    return with_input_noise(read_model(command), command.noise, noise)


def read_model(command: options.Evaluation) -> Model:
    """It takes channels last, as data is loaded."""
    if is_import_path(command.model):
        found = import_object(command.model)
        if inspect.isfunction(found) and not inspect.signature(found).parameters:
            found = found()
        is_pair = isinstance(found, tuple) and len(found) == 2
        model = as_model(*(found if is_pair else (found,)), output=command.model_output)
        model = model if command.model_channels == "last" else with_channels_last(model)
    else:
        first = {"auto": None, "first": True, "last": False}[command.model_channels]
        model = load_model(command.model, channels_first=first, output=command.model_output)
    if not (command.mean or command.std):
        return model
    if is_on_hub(command.model):
        raise InputError("--mean and --std do not apply to a model from the hub, which has its own")
    return with_normalization(model, command.mean or 0, command.std or 1)
