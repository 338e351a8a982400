"""All reading and rewriting of jaxprs, whose types differ between JAX versions."""

import operator
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import Literal, jaxpr_as_fun

# Primitives that only call another jaxpr, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
}

_EQUAL_BRANCHES = "jaxrobust_fast_layer"

# From a primitive's parameters and its operands' types to a jitted replacement, or None.
Rule = Callable[[Mapping[str, Any], list[Any]], Callable[..., Any] | None]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value of a traced function, with nested calls inlined."""

    operation: str
    type: Any
    """Has a shape and a dtype."""
    inputs: tuple["Node", ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    apply: Callable[..., Any] = lambda: None
    """Computes the value from those of `inputs`. Keywords override `params`."""


def cpu_or_stock(cpu: Callable[..., Any], stock: Callable[..., Any], *args: Any) -> Any:
    """Run one of two functions with equal values, by platform. `trace` reads the stock one."""
    with jax.named_scope(_EQUAL_BRANCHES):
        return jax.lax.platform_dependent(*args, cpu=cpu, default=stock)


def trace(fn: Callable[..., Any], *args: Any) -> Node:
    """The computation behind the first output of `fn(*args)`."""
    traced = jax.make_jaxpr(fn)(*args)
    return _inline(traced, [Node("input", var.aval) for var in _open(traced).invars])[0]


def in_order(output: Any) -> list[Any]:
    """Everything that `output` depends on, each after its own `inputs`."""
    ordered: dict[Any, None] = {}
    waiting = [output]
    while waiting:
        if missing := [node for node in waiting[-1].inputs if node not in ordered]:
            waiting.extend(missing)
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def moving(output: Node) -> list[Node]:
    """The part of `in_order` that depends on the function's input."""
    found: dict[Node, None] = {}
    for node in in_order(output):
        if node.operation == "input" or any(operand in found for operand in node.inputs):
            found[node] = None
    return list(found)


def operations(output: Node) -> set[str]:
    """The names of all the primitives that `output` depends on."""
    return {node.operation for node in in_order(output)}


def rewritten(
    fn: Callable[[Any], Any], rules: Mapping[str, Rule], within: Container[str] | None = None
) -> Callable[[Any], Any]:
    """`fn`, from one pytree to another, with primitives replaced by name.

    `within` names the primitives whose inner code is rewritten too; by default all.
    """

    def rewrite(value: Any) -> Any:
        """Unchanged values come back as they are, which keeps JAX's caches."""
        if type(value) is tuple:
            parts = tuple(map(rewrite, value))
            return value if all(map(operator.is_, parts, value)) else parts
        if not hasattr(value, "eqns"):
            return value
        equations = [replace(equation) for equation in value.eqns]
        if all(map(operator.is_, equations, value.eqns)):
            return value
        if _open(value) is value:
            return value.replace(eqns=equations)
        return value.replace(jaxpr=value.jaxpr.replace(eqns=equations))

    def replace(equation: Any) -> Any:
        name, params = equation.primitive.name, equation.params
        types = [var.aval for var in equation.invars]
        if name in rules and (substitute := rules[name](params, types)) is not None:
            (call,) = jax.make_jaxpr(substitute)(*types).eqns
            return call.replace(invars=equation.invars, outvars=equation.outvars)
        if within is not None and name not in within:
            return equation
        values = tuple(params.values())
        if (changed := rewrite(values)) is values:
            return equation
        return equation.replace(params=dict(zip(params, changed, strict=True)))

    def run(argument: Any) -> Any:
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(argument)
        results = jaxpr_as_fun(rewrite(traced))(*jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def _open(traced: Any) -> Any:
    return getattr(traced, "jaxpr", traced)


def _constant(value: Any, aval: Any) -> Node:
    return Node("constant", aval, apply=lambda: value)


def _inline(traced: Any, inputs: list[Node]) -> list[Node]:
    jaxpr = _open(traced)
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
        nodes[var] = _constant(value, var.aval)

    def read(var: Any) -> Node:
        return _constant(var.val, var.aval) if isinstance(var, Literal) else nodes[var]

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        arguments = [read(var) for var in equation.invars]
        if name in _CALLS:
            results = _inline(params[_CALLS[name]], arguments)
        elif name == "cond" and params.get("branches_platforms"):
            ours = str(equation.source_info.name_stack).endswith(_EQUAL_BRANCHES)
            branch = params["branches"][-1] if ours else _branch_for_this_platform(params)
            results = _inline(branch, arguments[1:])
        else:
            results = [
                Node(name, var.aval, tuple(arguments), params, _applier(equation, index))
                for index, var in enumerate(equation.outvars)
            ]
        nodes.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _branch_for_this_platform(params: Mapping[str, Any]) -> Any:
    backend = jax.default_backend()
    here = {"cuda", "rocm"} if backend == "gpu" else {backend}
    branches = zip(params["branches_platforms"], params["branches"], strict=True)
    return next(branch for platforms, branch in branches if not platforms or here & set(platforms))


def _applier(equation: Any, index: int) -> Callable[..., Any]:
    def apply(*operands: Any, **overrides: Any) -> Any:
        result = equation.primitive.bind(*operands, **{**equation.params, **overrides})
        return result[index] if equation.primitive.multiple_results else result

    return apply
