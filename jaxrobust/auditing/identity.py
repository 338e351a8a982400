"""What tells one audited computation from another."""

import hashlib
from functools import cache
from pathlib import Path

import flax
import jax
import numpy as np

from jaxrobust.core.rows import evenly_spaced, padded
from jaxrobust.runtime import Task

_PROBES = 16


def software() -> str:
    """Other software may trace one model differently, and may have had faults since mended."""
    settings = jax.default_backend(), jax.device_count(), jax.enable_x64.value
    return f"{_own_source()} jax {jax.__version__} flax {flax.__version__} {settings}"


@cache
def _own_source() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def probes(task: Task) -> np.ndarray:
    """Points near the data, at which two models that agree on the data itself may not."""
    rows = padded(evenly_spaced(len(task.x), _PROBES), _PROBES)
    x, threat = task.x[rows], task.threat.take(rows, task.x.shape)
    moves = np.random.default_rng(0).uniform(-1, 1, x.shape).astype(np.float32)
    return np.clip(x + moves * np.asarray(threat.eps_for(x)), *threat.bounds)
