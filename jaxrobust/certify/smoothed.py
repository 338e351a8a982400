"""Randomized smoothing (Cohen et al., arXiv:1902.02918).

The claims are about the smoothed classifier, the model's most likely class under Gaussian noise,
and not about the model itself. The noise is not clipped.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special, stats

from jaxrobust.batching import progress_bar
from jaxrobust.certify import statistics
from jaxrobust.certify.sampling import (
    NO_CLASS,
    ProbabilisticCertificate,
    Sampler,
    input_alpha,
    top_class,
)
from jaxrobust.errors import check_count, check_positive, keeping
from jaxrobust.transforms import GaussianNoise


@dataclass(frozen=True)
class SmoothingCertificate(ProbabilisticCertificate):
    sigma: float
    samples: int
    radius: np.ndarray
    """In L2; 0 where the classifier abstains, with a `prediction` of -1."""

    @property
    def promise(self) -> str:
        return self._with_confidence(
            f"the model smoothed by {self.distribution} keeps its prediction within the L2 radius. "
            "This says nothing of the model without noise."
        )

    def certified_accuracy(self, y: Any, radius: Any) -> Any:
        """The share that is correct and certified past `radius`, for one or for each of many."""
        return self._share(y, self.radius > np.asarray(radius)[..., None])


def smoothing(
    model: Any,
    x: Any,
    sigma: float = 0.25,
    samples: int = 10_000,
    alpha: float = 1e-3,
    seed: int = 0,
    *,
    selection_samples: int = 100,
    simultaneous: bool = False,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> SmoothingCertificate:
    """Cohen's CERTIFY: guess the class from `selection_samples`, and bound it from fresh ones."""
    check_count("selection_samples", selection_samples)
    sampler = _noisy(model, x, sigma, samples, seed, batch_size)
    own_alpha = input_alpha(alpha, simultaneous, len(sampler.x))
    needed = statistics.samples_needed(0.5, own_alpha)
    statistics.require_samples(samples, needed, "certify any radius", own_alpha)
    selection, votes = np.zeros((2, *sampler.clean.shape), np.int64)
    _vote(selection, sampler, selection_samples, 0, False)
    guess, finished = selection.argmax(axis=1), np.zeros(len(votes), bool)

    def certificate() -> SmoothingCertificate:
        agreeing = votes[np.arange(len(guess)), guess] * finished
        against = statistics.clopper_pearson(samples - agreeing, samples, own_alpha)
        radius = np.where(against < 0.5, -sigma * special.ndtri(against), 0.0)
        prediction = np.where(against < 0.5, guess, NO_CLASS)
        terms = prediction, str(sampler.transform), alpha, simultaneous
        return SmoothingCertificate(*terms, sigma, samples, radius)

    with keeping(lambda: (certificate(), finished)):
        _vote(votes, sampler, samples, selection_samples, progress, finished)
    return certificate()


def smoothed_predict(
    model: Any,
    x: Any,
    sigma: float = 0.25,
    samples: int = 1000,
    alpha: float = 1e-3,
    seed: int = 0,
    *,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """Cohen's PREDICT: the smoothed class, wrong with probability at most alpha; -1 to abstain."""
    statistics.check_probability("alpha", alpha)
    sampler = _noisy(model, x, sigma, samples, seed, batch_size)
    statistics.require_samples(samples, statistics.samples_needed(0.5, alpha / 2), "predict", alpha)
    votes = np.zeros_like(sampler.clean, np.int64)
    _vote(votes, sampler, samples, 0, progress)
    second, first = np.sort(votes)[:, -2:].T
    # Ties and NaN are an outcome too, which a class has to beat.
    second = np.maximum(second, samples - votes.sum(axis=1))
    p_value = 2 * stats.binom.cdf(second, first + second, 0.5)
    return np.where(p_value <= alpha, votes.argmax(axis=1), NO_CLASS)


def _noisy(
    model: Any, x: Any, sigma: float, samples: int, seed: int, batch_size: int | None
) -> Sampler:
    check_positive("sigma", sigma)
    check_count("samples", samples)
    return Sampler(model, x, GaussianNoise(sigma, bounds=None), seed, batch_size)


def _vote(
    votes: np.ndarray,
    sampler: Sampler,
    samples: int,
    skip: int,
    progress: bool | None,
    finished: np.ndarray | None = None,
) -> None:
    """Add to `votes` in place, so that an interruption keeps them."""
    with progress_bar(len(votes) * samples, "smooth", progress, "sample") as bar:
        for row, first, logits in sampler.sweep(samples, skip):
            votes[row] += np.bincount(top_class(logits) + 1, minlength=votes.shape[1] + 1)[1:]
            if finished is not None:
                finished[row] = first + len(logits) == skip + samples
            bar.update(len(logits))
