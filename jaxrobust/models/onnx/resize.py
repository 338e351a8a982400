"""ONNX's Resize. Along each axis it is a fixed linear map, which is worked out in NumPy."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

_ROUNDINGS: dict[bytes, Any] = {
    b"round_prefer_floor": lambda place: np.ceil(place - 0.5),
    b"round_prefer_ceil": lambda place: np.floor(place + 0.5),
    b"floor": np.floor,
    b"ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    size: int
    new_size: int
    scale: float
    start: float
    end: float

    def places(self, mode: bytes) -> np.ndarray:
        """Where in the input each output lies, in float32, whose rounding picks the pixel."""
        index, last = np.arange(self.new_size, dtype=np.float32), self.size - 1
        exact, steps = self.scale * self.size, max(self.new_size - 1, 1)
        centres = (index + 0.5) / self.scale - 0.5
        share = index / steps if self.new_size > 1 else index + 0.5
        return {
            b"half_pixel": centres,
            b"half_pixel_symmetric": centres + self.size / 2 * (1 - self.new_size / exact),
            b"pytorch_half_pixel": centres if self.new_size > 1 else 0.0 * index,
            b"tf_half_pixel_for_nn": centres + 0.5,
            b"asymmetric": index / self.scale,
            b"align_corners": index * last / steps,
            b"tf_crop_and_resize": (self.start + share * (self.end - self.start)) * last,
        }[mode].astype(np.float64)


def resize(
    x: Array,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: bytes = b"half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: bytes = b"stretch",
    mode: bytes = b"nearest",
    nearest_mode: bytes = b"round_prefer_floor",
) -> Array:
    axes = [axis % x.ndim for axis in (range(x.ndim) if axes is None else axes)]
    old = np.array([x.shape[axis] for axis in axes])
    new, scales = _new_sizes(old, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == b"tf_crop_and_resize"
    ends = np.reshape(roi, (2, -1)).tolist() if crops else ([0] * len(axes), [1] * len(axes))
    inside = np.ones([1] * x.ndim, bool)
    for axis, *measures in zip(axes, old.tolist(), new.tolist(), scales, *ends, strict=True):
        along = _Axis(*measures)
        places = along.places(coordinate_transformation_mode)
        if np.array_equal(places, np.arange(along.size)):
            continue
        if mode == b"nearest":
            nearest = _ROUNDINGS[nearest_mode](places).clip(0, along.size - 1)
            x = jnp.take(x, nearest.astype(np.int32), axis, mode="clip")
        else:
            kernel = {b"linear": _tent, b"cubic": partial(_cubic, cubic_coeff_a)}[mode]
            stretch = max(1 / along.scale, 1) if antialias else 1
            weights = _weights(places, along.size, kernel, stretch, bool(exclude_outside))
            x = jnp.moveaxis(jnp.tensordot(x, weights, (axis, 1)), -1, axis)
        is_covered = (places >= 0) & (places <= along.size - 1)
        inside = inside & is_covered.reshape(-1, *[1] * (x.ndim - 1 - axis))
    return jnp.where(inside, x, extrapolation_value) if crops else x


def upsample(x: Array, given: Any = None, *, scales: Any = None, mode: bytes = b"nearest") -> Array:
    """Also Resize as it was before opset 11."""
    how: Any = {"coordinate_transformation_mode": b"asymmetric", "nearest_mode": b"floor"}
    return resize(x, None, scales if given is None else given, mode=mode, **how)


def _new_sizes(
    old: np.ndarray, scales: Any, sizes: Any, policy: bytes
) -> tuple[np.ndarray, list[float]]:
    if sizes is None or not np.size(sizes):
        scales = np.asarray(scales, np.float32)
        return (old.astype(np.float32) * scales).astype(int), scales.tolist()
    ratios = np.asarray(sizes) / old
    if policy == b"stretch":
        return np.asarray(sizes), ratios.tolist()
    ratio = {b"not_larger": min, b"not_smaller": max}[policy](ratios.tolist())
    return np.floor(ratio * old + 0.5).astype(int), [ratio] * len(old)


def _tent(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(a: float, distance: np.ndarray) -> np.ndarray:
    """Keys's kernel."""
    near = np.polyval([a + 2, -(a + 3), 0, 1], distance)
    far = a * np.polyval([1, -5, 8, -4], distance)
    return np.select([distance <= 1, distance < 2], [near, far])


def _weights(
    places: np.ndarray, size: int, kernel: Any, stretch: float, exclude_outside: bool
) -> np.ndarray:
    """A row for each output. Taps past the edge are dropped, or else fall on the edge."""
    reach = int(np.ceil(2 * stretch))
    taps = np.floor(places).astype(int)[:, None] + np.arange(-reach, reach + 2)
    weights = kernel(np.abs(taps - places[:, None]) / stretch)
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < size))
    total, matrix = weights.sum(axis=1, keepdims=True), np.zeros((len(places), size))
    rows = np.arange(len(places))[:, None]
    np.add.at(matrix, (rows, taps.clip(0, size - 1)), weights / np.where(total == 0, 1, total))
    return matrix.astype(np.float32)
