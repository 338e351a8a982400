"""The one way to the CPU's kernels: write stock JAX, and have its primitives replaced."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxrobust.compiler import jaxprs
from jaxrobust.compiler.convolution import fast_conv
from jaxrobust.compiler.pooling import fast_pool
from jaxrobust.core.rows import is_traced

_KERNELS = {"conv_general_dilated": fast_conv, "reduce_window_max": fast_pool}
# Code that has a derivative of its own, or already depends on the platform, is left alone.
_ENTERED = "jit", "scan", "checkpoint", "remat2"


@dataclass(frozen=True)
class Routed:
    """`fn`, with the same values and faster gradients on a CPU. Other platforms keep their own."""

    fn: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        if not is_traced(arguments):
            return self.fn(*arguments)
        *weights, x = arguments
        return jaxprs.rewritten(partial(self.fn, *weights), _KERNELS, _ENTERED)(x)
