"""Square (Andriushchenko et al., arXiv:1912.00049; for L1, Croce and Hein, arXiv:2103.01208)."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import Attack, Problem
from jaxrobust.attacks.pgd import Best
from jaxrobust.core.rows import fold_keys, where_rows
from jaxrobust.core.shapes import Counts, Inputs, Keys, Scalar
from jaxrobust.errors import InputError, check_count
from jaxrobust.threats import Threat

# The window's area halves after each of these steps, in a run as long as the paper's.
_PAPERS_QUERIES = 10_000
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
# On a schedule for fewer queries, the windows shrink before large ones have done their work.
_SHORTEST = 1000
# In L2 and L1 the first pattern has this many bumps along each side.
_TILES = 5


class _SquareState(NamedTuple):
    step: Array
    best: Best
    queries: Array


@dataclass(frozen=True)
class Square(Attack):
    """Random search that redraws one window at a time. It reads logits and no gradients.

    Andriushchenko et al., arXiv:1912.00049; for L1, Croce and Hein, arXiv:2103.01208. Channels may
    be first or last. Inputs that are not images are treated as one: a vector as a column of pixels.

    Args:
        queries: The most model evaluations per example.
        initial_share: The share of the image that the first windows cover.
        rescale: Fit the shrinking of the windows to `queries`, if over 1,000, and not to 10,000.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> attack = jrb.attacks.Square(queries=100)
        >>> jrb.run_attack(model, [[0.55], [0.9]], [1, 1], jrb.Linf(0.1), attack).success
        array([ True, False])
    """

    needs_gradients: ClassVar[bool] = False

    queries: int = 5000
    _: KW_ONLY
    initial_share: float = 0.8
    rescale: bool = True

    def __post_init__(self) -> None:
        check_count("queries", self.queries)
        if not 0 < self.initial_share <= 1:
            raise InputError(f"initial_share must be in (0, 1], got {self.initial_share}")

    def search(self, problem: Problem) -> tuple[Inputs, Counts]:
        best, queries = self.improve(problem, Best.none(problem.x), 0, self.queries)
        return best.x, queries

    def improve(
        self, problem: Problem, best: Best, first: Scalar | int, end: Scalar | int
    ) -> tuple[Best, Counts]:
        """Take the steps from `first` up to `end`, and count the queries that they needed."""
        x, threat, keys = problem.x, problem.threat, problem.keys
        score = problem.objective(losses.margin if problem.target is None else losses.log_odds)

        def step(state: _SquareState) -> _SquareState:
            index, best, queries = state
            trial = self.propose(threat, x, best.x, keys, index)
            value, success = score(trial)
            better = ~best.success & (success | (value > best.value) | (best.value == -jnp.inf))
            kept = where_rows(better, Best(trial, value, success), best)
            return _SquareState(index + 1, kept, queries + ~best.success)

        def unfinished(state: _SquareState) -> Array:
            return (state.step < end) & ~state.best.success.all()

        start = _SquareState(jnp.int32(first), best, jnp.zeros(len(x), jnp.int32))
        return lax.while_loop(unfinished, step, start)[1:]

    def propose(
        self, threat: Threat, x: Inputs, current: Inputs, keys: Keys, index: Scalar
    ) -> Inputs:
        """The point to query at step `index`, from the best so far. Step 0 starts afresh."""
        initial, redraw = threat.variant("Square", **_FORMS)
        axis, keys = channel_axis(x), fold_keys(keys, index)
        change = jnp.moveaxis(current - x, axis, -1)
        redraw = partial(redraw, share=self._share(index))
        delta, eps = change.reshape(len(x), *image_shape(change)), threat.radius(x)
        delta = lax.cond(index == 0, jax.vmap(initial), jax.vmap(redraw), keys, delta, eps)
        return threat.project(x + jnp.moveaxis(delta.reshape(change.shape), -1, axis), x)

    def _share(self, index: Scalar) -> Array:
        pace = _PAPERS_QUERIES / max(self.queries, _SHORTEST) if self.rescale else 1
        halvings = jnp.sum(jnp.floor(jnp.float32(index - 1) * pace) > jnp.array(_HALVINGS))
        return self.initial_share / 2.0**halvings


def channel_axis(x: Array) -> int:
    """An image's channels are fewer than its sides, and seldom as many as its height."""
    return 1 if x.ndim > 3 and x.shape[2] != x.shape[1] < x.shape[-1] else -1


def image_shape(x: Array) -> tuple[int, int, int]:
    """The height, width and channels as which Square sees each row of `x`."""
    *leading, width, channels = x.shape[1:] + (1,) * (4 - x.ndim)
    return math.prod(leading), width, channels


def window(shape: tuple[int, ...], sides: Array, place: Array) -> tuple[Array, Array, Array]:
    """Each pixel's row and column within a window placed by two uniform draws, and its mask."""
    corner = jnp.floor(place * (jnp.array(shape[:2]) - sides + 1))
    rows = jnp.arange(shape[0], dtype=jnp.float32)[:, None, None] - corner[0]
    columns = jnp.arange(shape[1], dtype=jnp.float32)[:, None] - corner[1]
    return rows, columns, (rows >= 0) & (rows < sides[0]) & (columns >= 0) & (columns < sides[1])


def window_sides(shape: tuple[int, ...], share: Array, *, odd: bool = False) -> Array:
    """A square of that share of the area, stretched where the image is too narrow for it."""
    size = jnp.float32(jnp.array(shape[:2]))
    area = share * shape[0] * shape[1]
    sides = jnp.round(jnp.maximum(jnp.sqrt(area), area / size[::-1]))
    if odd and min(shape[:2]) >= 3:
        sides = jnp.maximum(sides // 2 * 2 + 1, 3)
    return jnp.clip(sides, 1, size)


def _signs(draws: Array) -> Array:
    return jnp.where(draws < 0.5, -1.0, 1.0)


def _length(values: Array, order: float, axis: tuple[int, ...] = (0, 1)) -> Array:
    return jnp.sum(jnp.abs(values) ** int(order), axis, keepdims=True) ** (1 / order)


def _unit(values: Array, order: float, axis: tuple[int, ...] = (0, 1)) -> Array:
    return values / jnp.maximum(_length(values, order, axis), 1e-30)


def _dipole(
    rows: Array, columns: Array, sides: Array, turn: Array, order: float
) -> tuple[Array, Array]:
    """The paper's bump that falls off from the centre of each half of a window, and the half."""
    across, along = jnp.where(turn, columns, rows), jnp.where(turn, rows, columns)
    depth, width = jnp.where(turn, sides[::-1], sides)
    upper = across < depth // 2
    half = jnp.where(upper, depth // 2, depth - depth // 2)
    centre = half // 2 + jnp.where(upper, 0, depth // 2)
    ring = jnp.maximum(jnp.abs(across - centre), jnp.abs(along - width // 2))
    last_ring = jnp.maximum(half // 2, width // 2)

    def tail(first: Array) -> Array:
        """The sum of k^-p from `first` on, by Euler-Maclaurin; p is 2 in L2 and 4 in L1."""
        k = 1 / (first + 1)
        if order == 2:
            return first**-2 + k + k**2 / 2 + k**3 / 6
        return first**-4 + k**3 / 3 + k**4 / 2 + k**5 / 3

    return jnp.maximum(tail(ring + 1) - tail(last_ring + 2), 0.0), upper


def _stripes(key: Array, delta: Array, eps: Array) -> Array:
    height, width, channels = delta.shape
    draws = jax.random.uniform(key, (1 if width > 1 else height, width, channels))
    return jnp.broadcast_to(eps * _signs(draws), delta.shape)


def _tiles(key: Array, delta: Array, eps: Array, order: float) -> Array:
    height, width, channels = delta.shape
    sides = [max(size // _TILES, 1) for size in (height, width)]
    rows, columns = jnp.arange(height)[:, None, None], jnp.arange(width)[:, None]
    draws = jax.random.uniform(key, (height // sides[0] + 1, width // sides[1] + 1, channels + 1))
    draws = draws[rows[..., 0] // sides[0], columns[:, 0] // sides[1]]
    turn, size = draws[0, 0, -1] < 0.5, jnp.float32(jnp.array(sides))
    within = jnp.float32(rows % sides[0]), jnp.float32(columns % sides[1])
    bump, upper = _dipole(*within, size, turn, order)
    pattern = _unit(jnp.where(upper, bump, -bump) * _signs(draws[..., :-1]), order, (0, 1, 2))
    # In L1 the pattern starts outside the ball, so that its projection is sparse.
    return pattern * (eps if order == 2 else jnp.maximum(2 * eps, _TILES**2 * channels))


def _repaint(key: Array, delta: Array, eps: Array, share: Array) -> Array:
    draws = jax.random.uniform(key, (2 + delta.shape[2],), jnp.float32)
    *_, inside = window(delta.shape, window_sides(delta.shape, share), draws[:2])
    return jnp.where(inside, eps * _signs(draws[2:]), delta)


def _move_mass(key: Array, delta: Array, eps: Array, share: Array, order: float) -> Array:
    """Empty one window, and spend what that frees on a new pattern in another."""
    channels = delta.shape[2]
    draws = jax.random.uniform(key, (5 + channels,), jnp.float32)
    sides = window_sides(delta.shape, share, odd=True)
    rows, columns, filled = window(delta.shape, sides, draws[:2])
    *_, emptied = window(delta.shape, sides, draws[2:4])
    bump, upper = _dipole(rows, columns, sides, draws[4] < 0.5, order)
    halves = _unit(bump * (filled & upper), order) - _unit(bump * (filled & ~upper), order)
    pattern = _unit(_unit(halves, order) * _signs(draws[5:]) + _unit(delta * filled, order), order)
    unused = jnp.maximum(eps**order - _length(delta, order, (0, 1, 2)) ** order, 0.0)
    freed = _length(delta * (filled | emptied), order) ** order
    budget = (unused / channels + freed) ** (1 / order)
    if order == 1:
        return jnp.where(filled, pattern * budget * channels, delta * ~emptied)
    return eps * _unit(jnp.where(filled, pattern * budget, delta * ~emptied), order, (0, 1, 2))


# For each norm: the first pattern, and the change at each later step.
_FORMS: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "linf": (_stripes, _repaint),
    "l2": (partial(_tiles, order=2.0), partial(_move_mass, order=2.0)),
    "l1": (partial(_tiles, order=1.0), partial(_move_mass, order=1.0)),
}
