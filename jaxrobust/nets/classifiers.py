"""The base of the built-in networks, and those of the MNIST study."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxrobust.core.rows import flat_rows
from jaxrobust.core.shapes import Inputs, Logits
from jaxrobust.errors import InputError, check_count, check_share

MNIST_SHAPE = (28, 28, 1)


class Classifier(nnx.Module):
    """A network that a checkpoint can rebuild from its `config`."""

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, dropout: float, rngs: nnx.Rngs
    ) -> None:
        self.input_shape = checked_sizes("input_shape", input_shape)
        check_count("the number of axes in input_shape", len(self.input_shape))
        check_count("num_classes", num_classes, 2)
        check_share("dropout", dropout)
        self.num_classes = int(num_classes)
        self.dropout = nnx.Dropout(float(dropout), rngs=rngs)

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        sizes = {"input_shape": self.input_shape, "num_classes": self.num_classes}
        return {**sizes, "dropout": self.dropout.rate}

    @property
    def layout(self) -> tuple[int, ...]:
        """`input_shape` as convolutions see it, with channels last."""
        return self.input_shape if len(self.input_shape) > 2 else (*self.input_shape, 1)

    def _image(self, x: Array) -> Array:
        return self._checked(x).reshape(len(x), *self.layout)

    def _checked(self, x: Array) -> Array:
        # Layouts that differ only by axes of length 1, or are flat, hold the same numbers.
        given, wanted = ([n for n in shape if n != 1] for shape in (x.shape[1:], self.input_shape))
        if given != wanted and given != [math.prod(wanted)]:
            raise InputError(
                f"the network takes examples of shape {self.input_shape}, got {x.shape[1:]}"
            )
        return jnp.reshape(x, (len(x), *self.input_shape))


class LogisticRegression(Classifier):
    """One linear layer. With two classes it has one weight vector and returns logits (0, s)."""

    def __init__(
        self,
        input_shape: Sequence[int] = MNIST_SHAPE,
        num_classes: int = 10,
        *,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, dropout, rngs)
        outputs = 1 if num_classes == 2 else self.num_classes
        self.output = nnx.Linear(math.prod(self.input_shape), outputs, rngs=rngs)

    def __call__(self, x: Inputs) -> Logits:
        scores = self.output(self.dropout(flat_rows(self._checked(x))))
        return jnp.pad(scores, ((0, 0), (self.num_classes - scores.shape[1], 0)))


class FC(Classifier):
    """Dense layers with ReLU: 784-300-300-10 by default."""

    def __init__(
        self,
        input_shape: Sequence[int] = MNIST_SHAPE,
        num_classes: int = 10,
        *,
        hidden: Sequence[int] = (300, 300),
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, dropout, rngs)
        widths = (math.prod(self.input_shape), *checked_sizes("hidden", hidden))
        self.hidden = nnx.List(
            [nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths)]
        )
        self.output = nnx.Linear(widths[-1], self.num_classes, rngs=rngs)

    @property
    def config(self) -> dict[str, Any]:
        return {**super().config, "hidden": tuple(layer.out_features for layer in self.hidden)}

    def __call__(self, x: Inputs) -> Logits:
        x = flat_rows(self._checked(x))
        for layer in self.hidden:
            x = self.dropout(jax.nn.relu(layer(x)))
        return self.output(x)


class CNN(Classifier):
    """Conv 32 (3x3), max-pool 2x2, conv 64 (3x3), dense 128, with ReLU.

    `input_shape` is (length,), (height, width), (height, width, channels) or
    (depth, height, width, channels). Axes shorter than 8 are padded; the others are not.
    """

    def __init__(
        self,
        input_shape: Sequence[int] = MNIST_SHAPE,
        num_classes: int = 10,
        *,
        channels: Sequence[int] = (32, 64),
        hidden: int = 128,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, dropout, rngs)
        if len(self.input_shape) > 4 or len(channels) != 2:
            raise InputError("a CNN takes at most 4 input axes and exactly 2 channel counts")
        check_count("hidden", hidden)
        first, second = checked_sizes("channels", channels)
        space = self.layout[:-1]
        self.padding = tuple((1, 1) if size < 8 else (0, 0) for size in space)
        self.pool = tuple(min(size, 2) for size in space)
        self.conv1: Any = nnx.Conv(self.layout[-1], first, (3,) * len(space), rngs=rngs)
        self.conv2: Any = nnx.Conv(first, second, (3,) * len(space), rngs=rngs)
        cells = math.prod(max(size // 2, 1) if size < 8 else size // 2 - 3 for size in space)
        self.hidden = nnx.Linear(cells * second, int(hidden), rngs=rngs)
        self.output = nnx.Linear(int(hidden), self.num_classes, rngs=rngs)

    @property
    def config(self) -> dict[str, Any]:
        channels = self.conv1.out_features, self.conv2.out_features
        return {**super().config, "channels": channels, "hidden": self.hidden.out_features}

    def __call__(self, x: Inputs) -> Logits:
        x = self._image(x)
        # Pooling commutes with the bias and the ReLU, and leaves them a quarter of the work.
        x = nnx.max_pool(self._convolve(self.conv1, x), self.pool, self.pool)
        x = self._convolve(self.conv2, jax.nn.relu(x + self.conv1.bias))
        x = self.dropout(jax.nn.relu(x + self.conv2.bias))
        return self.output(self.dropout(jax.nn.relu(self.hidden(flat_rows(x)))))

    def _convolve(self, layer: Any, x: Array) -> Array:
        kernel, space = layer.kernel[...], "DHW"[-len(self.pool) :]
        layouts, strides = (f"N{space}C", f"{space}IO", f"N{space}C"), (1,) * len(space)
        x = x.astype(kernel.dtype)
        return lax.conv_general_dilated(x, kernel, strides, self.padding, dimension_numbers=layouts)


def batch_norm(features: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    """With Flax's momentum of 0.99, running statistics would lag for hundreds of steps."""
    return nnx.BatchNorm(features, momentum=0.9, rngs=rngs)


def checked_sizes(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    for size in sizes:
        check_count(f"each size in {name}", size)
    return tuple(int(size) for size in sizes)
