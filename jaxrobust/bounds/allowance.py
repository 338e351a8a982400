"""How much work, time and memory one example may take."""

import math
import threading
import time
from dataclasses import dataclass, field

# Work is counted in multiplications within a dense matrix product. An element of another array
# operation, an entry of a sparse matrix and a call from Python each take as long as this many.
ELEMENT_WORK, SPARSE_WORK, CALL_WORK = 8, 400, 50_000
THREAT_WORK = 1000
"""For each coefficient of a function that a ball is asked about."""


class Exhausted(Exception):
    """The example's allowance is spent, so it stays undecided."""


@dataclass
class Allowance:
    deadline: float = math.inf
    memory: float = math.inf
    """In bytes."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    work: float = math.inf
    spent: float = 0
    held: dict[str, float] = field(default_factory=dict)

    def spend(self, work: float) -> None:
        """Before doing it."""
        if self.spent > self.work or time.monotonic() > self.deadline or self.cancelled.is_set():
            raise Exhausted
        self.spent += work

    def hold(self, **sizes: float) -> None:
        """Say how many bytes each of those things now takes."""
        self.held |= sizes
        if sum(self.held.values()) > self.memory:
            raise Exhausted
