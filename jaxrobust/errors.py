"""The errors that jaxrobust raises on purpose, and checks on scalar settings."""

import math
from numbers import Integral, Real


class JaxRobustError(Exception):
    """Has a one-line message that names the cause."""


class InputError(JaxRobustError, ValueError):
    """Data, a model, a file or a setting that cannot give a trustworthy result."""


class UnsupportedOperation(InputError):
    """Bound propagation met an operation that it has no sound rule for."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"bound propagation does not support the model's operation '{operation}'")


class TrainingDiverged(JaxRobustError):
    """The loss or the weights stopped being finite."""


class ProcessLost(JaxRobustError):
    """Another process of a distributed run stopped answering."""


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, got {value!r}")


def check_positive(name: str, value: object, *, zero: bool = False) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or not (zero or value):
        wanted = "zero or positive" if zero else "positive"
        raise InputError(f"{name} must be a finite number, {wanted}, got {value!r}")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_seed(seed: int) -> None:
    check_count("seed", seed, 0)
    if seed >= 2**32:
        raise InputError(f"seed must be below 2**32, got {seed}")
