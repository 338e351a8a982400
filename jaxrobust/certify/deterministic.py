"""Prove that no perturbation in a threat changes a prediction."""

from dataclasses import dataclass, field
from typing import get_args

import numpy as np
from jaxtyping import Bool, Float

from jaxrobust.bounds.margins import Effort, Method
from jaxrobust.certify.prover import Prover
from jaxrobust.core.display import Summarised, share
from jaxrobust.core.shapes import InputsLike, LabelsLike
from jaxrobust.errors import check_choice, check_counts, keeping
from jaxrobust.models import ModelLike
from jaxrobust.runtime import Task
from jaxrobust.threats import Threat, check_finite_eps


@dataclass(frozen=True, repr=False)
class BoundCertificate(Summarised):
    """Deterministic evidence, one row per example. A failed proof shows nothing."""

    certified: Bool[np.ndarray, " batch"]
    """The label wins everywhere in the ball and the box."""
    margin: Float[np.ndarray, " batch"]
    """A lower bound on its lead there, after the allowance for rounding; -inf if none is known."""
    labelled: bool = field(default=True, kw_only=True)
    """False if `y` was None. The figures then measure stability, not accuracy."""

    @property
    def certified_accuracy(self) -> float:
        """A lower bound on true robust accuracy."""
        return float(self.certified.mean()) if len(self.certified) else float("nan")

    def _lines(self) -> list[str]:
        return [f"Bounds certify {share(self.certified)} examples.", "The rest may yet be robust."]


def bounds(
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Threat,
    method: Method = "alpha-crown",
    *,
    steps: int = Effort.steps,
    neurons: int = Effort.neurons,
    stop_early: bool = True,
    progress: bool | None = None,
) -> BoundCertificate:
    """Prove that no perturbation changes a prediction, by bounding the model's own operations.

    For each example this bounds from below the least lead of the label's logit over any other,
    `f_y(x') - f_k(x')`, over all x' in the threat. The methods are intervals (Gowal et al.,
    arXiv:1810.12715), CROWN (Zhang et al., arXiv:1811.00866) and CROWN with optimised slopes (Xu et
    al., arXiv:2011.13824). `verify` goes on where they fail.

    Args:
        model: A classifier, or what `as_model` or `load_model` returned.
        x: The inputs.
        y: Their labels. With None the model's predictions stand in, which measures stability.
        threat: Where an attacker may move each input, such as `Linf(0.1)`.
        method: The strongest to try: "ibp", "crown" or "alpha-crown".
        steps: Optimisation steps for each class that is left open.
        neurons: The most neurons per layer whose intervals CROWN tightens, the loosest first.
        stop_early: Leave an example once it is certified. Turn it off for the tightest margins.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        Each example's margin, and whether that is positive.

    Raises:
        UnsupportedOperation: Naming an operation, a type or an effect that cannot be bounded.
        InputError: If the model is seen to do what the graph as read does not.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> proof = jrb.certify.bounds(model, [[0.55], [0.9]], [1, 1], jrb.Linf(0.1))
        >>> print(proof.certified, proof.margin.round(3))
        [False  True] [-0.05  0.3 ]
    """
    check_choice("method", method, get_args(Method))
    check_counts(steps=steps, neurons=neurons)
    task = Task.of(model, x, y, threat).turned().afresh()
    check_finite_eps(task.threat, "a certificate")
    prover, effort, count = Prover(task), Effort(method, steps, neurons, stop_early), len(task.x)
    margins = np.full(count, -np.inf, np.float32)
    result = BoundCertificate(np.zeros(count, bool), margins, labelled=task.labelled)
    finished = np.zeros(count, bool)
    with keeping(lambda: (result, finished)):
        for row, (margin, *_) in prover.outcomes(np.arange(count), effort, progress):
            result.margin[row], result.certified[row], finished[row] = margin, margin > 0, True
    return result
