"""What one example's layers can hold: intervals, and the allowance for the model's rounding."""

from typing import Any, NamedTuple

import numpy as np

from jaxrobust.bounds.layers import Affine
from jaxrobust.bounds.matrices import Matrices, through
from jaxrobust.bounds.rounding import FOLDED, LARGEST, UNIT, gamma

# One is for weights that were not float32, and one for all of our own work in float64.
_SPARE_ROUNDINGS = 2


Ends = tuple[np.ndarray, np.ndarray]


def overlap(a: Ends, b: Ends) -> Ends:
    return np.fmax(a[0], b[0]), np.fmin(a[1], b[1])


class Unbounded(Exception):
    """Some value may be too large for any proof, or may be no number at all."""


class Values(NamedTuple):
    """Of one layer, flat. Each field runs from the last layers that were not affine."""

    anchor: np.ndarray
    """The point that linear bounds are measured from."""
    centre: np.ndarray
    radius: np.ndarray
    """With `centre`, an interval that leaves out the `noise`."""
    size: np.ndarray
    """The total magnitude of the terms that each value is a sum of."""
    doubt: Any = FOLDED
    """What underflow may lose, and weights that the model computed."""
    roundings: int = 0
    """The most that one term goes through, in any order of summation."""
    open_terms: int = 1
    """The terms that XLA could merge into a later sum over axes."""

    @classmethod
    def between(cls, lower: np.ndarray, upper: np.ndarray, anchor: np.ndarray) -> "Values":
        size = np.maximum(np.maximum(-lower, upper), np.abs(anchor))
        if not (size < LARGEST).all():
            raise Unbounded
        return cls(anchor, (lower + upper) / 2, (upper - lower) / 2, size)

    @property
    def noise(self) -> np.ndarray:
        """How far the model's value may be from exact arithmetic on its own last activations."""
        share = gamma(self.roundings + _SPARE_ROUNDINGS)
        return share * self.size + (1 + share) * self.doubt

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        reach = self.radius + self.noise
        return self.centre - reach, self.centre + reach


def through_affine(layer: Affine, matrices: Matrices, inputs: list[Values]) -> Values:
    signed, unsigned = np.zeros((2, layer.size)), np.zeros((3, layer.size))
    for chain, own in zip(matrices.chains, inputs, strict=True):
        magnitudes = np.stack(np.broadcast_arrays(own.radius, own.size, own.doubt), axis=1)
        signed += through(chain, np.stack([own.anchor, own.centre], axis=1)).T
        unsigned += through(chain, magnitudes, absolute=True).T
    (anchor, centre), (radius, size, doubt) = signed + matrices.offset, unsigned
    unsure = matrices.offset_doubt + UNIT * np.abs(matrices.offset)
    if matrices.doubt:
        unsure = unsure + through(matrices.doubt, magnitudes[:, 1:].sum(1, keepdims=True))[:, 0]
    size += np.abs(matrices.offset) + unsure
    doubt += unsure + 2 * layer.terms * FOLDED
    # With the doubt, which factors whose product overflows make large.
    if not (size + doubt < LARGEST).all():
        raise Unbounded
    return Values(anchor, centre, radius, size, doubt, *_roundings(layer, matrices, inputs))


def _roundings(layer: Affine, matrices: Matrices, inputs: list[Values]) -> tuple[int, int]:
    """A product may start from its bias, and XLA drops idle layers and regroups the rest."""
    roundings, open_terms = max(i.roundings for i in inputs), max(i.open_terms for i in inputs)
    match layer.arithmetic:
        case "add":
            is_idle = len(inputs) == 1 and not np.any(matrices.offset)
            return sum(i.roundings for i in inputs) + 1, open_terms if is_idle else 2
        case "reduce":
            return roundings + layer.terms * open_terms, layer.terms * open_terms
        case "dot" | "convolve":
            # The zeros from dead ReLUs add no rounding.
            terms = min(layer.terms, int(np.count_nonzero(inputs[0].size))) + 1
            return roundings + terms, terms if layer.arithmetic == "dot" else 1
    return roundings + 2 * layer.terms, open_terms
