"""Bound the chance that a random transformation changes a prediction, from a fixed sample."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrobust.batching import progress_bar
from jaxrobust.certify import cc_cert, statistics
from jaxrobust.certify.sampling import (
    NO_CLASS,
    ProbabilisticCertificate,
    Sampler,
    input_alpha,
    top_class,
)
from jaxrobust.errors import InputError, check_count, keeping


@dataclass(frozen=True)
class RiskCertificate(ProbabilisticCertificate):
    samples: int
    failures: np.ndarray
    """Samples whose prediction changed, tied or was not finite."""
    risk_bound: np.ndarray
    """Clopper-Pearson's upper bound on the chance of a failure. This is the guarantee."""
    cc_cert_estimate: np.ndarray
    """CC-Cert's b. It has no stated confidence, and no verdict rests on it."""

    @property
    def promise(self) -> str:
        return self._with_confidence(
            f"under {self.distribution}, the chance that the prediction changes is at most its "
            "risk bound. This says nothing of the worst case."
        )

    def certified(self, risk: Any) -> np.ndarray:
        """Whether each input's risk is below `risk`; a row of verdicts for each of several."""
        statistics.check_probability("risk", risk)
        _require_samples(self.samples, float(np.min(risk)), self.input_alpha)
        return self.risk_bound < np.asarray(risk)[..., None]

    def certified_accuracy(self, y: Any, risk: Any) -> Any:
        """The share of inputs that are correct and certified, for one risk or for each of many."""
        return self._share(y, self.certified(risk))


def monte_carlo(
    model: Any,
    x: Any,
    transform: Any,
    samples: int = 6000,
    alpha: float = 1e-3,
    seed: int = 0,
    *,
    risk: float | None = None,
    simultaneous: bool = False,
    n: int | None = None,
    k: int = 10,
    delta: float = 0.9,
    t_grid: Any = cc_cert.T_GRID,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> RiskCertificate:
    """Transform each input `samples` times, and bound how often its prediction changes.

    Args:
        transform: `transform(key, one_input)`, built in or your own.
        alpha: The chance that an input's bound is too low.
        risk: The level you mean to certify, so that too few samples are refused before the work.
        simultaneous: Make alpha the chance that any input's bound is too low.
        n, k: CC-Cert reads the first n * k samples as k batches. n is 100, or as many as fit.
        delta, t_grid: CC-Cert's safety factor and Chernoff parameters.
    """
    check_count("samples", samples)
    check_count("k", k)
    n = max(min(100, samples // k), 1) if n is None else n
    check_count("n", n)
    if n * k > samples:
        raise InputError(f"CC-Cert with n = {n} and k = {k} needs {n * k} samples, got {samples}")
    statistics.check_probability("delta", delta)
    t_grid = np.asarray(t_grid, np.float64).reshape(-1)
    if not len(t_grid) or not (np.isfinite(t_grid) & (t_grid > 0)).all():
        raise InputError("t_grid must hold finite, positive numbers")
    sampler = Sampler(model, x, transform, seed, batch_size)
    count = len(sampler.x)
    own_alpha = input_alpha(alpha, simultaneous, count)
    if risk is not None:
        _require_samples(samples, risk, own_alpha)

    prediction, clean = top_class(sampler.clean), cc_cert.probabilities_of(sampler.clean)
    failures, estimates, deviations = np.zeros(count, np.int64), np.ones(count), np.empty(n * k)
    finished, terms = (
        np.zeros(count, bool),
        (prediction, str(sampler.transform), alpha, simultaneous),
    )

    def certificate() -> RiskCertificate:
        failed = np.where(finished & (prediction != NO_CLASS), failures, samples)
        bound = statistics.clopper_pearson(failed, samples, own_alpha)
        return RiskCertificate(*terms, samples, failed, bound, estimates)

    bar = progress_bar(count * samples, "certify", progress, "sample")
    with keeping(lambda: (certificate(), finished)), bar:
        for row, first, logits in sampler.sweep(samples):
            failures[row] += np.count_nonzero(top_class(logits) != prediction[row])
            if first < n * k:
                changed = cc_cert.probabilities_of(logits[: n * k - first])
                deviations[first : first + len(changed)] = cc_cert.deviation(clean[row], changed)
                if first + len(changed) == n * k:
                    gap = float(cc_cert.half_gap(clean[row]))
                    estimates[row] = cc_cert.estimate(deviations.reshape(k, n), gap, delta, t_grid)
            finished[row] = first + len(logits) == samples
            bar.update(len(logits))
    return certificate()


def _require_samples(samples: int, risk: float, alpha: float) -> None:
    needed = statistics.samples_needed(risk, alpha)
    statistics.require_samples(samples, needed, f"certify a risk of {risk:g}", alpha)
