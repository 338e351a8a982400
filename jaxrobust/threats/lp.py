"""The Lp balls, cut by a box.

The public methods take batches. The geometry underneath is for one flat example, and is vmapped.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Float

from jaxrobust.core.rows import flat_rows, per_row
from jaxrobust.core.shapes import Array, Inputs, Keys, Lengths, PerExample, Scalar
from jaxrobust.threats import geometry
from jaxrobust.threats.base import Threat
from jaxrobust.threats.units import Units, move

# More than all the squares in an L2 norm that can underflow.
_LOST_SQUARES = 1e-14


class LpBall(Threat):
    """With an eps for each feature, the norm of change / eps is at most 1."""

    order: ClassVar[float]
    dual_order: ClassVar[float]

    def norm(self, delta: Inputs) -> PerExample:
        """The length of each row. A feature with half the largest eps counts twice."""
        delta = jnp.asarray(delta)
        if self.aligned(delta.shape).eps.ndim > 1:
            delta = jnp.where(delta == 0, 0.0, delta / self._weights(delta))
        return jax.vmap(self._norm)(flat_rows(delta))

    def project(self, x_adv: Inputs, x: Inputs) -> Inputs:
        """The allowed point nearest to `x_adv` in Euclidean distance, in `evened` units."""
        ball, units = self.evened(x)
        return units.actual(ball._project(units.even(x_adv), x))

    def sample(self, keys: Keys, x: Inputs) -> Inputs:
        """A uniform draw from each example's ball, projected into the box."""
        size = math.prod(x.shape[1:])
        unit = jax.vmap(lambda key: self._sample_unit_ball(key, size))(keys).reshape(x.shape)
        return self.project(x + self.eps_for(x) * unit, x)

    def extreme(self, gradient: Inputs, x: Inputs) -> Inputs:
        ball, units = self.evened(x)
        gradient = gradient if units.weights is None else gradient * units.weights
        return units.actual(ball.clip(move(x, gradient, ball._solve(ball._spend, gradient, x))))

    def limits(self, x: Inputs) -> Float[Array, "#batch *#features"]:
        return self.eps_for(x)

    def l2_radius(self, x: Inputs) -> Scalar | None:
        return self.eps_for(x).max() if self.order <= 2 else None

    def l1_radius(self, x: Inputs) -> Scalar | None:
        return self.eps_for(x).max() if self.order <= 1 else None

    def worst_drop(self, gradient: Inputs, x: Inputs) -> Scalar:
        in_box = super().worst_drop(gradient, x)
        if self.is_box:
            return in_box
        # Any part of the gradient may be left to the box. With the best part, the bound is exact.
        eps, room = self.eps_for(x), self.room(x, -gradient)
        gain, room = jax.lax.stop_gradient((jnp.abs(gradient) * eps, room / eps))
        share = self._share_for_ball(gain.ravel(), jnp.nan_to_num(room).ravel().clip(max=1))
        for_ball = gradient * jnp.nan_to_num(share).clip(0, 1).reshape(gain.shape)
        in_both = super().worst_drop(gradient - for_ball, x) + self.ball_drop(for_ball, x)[0]
        return jnp.minimum(in_box, in_both + _LOST_SQUARES)

    def ball_drop(self, gradient: Float[Array, "#batch *features"], x: Inputs) -> Lengths:
        gains = flat_rows(gradient * self.eps_for(x))
        return optax.safe_norm(gains, 0.0, ord=self.dual_order, axis=1)

    def slope(self, gradient: Inputs, x: Inputs) -> PerExample:
        movable = flat_rows(jnp.where(self.room(x, gradient) > 0, gradient, 0.0))
        if self.dual_order == 2:
            return jax.vmap(geometry.l2_norm)(movable)
        return jnp.linalg.norm(movable, self.dual_order, axis=1)

    def shortest_step(self, x: Inputs, gradient: Inputs, change: PerExample) -> Inputs:
        peak = jnp.maximum(flat_rows(jnp.abs(gradient)).max(axis=1), 1e-30)
        direction = gradient * per_row(jnp.sign(change) / peak, x)
        gain, room = flat_rows(jnp.abs(direction)), flat_rows(self.room(x, direction))
        sizes = jax.vmap(self._attain)(gain, room, jnp.abs(change) / peak)
        return jnp.sign(direction) * sizes.reshape(x.shape)

    def evened(self, x: Inputs) -> tuple[Self, Units]:
        threat = self.aligned(x.shape)
        if threat.eps.ndim <= 1:
            return threat, Units(x)
        ends = (threat.clip(move(x, sign, threat.eps)) for sign in (-1.0, 1.0))
        units = Units(x, threat._weights(x), *ends)
        lower, upper = map(units.even, threat.bounds)
        return threat._with(eps=threat.radius(x), lower=lower, upper=upper), units

    def _weights(self, x: Array) -> Array:
        eps, radius = self.eps_for(x), per_row(self.radius(x), x)
        return jnp.where(eps == radius, 1.0, eps / radius)

    def _project(self, x_adv: Array, x: Array) -> Array:
        delta = x_adv - x
        sizes = self._solve(self._shrink, delta, x)
        return self.clip(jnp.where(sizes == jnp.abs(delta), x_adv, move(x, delta, sizes)))

    def _solve(self, solver: Callable[..., Array], direction: Array, x: Array) -> Array:
        wish, room = flat_rows(jnp.abs(direction)), flat_rows(self.room(x, direction))
        return jax.vmap(solver)(wish, room, jnp.broadcast_to(self.eps, len(x))).reshape(x.shape)

    def _share_for_ball(self, gain: Array, room: Array) -> Array:
        """With an eps of 1: the share of each gain that the ball limits, rather than the box."""
        return jnp.float32(room > 0)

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


class Linf(LpBall):
    """Every feature may change by at most eps: `max |x_adv - x| <= eps`.

    Args:
        eps: In the inputs' own units, such as 8 / 255. It may also be an array, with a value for
            each example or each feature. An eps of 0 freezes its feature.
        bounds: `(lower, upper)`, the box that every input stays in, or None for no box.

    Examples:
        >>> import jax.numpy as jnp, jaxrobust as jrb
        >>> x = jnp.array([[0.5, 0.875]])
        >>> print(jrb.Linf(0.25).project(x + 1, x))  # The second feature stops at the box.
        [[0.75 1.  ]]
    """

    name, order, dual_order, is_box = "linf", math.inf, 1.0, True

    def steepest(self, gradient: Inputs) -> Inputs:
        return jnp.sign(gradient)

    def noise(self, keys: Keys, x: Inputs) -> Inputs:
        return 2 * jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:], jnp.float32))(keys) - 1

    def _project(self, x_adv: Array, x: Array) -> Array:
        # Both limits are constant through an attack, so its loop is left with one clip.
        eps = per_row(self.eps, x)
        return jnp.clip(x_adv, self.clip(move(x, -1.0, eps)), self.clip(move(x, 1.0, eps)))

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


class L2(LpBall):
    """The Euclidean length of the change is at most eps: `sqrt(sum (x_adv - x)^2) <= eps`.

    The arguments are those of `Linf`. An eps for each feature gives an ellipsoid's radii.

    Examples:
        >>> import jax.numpy as jnp, jaxrobust as jrb
        >>> print(jrb.L2(0.5).project(jnp.array([[3.0, 4.0]]), jnp.zeros((1, 2))).round(3))
        [[0.3 0.4]]
    """

    name, order, dual_order = "l2", 2.0, 2.0

    def ascend(self, x_adv: Inputs, x: Inputs, gradient: Inputs, length: Lengths) -> Inputs:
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

    def _share_for_ball(self, gain: Array, room: Array) -> Array:
        per_gain = jnp.where(gain > 0, self._spend(gain, room, jnp.float32(1)) / gain, 0.0)
        return per_gain / per_gain.max()

    def _attain(self, gain: Array, room: Array, wanted: Array) -> Array:
        return geometry.scale_to_gain(gain, gain, room, wanted)

    def _sample_unit_ball(self, key: Array, size: int) -> Array:
        # Dropping two coordinates of a uniform point on a sphere leaves one uniform in the ball.
        draw = jax.random.normal(key, (size + 2,), jnp.float32)
        return draw[:size] / jnp.linalg.norm(draw)


class L1(LpBall):
    """The absolute changes sum to at most eps: `sum |x_adv - x| <= eps`.

    The arguments are those of `Linf`. With an eps for each feature, `sum |x_adv - x| / eps <= 1`.

    Examples:
        >>> import jax.numpy as jnp, jaxrobust as jrb
        >>> print(jrb.L1(0.5).project(jnp.array([[0.75, 0.125]]), jnp.zeros((1, 2))).round(3))
        [[0.5 0. ]]
    """

    name, order, dual_order = "l1", 1.0, math.inf

    def ascend(self, x_adv: Inputs, x: Inputs, gradient: Inputs, length: Lengths) -> Inputs:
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

    def _share_for_ball(self, gain: Array, room: Array) -> Array:
        has_room_left = self._spend(gain, room, jnp.float32(1)) < room
        return jnp.where(has_room_left, gain, 0.0).max() / gain

    def _attain(self, gain: Array, room: Array, wanted: Array) -> Array:
        return geometry.fill_to_gain(gain, room, wanted)

    def _sample_unit_ball(self, key: Array, size: int) -> Array:
        draw = jax.random.laplace(key, (size + 1,), jnp.float32)
        return draw[:size] / jnp.sum(jnp.abs(draw))


NORMS: dict[str, type[Threat]] = {ball.name: ball for ball in (Linf, L2, L1)}
