"""Closed forms for a binary linear classifier with score s = w . x + b, without a box.

Labels are 0 or 1, or else -1 or +1; the positive class has s > 0.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrobust.arrays import flat_rows, per_row
from jaxrobust.threats import Threat


def robust_logistic_loss(w: Array, b: Array, x: Array, y: Array, threat: Threat) -> Array:
    """softplus(-y * s + eps * |w|_q), the worst loss over each ball; q is the dual norm.

    The threat's box is ignored. It could only lower the worst case, so this bounds it from above.
    """
    eps = threat.limits(x)
    reach = flat_rows(jnp.broadcast_to(eps, (len(eps), *x.shape[1:])))
    w, sign = jnp.ravel(w), jnp.where(y > 0, 1.0, -1.0)
    drop = optax.safe_norm(reach * w, 0.0, ord=threat.dual_order, axis=1)
    return jax.nn.softplus(-sign * (flat_rows(x) @ w + b) + drop)


def worst_case(w: Array, x: Array, y: Array, threat: Threat) -> Array:
    """The inputs with the worst loss, exactly, in the ball and the box."""
    away = per_row(jnp.where(y > 0, -1.0, 1.0), x) * jnp.reshape(w, x.shape[1:])
    return threat.extreme(away, x)
