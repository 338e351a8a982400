"""What `jaxrobust train` trains on, and what it holds out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrobust.cli import inputs, options
from jaxrobust.errors import InputError
from jaxrobust.io.data import open_stream
from jaxrobust.io.dataset import Dataset
from jaxrobust.io.image_folder import split_named
from jaxrobust.io.stream import Stream


@dataclass(frozen=True)
class TrainingData:
    examples: Dataset
    """All that are trained on, or a sample of the `stream`."""
    stream: Stream | None
    validation: Dataset | None

    @property
    def classes(self) -> int:
        parts = (part for part in (self.examples, self.validation) if part is not None)
        highest = max(int(np.max(part.y)) for part in parts)  # type: ignore[arg-type]
        return max(highest + 1, len(self.examples.class_names or ()))


def read_training_data(command: options.Train) -> TrainingData:
    if command.stream and any(word.endswith("data") for word in command.bounds):
        raise InputError("--bounds data needs all of the data, so it does not apply with --stream")
    whole: Any = _read(command, "train", streamed=command.stream)
    if (wanted := command.validation) is None:
        held_out = None
    elif wanted.lstrip("-")[:1] in "0123456789.":
        count = len(whole) if command.stream else len(whole.x)
        # The same rows whatever --seed is, so that runs can be compared.
        rows = np.sort(np.random.default_rng(0).choice(count, _count(wanted, count), replace=False))
        held_out = whole.take(rows)
        rest = whole.without if command.stream else lambda rows: _without(whole, rows)
        whole = rest(rows)
    else:
        held_out = _other_split(command, wanted, whole)
    if command.stream:
        return TrainingData(whole.sample(), whole, held_out)
    return TrainingData(whole, None, held_out)


def _read(command: options.Train, split: str, *, streamed: bool) -> Dataset | Stream:
    if streamed:
        return open_stream(command.data, split, inputs.reading_of(command))
    data = inputs.read_split(command, split)
    if data.y is None:
        raise InputError(f"{command.data} has no labels, and training needs them")
    return data


def _without(data: Dataset, rows: np.ndarray) -> Dataset:
    return data.take(np.delete(np.arange(len(data.x)), rows))


def _count(wanted: str, available: int) -> int:
    try:
        number = float(wanted)
    except ValueError:
        number = 0
    count = round(number * available) if number < 1 else number
    if not (1 <= count < available and count == int(count)):
        raise InputError(
            f"--validation {wanted} must be a split's name, or a share or whole number that holds "
            f"out some of the {available:,} examples and leaves some"
        )
    return int(count)


def _other_split(command: options.Train, split: str, trained: Any) -> Dataset:
    # tensorflow-datasets also takes sums of splits, and "all".
    if any(
        part.strip().startswith("all") or split_named(part) in ("train", "test")
        for part in split.split("+")
    ):
        raise InputError(
            f"--validation {split} would choose the network by examples that train or test it: "
            "hold some out instead, as with --validation 0.1"
        )
    data: Any = _read(command, split, streamed=False)
    first = trained[0][0] if command.stream else trained.x[0]
    size = len(trained) if command.stream else len(trained.x)
    if len(data.x) == size and np.array_equal(data.x[0], first):
        raise InputError(
            f"{command.data} has no splits: hold out a share, as with --validation 0.1"
        )
    if data.class_names != trained.class_names:
        raise InputError(f"the splits train and {split} of {command.data} have different classes")
    return data
