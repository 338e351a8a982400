"""Exact solvers over a norm ball and a box together, for one flat example.

Signs separate, so each solver works on magnitudes: `wish` is the size asked of each coordinate,
and `room` is how far the box lets it move that way.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_LARGEST = float(jnp.finfo(jnp.float32).max)


def unit_peak(v: Array) -> Array:
    """Scale to a largest magnitude of 1, so that squares neither underflow nor overflow."""
    peak = jnp.max(jnp.abs(v))
    return v / jnp.where(peak > 0, peak, 1.0)


def l2_norm(v: Array) -> Array:
    return jnp.max(jnp.abs(v)) * jnp.sqrt(jnp.sum(unit_peak(v) ** 2))


class _Root(NamedTuple):
    t: Array
    is_rising: Array


def _newton(estimate: Callable[[Array], Array], limit: float) -> Array:
    """Follow `estimate` up from 0, until it stops rising or reaches `limit`."""

    def step(state: _Root) -> _Root:
        t = jnp.clip(estimate(state.t), state.t, limit)
        return _Root(t, (t > state.t) & (t < limit))

    return lax.while_loop(lambda s: s.is_rising, step, _Root(jnp.float32(0), jnp.bool_(True))).t


def scale_into_l2(wish: Array, room: Array, eps: Array, limit: float = _LARGEST) -> Array:
    """min(t * wish, room) for the largest t <= limit that keeps its L2 norm within eps.

    With limit 1 this is the projection; with none it maximises the inner product with `wish`.
    The squared norm is concave and piecewise linear in t^2, so Newton's method stays feasible
    and ends at the exact root, in a few passes and with no sort.
    """

    def estimate(t: Array) -> Array:
        full = t * wish >= room
        left = jnp.sqrt(jnp.maximum(eps**2 - jnp.sum(jnp.where(full, room, 0.0) ** 2), 0.0))
        free = l2_norm(jnp.where(full, 0.0, wish))
        return jnp.where(free > 0, left / free, limit)

    return jnp.minimum(_newton(estimate, limit) * wish, room)


def shrink_into_l1(wish: Array, room: Array, eps: Array) -> Array:
    """The Euclidean projection: a soft threshold, capped by the box."""
    return _fit_budget(lambda level: jnp.clip(wish - level, 0.0, room), jnp.max(wish), eps)


def spend_l1(gain: Array, room: Array, eps: Array) -> Array:
    """Maximise the inner product with `gain`: fill the best coordinates until eps is spent."""
    room = jnp.minimum(room, eps)
    return _fit_budget(lambda level: jnp.where(gain > level, room, 0.0), jnp.max(gain), eps)


def _fit_budget(sizes: Callable[[Array], Array], top: Array, eps: Array) -> Array:
    """Find the level in [0, top] at which the decreasing `sizes(level)` sum to eps."""

    def sizes_at(bits: Array) -> Array:
        return sizes(lax.bitcast_convert_type(bits, jnp.float32))

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = low + (high - low) // 2
        over = jnp.sum(sizes_at(middle)) > eps
        return jnp.where(over, middle, low), jnp.where(over, high, middle)

    # Positive floats order like their bits, so 31 halvings end on two neighbouring floats.
    ends = jnp.int32(0), lax.bitcast_convert_type(top, jnp.int32)
    more, fewer = map(sizes_at, lax.fori_loop(0, 31, halve, ends))
    # Coordinates tied at the level share what is left.
    share = (eps - jnp.sum(fewer)) / jnp.sum(more - fewer)
    return jnp.where(jnp.sum(more) <= eps, more, fewer + jnp.clip(share, 0, 1) * (more - fewer))


def scale_to_gain(gain: Array, shape: Array, room: Array, wanted: Array) -> Array:
    """min(t * shape, room) for the least t that gains `wanted`, or all the room if none does.

    That is the shortest such step in L-infinity for a flat `shape`, and in L2 for `gain` itself.
    The gain is concave in t, so Newton's method ends at the exact root.
    """

    def estimate(t: Array) -> Array:
        full = t * shape >= room
        left = wanted - jnp.sum(gain * jnp.where(full, room, 0.0))
        rate = jnp.sum(jnp.where(full, 0.0, gain * shape))
        return jnp.where(rate > 0, left / rate, t)

    return jnp.minimum(_newton(estimate, _LARGEST) * shape, room)


def fill_to_gain(gain: Array, room: Array, wanted: Array) -> Array:
    """The shortest step in L1 that gains `wanted`: fill the best coordinates first."""
    useful = gain > 0
    gained = spend_l1(gain, jnp.where(useful, gain * room, 0.0), wanted)
    return jnp.where(useful, gained / gain, 0.0)
