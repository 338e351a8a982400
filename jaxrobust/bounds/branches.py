"""A batch of branches. Each is one rival class, with intervals for the features and the neurons."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.bounds.ascent import Splits, Tuning
from jaxrobust.bounds.problem import Domain


class Branches(NamedTuple):
    """The last axis of each array is the branch."""

    rival: np.ndarray
    domain: Domain
    """Its intervals for the features are None if they are the whole box's."""
    splits: Splits
    tuning: Tuning
    estimate: Any = None
    """Its latest bound, which may not have been checked."""
    choice: Any = None
    """The neuron or the feature to divide next; -1 if there is none."""
    point: Any = None
    """Where to divide it."""
    needs: Any = None
    """A guess at how many more splits would close it."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in jax.tree.leaves(self))

    def split(self) -> "Branches":
        """Both sides of each one's neuron."""
        children, signs = self._doubled(), np.array([1, -1], np.float32).repeat(len(self.rival))
        _divide(children.domain.lower, children.domain.upper, self.choice, self.point)
        new = np.tile(np.int32(self.choice), 2), signs, np.tile(self.point, 2)
        splits = Splits(*map(np.vstack, zip(children.splits, new, strict=True)))
        pushes = np.vstack([children.tuning.pushes, 0 * signs])
        return children._replace(splits=splits, tuning=children.tuning._replace(pushes=pushes))

    def halved(self) -> "Branches":
        """Both sides of each one's feature."""
        children = self._doubled()
        box = children.domain.input_lower, children.domain.input_upper
        _divide(*box, self.choice, self.point)
        return children

    def _doubled(self) -> "Branches":
        kept = self._replace(estimate=None, choice=None, point=None, needs=None)
        return jax.tree.map(lambda part: np.concatenate([part, part], axis=-1), kept)


def _divide(lower: np.ndarray, upper: np.ndarray, rows: np.ndarray, points: np.ndarray) -> None:
    """In place. The first half of the columns keep what is above, and the rest what is below."""
    above, below = (rows, np.arange(len(rows))), (rows, len(rows) + np.arange(len(rows)))
    lower[above] = upper[below] = np.clip(points, lower[above], upper[above])


def joined(parts: list[Branches]) -> Branches:
    """Those with fewer splits get empty ones."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        rows = max(map(len, arrays)) if arrays[0].ndim == 2 else 0
        filled = (np.pad(a, [(0, rows - len(a)), (0, 0)]) if len(a) < rows else a for a in arrays)
        return np.concatenate(list(filled), axis=-1)

    whole = jax.tree.map(join, *parts)
    used = np.count_nonzero(whole.splits.sign.any(axis=1))
    splits, pushes = jax.tree.map(lambda part: part[:used], (whole.splits, whole.tuning.pushes))
    return whole._replace(splits=splits, tuning=whole.tuning._replace(pushes=pushes))
