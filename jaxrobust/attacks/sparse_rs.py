"""Sparse-RS (Croce et al., arXiv:2006.12834)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.attacks.square import Square
from jaxrobust.core.rows import fold_keys
from jaxrobust.core.shapes import Inputs, Keys, Scalar
from jaxrobust.threats import L0, Patch, Threat

# One step in this many moves a patch, and the others repaint a part of it.
_MOVE_EVERY = 4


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
        keys = fold_keys(keys, index)
        point = lax.cond(
            index == 0,
            lambda: threat.sample(keys, x),
            lambda: redraw(threat, x, current, keys, index, self._share(index)),
        )
        return threat.project(point, x)


def _uniform(keys: Array, stream: int, shape: tuple[int, ...]) -> Array:
    return jax.vmap(lambda key: jax.random.uniform(key, shape, jnp.float32))(
        fold_keys(keys, stream)
    )


def _swap(threat: L0, x: Array, current: Array, keys: Array, _: Array, share: Array) -> Array:
    changed = threat.by_place(jnp.abs(current - x)) > 0
    can_move = threat.by_place(jnp.broadcast_to(threat.upper - threat.lower, x.shape)) > 0
    draws, k = _uniform(keys, 0, changed.shape[1:]), threat.radius(x)
    count = jnp.minimum(k, threat.norm(current - x))
    fewer = threat.with_eps(jnp.maximum(count - jnp.maximum(jnp.round(share * count), 1), 0))
    kept = fewer.chosen(changed + draws, x)
    chosen = threat.chosen(threat.by_place(kept * jnp.ones_like(x)) * 2 + draws * can_move, x)
    # The farther end of the box is the likelier, since the nearer may be no change at all.
    is_up = _uniform(keys, 1, x.shape[1:]) * (threat.upper - threat.lower) > x - threat.lower
    return jnp.where(
        kept, current, jnp.where(chosen, jnp.where(is_up, threat.upper, threat.lower), x)
    )


def _move_or_repaint(
    threat: Patch, x: Array, current: Array, keys: Array, index: Array, share: Array
) -> Array:
    changed, eps = jnp.float32(threat.by_place(jnp.abs(current - x)) > 0), threat.radius(x)
    places, draws = changed.shape[1:], _uniform(keys, 0, (2, 2))
    plane, axes = jnp.array((1, *places)[-2:]), threat.plane_axes(x.shape)
    corner = jax.vmap(threat.best_corner)(changed, eps)
    sides = jax.vmap(lambda one: threat.sides(places, one))(eps)

    def window(corner: Array, sides: Array) -> Array:
        return threat.by_feature(jax.vmap(lambda *a: threat.window(places, *a))(corner, sides), x)

    def move() -> Array:
        # As often near as far, on a log scale.
        reach = jnp.float32(plane) ** draws[:, 1, :1]
        wanted = corner + jnp.int32(jnp.round((2 * draws[:, 0] - 1) * reach))
        goal = jnp.clip(wanted, 0, plane - sides)
        shifted = jax.vmap(lambda one, by: jnp.roll(one, by[-len(axes) :], axes))
        return jnp.where(window(goal, sides), shifted(current, goal - corner), x)

    def repaint() -> Array:
        part = jnp.maximum(jnp.int32(jnp.round(jnp.sqrt(share) * sides)), 1)
        inside = window(corner + jnp.int32(draws[:, 0] * (sides - part + 1)), part)
        one_pixel = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape[1:]))
        colours = _uniform(keys, 1, one_pixel) < 0.5
        return jnp.where(inside, jnp.where(colours, threat.upper, threat.lower), current)

    return lax.cond(index % _MOVE_EVERY == 0, move, repaint)
