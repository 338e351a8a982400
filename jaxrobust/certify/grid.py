"""Accuracy under every point of a parameter grid: a test to set beside the certificates."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrobust.core.checks import check_batch
from jaxrobust.core.shapes import InputsLike, LabelsLike
from jaxrobust.errors import check_count
from jaxrobust.models import Model, ModelLike, exact_logits, labels_for, top_class
from jaxrobust.runtime import devices, placed_model, predict
from jaxrobust.runtime.batching import batch_size_for, map_batches
from jaxrobust.transforms import Transform, checked_transform
from jaxrobust.transforms.distributions import TransformLike


def empirical_robust_accuracy(
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike | None,
    transform: TransformLike,
    points: int = 21,
    *,
    batch_size: int | None = None,
) -> float:
    """The share of inputs that are correct as they are and at every point of the grid.

    The grid has `points` values of each parameter. Nothing is known between them, so this is an
    upper bound on accuracy in the worst case. With `y` None it is one on stability.
    """
    check_count("points", points, 2)
    x = check_batch(x)
    model = placed_model(model, x)
    channels_first = model.card.has_channels_first(x.shape)
    transform = checked_transform(transform, x, channels_first=channels_first)
    grid, clean = transform.grid(points), predict(model, x, batch_size=batch_size)
    y = clean.argmax(axis=1) if y is None else labels_for(model.card, y, *clean.shape)
    size = batch_size_for(model, x, len(jax.tree.leaves(grid)[0]), batch_size)

    def survives(one: np.ndarray, label: int) -> bool:
        logits = map_batches(lambda p: _logits((model, transform, one), p), grid, size, "", False)
        return bool((top_class(logits, strict=True) == label).all())

    correct = np.flatnonzero(top_class(clean, strict=True) == y)
    return sum(survives(x[row], y[row]) for row in correct) / len(x) if len(x) else float("nan")


@devices.split_rows
def _logits(common: tuple[Model, Transform, Array], parameters: Any) -> Array:
    model, transform, one = common
    return exact_logits(model, jax.vmap(transform.apply, (0, None))(parameters, one))
