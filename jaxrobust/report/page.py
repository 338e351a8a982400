"""An audit as a page."""

import platform
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any

import jax
import numpy as np
from matplotlib import colormaps

from jaxrobust.auditing import VERDICTS, Audit
from jaxrobust.core.display import printable
from jaxrobust.core.rows import evenly_spaced
from jaxrobust.core.shapes import InputsLike
from jaxrobust.errors import InputError
from jaxrobust.io import png
from jaxrobust.models import Model, ModelLike, as_model, ready
from jaxrobust.report import brackets, everyday, features
from jaxrobust.report.rendering import TITLES, Report, bracket_chart, data_uri, render
from jaxrobust.runtime import check_model, predict, timing
from jaxrobust.threats import check_inputs

_GALLERY, _PICTURE_SIDE, _SMALLEST_PICTURE = 12, 256, 4
_CLASSES_IN_TEXT, _FEATURES_IN_TEXT = 10, 5


def audit_report(
    model: ModelLike,
    x: InputsLike,
    audit: Audit,
    *,
    name: str | None = None,
    class_names: Sequence[str] | None = None,
    file_names: Sequence[str] | None = None,
    feature_names: Sequence[str] | None = None,
    beside: Sequence[Audit] = (),
    settings: Mapping[str, Any] | None = None,
    seconds: float | None = None,
) -> Report:
    """Describe an audit, with its bracket against eps and what the attacks changed.

    Args:
        model: The one that was audited.
        x: The inputs that were audited.
        audit: What `audit` returned.
        name: The model's; by default that of its file, class or function.
        class_names: By label; by default the model's own, if it has any.
        file_names: By row.
        feature_names: By column, for a table.
        beside: Audits of the same model and data at other eps, for the chart. Without any, quick
            ones are run on a sample.
        settings: More lines for the page's last table.
        seconds: A cap on the time for measurements. The page names those that it stopped.

    Returns:
        The page, to `save` or to look at.
    """
    deadline, left_out, notes = timing.deadline_in(seconds), [], []
    x, others = check_inputs(x, audit.threat), [one for one in beside if one is not audit]
    _check_subject(x, audit, others)
    model = ready(as_model(model), x)
    classes = _names(model.class_names if class_names is None else class_names, model, x)
    rows = _counted("file names", file_names, len(x), "example")

    def in_time(title: str, measure: Callable[..., Any], *more: Any) -> Any:
        try:
            return timing.by_deadline(deadline, lambda: measure(model, x, audit, *more))
        except timing.OutOfTime:
            left_out.append(title)

    shown = _channels_last(model, x)
    is_image = png.is_image(shown) and min(shown.shape[1:3]) >= _SMALLEST_PICTURE
    found: dict[str, Any] = dict.fromkeys(("gallery", "moved", "frozen", "curve", "transforms"))
    if is_image and audit.broken.any():
        found["gallery"] = in_time("broken examples", _gallery)
    if x.ndim == 2:
        columns = _counted("feature names", feature_names, x.shape[1], "feature")
        found["frozen"] = features.frozen_features(audit, columns)
        if audit.broken.any():
            found["moved"] = in_time("features that moved", features.moved_features, columns)
    if others:
        found["curve"] = brackets.from_audits([audit, *others])
    elif brackets.can_vary(audit):
        found["curve"] = in_time("the bracket against eps", brackets.from_a_sample)
        if found["curve"] is None and not left_out:
            notes.append("For a chart against eps of a model this large, audit it at several eps.")
    if is_image and audit.alpha is None:
        found["transforms"] = in_time("everyday changes", everyday.transform_certificates)
    if found["transforms"] == []:
        notes.append(
            "The model is too large to certify everyday changes here: run jaxrobust certify."
        )
    if left_out:
        notes.insert(0, f"The time limit left out of this report: {', '.join(left_out)}.")
    summary, by_class = audit.summary(), _by_class(audit, classes)
    page = render(
        "audit.html",
        **found,
        name=name or model.card.name,
        audit=audit,
        summary=summary,
        chart=found["curve"] and bracket_chart(found["curve"].points, summary["measures"]),
        classes=classes,
        rows=rows,
        by_class=by_class,
        notes=notes,
        everyday=everyday,
        settings={**(settings or {}), **_circumstances(audit)},
    )
    lines = _text(audit, by_class, found["moved"], found["transforms"])
    return Report(page, "\n".join([*lines, *notes]))


def _check_subject(x: np.ndarray, audit: Audit, others: list[Audit]) -> None:
    for one in audit, *others:
        if x.shape != one.x_adv.shape or (x != one.x_adv)[~one.broken].any():
            raise InputError("x is not the data that was audited")
        if type(one.threat) is not type(audit.threat) or (one.y != audit.y).any():
            raise InputError("audits in one chart must have the same labels and kind of threat")


def _names(given: Sequence[str] | None, model: Model, x: np.ndarray) -> list[str]:
    names = [] if given is None else list(map(str, given))
    return names + list(map(str, range(len(names), check_model(model, x))))


def _counted(what: str, given: Sequence[str] | None, count: int, kind: str) -> list[str]:
    if given is not None and len(given) != count:
        raise InputError(f"there are {len(given)} {what} for {count} {kind}s")
    return [f"{kind} {n}" for n in range(count)] if given is None else list(map(str, given))


def _channels_last(model: Model, x: np.ndarray) -> np.ndarray:
    return np.moveaxis(x, 1, -1) if x.ndim == 4 and model.card.has_channels_first(x.shape) else x


def _circumstances(audit: Audit) -> dict[str, Any]:
    packages = "jaxrobust", "jax", "flax", "numpy"
    is_short = all(np.size(array) == 1 for array in jax.tree.leaves(audit.threat))
    return {
        "threat": repr(audit.threat)
        if is_short
        else f"{type(audit.threat).__name__}: {audit.limit()}",
        "seed": audit.seed,
        "versions": ", ".join(f"{name} {metadata.version(name)}" for name in packages),
        "platform": f"Python {platform.python_version()}, {jax.devices()[0].device_kind}",
    }


def _by_class(audit: Audit, names: list[str]) -> list[dict[str, Any]]:
    """The most fragile first."""
    rows, verdicts = [], audit.verdicts
    for label in np.unique(audit.y).tolist():
        own = verdicts[audit.y == label]
        counts = {verdict: int((own == verdict).sum()) for verdict in VERDICTS}
        lower, upper = counts["certified"], counts["certified"] + counts["undecided"]
        bracket = {"lower": lower / len(own), "upper": upper / len(own)}
        rows.append({"label": label, "name": names[label], "examples": len(own)} | counts | bracket)
    return sorted(rows, key=lambda row: (row["upper"], row["lower"]))


def _gallery(model: Model, x: np.ndarray, audit: Audit) -> list[dict[str, Any]]:
    broken = np.flatnonzero(audit.broken)
    rows, cards = broken[evenly_spaced(len(broken), _GALLERY)], []
    pairs = (_channels_last(model, images[rows]) for images in (x, audit.x_adv))
    predicted = predict(model, audit.x_adv[rows]).argmax(axis=1)
    for row, seen, clean, attacked in zip(rows, predicted, *pairs, strict=True):
        change = np.atleast_3d(attacked - clean).mean(axis=-1)
        change = colormaps["RdBu_r"](0.5 + change / (2 * np.abs(change).max() or 1))[..., :3]
        images = {"clean": clean, "attacked": attacked, "change": change}
        pictures = {name: data_uri(png.encoded(a, _PICTURE_SIDE)) for name, a in images.items()}
        cards.append({"row": row, "seen": seen, "pictures": pictures})
    return cards


def _text(
    audit: Audit,
    by_class: list[dict[str, Any]],
    moved: dict[str, Any] | None,
    transforms: list[everyday.TransformRow] | None,
) -> list[str]:
    title = TITLES[audit.summary()["measures"]]
    lines = [str(audit), "", f"{title} of the most fragile classes:"]
    for row in by_class[:_CLASSES_IN_TEXT]:
        lines.append(f"  {row['lower']:6.1%} to {row['upper']:6.1%}  {printable(row['name'])}")
    if moved:
        lines += ["", "The features that mattered most, and their median move:"]
        strongest = moved["features"][:_FEATURES_IN_TEXT]
        lines += [f"  {row['median']:10.4g}  {printable(row['name'])}" for row in strongest]
    if transforms:
        which = "Correct, and certified" if audit.labelled else "Certified"
        lines += ["", f"{which} to change under {everyday.RISK:.0%} of the time:"]
        lines += [
            f"  {t.certified:3} of {t.examples}  {t.distribution}; at worst, {t.unbroken} at most"
            for t in transforms
        ]
    return lines
