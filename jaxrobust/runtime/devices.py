"""Spreading work over this process's devices, and over the processes of `jax.distributed`.

Inside `jax.default_device(...)` work stays on that device, and the process acts alone.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrobust.core.rows import fingerprint
from jaxrobust.errors import InputError, ProcessLost

ROWS, WHOLE = PartitionSpec("rows"), PartitionSpec()


def chosen_device() -> Any:
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def with_callers_settings[T](fn: Callable[..., T]) -> Callable[..., T]:
    """For another thread. What `jax.default_device` and its like set holds in one thread only."""
    options = [option for option in vars(jax).values() if type(option) is type(jax.default_device)]
    wanted = [option.value for option in options]
    without_jit = jax.config.jax_disable_jit  # type: ignore[attr-defined]

    def run(*arguments: Any) -> T:
        with ExitStack() as stack:
            for option, value in zip(options, wanted, strict=True):
                if option.value != value:
                    stack.enter_context(option(value))
            if without_jit:
                stack.enter_context(jax.disable_jit())
            return fn(*arguments)

    return run


def process_count() -> int:
    return jax.process_count() if chosen_device() is None else 1


def process_index() -> int:
    return jax.process_index() if chosen_device() is None else 0


def local_count() -> int:
    return jax.local_device_count() if chosen_device() is None else 1


def local_mesh() -> Mesh | None:
    """This process's devices; None if there is only one, which needs no sharding."""
    return _mesh(*jax.local_devices()) if local_count() > 1 else None


def global_mesh() -> Mesh | None:
    return _mesh(*jax.devices()) if process_count() > 1 else local_mesh()


@cache
def _mesh(*devices: Any) -> Mesh:
    return Mesh(np.array(devices), tuple(ROWS), axis_types=(AxisType.Auto,))


def place[T](tree: T, mesh: Mesh | None, spec: PartitionSpec = WHOLE) -> T:
    """Put arrays on the mesh. Every process must hold the same values."""
    if mesh is None:
        device = None if isinstance(chosen_device(), str) else chosen_device()
        return jax.device_put(unplaced(tree), device)
    tree, sharding = jax.tree.map(_addressable, tree), NamedSharding(mesh, spec)
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def spread(leaf: Any) -> jax.Array:
        # device_put would compare the whole array across processes first.
        leaf = leaf if hasattr(leaf, "shape") else np.asarray(leaf)
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    return jax.tree.map(spread, tree)


def _addressable(leaf: Any) -> Any:
    """This process's own copy of an array that spans hosts, as a user's weights may."""
    if getattr(leaf, "is_fully_addressable", True):
        return leaf
    if not leaf.is_fully_replicated:
        leaf = jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, WHOLE))
    return leaf.addressable_data(0)


def unplaced[T](tree: T) -> T:
    """Arrays on a mesh as ordinary ones, bound to no device or other process."""

    def copy(leaf: Any) -> Any:
        if not isinstance(getattr(leaf, "sharding", None), NamedSharding):
            return leaf
        leaf = _addressable(leaf)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = jax.device_put(np.asarray(jax.random.key_data(leaf)))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return jax.device_put(np.asarray(leaf))

    return jax.tree.map(copy, tree)


def split_rows[T](fn: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    """Jit `fn(common, rows)`, giving each local device a share of `rows` and all of `common`.

    Rows must not affect each other. The devices then never communicate, so each leaves its loops
    when its own rows are done.
    """

    @partial(jax.jit, static_argnums=0)
    def compiled(mesh: Mesh | None, common: Any, rows: Any) -> T:
        if mesh is None:
            return fn(common, rows)
        spread = jax.shard_map(mesh=mesh, in_specs=(WHOLE, ROWS), out_specs=ROWS, check_vma=False)
        return spread(fn)(common, rows)

    @wraps(fn)
    def run(common: Any, rows: Any) -> T:
        mesh = local_mesh()
        return compiled(mesh, common, rows if mesh is None else place(rows, mesh, ROWS))

    return run


def from_every_process[T](tree: T) -> list[T]:
    """Each process's host arrays, which must have the same shapes, in the processes' order."""
    if process_count() == 1:
        return [tree]
    with losing_a_process():
        stacked = multihost_utils.process_allgather(tree)
    return [jax.tree.map(lambda a, i=i: a[i], stacked) for i in range(process_count())]


def check_same(**parts: Any) -> None:
    """Processes split the rows by position, so different arguments would mix up the results."""
    if process_count() == 1:
        return
    parts = {"number of devices": local_count(), **parts}
    digests = np.array([list(fingerprint(part).encode()) for part in parts.values()], np.uint8)
    for process, theirs in enumerate(from_every_process(digests)):
        if (differs := (theirs != digests).any(axis=1)).any():
            raise InputError(
                f"processes {process_index()} and {process} differ in their "
                f"{list(parts)[differs.argmax()]}: each must make the same call, with all the "
                "data, and see the same files"
            )


def wait_for_all() -> None:
    from_every_process(np.zeros(1, np.uint8))


@contextmanager
def losing_a_process() -> Iterator[None]:
    """Name the usual cause when an exchange between processes fails."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if process_count() == 1 or not re.search("gloo|nccl", str(error), re.IGNORECASE):
            raise
        raise ProcessLost("lost contact with another process, which has probably died") from error
