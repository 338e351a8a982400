"""The one interface to whatever decides examples, be it an attack, a prover or both."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxrobust.attacks import Square, Stage
from jaxrobust.runtime import Task


class Finding(NamedTuple):
    """What one short piece of work showed of some rows. The ledger takes it whole or not at all."""

    rows: np.ndarray
    stage: str | np.ndarray = ""
    """The name to give for the rows that it decides."""
    broken: np.ndarray | None = None
    """Which rows the model itself got wrong at `x_adv`, an allowed point."""
    x_adv: np.ndarray | None = None
    without_gradients: bool | np.ndarray = False
    margin: np.ndarray | None = None
    """Proved lower bounds on the label's lead."""
    remember: Callable[[], None] = lambda: None
    """Brings the method's memory up to date. Nothing else may change that."""
    done: float = 0.0
    """An estimate of the share of the method's work that is now behind it."""


class Method(ABC):
    """A way to decide examples."""

    name: str
    memory: dict[str, np.ndarray]
    """All that it needs to go on after an interruption. It is saved, and restored in place."""
    notes: tuple[str, ...] = ()
    """What it left out, and why."""

    def warm_up(self) -> None:  # noqa: B027
        """Compile what `work` will want later. This runs beside other work, and changes nothing."""

    @abstractmethod
    def work(self, rows: np.ndarray, budget: int) -> Iterator[Finding]:
        """Go on from `memory` until `budget` is spent, or more work is of no use.

        `rows` marks the undecided examples, and is kept up to date as findings are taken. The
        budget counts units of the method's own work, never time.
        """


@dataclass
class Runs(Method):
    """One of an attack's stages, whose budget is its number of runs."""

    task: Task
    stage: Stage
    batch_size: int | None

    def __post_init__(self) -> None:
        self.name, count = self.stage.name, len(self.task.x)
        self.memory = {"runs": np.zeros(count, np.int32), "zero_gradient": np.zeros(count, bool)}

    def work(self, rows: np.ndarray, budget: int) -> Iterator[Finding]:
        runs, stage = self.memory["runs"], self.stage._replace(runs=budget)

        def waiting(run: int) -> np.ndarray:
            return np.flatnonzero(rows & (runs <= run))

        # Under a sparse threat, queries often beat gradients that hide nothing.
        is_telling = isinstance(stage.attack, Square) and not self.task.threat.is_sparse
        count, done = max(budget * rows.sum(), 1), runs[rows].sum()
        for run, part, found, flat in self.task.attack_survivors(
            stage, waiting, self.batch_size, False
        ):
            done += np.where(found.success, budget - run, 1).sum()
            broken, x_adv = np.asarray(found.success), np.asarray(found.x_adv)
            evidence = broken, x_adv, is_telling
            remember = partial(self._remember, part, run, flat)
            yield Finding(part, stage.name, *evidence, remember=remember, done=done / count)

    def _remember(self, rows: np.ndarray, run: int, flat: np.ndarray) -> None:
        self.memory["runs"][rows], self.memory["zero_gradient"][rows] = run + 1, flat
