"""From logits to a class, and from a class to the attacker's success. In NumPy or JAX."""

from typing import Any

NO_CLASS = -1


def top_class(logits: Any, *, strict: bool = False) -> Any:
    """The first of the largest along the last axis, or `NO_CLASS` if a logit is not finite.

    That is the model's real prediction, which an attack has to change. A certificate is `strict`,
    and a tie is then `NO_CLASS` too, since rounding elsewhere may break it either way.
    """
    xp = logits.__array_namespace__()
    is_clear = xp.isfinite(logits).all(axis=-1)
    if strict:
        is_clear &= (logits == logits.max(axis=-1, keepdims=True)).sum(axis=-1) == 1
    return xp.where(is_clear, logits.argmax(axis=-1), NO_CLASS)


def meets_goal(predicted: Any, y: Any, target: Any = None) -> Any:
    """Whether the attacker has won. A model that gives no class is never robust."""
    return (predicted != y if target is None else predicted == target) | (predicted == NO_CLASS)


def achieved(logits: Any, y: Any, target: Any = None) -> Any:
    return meets_goal(top_class(logits), y, target)
