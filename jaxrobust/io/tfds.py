"""tensorflow-datasets. Reading a prepared data set needs neither TensorFlow nor a network."""

import importlib.util
import os
import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

from jaxrobust.core.checks import check_labels
from jaxrobust.errors import InputError, refusing
from jaxrobust.io import images
from jaxrobust.io.dataset import Dataset, Reading
from jaxrobust.io.stream import Stream

_LONGEST_RECORD = 2**31
_CHECKSUM_BYTES = 4


def read_tfds(source: str | Path, split: str, reading: Reading) -> Dataset:
    """`source` is a name, or the folder of one prepared version."""
    examples = _Examples(source, split, reading)
    reading.check_size(source, shape := (examples.count, *examples.shape))
    stored, labels = np.empty(shape, examples.dtype), []
    for row in range(examples.count):
        stored[row], label = examples.stored(row)
        labels.append(label)
    y = check_labels(labels, examples.count, name=f"the labels of {source}")
    x = stored if examples.is_fitted else reading.inputs(stored, str(source))
    return Dataset(x, y, examples.class_names)


def stream_tfds(source: str | Path, split: str, reading: Reading) -> Stream:
    examples = _Examples(source, split, reading)

    def read(row: int) -> tuple[np.ndarray, Any]:
        x, label = examples.stored(row)
        return x if examples.is_fitted else reading.one_input(x, str(source)), label

    stream = Stream(examples.count, read, examples.class_names)
    if not examples.is_fitted:
        reading.check_brightness(stream.sample().x.max(), np.dtype(examples.dtype), source)
    return stream


class _Examples:
    """One split, in any order."""

    def __init__(self, source: str | Path, split: str, reading: Reading) -> None:
        self.name, self.reading, builder = str(source), reading, _builder(source)
        info = builder.info
        self.keys = (info.supervised_keys or ("image", "label"))[:2]
        if not all(isinstance(key, str) and key in info.features for key in self.keys):
            raise InputError(
                f"{source} has features {', '.join(info.features)}, not an input and a label"
            )
        no_split = f"{source} has no split {split}; it has {', '.join(info.splits)}"
        with refusing(no_split, KeyError, ValueError, AssertionError):
            self.count, parts = (
                info.splits[split].num_examples,
                info.splits[split].file_instructions,
            )
        if self.count < 0:
            raise InputError(f"the split {split} ends before it starts; give both ends in one unit")
        inputs, labels = (info.features[key] for key in self.keys)
        is_image = isinstance(inputs.shape, tuple) and len(inputs.shape) == 3
        size = reading.image_size if is_image else None
        self.shape = inputs.shape if size is None else (*size, inputs.shape[2])
        if not isinstance(self.shape, tuple) or None in self.shape:
            raise InputError(
                f"the inputs of {source} have no one shape: {self.shape}; images need a size"
            )
        self.is_fitted = size is not None
        self.dtype = np.float32 if self.is_fitted else inputs.np_dtype
        self.class_names = tuple(getattr(labels, "names", ())) or None
        if info.file_format == tfds.core.FileFormat.TFRECORD:
            records = _Records(parts)
            self.example = lambda row: info.features.deserialize_example_np(records[row])
        else:
            self.example = builder.as_data_source(split).__getitem__

    def stored(self, row: int) -> tuple[np.ndarray, Any]:
        """An input and its label. An image that has to be fitted to a size is in [0, 1]."""
        x, label = map(self.example(row).__getitem__, self.keys)
        if not self.is_fitted:
            return np.reshape(x, self.shape), label
        pixels = self.reading.unit_range(np.atleast_3d(x), self.name)
        return np.broadcast_to(
            images.fitted(pixels, self.reading)[..., : self.shape[2]], self.shape
        ), label


def _builder(source: str | Path) -> Any:
    # Otherwise merely naming a data set contacts Google Cloud. There is no public switch.
    was_disabled, gcs_utils._is_gcs_disabled = gcs_utils._is_gcs_disabled, True
    try:
        is_folder = isinstance(source, Path)
        return tfds.builder_from_directory(source) if is_folder else _prepared(str(source))
    finally:
        gcs_utils._is_gcs_disabled = was_disabled


def _prepared(name: str) -> Any:
    unknown = f"{name} does not exist as a path, nor in tensorflow-datasets"
    with refusing(unknown, tfds.core.DatasetNotFoundError, ValueError):
        builder = tfds.builder(name, try_gcs=False)
    if builder.is_prepared():
        return builder
    if importlib.util.find_spec("tensorflow") is None:
        raise InputError(
            f"{name} is not prepared in {builder.data_dir}, and preparing it needs TensorFlow: "
            'install the extra, as in pip install ".[tensorflow]"'
        )
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    # Its download errors share no narrower base.
    with refusing(f"tensorflow-datasets could not prepare {name}:", Exception):
        builder.download_and_prepare(download_config=config)
    return builder


class _Records:
    """TFRecord is TFDS's default format, which it reads only through TensorFlow, and in order."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts

    @cached_property
    def _starts(self) -> list[np.ndarray]:
        return [np.fromiter(_starts_in(part), np.int64) for part in self.parts]

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self._starts)])

    def __getitem__(self, row: int) -> bytes:
        place = int(np.searchsorted(self._first_rows, row, "right")) - 1
        with open(self.parts[place].filename, "rb") as file:
            file.seek(self._starts[place][row - self._first_rows[place]])
            return _checked(file, _length(file))


def _starts_in(part: Any) -> Iterator[int]:
    with open(part.filename, "rb") as file:
        for index in range(part.examples_in_shard if part.take < 0 else part.skip + part.take):
            if index >= part.skip:
                yield file.tell()
            file.seek(_length(file) + _CHECKSUM_BYTES, os.SEEK_CUR)


def _length(file: BinaryIO) -> int:
    (length,) = struct.unpack("<Q", _checked(file, 8))
    if length > _LONGEST_RECORD:
        raise InputError(f"{file.name} is truncated or damaged")
    return length


def _checked(file: BinaryIO, length: int) -> bytes:
    """That many bytes, which are followed by their CRC-32C in TFRecord's rotated form."""
    content, stored = file.read(length), file.read(_CHECKSUM_BYTES)
    crc = google_crc32c.value(content)
    if stored != struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32):
        raise InputError(f"{file.name} is truncated or damaged: a checksum does not match")
    return content
