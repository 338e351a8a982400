"""Interval-bound training (Gowal et al., arXiv:1810.12715), for models that can be certified."""

from dataclasses import dataclass

import jax
from flax import nnx

from jaxrobust import losses
from jaxrobust.bounds.intervals import interval_margins
from jaxrobust.core.shapes import Inputs, Labels, PerExample, RandomKey, Scalar
from jaxrobust.errors import InputError
from jaxrobust.models import as_model
from jaxrobust.threats import Threat
from jaxrobust.training.objectives import ramped, training_logits


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IntervalBound:
    """Cross-entropy on the worst logits that intervals allow, for a model that can be certified.

    Gowal et al., arXiv:1810.12715. Use a ramp of about half the run: without one, training tends to
    collapse to a constant.

    Args:
        threat: What to train against.
        clean_weight: The weight of the clean loss falls from 1 to this as eps ramps up.
    """

    threat: Threat
    clean_weight: float = 0.25

    def check(self) -> None:
        """Refuse settings that would train something else."""
        if not 0 <= self.clean_weight < 1:
            raise InputError(
                f"clean_weight must be at least 0 and below 1, got {self.clean_weight}"
            )

    def __call__(
        self, net: nnx.Module, x: Inputs, y: Labels, key: RandomKey, strength: Scalar
    ) -> PerExample:
        leads = interval_margins(as_model(net), x, y, ramped(self.threat, strength))
        worst = jax.nn.softplus(jax.nn.logsumexp(-leads, axis=1))
        weight = (1 - self.clean_weight) * strength
        return (1 - weight) * losses.cross_entropy(training_logits(net, x), y) + weight * worst
