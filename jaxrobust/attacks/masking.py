"""Notice when an attack failed only because no gradient reached the input."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.attacks.on_draws import for_search
from jaxrobust.compiler import tracing
from jaxrobust.core.rows import flat_rows, fold_keys
from jaxrobust.errors import NoGradient
from jaxrobust.models import Model
from jaxrobust.models.straight_through import reaches
from jaxrobust.threats import Threat

_CORNERS = 4
# Dead ReLUs can leave an honest network flat round an example, but not round this many.
_FLAT_SHARE, _FEWEST_FLAT = 0.1, 8


@jax.jit
def _check_connection(model: Model, x: Array) -> None:
    with jax.default_matmul_precision("highest"):
        if not reaches(model, x) and tracing.trace(model.apply, model.params, x).outputs.moving:
            raise NoGradient("at all")


refuse_disconnected = _check_connection.eval_shape
"""Needs no values, so it also guards attacks that are called under jit."""


def logits_and_flatness(model: Model, x: Array) -> tuple[Array, Array]:
    """Also whether no logit has a gradient, by a mixture of them in which none cancel."""
    logits, pull_back = jax.vjp(model, x)
    mixture = np.random.default_rng(0).normal(size=logits.shape[1]).astype(np.float32)
    (gradient,) = pull_back(jnp.broadcast_to(mixture, logits.shape))
    return logits, ~flat_rows(jnp.abs(gradient) > 0).any(axis=1)


def probe(model: Model, x: Array, threat: Threat, keys: Array) -> tuple[Array, Array, Array]:
    """The logits; whether the model is flat at `x` and at random corners; whether they differ."""
    model = for_search(model, keys)
    # Without a cap the corners are those of the box, or as far as the inputs are large.
    far = jnp.minimum(threat.eps_for(x), 1 + jnp.abs(x).max(initial=0))

    def at_corner(index: Array) -> tuple[Array, Array]:
        signs = jax.vmap(lambda key: jax.random.rademacher(key, x.shape[1:], jnp.float32))
        point = threat.project(x + jnp.sign(index) * far * signs(fold_keys(keys, index)), x)
        return logits_and_flatness(model, point)

    with jax.default_matmul_precision("highest"):
        logits, flat = lax.map(at_corner, jnp.arange(_CORNERS + 1, dtype=jnp.int32))
    return logits[0], flat.all(axis=0), (logits != logits[0]).any(axis=(0, 2))


def masked(logits: Any, flat: Any, varies: Any) -> Any:
    """Which survivors say nothing: those on a staircase or a wide plateau."""
    many = flat.sum() >= min(max(_FLAT_SHARE * len(flat), _FEWEST_FLAT), len(flat))
    is_constant = (logits == logits[:1]).all()
    return flat & (varies | (many & ~is_constant))


@jax.jit
def masked_rows(model: Model, x: Array, threat: Threat, keys: Array, suspects: Array) -> Array:
    """For one whole batch, in which `suspects` survived at a point with no gradient."""

    def look() -> Array:
        logits, flat, varies = probe(model, x, threat, keys)
        return masked(logits, flat & suspects, varies)

    return lax.cond(suspects.any(), look, lambda: suspects)


def refuse(rows: Any) -> None:
    if rows.any():
        raise NoGradient(f"of {rows.sum()} of {len(rows)} examples")
