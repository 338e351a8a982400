"""Accuracy under every point of a parameter grid: a test to set beside the certificates."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrobust import checks, devices
from jaxrobust.attacks.base import exact_logits
from jaxrobust.batching import batch_size_for, map_batches
from jaxrobust.certify.sampling import top_class
from jaxrobust.errors import check_count
from jaxrobust.evaluate import placed_model, predict
from jaxrobust.model import Model
from jaxrobust.transforms import Transform, checked_transform


def empirical_robust_accuracy(
    model: Any, x: Any, y: Any, transform: Any, points: int = 21, *, batch_size: int | None = None
) -> float:
    """The share of inputs that are correct as they are and at every point of the grid.

    The grid has `points` values of each parameter. Nothing is known between them, so this is an
    upper bound on accuracy in the worst case.
    """
    check_count("points", points, 2)
    model, x = placed_model(model), checks.check_inputs(x)
    transform = checked_transform(transform, x)
    grid, y = transform.grid(points), checks.check_labels(y, len(x), checks.check_model(model, x))
    size = batch_size_for(model, x, len(jax.tree.leaves(grid)[0]), batch_size)

    def survives(one: np.ndarray, label: int) -> bool:
        logits = map_batches(lambda p: _logits((model, transform, one), p), grid, size, "", False)
        return bool((top_class(logits) == label).all())

    correct = np.flatnonzero(top_class(predict(model, x, batch_size=batch_size)) == y)
    return sum(survives(x[row], y[row]) for row in correct) / len(x) if len(x) else float("nan")


@devices.split_rows
def _logits(common: tuple[Model, Transform, Array], parameters: Any) -> Array:
    model, transform, one = common
    return exact_logits(model, jax.vmap(transform.apply, (0, None))(parameters, one))
