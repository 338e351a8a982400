"""What attacks, bounds and training may ask of any threat."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxrobust.core.checks import from_tensor
from jaxrobust.core.display import written
from jaxrobust.core.rows import flat_rows, inner, is_traced, per_row
from jaxrobust.core.shapes import Array, Box, Inputs, Keys, Lengths, Numbers, PerExample, Scalar
from jaxrobust.errors import InputError
from jaxrobust.threats import geometry
from jaxrobust.threats.units import Units

# The first methods shape the set of allowed points, and the others rest on its shape.
_SHAPING = {"project", "eps_for", "room", "clip"}
_CLAIMS = "limits", "worst_drop", "ball_drop", "l2_radius", "l1_radius", "extreme", "evened"
# Stands in for no limit, and is small enough to square in float32.
FAR = 1e15


class Threat(ABC):
    """The points that an attacker may put in the place of an input.

    `Linf`, `L2`, `L1`, `L0` and `Patch` are built in. A threat of your own defines `project` and
    `norm`, which is enough for `PGD` and for training. Bounds take it to fill the whole box, until
    it defines `limits` too. That also holds for a subclass of a built-in threat that redefines
    `project`.

    A subclass's own fields pass through `with_eps`, `jax.jit` and batching. Those that hold arrays
    must broadcast to the inputs, as `bounds` do. Any others are static. Work out what depends on
    eps where it is used, since `with_eps` does not call `__init__`.

    Args:
        eps: The largest `norm` of a change. It is a number, a vector with a value for each example,
            or, for the built-in threats, any array that broadcasts to the inputs.
        bounds: `(lower, upper)`, the box that every input stays in. Each may be an array that
            broadcasts to the inputs, or None to leave that side open. None removes the box.

    Examples:
        >>> import jax.numpy as jnp, jaxrobust as jrb
        >>> class Brighter(jrb.Threat):
        ...     def norm(self, delta):
        ...         return jnp.abs(delta).reshape(len(delta), -1).max(axis=1)
        ...     def project(self, x_adv, x):
        ...         return self.clip(jnp.clip(x_adv, x, x + self.eps))
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> jrb.run_attack(model, [[0.45], [0.55]], [0, 1], Brighter(0.1)).success
        array([ True, False])
    """

    name: ClassVar[str] = ""
    """The key by which an attack with several forms finds its `variant` for this threat."""
    is_box: ClassVar[bool] = False
    """Whether all features can reach their `limits` at once."""
    is_sparse: ClassVar[bool] = False
    """Whether eps limits which features change, and not how far."""

    def __init__(self, eps: Numbers = math.inf, bounds: Box | None = (0.0, 1.0)) -> None:
        ends: Any = (None, None) if bounds is None else bounds
        if not hasattr(ends, "__len__") or len(ends) != 2:
            raise InputError("bounds must be a pair (lower, upper), or None")
        self.eps = _checked_eps(eps)
        self.lower = _leaf("bounds", -math.inf if ends[0] is None else ends[0])
        self.upper = _leaf("bounds", math.inf if ends[1] is None else ends[1])
        sizes = zip(self.lower.shape[::-1], self.upper.shape[::-1], strict=False)
        if any(m != n and 1 not in (m, n) for m, n in sizes):
            raise InputError(f"bounds have shapes {self.lower.shape} and {self.upper.shape}")
        if not is_traced(self.bounds) and not np.all(self.lower <= self.upper):
            raise InputError("bounds must have lower <= upper, and no NaN")

    def __init_subclass__(cls) -> None:
        def flatten(threat: Threat) -> tuple[Any, Any]:
            arrays, settings = threat.fields()
            return arrays.values(), (tuple(arrays), tuple(settings.items()))

        def rebuild(static: Any, arrays: Any) -> Threat:
            names, settings = static
            threat = object.__new__(cls)
            vars(threat).update([*zip(names, arrays, strict=True), *settings], _array_names=names)
            return threat

        def author(method: str) -> type:
            return next(base for base in cls.__mro__ if method in vars(base))

        jax.tree_util.register_pytree_node(cls, flatten, rebuild)
        if "worst_drop" in vars(cls) and "is_box" not in vars(cls):
            cls.is_box = False  # Bounds would not ask a box.
        shapers = [base for base in cls.__mro__ if _SHAPING & vars(base).keys()]
        for claim in _CLAIMS:
            if not all(shaper in author(claim).__mro__ for shaper in shapers):
                setattr(cls, claim, getattr(Threat, claim))
        for name in "project", "limits":
            if author(name) is cls or Threat not in author(name).__mro__:
                setattr(cls, name, _with_broadcasting_eps(getattr(cls, name)))

    def __repr__(self) -> str:
        rest = "".join(f", {name}={value!r}" for name, value in self.fields()[1].items())
        return f"{type(self).__name__}({self.eps!s}, bounds=({self.lower!s}, {self.upper!s}){rest})"

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The box, as `(lower, upper)`."""
        return self.lower, self.upper

    @abstractmethod
    def norm(self, delta: Inputs) -> PerExample:
        """The size of each example's change, in the units of eps."""

    @abstractmethod
    def project(self, x_adv: Inputs, x: Inputs) -> Inputs:
        """The allowed point nearest to `x_adv`. This defines the threat."""

    def with_eps(self, eps: Numbers) -> Self:
        """The same threat with another eps."""
        return self._with(eps=_checked_eps(eps))

    def eps_for(self, x: Inputs | np.ndarray) -> Float[Array, "#batch *#features"]:
        """eps, in a shape that broadcasts to `x`."""
        eps = self.aligned(x.shape).eps
        return eps if eps.ndim > 1 else per_row(eps, x)

    def radius(self, x: Inputs | np.ndarray) -> PerExample:
        """Each example's largest eps."""
        return jnp.broadcast_to(flat_rows(self.eps_for(x)).max(axis=1), len(x))

    def clip(self, x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """The nearest point in the box."""
        return jnp.clip(x, self.lower, self.upper)

    def room(self, x: Inputs, direction: Float[Array, "..."]) -> Inputs:
        """How far the box lets each feature move along the sign of `direction`."""
        return jnp.maximum(jnp.where(direction > 0, self.upper - x, x - self.lower), 0.0)

    def reach(self, x: Inputs) -> PerExample:
        """The distance to the farthest corner of the box; huge but finite without one."""
        return self.norm(jnp.minimum(jnp.maximum(self.upper - x, x - self.lower), FAR))

    def unit(self, direction: Inputs) -> Inputs:
        """Scale each row to length 1; a zero row stays zero."""
        direction = jax.vmap(geometry.unit_peak)(direction)
        return direction / per_row(jnp.maximum(self.norm(direction), 1.0), direction)

    def steepest(self, gradient: Inputs) -> Inputs:
        """The direction of length 1 in which to follow `gradient`."""
        return self.unit(gradient)

    def ascend(self, x_adv: Inputs, x: Inputs, gradient: Inputs, length: Lengths) -> Inputs:
        """Take a step of that length uphill from `x_adv`, to an allowed point."""
        return self.project(x_adv + per_row(length, x) * self.steepest(gradient), x)

    def noise(self, keys: Keys, x: Inputs) -> Inputs:
        """A random direction for each example, with entries of about 1."""
        return jax.vmap(lambda key: jax.random.normal(key, x.shape[1:], jnp.float32))(keys)

    def sample(self, keys: Keys, x: Inputs) -> Inputs:
        """A random allowed point for each example."""
        return self.project(x + self.eps_for(x) * self.noise(keys, x), x)

    def extreme(self, gradient: Inputs, x: Inputs) -> Inputs:
        """An allowed point far along `gradient`; for the built-in threats, the farthest."""
        # Without `limits`, so that bounds can hold those against the result.
        corner = x + jnp.sign(gradient) * jnp.minimum(Threat.room(self, x, gradient), FAR)
        return jnp.clip(self.project(corner, x), *self.bounds)

    def inner_box(self, x: Inputs) -> tuple[Inputs, Inputs]:
        """A box on which bounds would be no looser, for a hopeful guess at whether to try them."""
        lower, upper = (self.extreme(sign * jnp.ones_like(x), x) for sign in (-1, 1))
        return lower, upper

    def limits(self, x: Inputs) -> Float[Array, "#batch *#features"]:
        """At least as far as each feature can move. Certificates rest on this."""
        return jnp.full((1,) * x.ndim, jnp.inf, jnp.float32)

    def l2_radius(self, x: Inputs) -> Scalar | None:
        """The radius of an L2 ball round one example `x` that holds the threat, if that helps."""
        return None

    def l1_radius(self, x: Inputs) -> Scalar | None:
        """The same for an L1 ball."""
        return None

    def worst_drop(self, gradient: Inputs, x: Inputs) -> Scalar:
        """At least as much as a linear function can fall from one example `x`, a batch of 1.

        It must be a sum of terms that are never negative, so that its rounding has a known bound.
        """
        rooms = self.upper - x, x - self.lower
        up, down = (jnp.minimum(jnp.maximum(room, 0.0), self.limits(x)) for room in rooms)
        return inner(jnp.maximum(gradient, 0), down) + inner(jnp.maximum(-gradient, 0), up)

    def ball_drop(self, gradient: Float[Array, "#batch *features"], x: Inputs) -> Lengths:
        """Like `worst_drop`, but for each example of a batch, and as if there were no box."""
        return flat_rows(jnp.abs(gradient) * self.limits(x)).sum(axis=1)

    def slope(self, gradient: Inputs, x: Inputs) -> PerExample:
        """The most that a linear function gains per unit of distance, moving within the box."""
        raise self.declined("a minimum-norm attack")

    def linear_distance(self, x: Inputs, margin: PerExample, gradient: Inputs) -> PerExample:
        """The distance that would close `margin` if the model were linear; 0 where it is flat."""
        distance = jnp.abs(margin) / self.slope(gradient, x)
        return jnp.where(jnp.isfinite(distance), distance, 0.0)

    def shortest_step(self, x: Inputs, gradient: Inputs, change: PerExample) -> Inputs:
        """The shortest step in the box that alters a linear function by `change`; eps is ignored.

        Where the box allows no such step, the one that comes closest.
        """
        raise self.declined("a minimum-norm attack")

    def variant[T](self, attack: str, **by_name: T) -> T:
        """Of an attack's forms for different threats, the one for this threat's `name`."""
        if self.name not in by_name:
            raise self.declined(attack)
        return by_name[self.name]

    def declined(self, what: str) -> InputError:
        """The error to raise for an attack, or anything else, that cannot serve this threat."""
        return InputError(f"the threat {type(self).__name__} does not support {what}")

    def evened(self, x: Inputs) -> tuple[Self, Units]:
        """The same set in units in which each example has one eps, as searches expect."""
        if (threat := self.aligned(x.shape)).eps.ndim > 1:
            raise self.declined("an eps for each feature")
        return threat, Units(x)

    def fitted(self, shape: tuple[int, ...], *, channels_first: bool) -> Self:
        """For inputs of `shape`, and a model that is known to have its channels first or is not."""
        return self

    def size_in_words(self, eps: float) -> str:
        """An eps, as reports give it."""
        return written(eps)

    def in_words(self, size: str) -> str:
        """What follows "stay correct under every", given the eps in words."""
        name = {"Linf": "L-infinity"}.get(type(self).__name__, type(self).__name__)
        return f"{name} perturbation up to {size}"

    def aligned(self, shape: tuple[int, ...]) -> Self:
        """For inputs of `shape`: eps as a scalar, a vector by example, or else of their rank."""
        threat = jax.tree.map(lambda a: _of_rank(a, len(shape)) if np.ndim(a) else a, self)
        if self.eps.size == 1:
            return threat._with(eps=self.eps.reshape(()))
        by_example = self.eps.shape == (shape[0], *[1] * (self.eps.ndim - 1))
        return threat._with(eps=self.eps.reshape(-1)) if by_example else threat

    def take(self, rows: np.ndarray, shape: tuple[int, ...]) -> Self:
        """For some rows of inputs of `shape`. Every array gets those rows, so it can be split."""

        def own_rows(array: Any) -> Any:
            array = array if np.ndim(array) else _of_rank(array, len(shape))
            return array[rows if len(array) > 1 else np.zeros_like(rows)]

        threat = self.aligned(shape)
        return jax.tree.map(own_rows, threat._with(eps=threat.eps.reshape(threat.eps.shape or 1)))

    def varies_by_example(self, shape: tuple[int, ...]) -> bool:
        """Whether any of its arrays has a row for each of the inputs."""
        return any(np.ndim(a) and len(a) > 1 for a in jax.tree.leaves(self.aligned(shape)))

    def fields(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its arrays and its static settings, by name."""
        rest = dict(vars(self))
        # JAX may rebuild a threat with anything in an array's place, so the names are remembered.
        names = rest.pop("_array_names", None) or [n for n in rest if _holds_arrays(rest[n])]
        return {name: rest.pop(name) for name in names}, rest

    def _with(self, **changes: Any) -> Self:
        threat = object.__new__(type(self))
        vars(threat).update(vars(self), **changes)
        return threat


def _with_broadcasting_eps(method: Callable[..., Array]) -> Callable[..., Array]:
    """In a batch eps is a vector by example, which `x + self.eps` would take for one by feature."""

    @wraps(method)
    def run(self: Threat, *arrays: Array, **named: Array) -> Array:
        x = named["x"] if named else arrays[-1]
        threat = self._with(eps=Threat.eps_for(self, x)) if self.eps.ndim == 1 else self
        return method(threat, *arrays, **named)

    return run


def _holds_arrays(value: Any) -> bool:
    return hasattr(value, "shape") or any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(value))


def _of_rank(array: Any, rank: int) -> Any:
    return np.reshape(array, (1,) * (rank - np.ndim(array)) + np.shape(array))


def _checked_eps(value: Any) -> Any:
    eps = _leaf("eps", value)
    if not is_traced(eps) and not np.all(eps >= 0):
        raise InputError(f"eps must be zero or positive, got {np.min(eps):g}")
    return eps


def _leaf(name: str, value: Any) -> Any:
    """Always float32, so that 0.1, np.float32(0.1) and 1 share one trace."""
    if is_traced(value):
        return jnp.asarray(value, jnp.float32)
    try:
        return np.array(from_tensor(value), np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numeric, got {value!r}") from None
