"""`jaxrobust demo`."""

import sys
from pathlib import Path
from typing import Any

from flax import nnx

import jaxrobust as jrb
from jaxrobust.auditing import outwards
from jaxrobust.cli import common, options
from jaxrobust.errors import check_seed
from jaxrobust.runtime.files import check_writable

_NETWORKS = "standard", "robust", "certified"
_SHOWN, _AUDITED = 8, 200
_TARGETS, _HOLDOUT, _QUERIES = 50, 300, 40


def run(command: options.Demo) -> None:
    check_seed(command.seed)
    folder = command.out
    assert folder is not None
    files = {name: folder / f"{name}.safetensors" for name in _NETWORKS}
    picture, page = folder / "examples.png", folder / "report.html"
    for path in (paths := [*files.values(), picture, page]):
        check_writable(path, overwrite=command.overwrite)
    seed, overwrite, threat = command.seed, command.overwrite, jrb.Linf(0.1)
    train_set, (x, y) = _digits("train"), _digits("test")
    nets = _trained(train_set, threat, files, seed, overwrite)
    shown = _attack({name: nets[name] for name in ("standard", "robust")}, x, y, threat, seed)
    figure = jrb.report.example_figure(x[:_SHOWN], y[:_SHOWN], shown)
    jrb.report.save_figure(picture, figure, overwrite=overwrite)

    _say("Attacking the standard network through its answers alone")
    _mimic(nets["standard"], x[:_TARGETS], y[:_TARGETS], threat, train_set[0][:_HOLDOUT], seed)

    x, y = x[:_AUDITED], y[:_AUDITED]
    audit = _audits(nets, x, y, threat, seed)["certified"]
    about: dict[str, Any] = {"settings": {"command": f"jaxrobust demo --seed {seed}"}}
    report = jrb.report.audit_report(
        nets["certified"], x, audit, name=files["certified"].name, **about
    )
    report.save(page, overwrite=overwrite)
    print(f"The certified network:\n{report}\n\nWrote", ", ".join(map(str, paths)))


def _trained(
    data: Any, threat: jrb.Threat, files: dict[str, Path], seed: int, overwrite: bool
) -> dict[str, nnx.Module]:
    nets: dict[str, nnx.Module] = {}

    def train(name: str, start: nnx.Module, objective: Any = None, **how: Any) -> None:
        how |= {"seed": seed, "checkpoint": files[name], "overwrite": overwrite}
        nets[name] = jrb.train(start, data[0], data[1], objective, **how)

    _say(f"Training a dense network on {len(data[0]):,} MNIST images")
    train("standard", jrb.nets.FC(rngs=nnx.Rngs(seed)))
    _say("Retraining it on attacked images")
    train("robust", nets["standard"], jrb.training.SaddlePoint(threat), epochs=15, ramp_epochs=2)
    _say("Training a third on interval bounds too, so that it can be certified")
    start = jrb.nets.CertifiableCNN(channels=(), sharpness=30, rngs=nnx.Rngs(seed))
    objective, shifts = jrb.training.MixedBound(threat, 0.8), jrb.transforms.Crop(1)
    train(
        "certified", start, objective, epochs=12, ramp_epochs=2, learning_rate=0.01, augment=shifts
    )
    return nets


def _attack(
    nets: dict[str, nnx.Module], x: Any, y: Any, threat: jrb.Threat, seed: int
) -> dict[str, Any]:
    """Print what survives, and return each network with the first few attacked images."""
    _say("Attacking the first two with 50 steps of PGD")
    table, shown = [], {}
    for name, net in nets.items():
        result = jrb.run_attack(net, x, y, threat, jrb.attacks.PGD(50), seed=seed)
        table.append((name, f"{jrb.accuracy(net, x, y):.1%}", f"{result.robust_accuracy:.1%}"))
        shown[name] = net, result.x_adv[:_SHOWN]
    print(f"\nAccuracy on {len(x):,} test images; the attack may change each pixel by 0.1.")
    common.print_table(("network", "clean", "under attack"), table)
    return shown


def _audits(
    nets: dict[str, nnx.Module], x: Any, y: Any, threat: jrb.Threat, seed: int
) -> dict[str, jrb.Audit]:
    _say(f"Auditing all three on {len(x)} images")
    audits = {
        name: jrb.audit(net, x, y, threat, seed, effort="quick") for name, net in nets.items()
    }
    print(f"\nOn {len(x)} test images, true robust accuracy lies between:")
    rows = [(name, *outwards(*audit.bracket)) for name, audit in audits.items()]
    common.print_table(("network", "proved", "not broken"), rows)
    return audits


def _digits(split: str) -> tuple[Any, Any]:
    return jrb.load_data("mnist-sample", split)


def _mimic(net: nnx.Module, x: Any, y: Any, threat: jrb.Threat, holdout: Any, seed: int) -> None:
    teacher = jrb.as_model(net)
    budget = _QUERIES + len(holdout) // len(x)
    student = jrb.nets.FC(hidden=(256,), rngs=nnx.Rngs(seed + 1))
    results = {
        "Model Mimic": jrb.model_mimic(
            teacher, x, y, threat, holdout, _QUERIES, seed, student=student
        ),
        "Square": jrb.blackbox.square_attack(teacher, x, y, threat, budget, seed),
    }
    print(f"\nWith no gradients, and {budget} queries for each of {len(x)} images:")
    rows = [(name, f"{result.fooled_rate:.0%}") for name, result in results.items()]
    common.print_table(("attack", "fooled"), rows)


def _say(stage: str) -> None:
    print(f"{stage}...", file=sys.stderr, flush=True)
