"""Resizing, with the very pixels and weights that PyTorch uses.

Its export to ONNX's Resize uses others, for some sizes, scales, types and memory layouts. So each
call is measured, and exported as a weighted sum of pixels along each axis in turn.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from jaxrobust.errors import InputError

# In pixels of the smaller image: a cubic reaches 2, and conventions move its centre by up to 1.5.
_REACH = 3.5


class _Taps(NamedTuple):
    """Along one axis, with a row for each output."""

    indices: np.ndarray
    weights: np.ndarray


class ExactResize(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, fn: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fn is not functional.interpolate:
            return fn(*args, **kwargs)
        (x,) = args
        if not x.is_floating_point() and not kwargs["mode"].startswith("nearest"):
            raise InputError("it interpolates integers, which is not supported")
        shape, is_last = tuple(map(int, x.shape[1:])), bool(x.stride(1) == 1)
        dtype = x.dtype if x.is_floating_point() else torch.float32
        # The exporter's tensors have no values, but its settings hold in its own thread only.
        with ThreadPoolExecutor(1) as pool:
            return _applied(pool.submit(_measured, shape, dtype, is_last, kwargs).result(), x)


def _applied(taps: list[_Taps], x: torch.Tensor) -> torch.Tensor:
    for axis, (indices, weights) in enumerate(taps, 2):
        later = [1] * (x.ndim - axis - 1)
        x = x.index_select(axis, torch.tensor(indices.ravel().tolist()))
        if weights.shape[1] > 1 or (weights != 1).any():
            factors = torch.tensor(weights.tolist(), dtype=x.dtype).reshape(*weights.shape, *later)
            x = (x.unflatten(axis, weights.shape) * factors).sum(axis + 1)
    return x


def _measured(
    shape: tuple[int, ...], dtype: torch.dtype, is_last: bool, settings: dict[str, Any]
) -> list[_Taps]:
    image = torch.empty((1, *shape), dtype=dtype)
    if is_last:
        image = image.movedim(1, -1).contiguous().movedim(-1, 1)

    def resize(values: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(image.copy_(values), **settings)

    taps = [_along(axis, image.shape, resize) for axis in range(2, image.ndim)]
    expected = resize(torch.rand(image.shape, generator=torch.Generator().manual_seed(0)))
    if not torch.allclose(_applied(taps, image), expected, 0, 64 * torch.finfo(dtype).eps):
        raise InputError("its resizing cannot be reproduced exactly")
    return taps


def _along(axis: int, shape: torch.Size, resize: Callable[[torch.Tensor], torch.Tensor]) -> _Taps:
    """From combs whose teeth are so far apart that no output reads two of them."""
    size, count = shape[axis], resize(torch.zeros(())).shape[axis]
    reach = math.ceil(_REACH * max(size / count, 1))
    period = min(2 * reach + 1, size)
    places = torch.arange(size).reshape(-1, *[1] * (len(shape) - axis - 1))
    answers = (resize(places % period == phase).movedim(axis, 0) for phase in range(period))
    weights = np.transpose([answer.reshape(count, -1)[:, 0].tolist() for answer in answers])
    centres = ((np.arange(count) + 0.5) * size / count).astype(int)
    first = np.clip(centres - reach, 0, size - period)[:, None]
    indices = first + (np.arange(period) - first) % period
    used = np.argsort(weights == 0, stable=True)[:, : np.count_nonzero(weights, axis=1).max()]
    return _Taps(*(np.take_along_axis(part, used, 1) for part in (indices, weights)))
