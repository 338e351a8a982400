"""A transformation as a threat, under which the attacker chooses its parameters."""

from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrobust.core.rows import fingerprint, flat_rows
from jaxrobust.threats import Linf, Parameters, Threat
from jaxrobust.transforms.distributions import Transform

_MOST_RUNS = 32


@dataclass(frozen=True)
class _Fixed:
    """Static, since a threat's arrays are split by example and a transformation's must not be."""

    transform: Transform = field(compare=False)
    identity: Any

    @classmethod
    def of(cls, transform: Transform) -> "_Fixed":
        return cls(transform, (jax.tree.structure(transform), fingerprint(transform)))


class Transformed(Threat):
    """Searches see it as a box, with a share from 0 to 1 of each parameter's range."""

    name = "transformation"

    def __init__(self, transform: Transform) -> None:
        super().__init__(1, None)
        transform.dimensions()  # It refuses now, if it has no parameters.
        self.fixed = _Fixed.of(transform)

    def __repr__(self) -> str:
        return f"the worst case of {self.transform}"

    @property
    def transform(self) -> Transform:
        return self.fixed.transform

    def fitted(self, shape: tuple[int, ...], *, channels_first: bool) -> Self:
        if not (channels_first and len(shape) == 4):
            return self
        return self._with(fixed=_Fixed.of(self.transform._for_channels_first()))

    def norm(self, delta: Array) -> Array:
        return flat_rows(jnp.abs(delta)).max(axis=1)

    def project(self, x_adv: Array, x: Array) -> Array:
        """Parameters cannot be read from a point, so only the input is known to be allowed."""
        return x

    def evened(self, x: Array) -> tuple[Any, Parameters]:
        def apply(shares: Array, one: Array) -> Array:
            return self.transform.apply(self.transform.at(shares), one)

        middle = jnp.full((len(x), self.transform.dimensions()), 0.5, jnp.float32)
        units = Parameters(middle, apply=lambda s: jax.vmap(apply)(s, x), values=self._values)
        return Linf(0.5), units

    def usual_runs(self) -> int:
        """Of `ParameterSearch`."""
        return min(2 ** (1 + self.transform.dimensions()), _MOST_RUNS)

    def no_parameters(self, count: int) -> np.ndarray:
        shares = jax.ShapeDtypeStruct((count, self.transform.dimensions()), np.float32)
        return np.full(jax.eval_shape(self._values, shares).shape, np.nan, np.float32)

    def _values(self, shares: Array) -> Array:
        return jax.vmap(lambda own: ravel_pytree(self.transform.at(own))[0])(shares)

    def size_in_words(self, eps: float) -> str:
        return str(self.transform).replace(" uniform in ", " in ")

    def in_words(self, size: str) -> str:
        return f"choice of {size}"
