"""A folder of images per class, in torchvision's order: names sorted by code point."""

import contextlib
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxrobust.errors import InputError
from jaxrobust.io.dataset import Dataset, Reading

_FORMATS = "PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM", "GIF"
_NOT_IMAGES = {".db", ".ini", ".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".aae"}
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= {"val": "val", "valid": "val", "validation": "val"}
_GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F"}


def read_image_folder(root: Path, split: str, reading: Reading) -> Dataset:
    folder = _split_folder(root, split)
    classes, files, labels = _subfolders(folder), [], []
    for label, name in enumerate(classes):
        found = list(_files_under(folder / name))
        files += found
        labels += [label] * len(found)
    if not files:
        raise InputError(f"{folder} has no IDX files, and no folders of images, one per class")
    for entry in folder.iterdir():
        if _is_visible(entry.name) and entry.suffix.lower() in Image.registered_extensions():
            raise InputError(f"{entry} is in no class folder, so its label is unknown")

    sizes, grey = zip(*(_inspect(file, reading) for file in files), strict=True)
    for file, size in zip(files, sizes, strict=True):
        if size != sizes[0] and reading.size is None:
            raise InputError(
                f"{file} is {size[0]}x{size[1]} pixels and {files[0]} is "
                f"{sizes[0][0]}x{sizes[0][1]}: give a size to fit them to"
            )
    shape = len(files), *(reading.size or sizes[0]), 1 if all(grey) else 3
    reading.check_size(folder, shape)
    x = np.empty(shape, np.float32)
    for row, file in enumerate(files):
        x[row] = _decode(file, reading)
    # Among grey files, one that was saved as RGB does not make the data set coloured.
    if any(grey) and all((image == image[..., :1]).all() for image in x):
        x = np.ascontiguousarray(x[..., :1])
    names = (
        (_text(name) for name in classes),
        (_text(f.relative_to(folder).as_posix()) for f in files),
    )
    return Dataset(x, np.array(labels, np.int32), *map(tuple, names))


def _text(name: str) -> str:
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _subfolders(folder: Path) -> list[str]:
    return sorted(
        entry.name for entry in folder.iterdir() if entry.is_dir() and _is_visible(entry.name)
    )


def _split_folder(root: Path, split: str) -> Path:
    """A folder with no splits serves as any."""
    splits = {_SPLITS[n.lower()]: root / n for n in _subfolders(root) if n.lower() in _SPLITS}
    # A class may be called "train", but then it holds images and not folders.
    splits = {name: folder for name, folder in splits.items() if _subfolders(folder)}
    if not splits:
        return root
    chosen = splits.get(_SPLITS.get(split, split))
    if chosen is None:
        raise InputError(f"{root} has no {split} split, only {', '.join(splits)}")
    for other in splits.values():
        if lacking := sorted(set(_subfolders(other)) - set(_subfolders(chosen))):
            raise InputError(
                f"{chosen} lacks the class {lacking[0]} of {other}, which would shift its labels: "
                "add an empty folder of that name"
            )
    return chosen


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, _, names in sorted(os.walk(folder, followlinks=True)):
        for file in (Path(parent, name) for name in sorted(names)):
            hidden = not all(map(_is_visible, file.relative_to(folder).parts))
            if not hidden and file.suffix.lower() not in _NOT_IMAGES:
                yield file


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{file} is damaged, or is not one of {', '.join(_FORMATS)}: {error}"
        ) from error


def _inspect(file: Path, reading: Reading) -> tuple[tuple[int, int], bool]:
    """The upright height and width, and whether the file is grey."""
    with _opened(file) as image:
        reading.check_size(file, (*image.size, len(image.getbands())))
        # Phones store a preview as a second frame of a JPEG.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise InputError(f"{file} has several frames, so which one is meant is unknown")
        # The base class reads the header alone, where PNG's would decode the pixels.
        turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        turned &= image.format != "TIFF"  # Its size is already the upright one.
        grey = image.mode in _GREY_MODES
        if image.mode == "P":
            grey = not np.ptp(np.asarray(image.convert("RGBA"))[..., :3], axis=-1).any()
        return (image.width, image.height) if turned else (image.height, image.width), grey


def _decode(file: Path, reading: Reading) -> np.ndarray:
    with _opened(file) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        raise InputError(
            f"{file} has transparent pixels, whose colour is unknown: flatten it first"
        )
    if image.mode not in _GREY_MODES - {"1", "LA"}:
        image = image.convert("RGBA").convert("L" if image.mode in _GREY_MODES else "RGB")
    pixels = np.atleast_3d(reading.unit_range(np.array(image), str(file)))
    pixels = pixels if np.ptp(pixels, axis=-1).any() else pixels[..., :1]
    if reading.size is None:
        return pixels
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0))
    fitted = [ImageOps.fit(p, reading.size[::-1], Image.Resampling.BILINEAR) for p in planes]
    return np.dstack([np.asarray(plane) for plane in fitted]).clip(0, 1)
