"""`jaxrobust demo`."""

import sys
from functools import partial
from typing import Any

from flax import nnx

import jaxrobust as jrb
from jaxrobust.cli import common, options
from jaxrobust.errors import check_seed
from jaxrobust.runtime.files import check_writable

_FILES = "standard.safetensors", "robust.safetensors", "examples.png", "report.html"
_SHOWN, _AUDITED = 8, 64
_TARGETS, _HOLDOUT, _QUERIES = 50, 300, 40


def run(command: options.Demo) -> None:
    check_seed(command.seed)
    folder = command.out
    assert folder is not None
    standard_file, robust_file, picture, page = paths = [folder / name for name in _FILES]
    for path in paths:
        check_writable(path, overwrite=command.overwrite)
    seed, overwrite, threat = command.seed, command.overwrite, jrb.Linf(0.1)
    train = partial(jrb.train, seed=seed, overwrite=overwrite)
    train_set, (x, y) = _digits("train"), _digits("test")
    table, shown = [], {}

    def attack(name: str, net: nnx.Module) -> None:
        _say(f"Attacking the {name} network with 50 steps of PGD")
        result = jrb.run_attack(net, x, y, threat, jrb.attacks.PGD(50), seed=seed)
        table.append((name, f"{jrb.accuracy(net, x, y):.1%}", f"{result.robust_accuracy:.1%}"))
        shown[name] = net, result.x_adv[:_SHOWN]

    _say(f"Training a dense network on {len(train_set[0]):,} MNIST images")
    net = jrb.nets.FC(rngs=nnx.Rngs(seed))
    standard = train(net, *train_set, checkpoint=standard_file)
    attack("standard", standard)
    _say("Retraining it on attacked images")
    robustly = jrb.training.SaddlePoint(threat)
    net = train(standard, *train_set, robustly, epochs=15, ramp_epochs=2, checkpoint=robust_file)
    attack("robust", net)

    figure = jrb.report.example_figure(x[:_SHOWN], y[:_SHOWN], shown)
    jrb.report.save_figure(picture, figure, overwrite=overwrite)
    print(f"\nAccuracy on {len(x):,} test images; the attack may change each pixel by 0.1.")
    common.print_table(("network", "clean", "under attack"), table)

    _say("Attacking the standard network through its answers alone")
    _mimic(standard, x[:_TARGETS], y[:_TARGETS], threat, train_set[0][:_HOLDOUT], seed)

    _say(f"Auditing the robust network on {_AUDITED} images")
    x, y = x[:_AUDITED], y[:_AUDITED]
    audit = jrb.audit(net, x, y, threat, seed)
    settings = {"command": f"jaxrobust demo --seed {seed}"}
    report = jrb.report.audit_report(net, x, audit, name=robust_file.name, settings=settings)
    report.save(page, overwrite=overwrite)
    print(f"\n{report}\n\nWrote", ", ".join(map(str, paths)))


def _digits(split: str) -> tuple[Any, Any]:
    return jrb.load_data("mnist-sample", split)


def _mimic(net: nnx.Module, x: Any, y: Any, threat: jrb.Threat, holdout: Any, seed: int) -> None:
    teacher = jrb.as_model(net)
    budget = _QUERIES + len(holdout) // len(x)
    results = {
        "Model Mimic": jrb.model_mimic(teacher, x, y, threat, holdout, _QUERIES, seed),
        "Square": jrb.blackbox.square_attack(teacher, x, y, threat, budget, seed),
    }
    print(f"\nWith no gradients, and {budget} queries for each of {len(x)} images:")
    rows = [(name, f"{result.fooled_rate:.0%}") for name, result in results.items()]
    common.print_table(("attack", "fooled"), rows)


def _say(stage: str) -> None:
    print(f"{stage}...", file=sys.stderr, flush=True)
