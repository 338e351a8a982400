"""The training data, in memory or streamed, and which of it each step takes."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from jaxrobust.core.checks import from_tensor
from jaxrobust.core.rows import evenly_spaced, fingerprint, padded
from jaxrobust.errors import InputError, check_counts, check_positive, check_seed, refusing

# This many examples of a source stand for it in the checks before training, and in a checkpoint.
_SAMPLE = 64
_READING_THREADS, _BATCHES_AHEAD = 2, 4


@runtime_checkable
class Source(Protocol):
    """Examples that are read one at a time: from `open_data`, TFDS, Grain or PyTorch.

    Each is a pair `(input, label)`, or has the keys "image" and "label". Inputs that are bytes are
    divided by 255. Several threads read at once.
    """

    def __len__(self) -> int:
        """The number of examples."""

    def __getitem__(self, row: int, /) -> Any:
        """One example, the same each time."""


class Schedule(NamedTuple):
    examples: int
    epochs: int
    batch_size: int
    ramp_epochs: float
    seed: int

    @classmethod
    def of(cls, examples: int, epochs: int, batch_size: int, ramp: float, seed: int) -> "Schedule":
        check_counts(epochs=epochs, batch_size=batch_size)
        check_positive("ramp_epochs", ramp, zero=True)
        check_seed(seed)
        if ramp > epochs:
            raise InputError(f"a ramp of {ramp:g} epochs would not reach eps in {epochs}")
        return cls(examples, int(epochs), int(min(batch_size, examples)), float(ramp), int(seed))

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    def random(self, epoch: int) -> np.random.RandomState:
        return np.random.RandomState([self.seed, epoch])  # NumPy never changes this one.


class Batch(NamedTuple):
    rows: np.ndarray
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class InMemory:
    x: np.ndarray
    y: np.ndarray

    def __len__(self) -> int:
        return len(self.x)

    def batches(self, schedule: Schedule, epoch: int, start: int) -> Iterator[Batch]:
        """Every example once. The last batch is padded, so batch norm sees only real data."""
        order = schedule.random(epoch).permutation(len(self))
        order = padded(order, schedule.per_epoch * schedule.batch_size)
        for rows in order.reshape(schedule.per_epoch, -1)[start:]:
            yield Batch(rows, self.x[rows], self.y[rows])

    def fingerprint(self, schedule: Schedule) -> str:
        return fingerprint((self.x, self.y))


@dataclass(frozen=True)
class Streamed:
    """Grain works out each place in the shuffled order, so nothing grows with the data."""

    source: Source
    checked: Callable[[Any, Any], tuple[np.ndarray, np.ndarray]]

    def __len__(self) -> int:
        return len(self.source)

    def batches(self, schedule: Schedule, epoch: int, start: int) -> Iterator[Batch]:
        import grain  # Slow to import.

        size = schedule.batch_size
        order = self._order(schedule, epoch).repeat()[start * size : schedule.per_epoch * size]
        options = grain.ReadOptions(_READING_THREADS, _BATCHES_AHEAD)
        with closing(iter(order.batch(size).map(self._read).to_iter_dataset(options))) as batches:
            yield from batches

    def fingerprint(self, schedule: Schedule) -> str:
        """Taken through the shuffle, so that a change in Grain's shows too."""
        rows = np.array(list(self._order(schedule, 0)[:_SAMPLE]))
        return fingerprint((len(self), read_rows(self.source, rows)))

    def _order(self, schedule: Schedule, epoch: int) -> Any:
        import grain

        return grain.MapDataset.range(len(self)).shuffle(schedule.random(epoch).randint(2**31))

    def _read(self, rows: np.ndarray) -> Batch:
        x, y = read_rows(self.source, rows)
        try:
            return Batch(rows, *self.checked(x, y))
        except InputError:
            for row, example, label in zip(rows, x, y, strict=True):
                try:
                    self.checked(example[None], label[None])
                except InputError as error:
                    raise InputError(f"in row {row} of the source, {error}") from None
            raise


def sample_of(source: Any) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(source, Source) or hasattr(source, "shape"):
        raise InputError("y is None, and training needs labels or a source of labelled examples")
    check_counts(**{"the number of training examples": len(source)})
    return read_rows(source, evenly_spaced(len(source), _SAMPLE))


def read_rows(source: Source, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    inputs, labels = zip(*(_pair(source[row], row) for row in rows.tolist()), strict=True)
    with refusing("the source's examples have different shapes", ValueError):
        return np.stack(inputs), np.stack(labels)


def _pair(example: Any, row: int) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(example, Mapping) and {"image", "label"} <= example.keys():
        example = example["image"], example["label"]
    if not isinstance(example, tuple | list) or len(example) != 2 or np.isscalar(example[0]):
        raise InputError(
            f"y is None, so x must be a source of pairs (input, label), or of mappings with "
            f"'image' and 'label', and its row {row} is neither"
        )
    x, y = (np.asarray(from_tensor(part)) for part in example)
    return x / np.float32(255) if x.dtype == np.uint8 else x, y
