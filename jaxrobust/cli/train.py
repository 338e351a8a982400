"""`jaxrobust train`."""

import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx
from tqdm import tqdm

from jaxrobust import training
from jaxrobust.attacks import PGD
from jaxrobust.cli import common, inputs, options
from jaxrobust.cli.limits import limits_of
from jaxrobust.errors import InputError, check_count, check_seed
from jaxrobust.io.dataset import Dataset
from jaxrobust.io.matching import fit_grey
from jaxrobust.io.models import load_net
from jaxrobust.models import as_model
from jaxrobust.nets import ARCHITECTURES
from jaxrobust.runtime import accuracy

_OBJECTIVES: dict[str, Callable[..., training.Objective]] = {
    "standard": training.Standard,
    "pgd": training.SaddlePoint,
    "trades": training.TRADES,
    "fast": training.FastAdversarial,
    "interval": training.IntervalBound,
}


def run(command: options.Train) -> None:
    check_seed(command.seed)
    data = inputs.read_split(command, "train")
    if data.y is None:
        raise InputError(f"{command.data} has no labels, and training needs them")
    objective, start = _objective(command, data), _network(command, data, data.y)
    x, y = fit_grey(data.x, as_model(start)), data.y
    ramp = command.epochs / 2 if command.objective == "interval" else min(1, command.epochs / 2)
    log = sys.stderr if command.json else sys.stdout
    settings = common.named(command, "epochs", "batch_size", "learning_rate", "weight_decay")
    settings |= common.named(command, "bfloat16", "seed", "resume", "overwrite")
    settings["ramp_epochs"] = ramp if command.ramp_epochs is None else command.ramp_epochs
    settings["augment"] = common.parse_transform(command.augment)
    settings["on_epoch"] = lambda epoch, loss, _: tqdm.write(f"epoch {epoch}: loss {loss:.4f}", log)
    net = training.train(start, x, y, objective, checkpoint=command.out, **settings)
    clean = accuracy(net, x, y)
    if command.json:
        print(json.dumps({"checkpoint": str(command.out), "train_accuracy": clean}))
    else:
        print(f"Clean accuracy on the training split: {clean:.2%}. Saved {command.out}")


def _objective(command: options.Train, data: Dataset) -> training.Objective:
    ball = dataclasses.fields(options.Ball)
    robust = command.steps is not None or any(getattr(command, f.name) != f.default for f in ball)
    name = command.objective or ("pgd" if robust else "standard")
    if name == "standard" and robust:
        raise InputError("--eps, --norm and --steps do not apply to the standard objective")
    threat = None if name == "standard" else limits_of(command, command.eps, data).threat
    attack = None
    if command.steps is not None:
        if name in ("fast", "interval"):
            raise InputError(f"--steps does not apply to {name}")
        check_count("--steps", command.steps)
        attack = PGD(command.steps, relative_step=2 / command.steps)
    return common.build(name, _OBJECTIVES[name], threat=threat, attack=attack, beta=command.beta)


def _network(command: options.Train, data: Dataset, y: np.ndarray) -> Any:
    if command.init is None:
        architecture = ARCHITECTURES[command.net or "fc"]
        classes = max(int(y.max()) + 1, len(data.class_names or ()))
        dropout = command.dropout or 0.0
        return architecture(data.x.shape[1:], classes, dropout=dropout, rngs=nnx.Rngs(command.seed))
    if command.net is not None or command.dropout is not None:
        raise InputError("--net and --dropout do not apply with --init, whose network has its own")
    if command.init.resolve() == command.out.resolve():
        raise InputError("--init and --out must differ, or an interrupted run could not resume")
    return load_net(command.init)
