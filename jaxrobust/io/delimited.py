"""The cells of a CSV file, beneath whatever title it has."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxrobust.errors import InputError, refusing
from jaxrobust.io.dataset import Reading
from jaxrobust.io.numbers import looks_numeric

# A comma is late, since it may be a decimal mark in a file that has one of the others.
_DELIMITERS = "\t", ";", "|", ",", " "
# The layout is read from this many rows, of which the last few are sure to be past any title.
_SAMPLE, _TYPICAL = 200, 5
_CELLS_AT_ONCE = 2**18
_LONG_COUNT = 6
_SAY_WHICH = "give the header's row as header_row or --header-row, or 0 if there is none"


class Row(NamedTuple):
    number: int
    """As a spreadsheet counts, from 1."""
    cells: list[str]
    """Without the empty ones at its end."""


class Cells(NamedTuple):
    names: list[str]
    flat: pa.ChunkedArray
    """The text of each cell, row after row."""
    row_numbers: np.ndarray
    delimiter: str

    def of_columns(self, columns: list[int]) -> pa.ChunkedArray:
        is_wanted = np.isin(np.arange(len(self.names)), columns)
        return self.flat.filter(np.tile(is_wanted, len(self.row_numbers)))


def read_cells(path: Path, reading: Reading) -> Cells:
    reading.check_size(path, (path.stat().st_size // 4,))
    delimiter = _delimiter(path, reading)
    rows = _rows(path, reading.encoding, delimiter)
    if reading.header_row:
        rows = itertools.dropwhile(lambda row: row.number < (reading.header_row or 0), rows)
    sample = list(itertools.islice(rows, _SAMPLE))
    if not sample or (reading.header_row and sample[0].number != reading.header_row):
        raise InputError(
            f"{f'row {reading.header_row} of ' * bool(reading.header_row)}{path} is empty"
        )
    start, has_header = 0, bool(reading.header_row)
    if reading.header_row is None:
        start, has_header = _first_row(path, sample)
    first = sample[start]
    width = len(first.cells) if has_header else max(len(row.cells) for row in sample)
    names = first.cells if has_header else [f"column {place + 1}" for place in range(width)]
    chunks, numbers = [], list[int]()
    data = itertools.chain(sample[start + has_header :], rows)
    while part := list(itertools.islice(data, _CELLS_AT_ONCE // width + 1)):
        if long := next((row for row in part if len(row.cells) > width), None):
            raise InputError(
                f"row {long.number} of {path} has {len(long.cells)} cells, and row {first.number} "
                f"has {width}: look for an unquoted {delimiter!r} in it, or {_SAY_WHICH}"
            )
        numbers += (row.number for row in part)
        reading.check_size(path, (len(numbers), width))
        filled = (row.cells + [""] * (width - len(row.cells)) for row in part)
        chunks.append(pa.array(list(itertools.chain.from_iterable(filled)), pa.string()))
    if not numbers:
        raise InputError(f"{path} has a header in row {first.number}, and no rows beneath it")
    return Cells(names, pa.chunked_array(chunks), np.array(numbers), delimiter)


def _rows(path: Path, encoding: str, delimiter: str, *, strict: bool = True) -> Iterator[Row]:
    """Those that are not empty."""
    number = 0
    other = f"{path} is not {encoding} text: save it as UTF-8, or give its encoding, such as cp1252"
    with (
        refusing(other, UnicodeError),
        refusing("the encoding is not known:", LookupError),
        path.open(encoding=encoding, newline="") as file,
    ):
        # Joining files leaves a byte-order mark at the start of each.
        lines = (line.lstrip("\ufeff") for line in file)
        records = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            for number, record in enumerate(records, 1):
                cells = list(map(str.strip, record))
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Row(number, cells)
        except csv.Error as error:
            if strict:
                problem = f"row {number + 1} of {path} has a quote that is not closed, or stray"
                raise InputError(f"{problem}: {error}") from error


def _delimiter(path: Path, reading: Reading) -> str:
    """The first that divides most rows and leaves a number in them."""
    for delimiter in _DELIMITERS:
        rows = list(
            itertools.islice(_rows(path, reading.encoding, delimiter, strict=False), _SAMPLE)
        )
        last = [row.cells for row in rows[-_TYPICAL:]]
        if delimiter == reading.decimal and all(
            looks_numeric(",".join(cells)) for cells in last[1:]
        ):
            return ";"  # There is only one column.
        divided = [len(cells) > 1 and any(map(looks_numeric, cells)) for cells in last]
        if sum(divided) > len(last) / 2 or (any(divided) and len(rows) < _TYPICAL and divided[-1]):
            return delimiter
    return ","


def _first_row(path: Path, rows: list[Row]) -> tuple[int, bool]:
    """Where in `rows` the table starts, and whether it starts with a header."""
    with_numbers = [row for row in rows if any(map(looks_numeric, row.cells))] or rows
    typical = statistics.median_high(len(row.cells) for row in with_numbers[-_TYPICAL:])

    def is_title(cells: list[str], following: list[str]) -> bool:
        if len(cells) < typical or sum(map(bool, cells)) == 1 < typical:
            return True
        return len(cells) > typical == len(following) and not any(map(looks_numeric, following))

    pairs = itertools.pairwise([*(row.cells for row in rows), []])
    start = next((place for place, pair in enumerate(pairs) if not is_title(*pair)), 0)
    has_header = _is_header(path, rows[start], rows[start + 1 :])
    for row in rows[:start]:
        # Above a header, one such sign may be a title's. With no header, it may not.
        signs = len(row.cells) > 1, looks_numeric(row.cells[0]), typical == 2 and not has_header
        if sum(signs) > has_header:
            raise InputError(
                f"row {row.number} of {path} has {sum(map(bool, row.cells))} cells that are not "
                f"empty, and the rows beneath it {typical}, so whether it is a title, a header or "
                f"data is unknown: complete it, or {_SAY_WHICH}"
            )
    return start, has_header


def _is_header(path: Path, row: Row, beneath: list[Row]) -> bool:
    numbers = list(filter(looks_numeric, row.cells))
    if not numbers:
        return True
    below = beneath[0].cells if beneath else []
    pairs = enumerate(zip(row.cells, below, strict=False), 1)
    texts = [(n, a) for n, (a, b) in pairs if a and looks_numeric(b) and not looks_numeric(a)]
    # Columns without names are saved as 0, 1, 2 and so on.
    counts = any(numbers == [str(first + n) for n in range(len(numbers))] for first in (0, 1))
    has_fractions = any(re.search(r"\d[.,]\d", cell) for cell in below)
    if counts and len(numbers) > 1 and (texts or not row.cells[0] or len(numbers) >= _LONG_COUNT):
        return True
    if texts:
        place, text = texts[0]
        found = f"has numbers, but {text!r} in column {place}"
    elif counts and len(numbers) > (1 if has_fractions else 2):
        found = "counts up in ones"
    else:
        return False
    raise InputError(
        f"row {row.number} of {path} {found}, so whether it is the header is unknown: {_SAY_WHICH}"
    )
