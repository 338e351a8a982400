"""Run a model or an attack over a whole data set, with every input checked."""

import jax
import numpy as np
from jaxtyping import Float

from jaxrobust.attacks import (
    PGD,
    Attack,
    AttackResult,
    ParameterSearch,
    SparseEnsemble,
    Stage,
    StagedAttack,
    masking,
)
from jaxrobust.core.checks import check_batch
from jaxrobust.core.shapes import Array, InputsLike, LabelsLike, TargetLike
from jaxrobust.errors import InputError, keeping
from jaxrobust.models import Model, ModelLike, achieved, as_model, labels_for, noise_of, one_draw
from jaxrobust.models.searchable import searchable
from jaxrobust.runtime import devices
from jaxrobust.runtime.batching import batch_size_for
from jaxrobust.runtime.checks import check_model
from jaxrobust.runtime.tasks import Batch, Task, all_logits, placed_model
from jaxrobust.threats import Threat
from jaxrobust.transforms import Transform
from jaxrobust.transforms.threat import Transformed


def run_attack(
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat | Transform,
    attack: Attack | None = None,
    target: TargetLike | None = None,
    seed: int = 0,
    *,
    bfloat16: bool = False,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> AttackResult:
    """Attack every example of a data set, a batch at a time.

    Args:
        model: A classifier, or what `as_model` or `load_model` returned.
        x: The inputs.
        y: Their labels. With None the model's predictions stand in, which measures stability.
        threat: Where an attacker may move each input, such as `Linf(0.1)`. With a
            transformation such as `Rotation(10)`, the attacker chooses its parameters.
        attack: Any from `jaxrobust.attacks`. By default `PGD()`; `SparseEnsemble()` for `L0` and
            `Patch`; and `ParameterSearch()` for a transformation.
        target: The class to aim for, or one for each example. Without it any wrong class will do.
        seed: Each example's draws come from this and its row.
        bfloat16: Take gradients in bfloat16. Logits, and so verdicts, stay float32.
        batch_size: Inputs at once. By default it follows the model's widest layer.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        NumPy arrays with a row for each example, and `robust_accuracy`.

    Raises:
        NoGradient: If the attack needs gradients, and they do not reach the input.
        Interrupted: On Ctrl-C, with the results so far.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> jrb.run_attack(model, [[0.55], [0.9]], [1, 1], jrb.Linf(0.1))
        The attack succeeded on 1 of 2 (50.0%) examples.
        Median distance on success: 0.1.
        A stronger attack may succeed on more.
    """
    if not isinstance(attack, Attack | None):
        raise InputError(f"expected an attack such as jaxrobust.attacks.PGD(), got {attack!r}")
    task, targeted = Task.of(model, x, y, threat, target, seed), target is not None
    threat, attack = task.threat, attack or default_attack(task)
    attack.check(threat, targeted=targeted)
    every_run = attack.candidates(threat, task.classes, targeted=targeted)
    task = task.sharing_alpha(1 + every_run)
    task = task.with_bfloat16_gradients() if bfloat16 else task
    stages = [Stage(type(attack).__name__, attack)]
    if isinstance(attack, StagedAttack):
        stages = attack.stages(threat, task.classes, targeted=targeted)
    count, size = len(task.x), task.batch_size(batch_size)
    if attack.needs_gradients:
        shape = size // devices.local_count() or 1, *task.x.shape[1:]
        searched = searchable(one_draw(task.model))
        masking.refuse_disconnected(searched, jax.ShapeDtypeStruct(shape, "float32"))
    distance, queries = np.full(count, np.inf, np.float32), np.zeros(count, np.int32)
    success, noise = np.zeros(count, bool), noise_of(task.model)
    result = AttackResult(
        task.x.copy(),
        success,
        distance,
        queries,
        labelled=task.labelled,
        alpha=None if noise is None else noise.alpha,
        parameters=threat.no_parameters(count) if isinstance(threat, Transformed) else None,
    )
    runs, flat = np.zeros(count, int), np.zeros(count, bool)

    def survivors(run: int) -> np.ndarray:
        return np.flatnonzero(~result.success)

    with keeping(lambda: (result, result.success | (runs == every_run))):
        for stage in stages:
            for _, rows, found, is_flat in task.attack_survivors(
                stage, survivors, batch_size, progress
            ):
                result.x_adv[rows], result.distance[rows] = found.x_adv, found.distance
                result.queries[rows] += found.queries
                result.success[rows], flat[rows] = found.success, is_flat
                if result.parameters is not None:
                    result.parameters[rows] = found.parameters
                runs[rows] += 1
    if attack.needs_gradients and flat.any():
        logits, is_flat, varies = task.map(_probe_batch, size, "", False)
        masking.refuse(masking.masked(logits, flat & is_flat, varies))
    return result


def default_attack(task: Task) -> Attack:
    if isinstance(task.threat, Transformed):
        return ParameterSearch(task.threat.usual_runs())
    if task.threat.is_sparse:
        return SparseEnsemble(nearest=None) if noise_of(task.model) else SparseEnsemble()
    return PGD()


def predict(
    model: ModelLike, x: InputsLike, *, batch_size: int | None = None
) -> Float[np.ndarray, "batch classes"]:
    """Run a model on a data set, a batch at a time.

    Returns:
        The logits. For a model that returns probabilities, they are those beneath them. For one
        that draws noise, each class's share of 256 draws takes their place.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> jrb.predict(model, [[0.25], [0.75]]).argmax(axis=1)
        array([0, 1])
    """
    x = check_batch(x)
    model = placed_model(model, x)
    check_model(model, x)
    devices.check_same(weights=model, data=x)
    return all_logits(model, x, batch_size_for(model, x, len(x), batch_size))


def accuracy(
    model: ModelLike, x: InputsLike, y: LabelsLike, *, batch_size: int | None = None
) -> float:
    """The share of examples classified correctly, with finite logits.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> jrb.accuracy(model, [[0.25], [0.75]], [1, 1])
        0.5
    """
    model = as_model(model)
    logits = predict(model, x, batch_size=batch_size)
    y = labels_for(model.card, y, *logits.shape)
    return float(np.mean(~achieved(logits, y))) if len(y) else float("nan")


@devices.split_rows
def _probe_batch(model: Model, batch: Batch) -> tuple[Array, Array, Array]:
    return masking.probe(model, batch.x, batch.threat, batch.keys())
