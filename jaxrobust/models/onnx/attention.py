"""ONNX's Attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    lengths: Any = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> list[Array]:
    """The result, all the keys and values, and the scores at the stage that is asked for."""
    is_flat, first = query.ndim == 3, 0
    if is_flat:
        query = _by_head(query, q_num_heads)
        key, value = _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    if past_key is not None:
        first = past_key.shape[2]
        key, value = jnp.concatenate([past_key, key], 2), jnp.concatenate([past_value, value], 2)
    sharing, count = query.shape[1] // key.shape[1], key.shape[2]
    keys, values = (part.repeat(sharing, axis=1) if sharing > 1 else part for part in (key, value))
    scores = query @ keys.swapaxes(2, 3) * (query.shape[3] ** -0.5 if scale is None else scale)
    capped = softcap * jnp.tanh(scores / softcap) if softcap else scores

    biases = [] if mask is None else [_padded_bias(mask, count)]
    if lengths is not None:
        lengths = jnp.reshape(lengths, (-1, 1, 1, 1))
        first = lengths - query.shape[2]
        biases.append(_bias(jnp.arange(count) < lengths))
    ahead = jnp.arange(count) - (first + jnp.arange(query.shape[2])[:, None])
    if is_causal or right_window_size >= 0:
        biases.append(_bias(ahead <= (0 if is_causal else right_window_size)))
    if left_window_size >= 0:
        biases.append(_bias(ahead >= -left_window_size))
    biased = sum(biases, capped)
    if biases:
        # A query that may see no key gives zeros.
        is_blind = jnp.isneginf(sum(biases)).all(axis=-1, keepdims=True)
        weights = jnp.where(is_blind, 0, jax.nn.softmax(jnp.where(is_blind, 0, biased)))
    else:
        weights = jax.nn.softmax(biased)
    result = weights @ values
    result = jax.lax.collapse(result.swapaxes(1, 2), 2) if is_flat else result
    return [result, key, value, (scores, capped, biased, weights)[qk_matmul_output_mode]]


def _by_head(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _bias(allowed: Any) -> Array:
    return jnp.where(allowed, jnp.float32(0), -jnp.inf)


def _padded_bias(mask: Any, count: int) -> Array:
    """Keys past the end of a mask are not seen."""
    bias = _bias(mask) if mask.dtype == bool else mask
    widths = [(0, 0)] * (bias.ndim - 1) + [(0, count - bias.shape[-1])]
    return jnp.pad(bias, widths, constant_values=-jnp.inf)
