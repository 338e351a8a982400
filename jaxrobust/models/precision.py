"""bfloat16 for matrix products and convolutions. Everything between them stays float32."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.compiler import jaxprs
from jaxrobust.models.model import Model, StaticPartial
from jaxrobust.models.searchable import searchable


def in_bfloat16(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Apply this after differentiation, so that it reaches hand-written derivatives too."""
    rules = {
        "dot_general": partial(_rounded, lax.dot_general_p, jnp.float32),
        # Accelerators have no kernel from bfloat16 images to float32 ones.
        "conv_general_dilated": partial(_rounded, lax.conv_general_dilated_p, jnp.bfloat16),
    }
    return jaxprs.rewritten(fn, rules)


def with_bfloat16_gradients(model: Model) -> Model:
    """The logits stay float32, so no attack stops at a success that is only rounding."""
    model = searchable(model)
    return replace(model, apply=StaticPartial(_call, model.apply))


def _rounded(
    primitive: Any, result: Any, params: Mapping[str, Any], types: list[Any]
) -> Callable[..., Array] | None:
    asked = params["preferred_element_type"]
    if asked not in (None, jnp.float32) or any(operand.dtype != jnp.float32 for operand in types):
        return None
    params = {**params, "precision": None, "preferred_element_type": jnp.dtype(result)}
    product = partial(primitive.bind, **params)
    return jax.jit(lambda *operands: product(*map(jnp.bfloat16, operands)).astype(jnp.float32))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _call(apply: Callable[[Any, Array], Array], params: Any, x: Array) -> Array:
    return apply(params, x)


_call.defvjp(
    lambda apply, params, x: jax.vjp(partial(apply, params), x),
    lambda apply, pull_back, cotangent: (None, *in_bfloat16(pull_back)(cotangent)),
)
