"""Bound the chance that a random transformation changes a prediction, from a fixed sample."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Integer

from jaxrobust.certify import cc_cert, statistics
from jaxrobust.certify.sampling import ProbabilisticCertificate, Sampler, Shares, input_alpha
from jaxrobust.core.display import median
from jaxrobust.core.shapes import InputsLike, LabelsLike, Numbers
from jaxrobust.errors import InputError, check_count, check_counts, keeping
from jaxrobust.models import NO_CLASS, ModelLike
from jaxrobust.transforms.distributions import TransformLike


@dataclass(frozen=True, repr=False)
class RiskCertificate(ProbabilisticCertificate):
    """For each input, a bound on its risk: the chance that one draw changes its prediction."""

    samples: int
    """Drawn for each input."""
    failures: Integer[np.ndarray, " batch"]
    """Samples whose prediction changed, tied or was not finite."""
    risk_bound: Float[np.ndarray, " batch"]
    """Clopper-Pearson's upper bound on the chance of a failure. This is the guarantee."""
    cc_cert_estimate: Float[np.ndarray, " batch"]
    """CC-Cert's b. It has no stated confidence, and no verdict rests on it."""

    @property
    def promise(self) -> str:
        """What the certificate claims, in words."""
        return self._with_confidence(
            f"under {self.distribution}, the chance that the prediction changes is at most its "
            "risk bound. This says nothing of the worst case."
        )

    def certified(self, risk: Numbers) -> Bool[np.ndarray, "*risks batch"]:
        """Whether each input's risk is below `risk`; a row of verdicts for each of several."""
        statistics.check_probability("risk", risk)
        _require_samples(self.samples, float(np.asarray(risk).min()), self.input_alpha)
        return self.risk_bound < np.asarray(risk)[..., None]

    def certified_accuracy(self, y: LabelsLike | None, risk: Numbers) -> Shares:
        """The share of inputs that are correct and certified, for one risk or for each of many."""
        return self._share(y, self.certified(risk))

    def _lines(self) -> list[str]:
        count, bound = len(self.risk_bound), median(self.risk_bound)
        return [f"The median risk bound of {count:,} inputs is {bound}.", self.promise]


def monte_carlo(
    model: ModelLike,
    x: InputsLike,
    transform: TransformLike,
    samples: int = 6000,
    alpha: float = 1e-3,
    seed: int = 0,
    *,
    risk: float | None = None,
    simultaneous: bool = False,
    n: int | None = None,
    k: int = 10,
    delta: float = 0.9,
    t_grid: Numbers = cc_cert.T_GRID,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> RiskCertificate:
    """Bound how often a random transformation changes each input's prediction.

    With s changes in N samples, the bound is Clopper and Pearson's: the risk p at which
    `P(Binomial(N, p) <= s) = alpha`. CC-Cert's estimate (Pautov et al., AAAI 2022) comes beside it.

    Args:
        model: A classifier, or what `as_model` or `load_model` returned.
        x: The inputs.
        transform: `transform(key, one_input)`, from `jaxrobust.transforms` or your own.
        samples: Draws for each input.
        alpha: The chance that an input's bound is too low.
        seed: Each sample's draw comes from this, its input's row and its own number.
        risk: The level you mean to certify, so that too few samples are refused before the work.
        simultaneous: Make alpha the chance that any input's bound is too low.
        n: CC-Cert reads the first n * k samples. By default n is 100, or as many as fit.
        k: It takes them as this many batches.
        delta: CC-Cert's safety factor.
        t_grid: CC-Cert's Chernoff parameters.
        batch_size: Inputs at once. By default it follows the model's widest layer.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        Each input's prediction, failures and risk bound.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> light = jrb.transforms.Brightness(0.1)
        >>> jrb.certify.monte_carlo(model, [[0.55], [0.9]], light).certified(0.01)
        array([False,  True])
    """
    check_counts(samples=samples, k=k)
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

    prediction, clean = sampler.prediction, cc_cert.probabilities_of(sampler.clean)
    failures, estimates, deviations = np.zeros(count, np.int64), np.ones(count), np.empty(n * k)
    finished = np.zeros(count, bool)
    terms = prediction, str(sampler.transform), alpha, simultaneous

    def certificate() -> RiskCertificate:
        failed = np.where(finished & (prediction != NO_CLASS), failures, samples)
        bound = statistics.clopper_pearson(failed, samples, own_alpha)
        return RiskCertificate(*terms, samples, failed, bound, estimates)

    with keeping(lambda: (certificate(), finished)):
        for row, first, logits in sampler.sweep(samples, 0, finished, progress):
            failures[row] += np.count_nonzero(sampler.changes(row, logits))
            if first < n * k:
                changed = cc_cert.probabilities_of(logits[: n * k - first])
                deviations[first : first + len(changed)] = cc_cert.deviation(clean[row], changed)
                if first + len(changed) == n * k:
                    gap = float(cc_cert.half_gap(clean[row]))
                    estimates[row] = cc_cert.estimate(deviations.reshape(k, n), gap, delta, t_grid)
    return certificate()


def _require_samples(samples: int, risk: float, alpha: float) -> None:
    needed = statistics.samples_needed(risk, alpha)
    statistics.require_samples(samples, needed, f"certify a risk of {risk:g}", alpha)
