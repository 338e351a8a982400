"""The residual networks of papers on adversarial training."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import jax
from flax import nnx
from jax import Array

from jaxrobust.core.shapes import Inputs, Logits
from jaxrobust.errors import InputError, check_choice, check_count
from jaxrobust.nets.classifiers import Classifier, batch_norm

Activation = Literal["relu", "silu"]

_CIFAR_SHAPE = (32, 32, 3)
_ACTIVATIONS = {"relu": jax.nn.relu, "silu": jax.nn.silu}
_BLOCKS_BY_DEPTH = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}
# Even the outline of a deeper one, as a damaged checkpoint might describe, takes long to build.
_DEEPEST = 1000
# Roughly those of photographs in [0, 1]. Scaling inside keeps eps in the units of pixels.
_MEAN, _DEVIATION = 0.5, 0.25


class _Residual(Classifier):
    """Stages of pre-activation blocks. Each stage after the first halves the image's sides."""

    depth: int
    width: int
    activation: Activation

    def _build(self, stem: int, stages: list[tuple[int, int]], rngs: nnx.Rngs) -> None:
        """`stages` has the channels and the number of blocks of each."""
        check_choice("activation", self.activation, tuple(_ACTIVATIONS))
        conv = partial(_conv, axes=len(self.layout) - 1, rngs=rngs)
        self.stem, width = conv(self.layout[-1], stem, 3, 1), stem
        self.blocks: nnx.List[_Block] = nnx.List()
        for stage, (channels, count) in enumerate(stages):
            for place in range(count):
                stride = 2 if stage and not place else 1
                self.blocks.append(_Block(width, channels, stride, conv, rngs))
                width = channels
        self.norm = batch_norm(width, rngs)
        self.output = nnx.Linear(width, self.num_classes, rngs=rngs)

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        shape = {"depth": self.depth, "width": self.width, "activation": self.activation}
        return super().config | shape

    def __call__(self, x: Inputs) -> Logits:
        activate = _ACTIVATIONS[self.activation]
        x = self.stem((self._image(x) - _MEAN) / _DEVIATION)
        for block in self.blocks:
            x = block(x, activate, self.dropout)
        return self.output(activate(self.norm(x)).mean(axis=tuple(range(1, x.ndim - 1))))


class PreActResNet(_Residual):
    """A pre-activation ResNet for small images (He et al., arXiv:1603.05027).

    `depth` is 10, 18 or 34, and `width` the channels of the first of its four stages.
    """

    def __init__(
        self,
        input_shape: Sequence[int] = _CIFAR_SHAPE,
        num_classes: int = 10,
        *,
        depth: int = 18,
        width: int = 64,
        activation: Activation = "relu",
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, dropout, rngs)
        check_choice("depth", depth, tuple(_BLOCKS_BY_DEPTH))
        check_count("width", width)
        self.depth, self.width, self.activation = int(depth), int(width), activation
        stages = [(self.width << n, count) for n, count in enumerate(_BLOCKS_BY_DEPTH[depth])]
        self._build(self.width, stages, rngs)


class WideResNet(_Residual):
    """WRN-`depth`-`width` (Zagoruyko and Komodakis, arXiv:1605.07146), by default WRN-28-10."""

    def __init__(
        self,
        input_shape: Sequence[int] = _CIFAR_SHAPE,
        num_classes: int = 10,
        *,
        depth: int = 28,
        width: int = 10,
        activation: Activation = "relu",
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, dropout, rngs)
        if depth not in range(10, _DEEPEST + 1, 6):
            raise InputError(f"depth must be one of 10, 16, 22, ... {_DEEPEST}, got {depth!r}")
        check_count("width", width)
        self.depth, self.width, self.activation = int(depth), int(width), activation
        self._build(16, [(16 * self.width << n, (self.depth - 4) // 6) for n in range(3)], rngs)


class _Block(nnx.Module):
    def __init__(self, before: int, after: int, stride: int, conv: Any, rngs: nnx.Rngs) -> None:
        self.norm1, self.conv1 = batch_norm(before, rngs), conv(before, after, 3, stride)
        self.norm2, self.conv2 = batch_norm(after, rngs), conv(after, after, 3, 1)
        self.shortcut = None if (before, stride) == (after, 1) else conv(before, after, 1, stride)

    def __call__(self, x: Array, activate: Any, dropout: nnx.Dropout) -> Array:
        active = activate(self.norm1(x))
        change = self.conv2(dropout(activate(self.norm2(self.conv1(active)))))
        return change + (x if self.shortcut is None else self.shortcut(active))


def _conv(before: int, after: int, side: int, stride: int, axes: int, rngs: nnx.Rngs) -> nnx.Conv:
    how: dict[str, Any] = {"padding": side // 2, "kernel_init": nnx.initializers.he_normal()}
    return nnx.Conv(before, after, (side,) * axes, stride, use_bias=False, rngs=rngs, **how)
