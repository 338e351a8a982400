"""What a neuron adds to the straight line that stands for it, as a function of its input z.

Every array has a row for each neuron, and a column for each bound or just one. Only `on`, `at`,
`knots` and `least` are part of a proof. The rest guides the search, and runs under jit too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.bounds.formulas import Strip
from jaxrobust.bounds.matrices import clip, namespace
from jaxrobust.bounds.rounding import OWN_ERROR

# A curve is enclosed over this many equal cells of its interval.
_CELLS = 16
# Cells also end this near 0 on both sides, as a share of the interval: formulas switch there.
_NEAR_ZERO = 2.0**-16
_TINY = 1e-30


class Near(NamedTuple):
    """An interval of z, and the price of each unit of distance from it."""

    lower: Any
    upper: Any
    price: Any = None

    def distance(self, z: Any) -> Any:
        return abs(z - clip(z, self.lower, self.upper))


class Side(NamedTuple):
    """Lines on one side of an activation. A mix m, from 0 to 1, picks the line

    (slope + m * more_slope) * z + intercept + m * (more_intercept + per_distance * distance).
    """

    slope: Any
    intercept: Any
    more_slope: Any = None
    more_intercept: Any = None
    per_distance: Any = None


class Split(NamedTuple):
    """Where to divide an interval, and how far the lines on each side then close in."""

    point: Any
    under: Any
    over: Any


@dataclass(frozen=True, eq=False)
class Activation(ABC):
    """f(z) - slope * z - middle, which lies within `radius` of 0 on the neuron's interval."""

    slope: Any
    middle: Any
    radius: Any

    @abstractmethod
    def at(self, z: Any) -> tuple[Any, Any]:
        """Its least and its greatest value there."""

    @abstractmethod
    def knots(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each z at which it bends, with its least and its greatest value."""

    @abstractmethod
    def lines(self, lower: Any, upper: Any, near: Near | None) -> tuple[Side, Side]:
        """Under and over it, on that interval."""

    @abstractmethod
    def is_open(self, lower: Any, upper: Any) -> Any:
        """Whether a narrower interval would bring its lines closer."""

    @abstractmethod
    def split(self, lower: Any, upper: Any) -> Split: ...

    def value(self, z: Any) -> Any:
        low, high = self.at(z)
        return low if low is high else (low + high) / 2

    def least(self, lower: Any, upper: Any, on_value: Any, on_z: Any, near: Near | None) -> Any:
        """The least of on_value * activation + on_z * z + the distance's price, over the interval.

        That is piecewise linear, so is least at an end, a knot or an end of `near`.
        """

        def cost(z: Any, low: Any, high: Any) -> Any:
            found = on_value * low if low is high else np.minimum(on_value * low, on_value * high)
            found += on_z * z
            return found + near.price * near.distance(z) if near else found

        found: Any = np.inf
        for z in lower, upper, *(clip(end, lower, upper) for end in (near or ())[:2]):
            found = np.minimum(found, cost(z, *self.at(z)))
        for z, low, high in self.knots():
            np.minimum(found, cost(z, low, high), out=found, where=(lower < z) & (z < upper))
        return found


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Relu(Activation):
    @classmethod
    def on(cls, lower: np.ndarray, upper: np.ndarray) -> "Relu":
        below, above = np.minimum(lower, 0), np.maximum(upper, 0)
        slope = np.divide(above, above - below, out=np.zeros_like(above), where=above > 0)
        # However the chord's slope was rounded, the line must clear both ends.
        half = np.maximum(-slope * below, above - slope * above) / 2
        return cls(slope, half, half)

    def at(self, z: Any) -> tuple[Any, Any]:
        value = namespace(z).maximum(z, 0) - self.slope * z - self.middle
        return value, value

    def knots(self) -> Iterator[tuple[Any, Any, Any]]:
        value = -self.middle
        yield 0.0, value, value

    def lines(self, lower: Any, upper: Any, near: Near | None) -> tuple[Side, Side]:
        """Under it, any slope from 0 to 1. Over it, from the chord to the best cut for `near`."""
        xp, is_open = namespace(lower), self.is_open(lower, upper).astype(np.float32)
        below, above = xp.minimum(lower, 0), xp.maximum(upper, 0)
        chord = above / (width := above - below + _TINY)
        under = Side((lower >= 0) - self.slope, -self.middle, is_open)
        over = Side(chord - self.slope, -chord * below - self.middle)
        if near is None:
            return under, over
        least, most = (clip(end, below, above) for end in near[:2])
        tilt = (least + most - (below + above)) / width
        price = is_open * xp.minimum(chord / (1.000001 - tilt), (1 - chord) / (1.000001 + tilt))
        cut = price * tilt, price * (below - tilt * below - least), price
        return under, Side(over.slope, over.intercept, *cut)

    def is_open(self, lower: Any, upper: Any) -> Any:
        return (lower < 0) & (upper > 0)

    def split(self, lower: Any, upper: Any) -> Split:
        return Split(0 * lower, 0, np.maximum(-lower * upper, 0) / (upper - lower + _TINY))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Band(Activation):
    """A curve, between two piecewise linear functions. The last three have a column for a knot."""

    places: Any
    low: Any
    high: Any

    @classmethod
    def on(
        cls, lower: Any, upper: Any, enclose: Callable[[Strip], Strip], jitter: Any = 0.0
    ) -> "Band":
        """Each use of an element within the curve may be off by its `jitter`."""
        width = upper - lower
        near_zero = width * _NEAR_ZERO + 2 * np.reshape(jitter, (-1, 1))
        round_zero = np.clip(near_zero * [-1, 1], lower, upper)
        places = np.sort(np.hstack([*np.linspace(lower, upper, _CELLS + 1), round_zero]), axis=1)
        starts, ends = places.T[:-1], places.T[1:]
        centre, tilt, error = enclose(Strip((starts + ends) / 2, (ends - starts) / 2, jitter))
        error = error + OWN_ERROR * (np.abs(centre) + np.abs(tilt))
        low, high = np.full(places.T.shape, np.inf), np.full(places.T.shape, -np.inf)
        for side, value in (slice(-1), centre - tilt), (slice(1, None), centre + tilt):
            low[side] = np.minimum(low[side], value - error)
            high[side] = np.maximum(high[side], value + error)
        rise = (low[-1] + high[-1] - low[0] - high[0])[:, None] / 2
        # Across a very short interval the errors would swamp the slope.
        is_clear = np.abs(rise) > (high - low).max(axis=0)[:, None]
        slope = np.divide(rise, width, out=np.zeros_like(width), where=is_clear & (width > 0))
        low, high = low.T - slope * places, high.T - slope * places
        least, most = low.min(axis=1, keepdims=True), high.max(axis=1, keepdims=True)
        middle = (least + most) / 2
        return cls(slope, middle, (most - least) / 2, places, low - middle, high - middle)

    def output_ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the curve itself."""
        line = self.slope * self.places + self.middle
        return (line + self.low).min(axis=1), (line + self.high).max(axis=1)

    def at(self, z: Any) -> tuple[Any, Any]:
        xp, count = namespace(z), self.places.shape[1]
        passed = sum((z >= place[:, None]).view(np.int8) for place in self.places.T[1:-1])
        cell = passed + xp.arange(len(z))[:, None] * count

        def at_both_ends(table: Any) -> tuple[Any, Any]:
            return table.take(cell), table.take(cell + 1)

        start, end = at_both_ends(self.places)
        share = clip((z - start) / xp.where(end > start, end - start, 1), 0, 1)
        low, high = (a + (b - a) * share for a, b in map(at_both_ends, (self.low, self.high)))
        return low, high

    def knots(self) -> Iterator[tuple[Any, Any, Any]]:
        tables = self.places, self.low, self.high
        return zip(*(table.T[1:-1, :, None] for table in tables), strict=True)

    def lines(self, lower: Any, upper: Any, near: Near | None) -> tuple[Side, Side]:
        """From the chord's slope, to the tangent at `near` or the best cut for it."""
        xp, width = namespace(lower), upper - lower + _TINY
        places = lower, upper, *(clip(end, lower, upper) for end in (near or ())[:2])
        points = [(z, *self.at(z)) for z in places]
        for z, low, high in self.knots():
            outside = 1e30 * ((z < lower) | (z > upper)).astype(np.float32)
            points.append((z, low + outside, high - outside))
        first, last = ((low + high) / 2 for _, low, high in points[:2])
        chord, sides = (last - first) / width, []
        if near:
            share = clip(((near.lower + near.upper) / 2 - lower) / width, 0.1, 0.9)
            there = self.value(lower + share * width)
            before, after = (there - first) / share / width, (last - there) / (1 - share) / width
            distances = [near.distance(z) for z, _, _ in points]
        for sign, edge, outermost in (-1, 1, xp.minimum), (1, 2, xp.maximum):
            intercept = other = -sign * np.inf
            for point in points:
                intercept = outermost(intercept, point[edge] - chord * point[0])
            if not near:
                sides.append(Side(chord, intercept, 0 * chord))
                continue
            price = outermost((after - before) / 2, 0)
            slope = (before + after) / 2 + (price - (after - before) / 2) * (1 - 2 * share)
            for point, distance in zip(points, distances, strict=True):
                other = outermost(other, point[edge] - slope * point[0] - price * distance)
            sides.append(Side(chord, intercept, slope - chord, other - intercept, price))
        return sides[0], sides[1]

    def is_open(self, lower: Any, upper: Any) -> Any:
        return (upper - lower) * _CELLS > self.places[:, -1:] - self.places[:, :1]

    def split(self, lower: Any, upper: Any) -> Split:
        shares = np.linspace(0, 1, 5, dtype=np.float32)
        first, *inner, last = (self.value(lower + share * (upper - lower)) for share in shares)
        bulges = np.array(inner) - first - shares[1:-1, None, None] * (last - first)
        return Split(
            (lower + upper) / 2, bulges.max(axis=0, initial=0), -bulges.min(axis=0, initial=0)
        )
