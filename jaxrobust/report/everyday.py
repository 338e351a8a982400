"""Certificates for everyday changes to images, on a sample that is sized to keep them quick."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxrobust import certify, transforms
from jaxrobust.attacks import ParameterSearch
from jaxrobust.auditing import Audit
from jaxrobust.core.rows import evenly_spaced
from jaxrobust.models import Model, by_position
from jaxrobust.runtime import run_attack
from jaxrobust.runtime.batching import multiplications

RISK, ALPHA = 0.05, 1e-3
_MOST_SAMPLES = 1000
# The sample has no more values than this, and costs no more multiplications for each pass.
_TRANSFORM_FEATURES, _TRANSFORM_WORK = 80_000, 1e9
_FEWEST_EXAMPLES = 4
# Each transformation has one parameter.
_SEARCH = ParameterSearch(runs=1)


@dataclass(frozen=True)
class TransformRow:
    distribution: str
    examples: int
    certified: int
    """Correct when clean, and certified."""
    undecided: int
    unbroken: int
    """Correct at the worst parameters that a search found."""


def transform_certificates(model: Model, x: np.ndarray, audit: Audit) -> list[TransformRow]:
    """There are none for a model so large that a few examples would take minutes."""
    if (affordable := _TRANSFORM_WORK // multiplications(model, x)) < _FEWEST_EXAMPLES:
        return []
    count = np.clip(_TRANSFORM_FEATURES // x[0].size, _FEWEST_EXAMPLES, 100)
    rows = evenly_spaced(len(x), int(min(count, affordable)))
    table, test = [], partial(certify.sequential, model, x[rows], max_samples=_MOST_SAMPLES)
    for transform in transforms.Rotation(10), transforms.Brightness(0.1), transforms.Blur(1):
        found = test(transform, RISK, ALPHA, audit.seed)
        correct = found.prediction == audit.y[rows]
        certified, undecided = (
            int((mask & correct).sum()) for mask in (found.certified, found.undecided)
        )
        worst = run_attack(
            by_position(model), x[rows], audit.y[rows], transform, _SEARCH, progress=False
        )
        unbroken = int((~worst.success).sum())
        table.append(TransformRow(found.distribution, len(rows), certified, undecided, unbroken))
    return table
