"""Steps that belong inside a model, ahead of its first layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrobust.core.checks import from_tensor
from jaxrobust.core.shapes import Array, Numbers
from jaxrobust.errors import InputError
from jaxrobust.models.adapters import ModelLike, as_model
from jaxrobust.models.deferred import deferred, is_deferred, ready
from jaxrobust.models.model import Card, Model, StaticPartial

Step = Callable[[Card, Any, Any], Any]
"""From the model's card, the step's own numbers and a batch, to another batch."""


def with_normalization(model: ModelLike, mean: Numbers = 0.0, std: Numbers = 1.0) -> Model:
    """Apply `(x - mean) / std` inside the model, so that eps and bounds stay in pixel units.

    `mean` and `std` are each one number, or one for each channel.
    """
    mean, std = (np.array(from_tensor(values), np.float32) for values in (mean, std))
    if not (np.isfinite(mean).all() and np.isfinite(std).all() and (std > 0).all()):
        raise InputError(f"mean must be finite and std positive, got {mean} and {std}")
    return preceded(as_model(model), _normalized, (mean, std))


def with_channels_last(model: Model) -> Model:
    """The model for data as it is loaded, whichever layout it was written for."""
    if not model.card.channels_first:
        return model
    turned = preceded(model, _turned, ())
    return replace(turned, card=replace(turned.card, channels_first=False))


def preceded(model: Model, step: Step, numbers: Any) -> Model:
    def read(x: np.ndarray) -> Model:
        return preceded(ready(model, step(model.card, numbers, x)), step, numbers)

    card, source = model.card, model.card.source
    if source is not None:
        card = replace(card, source=lambda x: source(step(model.card, numbers, x)))
    if is_deferred(model):
        return deferred(read, card)
    return Model(StaticPartial(_after, step), (model, numbers), card)


def _after(step: Step, params: tuple[Model, Any], x: Array) -> Array:
    model, numbers = params
    return model.apply(model.params, step(model.card, numbers, x))


def _normalized(card: Card, numbers: tuple[Array, Array], x: Array) -> Array:
    later_axes = [1] * (x.ndim - 2) if card.has_channels_first(x.shape) else []
    mean, std = (a.reshape(-1, *later_axes) if a.ndim == 1 else a for a in numbers)
    if np.broadcast_shapes(x.shape, mean.shape, std.shape) != x.shape:
        raise InputError(
            f"mean and std have {max(mean.size, std.size)} values, for inputs of {x.shape[1:]}"
        )
    return (x - mean) / std


def _turned(_: Card, __: tuple[()], x: Array) -> Array:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
