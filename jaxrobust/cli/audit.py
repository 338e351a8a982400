"""`jaxrobust audit`."""

import json
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxrobust.auditing import Audit, audit
from jaxrobust.cli import audit_files, common, inputs, options
from jaxrobust.cli.limits import check_eps, limits_of
from jaxrobust.core.rows import fingerprint
from jaxrobust.errors import InputError, check_positive
from jaxrobust.models import by_position, ready
from jaxrobust.report import audit_report
from jaxrobust.runtime import devices
from jaxrobust.runtime.files import check_writable

_PROGRESS = "progress.safetensors"
# Of --seconds, or of this many if that is less: the shares kept for reports, and for drawing them.
_LONG_SECONDS, _REPORT_SHARE, _DRAWING_SHARE = 200, 0.15, 0.05
GATE_FAILED = 3


def run(command: options.Audit, started: float) -> int:
    values = _checked_eps(command)
    assert command.out is not None
    folders, progress_file = _folders(command.out, values), command.out / _PROGRESS
    resuming = command.resume and progress_file.exists()
    files = (own / name for own in folders for name in audit_files.names(command))
    for path in *files, progress_file:
        check_writable(path, overwrite=command.overwrite or resuming)
    model = inputs.read_attacked_model(command)
    examples = inputs.read_examples(command, model)
    data, limits = examples.data, [limits_of(command, eps, examples.split) for eps in values]
    model = by_position(ready(model, data.x))

    def seconds_left(reserved: float) -> float | None:
        if command.seconds is None:
            return None
        kept = reserved * min(command.seconds, _LONG_SECONDS)
        return max(started + command.seconds - kept - time.monotonic(), 0)

    def print_upper_end(so_far: Audit) -> None:
        texts = (
            one.text
            for one in limits
            if len(limits) == 1 or np.array_equal(one.threat.eps, so_far.threat.eps)
        )
        if devices.process_index() == 0:
            tqdm.write(replace(so_far, eps_text=next(texts)).upper_end(), sys.stderr)

    how = common.named(command, "seed", "effort", "overwrite", "bfloat16", "batch_size")
    how |= {"resume": resuming, "checkpoint": progress_file, "on_upper_end": print_upper_end}
    how["prove"] = not command.no_prove
    how["seconds"] = seconds_left(0 if command.no_report else _REPORT_SHARE)
    to_continue = f"To continue, add --resume --out {shlex.quote(str(command.out))}"
    try:
        results = audit(model, data.x, data.y, [one.threat for one in limits], **how)
    except KeyboardInterrupt:
        if progress_file.exists():
            print(to_continue, file=sys.stderr)
        raise
    results = [replace(r, eps_text=one.text) for r, one in zip(results, limits, strict=True)]

    name = command.name or str(
        command.model if inputs.is_import_path(command.model) else model.card.name
    )
    settings = {
        "command": audit_files.command_line(command),
        "weights_hash": fingerprint(model.params),
        "data_hash": fingerprint((data.x, data.y)),
    }
    # Every result is saved before any report is begun.
    about, is_capped = {"model": name, **settings}, command.seconds is not None
    summaries = [
        audit_files.save(own, result, examples, about | one.description, quickly=is_capped)
        for own, result, one in zip(folders, results, limits, strict=True)
    ]
    extras: dict[str, Any] = common.named(data, "class_names", "feature_names")
    extras |= {"name": name, "settings": settings, "beside": results}
    extras["file_names"] = data.file_names or [f"example {row}" for row in examples.index]
    for own, result, summary in zip(folders, results, summaries, strict=True):
        page_file, shown = own / audit_files.PAGE, str(result)
        if not resuming and devices.process_index() == 0:
            page_file.unlink(missing_ok=True)
        if not command.no_report:
            report = audit_report(
                model, data.x, result, seconds=seconds_left(_DRAWING_SHARE), **extras
            )
            report.save(page_file, overwrite=True)
            shown = str(report)
        print(json.dumps(summary) if command.json else f"{shown}\n\nWrote {own}\n", flush=True)
    if any(result.cut_short for result in results):
        print(to_continue, file=sys.stderr)
    return max(_gate(command, result) for result in results)


def _checked_eps(command: options.Audit) -> tuple[float | None, ...]:
    """With the other options that can be refused before anything is read."""
    values = command.eps or (None,)
    for eps in values:
        check_eps(command, eps)
    if len(values) > 1 and 0 in values:
        raise InputError("--eps has a 0 among several values: write decimals with a point, as 0.1")
    if len(set(map(np.float32, values))) < len(values):
        raise InputError("--eps has the same value twice")
    if command.fail_under is not None and not 0 <= command.fail_under <= 1:
        raise InputError(f"--fail-under is a share from 0 to 1, got {command.fail_under:g}")
    if command.seconds is not None:
        check_positive("--seconds", command.seconds)
    return values


def _folders(out: Path, values: tuple[float | None, ...]) -> list[Path]:
    return [out] if len(values) == 1 else [out / f"eps-{np.float32(eps)!s}" for eps in values]


def _gate(command: options.Audit, result: Audit) -> int:
    figure, on_attacks = result.bracket[command.gate == "unbroken"], command.gate == "unbroken"
    if on_attacks and result.cut_short:
        reason = f"the audit was cut short, so {figure:.2%} unbroken is not to be trusted"
    elif command.fail_under is None:
        return 0
    elif figure < command.fail_under:
        measure = result.summary()["measures"]
        reason = f"{command.gate} {measure} {figure:.2%} is under {command.fail_under:.2%}"
    elif on_attacks and result.masking_signs:
        reason = f"gradients may be masked, so {figure:.2%} unbroken is not to be trusted"
    else:
        return 0
    print(f"failed: {reason}, at eps {result.limit()}", file=sys.stderr)
    return GATE_FAILED
