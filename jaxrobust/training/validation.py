"""Measuring a network on held-out examples after each epoch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx
from jax import Array
from scipy import special

from jaxrobust.attacks import PGD, Attack, SparseEnsemble, SparsePGD, SparseRS
from jaxrobust.bounds.intervals import interval_margins
from jaxrobust.core.checks import check_batch, check_soft_labels
from jaxrobust.core.rows import fingerprint
from jaxrobust.core.shapes import InputsLike, LabelsLike
from jaxrobust.errors import InputError, NoGradient, check_count
from jaxrobust.models import Model, as_model
from jaxrobust.runtime import check_model, devices, predict, run_attack
from jaxrobust.runtime.tasks import Batch, Task
from jaxrobust.threats import Threat, check_inputs
from jaxrobust.training.objectives import SaddlePoint, hardened, is_right
from jaxrobust.training.several import parts_of, threats_of

# A collapse: training's own attack leaves at least this share of the clean accuracy, and the
# validation attack takes away at least this share of that, and this many points.
_SEEMS_ROBUST, _LOST_SHARE, _LOST_ACCURACY = 0.75, 0.5, 0.2
_USUAL = PGD(20)
# PGD alone would miss most of what breaks a network that was trained against it.
_FOR_SPARSE = SparseEnsemble(SparsePGD(20, targets=0), None, SparseRS(200))


@dataclass(frozen=True, eq=False)
class Validation:
    """Held-out examples, for when `validation=(x, y)` does not say enough.

    Args:
        x: Inputs that are not trained on. Never the test set, since they choose the network.
        y: Their labels.
        threat: One or several, all of which an example must survive. By default the objective's.
        attack: Measures robust accuracy. By default `PGD(20)`, or for `L0` and `Patch` a short
            `SparseEnsemble`.
        stop_on_collapse: Whether to stop if the network learns to foil only training's attack.
    """

    x: InputsLike
    y: LabelsLike
    threat: Threat | Sequence[Threat] | None = None
    attack: Attack | None = None
    stop_on_collapse: bool = True


class Validator:
    """A `Validation` that has passed every check, so that none fails after an epoch's work."""

    def __init__(self, given: Any, objective: Any, net: nnx.Module, shape: tuple[int, ...]) -> None:
        """`shape` is that of the training inputs."""
        if isinstance(given, tuple | list) and len(given) == 2:
            given = Validation(*given)
        if not isinstance(given, Validation):
            raise InputError("validation must be a pair (x, y), or a training.Validation")
        if not isinstance(given.attack, Attack | None):
            raise InputError(f"expected an attack such as attacks.PGD(20), got {given.attack!r}")
        self._attack, self.stop_on_collapse = given.attack, given.stop_on_collapse
        self.x = check_batch(given.x, "the validation x")
        check_count("the number of validation examples", len(self.x))
        classes = check_model(as_model(net), self.x)
        self.y = hardened(check_soft_labels(given.y, len(self.x), classes, "the validation y"))
        self.threats = _threats(given.threat, objective, shape)
        for threat in self.threats:
            check_inputs(self.x, threat, "the validation x")
            self._attack_for(threat).check(threat, targeted=False)
        parts = parts_of(objective)
        self.uses_intervals = any(getattr(part, "uses_intervals", False) for part in parts)
        self.own_attack = None
        if len(parts) == len(self.threats) == 1 and isinstance(parts[0], SaddlePoint):
            self.own_attack = parts[0].attack

    def settings(self) -> dict[str, Any]:
        """What a checkpoint records."""
        threats: dict[Any, Any] = {"count": len(self.threats), **dict(enumerate(self.threats, 1))}
        rest = {"validation_threat": threats, "validation_attack": self._attack or _USUAL}
        return {"validation": fingerprint((self.x, self.y)), **rest}

    def measure(self, net: nnx.Module, seed: int, *, is_ramping: bool) -> dict[str, Any]:
        model = as_model(net)
        logits = np.float64(predict(model, self.x))
        loss = special.logsumexp(logits, axis=1) - logits[np.arange(len(self.y)), self.y]
        found = {"accuracy": is_right(logits, self.y), "loss": loss}
        if survived := [self._survivors(model, t, self._attack_for(t), seed) for t in self.threats]:
            found["robust_accuracy"] = np.all(survived, axis=0)
        if len(survived) > 1:
            found |= {f"robust_accuracy_{n}": own for n, own in enumerate(survived, 1)}
        if self.uses_intervals:
            held = [self._held_by_intervals(model, threat) for threat in self.threats]
            found["interval_accuracy"] = np.all(held, axis=0)
        if self.own_attack is not None:
            found["own_attack_accuracy"] = self._survivors(
                model, self.threats[0], self.own_attack, seed
            )
        means = {name: float(np.mean(values)) for name, values in found.items()}
        figures: dict[str, Any] = {f"validation_{name}": mean for name, mean in means.items()}
        if self.own_attack is not None:
            figures["collapsed"] = not is_ramping and _has_collapsed(means)
        return figures

    def _attack_for(self, threat: Threat) -> Attack:
        return self._attack or (_FOR_SPARSE if threat.is_sparse else _USUAL)

    def _survivors(self, model: Model, threat: Threat, attack: Attack, seed: int) -> np.ndarray:
        try:
            result = run_attack(model, self.x, self.y, threat, attack, seed=seed, progress=False)
        except NoGradient as error:
            warnings.warn(f"validation counts no example as robust: {error}", stacklevel=1)
            return np.zeros(len(self.x), bool)
        return ~np.asarray(result.success)

    def _held_by_intervals(self, model: Model, threat: Threat) -> np.ndarray:
        task = Task.of(model, self.x, self.y, threat)
        return task.map(_least_leads, task.batch_size(None), "", False) > 0


def _threats(given: Any, objective: Any, shape: tuple[int, ...]) -> list[Threat]:
    if given is not None:
        return list(given) if isinstance(given, Sequence) else [given]
    if any(threat.varies_by_example(shape) for threat in threats_of(objective)):
        raise InputError(
            "the objective's threat has a row for each training example, so validation needs its "
            "own: pass validation=training.Validation(x, y, threat)"
        )
    return [threat.aligned(shape) for threat in threats_of(objective)]


def _has_collapsed(means: dict[str, float]) -> bool:
    """Catastrophic overfitting (Wong et al., arXiv:2001.03994), which may come in any epoch."""
    own = means["own_attack_accuracy"]
    lost = own - means["robust_accuracy"]
    seems_robust = own >= _SEEMS_ROBUST * means["accuracy"]
    return seems_robust and lost >= max(_LOST_SHARE * own, _LOST_ACCURACY)


@devices.split_rows
def _least_leads(model: Model, batch: Batch) -> Array:
    return interval_margins(model, batch.x, batch.y, batch.threat).min(axis=1)
