"""A data set that stays on disk."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxrobust.core.checks import check_labels
from jaxrobust.core.rows import evenly_spaced
from jaxrobust.errors import check_count
from jaxrobust.io.dataset import Dataset

SAMPLE = 256
"""This many examples stand for all of them."""


@dataclass(frozen=True)
class Stream:
    """Pairs of an input and its label, each read when it is asked for."""

    count: int
    read: Callable[[int], tuple[np.ndarray, Any]]
    class_names: tuple[str, ...] | None

    def __post_init__(self) -> None:
        check_count("the number of examples", self.count)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> tuple[np.ndarray, Any]:
        return self.read(range(self.count)[row])

    def take(self, rows: np.ndarray) -> Dataset:
        """Those examples, in memory."""
        inputs, labels = zip(*map(self.read, rows.tolist()), strict=True)
        return Dataset(np.stack(inputs), check_labels(labels, len(rows)), self.class_names)

    def sample(self) -> Dataset:
        return self.take(evenly_spaced(self.count, SAMPLE))

    def without(self, rows: np.ndarray) -> "Stream":
        """All the others. `rows` is sorted."""
        kept_before = rows - np.arange(len(rows))

        def read(row: int) -> tuple[np.ndarray, Any]:
            return self.read(row + int(np.searchsorted(kept_before, row, "right")))

        return replace(self, count=self.count - len(rows), read=read)
