"""`jaxrobust audit`."""

import dataclasses
import json
import shlex
import sys
from typing import Any

from jaxrobust import __version__
from jaxrobust.auditing import Audit, audit
from jaxrobust.cli import common, inputs, options
from jaxrobust.core.rows import fingerprint
from jaxrobust.errors import InputError
from jaxrobust.report import audit_report
from jaxrobust.runtime import devices
from jaxrobust.runtime.files import check_writable, write_atomically

_FILES = "audit.json", "examples.npz", "report.html", "progress.safetensors"
_DO_NOT_AFFECT_RESULTS = {"model", "out", "json", "overwrite", "resume", "no_report"}
_DO_NOT_AFFECT_RESULTS |= {"coordinator", "processes", "process"}
GATE_FAILED = 3


def run(command: options.Audit) -> int:
    threat = common.threat_of(command)
    if command.fail_under is not None and not 0 <= command.fail_under <= 1:
        raise InputError(f"--fail-under is a share from 0 to 1, got {command.fail_under:g}")
    folder = command.out
    assert folder is not None
    paths = [folder / name for name in _FILES]
    summary_file, examples_file, page_file, progress_file = paths
    resuming = command.resume and progress_file.exists()
    for path in paths:
        check_writable(path, overwrite=command.overwrite or resuming)
    model = inputs.read_model(command)
    data, index = inputs.read_examples(command, model)
    how = common.named(command, "seed", "overwrite", "bfloat16", "batch_size")
    how["resume"] = resuming
    try:
        result = audit(model, data.x, data.y, threat, checkpoint=progress_file, **how)
    except KeyboardInterrupt:
        if progress_file.exists():
            print(f"To continue, add --resume --out {shlex.quote(str(folder))}", file=sys.stderr)
        raise

    settings = {
        "command": _command_line(command),
        "weights_hash": fingerprint(model.params),
        "data_hash": fingerprint((data.x, data.y)),
    }
    summary = {"version": 1, "jaxrobust": __version__, **settings, "class_names": data.class_names}
    summary |= common.describe_threat(threat) | result.summary()
    rows = {"index": index.tolist(), "files": data.file_names}
    rows |= {"verdicts": result.verdicts.tolist(), "stages": result.stage.tolist()}
    write_atomically(summary_file, json.dumps(summary | rows, indent=1).encode(), overwrite=True)
    examples = {"index": index, "x": data.x, "x_adv": result.x_adv, "y": data.y}
    broken = {name: array[result.broken] for name, array in examples.items()}
    common.save_arrays(examples_file, broken, overwrite=True)
    shown: object = result
    if not resuming and devices.process_index() == 0:
        page_file.unlink(missing_ok=True)
    if not command.no_report:
        names: dict[str, Any] = {"class_names": data.class_names, "file_names": data.file_names}
        shown = report = audit_report(model, data.x, result, settings=settings, **names)
        report.save(page_file, overwrite=True)
    print(json.dumps(summary) if command.json else f"{shown}\n\nWrote {folder}")
    return _gate(command, result)


def _gate(command: options.Audit, result: Audit) -> int:
    figure = result.bracket[command.gate == "unbroken"]
    if command.fail_under is None:
        return 0
    if figure < command.fail_under:
        reason = f"{command.gate} accuracy {figure:.2%} is under {command.fail_under:.2%}"
    elif command.gate == "unbroken" and result.masking_signs:
        reason = f"gradients may be masked, so {figure:.2%} unbroken is not to be trusted"
    else:
        return 0
    print("failed:", reason, file=sys.stderr)
    return GATE_FAILED


def _command_line(command: options.Audit) -> str:
    words = ["jaxrobust", "audit", str(command.model)]
    for field in dataclasses.fields(command):
        value = getattr(command, field.name)
        if value != field.default and field.name not in _DO_NOT_AFFECT_RESULTS:
            values = value if isinstance(value, tuple) else (value,)
            words.append(f"--{field.name.replace('_', '-')}")
            words += (str(part) for part in values if part is not True)
    return shlex.join(words)
