"""Give steps the gradient of the ramp that they follow (Athalye et al., arXiv:1802.00420).

A step is rounding, a comparison, a trip through integers, a stopped gradient, a custom derivative
of zero, or code that JAX cannot differentiate. No value changes.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.compiler import Call, Node, Trace, tracing
from jaxrobust.models.heads.elementwise import is_same, scalar

_STAIRCASES = {"round", "floor", "ceil", "sign", "stop_gradient"}
_LOOPS = {"scan", "cond"}  # These count only if no gradient comes through them.
_WITHOUT_DERIVATIVE = {"pure_callback", "io_callback", "while"} | _LOOPS
_ARITHMETIC = {"add", "sub", "mul", "div", "max", "min"}

# For operations on integers and truth values: a smooth function that they follow.
_RAMPS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("gt", "ge", "sub"), jnp.subtract),
    **dict.fromkeys(("lt", "le"), lambda a, b: b - a),
    **dict.fromkeys(("add", "and", "or"), jnp.add),
    **dict.fromkeys(("neg", "not"), jnp.negative),
    **dict.fromkeys(("shift_right_logical", "shift_right_arithmetic"), lambda a, b: a / 2**b),
    "shift_left": lambda a, b: a * 2**b,
    "convert_element_type": jnp.positive,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "clamp": lambda lower, a, upper: jnp.clip(a, lower, upper),
}


class StraightThrough:
    """Finds the steps between the input and `logits`, and interprets one run of `program`.

    Unless `through`, it only keeps JAX from trying to differentiate what it cannot.
    """

    def __init__(self, program: Trace, logits: Node, through: bool) -> None:
        nodes = [node for node in tracing.in_order(logits) if node.moving]
        unchecked, dead, self._trusted = set(nodes), set[Node](), set[Node]()
        for call in program.every_call():
            is_opaque = call.has_own_derivative or (call.name in _LOOPS and call.body is None)
            if is_opaque and (call.nodes & unchecked) - self._trusted:
                (dead if through and not _has_gradient(call) else self._trusted).update(call.nodes)
        self._steps = self._sole_paths(nodes) if through else set()
        self._smoothed = {part for step in self._steps for part in _discrete_sources(step)}
        blocked = {node for node in nodes if node.operation in _WITHOUT_DERIVATIVE}
        self.opened = (self._steps | self._smoothed | dead | blocked) - self._trusted
        self._ramps: dict[Node, Array] = {}

    def run(self, call: Call, operands: list[Any]) -> list[Any]:
        if call.body is not None or self.opened.isdisjoint(call.outputs):
            return call.apply(*operands)
        blocked = call.name in _WITHOUT_DERIVATIVE
        results = call.apply(*(lax.stop_gradient(operands) if blocked else operands))
        for index, node in enumerate(call.outputs):
            if node in self._steps or node in self._smoothed:
                ramp = self._ramp(node, operands)
                if ramp is not None and tracing.is_real(node):
                    results[index] = _with_gradient_of(lax.stop_gradient(results[index]), ramp)
                elif ramp is not None:
                    self._ramps[node] = _with_gradient_of(jnp.float32(results[index]), ramp)
        return results

    def _ramp(self, node: Node, operands: list[Any]) -> Array | None:
        def smoothed(place: int) -> Array:
            return self._ramps.get(node.inputs[place], jnp.asarray(operands[place], jnp.float32))

        name = node.operation
        if _is_staircase(node):
            return smoothed(node.inputs.index(_followed(node)))
        smooth = [smoothed(place) for place in range(len(operands))]
        if name == "select_n" and len(smooth) == 3 and not _moves_data(node):
            ramp = smooth[0] * (smooth[2] - smooth[1])
        elif name == "gather" and _is_lookup(node):
            ramp = _along_a_table(node, operands[0], operands[1], smooth[1])
        elif name in tracing.MOVES | {"reduce_sum"}:
            ramp = tracing.apply_to_data(node, smooth, operands)
        elif name in _RAMPS:
            ramp = _RAMPS[name](*smooth)
        else:
            return None
        return jnp.broadcast_to(ramp, node.type.shape)

    def _sole_paths(self, nodes: list[Node]) -> set[Node]:
        """The steps that gradients cannot go round.

        In `x * (x > 0)` or `x - floor(x)` the gradient is right as it is. So a step is left alone
        if, before any weights, it meets a smooth function of the values that it came from.
        """
        steps, accompanied = set[Node](), set[Node]()
        # Since the last weights: each value's sources, its smooth sources, and the steps passed.
        origins, smoothly, behind = (dict[Node, set[Node]]() for _ in range(3))
        for node in nodes:
            inputs = [operand for operand in node.inputs if operand.moving]
            if not inputs or node.operation in tracing.PRODUCTS:
                origins[node], smoothly[node], behind[node] = {node}, {node}, set()
                continue
            for known in origins, smoothly, behind:
                known[node] = set[Node]().union(*(known[operand] for operand in inputs))
            if node not in self._trusted and _is_step(node):
                steps.add(node)
                smoothly[node], behind[node] = set(), behind[node] | {node}
            elif not tracing.is_real(node):
                smoothly[node] = set()
            elif node.operation in _ARITHMETIC:
                for one, other in itertools.permutations(inputs, 2):
                    accompanied |= {s for s in behind[one] if origins[s] <= smoothly[other]}
                behind[node] -= accompanied
        return steps - accompanied


def _is_lookup(gather: Node) -> bool:
    table, index = gather.inputs
    return not table.moving and index.type.shape == (*gather.type.shape, 1)


def _along_a_table(node: Node, table: Array, index: Array, smooth_index: Array) -> Array:
    look_up = partial(node.apply, table, mode=lax.GatherScatterMode.CLIP)
    after, before = (jnp.float32(look_up(at)) for at in (index + 1, jnp.maximum(index, 1) - 1))
    return smooth_index[..., 0] * (after - before) / 2


def _is_step(node: Node) -> bool:
    if not tracing.is_real(node):
        return False
    if node.operation == "select_n":
        return not _moves_data(node)
    if node.operation == "gather":
        return _is_lookup(node)
    if node.operation == "convert_element_type":
        return not tracing.is_real(node.inputs[0])
    return _is_staircase(node)


def _is_staircase(node: Node) -> bool:
    return tracing.is_real(node) and _followed(node) is not None


def _followed(node: Node) -> Any:
    """The operand that `node` stays close to, though no gradient says so; or None."""
    if node.operation == "sub":
        whole, rest = node.inputs
        rest = rest.inputs[1] if rest.operation == "select_n" else rest
        is_fraction = rest.operation == "sub" and rest.inputs[1].operation in _STAIRCASES
        is_left_over = rest.operation == "rem" or is_fraction
        return whole if is_left_over and is_same(rest.inputs[0], whole) else None
    if node.operation not in _STAIRCASES | _WITHOUT_DERIVATIVE:
        return None
    # Foreign code that keeps its operand's shape is taken for a filter, such as JPEG.
    alike = [n for n in node.inputs if n.moving and n.type.shape == node.type.shape]
    return alike[0] if len(alike) == 1 else None


def _moves_data(selection: Node) -> bool:
    return any(case.moving for case in selection.inputs[1:])


def _discrete_sources(node: Node) -> Iterator[Node]:
    """The integers and truth values between a step and the real numbers that it comes from."""
    real = {part for part in tracing.in_order(node)[:-1] if tracing.is_real(part)}
    return (part for part in tracing.in_order(node, real)[:-1] if part.moving and part not in real)


def reaches(fn: Callable[..., Any], *arguments: Any) -> bool:
    """Whether reverse mode passes anything from `fn`'s results to `arguments`, which are real."""

    def pull_back(arguments: Any, seed: Array) -> Any:
        results, pull = jax.vjp(fn, *arguments)
        return pull(jax.tree.map(lambda result: jnp.full_like(result, seed), results))

    live: set[Node] = set()
    gradients = jax.tree.leaves(tracing.trace(pull_back, arguments, np.float32(1)).outputs)
    for node in (node for gradient in gradients for node in tracing.in_order(gradient)):
        is_zeroed = node.operation == "mul" and any(scalar(n) == 0 for n in node.inputs)
        if node.operation in ("input", "get") or (live.intersection(node.inputs) and not is_zeroed):
            live.add(node)
    return not live.isdisjoint(gradients)


def _has_gradient(call: Call) -> bool:
    places = [i for i, node in enumerate(call.inputs) if node.moving and tracing.is_real(node)]

    def real_results(*moving: Array) -> list[Array]:
        given = dict(zip(places, moving, strict=True))
        operands = (given.get(i, jnp.zeros_like(node.type)) for i, node in enumerate(call.inputs))
        results = zip(call.outputs, call.apply(*operands), strict=True)
        return [result for node, result in results if tracing.is_real(node)]

    return reaches(real_results, *(call.inputs[place].type for place in places))


@jax.custom_jvp
def _with_gradient_of(value: Array, source: Array) -> Array:
    return value


_with_gradient_of.defjvp(lambda values, tangents: (values[0], tangents[1].astype(values[0].dtype)))
