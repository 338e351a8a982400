"""Test "risk < r" for each input, stopping as soon as the samples decide it."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Integer

from jaxrobust.certify import statistics
from jaxrobust.certify.sampling import BLOCK, ProbabilisticCertificate, Sampler, input_alpha
from jaxrobust.core.display import share
from jaxrobust.core.shapes import InputsLike, LabelsLike
from jaxrobust.errors import InputError, check_count, keeping
from jaxrobust.models import NO_CLASS, ModelLike
from jaxrobust.runtime import progress_bar
from jaxrobust.transforms.distributions import TransformLike


@dataclass(frozen=True, repr=False)
class SequentialCertificate(ProbabilisticCertificate):
    """For each input, whether the chance that one draw changes its prediction is below `risk`."""

    risk: float
    certified: Bool[np.ndarray, " batch"]
    """The chance of a changed prediction is below `risk`."""
    refuted: Bool[np.ndarray, " batch"]
    """It is above `risk`, or the clean prediction is tied or not finite."""
    samples: Integer[np.ndarray, " batch"]
    """The samples on which each verdict rests."""
    failures: Integer[np.ndarray, " batch"]
    """Those of them whose prediction changed, tied or was not finite."""
    forward_passes: int
    """All the model's evaluations on samples, those that only filled a batch included."""

    @property
    def undecided(self) -> Bool[np.ndarray, " batch"]:
        """The samples ran out first."""
        return ~(self.certified | self.refuted)

    @property
    def promise(self) -> str:
        """What the certificate claims, in words."""
        return self._with_confidence(
            f"under {self.distribution}, the chance that a certified prediction changes is below "
            f"{self.risk:g}. This says nothing of the worst case."
        )

    def certified_accuracy(self, y: LabelsLike | None) -> float:
        """The share of inputs that are correct and certified."""
        return float(self._share(y, self.certified))

    def _lines(self) -> list[str]:
        return [f"Certified {share(self.certified)}, refuted {share(self.refuted)}.", self.promise]


def sequential(
    model: ModelLike,
    x: InputsLike,
    transform: TransformLike,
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

    Sampling stops for each input once a mixture of likelihood ratios against `risk` reaches
    1 / alpha, which is valid whenever it happens (Ville's inequality).

    Args:
        model: A classifier, or what `as_model` or `load_model` returned.
        x: The inputs.
        transform: `transform(key, one_input)`, from `jaxrobust.transforms` or your own.
        risk: The level to test.
        alpha: The chance that an input's verdict is wrong.
        seed: Each sample's draw comes from this, its input's row and its own number.
        max_samples: Then an input is left undecided. By default 6,000, or more for a small `risk`.
        simultaneous: Make alpha the chance that any input's verdict is wrong.
        batch_size: Inputs at once. By default it follows the model's widest layer.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        Each input's verdict, and the samples that it took.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> test = jrb.certify.sequential(model, [[0.55], [0.9]], jrb.transforms.Brightness(0.1))
        >>> print(test.certified, test.refuted)
        [False  True] [ True False]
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

    certified, refuted = np.zeros(count, bool), sampler.prediction == NO_CLASS
    samples, failures = np.zeros((2, count), np.int64)
    drawn = forward_passes = 0
    terms = sampler.prediction, str(sampler.transform), alpha, simultaneous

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
            changed = np.array([sampler.changes(row, logits) for row, _, logits in blocks])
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
