"""A user's module as a copy in evaluation mode, which returns logits alone."""

import copy
import traceback

import numpy as np
import torch
from torch import nn

from jaxrobust.core.checks import from_tensor
from jaxrobust.errors import refusing
from jaxrobust.models.outputs import Output, logits_among


class Snapshot(nn.Module):
    """It takes float32 inputs on the CPU, wherever the module is and whatever its type."""

    def __init__(self, module: nn.Module, output: Output = None) -> None:
        super().__init__()
        self.module, self.wanted = _copied(_unwrapped(module)), output
        self.module.eval()
        tensors = (*self.module.parameters(), *self.module.buffers())
        first = next((t for t in tensors if t.is_floating_point()), torch.zeros(()))
        self.device, self.dtype, self.rounding = first.device, first.dtype, first.dtype
        self.training = False

    def widened(self) -> "Snapshot":
        """In float32 on the CPU. Half precision still rounds its input, which bounds refuse."""
        self.device, self.dtype = torch.device("cpu"), torch.float32
        self.module.to(self.device, self.dtype)
        return self

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.rounding.itemsize < 4:
            x = x.to(self.rounding)
        if (x.device, x.dtype) != (self.device, self.dtype):
            x = x.to(self.device, self.dtype)
        return logits_among(self.module(x), x.shape[0], self.wanted)

    def answer(self, x: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return np.asarray(from_tensor(self(torch.tensor(x))))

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
    """Without the wrappers that only change how it is run."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def _copied(module: nn.Module) -> nn.Module:
    # A tensor that is part of a graph, such as a kept activation, refuses to be copied.
    values = (value for layer in module.modules() for value in vars(layer).values())
    computed = [value for value in values if isinstance(value, torch.Tensor) and not value.is_leaf]
    with refusing("the PyTorch module cannot be copied:", TypeError, RuntimeError):
        return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in computed})
