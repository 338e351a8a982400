"""Work that ends on time. Neither a compilation nor a compiled call can be stopped.

So the work runs in a thread, which the caller stops waiting for, and which ends at its next batch.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic

import numpy as np

from jaxrobust.errors import check_positive
from jaxrobust.runtime import devices

_TICK_SECONDS, _THREAD = 0.2, "jaxrobust-work"


class OutOfTime(Exception):
    """The work had not ended by its deadline."""


@dataclass
class _Job:
    deadline: float
    is_abandoned: bool = False


_JOB = ContextVar[_Job | None]("job", default=None)


def deadline_in(seconds: float | None) -> float:
    """On the clock of `time.monotonic`. With None it never comes."""
    if seconds is None:
        return math.inf
    check_positive("seconds", seconds, zero=True)
    return monotonic() + seconds


def by_deadline[T](
    deadline: float, work: Callable[[], T], tick: Callable[[], None] = lambda: None
) -> T:
    """Return `work()`, or raise `OutOfTime`. Meanwhile `tick` is called several times a second.

    Several processes must stop at the same batch, so they wait for the one under way.
    """
    job, result = _Job(deadline), futures.Future[T]()

    def run() -> None:
        _JOB.set(job)
        try:
            check()
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    end = deadline if devices.process_count() == 1 else math.inf
    thread = threading.Thread(target=devices.with_callers_settings(run), name=_THREAD)
    try:
        thread.start()
        while not futures.wait([result], min(max(end - monotonic(), 0), _TICK_SECONDS)).done:
            if monotonic() >= end:
                raise OutOfTime
            tick()
        thread.join()
        return result.result()
    finally:
        job.is_abandoned = True


@contextmanager
def meanwhile(chores: Iterable[Callable[[], object]]) -> Iterator[None]:
    """Do as many of `chores` as there is time for, one by one. Their errors are dropped."""
    pool = futures.ThreadPoolExecutor(1)
    try:
        for chore in chores:
            pool.submit(devices.with_callers_settings(chore))
        yield
    finally:
        pool.shutdown(cancel_futures=True)


def result_of[T](future: futures.Future[T]) -> T:
    """Within `by_deadline`: wait for it only so long as the caller does."""
    while (job := _JOB.get()) and not futures.wait([future], _TICK_SECONDS).done:
        if job.is_abandoned:
            raise OutOfTime
    return future.result()


def is_under_way() -> bool:
    """Whether some work that was left behind has yet to reach its next batch."""
    return any(thread.name == _THREAD for thread in threading.enumerate())


def check() -> None:
    """Within `by_deadline`: go no further if the time is up, or the caller has left."""
    if (job := _JOB.get()) is None:
        return
    if job.is_abandoned:
        raise OutOfTime
    if job.deadline < math.inf:
        is_late = np.array([monotonic() >= job.deadline])
        if np.any(devices.from_every_process(is_late)):
            raise OutOfTime
