"""A network that starts with narrow interval bounds, for certified training."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax import Array

from jaxrobust.core.rows import flat_rows
from jaxrobust.core.shapes import Inputs, Logits
from jaxrobust.errors import InputError, check_positive
from jaxrobust.nets.classifiers import MNIST_SHAPE, Classifier, batch_norm, checked_sizes


def interval_init(key: Array, shape: Sequence[int], dtype: Any = "float32") -> Array:
    """A Flax initialiser under which an interval keeps its width through a layer and its ReLU.

    Weights are normal with deviation `sqrt(2 pi) / fan_in` (Shi et al., arXiv:2103.17268).
    """
    return jax.random.normal(key, shape, dtype) * math.sqrt(2 * math.pi) / math.prod(shape[:-1])


class CertifiableCNN(Classifier):
    """Convolutions and dense layers, each with batch norm and ReLU, from `interval_init`.

    Strides take the place of pooling, which bounds follow badly.

    Args:
        input_shape: As for `CNN`. With no `channels` the network is dense, and takes any shape.
        num_classes: The number of logits.
        channels: Of each convolution.
        strides: Of each; 2 by default. A kernel's side is its stride plus 2.
        hidden: The widths of the dense layers.
        sharpness: If above 0, inputs first become `sigmoid(sharpness * (x - 0.5))`. That suits
            images that are nearly black and white, whose intervals it makes far narrower.
        dropout: Before the last layer.
        rngs: For the weights and dropout.
    """

    def __init__(
        self,
        input_shape: Sequence[int] = MNIST_SHAPE,
        num_classes: int = 10,
        *,
        channels: Sequence[int] = (32, 64),
        strides: Sequence[int] | None = None,
        hidden: Sequence[int] = (256,),
        sharpness: float = 0.0,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, dropout, rngs)
        self.channels = checked_sizes("channels", channels)
        self.strides = checked_sizes("strides", [2] * len(channels) if strides is None else strides)
        self.widths = checked_sizes("hidden", hidden)
        check_positive("sharpness", sharpness, zero=True)
        self.sharpness = float(sharpness)
        if len(self.strides) != len(self.channels):
            raise InputError(f"{len(self.channels)} convolutions need as many strides")
        # Batch norm would cancel a bias.
        how: dict[str, Any] = {"use_bias": False, "kernel_init": interval_init, "rngs": rngs}
        normed = partial(_Normed, rngs=rngs)
        self.convolutions: nnx.List[_Normed] = nnx.List()
        self.hidden: nnx.List[_Normed] = nnx.List()
        *space, width = self.layout
        for count, stride in zip(self.channels, self.strides, strict=True):
            window = (stride + 2,) * len(space)
            self.convolutions.append(normed(nnx.Conv(width, count, window, stride, **how)))
            space, width = [math.ceil(size / stride) for size in space], count
        width *= math.prod(space)
        for count in self.widths:
            self.hidden.append(normed(nnx.Linear(width, count, **how)))
            width = count
        self.output = nnx.Linear(width, self.num_classes, rngs=rngs)

    @property
    def config(self) -> dict[str, Any]:
        sizes = {"channels": self.channels, "strides": self.strides, "hidden": self.widths}
        return super().config | sizes | {"sharpness": self.sharpness}

    def __call__(self, x: Inputs) -> Logits:
        x = self._image(x)
        if self.sharpness:
            x = jax.nn.sigmoid(self.sharpness * (x - 0.5))
        for layer in self.convolutions:
            x = layer(x)
        x = flat_rows(x)
        for layer in self.hidden:
            x = layer(x)
        return self.output(self.dropout(x))


class _Normed(nnx.Module):
    def __init__(self, linear: nnx.Conv | nnx.Linear, *, rngs: nnx.Rngs) -> None:
        self.linear, self.norm = linear, batch_norm(linear.out_features, rngs)

    def __call__(self, x: Array) -> Array:
        return jax.nn.relu(self.norm(self.linear(x)))
