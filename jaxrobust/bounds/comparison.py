"""Compare the graph as read, for one example, with the model itself as it runs on whole batches."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import losses
from jaxrobust.attacks.base import finite
from jaxrobust.bounds import graph
from jaxrobust.bounds.rounding import LARGEST
from jaxrobust.compiler import Node, tracing
from jaxrobust.core.rows import flat_rows
from jaxrobust.errors import UnsupportedOperation
from jaxrobust.models import Model, achieved, heads
from jaxrobust.threats import Threat

# Two graphs of the same arithmetic agree far more closely than this share of their logits.
_UNLIKE = 1e-3
# Rounding moves a projected point by less than this share of its size.
_SLACK = 2.0**-18


class Observations(NamedTuple):
    """For each example, at itself, at the corner that its gradient points to, and at another."""

    points: Any
    seen: Any
    """The label's lead over each class, by the model."""
    size: Any
    """The largest magnitude among the logits."""
    wrong: Any
    """Whether the model's real prediction is not the label."""
    escapes: Any
    """Whether the point, which the threat allows, lies beyond what the threat calls its limits."""


def head_for(model: Model, rows: int, x: Any) -> heads.Head:
    """For a batch of `rows` examples like those in `x`."""
    batch = jax.ShapeDtypeStruct((rows, *x.shape[1:]), np.float32)
    with jax.default_matmul_precision("highest"):
        return heads.read_head(model.apply, model.params, batch)


def observe(model: Model, x: Array, y: Array, threat: Threat, keys: Array) -> Observations:
    head = head_for(model, len(x), x)

    def margin(point: Array) -> tuple[Array, heads.Cut]:
        cut = head.run(head.for_bounds, (model.params, point))
        return losses.margin(cut.plain, y).sum(), cut

    def leads(logits: Array) -> Array:
        return losses.split_logits(logits, y)[0][:, None] - logits

    def visit(point: Array, at_random: Array) -> tuple[Array, Observations]:
        gradient, cut = jax.grad(margin, has_aux=True)(point)
        size, wrong = jnp.abs(cut.plain).max(axis=1), achieved(cut.logits, y)
        following = threat.extreme(jnp.where(at_random, noise, finite(gradient)), x)
        beyond = jnp.abs(point - x) - threat.limits(x) > _SLACK * (abs(x) + abs(point))
        escapes = flat_rows(beyond & (threat.limits(x) < LARGEST))
        seen = leads(cut.plain), size, wrong, escapes.any(axis=1)
        return following, Observations(point, *seen)

    noise = jax.vmap(lambda key: jax.random.normal(key, x.shape[1:], jnp.float32))(keys)
    with jax.default_matmul_precision("highest"):
        _, found = lax.scan(visit, x, jnp.arange(3) > 0)
    return jax.tree.map(lambda part: part.swapaxes(0, 1), found)


def check_same_arithmetic(model: Model, x: Any, batch_size: int) -> None:
    """A few points can miss a branch on the batch size, or a use of other rows. A graph cannot."""
    rows = np.random.default_rng(0).random((max(batch_size, 3), *x.shape[1:]), np.float32)
    mixes, is_rearranged = _compare_rows(model, rows)
    if mixes:
        raise UnsupportedOperation("one example's output from another's input")
    alone = _arithmetic(head_for(model, 1, x).output)
    for size in sorted({2, batch_size, len(x)} - {0, 1}):
        if _arithmetic(head_for(model, size, x).output) != alone:
            raise UnsupportedOperation(f"a branch between batches of 1 and of {size}")
    if is_rearranged:
        raise UnsupportedOperation("a branch on the size of the batch, or on a place in it")


@jax.jit
def _compare_rows(model: Model, x: Array) -> tuple[Array, Array]:
    """Whether rows mix, and whether the graph for a batch treats one unlike the graph for one."""
    whole = graph.read_layers(head_for(model, len(x), x), model.params, x, rounding=False)
    single = graph.read_layers(head_for(model, 1, x), model.params, x[:1], rounding=False)
    together = graph.blended(whole, x)
    alone = jax.vmap(lambda row: graph.blended(single, row[None])[0])(x)
    apart = jnp.abs(together - alone).max() > _UNLIKE * jnp.abs(alone).max()
    return graph.mixes_rows(whole), apart


def _arithmetic(output: Node) -> frozenset[Hashable]:
    """What is computed from what. The arrangement follows the batch size, so is left out."""
    sources: dict[Node, frozenset[Hashable]] = {}
    for node in tracing.in_order(output):
        operands = [sources[operand] for operand in node.inputs]
        own: Hashable = node.operation, node.index, str(node.type.dtype), *operands
        if not (node.moving or tracing.is_real(node)):
            sources[node] = frozenset()
        elif node.operation in tracing.MOVES:
            sources[node] = frozenset().union(*operands)
        elif node.operation == "constant" and tracing.is_known(node) and node.type.size:
            values = np.asarray(node.apply(), np.float64)
            sources[node] = frozenset([repr((values.min(), values.max()))])
        else:
            sources[node] = frozenset([hash(own)])
    return sources[output]
