"""Lower bounds on a label's lead over each class: by intervals first, and then by CROWN."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.bounds import comparison, crown, through_head
from jaxrobust.bounds.graph import read_layers
from jaxrobust.bounds.intervals import Intervals
from jaxrobust.bounds.layers import Layer
from jaxrobust.bounds.through_head import Known
from jaxrobust.models import Model, heads
from jaxrobust.threats import Threat

Method = Literal["ibp", "crown", "alpha-crown"]

# A first round of CROWN tightens only this many neurons a layer, which proves the easy examples.
_FIRST_NEURONS = 128


@jax.tree_util.register_static
@dataclass(frozen=True)
class Effort:
    """`certify.bounds` describes the fields."""

    method: Method = "alpha-crown"
    steps: int = 40
    neurons: int = 1024


def prove(model: Model, effort: Effort, goal: Array, x: Array, y: Array, threat: Threat) -> Known:
    """Bound one example after another, each until its margins pass `goal` or the effort is spent.

    Each array of `threat` has a row for each example.
    """
    head = comparison.head_for(model, 1, x)
    with jax.default_matmul_precision("highest"):
        layers, ranges = read_layers(head, model.params, x[:1]), through_head.needs_ranges(head)
        examples = x, y, threat
        return lax.map(lambda one: _Example.of(layers, *one).known(effort, goal, ranges), examples)


def interval_margins(model: Model, x: Array, y: Array, threat: Threat) -> Array:
    """For training: the first bounds of `prove`, side by side, with no allowance for rounding."""
    head = heads.read_head(model.apply, model.params, x[:1])
    layers = read_layers(head, model.params, x[:1], rounding=False)

    def margins(x: Array, y: Array, threat: Threat) -> Array:
        example = _Example.of(layers, x, y, threat)
        return example.by_intervals(rounding=False).floors(layers[-1], example.leads, None)

    return jax.vmap(margins)(x, y, threat.take(np.arange(len(x)), x.shape))


class _Round(NamedTuple):
    neurons: Array
    """How many of each layer the next round tightens; 0 when none is left."""
    floors: Array


@dataclass(frozen=True)
class _Example:
    layers: list[Layer]
    x: Array
    threat: Threat
    leads: Array
    """For each class, the weights on the logits that give the label's lead over it."""

    @classmethod
    def of(cls, layers: list[Layer], x: Array, y: Array, threat: Threat) -> "_Example":
        x, threat = jax.tree.map(lambda part: part[None], (x, threat))
        classes = jnp.eye(layers[-1].shape[1], dtype=jnp.float32)
        return cls(layers, x, threat, classes[y] - classes)

    def by_intervals(self, *, rounding: bool) -> crown.Bounds:
        known = Intervals.of(self.layers, self.x, self.threat, rounding=rounding).known
        return crown.Bounds(known, self.x, self.threat)

    def known(self, effort: Effort, goal: Array, with_ranges: bool) -> Known:
        """`with_ranges` bounds each logit's own ends as tightly as the leads."""
        logits, count = self.layers[-1], len(self.leads)
        ends = jnp.eye(count, dtype=jnp.float32)
        rows = jnp.vstack([self.leads, ends, -ends]) if with_ranges else self.leads

        def unfinished(state: _Round) -> Array:
            return (state.neurons > 0) & (state.floors[:count].min() <= goal)

        intervals = self.by_intervals(rounding=True)
        floors = intervals.floors(logits, rows, None)
        if effort.method != "ibp":
            first = jnp.where(goal > 0, effort.neurons, min(_FIRST_NEURONS, effort.neurons))
            step = partial(self._by_crown, effort, goal, rows)
            floors = lax.while_loop(unfinished, step, _Round(jnp.int32(first), floors)).floors
        if with_ranges:
            margins, lower, negated_upper = floors.reshape(3, count)
            return Known(lower, -negated_upper, margins)
        return Known(intervals.known[logits].lower[0], intervals.known[logits].upper[0], floors)

    def _by_crown(self, effort: Effort, goal: Array, rows: Array, state: _Round) -> _Round:
        logits, count, is_last = self.layers[-1], len(self.leads), state.neurons >= effort.neurons
        bounds = crown.tightened(self.layers, self.x, self.threat, state.neurons, effort.neurons)
        floors = jnp.maximum(state.floors, bounds.floors(logits, rows, {}))
        if effort.method == "alpha-crown":
            aim = jnp.where(is_last, goal, -jnp.inf)
            margins = crown.optimise(bounds, logits, self.leads, floors[:count], aim, effort.steps)
            floors = floors.at[:count].max(margins)
        return _Round(jnp.where(is_last, 0, jnp.int32(effort.neurons)), floors)
