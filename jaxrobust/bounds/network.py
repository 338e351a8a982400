"""A graph's weights as data on the host, which is read once and serves every example."""

from functools import cached_property

import numpy as np
from scipy import sparse

from jaxrobust.bounds.formulas import Strip
from jaxrobust.bounds.layers import Affine, Curve, Layer, Maximum
from jaxrobust.bounds.matrices import Chain, Kernel, Matrices, Sparse, double, through
from jaxrobust.errors import UnsupportedOperation

_MOST_ENTRIES, _MOST_GROWTH = 2**27, 8

Stop = Layer | Kernel
"""Where coefficients stop on their way back: the input, a kernel or a layer that is not affine."""

Links = dict[Stop, Sparse | None]
"""A value's linear part, as a map from each of the nearest stops. None is the identity."""


class Network:
    """All that lies between two stops is merged into one sparse matrix."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers, self.stops = layers, list[Stop]()
        self.matrices: dict[Layer, Matrices] = {}
        self.links: dict[Stop, Links] = {}
        """Of each layer's result, and of each kernel's operand."""
        self.linear = {layers[0]}
        """The layers before the first activation."""
        self._entries = 0
        for layer in layers:
            if isinstance(layer, Affine):
                if self.linear.issuperset(layer.inputs):
                    self.linear.add(layer)
                self.matrices[layer] = layer.as_matrices()
                chains = zip(layer.inputs, self.matrices[layer].chains, strict=True)
                self.links[layer] = _summed([self._follow(*chain) for chain in chains])
            else:
                self.stops.append(layer)
                self.links[layer] = {layer: None}

    @cached_property
    def widest(self) -> int:
        """The most values at a stop, or in the patches of one."""
        kernels = [stop for stop in self.stops if isinstance(stop, Kernel)]
        return max(
            [*(stop.size for stop in self.stops), *(k.patches * len(k.weights) for k in kernels)]
        )

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        """The logits that the layers give a batch, as good as exactly."""
        values = {self.layers[0]: double(x.reshape(len(x), -1).T)}
        for layer in self.layers[1:]:
            inputs = [values[operand] for operand in layer.inputs]
            if isinstance(layer, Affine):
                found = self.matrices[layer]
                offset = np.reshape(found.offset, (-1, 1))
                values[layer] = sum(map(through, found.chains, inputs), offset)
            elif isinstance(layer, Maximum):
                values[layer] = np.maximum(*(inputs[1:] or (inputs[0], 0)))
            elif isinstance(layer, Curve):
                values[layer] = layer.formula.enclose(Strip(inputs[0].T)).centre.T
            else:
                values[layer] = inputs[0] * inputs[1]
        return values[self.layers[-1]].T

    def _follow(self, operand: Layer, chain: Chain) -> Links:
        links = self.links[operand]
        for step in chain:
            if isinstance(step, Kernel):
                links = self._stop_at(step, links)
                continue
            held = step.matrix.nnz + sum(link.matrix.nnz for link in links.values() if link)
            # Merging can square a layer's size, as where a mean is spread back over its terms.
            if _entries_after(step, links) > _MOST_GROWTH * held:
                links = self._stop_at(Kernel(np.ones((1, 1)), step.matrix.shape[1]), links)
            self._entries += _entries_after(step, links)
            if self._entries > _MOST_ENTRIES:
                raise UnsupportedOperation(f"layers with over {_MOST_ENTRIES:,} connections in all")
            links = {stop: _after(step, link) for stop, link in links.items()}
        return links

    def _stop_at(self, kernel: Kernel, operand: Links) -> Links:
        self.stops.append(kernel)
        self.links[kernel] = operand
        return {kernel: None}


def _entries_after(step: Sparse, links: Links) -> int:
    """At most, and without multiplying them."""
    by_row = sum(np.diff(link.matrix.indptr) if link else 1 for link in links.values())
    return int(np.broadcast_to(by_row, step.matrix.shape[1])[step.matrix.indices].sum())


def _after(step: Sparse, link: Sparse | None) -> Sparse | None:
    matrix = step.matrix if link is None else step.matrix @ link.matrix
    rows, columns = matrix.shape
    if rows == columns == matrix.nnz and not (matrix != _identity(rows)).nnz:
        return None
    return step if link is None else Sparse(matrix)


def _summed(parts: list[Links]) -> Links:
    total: Links = {}
    for part in parts:
        for stop, link in part.items():
            if stop in total:
                terms = (_matrix(stop, each) for each in (link, total[stop]))
                link = Sparse(next(terms) + next(terms))
            total[stop] = link
    return total


def _matrix(stop: Stop, link: Sparse | None) -> sparse.csr_array:
    return _identity(stop.size) if link is None else link.matrix


def _identity(size: int) -> sparse.csr_array:
    return sparse.eye_array(size, format="csr")
