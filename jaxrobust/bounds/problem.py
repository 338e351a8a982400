"""One example's network, folded down to the neurons that are not as good as linear.

    z = offset + on_input @ t + on_earlier @ e, give or take noise;    e = activation(z)

Here t is the place in the box. Each block of neurons depends only on the blocks before it.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.bounds.activations import Activation, Relu
from jaxrobust.bounds.matrices import Matrix, dense
from jaxrobust.bounds.region import Region
from jaxrobust.bounds.tiles import Tiles


class Objective(NamedTuple):
    """Linear functions of t and e, one in each column."""

    on_input: Any
    on_neurons: Any
    constant: Any


class Rows(NamedTuple):
    """Some values, as linear functions of t and e."""

    on_input: Matrix
    on_earlier: Matrix
    offset: np.ndarray
    noise: np.ndarray
    slack: np.ndarray
    """The noise, and the most that e can add."""

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(*(part[rows] for part in self))

    def objective(self, rows: np.ndarray, signs: Any = 1.0, neurons: int = 0) -> Objective:
        """Functions that those values, times their signs, are never below."""
        on_input, on_earlier = (np.multiply(dense(m[rows]).T, signs, order="C") for m in self[:2])
        later = np.zeros((max(neurons - len(on_earlier), 0), len(rows)))
        constant = signs * self.offset[rows] - self.noise[rows]
        return Objective(on_input, np.vstack([on_earlier, later]), constant)


class Domain(NamedTuple):
    """What is known of t and z: for all bounds in one column, or for each in its own."""

    input_lower: Any
    input_upper: Any
    lower: Any
    upper: Any


class Weights(NamedTuple):
    """A problem as a pytree. Its vectors are columns."""

    on_input: Tiles
    sizes: Tiles
    """The magnitudes of `on_input`."""
    on_earlier: tuple[Tiles, ...]
    """For each block, as are the activations."""
    activations: tuple[Activation, ...]
    offset: Any
    noise: Any
    slack: Any
    reach: Any
    """Each row's sum of `sizes`."""

    @property
    def blocks(self) -> list[tuple[slice, Tiles, Activation]]:
        """Each with its place among the neurons."""
        ends = np.cumsum([0, *(len(activation.slope) for activation in self.activations)]).tolist()
        places = itertools.starmap(slice, itertools.pairwise(ends))
        return list(zip(places, self.on_earlier, self.activations, strict=True))

    @property
    def size(self) -> int:
        return self.on_input.size + sum(tiles.size for tiles in self.on_earlier)


@dataclass(frozen=True, eq=False)
class Block:
    rows: Rows
    activation: Activation
    lower: np.ndarray
    upper: np.ndarray

    @cached_property
    def weights(self) -> Weights:
        on_input, on_earlier = Tiles.of(self.rows.on_input), Tiles.of(self.rows.on_earlier)
        vectors = *self.rows[2:], abs(self.rows.on_input).sum(axis=1)
        tiles = on_input, jax.tree.map(np.abs, on_input), (on_earlier,)
        return Weights(*tiles, (self.activation,), *(vector[:, None] for vector in vectors))

    @cached_property
    def rough_weights(self) -> Weights:
        return jax.tree.map(np.float32, self.weights)


@dataclass(frozen=True, eq=False)
class Problem:
    region: Region
    blocks: tuple[Block, ...]

    def column(self, of_block: Callable[[Block], np.ndarray]) -> np.ndarray:
        """One number for each neuron."""
        return np.concatenate([[], *(of_block(block).ravel() for block in self.blocks)])[:, None]

    def or_idle(self) -> "Problem":
        """With no neurons, the same with one that does nothing, so the search has no empty case."""
        if self.blocks:
            return self
        zero, features = np.zeros(1), len(self.region.middle)
        rows = Rows(np.zeros((1, features)), np.zeros((1, 0)), zero, zero, zero)
        return Problem(self.region, (Block(rows, Relu.on(zero[None], zero[None]), zero, zero),))

    @cached_property
    def whole(self) -> Domain:
        ones = np.ones((len(self.region.middle), 1))
        return Domain(-ones, ones, self.column(lambda b: b.lower), self.column(lambda b: b.upper))

    @property
    def neurons(self) -> int:
        return len(self.whole.lower)

    @cached_property
    def weights(self) -> Weights:
        return _joined([block.weights for block in self.blocks])

    @cached_property
    def rough_weights(self) -> Weights:
        """In float32, for the search."""
        return _joined([block.rough_weights for block in self.blocks])


def _joined(blocks: list[Weights]) -> Weights:
    fields: list[Any] = [
        [block[field] for block in blocks] for field in range(len(Weights._fields))
    ]
    vectors = (np.vstack([np.zeros((0, 1), np.float32), *parts]) for parts in fields[4:])
    on_input, sizes = map(Tiles.stacked, fields[:2])
    return Weights(on_input, sizes, sum(fields[2], ()), sum(fields[3], ()), *vectors)
