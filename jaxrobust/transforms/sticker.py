"""One patch, stuck on an image at random."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxrobust.core.checks import check_batch, from_tensor
from jaxrobust.core.rows import fingerprint
from jaxrobust.core.shapes import Array, Box, Numbers
from jaxrobust.errors import InputError, check_positive, check_share
from jaxrobust.threats import Linf
from jaxrobust.transforms import images
from jaxrobust.transforms.distributions import Transform, _Uniform


class Sticker(_Uniform):
    """A patch at a random place, turned, zoomed and lit at random. `fit_patch` makes one.

    Its parameters are how far down and across it lies, from 0 to 1, and then those three.

    Args:
        content: (height, width, channels), or (height, width) for images with no channel axis.
        rotation: The most degrees either way.
        scale: The zoom is from 1 - scale to 1 + scale.
        brightness: The most that is added to the content, or taken from it.
        bounds: The box that images stay in.
    """

    shape = (5,)

    def __init__(
        self,
        content: Numbers,
        *,
        rotation: float = 0.0,
        scale: float = 0.0,
        brightness: float = 0.0,
        bounds: Box | None = (0.0, 1.0),
    ) -> None:
        check_positive("rotation", rotation, zero=True)
        check_share("scale", scale)
        check_positive("brightness", brightness, zero=True)
        self.content = check_batch([from_tensor(content)], "content")[0]
        if self.content.ndim not in (2, 3):
            raise InputError(f"content must be one image, got shape {self.content.shape}")
        self.low: Any = np.array([0, 0, -rotation, 1 - scale, -brightness], np.float32)
        self.high: Any = np.array([1, 1, rotation, 1 + scale, brightness], np.float32)
        self.box = Linf(0, bounds)

    def __str__(self) -> str:
        names = "rotation in degrees", "zoom factor", "added brightness"
        ranges = zip(names, self.low[2:], self.high[2:], strict=True)
        more = "".join(f", {n} uniform in [{a:g}, {b:g}]" for n, a, b in ranges if a < b)
        return f"place for one patch of {self.content.shape[0]}x{self.content.shape[1]}{more}"

    def grid(self, points: int) -> PyTree:
        axes = map(np.unique, np.linspace(self.low, self.high, points, dtype=np.float32).T)
        return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, *self.shape)

    def settings(self) -> list[Any]:
        return [str(self), fingerprint(self)]

    def _changed(self, x: Array, parameters: Array) -> Array:
        size = self.content.shape
        if x.shape[2:] != size[2:] or np.greater(size[:2], x.shape[:2]).any():
            raise InputError(f"a patch of shape {size} does not fit an image of shape {x.shape}")
        return images.paste(x, self.content + parameters[4], parameters[:4])

    def _for_channels_first(self) -> Transform:
        turned = object.__new__(_OnChannelsFirst)
        vars(turned).update(vars(self))
        return turned


class _OnChannelsFirst(Sticker):
    """Its content still has channels last."""

    def _changed(self, x: Array, parameters: Array) -> Array:
        return jnp.moveaxis(super()._changed(jnp.moveaxis(x, 0, -1), parameters), -1, 0)
