"""Activation functions as users write them, and the same from their definitions in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special


def _tanh_gelu(xp, x):
    return 0.5 * x * (1 + xp.tanh(0.7978845608028654 * (x + 0.044715 * x**3.0)))


_PAIRS = {
    "sigmoid": (jax.nn.sigmoid, special.expit),
    "tanh": (jnp.tanh, np.tanh),
    "softplus": (jax.nn.softplus, lambda x: np.logaddexp(x, 0)),
    "silu": (jax.nn.silu, lambda x: x * special.expit(x)),
    "gelu": (jax.nn.gelu, lambda x: _tanh_gelu(np, x)),
    "gelu by hand": (lambda x: _tanh_gelu(jnp, x), lambda x: _tanh_gelu(np, x)),
    "exact gelu": (lambda x: jax.nn.gelu(x, approximate=False), lambda x: x * special.ndtr(x)),
    "elu": (jax.nn.elu, lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0)))),
    "celu": (
        lambda x: jax.nn.celu(x, 2.0),
        lambda x: np.where(x > 0, x, 2 * np.expm1(np.minimum(x, 0) / 2)),
    ),
    "hard swish": (jax.nn.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "mish": (jax.nn.mish, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "soft sign": (jax.nn.soft_sign, lambda x: x / (1 + np.abs(x))),
    "sign": (lambda x: x + jnp.sign(x - 0.3), lambda x: x + np.sign(x - 0.3)),
    "leaky relu": (jax.nn.leaky_relu, lambda x: np.maximum(x, 0.01 * x)),
    "threshold": (lambda x: jnp.where(x > 0.5, x, 0.25), lambda x: np.where(x > 0.5, x, 0.25)),
}
IN_JAX, IN_NUMPY = ({name: pair[side] for name, pair in _PAIRS.items()} for side in range(2))
