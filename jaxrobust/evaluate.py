"""Run a model or an attack over a whole data set, with every input checked."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrobust import checks
from jaxrobust.arrays import example_keys
from jaxrobust.attacks import PGD, Attack, AttackResult
from jaxrobust.attacks.base import achieved, exact_logits, solve
from jaxrobust.batching import map_batches
from jaxrobust.errors import InputError, check_seed
from jaxrobust.model import Model, as_model
from jaxrobust.threats import Threat


def run_attack(
    model: Any,
    x: Any,
    y: Any,
    threat: Threat,
    attack: Attack | None = None,
    target: Any = None,
    seed: int = 0,
    *,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> AttackResult:
    """Attack every example, by default with `PGD()`, and return NumPy arrays, one row each.

    `target` is one class, or one per example; without it the attack is untargeted.
    """
    attack = PGD() if attack is None else attack
    if not isinstance(attack, Attack):
        raise InputError(f"expected an attack such as jaxrobust.attacks.PGD(), got {attack!r}")
    check_seed(seed)
    model, x = as_model(model), checks.check_inputs(x, threat)
    attack.check(threat, targeted=target is not None)
    classes = checks.check_model(model, x)
    y, target = (
        checks.check_labels(y, len(x), classes),
        checks.check_target(target, len(x), classes),
    )
    key, ball = jax.random.key(seed), threat.with_eps(0)

    def attack_batch(batch: Any) -> AttackResult:
        return _attack_rows(attack, model, ball, key, *batch)

    rows = x, y, target, np.broadcast_to(threat.eps, len(x)), np.arange(len(x), dtype=np.int32)
    return map_batches(attack_batch, rows, batch_size, type(attack).__name__, progress)


def predict(model: Any, x: Any, *, batch_size: int | None = None) -> np.ndarray:
    """The logits of every example."""
    model, x = as_model(model), checks.check_inputs(x)
    checks.check_model(model, x)
    return map_batches(lambda batch: _logits(model, batch), x, batch_size, "predict", False)


def accuracy(model: Any, x: Any, y: Any, *, batch_size: int | None = None) -> float:
    """The share of examples classified correctly, with finite logits."""
    logits = predict(model, x, batch_size=batch_size)
    y = checks.check_labels(y, *logits.shape)
    return float(np.mean(~achieved(logits, y))) if len(y) else float("nan")


_logits = jax.jit(exact_logits)


@jax.jit
def _attack_rows(
    attack: Attack,
    model: Model,
    threat: Threat,
    key: Array,
    x: Array,
    y: Array,
    target: Array | None,
    eps: Array,
    indices: Array,
) -> AttackResult:
    return solve(attack, model, x, y, target, threat.with_eps(eps), example_keys(key, indices))
