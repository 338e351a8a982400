"""All reading of jaxprs, whose types differ between JAX versions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Literal

_CALLS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
}


@dataclass(frozen=True, eq=False)
class Node:
    """One value of a traced function, with nested calls inlined."""

    operation: str
    inputs: tuple["Node", ...] = ()


def trace(fn: Callable[..., Any], *args: Any) -> Node:
    """The computation behind the first output of `fn(*args)`."""
    traced = jax.make_jaxpr(fn)(*args)
    return _inline(traced, [Node("input") for _ in jax.tree.leaves(args)])[0]


def operations(output: Node) -> set[str]:
    """The names of all the primitives that `output` depends on."""
    seen, waiting = {output}, [output]
    while waiting:
        new = set(waiting.pop().inputs) - seen
        seen |= new
        waiting.extend(new)
    return {node.operation for node in seen}


def _inline(traced: Any, inputs: list[Node]) -> list[Node]:
    jaxpr = getattr(traced, "jaxpr", traced)
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Node:
        return Node("constant") if isinstance(var, Literal) or var not in nodes else nodes[var]

    for equation in jaxpr.eqns:
        name, arguments = equation.primitive.name, [read(var) for var in equation.invars]
        if name in _CALLS:
            results = _inline(equation.params[_CALLS[name]], arguments)
        else:
            results = [Node(name, tuple(arguments)) for _ in equation.outvars]
        nodes.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]
