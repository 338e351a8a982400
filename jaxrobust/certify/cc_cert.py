"""CC-Cert (Pautov et al., AAAI 2022), in float64 and log space. An estimate, not a guarantee."""

import math

import numpy as np
from jaxtyping import Bool
from scipy import special, stats

from jaxrobust.core.shapes import Float64, Numbers

T_GRID = np.logspace(-4, 4, 500)
_CELLS_AT_ONCE = 2**20


def half_gap(probabilities: Numbers) -> Float64:
    """d: half the gap between the top two entries, along the last axis."""
    top = np.sort(np.asarray(probabilities, np.float64))
    return (top[..., -1] - top[..., -2]) / 2


def deviation(probabilities: Numbers, transformed: Numbers) -> Float64:
    """Z: the largest change of any probability; 1 where that is not a number."""
    change = np.abs(np.asarray(probabilities, np.float64) - np.asarray(transformed)).max(axis=-1)
    return np.where(np.isfinite(change), change, 1.0)


def keeps_prediction(
    probabilities: Numbers, transformed: Numbers
) -> Bool[np.ndarray | np.bool_, "..."]:
    """The gap lemma: if Z < d the top class is unchanged. At Z == d it may not be."""
    return deviation(probabilities, transformed) < half_gap(probabilities)


def estimate(
    deviations: Numbers, gap: float, delta: float = 0.9, t_grid: Numbers = T_GRID
) -> float:
    """`b = min(1, max over batches of min over t of mean(exp(t (Z - d))) / delta)`.

    `deviations` holds Z as k batches of n samples, and `gap` is d.
    """
    if not gap > 0:
        return 1.0
    excess, t_grid = np.asarray(deviations, np.float64) - gap, np.asarray(t_grid, np.float64)
    peak = excess.max(axis=1, keepdims=True)
    best = np.full(len(excess), np.inf)
    for t in np.array_split(
        t_grid, min(len(t_grid), 1 + len(t_grid) * excess.size // _CELLS_AT_ONCE)
    ):
        # Terms below exp(-700) add nothing to one of exp(0), and underflow is slow.
        terms = np.exp(np.maximum((excess - peak)[..., None] * t, -700))
        best = np.minimum(best, (np.log(terms.mean(axis=1)) + peak * t).min(axis=1))
    return math.exp(min(0.0, best.max() - math.log(delta)))


def theorem_error(n: int, k: int, delta: float, variation: float) -> float:
    """The published error probability, given the true coefficient of variation of exp(t Z).

    That coefficient is unknown, and huge when failures are rare.
    """
    return (1 + n * (1 - delta) ** 2 / variation**2) ** -k if variation else 0.0


def error_level(risk: float, n: int = 100, k: int = 10, delta: float = 0.9) -> float:
    """The most often that b < `risk` can be claimed when the true risk is not below it."""
    return float(stats.binom.cdf(math.ceil(delta * n * risk) - 1, n, risk) ** k)


def probabilities_of(logits: Numbers) -> Float64:
    """Softmax in float64; NaN for a row that is not finite."""
    logits = np.asarray(logits, np.float64)
    return special.softmax(np.where(np.isfinite(logits), logits, np.nan), axis=-1)
