"""Put a data set in the terms of a model: its size of image, its columns and its classes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxrobust.errors import InputError, listed
from jaxrobust.io.dataset import Dataset, Reading
from jaxrobust.models import Framing, Model, one_draw, ready
from jaxrobust.runtime import check_model


def fitted_to(
    data: Dataset, model: Model | None, class_names: Sequence[str] | None, reading: Reading
) -> Dataset:
    """`model` takes channels last. `class_names` are the user's, in the order of its outputs."""
    given = None if class_names is None else tuple(map(str, class_names))
    if model is None:
        return data if given is None else _with_classes(data, len(given), None, given)
    data = with_columns(data, model)
    data = replace(data, x=fit_grey(_framed(data.x, model.card.framing, reading), model))
    if data.class_names is None and given is None and model.class_names is None:
        return data
    classes = check_model(ready(model, data.x), data.x)
    if given is not None and len(given) != classes:
        raise InputError(f"there are {len(given)} class names, and the model has {classes} classes")
    return _with_classes(data, classes, model.class_names, given)


def fit_grey(x: np.ndarray, model: Model) -> np.ndarray:
    """Grey images are the same in one channel or three, so use the form that the model takes."""
    if x.ndim != 4 or x.shape[-1] not in (1, 3) or (x != x[..., :1]).any() or _takes(model, x[:2]):
        return x
    channels = 3 if x.shape[-1] == 1 else 1
    if _takes(model, x[:2, ..., :1].repeat(channels, axis=-1)):
        return x[..., :1].repeat(channels, axis=-1)
    return x


def _takes(model: Model, x: np.ndarray) -> bool:
    try:
        jax.eval_shape(
            one_draw(ready(model, x)), jax.ShapeDtypeStruct((2, *x.shape[1:]), np.float32)
        )
    except Exception:  # The checks that follow report the cause.
        return False
    return True


def _framed(x: np.ndarray, framing: Framing | None, reading: Reading) -> np.ndarray:
    """Arrays that have the model's size are taken to be framed already."""
    if framing is None or x.ndim != 4 or x.shape[1:3] == framing.size:
        return x
    reading.check_size("the data, at the model's size,", shape := (len(x), *framing.size, 3))
    return np.fromiter(map(framing.apply, x), (np.float32, shape[1:]), len(x))


def with_columns(data: Dataset, model: Model) -> Dataset:
    names, wanted = data.feature_names, model.card.feature_names
    if names is None:
        return data
    if wanted is not None:
        # skl2onnx puts an underscore for whatever a name may not hold.
        index = _Index(names)
        columns = [index.only(name, "column") for name in wanted]
        if None in columns:
            missing = wanted[columns.index(None)]
            raise InputError(f"the model needs a column {missing!r}; the table has {listed(names)}")
        chosen = [column for column in columns if column is not None]
        return replace(data, x=data.x[:, chosen], feature_names=tuple(names[c] for c in chosen))
    if not _takes(model, data.x[:2]) and len(names) > 1 and _takes(model, data.x[:2, 1:]):
        option = "--ignore" if data.y is not None else "--label or --ignore"
        raise InputError(
            f"the table has {len(names)} columns of features and the model takes {len(names) - 1}: "
            f"name the other with {option}. They are {listed(names)}"
        )
    return data


def _with_classes(
    data: Dataset, classes: int, own: tuple[str, ...] | None, given: tuple[str, ...] | None
) -> Dataset:
    namings = [names for names in (given, own) if names is not None]
    shown = namings[0] if namings else None
    if data.y is None:
        return replace(data, class_names=shown)
    used, rows = np.unique(data.y, return_inverse=True)
    if data.class_names is None:
        # scikit-learn's classes may be numbers that do not start from 0.
        numbers = list(map(str, used.tolist()))
        naming = next((names for names in namings if set(numbers) <= set(names)), None)
        if naming is None and is_numbered_otherwise(own or ()):
            raise InputError(
                f"the data has the labels {listed(numbers)}, and the model {listed(own or ())}"
            )
        labels = used if naming is None else [naming.index(number) for number in numbers]
        return replace(data, y=np.array(labels, np.int32)[rows], class_names=shown)
    names = [data.class_names[label] for label in used]
    indexes, is_complete = list(map(_Index, namings)), len(data.class_names) == classes
    # A model that was trained on all of such folders has them in their order, with 10 before 2.
    by_number = not is_complete if own is None else not is_numbered_otherwise(own)
    found = [_label_of(name, indexes, classes if by_number else 0) for name in names]
    if None not in found:
        return replace(data, y=np.array(found, np.int32)[rows], class_names=shown)
    is_in_place = all(label in (None, place) for label, place in zip(found, used, strict=True))
    # Where both sides use words, and they differ, the order of the alphabet is only a guess.
    both_use_words = any(map(_has_words, namings)) and _has_words(data.class_names)
    is_open = classes - len({*found} - {None}) > 1
    if is_complete and is_in_place and not (both_use_words and is_open):
        return replace(data, class_names=given or data.class_names)
    known = f"they are {listed(shown)}" if shown else "they have no names"
    raise InputError(
        f"the data names {len(data.class_names)} classes and the model has {classes}, of which "
        f"none is {names[found.index(None)]!r}; {known}. Use their names or their numbers from 0, "
        "or give the data's names in the model's order, as class_names or --class-names"
    )


def is_numbered_otherwise(names: Sequence[str]) -> bool:
    """Whether the classes are numbers, such as 1, 2 and 3, that are not their positions."""
    are_numbers = all(re.fullmatch("-?[0-9]+", name) for name in names)
    return are_numbers and any(name != str(place) for place, name in enumerate(names))


def _has_words(names: Sequence[str]) -> bool:
    """As against numbers, or codes such as ImageNet's n01440764."""
    return not all(re.fullmatch(r"\D?[0-9]+", name) for name in names)


def _label_of(name: str, indexes: list["_Index"], numbers_below: int) -> int | None:
    for index in indexes:
        if (label := index.only(name, "class")) is not None:
            return label
    return int(name) if name.isdecimal() and int(name) < numbers_below else None


class _Index:
    """Finds a name as it is, or but for case and punctuation, or as one of "tabby, tabby cat"."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._places = names, defaultdict[tuple[str, str], set[int]](set)
        for place, name in enumerate(names):
            parts = (("part", _plain(part)) for part in name.split(","))
            for key in ("exact", name), ("plain", _plain(name)), *parts:
                self._places[key].add(place)

    def only(self, name: str, kind: str) -> int | None:
        for key in ("exact", name), ("plain", _plain(name)), ("part", _plain(name)):
            if len(places := sorted(self._places.get(key, ()))) > 1:
                meanings = " or ".join(f"{place} ({self._names[place]!r})" for place in places)
                raise InputError(
                    f"{name!r} may mean {kind} {meanings}: use its number or full name"
                )
            if places:
                return places[0]
        return None


def _plain(name: str) -> str:
    """A sign stays, since -1 and 1 or A+ and A- are different classes."""
    return " ".join(re.findall(r"[^\W_]+|\+|^-|-$", name.strip().casefold())) or name
