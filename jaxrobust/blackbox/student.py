"""A student and its data. All shapes are fixed at the start, so rounds never recompile."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from scipy import special

from jaxrobust.blackbox.answers import with_classes
from jaxrobust.blackbox.architectures import finite_by_row
from jaxrobust.blackbox.groups import in_fixed_batches
from jaxrobust.blackbox.ledger import Ledger, Reply
from jaxrobust.blackbox.results import Diagnostics
from jaxrobust.errors import InputError
from jaxrobust.models import NO_CLASS, Model, as_model, jitted_logits
from jaxrobust.runtime import check_model
from jaxrobust.training import Objective, Recipe, TrainState, train_step

LEARNING_RATE = 1e-3

_BATCH = _PREDICTED_AT_ONCE = 64
# Past this much data, new answers replace the oldest.
_MOST_BYTES = 2**29
_OPTIMIZER = optax.inject_hyperparams(optax.adamw)(0.0, weight_decay=0.0)


class Start(NamedTuple):
    """What a method has before its first candidate."""

    net: nnx.Module | None
    """The user's student."""
    surrogates: tuple[Model, ...]
    clean: Reply
    holdout: Reply

    def data(self, targets: Any = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """The hold-out inputs and those targets, with their logits."""
        clean = with_classes(self.clean.logits[targets], self.holdout.logits.shape[1])
        x = np.concatenate([self.holdout.x, self.clean.x[targets]])
        return x, np.concatenate([self.holdout.logits, clean])


def check_student(net: Any, x: np.ndarray) -> int | None:
    """Before any query is paid for. Returns the classes of a student of the user's."""
    if net is None:
        return None
    if not isinstance(net, nnx.Module):
        raise InputError(f"the student must be a Flax NNX module, got {type(net).__name__}")
    return check_model(as_model(net), x)


class Student:
    """The first data is always kept. Past `extra` more rows, the oldest of those are replaced."""

    def __init__(self, net: nnx.Module, x: np.ndarray, logits: np.ndarray, extra: int) -> None:
        self.start = TrainState.create(net, _OPTIMIZER)
        self.kept = self.added = len(x)
        room = len(x) + max(min(extra, _MOST_BYTES // (x[0].nbytes + logits[0].nbytes)), 1)
        self.x, self.logits = (np.zeros((room, *a.shape[1:]), np.float32) for a in (x, logits))
        self.x[: len(x)], self.logits[: len(x)] = x, logits
        self.restart()

    @property
    def size(self) -> int:
        return min(self.added, len(self.x))

    def restart(self) -> None:
        self.state, self.model = self.start, as_model(self.start.net)

    def cut(self, logits: np.ndarray) -> np.ndarray:
        """To the student's classes, since a teacher may name new ones at any time."""
        return with_classes(logits, self.logits.shape[1])

    def add(self, x: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Returns where the rows were put."""
        slots = self.kept + (self.added - self.kept + np.arange(len(x))) % (len(self.x) - self.kept)
        self.x[slots], self.logits[slots] = x, self.cut(logits)
        self.added += len(x)
        return slots

    def fit(self, objective: Objective, steps: int, key: Array, *, finite: bool) -> None:
        """Train on all the data, with a learning rate that falls to zero."""
        logits = finite_by_row(self.logits) if finite else self.logits
        self.adopt(_fit(self.state, Recipe(objective), self.x, logits, self.size, steps, key))

    def adopt(self, state: TrainState) -> None:
        # Unlike reading a result, this wait gives way to Ctrl-C.
        self.state, self.model = state, jax.block_until_ready(as_model(state.net))

    def diagnose(
        self,
        ledger: Ledger,
        clean: Reply,
        rows: np.ndarray,
        x: np.ndarray,
        logits: np.ndarray,
        sample: Any = None,
    ) -> Diagnostics:
        """Call before adding the candidates `x`. `sample` picks among the student's data."""

        def compare(x: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            both = logits_of(self.model, x), self.cut(logits)
            return special.softmax(both[0], axis=1), special.softmax(both[1], axis=1)

        sample = slice(self.size) if sample is None else sample
        on_data, on_new = compare(self.x[sample], self.logits[sample]), compare(x, logits)
        targets, places = np.unique(rows, return_inverse=True)
        on_clean = np.subtract(*compare(clean.x[targets], clean.logits[targets]))[places]
        change = np.subtract(*on_new) - on_clean
        norm = partial(_norm, ledger.threat.with_eps(1))
        moved = in_fixed_batches(norm, _PREDICTED_AT_ONCE, x - ledger.x[rows])
        slopes = np.abs(change[moved > 0]).max(axis=1) / moved[moved > 0]
        return Diagnostics(
            targets=tuple(targets.tolist()),
            agreement=float(np.mean(on_data[0].argmax(axis=1) == on_data[1].argmax(axis=1))),
            deviation=float(np.abs(np.subtract(*on_data)).max()),
            gap=float(np.diff(np.sort(on_new[0])[:, -2:]).min()),
            beta=float(slopes.max(initial=0)),
        )


def logits_of(model: Model, x: np.ndarray) -> np.ndarray:
    return in_fixed_batches(partial(jitted_logits, model), _PREDICTED_AT_ONCE, x)


def expected(model: Model, ledger: Ledger, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The model's class for each candidate, or `NO_CLASS` where it is wrong on the clean input."""
    classes = logits_of(model, np.concatenate([ledger.x[rows], candidates])).argmax(axis=1)
    clean, attacked = np.split(classes, 2)
    return np.where(clean == ledger.y[rows], attacked, NO_CLASS)


def at_rate(state: TrainState, rate: Any, decay: Any = 0.0) -> TrainState:
    """Under jit, where `state` is the caller's own copy."""
    settings = {"learning_rate": jnp.float32(rate), "weight_decay": jnp.float32(decay)}
    state.optimizer_state.hyperparams.update(settings)
    return state


_norm = jax.jit(lambda threat, delta: threat.norm(delta))


@jax.jit
def _fit(
    state: TrainState, recipe: Recipe, x: Array, logits: Array, size: int, steps: int, key: Array
) -> TrainState:
    def step(index: Array, state: TrainState) -> TrainState:
        rows = jax.random.randint(jax.random.fold_in(key, index), (_BATCH,), 0, size)
        state = at_rate(state, LEARNING_RATE * jnp.float32(1 - index / steps))
        return train_step(state, recipe, x[rows], logits[rows], key)[0]

    return lax.fori_loop(0, steps, step, state)
