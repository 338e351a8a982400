"""Give each run an output that no other run has."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxrobust.cli import options
from jaxrobust.errors import InputError
from jaxrobust.runtime import devices
from jaxrobust.runtime.files import claimed, claimed_folder

_FOLDERS = {options.Audit: "jaxrobust-audit", options.Demo: "jaxrobust-demo"}


@contextmanager
def with_own_output(command: Any) -> Iterator[Any]:
    """`command`, with its --out chosen if need be, and held until it ends."""
    if type(command) in _FOLDERS:
        if command.out is None and getattr(command, "resume", False):
            raise InputError("--resume needs the --out folder of the audit to continue")
        folder = command.out.expanduser() if command.out else _new_folder(_FOLDERS[type(command)])
        try:
            with claimed_folder(folder):
                yield replace(command, out=folder)
        finally:
            if command.out is None and not devices.process_index():
                with suppress(OSError):
                    folder.rmdir()  # Only if nothing was written.
    elif command.out is None or isinstance(command, options.Train):  # `train` holds its own.
        yield command
    else:
        with claimed(command.out, overwrite=command.overwrite) as out:
            yield replace(command, out=out)


def _new_folder(name: str) -> Path:
    for number in itertools.count(1):
        folder = Path(name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            # Only one of several runs can create it. Processes after the first write nothing.
            if not devices.process_index():
                folder.mkdir()
            elif folder.exists():
                continue
            break
    return folder
