"""Random transformations, called as `transform(key, one_input)`. Their numbers are traced."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from jaxrobust.core.rows import take_rows
from jaxrobust.core.shapes import Array, Box, RandomKey
from jaxrobust.errors import InputError, check_count, check_positive
from jaxrobust.threats import Linf, check_inputs
from jaxrobust.transforms import images

Example = Float[Array, "*features"]
"""One input, with no batch axis."""
TransformLike = Callable[[RandomKey, Example], Example]
"""A `Transform`, or any `transform(key, one_input)` that takes all its randomness from the key."""

# Enough calls to expose even a coin flip that ignores the key.
_REPEATS = 20


class Transform(ABC):
    """A distribution of changes to one input. `str` states it; its attributes are pytree leaves."""

    def __init_subclass__(cls) -> None:
        def rebuild(_: None, children: Any) -> Transform:
            transform = object.__new__(cls)
            vars(transform).update(children[0])
            return transform

        jax.tree_util.register_pytree_node(cls, lambda t: ((vars(t),), None), rebuild)

    @abstractmethod
    def __call__(self, key: RandomKey, x: Example) -> Example:
        """Apply one random draw to one input."""

    def check(self, x: Float[np.ndarray, " batch *features"]) -> None:  # noqa: B027
        """Refuse a batch that this would silently damage."""

    def grid(self, points: int) -> PyTree:
        """Evenly spaced parameters for `apply`, along a leading axis."""
        raise InputError(f"{self} has no parameter grid")

    def apply(self, parameters: PyTree, x: Example) -> Example:
        """Apply the change that one row of `grid` describes, or that `at` returned."""
        raise InputError(f"{self} has no parameters to set")

    def dimensions(self) -> int:
        """How many numbers `at` takes."""
        raise InputError(f"{self} has no parameters to search")

    def at(self, shares: Float[Array, " dimensions"]) -> PyTree:
        """The parameters that lie these shares, from 0 to 1, of the way through their ranges."""
        raise InputError(f"{self} has no parameters to search")

    def settings(self) -> list[Any]:
        """What a checkpoint records, to tell this transformation from another."""
        return [type(self).__name__, *(str(leaf) for leaf in jax.tree.leaves(self))]

    def _for_channels_first(self) -> "Transform":
        """A user's own is written for their own layout."""
        return self


class _Uniform(Transform):
    """Give a range `(low, high)`, or one number: how far to go each way from no change."""

    function: ClassVar[Callable[..., Array]]
    name: ClassVar[str]
    neutral: ClassVar[float] = 0.0
    least: ClassVar[float] = -math.inf
    shape: ClassVar[tuple[int, ...]] = ()

    def __init__(
        self, low: float, high: float | None = None, *, bounds: Box | None = (0.0, 1.0)
    ) -> None:
        if high is None:
            check_positive(f"the spread of {type(self).__name__}", low, zero=True)
            low, high = self._around_neutral(low)
        if not (math.isfinite(high - low) and self.least <= low <= high):
            raise InputError(f"{type(self).__name__} cannot range from {low:g} to {high:g}")
        self.low, self.high, self.box = np.float32(low), np.float32(high), Linf(0, bounds)

    def _around_neutral(self, spread: float) -> tuple[float, float]:
        return self.neutral - spread, self.neutral + spread

    def __str__(self) -> str:
        return f"{self.name} uniform in [{self.low:g}, {self.high:g}]"

    def __call__(self, key: RandomKey, x: Example) -> Example:
        return self.apply(self._draw(key), x)

    def _draw(self, key: RandomKey) -> Array:
        return jax.random.uniform(key, self.shape, jnp.float32, self.low, self.high)

    def _for_channels_first(self) -> Transform:
        return _ChannelsFirst(self)

    def apply(self, parameters: PyTree, x: Example) -> Example:
        return self.box.clip(self._changed(x, parameters))

    def _changed(self, x: Array, parameters: Array) -> Array:
        return type(self).function(x, parameters)

    def dimensions(self) -> int:
        return math.prod(self.shape)

    def at(self, shares: Float[Array, " dimensions"]) -> PyTree:
        value = self.low + shares.reshape(self.shape) * (self.high - self.low)
        return jnp.clip(value, self.low, self.high)

    def check(self, x: Float[np.ndarray, " batch *features"]) -> None:
        check_inputs(x, self.box)

    def grid(self, points: int) -> PyTree:
        axes = [np.linspace(self.low, self.high, points, dtype=np.float32)] * math.prod(self.shape)
        return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, *self.shape)


class _ChannelsFirst(Transform):
    def __init__(self, plain: _Uniform) -> None:
        self.plain = plain

    def __str__(self) -> str:
        return str(self.plain)

    def __call__(self, key: RandomKey, x: Example) -> Example:
        return self.apply(self.plain._draw(key), x)

    def apply(self, parameters: PyTree, x: Example) -> Example:
        changed = self.plain._changed(jnp.moveaxis(x, 0, -1), parameters)
        return self.plain.box.clip(jnp.moveaxis(changed, -1, 0))

    def grid(self, points: int) -> PyTree:
        return self.plain.grid(points)

    def dimensions(self) -> int:
        return self.plain.dimensions()

    def at(self, shares: Float[Array, " dimensions"]) -> PyTree:
        return self.plain.at(shares)


class Rotation(_Uniform):
    """`Rotation(10)` turns by up to 10 degrees either way."""

    function, name = images.rotate, "rotation in degrees"


class Translation(_Uniform):
    """`Translation(2)` shifts by up to 2 pixels, along each axis independently."""

    function, name, shape = images.translate, "shift of each axis in pixels", (2,)


class Scale(_Uniform):
    """`Scale(0.2)` zooms by a factor from 0.8 to 1.2."""

    function, name, neutral, least = images.scale, "zoom factor", 1.0, 1e-3


class Brightness(_Uniform):
    """`Brightness(0.1)` adds from -0.1 to 0.1 to every pixel."""

    function, name = images.brightness, "added brightness"


class Contrast(_Uniform):
    """`Contrast(0.3)` scales contrast by a factor from 0.7 to 1.3."""

    function, name, neutral, least = images.contrast, "contrast factor", 1.0, 0.0


class Gamma(_Uniform):
    """`Gamma(0.3)` raises pixels to a power from 0.7 to 1.3."""

    function, name, neutral, least = images.gamma, "gamma", 1.0, 1e-3

    def check(self, x: Float[np.ndarray, " batch *features"]) -> None:
        super().check(x)
        if x.min(initial=0) < 0:
            raise InputError(f"Gamma needs inputs of at least 0, got {x.min()!s}")


class Blur(_Uniform):
    """`Blur(1.5)` blurs with a sigma from 0 to 1.5 pixels."""

    function, name, least = images.blur, "blur sigma in pixels", 0.0

    def _around_neutral(self, spread: float) -> tuple[float, float]:
        return 0.0, spread


class Crop(_Uniform):
    """`Crop(4)` pads each side with 4 black pixels, and crops back to size at a random place."""

    function, shape = images.shift, (2,)

    def __init__(self, padding: int, *, bounds: Box | None = (0.0, 1.0)) -> None:
        check_count("the padding of Crop", padding, 0)
        super().__init__(padding, bounds=bounds)

    def __str__(self) -> str:
        return f"a random crop after padding by {self.high:g}"

    def _draw(self, key: RandomKey) -> Array:
        return jax.random.randint(key, self.shape, jnp.int32(self.low), jnp.int32(self.high) + 1)

    def grid(self, points: int) -> PyTree:
        return np.unique(np.round(super().grid(points)), axis=0)

    def at(self, shares: Float[Array, " dimensions"]) -> PyTree:
        return jnp.round(super().at(shares))


class Flip(_Uniform):
    """`Flip()` mirrors left and right half of the time."""

    function = images.flip

    def __init__(self, *, bounds: Box | None = (0.0, 1.0)) -> None:
        super().__init__(0, 1, bounds=bounds)

    def __str__(self) -> str:
        return "a horizontal flip half of the time"

    def _draw(self, key: RandomKey) -> Array:
        return jnp.round(super()._draw(key))

    def grid(self, points: int) -> PyTree:
        return super().grid(2)

    def at(self, shares: Float[Array, " dimensions"]) -> PyTree:
        return jnp.round(super().at(shares))


class Cutout(_Uniform):
    """`Cutout(16)` blacks out a square of that side, centred on a random pixel."""

    function, shape = images.cut_out, (2,)

    def __init__(self, side: int, *, bounds: Box | None = (0.0, 1.0)) -> None:
        check_count("the side of Cutout", side, 0)
        super().__init__(0, 1, bounds=bounds)
        self.side = np.float32(side)

    def __str__(self) -> str:
        return f"a black square of side {self.side:g} at a random place"

    def _draw(self, key: RandomKey) -> Array:
        return jnp.append(super()._draw(key), self.side)

    def grid(self, points: int) -> PyTree:
        return np.insert(super().grid(points), 2, self.side, axis=1)

    def at(self, shares: Float[Array, " dimensions"]) -> PyTree:
        return jnp.append(super().at(shares), self.side)


class GaussianNoise(Transform):
    """Independent noise on every feature. Randomized smoothing trains with `bounds=None`."""

    def __init__(self, sigma: float, *, bounds: Box | None = (0.0, 1.0)) -> None:
        check_positive("sigma", sigma, zero=True)
        self.sigma, self.box = np.float32(sigma), Linf(0, bounds)

    def __str__(self) -> str:
        clipped = np.isfinite(self.box.lower).any() or np.isfinite(self.box.upper).any()
        return f"Gaussian noise with sigma {self.sigma:g}{', clipped' if clipped else ''}"

    def __call__(self, key: RandomKey, x: Example) -> Example:
        return self.box.clip(x + self.sigma * jax.random.normal(key, x.shape, jnp.float32))

    def check(self, x: Float[np.ndarray, " batch *features"]) -> None:
        check_inputs(x, self.box)


class Compose(Transform):
    """Apply transformations, or any `transform(key, x)`, in order, with independent draws."""

    def __init__(self, *parts: TransformLike) -> None:
        if not parts:
            raise InputError("Compose needs at least one transformation")
        self.parts = tuple(map(_as_transform, parts))

    def __str__(self) -> str:
        return ", then ".join(map(str, self.parts))

    def __call__(self, key: RandomKey, x: Example) -> Example:
        for part, part_key in zip(self.parts, jax.random.split(key, len(self.parts)), strict=True):
            x = part(part_key, x)
        return x

    def apply(self, parameters: PyTree, x: Example) -> Example:
        for part, own in zip(self.parts, parameters, strict=True):
            x = part.apply(own, x)
        return x

    def check(self, x: Float[np.ndarray, " batch *features"]) -> None:
        for part in self.parts:
            part.check(x)

    def grid(self, points: int) -> PyTree:
        grids = [part.grid(points) for part in self.parts]
        sizes = [len(jax.tree.leaves(grid)[0]) for grid in grids]
        choices = np.indices(sizes).reshape(len(sizes), -1)
        return tuple(take_rows(grid, rows) for grid, rows in zip(grids, choices, strict=True))

    def dimensions(self) -> int:
        return sum(part.dimensions() for part in self.parts)

    def at(self, shares: Float[Array, " dimensions"]) -> PyTree:
        own = jnp.split(
            shares, np.cumsum([part.dimensions() for part in self.parts[:-1]], dtype=int)
        )
        return tuple(part.at(its) for part, its in zip(self.parts, own, strict=True))

    def settings(self) -> list[Any]:
        return [part.settings() for part in self.parts]

    def _for_channels_first(self) -> Transform:
        return Compose(*(part._for_channels_first() for part in self.parts))


class _Custom(Transform):
    def __init__(self, fn: TransformLike) -> None:
        # A new closure each time: a cached trace would keep the values that `fn` closed over.
        self.fn = jax.tree_util.Partial(lambda key, x: fn(key, x))
        # As a key, the name is part of the pytree's structure and not a leaf.
        self.name = {getattr(fn, "__name__", type(fn).__name__): None}

    def __str__(self) -> str:
        return f"the draws of {next(iter(self.name))}"

    def __call__(self, key: RandomKey, x: Example) -> Example:
        return self.fn(key, x)

    def check(self, x: Float[np.ndarray, " batch *features"]) -> None:
        for one in jnp.asarray(x[:1]):
            first, *again = (self.fn(jax.random.key(0), one) for _ in range(_REPEATS))
            if not all(np.array_equal(first, other, equal_nan=True) for other in again):
                raise InputError(
                    "the transformation must take all its randomness from its key: "
                    "any other draw would be made once and reused for every sample"
                )

    def settings(self) -> list[Any]:
        return list(self.name)


_UNIFORM = Rotation, Translation, Scale, Brightness, Contrast, Gamma, Blur, Crop, Flip, Cutout
BY_NAME: dict[str, Callable[..., Transform]] = {kind.__name__.lower(): kind for kind in _UNIFORM}
"""The built-in transformations, as the command line names them."""
BY_NAME["noise"] = GaussianNoise


def checked_transform(
    transform: TransformLike,
    x: Float[np.ndarray, " batch *features"],
    *,
    channels_first: bool = False,
) -> Transform:
    """A built-in transformation or a user's function, as a pytree that suits the batch `x`."""
    transform = _as_transform(transform)
    transform.check(x)
    return transform._for_channels_first() if channels_first and x.ndim == 4 else transform


def _as_transform(transform: Any) -> Transform:
    if isinstance(transform, type) or not callable(transform):
        raise InputError(f"expected a transformation such as Rotation(10), got {transform!r}")
    return transform if isinstance(transform, Transform) else _Custom(transform)
