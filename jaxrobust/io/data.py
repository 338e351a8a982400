"""Load a data set from wherever it is kept."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Integer

from jaxrobust.errors import InputError
from jaxrobust.io.dataset import MAX_BYTES, Channels, Dataset, Reading
from jaxrobust.io.idx import has_idx, read_idx_folder
from jaxrobust.io.image_folder import (
    is_image_file,
    read_image,
    read_image_folder,
    stream_image_folder,
)
from jaxrobust.io.matching import fitted_to
from jaxrobust.io.npz import read_npz
from jaxrobust.io.stream import Stream
from jaxrobust.models import ModelLike, as_model, with_channels_last
from jaxrobust.runtime import PathLike

_SAMPLE = Path(__file__).parent / "mnist_sample"
_TFDS_NAME = re.compile(r"[a-z][a-z0-9_]*(/[\w.-]+)?(:[\d.*]+)?")
_CSV, _PARQUET = (".csv", ".tsv", ".txt"), (".parquet", ".pq")


def load_data(
    source: PathLike, split: str = "test", **options: Any
) -> tuple[Float[np.ndarray, " batch *features"], Integer[np.ndarray, " batch"] | None]:
    """Load the inputs and labels of a data set. The arguments are those of `load_dataset`.

    Returns:
        The inputs as float32, and int32 labels, or None if the source has no labels.

    Examples:
        >>> import jaxrobust as jrb
        >>> x, y = jrb.load_data("mnist-sample", "test")
        >>> print(x.shape, y[:5])
        (2000, 28, 28, 1) [7 2 1 0 4]
    """
    dataset = load_dataset(source, split, **options)
    return dataset.x, dataset.y


def load_dataset(
    source: PathLike,
    split: str = "test",
    *,
    model: ModelLike | None = None,
    class_names: Sequence[str] | None = None,
    max_bytes: int = MAX_BYTES,
    channels: Channels = "auto",
    scale: float | None = None,
    size: int | tuple[int, int] | None = None,
    label: str | None = None,
    ignore: Sequence[str] = (),
    header_row: int | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """Return inputs and labels, with the names of classes, files and features where there are any.

    Args:
        source: "mnist-sample", a folder of images or of IDX files, one image, an .npz, CSV or
            Parquet file, or a tensorflow-datasets name. A path wins over a name, unless that
            starts "tfds:".
        split: Such as "train" or "test". tensorflow-datasets also takes slices: "test[:500]".
        model: Give the data this model's image size and crop, layout, columns and labels.
        class_names: In the order of the model's outputs. Named classes are matched to them.
        max_bytes: Data that would take more memory is refused before it is read.
        channels: "first", "last" or "none", if a stored array's shape does not show.
        scale: The stored value of white. By default 255 for bytes, 65535 for 16 bits, else 1.
        size: For encoded images: scale each to cover this (height, width), and crop the centre.
        label: A table's column of labels; by default the one named label, target, class or y.
        ignore: A table's columns that are not features.
        header_row: The row of a CSV file's header, from 1, or 0 for none, if that is not plain.
        decimal: Its decimal mark, if that is not plain.
        encoding: That of its text.

    Returns:
        The inputs as float32, their labels, and those names. Images are in [0, 1] with channels
        last, and tables keep their units.
    """
    whole = None if model is None else as_model(model)
    last = whole and with_channels_last(whole)
    reading = Reading(
        max_bytes=max_bytes,
        channels=channels,
        scale=scale,
        size=(size, size) if isinstance(size, int) else size,
        framing=whole.card.framing if whole else None,
        label=label,
        ignore=(ignore,) if isinstance(ignore, str) else tuple(ignore),
        header_row=header_row,
        decimal=decimal,
        encoding=encoding,
    )
    data = fitted_to(read_dataset(source, split, reading), last, class_names, reading)
    if last is not whole:
        data = replace(data, x=np.ascontiguousarray(np.moveaxis(data.x, -1, 1)))
    return data


def open_data(
    source: PathLike,
    split: str = "train",
    *,
    channels: Channels = "auto",
    scale: float | None = None,
    size: int | tuple[int, int] | None = None,
) -> Stream:
    """Open a data set of any size for `train`, which then reads it a batch at a time.

    Args:
        source: A folder of images with one for each class, or a tensorflow-datasets name or folder.
        split: Such as "train". tensorflow-datasets also takes slices: "train[1000:]".
        channels: As for `load_dataset`.
        scale: Likewise.
        size: Likewise.

    Returns:
        A sequence of pairs `(input, label)`, as `load_data` would give them.
    """
    sides = (size, size) if isinstance(size, int) else size
    return open_stream(source, split, Reading(channels=channels, scale=scale, size=sides))


def open_stream(source: PathLike, split: str, reading: Reading) -> Stream:
    path = _path_of(source)
    reading.check_applies(source, is_table(source))
    if (name := _tfds_name(source, path)) is not None:
        from jaxrobust.io.tfds import stream_tfds

        return stream_tfds(name, split, reading)
    if path.is_dir() and not has_idx(path):
        return stream_image_folder(path, split, reading)
    if not path.exists():
        raise InputError(f"{source} does not exist")
    raise InputError(f"{source} cannot be streamed, as image folders and tensorflow-datasets can")


def is_table(source: PathLike) -> bool:
    return Path(source).suffix.lower() in _CSV + _PARQUET and not Path(source).is_dir()


def read_dataset(source: PathLike, split: str, reading: Reading) -> Dataset:
    """As it is stored, but for the size of encoded images."""
    reading.check_applies(source, is_table(source))
    dataset = _read(source, split, reading)
    if reading.size is not None and dataset.x.shape[1:3] != reading.size:
        raise InputError(
            f"size applies to encoded images only, and {source} has shape {dataset.x.shape}"
        )
    return dataset


def _path_of(source: PathLike) -> Path:
    return _SAMPLE if source == "mnist-sample" else Path(source).expanduser()


def _tfds_name(source: PathLike, path: Path) -> str | Path | None:
    """What tensorflow-datasets knows it by, if it is one of theirs."""
    name = source.removeprefix("tfds:") if isinstance(source, str) else ""
    is_file_name = path.suffix.lower() == ".npz" or is_table(path) or is_image_file(path)
    if not path.exists() and _TFDS_NAME.fullmatch(name) and not is_file_name:
        return name
    return path if (path / "dataset_info.json").is_file() else None


def _read(source: PathLike, split: str, reading: Reading) -> Dataset:
    path = _path_of(source)
    suffix = path.suffix.lower()
    if (name := _tfds_name(source, path)) is not None:
        from jaxrobust.io.tfds import read_tfds  # Slow to import, so only when it is needed.

        return read_tfds(name, split, reading)
    if path.is_dir():
        return (read_idx_folder if has_idx(path) else read_image_folder)(path, split, reading)
    if not path.exists():
        raise InputError(f"{source} does not exist")
    if is_table(path):
        from jaxrobust.io import tables

        return (tables.read_csv if suffix in _CSV else tables.read_parquet)(path, reading)
    if suffix == ".npz":
        return read_npz(path, split, reading)
    if is_image_file(path):
        return read_image(path, reading)
    raise InputError(
        f"{source} is not an .npz file or a folder, an image, or a CSV or Parquet table; pickles "
        "are never opened"
    )
