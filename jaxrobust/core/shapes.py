"""The arrays that public functions take and return, in jaxtyping's notation.

`batch` is the number of examples, `*features` the shape of one, and `classes` the model's width.
A name that ends in `Like` also takes lists, and whatever else NumPy can read. Only
jaxrobust's own tests check calls against these, so they cost a program nothing.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Integer, Key, Real, Shaped, UInt32

# At run time NumPy's arrays pass for JAX's, and numbers for arrays with no axes, as in JAX itself.
if TYPE_CHECKING:
    from jax import Array
    from jax import Array as Number
    from numpy import ndarray as NumPy
else:
    Array, Number, NumPy = jax.Array | np.ndarray, ArrayLike, np.ndarray | np.generic


@runtime_checkable
class Tensor(Protocol):
    """A PyTorch tensor, on any device and with or without a gradient."""

    def detach(self) -> object: ...


Inputs = Float[Array, "batch *features"]
"""A batch of examples, or of changes to them."""
InputsLike = Shaped[ArrayLike, "batch *features"] | Sequence[object] | Tensor
"""A batch of examples. It is converted to float32."""
HoldoutLike = Shaped[ArrayLike, "spare *features"] | Sequence[object] | Tensor
"""Further examples of the same shape."""
Labels = Integer[Array, " batch"]
"""A class for each example, counted from 0."""
LabelsLike = Shaped[ArrayLike, "batch *encoding"] | Sequence[object] | Tensor
"""A class for each example: as a vector, a column or one-hot rows."""
Targets = Labels | Float[Array, "batch classes"]
"""What training aims for: a class for each example, or a probability for each class."""
TargetLike = int | Shaped[ArrayLike, "..."] | Sequence[object] | Tensor
"""The class to aim for: one for all examples, or one for each."""
Logits = Float[Array, "batch classes"]
"""A score for each class. The largest is the prediction."""
PerExample = Float[Array, " batch"]
"""A number for each example."""
Mask = Bool[Array, " batch"]
"""A truth value for each example."""
Counts = Integer[Array, " batch"]
"""A whole number for each example."""
Scalar = Real[Number, ""]
"""One number."""
Numbers = Shaped[ArrayLike, "..."] | Sequence[object] | Tensor
"""A number, or an array of them."""
RandomKey = Key[jax.Array, ""] | UInt32[Array, " 2"]
"""From `jax.random.key`."""
Keys = Key[jax.Array, " batch"] | UInt32[Array, "batch 2"]
"""A random key for each example."""


Lengths = Float[Array, " #batch"] | Scalar
"""A number for each example, or one for all."""
Box = Sequence[Numbers | None] | Real[ArrayLike, "2 *shape"]
"""`(lower, upper)`. Each is a number, an array that broadcasts to the inputs, or None."""


Float64 = Float[NumPy, "..."]
"""What statistics give, in the shape of their arguments."""
