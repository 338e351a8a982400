"""Sparse-RS (Croce et al., arXiv:2006.12834)."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.attacks.square import Square
from jaxrobust.core.rows import flat_rows, quick_uniform
from jaxrobust.core.shapes import Inputs, Keys, Scalar
from jaxrobust.threats import L0, Patch, Threat

# One step in this many moves a patch, and the others repaint a part of it.
_MOVE_EVERY = 4
# This share of the moves paints it one colour too, or content that does nothing would stay stuck.
_PLAIN_MOVES = 0.3


@dataclass(frozen=True)
class SparseRS(Square):
    """Random search for `L0` and `Patch`. It reads logits and no gradients.

    Croce et al., arXiv:2006.12834. Under `L0` a step swaps some of the changes for new ones. Under
    `Patch` it repaints a part of the patch, or moves it.

    Args:
        queries: The most model evaluations per example.
        initial_share: The share of the changes, or of the patch, that the first steps draw again.
        rescale: Fit the shrinking of that share to `queries`, if over 1,000, and not to 10,000.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x.sum(axis=1) - 0.5  # Class 1 if the sum is above 0.5.
        >>> x, attack = [[0.1, 0.9], [0.8, 0.9]], jrb.attacks.SparseRS(100)
        >>> jrb.run_attack(model, x, [1, 1], jrb.L0(1), attack).success
        array([ True, False])
    """

    def propose(
        self, threat: Threat, x: Inputs, current: Inputs, keys: Keys, index: Scalar
    ) -> Inputs:
        redraw: Any = threat.variant("SparseRS", l0=_swap, patch=_move_or_repaint)
        current = jnp.where(index == 0, x, current)
        return threat.project(redraw(threat, x, current, keys, index, self._share(index)), x)


def _swap(threat: L0, x: Array, current: Array, keys: Array, index: Array, share: Array) -> Array:
    changed, width = threat.by_place(jnp.abs(current - x)) > 0, threat.upper - threat.lower
    draws = quick_uniform(keys, 2 * index, changed.shape[1:])
    # One at least is dropped. On grey images XLA's `min` is many times slower than `argmin`.
    least = flat_rows(jnp.where(changed, draws, 1)).argmin(axis=1)
    is_least = jax.nn.one_hot(least, draws[0].size, dtype=bool).reshape(draws.shape)
    kept = changed & (draws > share) & ~is_least
    can_move = threat.by_place(jnp.broadcast_to(width, x.shape)) > 0
    chosen = threat.chosen(jnp.where(kept, 2, draws * can_move), x)
    # The farther end of the box is the likelier, since the nearer may be no change at all.
    is_up = quick_uniform(keys, 2 * index + 1, x.shape[1:]) * width > x - threat.lower
    drawn = jnp.where(chosen, jnp.where(is_up, threat.upper, threat.lower), x)
    return jnp.where(threat.by_feature(kept, x), current, drawn)


def _move_or_repaint(
    threat: Patch, x: Array, current: Array, keys: Array, index: Array, share: Array
) -> Array:
    changed, eps = jnp.float32(threat.by_place(jnp.abs(current - x)) > 0), threat.radius(x)
    places, axes = changed.shape[1:], threat.plane_axes(x.shape)
    corner = jax.vmap(threat.best_corner)(changed, eps)
    sides = jax.vmap(partial(threat.sides, places))(eps)
    plane, is_moving = jnp.array((1, *places)[-2:]), index % _MOVE_EVERY == 0
    where, how_far, other = jnp.split(quick_uniform(keys, 2 * index, (4,)), [2, 3], axis=1)

    def window(corner: Array, sides: Array) -> Array:
        return threat.by_feature(jax.vmap(partial(threat.window, places))(corner, sides), x)

    def anywhere_in(room: Array) -> Array:
        return jnp.int32(where * (room + 1))

    # As often near as far, on a log scale.
    shift = jnp.int32(jnp.round((2 * where - 1) * jnp.float32(plane) ** how_far))
    goal = jnp.clip(corner + is_moving * shift, 0, plane - sides)
    goal = jnp.where(index == 0, anywhere_in(plane - sides), goal)
    roll = jax.vmap(lambda one, by: jnp.roll(one, by[-len(axes) :], axes))
    moved = jnp.where(window(goal, sides), roll(current, goal - corner), x)

    part = jnp.maximum(jnp.int32(jnp.round(jnp.sqrt(share) * sides)), 1)
    part = jnp.where((index == 0) | (is_moving & (other < _PLAIN_MOVES)), sides, ~is_moving * part)
    one_pixel = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape[1:]))
    is_up = quick_uniform(keys, 2 * index + 1, one_pixel) < 0.5
    colour = jnp.where(is_up, threat.upper, threat.lower)
    return jnp.where(window(goal + anywhere_in(sides - part), part), colour, moved)
