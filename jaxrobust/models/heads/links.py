"""Recognise, from the output inwards, operations that keep the order of a row's classes.

Each value on the way holds its rows one after another, `width` numbers to a row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import special

from jaxrobust.compiler import Node, tracing
from jaxrobust.models.heads.elementwise import is_same, monotone, scalar
from jaxrobust.models.heads.ranges import value_range

_AFFINE = {"add", "sub", "neg", "mul", "div", "convert_element_type", "minus max", "minus", "fork"}


@dataclass(frozen=True, eq=False)
class Link:
    """One step from `source` towards the output."""

    name: str
    """A primitive, or "reciprocal", "narrow", "truncate", "minus max", "minus logsumexp",
    "minus log of sum", "minus", "normalise", "hardmax" or "fork"."""
    source: Node
    width: int
    """The source's."""
    dtype: Any = np.float32
    """The result's."""
    fn: Callable[[Any], Any] | None = None
    """If it treats each number alike: what it does."""
    sign: int = 1
    """-1 if it reverses the order."""
    columns: tuple["list[Link] | float", ...] = ()
    """A fork makes two classes of one number. Each is a chain of links from it, or a constant."""
    column: int | None = None
    """If the link reads only how far this class of two is ahead of the other."""

    @property
    def is_affine(self) -> bool:
        chains = (chain for chain in self.columns if isinstance(chain, list))
        return self.name in _AFFINE and all(link.is_affine for chain in chains for link in chain)


def links_from(node: Node, width: int) -> list[Link]:
    links = []
    while (link := _link(unwrapped(node), width)) is not None:
        links.append(link)
        if link.column is not None:
            break  # Beneath this, the lead itself matters and not only the order.
        node, width = link.source, link.width
    return links


def unwrapped(node: Node) -> Node:
    """The value behind any changes of shape, and behind the dropping of rows that were padding."""
    while node.moving and _keeps_the_order(node):
        node = node.inputs[node.index]
    return node


def _keeps_the_order(node: Node) -> bool:
    name, params = node.operation, node.params
    if name in tracing.IDENTITIES or name == "squeeze":
        return True
    before, after = node.inputs[0].type.shape if node.inputs else (), node.type.shape
    if name == "transpose":
        axes = [axis for axis in params["permutation"] if before[axis] != 1]
        return axes == sorted(axes)
    if name == "slice":
        from_the_start = not any(params["start_indices"]) and {*(params["strides"] or [1])} == {1}
        return from_the_start and before[1:] == after[1:] and len(after) > 1
    if name == "broadcast_in_dim":
        dimensions = list(params["broadcast_dimensions"])
        return math.prod(before) == math.prod(after) and dimensions == sorted(dimensions)
    return name == "reshape" and params["dimensions"] is None


def _link(node: Node, width: int) -> Link | None:
    if not node.moving:
        return None
    if (found := monotone(node, value_range)) is not None:
        name = node.operation
        if name == "div" and node.inputs[1].moving:
            name = "reciprocal"
        if name == "convert_element_type" and not _is_wide_enough(node):
            name = "truncate" if not tracing.is_real(node) else "narrow"
        return Link(name, found.operand, width, node.type.dtype, found.fn, found.sign)
    if width == 1:
        return _softmax_column(node)
    return _row_operation(node, width) or (_fork(node) if width == 2 else None)


def _is_wide_enough(conversion: Node) -> bool:
    return conversion.inputs[0].type.dtype == bool or conversion.type.dtype in ("f4", "f8")


def _class_axis(node: Node, width: int) -> int | None:
    long = [axis for axis, size in enumerate(node.type.shape) if size != 1]
    return long[-1] if long and node.type.shape[long[-1]] == width else None


def _one_per_row(node: Node, rows: Node, width: int) -> Node | None:
    """The value behind `node`, if that meets each of the `rows` with one number of its own."""
    shape = list(node.type.shape)
    if node.operation == "broadcast_in_dim" and not _keeps_the_order(node):
        axes, node = node.params["broadcast_dimensions"], node.inputs[0]
        sizes = dict(zip(axes, node.type.shape, strict=True))
        shape = [sizes.get(axis, 1) for axis in range(len(shape))]
    wanted = [1 if a == _class_axis(rows, width) else n for a, n in enumerate(rows.type.shape)]
    return unwrapped(node) if shape == wanted != list(rows.type.shape) else None


def _reduced(node: Node | None, name: str, width: int) -> Node | None:
    """What `node` is the `name` of, row by row."""
    if node is None or (node := unwrapped(node)).operation != name:
        return None
    source = node.inputs[0]
    axes = [axis for axis in node.params["axes"] if source.type.shape[axis] != 1]
    return source if axes == [_class_axis(source, width)] else None


def _is_maximum(node: Node | None, rows: Node, width: int) -> bool:
    if node is None:
        return False
    node = unwrapped(node)
    if node.operation == "select_n" and node.inputs[0].operation == "is_finite":
        finite, _, kept = node.inputs
        return finite.inputs[0] is kept and _is_maximum(kept, rows, width)
    if node.operation == "max":
        rest = [operand for operand in node.inputs if scalar(operand) != -math.inf]
        return len(rest) == 1 and _is_maximum(rest[0], rows, width)
    source = _reduced(node, "reduce_max", width)
    return source is not None and is_same(source, rows)


def _is_logsumexp(node: Node, rows: Node, width: int) -> bool:
    """log(sum(exp(rows))), or that with the maximum taken out and added again."""
    shift = None
    if node.operation == "add":
        node, shift = sorted(map(unwrapped, node.inputs), key=lambda n: n.operation != "log")
    if node.operation != "log" or (shift is not None and not _is_maximum(shift, rows, width)):
        return False
    total = unwrapped(node.inputs[0])
    terms = _reduced(total.inputs[0] if total.operation == "abs" else total, "reduce_sum", width)
    if terms is None or terms.operation != "exp":
        return False
    if shift is None:
        return is_same(terms.inputs[0], rows)
    shifted = _row_operation(terms.inputs[0], width)
    return shifted is not None and shifted.name == "minus max" and is_same(shifted.source, rows)


def _row_operation(node: Node, width: int) -> Link | None:
    if node.operation not in ("sub", "div", "eq", "ge") or not node.inputs[0].moving:
        return None
    rows, link = node.inputs[0], partial(Link, source=node.inputs[0], width=width)
    other = _one_per_row(node.inputs[1], rows, width)
    if other is None or not tracing.is_real(rows):
        return None
    if _is_maximum(other, rows, width) and node.operation != "div":
        return link("minus max" if node.operation == "sub" else "hardmax", dtype=rows.type.dtype)
    if node.operation == "sub" and other.moving:
        name = "minus logsumexp" if other.operation == "add" else "minus log of sum"
        name = name if _is_logsumexp(other, rows, width) else "minus"
        return link(name, dtype=rows.type.dtype)
    terms = _reduced(other, "reduce_sum", width)
    if node.operation == "div" and terms and is_same(terms, rows) and value_range(rows)[0] >= 0:
        return link("normalise", dtype=rows.type.dtype)
    return None


def _softmax_column(node: Node) -> Link | None:
    """One of two softmax outputs is the sigmoid of its lead."""
    if node.operation != "slice" or node.inputs[0].type.size != 2 * node.type.size:
        return None
    axis = _class_axis(node.inputs[0], 2)
    if axis is None or node.type.shape[axis] != 1:
        return None
    links = links_from(node.inputs[0], 2)[:3]
    if [link.name for link in links] != ["normalise", "exp", "minus max"]:
        return None
    column = node.params["start_indices"][axis]
    return Link("logistic", links[-1].source, 2, node.type.dtype, special.expit, column=column)


def _fork(node: Node) -> Link | None:
    """Two columns from one number, such as (1 - p, p)."""
    if node.operation not in ("concatenate", "stack") or len(node.inputs) != 2:
        return None
    if node.params.get("dimension", node.params.get("axis")) != _class_axis(node, 2):
        return None
    columns: list[Any] = [c if c.moving else scalar(c) for c in node.inputs]
    chains = [links_from(c, 1) if isinstance(c, Node) else None for c in columns]
    paths = [
        [unwrapped(start), *(unwrapped(link.source) for link in chain if link.width == 1)]
        for start, chain in zip(columns, chains, strict=True)
        if chain is not None
    ]
    common = next((n for n in paths[0] if n in paths[-1]), None)
    if common is None or None in columns:
        return None
    signs, found = set(), iter(paths)
    for index, chain in enumerate(chains):
        if chain is not None:
            columns[index] = chain[: next(found).index(common)]
            signs.add(math.prod(link.sign for link in columns[index]) * (1 if index else -1))
    fork = Link("fork", common, 1, sign=min(signs), columns=(*columns,))
    return fork if len(signs) == 1 else None


def decision(output: Node, width: int) -> Link | None:
    """An argmax that all of `output` comes from, if `output` then names the class that it chose.

    What follows it has so few possible inputs that each is simply tried.
    """
    output = unwrapped(output)
    choices = [n for n in tracing.in_order(output) if n.operation == "argmax" and n.moving]
    if not choices or not all(
        node is choices[-1] or tracing.is_known(node)
        for node in tracing.in_order(output, choices[-1:])
    ):
        return None
    choice, source = choices[-1], choices[-1].inputs[0]
    classes, rows = source.type.shape[choice.params["axes"][0]], output.type.size // width
    if _reduced(choice, "argmax", classes) is None or not 0 < rows == choice.type.size:
        return None
    tried = np.resize(np.arange(classes), (-(-classes // rows), rows))
    chosen = tried.astype(choice.type.dtype)
    with jax.ensure_compile_time_eval():
        answer = jax.vmap(lambda one: tracing.evaluate(output, {choice: one}))
        answers = np.asarray(answer(chosen.reshape(-1, *choice.type.shape)), np.float64)
    answers = answers.reshape(*tried.shape, width)
    named = answers[..., 0] if width == 1 else answers.argmax(axis=-1)
    if width in (1, classes) and (named == tried).all() and (answers < math.inf).all():
        return Link("argmax", source, classes)
    return None
