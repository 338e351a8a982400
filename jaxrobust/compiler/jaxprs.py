"""What differs between JAX versions in reading and rewriting jaxprs."""

import operator
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

# Primitives that only call another jaxpr, and the parameter that holds it.
_CALLS = dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr")
_CALLS |= dict.fromkeys(("closed_call", "eval_jaxpr"), "call_jaxpr")
_CALLS |= dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr")

_EQUAL_BRANCHES = "jaxrobust_fast_layer"

# From a primitive's parameters and its operands' types to a jitted replacement, or None.
Rule = Callable[[Mapping[str, Any], list[Any]], Callable[..., Any] | None]


class Callee(NamedTuple):
    name: str
    code: Any
    has_own_derivative: bool = False
    skipped: int = 0
    """How many of the equation's first operands are not passed to `code`."""


def cpu_or_stock(cpu: Callable[..., Any], stock: Callable[..., Any], *args: Any) -> Any:
    """Run one of two functions with equal values, by platform. `callee` reads the stock one."""
    with jax.named_scope(_EQUAL_BRANCHES):
        return jax.lax.platform_dependent(*args, cpu=cpu, default=stock)


def callee(equation: Any) -> Callee | None:
    """The code behind an equation that only calls it."""
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return Callee(params.get("name", name), params[_CALLS[name]], name.startswith("custom_"))
    if name == "cond" and params.get("branches_platforms"):
        ours = str(equation.source_info.name_stack).endswith(_EQUAL_BRANCHES)
        branch = params["branches"][-1] if ours else _branch_for_this_platform(params)
        return Callee(name, branch, skipped=1)
    if name == "call_hi_primitive":
        # JAX's newer form of checkpoints and custom derivatives. It compiles what `expand` does.
        inner = params["_prim"]
        expanded = jax.make_jaxpr(
            lambda *flat: jax.tree.leaves(inner.expand(*jax.tree.unflatten(inner.in_tree, flat)))
        )(*(var.aval for var in equation.invars))
        kind = type(inner).__name__
        return Callee(kind, expanded, kind.startswith("Custom"))
    return None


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
        if opened(value) is value:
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


def opened(traced: Any) -> Any:
    """A jaxpr without its constants' values."""
    return getattr(traced, "jaxpr", traced)


def _branch_for_this_platform(params: Mapping[str, Any]) -> Any:
    backend = jax.default_backend()
    here = {"cuda", "rocm"} if backend == "gpu" else {backend}
    branches = zip(params["branches_platforms"], params["branches"], strict=True)
    return next(branch for platforms, branch in branches if not platforms or here & set(platforms))
