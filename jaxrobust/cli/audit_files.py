"""What `jaxrobust audit` writes of one threat's result, but for the report."""

import csv
import dataclasses
import datetime
import io
import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust import __version__
from jaxrobust.auditing import Audit
from jaxrobust.cli import common, options
from jaxrobust.cli.inputs import Examples
from jaxrobust.io.data import is_table
from jaxrobust.report.comparison import SUMMARY_FILE, SUMMARY_VERSION
from jaxrobust.runtime.files import write_atomically

EXAMPLES, CHANGES, PAGE = "examples.npz", "changes.csv", "report.html"
_DO_NOT_AFFECT_RESULTS = {"model", "out", "json", "overwrite", "resume", "no_report", "name"}
_DO_NOT_AFFECT_RESULTS |= {"coordinator", "processes", "process"}
_START_A_FORMULA = "=", "+", "-", "@"


def names(command: options.Audit) -> list[str]:
    return [SUMMARY_FILE, EXAMPLES, PAGE, *[CHANGES] * is_table(command.data)]


def save(
    folder: Path, result: Audit, examples: Examples, about: dict[str, Any], *, quickly: bool
) -> dict[str, Any]:
    """Returns the summary."""
    data, index = examples.data, examples.index
    summary: dict[str, Any] = {"version": SUMMARY_VERSION, "jaxrobust": __version__, **about}
    summary |= {"date": datetime.date.today().isoformat(), "source_hash": examples.source_hash}
    summary |= {"class_names": data.class_names, "eps_text": result.limit(), **result.summary()}
    rows = {"index": index.tolist(), "files": data.file_names}
    rows |= {"verdicts": result.verdicts.tolist(), "stages": result.stage.tolist()}
    content = json.dumps(summary | rows, indent=1).encode()
    write_atomically(folder / SUMMARY_FILE, content, overwrite=True)
    arrays = {"index": index, "x": data.x, "x_adv": result.x_adv, "y": result.y}
    broken = {name: array[result.broken] for name, array in arrays.items()}
    marked = broken | common.mark(result.labelled)
    common.save_arrays(folder / EXAMPLES, marked, overwrite=True, quickly=quickly)
    if data.feature_names is not None:
        changes = _changes(broken, data.feature_names, result.labelled)
        write_atomically(folder / CHANGES, changes, overwrite=True)
    return summary


def _changes(broken: dict[str, np.ndarray], names: tuple[str, ...], labelled: bool) -> bytes:
    """A row for each broken example, with how far each feature moved."""
    content = io.StringIO()
    writer = csv.writer(content, quoting=csv.QUOTE_NONNUMERIC)
    label = "label" if labelled else "prediction (stability, not accuracy)"
    writer.writerow(["example", label, *map(_as_text, names)])
    moves = (broken["x_adv"] - broken["x"]).astype(str).astype(float).tolist()
    for row, y, move in zip(broken["index"].tolist(), broken["y"].tolist(), moves, strict=True):
        writer.writerow([row, y, *move])
    return content.getvalue().encode("utf-8-sig")


def _as_text(name: str) -> str:
    """A spreadsheet would run some names as formulas, even in quotes."""
    return f"'{name}" if name.lstrip().startswith(_START_A_FORMULA) else name


def command_line(command: options.Audit) -> str:
    words = ["jaxrobust", "audit", str(command.model)]
    for field in dataclasses.fields(command):
        value = getattr(command, field.name)
        if value != field.default and field.name not in _DO_NOT_AFFECT_RESULTS:
            values = value if isinstance(value, tuple) else (value,)
            values = (",".join(map(str, values)),) if field.name == "eps" else values
            words.append(f"--{field.name.replace('_', '-')}")
            words += (str(part) for part in values if part is not True)
    return shlex.join(words)
