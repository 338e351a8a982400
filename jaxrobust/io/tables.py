"""A table with a row for each example, from CSV or Parquet. Values keep their own units."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from jaxrobust.errors import InputError, listed, refusing
from jaxrobust.io import numbers
from jaxrobust.io.dataset import Dataset, Reading, column_named
from jaxrobust.io.delimited import Cells, read_cells

_USUAL_LABELS = {"label", "labels", "target", "class", "y"}
_MISSING = "", "?", "#n/a", "n/a", "na", "nan", "null"
_ROW_NAMES = "", "Unnamed: 0"
# Which mark is the decimal one, where a delimiter goes with it and every number has two readings.
_USUAL_DECIMAL: dict[str, numbers.Decimal] = {",": ".", " ": ".", ";": ","}


class _Roles(NamedTuple):
    features: list[int]
    label: int | None


class _Place(NamedTuple):
    """Names a cell in an error."""

    path: Path
    row_numbers: Sequence[int] | np.ndarray

    def error(self, row: int, column: str, problem: str) -> InputError:
        return InputError(
            f"row {self.row_numbers[row]}, column {column!r} of {self.path} {problem}"
        )


def read_csv(path: Path, reading: Reading) -> Dataset:
    cells = read_cells(path, reading)
    lengths = pc.utf8_length(cells.flat).to_numpy().reshape(-1, len(cells.names))
    spare = [c for c, name in enumerate(cells.names) if not name and not lengths[:, c].any()]
    first = next(column for column in range(len(cells.names)) if column not in spare)
    if cells.names[first] in _ROW_NAMES and _only_names_rows(cells.of_columns([first])):
        spare.append(first)
    roles, place = _roles(path, cells.names, spare, reading), _Place(path, cells.row_numbers)
    texts, names = cells.of_columns(roles.features), [cells.names[c] for c in roles.features]
    decimal, values = _in_one_style(texts, names, cells, place, reading)
    x = _features(values.reshape(-1, len(names)), names, place, lambda i: texts[i].as_py())
    if roles.label is None:
        return Dataset(x, None, feature_names=tuple(names))
    labels = cells.of_columns([roles.label])
    y, classes = _labels(labels, numbers.parsed(labels, decimal), cells.names[roles.label], place)
    return Dataset(x, y, classes, feature_names=tuple(names))


def read_parquet(path: Path, reading: Reading) -> Dataset:
    with refusing(f"{path} is truncated, or is not a Parquet file:", pa.ArrowException, OSError):
        file = pyarrow.parquet.ParquetFile(path)
        schema, count = file.schema_arrow, file.metadata.num_rows
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        spare = [column for column, name in enumerate(schema.names) if name in index]
        roles, place = _roles(path, schema.names, spare, reading), _Place(path, range(1, count + 1))
        names = [schema.names[column] for column in roles.features]
        label = [] if roles.label is None else [schema.names[roles.label]]
        reading.check_size(path, (count, len(names)))
        table = file.read(names + label)

    def cell(index: int) -> Any:
        return table[index % len(names)][index // len(names)].as_py()

    values = np.column_stack([_stored_numbers(column) for column in table.columns])
    x = _features(values[:, : len(names)], names, place, cell)
    if not label:
        return Dataset(x, None, feature_names=tuple(names))
    with refusing(f"the column {label[0]!r} of {path} cannot hold labels:", pa.ArrowException):
        texts = pc.fill_null(pc.cast(table[-1], pa.string()), "")
    y, classes = _labels(texts, values[:, -1], label[0], place)
    return Dataset(x, y, classes, feature_names=tuple(names))


def _roles(path: Path, names: list[str], spare: list[int], reading: Reading) -> _Roles:
    ignored = {names[column_named(names, name, path)] for name in reading.ignore}
    kept = [c for c, name in enumerate(names) if c not in spare and name not in ignored]
    for name, count in Counter(names[column] for column in kept).items():
        if not name:
            place = next(column for column in kept if not names[column]) + 1
            raise InputError(f"column {place} of {path} has values, but no name in the header")
        if count > 1:
            raise InputError(f"{path} has {count} columns named {name!r}")
    # Beside an x, a y may be a coordinate.
    usual = _USUAL_LABELS - {"y"} if "x" in map(str.lower, names) else _USUAL_LABELS
    labels = [column for column in kept if names[column].lower() in usual]
    if reading.label is not None:
        labels = [column_named(names, reading.label, path)]
    elif len(labels) > 1:
        found = listed([names[column] for column in labels])
        raise InputError(f"{path} has the columns {found}: say which is the label, with --label")
    if not (features := [column for column in kept if column not in labels]):
        raise InputError(f"{path} has no column of features")
    return _Roles(features, labels[0] if labels else None)


def _only_names_rows(cells: pa.ChunkedArray) -> bool:
    """As the unnamed first column that pandas and R write does."""
    counts = pc.all(pc.utf8_is_decimal(cells)).as_py()
    return counts or all(np.isnan(numbers.parsed(cells, mark)).all() for mark in numbers.OTHER_MARK)


def _in_one_style(
    texts: pa.ChunkedArray, names: list[str], cells: Cells, place: _Place, reading: Reading
) -> tuple[numbers.Decimal, np.ndarray]:
    """The decimal mark under which the most cells are numbers, and those numbers."""
    usual = _USUAL_DECIMAL.get(cells.delimiter)
    first = reading.decimal or usual or "."
    second, values = numbers.OTHER_MARK[first], numbers.parsed(texts, first)
    has_second = pc.any(pc.match_substring(texts, second)).as_py()
    if reading.decimal or (usual and not has_second):
        return first, values
    others = numbers.parsed(texts, second)
    misfits, other_misfits = (np.isnan(found).sum() for found in (values, others))
    if misfits == other_misfits == 0 and (differs := values != others).any():
        row, column = divmod(index := int(differs.argmax()), len(names))
        raise place.error(
            row,
            names[column],
            f"is {texts[index].as_py()!r}, which may mean {values[index]:g} or {others[index]:g}: "
            "give the decimal mark, with decimal= or --decimal",
        )
    return (second, others) if other_misfits < misfits else (first, values)


def _stored_numbers(column: pa.ChunkedArray) -> np.ndarray:
    """NaN for what is missing or is not a number."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    if not any(test(kind) for test in tests):
        return np.full(len(column), np.nan)
    return pc.cast(pc.cast(column, kind), pa.float64(), safe=False).to_numpy()


def _features(
    values: np.ndarray, names: list[str], place: _Place, cell: Callable[[int], Any]
) -> np.ndarray:
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(values, np.float32)
    if (is_finite := np.isfinite(x)).all():
        return x
    row, column = divmod(index := int(is_finite.argmin()), len(names))
    found = cell(index)
    problem = f"is {str(found)[:40]!r}, which is not a finite number"
    if found in ("", None):
        problem = "is empty"
    elif isinstance(found, str) and numbers.looks_numeric(found) and np.isnan(values[row, column]):
        problem = f"is {found!r}, which is text, or has another decimal mark than the other numbers"
    if not is_finite[:, column].any():
        problem += "; if the column is no feature, name it with --label or --ignore"
    raise place.error(row, names[column], problem)


def _labels(
    texts: pa.ChunkedArray, values: np.ndarray, column: str, place: _Place
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Whole numbers from 0 are labels as they stand. Anything else is the name of a class."""
    is_missing = pc.is_in(pc.utf8_lower(texts), pa.array(_MISSING)).to_numpy()
    if is_missing.any():
        raise place.error(int(is_missing.argmax()), column, "has no label")
    if 0 < (is_text := np.isnan(values)).sum() < len(values) / 2:
        row = int(is_text.argmax())
        raise place.error(row, column, f"is {texts[row].as_py()!r}, where other labels are numbers")
    if is_text.any():
        names = sorted(pc.unique(texts).to_pylist())
        return pc.index_in(texts, pa.array(names)).to_numpy().astype(np.int32), tuple(names)
    if (is_odd := (values != np.floor(values)) | (np.abs(values) >= 2**31)).any():
        row = int(is_odd.argmax())
        raise place.error(row, column, f"is {values[row]:g}, which is not a class")
    if values.min(initial=0) >= 0:
        return values.astype(np.int32), None
    found, y = np.unique(values.astype(int), return_inverse=True)
    return y.astype(np.int32), tuple(map(str, found.tolist()))
