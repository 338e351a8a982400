"""Decoding image files, and fitting images to a size."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from jaxrobust.errors import InputError, refusing
from jaxrobust.io.dataset import Reading

_FORMATS = "PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM", "GIF"
_GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F"}


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    problem = f"{file} is damaged, or is not one of {', '.join(_FORMATS)}:"
    kinds = OSError, SyntaxError, Image.DecompressionBombError
    with refusing(problem, *kinds), Image.open(file, formats=_FORMATS) as image:
        yield image


def is_grey(file: Path, reading: Reading) -> bool:
    """From the header, which also shows a file that is too large or has several frames."""
    with _opened(file) as image:
        reading.check_size(file, (*image.size, len(image.getbands())))
        # Phones store a preview as a second frame of a JPEG.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise InputError(f"{file} has several frames, so which one is meant is unknown")
        if image.mode == "P":
            return not np.ptp(np.asarray(image.convert("RGBA"))[..., :3], axis=-1).any()
        return image.mode in _GREY_MODES


def decode(file: Path) -> np.ndarray:
    """The stored values, upright, as (height, width, channels)."""
    with _opened(file) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        raise InputError(
            f"{file} has transparent pixels, whose colour is unknown: flatten it first"
        )
    if image.mode not in _GREY_MODES - {"1", "LA"}:
        image = image.convert("RGBA").convert("L" if image.mode in _GREY_MODES else "RGB")
    pixels = np.atleast_3d(np.array(image))
    return pixels if np.ptp(pixels, axis=-1).any() else pixels[..., :1]


def fitted(pixels: np.ndarray, reading: Reading) -> np.ndarray:
    if reading.framing is not None:
        return reading.framing.apply(pixels)
    return pixels if reading.size is None else _cropped(pixels, reading.size)


def _cropped(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """As torchvision's Resize and CenterCrop: scale to cover `size`, and crop at whole pixels."""
    (height, width), (new_height, new_width) = pixels.shape[:2], size
    if height * new_width <= width * new_height:
        scaled = new_height, width * new_height // height
    else:
        scaled = height * new_width // width, new_width
    top, left = (round((whole - kept) / 2) for whole, kept in zip(scaled, size, strict=True))
    # Only the part that is kept is computed, however long and thin the image.
    corners = np.array([[left, top], [left + new_width, top + new_height]])
    box = tuple((corners * [width, height] / scaled[::-1]).ravel().tolist())
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0))
    resized = [plane.resize(size[::-1], Image.Resampling.BILINEAR, box) for plane in planes]
    return np.dstack([np.asarray(plane) for plane in resized]).clip(0, 1)
