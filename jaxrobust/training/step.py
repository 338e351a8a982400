"""One jitted training step, for any NNX module, optax optimiser and objective."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import PyTree, Real

from jaxrobust.compiler import Routed
from jaxrobust.core.shapes import Array, Inputs, RandomKey, Scalar
from jaxrobust.models import evaluation_view
from jaxrobust.models.precision import in_bfloat16
from jaxrobust.training.objectives import Objective
from jaxrobust.transforms import Transform


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """Everything that training changes."""

    graph: nnx.GraphDef = field(metadata={"static": True})
    optimizer: optax.GradientTransformation = field(metadata={"static": True})
    params: nnx.State
    statistics: nnx.State
    streams: nnx.State
    optimizer_state: optax.OptState
    step: Scalar

    @classmethod
    def create(cls, net: nnx.Module, optimizer: optax.GradientTransformation) -> "TrainState":
        """Start from a copy of `net`."""
        flags = {"deterministic": False, "use_running_average": False}
        net = nnx.view(nnx.clone(net), raise_if_not_found=False, **flags)
        net.train()
        graph, *parts = nnx.split(net, nnx.Param, nnx.RngState, ...)
        params, streams, statistics = parts
        optimizer_state = optimizer.init(nnx.to_pure_dict(params))
        return cls(graph, optimizer, params, statistics, streams, optimizer_state, jnp.int32(0))

    @property
    def net(self) -> nnx.Module:
        """The trained module, in evaluation mode."""
        net = nnx.merge(self.graph, self.params, self.statistics, self.streams, copy=True)
        return evaluation_view(net)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recipe:
    """The objective, and the numbers round it. Those are traced, so new values compile nothing."""

    objective: Objective
    ramp_steps: float = 0.0
    """The objective's strength grows linearly to 1 over this many steps."""
    weight_decay: float = 0.0
    """Times the sum of squares of every parameter with two or more axes, added to the loss."""
    l1_decay: float = 0.0
    """The same with absolute values."""
    augment: Transform | None = None
    """Applied to each example, with a fresh draw, before the objective."""
    bfloat16: bool = field(default=False, metadata={"static": True})
    """Round the operands of products and convolutions. Weights and their updates stay float32."""

    def __post_init__(self) -> None:
        is_pytree = not jax.tree_util.all_leaves([self.objective])
        if callable(self.objective) and not is_pytree:
            object.__setattr__(self, "objective", jax.tree_util.Partial(self.objective))


@jax.jit
def train_step(
    state: TrainState,
    recipe: Recipe,
    x: Inputs,
    y: PyTree[Real[Array, "batch ..."]],
    key: RandomKey,
) -> tuple[TrainState, Scalar]:
    """Return the next state and the batch's loss. Draws depend only on `key` and the step."""
    step_key = jax.random.fold_in(key, state.step)
    objective_key, stream_key, augment_key = jax.random.split(step_key, 3)
    strength = jnp.minimum((state.step + 1) / jnp.maximum(recipe.ramp_steps, 1), 1.0)
    streams = _reseed(state.streams, stream_key)
    if recipe.augment is not None:
        x = jax.vmap(recipe.augment)(jax.random.split(augment_key, len(x)), x)

    def total_loss(params: dict[Any, Any]) -> tuple[Array, nnx.State]:
        filled = _filled(state.params, params)
        net = nnx.merge(state.graph, filled, state.statistics, streams, copy=True)
        loss = jnp.mean(recipe.objective(net, x, y, objective_key, jnp.float32(strength)))
        for kernel in jax.tree.leaves(params):
            if kernel.ndim >= 2:
                loss += jnp.sum(recipe.weight_decay * kernel**2 + recipe.l1_decay * jnp.abs(kernel))
        return loss, nnx.state(net, nnx.Not(nnx.Any(nnx.Param, nnx.RngState)))

    params = nnx.to_pure_dict(state.params)
    differentiate = jax.value_and_grad(Routed(total_loss), has_aux=True)
    differentiate = in_bfloat16(differentiate) if recipe.bfloat16 else differentiate
    (loss, statistics), gradients = differentiate(params)
    extras = {"value": loss, "grad": gradients, "value_fn": lambda params: total_loss(params)[0]}
    optimizer = optax.with_extra_args_support(state.optimizer)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, params, **extras)
    state = replace(state, params=_filled(state.params, optax.apply_updates(params, updates)))
    state = replace(state, statistics=statistics, optimizer_state=optimizer_state)
    return replace(state, step=state.step + 1), loss


def _filled(state: nnx.State, values: dict[Any, Any]) -> nnx.State:
    state = jax.tree.map(lambda leaf: leaf, state)
    nnx.replace_by_pure_dict(state, values)
    return state


def _reseed(streams: nnx.State, key: Array) -> nnx.State:
    leaves, structure = jax.tree.flatten(streams)
    fresh = [
        jax.random.split(jax.random.fold_in(key, index), leaf.shape)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        else jnp.zeros_like(leaf)
        for index, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, fresh)
