"""One line that shows the bracket narrowing, and the time that the step under way has left."""

import math
import time

from tqdm import tqdm

from jaxrobust.auditing.ledger import Ledger
from jaxrobust.auditing.result import CERTIFIED, outwards
from jaxrobust.runtime import progress_bar


class Display:
    """The work says where it is, and the caller's thread draws."""

    def __init__(self, show: bool | None, deadline: float) -> None:
        self._bar, self._deadline = progress_bar(1, "audit", show), deadline
        self._bar.bar_format = "{desc} |{bar}|"
        self._ledger: Ledger | None = None
        self._first: tuple[float, float] | None = None
        self._name, self._done = "", 0.0

    def begin(self, name: str, ledger: Ledger) -> None:
        self._name, self._ledger, self._first, self._done = name, ledger, None, 0.0

    def advance(self, done: float) -> None:
        # The pace counts from the first result, since the wait for that is mostly compilation.
        if self._first is None and done > 0:
            self._first = time.monotonic(), done
        self._done = min(done, 1.0)

    def draw(self) -> None:
        if self._bar.disable or (ledger := self._ledger) is None:
            return
        certified = (ledger.verdicts == CERTIFIED).mean()
        lower, upper = outwards(certified, certified + ledger.undecided.mean())
        self._bar.n = self._done
        self._bar.set_description_str(f"Robust: {lower} to {upper}; {self._name}, {self._left()}")

    def say(self, line: str) -> None:
        if not self._bar.disable:
            tqdm.write(line, self._bar.fp)

    def close(self) -> None:
        self._bar.close()

    def _left(self) -> str:
        now, first, done = time.monotonic(), self._first, self._done
        seconds = math.inf
        if first is not None and done > first[1]:
            seconds = (now - first[0]) * (1 - done) / (done - first[1])
        if seconds < self._deadline - now:
            return f"about {tqdm.format_interval(seconds)} left"
        if self._deadline < math.inf:
            return f"at most {tqdm.format_interval(max(self._deadline - now, 0))} left"
        return "starting"
