"""Clean images, their perturbed versions and the differences."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from jaxrobust.core.checks import check_labels, from_tensor
from jaxrobust.core.shapes import InputsLike, LabelsLike
from jaxrobust.errors import InputError
from jaxrobust.models import ModelLike, as_model
from jaxrobust.runtime import PathLike, predict, write_atomically


def example_figure(
    x: InputsLike, y: LabelsLike | None, attacked: Mapping[str, tuple[ModelLike, InputsLike]]
) -> Figure:
    """A column per image in [0, 1]. `attacked` maps a name to a model and its `x_adv`."""
    given, models = np.asarray(from_tensor(x)), [as_model(model) for model, _ in attacked.values()]
    is_first = given.ndim == 4 and any(m.card.has_channels_first(given.shape) for m in models)
    x = np.moveaxis(given, 1, -1) if is_first else given
    if not len(x) or not (x.ndim == 3 or (x.ndim == 4 and x.shape[-1] in (1, 3))):
        raise InputError(f"expected a batch of grey or RGB images, got shape {x.shape}")
    rows = 1 + 2 * len(attacked)
    figure = Figure(figsize=(1.1 * len(x) + 1.6, 1.3 * rows), layout="constrained")
    axes = figure.subplots(rows, len(x), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    names = ["clean"]
    labels = None if y is None else check_labels(y, len(x))
    for column, axis in enumerate(axes[0]):
        axis.imshow(x[column], cmap="gray", vmin=0, vmax=1)
        axis.set_title("no label" if labels is None else f"label {labels[column]}", fontsize=9)
    for index, (model, (name, (_, found))) in enumerate(zip(models, attacked.items(), strict=True)):
        names += [f"{name}:\nperturbed", f"{name}:\ndifference"]
        expected = predict(model, given).argmax(axis=1) if labels is None else labels
        x_adv, predicted = np.asarray(from_tensor(found)), predict(model, found).argmax(axis=1)
        x_adv = np.moveaxis(x_adv, 1, -1) if is_first else x_adv
        delta = x_adv - x
        delta = delta.mean(axis=-1) if x.ndim == 4 else delta
        scale = float(np.abs(delta).max()) or 1.0
        for column, (above, below) in enumerate(axes[1 + 2 * index : 3 + 2 * index].T):
            above.imshow(x_adv[column], cmap="gray", vmin=0, vmax=1)
            colour = "black" if predicted[column] == expected[column] else "firebrick"
            above.set_title(f"seen as {predicted[column]}", fontsize=9, color=colour)
            drawn = below.imshow(delta[column], cmap="RdBu_r", vmin=-scale, vmax=scale)
        bar = figure.colorbar(drawn, ax=axes[2 + 2 * index], pad=0.01, aspect=8)
        bar.ax.tick_params(labelsize=8)
    for axis, name in zip(axes[:, 0], names, strict=True):
        axis.set_ylabel(name, fontsize=9, parse_math=False)
    return figure


def save_figure(path: PathLike, figure: Figure, *, overwrite: bool = False) -> None:
    """Write a PNG."""
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    write_atomically(path, content.getvalue(), overwrite=overwrite)
