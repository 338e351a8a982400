"""A user's module as a copy in evaluation mode, which returns logits alone."""

import copy
import traceback
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from jaxrobust.core.checks import from_tensor
from jaxrobust.errors import InputError, refusing
from jaxrobust.models.outputs import Output, are_top_few, logits_among

_PARALLEL = nn.DataParallel, nn.parallel.DistributedDataParallel


class Snapshot(nn.Module):
    """It takes float32 inputs on the CPU, wherever the module is and whatever its type."""

    def __init__(self, module: nn.Module, output: Output = None) -> None:
        super().__init__()
        self.module, self.wanted, self.training = _copied(_unwrapped(module)), output, False
        self.module.eval()
        tensors = (*self.module.parameters(), *self.module.buffers())
        reals = [tensor for tensor in tensors if tensor.is_floating_point()] or [torch.zeros(())]
        self.device, self.dtype = reals[0].device, reals[0].dtype
        self.half_type = next((real.dtype for real in reals if real.dtype.itemsize < 4), None)
        self.has_doubles = any(real.dtype == torch.float64 for real in reals)
        self.rounds_input = False

    def for_export(self) -> "Snapshot":
        """On the CPU. Half precision is widened, but rounds its input, which bounds refuse."""
        self.device, self.rounds_input = torch.device("cpu"), self.half_type is not None
        self.module.to(self.device)
        if self.rounds_input:
            self.dtype, self.has_doubles = torch.float32, False
            self.module.to(self.dtype)
        return self

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return logits_among(self._outputs(x), x.shape[0], self.wanted)

    def answer(self, x: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return np.asarray(from_tensor(self(torch.tensor(np.ascontiguousarray(x)))))

    def reply(self, x: np.ndarray) -> Any:
        """As a teacher, which may give only its top few classes."""
        with torch.no_grad():
            returned = self._outputs(torch.tensor(np.ascontiguousarray(x)))
        is_cut = self.wanted is None and are_top_few(returned)
        return returned if is_cut else logits_among(returned, len(x), self.wanted)

    def _outputs(self, x: torch.Tensor) -> Any:
        if self.rounds_input:
            x = x.to(self.half_type)
        if (x.device, x.dtype) != (self.device, self.dtype):
            x = x.to(self.device, self.dtype)
        return self.module(x)

    def layer_named(self, name: str) -> str:
        """Such as "layer 'blocks.2.gate' (Gate)", from a path that starts at this snapshot."""
        own = name.removeprefix("module").lstrip(".")
        kind = type(dict(self.module.named_modules()).get(own, self.module)).__name__
        return f"layer '{own}' ({kind})" if own else f"the forward method of {kind}"

    def layer_that_raised(self, error: BaseException) -> str:
        names = {id(layer): name for name, layer in self.named_modules()}
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        inside = [names.get(id(frame.f_locals.get("self"))) for frame in frames]
        return self.layer_named(next(filter(None, reversed(inside)), ""))


def _unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers that only change how it is run. Their hooks move inside."""
    if type(module) in _PARALLEL:
        inner, is_stock = module.module, "forward" not in vars(module)
    elif type(module).__name__ == "OptimizedModule":
        inner, is_stock = module._orig_mod, _only_compiles(module.forward, module._orig_mod)
    else:
        return module
    if not is_stock:
        raise InputError(
            f"the forward method of this {type(module).__name__} was replaced: put that code in a "
            "module of its own"
        )
    if not (module._forward_hooks or module._forward_pre_hooks):
        return _unwrapped(inner)
    holder = nn.Sequential(_unwrapped(inner))
    vars(holder).update(
        {name: v for name, v in vars(module).items() if name.startswith("_forward")}
    )
    return holder


def _only_compiles(fn: Any, inner: nn.Module) -> bool:
    # Not by `__module__`, which `functools.wraps` copies.
    while getattr(fn, "__globals__", {}).get("__name__", "").startswith("torch._dynamo."):
        fn = getattr(fn, "__wrapped__", None)
    return getattr(fn, "__self__", fn) is inner


def _copied(module: nn.Module) -> nn.Module:
    values = list(_attributes(module))
    # A tensor that is part of a graph, such as a kept activation, refuses to be copied.
    computed = [value for value in values if isinstance(value, torch.Tensor) and not value.is_leaf]
    copies: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in computed}
    with refusing("the PyTorch module cannot be copied:", TypeError, RuntimeError):
        copied = copy.deepcopy(module, copies)
    # deepcopy shares functions, so a lambda or a hook would go on using the user's own layers.
    closures = [v for v in values if isinstance(v, types.FunctionType) and v.__closure__]
    twins = {id(fn): _with_own_cells(fn) for fn in closures}
    copies |= twins
    for layer in copied.modules():
        vars(layer).update({name: _swapped(value, twins) for name, value in vars(layer).items()})
    for fn in closures:
        for old, new in zip(fn.__closure__ or (), copies[id(fn)].__closure__, strict=True):
            with suppress(ValueError):  # The cell is empty.
                new.cell_contents = copies.get(id(old.cell_contents), old.cell_contents)
    return copied


def _attributes(module: nn.Module) -> Iterator[Any]:
    """Of every layer, and what their lists and dictionaries hold."""
    for value in (value for layer in module.modules() for value in vars(layer).values()):
        inside = value.values() if isinstance(value, dict) else value
        yield from inside if isinstance(value, dict | list | tuple) else [value]


def _swapped(value: Any, twins: dict[int, Any]) -> Any:
    """With each function's twin in its place, wherever `_attributes` looks."""
    if isinstance(value, dict):
        value.update({key: twins[id(one)] for key, one in value.items() if id(one) in twins})
    elif isinstance(value, list | tuple) and any(id(one) in twins for one in value):
        items = [twins.get(id(one), one) for one in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return twins.get(id(value), value)


def _with_own_cells(fn: types.FunctionType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in fn.__closure__ or ())
    twin = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, cells)
    twin.__kwdefaults__ = fn.__kwdefaults__
    vars(twin).update(vars(fn))
    return twin
