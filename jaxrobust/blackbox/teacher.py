"""Calling a user's function, and taking its reply apart into one answer for each row."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Float

from jaxrobust.blackbox.results import TeacherError
from jaxrobust.core.checks import from_tensor
from jaxrobust.errors import InputError
from jaxrobust.models import Model, Output, as_model, is_pytorch, ready
from jaxrobust.runtime import predict

TeacherFunction = Callable[[Float[np.ndarray, " batch *features"]], Any] | Model
"""From a float32 NumPy batch to logits, probabilities, the top few of either, or labels."""


def as_function(teacher: Any, output: Output = None) -> Callable[[np.ndarray], Any]:
    """A PyTorch module takes tensors, and may be in training mode."""
    if not callable(teacher):
        raise InputError("the teacher must be a function, such as classifier.predict_proba")
    if isinstance(teacher, Model):
        return partial(predict, teacher)
    if not is_pytorch(teacher):
        return teacher
    from jaxrobust.models.pytorch.modules import Snapshot

    return Snapshot(teacher, output).reply


def weights_of(teacher: Any, x: np.ndarray) -> Any:
    """What tells this teacher from another. A function shows nothing."""
    teacher = inspect.unwrap(teacher)
    if is_pytorch(teacher):
        values = map(from_tensor, teacher.state_dict().values())
        return [value for value in values if isinstance(value, np.ndarray)]
    return ready(as_model(teacher), x).params if isinstance(teacher, Model | nnx.Module) else None


def call(fn: Callable[[np.ndarray], Any], batch: np.ndarray) -> list[Any]:
    """For each row a vector, or a dict from some classes to their scores."""
    try:
        # A copy, since the teacher may write to it.
        reply = from_tensor(fn(batch.copy()))
    except Exception as error:
        raise TeacherError(f"the teacher raised {type(error).__name__}: {error}") from error
    try:
        rows = _top_few(reply) or _vectors(np.array(reply), len(batch))
    except (TypeError, ValueError) as error:
        raise TeacherError(
            "the teacher must return an array, a list of {class: score}, or a pair of arrays "
            f"of classes and scores, with classes numbered from 0: {error}"
        ) from error
    if len(rows) != len(batch):
        raise TeacherError(f"the teacher returned {len(rows)} answers for {len(batch)} rows")
    return rows


def _vectors(values: np.ndarray, count: int) -> list[np.ndarray]:
    if values.ndim not in (1, 2) or len(values) != count or not values.size:
        raise TeacherError(f"the teacher returned shape {values.shape} for {count} rows")
    if values.dtype.kind in "OSUc":
        raise TeacherError(f"the teacher must return real numbers, got {values.dtype}")
    return list(values.reshape(count, -1))


def _top_few(reply: Any) -> list[dict[int, float]] | None:
    if not isinstance(reply, list | tuple):
        return None
    if all(isinstance(row, Mapping) for row in reply):
        return [_scores_by_class(row.items()) for row in reply]
    if len(reply) != 2 or not all(hasattr(part, "dtype") and part.ndim for part in reply):
        return None
    parts = [np.asarray(from_tensor(part)) for part in reply]
    is_whole = [part.dtype.kind in "iu" for part in parts]
    if is_whole[0] == is_whole[1]:
        return None
    classes, scores = (a.reshape(len(a), -1) for a in (parts if is_whole[0] else parts[::-1]))
    rows = zip(classes, scores, strict=True)
    return [_scores_by_class(zip(*row, strict=True)) for row in rows]


def _scores_by_class(pairs: Any) -> dict[int, float]:
    """JSON makes a class a string of digits. Through `str`, a class of 1.5 is refused."""
    scores = {int(str(np.asarray(label))): float(score) for label, score in pairs}
    if min(scores, default=0) < 0:
        raise ValueError(f"got class {min(scores)}")
    return scores
