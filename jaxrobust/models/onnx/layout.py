"""How a graph wants its input arranged, and the way there from channels-last data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxrobust.errors import InputError

_SPATIAL = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_KEEP_LAYOUT = {"Add", "Sub", "Mul", "Div", "Cast", "Clip", "Identity", "Pad", "BatchNormalization"}
_KEEP_LAYOUT |= {"Resize"}
_MOST_CHANNELS = 4


@dataclass(frozen=True)
class Layout:
    shape: tuple[int | None, ...]
    channels_first: bool
    is_stated: bool

    def arranged(self, x: Any) -> Any:
        given, wanted = x.shape[1:], self.shape[1:]
        if _long_axes(wanted) == [math.prod(given)]:
            return self._flattened(x)
        wanted = (*wanted[1:], wanted[0]) if self.channels_first else wanted
        if len(given) > 1 and len(wanted) == 1 and (len(given) == 2 or given[-1] == 1):
            x = x.reshape(len(x), -1)
        elif len(given) == len(wanted) - 1 and wanted[-1] == 1:
            x = x[..., None]
        elif len(given) == len(wanted) + 1 and given[-1] == 1:
            x = x[..., 0]
        fits = all(want in (None, size) for size, want in zip(x.shape[1:], wanted, strict=False))
        if x.ndim != len(self.shape) or not fits:
            raise InputError(
                f"the model takes examples of shape {wanted}, channels last, got {given}"
            )
        return self._turned(x)

    def _flattened(self, x: Any) -> Any:
        """For an input such as (784,) or (784, 1)."""
        if x.ndim > 3 and x.shape[-1] > 1:
            if not self.is_stated:
                raise InputError(
                    f"the model takes flat examples of shape {self.shape[1:]}, and in which order "
                    f"it wants the channels of {x.shape[1:]} is unknown: pass channels_first=True "
                    "for one whole channel after another, as in PyTorch, or False for one pixel "
                    "after another; or --model-channels first or last"
                )
            x = self._turned(x)
        return x.reshape(len(x), *self.shape[1:])

    def _turned(self, x: Any) -> Any:
        return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if self.channels_first else x


def _long_axes(shape: Sequence[int | None]) -> list[int | None]:
    return [size for size in shape if size != 1]


def is_channels_first(
    name: str, nodes: Sequence[Any], source: str, shape: tuple[int | None, ...]
) -> bool:
    """By what the graph does with its input; failing that, by which end looks like channels."""
    same_layout, guess, is_shown = {source}, False, len(shape) <= 3
    for node in nodes:
        if same_layout.intersection(node.inputs):
            if node.operator in _SPATIAL:
                # Along one axis, the rows of a grey image may be serving as the channels.
                guess, is_shown = True, len(shape) > 3
                break
            if node.attributes.get("perm") == [0, len(shape) - 1, *range(1, len(shape) - 1)]:
                return False
            if node.operator in _KEEP_LAYOUT:
                same_layout.update(node.outputs)
    first, last = (size is not None and size <= _MOST_CHANNELS for size in (shape[1], shape[-1]))
    if not guess and len(shape) > 3:
        guess = first or not last
    # A wrong guess otherwise shows, as data of the wrong shape.
    sizes, turned = shape[1:], (*shape[2:], shape[1])
    fits_both = all(a == b or None in (a, b) for a, b in zip(sizes, turned, strict=True))
    if fits_both and not is_shown and first == last and set(sizes) != {1}:
        raise InputError(
            f"{name} takes shape {shape}, and it is ambiguous whether its channels come first: "
            "pass channels_first=True or False, or --model-channels first or last. With False or "
            "last, the data goes in as it is"
        )
    return guess
