"""`jaxrobust attack`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrobust import attacks
from jaxrobust.cli import common, inputs, options
from jaxrobust.runtime import accuracy, run_attack
from jaxrobust.threats import NORMS

_ATTACKS: dict[str, Callable[..., attacks.Attack]] = {
    "pgd": attacks.PGD,
    "fgsm": attacks.FGSM,
    "fast-gradient": attacks.FastGradient,
    "iterative-sign": attacks.IterativeSign,
    "fmn": attacks.FMN,
    "lbfgs": attacks.LBFGS,
    "first-success": attacks.FirstSuccess,
    "square": attacks.Square,
    "apgd": attacks.APGD,
    "fab": attacks.FAB,
    "autoattack": attacks.AutoAttack,
}


def run(command: options.Attack) -> None:
    tuning = common.named(command, "steps", "step_size", "queries", "restarts")
    attack = common.build(command.attack, _ATTACKS[command.attack], **tuning)
    nearest = isinstance(attack, attacks.MinimumNormAttack)
    uncapped = nearest and command.eps is None
    threat = NORMS[command.norm]() if uncapped else common.threat_of(command)
    model = inputs.read_model(command)
    data, index = inputs.read_examples(command, model)
    x, y = data.x, data.y
    known, clean = {"y": y, "index": index}, accuracy(model, x, y)
    settings = common.named(command, "target", "seed", "bfloat16", "batch_size")
    with common.saving_finished_rows(command, known):
        result = run_attack(model, x, y, threat, attack, **settings)
    summary: dict[str, Any] = {"attack": command.attack, **common.describe_threat(threat)}
    summary |= {"examples": len(x), "clean_accuracy": clean}
    caveat = ""
    if nearest:
        summary["failures"] = int((~result.success).sum())
        summary["median_distance"] = float(np.median(result.distance))
        caveat = "Distances are upper bounds: nearer examples may exist."
    if command.target is not None:
        # Missing a target says nothing of robustness: the example may be wrong in another way.
        summary |= {"target": command.target, "success_rate": float(result.success.mean())}
    elif not uncapped:
        summary["robust_accuracy"] = result.robust_accuracy
        caveat = "Robust accuracy is an upper bound: a stronger attack may lower it."
    common.finish_evaluation(command, summary, vars(result) | known, caveat)
