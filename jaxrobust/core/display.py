"""How results look when they are printed, or are the value of a cell in Jupyter."""

import html
from typing import Any

import numpy as np


class Summarised:
    """A dataclass that inherits this must set `repr=False`."""

    def _lines(self) -> list[str]:
        """A headline, and then the details."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        headline, *details = map(html.escape, self._lines())
        items = "".join(f"<li>{line}</li>" for line in details)
        return f"<div><strong>{headline}</strong><ul>{items}</ul></div>"


def share(mask: Any) -> str:
    """Such as "3 of 4 (75.0%)"."""
    count, size = np.count_nonzero(mask), np.size(mask)
    return f"{count:,} of {size:,}" + (f" ({count / size:.1%})" if size else "")


def median(values: Any) -> str:
    return f"{np.median(values):.4g}" if np.size(values) else "none"
