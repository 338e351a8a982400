"""How results look when they are printed, or are the value of a cell in Jupyter."""

import html
from typing import Any

import numpy as np

STABILITY = (
    "There are no labels, so the model's own predictions stand in: this measures stability, not "
    "accuracy."
)


class Summarised:
    """A dataclass that inherits this must set `repr=False`."""

    def _lines(self) -> list[str]:
        """A headline, and then the details."""
        raise NotImplementedError

    def _shown_lines(self) -> list[str]:
        headline, *details = self._lines()
        return [headline, *([] if getattr(self, "labelled", True) else [STABILITY]), *details]

    def __repr__(self) -> str:
        return "\n".join(self._shown_lines())

    def _repr_html_(self) -> str:
        headline, *details = map(html.escape, self._shown_lines())
        items = "".join(f"<li>{line}</li>" for line in details)
        return f"<div><strong>{headline}</strong><ul>{items}</ul></div>"


def share(mask: Any) -> str:
    """Such as "3 of 4 (75.0%)"."""
    count, size = np.count_nonzero(mask), np.size(mask)
    return f"{count:,} of {size:,}" + (f" ({count / size:.1%})" if size else "")


def on_fresh_draws(alpha: float) -> str:
    return (
        "The model draws noise, so each example was judged on fresh draws, and is called broken "
        f"only with {100 * (1 - alpha):.10g}% confidence."
    )


def printable(text: str) -> str:
    """Users' text, without what a terminal would take for a command."""
    return text if text.isprintable() else repr(text)


def median(values: Any) -> str:
    return f"{np.median(values):.4g}" if np.size(values) else "none"


def written(eps: float) -> str:
    """As it was most likely typed: 0.1 as that, and 0.00784314 as 2/255."""
    short, levels = f"{eps:.4g}", f"{eps * 255:.3g}"
    is_short, is_in_levels = np.isclose([float(short), float(levels) / 255], eps, 2e-7, 0)
    return f"{levels}/255" if is_in_levels and not is_short else short
