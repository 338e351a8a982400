"""Models that draw noise. Each holds a `Noise` among its weights, and runs only once that has keys.

So code that knows nothing of noise, such as the bounds, cannot take one draw for the model.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.compiler import Routed
from jaxrobust.core.checks import check_probability
from jaxrobust.core.shapes import Array, RandomKey
from jaxrobust.errors import InputError, check_count, check_positive
from jaxrobust.models.adapters import ModelLike, as_model
from jaxrobust.models.deferred import deferred, is_deferred, ready
from jaxrobust.models.model import Card, Model
from jaxrobust.models.outputs import Output, logits_among

_static = partial(field, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Noise:
    """`randomized` describes the first three fields."""

    draws: int = _static(default=8)
    risk: float = _static(default=0.5)
    alpha: float = _static(default=1e-3)
    by_vote: bool = _static(default=False)
    """Whether the classifier is the likeliest class, rather than one draw."""
    tests: int = _static(default=1)
    """How many tests of one example share alpha."""
    keys: Any = None
    """One for each row of the batch, or one for all."""

    @classmethod
    def checked(cls, **settings: Any) -> "Noise":
        noise = cls(**settings)
        check_count("draws", noise.draws)
        check_probability("risk", noise.risk)
        check_probability("alpha", noise.alpha)
        return replace(noise, risk=float(noise.risk), alpha=float(noise.alpha))

    def keys_for(self, x: Array) -> Array:
        if self.keys is None:
            raise InputError(
                "the model draws noise, so it has no fixed output: only run_attack, audit, predict "
                "and accuracy take it"
            )
        return jnp.broadcast_to(self.keys, (len(x),))

    def in_words(self) -> str:
        """When a prediction counts as kept."""
        if self.by_vote:
            return "by majority vote"
        return f"in at least {100 * (1 - self.risk):.10g}% of draws"


def randomized(
    fn: Callable[[RandomKey, Array], Any],
    *,
    draws: int = Noise.draws,
    risk: float = Noise.risk,
    alpha: float = Noise.alpha,
    output: Output = None,
) -> Model:
    """Wrap a classifier that draws noise, for `run_attack` and `audit`.

    Gradients are averaged over draws (Athalye et al., arXiv:1802.00420). An attack has succeeded
    once fresh draws show that the model is wrong more often than `risk` at its example.

    Args:
        fn: `fn(key, x)` gives a batch's logits, and takes all its randomness from the key. It is
            vmapped over batches of one, so each example has its own draws.
        draws: For each gradient.
        risk: The share of draws that may be wrong at an input that still counts as correct.
        alpha: The chance that an example is called broken when it is not.
        output: Which of several outputs holds the logits, by name or position, if it is not plain.

    Returns:
        A model that attacks take, and that bounds refuse.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model = jrb.randomized(lambda key, x: x[:, 0] + 0.1 * jax.random.normal(key) - 0.5)
        >>> jrb.run_attack(model, [[0.55], [0.9]], [1, 1], jrb.Linf(0.1)).success
        array([ True, False])
    """
    if isinstance(fn, Model | type) or not callable(fn):
        raise InputError(f"expected a function fn(key, x), got {type(fn).__name__}")

    def apply(noise: Noise, x: Array) -> Array:
        def one(key: Array, row: Array) -> Array:
            logits = logits_among(fn(key, row[None]), 1, output)
            # A model that ends in `squeeze()` has dropped the axis of its single row.
            return logits[0] if jnp.shape(logits)[:1] == (1,) else logits

        return jax.vmap(one)(noise.keys_for(x), x)

    name = getattr(fn, "__name__", type(fn).__name__)
    card = Card(name=name if name.isidentifier() else None)
    return Model(Routed(apply), Noise.checked(draws=draws, risk=risk, alpha=alpha), card)


def smoothed(
    model: ModelLike, sigma: float, *, draws: int = Noise.draws, alpha: float = Noise.alpha
) -> Model:
    """The classifier that `certify.smoothing` certifies, so that it can be attacked.

    It predicts the model's likeliest class under Gaussian noise, which is not clipped. An attack
    has succeeded once fresh draws show that another class is likelier than the label.

    Args:
        model: A classifier without noise.
        sigma: The standard deviation of the noise.
        draws: For each gradient.
        alpha: The chance that an example is called broken when it is not.
    """
    return with_input_noise(model, sigma, Noise.checked(draws=draws, alpha=alpha, by_vote=True))


def with_input_noise(model: ModelLike, sigma: float, noise: Noise) -> Model:
    check_positive("sigma", sigma)
    model = as_model(model)
    if noise_of(model):
        raise InputError("the model already draws noise: add more inside its own function")
    card = replace(model.card, source=None)
    if is_deferred(model):
        return deferred(lambda x: with_input_noise(ready(model, x), sigma, noise), card)
    return Model(_after_noise, (model, np.float32(sigma), noise), card)


def noise_of(model: Model) -> Noise | None:
    """Wherever other wrappers have put it. A deferred model has none until it is `ready`."""
    return next(filter(_is_noise, jax.tree.leaves(model, _is_noise)), None)


def with_noise[M: Model](model: M, **changes: Any) -> M:
    """With those fields of its `Noise` changed. A model that has none stays as it is."""
    if noise_of(model) is None:
        return model
    return jax.tree.map(
        lambda a: replace(a, **changes) if _is_noise(a) else a, model, is_leaf=_is_noise
    )


def one_draw[M: Model](model: M) -> M:
    """For reading a model's operations and shapes, and never for a verdict."""
    return model if noise_of(model) is None else with_noise(model, keys=jax.random.key(0))


def _is_noise(value: Any) -> bool:
    return isinstance(value, Noise)


def _after_noise(params: tuple[Model, Array, Noise], x: Array) -> Array:
    model, sigma, noise = params
    draws = jax.vmap(lambda key: jax.random.normal(key, x.shape[1:], jnp.float32))
    return model.apply(model.params, x + sigma * draws(noise.keys_for(x)))
