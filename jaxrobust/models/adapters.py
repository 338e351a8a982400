"""From each framework's modules, and from plain functions, to a `Model`."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from flax import linen, nnx
from jaxtyping import PyTree

from jaxrobust.compiler import Routed
from jaxrobust.core.shapes import Array
from jaxrobust.errors import InputError, refusing
from jaxrobust.models.model import Card, Model, StaticPartial
from jaxrobust.models.outputs import Output, logits_among

ModelLike = nnx.Module | Callable[..., Any]
"""A `Model`, an NNX, Equinox or PyTorch module, or a function of a batch. See `as_model`."""

_TRUE_IN_TRAINING = "train", "training", "is_training"
_TRUE_IN_EVALUATION = "deterministic", "use_running_average"


def as_model(
    net: ModelLike | linen.Module, params: PyTree = None, *, output: Output = None
) -> Model:
    """Wrap a classifier, in evaluation mode, without changing it.

    Args:
        net: An NNX, linen, Equinox or PyTorch module, `fn(params, x)`, or `fn(x)`. An Equinox
            module is written for one example, and the others for a batch.
        params: A linen module's variables, an Equinox module's state if it has one, or `fn`'s.
        output: Which of several outputs holds the logits, by name or position, if it is not plain.

    Returns:
        A snapshot of the classifier, which every function here takes.

    Examples:
        >>> import jax.numpy as jnp, jaxrobust as jrb
        >>> model = jrb.as_model(lambda weights, x: x @ weights, 2 * jnp.eye(2))
        >>> print(model(jnp.array([[1.0, 3.0]])))
        [[2. 6.]]
    """
    if params is not None and (isinstance(net, Model | nnx.Module) or is_pytorch(net)):
        raise InputError(f"a {type(net).__name__} holds its own weights: pass no params")
    if isinstance(net, Model):
        if output is not None:
            raise InputError("a Model's output is already chosen: pass output= where it is made")
        return net
    if is_pytorch(net):
        needs = 'PyTorch modules need the extra, as in pip install ".[torch]":'
        with refusing(needs, ModuleNotFoundError):
            from jaxrobust.models.pytorch.export import from_module
        return from_module(net, output)
    stock, name = _as_written(net, params), getattr(net, "__name__", type(net).__name__)
    card = Card(name=name if name.isidentifier() else None)
    return Model(Routed(_Logits(stock.apply, output)), stock.params, card)


def _as_written(net: Any, params: Any) -> Model:
    if isinstance(net, nnx.Module):
        graph, state = nnx.split(evaluation_view(net))
        return Model(StaticPartial(_call_nnx, graph), jax.tree.map(lambda leaf: leaf, state))
    if isinstance(net, linen.Module):
        if params is None:
            raise InputError("a linen module needs its variables: as_model(module, variables)")
        variables = params if "params" in params else {"params": params}
        return Model(StaticPartial(_call_linen, net), variables)
    equinox = sys.modules.get("equinox")
    if equinox is not None and isinstance(net, equinox.Module):
        return _with_array_leaves(_call_equinox, (equinox.nn.inference_mode(net), params))
    if not callable(net):
        raise InputError(f"expected a module or a function as the model, got {type(net).__name__}")
    if params is not None:
        return _with_array_leaves(net, params)
    # A new closure each time: a cached trace would keep the weights that `net` closed over before.
    return Model(lambda _, x: net(x), None)


def is_pytorch(net: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(net, torch.nn.Module)


@dataclass(frozen=True)
class _Logits:
    """`apply`, without whatever else it returns."""

    apply: Callable[[Any, Array], Any]
    output: Output

    def __call__(self, params: Any, x: Array) -> Array:
        return logits_among(self.apply(params, x), len(x), self.output)


def evaluation_view(net: nnx.Module) -> nnx.Module:
    """The same weights with dropout off and batch norm on its running statistics."""
    view = nnx.view(net, deterministic=True, use_running_average=True, raise_if_not_found=False)
    view.eval()
    return view


def mode_flags(module: Any, *, training: bool) -> dict[str, Any]:
    """Values for arguments such as `train`, where the module takes them when called."""
    accepted = inspect.signature(type(module).__call__).parameters
    flags = dict.fromkeys(_TRUE_IN_TRAINING, training)
    flags |= dict.fromkeys(_TRUE_IN_EVALUATION, not training)
    return {name: flag for name, flag in flags.items() if name in accepted}


def _call_nnx(graph: nnx.GraphDef, state: nnx.State, x: Array) -> Array:
    net = nnx.merge(graph, state, copy=True)
    return net(x, **mode_flags(net, training=False))


def _call_linen(module: linen.Module, variables: Any, x: Array) -> Any:
    with linen.intercept_methods(_evaluate_linen_layer):
        return module.apply(variables, x, **mode_flags(module, training=False))


def _evaluate_linen_layer(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if context.method_name == "__call__":
        if isinstance(layer, linen.Dropout):
            return args[0] if args else kwargs["inputs"]
        # The layer is a per-call copy, and linen refuses a flag in two places at once.
        if isinstance(layer, linen.BatchNorm):
            object.__setattr__(layer, "use_running_average", None)
            return call(*args[:1], **{**kwargs, "use_running_average": True})
        if isinstance(layer, linen.MultiHeadDotProductAttention):
            object.__setattr__(layer, "deterministic", True)
            return call(*args, **{**kwargs, "deterministic": None})
    return call(*args, **kwargs)


def _call_equinox(module_and_state: Any, x: Array) -> Array:
    module, state = module_and_state
    return jax.vmap(module if state is None else lambda one: module(one, state)[0])(x)


@dataclass(frozen=True)
class _Function:
    """`fn(params, x)`, with the parts of `params` that are not arrays kept static."""

    fn: Callable[[Any, Array], Array] = field(hash=False)
    structure: Any
    static_leaves: tuple[Any, ...]

    def __call__(self, arrays: list[Any], x: Array) -> Array:
        leaves = [s if a is None else a for a, s in zip(arrays, self.static_leaves, strict=True)]
        return self.fn(jax.tree.unflatten(self.structure, leaves), x)


def _with_array_leaves(fn: Callable[[Any, Array], Array], params: Any) -> Model:
    leaves, structure = jax.tree.flatten(params)
    # Python floats are weights too, except in Equinox, where they are settings such as a rate.
    weight = Array | np.ndarray | np.generic
    kinds = weight if fn is _call_equinox else weight | float
    arrays = [leaf if isinstance(leaf, kinds) else None for leaf in leaves]
    static = tuple(None if isinstance(leaf, kinds) else leaf for leaf in leaves)
    return Model(_Function(fn, structure, static), arrays)
