"""Small audits that several files of tests share."""

import jax
import jax.numpy as jnp
import numpy as np
from toys import labels_of, mlp, uniform

import jaxrobust as jrb

MODEL, X, THREAT = mlp([6, 16, 16, 16, 4], seed=5), uniform(40, 6), jrb.Linf(0.15)
Y = np.where(np.arange(40) < 3, (labels_of(MODEL, X) + 1) % 4, labels_of(MODEL, X))


@jax.custom_jvp
def misleading(x):
    """Its gradient points the wrong way."""
    return jnp.tanh(x[:, 1:].mean(axis=1) - 0.58)


misleading.defjvp(lambda x, t: (misleading(*x), -t[0][:, 1:].mean(axis=1)))
MISLED = misleading, np.full((8, 30), 0.5), np.zeros(8, int), jrb.Linf(0.1)
