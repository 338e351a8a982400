"""A classifier as a callable pytree."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree, Real

from jaxrobust.core.shapes import Array, Logits
from jaxrobust.models import heads

_MOST_CHANNELS = 4


@dataclass(frozen=True)
class Card:
    """What a model's source says of it. Only the layout matters to compiled code."""

    channels_first: bool = False
    name: str | None = field(default=None, compare=False)
    class_names: tuple[str, ...] | None = field(default=None, compare=False)
    feature_names: tuple[str, ...] | None = field(default=None, compare=False)
    framing: "Framing | None" = field(default=None, compare=False)
    source: Callable[[np.ndarray], np.ndarray] | None = field(default=None, compare=False)
    """Runs the model in the library that it was exported from."""

    def has_channels_first(self, shape: tuple[int, ...]) -> bool:
        """For a batch of that shape. A PyTorch module may itself turn channels-last images."""
        is_plainly_last = len(shape) > 3 and shape[-1] <= _MOST_CHANNELS < shape[1]
        return self.channels_first and len(shape) > 2 and not is_plainly_last


class Framing(NamedTuple):
    """A model's own way to scale and crop a photograph."""

    size: tuple[int, int]
    apply: Callable[[np.ndarray], np.ndarray]
    """Both ends are (height, width, channels) in [0, 1]."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A classifier as a callable pytree, from a batch to logits. `as_model` makes one.

    The weights are its only leaves, so a model with new weights compiles nothing new.
    """

    apply: Callable[[Any, Array], Array] = field(metadata={"static": True})
    """`apply(params, x)`, which is static."""
    params: PyTree
    """The weights."""
    card: Card = field(default=Card(), metadata={"static": True})
    """Its layout and names, where its source gives them."""

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """By label, for a model from the hub or from scikit-learn."""
        return self.card.class_names

    def __call__(self, x: Real[Array, " batch *features"]) -> Logits:
        """Return float32 logits of shape (N, K), of which the largest is the prediction.

        A single logit s becomes (0, s). Probabilities give way to the logits beneath them.
        """
        return heads.logits_of(self.apply, self.params, x)


def exact_logits(model: Model, x: Array) -> Array:
    """Verdicts use full float32 products, which GPUs and TPUs do not by default."""
    with jax.default_matmul_precision("highest"):
        return model(x)


@jax.jit
def jitted_logits(model: Model, x: Array) -> Array:
    return model(x)


@dataclass(frozen=True)
class StaticPartial:
    """Like `functools.partial`, but equal for equal arguments, so jit reuses its work."""

    fn: Callable[..., Array]
    first: Any

    def __call__(self, params: Any, x: Array) -> Array:
        return self.fn(self.first, params, x)
