"""An audit in progress, and the file from which it resumes."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxrobust.attacks.base import AttackResult
from jaxrobust.auditing import identity
from jaxrobust.auditing.result import BROKEN, CERTIFIED, MISCLASSIFIED, UNDECIDED
from jaxrobust.core.rows import evenly_spaced, fingerprint, flat_rows
from jaxrobust.errors import InputError
from jaxrobust.models import achieved, heads
from jaxrobust.runtime import Task, devices
from jaxrobust.runtime.files import PathLike, claimed_checkpoint, read_metadata, write_atomically

FORMAT_VERSION = 3
_METADATA_KEY = "jaxrobust-audit"
_SAVE_EVERY_SECONDS = 20


class AuditProgress:
    """The verdicts so far. `passed` counts the steps of `plan` that each example has had."""

    def __init__(self, task: Task, logits: np.ndarray, plan: list[str]) -> None:
        count, wrong = len(task.x), achieved(logits, task.y)
        self.task, self.logits, self.plan = task, logits, plan
        self.verdicts = np.where(wrong, MISCLASSIFIED, UNDECIDED).astype(object)
        self.stage = np.where(wrong, "clean", "").astype(object)
        self.x_adv, self.passed = task.x.copy(), np.zeros(count, np.int32)
        self.margin = np.full(count, -np.inf, np.float32)
        self._lock = threading.Lock()

    def waiting(self, step: int, run: int = 0) -> np.ndarray:
        """For the run of a stage that starts at `step` of the plan."""
        return np.flatnonzero((self.verdicts == UNDECIDED) & (self.passed <= step + run))

    def record_attack(self, step: int, rows: np.ndarray, found: AttackResult) -> None:
        with self._lock:
            self.x_adv[rows[found.success]] = found.x_adv[found.success]
            self._record(step, rows, found.success, BROKEN)

    def record_bounds(self, step: int, rows: np.ndarray, margin: np.ndarray) -> None:
        with self._lock:
            self.margin[rows] = margin
            self._record(step, rows, margin > 0, CERTIFIED)

    def snapshot(self) -> tuple[dict[str, list[str]], dict[str, np.ndarray]]:
        """Names, and arrays that later work does not change, two of which index those names."""
        with self._lock:
            stages, stage = np.unique(self.stage.astype(str), return_inverse=True)
            verdicts, verdict = np.unique(self.verdicts.astype(str), return_inverse=True)
            arrays = {"stage": stage, "verdict": verdict, "passed": self.passed}
            arrays |= {"margin": self.margin, "x_adv": self.x_adv, "logits": self.logits}
            names = {"stages": stages.tolist(), "verdicts": verdicts.tolist(), "plan": self.plan}
            return names, {name: np.array(a, order="C") for name, a in arrays.items()}

    def _record(self, step: int, rows: np.ndarray, decided: Any, verdict: str) -> None:
        self.verdicts[rows[decided]], self.stage[rows[decided]] = verdict, self.plan[step]
        self.passed[rows] = step + 1


@contextmanager
def kept_in(
    path: PathLike | None, state: AuditProgress, *, resume: bool, overwrite: bool
) -> Iterator[None]:
    """Load `state` if asked to, and save it at the start, every 20 seconds, and however it ends."""
    with claimed_checkpoint(path, resume=resume, overwrite=overwrite) as path:
        if path is None:
            yield
            return
        file, ended = _File(path, state), threading.Event()
        if resume and path.exists():
            file.load()
        devices.check_same(checkpoint=(state.passed, state.verdicts == UNDECIDED))
        file.save()

        def save_regularly() -> None:
            # In a thread, because one compilation or one batch can take minutes.
            while not ended.wait(_SAVE_EVERY_SECONDS):
                file.save()

        saver = threading.Thread(target=devices.with_callers_settings(save_regularly), daemon=True)
        saver.start()
        try:
            yield
        finally:
            ended.set()
            saver.join()
            file.save()


class _File:
    def __init__(self, path: Path, state: AuditProgress) -> None:
        self.path, self.state, task = path, state, state.task
        self.subject = {
            "weights": fingerprint(task.model.params),
            "data": fingerprint((task.x, task.y)),
            "threat": f"{type(task.threat).__name__} {fingerprint(task.threat)}",
            "seed": int(task.seed),
        }
        self.code = {"software": identity.software(), "computation": task.computation}
        probes = identity.probes(task)
        self.probes = {"probes": probes, "probe_logits": task.logits(probes)}

    def save(self) -> None:
        names, arrays = self.state.snapshot()
        metadata = {"version": FORMAT_VERSION, **names}
        header = {_METADATA_KEY: json.dumps(metadata | self.subject | self.code)}
        arrays |= {name: np.ascontiguousarray(array) for name, array in self.probes.items()}
        write_atomically(self.path, safetensors.numpy.save(arrays, header), overwrite=True)

    def load(self) -> None:
        metadata = read_metadata(self.path, _METADATA_KEY, FORMAT_VERSION, "audit")
        for name, value in self.subject.items():
            if metadata.get(name) != value:
                raise InputError(f"cannot resume {self.path}: it is an audit with different {name}")
        state, arrays = self.state, safetensors.numpy.load_file(self.path)
        same_software = metadata.get("software") == self.code["software"]
        if not self._behaves_the_same(arrays) or (
            same_software and metadata["computation"] != self.code["computation"]
        ):
            raise InputError(f"cannot resume {self.path}: it is of a different model or threat")
        stage = np.array(metadata["stages"], object)[arrays["stage"]]
        if same_software:
            state.verdicts = np.array(metadata["verdicts"], object)[arrays["verdict"]]
            state.stage, state.x_adv = stage, arrays["x_adv"].copy()
            state.margin, state.passed = arrays["margin"].copy(), arrays["passed"].copy()
            return
        # An example can be checked on today's model and threat. A proof or a failed attack cannot.
        moved = (arrays["x_adv"] != state.x_adv).reshape(len(stage), -1).any(axis=1)
        rows = np.flatnonzero(moved & (state.verdicts == UNDECIDED))
        batch, points = state.task.batch(rows), arrays["x_adv"][rows]
        nearest = batch.threat.project(jnp.asarray(points), batch.x)
        allowed = flat_rows(jnp.isclose(nearest, points, atol=1e-6))
        rows = rows[np.all(allowed, axis=1) & achieved(state.task.logits(points), batch.y)]
        state.stage[rows], state.x_adv[rows] = stage[rows], arrays["x_adv"][rows]
        state.verdicts[rows] = BROKEN

    def _behaves_the_same(self, arrays: dict[str, Any]) -> bool:
        task, stored, logits = self.state.task, arrays["logits"], self.state.logits
        if "probes" in arrays:
            probed = task.logits(arrays["probes"])
            return _close(stored, logits) and _close(arrays["probe_logits"], probed)
        # Version 1 took one output s as (0, s) whatever it was, and dropped an ONNX file's head.
        rows = evenly_spaced(len(stored), 16)
        arguments = task.model.params, task.x[rows]
        with jax.default_matmul_precision("highest"):
            head = heads.read_head(task.model.apply, *arguments)
            cuts = head.program.run(arguments, [*map(head.node_at, range(len(head.links) + 1))])
        widths = [cuts[0].size // len(rows), *(link.width for link in head.links)]
        return any(
            _close(stored[rows, -width:], np.float32(cut).reshape(-1, width)[: len(rows)])
            for cut, width in zip(cuts, widths, strict=True)
        )


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    tolerance = 1e-4 * np.abs(b).max(where=np.abs(b) < 1e30, initial=0)
    return a.shape == b.shape and np.allclose(a, b, 0, tolerance, equal_nan=True)
