"""Test "risk < r" for each input, stopping as soon as the samples decide it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrobust.batching import progress_bar
from jaxrobust.certify import statistics
from jaxrobust.certify.sampling import (
    BLOCK,
    NO_CLASS,
    ProbabilisticCertificate,
    Sampler,
    input_alpha,
    top_class,
)
from jaxrobust.errors import InputError, check_count, keeping


@dataclass(frozen=True)
class SequentialCertificate(ProbabilisticCertificate):
    risk: float
    certified: np.ndarray
    """The chance of a changed prediction is below `risk`."""
    refuted: np.ndarray
    """It is above `risk`, or the clean prediction is tied or not finite."""
    samples: np.ndarray
    """The samples on which each verdict rests."""
    failures: np.ndarray
    forward_passes: int
    """All the model's evaluations on samples, those that only filled a batch included."""

    @property
    def undecided(self) -> np.ndarray:
        return ~(self.certified | self.refuted)

    @property
    def promise(self) -> str:
        return self._with_confidence(
            f"under {self.distribution}, the chance that a certified prediction changes is below "
            f"{self.risk:g}. This says nothing of the worst case."
        )

    def certified_accuracy(self, y: Any) -> float:
        """The share of inputs that are correct and certified."""
        return self._share(y, self.certified)


def sequential(
    model: Any,
    x: Any,
    transform: Any,
    risk: float = 0.01,
    alpha: float = 1e-3,
    seed: int = 0,
    *,
    max_samples: int | None = None,
    simultaneous: bool = False,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> SequentialCertificate:
    """Certify or refute that each prediction changes with a probability below `risk`.

    An input is left undecided after `max_samples`: by default 6,000, or more if a small `risk`
    needs it. The other arguments are those of `monte_carlo`.
    """
    sampler = Sampler(model, x, transform, seed, batch_size)
    count, per_batch = len(sampler.x), sampler.blocks_per_batch
    own_alpha = input_alpha(alpha, simultaneous, count)
    needed = statistics.sequential_samples_needed(risk, own_alpha)
    max_samples = max(6000, 8 * needed) if max_samples is None else max_samples
    check_count("max_samples", max_samples)
    statistics.require_samples(max_samples, needed, f"certify a risk of {risk:g}", own_alpha)
    if max_samples >= 2**31:
        raise InputError(f"at most {2**31 - 1} samples can be drawn per input, not {max_samples}")

    prediction = top_class(sampler.clean)
    certified, refuted = np.zeros(count, bool), prediction == NO_CLASS
    samples, failures = np.zeros((2, count), np.int64)
    drawn = forward_passes = 0
    terms = prediction, str(sampler.transform), alpha, simultaneous

    def certificate() -> SequentialCertificate:
        verdicts = certified, refuted, samples, failures
        return SequentialCertificate(*terms, risk, *verdicts, forward_passes)

    bar = progress_bar(count, "certify", progress)
    with keeping(lambda: (certificate(), certified | refuted)), bar:
        while drawn < max_samples and len(rows := np.flatnonzero(~certified & ~refuted)):
            # When few inputs are left, each takes several blocks, so that batches stay full.
            depth = max(2 * per_batch // len(rows), 1)
            firsts = range(drawn, min(drawn + depth * BLOCK, max_samples), BLOCK)
            blocks = sampler.draw((row, first) for first in firsts for row in rows.tolist())
            changed = np.array([top_class(logits) != prediction[row] for row, _, logits in blocks])
            forward_passes += math.ceil(len(changed) / per_batch) * per_batch * BLOCK
            for first, block in zip(firsts, changed.reshape(-1, len(rows), BLOCK), strict=True):
                drawn, still = min(first + BLOCK, max_samples), ~certified[rows] & ~refuted[rows]
                live = rows[still]
                samples[live] = drawn
                failures[live] += block[still, : drawn - first].sum(axis=1)
                evidence = statistics.sequential_evidence(failures[live], drawn, risk)
                certified[live], refuted[live] = np.array(evidence) >= -math.log(own_alpha)
            bar.update(np.count_nonzero(certified | refuted) - bar.n)
    return certificate()
