"""Images as PNG files."""

import io
from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np
from PIL import Image

from jaxrobust.io.dataset import Dataset
from jaxrobust.io.matching import is_numbered_otherwise

_LONGEST_STEM = 50


def is_image(x: np.ndarray) -> bool:
    """Whether `x` is a batch of grey or RGB images, with channels last."""
    grey_or_rgb = x.ndim == 3 or (x.ndim == 4 and x.shape[-1] in (1, 3))
    return grey_or_rgb and x.min(initial=0) >= 0 and x.max(initial=0) <= 1


def encoded(pixels: np.ndarray, at_most: int | None = None) -> bytes:
    """One image in [0, 1], shrunk if a side is longer than `at_most`."""
    levels, content = np.rint(np.atleast_3d(pixels).clip(0, 1) * 255), io.BytesIO()
    image = Image.fromarray((levels if levels.shape[2] > 1 else levels[..., 0]).astype(np.uint8))
    if at_most is not None:
        image.thumbnail((at_most, at_most))
    image.save(content, "PNG")
    return content.getvalue()


def file_names(data: Dataset, y: np.ndarray, index: np.ndarray, classes: int) -> Iterator[str]:
    """In a folder for each label, whose numbers are of one width so that they sort in order."""
    names = data.class_names or ()
    are_numbers = is_numbered_otherwise(names)
    for row, (label, number) in enumerate(zip(y, index, strict=True)):
        stem = f"-{PurePosixPath(data.file_names[row]).stem}" if data.file_names else ""
        folder = names[label] if are_numbers else f"{label:0{len(str(classes - 1))}}"
        yield f"{folder}/{number}{stem[:_LONGEST_STEM]}.png"
