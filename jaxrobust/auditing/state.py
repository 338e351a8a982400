"""An audit in progress, and the file from which it resumes."""

import json
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

from jaxrobust import devices
from jaxrobust.arrays import fingerprint
from jaxrobust.errors import InputError
from jaxrobust.evaluate import Task
from jaxrobust.io.checkpoints import read_metadata
from jaxrobust.io.files import PathLike, check_writable, write_atomically

FORMAT_VERSION = 1
_METADATA_KEY = "jaxrobust-audit"
_SAVE_EVERY_SECONDS = 20


class State:
    """`passed` counts the steps of `plan` that each example has been through."""

    def __init__(
        self,
        task: Task,
        logits: np.ndarray,
        plan: list[str],
        path: PathLike | None,
        *,
        resume: bool,
        overwrite: bool,
    ) -> None:
        count = len(task.x)
        self.stage = np.full(count, "", object)
        self.x_adv, self.passed = task.x.copy(), np.zeros(count, np.int32)
        self.margin = np.full(count, -np.inf, np.float32)
        self.logits, self.plan, self.path, self.saved_at = logits, plan, path, time.monotonic()
        if path is None:
            if resume:
                raise InputError("resume needs the checkpoint to resume from")
            return
        check_writable(path, overwrite=resume or overwrite)
        self.identity = {
            "weights": fingerprint(task.model.params),
            "data": fingerprint((task.x, task.y)),
            "threat": f"{type(task.threat).__name__} {fingerprint(task.threat)}",
            "seed": task.seed,
        }
        if resume and Path(path).exists():
            self._load(path)
        devices.check_same(checkpoint=(self.passed, self.stage == ""))

    def waiting(self, step: int) -> np.ndarray:
        return np.flatnonzero((self.stage == "") & (self.passed <= step))

    def save(self, *, only_if_due: bool = False) -> None:
        if self.path is None or (
            only_if_due and time.monotonic() < self.saved_at + _SAVE_EVERY_SECONDS
        ):
            return
        names, codes = np.unique(self.stage.astype(str), return_inverse=True)
        metadata = {"version": FORMAT_VERSION, "stages": names.tolist(), "plan": self.plan}
        arrays = {"stage": codes, "passed": self.passed, "margin": self.margin}
        arrays |= {"x_adv": self.x_adv, "logits": self.logits}
        header = {_METADATA_KEY: json.dumps({**metadata, **self.identity})}
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        write_atomically(self.path, safetensors.numpy.save(contiguous, header), overwrite=True)
        self.saved_at = time.monotonic()

    def _load(self, path: PathLike) -> None:
        metadata = read_metadata(Path(path), _METADATA_KEY, FORMAT_VERSION, "audit")
        for name, value in self.identity.items():
            if metadata.get(name) != value:
                raise InputError(f"cannot resume {path}: it is an audit with different {name}")
        arrays = safetensors.numpy.load_file(path)
        tolerance = 1e-4 * np.abs(np.nan_to_num(self.logits)).max()
        if not np.allclose(arrays["logits"], self.logits, 0, tolerance, equal_nan=True):
            raise InputError(f"cannot resume {path}: it is an audit of a different model")
        self.stage = np.array(metadata["stages"], object)[arrays["stage"]]
        self.x_adv, self.margin = arrays["x_adv"].copy(), arrays["margin"].copy()
        # Verdicts hold under any plan, but positions in another plan mean nothing.
        if metadata["plan"] == self.plan:
            self.passed = arrays["passed"].copy()
