"""A student and its data. All shapes are fixed at the start, so rounds never recompile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from scipy import special

from jaxrobust.blackbox.ledger import Ledger
from jaxrobust.blackbox.results import Diagnostics
from jaxrobust.core.rows import padded, round_up
from jaxrobust.errors import InputError
from jaxrobust.models import NO_CLASS, as_model, jitted_logits
from jaxrobust.nets import FC
from jaxrobust.runtime import check_model
from jaxrobust.training import Objective, Recipe, TrainState, train_step

Answered = tuple[np.ndarray, np.ndarray]  # inputs, and the teacher's logits

_BATCH, _PREDICTED_AT_ONCE, _HIDDEN = 64, 256, (256, 128)
# Past this much data, new answers replace the oldest.
_MOST_BYTES = 2**29
# Inputs are divided by this many standard deviations, which puts most of them between -1 and 1.
_DEVIATIONS = 3
# A probability of zero has no logit, so it is put this far below the least that its row shows.
_BELOW_THE_LEAST = 3
_OPTIMIZER = optax.inject_hyperparams(optax.adam)(0.0)
_LEARNING_RATE = 1e-3


class DefaultStudent(nnx.Module):
    """A dense network on standardised inputs, so that it suits data of any shape and scale."""

    def __init__(self, x: np.ndarray, logits: np.ndarray, rngs: nnx.Rngs) -> None:
        # The features of a table have their own units; pixels share one.
        spread = x.std(axis=0) if x.ndim == 2 else x.std()
        self.mean = nnx.Variable(jnp.asarray(x.mean(axis=0)))
        self.spread = nnx.Variable(jnp.float32(np.where(spread > 0, _DEVIATIONS * spread, 1)))
        self.scale = nnx.Variable(jnp.float32(finite_logits(logits).std(axis=1).mean() or 1))
        self.body = FC(x.shape[1:], logits.shape[1], hidden=_HIDDEN, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.body((x - self.mean[...]) / self.spread[...]) * self.scale[...]


def finite_logits(logits: np.ndarray) -> np.ndarray:
    shown = np.isfinite(logits)
    least = np.where(shown, logits, 0).min(axis=1, keepdims=True)
    return np.where(shown, logits, least - _BELOW_THE_LEAST)


def check_student(net: Any, x: np.ndarray) -> int | None:
    """Before any query is paid for. Returns the classes of a student of the user's."""
    if net is None:
        return None
    if not isinstance(net, nnx.Module):
        raise InputError(f"the student must be a Flax NNX module, got {type(net).__name__}")
    return check_model(as_model(net), x)


class Student:
    """The first data is always kept. Past `extra` more rows, the oldest of those are replaced."""

    def __init__(
        self, net: Any, holdout: Answered, targets: Answered, extra: int, seed: int
    ) -> None:
        x, logits = first = [np.concatenate(pair) for pair in zip(holdout, targets, strict=True)]
        net = DefaultStudent(x, logits, nnx.Rngs(seed)) if net is None else net
        self.start = TrainState.create(net, _OPTIMIZER)
        self.kept = self.added = len(x)
        extra = max(min(extra, _MOST_BYTES // x[0].nbytes), 1)
        self.x, self.logits = (np.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1)) for a in first)
        self.restart()

    @property
    def size(self) -> int:
        return min(self.added, len(self.x))

    def restart(self) -> None:
        self.state, self.model = self.start, as_model(self.start.net)

    def add(self, x: np.ndarray, logits: np.ndarray) -> None:
        slots = self.kept + (self.added - self.kept + np.arange(len(x))) % (len(self.x) - self.kept)
        self.x[slots], self.logits[slots] = x, logits
        self.added += len(x)

    def fit(self, objective: Objective, steps: int, key: Array, *, finite: bool) -> None:
        """Train on all the data, with a learning rate that falls to zero."""
        logits = finite_logits(self.logits) if finite else self.logits
        self.state = _fit(self.state, Recipe(objective), self.x, logits, self.size, steps, key)
        # Unlike reading a result, this wait gives way to Ctrl-C.
        self.model = jax.block_until_ready(as_model(self.state.net))

    def predict(self, x: np.ndarray) -> np.ndarray:
        return _in_fixed_batches(partial(jitted_logits, self.model), x)

    def expected(self, ledger: Ledger, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Its class for each candidate, or `NO_CLASS` where it is wrong on the clean input."""
        clean, attacked = np.split(self.predict(np.concatenate([ledger.x[rows], candidates])), 2)
        return np.where(clean.argmax(axis=1) == ledger.y[rows], attacked.argmax(axis=1), NO_CLASS)

    def diagnose(
        self, ledger: Ledger, clean: np.ndarray, rows: np.ndarray, x: np.ndarray, logits: np.ndarray
    ) -> Diagnostics:
        """Call before adding the candidates `x`; `clean` is the teacher's logits on all targets."""

        def compare(x: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return special.softmax(self.predict(x), axis=1), special.softmax(logits, axis=1)

        on_data = compare(self.x[: self.size], self.logits[: self.size])
        on_new = compare(x, logits)
        change = np.subtract(*on_new) - np.subtract(*compare(ledger.x[rows], clean[rows]))
        moved = _in_fixed_batches(partial(_norm, ledger.threat.with_eps(1)), x - ledger.x[rows])
        slopes = np.abs(change[moved > 0]).max(axis=1) / moved[moved > 0]
        return Diagnostics(
            targets=tuple(np.unique(rows).tolist()),
            agreement=float(np.mean(on_data[0].argmax(axis=1) == on_data[1].argmax(axis=1))),
            deviation=float(np.abs(np.subtract(*on_data)).max()),
            gap=float(np.diff(np.sort(on_new[0])[:, -2:]).min()),
            beta=float(slopes.max(initial=0)),
        )


_norm = jax.jit(lambda threat, delta: threat.norm(delta))


def _in_fixed_batches(fn: Callable[[Any], Array], x: np.ndarray) -> np.ndarray:
    """On this process alone, since each makes its own queries."""
    size = _PREDICTED_AT_ONCE
    batches = padded(x, round_up(len(x), size)).reshape(-1, size, *x.shape[1:])
    return np.concatenate([fn(batch) for batch in batches])[: len(x)]


@jax.jit
def _fit(
    state: TrainState, recipe: Recipe, x: Array, logits: Array, size: int, steps: int, key: Array
) -> TrainState:
    def step(index: Array, state: TrainState) -> TrainState:
        rows = jax.random.randint(jax.random.fold_in(key, index), (_BATCH,), 0, size)
        rate = _LEARNING_RATE * jnp.float32(1 - index / steps)
        state.optimizer_state.hyperparams["learning_rate"] = rate
        return train_step(state, recipe, x[rows], logits[rows], key)[0]

    return lax.fori_loop(0, steps, step, state)
