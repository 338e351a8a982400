"""A few features, or a few pixels."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from jaxrobust.core.rows import is_traced
from jaxrobust.core.shapes import Array, Box, Numbers, Scalar
from jaxrobust.errors import InputError, check_choice
from jaxrobust.threats.sparse import MOST_CHANNELS, Channels, SparseThreat


class L0(SparseThreat):
    """At most k features change, each to any value in the box.

    Args:
        k: A whole number, or one for each example. It is the threat's `eps`, and `k * mask` lets
            only the masked features change. `SigmaZero` needs none.
        bounds: `(lower, upper)`, which must be finite.
        pixels: Count pixels, each with all of its channels.
        channels: With `pixels`, where the channels are, if "auto" cannot tell: "first" or "last".

    Examples:
        >>> import jax.numpy as jnp, jaxrobust as jrb
        >>> print(jrb.L0(1).project(jnp.array([[0.25, 2.0, 0.5]]), jnp.zeros((1, 3))))
        [[0. 1. 0.]]
    """

    name = "l0"

    def __init__(
        self,
        k: Numbers = math.inf,
        bounds: Box | None = (0.0, 1.0),
        *,
        pixels: bool = False,
        channels: Channels = "auto",
    ) -> None:
        check_choice("pixels", pixels, (True, False))
        if channels in ("first", "last") and not pixels:
            raise InputError("L0 counts features, so channels has no use without pixels=True")
        super().__init__(k, bounds, channels=channels if pixels else "none")
        if not is_traced(self.eps) and (parts := self.eps[self.eps != np.floor(self.eps)]).size:
            raise InputError(f"L0 counts what may change, so k is a whole number, got {parts[0]:g}")

    def __repr__(self) -> str:
        pixels = "" if self.channels == "none" else f", pixels=True, channels={self.channels!r}"
        return f"{type(self).__name__}({self.eps!s}, ({self.lower!s}, {self.upper!s}){pixels})"

    def channel_axis(self, shape: tuple[int, ...]) -> int | None:
        # These may be grey images, or signals with a few channels.
        has_short_axis = any(1 < size <= MOST_CHANNELS for size in shape[1:])
        if self.channels == "auto" and len(shape) == 3 and has_short_axis:
            raise self._unknown_channels(shape)
        return super().channel_axis(shape)

    def choose(self, scores: Float[Array, " *places"], eps: Scalar) -> Bool[Array, " *places"]:
        k = jnp.int32(jnp.clip(eps, 0, scores.size))
        return largest(scores.ravel(), k).reshape(scores.shape)

    def measure(self, changed: Bool[Array, " *places"]) -> Scalar:
        return changed.sum()

    def size_in_words(self, eps: float) -> str:
        return f"{np.floor(eps):.0f}"

    def in_words(self, size: str) -> str:
        unit = "feature" if self.channels == "none" else "pixel"
        if size.isdecimal():
            return f"change to at most {size} {unit}{'s' * (size != '1')}"
        return f"change to a number of {unit}s up to {size}"


def largest(scores: Array, k: Array) -> Array:
    """A mask of the k largest, the first among ties. It needs no sort, and k may be traced."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    # As unsigned integers these are in the order of the floats.
    ranks = lax.bitcast_convert_type(bits ^ ((bits >> 31) | jnp.int32(-(2**31))), jnp.uint32)

    def try_next_bit(index: Array, level: Array) -> Array:
        higher = level | (jnp.uint32(2**31) >> jnp.uint32(index))
        return jnp.where((ranks >= higher).sum() >= k, higher, level)

    level = lax.fori_loop(0, 32, try_next_bit, jnp.uint32(0))
    above, tied = ranks > level, ranks == level
    return above | (tied & (jnp.cumsum(tied) <= k - above.sum()))
