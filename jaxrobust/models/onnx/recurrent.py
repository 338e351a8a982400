"""ONNX's RNN, GRU and LSTM: one loop over time, and a cell for each."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

State = tuple[Array, ...]
"""The hidden values first."""

_ACTIVATIONS: dict[bytes, Callable[[Array], Array]] = {
    b"sigmoid": jax.nn.sigmoid,
    b"tanh": jnp.tanh,
    b"relu": jax.nn.relu,
    b"softsign": jax.nn.soft_sign,
    b"softplus": jax.nn.softplus,
}


class _Direction(NamedTuple):
    number: int
    kernel: Array
    bias: Array
    """The kernel and the bias are those of the hidden values."""
    activations: list[Callable[[Array], Array]]


def rnn(*operands: Any, activations: Any = None, **settings: Any) -> list[Array]:
    def cell(own: _Direction, incoming: Array, state: State) -> State:
        return (own.activations[0](incoming + state[0] @ own.kernel.T + own.bias),)

    return _run(cell, 1, activations or [b"tanh"], *operands, **settings)


def gru(
    *operands: Any, activations: Any = None, linear_before_reset: int = 0, **settings: Any
) -> list[Array]:
    def cell(own: _Direction, incoming: Array, state: State) -> State:
        (hidden,), (gate, squash), gates = state, own.activations, 2 * state[0].shape[-1]
        from_hidden = hidden @ own.kernel[:gates].T + own.bias[:gates]
        keep, reset = jnp.split(gate(incoming[:, :gates] + from_hidden), 2, axis=-1)
        kernel, bias = own.kernel[gates:].T, own.bias[gates:]
        if linear_before_reset:
            recalled = reset * (hidden @ kernel + bias)
        else:
            recalled = (reset * hidden) @ kernel + bias
        return ((1 - keep) * squash(incoming[:, gates:] + recalled) + keep * hidden,)

    return _run(cell, 1, activations or [b"sigmoid", b"tanh"], *operands, **settings)


def lstm(
    *operands: Any, activations: Any = None, input_forget: int = 0, **settings: Any
) -> list[Array]:
    peepholes = operands[7] if len(operands) > 7 else None

    def cell(own: _Direction, incoming: Array, state: State) -> State:
        (hidden, memory), (gate, squash, show) = state, own.activations
        total = incoming + hidden @ own.kernel.T + own.bias
        enter, leave, keep, new = jnp.split(total, 4, axis=-1)
        peeps = (0, 0, 0) if peepholes is None else peepholes[own.number].reshape(3, -1)
        enter = gate(enter + peeps[0] * memory)
        keep = 1 - enter if input_forget else gate(keep + peeps[2] * memory)
        memory = keep * memory + enter * squash(new)
        return gate(leave + peeps[1] * memory) * show(memory), memory

    return _run(cell, 2, activations or [b"sigmoid", b"tanh", b"tanh"], *operands[:7], **settings)


def _run(
    cell: Callable[[_Direction, Array, State], State],
    state_parts: int,
    activations: list[bytes],
    x: Array,
    kernels: Array,
    hidden_kernels: Array,
    biases: Any = None,
    lengths: Any = None,
    *initial: Any,
    clip: float | None = None,
    direction: bytes = b"forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Array]:
    """Every step's hidden values, and then each part of the last state."""
    turned = partial(jnp.swapaxes, axis1=0, axis2=layout)
    x, (directions, gates, size) = turned(x), hidden_kernels.shape
    biases = jnp.zeros((directions, 2 * gates), x.dtype) if biases is None else biases
    zeros = jnp.zeros((directions, x.shape[1], size), x.dtype)
    given = (*initial, None, None)[:state_parts]
    starts = [zeros if start is None else turned(start) for start in given]
    live = jnp.arange(len(x))[:, None] < jnp.asarray(len(x) if lengths is None else lengths)
    each = {1: 1, 3: 2, 4: 3}[gates // size]

    def one_direction(index: int) -> tuple[Array, ...]:
        names = (activations * directions)[index * each : (index + 1) * each]
        functions = [_clipped(_ACTIVATIONS[name.lower()], clip) for name in names]
        own = _Direction(index, hidden_kernels[index], biases[index, gates:], functions)

        def step(state: State, now: tuple[Array, Array]) -> tuple[State, Array]:
            new, is_live = cell(own, now[0], state), now[1][:, None]
            kept = jax.tree.map(partial(jnp.where, is_live), new, state)
            return kept, jnp.where(is_live, new[0], 0)

        incoming = x @ kernels[index].T + biases[index, :gates]
        start, backwards = tuple(s[index] for s in starts), direction == b"reverse" or index == 1
        last, every = lax.scan(step, start, (incoming, live), reverse=backwards)
        return every, *last

    every, *last = map(jnp.stack, zip(*map(one_direction, range(directions)), strict=True))
    return [every.transpose((2, 1, 0, 3) if layout else (1, 0, 2, 3)), *map(turned, last)]


def _clipped(fn: Callable[[Array], Array], limit: float | None) -> Callable[[Array], Array]:
    return fn if limit is None else lambda x: fn(jnp.clip(x, -limit, limit))
