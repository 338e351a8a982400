"""One jitted training step, for any NNX module, optax optimiser and objective."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import PyTree, Real

from jaxrobust.compiler import Routed
from jaxrobust.core.shapes import Array, Inputs, RandomKey, Scalar
from jaxrobust.errors import InputError
from jaxrobust.models import as_model, evaluation_view
from jaxrobust.models.precision import in_bfloat16
from jaxrobust.runtime.checkpoints import with_weights
from jaxrobust.training.objectives import Objective, as_pytree, in_two_parts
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
    average: Any = None
    """The moving average of `params` and `statistics`, in at least float32, if one is kept."""

    @classmethod
    def create(
        cls, net: nnx.Module, optimizer: optax.GradientTransformation, *, averaged: bool = False
    ) -> "TrainState":
        """Start from a copy of `net`. A recipe with an `ema` needs a state that is `averaged`."""
        flags = {"deterministic": False, "use_running_average": False}
        net = nnx.view(nnx.clone(net), raise_if_not_found=False, **flags)
        net.train()
        graph, *parts = nnx.split(net, nnx.Param, nnx.RngState, ...)
        params, streams, statistics = parts
        optimizer_state = optimizer.init(nnx.to_pure_dict(params))
        state = cls(graph, optimizer, params, statistics, streams, optimizer_state, jnp.int32(0))
        return replace(state, average=jax.tree.map(_widened, state._weights)) if averaged else state

    @property
    def _weights(self) -> dict[Any, Any]:
        return nnx.to_pure_dict(nnx.merge_state(self.params, self.statistics))

    @property
    def net(self) -> nnx.Module:
        """The trained module, in evaluation mode."""
        net = nnx.merge(self.graph, self.params, self.statistics, self.streams, copy=True)
        return evaluation_view(net)

    @property
    def averaged_net(self) -> nnx.Module:
        """Like `net`, but with the average of the weights if one is kept."""
        if self.average is None:
            return self.net
        average = jax.tree.map(lambda a, like: a.astype(like.dtype), self.average, self._weights)
        return evaluation_view(with_weights(self.net, average))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recipe:
    """The objective, and the numbers round it. Those are traced, so new values compile nothing.

    What is None is left out of the step.
    """

    objective: Objective
    ramp_steps: float = 0.0
    """The objective's strength grows linearly to 1 over this many steps."""
    weight_decay: float | None = None
    """Times the sum of squares of every parameter with two or more axes, added to the loss."""
    l1_decay: float | None = None
    """The same with absolute values."""
    augment: Transform | None = None
    """Applied to each example, with a fresh draw, before the objective."""
    bfloat16: bool = field(default=False, metadata={"static": True})
    """Round the operands of products and convolutions. Weights and their updates stay float32."""
    ema: float | None = None
    """In the average, each step weighs this many times as much as the next."""
    weight_perturbation: float | None = None
    """The gradient is taken with each kernel moved uphill by this share of its norm."""
    label_smoothing: float | None = None
    """The share of each label that is spread evenly over all classes."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "objective", as_pytree(self.objective))


@jax.jit
def train_step(
    state: TrainState,
    recipe: Recipe,
    x: Inputs,
    y: PyTree[Real[Array, "batch ..."]],
    key: RandomKey,
) -> tuple[TrainState, Scalar]:
    """Return the next state and the batch's loss. Draws depend only on `key` and the step."""
    state, figures = measured_step(state, recipe, x, y, key)
    return state, figures["loss"]


def measured_step(
    state: TrainState, recipe: Recipe, x: Array, y: Any, key: Array
) -> tuple[TrainState, dict[str, Array]]:
    """`train_step`, with the mean of each of the objective's metrics beside the loss."""
    step_key = jax.random.fold_in(key, state.step)
    objective_key, stream_key, augment_key = jax.random.split(step_key, 3)
    strength = jnp.float32(jnp.minimum((state.step + 1) / jnp.maximum(recipe.ramp_steps, 1), 1.0))
    streams, objective = _reseed(state.streams, stream_key), in_two_parts(recipe.objective)
    if recipe.augment is not None:
        x = jax.vmap(recipe.augment)(jax.random.split(augment_key, len(x)), x)
    if recipe.label_smoothing is not None:
        classes = jax.eval_shape(as_model(state.net), x).shape[1]
        y = jax.nn.one_hot(y, classes) if y.ndim == 1 else y
        y = optax.smooth_labels(y, recipe.label_smoothing)

    def net_with(params: dict[Any, Any]) -> nnx.Module:
        filled = _filled(state.params, params)
        return nnx.merge(state.graph, filled, state.statistics, streams, copy=True)

    def search(params: dict[Any, Any]) -> Any:
        return objective.search(net_with(params), x, y, objective_key, strength)

    def total_loss(params: dict[Any, Any]) -> tuple[Array, Any]:
        net = net_with(params)
        losses, metrics = objective.measure(net, x, y, found, strength)
        loss = jnp.mean(losses)
        kernels = [leaf for leaf in jax.tree.leaves(params) if leaf.ndim >= 2]
        for decay, size in (recipe.weight_decay, jnp.square), (recipe.l1_decay, jnp.abs):
            if decay is not None:
                loss += decay * sum(jnp.sum(size(kernel), dtype="f4") for kernel in kernels)
        return loss, (nnx.state(net, nnx.Not(nnx.Any(nnx.Param, nnx.RngState))), metrics)

    def in_precision(fn: Any) -> Any:
        return in_bfloat16(fn) if recipe.bfloat16 else fn

    params = nnx.to_pure_dict(state.params)
    found = in_precision(search)(params)
    differentiate = in_precision(jax.value_and_grad(Routed(total_loss), has_aux=True))
    (loss, (statistics, metrics)), gradients = differentiate(params)
    if recipe.weight_perturbation is not None:
        uphill = partial(_uphill, recipe.weight_perturbation * strength)
        gradients = differentiate(jax.tree.map(uphill, params, gradients))[1]
    extras = {"value": loss, "grad": gradients, "value_fn": lambda params: total_loss(params)[0]}
    optimizer = optax.with_extra_args_support(state.optimizer)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, params, **extras)
    state = replace(state, params=_filled(state.params, optax.apply_updates(params, updates)))
    state = replace(state, statistics=statistics, optimizer_state=optimizer_state)
    state = _with_new_average(replace(state, step=state.step + 1), recipe.ema)
    figures = {f"train_{name}": jnp.mean(value, dtype="f4") for name, value in metrics.items()}
    return state, {"loss": loss, **figures}


def _uphill(share: Array, weights: Array, gradient: Array) -> Array:
    """Adversarial weight perturbation, of kernels alone (Wu et al., arXiv:2004.05884)."""
    if weights.ndim < 2:
        return weights
    direction = jnp.nan_to_num(gradient / jnp.linalg.norm(gradient), posinf=0, neginf=0)
    return (weights + share * jnp.linalg.norm(weights) * direction).astype(weights.dtype)


def _with_new_average(state: TrainState, decay: float | None) -> TrainState:
    if decay is None:
        return state
    if state.average is None:
        raise InputError("a recipe with an ema needs TrainState.create(..., averaged=True)")
    # The weights of the steps so far sum to 1, so the random start counts for nothing.
    share = (1 - decay) / (1 - decay**state.step)

    def moved(average: Array, new: Array) -> Array:
        return average + share * (new - average) if _is_real(new) else new

    return replace(state, average=jax.tree.map(moved, state.average, state._weights))


def _is_real(weights: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(weights), jnp.floating)


def _widened(weights: Array) -> Array:
    """In bfloat16 an average's small steps would be rounded away."""
    weights = jnp.asarray(weights)
    return weights.astype(jnp.promote_types(weights.dtype, "f4")) if _is_real(weights) else weights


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
