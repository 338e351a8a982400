"""The geometry that convolution and pooling share, for arrays of shape (N, *space, C)."""

from jax import Array

Padding = tuple[tuple[int, int], ...]
Sizes = tuple[int, ...]


def output_sizes(x: Array, window: Sizes, padding: Padding, strides: Sizes) -> list[int]:
    axes = zip(x.shape[1:-1], window, padding, strides, strict=True)
    return [(length + sum(edges) - width) // step + 1 for length, width, edges, step in axes]
