"""The IDX format of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.core.checks import check_labels
from jaxrobust.errors import InputError, check_choice, refusing
from jaxrobust.io.dataset import Dataset, Reading

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SPLIT_NAMES = {"train": "train", "test": "t10k|test"}
_DEPTHS, _ANY_IDX = ("", "*/", "*/*/"), "*[iI][dD][xX][0-9]?[uU][bB][yY][tT][eE]*"
_MOST_DEFLATE_CAN_EXPAND = 1032


def has_idx(folder: Path) -> bool:
    return any(path.is_file() for pattern in _DEPTHS for path in folder.glob(pattern + _ANY_IDX))


def read_idx_folder(folder: Path, split: str, reading: Reading) -> Dataset:
    check_choice("split", split, tuple(_SPLIT_NAMES))
    images, labels = (_find(folder, split, kind) for kind in ("images", "labels"))
    x = reading.inputs(_read(images, reading), str(images))
    return Dataset(x, check_labels(_read(labels, reading), len(x), name=str(labels)))


def _find(folder: Path, split: str, kind: str) -> Path:
    """The `kind` ("images" or "labels") file of a split, in `folder` or two levels below it."""
    form = rf"(?!\.)(.*[-_])?({_SPLIT_NAMES[split]})[-_]{kind}[-._]idx\d[-._]ubyte(\.gz)?"
    name = re.compile(form, re.IGNORECASE)
    for pattern in _DEPTHS:
        paths = folder.glob(pattern + _ANY_IDX)
        found = sorted(path for path in paths if name.fullmatch(path.name) and path.is_file())
        # A file beside its own archive is one data set.
        if len({str(path).lower().removesuffix(".gz") for path in found}) > 1:
            names = ", ".join(str(path.relative_to(folder)) for path in found)
            raise InputError(f"{folder} has several files of {split} {kind}: {names}")
        if found:
            return found[0]
    example = f"{_SPLIT_NAMES[split].partition('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}"
    raise InputError(f"{folder} has no IDX file of {split} {kind}, such as {example}-ubyte.gz")


def _read(path: Path, reading: Reading) -> np.ndarray:
    """Read one file, gzipped or not."""
    with path.open("rb") as raw:
        # Browsers unpack downloads and keep the name, so the name does not tell.
        zipped = raw.peek(2)[:2] == b"\x1f\x8b"
        capacity = path.stat().st_size * (_MOST_DEFLATE_CAN_EXPAND if zipped else 1)
        with refusing(f"{path} is truncated or damaged:", EOFError, gzip.BadGzipFile, zlib.error):
            return _parse(gzip.open(raw) if zipped else raw, path, capacity, reading)


def _parse(file: Any, path: Path, capacity: int, reading: Reading) -> np.ndarray:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= 8:
        raise InputError(f"{path} is not an IDX file")
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise InputError(f"{path} is truncated inside its header")
    shape, dtype = tuple(np.frombuffer(sizes, ">u4").tolist()), np.dtype(_TYPES[magic[2]])
    promised = math.prod(shape) * dtype.itemsize
    short = f"{path} is truncated: its header promises shape {shape}, more than the file holds"
    if promised > capacity:
        raise InputError(short)
    reading.check_size(path, shape, dtype.itemsize)
    content = file.read(promised)
    if len(content) < promised:
        raise InputError(short)
    if file.read(1):
        raise InputError(f"{path} holds more data than its header's shape {shape}")
    return np.frombuffer(content, dtype).reshape(shape)
