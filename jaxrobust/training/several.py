"""Several threats at once (Tramèr and Boneh, arXiv:1904.13000), and those of any objective."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PyTree

from jaxrobust.core.shapes import Inputs, RandomKey, Scalar, Targets
from jaxrobust.errors import InputError, check_choice
from jaxrobust.threats import Threat
from jaxrobust.training.objectives import (
    Measured,
    Objective,
    TwoPart,
    as_pytree,
    check_objective,
    in_two_parts,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Several(TwoPart):
    """Several objectives at once, such as one for each threat (arXiv:1904.13000).

    Args:
        objectives: Any that take labels.
        combine: Each example's loss is the "worst" of theirs, or their "mean".

    Examples:
        >>> import jaxrobust as jrb
        >>> threats = jrb.Linf(0.1), jrb.L2(1.5), jrb.L1(10)
        >>> objective = jrb.training.Several([jrb.training.SaddlePoint(t) for t in threats])
    """

    objectives: Sequence[Objective]
    combine: Literal["worst", "mean"] = field(default="worst", metadata={"static": True})

    def __post_init__(self) -> None:
        if not isinstance(self.objectives, Sequence) or not self.objectives:
            raise InputError(f"Several takes a list of objectives, got {self.objectives!r}")
        object.__setattr__(self, "objectives", tuple(map(as_pytree, self.objectives)))

    def check(self) -> None:
        """Refuse settings that would train something else."""
        check_choice("combine", self.combine, ("worst", "mean"))
        for objective in map(_unwrapped, self.objectives):
            check_objective(objective)
            if getattr(objective, "takes_logits", False):
                raise InputError(f"Several takes labels, so it cannot hold {objective!r}")

    def search(
        self, net: nnx.Module, x: Inputs, y: Targets, key: RandomKey, strength: Scalar
    ) -> PyTree:
        keys = jax.random.split(key, len(self.objectives))
        parts = zip(map(in_two_parts, self.objectives), keys, strict=True)
        return [part.search(net, x, y, own, strength) for part, own in parts]

    def measure(
        self, net: nnx.Module, x: Inputs, y: Targets, found: PyTree, strength: Scalar
    ) -> Measured:
        parts = zip(map(in_two_parts, self.objectives), found, strict=True)
        measured = [part.measure(net, x, y, own, strength) for part, own in parts]
        metrics = {f"loss_{place}": loss for place, (loss, _) in enumerate(measured, 1)}
        for place, (_, own) in enumerate(measured, 1):
            metrics |= {f"{name}_{place}": value for name, value in own.items()}
        if survived := [own["robust_accuracy"] for _, own in measured if "robust_accuracy" in own]:
            metrics["robust_accuracy"] = jnp.stack(survived).min(axis=0)
        losses = jnp.stack([loss for loss, _ in measured])
        return losses.max(axis=0) if self.combine == "worst" else losses.mean(axis=0), metrics


def parts_of(objective: Any) -> list[Any]:
    """The single objectives in it, as the user wrote them."""
    if isinstance(objective, Several):
        return [part for own in objective.objectives for part in parts_of(own)]
    return [_unwrapped(objective)]


def threats_of(objective: Any) -> list[Threat]:
    found = (getattr(part, "threat", None) for part in parts_of(objective))
    return [threat for threat in found if threat is not None]


def with_threats(objective: Any, threats: Sequence[Threat]) -> Any:
    """With these in the places of `threats_of(objective)`."""
    left = iter(threats)

    def replaced(own: Any) -> Any:
        if isinstance(own, Several):
            return replace(own, objectives=[replaced(part) for part in own.objectives])
        own = _unwrapped(own)
        return own if getattr(own, "threat", None) is None else replace(own, threat=next(left))

    return replaced(objective)


def _unwrapped(objective: Any) -> Any:
    is_wrapper = isinstance(objective, jax.tree_util.Partial)
    return (
        objective.func if is_wrapper and not (objective.args or objective.keywords) else objective
    )
