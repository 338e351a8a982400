"""What tells one audited computation from another."""

import hashlib
from functools import cache
from pathlib import Path

import flax
import jax
import numpy as np

from jaxrobust.auditing.ledger import Ledger
from jaxrobust.core.rows import evenly_spaced, padded
from jaxrobust.models import heads, noise_of
from jaxrobust.runtime import Task

_PROBES = 16
# Other software rounds logits otherwise, and may give a noisy model other draws.
_ROUNDING, _VOTES_APART = 1e-4, 0.3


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


def behaves_as_stored(ledger: Ledger, arrays: dict[str, np.ndarray]) -> bool:
    """Whether the model gives the logits that a progress file holds."""
    task, stored = ledger.task, arrays["logits"]
    if "probes" in arrays:
        probed = ledger.judge.logits(arrays["probes"])
        pairs = (stored, ledger.logits), (arrays["probe_logits"], probed)
        share = _VOTES_APART if noise_of(task.model) else _ROUNDING
        return all(_close(*pair, share) for pair in pairs)
    # Version 1 took one output s as (0, s) whatever it was, and dropped an ONNX file's head.
    rows = evenly_spaced(len(stored), 16)
    arguments = task.model.params, task.x[rows]
    with jax.default_matmul_precision("highest"):
        head = heads.read_head(task.model.apply, *arguments)
        cuts = head.program.run(arguments, [*map(head.node_at, range(len(head.links) + 1))])
    widths = [cuts[0].size // len(rows), *(link.width for link in head.links)]
    return any(
        _close(stored[rows, -width:], np.float32(cut).reshape(-1, width)[: len(rows)])
        for cut, width in zip(cuts, widths, strict=True)
    )


def _close(a: np.ndarray, b: np.ndarray, share: float = _ROUNDING) -> bool:
    tolerance = share * np.abs(b).max(where=np.abs(b) < 1e30, initial=0)
    return a.shape == b.shape and np.allclose(a, b, 0, tolerance, equal_nan=True)
