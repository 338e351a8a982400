"""`jaxrobust demo`."""

import itertools
import sys
from pathlib import Path

from flax import nnx

import jaxrobust as jrb
from jaxrobust.cli import common, options
from jaxrobust.errors import check_seed
from jaxrobust.io.files import check_writable

_FILES = "standard.safetensors", "robust.safetensors", "examples.png"
_SHOWN = 8


def run(command: options.Demo) -> None:
    check_seed(command.seed)
    folder = command.out or _unused_folder()
    standard_file, robust_file, picture = paths = [folder / name for name in _FILES]
    for path in paths:
        check_writable(path, overwrite=command.overwrite)
    seed, overwrite, threat = command.seed, command.overwrite, jrb.Linf(0.1)
    train_set, (x, y) = jrb.load_data("mnist-sample", "train"), jrb.load_data("mnist-sample")
    table, shown = [], {}

    def attack(name: str, net: nnx.Module) -> None:
        _say(f"Attacking the {name} network with 50 steps of PGD")
        result = jrb.run_attack(net, x, y, threat, jrb.attacks.PGD(50), seed=seed)
        table.append((name, f"{jrb.accuracy(net, x, y):.1%}", f"{result.robust_accuracy:.1%}"))
        shown[name] = net, result.x_adv[:_SHOWN]

    _say(f"Training a dense network on {len(train_set[0]):,} MNIST images")
    net = jrb.nets.FC(rngs=nnx.Rngs(seed))
    net = jrb.train(net, *train_set, seed=seed, checkpoint=standard_file, overwrite=overwrite)
    attack("standard", net)
    _say("Retraining it on attacked images")
    net = jrb.train(
        net,
        *train_set,
        jrb.training.SaddlePoint(threat),
        epochs=15,
        ramp_epochs=2,
        seed=seed,
        checkpoint=robust_file,
        overwrite=overwrite,
    )
    attack("robust", net)

    figure = jrb.report.example_figure(x[:_SHOWN], y[:_SHOWN], shown)
    jrb.report.save_figure(picture, figure, overwrite=overwrite)
    print(f"\nAccuracy on {len(x):,} test images; the attack may change each pixel by 0.1.")
    common.print_table(("network", "clean", "under attack"), table)
    print("Wrote", ", ".join(map(str, paths)))


def _unused_folder() -> Path:
    names = (f"jaxrobust-demo{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(path for path in map(Path, names) if not path.exists())


def _say(stage: str) -> None:
    print(f"{stage}...", file=sys.stderr, flush=True)
