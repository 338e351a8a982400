"""Linear layers as arrays on the host, in float64, where nothing has to be compiled.

Values and coefficients are flat, with one column for each. A convolution is never written out: it
is a sparse matrix that gathers its patches, and one small kernel for all of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import sparse

Matrix = Any
"""A NumPy array, or a SciPy one of compressed rows."""

# With more than this share of its entries in use, a matrix is quicker as a dense one.
_DENSE_SHARE = 0.2


def namespace(array: Any) -> Any:
    """NumPy or jax.numpy, for code that runs in both."""
    return np if isinstance(array, np.ndarray) else jnp


def clip(values: Any, lower: Any, upper: Any) -> Any:
    """Several times as fast as NumPy's own."""
    xp = namespace(values if np.ndim(values) else lower)
    return xp.minimum(xp.maximum(values, lower), upper)


def dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def stacked(parts: Sequence[Matrix]) -> Matrix:
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate([dense(part) for part in parts])
    return sparse.vstack(parts, format="csr")


def weigh(coefficients: Matrix, sizes: np.ndarray) -> np.ndarray:
    """For each column, the sum of its magnitudes times `sizes`. SciPy's `abs` would sort first."""
    if isinstance(coefficients, np.ndarray):
        return sizes @ np.abs(coefficients)
    rows = coefficients.tocsr()
    terms = np.abs(rows.data) * np.repeat(sizes, np.diff(rows.indptr))
    return np.bincount(rows.indices, terms, rows.shape[1])


def single(array: Any) -> Any:
    """In single precision, which is enough for a search."""
    return np.asarray(array, np.float32)


def double(array: Any) -> Any:
    return np.asarray(array, np.float64)


def compact(matrix: Matrix) -> Matrix:
    is_full = sparse.issparse(matrix) and matrix.size > _DENSE_SHARE * math.prod(matrix.shape)
    return dense(matrix) if is_full else matrix


@dataclass(frozen=True, eq=False)
class Sparse:
    matrix: sparse.csr_array

    def __post_init__(self) -> None:
        # Or SciPy would sort it in place at some later use, while another thread reads it.
        self.matrix.sum_duplicates()

    def forward(self, values: np.ndarray) -> np.ndarray:
        return self.matrix @ values

    def backward(self, coefficients: Matrix) -> Matrix:
        return self._transposed.matrix @ coefficients

    @cached_property
    def absolute(self) -> "Sparse":
        return Sparse(abs(self.matrix)) if (self.matrix.data < 0).any() else self

    @cached_property
    def _transposed(self) -> "Sparse":
        return Sparse(self.matrix.T.tocsr())


@dataclass(frozen=True, eq=False)
class Kernel:
    """The same weights, of shape (taps, outputs), applied to each of some consecutive patches."""

    weights: np.ndarray
    patches: int

    @property
    def size(self) -> int:
        return self.patches * self.weights.shape[1]

    def forward(self, values: np.ndarray) -> np.ndarray:
        return self._each(self.weights.T, values)

    def backward(self, coefficients: Matrix) -> Matrix:
        if self.patches == 1 or isinstance(coefficients := compact(coefficients), np.ndarray):
            return self._each(self.weights, dense(coefficients))
        taps, outputs = self.weights.shape
        used = coefficients.tobsr(blocksize=(outputs, 1))
        blocks = (used.data[..., 0] @ self.weights.T)[..., None]
        shape = self.patches * taps, coefficients.shape[1]
        return sparse.bsr_array((blocks, used.indices, used.indptr), shape=shape).tocsr()

    @cached_property
    def absolute(self) -> "Kernel":
        return Kernel(np.abs(self.weights), self.patches)

    def _each(self, matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
        count = columns.shape[1]
        results = matrix @ columns.reshape(self.patches, matrix.shape[1], count)
        return results.reshape(self.patches * len(matrix), count)


@dataclass(frozen=True, eq=False)
class Diagonal:
    scales: Any
    """One for each row, or one for all."""

    def backward(self, coefficients: Matrix) -> Matrix:
        scales = np.broadcast_to(self.scales, coefficients.shape[0])
        if isinstance(coefficients, np.ndarray):
            return scales[:, None] * coefficients
        scaled = sparse.csr_array(coefficients, copy=True)
        scaled.data *= np.repeat(scales, np.diff(scaled.indptr))
        scaled.eliminate_zeros()
        return scaled


Chain = tuple[Sparse | Kernel, ...]
"""Maps that are applied one after another."""


class Matrices(NamedTuple):
    """An affine layer: a chain for each input, and a constant that is added to their sum."""

    chains: tuple[Chain, ...]
    offset: Any = 0.0
    offset_doubt: Any = 0.0
    """How far the offset may be from what the model computes from its weights."""
    doubt: Chain | None = None
    """The same for the weights of its one chain."""


def through(chain: Chain, values: np.ndarray, *, absolute: bool = False) -> np.ndarray:
    for link in chain:
        values = (link.absolute if absolute else link).forward(values)
    return values


def gather(table: np.ndarray, size: int, weights: Any = 1.0) -> Sparse:
    """Each result is the weighted sum of the inputs that its row of `table` names. -1 is none."""
    is_used = table >= 0
    starts = np.concatenate([[0], is_used.sum(axis=1).cumsum()])
    entries = np.broadcast_to(np.float64(weights), table.shape)[is_used]
    return Sparse(sparse.csr_array((entries, table[is_used], starts), shape=(len(table), size)))


def places(shape: Sequence[int]) -> np.ndarray:
    """An array of that shape that holds each element's own flat index."""
    return np.arange(math.prod(shape)).reshape(shape)


def grouped(array: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    """With one axis for each group of its axes."""
    sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose([axis for group in groups for axis in group]).reshape(sizes)


class Window(NamedTuple):
    """How a window slides along one axis."""

    width: int
    places: int
    stride: int
    padding: int
    input_gap: int
    window_gap: int


def windows(table: np.ndarray, axes: Sequence[Window]) -> np.ndarray:
    """Each of the last axes becomes two: the window's place, and the tap in it. Padding is -1."""
    for number, window in enumerate(axes):
        axis = table.ndim - len(axes) + number
        starts = np.arange(window.places)[:, None] * window.stride - window.padding
        at, between = np.divmod(
            starts + np.arange(window.width) * window.window_gap, window.input_gap
        )
        is_inside = (between == 0) & (at >= 0) & (at < table.shape[axis])
        padding = np.full((*table.shape[:axis], 1, *table.shape[axis + 1 :]), -1)
        table = np.concatenate([table, padding], axis).take(np.where(is_inside, at, -1), axis)
    return table


def product(table: np.ndarray, weights: np.ndarray, results: np.ndarray, size: int) -> Chain:
    """A matrix product in each of several groups.

    `table` (groups, patches, taps) names its inputs, `weights` is (groups, taps, outputs), and
    `results` (groups, patches, outputs) says where each result goes.
    """
    order = np.argsort(results.ravel())
    if len(weights) == 1 and weights.size:
        kernel = Kernel(weights[0], table.shape[1])
        return gather(table.reshape(-1, 1), size), kernel, gather(order[:, None], len(order))
    spread = np.broadcast_arrays(table[:, :, None], weights.swapaxes(1, 2)[:, None])
    table, weights = (part.reshape(len(order), table.shape[2])[order] for part in spread)
    return (gather(table, size, weights),)
