"""Interval-bound training (Gowal et al., arXiv:1810.12715), for models that can be certified."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jaxrobust import losses
from jaxrobust.certify.deterministic import interval_margins
from jaxrobust.errors import InputError
from jaxrobust.model import as_model
from jaxrobust.threats import Threat
from jaxrobust.training.objectives import training_logits


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IntervalBound:
    """Cross-entropy on the worst logits that intervals allow, mixed with the clean loss.

    The clean loss's weight falls from 1 to `clean_weight` as eps ramps up. Use a ramp of about
    half the run: without one, training tends to collapse to a constant.
    """

    threat: Threat
    clean_weight: float = 0.25

    def check(self) -> None:
        if not 0 <= self.clean_weight < 1:
            raise InputError(
                f"clean_weight must be at least 0 and below 1, got {self.clean_weight}"
            )

    def __call__(self, net: Any, x: Array, y: Array, key: Array, strength: Array) -> Array:
        leads = interval_margins(
            as_model(net), x, y, self.threat.with_eps(self.threat.eps * strength)
        )
        worst = jax.nn.softplus(jax.nn.logsumexp(-leads, axis=1))
        weight = (1 - self.clean_weight) * strength
        return (1 - weight) * losses.cross_entropy(training_logits(net, x), y) + weight * worst
