"""Threats under which a few places change freely within the box, and the rest not at all."""

from abc import abstractmethod
from typing import Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from jaxrobust.core.rows import flat_rows, is_traced, per_row
from jaxrobust.core.shapes import Array, Box, Inputs, Keys, Lengths, Numbers, PerExample, Scalar
from jaxrobust.errors import InputError, check_choice
from jaxrobust.threats.base import Threat
from jaxrobust.threats.units import Units

Channels = Literal["auto", "first", "last", "none"]

MOST_CHANNELS, _USUAL_CHANNELS = 4, (1, 3)
# `choose` may compare rounded sums, and so miss the best by this share for each of their terms.
_ROUNDING = 2.0**-22


class SparseThreat(Threat):
    """The base of `L0` and `Patch`. A subclass says which sets of places may change.

    It defines `choose` and `measure`, each for one example. Projection, `SparsePGD`, `audit`,
    training and certificates all follow from those two.

    Args:
        eps: The largest `measure` of a change. In an array, a 0 freezes its feature.
        bounds: `(lower, upper)`. Both must be finite, since nothing else limits a change.
        channels: Where the channels are, all of which change together: "first", "last" or "none".
            With "auto" they are found from the model and the inputs' shape.
    """

    name = "sparse"
    is_sparse = True

    def __init__(
        self, eps: Numbers, bounds: Box | None = (0.0, 1.0), *, channels: Channels = "auto"
    ) -> None:
        super().__init__(eps, bounds)
        check_choice("channels", channels, get_args(Channels))
        self.channels = channels
        if not is_traced(self.bounds) and not all(np.isfinite(b).all() for b in self.bounds):
            raise InputError(
                f"{type(self).__name__} needs finite bounds, since a feature that changes may take "
                "any value between them"
            )

    @abstractmethod
    def choose(self, scores: Float[Array, " *places"], eps: Scalar) -> Bool[Array, " *places"]:
        """The allowed set of places with the largest sum of scores. Certificates rest on this."""

    @abstractmethod
    def measure(self, changed: Bool[Array, " *places"]) -> Scalar:
        """The least eps that allows these places to change."""

    def chosen(self, scores: Float[Array, " batch *places"], x: Inputs) -> Bool[Array, "batch ..."]:
        """`choose` for each example, as a mask that broadcasts to `x`."""
        return self.by_feature(jax.vmap(self.choose)(scores, self.radius(x)), x)

    def by_place(self, values: Inputs) -> Float[Array, " batch *places"]:
        """Summed over the channels."""
        axis = self.channel_axis(values.shape)
        return values if axis is None else values.sum(axis)

    def by_feature(
        self, values: Shaped[Array, " batch *places"], x: Inputs
    ) -> Shaped[Array, "batch ..."]:
        """Values for each place, in a shape that broadcasts to `x`."""
        axis = self.channel_axis(x.shape)
        return values if axis is None else jnp.expand_dims(values, axis)

    def channel_axis(self, shape: tuple[int, ...]) -> int | None:
        """For inputs of that shape; None if each feature is a place of its own."""
        if self.channels != "auto":
            return {"first": 1, "last": -1, "none": None}[self.channels]
        if len(shape) < 4:
            return None
        may_be_first, may_be_last = (shape[axis] <= MOST_CHANNELS for axis in (1, -1))
        looks_first = shape[1] in _USUAL_CHANNELS and shape[-1] not in _USUAL_CHANNELS
        if not (may_be_first or may_be_last) or (may_be_last and looks_first):
            raise self._unknown_channels(shape)
        return -1 if may_be_last else 1

    def fitted(self, shape: tuple[int, ...], *, channels_first: bool) -> Self:
        is_first = channels_first and self.channels == "auto" and len(shape) > 3
        threat = self._with(channels="first") if is_first else self
        if threat.channel_axis(shape) is not None and len(shape) < 3:
            raise InputError(f"inputs of shape {shape} have no channels")
        if not is_traced(self.eps) and (eps := self.aligned(shape).eps).ndim > 1:
            rows = eps.reshape(len(eps), -1)
            if ((rows > 0) & (rows < rows.max(axis=1, keepdims=True))).any():
                raise InputError(
                    f"{type(self).__name__} takes one eps for each example, with 0 for any "
                    "features that are frozen"
                )
        return threat

    def norm(self, delta: Inputs) -> PerExample:
        changed = self.by_place(jnp.float32(jnp.asarray(delta) != 0)) > 0
        return jnp.float32(jax.vmap(self.measure)(changed))

    def project(self, x_adv: Inputs, x: Inputs) -> Inputs:
        inside = jnp.clip(x_adv, *self._box(x))
        nearer_by = (inside - x) * ((x_adv - x) + (x_adv - inside))
        return jnp.where(self.chosen(self.by_place(nearer_by), x), inside, x)

    def ascend(self, x_adv: Inputs, x: Inputs, gradient: Inputs, length: Lengths) -> Inputs:
        """A step of eps goes to `extreme`. A shorter one favours the places that have changed."""
        (lower, upper), tiny = self._box(x), 1e-30
        share = per_row(length / jnp.maximum(self.radius(x), tiny), x)
        content = jnp.clip(x_adv + share * (upper - lower) * jnp.sign(gradient), lower, upper)
        gains = _by_peak(self.by_place(_by_peak(gradient) * (content - x)))
        held = _by_peak(self.by_place(jnp.abs(x_adv - x) / jnp.maximum(upper - lower, tiny)))
        scores = gains + per_row(jnp.maximum(1 - share, 0), gains) * held
        return jnp.where(self.chosen(scores, x), content, x)

    def sample(self, keys: Keys, x: Inputs) -> Inputs:
        """Random places, each at a random corner of the box."""
        noise, (lower, upper) = self.noise(keys, x), self._box(x)
        scores = self.by_place(jnp.abs(noise) * (upper > lower))
        return jnp.where(self.chosen(scores, x), jnp.where(noise > 0, upper, lower), x)

    def extreme(self, gradient: Inputs, x: Inputs) -> Inputs:
        lower, upper = self._box(x)
        corner = jnp.where(gradient > 0, upper, jnp.where(gradient < 0, lower, x))
        return jnp.where(self.chosen(self.by_place(gradient * (corner - x)), x), corner, x)

    def inner_box(self, x: Inputs) -> tuple[Inputs, Inputs]:
        """Bounds cannot tell the allowed points from their means, and those spread over all."""
        lower, upper = self._box(x)
        share = self._most(jnp.float32(upper > lower), x) / x[0].size
        share = per_row(jnp.minimum(share, 1), x)
        return x + share * (lower - x), x + share * (upper - x)

    def limits(self, x: Inputs) -> Float[Array, "#batch *#features"]:
        return jnp.where(self.eps_for(x) > 0, jnp.float32(jnp.inf), 0)

    def worst_drop(self, gradient: Inputs, x: Inputs) -> Scalar:
        lower, upper = self._box(x)
        drops = jnp.abs(gradient) * jnp.where(gradient > 0, x - lower, upper - x)
        return self._most(drops, x)[0]

    def ball_drop(self, gradient: Float[Array, "#batch *features"], x: Inputs) -> Lengths:
        """The box is all that limits a change, so each feature may go its longer way in it."""
        return self._most(jnp.abs(gradient) * self._longest(x), x)

    def l1_radius(self, x: Inputs) -> Scalar | None:
        return self._most(self._longest(x), x)[0] * (1 + _ROUNDING * x.size)

    def l2_radius(self, x: Inputs) -> Scalar | None:
        # Squares may underflow or overflow, where shares of the longest move are safe.
        longest = self._longest(x)
        peak = jnp.maximum(longest.max(), 1e-30)
        squares = self._most(jnp.maximum(longest / peak, 1e-10) ** 2, x)[0]
        return peak * jnp.sqrt(squares * (1 + _ROUNDING * x.size))

    def evened(self, x: Inputs) -> tuple[Self, Units]:
        threat = self.aligned(x.shape)
        if threat.eps.ndim > 1:
            lower, upper = threat._box(x)
            threat = threat._with(eps=threat.radius(x), lower=lower, upper=upper)
        return threat, Units(x)

    def _unknown_channels(self, shape: tuple[int, ...]) -> InputError:
        return InputError(
            f"cannot tell where inputs of shape {shape} have their channels: give "
            f'{type(self).__name__} channels="first", "last" or "none"'
        )

    def _box(self, x: Array) -> tuple[Array, Array]:
        """Closed round the features that are frozen."""
        can_move = self.eps_for(x) > 0
        return jnp.where(can_move, self.lower, x), jnp.where(can_move, self.upper, x)

    def _longest(self, x: Array) -> Array:
        lower, upper = self._box(x)
        return jnp.maximum(x - lower, upper - x)

    def _most(self, sizes: Array, x: Array) -> Array:
        """The largest sum of these over an allowed set of places. None may be negative."""
        scores = jax.lax.stop_gradient(self.by_place(sizes))
        total = flat_rows(sizes * self.chosen(scores, x)).sum(axis=1)
        return total * (1 + _ROUNDING * x[0].size)


def _by_peak(values: Array) -> Array:
    return values / per_row(jnp.maximum(flat_rows(jnp.abs(values)).max(axis=1), 1e-30), values)
