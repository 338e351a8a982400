"""A model as attacks see it: the same predictions, with as little as can be to hide a gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import Array

from jaxrobust.models import heads
from jaxrobust.models.heads import refusals
from jaxrobust.models.model import Model, StaticPartial
from jaxrobust.models.straight_through import StraightThrough


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Searchable(Model):
    def __call__(self, x: Any) -> Array:
        """The logits beneath the whole head, with gradients that pass straight through steps."""
        return self.apply(self.params, x)


def searchable(model: Model, *, straight_through: bool = True) -> Searchable:
    if isinstance(model, Searchable):
        return model
    return Searchable(StaticPartial(_reopened, (model.apply, straight_through)), model.params)


def has_steps(model: Model, x: Any) -> bool:
    """Whether `searchable` gives the model any gradient that it does not have itself."""
    head = heads.read_head(model.apply, model.params, x)
    return bool(StraightThrough(head.program, head.node_at(head.for_attacks), True).opened)


def _reopened(how: tuple[Callable[..., Array], bool], params: Any, x: Array) -> Array:
    apply, straight_through = how
    return _opened(Model(apply, params), x, straight_through)


# Attacks call their model in many places, and jit has it read only once.
@partial(jax.jit, static_argnums=2)
def _opened(model: Model, x: Array, straight_through: bool) -> Array:
    head = heads.read_head(model.apply, model.params, x)
    refusals.check_operations(head)
    depth = head.for_attacks
    steps = StraightThrough(head.program, head.node_at(depth), straight_through)
    return head.run(depth, (model.params, x), opened=steps.opened, interpreter=steps.run).logits
