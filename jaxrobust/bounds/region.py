"""One example's threat, as bounds see it: a box, and perhaps a ball inside it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust.bounds.matrices import Matrix, dense, double
from jaxrobust.bounds.rounding import FOLDED, UNIT, WIDER_BALL, gamma
from jaxrobust.core.rows import padded, round_up
from jaxrobust.models import Model
from jaxrobust.threats import Threat

# The threat is asked about this many linear functions at a time, so it is compiled once.
_AT_ONCE = 32


@dataclass(frozen=True, eq=False)
class Region:
    """A place in the box is written as t, with each feature from -1 to 1."""

    model: Model
    """It changes with the threat's code too, and so keeps jit from using stale code."""
    x: np.ndarray
    """A batch of 1."""
    threat: Threat
    middle: np.ndarray
    radius: np.ndarray
    can_move: tuple[np.ndarray, np.ndarray]
    """Up, and down."""
    l2_radius: float
    l1_radius: float

    @classmethod
    def round(cls, model: Model, x: np.ndarray, threat: Threat) -> "Region":
        limits, *radii = jax.device_get(_limits(model, x, threat))
        # The user's bounds have been rounded, and so have any that were worked out from eps.
        reach, at = np.float64(limits) * WIDER_BALL, np.float64(x)
        lower, upper = (np.clip(at + sign * reach, *threat.bounds).ravel() for sign in (-1, 1))
        with np.errstate(invalid="ignore"):  # With no limit at all, nothing is proved.
            middle, radius = (lower + upper) / 2, (upper - lower) / 2
        can_move = upper > at.ravel(), lower < at.ravel()
        return cls(model, x, threat, middle, radius, can_move, *(double(radii) * WIDER_BALL))

    @cached_property
    def noise(self) -> np.ndarray:
        """How far a point may lie outside, since the box and x + eps have been rounded too."""
        return 4 * UNIT * (np.abs(self.middle) + self.radius) + FOLDED

    def point(self, t: np.ndarray) -> np.ndarray:
        """The inputs that the columns of `t` stand for."""
        return np.float32(self.middle + self.radius * t.T).reshape(-1, *self.x.shape[1:])

    def ends(self, rows: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """The range of each row of coefficients on t: in the box, and in any ball round it."""
        sizes = abs(rows)
        reach = sizes.sum(axis=1)
        if self.threat.is_box:
            return -reach, reach
        rising, falling = (sizes + rows) / 2, (sizes - rows) / 2
        # A feature at the edge of the box moves only one way.
        up, down = (self._per_unit * can for can in self.can_move)
        moves = rising * down + falling * up, rising * up + falling * down
        (drop, rise), at_x = map(self._in_balls, moves), rows @ self._clean
        return np.fmax(at_x - drop, -reach), np.fmin(at_x + rise, reach)

    def _in_balls(self, slopes: Matrix) -> np.ndarray:
        in_l2 = self.l2_radius * np.sqrt((slopes * slopes).sum(axis=1))
        return np.fmin(in_l2, self.l1_radius * dense(slopes.max(axis=1)).ravel())

    def least(self, coefficients: np.ndarray) -> np.ndarray:
        """For each column of coefficients on t, the threat's own lower bound."""
        drop, peak = self._ask(_drops, coefficients)
        size = len(coefficients)
        drop = (np.float64(drop) * WIDER_BALL * (1 + gamma(size + 8)) + size * FOLDED) * peak
        return self._clean @ coefficients - drop - 8 * UNIT * np.abs(coefficients).sum(axis=0)

    def misses(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """For each column: whether a plane is found between that box and the threat."""
        apart = np.zeros(lower.shape[1], bool)
        if not self.threat.is_box:
            clean, radius = self._clean[:, None], self.radius[:, None]
            nearest = np.clip(clean, lower, upper)
            for normal in (nearest - clean) * radius**2, np.sign(nearest - clean) * radius:
                apart |= (normal * nearest).sum(axis=0) > -self.least(-normal)
        return apart

    def furthest(self, directions: np.ndarray) -> np.ndarray:
        """For each column, an allowed place that is far along it."""
        points, _ = self._ask(_extremes, directions)
        return (points.reshape(len(points), -1) - self.middle).T * self._per_unit[:, None]

    def _ask(self, question: Any, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The threat works in float32, so each function is first divided by its largest slope."""
        slopes, count = coefficients.T * self._per_unit, coefficients.shape[1]
        peak = np.maximum(np.abs(slopes).max(axis=1, initial=0), 1e-200)
        rows = padded(np.float32(slopes / peak[:, None]), round_up(max(count, 1), _AT_ONCE))
        chunks = rows.reshape(-1, _AT_ONCE, *self.x.shape)
        found = [question(self.model, chunk, self.x, self.threat) for chunk in chunks]
        return np.concatenate(found)[:count], peak

    @cached_property
    def _per_unit(self) -> np.ndarray:
        return np.divide(1, self.radius, out=np.zeros_like(self.radius), where=self.radius > 0)

    @cached_property
    def _clean(self) -> np.ndarray:
        return (self.x.ravel() - self.middle) * self._per_unit


@jax.jit
def _limits(_: Model, x: Array, threat: Threat) -> tuple[Any, ...]:
    radii = (jnp.inf if own is None else own for own in (threat.l2_radius(x), threat.l1_radius(x)))
    return jnp.broadcast_to(threat.limits(x), x.shape), *radii


@jax.jit
def _drops(_: Model, slopes: Array, x: Array, threat: Threat) -> Array:
    with jax.default_matmul_precision("highest"):
        return jax.vmap(threat.worst_drop, (0, None))(slopes, x)


@jax.jit
def _extremes(_: Model, slopes: Array, x: Array, threat: Threat) -> Array:
    return jax.vmap(threat.extreme, (0, None))(slopes, x)
