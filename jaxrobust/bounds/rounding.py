"""How far float32 can be from exact arithmetic in sums and products."""

import math
from typing import Any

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

APPROXIMATION = 2.0**-16
"""Each platform has its own versions of functions such as exp. All are far closer than this."""

OWN_ERROR = 2.0**-26
"""More than our float64 sums lose, as a share of their terms' magnitudes, up to 2^25 terms."""

WIDER_BALL = 1 + 2.0**-18
"""Proofs cover this times eps, and so any point that passes a float32 test of its norm."""


def approximation_error(function: str, magnitude: Any) -> Any:
    """For a result of that size. Only the exponentials keep their relative precision near 0."""
    return APPROXIMATION * (magnitude + (function not in ("exp", "exp2", "pow")) / 16)


def gamma(roundings: int) -> float:
    """A sum of that many products, in any order, is off by at most this share of their magnitudes.

    It is a little above the textbook's, since the magnitudes are themselves summed in float32.
    """
    share = roundings * UNIT
    return share / (1 - 2 * share) if share < 0.25 else math.inf
