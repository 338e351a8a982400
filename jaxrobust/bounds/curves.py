"""Find the whole activation functions in a trace, which has only their bare operations."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrobust.bounds import formulas
from jaxrobust.bounds.formulas import Formula
from jaxrobust.compiler import Node, tracing


class Curves:
    """Is shown each moving node after its inputs."""

    def __init__(self, order: list[Node], values: Mapping[Node, Any]) -> None:
        """`values` has a constant for each node so far that does not move."""
        self._place = {node: place for place, node in enumerate(order)}
        self._values, self._curved = values, set[Node]()

    def formula_for(self, node: Node) -> Formula | None:
        """If `node` is not linear, and is a function of the matching element of one value."""
        bends = _bends(node)
        if not (bends or self._curved.intersection(node.inputs)):
            return None
        if (source := self._source(node)) is None:
            return None
        self._curved.add(node)
        if not bends:
            return None
        inner = [n for n in tracing.in_order(node, [source]) if n.moving and n is not source]
        constants = {n: self._values[n] for each in inner for n in each.inputs if not n.moving}
        return Formula(source, node, constants)

    def _source(self, node: Node) -> Node | None:
        """The latest value that `node` is a function of, and that is not part of a curve itself."""
        frontier = {node}
        while len(frontier) > 1 or node in frontier or frontier <= self._curved:
            if not _is_elementwise(latest := max(frontier, key=self._place.__getitem__)):
                return None
            frontier = frontier - {latest} | {n for n in latest.inputs if n.moving}
        (source,) = frontier
        return source if tracing.is_real(source) else None


def _bends(node: Node) -> bool:
    name, moves = node.operation, [operand.moving for operand in node.inputs]
    if name in ("mul", "div"):
        return moves[1] and (moves[0] or name == "div")
    return name in formulas.BENDS or (name == "select_n" and moves[0])


def _is_elementwise(node: Node) -> bool:
    name, kinds = node.operation, [operand.type.dtype for operand in node.inputs]
    if name not in formulas.OPERATIONS or node.params.get("accuracy"):
        return False
    if any(operand.moving and operand.type.shape != node.type.shape for operand in node.inputs):
        return False
    if name == "pow":
        return not node.inputs[1].moving and node.type.dtype in (np.float32, np.float64)
    if name in ("and", "or", "not"):
        return all(kind == np.bool_ for kind in kinds)
    if name == "select_n" and (len(kinds) != 3 or kinds.pop(0) != np.bool_):
        return False
    kinds += [] if name in formulas.TESTS else [node.type.dtype]
    return all(kind in (np.float32, np.float64) for kind in kinds)
