"""Interval bounds (Gowal et al., arXiv:1810.12715), widened to allow for rounding."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrobust.certify.propagation.graph import Affine, Maximum, Step
from jaxrobust.threats import Threat

ALLOWANCE = 2.0**-18
"""Each operation may be off by this share of the sum of its terms' magnitudes: 64 roundings."""


class Interval(NamedTuple):
    lower: Array
    upper: Array
    noise: Array | None = None
    """The allowance for this step's own rounding."""
    radius: Any = None
    """While values are only a rescaled input: an L2 bound on their distance from `anchor`."""
    anchor: Any = None

    @property
    def magnitude(self) -> Array:
        return jnp.maximum(jnp.abs(self.lower), jnp.abs(self.upper))


def input_interval(x: Array, threat: Threat, allowance: float) -> Interval:
    box = Interval(threat.clip(x - threat.eps), threat.clip(x + threat.eps))
    noise = allowance * box.magnitude if allowance else None
    if threat.order == math.inf:
        return box._replace(noise=noise)
    return box._replace(noise=noise, radius=threat.eps, anchor=x)


def step_interval(step: Step, known: dict[Step, Interval], allowance: float) -> Interval:
    inputs = [known[operand] for operand in step.inputs]
    if isinstance(step, Maximum) and step.pooling:
        source, pool = step.pooling
        return Interval(pool(known[source].lower), pool(known[source].upper))
    if isinstance(step, Maximum):
        a, b = inputs[1:] or (inputs[0], Interval(jnp.float32(0), jnp.float32(0)))
        return Interval(jnp.maximum(a.lower, b.lower), jnp.maximum(a.upper, b.upper))
    assert isinstance(step, Affine)
    first, noise = inputs[0], None
    if step.rounds:
        centre = step.apply(*((i.lower + i.upper) / 2 for i in inputs))
        spread = step.absolute(*((i.upper - i.lower) / 2 for i in inputs))
        lower, upper = centre - spread, centre + spread
    else:
        lower, upper = (
            step.apply(*(i.lower for i in inputs)),
            step.apply(*(i.upper for i in inputs)),
        )
    if first.radius is not None and step.row_norms is not None:
        at_anchor, reach = step.apply(first.anchor), first.radius * step.row_norms()
        lower, upper = jnp.maximum(lower, at_anchor - reach), jnp.minimum(upper, at_anchor + reach)
    if step.rounds and allowance:
        noise = allowance * (step.absolute(*(i.magnitude for i in inputs)) + jnp.abs(centre))
        lower, upper = lower - noise, upper + noise
    if first.radius is None or step.stretch is None:
        return Interval(lower, upper, noise)
    radius = first.radius * step.stretch + (0 if noise is None else jnp.linalg.norm(noise.ravel()))
    return Interval(lower, upper, noise, radius, step.apply(first.anchor))


def all_intervals(
    steps: list[Step], x: Array, threat: Threat, allowance: float
) -> dict[Step, Interval]:
    known = {steps[0]: input_interval(x, threat, allowance)}
    for step in steps[1:]:
        known[step] = step_interval(step, known, allowance)
    return known
