"""Threat models: where an attacker may move an input.

Each is a norm ball round the input, cut by a box. The public methods take batches; the geometry
underneath is written for one flat example and vmapped.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxrobust import geometry
from jaxrobust.arrays import broadcasts, flat_rows, inner, is_traced, per_row
from jaxrobust.errors import InputError


class Units(NamedTuple):
    """A change of units round `x` that turns an eps for each feature into one for each example."""

    x: Array
    weights: Array | None = None
    """Each feature's eps over its example's largest. With None nothing changes."""
    lower: Any = None
    upper: Any = None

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
        return jnp.clip(_move(x, fixed, jnp.abs(fixed)), *limits) + (change - fixed)


class Threat(ABC):
    """Perturbations of norm at most `eps` that stay within `bounds`.

    `eps` and each of `bounds`, which is `(lower, upper)`, may be any array that broadcasts to the
    inputs; `eps` may also be a vector with a value for each example. With an eps for each feature,
    the norm of change / eps is at most 1, and an eps of 0 freezes its feature. A bound of None
    leaves that side open, and `bounds=None` removes the box.
    """

    order: ClassVar[float]
    dual_order: ClassVar[float]

    def __init__(self, eps: Any = math.inf, bounds: Any = (0.0, 1.0)) -> None:
        if bounds is None:
            bounds = (None, None)
        if not hasattr(bounds, "__len__") or len(bounds) != 2:
            raise InputError("bounds must be a pair (lower, upper), or None")
        self.eps = _leaf("eps", eps)
        self.lower = _leaf("bounds", -math.inf if bounds[0] is None else bounds[0])
        self.upper = _leaf("bounds", math.inf if bounds[1] is None else bounds[1])
        if not is_traced(self.eps) and not np.all(self.eps >= 0):
            raise InputError(f"eps must be zero or positive, got {np.min(self.eps):g}")
        if not broadcasts(self.lower.shape, self.upper.shape):
            raise InputError(f"bounds have shapes {self.lower.shape} and {self.upper.shape}")
        if not is_traced(self.bounds) and not np.all(self.lower <= self.upper):
            raise InputError("bounds must have lower <= upper, and no NaN")

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(
            cls, lambda t: ((t.eps, t.lower, t.upper), None), lambda _, leaves: cls._of(*leaves)
        )

    @classmethod
    def _of(cls, eps: Any, lower: Any, upper: Any) -> Self:
        threat = object.__new__(cls)
        threat.eps, threat.lower, threat.upper = eps, lower, upper
        return threat

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.eps!s}, bounds=({self.lower!s}, {self.upper!s}))"

    @property
    def bounds(self) -> tuple[Any, Any]:
        return self.lower, self.upper

    def with_eps(self, eps: Any) -> Self:
        """The same norm and box with another radius."""
        return type(self)(eps, self.bounds)

    def aligned(self, shape: tuple[int, ...]) -> Self:
        """For inputs of `shape`: eps as a scalar, a vector by example, or else of their rank."""
        eps, lower, upper = (
            a.reshape((1,) * (len(shape) - a.ndim) + a.shape) if a.ndim else a
            for a in (self.eps, *self.bounds)
        )
        if self.eps.size == 1:
            eps = self.eps.reshape(())
        elif self.eps.shape == (shape[0], *[1] * (self.eps.ndim - 1)):
            eps = self.eps.reshape(-1)
        return self._of(eps, lower, upper)

    def take(self, rows: np.ndarray, shape: tuple[int, ...]) -> Self:
        """For some rows of inputs of `shape`. Every array gets those rows, so it can be split."""
        eps, *box = jax.tree.leaves(self.aligned(shape))
        arrays = [np.atleast_1d(eps), *(b if b.ndim else b.reshape([1] * len(shape)) for b in box)]
        return self._of(*(a[rows if len(a) > 1 else np.zeros_like(rows)] for a in arrays))

    def varies_by_example(self, shape: tuple[int, ...]) -> bool:
        return any(a.ndim and len(a) > 1 for a in jax.tree.leaves(self.aligned(shape)))

    def limits(self, x: Any) -> Array:
        """How far eps lets each feature move alone, in a shape that broadcasts to `x`."""
        eps = self.aligned(x.shape).eps
        return eps if eps.ndim > 1 else per_row(eps, x)

    def radius(self, x: Any) -> Array:
        """Each example's largest eps."""
        return jnp.broadcast_to(flat_rows(self.limits(x)).max(axis=1), len(x))

    def evened(self, x: Array) -> tuple[Self, Units]:
        """The same set in units in which all of an example's features have its largest eps."""
        threat = self.aligned(x.shape)
        if threat.eps.ndim <= 1:
            return threat, Units(x)
        eps = threat.eps
        ends = (threat.clip(_move(x, sign, eps)) for sign in (-1.0, 1.0))
        units = Units(x, threat._weights(x), *ends)
        return self._of(threat.radius(x), *map(units.even, threat.bounds)), units

    def clip(self, x: Array) -> Array:
        return jnp.clip(x, self.lower, self.upper)

    def norm(self, delta: Array) -> Array:
        """The length of each row. A feature with half the largest eps counts twice."""
        delta = jnp.asarray(delta)
        if self.aligned(delta.shape).eps.ndim > 1:
            delta = jnp.where(delta == 0, 0.0, delta / self._weights(delta))
        return jax.vmap(self._norm)(flat_rows(delta))

    def project(self, x_adv: Array, x: Array) -> Array:
        """The feasible point nearest to `x_adv` in Euclidean distance, in `evened` units."""
        ball, units = self.evened(x)
        return units.actual(ball._project(units.even(x_adv), x))

    def extreme(self, gradient: Array, x: Array) -> Array:
        """The feasible point with the largest inner product with `gradient`."""
        ball, units = self.evened(x)
        gradient = gradient if units.weights is None else gradient * units.weights
        return units.actual(ball.clip(_move(x, gradient, ball._solve(ball._spend, gradient, x))))

    def shortest_step(self, x: Array, gradient: Array, change: Array) -> Array:
        """The shortest step in the box that alters a linear function by `change`; eps is ignored.

        Where the box allows no such step, the one that comes closest.
        """
        peak = jnp.maximum(flat_rows(jnp.abs(gradient)).max(axis=1), 1e-30)
        direction = gradient * per_row(jnp.sign(change) / peak, x)
        gain, room = flat_rows(jnp.abs(direction)), flat_rows(self.room(x, direction))
        sizes = jax.vmap(self._attain)(gain, room, jnp.abs(change) / peak)
        return jnp.sign(direction) * sizes.reshape(x.shape)

    def sample(self, keys: Array, x: Array) -> Array:
        """A uniform draw from each example's ball, projected into the box. One key per row."""
        size = math.prod(x.shape[1:])
        unit = jax.vmap(lambda key: self._sample_unit_ball(key, size))(keys).reshape(x.shape)
        return self.project(x + self.limits(x) * unit, x)

    def unit(self, direction: Array) -> Array:
        """Scale each row to length 1; a zero row stays zero."""
        direction = jax.vmap(geometry.unit_peak)(direction)
        return direction / per_row(jnp.maximum(self.norm(direction), 1.0), direction)

    @abstractmethod
    def ascend(self, x_adv: Array, x: Array, gradient: Array, length: Array) -> Array:
        """Take a steepest-ascent step of the given length from `x_adv`, staying feasible."""

    def room(self, x: Array, direction: Array) -> Array:
        """How far the box lets each feature move along the sign of `direction`."""
        return jnp.maximum(jnp.where(direction > 0, self.upper - x, x - self.lower), 0.0)

    def reach(self, x: Array) -> Array:
        """The distance to the farthest corner of the box; huge but finite without one."""
        return self.norm(jnp.minimum(jnp.maximum(self.upper - x, x - self.lower), 1e15))

    def slope(self, gradient: Array, x: Array) -> Array:
        """The most that a linear function gains per unit of distance, moving within the box."""
        movable = flat_rows(jnp.where(self.room(x, gradient) > 0, gradient, 0.0))
        if self.dual_order == 2:
            return jax.vmap(geometry.l2_norm)(movable)
        return jnp.linalg.norm(movable, self.dual_order, axis=1)

    def worst_drop(self, gradient: Array, x: Array) -> Array:
        """At least as much as a linear function can fall from one example `x`.

        It is a sum of terms that are never negative, so rounding changes it by a known share.
        """
        up, down = (self.room(x, jnp.float32(sign)) for sign in (1, -1))
        eps = self.limits(x)
        drop = inner(jnp.maximum(gradient, 0), jnp.minimum(down, eps))
        drop += inner(jnp.maximum(-gradient, 0), jnp.minimum(up, eps))
        if self.order == math.inf:
            return drop
        movable = jnp.where(jnp.where(gradient > 0, down, up) > 0, gradient * eps, 0.0).ravel()
        # The floor is more than all the squares that can underflow.
        return jnp.minimum(drop, optax.safe_norm(movable, 0.0, ord=self.dual_order) + 1e-14)

    def _weights(self, x: Array) -> Array:
        eps, radius = self.limits(x), per_row(self.radius(x), x)
        return jnp.where(eps == radius, 1.0, eps / radius)

    def _project(self, x_adv: Array, x: Array) -> Array:
        delta = x_adv - x
        sizes = self._solve(self._shrink, delta, x)
        return self.clip(jnp.where(sizes == jnp.abs(delta), x_adv, _move(x, delta, sizes)))

    def _solve(self, solver: Callable[..., Array], direction: Array, x: Array) -> Array:
        wish, room = flat_rows(jnp.abs(direction)), flat_rows(self.room(x, direction))
        return jax.vmap(solver)(wish, room, jnp.broadcast_to(self.eps, len(x))).reshape(x.shape)

    @abstractmethod
    def _norm(self, v: Array) -> Array: ...

    @abstractmethod
    def _shrink(self, wish: Array, room: Array, eps: Array) -> Array: ...

    @abstractmethod
    def _spend(self, gain: Array, room: Array, eps: Array) -> Array: ...

    @abstractmethod
    def _attain(self, gain: Array, room: Array, wanted: Array) -> Array: ...

    @abstractmethod
    def _sample_unit_ball(self, key: Array, size: int) -> Array: ...


class Linf(Threat):
    """Every feature may change by at most eps."""

    order, dual_order = math.inf, 1.0

    def _project(self, x_adv: Array, x: Array) -> Array:
        # Both limits are constant through an attack, so its loop is left with one clip.
        eps = per_row(self.eps, x)
        return jnp.clip(x_adv, self.clip(_move(x, -1.0, eps)), self.clip(_move(x, 1.0, eps)))

    def ascend(self, x_adv: Array, x: Array, gradient: Array, length: Array) -> Array:
        return self.project(x_adv + per_row(length, x) * jnp.sign(gradient), x)

    def _norm(self, v: Array) -> Array:
        return jnp.max(jnp.abs(v))

    def _shrink(self, wish: Array, room: Array, eps: Array) -> Array:
        return jnp.minimum(wish, jnp.minimum(room, eps))

    def _spend(self, gain: Array, room: Array, eps: Array) -> Array:
        return jnp.minimum(room, eps)

    def _attain(self, gain: Array, room: Array, wanted: Array) -> Array:
        return geometry.scale_to_gain(gain, jnp.sign(gain), room, wanted)

    def _sample_unit_ball(self, key: Array, size: int) -> Array:
        return jax.random.uniform(key, (size,), jnp.float32, -1.0, 1.0)


class L2(Threat):
    """The Euclidean length of the change is at most eps."""

    order, dual_order = 2.0, 2.0

    def ascend(self, x_adv: Array, x: Array, gradient: Array, length: Array) -> Array:
        direction = self.unit(gradient)
        # Features pressed against the box cannot move, so the others make up the length.
        movable = self.slope(direction, x_adv)
        return self.project(x_adv + per_row(length / jnp.maximum(movable, 1e-6), x) * direction, x)

    def _norm(self, v: Array) -> Array:
        return geometry.l2_norm(v)

    def _shrink(self, wish: Array, room: Array, eps: Array) -> Array:
        return geometry.scale_into_l2(wish, room, eps, limit=1.0)

    def _spend(self, gain: Array, room: Array, eps: Array) -> Array:
        return geometry.scale_into_l2(geometry.unit_peak(gain), room, eps)

    def _attain(self, gain: Array, room: Array, wanted: Array) -> Array:
        return geometry.scale_to_gain(gain, gain, room, wanted)

    def _sample_unit_ball(self, key: Array, size: int) -> Array:
        # Dropping two coordinates of a uniform point on a sphere leaves one uniform in the ball.
        draw = jax.random.normal(key, (size + 2,), jnp.float32)
        return draw[:size] / jnp.linalg.norm(draw)


class L1(Threat):
    """The absolute changes sum to at most eps."""

    order, dual_order = 1.0, math.inf

    def ascend(self, x_adv: Array, x: Array, gradient: Array, length: Array) -> Array:
        # The textbook step moves one feature and the projection then thins all the others.
        # Heading for the best vertex of the feasible set (a Frank-Wolfe step) wastes nothing.
        heading = self.extreme(gradient, x) - x_adv
        distance = self.norm(heading)
        share = jnp.where(distance > length, length / distance, 1.0)
        return self.clip(x_adv + per_row(share, x) * heading)

    def _norm(self, v: Array) -> Array:
        return jnp.sum(jnp.abs(v))

    def _shrink(self, wish: Array, room: Array, eps: Array) -> Array:
        return geometry.shrink_into_l1(wish, room, eps)

    def _spend(self, gain: Array, room: Array, eps: Array) -> Array:
        return geometry.spend_l1(gain, room, eps)

    def _attain(self, gain: Array, room: Array, wanted: Array) -> Array:
        return geometry.fill_to_gain(gain, room, wanted)

    def _sample_unit_ball(self, key: Array, size: int) -> Array:
        draw = jax.random.laplace(key, (size + 1,), jnp.float32)
        return draw[:size] / jnp.sum(jnp.abs(draw))


NORMS: dict[str, type[Threat]] = {"linf": Linf, "l2": L2, "l1": L1}


def _leaf(name: str, value: Any) -> Any:
    """Always float32, so that 0.1, np.float32(0.1) and 1 share one trace."""
    if is_traced(value):
        return jnp.asarray(value, jnp.float32)
    try:
        return np.array(value, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numeric, got {value!r}") from None


def _move(x: Array, direction: Array | float, sizes: Array) -> Array:
    """x + sign(direction) * sizes, rounded towards x so that rounding never leaves the ball."""
    moved = x + jnp.sign(direction) * sizes
    return jnp.where(jnp.abs(moved - x) > sizes, jnp.nextafter(moved, x), moved)
