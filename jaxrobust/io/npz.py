"""NumPy archives, as NumPy, Keras and MedMNIST write them."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from jaxrobust.core.checks import check_labels
from jaxrobust.errors import InputError, refusing
from jaxrobust.io.dataset import Dataset, Reading

_INPUTS = "x", "images", "data", "inputs", "features", "arr_0"
_LABELS = "y", "labels", "label", "target", "targets", "arr_1"


def read_npz(path: Path, split: str, reading: Reading) -> Dataset:
    problem = f"{path} is truncated, or is not an .npz archive:"
    kinds = zipfile.BadZipFile, zlib.error, EOFError, ValueError
    with refusing(problem, *kinds), zipfile.ZipFile(path) as archive:
        members = _members(path, archive.namelist(), split)
        stored, *rest = (_read(archive, member, path, reading) for member in members)
    x, names = reading.inputs(stored, f"{path}:{members[0]}"), None
    if not rest:
        return Dataset(x, None)
    labels = rest[0]
    if labels.dtype.kind in "SU":
        found, labels = np.unique(labels.astype(str), return_inverse=True)
        names = tuple(found.tolist())
    return Dataset(x, check_labels(labels, len(x), name=f"{path}:{members[1]}"), names)


def _members(path: Path, names: list[str], split: str) -> list[str]:
    """The split's inputs and labels. An archive with no splits serves as any."""
    keys = {name.removesuffix(".npy").lower(): name for name in names}
    has_splits = any(word in key for key in keys for word in ("train", "test", "val"))
    forms = [f"{{}}_{split}", f"{split}_{{}}"] if has_splits else ["{}"]
    found = [
        [keys[key] for form in forms for word in words if (key := form.format(word)) in keys]
        for words in (_INPUTS, _LABELS)
    ]
    # Beside any other array, labels by another name are likelier than none.
    if len(keys) == 1 == len(found[0]):
        return found[0]
    if any(len(candidates) != 1 for candidates in found):
        raise InputError(
            f"{path} holds {', '.join(keys) or 'nothing'}; expected one pair such as x and y, "
            f"x_{split} and y_{split}, or {split}_images and {split}_labels"
        )
    return [candidates[0] for candidates in found]


def _read(archive: zipfile.ZipFile, member: str, path: Path, reading: Reading) -> np.ndarray:
    with archive.open(member) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.hasobject:
            raise InputError(
                f"{path}:{member} is a pickle, which could run code: save plain arrays"
            )
        reading.check_size(f"{path}:{member}", shape, dtype.itemsize)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
