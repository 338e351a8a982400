"""Cut a model beneath its head, so that it gives logits whose largest is its real prediction."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.compiler import Node, Trace, tracing
from jaxrobust.core.rows import is_traced
from jaxrobust.errors import InputError
from jaxrobust.models.heads.links import Link, decision, links_from, unwrapped
from jaxrobust.models.heads.ranges import value_range

_MAKE_PROBABILITIES = {"logistic", "exp", "argmax", "hardmax", "gt", "ge", "lt", "le"}
_PIECEWISE_LINEAR = {"max", "min", "clamp"}
_EXP_OF_LOG_SOFTMAX = ["exp", "minus logsumexp"], ["exp", "minus log of sum"]
# A probability is often nudged by a small constant, to keep its logarithm finite.
_NUDGE = 1e-3
# How far a class is put behind when it has the larger logit, yet the head does not choose it.
_SETBACK = 0.01


class Cut(NamedTuple):
    logits: Array
    """The first of the largest in each row is the model's prediction."""
    plain: Array
    """The same, but for rows in which the head's rounding decides that."""
    aux: Any


@dataclass(frozen=True)
class Head:
    """`links` lead from the output inwards. A cut at depth d lies beneath the first d of them."""

    program: Trace
    output: Node
    rows: int
    classes: int
    links: list[Link]
    threshold: float | None = None
    """Above this a single output means class 1. The first link is then the fork that says so."""

    @property
    def is_affine(self) -> bool:
        """If so, the model has no head to speak of."""
        return all(link.is_affine for link in self.links)

    @property
    def for_callers(self) -> int:
        """The depth at which the output is logits: only probabilities and decisions are opened."""
        makers = [i for i, link in enumerate(self.links) if _makes_probabilities(link)]
        is_ours = self.output is not self.program.outputs[0]
        if not makers or not (
            is_ours or self._names_a_class or self.threshold or self._is_in_unit_range
        ):
            return self._least
        return self._past_the_shift(makers[0] + 1)

    @property
    def for_attacks(self) -> int:
        """Beneath all that could flatten a gradient, but outside a derivative of the user's."""
        own = (call for call in self.program.every_call() if call.has_own_derivative)
        hidden = {node for call in own for node in call.nodes.difference(call.outputs)}
        reachable = [i + 1 for i, link in enumerate(self.links) if link.source not in hidden]
        bent = self._beneath(lambda link: not link.is_affine)
        depth = min([d for d in reachable if d >= bent], default=max(reachable, default=0))
        return max(depth if bent else 0, self.for_callers)

    @property
    def for_bounds(self) -> int:
        """Bounds pass through what is piecewise linear, so that a margin is the output's own."""
        return self._beneath(lambda link: not _is_piecewise_linear(link))

    def node_at(self, depth: int) -> Node:
        return self.links[depth - 1].source if depth else self.output

    def logits_at(self, depth: int, value: Array) -> Array:
        """(rows, classes) from the value of `node_at(depth)`. Ties in the head are ignored."""
        width = self.links[depth - 1].width if depth else self.classes
        value = jnp.asarray(value, jnp.float32)
        if value.size != self.rows * width:
            value = value.ravel()[: self.rows * width]  # The rest only pads a batch.
        value = value.reshape(self.rows, width)
        sign = math.prod(link.sign for link in self.links[:depth])
        if (column := self.links[depth - 1].column if depth else None) is not None:
            value = value[:, column, None] - value[:, 1 - column, None]
        if value.shape[1] > 1:
            return value if sign > 0 else -value
        if boundary := self.boundary_at(depth):
            value = value - np.float32(boundary)
        return lax.pad(value if sign > 0 else -value, np.float32(0), ((0, 0, 0), (1, 0, 0)))

    def boundary_at(self, depth: int) -> float:
        """Beneath a fork: the number at which its two classes change places."""
        place = next(i for i, link in enumerate(self.links) if link.name == "fork")
        fork, beneath = self.links[place], self.links[place + 1 : depth]
        sign = math.prod(link.sign for link in (fork, *beneath))
        lowest, highest = (-math.inf, math.inf)
        if beneath and beneath[-1].column is None:
            lowest, highest = value_range(beneath[-1].source)

        def lead(number: float) -> float:
            number = _through(beneath, min(max(number, lowest), highest))
            values = [_through(c, number) if isinstance(c, list) else c for c in fork.columns]
            return values[1] - values[0]

        return _crossing(lead, sign)

    def run(self, depth: int, arguments: Any, **how: Any) -> Cut:
        """Run the model on its weights and input. `how` is passed to `Trace.run`."""
        wanted = self.node_at(depth), self.output, self.program.outputs[1]
        value, output, aux = self.program.run(arguments, wanted, **how)
        logits = plain = self.logits_at(depth, value)
        if depth > self._least:
            logits = _agreeing(plain, self._scores(lax.stop_gradient(output)))
        elif any(link.name == "log" for link in self.links):
            logits = jnp.maximum(plain, np.finfo(np.float32).min)  # The logarithm of 0 is no fault.
        return Cut(logits, plain, aux)

    def predictions(self, output: np.ndarray, rows: int) -> np.ndarray:
        """The classes that the whole model's output names, for any number of rows."""
        output = output.reshape(rows, -1)
        if self.threshold is not None:
            return (output[:, 0] > self.threshold).astype(int)
        return output[:, 0] if self._names_a_class else output.argmax(axis=1)

    def _scores(self, output: Array) -> Array:
        """(rows, classes), in which the first of the largest is the model's prediction."""
        output = output.reshape(self.rows, -1 if self.rows else 1)
        if self._names_a_class:
            return output == jnp.arange(self.classes, dtype=output.dtype)
        if self.threshold is None:
            return output
        output = output.astype(jnp.promote_types(output.dtype, jnp.float32))
        return jnp.concatenate([jnp.full_like(output, self.threshold), output], axis=1)

    def _beneath(self, is_in_the_way: Callable[[Link], bool]) -> int:
        depths = (i + 1 for i, link in enumerate(self.links) if is_in_the_way(link))
        return max(map(self._past_the_shift, depths), default=self._least)

    def _past_the_shift(self, depth: int) -> int:
        """Taking the maximum away is part of a softmax."""
        return depth + any(link.name == "minus max" for link in self.links[depth : depth + 1])

    @property
    def _least(self) -> int:
        return int(self.threshold is not None)

    @property
    def _names_a_class(self) -> bool:
        return self.threshold is None and self.output.type.size != self.rows * self.classes

    @property
    def _is_in_unit_range(self) -> bool:
        if [link.name for link in self.links[:2]] in _EXP_OF_LOG_SOFTMAX:
            return True
        lowest, highest = value_range(self.output)
        return lowest >= 0 and highest <= 1 + _NUDGE


def read_head(apply: Callable[[Any, Array], Any], params: Any, x: Any, aux: bool = False) -> Head:
    """Trace `apply(params, x)`. With `aux` it returns the output and a pytree of anything else."""
    program = tracing.trace(apply if aux else lambda *a: (apply(*a), None), params, x)
    rows = np.shape(x)[0]
    output = program.outputs[0]
    if not isinstance(output, Node):
        raise InputError(f"the model must return one array, got a {type(output).__name__}")
    shape = output.type.shape
    # A model that ends in `squeeze()` drops the axis of a single row.
    if not ((len(shape) in (1, 2) and shape[0] == rows) or (rows == 1 and len(shape) < 2)):
        raise InputError(
            f"the model must return logits of shape ({rows}, classes) for inputs of shape "
            f"{np.shape(x)}, got {shape}"
        )
    width = shape[-1] if len(shape) == 2 or (shape and rows == 1) else 1
    for call in program.every_call():
        if call.name == "_agreeing" and unwrapped(output) in map(unwrapped, call.outputs):
            output = call.inputs[1]  # A model of ours is inside, and its prediction is this one's.
    if (choice := decision(output, width)) is not None:
        links = [choice, *links_from(choice.source, choice.width)]
        return Head(program, output, rows, choice.width, links)
    links = links_from(output, width)
    if not tracing.is_real(output) and not any(map(_makes_probabilities, links)):
        raise InputError(f"the model must return logits, got values of type {output.type.dtype}")
    if width > 1:
        return Head(program, output, rows, width, links)
    threshold = single_threshold(output)
    fork = Link("fork", output, 1, columns=(threshold, []))
    return Head(program, output, rows, 2, [fork, *links], threshold)


def logits_of(apply: Callable[[Any, Array], Array], params: Any, x: Any) -> Array:
    """What `Model.__call__` returns."""
    head = read_head(apply, params, x)
    if is_traced((params, x)) or not head.is_affine:
        return head.run(head.for_callers, (params, x)).logits
    # Outside jit the function's own compiled parts are at hand, and those of its trace are not.
    return head.logits_at(head.for_callers, apply(params, x))


def single_threshold(output: Node) -> float:
    """Whether one output is a logit, a probability or the logarithm of one shows in its range."""
    lowest, highest = value_range(output)
    if not output.moving or lowest == highest or lowest < -_NUDGE < _NUDGE < highest:
        return 0.0
    used = {node.operation for node in tracing.in_order(output) if node.moving}
    if -_NUDGE <= lowest < 0.5 < highest <= 1 + _NUDGE:
        return 0.5
    if used & {"log", "log1p"} and lowest < math.log(0.5) and abs(highest) <= _NUDGE:
        return float(np.log(np.float32(0.5)))
    is_squashed = math.isfinite(highest - lowest) or used & {"logistic", "exp"}
    if is_squashed and not lowest < 0 < highest:
        raise InputError(
            f"the model's one output lies in [{lowest:.3g}, {highest:.3g}], so the threshold "
            "between its classes is unknown: return a logit, or a probability from 0 to 1"
        )
    return 0.0


def _any_link(link: Link, test: Callable[[Link], bool]) -> bool:
    return any(test(part) for chain in link.columns if isinstance(chain, list) for part in chain)


def _makes_probabilities(link: Link) -> bool:
    return link.name in _MAKE_PROBABILITIES or _any_link(link, _makes_probabilities)


def _is_piecewise_linear(link: Link) -> bool:
    if link.name == "fork":
        return not _any_link(link, lambda part: not _is_piecewise_linear(part))
    return link.is_affine or link.name in _PIECEWISE_LINEAR


def _through(chain: Any, number: float) -> float:
    for link in reversed(chain):
        number = link.fn(number)
    return number


def _crossing(lead: Callable[[float], float], sign: int) -> float:
    """The float32 at which `lead`, which rises if `sign` is 1, stops being positive."""

    def number(rank: int) -> float:
        return math.copysign(np.int32(abs(rank)).view(np.float32), rank) * sign

    largest = int(np.float32(1e30).view(np.int32))
    ranks = range(-largest, largest)
    place = bisect.bisect(ranks, False, key=lambda rank: bool(lead(number(rank)) > 0))
    found = number(ranks[place - 1]) if 0 < place < len(ranks) else 0.0
    return 0.0 if lead(0.0) == 0 and abs(found) < 1e-6 else found


@jax.jit
def _agreeing(logits: Array, scores: Array) -> Array:
    """`logits`, lowered where a head that saturates or rounds makes another class the prediction.

    The gradient stays that of `logits`.
    """
    fixed, classes = lax.stop_gradient(logits), jnp.arange(logits.shape[1])[None]
    predicted = scores.argmax(axis=1, keepdims=True)
    own = jnp.take_along_axis(fixed, predicted, axis=1)
    ahead = jnp.where(classes < predicted, fixed >= own, fixed > own)
    setback = jnp.maximum(jnp.minimum(fixed - own, _SETBACK), 2.0**-21 * jnp.abs(own) + 1e-30)
    agreeing = jnp.where(ahead, own - setback + (logits - fixed), logits)
    is_broken = ~(scores.astype(jnp.float32) < jnp.inf).all(axis=1, keepdims=True)
    return jnp.where(is_broken, jnp.nan, agreeing)
