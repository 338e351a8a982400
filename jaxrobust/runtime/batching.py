"""The host driver: runs a compiled function over data in batches of one fixed shape."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from jaxrobust.compiler import tracing
from jaxrobust.core.rows import padded, round_up, take_rows
from jaxrobust.errors import check_count
from jaxrobust.models import Model, noise_of, one_draw
from jaxrobust.runtime import devices, timing

# Much of a small batch's work is serial on a CPU, and transfers are on an accelerator.
_BATCHES_IN_FLIGHT = 2
# More Python threads than this mostly wait for each other, so further cores go to BLAS.
_MOST_THREADS = 2
# One hard example should not leave the other threads idle.
_FAR_AHEAD = 512
# How many values a batch's widest layer may hold: within a CPU's cache, or a device's memory.
_CPU_VALUES, _ACCELERATOR_VALUES = 2**21, 2**26


def progress_bar(total: int, label: str, show: bool | None, unit: str = "example") -> tqdm:
    """With `show` None the bar appears only on a terminal. Only the first process has one."""
    disable = True if devices.process_index() else None if show is None else not show
    return tqdm(total=total, desc=label, unit=unit, disable=disable, leave=False)


def batch_size_for(model: Model, x: np.ndarray, count: int, asked: int | None) -> int:
    """For a job of `count` inputs like `x`."""
    # A larger batch is one more shape to compile, which pays off only for many inputs.
    size = default_batch_size(model, x, large=count >= 1024) if asked is None else asked
    return choose_batch_size(size, count)


def default_batch_size(model: Model, x: np.ndarray, *, large: bool = False) -> int:
    """The wider the model, the fewer inputs at once."""
    values, most = _ACCELERATOR_VALUES, 512
    if jax.default_backend() == "cpu":
        values, most = _CPU_VALUES, 256 if large else 64
    fitting = 2 * values // _measures(model, _pair(x))[0].size
    return min(1 << max(fitting.bit_length() - 1, 3), most) * devices.local_count()


def multiplications(model: Model, x: np.ndarray) -> int:
    """Roughly, in a forward pass of one example. Unlike time, it is the same on any machine."""
    return max(_measures(model, _pair(x))[1].size // 2, x[:1].size, 1)


def _pair(x: np.ndarray) -> jax.ShapeDtypeStruct:
    """Two rows, because some models fail on one."""
    return jax.ShapeDtypeStruct((2, *x.shape[1:]), np.float32)


@jax.jit
def _as_sizes(model: Model, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Arrays as large as the widest value and as the multiplications. Jit remembers shapes."""
    draws = 1 if (noise := noise_of(model)) is None else noise.draws
    outputs = tracing.trace(model.apply, one_draw(model).params, x).outputs
    nodes = [node for node in tracing.in_order(outputs) if node.moving]
    products = (n.type.size * tracing.terms(n) for n in nodes if n.operation in tracing.PRODUCTS)
    widest = max([x.size, *(node.type.size for node in nodes)])
    return jnp.zeros(draws * widest), jnp.zeros(draws * sum(products))


_measures = _as_sizes.eval_shape


def choose_batch_size(batch_size: int, count: int) -> int:
    """Few examples get the next power of two, so that few shapes are ever compiled."""
    check_count("batch_size", batch_size)
    share = -(-count // devices.process_count())
    return min(batch_size, 1 << max(share - 1, 0).bit_length())


def each_batch(
    fn: Callable[[Any], Any], rows: Any, size: int, label: str, progress: bool | None
) -> Iterator[tuple[slice, Any]]:
    """Apply `fn` to `rows`, a pytree of host arrays; yield each batch's place and per-row results.

    A short last batch is padded, so it compiles nothing new.
    """
    count, size = len(jax.tree.leaves(rows)[0]), round_up(size, devices.local_count())

    def run(start: int) -> Any:
        return fn(padded(take_rows(rows, slice(start, start + size)), size))

    starts = range(0, count, size)
    with progress_bar(count, label, progress) as bar:
        for start, batch in zip(starts, overlapped(run, starts), strict=True):
            real = min(size, count - start)
            yield slice(start, start + real), take_rows(batch, slice(real))
            bar.update(real)


def map_batches(
    fn: Callable[[Any], Any], rows: Any, size: int, label: str, progress: bool | None
) -> Any:
    """The results of `each_batch`, gathered on the host."""
    count, results = len(jax.tree.leaves(rows)[0]), None

    def allocate(batch: Any) -> Any:
        return jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), batch)

    if count == 0:
        return allocate(fn(padded(rows, round_up(size, devices.local_count()))))
    for place, batch in each_batch(fn, rows, size, label, progress):
        results = allocate(batch) if results is None else results
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(batch), strict=True):
            whole[place] = part
    return results


def side_by_side(fn: Callable[[Any, threading.Event], Any], items: np.ndarray) -> Iterator[Any]:
    """Like `overlapped`, for long work in NumPy. The event tells `fn` that nobody waits for it."""
    blas, cancelled = ThreadpoolController().select(user_api="blas"), threading.Event()
    cores = max((library["num_threads"] for library in blas.info()), default=os.cpu_count() or 1)
    threads = max(min(cores, len(items), _MOST_THREADS), 1)
    try:
        with blas.limit(limits=cores // threads):
            yield from overlapped(lambda item: fn(item, cancelled), items, threads, _FAR_AHEAD)
    finally:
        cancelled.set()


def overlapped(
    fn: Callable[[Any], Any],
    items: Iterable[Any],
    threads: int = _BATCHES_IN_FLIGHT,
    ahead: int = _BATCHES_IN_FLIGHT,
) -> Iterator[Any]:
    """`fn(item)` on the host for each item in order. Processes take the items in turn."""
    items, lengths = iter(items), deque[int]()

    def own_items() -> Iterator[Any]:
        while turn := list(itertools.islice(items, devices.process_count())):
            lengths.append(len(turn))
            yield turn[min(devices.process_index(), len(turn) - 1)]

    for result in _ahead(fn, own_items(), threads, ahead):
        timing.check()
        yield from devices.from_every_process(result)[: lengths.popleft()]


def _ahead(
    fn: Callable[[Any], Any], items: Iterable[Any], threads: int, ahead: int
) -> Iterator[Any]:
    """Like `map`, with a bounded number of calls under way at once."""
    run = devices.with_callers_settings(lambda item: jax.device_get(fn(item)))
    waiting: deque[Future[Any]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            waiting.append(pool.submit(run, item))
            if len(waiting) > ahead:
                yield timing.result_of(waiting.popleft())
        while waiting:
            yield timing.result_of(waiting.popleft())
    finally:
        # A compiled call cannot be stopped, and Ctrl-C should not wait for it.
        pool.shutdown(wait=False, cancel_futures=True)
