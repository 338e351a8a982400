"""Interval-bound training (Gowal et al., arXiv:1810.12715), for models that can be certified."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust import heads, losses
from jaxrobust.certify.propagation.graph import read_steps
from jaxrobust.certify.propagation.intervals import Intervals
from jaxrobust.certify.propagation.steps import Affine, Step
from jaxrobust.errors import InputError
from jaxrobust.model import Model, as_model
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
        leads = interval_leads(
            as_model(net), x, y, self.threat.with_eps(self.threat.eps * strength)
        )
        worst = jax.nn.softplus(jax.nn.logsumexp(-leads, axis=1))
        weight = (1 - self.clean_weight) * strength
        return (1 - weight) * losses.cross_entropy(training_logits(net, x), y) + weight * worst


def interval_leads(model: Model, x: Array, y: Array, threat: Threat) -> Array:
    """Lower bounds on each label's lead over each class, (N, K), with no allowance for rounding.

    The layers after the last maximum are linear, so each lead is taken exactly at its worst corner.
    """
    head = heads.read_head(model.apply, model.params, x)
    steps = read_steps(head, model.params, x, rounding=False)
    known = Intervals.of(steps, x, threat, rounding=False).known
    sources = [step for step in steps if not isinstance(step, Affine)]

    def lead(rival: Array) -> Array:
        def tail(corners: list[Array]) -> Array:
            values: dict[Step, Array] = dict(zip(sources, corners, strict=True))
            for step in steps:
                if isinstance(step, Affine):
                    values[step] = step.apply(*(values[operand] for operand in step.inputs))
            return losses.split_logits(values[steps[-1]], y)[0] - values[steps[-1]][:, rival]

        zeros = [jnp.zeros(source.shape, jnp.float32) for source in sources]
        slopes = jax.lax.stop_gradient(jax.grad(lambda corners: tail(corners).sum())(zeros))
        corners = [
            jnp.where(slope > 0, known[source].lower, known[source].upper)
            for source, slope in zip(sources[1:], slopes[1:], strict=True)
        ]
        return jnp.where(y == rival, jnp.inf, tail([threat.extreme(-slopes[0], x), *corners]))

    return jax.vmap(lead, out_axes=1)(jnp.arange(steps[-1].shape[1]))
