"""Labels for a model whose classes have names."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxrobust.core.checks import check_labels, from_tensor
from jaxrobust.errors import InputError, listed, refusing
from jaxrobust.models.model import Card, Model


def labels_for(card: Card, y: Any, count: int, classes: int) -> np.ndarray:
    """Positions among the model's outputs, from those or from the names of its classes."""
    with refusing("y has rows of different shapes", ValueError):
        names, given = card.class_names or (), np.asarray(from_tensor(y))
    if not names or given.shape not in ((count,), (count, 1)):
        return check_labels(y, count, classes)
    values, rows = np.unique(given.ravel(), return_inverse=True)
    texts = [f"{v:.15g}" if isinstance(v, float) else str(v) for v in values.tolist()]
    if not set(texts) <= set(names):
        return check_labels(y, count, classes)
    positions = [names.index(text) for text in texts]
    are_positions_too = all(text.isdecimal() and int(text) < classes for text in texts)
    if are_positions_too and list(map(str, positions)) != texts:
        raise InputError(
            f"y holds {listed(texts)}, which may be the model's classes, {listed(names)}, or "
            "positions among them: pass one-hot rows"
        )
    return np.array(positions, np.int32)[rows]


def by_position(model: Model) -> Model:
    """For labels that are known to be positions, and must not be taken for names."""
    return replace(model, card=replace(model.card, class_names=None))
