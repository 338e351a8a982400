"""Refuse outputs that would be misread as logits."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrobust.compiler import tracing
from jaxrobust.errors import InputError
from jaxrobust.models.heads import ranges
from jaxrobust.models.heads.head import Head, read_head

_SQUASHES = {"exp", "logistic", "argmax"}
_NO_LOGITS = (
    "the model returns probabilities with no one set of logits beneath them, which hide gradients: "
    "select or weight classes before the softmax, and for an ensemble return the logsumexp of its "
    "members' log_softmax. A model that you cannot change can be attacked with model_mimic"
)


def check_operations(head: Head) -> None:
    """Needs no values."""
    beneath = head.node_at(head.for_attacks)
    if head.threshold is None and ranges.tail(beneath) & _SQUASHES:
        lowest, highest = ranges.value_range(beneath)
        if lowest >= 0 and highest < math.inf:
            raise InputError(_NO_LOGITS)


def check_values(apply: Callable[..., Any], params: Any, x: np.ndarray, logits: np.ndarray) -> None:
    """Catches what only the weights, or the `logits` at `x`, give away."""
    is_single = logits.shape[-1] == 2 and (logits[..., 0] == 0).all()
    if not (is_single or (logits >= 0).all() or (logits <= 1e-3).all()):
        return
    head = read_head(lambda _, x: apply(params, x), None, x)
    check_operations(head)
    if head.threshold is None:
        sums_to_one = (logits >= 0).all() and np.allclose(logits.sum(axis=-1), 1, atol=1e-4)
        used = {node.operation for node in tracing.in_order(head.output)}
        if sums_to_one and not head.for_callers and used & _SQUASHES:
            raise InputError(_NO_LOGITS)
        return
    hidden_by = []
    if head.threshold != read_head(apply, params, x).threshold:
        hidden_by = ["use of weights"]
    elif head.threshold == 0 and ((logits >= 0) & (logits <= 1)).all():
        hidden_by = ranges.unread(head.output)
    if hidden_by:
        raise InputError(
            f"the model's one output may be a probability or a logit, which its {hidden_by[0]} "
            "leaves open: return a column of zeros and the logit, or both probabilities"
        )
