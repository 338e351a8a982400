"""An ONNX graph as a function of channels-last batches of any size."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust.core.rows import padded, round_up
from jaxrobust.errors import InputError
from jaxrobust.models.onnx.operators import OPERATORS


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    constants: dict[str, np.ndarray]
    """Integers and scalars, which shapes may depend on. The other tensors are the weights."""
    kernels: tuple[str, ...]
    """Weights that are kept as (*window, in, out), which spares a CPU a copy at every step."""
    input: str
    output: str
    shape: tuple[int | None, ...]
    channels_first: bool

    def __call__(self, weights: dict[str, Array], x: Array) -> Array:
        x, batch = self._arranged(jnp.asarray(x, jnp.float32)), self.shape[0]
        if batch is None:
            return self._rows(weights, x)
        # The graph's reshapes have its batch size built in, so run it on groups of that size.
        groups = padded(x, round_up(len(x), batch)).reshape(-1, batch, *x.shape[1:])
        return jax.lax.collapse(jax.vmap(self._rows, (None, 0))(weights, groups), 0, 2)[: len(x)]

    def _rows(self, weights: dict[str, Array], x: Array) -> Array:
        output = self.run(weights, x)[self.output]
        self.check_output(output.shape, len(x))
        return output.reshape(len(x), math.prod(output.shape) // len(x))

    @staticmethod
    def check_output(shape: tuple[int, ...], examples: int) -> None:
        long_axes = [size for size in shape if size != 1]
        batch = [examples] if examples > 1 else []
        if long_axes[: len(batch)] != batch or len(long_axes) > len(batch) + 1:
            raise InputError(
                f"the graph returns shape {shape} for {examples} examples, so is not a classifier, "
                "which returns one row of classes for each"
            )

    def run(self, weights: dict[str, Array], x: Array) -> dict[str, Any]:
        """Every value, by name, for an input in the graph's own layout."""
        values: dict[str, Any] = {"": None, **self.constants, self.input: x}
        values |= {name: jnp.asarray(weight) for name, weight in weights.items()}
        values |= {name: jnp.moveaxis(values[name], (-1, -2), (0, 1)) for name in self.kernels}
        for node in self.nodes:
            operands = (values[name] for name in node.inputs)
            with jax.named_scope(node.operator):
                result = OPERATORS[node.operator](*operands, **node.attributes)
            results = result if isinstance(result, list) else [result]
            values.update(zip(node.outputs, results, strict=False))
        return values

    def _arranged(self, x: Array) -> Array:
        given, wanted = x.shape[1:], self.shape[1:]
        wanted = (*wanted[1:], wanted[0]) if self.channels_first else wanted
        if len(given) > 1 and len(wanted) == 1 and (len(given) == 2 or given[-1] == 1):
            x = x.reshape(len(x), -1)
        elif len(given) == len(wanted) - 1 and wanted[-1] == 1:
            x = x[..., None]
        elif len(given) == len(wanted) + 1 and given[-1] == 1:
            x = x[..., 0]
        fits = all(want in (None, size) for size, want in zip(x.shape[1:], wanted, strict=False))
        if x.ndim != len(self.shape) or not fits:
            raise InputError(
                f"the model takes examples of shape {wanted}, channels last, got {given}"
            )
        return jnp.moveaxis(x, -1, 1) if self.channels_first else x
