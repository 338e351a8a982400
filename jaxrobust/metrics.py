"""Summaries of one run of a minimum-norm attack."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxrobust.core.checks import check_batch, check_labels
from jaxrobust.core.shapes import Float64, InputsLike, LabelsLike, Numbers
from jaxrobust.errors import InputError

if TYPE_CHECKING:
    from jaxrobust.attacks import AttackResult
    from jaxrobust.threats import Threat


def accuracy_curve(result: "AttackResult", threat: "Threat", eps: Numbers) -> Float64:
    """The share of examples that survive at each radius: an upper bound on robust accuracy.

    Args:
        result: Of a minimum-norm attack.
        threat: The one that was attacked. Nothing is known past its eps, so that is refused.
        eps: The radii.

    Returns:
        A share for each radius.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> result = jrb.run_attack(model, [[0.6], [0.9]], [1, 1], jrb.L2(), jrb.attacks.FMN())
        >>> jrb.metrics.accuracy_curve(result, jrb.L2(), [0.05, 0.2, 0.45])
        array([1. , 0.5, 0. ])
    """
    radii = np.asarray(eps, np.float32)
    if not (np.isfinite(radii) & (radii >= 0)).all():
        raise InputError("eps must be finite, and zero or positive")
    if (radii > (cap := np.min(threat.radius(result.x_adv), initial=np.inf))).any():
        raise InputError(f"the attack stopped at {cap:g}, below {radii.max():g}")
    distances = np.sort(np.nan_to_num(result.distance, nan=0.0, posinf=np.inf))
    return 1 - np.searchsorted(distances, radii, side="right") / len(distances)


def distortion(x: InputsLike, result: "AttackResult") -> dict[str, Float[np.ndarray, " batch"]]:
    """Each example's perturbation in several measures, all infinite where the attack failed.

    They are "l1", "l2", "linf", "rms", "l1_per_pixel" and "l2_per_pixel".
    """
    x = check_batch(x)
    if x.shape != result.x_adv.shape:
        raise InputError(f"x has shape {x.shape}, and the attacked inputs {result.x_adv.shape}")
    size = math.prod(x.shape[1:])
    delta = (np.asarray(result.x_adv) - x).reshape(len(x), size)
    l1, l2, linf = (np.linalg.norm(delta, order, axis=1) for order in (1, 2, np.inf))
    measures = {"l1": l1, "l2": l2, "linf": linf, "rms": l2 / size**0.5}
    measures |= {"l1_per_pixel": l1 / size, "l2_per_pixel": l2 / size}
    return {name: np.where(result.success, values, np.inf) for name, values in measures.items()}


@dataclass(frozen=True)
class ClassDistortion:
    """The mean and median of each measure of `distortion`, over the examples of one class.

    A failure counts as infinite: one makes the means infinite, and half make the medians so.
    """

    examples: int
    failures: int
    at_zero: int
    """Examples that met the attack's goal unperturbed. They count as 0."""
    mean: dict[str, float]
    median: dict[str, float]


def class_distortion(
    x: InputsLike, y: LabelsLike, result: "AttackResult"
) -> dict[int, ClassDistortion]:
    """The measures of `distortion`, summarised for each label in `y`."""
    measures, y = distortion(x, result), check_labels(y, len(result.success))

    def summarise(rows: np.ndarray) -> ClassDistortion:
        return ClassDistortion(
            examples=int(rows.sum()),
            failures=int(np.isinf(measures["linf"][rows]).sum()),
            at_zero=int((measures["linf"][rows] == 0).sum()),
            mean={name: float(values[rows].mean()) for name, values in measures.items()},
            median={name: float(np.median(values[rows])) for name, values in measures.items()},
        )

    return {int(label): summarise(y == label) for label in np.unique(y)}
