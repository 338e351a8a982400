"""`jaxrobust train`."""

import ast
import dataclasses
import inspect
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from flax import nnx
from tqdm import tqdm

from jaxrobust import training
from jaxrobust.attacks import PGD
from jaxrobust.cli import common, options
from jaxrobust.cli.limits import limits_of
from jaxrobust.cli.recipes import RECIPES
from jaxrobust.cli.training_data import TrainingData, read_training_data
from jaxrobust.errors import InputError, check_choice, check_count, check_seed, refusing
from jaxrobust.io.dataset import Dataset
from jaxrobust.io.matching import fit_grey
from jaxrobust.io.models import load_net
from jaxrobust.models import as_model
from jaxrobust.nets import ARCHITECTURES
from jaxrobust.runtime import accuracy, devices
from jaxrobust.runtime.files import check_writable
from jaxrobust.threats import NORMS, Threat

_OBJECTIVES: dict[str, Callable[..., training.Objective]] = {
    "standard": training.Standard,
    "pgd": training.SaddlePoint,
    "trades": training.TRADES,
    "fast": training.FastAdversarial,
    "interval": training.IntervalBound,
    "mixed": training.MixedBound,
}
_RAMP_SHARES = {"interval": 1 / 2, "mixed": 1 / 3}
_PASSED_ON = (
    *("epochs", "batch_size", "optimizer", "learning_rate", "clip_norm", "patience"),
    *("weight_decay", "l1_decay", "ema", "weight_perturbation", "label_smoothing"),
    *("bfloat16", "seed", "resume", "overwrite"),
)
_SECONDS_BETWEEN_DRAWINGS = 10
_SHOWN = {"accuracy": "clean", "robust_accuracy": "attacked", "interval_accuracy": "intervals"}


def run(command: options.Train) -> None:
    _check(command)
    log = sys.stderr if command.json else sys.stdout
    if command.recipe is not None:
        print("The recipe is:", *RECIPES[command.recipe].split(), file=log)
    data = read_training_data(command)
    objective, start = _objective(command, data.examples), _network(command, data)
    x, y = _pair(data.examples, start)
    settings = common.named(command, *_PASSED_ON)
    settings["ramp_epochs"] = _ramp_epochs(command)
    settings["augment"] = common.parse_transform(command.augment)
    if data.validation is not None:
        eps = command.validation_eps
        threats = None if eps is None else _threats(command, eps, data.examples)
        settings["validation"] = training.Validation(*_pair(data.validation, start), threats)

    drawn_at = time.monotonic()

    def show(record: dict[str, Any]) -> None:
        nonlocal drawn_at
        tqdm.write(_line(record), log)
        if time.monotonic() - drawn_at > _SECONDS_BETWEEN_DRAWINGS:
            _draw(command)
            drawn_at = time.monotonic()

    examples: tuple[Any, Any] = (x, y) if data.stream is None else (data.stream, None)
    net = training.train(start, *examples, objective, checkpoint=command.out, log=show, **settings)
    _draw(command)
    clean, history = accuracy(net, x, y), training.load_history(command.out)
    best = history[-1].get("best_epoch") if history else None
    if command.json:
        summary = {"checkpoint": str(command.out), "train_accuracy": clean}
        common.print_json(summary | {"best_epoch": best, "history": history})
        return
    if best is not None:
        print(f"Kept epoch {best} of {history[-1]['epoch']}, the best on the validation examples.")
    measured = "the training split" if data.stream is None else f"{len(x)} training examples"
    print(f"Clean accuracy on {measured}: {clean:.2%}. Saved {command.out}")


def _check(command: options.Train) -> None:
    """What can be refused before anything is read."""
    check_seed(command.seed)
    if command.validation_eps is not None and command.validation is None:
        raise InputError("--validation-eps needs --validation")
    if command.combine is not None and not command.also:
        raise InputError("--combine needs further threats, from --also")
    if command.curves is not None:
        if command.curves.suffix.lower() != ".png" or command.curves == command.out:
            raise InputError(f"--curves must name a .png file of its own, got {command.curves}")
        resuming = command.resume and command.out.expanduser().exists()
        check_writable(command.curves, overwrite=command.overwrite or resuming)


def _pair(data: Dataset, net: nnx.Module) -> tuple[Any, Any]:
    return fit_grey(data.x, as_model(net)), data.y


def _ramp_epochs(command: options.Train) -> float:
    if command.ramp_epochs is not None:
        return command.ramp_epochs
    if command.objective in _RAMP_SHARES:
        return command.epochs * _RAMP_SHARES[command.objective]
    return min(1, command.epochs / 2)


def _objective(command: options.Train, data: Dataset) -> training.Objective:
    ball = dataclasses.fields(options.Ball)
    robust = any(getattr(command, f.name) != f.default for f in ball)
    robust |= command.steps is not None or bool(command.also)
    name = command.objective or ("pgd" if robust else "standard")
    if name == "standard" and robust:
        raise InputError(
            "--eps, --norm, --patch, --also and --steps do not apply to the standard objective"
        )
    settings = common.named(command, "beta", "interval_weight")
    if command.steps is not None:
        if name in ("fast", "interval"):
            raise InputError(f"--steps does not apply to {name}")
        check_count("--steps", command.steps)
        settings["attack"] = PGD(command.steps, relative_step=2 / command.steps)
    threats: list[Any] = [None] if name == "standard" else _threats(command, command.eps, data)
    parts = [common.build(name, _OBJECTIVES[name], threat=one, **settings) for one in threats]
    return training.Several(parts, command.combine or "worst") if command.also else parts[0]


def _threats(command: options.Train, eps: float | None, data: Dataset) -> list[Threat]:
    threats = [limits_of(command, eps, data).threat]
    for word in command.also:
        norm, _, size = word.partition("=")
        check_choice("a norm in --also", norm, (*NORMS, "l0", "patch"))
        other: dict[str, Any] = {"norm": "linf", "pixels": False, "patch": size}
        own_eps = None
        if norm != "patch":
            other = {"norm": norm, "pixels": command.pixels and norm == "l0", "patch": None}
            with refusing(f"cannot read --also {word}: write {norm}=NUMBER", ValueError):
                own_eps = options.Typed(size)
        threats.append(limits_of(dataclasses.replace(command, **other), own_eps, data).threat)
    return threats


def _network(command: options.Train, data: TrainingData) -> Any:
    if command.init is None:
        name = command.net or ("certifiable" if command.objective == "mixed" else "fc")
        settings = dict(_net_option(name, word) for word in command.net_options)
        settings |= {"dropout": command.dropout or 0.0, "rngs": nnx.Rngs(command.seed)}
        return ARCHITECTURES[name](data.examples.x.shape[1:], data.classes, **settings)
    if command.net is not None or command.dropout is not None or command.net_options:
        raise InputError(
            "--net, --net-options and --dropout do not apply with --init, whose network has its own"
        )
    if command.init.resolve() == command.out.resolve():
        raise InputError("--init and --out must differ, or an interrupted run could not resume")
    return load_net(command.init)


def _net_option(net: str, word: str) -> tuple[str, Any]:
    parameters = inspect.signature(ARCHITECTURES[net].__init__).parameters
    name, _, text = word.partition("=")
    own = [n for n, p in parameters.items() if p.kind == p.KEYWORD_ONLY]
    own = [n for n in own if n not in ("dropout", "rngs")]
    if name not in own:
        raise InputError(f"{net} has no option {name}; it has {', '.join(own) or 'none'}")

    def value(text: str) -> Any:
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(text)
        return text

    is_list = not isinstance(parameters[name].default, int | float | str)
    return name, [value(part) for part in text.split(",") if part] if is_list else value(text)


def _line(record: dict[str, Any]) -> str:
    line = f"epoch {record['epoch']}: loss {record['loss']:.4f}"
    figures = ((label, record.get(f"validation_{name}")) for name, label in _SHOWN.items())
    if shown := [f"{label} {figure:.2%}" for label, figure in figures if figure is not None]:
        line += f"; validation: {', '.join(shown)}"
    return line + " (best)" * (record.get("best_epoch") == record["epoch"])


def _draw(command: options.Train) -> None:
    if command.curves is None or devices.process_index():
        return
    if history := training.load_history(command.out):
        from jaxrobust import report  # Matplotlib is slow to import.

        report.save_figure(command.curves, report.training_curves(history), overwrite=True)
