"""Each command's options. This module must not import JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro


def _number_or_fraction(words: list[str]) -> float:
    numerator, slash, denominator = words[0].partition("/")
    if slash and float(denominator) == 0:
        raise ValueError(f"{words[0]} divides by zero")
    return float(numerator) / float(denominator) if slash else float(numerator)


Number = Annotated[
    float,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="NUMBER",
        instance_from_str=_number_or_fraction,
        is_instance=lambda value: isinstance(value, float),
        str_from_instance=lambda value: [str(value)],
    ),
]


@dataclass(frozen=True, kw_only=True)
class Common:
    data: str = "mnist-sample"
    """A folder of IDX files, or the sample that ships with jaxrobust."""
    seed: int = 0
    """The same seed gives the same result."""
    overwrite: bool = False
    """Replace files that already exist."""


@dataclass(frozen=True, kw_only=True)
class Ball:
    norm: Literal["linf", "l2", "l1"] = "linf"
    """The norm that limits a perturbation."""
    eps: Number | None = None
    """The largest perturbation, such as 0.1 or 8/255. For linf the default is 0.1."""


@dataclass(frozen=True, kw_only=True)
class Evaluation(Common):
    model: tyro.conf.Positional[Path]
    """A checkpoint written by `jaxrobust train`."""
    split: str = "test"
    """train or test."""
    limit: int | None = None
    """Use only this many examples, from the start."""
    out: Path | None = None
    """Write the result for each example to this .npz file."""
    json: bool = False
    """Print the summary as JSON."""


@dataclass(frozen=True, kw_only=True)
class Demo:
    """Train a network on MNIST, attack it, harden it, and show the difference."""

    out: Path | None = None
    """The folder for the models and the picture. By default a new one, jaxrobust-demo."""
    seed: int = 0
    """The same seed gives the same result."""
    overwrite: bool = False
    """Replace files that already exist."""


@dataclass(frozen=True, kw_only=True)
class Train(Ball, Common):
    """Train a classifier, plainly or robustly."""

    out: Path
    """The checkpoint to write. It is updated as training goes."""
    net: Literal["fc", "cnn", "logistic"] | None = None
    """The architecture; fc by default."""
    init: Path | None = None
    """Start from this checkpoint's network instead of a new one."""
    objective: Literal["standard", "pgd", "trades", "fast"] | None = None
    """By default pgd if an attack option such as --eps is given, and otherwise standard."""
    steps: int | None = None
    """Attack steps per batch; 4 by default."""
    beta: float | None = None
    """The weight of robustness in trades; 6 by default."""
    augment: tuple[str, ...] = ()
    """Random transformations of each batch, as for certify: rotation=10 noise=0.25."""
    ramp_epochs: float = 1.0
    """eps grows from 0 over this many epochs, or over half the run if that is shorter."""
    epochs: int = 10
    """Passes over the training split."""
    batch_size: int = 128
    """Examples per step."""
    learning_rate: float = 2e-3
    """Adam's starting rate, which decays to 0 along a cosine."""
    dropout: float | None = None
    """The share of hidden units to drop; none by default."""
    weight_decay: float = 0.0
    """Times the sum of squared weights, added to the loss."""
    resume: bool = False
    """Continue the run saved in --out. Repeat the other options unchanged."""


@dataclass(frozen=True, kw_only=True)
class Attack(Ball, Evaluation):
    """Attack a classifier and report how much of its accuracy survives."""

    attack: Literal[
        "pgd", "fgsm", "fast-gradient", "iterative-sign", "fmn", "lbfgs", "first-success", "square"
    ] = "pgd"
    """The method. fmn, lbfgs and first-success look for the nearest example, and need no --eps."""
    steps: int | None = None
    """Steps per run; by default the method's own."""
    step_size: Number | None = None
    """A constant step length; by default the method's own schedule."""
    queries: int | None = None
    """The budget of square; 5000 by default."""
    restarts: int | None = None
    """The number of runs, of which the best is kept."""
    target: int | None = None
    """Aim for this class instead of any wrong one."""
    batch_size: int | None = None
    """Examples attacked at once."""


@dataclass(frozen=True, kw_only=True)
class Mimic(Ball, Evaluation):
    """Attack a classifier through its answers alone, counting every query."""

    model: tyro.conf.Positional[Path]
    """A checkpoint, or package.module:name for your own function of a NumPy batch."""
    limit: int | None = 100
    """The number of targets, from the start of the split."""
    method: Literal["shared", "published", "square", "transfer"] = "shared"
    """Model Mimic tuned for few queries, or as published, or one of two baselines."""
    max_queries: int | None = None
    """Per target, its clean input included; 100 by default, and 1000 for square."""
    holdout: int | None = None
    """Training inputs to query once for all targets; 300 by default."""
    target: int | None = None
    """Aim for this class instead of any wrong one."""
    outputs: Literal["auto", "logits", "probabilities", "labels"] = "auto"
    """What your function returns."""


@dataclass(frozen=True, kw_only=True)
class Certify(Evaluation):
    """Bound the chance that a random change alters a prediction, or certify an L2 radius."""

    limit: int | None = 100
    """Use only this many examples, from the start."""
    transform: tuple[str, ...] = ()
    """Applied in order, such as rotation=10 brightness=-0.1:0.2. Also translation, scale,
    contrast, gamma, blur and noise."""
    sigma: Number | None = None
    """Instead of --transform: randomized smoothing with this much Gaussian noise."""
    risk: Number | None = None
    """Certify that the chance of a change is below this; 0.01 by default."""
    sequential: bool = False
    """Stop sampling each input as soon as it is certified or refuted."""
    samples: int | None = None
    """Per input: 6000 by default, and 10000 for smoothing. The most to use if sequential."""
    alpha: Number = 1e-3
    """The chance that a verdict is wrong."""
    simultaneous: bool = False
    """Make alpha the chance that any of the verdicts is wrong."""


COMMANDS: dict[str, Callable[..., Any]] = {
    "demo": Demo,
    "train": Train,
    "attack": Attack,
    "mimic": Mimic,
    "certify": Certify,
}
