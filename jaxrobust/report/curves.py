"""The history of a training run, as curves."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxrobust.errors import InputError

# A measure has one colour, and the training data has the dashed line.
_ACCURACIES = {
    "accuracy": ("clean", "#555555"),
    "robust_accuracy": ("under attack", "#b4442c"),
    "interval_accuracy": ("within intervals", "#2a7d5f"),
}
_SPLITS = {"train": ("training", "--"), "validation": ("validation", "-")}


def training_curves(history: Sequence[Mapping[str, Any]]) -> Figure:
    """Loss and accuracy by epoch, with the epoch that was kept, and any collapse.

    Args:
        history: From `training.load_history`, or the records that `train` gave to `log`.
    """
    if not history:
        raise InputError("the history is empty: no epoch has finished")
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, accuracies = figure.subplots(1, 2)
    _draw(losses, history, "loss", "objective, training", "--", "#2f5d9e")
    _draw(losses, history, "validation_loss", "clean, validation", "-", "#555555")
    for name, (measure, colour) in _ACCURACIES.items():
        for prefix, (split, style) in _SPLITS.items():
            _draw(accuracies, history, f"{prefix}_{name}", f"{measure}, {split}", style, colour)
    if best := history[-1].get("best_epoch"):
        accuracies.axvline(best, color="#2f5d9e", linestyle=":", label=f"kept: epoch {best}")
    if collapse := next((record["epoch"] for record in history if record.get("collapsed")), None):
        accuracies.axvline(collapse, color="#e6bd55", label=f"collapsed: epoch {collapse}")
    accuracies.yaxis.set_major_formatter(PercentFormatter(1))
    for axis, title in (losses, "loss"), (accuracies, "accuracy"):
        axis.set(xlabel="epoch", ylabel=title)
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axis.spines[["top", "right"]].set_visible(False)
    losses.legend(frameon=False, fontsize=9)
    if accuracies.lines:
        accuracies.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _draw(axis: Axes, history: Any, name: str, label: str, style: str, colour: str) -> None:
    if points := [(record["epoch"], record[name]) for record in history if name in record]:
        epochs, values = zip(*points, strict=True)
        axis.plot(epochs, values, style, marker=".", markersize=3, color=colour, label=label)
