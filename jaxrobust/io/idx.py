"""The IDX format of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.errors import InputError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SPLIT_NAMES = {"train": "train", "test": "t10k|test"}
_MOST_DEFLATE_CAN_EXPAND = 1032


def find_idx(folder: Path, split: str, kind: str) -> Path:
    """The `kind` ("images" or "labels") file of a split, in `folder` or two levels below it."""
    name = re.compile(
        rf"(?!\.)(.*[-_])?({_SPLIT_NAMES[split]})[-_]{kind}[-._]idx\d[-._]ubyte(\.gz)?",
        re.IGNORECASE,
    )
    for pattern in ("*", "*/*", "*/*/*"):
        found = sorted(p for p in folder.glob(pattern) if name.fullmatch(p.name) and p.is_file())
        # A file beside its own archive is one data set.
        if len({str(path).lower().removesuffix(".gz") for path in found}) > 1:
            names = ", ".join(str(path.relative_to(folder)) for path in found)
            raise InputError(f"{folder} has several files of {split} {kind}: {names}")
        if found:
            return found[0]
    example = f"{_SPLIT_NAMES[split].partition('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}"
    raise InputError(f"{folder} has no IDX file of {split} {kind}, such as {example}-ubyte.gz")


def read_idx(path: Path, max_bytes: int) -> np.ndarray:
    """Read one file, gzipped or not. `max_bytes` limits its size as float32."""
    with path.open("rb") as raw:
        # Browsers unpack downloads and keep the name, so the name does not tell.
        zipped = raw.peek(2)[:2] == b"\x1f\x8b"
        capacity = path.stat().st_size * (_MOST_DEFLATE_CAN_EXPAND if zipped else 1)
        try:
            return _parse(gzip.open(raw) if zipped else raw, path, capacity, max_bytes)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is truncated or damaged: {error}") from error


def _parse(file: Any, path: Path, capacity: int, max_bytes: int) -> np.ndarray:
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
    if 4 * math.prod(shape) > max_bytes:
        raise InputError(
            f"{path} needs {4 * math.prod(shape):,} bytes in memory, over max_bytes={max_bytes:,}"
        )
    content = file.read(promised)
    if len(content) < promised:
        raise InputError(short)
    if file.read(1):
        raise InputError(f"{path} holds more data than its header's shape {shape}")
    return np.frombuffer(content, dtype).reshape(shape)
