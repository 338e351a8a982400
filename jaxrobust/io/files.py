"""Writing files so that a crash leaves no partial one and no earlier result is lost."""

import os
from pathlib import Path

from jaxrobust import devices
from jaxrobust.errors import InputError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike, *, overwrite: bool) -> None:
    """Fail before the work is done, rather than after."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists; choose another name, or ask to overwrite it")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: {folder} is not a writable folder")


def write_atomically(path: PathLike, content: bytes, *, overwrite: bool) -> None:
    """Among several processes, only the first writes."""
    if devices.process_index():
        return
    check_writable(path, overwrite=overwrite)
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        check_writable(path, overwrite=overwrite)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
