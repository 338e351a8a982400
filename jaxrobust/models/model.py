"""A classifier as a callable pytree."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jaxtyping import PyTree, Real

from jaxrobust.core.shapes import Array, Logits
from jaxrobust.models import heads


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

    def __call__(self, x: Real[Array, " batch *features"]) -> Logits:
        """Return float32 logits of shape (N, K), of which the largest is the prediction.

        A single logit s becomes (0, s). Probabilities give way to the logits beneath them.
        """
        return heads.logits_of(self.apply, self.params, x)


def exact_logits(model: Model, x: Array) -> Array:
    """Verdicts use full float32 products, which GPUs and TPUs do not by default."""
    with jax.default_matmul_precision("highest"):
        return model(x)


jitted_logits = jax.jit(Model.__call__)


@dataclass(frozen=True)
class StaticPartial:
    """Like `functools.partial`, but equal for equal arguments, so jit reuses its work."""

    fn: Callable[..., Array]
    first: Any

    def __call__(self, params: Any, x: Array) -> Array:
        return self.fn(self.first, params, x)
