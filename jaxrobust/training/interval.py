"""Objectives that use interval bounds, for models that can be certified."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import PyTree

from jaxrobust import losses
from jaxrobust.attacks import FGSM, Attack
from jaxrobust.bounds.intervals import Ranges, interval_ranges, over_rivals
from jaxrobust.core.rows import take_rows
from jaxrobust.core.shapes import Inputs, RandomKey, Scalar, Targets
from jaxrobust.errors import InputError, check_positive, check_share
from jaxrobust.models import as_model
from jaxrobust.threats import Threat
from jaxrobust.training.batch_statistics import remembering_batches
from jaxrobust.training.objectives import (
    Measured,
    SaddlePoint,
    TwoPart,
    hardened,
    is_right,
    ramped,
    training_logits,
)

# eps grows as this power of the step for this share of the ramp, and then linearly.
_POWER, _CURVED_SHARE = 4, 0.25
# With less of eps than this, the widths that the penalty compares would be only rounding.
_LEAST_SHARE = 1e-3
# The warm-up leaves alone any ratio that is above this.
_TOLERANCE = 0.5
_TINY = 1e-12
# Its means are taken over this many of a batch. All of them would cost a quarter of the step.
_PENALISED = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IntervalBound(TwoPart):
    """Cross-entropy on the worst logits that intervals allow, for a model that can be certified.

    Gowal et al., arXiv:1810.12715. Use a ramp of about half the run: without one, training tends to
    collapse to a constant.

    Args:
        threat: What to train against.
        clean_weight: The weight of the clean loss falls from 1 to this as eps ramps up.
    """

    threat: Threat
    clean_weight: float = 0.25
    uses_intervals: ClassVar[bool] = True

    def check(self) -> None:
        """Refuse settings that would train something else."""
        check_share("clean_weight", self.clean_weight)

    def measure(
        self, net: nnx.Module, x: Inputs, y: Targets, found: PyTree, strength: Scalar
    ) -> Measured:
        logits, ranges = _logits_and_ranges(net, x, x, y, ramped(self.threat, strength))
        worst, metrics = _interval_loss(ranges, y)
        weight = (1 - self.clean_weight) * strength
        loss = (1 - weight) * losses.cross_entropy(logits, y) + weight * worst
        return loss, metrics | {"accuracy": is_right(logits, y)}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixedBound(TwoPart):
    """A mixture of the loss under attack, which is too low, and that of intervals, too high.

    This is MTL-IBP (De Palma et al., arXiv:2305.13991), with the warm-up of Shi et al.
    (arXiv:2103.17268): eps starts slowly, and until it is full a penalty keeps intervals narrow
    and ReLUs balanced between on and off. Use `nets.CertifiableCNN`, and a ramp of a third of the
    run.

    Args:
        threat: What to train against.
        interval_weight: From 0 to 1. More is easier to certify, and less is more accurate.
        attack: Finds the adversarial loss. By default one step of eps from a random start.
        warm_up: The weight of the penalty, which falls to 0 as eps ramps up.
    """

    threat: Threat
    interval_weight: float = 0.5
    attack: Attack = field(default=FGSM(random_start=True))
    warm_up: float = 0.5
    uses_intervals: ClassVar[bool] = True

    def check(self) -> None:
        """Refuse settings that would train something else."""
        SaddlePoint(self.threat, self.attack).check()
        check_positive("warm_up", self.warm_up, zero=True)
        check_positive("interval_weight", self.interval_weight)
        if self.interval_weight > 1:
            raise InputError(f"interval_weight must be at most 1, got {self.interval_weight}")

    def search(
        self, net: nnx.Module, x: Inputs, y: Targets, key: RandomKey, strength: Scalar
    ) -> PyTree:
        return SaddlePoint(self.threat, self.attack).search(net, x, y, key, _eased(strength))

    def measure(
        self, net: nnx.Module, x: Inputs, y: Targets, found: PyTree, strength: Scalar
    ) -> Measured:
        share = _eased(strength)
        logits, ranges = _logits_and_ranges(net, found, x, y, ramped(self.threat, share))
        worst, metrics = _interval_loss(ranges, y)
        attacked = losses.cross_entropy(logits, y)
        loss = (1 - self.interval_weight) * attacked + self.interval_weight * worst
        penalty = warm_up_penalty(take_rows(ranges, slice(_PENALISED)))
        loss += self.warm_up * (1 - share) * penalty
        return loss, metrics | {"robust_accuracy": is_right(logits, y), "attacked_loss": attacked}


def _logits_and_ranges(
    net: nnx.Module, shown: Array, x: Array, y: Array, threat: Threat
) -> tuple[Array, Ranges]:
    """The logits of `shown`, and intervals round `x` under that batch's statistics."""
    net = remembering_batches(net)
    logits = training_logits(net, shown)
    return logits, interval_ranges(as_model(net), x, hardened(y), threat)


def _interval_loss(ranges: Ranges, y: Array) -> Measured:
    loss = losses.cross_entropy(-ranges.leads, y)
    holds = (over_rivals(ranges.leads, hardened(y)) > 0).all(axis=1)
    return loss, {"interval_loss": loss, "interval_accuracy": holds}


def _eased(strength: Any) -> Array:
    """From 0 to 1, with no kink where the curve meets the line."""
    joint = _CURVED_SHARE / (_CURVED_SHARE + _POWER * (1 - _CURVED_SHARE))
    line = 1 - (1 - joint) * (1 - strength) / (1 - _CURVED_SHARE)
    curve = jnp.maximum(joint * (strength / _CURVED_SHARE) ** _POWER, _LEAST_SHARE)
    return jnp.where(strength < _CURVED_SHARE, curve, line)


def warm_up_penalty(ranges: Ranges) -> Array:
    """For intervals far wider than the input's, and for ReLUs that are mostly on or mostly off."""
    input_width, total = jnp.mean(ranges.input[1] - ranges.input[0]), jnp.float32(0)
    for lower, upper in ranges.relus:
        total += _shortfall(input_width, jnp.mean(upper - lower))
        centre = (lower + upper) / 2
        for size in jnp.abs(centre), (centre - centre.mean()) ** 2:
            on, off = (jnp.sum(size, where=side) for side in (lower > 0, upper < 0))
            imbalance = _shortfall(jnp.minimum(on, off), jnp.maximum(on, off))
            total += jnp.where((on > 0) & (off > 0), imbalance, 0)
    return total / max(len(ranges.relus), 1)


def _shortfall(part: Array, whole: Array) -> Array:
    return jax.nn.relu(1 - (part + _TINY) / (whole + _TINY) / _TOLERANCE)
