"""What the probabilistic certificates share: drawing samples in fixed chunks, and their terms."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Integer

from jaxrobust.certify.statistics import check_probability
from jaxrobust.core.checks import check_batch, check_labels
from jaxrobust.core.display import Summarised
from jaxrobust.core.rows import example_keys, padded, round_up
from jaxrobust.core.shapes import Array
from jaxrobust.errors import InputError, check_seed
from jaxrobust.models import Model, exact_logits, top_class
from jaxrobust.runtime import devices, placed_model, predict
from jaxrobust.runtime.batching import default_batch_size, overlapped, progress_bar
from jaxrobust.transforms import Transform, checked_transform

Shares = float | Float[np.ndarray, "..."]
"""A share of the inputs, or one for each of several levels."""

BLOCK = 16
"""Samples of one input that travel together. A batch holds blocks of any inputs."""


@dataclass(frozen=True, repr=False)
class ProbabilisticCertificate(Summarised):
    """Evidence from random samples. It is wrong with a small, stated probability."""

    prediction: Integer[np.ndarray, " batch"]
    """The class that the claim is about, or -1 where there is none."""
    distribution: str
    """The random changes that the claim is about, in words."""
    alpha: float
    """The chance that the claim is wrong."""
    simultaneous: bool
    """Whether alpha covers all the inputs at once, rather than each."""

    @property
    def confidence(self) -> float:
        """1 - alpha."""
        return 1 - self.alpha

    @property
    def input_alpha(self) -> float:
        """The chance that the claim about any one input is wrong."""
        return input_alpha(self.alpha, self.simultaneous, len(self.prediction))

    def _with_confidence(self, claim: str) -> str:
        scope = "for all inputs at once" if self.simultaneous else "for each input"
        return f"With confidence {100 * self.confidence:.10g}% {scope}: {claim}"

    def _share(self, y: Any, holds: np.ndarray) -> Shares:
        """The share of inputs, along the last axis, that hold and are also correct if `y` tells."""
        correct = True if y is None else self.prediction == check_labels(y, len(self.prediction))
        share = np.mean(holds & correct, axis=-1)
        return share if share.ndim else float(share)


def input_alpha(alpha: float, simultaneous: bool, count: int) -> float:
    """Bonferroni's correction, where it is asked for."""
    check_probability("alpha", alpha)
    return alpha / max(count, 1) if simultaneous else alpha


class Sampler:
    """A sample's draw depends only on the seed, its input's row and its own number."""

    def __init__(
        self, model: Any, x: Any, transform: Any, seed: int, batch_size: int | None
    ) -> None:
        check_seed(seed)
        self.x, self.seed = check_batch(x), np.uint32(seed)
        self.model = placed_model(model, self.x)
        channels_first = self.model.card.has_channels_first(self.x.shape)
        self.transform = checked_transform(transform, self.x, channels_first=channels_first)
        devices.check_same(transformation=self.transform, seed=self.seed)
        self.clean = predict(self.model, self.x, batch_size=batch_size)
        self.prediction = top_class(self.clean, strict=True)
        size = batch_size or default_batch_size(self.model, self.x)
        self.blocks_per_batch = round_up(max(size // BLOCK, 1), devices.local_count())

    def changes(self, row: int, logits: np.ndarray) -> np.ndarray:
        """Which of these samples lose that input's prediction."""
        return top_class(logits, strict=True) != self.prediction[row]

    def draw(self, blocks: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each (row, first sample), in order: the same two and the block's logits."""
        blocks = iter(blocks)
        batches = iter(lambda: list(itertools.islice(blocks, self.blocks_per_batch)), [])

        def run(batch: list[tuple[int, int]]) -> Array:
            rows, firsts = padded(np.array(batch, np.uint32), self.blocks_per_batch).T
            common = self.model, self.transform, self.seed
            return _block_logits(common, (self.x[rows], rows, firsts))

        sent, answered = itertools.tee(batches)
        for logits, batch in zip(overlapped(run, sent), answered, strict=True):
            yield from ((*block, part) for block, part in zip(batch, logits, strict=False))

    def sweep(
        self, samples: int, skip: int, finished: np.ndarray, progress: bool | None
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """`draw` for samples `skip` to `skip + samples` of every input, marking it `finished`."""
        end = skip + samples
        if end >= 2**32 - BLOCK:
            raise InputError(f"at most {2**32 - BLOCK - skip - 1} samples can be drawn per input")
        blocks = ((row, first) for row in range(len(self.x)) for first in range(skip, end, BLOCK))
        with progress_bar(len(self.x) * samples, "certify", progress, "sample") as bar:
            for row, first, logits in self.draw(blocks):
                yield row, first, logits[: end - first]
                finished[row] = first + BLOCK >= end
                bar.update(min(BLOCK, end - first))


@devices.split_rows
def _block_logits(common: tuple[Model, Transform, Array], blocks: tuple[Array, ...]) -> Array:
    (model, transform, seed), (x, rows, firsts) = common, blocks

    def block(row_key: Array, first: Array, one: Array) -> Array:
        keys = example_keys(row_key, first + jnp.arange(BLOCK, dtype=jnp.uint32))
        return jax.vmap(transform, (0, None))(keys, one)

    changed = jax.vmap(block)(example_keys(jax.random.key(seed), rows), firsts, x)
    return exact_logits(model, jax.lax.collapse(changed, 0, 2)).reshape(len(x), BLOCK, -1)
