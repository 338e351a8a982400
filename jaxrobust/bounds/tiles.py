"""A matrix as a few dense tiles. A convolution's rows touch only a band of its columns."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrobust.bounds.matrices import Matrix, dense, namespace

# Fewer rows than this make a poor matrix product, and more of them widen the band.
_ROWS = 128
# Two tiles become one if that adds no more than this share of entries.
_WASTE = 1.4


def spans(matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Each row's first column in use, and the one after its last."""
    count, width = matrix.shape
    firsts, ends = np.full(count, width), np.zeros(count, int)
    if not isinstance(matrix, np.ndarray):
        rows = np.flatnonzero(np.diff(matrix.indptr))
        firsts[rows] = np.minimum.reduceat(matrix.indices, matrix.indptr[rows])
        ends[rows] = np.maximum.reduceat(matrix.indices, matrix.indptr[rows]) + 1
    elif width:
        used = matrix != 0
        firsts, ends = used.argmax(axis=1), width - used[:, ::-1].argmax(axis=1)
    return firsts, ends


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Tiles:
    """Each tile has rows of its own, and together they have them all, in order."""

    columns: tuple[tuple[int, int], ...]
    values: tuple[Any, ...]

    @classmethod
    def of(cls, matrix: Matrix) -> "Tiles":
        boxes, needed, (firsts, ends) = list[tuple[int, int, int, int]](), 0, spans(matrix)
        for top in range(0, matrix.shape[0], _ROWS):
            bottom = min(top + _ROWS, matrix.shape[0])
            right = int(ends[top:bottom].max())
            left = min(int(firsts[top:bottom].min()), right)
            own = (bottom - top) * (right - left)
            if boxes:
                above, _, before, after = boxes[-1]
                merged = above, bottom, min(left, before), max(right, after)
                if (bottom - above) * (merged[3] - merged[2]) <= _WASTE * (needed + own):
                    boxes[-1], needed = merged, needed + own
                    continue
            boxes.append((top, bottom, left, right))
            needed = own
        values = tuple(np.ascontiguousarray(dense(matrix[a:b, c:d])) for a, b, c, d in boxes)
        return cls(tuple(box[2:] for box in boxes), values)

    @classmethod
    def single(cls, matrix: np.ndarray) -> "Tiles":
        return cls(((0, matrix.shape[1]),), (matrix,))

    @classmethod
    def stacked(cls, parts: list["Tiles"]) -> "Tiles":
        return cls(sum((p.columns for p in parts), ()), sum((p.values for p in parts), ()))

    @property
    def size(self) -> int:
        return sum(tile.size for tile in self.values)

    def whole(self, width: int) -> np.ndarray:
        tiles = zip(self.columns, self.values, strict=True)
        return np.vstack(
            [np.pad(tile, [(0, 0), (left, width - right)]) for (left, right), tile in tiles]
        )

    def times(self, columns: Any) -> Any:
        tiles = zip(self.columns, self.values, strict=True)
        parts = [tile @ columns[left:right] for (left, right), tile in tiles]
        return namespace(columns).concat(parts) if parts else columns[:0]

    def add_transposed(self, total: Any, weights: Any) -> Any:
        """`total` plus the transpose times `weights`. A NumPy `total` is changed in place."""
        top = 0
        for (left, right), tile in zip(self.columns, self.values, strict=True):
            part, top = tile.T @ weights[top : top + len(tile)], top + len(tile)
            if isinstance(total, np.ndarray):
                total[left:right] += part
            else:
                total = total.at[left:right].add(part)
        return total

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.values, self.columns

    @classmethod
    def tree_unflatten(cls, columns: Any, values: Any) -> "Tiles":
        return cls(columns, tuple(values))
