"""A data set, and the one way from stored arrays to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Float, Integer

from jaxrobust.core.checks import check_batch
from jaxrobust.core.display import Summarised
from jaxrobust.errors import InputError, check_choice, check_count, check_positive, listed
from jaxrobust.models import Framing
from jaxrobust.threats import Linf, is_in_box

MAX_BYTES = 4 * 2**30
_CHANNEL_COUNTS = 1, 3, 4
# By the type's white: data no brighter than this is taken to have fewer bits than its type.
_DARKEST: dict[float, int] = {255: 16, 65535: 2**14}
_FOR_IMAGES = "channels", "scale", "size"
_FOR_TABLES = "label", "ignore", "header_row", "decimal", "encoding"

Channels = Literal["auto", "first", "last", "none"]


@dataclass(frozen=True, repr=False)
class Dataset(Summarised):
    """Inputs and labels, with the names that the source gives them."""

    x: Float[np.ndarray, " batch *features"]
    """float32. Images are in [0, 1] with channels last, and tables keep their units."""
    y: Integer[np.ndarray, " batch"] | None
    """The labels, counted from 0, or None if the source has none."""
    class_names: tuple[str, ...] | None = None
    """By label, where the source names its classes."""
    file_names: tuple[str, ...] | None = None
    """By row, for a folder of images."""
    feature_names: tuple[str, ...] | None = None
    """By column, for a table."""
    checksums: Integer[np.ndarray, " batch"] | None = None
    """Of each image file's pixels, before it was scaled or cropped."""

    def take(self, rows: Integer[np.ndarray, " _rows"]) -> "Dataset":
        """Only those examples."""
        arrays = {name: getattr(self, name) for name in ("x", "y", "checksums")}
        chosen = {name: array[rows] for name, array in arrays.items() if array is not None}
        files = self.file_names and tuple(self.file_names[row] for row in rows)
        return replace(self, file_names=files, **chosen)

    def without_labels(self) -> "Dataset":
        """The same inputs, for which a model's predictions will stand in."""
        return replace(self, y=None, class_names=None)

    def _lines(self) -> list[str]:
        labels = "without labels"
        if self.y is not None:
            labels = f"in {len(self.class_names or np.unique(self.y))} classes"
        return [f"{len(self.x):,} examples of shape {self.x.shape[1:]}, {labels}."]


def column_named(names: Sequence[str], wanted: str, table: Any) -> int:
    for name in wanted, wanted.strip():
        if name in names:
            return names.index(name)
    raise InputError(f"{table} has no column {wanted!r}; it has {listed(names)}")


@dataclass(frozen=True)
class Reading:
    """How to read a source. `load_dataset` describes the fields."""

    max_bytes: int = MAX_BYTES
    channels: Channels = "auto"
    scale: float | None = None
    size: tuple[int, int] | None = None
    framing: Framing | None = None
    label: str | None = None
    ignore: tuple[str, ...] = ()
    header_row: int | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        check_count("max_bytes", self.max_bytes)
        check_choice("channels", self.channels, get_args(Channels))
        check_choice("decimal", self.decimal, (".", ",", None))
        check_count("header_row", self.header_row or 0, 0)
        if self.scale is not None:
            check_positive("scale", self.scale)
        for side in self.size or ():
            check_count("size", side)
        if self.size and self.framing:
            raise InputError("the model scales and crops images in its own way: give no size")

    @property
    def image_size(self) -> tuple[int, int] | None:
        return self.framing.size if self.framing else self.size

    def check_applies(self, source: Any, is_table: bool) -> None:
        for name in _FOR_IMAGES if is_table else _FOR_TABLES:
            if getattr(self, name) != getattr(Reading, name):
                kind = "a table" if is_table else "not a table"
                raise InputError(f"{name} does not apply to {source}, which is {kind}")

    def check_size(self, name: Any, shape: tuple[int, ...], itemsize: int = 4) -> None:
        if (needed := max(itemsize, 4) * math.prod(shape)) > self.max_bytes:
            raise InputError(
                f"{name} needs {needed:,} bytes in memory, over max_bytes={self.max_bytes:,}"
            )

    def inputs(self, stored: np.ndarray, name: str) -> np.ndarray:
        x = self.unit_range(stored, name)
        self.check_brightness(x.max(initial=0), stored.dtype, name)
        return np.ascontiguousarray(self._channels_last(x, name))

    def one_input(self, stored: np.ndarray, name: str) -> np.ndarray:
        """Like `inputs`, for one example, which may well be dark by itself."""
        return self._channels_last(self.unit_range(stored[None], name), name)[0]

    def unit_range(self, stored: np.ndarray, name: str) -> np.ndarray:
        x, scale = check_batch(stored, name=name), self._white(stored.dtype)
        if x.size and (x.min() < 0 or x.max() > scale):
            if not is_in_box(x, Linf(0, (0, scale))).all():
                raise InputError(
                    f"{name} holds {stored.dtype.name} values in [{x.min()!s}, {x.max()!s}], "
                    f"outside [0, {scale:g}], so their scale is unknown: store them from 0, and "
                    "give the value of white as scale, such as 255"
                )
            x = x.clip(0, np.float32(scale))
        return x if scale == 1 else np.divide(x, np.float32(scale), out=None if x is stored else x)

    def check_brightness(self, brightest: float, dtype: np.dtype, name: Any) -> None:
        """Integers often use only their lowest bits, and would then be read as nearly black."""
        white = self._white(dtype)
        if self.scale is None and 0 < round(brightest * white) <= _DARKEST.get(white, 0):
            raise InputError(
                f"{name} holds {dtype.name} values of at most {brightest * white:.0f}, so their "
                f"scale is unknown: give the value of white as scale, which is {white:g} if they "
                "really are that dark"
            )

    def _white(self, dtype: np.dtype) -> float:
        full_range = dtype.kind == "u" and dtype.itemsize <= 2
        return self.scale or (np.iinfo(dtype).max if full_range else 1)

    def _channels_last(self, x: np.ndarray, name: str) -> np.ndarray:
        channels = self.channels
        if channels == "auto" and x.ndim > 3:
            first, last = (size in _CHANNEL_COUNTS for size in (x.shape[1], x.shape[-1]))
            if first == last:
                raise InputError(
                    f"{name} has shape {x.shape}, which does not show where the channels are: "
                    "give channels as first, last or none"
                )
            channels = "first" if first else "last"
        if channels == "first":
            return np.moveaxis(x, 1, -1)
        return x[..., None] if channels == "none" or (channels == "auto" and x.ndim == 3) else x
