"""What all the answers about one target say of the teacher's slope at the best point so far.

The teacher's gain is taken to be a weighted sum of the guides' gains, plus a Gaussian process. That
process is linear over short distances, with slopes from the `Prior`, and bends over long ones, so
distant answers count for less. Steps are from the clean input, flat, and in units of eps.
"""

import numpy as np
from scipy import linalg

from jaxrobust.blackbox.prior import Prior

WINDOW = 128
"""The most answers that are held. Then the slope that they show becomes one more guide."""

# The share of a change's variance that is put down to noise, and the least for any change.
_NOISE, _JITTER = 0.02, 3e-4
# Answers teach the prior in at most this many mixtures of classes, against this many random ones.
_MIXTURES = 6


class Belief:
    def __init__(self, prior: Prior, size: int, guides: int, classes: int) -> None:
        self.prior, self.count, self.best = prior, 0, 0
        self.steps = np.zeros((size, prior.spectrum.size), np.float32)
        self.gram = np.zeros((size, size))
        # The teacher's gain, then each guide's, and last that of the slope from earlier windows.
        self.gains, self.logits = np.zeros((size, guides + 2)), np.zeros((size, classes))
        self.earlier = np.zeros(prior.spectrum.size, np.float32)
        # Products of the parts of each gain that could not be foreseen, summed over answers.
        self.surprises = np.zeros((guides + 2, guides + 2))

    @property
    def best_gain(self) -> float:
        return self.gains[self.best, 0]

    def add(
        self, step: np.ndarray, weighted: np.ndarray, gains: np.ndarray, logits: np.ndarray
    ) -> None:
        """`weighted` is the covariance times `step`. Call `solve` before anything else."""
        new = self.count
        self.steps[new], self.logits[new] = step, logits
        self.gains[new] = *gains, self.earlier @ step
        self.gram[new, : new + 1] = self.gram[: new + 1, new] = self.steps[: new + 1] @ weighted
        self.count += 1
        # The clean input is never the best point: a search gains more from the edge of the threat.
        if gains[0] >= self.best_gain or not self.steps[self.best].any():
            self.best = new

    def solve(self) -> None:
        """Condition on the changes from the best point."""
        gram = self.gram[: self.count, : self.count]
        lengths = gram.diagonal()
        typical = lengths.mean() or 1.0
        roots = np.sqrt(1 + np.maximum(lengths[:, None] + lengths - 2 * gram, 0) / typical)
        variances = 2 * (roots - 1)
        own = variances[self.best]
        kernel = (own[:, None] + own - variances) / 2 + np.diag(_NOISE * own + _JITTER)
        self.factor = linalg.cholesky(kernel, lower=True, check_finite=False)
        self.fading = 1 / (typical * roots[self.best])
        self.weights = self._weights_for(self.gains)

    def note_surprise(self) -> None:
        """From the newest answer, on which no guide has been trained, so that trust is earned."""
        changes = self.gains[: self.count] - self.gains[self.best]
        surprise = self.weights[-1] * self.factor[-1, -1]
        variance = (changes[:, 0] @ self.weights[:, 0] + surprise[1:] @ surprise[1:]) / self.count
        if variance > 0:
            self.surprises += np.outer(surprise, surprise) / variance

    def unexplained(self, trust: np.ndarray) -> np.ndarray:
        """The covariance times this is the slope that the guides miss."""
        return self._mixed(self.weights[:, 0] - self.weights[:, 1:] @ trust)

    def evidence(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray] | None:
        """For `Prior.learn`, before the covariance: from the logits, and from noise."""
        logits = self.logits - self.logits.mean(axis=1, keepdims=True)
        weights, changes = self._weights_for(logits), logits[: self.count] - logits[self.best]
        variances, mixtures = np.linalg.eigh(changes.T @ weights / max(self.count - 1, 1))
        if variances[-1] <= 0:
            return None
        wanted = min(_MIXTURES, max(self.count // 4, 1), np.sum(variances > 1e-4 * variances[-1]))
        found = weights @ mixtures[:, -wanted:] / np.sqrt(variances[-wanted:] * wanted / _MIXTURES)
        found = np.pad(found, [(0, 0), (0, _MIXTURES - wanted)])
        draws = random.standard_normal((self.count, _MIXTURES))
        by_chance = linalg.solve_triangular(self.factor, draws, trans="T", lower=True)
        scale = np.sqrt(self.gram.diagonal()[: self.count].mean())
        return self._mixed(found.T * scale), self._mixed(by_chance.T * scale)

    def reweigh(self) -> None:
        """After the prior has changed."""
        self.gram[: self.count, : self.count] = self.prior.gram(self.steps[: self.count])
        self.solve()

    def start_window(self, slope: np.ndarray) -> None:
        """Keep only the best point, and `slope` for all the rest."""
        for rows in self.steps, self.gains, self.logits:
            rows[0] = rows[self.best]
        self.gram[0, 0], self.count, self.best = self.gram[self.best, self.best], 1, 0
        self.earlier, self.gains[0, -1] = slope, slope @ self.steps[0]
        self.solve()

    def _weights_for(self, values: np.ndarray) -> np.ndarray:
        changes = values[: self.count] - values[self.best]
        return linalg.cho_solve((self.factor, True), changes, check_finite=False)

    def _mixed(self, weights: np.ndarray) -> np.ndarray:
        weights = weights * self.fading
        weights[..., self.best] -= weights.sum(axis=-1)
        return weights.astype(np.float32) @ self.steps[: self.count]


def trust_in_guides(beliefs: list[Belief]) -> np.ndarray:
    """For each target, the weights with which the guides have best foretold its answers.

    A target with few answers leans on the others, and all of them at first on an even share.
    """
    own = np.array([belief.surprises for belief in beliefs])
    pooled, guides = own.sum(axis=0), own.shape[1] - 1
    even = np.append(np.full(guides - 1, 0.5 / (guides - 1)), 0.5)
    overall = np.linalg.solve(pooled[1:, 1:] + np.eye(guides), pooled[0, 1:] + even)
    pull = pooled[1:, 1:] / len(own) + 0.1 * np.eye(guides)
    trust = np.linalg.solve(own[:, 1:, 1:] + pull, (own[:, 0, 1:] + pull @ overall)[..., None])
    return np.maximum(trust[..., 0], 0)
