"""The file from which an audit resumes."""

import json
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxrobust.auditing import identity
from jaxrobust.auditing.ledger import Ledger
from jaxrobust.auditing.plan import EFFORTS, Plan
from jaxrobust.auditing.result import UNDECIDED
from jaxrobust.core.rows import fingerprint
from jaxrobust.errors import InputError
from jaxrobust.runtime import devices
from jaxrobust.runtime.files import read_metadata, write_atomically

FORMAT_VERSION = 4
_METADATA_KEY = "jaxrobust-audit"
_SAVE_EVERY_SECONDS = 20
_EVIDENCE = "margin", "x_adv", "without_gradients"


class ProgressFile:
    def __init__(
        self, path: Path, plans: list[Plan], settings: dict[str, Any], *, resume: bool
    ) -> None:
        """Load the plans' progress if asked to. `settings` are effort and bfloat16."""
        self._path, self._first = path, plans[0].ledger
        self._plans = {f"{index}/" if index else "": plan for index, plan in enumerate(plans)}
        tasks = [plan.ledger.task for plan in plans]
        threats = (f"{type(task.threat).__name__} {fingerprint(task.threat)}" for task in tasks)
        self._subject = {
            "weights": fingerprint(tasks[0].model.params),
            "data": fingerprint((tasks[0].x, tasks[0].y)),
            "threat": ", ".join(threats),
            "seed": int(tasks[0].seed),
        }
        computation = " ".join(str(task.computation) for task in tasks)
        self._code = {"software": identity.software(), "computation": computation}
        self._code |= settings
        probes = identity.probes(tasks[0])
        self._fixed = {"probes": probes, "probe_logits": self._first.judge.logits(probes)}
        self._fixed["logits"] = self._first.logits
        if resume and path.exists():
            self._load()
        devices.check_same(checkpoint=[(plan.memory(), plan.ledger.undecided) for plan in plans])

    def is_due(self) -> bool:
        return time.monotonic() >= self._saved_at + _SAVE_EVERY_SECONDS

    def save(self, lock: AbstractContextManager[Any]) -> None:
        """`lock` keeps the plans from changing while they are copied."""
        arrays, names = dict(self._fixed), dict[str, list[str]]()
        with lock:
            for prefix, plan in self._plans.items():
                ledger = plan.ledger
                own = {name: getattr(ledger, name) for name in _EVIDENCE} | plan.memory()
                for name, words in ("stage", ledger.stage), ("verdict", ledger.verdicts):
                    distinct, own[name] = np.unique(words.astype(str), return_inverse=True)
                    names[f"{prefix}{name}s"] = distinct.tolist()
                arrays |= {prefix + name: array for name, array in own.items()}
            arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
        metadata = {"version": FORMAT_VERSION, **names}
        header = {_METADATA_KEY: json.dumps(metadata | self._subject | self._code)}
        write_atomically(self._path, safetensors.numpy.save(arrays, header), overwrite=True)
        self._saved_at = time.monotonic()

    def _load(self) -> None:
        metadata = read_metadata(self._path, _METADATA_KEY, FORMAT_VERSION, "audit")
        same = {name: metadata.get(name) == value for name, value in self._code.items()}
        differing = [name for name, value in self._subject.items() if metadata.get(name) != value]
        arrays = safetensors.numpy.load_file(self._path)
        is_comparable = set(differing) <= {"weights"}
        behaves = is_comparable and identity.behaves_as_stored(self._first, arrays)
        # Other software may count other arrays as weights, and none of its proofs is kept.
        if differing and (same["software"] or not behaves):
            raise InputError(
                f"cannot resume {self._path}: it is an audit with different {differing[0]}"
            )
        if not behaves or (same["software"] and not same["computation"]):
            raise InputError(f"cannot resume {self._path}: it is of a different model or threat")
        if same["software"]:
            begun_with, rank = metadata["effort"], list[str](EFFORTS).index
            if rank(self._code["effort"]) < rank(begun_with):
                raise InputError(f"cannot resume {self._path}: repeat its effort, {begun_with}")
        for prefix, plan in self._plans.items():
            own = {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}
            own["stage"] = np.array(metadata[f"{prefix}stages"], object)[own["stage"]]
            if not same["software"]:
                _keep_examples(plan.ledger, own)
                continue
            own["verdicts"] = np.array(metadata[f"{prefix}verdicts"], object)[own["verdict"]]
            own["undecided"] = own["verdicts"] == UNDECIDED
            for name in *_EVIDENCE, "stage", "verdicts", "undecided":
                getattr(plan.ledger, name)[...] = own[name]
            for name, array in plan.memory().items():
                if same["effort"] and same["bfloat16"] and name in own:
                    array[...] = own[name]


def _keep_examples(ledger: Ledger, stored: dict[str, np.ndarray]) -> None:
    """An example can be checked on today's model and threat. A proof or a failed attack cannot."""
    # Before version 4 only the stage's name told this.
    without_gradients = stored.get("without_gradients", stored["stage"] == "Square")
    ledger.record(ledger.rejudged(stored["x_adv"], stored["stage"], without_gradients))
