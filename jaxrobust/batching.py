"""The host driver: runs a compiled function over data in batches of one fixed shape."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxrobust.arrays import take_rows
from jaxrobust.errors import check_count

# Much of a small batch's work is serial on a CPU, and transfers are on an accelerator.
_BATCHES_IN_FLIGHT = 2


def progress_bar(total: int, label: str, show: bool | None, unit: str = "example") -> tqdm:
    """With `show` None the bar appears only on a terminal."""
    disable = None if show is None else not show
    return tqdm(total=total, desc=label, unit=unit, disable=disable, leave=False)


def choose_batch_size(batch_size: int | None, count: int) -> int:
    """Few examples get the next power of two, so that few shapes are ever compiled."""
    if batch_size is None:
        batch_size = 64 if jax.default_backend() == "cpu" else 512
    check_count("batch_size", batch_size)
    return min(batch_size, 1 << max(count - 1, 0).bit_length())


def map_batches(
    fn: Callable[[Any], Any],
    rows: Any,
    batch_size: int | None,
    label: str,
    progress: bool | None,
    *,
    exact: bool = False,
) -> Any:
    """Apply `fn` to `rows`, a pytree of host arrays, and gather its per-row results on the host.

    A short last batch repeats its last row, so it compiles nothing new and holds only real inputs.
    With `exact`, even a few rows are padded to the whole `batch_size`.
    """
    count = len(jax.tree.leaves(rows)[0])
    size = batch_size if exact and batch_size else choose_batch_size(batch_size, count)

    def allocate(batch: Any) -> Any:
        return jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), batch)

    def run(start: int) -> Any:
        return fn(take_rows(rows, np.minimum(np.arange(start, start + size), count - 1)))

    if count == 0:
        batch = jax.tree.map(lambda a: np.zeros((size, *a.shape[1:]), a.dtype), rows)
        return allocate(jax.eval_shape(fn, batch))
    results, starts = None, range(0, count, size)
    with progress_bar(count, label, progress) as bar:
        for start, batch in zip(starts, overlapped(run, starts), strict=True):
            real = min(size, count - start)
            results = allocate(batch) if results is None else results
            for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(batch), strict=True):
                whole[start : start + real] = part[:real]
            bar.update(real)
    return results


def overlapped(fn: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`fn(item)` on the host for each item in order, with a bounded number under way at once."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def run(item: Any) -> Any:
        with jax.default_device(device):
            return jax.device_get(fn(item))

    waiting: deque[Future[Any]] = deque()
    pool = ThreadPoolExecutor(_BATCHES_IN_FLIGHT)
    try:
        for item in items:
            waiting.append(pool.submit(run, item))
            if len(waiting) > _BATCHES_IN_FLIGHT:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
