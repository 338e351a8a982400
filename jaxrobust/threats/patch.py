"""One rectangle of an image."""

from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Integer

from jaxrobust.core.shapes import Array, Box, Scalar
from jaxrobust.errors import InputError, check_counts
from jaxrobust.threats.sparse import Channels, SparseThreat

Pair = Integer[Array, " 2"]
"""Down, and across."""


class Patch(SparseThreat):
    """One rectangle, anywhere inside the image, may have any content in the box.

    It lies on the last two axes that are not channels, and covers any others, such as a video's
    frames. A vector is an image of height 1. `eps` is 1, and `with_eps` scales the sides.

    Args:
        size: `(height, width)` in pixels, or one side of a square.
        bounds: `(lower, upper)`, which must be finite.
        channels: Where the channels are, if "auto" cannot tell: "first", "last" or "none".

    Examples:
        >>> import jax.numpy as jnp, jaxrobust as jrb
        >>> print(jrb.Patch((1, 2)).project(jnp.array([[0.25, 0.5, 1.0]]), jnp.zeros((1, 3))))
        [[0.  0.5 1. ]]
    """

    name = "patch"

    def __init__(
        self,
        size: int | Sequence[int],
        bounds: Box | None = (0.0, 1.0),
        *,
        channels: Channels = "auto",
    ) -> None:
        if np.shape(size) not in ((), (2,)):
            raise InputError(f"the size of a patch is (height, width), got {size!r}")
        height, width = np.broadcast_to(size, 2).tolist()
        check_counts(**{"the patch's height": height, "the patch's width": width})
        super().__init__(1, bounds, channels=channels)
        self.size = height, width

    def __repr__(self) -> str:
        name, box = type(self).__name__, f"({self.lower!s}, {self.upper!s})"
        scaled = "" if np.all(self.eps == 1) else f".with_eps({self.eps!s})"
        return f"{name}({self.size}, {box}, channels={self.channels!r}){scaled}"

    def fitted(self, shape: tuple[int, ...], *, channels_first: bool) -> Self:
        threat = super().fitted(shape, channels_first=channels_first)
        height, width = _plane(tuple(shape[1 + axis] for axis in threat.plane_axes(shape)))
        if self.size[0] > height or self.size[1] > width:
            raise InputError(
                f"a patch of {self.size_in_words(1)} does not fit in images of {height}x{width}, "
                f"from inputs of shape {shape}"
            )
        return threat

    def choose(self, scores: Float[Array, " *places"], eps: Scalar) -> Bool[Array, " *places"]:
        return self.window(
            scores.shape, self.best_corner(scores, eps), self.sides(scores.shape, eps)
        )

    def measure(self, changed: Bool[Array, " *places"]) -> Scalar:
        plane = changed.reshape(-1, *_plane(changed.shape)).any(axis=0)
        lines = plane.any(axis=1), plane.any(axis=0)
        spans = [(len(on) - on[::-1].argmax() - on.argmax()) * on.any() for on in lines]
        scales = self._scales(changed.shape)
        return jnp.maximum(*(jnp.asarray(s)[span] for s, span in zip(scales, spans, strict=True)))

    def plane_axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The axes of one example along which the patch moves, for a batch of that shape."""
        axis = self.channel_axis(shape)
        return tuple(a - 1 for a in range(1, len(shape)) if a != (axis or 0) % len(shape))[-2:]

    def sides(self, places: tuple[int, ...], eps: Scalar) -> Pair:
        """The height and width at that eps, for one example's places of that shape."""
        return jnp.stack([(scales[1:] <= eps).sum() for scales in self._scales(places)])

    def best_corner(self, scores: Float[Array, " *places"], eps: Scalar) -> Pair:
        """The top left of the window with the largest sum."""
        shape, sides = _plane(scores.shape), self.sides(scores.shape, eps)
        starts = [jnp.arange(length)[:, None] for length in shape]
        down, across = (jnp.float32(_covers(shape[i], starts[i], sides[i])) for i in (0, 1))
        plane = scores.reshape(-1, *shape).sum(axis=0)
        sums = jnp.einsum("ia,ab,jb->ij", down, plane, across, precision="highest")
        fits = (starts[0] + sides[0] <= shape[0]) & (starts[1].T + sides[1] <= shape[1])
        return jnp.stack(jnp.divmod(jnp.where(fits, sums, -jnp.inf).argmax(), shape[1]))

    def window(self, places: tuple[int, ...], corner: Pair, sides: Pair) -> Bool[Array, "..."]:
        """The mask, of shape `places`, of the window with that top left."""
        shape = _plane(places)
        rows, columns = (_covers(shape[i], corner[i], sides[i]) for i in (0, 1))
        return jnp.broadcast_to(rows[:, None] & columns, (*places[:-2], *shape)).reshape(places)

    def size_in_words(self, eps: float) -> str:
        return "x".join(str(int(side * eps * (1 + 1e-6))) for side in self.size)

    def in_words(self, size: str) -> str:
        return f"patch of {size}"

    def _scales(self, places: tuple[int, ...]) -> list[np.ndarray]:
        """The eps of each height and each width. From one table, none is lost to rounding."""
        pairs = zip(_plane(places), self.size, strict=True)
        return [np.float32(np.arange(length + 1) / side) for length, side in pairs]


def _plane(places: tuple[int, ...]) -> tuple[int, int]:
    *_, height, width = 1, *places
    return height, width


def _covers(length: int, start: Array, side: Array) -> Array:
    return (jnp.arange(length) >= start) & (jnp.arange(length) < start + side)
