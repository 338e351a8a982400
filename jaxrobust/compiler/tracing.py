"""A traced function as a graph that can be read, and run again with its inner values in reach."""

import hashlib
import math
import re
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxrobust.compiler import jaxprs
from jaxrobust.core.rows import fingerprint, is_traced

IDENTITIES = frozenset(
    {"copy", "name", "stop_gradient", "sharding_constraint", "device_put", "optimization_barrier"}
)
"""Operations whose results are their operands."""

MOVES = IDENTITIES | {
    *("reshape", "transpose", "squeeze", "rev", "broadcast_in_dim", "tile"),
    *("slice", "dynamic_slice", "gather", "split", "unstack"),
    *("concatenate", "stack", "pad", "select_n", "dynamic_update_slice"),
}
"""Operations that only select and arrange values."""

PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})

# Code in these folders is not the user's.
_LIBRARIES = *map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[1])


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value: the "input", a "weight", a "constant", or the result of a primitive."""

    operation: str
    type: Any
    """Has a shape and a dtype."""
    inputs: tuple["Node", ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    apply: Callable[..., Any] = lambda: None
    """Computes the value from those of `inputs`. Keywords override `params`."""
    index: int = 0
    """Which of its primitive's results, or of the weights, this is."""
    moving: bool = False
    """Whether it depends on the input."""
    origin: tuple[Any, ...] = ()
    """The equation that made it, after the calls that it is inside."""


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    """One primitive as the function applied it. If that only calls other code, `body` has it."""

    name: str
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    apply: Callable[..., list[Any]]
    effects: Collection[Any] = ()
    body: tuple["Call", ...] | None = None
    has_own_derivative: bool = False

    @cached_property
    def nodes(self) -> frozenset[Node]:
        """All that it computes."""
        return frozenset(self.outputs).union(*(call.nodes for call in self.body or ()))


# Computes a call's results from its operands, in place of `call.apply`.
Interpreter = Callable[[Call, list[Any]], list[Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    arguments: tuple[Node, ...]
    calls: tuple[Call, ...]
    outputs: Any
    """What the function returned, with nodes for arrays."""

    def every_call(self) -> Iterator[Call]:
        """Each call comes before those in its body."""
        waiting = list(reversed(self.calls))
        while waiting:
            yield (call := waiting.pop())
            waiting += reversed(call.body or ())

    def run(
        self,
        arguments: Any,
        wanted: Any,
        opened: Collection[Node] = (),
        interpreter: Interpreter = lambda call, operands: call.apply(*operands),
    ) -> Any:
        """The values of `wanted`, a pytree of nodes.

        A call runs whole, and so keeps its own derivative, unless it hides a wanted node or
        computes an `opened` one.
        """
        values = dict(zip(self.arguments, jax.tree.leaves(arguments), strict=True))
        needed = set(jax.tree.leaves(wanted))

        def read(node: Node) -> Any:
            return node.apply() if node.operation == "constant" else values[node]

        def execute(calls: tuple[Call, ...]) -> None:
            for call in calls:
                if call.body and call.nodes & needed.difference(call.outputs).union(opened):
                    execute(call.body)
                else:
                    results = interpreter(call, list(map(read, call.inputs)))
                    values.update(zip(call.outputs, results, strict=True))

        execute(self.calls)
        return jax.tree.map(read, wanted)


def trace(fn: Callable[..., Any], *arguments: Any) -> Trace:
    """The last argument is the input, and any before it hold weights."""
    # A new function each time, or JAX would reuse a trace with the values that `fn` closed over.
    traced, shapes = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*arguments)
    *weights, x = (var.aval for var in jaxprs.opened(traced).invars)
    inputs = [Node("weight", aval, index=index) for index, aval in enumerate(weights)]
    inputs.append(Node("input", x, moving=True))
    calls, outputs = _inline(traced, inputs)
    return Trace(tuple(inputs), calls, jax.tree.unflatten(jax.tree.structure(shapes), outputs))


def in_order(output: Any, stop: Collection[Any] = ()) -> list[Any]:
    """Everything that `output` depends on, each after its own `inputs`; nothing behind `stop`."""
    ordered: dict[Any, None] = {}
    waiting = [output]
    while waiting:
        operands = () if waiting[-1] in stop else waiting[-1].inputs
        if missing := [node for node in operands if node not in ordered]:
            waiting.extend(missing)
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def evaluate(output: Node, given: Mapping[Node, Any]) -> Any:
    """One value from the `given` ones, primitive by primitive."""
    values = dict(given)
    for node in in_order(output, given):
        if node not in given:
            values[node] = node.apply(*(values[operand] for operand in node.inputs))
    return values[output]


def written_as(node: Node) -> str:
    """The layers and functions that a node is inside, and the line of the user's that led to it."""
    names, lines = [], []
    for equation in node.origin:
        source = equation.source_info
        frames = source.traceback.frames if source.traceback else []
        names += [s.name for s in source.name_stack.stack if type(s).__name__ == "Scope"]
        names += [equation.params["name"]] if equation.primitive.name == "jit" else []
        own = (frame for frame in frames if not frame.file_name.startswith(_LIBRARIES))
        lines += [f"{Path(frame.file_name).name}:{frame.line_num}" for frame in own][:1]
    public = [name for name in dict.fromkeys(names) if not name.startswith(("_", "<"))]
    return " at ".join(filter(None, ["/".join(public), *lines[:1]]))


def jax_function(node: Node) -> str | None:
    """The name of the function of JAX's, with its own derivative, whose result this is."""
    callee = jaxprs.callee(node.origin[-2]) if len(node.origin) > 1 else None
    if callee is None or not callee.has_own_derivative:
        return None
    code, result = jaxprs.opened(callee.code), node.origin[-1].outvars[node.index]
    is_jaxs = Path(code.debug_info.func_filename or "").is_relative_to(Path(jax.__file__).parent)
    return code.debug_info.func_name.lstrip("_") if is_jaxs and result in code.outvars else None


def is_known(node: Node) -> bool:
    """False for a leaf whose value comes only when the code runs, and for a host's answer."""
    if node.operation == "constant":
        return not is_traced(node.apply()) and not isinstance(node.apply(), jax.Ref)
    return node.operation not in ("input", "weight", "pure_callback", "io_callback", "new_ref")


def digest(program: Trace) -> str:
    """Equal for two traces only if they do the same, on one version of JAX."""
    numbers = {node: number for number, node in enumerate(program.arguments)}
    whole = hashlib.sha256()

    def mention(node: Node) -> Any:
        if node.operation == "constant" and is_known(node):
            return fingerprint(node.apply())
        return numbers.setdefault(node, len(numbers))

    for call in program.every_call():
        if call.body is None:
            params = [node.params for node in call.outputs[:1]]
            values = [(mention(n), n.type.dtype) for n in call.inputs + call.outputs]
            line = repr((call.name, params, values))
            whole.update(re.sub(r"0x[0-9a-fA-F]+", "", line).encode())
    whole.update(repr([*map(mention, jax.tree.leaves(program.outputs))]).encode())
    return whole.hexdigest()[:16]


def _constant(value: Any, aval: Any) -> Node:
    return Node("constant", aval, apply=lambda: value)


def _inline(
    traced: Any, inputs: list[Node], callers: tuple[Any, ...] = ()
) -> tuple[tuple[Call, ...], list[Node]]:
    jaxpr, calls = jaxprs.opened(traced), []
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
        nodes[var] = _constant(value, var.aval)

    def read(var: Any) -> Node:
        return _constant(var.val, var.aval) if isinstance(var, Literal) else nodes[var]

    for equation in jaxpr.eqns:
        calls.append(_call(equation, tuple(map(read, equation.invars)), (*callers, equation)))
        nodes.update(zip(equation.outvars, calls[-1].outputs, strict=True))
    return tuple(calls), [read(var) for var in jaxpr.outvars]


def _call(equation: Any, inputs: tuple[Node, ...], origin: tuple[Any, ...]) -> Call:
    name, apply = equation.primitive.name, _applier(equation)
    if (callee := jaxprs.callee(equation)) is None:
        # What is read from a mutable array may have come from the input.
        moving = any(node.moving for node in inputs) or name == "new_ref"

        def result(index: int, aval: Any) -> Node:
            def one(*operands: Any, **overrides: Any) -> Any:
                return apply(*operands, **overrides)[index]

            return Node(name, aval, inputs, equation.params, one, index, moving, origin)

        outputs = tuple(result(index, var.aval) for index, var in enumerate(equation.outvars))
        return Call(name, inputs, outputs, apply, equation.effects)
    body, results = _inline(callee.code, list(inputs[callee.skipped :]), origin)
    computed = {node for call in body for node in call.outputs}
    for index, node in enumerate(results):
        if node not in computed:
            # A result that is only passed along still gets the call's own derivative.
            copy = Node("copy", node.type, (node,), apply=lambda x: x, moving=node.moving)
            body += (Call("copy", (node,), (copy,), lambda x: [x]),)
            results[index] = copy
    return Call(callee.name, inputs, tuple(results), apply, (), body, callee.has_own_derivative)


def _applier(equation: Any) -> Callable[..., list[Any]]:
    primitive, source = equation.primitive, equation.source_info

    def apply(*operands: Any, **overrides: Any) -> list[Any]:
        params = primitive.get_bind_params({**equation.params, **overrides})
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names):
            results = primitive.bind(*operands, **params)
        return list(results) if primitive.multiple_results else [results]

    return apply


def terms(node: Node) -> int:
    """The most terms in one result of a product, or of a sum over axes or windows."""
    name, params, shape = node.operation, node.params, node.inputs[0].type.shape
    if name == "dot_general":
        return math.prod(shape[axis] for axis in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        kernel = node.inputs[1].type
        return kernel.size // max(kernel.shape[params["dimension_numbers"].rhs_spec[0]], 1)
    if name == "reduce_window_sum":
        return math.prod(params["window_dimensions"])
    return math.prod(shape[axis] for axis in params.get("axes", [params.get("axis")]))


def is_data(node: Node, place: int) -> bool:
    """Whether that operand of a move is moved, rather than an index or a condition."""
    if node.operation == "select_n":
        return place > 0
    indexed = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
    return place < indexed.get(node.operation, len(node.inputs))


def is_real(node: Node) -> bool:
    return jax.dtypes.issubdtype(node.type.dtype, np.floating)


def apply_to_data(node: Node, data: Iterable[Any], indices: Iterable[Any]) -> Any:
    """Apply a move, taking what it moves from `data` and its other operands from `indices`."""
    pairs = enumerate(zip(data, indices, strict=True))
    return node.apply(
        *(moved if is_data(node, place) else index for place, (moved, index) in pairs)
    )
