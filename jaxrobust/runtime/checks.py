"""Checks on a model that would otherwise give a misleading result."""

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import TraceContextError
from jax import Array

from jaxrobust.compiler import tracing
from jaxrobust.errors import InputError, refusing
from jaxrobust.models import Model, heads, noise_of, one_draw
from jaxrobust.models.heads import refusals

# As a share of the way from guessing to no errors, which is Cohen's kappa.
_NEAR_CHANCE = 0.15


def check_model(model: Model, x: np.ndarray) -> int:
    """Refuse a model that is not a fixed map from each example to logits; return its classes.

    One that says that it draws noise must be such a map once it has a key.
    """
    model, is_noisy = one_draw(model), noise_of(model) is not None
    first, last = (x[0], x[-1]) if len(x) else np.zeros((2, *x.shape[1:]), np.float32)
    stateful = "the model changes a module's state when called: pass the module itself to as_model"
    with (
        refusing(f"the model fails on examples of shape {x.shape[1:]}:", TypeError, ValueError),
        refusing("the model is not a JAX function:", jax.errors.JAXTypeError),
        refusing(stateful, TraceContextError),
    ):
        logits = np.asarray(jax.block_until_ready(_probe(model, first, last)))
    if len(x) == 0:
        return logits.shape[-1]
    if not np.isfinite(logits).all():
        raise InputError("the model returns NaN or infinity on clean inputs: check its weights")
    if is_noisy:
        _check_draws(model, np.stack([first, last]))
    if np.ptp(logits, axis=1).max() > 1e-4 * np.abs(logits).max() + 1e-6:
        raise InputError(
            "the model's output for an example varies between calls or with the rest of the batch: "
            "turn off noise, dropout and batch statistics, or wrap it with jaxrobust.randomized"
        )
    refusals.check_values(model.apply, model.params, np.stack([first, last]), logits)
    return logits.shape[-1]


def _check_draws(model: Model, x: np.ndarray) -> None:
    first, second = (tracing.digest(tracing.trace(model.apply, model.params, x)) for _ in range(2))
    if first != second:
        raise InputError(
            "a randomized model must take all its randomness from its key: any other draw would be "
            "made once and reused"
        )
    # Noise widens a probability's range, by which it would otherwise be told from a logit.
    head = heads.read_head(model.apply, model.params, x)
    products = {
        node for node in tracing.in_order(head.output) if node.operation in tracing.PRODUCTS
    }
    last = {node.operation for node in tracing.in_order(head.output, products) if node.moving}
    if head.threshold == 0 and last & {"logistic", "exp"}:
        raise InputError(
            "the model's one output may be a probability with noise, so the threshold between its "
            "classes is unknown: return a score for each of the two"
        )


def chance_hint(logits: np.ndarray, y: np.ndarray) -> str:
    """A warning if the predictions are little better than guesses, and otherwise nothing."""
    (count, classes), predicted = logits.shape, logits.argmax(axis=1)
    accuracy, chance = np.mean(predicted == y), 1 / classes
    if len(np.unique(y)) > 1:
        # A model that is given the wrong scale often names one class, which may be a common one.
        shares = (np.bincount(labels, minlength=classes) / count for labels in (y, predicted))
        chance = np.dot(*shares)
    if accuracy >= chance + _NEAR_CHANCE * (1 - chance):
        return ""
    return (
        f"Clean accuracy is {accuracy:.1%}, where guessing gives {chance:.1%}. Check that the "
        "inputs have the normalisation that the model was trained with, and that the classes are "
        "in the model's order."
    )


@jax.jit
def _probe(model: Model, a: Array, b: Array) -> Array:
    """Logits of two examples, each from three positions in two different batches."""
    with jax.default_matmul_precision("highest"):
        one, other = model(jnp.stack([a, a, b])), model(jnp.stack([b, b, a]))
    return jnp.stack([one.at[2].set(other[2]), other.at[2].set(one[2])])
