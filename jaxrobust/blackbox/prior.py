"""What a teacher's slopes look like at any target: which frequencies and places they favour.

A residual network reads fine detail, a dense one broad strokes, and a strided one some pixels more
than their neighbours. So this is learned during the attack, from all targets together.
"""

import math

import numpy as np
from scipy import fft, ndimage

from jaxrobust.attacks.square import channel_axis

# At the start, brightness has this many times the power of a colour difference.
_BRIGHTNESS = 3.0
# At the start, power falls by this factor from the lowest frequency to the highest along an axis.
_FALL = 2.0
# Evidence is pooled over these shares of an axis, and shrunk as if this many targets gave none.
_FREQUENCY_BLUR, _PLACE_BLUR, _SILENT_TARGETS = 1 / 12, 1 / 48, 15
# One lesson changes a power by at most this factor, and all of them by at most that one.
_LARGEST_CHANGE, _LARGEST_RANGE = 2.0, 100.0
# A varied draw stresses its own frequencies, by a random curve of this many cosines on each axis.
_COSINES, _VARIETY = 3, 1.0


class Prior:
    """A zero-mean Gaussian over flat slopes: `envelope * idct(sqrt(spectrum) * white noise)`.

    The features of a table have no neighbours, so only its envelope is learned.
    """

    def __init__(self, x: np.ndarray, random: np.random.Generator) -> None:
        self.shape, self.random, self.is_table = x.shape[1:], random, x.ndim == 2
        self.axes = tuple(range(-len(self.shape), 0))
        self.channels = (channel_axis(x) % x.ndim - x.ndim,) if x.ndim > 3 else ()  # type: ignore[arg-type]
        self.envelope, self.spectrum = np.ones((2, *self.shape), np.float32)
        if self.is_table:
            return
        for axis, size in zip(self.axes, self.shape, strict=True):
            rise = np.arange(size) / size
            curve = np.where(rise, 1, _BRIGHTNESS) if axis in self.channels else _FALL**-rise
            self.spectrum *= self._along(curve, axis)
        self.spectrum /= self.spectrum.mean()

    def covariance_times(self, vectors: np.ndarray) -> np.ndarray:
        return self._from_waves(
            self.spectrum * self._to_waves(self.envelope * self._shaped(vectors))
        )

    def gram(self, vectors: np.ndarray) -> np.ndarray:
        """Their products with each other through the covariance."""
        waves = np.sqrt(self.spectrum) * self._to_waves(self.envelope * self._shaped(vectors))
        waves = waves.reshape(len(vectors), -1)
        return waves @ waves.T

    def draw(self, count: int, *, varied: bool = False) -> np.ndarray:
        """Draws that are all alike in their frequencies would tell little of which ones matter."""
        waves = np.sqrt(self.spectrum) * self.random.standard_normal((count, *self.shape), "f4")
        if varied and not self.is_table:
            for axis, size in zip(self.axes, self.shape, strict=True):
                angles = np.pi * np.outer(np.arange(1, _COSINES + 1), np.arange(size) + 0.5) / size
                curves = _VARIETY * self.random.standard_normal((count, _COSINES)) @ np.cos(angles)
                waves *= np.exp(self._along(curves, axis))
        return self._from_waves(waves)

    def learn(self, found: np.ndarray, by_chance: np.ndarray, rate: float) -> None:
        """Favour what estimated slopes have more of than estimates from meaningless answers.

        Both have a row for each target, which holds some flat slopes.
        """
        pair = self._shaped(np.stack([found, by_chance])) / self.envelope
        energies = np.square(pair).mean(axis=(1, 2)).mean(self.channels, keepdims=True)
        change = self._ratio(energies, len(found), 0 if self.is_table else _PLACE_BLUR)
        self.envelope = _scaled(self.envelope**2, change**rate) ** 0.5
        if not self.is_table:
            powers = np.square(self._to_waves(pair)).mean(axis=(1, 2)) / self.spectrum
            change = self._ratio(powers, len(found), _FREQUENCY_BLUR)
            self.spectrum = _scaled(self.spectrum, change**rate)

    def energy_round(self, vectors: np.ndarray, blur: float) -> np.ndarray:
        """The mean square of each value's neighbours, in all channels."""
        energy = np.square(self._shaped(vectors)).mean(self.channels, keepdims=True)
        shape = len(vectors), *self.shape
        return np.broadcast_to(self._blurred(energy, blur), shape).reshape(vectors.shape)

    def _blurred(self, values: np.ndarray, share: float) -> np.ndarray:
        """Along each axis but the channels, over that share of its length."""
        axes = [axis for axis in self.axes if axis not in self.channels]
        widths = [share * self.shape[axis] for axis in axes]
        return ndimage.gaussian_filter(values, widths, axes=axes)

    def _ratio(self, pair: np.ndarray, targets: int, blur: float) -> np.ndarray:
        found, by_chance = self._blurred(pair, blur)
        silence = by_chance.mean() * _SILENT_TARGETS / targets + np.finfo(np.float32).tiny
        return (found + silence) / (by_chance + silence)

    def _along(self, curves: np.ndarray, axis: int) -> np.ndarray:
        return np.expand_dims(curves, [a for a in self.axes if a != axis]).astype(np.float32)

    def _shaped(self, vectors: np.ndarray) -> np.ndarray:
        return vectors.reshape(*vectors.shape[:-1], *self.shape)

    def _to_waves(self, values: np.ndarray) -> np.ndarray:
        return values if self.is_table else fft.dctn(values, axes=self.axes, norm="ortho")

    def _from_waves(self, waves: np.ndarray) -> np.ndarray:
        values = waves if self.is_table else fft.idctn(waves, axes=self.axes, norm="ortho")
        return (self.envelope * values).reshape(*waves.shape[: self.axes[0]], math.prod(self.shape))


def unit(vectors: np.ndarray) -> np.ndarray:
    """Of length 1 along the last axis; zero stays zero."""
    peak = np.abs(vectors).max(axis=-1, keepdims=True)
    vectors = vectors / np.where(peak > 0, peak, 1)
    return (vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1)).astype("f4")


def _scaled(power: np.ndarray, change: np.ndarray) -> np.ndarray:
    power = power * np.clip(change, 1 / _LARGEST_CHANGE, _LARGEST_CHANGE)
    return np.clip(power / power.mean(), 1 / _LARGEST_RANGE, _LARGEST_RANGE).astype(np.float32)
