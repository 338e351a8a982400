"""Batch norm as bounds need it in training: a fixed map, whose constants are the batch's."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array


def remembering_batches(net: nnx.Module) -> nnx.Module:
    """A view of `net` whose evaluation mode normalises as its last call in training mode did.

    Running statistics would not do for bounds: they lag, and pass no gradient.
    """

    def wrapped(_: Any, node: Any) -> Any:
        return _Remembering(node) if type(node) is nnx.BatchNorm else node

    return nnx.recursive_map(wrapped, net)


class _Remembering(nnx.Module):
    def __init__(self, layer: nnx.BatchNorm) -> None:
        self.running, self.latest = layer, nnx.clone(layer, variables=False)
        self.latest.mean = nnx.BatchStat(layer.mean[...])
        self.latest.var = nnx.BatchStat(layer.var[...])

    def __getattr__(self, name: str) -> Any:
        """For a network that reads its layer's attributes."""
        if name.startswith("_") or "latest" not in vars(self):
            raise AttributeError(name)
        return getattr(self.latest, name)

    def __call__(self, x: Array, use_running_average: Any = None, *, mask: Any = None) -> Array:
        if use_running_average is None:
            use_running_average = self.running.use_running_average
        if not use_running_average:
            self.running(x, False, mask=mask)
            kept = self.running.axis % x.ndim
            axes = tuple(axis for axis in range(x.ndim) if axis != kept)
            self.latest.mean[...] = jnp.mean(x, axes, "f4", where=mask)
            self.latest.var[...] = jnp.var(x, axes, "f4", where=mask)
        return self.latest(x, True)
