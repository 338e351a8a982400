"""Searches along straight lines from an input: for a first find, and for the boundary itself.

Each is a generator for one target, which yields a `Probe` and is sent what came of it.
"""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np

from jaxrobust.blackbox.ledger import Reply
from jaxrobust.blackbox.rays import NearestLedger

# A new direction must beat the nearest find by this factor, to be worth a search.
_WORTH_A_SEARCH = 0.95
_FIRST_FACTOR, _HALVINGS = 0.7, 2
_LAST_FACTOR = 0.97


class Probe(NamedTuple):
    direction: np.ndarray
    radius: float


class Outcome(NamedTuple):
    fooled: bool
    length: float


LineSearch = Generator[Probe, Outcome, None]


class Opening:
    """Try directions in turn. `best` is the one that led to the nearest find."""

    def __init__(self, is_over: Callable[[], bool]) -> None:
        self.is_over = is_over
        self.best: Probe | None = None

    def search(self, directions: Iterator[np.ndarray]) -> LineSearch:
        while self.best is None or not self.is_over():
            direction = next(directions)
            limit = math.inf if self.best is None else _WORTH_A_SEARCH * self.best.radius
            fooled, length = yield Probe(direction, limit)
            if fooled:
                self.best = Probe(direction, length)
                radius = yield from boundary(self.best, _FIRST_FACTOR, _HALVINGS)
                self.best = Probe(direction, radius)


def boundary(outer: Probe, factor: float, halvings: int) -> Generator[Probe, Outcome, float]:
    """Step inwards ever faster until the teacher is right again, and then halve that last step."""
    direction, high = outer
    for stride in itertools.count(1):
        low = high * factor**stride
        if low < np.finfo(np.float32).tiny or not (yield Probe(direction, low)).fooled:
            break
        high = low
    for _ in range(halvings):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if (yield Probe(direction, middle)).fooled else (middle, high)
    return high


def closing(outer: Probe, halvings: int) -> LineSearch:
    yield from boundary(outer, _LAST_FACTOR, halvings)


def run_searches(
    ledger: NearestLedger, searches: dict[int, LineSearch], spare: int = 0
) -> Iterator[tuple[np.ndarray, Reply]]:
    """Side by side, until each ends or has only `spare` queries left. Yields every reply."""
    probes = {row: next(search, None) for row, search in searches.items()}
    last = ledger.terms.max_queries - spare
    while due := {r: p for r, p in probes.items() if p is not None and ledger.queries[r] < last}:
        rows = np.array(list(due))
        reply = ledger.probe(rows, *map(np.array, zip(*due.values(), strict=True)))
        outcomes = ledger.fooled(rows, reply.predicted), ledger.lengths(rows, reply.x)
        for row, fooled, length in zip(due, *outcomes, strict=True):
            try:
                probes[row] = searches[row].send(Outcome(fooled, float(length)))
            except StopIteration:
                probes[row] = None
        yield rows, reply
