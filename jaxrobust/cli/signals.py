"""Make SIGTERM stop a command as Ctrl-C does. This module must not import JAX."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

INTERRUPTED = 130

# Schedulers and impatient users send several signals, and the later ones would spoil the saving.
_SECONDS_TO_SAVE = 3


@contextmanager
def interruptible() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    deaf_until, report = 0.0, sys.unraisablehook

    def stop(number: int, frame: Any) -> None:
        nonlocal deaf_until
        if time.monotonic() >= deaf_until:
            deaf_until = time.monotonic() + _SECONDS_TO_SAVE
            raise KeyboardInterrupt

    def stop_again(unraisable: Any) -> None:
        """Python drops an exception raised during garbage collection, where JAX has a callback."""
        nonlocal deaf_until
        if not isinstance(unraisable.exc_value, KeyboardInterrupt):
            return report(unraisable)
        deaf_until = 0.0
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    sys.unraisablehook = stop_again
    try:
        yield
    finally:
        sys.unraisablehook = report
        for number, handler in before.items():
            signal.signal(number, handler)
