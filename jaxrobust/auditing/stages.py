"""The attacks that an audit runs in stages: beside its own search, or in its place."""

from typing import Literal

from jaxrobust.attacks import (
    FMN,
    AutoAttack,
    ParameterSearch,
    SigmaZero,
    SparseEnsemble,
    SparsePGD,
    SparseRS,
    Square,
    Stage,
    StagedAttack,
)
from jaxrobust.attacks.climb import ClimbRun
from jaxrobust.errors import InputError
from jaxrobust.models import noise_of
from jaxrobust.runtime import Task
from jaxrobust.threats import NORMS
from jaxrobust.transforms.threat import Transformed

EffortName = Literal["quick", "standard", "thorough"]

MOST_CANDIDATES = 512
"""More than the runs of all efforts together, so that a resumed audit keeps its confidence."""

_SPARSE = {
    "quick": SparseEnsemble(SparsePGD(30, targets=0), SigmaZero(100), SparseRS(200)),
    "standard": SparseEnsemble(SparsePGD(40), SigmaZero(250), SparseRS(3000)),
    "thorough": SparseEnsemble(SparsePGD(100, restarts=4), SigmaZero(2500), SparseRS(20_000)),
}
# Multiples of the usual runs.
_TRANSFORMED = {"quick": 0.5, "standard": 2, "thorough": 8}
# Steps against any rival; the likely rivals, and the steps against each; queries.
_NOISY = {"quick": (20, 1, 10, 25), "standard": (60, 9, 15, 100), "thorough": (200, 9, 100, 2000)}


def needs_stages_alone(task: Task) -> bool:
    """The audit's own search moves features, and compares logits that must not vary."""
    return isinstance(task.threat, Transformed) or noise_of(task.model) is not None


def first_stages(task: Task, effort: EffortName) -> list[Stage]:
    """Those that the upper end waits for."""
    attack: StagedAttack
    is_noisy = noise_of(task.model) is not None
    if isinstance(task.threat, Transformed):
        attack = ParameterSearch(int(_TRANSFORMED[effort] * task.threat.usual_runs()))
    elif task.threat.is_sparse:
        whole = _SPARSE[effort]
        attack = SparseEnsemble(whole.by_gradients, None, whole.by_queries) if is_noisy else whole
    else:
        return _noisy_stages(task, effort) if is_noisy else []
    return attack.stages(task.threat, task.classes, targeted=False)


def published_stages(task: Task) -> list[Stage]:
    """AutoAttack's, with its own draws, and FMN. There are none for a threat that they decline."""
    try:
        *by_gradients, square = AutoAttack().stages(task.threat, task.classes, targeted=False)
    except InputError:
        return []
    return [*by_gradients, Stage("FMN", FMN()), square]


def _noisy_stages(task: Task, effort: EffortName) -> list[Stage]:
    steps, targets, targeted_steps, queries = _NOISY[effort]
    targets = min(targets, task.classes - 1) * (task.classes > 2)
    stages = [Stage("PGD", ClimbRun(steps, targets, targeted_steps), 1 + targets)]
    return stages + [Stage("Square", Square(queries))] * (task.threat.name in NORMS)
