"""`jaxrobust audit`."""

import dataclasses
import json
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxrobust import __version__
from jaxrobust.auditing import Audit, audit
from jaxrobust.cli import common, inputs, options
from jaxrobust.core.rows import fingerprint
from jaxrobust.errors import InputError, check_positive
from jaxrobust.io.dataset import Dataset
from jaxrobust.report import audit_report
from jaxrobust.runtime import devices
from jaxrobust.runtime.files import check_writable, write_atomically
from jaxrobust.threats import Threat

_FILES, _PROGRESS = ("audit.json", "examples.npz", "report.html"), "progress.safetensors"
_DO_NOT_AFFECT_RESULTS = {"model", "out", "json", "overwrite", "resume", "no_report"}
_DO_NOT_AFFECT_RESULTS |= {"coordinator", "processes", "process"}
# Of --seconds, or of this many if that is less: the shares kept for reports, and for drawing them.
_LONG_SECONDS, _REPORT_SHARE, _DRAWING_SHARE = 200, 0.15, 0.05
GATE_FAILED = 3


def run(command: options.Audit, started: float) -> int:
    threats = _threats(command)
    if command.fail_under is not None and not 0 <= command.fail_under <= 1:
        raise InputError(f"--fail-under is a share from 0 to 1, got {command.fail_under:g}")
    if command.seconds is not None:
        check_positive("--seconds", command.seconds)
    folder = command.out
    assert folder is not None
    folders = [folder] if len(threats) == 1 else [folder / f"eps-{t.eps!s}" for t in threats]
    progress_file = folder / _PROGRESS
    resuming = command.resume and progress_file.exists()
    for path in *(own / name for own in folders for name in _FILES), progress_file:
        check_writable(path, overwrite=command.overwrite or resuming)
    model = inputs.read_model(command)
    data, index = inputs.read_examples(command, model)

    def seconds_left(reserved: float) -> float | None:
        if command.seconds is None:
            return None
        kept = reserved * min(command.seconds, _LONG_SECONDS)
        return max(started + command.seconds - kept - time.monotonic(), 0)

    how = common.named(command, "seed", "effort", "overwrite", "bfloat16", "batch_size")
    how |= {"resume": resuming, "checkpoint": progress_file, "on_upper_end": _print_upper_end}
    how["prove"] = not command.no_prove
    how["seconds"] = seconds_left(0 if command.no_report else _REPORT_SHARE)
    to_continue = f"To continue, add --resume --out {shlex.quote(str(folder))}"
    try:
        results = audit(model, data.x, data.y, threats, **how)
    except KeyboardInterrupt:
        if progress_file.exists():
            print(to_continue, file=sys.stderr)
        raise

    settings = {
        "command": _command_line(command),
        "weights_hash": fingerprint(model.params),
        "data_hash": fingerprint((data.x, data.y)),
    }
    # Every result is saved before any report is begun.
    pairs, is_capped = list(zip(folders, results, strict=True)), command.seconds is not None
    summaries = [_save(own, result, data, index, settings, is_capped) for own, result in pairs]
    for (own, result), summary in zip(pairs, summaries, strict=True):
        page_file, shown = own / _FILES[2], str(result)
        if not resuming and devices.process_index() == 0:
            page_file.unlink(missing_ok=True)
        if not command.no_report:
            extras = common.named(data, "class_names", "file_names")
            extras["seconds"] = seconds_left(_DRAWING_SHARE)
            report = audit_report(model, data.x, result, settings=settings, **extras)
            report.save(page_file, overwrite=True)
            shown = str(report)
        print(json.dumps(summary) if command.json else f"{shown}\n\nWrote {own}\n", flush=True)
    if any(result.cut_short for result in results):
        print(to_continue, file=sys.stderr)
    return max(_gate(command, result) for result in results)


def _threats(command: options.Audit) -> list[Threat]:
    values = command.eps or (None,)
    threats = [common.threat_of(options.Ball(norm=command.norm, eps=eps)) for eps in values]
    if len(values) > 1 and 0 in values:
        raise InputError("--eps has a 0 among several values: write decimals with a point, as 0.1")
    if len({float(threat.eps) for threat in threats}) < len(threats):
        raise InputError("--eps has the same value twice")
    return threats


def _print_upper_end(so_far: Audit) -> None:
    if devices.process_index() == 0:
        tqdm.write(so_far.upper_end(), sys.stderr)


def _save(
    folder: Path,
    result: Audit,
    data: Dataset,
    index: np.ndarray,
    settings: dict[str, str],
    quickly: bool,
) -> dict[str, Any]:
    """Write the result's files, and return its summary."""
    summary_file, examples_file, _ = (folder / name for name in _FILES)
    summary = {"version": 1, "jaxrobust": __version__, **settings, "class_names": data.class_names}
    summary |= common.describe_threat(result.threat) | result.summary()
    rows = {"index": index.tolist(), "files": data.file_names}
    rows |= {"verdicts": result.verdicts.tolist(), "stages": result.stage.tolist()}
    write_atomically(summary_file, json.dumps(summary | rows, indent=1).encode(), overwrite=True)
    examples = {"index": index, "x": data.x, "x_adv": result.x_adv, "y": data.y}
    broken = {name: array[result.broken] for name, array in examples.items()}
    common.save_arrays(examples_file, broken, overwrite=True, quickly=quickly)
    return summary


def _gate(command: options.Audit, result: Audit) -> int:
    figure, on_attacks = result.bracket[command.gate == "unbroken"], command.gate == "unbroken"
    if on_attacks and result.cut_short:
        reason = f"the audit was cut short, so {figure:.2%} unbroken is not to be trusted"
    elif command.fail_under is None:
        return 0
    elif figure < command.fail_under:
        reason = f"{command.gate} accuracy {figure:.2%} is under {command.fail_under:.2%}"
    elif on_attacks and result.masking_signs:
        reason = f"gradients may be masked, so {figure:.2%} unbroken is not to be trusted"
    else:
        return 0
    print(f"failed: {reason}, at eps {result.threat.eps!s}", file=sys.stderr)
    return GATE_FAILED


def _command_line(command: options.Audit) -> str:
    words = ["jaxrobust", "audit", str(command.model)]
    for field in dataclasses.fields(command):
        value = getattr(command, field.name)
        if value != field.default and field.name not in _DO_NOT_AFFECT_RESULTS:
            values = value if isinstance(value, tuple) else (value,)
            values = (",".join(map(str, values)),) if field.name == "eps" else values
            words.append(f"--{field.name.replace('_', '-')}")
            words += (str(part) for part in values if part is not True)
    return shlex.join(words)
