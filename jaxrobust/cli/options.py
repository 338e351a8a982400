"""Each command's options. This module must not import JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from jaxrobust.cli.recipes import RECIPES


class Typed(float):
    """A number or a fraction, which prints as it was typed."""

    text: str

    def __new__(cls, text: str | float) -> "Typed":
        numerator, slash, denominator = str(text).partition("/")
        if slash and float(denominator) == 0:
            raise ValueError(f"{text} divides by zero")
        number = super().__new__(cls, float(numerator) / float(denominator if slash else 1))
        number.text = str(text).strip()
        return number

    def __str__(self) -> str:
        return self.text


Number = Annotated[
    float,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="NUMBER",
        instance_from_str=lambda words: Typed(words[0]),
        is_instance=lambda value: isinstance(value, float),
        str_from_instance=lambda value: [str(value)],
    ),
]


# With commas, so that the word after the option is still the model.
Numbers = Annotated[
    tuple[float, ...],
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="NUMBER[,NUMBER...]",
        instance_from_str=lambda words: tuple(map(Typed, words[0].split(","))),
        is_instance=lambda value: isinstance(value, tuple),
        str_from_instance=lambda values: [",".join(map(str, values))],
    ),
]


Recipe: Any = Literal[tuple(RECIPES)]


@dataclass(frozen=True, kw_only=True)
class Common:
    data: str = "mnist-sample"
    """A folder of images, with or without one for each class; one image; a CSV, Parquet or .npz
    file; a folder of IDX files; or a tensorflow-datasets name."""
    size: tuple[int, ...] = ()
    """Scale and crop image files to this side, or height and width."""
    channels: Literal["auto", "first", "last", "none"] = "auto"
    """Where a stored array has its channels."""
    scale: float | None = None
    """The stored value of white, if the data's type does not tell."""
    label: str | None = None
    """A table's column of labels; by default the one named label, target, class or y."""
    ignore: tuple[str, ...] = ()
    """A table's columns that are not features."""
    header_row: int | None = None
    """The row of a CSV file's header, or 0 for none, if that is not plain."""
    decimal: Literal[".", ","] | None = None
    """A CSV file's decimal mark, if that is not plain."""
    encoding: str = "utf-8"
    """That of a CSV file, such as cp1252 or utf-16."""
    max_bytes: int = 4 * 2**30
    """Refuse data that would take more memory than this."""
    seed: int = 0
    """The same seed gives the same result."""
    overwrite: bool = False
    """Replace files that already exist."""


@dataclass(frozen=True, kw_only=True)
class Ball:
    norm: Literal["linf", "l2", "l1", "l0"] = "linf"
    """The norm that limits a perturbation. In l0, eps is how many features may change."""
    pixels: bool = False
    """In l0, count pixels, each with all of its channels."""
    patch: str | None = None
    """In place of a norm and eps: any content in one rectangle of this size, such as 5x5."""
    eps: Number | None = None
    """The largest perturbation, such as 0.1 or 8/255. For images in linf the default is 0.1."""
    eps_unit: Literal["raw", "std"] = "raw"
    """For a table: each feature's own units, or its standard deviation in the table."""
    feature_eps: tuple[str, ...] = ()
    """NAME=EPS, for features with an eps of their own. Without --eps the others are frozen."""
    freeze: tuple[str, ...] = ()
    """Features that never move."""
    bounds: tuple[str, ...] = ()
    """Where inputs stay: LOW:HIGH, with either end left out if it is open, data for the range in
    the data, or none. Put NAME= first for one feature. By default 0:1, and none for a table."""


@dataclass(frozen=True, kw_only=True)
class Attacked(Ball):
    transform: tuple[str, ...] = ()
    """In place of a norm and eps: the worst case of these, as for certify, such as rotation=10."""
    noise: Number | None = None
    """Add Gaussian noise with this sigma to the model's input at each call, as a defence does."""
    alpha: Number | None = None
    """With --noise, the chance that an example is wrongly called broken; 0.001 by default."""


@dataclass(frozen=True, kw_only=True)
class Cluster:
    coordinator: str | None = None
    """To share the work among hosts: the first one's HOST:PORT, or auto under Slurm or on TPUs."""
    processes: int | None = None
    """How many run this command."""
    process: int | None = None
    """Which of them this is, from 0."""


@dataclass(frozen=True, kw_only=True)
class Evaluation(Common):
    model: tyro.conf.Positional[Path]
    """A checkpoint, an .onnx file, hf:REPOSITORY for the Hugging Face hub, or package.module:name
    for your own JAX or PyTorch model."""
    model_channels: Literal["auto", "first", "last"] = "auto"
    """Where an ONNX graph's input has its channels, if the graph does not show it."""
    model_output: str | None = None
    """Which of several outputs holds the logits, by name or position, if that is not plain."""
    class_names: str | None = None
    """In the order of the model's outputs: joined by commas, or in a text or JSON file."""
    no_labels: bool = False
    """Leave the labels aside, and measure how stable the model's own predictions are."""
    mean: tuple[float, ...] = ()
    """Subtracted inside the model, so that eps stays in pixel units. One, or one a channel."""
    std: tuple[float, ...] = ()
    """Likewise divided by."""
    split: str = "test"
    """Such as train or test."""
    limit: int | None = None
    """Use only the first so many examples; evenly spaced ones if the data is sorted by class."""
    out: Path | None = None
    """Write the result for each example to this .npz file."""
    json: bool = False
    """Print the summary as JSON."""


@dataclass(frozen=True, kw_only=True)
class Demo:
    """Train networks on MNIST plainly, robustly and for proofs; attack them, and audit them."""

    out: Path | None = None
    """The folder for the models, picture and report. By default a new one, jaxrobust-demo."""
    seed: int = 0
    """The same seed gives the same result."""
    overwrite: bool = False
    """Replace files that already exist."""


@dataclass(frozen=True, kw_only=True)
class Train(Cluster, Ball, Common):
    """Train a classifier, plainly or robustly."""

    out: Path
    """The checkpoint to write. It is updated as training goes."""
    recipe: Recipe | None = None
    """A named set of these options. Any that you give as well take its place."""
    stream: bool = False
    """Read a folder of images or a tensorflow-datasets name batch by batch, whatever its size."""
    net: Literal["fc", "cnn", "logistic", "certifiable", "preact-resnet", "wide-resnet"] | None = (
        None
    )
    """The architecture; fc by default, or certifiable for the mixed objective."""
    net_options: tuple[str, ...] = ()
    """Its arguments, such as depth=16 width=4 activation=silu, or hidden=512,512."""
    init: Path | None = None
    """Start from this checkpoint's network instead of a new one."""
    objective: Literal["standard", "pgd", "trades", "fast", "interval", "mixed"] | None = None
    """By default pgd if an attack option such as --eps is given, and otherwise standard. The last
    two train a network that can be certified."""
    also: tuple[str, ...] = ()
    """Further threats to train against at once, as NORM=EPS: l2=1.5 l0=5, or patch=5x5."""
    combine: Literal["worst", "mean"] | None = None
    """Each example's loss is the worst of the threats' losses, by default, or their mean."""
    steps: int | None = None
    """Attack steps per batch; 4 by default, or 1 for mixed."""
    beta: float | None = None
    """The weight of robustness in trades; 6 by default."""
    interval_weight: float | None = None
    """The share of the interval loss in mixed; 0.5 by default."""
    augment: tuple[str, ...] = ()
    """Random changes to each example: crop=4 flip cutout=16, or as for certify: rotation=10."""
    ramp_epochs: float | None = None
    """eps grows from 0 over this many epochs: by default one, or a third of the run for mixed and
    half for interval."""
    validation: str | None = None
    """Hold out this many examples or this share, or name a split, and keep the best epoch."""
    validation_eps: Number | None = None
    """Validate at this eps, if training uses a larger one."""
    patience: int | None = None
    """Stop after this many epochs with no better one."""
    curves: Path | None = None
    """A PNG file for the curves of loss and accuracy, updated as training goes."""
    epochs: int = 10
    """Passes over the training split."""
    batch_size: int = 128
    """Examples per step."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """sgd has Nesterov momentum."""
    learning_rate: float | None = None
    """It decays to 0 along a cosine. By default 0.002, or 0.1 for sgd."""
    clip_norm: float | None = None
    """Longer gradients are scaled down to this."""
    dropout: float | None = None
    """The share of hidden units to drop; none by default."""
    weight_decay: float = 0.0
    """Times the sum of squared weights, added to the loss."""
    l1_decay: float = 0.0
    """The same with absolute values."""
    ema: float | None = None
    """Keep a moving average of the weights with this decay, such as 0.995."""
    weight_perturbation: float | None = None
    """Take gradients with each kernel moved uphill by this share of its norm, such as 0.005."""
    label_smoothing: float | None = None
    """The share of each label to spread over all classes."""
    bfloat16: bool = False
    """Run products and convolutions in bfloat16, for accelerators. Weights stay float32."""
    json: bool = False
    """Print the summary as JSON."""
    resume: bool = False
    """Continue the run saved in --out. Repeat the other options unchanged."""


@dataclass(frozen=True, kw_only=True)
class Attack(Cluster, Attacked, Evaluation):
    """Attack a classifier and report how much of its accuracy survives."""

    attack: (
        Literal[
            "pgd",
            "fgsm",
            "fast-gradient",
            "iterative-sign",
            "fmn",
            "lbfgs",
            "first-success",
            "square",
            "apgd",
            "fab",
            "autoattack",
            "sparse",
            "sparse-pgd",
            "sigma-zero",
            "sparse-rs",
            "universal-patch",
            "parameter-search",
        ]
        | None
    ) = None
    """By default pgd; sparse for l0 and patches; and parameter-search for --transform. fmn, fab,
    lbfgs, first-success and sigma-zero seek the nearest example, and need no --eps.
    universal-patch fits one --patch to all the examples, and tries it at many places on each."""
    steps: int | None = None
    """Steps per run; by default the method's own."""
    step_size: Number | None = None
    """A constant step length; by default the method's own schedule."""
    queries: int | None = None
    """The budget of square or sparse-rs; 5000 by default."""
    restarts: int | None = None
    """The number of runs, of which the best is kept."""
    target: int | None = None
    """Aim for this class instead of any wrong one."""
    save_images: Path | None = None
    """A new folder for 8-bit PNGs that are within eps and still adversarial."""
    bfloat16: bool = False
    """Take gradients in bfloat16, for accelerators. Verdicts stay float32."""
    batch_size: int | None = None
    """Examples attacked at once."""


@dataclass(frozen=True, kw_only=True)
class Mimic(Ball, Evaluation):
    """Attack a classifier through its answers alone, counting every query."""

    model: tyro.conf.Positional[Path]
    """A model as for audit, or package.module:name for any function of a NumPy batch."""
    limit: int | None = 100
    """The number of targets."""
    method: Literal["shared", "published", "decision", "transfer", "square"] = "shared"
    """Model Mimic tuned for few queries, or as published. decision finds the nearest example from
    labels alone, and needs no --eps. transfer sends one example a target. square has no student."""
    max_queries: int | None = None
    """Per target, its clean input included; 100 by default, and 1000 for decision and square."""
    holdout: int | None = None
    """Training inputs to query once for all targets; 300 by default, or none for transfer from
    surrogates."""
    surrogates: tuple[Path, ...] = ()
    """Trained models with the same inputs and classes, as a head start. They are named as for
    audit, and --mean, --std and the --model options do not apply to them."""
    target: int | None = None
    """Aim for this class instead of any wrong one."""
    outputs: Literal["auto", "logits", "probabilities", "labels"] = "auto"
    """What your function returns."""
    num_classes: int | None = None
    """How many there are, if your function returns only labels or the top few."""
    log: Path | None = None
    """A new file, in which every query and answer is written as it happens."""
    resume: bool = False
    """Go on from --log without paying again. Repeat the other options; --max-queries may rise."""


@dataclass(frozen=True, kw_only=True)
class Certify(Cluster, Evaluation):
    """Bound the chance that a random change alters a prediction, or certify an L2 radius."""

    limit: int | None = 100
    """Use only the first so many examples; evenly spaced ones if the data is sorted by class."""
    transform: tuple[str, ...] = ()
    """Applied in order, such as rotation=10 brightness=-0.1:0.2. Also translation, scale,
    contrast, gamma, blur, noise, crop, flip and cutout."""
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
    worst_case: bool = False
    """With --transform: also search for the worst parameters, for an upper end."""
    radius: Number | None = None
    """With --sigma: give both ends of the smoothed classifier's accuracy within this L2 radius."""


@dataclass(frozen=True, kw_only=True)
class Audit(Cluster, Attacked, Evaluation):
    """Bracket true robust accuracy between the strongest attacks and sound certificates."""

    eps: Numbers | None = None  # type: ignore[assignment]
    """The largest perturbation, such as 0.1 or 8/255; or several that share their work, such as
    1/255,2/255. For images in linf the default is 0.1."""
    name: str | None = None
    """The model's name in the report; by default that of its file."""
    effort: Literal["quick", "standard", "thorough"] = "standard"
    """How much work to spend. Thorough includes all of AutoAttack's runs."""
    no_prove: bool = False
    """Seek no certificates, and give the upper end alone."""
    seconds: Number | None = None
    """A cap on the whole command, report included. The result says what was cut short."""
    out: Path | None = None
    """The folder for the results. By default a new one, jaxrobust-audit."""
    resume: bool = False
    """Continue the audit in --out. Repeat the other options unchanged."""
    fail_under: Number | None = None
    """Exit with status 3 if robust accuracy is below this share, such as 0.9."""
    gate: Literal["certified", "unbroken"] = "certified"
    """The end of the bracket that --fail-under tests: the proved one, or the attacks'.
    The attacks' also fails on signs of masked gradients, or if --seconds cut the audit short."""
    no_report: bool = False
    """Skip report.html and the extra measurements in it."""
    bfloat16: bool = False
    """Take the attacks' gradients in bfloat16, for accelerators. Verdicts stay float32."""
    batch_size: int | None = None
    """Examples attacked at once."""


@dataclass(frozen=True, kw_only=True)
class Compare:
    """Set audits of the same data side by side."""

    audits: tyro.conf.Positional[tuple[Path, ...]]
    """Folders that audit wrote, or their audit.json files."""
    out: Path | None = None
    """Also write the comparison to this HTML file."""
    json: bool = False
    """Print it as JSON."""
    overwrite: bool = False
    """Replace a file that already exists."""


COMMANDS: dict[str, Callable[..., Any]] = {
    kind.__name__.lower(): kind for kind in (Demo, Train, Attack, Audit, Compare, Mimic, Certify)
}
