"""White-box models that may resemble the teacher: the student, and the user's surrogates."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust import losses
from jaxrobust.attacks import masking
from jaxrobust.attacks.base import value_and_gradient
from jaxrobust.blackbox.answers import gains
from jaxrobust.blackbox.groups import Group
from jaxrobust.blackbox.ledger import Ledger
from jaxrobust.blackbox.student import check_student, logits_of
from jaxrobust.core.rows import padded
from jaxrobust.errors import InputError
from jaxrobust.models import Model, ModelLike, as_model, ready
from jaxrobust.models.searchable import Searchable, searchable
from jaxrobust.runtime import check_model

Surrogates = ModelLike | Sequence[ModelLike]
"""Anything that `as_model` takes, or a list of them."""


def check_guides(
    student: Any, surrogates: Any, x: np.ndarray, num_classes: int | None
) -> tuple[tuple[Model, ...], int | None]:
    """Before any query is paid for. Returns the surrogates, and the classes if they are known."""
    if not isinstance(surrogates, list | tuple):
        surrogates = () if surrogates is None else (surrogates,)
    models = [ready(as_model(surrogate), x) for surrogate in surrogates]
    classes = {"num_classes": num_classes, "the student": check_student(student, x)}
    classes |= {f"surrogate {index}": check_model(model, x) for index, model in enumerate(models)}
    known = {name: count for name, count in classes.items() if count is not None}
    if len(set(known.values())) > 1:
        counts = ", ".join(f"{name} has {count}" for name, count in known.items())
        raise InputError(f"students and surrogates need the teacher's classes, but {counts}")
    for model in models:
        masking.refuse_disconnected(
            searchable(model), jax.ShapeDtypeStruct((2, *x.shape[1:]), "f4")
        )
    return tuple(map(searchable, models)), next(iter(known.values()), None)


def ensemble(models: Sequence[Model], weights: Any = None) -> Model:
    """The mean of their logits. `weights` has a row for each example, and a column for each."""
    return Searchable(_mean_logits, (tuple(models), weights))


def gains_at(model: Model, ledger: Ledger, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
    return gains(logits_of(model, x), ledger.goal[rows], ledger.target is not None)


def gains_and_slopes(
    models: Sequence[Model], group: Group, rows: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log-odds that the attack raises, and their flat gradients, by row and then by model."""
    x, goal = padded((x, group.ledger.goal[rows]), group.size)
    sign = 1.0 if group.ledger.target is None else -1.0
    found = [_gains_and_slopes(model, x, goal, sign) for model in models]
    values, slopes = (np.stack(part, axis=1)[: len(rows)] for part in zip(*found, strict=True))
    return values, slopes.reshape(len(rows), len(models), -1)


def boundary_slopes(
    models: Sequence[Model], group: Group, x: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Likewise of the lead of each row's second class over its first."""
    arrays = padded((x, classes), group.size)
    slopes = np.stack([_boundary_slopes(model, *arrays) for model in models], axis=1)
    return slopes[: len(x)].reshape(len(x), len(models), -1)


def _mean_logits(params: tuple[tuple[Model, ...], Any], x: Array) -> Array:
    models, weights = params
    logits = jnp.stack([model(x) for model in models], axis=1)
    return logits.mean(axis=1) if weights is None else jnp.einsum("nm,nmk->nk", weights, logits)


@jax.jit
def _gains_and_slopes(model: Model, x: Array, goal: Array, sign: float) -> tuple[Array, Array]:
    def score(x: Array) -> tuple[Array, Any]:
        return sign * losses.log_odds(model(x), goal), None

    values, _, slopes = value_and_gradient(score, x)
    return values, slopes


@jax.jit
def _boundary_slopes(model: Model, x: Array, classes: Array) -> Array:
    def score(x: Array) -> tuple[Array, Any]:
        pairs = jnp.take_along_axis(model(x), classes, axis=1, mode="fill", fill_value=0)
        return pairs[:, 1] - pairs[:, 0], None

    return value_and_gradient(score, x)[2]
