"""The optimisers that `train` knows by name."""

import functools
from typing import Any

import optax

from jaxrobust.errors import InputError, check_choice, check_positive
from jaxrobust.training.examples import Schedule

_LEARNING_RATES = {"adam": 2e-3, "sgd": 0.1}


def chosen_optimizer(
    given: Any, learning_rate: Any, clip_norm: Any, schedule: Schedule
) -> tuple[Any, dict[str, Any]]:
    """The optimiser, and what a checkpoint can record of it."""
    if given is not None and not isinstance(given, str):
        for name, value in ("learning_rate", learning_rate), ("clip_norm", clip_norm):
            if value is not None:
                raise InputError(f"give {name} or optimizer, not both")
        return given, {}
    check_choice("optimizer", name := given or "adam", tuple(_LEARNING_RATES))
    rate = _LEARNING_RATES[name] if learning_rate is None else learning_rate
    check_positive("learning_rate", rate)
    if clip_norm is not None:
        check_positive("clip_norm", clip_norm)
    tuning = {"optimizer": name, "learning_rate": float(rate)}
    tuning["clip_norm"] = clip_norm and float(clip_norm)
    optimizer = _with_cosine_decay(**tuning, steps=schedule.epochs * schedule.per_epoch)
    return optimizer, tuning | {"epochs": schedule.epochs}


@functools.lru_cache(maxsize=32)
def _with_cosine_decay(
    optimizer: str, learning_rate: float, clip_norm: float | None, steps: int
) -> optax.GradientTransformation:
    """Cached, because a new optimiser object would compile the step again."""
    rate = optax.cosine_decay_schedule(learning_rate, steps)
    plain = optax.adam(rate) if optimizer == "adam" else optax.sgd(rate, 0.9, nesterov=True)
    return plain if clip_norm is None else optax.chain(optax.clip_by_global_norm(clip_norm), plain)
