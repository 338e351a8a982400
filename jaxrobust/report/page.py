"""An audit as one self-contained HTML page, which also shows in Jupyter and in a terminal."""

import base64
import html
import io
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import jax
import jinja2
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from jaxrobust.auditing import VERDICTS, Audit
from jaxrobust.core.rows import evenly_spaced
from jaxrobust.core.shapes import InputsLike
from jaxrobust.errors import InputError
from jaxrobust.models import Model, ModelLike, as_model
from jaxrobust.report import evidence
from jaxrobust.runtime import PathLike, check_model, predict, timing, write_atomically
from jaxrobust.threats import check_inputs

_GALLERY, _CLASSES_IN_TEXT = 12, 10
_LOADER = jinja2.PackageLoader("jaxrobust.report", "")
_TEMPLATES = jinja2.Environment(loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined)


@dataclass(frozen=True, repr=False)
class Report:
    """An audit for people to read. It prints as `text`, and shows in Jupyter as `html`."""

    html: str
    """A whole page, which makes no network request."""
    text: str
    """A summary for a terminal."""

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the page."""
        write_atomically(path, self.html.encode(errors="replace"), overwrite=overwrite)

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        style = "width: 100%; height: 40em; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def audit_report(
    model: ModelLike,
    x: InputsLike,
    audit: Audit,
    *,
    class_names: Sequence[str] | None = None,
    file_names: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    seconds: float | None = None,
) -> Report:
    """Describe an audit, with accuracy against eps and certificates for transformations.

    Args:
        model: The one that was audited.
        x: The inputs that were audited.
        audit: What `audit` returned.
        class_names: By label.
        file_names: By row.
        settings: More lines for the page's last table.
        seconds: A cap on the time for measurements. The page names those that it stopped.

    Returns:
        The page, to `save` or to look at.
    """
    deadline, left_out = timing.deadline_in(seconds), []
    model, x = as_model(model), check_inputs(x, audit.threat)
    if x.shape != audit.x_adv.shape or (x != audit.x_adv)[~audit.broken].any():
        raise InputError("x is not the data that was audited")
    if file_names is not None and len(file_names) != len(x):
        raise InputError(f"there are {len(file_names)} file names for {len(x)} examples")
    names = [] if class_names is None else [str(name) for name in class_names]
    names += map(str, range(len(names), check_model(model, x)))

    def in_time(name: str, measure: Callable[..., Any], *more: Any) -> Any:
        try:
            return timing.by_deadline(deadline, lambda: measure(model, x, audit, *more))
        except timing.OutOfTime:
            left_out.append(name)

    images, shows_broken = evidence.is_image(x), audit.broken.any()
    gallery = images and shows_broken and in_time("broken examples", _gallery, names, file_names)
    curve = in_time("accuracy against eps", evidence.accuracy_against_eps)
    transforms = in_time("everyday changes", evidence.transform_certificates) if images else None
    notes = [f"The time limit left out of this report: {', '.join(left_out)}."] * bool(left_out)
    if transforms == []:
        notes.append("The model is too large to certify everyday changes here: use `certify`.")
    classes, packages = _classes(audit, names), ("jaxrobust", "jax", "flax", "numpy")
    page = _TEMPLATES.get_template("page.html").render(
        audit=audit,
        summary=audit.summary(),
        verdicts=VERDICTS,
        curve=curve,
        chart=curve and _chart(curve, audit),
        classes=classes,
        gallery=gallery,
        notes=notes,
        transforms=transforms,
        evidence=evidence,
        settings={
            **(settings or {}),
            "threat": repr(audit.threat),
            "seed": audit.seed,
            "versions": ", ".join(f"{name} {metadata.version(name)}" for name in packages),
            "platform": f"Python {platform.python_version()}, {jax.devices()[0].device_kind}",
        },
    )
    return Report(page, "\n".join([_text(audit, classes, transforms), *notes]))


def _classes(audit: Audit, names: list[str]) -> list[dict[str, Any]]:
    """The most fragile first."""
    rows, verdicts = [], audit.verdicts
    for label in np.unique(audit.y).tolist():
        own = verdicts[audit.y == label]
        counts = {verdict: int((own == verdict).sum()) for verdict in VERDICTS}
        lower, upper = counts["certified"], counts["certified"] + counts["undecided"]
        bracket = {"lower": lower / len(own), "upper": upper / len(own)}
        rows.append({"label": label, "name": names[label], "examples": len(own)} | counts | bracket)
    return sorted(rows, key=lambda row: (row["upper"], row["lower"]))


def _gallery(
    model: Model, x: np.ndarray, audit: Audit, names: list[str], files: Sequence[str] | None
) -> list[dict[str, Any]]:
    broken = np.flatnonzero(audit.broken)
    rows, cards = broken[evenly_spaced(len(broken), _GALLERY)], []
    for row, seen in zip(rows, predict(model, audit.x_adv[rows]).argmax(axis=1), strict=True):
        change = np.atleast_3d(audit.x_adv[row] - x[row]).mean(axis=-1)
        change = colormaps["RdBu_r"](0.5 + change / (2 * np.abs(change).max() or 1))[..., :3]
        pictures = {"clean": x[row], "attacked": audit.x_adv[row], "change": change}
        source = f"example {row}" if files is None else files[row]
        card = {"source": source, "label": names[audit.y[row]], "seen": names[seen]}
        cards.append({**card, "pictures": {name: _picture(a) for name, a in pictures.items()}})
    return cards


def _picture(values: np.ndarray) -> str:
    content = io.BytesIO()
    image = Image.fromarray(np.rint(values.squeeze().clip(0, 1) * 255).astype(np.uint8))
    image.thumbnail((256, 256))
    image.save(content, "PNG")
    return _data_uri(content)


def _chart(curve: evidence.Curve, audit: Audit) -> str:
    figure, eps = Figure(figsize=(5.2, 3.2), layout="constrained"), float(audit.threat.eps)
    axis = figure.subplots()
    axis.step(curve.eps, 100 * curve.unbroken, where="post", color="#b4442c", label="not broken")
    certified = 100 * curve.certified
    axis.fill_between([0, eps], certified, color="#2a7d5f", alpha=0.35, label="certified")
    axis.axvline(eps, color="grey", linestyle=":", label="this audit")
    axis.set(xlabel="eps", ylabel="examples (%)", xlim=(0, 2 * eps), ylim=(0, 102))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=200)
    return _data_uri(content)


def _data_uri(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _text(
    audit: Audit, classes: list[dict[str, Any]], transforms: list[evidence.TransformRow] | None
) -> str:
    lines = [str(audit), "", "Robust accuracy of the most fragile classes:"]
    for row in classes[:_CLASSES_IN_TEXT]:
        # repr escapes what a terminal would take for a command.
        name = row["name"] if row["name"].isprintable() else repr(row["name"])
        lines.append(f"  {row['lower']:6.1%} to {row['upper']:6.1%}  {name}")
    if transforms:
        lines += ["", f"Correct, and certified to change under {evidence.RISK:.0%} of the time:"]
        lines += [f"  {t.certified:3} of {t.examples}  {t.distribution}" for t in transforms]
    return "\n".join(lines)
