"""Randomized smoothing (Cohen et al., arXiv:1902.02918).

The claims are about the smoothed classifier, the model's most likely class under Gaussian noise,
and not about the model itself. The noise is not clipped.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Integer
from scipy import special, stats

from jaxrobust.certify import statistics
from jaxrobust.certify.sampling import ProbabilisticCertificate, Sampler, Shares, input_alpha
from jaxrobust.core.display import median, share
from jaxrobust.core.shapes import InputsLike, LabelsLike, Numbers
from jaxrobust.errors import check_count, check_positive, keeping
from jaxrobust.models import NO_CLASS, ModelLike, top_class
from jaxrobust.transforms import GaussianNoise


@dataclass(frozen=True, repr=False)
class SmoothingCertificate(ProbabilisticCertificate):
    """For each input, a distance within which the smoothed classifier keeps its class."""

    sigma: float
    samples: int
    radius: Float[np.ndarray, " batch"]
    """In L2; 0 where the classifier abstains, with a `prediction` of -1."""

    @property
    def promise(self) -> str:
        """What the certificate claims, in words."""
        return self._with_confidence(
            f"the model smoothed by {self.distribution} keeps its prediction within the L2 radius. "
            "This says nothing of the model without noise."
        )

    def certified_accuracy(self, y: LabelsLike | None, radius: Numbers) -> Shares:
        """The share that is correct and certified past `radius`, for one or for each of many."""
        return self._share(y, self.radius > np.asarray(radius)[..., None])

    def _lines(self) -> list[str]:
        found = f"Median radius {median(self.radius)}; abstained on {share(self.prediction < 0)}."
        return [found, self.promise]


def smoothing(
    model: ModelLike,
    x: InputsLike,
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
    """Certify an L2 radius for the model's most likely class under Gaussian noise.

    This is CERTIFY of Cohen et al. (arXiv:1902.02918). The radius is `sigma * Phi^-1(p)`, where p
    bounds that class's probability from below and Phi is the normal distribution function. It says
    nothing of the model without noise.

    Args:
        model: A classifier, or what `as_model` or `load_model` returned.
        x: The inputs.
        sigma: The standard deviation of the noise, which is not clipped.
        samples: Draws for each input, from which p is bounded.
        alpha: The chance that an input's radius is too large.
        seed: Each sample's draw comes from this, its input's row and its own number.
        selection_samples: Separate draws, from which the class is guessed.
        simultaneous: Make alpha the chance that any input's radius is too large.
        batch_size: Inputs at once. By default it follows the model's widest layer.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        Each input's smoothed prediction and radius.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> print(jrb.certify.smoothing(model, [[0.9]], sigma=0.25).radius.round(1))
        [0.4]
    """
    check_count("selection_samples", selection_samples)
    sampler = _noisy(model, x, sigma, samples, seed, batch_size)
    own_alpha = input_alpha(alpha, simultaneous, len(sampler.x))
    needed = statistics.samples_needed(0.5, own_alpha)
    statistics.require_samples(samples, needed, "certify any radius", own_alpha)
    selection, votes = np.zeros((2, *sampler.clean.shape), np.int64)
    guessed, finished = np.zeros((2, len(votes)), bool)
    guess = _count(selection, sampler.sweep(selection_samples, 0, guessed, False)).argmax(axis=1)

    def certificate() -> SmoothingCertificate:
        agreeing = votes[np.arange(len(guess)), guess] * finished
        against = statistics.clopper_pearson(samples - agreeing, samples, own_alpha)
        radius = np.where(against < 0.5, -sigma * special.ndtri(against), 0.0)
        prediction = np.where(against < 0.5, guess, NO_CLASS)
        terms = prediction, str(sampler.transform), alpha, simultaneous
        return SmoothingCertificate(*terms, sigma, samples, radius)

    with keeping(lambda: (certificate(), finished)):
        _count(votes, sampler.sweep(samples, selection_samples, finished, progress))
    return certificate()


def smoothed_predict(
    model: ModelLike,
    x: InputsLike,
    sigma: float = 0.25,
    samples: int = 1000,
    alpha: float = 1e-3,
    seed: int = 0,
    *,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Integer[np.ndarray, " batch"]:
    """Cohen's PREDICT: the smoothed class, wrong with probability at most alpha; -1 to abstain."""
    statistics.check_probability("alpha", alpha)
    sampler = _noisy(model, x, sigma, samples, seed, batch_size)
    statistics.require_samples(samples, statistics.samples_needed(0.5, alpha / 2), "predict", alpha)
    draws = sampler.sweep(samples, 0, np.zeros(len(sampler.x), bool), progress)
    votes = _count(np.zeros_like(sampler.clean, np.int64), draws)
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


def _count(votes: np.ndarray, draws: Iterator[tuple[int, int, np.ndarray]]) -> np.ndarray:
    """Add to `votes` in place, so that an interruption keeps them."""
    for row, _, logits in draws:
        classes = top_class(logits, strict=True)
        votes[row] += np.bincount(classes[classes != NO_CLASS], minlength=votes.shape[1])
    return votes
