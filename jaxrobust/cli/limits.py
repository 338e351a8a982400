"""The threat that a command's options describe, for images or for the columns of a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrobust.cli import common, options
from jaxrobust.errors import InputError, refusing
from jaxrobust.io.data import is_table
from jaxrobust.io.dataset import Dataset, column_named
from jaxrobust.threats import L0, NORMS, Patch, Threat
from jaxrobust.transforms import Transform
from jaxrobust.transforms.threat import Transformed

_DEFAULT_EPS = options.Typed("0.1")
_FOR_TABLES = "eps_unit", "feature_eps", "freeze"


@dataclass(frozen=True)
class Limits:
    threat: Any
    """Or a transformation."""
    text: str
    """eps in the user's own words."""
    description: dict[str, Any]
    """For JSON."""

    def summary(self, as_json: bool) -> dict[str, Any]:
        if as_json:
            return self.description
        if "threat" in self.description:
            return {"threat": self.description["threat"]}
        return self.description | {"eps": self.text}


def check_eps(command: Any, eps: float | None) -> None:
    """What can be refused before anything is read."""
    if command.pixels and command.norm != "l0":
        raise InputError("--pixels needs --norm l0")
    if in_place := _in_place_of_eps(command):
        others = (name for name in ("norm", *_FOR_TABLES) if _is_given(command, name))
        for name in *others, *in_place[1:], *["eps"] * (eps is not None):
            raise InputError(f"--{in_place[0]} and --{name.replace('_', '-')} do not go together")
        if is_table(command.data):
            raise InputError(f"--{in_place[0]} applies to images only")
        if in_place == ["transform"] and command.bounds:
            raise InputError("--transform keeps images in [0, 1], so --bounds does not apply")
        return
    if not is_table(command.data):
        for name in _FOR_TABLES:
            if _is_given(command, name):
                raise InputError(f"--{name.replace('_', '-')} applies to tables only")
        if eps is None and command.norm != "linf":
            raise InputError(f"--norm {command.norm} needs --eps")
    elif eps is None and not command.feature_eps:
        raise InputError(
            "a table's features have their own units, so it needs --eps or --feature-eps: try "
            "--eps 0.1 --eps-unit std"
        )
    elif command.norm == "l0" and (command.feature_eps or command.eps_unit == "std"):
        raise InputError(
            "in l0 --eps counts features, so --feature-eps and --eps-unit do not apply"
        )
    _ball(command, eps or 0, (0, 1))


def _is_given(command: Any, name: str) -> bool:
    return getattr(command, name) != getattr(options.Ball, name)


def _in_place_of_eps(command: Any) -> list[str]:
    return [
        name for name in ("patch", "transform") if getattr(command, name, None) not in (None, ())
    ]


def _ball(command: Any, eps: Any, bounds: tuple[Any, Any]) -> Threat:
    if command.norm != "l0":
        return NORMS[command.norm](eps, bounds)
    if not all(np.isfinite(end).all() for end in bounds):
        raise InputError("in l0 a feature may take any value in its --bounds: try --bounds data")
    return L0(eps, bounds, pixels=command.pixels)


def _patch(text: str, bounds: tuple[Any, Any]) -> Patch:
    with refusing(f"cannot read --patch {text!r}: write HEIGHTxWIDTH, such as 5x5", ValueError):
        sides = [int(side) for side in text.lower().split("x")]
    return Patch(sides if len(sides) > 1 else sides[0], bounds)


def limits_of(command: Any, eps: float | None, data: Dataset) -> Limits:
    """`data` is the whole split, so that --limit changes no deviation and no range."""
    check_eps(command, eps)
    description = dict[str, Any](norm=command.norm)
    if transform := common.parse_transform(getattr(command, "transform", ())):
        return _described(transform, Transformed(transform))
    if data.feature_names is None:
        eps, bounds = _DEFAULT_EPS if eps is None else eps, _bounds(command, data, (0.0, 1.0))
        box = {"bounds": list(map(_short, bounds))} if command.bounds else {}
        if command.patch is not None:
            return _described(patch := _patch(command.patch, bounds), patch, **box)
        threat = _ball(command, eps, bounds)
        if threat.is_sparse:
            return _described(threat, threat, **box)
        return Limits(threat, str(eps), description | {"eps": _short(eps)} | box)
    sizes, bounds = _feature_eps(command, eps, data), _bounds(command, data, (-np.inf, np.inf))
    _check_inside(data, *bounds)
    by_feature = zip(data.feature_names, *np.broadcast_arrays(sizes, *bounds), strict=True)
    description |= {"eps": None if eps is None else _short(eps), "eps_unit": command.eps_unit}
    description["features"] = {
        name: {"eps": _short(size), "bounds": [_short(lower), _short(upper)]}
        for name, size, lower, upper in by_feature
    }
    is_even = command.eps_unit == "raw" and np.all(sizes == sizes[0])
    threat = _ball(command, sizes[0] if is_even else sizes[None], bounds)
    text = _in_words(command, eps)
    description |= {"threat": threat.in_words(text)} if threat.is_sparse else {}
    return Limits(threat, text, description)


def _described(given: Threat | Transform, threat: Threat, **more: Any) -> Limits:
    """For a threat that a norm and an eps do not describe in full."""
    text = threat.size_in_words(float(threat.eps))
    description = {"norm": threat.name, "eps": _short(threat.eps), "threat": threat.in_words(text)}
    return Limits(given, text, description | more)


def _feature_eps(command: Any, eps: float | None, data: Dataset) -> np.ndarray:
    names = data.feature_names or ()
    sizes = np.full(len(names), eps or 0.0)
    for word in command.feature_eps:
        name, _, value = word.rpartition("=")
        with refusing(f"cannot read --feature-eps {word!r}: write NAME=NUMBER", ValueError):
            size = options.Typed(value)
        sizes[column_named(names, name, "the table of features")] = size
    if command.eps_unit == "std":
        if len(data.x) < 2:
            raise InputError("--eps-unit std needs a table of at least two rows")
        with np.errstate(invalid="ignore"):
            sizes = np.where(np.isinf(sizes), sizes, sizes * data.x.std(axis=0, dtype=np.float64))
    for name in command.freeze:
        sizes[column_named(names, name, "the table of features")] = 0
    return sizes


def _bounds(command: Any, data: Dataset, default: tuple[float, float]) -> tuple[Any, Any]:
    """Later words override earlier ones."""
    names = data.feature_names
    lower, upper = (np.full(len(names) if names else (), end) for end in default)
    for word in command.bounds:
        name, is_named, value = word.rpartition("=")
        if is_named and names is None:
            raise InputError("--bounds for one feature apply to tables only")
        where = column_named(names or (), name, "the table of features") if is_named else ...
        if value == "data":
            values = data.x[:, where] if is_named else data.x
            lower[where], upper[where] = (f(values, 0 if names else None) for f in (np.min, np.max))
            continue
        with refusing(f"cannot read --bounds {word!r}: write LOW:HIGH, data or none", ValueError):
            low, high = ("", "") if value == "none" else value.split(":")
            lower[where], upper[where] = options.Typed(low or "-inf"), options.Typed(high or "inf")
    return lower, upper


def _check_inside(data: Dataset, lower: np.ndarray, upper: np.ndarray) -> None:
    least, most = data.x.min(axis=0), data.x.max(axis=0)
    for column in np.flatnonzero((least < np.float32(lower)) | (most > np.float32(upper))):
        raise InputError(
            f"the column {(data.feature_names or ())[column]!r} ranges over [{least[column]!s}, "
            f"{most[column]!s}], outside its --bounds [{lower[column]:g}, {upper[column]:g}]"
        )


def _in_words(command: Any, eps: float | None) -> str:
    unit = " standard deviations" if command.eps_unit == "std" else ""
    own, frozen = len(command.feature_eps), len(set(command.freeze))
    if eps is None:
        return f"the eps of each of {own} named feature{'s' * (own != 1)}, with the rest frozen"
    exceptions = [f"{own} with their own eps"] * bool(own) + [f"{frozen} frozen"] * bool(frozen)
    return f"{eps}{unit}" + (f" (features: {', '.join(exceptions)})" if exceptions else "")


def _short(value: Any) -> float | None:
    """The shortest decimal of its float32, and for JSON no infinity."""
    return float(str(np.float32(value))) if np.isfinite(value) else None
