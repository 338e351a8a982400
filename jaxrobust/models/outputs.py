"""Find the logits among all that a model returns."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxrobust.errors import InputError

Output = str | int | None
"""Which of a model's outputs holds its logits, by name or position. None looks for them."""


def logits_among(returned: Any, rows: int, wanted: Output = None) -> Any:
    """From an array of any library, or from tuples, dictionaries and dataclasses of them."""
    parts = _named_arrays(returned)
    if not parts or (hasattr(returned, "shape") and wanted is None):
        return returned
    return parts[choose_output(parts, rows, wanted)]


def choose_output(parts: Mapping[str, Any], rows: int, wanted: Output) -> str:
    """The name of one of `parts`, each of which has a shape and a dtype."""
    listing = ", ".join(f"{name!r} of shape {tuple(part.shape)}" for name, part in parts.items())
    if wanted is not None:
        if str(wanted) in parts:
            return str(wanted)
        is_named = not any(name[:1].isdecimal() for name in parts)
        if is_named and str(wanted).isdecimal() and int(wanted) < len(parts):
            return list(parts)[int(wanted)]
        raise InputError(f"the model has no output {wanted!r}; it returns {listing}")
    scores = [name for name, part in parts.items() if _may_be_scores(part, rows)]
    named = [name for name in scores if name.lower() in ("logits", "logit")]
    scores = [] if are_top_few(list(parts.values())) else scores
    decisions = (part for part in parts.values() if "float" not in str(part.dtype))
    # A label beside the score of two classes may have a threshold of its own.
    if any(tuple(part.shape) in ((rows,), (rows, 1)) for part in decisions):
        named, scores = (names if _are_wide(names, parts) else [] for names in (named, scores))
    for candidates in list(parts), named, scores:
        if len(candidates) == 1:
            return candidates[0]
    raise InputError(
        f"the model returns {listing}, so which holds the logits is unknown: name it with "
        "output= in as_model or load_model, or with --model-output"
    )


def are_top_few(returned: Any) -> bool:
    """Scores and their classes, as `top_k` gives them. Those scores are sorted, so not logits."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        return False
    first, second = (tuple(getattr(part, "shape", ())) for part in returned)
    if first != second or len(first) != 2 or (first[1] or 1) == 1:
        return False
    return sum("int" in str(part.dtype) for part in returned) == 1


def _are_wide(names: list[str], parts: Mapping[str, Any]) -> bool:
    return all(math.prod(size or 1 for size in parts[name].shape[1:]) > 2 for name in names)


def _may_be_scores(part: Any, rows: int) -> bool:
    shape = tuple(part.shape)
    has_one_row_each = shape[:1] == (rows,) and sum(size != 1 for size in shape[1:]) <= 1
    # A model that ends in `squeeze()` drops the axis of a single row.
    return "float" in str(part.dtype) and (has_one_row_each or (rows == 1 and len(shape) == 1))


def _named_arrays(value: Any, path: tuple[str, ...] = ()) -> dict[str, Any]:
    if hasattr(value, "shape"):
        return {".".join(path) or "0": value}
    inside: Any = ()
    if isinstance(value, Mapping):
        inside = value.items()
    elif isinstance(value, tuple | list):
        inside = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value):
        inside = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    found = (_named_arrays(part, (*path, str(name))) for name, part in inside)
    return {name: array for arrays in found for name, array in arrays.items()}
