"""Resizing by nearest neighbours, with the very pixels that PyTorch picks.

Where an output lies between two pixels, PyTorch and ONNX round to different ones.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.nn import functional


class ExactNearest(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, fn: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fn is not functional.interpolate or not kwargs["mode"].startswith("nearest"):
            return fn(*args, **kwargs)
        (x,) = args
        # The exporter's tensors have no values, but its settings hold in its own thread only.
        with ThreadPoolExecutor(1) as pool:
            picked = pool.submit(_picked, tuple(map(int, x.shape[2:])), kwargs).result()
        for axis, indices in enumerate(picked, 2):
            x = x.index_select(axis, torch.tensor(indices))
        return x


def _picked(sizes: tuple[int, ...], settings: dict[str, Any]) -> list[list[int]]:
    """Along each axis, found by resizing an image of its own coordinates."""
    grid = torch.meshgrid(*(torch.arange(size).float() for size in sizes), indexing="ij")
    resized = functional.interpolate(torch.stack(grid)[None], **settings)[0].long()
    lines = (plane.movedim(axis, 0) for axis, plane in enumerate(resized))
    return [line.reshape(len(line), -1)[:, 0].tolist() for line in lines]
