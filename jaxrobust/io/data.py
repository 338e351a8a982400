"""Load a labelled data set from wherever it is kept."""

import re
from pathlib import Path
from typing import Any, get_args

import numpy as np
from jaxtyping import Float, Integer

from jaxrobust.errors import InputError, check_choice, check_count, check_positive
from jaxrobust.io.dataset import MAX_BYTES, Channels, Dataset, Reading
from jaxrobust.io.idx import has_idx, read_idx_folder
from jaxrobust.io.image_folder import read_image_folder
from jaxrobust.io.npz import read_npz
from jaxrobust.runtime import PathLike

_SAMPLE = Path(__file__).parent / "mnist_sample"
_TFDS_NAME = re.compile(r"[a-z][a-z0-9_]*(/[\w.-]+)?(:[\d.*]+)?")


def load_data(
    source: PathLike, split: str = "test", **options: Any
) -> tuple[Float[np.ndarray, " batch *features"], Integer[np.ndarray, " batch"]]:
    """Load the inputs and labels of a data set. The arguments are those of `load_dataset`.

    Returns:
        The inputs, as float32 in [0, 1] with channels last, and int32 labels.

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
    max_bytes: int = MAX_BYTES,
    channels: Channels = "auto",
    scale: float | None = None,
    size: int | tuple[int, int] | None = None,
) -> Dataset:
    """Return inputs and labels, with the names of classes and files where there are any.

    Args:
        source: "mnist-sample", a folder of IDX files, an .npz file, a folder of images per class,
            or a tensorflow-datasets name. A path wins over a name, unless that starts "tfds:".
        split: Such as "train" or "test". tensorflow-datasets also takes slices: "test[:500]".
        max_bytes: Data that would take more memory is refused before it is read.
        channels: "first", "last" or "none", if a stored array's shape does not show.
        scale: The stored value of white. By default 255 for bytes, 65535 for 16 bits, else 1.
        size: For encoded images: scale each to cover this (height, width), and crop the centre.

    Returns:
        The inputs as float32 in [0, 1] with channels last, their labels, and those names.
    """
    check_count("max_bytes", max_bytes)
    check_choice("channels", channels, get_args(Channels))
    if scale is not None:
        check_positive("scale", scale)
    size = (size, size) if isinstance(size, int) else size
    for side in size or ():
        check_count("size", side)
    reading = Reading(max_bytes, channels, scale, size)
    dataset = _read(source, split, reading)
    if size is not None and dataset.x.shape[1:3] != size:
        raise InputError(
            f"size applies to encoded images only, and {source} has shape {dataset.x.shape}"
        )
    return dataset


def _read(source: PathLike, split: str, reading: Reading) -> Dataset:
    path = _SAMPLE if source == "mnist-sample" else Path(source).expanduser()
    name = source.removeprefix("tfds:") if isinstance(source, str) else ""
    by_name = not path.exists() and _TFDS_NAME.fullmatch(name) and not name.endswith(".npz")
    if by_name or (path / "dataset_info.json").is_file():
        from jaxrobust.io.tfds import read_tfds  # Slow to import, so only when it is needed.

        return read_tfds(name if by_name else path, split, reading)
    if path.is_dir():
        return (read_idx_folder if has_idx(path) else read_image_folder)(path, split, reading)
    if not path.exists():
        raise InputError(f"{source} does not exist")
    if path.suffix.lower() != ".npz":
        raise InputError(f"{source} is not an .npz file or a folder; pickles are never opened")
    return read_npz(path, split, reading)
