"""An ONNX graph as a function of channels-last batches of any size."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust.core.rows import padded, round_up
from jaxrobust.errors import InputError
from jaxrobust.models.onnx.layout import Layout
from jaxrobust.models.onnx.operators import OPERATORS, cast


class Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    def run(self, values: dict[str, Any]) -> None:
        """Add its outputs to `values`."""
        with jax.named_scope(self.operator):
            result = OPERATORS[self.operator](
                *map(values.__getitem__, self.inputs), **self.attributes
            )
        results = result if isinstance(result, list) else [result]
        values.update((n, value) for n, value in zip(self.outputs, results, strict=False) if n)


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...] = field(compare=False)
    constants: dict[str, np.ndarray] = field(compare=False)
    """Integers and scalars, which shapes may depend on. The other tensors are the weights."""
    kernels: tuple[str, ...]
    """Weights that are kept as (*window, in, out), which spares a CPU a copy at every step."""
    input: str
    output: str
    dtype: np.dtype
    layout: Layout
    digest: str
    """Of the nodes and constants, so that a graph that is read again compiles nothing."""

    def __call__(self, weights: dict[str, Array], x: Array) -> Array:
        x, batch = self.layout.arranged(jnp.asarray(x, jnp.float32)), self.layout.shape[0]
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
        x = cast(x, self.dtype) if self.dtype == np.float16 else x
        values: dict[str, Any] = {"": None, **self.constants, self.input: x}
        values |= {name: jnp.asarray(weight) for name, weight in weights.items()}
        values |= {name: jnp.moveaxis(values[name], (-1, -2), (0, 1)) for name in self.kernels}
        for node in self.nodes:
            node.run(values)
        return values
