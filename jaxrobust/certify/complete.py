"""Decide each example either way: prove it robust, or find an input that changes its class."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrobust.attacks import PGD, Stage
from jaxrobust.bounds.margins import Effort
from jaxrobust.certify.deterministic import BoundCertificate
from jaxrobust.certify.prover import MEMORY, Prover
from jaxrobust.core.display import share
from jaxrobust.core.shapes import InputsLike, LabelsLike
from jaxrobust.errors import check_positive, keeping
from jaxrobust.models import ModelLike
from jaxrobust.runtime import Task, timing
from jaxrobust.threats import Threat, check_finite_eps

# It only spares the bounds the examples that fall easily. Branches lead to the rest.
_FIRST_ATTACK = Stage("PGD", PGD(steps=20))


@dataclass(frozen=True, repr=False)
class Verification(BoundCertificate):
    """Deterministic evidence either way, one row per example."""

    broken: Bool[np.ndarray, " batch"]
    """The model does not predict the label at `x_adv`. That includes misclassified examples."""
    x_adv: Float[np.ndarray, " batch *features"]
    """An allowed input that shows it; for the other examples, the clean one."""
    branches: Int[np.ndarray, " batch"]
    """How many branches were bounded; 0 where none was needed."""

    @property
    def undecided(self) -> Bool[np.ndarray, " batch"]:
        """Neither certified nor broken, within the time and the memory."""
        return ~(self.certified | self.broken)

    def _lines(self) -> list[str]:
        return [
            f"Certified: {share(self.certified)} examples.",
            f"Broken or misclassified: {share(self.broken)}.",
            f"Undecided: {share(self.undecided)}.",
        ]


def verify(
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat,
    seconds: float | None = 5.0,
    *,
    memory: float = MEMORY,
    progress: bool | None = None,
) -> Verification:
    """Prove that no perturbation changes a prediction, or find one that does.

    A short attack and the cheap `bounds` go first. What they leave is divided by branch and bound
    (Wang et al., arXiv:2103.06624), until a bound closes every branch or one of them leads to an
    adversarial example.

    Args:
        model: A classifier, or what `as_model` or `load_model` returned.
        x: The inputs.
        y: Their labels. With None the model's predictions stand in, which measures stability.
        threat: Where an attacker may move each input, such as `Linf(0.1)`.
        seconds: For each example, after which it is undecided. None sets no limit.
        memory: The same in bytes, for an example's matrices and open branches.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        Which examples are certified and which are broken, with the evidence.

    Raises:
        UnsupportedOperation: Naming an operation, a type or an effect that cannot be bounded.
        InputError: If the model is seen to do what the graph as read does not.

    Examples:
        >>> import jax, jaxrobust as jrb
        >>> model = lambda x: jax.nn.relu(x[:, 0] - 0.4) - 0.1  # Class 1 above 0.5.
        >>> v = jrb.certify.verify(model, [[0.55], [0.9]], [1, 1], jrb.Linf(0.1))
        >>> print(v.certified, v.broken, v.x_adv[0] <= 0.5)
        [False  True] [ True False] [ True]
    """
    timing.deadline_in(seconds)
    check_positive("memory", memory)
    task = Task.of(model, x, y, threat).turned().afresh()
    check_finite_eps(task.threat, "a certificate")
    prover, count = Prover(task), len(task.x)
    certified, broken, finished = np.zeros((3, count), bool)
    margin, branches = np.full(count, -np.inf, np.float32), np.zeros(count, int)
    x_adv = task.x.copy()
    result = Verification(
        certified, margin, broken, task.as_given(x_adv), branches, labelled=task.labelled
    )
    with keeping(lambda: (result, finished)), timing.meanwhile([prover.warm_up]):
        attacked = task.attack_survivors(_FIRST_ATTACK, lambda _: np.arange(count), None, progress)
        for _, rows, found, _ in attacked:
            fallen = rows[found.success]
            x_adv[fallen], broken[fallen] = found.x_adv[found.success], True
            finished[fallen] = True
        left, effort = np.flatnonzero(~broken), Effort.complete()
        for row, one in prover.outcomes(left, effort, progress, seconds=seconds, memory=memory):
            margin[row], broken[row], x_adv[row], branches[row] = one
            certified[row], finished[row] = one.margin > 0, True
    return result
