"""The errors that jaxrobust raises on purpose, and checks on scalar settings."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any


class JaxRobustError(Exception):
    """The base of the errors that are raised on purpose. Its one line names the cause."""


class InputError(JaxRobustError, ValueError):
    """Data, a model, a file or a setting that cannot give a trustworthy result."""


class UnsupportedOperation(InputError):
    """Bound propagation met an operation that it has no sound rule for."""

    def __init__(self, operation: str, layer: str = "") -> None:
        self.operation = operation
        super().__init__(
            f"bound propagation does not support the model's operation '{operation}'"
            + (f", in {layer}" if layer else "")
        )


class NoGradient(InputError):
    """A gradient attack would say nothing of this model, since no gradient reaches its input."""

    def __init__(self, where: str) -> None:
        super().__init__(
            f"no gradient reaches the input {where}, so a gradient attack would make the model "
            "look robust: use audit, attacks.Square or model_mimic, or give the step that blocks "
            "it a jax.custom_jvp"
        )


class Interrupted(KeyboardInterrupt):
    """The user stopped the work. `partial` holds what was already paid for."""

    partial: Any
    """The result that the call would have returned, as far as it got."""
    finished: Any = None
    """If some rows of `partial` are final and the others say little: a mask of the former."""


class TrainingDiverged(JaxRobustError):
    """The loss or the weights stopped being finite."""


class ProcessLost(JaxRobustError):
    """Another process of a distributed run stopped answering."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def listed(names: Sequence[str], most: int = 8) -> str:
    """Users' names for a message, with the middle of a long list left out."""
    shown = [repr(name) for name in names]
    return ", ".join(shown if len(shown) <= most else [*shown[: most - 2], "...", shown[-1]])


@contextmanager
def refusing(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Raise these kinds of error as `InputError`. After a colon comes the error's own message."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        cause = f" {first_line(error)}" if problem.endswith(":") else ""
        raise InputError(problem + cause) from error


def check_counts(**counts: object) -> None:
    for name, value in counts.items():
        check_count(name, value)


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, got {value!r}")


def check_positive(name: str, value: object, *, zero: bool = False) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or not (zero or value):
        wanted = "zero or positive" if zero else "positive"
        raise InputError(f"{name} must be a finite number, {wanted}, got {value!r}")


def check_share(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise InputError(f"{name} must be at least 0 and below 1, got {value!r}")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_seed(seed: int) -> None:
    check_count("seed", seed, 0)
    if seed >= 2**32:
        raise InputError(f"seed must be below 2**32, got {seed}")


@contextmanager
def keeping(results: Callable[[], tuple[Any, Any]]) -> Iterator[None]:
    """On Ctrl-C raise `Interrupted`, with the `partial` and `finished` that `results` gives."""
    try:
        yield
    except KeyboardInterrupt as error:
        stop = Interrupted("interrupted: the results so far are in this error's .partial")
        stop.partial, stop.finished = results()
        raise stop from error
