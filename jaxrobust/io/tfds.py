"""tensorflow-datasets. Reading a prepared data set needs neither TensorFlow nor a network."""

import importlib.util
import struct
from collections.abc import Iterator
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

_LONGEST_RECORD = 2**31


def read_tfds(source: str | Path, split: str, reading: Reading) -> Dataset:
    """`source` is a name, or the folder of one prepared version."""
    # Otherwise merely naming a data set contacts Google Cloud. There is no public switch.
    was_disabled, gcs_utils._is_gcs_disabled = gcs_utils._is_gcs_disabled, True
    try:
        is_folder = isinstance(source, Path)
        builder = tfds.builder_from_directory(source) if is_folder else _prepared(str(source))
    finally:
        gcs_utils._is_gcs_disabled = was_disabled
    info = builder.info
    keys = info.supervised_keys or ("image", "label")
    if not all(isinstance(key, str) and key in info.features for key in keys[:2]):
        raise InputError(
            f"{source} has features {', '.join(info.features)}, not an input and a label"
        )
    no_split = f"{source} has no split {split}; it has {', '.join(info.splits)}"
    with refusing(no_split, KeyError, ValueError, AssertionError):
        count, instructions = info.splits[split].num_examples, info.splits[split].file_instructions
    if count < 0:
        raise InputError(f"the split {split} ends before it starts; give both ends in one unit")
    shape = info.features[keys[0]].shape
    fit = reading.image_size if isinstance(shape, tuple) and len(shape) == 3 else None
    shape = shape if fit is None else (*fit, shape[2])
    if not isinstance(shape, tuple) or None in shape:
        raise InputError(f"the inputs of {source} have no one shape: {shape}; images need a size")
    reading.check_size(source, (count, *shape))
    if info.file_format == tfds.core.FileFormat.TFRECORD:
        records = (record for part in instructions for record in _records(part))
        examples = map(info.features.deserialize_example_np, records)
    else:
        examples = iter(builder.as_data_source(split))
    stored, labels = np.empty((count, *shape), "f4" if fit else info.features[keys[0]].np_dtype), []
    for row, example in enumerate(examples):
        if fit is None:
            stored[row] = np.reshape(example[keys[0]], shape)
        else:
            pixels = reading.unit_range(np.atleast_3d(example[keys[0]]), str(source))
            stored[row] = images.fitted(pixels, reading)[..., : shape[2]]
        labels.append(example[keys[1]])
    y = check_labels(labels, count, name=f"the labels of {source}")
    names = tuple(getattr(info.features[keys[1]], "names", ()))
    return Dataset(stored if fit else reading.inputs(stored, str(source)), y, names or None)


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


def _records(part: Any) -> Iterator[bytes]:
    """TFRecord is TFDS's default format, which it reads only through TensorFlow."""
    with open(part.filename, "rb") as file:
        for index in range(part.examples_in_shard if part.take < 0 else part.skip + part.take):
            (length,) = struct.unpack("<Q", _checked(file, 8))
            if length > _LONGEST_RECORD:
                raise InputError(f"{part.filename} is truncated or damaged")
            record = _checked(file, length)
            if index >= part.skip:
                yield record


def _checked(file: BinaryIO, length: int) -> bytes:
    """That many bytes, which are followed by their CRC-32C in TFRecord's rotated form."""
    content, stored = file.read(length), file.read(4)
    crc = google_crc32c.value(content)
    if stored != struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32):
        raise InputError(f"{file.name} is truncated or damaged: a checksum does not match")
    return content
