"""A run's files: a crash leaves no partial one, and no earlier result is lost."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import filelock
from safetensors import SafetensorError, safe_open

from jaxrobust.errors import InputError, refusing
from jaxrobust.runtime import devices

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike, *, overwrite: bool) -> None:
    """Fail before the work is done, rather than after."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists; choose another name, or ask to overwrite it")
    _check_folder(path.absolute().parent, path)


def _check_folder(folder: Path, output: Path) -> None:
    """It is made when it is first written to, so its nearest existing parent is what counts."""
    folder = folder.absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write {output}: {nearest} is not a writable folder")


@contextmanager
def claimed(path: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """Keep other runs from `path` while this one works on it. Yields it with `~` expanded."""
    path = Path(path).expanduser()
    check_writable(path, overwrite=overwrite)
    target = path.resolve()
    with _locked(target.with_name(f".{target.name}.lock"), path):
        check_writable(path, overwrite=overwrite)
        yield path


@contextmanager
def claimed_checkpoint(
    path: PathLike | None, *, resume: bool, overwrite: bool
) -> Iterator[Path | None]:
    """`claimed`, if there is a checkpoint. No process goes on until it has been written."""
    if resume and path is None:
        raise InputError("resume needs the checkpoint to resume from")
    with nullcontext() if path is None else claimed(path, overwrite=resume or overwrite) as own:
        yield own
    devices.wait_for_all()


@contextmanager
def claimed_folder(folder: Path) -> Iterator[None]:
    """Keep other runs from `folder` while this one works in it."""
    _check_folder(folder, folder)
    with _locked(folder.resolve() / ".lock", folder):
        yield


@contextmanager
def _locked(lock_file: Path, output: Path) -> Iterator[None]:
    if devices.process_index():
        yield
        return
    new_folders = [folder for folder in lock_file.parents if not folder.exists()]
    lock = filelock.FileLock(lock_file, timeout=0)
    with refusing(f"another run is writing {output}; choose another name", filelock.Timeout):
        lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()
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


def check_is_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")


def check_version(path: Path, version: int, latest_version: int) -> None:
    if version > latest_version:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to "
            f"{latest_version}: upgrade jaxrobust"
        )


def read_metadata(path: Path, key: str, latest_version: int, kind: str) -> dict[str, Any]:
    """The versioned JSON that a safetensors file keeps under `key`."""
    check_is_file(path)
    problem = f"{path} is truncated, or is not a safetensors file:"
    with refusing(problem, SafetensorError), safe_open(path, "numpy") as file:
        header = file.metadata() or {}
    if key not in header:
        raise InputError(f"{path} is a safetensors file, but not a jaxrobust {kind}")
    with refusing(f"{path} has damaged metadata", ValueError, KeyError, TypeError):
        metadata = json.loads(header[key])
        check_version(path, metadata["version"], latest_version)
    return metadata
