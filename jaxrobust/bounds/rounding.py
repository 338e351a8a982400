"""How far float32 can be from exact arithmetic in sums and products."""

import math
from typing import Any

import jax.numpy as jnp

UNIT = 2.0**-24
"""The most that one rounding changes a value by, as a share of it."""

DUST = 2.0**-120
"""More than a few operations lose to underflow, even where denormals are flushed to zero."""

FLOOR = 2.0**-100
"""Added to each factor's magnitude, so that its share of rounding also covers flushing it."""

LARGEST = 2.0**50
"""Nothing is proved of larger sums. Below it none overflows, and underflow counts for little."""

FOLDED = DUST * LARGEST
"""What a product may lose if XLA first multiplies several constant factors, and that underflows."""


def gamma(roundings: Any) -> Any:
    """A sum of that many products, in any order, is off by at most this share of their magnitudes.

    It is a little above the textbook's, since the magnitudes are themselves summed in float32.
    """
    share = roundings * UNIT
    if isinstance(share, float):
        return share / (1 - 2 * share) if share < 0.25 else math.inf
    return jnp.where(share < 0.25, share / (1 - 2 * share), math.inf)
