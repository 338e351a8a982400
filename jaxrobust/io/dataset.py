"""A labelled data set, and the one way from stored arrays to it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Integer

from jaxrobust.core.checks import check_batch
from jaxrobust.core.display import Summarised
from jaxrobust.errors import InputError
from jaxrobust.threats import Linf, is_in_box

MAX_BYTES = 4 * 2**30
_CHANNEL_COUNTS = 1, 3, 4
# By the type's white: data no brighter than this is taken to have fewer bits than its type.
_DARKEST: dict[float, int] = {255: 16, 65535: 2**14}

Channels = Literal["auto", "first", "last", "none"]


@dataclass(frozen=True, repr=False)
class Dataset(Summarised):
    """Inputs and labels, with the names that the source gives them."""

    x: Float[np.ndarray, " batch *features"]
    """float32 in [0, 1], channels last."""
    y: Integer[np.ndarray, " batch"]
    """The labels, counted from 0."""
    class_names: tuple[str, ...] | None = None
    """By label, where the source names its classes."""
    file_names: tuple[str, ...] | None = None
    """By row, for a folder of images."""

    def _lines(self) -> list[str]:
        classes = len(self.class_names or np.unique(self.y))
        return [f"{len(self.x):,} examples of shape {self.x.shape[1:]}, in {classes} classes."]


@dataclass(frozen=True)
class Reading:
    """How to read a source. `load_dataset` describes the fields."""

    max_bytes: int
    channels: Channels
    scale: float | None
    size: tuple[int, int] | None

    def check_size(self, name: Any, shape: tuple[int, ...], itemsize: int = 4) -> None:
        if (needed := max(itemsize, 4) * math.prod(shape)) > self.max_bytes:
            raise InputError(
                f"{name} needs {needed:,} bytes in memory, over max_bytes={self.max_bytes:,}"
            )

    def inputs(self, stored: np.ndarray, name: str) -> np.ndarray:
        x = self.unit_range(stored, name)
        self.check_brightness(x.max(initial=0), stored.dtype, name)
        return np.ascontiguousarray(self._channels_last(x, name))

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
