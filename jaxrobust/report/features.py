"""Which of a table's features the attacks moved, and which of those moves mattered."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrobust import losses
from jaxrobust.auditing import Audit
from jaxrobust.core.rows import evenly_spaced
from jaxrobust.models import Model
from jaxrobust.runtime import predict

# Effects are measured on as many broken examples as this many values allow.
_VALUES, _MOST_EXAMPLES = 2**23, 64
_SHOWN_FEATURES, _SHOWN_EXAMPLES, _MOVES_EACH = 30, 6, 3


def moved_features(
    model: Model, x: np.ndarray, audit: Audit, names: Sequence[str]
) -> dict[str, Any]:
    broken = np.flatnonzero(audit.broken)
    change = audit.x_adv[broken].astype(np.float64) - x[broken]
    sample = evenly_spaced(len(broken), min(_VALUES // x.shape[1] ** 2, _MOST_EXAMPLES))
    effects = _effects(model, x, audit, broken[sample])
    # With too many features to measure, the size of a move stands in for its effect.
    weight = effects.sum(axis=0) if len(sample) else np.abs(change).sum(axis=0)
    moved = np.flatnonzero(change.any(axis=0))

    def describe(column: int) -> dict[str, Any]:
        moves = change[change[:, column] != 0, column]
        return {
            "name": names[column],
            "up": int((moves > 0).sum()),
            "down": int((moves < 0).sum()),
            "median": float(np.median(np.abs(moves))),
            "effect": float(weight[column] / (weight.sum() or 1)) if len(sample) else None,
        }

    def example(place: int) -> dict[str, Any]:
        row, order = broken[sample[place]], np.argsort(-effects[place], kind="stable")
        columns = order[change[sample[place], order] != 0]
        moves = [(names[c], x[row, c], audit.x_adv[row, c]) for c in columns[:_MOVES_EACH]]
        return {"row": row, "moves": moves, "more": len(columns) - len(moves)}

    strongest = moved[np.argsort(-weight[moved], kind="stable")][:_SHOWN_FEATURES]
    return {
        "features": list(map(describe, strongest)),
        "more": len(moved) - len(strongest),
        "measured": len(sample),
        "examples": list(map(example, evenly_spaced(len(sample), _SHOWN_EXAMPLES))),
    }


def frozen_features(audit: Audit, names: Sequence[str]) -> list[str]:
    eps = np.broadcast_to(audit.threat.eps_for(audit.x_adv), audit.x_adv.shape)
    is_frozen = ~eps.any(axis=0) & eps.any()
    return [names[column] for column in np.flatnonzero(is_frozen).tolist()]


def _effects(model: Model, x: np.ndarray, audit: Audit, rows: np.ndarray) -> np.ndarray:
    """How much of the label's lead comes back when one feature alone is put back."""
    width = x.shape[1]
    if not len(rows):
        return np.zeros((0, width))
    is_put_back = np.eye(width + 1, width, dtype=bool)
    points = np.where(is_put_back, x[rows, None], audit.x_adv[rows, None]).reshape(-1, width)
    logits, y = jnp.asarray(predict(model, points)), jnp.repeat(audit.y[rows], width + 1)
    against = np.asarray(losses.margin(logits, y), np.float64).reshape(len(rows), width + 1)
    return np.nan_to_num(against[:, -1:] - against[:, :-1], posinf=0).clip(0)
