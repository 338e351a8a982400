"""Moving an input by no more than was allowed, in its own units or in evened ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Units:
    """A change of units round `x` that turns an eps for each feature into one for each example."""

    x: Array
    weights: Array | None = None
    """Each feature's eps over its example's largest. With None nothing changes."""
    lower: Any = None
    upper: Any = None

    @property
    def changes_nothing(self) -> bool:
        return self.weights is None

    def even(self, point: Array) -> Array:
        if self.weights is None:
            return point
        return self.x + jnp.where(self.weights > 0, (point - self.x) / self.weights, 0.0)

    def actual(self, point: Array) -> Array:
        """The reverse of `even`, rounded so that a feasible point stays feasible."""
        if self.weights is None:
            return point
        change = (point - self.x) * self.weights
        x, fixed = jax.lax.stop_gradient((self.x, change))
        limits = jax.lax.stop_gradient((self.lower, self.upper))
        return jnp.clip(move(x, fixed, jnp.abs(fixed)), *limits) + (change - fixed)


@dataclass(frozen=True, kw_only=True)
class Parameters(Units):
    """Searches move a transformation's parameters, from `x`, in place of the features."""

    apply: Callable[[Array], Array]
    values: Callable[[Array], Array]
    """From a search's point to the parameters in their own units."""

    @property
    def changes_nothing(self) -> bool:
        return False

    def actual(self, point: Array) -> Array:
        return self.apply(point)


def move(x: Array, direction: Array | float, sizes: Array) -> Array:
    """x + sign(direction) * sizes, rounded towards x so that rounding never leaves the ball."""
    moved = x + jnp.sign(direction) * sizes
    return jnp.where(jnp.abs(moved - x) > sizes, jnp.nextafter(moved, x), moved)
