"""The measurements that a report adds to an audit, each on a sample sized to keep it quick."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxrobust import certify, metrics, transforms
from jaxrobust.attacks import FMN
from jaxrobust.auditing import Audit
from jaxrobust.core.rows import evenly_spaced
from jaxrobust.errors import InputError
from jaxrobust.models import Model
from jaxrobust.runtime import run_attack
from jaxrobust.runtime.batching import multiplications

RISK, ALPHA = 0.05, 1e-3
_MOST_SAMPLES = 1000
# Sample sizes are these over the number of features, within limits.
_CURVE_FEATURES, _TRANSFORM_FEATURES = 200_000, 80_000
# A sample also costs no more than this many multiplications for each pass through the model.
_CURVE_WORK, _TRANSFORM_WORK = 8e9, 1e9
_FEWEST_EXAMPLES = 4
# Past this many multiplications an example, the curve's attack takes fewer steps.
_LARGE_MODEL, _CURVE_STEPS, _LARGE_MODELS_STEPS = 5e8, 60, 15


@dataclass(frozen=True)
class Curve:
    eps: np.ndarray
    unbroken: np.ndarray
    certified: float
    """At the audit's eps, and so at any smaller one."""
    examples: int


@dataclass(frozen=True)
class TransformRow:
    distribution: str
    examples: int
    certified: int
    """Correct when clean, and certified."""
    undecided: int


def accuracy_against_eps(model: Model, x: np.ndarray, audit: Audit) -> Curve | None:
    """Up to twice the audit's eps, from FMN and the audit's own examples."""
    if audit.threat.eps.ndim or audit.threat.eps == 0:
        return None
    work = multiplications(model, x)
    count = min(np.clip(_CURVE_FEATURES // x[0].size, 8, 256), _CURVE_WORK // work)
    rows = evenly_spaced(len(x), int(max(count, _FEWEST_EXAMPLES)))
    attack = FMN(_LARGE_MODELS_STEPS if work > _LARGE_MODEL else _CURVE_STEPS)
    wider = audit.threat.take(rows, x.shape).with_eps(2 * audit.threat.eps)
    try:
        result = run_attack(model, x[rows], audit.y[rows], wider, attack, seed=audit.seed)
    except InputError:  # There is no gradient, or the threat has no minimum-norm attack.
        return None
    known = np.minimum(wider.norm(audit.x_adv[rows] - x[rows]), audit.threat.eps)
    result.distance[:] = np.minimum(result.distance, np.where(audit.broken[rows], known, np.inf))
    eps = np.linspace(0, 1, 201, dtype=np.float32) * wider.eps
    unbroken = metrics.accuracy_curve(result, wider, eps)
    return Curve(eps, unbroken, float(audit.certified[rows].mean()), len(rows))


def is_image(x: np.ndarray) -> bool:
    grey_or_rgb = x.ndim == 3 or (x.ndim == 4 and x.shape[-1] in (1, 3))
    return grey_or_rgb and min(x.shape[1:3]) >= 4 and x.min() >= 0 and x.max() <= 1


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
        counts = (int((mask & correct).sum()) for mask in (found.certified, found.undecided))
        table.append(TransformRow(found.distribution, len(rows), *counts))
    return table
