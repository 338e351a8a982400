"""What the probabilistic certificates share: drawing samples in fixed chunks, and their terms."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust import checks, devices
from jaxrobust.arrays import example_keys
from jaxrobust.attacks.base import exact_logits
from jaxrobust.batching import default_batch_size, fill_devices, overlapped
from jaxrobust.certify.statistics import check_probability
from jaxrobust.errors import InputError, check_seed
from jaxrobust.evaluate import placed_model, predict
from jaxrobust.model import Model
from jaxrobust.transforms import Transform, checked_transform

BLOCK = 16
"""Samples of one input that travel together. A batch holds blocks of any inputs."""

NO_CLASS = -1


@dataclass(frozen=True)
class ProbabilisticCertificate:
    """Evidence from random samples. It is wrong with a small, stated probability."""

    prediction: np.ndarray
    """The class that the claim is about, or -1 where there is none."""
    distribution: str
    alpha: float
    simultaneous: bool
    """Whether alpha covers all the inputs at once, rather than each."""

    @property
    def confidence(self) -> float:
        return 1 - self.alpha

    @property
    def input_alpha(self) -> float:
        return input_alpha(self.alpha, self.simultaneous, len(self.prediction))

    def _with_confidence(self, claim: str) -> str:
        scope = "for all inputs at once" if self.simultaneous else "for each input"
        return f"With confidence {100 * self.confidence:.10g}% {scope}: {claim}"

    def _share(self, y: Any, holds: np.ndarray) -> Any:
        """The share of inputs, along the last axis of `holds`, that are also correct."""
        correct = self.prediction == checks.check_labels(y, len(self.prediction))
        share = np.mean(holds & correct, axis=-1)
        return share if share.ndim else float(share)


def input_alpha(alpha: float, simultaneous: bool, count: int) -> float:
    """Bonferroni's correction, where it is asked for."""
    check_probability("alpha", alpha)
    return alpha / max(count, 1) if simultaneous else alpha


def top_class(logits: np.ndarray) -> np.ndarray:
    """The prediction along the last axis; `NO_CLASS` for a tie or a non-finite logit."""
    alone = (logits == logits.max(axis=-1, keepdims=True)).sum(axis=-1) == 1
    return np.where(alone & np.isfinite(logits).all(axis=-1), logits.argmax(axis=-1), NO_CLASS)


class Sampler:
    """A sample's draw depends only on the seed, its input's row and its own number."""

    def __init__(
        self, model: Any, x: Any, transform: Any, seed: int, batch_size: int | None
    ) -> None:
        check_seed(seed)
        self.model, self.x = placed_model(model), checks.check_inputs(x)
        self.transform, self.seed = checked_transform(transform, self.x), np.uint32(seed)
        devices.check_same(transformation=self.transform, seed=self.seed)
        self.clean = predict(self.model, self.x, batch_size=batch_size)
        size = batch_size or default_batch_size(self.model, self.x)
        self.blocks_per_batch = fill_devices(max(size // BLOCK, 1))

    def draw(self, blocks: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each (row, first sample), in order: the same two and the block's logits."""
        blocks = iter(blocks)
        batches = iter(lambda: list(itertools.islice(blocks, self.blocks_per_batch)), [])

        def run(batch: list[tuple[int, int]]) -> Array:
            rows, firsts = np.resize(np.array(batch, np.uint32), (self.blocks_per_batch, 2)).T
            return _block_logits(
                (self.model, self.transform, self.seed), (self.x[rows], rows, firsts)
            )

        sent, answered = itertools.tee(batches)
        for logits, batch in zip(overlapped(run, sent), answered, strict=True):
            yield from ((*block, part) for block, part in zip(batch, logits, strict=False))

    def sweep(self, samples: int, skip: int = 0) -> Iterator[tuple[int, int, np.ndarray]]:
        """`draw` for samples `skip` to `skip + samples` of every input, and no more."""
        end = skip + samples
        if end >= 2**32 - BLOCK:
            raise InputError(f"at most {2**32 - BLOCK - skip - 1} samples can be drawn per input")
        blocks = ((row, first) for row in range(len(self.x)) for first in range(skip, end, BLOCK))
        return ((row, first, logits[: end - first]) for row, first, logits in self.draw(blocks))


@devices.split_rows
def _block_logits(common: tuple[Model, Transform, Array], blocks: tuple[Array, ...]) -> Array:
    (model, transform, seed), (x, rows, firsts) = common, blocks

    def block(row_key: Array, first: Array, one: Array) -> Array:
        keys = example_keys(row_key, first + jnp.arange(BLOCK, dtype=jnp.uint32))
        return jax.vmap(transform, (0, None))(keys, one)

    changed = jax.vmap(block)(example_keys(jax.random.key(seed), rows), firsts, x)
    return exact_logits(model, jax.lax.collapse(changed, 0, 2)).reshape(len(x), BLOCK, -1)
