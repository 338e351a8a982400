"""Self-contained HTML pages, which also show in Jupyter and in a terminal."""

import base64
import datetime
import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from jaxrobust.auditing import VERDICTS, outwards
from jaxrobust.core.display import STABILITY
from jaxrobust.report.brackets import Point
from jaxrobust.runtime import PathLike, write_atomically

_LOADER = jinja2.PackageLoader("jaxrobust.report", "")
_TEMPLATES = jinja2.Environment(loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined)
TITLES = {"accuracy": "Robust accuracy", "stability": "Stability"}
_TEMPLATES.globals |= {"verdicts": VERDICTS, "titles": TITLES, "stability": STABILITY}
_PROVED, _UNBROKEN, _BETWEEN = "#2a7d5f", "#b4442c", "#e6bd55"
_LEVEL_TICKS = 6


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


def render(template: str, **values: Any) -> str:
    page = _TEMPLATES.get_template(template)
    return page.render(date=datetime.date.today(), bracket=bracket, **values)


def bracket(lower: float, upper: float) -> str:
    ends = outwards(lower, upper)
    return f"exactly {ends[0]}" if lower == upper else " to ".join(ends)


def data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def bracket_chart(points: Sequence[Point], measure: str) -> str:
    """Only the marks were measured, so the lines between them are dotted."""
    figure = Figure(figsize=(5.2, 3.2), layout="constrained")
    axis, (eps, labels, lower, upper) = figure.subplots(), zip(*points, strict=True)
    low, high = 100 * np.array([lower, upper])
    axis.vlines(eps, low, high, color=_BETWEEN, linewidth=6, label="undecided")
    axis.plot(eps, high, "v:", color=_UNBROKEN, label="not broken", clip_on=False)
    axis.plot(eps, low, "^:", color=_PROVED, label="certified", clip_on=False)
    axis.set(xlabel="eps", ylabel=f"{TITLES[measure].lower()} (%)", ylim=(-2, 102))
    axis.set_xlim(0, 1.06 * max(eps) or 1)
    axis.set_xticks(eps, map(_tick, labels), rotation=45 * (len(eps) > _LEVEL_TICKS))
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=200)
    return data_uri(content.getvalue())


def _tick(label: str) -> str:
    """The number that a label starts with. The page's table has the whole of it."""
    number = re.match("[0-9.][0-9./e+x\u00d7-]*", label)
    return "given" if number is None else number[0]
