"""Closed forms for a binary linear classifier with score `s = w . x + b`.

Labels are 0 or 1, or else -1 or +1; the positive class has s > 0.
"""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Float, Real

from jaxrobust.core.rows import flat_rows, per_row
from jaxrobust.core.shapes import Array, Inputs, PerExample, Scalar

if TYPE_CHECKING:
    from jaxrobust.threats import Threat


def robust_logistic_loss(
    w: Float[Array, "..."], b: Scalar | float, x: Inputs, y: Real[Array, " batch"], threat: "Threat"
) -> PerExample:
    """The worst logistic loss over each ball: `softplus(-y s + eps |w|_q)`, for the dual norm q.

    The threat's box is ignored. It could only lower the worst case, so this bounds it from above.

    Examples:
        >>> import jax.numpy as jnp, jaxrobust as jrb
        >>> w, x, y = jnp.array([1.0, -1.0]), jnp.array([[0.75, 0.25]]), jnp.array([1])
        >>> print(jrb.linear.robust_logistic_loss(w, 0.0, x, y, jrb.Linf(0.25)))  # log 2
        [0.6931472]
    """
    sign, drop = jnp.where(y > 0, 1.0, -1.0), threat.ball_drop(jnp.reshape(w, (1, *x.shape[1:])), x)
    return jax.nn.softplus(-sign * (flat_rows(x) @ jnp.ravel(w) + b) + drop)


def worst_case(
    w: Float[Array, "..."], x: Inputs, y: Real[Array, " batch"], threat: "Threat"
) -> Inputs:
    """The inputs with the worst loss, exactly, in the ball and the box."""
    away = per_row(jnp.where(y > 0, -1.0, 1.0), x) * jnp.reshape(w, x.shape[1:])
    return threat.extreme(away, x)
