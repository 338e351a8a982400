"""Small helpers for arrays and pytrees with one row per example."""

import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def per_row(values: Array | np.ndarray, like: Array | np.ndarray) -> Array:
    """Shape a scalar, or one value per example, to broadcast against the batch `like`."""
    return jnp.reshape(values, (-1,) + (1,) * (like.ndim - 1))


def where_rows[T](mask: Array, chosen: T, otherwise: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(per_row(mask, a), a, b), chosen, otherwise)


def take_rows(rows: Any, indices: Any) -> Any:
    return jax.tree.map(lambda a: a[indices], rows)


def padded[T](rows: T, size: int) -> T:
    """Filled up to `size` rows by starting again, so that a fixed shape holds only real inputs."""

    def fill(a: Any) -> Any:
        return (jnp if isinstance(a, Array) else np).resize(a, (size, *a.shape[1:]))

    return jax.tree.map(lambda a: a if len(a) == size else fill(a), rows)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def evenly_spaced(count: int, wanted: int) -> np.ndarray:
    """At most `wanted` of `count` rows, spread so that sorted data is still represented."""
    wanted = min(wanted, count)
    return np.arange(wanted) * count // max(wanted, 1)


def flat_rows(x: Array) -> Array:
    return jax.lax.collapse(x, 1)


def row_products(a: Array, b: Array) -> Array:
    """Row-wise inner products, shaped to broadcast against `a`."""
    return per_row(flat_rows(a * b).sum(axis=1), a)


def inner(a: Array, b: Array) -> Array:
    """On a CPU this is several times faster than a sum of products."""
    return a.ravel() @ b.ravel()


def example_keys(key: Array, indices: Array) -> Array:
    """One key per example, so that its draws do not depend on the batch it is in."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


def fold_keys(keys: Array, counter: Array | int) -> Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, counter)


def quick_uniform(keys: Array, counter: Array | int, shape: tuple[int, ...]) -> Array:
    """Draws in (0, 1) for each key, by MurmurHash3's mixer. For searches, never for statistics.

    In a loop JAX's own take a second to compile, and longer to run than a small model.
    """

    def mixed(bits: Array) -> Array:
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
            bits = (bits ^ (bits >> shift)) * np.uint32(factor)
        return bits ^ (bits >> 16)

    words = jax.random.key_data(keys)
    start = mixed(mixed(words[:, :1] + jnp.uint32(counter)) ^ words[:, -1:])
    places = jnp.arange(math.prod(shape), dtype=jnp.uint32) * np.uint32(0x9E3779B9)

    def draw() -> Array:
        return (jnp.float32(mixed(start + places) >> 9) + 0.5) / 2**23

    # A branch keeps XLA from fusing it into each user, which on grey images is many times slower.
    draws = jax.lax.cond(counter >= 0, draw, lambda: jnp.zeros((len(keys), len(places)), "float32"))
    return draws.reshape(len(keys), *shape)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def fingerprint(arrays: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(arrays):
        is_key = jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        array = np.ascontiguousarray(jax.random.key_data(leaf) if is_key else leaf)
        digest.update(str(array.shape).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]
