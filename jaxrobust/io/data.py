"""Load a labelled data set."""

from pathlib import Path

import numpy as np

from jaxrobust import checks
from jaxrobust.errors import InputError, check_choice
from jaxrobust.io.files import PathLike
from jaxrobust.io.idx import find_idx, read_idx

MAX_BYTES = 4 * 2**30
_SAMPLE = Path(__file__).parent / "mnist_sample"


def load_data(
    source: PathLike, split: str = "test", *, max_bytes: int = MAX_BYTES
) -> tuple[np.ndarray, np.ndarray]:
    """Return inputs (float32 in [0, 1], channels last) and int32 labels.

    `source` is "mnist-sample" or a folder of IDX files; `split` is "train" or "test". Inputs that
    would take more than `max_bytes` of memory are refused before they are read.
    """
    check_choice("split", split, ("train", "test"))
    folder = _SAMPLE if source == "mnist-sample" else Path(source).expanduser()
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise InputError(f"{source} {problem}; give a folder of IDX files, or mnist-sample")
    image_file, label_file = (find_idx(folder, split, kind) for kind in ("images", "labels"))
    x = _to_unit_range(read_idx(image_file, max_bytes), str(image_file))
    return x, checks.check_labels(read_idx(label_file, max_bytes), len(x), name=str(label_file))


def _to_unit_range(stored: np.ndarray, name: str) -> np.ndarray:
    x = checks.check_inputs(stored, name=name)
    if stored.dtype == np.uint8:
        x /= 255
    elif x.size and (x.min() < 0 or x.max() > 1):
        raise InputError(
            f"{name} holds {stored.dtype.name} values in [{x.min()!s}, {x.max()!s}], whose scale "
            "is unknown: store bytes, or values in [0, 1]"
        )
    return x[..., None] if x.ndim == 3 else x
