"""Models that cannot be read until the shape of their input is known."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrobust.core.rows import evenly_spaced, is_traced, padded
from jaxrobust.models.model import Card, Model

Reader = Callable[[np.ndarray], Model]
"""Gives a model that it has checked on this sample of inputs."""

_REAL_ROWS = 2


class _ByShape:
    def __init__(self, read: Reader) -> None:
        self._read, self._lock = read, threading.Lock()
        self._known: dict[tuple[int, ...], Model] = {}

    def model_for(self, x: Any) -> Model:
        with self._lock:
            if (shape := tuple(x.shape[1:])) not in self._known:
                # Reading runs the model, which must not become part of a caller's trace.
                with jax.core.eval_context():
                    self._known[shape] = self._read(sample_like(x))
            return self._known[shape]

    def __call__(self, _: None, x: Array) -> Array:
        model = self.model_for(x)
        return model.apply(model.params, x)


def deferred(read: Reader, card: Card) -> Model:
    return Model(_ByShape(read), None, card)


def is_deferred(model: Model) -> bool:
    return isinstance(model.apply, _ByShape)


def ready(model: Model, x: Any) -> Model:
    """For inputs like `x`, with its weights as leaves and not as constants of compiled code."""
    if not isinstance(model.apply, _ByShape):
        return model
    return replace(model.apply.model_for(x), card=model.card)


def sample_like(x: Any) -> np.ndarray:
    """Two of the inputs if they are known, and noise, which reaches what they may not."""
    sample = np.random.default_rng(0).random((_REAL_ROWS + 1, *x.shape[1:]), np.float32)
    if isinstance(x, np.ndarray | Array) and not is_traced(x) and len(x):
        real = np.asarray(x[padded(evenly_spaced(len(x), _REAL_ROWS), _REAL_ROWS)], np.float32)
        sample = np.concatenate([real, real.min() + sample[:1] * np.ptp(real)])
    return sample
