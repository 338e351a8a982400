"""Images, or a folder of them per class in torchvision's order: names sorted by code point."""

import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxrobust.core.rows import evenly_spaced
from jaxrobust.errors import InputError
from jaxrobust.io import images
from jaxrobust.io.dataset import Dataset, Reading
from jaxrobust.io.stream import SAMPLE, Stream

_NOT_IMAGES = {".db", ".ini", ".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".aae"}
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= {"val": "val", "valid": "val", "validation": "val"}


def read_image_folder(root: Path, split: str, reading: Reading) -> Dataset:
    folder = _split_folder(root, split)
    files, y, class_names = _listed(folder)
    return replace(_unlabelled(folder, files, reading), y=y, class_names=class_names)


def stream_image_folder(root: Path, split: str, reading: Reading) -> Stream:
    folder = _split_folder(root, split)
    files, y, class_names = _listed(folder)
    if y is None:
        raise InputError(f"{folder} has no folder for each class, and training needs labels")
    # A sample settles the size, the scale and the colours, as all the files do when loaded.
    sample = [files[row] for row in evenly_spaced(len(files), SAMPLE)]
    shape = _unlabelled(folder, sample, reading).x.shape[1:]

    def read(row: int) -> tuple[np.ndarray, Any]:
        pixels = _sized(images.decode(files[row]), files[row], files[0], shape[:2], reading)[1]
        if pixels.shape[2] > shape[2] and (pixels != pixels[..., :1]).any():
            raise InputError(f"{files[row]} is in colour, and a sample of {folder} was all grey")
        return np.broadcast_to(pixels[..., : shape[2]], shape), y[row]

    return Stream(len(files), read, class_names)


def _listed(folder: Path) -> tuple[list[Path], np.ndarray | None, tuple[str, ...] | None]:
    """The files, and their labels and the names of the classes if they have any."""
    classes, files, labels = _subfolders(folder), [], []
    for label, name in enumerate(classes):
        found = list(_files_under(folder / name))
        files += found
        labels += [label] * len(found)
    if loose := next(_loose_images(folder), None):
        if files:
            raise InputError(f"{loose} is in no class folder, so its label is unknown")
        return list(_files_under(folder)), None, None
    if not files:
        raise InputError(f"{folder} has no IDX files, no images, and no folders of images")
    return files, np.array(labels, np.int32), tuple(map(_text, classes))


def read_image(file: Path, reading: Reading) -> Dataset:
    return _unlabelled(file.parent, [file], reading)


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in Image.registered_extensions()


def _unlabelled(folder: Path, files: list[Path], reading: Reading) -> Dataset:
    grey = [images.is_grey(file, reading) for file in files]
    # A header need not tell which way up an image is, so the first one's pixels give the size.
    size = reading.image_size or images.decode(files[0]).shape[:2]
    channels = 1 if all(grey) and reading.framing is None else 3
    reading.check_size(folder, shape := (len(files), *size, channels))
    checksums = np.empty(len(files), np.uint32)
    x, brightest = np.empty(shape, np.float32), dict[np.dtype, float]()
    for row, file in enumerate(files):
        stored = images.decode(file)
        peak, x[row] = _sized(stored, file, files[0], size, reading)
        brightest[stored.dtype] = max(brightest.get(stored.dtype, 0), peak)
        checksums[row] = zlib.crc32(stored.tobytes())
    for dtype, value in brightest.items():
        # Image files of bytes are made to be looked at, unless they are masks of 0 and 1.
        if dtype != np.uint8 or value < 1.5 / 255:
            reading.check_brightness(value, dtype, folder)
    # Among grey files, one that was saved as RGB does not make the data set coloured.
    if any(grey) and all((image == image[..., :1]).all() for image in x):
        x = np.ascontiguousarray(x[..., :1])
    paths = tuple(_text(file.relative_to(folder).as_posix()) for file in files)
    return Dataset(x, None, file_names=paths, checksums=checksums)


def _sized(
    stored: np.ndarray, file: Path, first: Path, size: tuple[int, ...], reading: Reading
) -> tuple[float, np.ndarray]:
    """An image's brightest value, and its pixels in [0, 1] at the data set's size."""
    pixels = reading.unit_range(stored, str(file))
    if reading.image_size is None and pixels.shape[:2] != size:
        raise InputError(
            f"{file} is {pixels.shape[0]}x{pixels.shape[1]} pixels and {first} is "
            f"{size[0]}x{size[1]}: give a size to fit them to"
        )
    return pixels.max(), images.fitted(pixels, reading)


def _text(name: str) -> str:
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _subfolders(folder: Path) -> list[str]:
    return sorted(e.name for e in folder.iterdir() if e.is_dir() and _is_visible(e.name))


def _loose_images(folder: Path) -> Iterator[Path]:
    return (entry for entry in folder.iterdir() if _is_visible(entry.name) and is_image_file(entry))


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves its folders inside one more."""
    while len(names := _subfolders(folder)) == 1 and not any(_loose_images(folder)):
        inner = folder / names[0]
        if split_named(inner.name) and not split_named(folder.name):
            break
        if not _subfolders(inner) or any(_loose_images(inner)):
            break
        folder = inner
    return folder


def split_named(name: str) -> str | None:
    """The split that a name such as training_set, seg_test or TrainImages speaks of."""
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    stems = (word.removesuffix("set").removesuffix("data") for word in words)
    found = {_SPLITS[stem] for stem in stems if stem in _SPLITS}
    return found.pop() if len(found) == 1 else None


def _splits_of(root: Path) -> dict[str, Path]:
    """By folder name. A class may be called "train", but then it holds images and not folders."""
    names = _subfolders(root)
    named = [name for name in names if split_named(name)]
    splits = {name: _unwrapped(root / name) for name in named if _subfolders(root / name)}
    beside_classes = any(any(_loose_images(root / name)) for name in names if name not in named)
    if beside_classes:
        return {name: folder for name, folder in splits.items() if name.lower() in _SPLITS}
    if not splits and names == named and len({*map(split_named, named)}) > 1:
        return {name: root / name for name in named}  # They have no labels.
    return splits


def _check_classes_come_first(root: Path) -> None:
    inner = {tuple(_subfolders(root / name)) for name in _subfolders(root)}
    if len(inner) == 1 and len(names := inner.pop()) > 1 and len(_subfolders(root)) > 1:
        raise InputError(
            f"every folder in {root} holds {', '.join(names[:3])}, so which level names the "
            "classes is unknown: give the folder of the classes, with the images directly in them"
        )


def _split_folder(root: Path, split: str) -> Path:
    """A folder with no splits serves as any."""
    root = _unwrapped(root)
    if not (splits := _splits_of(root)):
        _check_classes_come_first(root)
        return root
    wanted = _SPLITS.get(split, split)
    found = [split] if split in splits else [n for n in splits if split_named(n) == wanted]
    if not found:
        raise InputError(f"{root} has no {split} split, only {', '.join(splits)}")
    if len(found) > 1:
        raise InputError(
            f"{root} has several {split} splits: give {' or '.join(found)} as the split"
        )
    chosen = splits[found[0]]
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
