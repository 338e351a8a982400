"""Fold one example's network into a `Problem`, layer by layer.

Each activation becomes a straight line, plus what it adds to that line. Most ReLUs add nothing. The
inputs of the others are found as rows, by passing coefficients back through the lines; the range of
a row is then the bound of Wong and Kolter (arXiv:1711.00851), which `refine` may improve.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxrobust.bounds import formulas
from jaxrobust.bounds.activations import Band, Relu
from jaxrobust.bounds.layers import Affine, Curve, Layer, Maximum, Product
from jaxrobust.bounds.lines import Line, Lines, Parts
from jaxrobust.bounds.matrices import stacked
from jaxrobust.bounds.problem import Block, Problem, Rows
from jaxrobust.bounds.rounding import FOLDED, OWN_ERROR, UNIT
from jaxrobust.bounds.tiles import spans
from jaxrobust.bounds.values import Ends, Values, overlap, through_affine

Refine = Callable[[Problem, Rows], Ends]
"""Better ends for rows that depend on that problem's neurons."""

# Rows go back a few at a time, so that their coefficients stay within about this many numbers.
_COEFFICIENTS_AT_ONCE = 2**24
# An entry of a row is also in tiles, of signed values and of magnitudes, in both precisions.
_BYTES_PER_ENTRY = 48
_SQUARE = partial(Band.on, enclose=formulas.square)


class _Activated(NamedTuple):
    """An activation's result, for every element."""

    activation: Any
    anchor: np.ndarray
    noise: np.ndarray
    """What the elements that did not become neurons add to their lines."""
    block: int
    neurons: np.ndarray


@dataclass
class Fold:
    lines: Lines
    most_rows: int
    """For each layer; its other elements keep their intervals."""
    refine: Refine | None
    known: dict[Layer, Ends]
    """The ends of activations' inputs. An earlier fold's save work, and this one adds its own."""
    entries: int = 0

    def run(self) -> Lines:
        for layer in self.lines.network.layers[1:]:
            _RULES[type(layer)](self, layer)
        return self.lines

    def _affine(self, layer: Affine) -> None:
        values, matrices = self.lines.values, self.lines.network.matrices[layer]
        values[layer] = through_affine(layer, matrices, [values[each] for each in layer.inputs])

    def _maximum(self, layer: Maximum) -> None:
        gap, *pair = layer.inputs
        self.known[gap] = ends = self._ends(gap)
        found = self._activate([(1.0, gap)], 0.0, ends, Relu.on)
        parts, anchor = [(found.activation.slope[:, 0], gap)], found.anchor
        ends = np.maximum(ends[0], 0), np.maximum(ends[1], 0)
        if pair:
            # A box round the first layer would forget that the threat is a ball.
            in_ball = () if self.lines.region.threat.is_box else self.lines.network.linear
            a, b = (self._narrow_ends(v) if v in in_ball else self._ends(v) for v in pair)
            larger = np.maximum(a[0], b[0]), np.maximum(a[1], b[1])
            ends = overlap((b[0] + ends[0], b[1] + ends[1]), larger)
            parts, anchor = [*parts, (1.0, pair[1])], anchor + self.lines.values[pair[1]].anchor
        self._add(layer, parts, [(1.0, found)], anchor, ends)

    def _curve(self, layer: Curve) -> None:
        (source,) = layer.inputs
        self.known[source] = ends = self._ends(source)
        jitter = 2 * self.lines.values[source].noise * layer.formula.reuses_a_value
        band = partial(Band.on, enclose=layer.formula.enclose, jitter=jitter)
        found = self._activate([(1.0, source)], 0.0, ends, band)
        parts = [(found.activation.slope[:, 0], source)]
        self._add(layer, parts, [(1.0, found)], found.anchor, found.activation.output_ends())

    def _product(self, layer: Product) -> None:
        """With each factor rescaled to run from -1 to 1, a * b is ((a + b)^2 - (a - b)^2) / 4."""
        (a, b), values = layer.inputs, self.lines.values
        ends = np.array([self._narrow_ends(a), self._narrow_ends(b)])
        (centre_a, centre_b), (radius_a, radius_b) = ends.mean(axis=1), np.ptp(ends, axis=1) / 2
        on_a, on_b, squares = centre_b, centre_a, []
        anchor = on_a * values[a].anchor + on_b * values[b].anchor - centre_a * centre_b
        for sign in 1, -1:
            parts: Parts = [(1 / radius_a, a), (sign / radius_b, b)]
            shift = -centre_a / radius_a - sign * centre_b / radius_b
            reach = np.full(layer.size, 2 + 8 * UNIT)
            found = self._activate(parts, shift, (-reach, reach), _SQUARE)
            factor = sign * radius_a * radius_b / 4
            slope = factor * found.activation.slope[:, 0]
            on_a, on_b = on_a + slope / radius_a, on_b + sign * slope / radius_b
            anchor = anchor + factor * found.anchor
            squares.append((factor, found))
        corners = (ends[0][:, None] * ends[1]).reshape(4, -1)
        noise = 8 * UNIT * np.abs(corners).max(axis=0) + formulas.REGROUPED
        own = corners.min(axis=0) - noise, corners.max(axis=0) + noise
        self._add(layer, [(on_a, a), (on_b, b)], squares, anchor, own, noise)

    def _add(
        self,
        layer: Layer,
        parts: Parts,
        activated: list[tuple[Any, _Activated]],
        anchor: np.ndarray,
        ends: Ends,
        noise: Any = 0.0,
    ) -> None:
        self.lines.values[layer] = own = Values.between(*ends, anchor)
        noise = noise + self._noise(parts) + OWN_ERROR * own.size + FOLDED
        noise = noise + sum(np.abs(factor) * found.noise for factor, found in activated)
        neurons = [
            (found.block, found.neurons, np.broadcast_to(factor, layer.size)[found.neurons])
            for factor, found in activated
            if len(found.neurons)
        ]
        self.lines.lines[layer] = Line(parts, noise, neurons)

    def _noise(self, parts: Parts) -> Any:
        return sum(np.abs(factor) * self.lines.values[part].noise for factor, part in parts)

    def _ends(self, layer: Layer) -> Ends:
        own = self.lines.values[layer].ends
        return overlap(own, self.known.get(layer, own))

    def _narrow_ends(self, layer: Layer) -> Ends:
        lower, upper = ends = self._ends(layer)
        for _ in self._narrowed([(1.0, layer)], 0.0, ends, upper - lower):
            pass
        return ends

    def _activate(self, parts: Parts, shift: Any, ends: Ends, relax: Any) -> _Activated:
        """Apply the activation that `relax` makes from its ends to the sum of `parts` and `shift`.

        Its `ends` are narrowed in place.
        """
        (lower, upper), noise, blocks = ends, self._noise(parts), self.lines.blocks
        chosen, rows = self._open_rows(parts, shift, ends, 4 * noise, is_curve=relax != Relu.on)
        if rows and self.refine and (blocks or not self.lines.region.threat.is_box):
            better = self.refine(self.lines.problem.or_idle(), rows)
            lower[chosen], upper[chosen] = overlap((lower[chosen], upper[chosen]), better)
        activation, number = relax(lower[:, None], upper[:, None]), len(blocks)
        slope, radius = activation.slope[:, 0], activation.radius[:, 0].copy()
        # A neuron that adds no more than its own rounding is not worth having.
        kept = np.flatnonzero((radius > np.abs(slope) * noise)[chosen] & bool(self.most_rows))
        if rows and len(kept):
            # Neighbours in the image become neighbours in the block, whose rows then form a band.
            kept = kept[np.argsort(np.add(*spans(rows.on_input))[kept], kind="stable")]
            own = jax.tree.map(lambda part: part[chosen[kept]], (activation, lower, upper))
            blocks.append(Block(rows.take(kept), *own))
        radius[chosen[kept]] = 0
        anchor = shift + sum(factor * self.lines.values[part].anchor for factor, part in parts)
        anchor = slope * anchor + activation.middle[:, 0]
        return _Activated(activation, anchor, radius, number, chosen[kept])

    def _open_rows(
        self, parts: Parts, shift: Any, ends: Ends, negligible: np.ndarray, *, is_curve: bool
    ) -> tuple[np.ndarray, Rows | None]:
        """The elements that their own rows do not settle, and those rows."""

        def looseness(some: Any) -> np.ndarray:
            lower, upper = ends[0][some], ends[1][some]
            return (upper - lower if is_curve else np.minimum(-lower, upper)) - negligible[some]

        chosen, found = [np.zeros(0, int)], list[Rows]()
        for some, rows in self._narrowed(parts, shift, ends, looseness(...)):
            if self.most_rows and len(kept := np.flatnonzero(looseness(some) > 0)):
                chosen.append(some[kept])
                found.append(rows if len(kept) == len(some) else rows.take(kept))
                self.entries += found[-1].on_input.size + found[-1].on_earlier.size
                self.lines.allowance.hold(rows=self.entries * _BYTES_PER_ENTRY)
        whole = Rows(*map(stacked, zip(*found, strict=True))) if found else None
        return np.concatenate(chosen), whole

    def _narrowed(
        self, parts: Parts, shift: Any, ends: Ends, looseness: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Rows]]:
        """Find the loosest elements' rows, a few at a time, and narrow their `ends` to those."""
        (lower, upper), size, lines = ends, len(looseness), self.lines
        chosen, count = np.flatnonzero(looseness > 0), _COEFFICIENTS_AT_ONCE // lines.network.widest
        # The first activation's rows are cheap, and matter most.
        is_first = lines.network.linear.issuperset(part for _, part in parts)
        if not is_first or (lines.region.threat.is_box and not self.most_rows):
            chosen = np.sort(
                chosen[np.argsort(-looseness[chosen], kind="stable")[: self.most_rows]]
            )
        for start in range(0, len(chosen), count + 1):
            some = chosen[start : start + count + 1]
            entries = np.ones(len(some)), (some, np.arange(len(some)))
            rows = lines.rows(parts, sparse.csr_array(entries, (size, len(some))))
            rows = rows._replace(offset=rows.offset + np.broadcast_to(shift, size)[some])
            found = lines.ends(rows)
            lower[some], upper[some] = overlap((lower[some], upper[some]), found)
            yield some, rows


_RULES: dict[type[Layer], Callable[[Fold, Any], None]] = {
    Affine: Fold._affine,
    Maximum: Fold._maximum,
    Curve: Fold._curve,
    Product: Fold._product,
}
