"""What several commands do: read the settings they share, and print or save results."""

import inspect
import io
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from jaxrobust import transforms
from jaxrobust.cli import options
from jaxrobust.core.display import STABILITY
from jaxrobust.errors import InputError, Interrupted, check_choice, refusing
from jaxrobust.runtime import write_atomically

_ONLY_IN_JSON = "features", "eps_unit", "measures"
_TRANSFORM_FORMS: dict[str, tuple[type, str]] = {
    "noise": (float, "=NUMBER"),
    "crop": (int, "=PIXELS"),
    "cutout": (int, "=PIXELS"),
    "flip": (int, " alone"),
}


def named(source: Any, *names: str) -> dict[str, Any]:
    """Some of a command's options, or of a result's fields, to pass on under the same names."""
    return {name: getattr(source, name) for name in names}


def build(name: str, factory: Callable[..., Any], **settings: Any) -> Any:
    """Call `factory` with the settings that were given, and refuse one that it has no use for."""
    given = {setting: value for setting, value in settings.items() if value is not None}
    for setting in given.keys() - inspect.signature(factory).parameters.keys():
        raise InputError(f"--{setting.replace('_', '-')} does not apply to {name}")
    return factory(**given)


def parse_transform(words: Sequence[str]) -> transforms.Transform | None:
    """From words such as rotation=10, scale=0.9:1.2 or flip."""
    parts = []
    for word in words:
        name, _, values = word.partition("=")
        check_choice("a transformation", name, tuple(transforms.BY_NAME))
        number, form = _TRANSFORM_FORMS.get(name, (float, "=NUMBER or a range, LOW:HIGH"))
        with refusing(f"cannot read {word}: write {name}{form}", ValueError, TypeError):
            numbers = map(number, values.split(":") if values else ())
            parts.append(transforms.BY_NAME[name](*numbers))
    return transforms.Compose(*parts) if parts else None


def finish_evaluation(
    command: options.Evaluation,
    summary: Mapping[str, Any],
    rows: Mapping[str, Any],
    caveat: str,
    labelled: bool,
) -> None:
    """Print `summary`, and save `rows`, the arrays with one row per example."""
    if not labelled:
        summary = {n.replace("accuracy", "stability"): v for n, v in summary.items()}
        caveat = f"{caveat.replace('accuracy', 'stability')}\n{STABILITY}".strip()
    summary = {**summary, "measures": "accuracy" if labelled else "stability"}
    # Saving comes first, since printing fails if the reader of a pipe has left.
    if command.out is not None:
        save_arrays(command.out, {**rows, **mark(labelled)}, overwrite=command.overwrite)
    if command.json:
        print_json(summary)
    else:
        shown = [(name, value) for name, value in summary.items() if name not in _ONLY_IN_JSON]
        print_table((), [(name.replace("_", " "), _show(name, value)) for name, value in shown])
        print(caveat, end="\n" if caveat else "")


@contextmanager
def saving_finished_rows(
    command: options.Evaluation, known: dict[str, Any], labelled: bool
) -> Iterator[None]:
    """If interrupted, --out gets the examples that were finished. They make no summary."""
    try:
        yield
    except Interrupted as stop:
        if command.out is not None and stop.finished.any():
            rows = {name: a[stop.finished] for name, a in (arrays_of(stop.partial) | known).items()}
            save_arrays(
                command.out, rows | mark(labelled), overwrite=command.overwrite, quickly=True
            )
            count = stop.finished.sum()
            print(f"Saved {count} finished examples in {command.out}", file=sys.stderr)
        raise


def mark(labelled: bool) -> dict[str, Any]:
    """For a file of arrays whose `y` may be only the model's predictions."""
    return {} if labelled else {"measures": np.array("stability")}


def arrays_of(result: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if isinstance(value, np.ndarray)}


def save_arrays(
    path: Path, arrays: Mapping[str, Any], *, overwrite: bool, quickly: bool = False
) -> None:
    content = io.BytesIO()
    (np.savez if quickly else np.savez_compressed)(content, allow_pickle=False, **arrays)
    write_atomically(path, content.getvalue(), overwrite=overwrite)


def print_json(value: Any) -> None:
    """JSON has no NaN or infinity, so they become null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None)))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=bool(header))
    for index, name in enumerate(header or [""] * len(rows[0])):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False).print(table)


def _show(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.2%}" if name.endswith(("accuracy", "stability", "rate")) else f"{value:.4g}"
