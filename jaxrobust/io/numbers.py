"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import re
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Decimal = Literal[".", ","]
OTHER_MARK: dict[Decimal, Decimal] = {".": ",", ",": "."}

_SPACES = " '\u00a0\u202f\u2019"


def _grammar(decimal: Decimal) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{OTHER_MARK[decimal]}{_SPACES}][0-9]{{3}})+"
    digits = rf"(?:[0-9]+|{grouped})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+"
    return f"^[-+\u2212]?(?:{digits})(?:[eE][-+]?[0-9]+)?$"


_EITHER = re.compile(f"{_grammar('.')}|{_grammar(',')}")


def looks_numeric(text: str) -> bool:
    return bool(_EITHER.match(text))


def parsed(cells: pa.ChunkedArray, decimal: Decimal) -> np.ndarray:
    """float64, with NaN for each cell that is not a number in that style."""
    cells = pc.if_else(pc.match_substring_regex(cells, _grammar(decimal)), cells, "nan")
    cells = pc.replace_substring_regex(cells, f"[+{OTHER_MARK[decimal]}{_SPACES}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, "\u2212", "-"), ",", ".")
    return pc.cast(cells, pa.float64()).to_numpy()
