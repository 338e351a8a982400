"""Keeping finished work when the user stops a call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jaxrobust.errors import Interrupted


@contextmanager
def keeping(results: Callable[[], tuple[Any, Any]]) -> Iterator[None]:
    """On Ctrl-C raise `Interrupted`, with the `partial` and `finished` that `results` gives."""
    try:
        yield
    except KeyboardInterrupt as error:
        stop = Interrupted("interrupted: the results so far are in this error's .partial")
        stop.partial, stop.finished = results()
        raise stop from error
