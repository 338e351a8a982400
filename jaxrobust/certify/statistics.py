"""Exact binomial bounds and tests, in float64."""

import math

import numpy as np
from scipy import special

from jaxrobust.core.checks import check_probability
from jaxrobust.core.shapes import Float64, Numbers
from jaxrobust.errors import InputError


def clopper_pearson(failures: Numbers, samples: Numbers, alpha: float) -> Float64:
    """An upper bound on the failure probability that is too low with probability at most alpha."""
    failures, samples = np.asarray(failures, np.float64), np.asarray(samples, np.float64)
    bound = special.betainccinv(failures + 1, samples - failures, alpha)
    return np.where(failures < samples, bound, 1)


def samples_needed(risk: float, alpha: float) -> int:
    """The fewest samples with which any method can certify `risk`, if none of them fails."""
    check_probability("risk", risk)
    check_probability("alpha", alpha)
    return math.floor(math.log(alpha) / math.log1p(-risk)) + 1


def sequential_evidence(
    failures: Numbers, samples: Numbers, risk: float
) -> tuple[Float64, Float64]:
    """The logs of the evidence that the failure probability is below `risk`, and above it.

    Each is a mixture of likelihood ratios against `risk`, so where its claim is false it ever
    reaches 1 / alpha with probability at most alpha (Ville's inequality).
    """
    failures, samples = np.asarray(failures, np.float64), np.asarray(samples, np.float64)
    passes = samples - failures
    at_risk = failures * math.log(risk) + passes * math.log1p(-risk)
    whole = special.betaln(failures + 1, passes + 1) - at_risk
    with np.errstate(divide="ignore"):
        below = whole + np.log(special.betainc(failures + 1, passes + 1, risk) / risk)
        above = whole + np.log(special.betaincc(failures + 1, passes + 1, risk) / (1 - risk))
    at_zero = np.where(failures == 0, -at_risk, -np.inf)
    return np.logaddexp(at_zero, below) - math.log(2), above


def sequential_samples_needed(risk: float, alpha: float) -> int:
    """The fewest samples with which the sequential test can certify `risk`."""
    # The evidence is between half of the best test's and all of it.
    low, high = samples_needed(risk, alpha) - 1, samples_needed(risk, alpha / 2)
    while high - low > 1:
        middle = (low + high) // 2
        enough = sequential_evidence(0, middle, risk)[0] >= -math.log(alpha)
        low, high = (low, middle) if enough else (middle, high)
    return high


def require_samples(samples: int, needed: int, claim: str, alpha: float) -> None:
    """Refuse fewer `samples` than are `needed` for a claim."""
    if samples < needed:
        raise InputError(
            f"{samples} samples cannot {claim} at alpha = {alpha:g}: at least {needed} are needed"
        )
