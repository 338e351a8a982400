"""Transformations of one image, (H, W) or (H, W, C). Parameters may be traced; nothing is clipped.

Geometric ones work about the image's centre, interpolate bilinearly and fill with zero.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import ArrayLike, Float, Real

from jaxrobust.core.shapes import Array
from jaxrobust.errors import InputError

Image = Float[Array, "*shape"]
"""One image: (height, width), or (height, width, channels)."""
Parameter = Real[ArrayLike, ""]
"""One number, which may be traced."""

# The blur's kernel folds back at the borders this many times each way, enough for sigma <= size.
_FOLDS = 3


def rotate(x: Image, degrees: Parameter) -> Image:
    """Turn anticlockwise about the centre."""
    rows, columns = _centred_grid(x)
    return _resample(x, *_turned(rows, columns, degrees))


def translate(x: Image, pixels: Real[Array, " 2"] | tuple[float, float] | list[float]) -> Image:
    """Shift by (down, right)."""
    (rows, columns), (down, right) = _centred_grid(x), jnp.asarray(pixels)
    return _resample(x, rows - down, columns - right)


def flip(x: Image, flipped: Parameter) -> Image:
    """Mirror left and right, unless `flipped` is 0."""
    _check_image(x)
    return jnp.where(flipped, x[:, ::-1], x)


def shift(x: Image, pixels: Real[Array, " 2"]) -> Image:
    """`translate` by whole pixels, which needs no interpolation."""
    _check_image(x)
    for axis in 0, 1:
        sources = jnp.arange(x.shape[axis]) - jnp.asarray(pixels, jnp.int32)[axis]
        x = jnp.take(x, jnp.where(sources < 0, x.shape[axis], sources), axis, fill_value=0)
    return x


def cut_out(x: Image, square: Real[Array, " 3"]) -> Image:
    """Black out a square: its centre, as shares of the height and width, and then its side."""
    _check_image(x)
    side = square[2]

    def covers(share: Array, size: int) -> Array:
        start = jnp.minimum(jnp.floor(share * size), size - 1) - side // 2
        return (jnp.arange(size) >= start) & (jnp.arange(size) < start + side)

    hole = covers(square[0], x.shape[0])[:, None] & covers(square[1], x.shape[1])
    return jnp.where(hole if x.ndim == 2 else hole[..., None], 0, x)


def paste(x: Image, content: Float[Array, "..."], placing: Real[Array, " 4"]) -> Image:
    """Cover a part with `content`, which has the same channels.

    `placing` is how far down and across it lies, as shares of the room that there is; and then its
    turn in degrees and its zoom, both about its centre.
    """
    _check_image(x)
    sides, room = np.array(content.shape[:2]), np.subtract(x.shape[:2], content.shape[:2])
    corner = jnp.minimum(jnp.floor(placing[:2] * np.float32(room + 1)), np.float32(room))
    centre = corner + np.float32(sides - x.shape[:2]) / 2
    rows, columns = ((grid - centre[i]) / placing[3] for i, grid in enumerate(_centred_grid(x)))
    places = _turned(rows, columns, placing[2])
    cover = _resample(jnp.ones(sides, jnp.float32), *places)
    return x * (1 - (cover if x.ndim == 2 else cover[..., None])) + _resample(content, *places)


def scale(x: Image, factor: Parameter) -> Image:
    """Enlarge the content, keeping the frame."""
    rows, columns = _centred_grid(x)
    return _resample(x, rows / factor, columns / factor)


def brightness(x: Image, shift: Parameter) -> Image:
    """Add `shift` to every pixel."""
    return x + shift


def contrast(x: Image, factor: Parameter) -> Image:
    """Scale the distance from the mean of the whole image."""
    return x + (jnp.asarray(factor) - 1) * (x - jnp.mean(x))


def gamma(x: Image, exponent: Parameter) -> Image:
    """Raise every pixel to a power."""
    return jnp.power(x, exponent)


def blur(x: Image, sigma: Parameter) -> Image:
    """A Gaussian blur, cut at 4 sigma, with reflecting borders so that they do not darken."""
    _check_image(x)
    down, across = (_blur_matrix(size, jnp.asarray(sigma)) for size in x.shape[:2])
    return jnp.einsum("ab,bc...,dc->ad...", down, x, across, precision="highest")


def _blur_matrix(size: int, sigma: Array) -> Array:
    """As a matrix the kernel needs no static width, so sigma can be traced."""
    offsets = jnp.arange(-_FOLDS * 2 * size, _FOLDS * 2 * size)
    kernel = jnp.exp(-0.5 * (offsets / jnp.maximum(sigma, 1e-3)) ** 2)
    kernel = jnp.where(jnp.abs(offsets) <= 4 * sigma + 0.5, kernel, 0.0)
    periodic = kernel.reshape(-1, 2 * size).sum(axis=0) / kernel.sum()
    to, source = jnp.arange(size)[:, None], jnp.arange(size)
    return periodic[jnp.abs(to - source)] + periodic[to + source + 1]


def _check_image(x: Array) -> None:
    if x.ndim not in (2, 3):
        raise InputError(f"expected one image, (height, width[, channels]), got shape {x.shape}")
    if x.ndim == 3 and x.shape[0] in (1, 3) and min(x.shape[1:]) > 4:
        raise InputError(f"an image of shape {x.shape} looks channels first: put channels last")


def _centred_grid(x: Array) -> list[Array]:
    _check_image(x)
    axes = (jnp.arange(size, dtype=jnp.float32) - (size - 1) / 2 for size in x.shape[:2])
    return list(jnp.meshgrid(*axes, indexing="ij"))


def _turned(rows: Array, columns: Array, degrees: Parameter) -> tuple[Array, Array]:
    sine, cosine = jnp.sin(jnp.radians(degrees)), jnp.cos(jnp.radians(degrees))
    return cosine * rows + sine * columns, cosine * columns - sine * rows


def _resample(x: Array, rows: Array, columns: Array) -> Array:
    places = [rows + (x.shape[0] - 1) / 2, columns + (x.shape[1] - 1) / 2]

    def channel(plane: Array) -> Array:
        return map_coordinates(plane, places, order=1, mode="constant")

    return channel(x) if x.ndim == 2 else jax.vmap(channel, 2, 2)(x)
