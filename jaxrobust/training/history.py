"""How far a run has come: its state, the record of each epoch, and the best network so far."""

from dataclasses import dataclass, field, replace
from typing import Any

from flax import nnx

from jaxrobust.errors import refusing
from jaxrobust.runtime import checkpoints
from jaxrobust.runtime.files import PathLike
from jaxrobust.training.step import TrainState

Record = dict[str, Any]
"""The figures of one epoch, by name."""


@dataclass(frozen=True)
class Progress:
    """It is replaced whole, so that Ctrl-C finds one that can be saved."""

    state: TrainState
    steps: int = 0
    """Of the epoch under way. An epoch that has all of its steps has yet to be validated."""
    totals: dict[str, float] = field(default_factory=dict)
    """The sums of those steps' figures."""
    history: tuple[Record, ...] = ()
    best: nnx.Module | None = None

    @property
    def kept(self) -> nnx.Module:
        """The network that the user gets."""
        return self.state.averaged_net if self.best is None else self.best

    def after_step(self, state: TrainState, figures: dict[str, Any]) -> "Progress":
        totals = {name: self.totals.get(name, 0) + float(value) for name, value in figures.items()}
        return replace(self, state=state, steps=self.steps + 1, totals=totals)

    def after_epoch(self, epoch: int, net: nnx.Module, validation: Record) -> "Progress":
        means = {name: total / self.steps for name, total in self.totals.items()}
        record, best = {"epoch": epoch, **means, **validation}, None
        if validation:
            record["best_epoch"] = max((*self.history, record), key=_merit)["epoch"]
            best = net if record["best_epoch"] == epoch else self.best
        return Progress(self.state, history=(*self.history, record), best=best)


def _merit(record: Record) -> tuple[float, float]:
    """Robust accuracy, or its mean with that of intervals, or else accuracy. Loss breaks ties."""
    names = "validation_robust_accuracy", "validation_interval_accuracy"
    scores = [record[name] for name in names if name in record] or [record["validation_accuracy"]]
    return sum(scores) / len(scores), -record["validation_loss"]


def load_history(path: PathLike) -> list[Record]:
    """Read the record of each finished epoch from a checkpoint, even while training goes on.

    Returns:
        What `log` was called with, over every resume. `report.training_curves` draws it.
    """
    metadata = checkpoints.open_checkpoint(path).metadata
    with refusing(f"{path} holds no training run", KeyError, AttributeError, TypeError, ValueError):
        return [dict(record) for record in metadata["training"].get("history", ())]
