"""One example's network with a line for each activation, through which coefficients pass back."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxrobust.bounds.allowance import CALL_WORK, SPARSE_WORK, THREAT_WORK, Allowance
from jaxrobust.bounds.layers import Layer
from jaxrobust.bounds.matrices import Diagonal, Kernel, Matrix, compact, dense, stacked, weigh
from jaxrobust.bounds.network import Network, Stop
from jaxrobust.bounds.problem import Block, Problem, Rows
from jaxrobust.bounds.region import Region
from jaxrobust.bounds.rounding import OWN_ERROR
from jaxrobust.bounds.values import Ends, Values, overlap

Parts = list[tuple[Any, Layer]]
"""A sum of layers, each with a factor for each of its elements."""

_CALLS_PER_STOP = 200
# The threat's own bound is the tightest, but is slow, and gains nothing from a row being sparse.
_MOST_ASKED = 256


class Line(NamedTuple):
    """A layer that is not affine, as a linear function of earlier layers and of neurons."""

    parts: Parts
    noise: np.ndarray
    neurons: list[tuple[int, np.ndarray, np.ndarray]]
    """For each block that it has: its number, the elements that are its neurons, their factors."""


class Lines:
    """It is filled in layer by layer, by `folding`."""

    def __init__(self, network: Network, region: Region, allowance: Allowance) -> None:
        self.network, self.region, self.allowance = network, region, allowance
        middle, reach = region.middle, region.radius + region.noise
        self.values = {network.layers[0]: Values.between(middle - reach, middle + reach, middle)}
        self.lines, self.blocks = dict[Stop, Line](), list[Block]()

    @property
    def problem(self) -> Problem:
        return Problem(self.region, tuple(self.blocks))

    def rows(self, parts: Parts, weights: sparse.csr_array) -> Rows:
        """One for each column of `weights`, which are on the sum of `parts`."""
        count, pending = weights.shape[1], dict[Stop, Matrix]()
        offset, noise = np.zeros((2, count))
        for factor, part in parts:
            own, on = self.values[part], Diagonal(factor).backward(weights)
            offset, noise = offset + on.T @ own.anchor, noise + weigh(on, own.noise)
            self._pass_back(part, on, pending)
        on_input = sparse.csr_array((len(self.region.middle), count))
        on_blocks = [sparse.csr_array((len(block.lower), count)) for block in self.blocks]
        for stop in reversed(self.network.stops):
            if (on := pending.pop(stop, None)) is None:
                continue
            self.allowance.spend(on.size * SPARSE_WORK + _CALLS_PER_STOP * CALL_WORK)
            if isinstance(stop, Kernel):
                self._pass_back(stop, stop.backward(on), pending)
            elif stop.inputs:
                line = self.lines[stop]
                noise += weigh(on, line.noise)
                for number, elements, factors in line.neurons:
                    on_blocks[number] = Diagonal(factors).backward(on[elements])
                for factor, part in line.parts:
                    self._pass_back(part, Diagonal(factor).backward(on), pending)
            else:
                noise += weigh(on, self.region.noise)
                on_input = Diagonal(self.region.radius).backward(on)
        on_earlier = stacked(on_blocks or [np.zeros((0, count))])
        on_input, on_earlier = (compact(_transposed(part)) for part in (on_input, on_earlier))
        from_neurons = abs(on_earlier) @ self.problem.column(lambda b: b.activation.radius)[:, 0]
        noise += OWN_ERROR * (np.abs(offset) + abs(on_input).sum(axis=1) + from_neurons)
        return Rows(on_input, on_earlier, offset, noise, noise + from_neurons)

    def ends(self, rows: Rows) -> Ends:
        ends = self.region.ends(rows.on_input)
        if not self.region.threat.is_box and len(rows.offset) <= _MOST_ASKED:
            on_input = dense(rows.on_input).T
            self.allowance.spend(on_input.size * THREAT_WORK)
            ends = overlap(ends, (self.region.least(on_input), -self.region.least(-on_input)))
        return rows.offset - rows.slack + ends[0], rows.offset + rows.slack + ends[1]

    def by_intervals(self, weights: sparse.csr_array) -> np.ndarray:
        """Lower bounds on sums of the logits, from the intervals of the last activations."""
        logits = self.network.layers[-1]
        own, pending = self.values[logits], dict[Stop, Matrix]()
        lower = weights.T @ own.anchor - weigh(weights, own.noise)
        self._pass_back(logits, weights, pending)
        for stop in reversed(self.network.stops):
            if (on := pending.pop(stop, None)) is None:
                continue
            if isinstance(stop, Kernel):
                self._pass_back(stop, stop.backward(on), pending)
            elif stop.inputs:
                own = self.values[stop]
                lower += on.T @ (own.centre - own.anchor) - weigh(on, own.radius)
            else:
                on_input, noise = dense(on).T * self.region.radius, weigh(on, self.region.noise)
                lower += self.ends(Rows(on_input, None, 0 * noise, noise, noise))[0]
        return lower

    def _pass_back(self, through: Stop, on: Matrix, pending: dict[Stop, Matrix]) -> None:
        for stop, link in self.network.links[through].items():
            share = on if link is None else link.backward(on)
            pending[stop] = pending[stop] + share if stop in pending else share


def _transposed(matrix: Matrix) -> Matrix:
    return matrix.T if isinstance(matrix, np.ndarray) else matrix.T.tocsr()
