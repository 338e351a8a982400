"""Writing files so that a crash leaves no partial one and no earlier result is lost."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from jaxrobust import devices
from jaxrobust.errors import InputError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike, *, overwrite: bool) -> None:
    """Fail before the work is done, rather than after."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists; choose another name, or ask to overwrite it")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: {folder} is not a writable folder")


@contextmanager
def claimed(path: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """Keep other runs from `path` while this one works on it. Yields it with `~` expanded."""
    path = Path(path).expanduser()
    check_writable(path, overwrite=overwrite)
    if devices.process_index():
        yield path
        return
    target = path.resolve()
    new_folders = [folder for folder in target.parents if not folder.exists()]
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another run is writing {path}; choose another name") from None
    try:
        check_writable(path, overwrite=overwrite)
        yield path
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
            for folder in new_folders:
                folder.rmdir()  # Only if nothing was written.
        lock.release()


def write_atomically(path: PathLike, content: bytes, *, overwrite: bool) -> None:
    """Among several processes, only the first writes."""
    if devices.process_index():
        return
    check_writable(path, overwrite=overwrite)
    path = Path(path).expanduser().resolve()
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
