import json
import shlex
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from PIL import Image

import jaxrobust as jrb
from jaxrobust.cli import main
from jaxrobust.cli.recipes import RECIPES
from jaxrobust.runtime.checkpoints import open_checkpoint

pytestmark = pytest.mark.usefixtures("compile_quickly")

_TINY = {"preact-resnet": "depth=10 width=2", "wide-resnet": "depth=10 width=1"}


@pytest.fixture
def train(tmp_path, monkeypatch, capsys, digits):
    """Runs the command on `images`, 40 digits in a folder for each class."""
    monkeypatch.chdir(tmp_path)
    for row, (image, label) in enumerate(zip(digits[0][:40], digits[1][:40] % 3, strict=True)):
        Path(f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image[::2, ::2, 0] * 255)).save(f"images/{label}/{row}.png")

    def run(options, status=0):
        assert main(shlex.split(f"train --data images --out net {options}")) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


@pytest.mark.parametrize("stream", ["", "--stream"])
@pytest.mark.slow
def test_validation_curves_and_history(train, monkeypatch, stream):
    given, original = [], jrb.train

    def spy(net, x, y, *rest, **options):
        given.extend([[one for one, _ in x] if y is None else x, options["validation"].x])
        return original(net, x, y, *rest, **options)

    monkeypatch.setattr(jrb.training, "train", spy)
    options = f"--eps 0.1 --also l2=1 --validation 0.25 --ema 0.5 --epochs 3 {stream} --resume"
    options += " --net-options hidden=8 --augment crop=1 flip cutout=3 --curves curves.png"
    assert "Kept epoch" in train(options)
    summary = json.loads(train(f"{options} --json"))
    assert summary["history"] == jrb.training.load_history("net")
    assert "validation_robust_accuracy_2" in summary["history"][2]
    assert matplotlib.image.imread("curves.png").std() > 0.05
    assert [len(part) for part in given[:2]] == [30, 10]
    assert len(np.unique(np.concatenate(given[:2]), axis=0)) == 40


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_runs_and_gives_way_to_other_options(train, name):
    smaller = next((o for net, o in _TINY.items() if net in RECIPES[name]), "channels=4 hidden=8")
    options = f"--epochs 1 --ramp-epochs 1 --validation 8 --net-options {smaller}"
    assert "Kept epoch 1 of 1" in train(f"--recipe {name} {options}")
    assert open_checkpoint("net").metadata["training"]["settings"]["epochs"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--validation test", "train or test it"),
        ("--validation seg_test", "train or test it"),
        ("--validation validation+train[:5]", "train or test it"),
        ("--validation all", "train or test it"),
        ("--validation val", "has no splits"),
        ("--validation 40", "some of the 40 examples"),
        ("--validation 1.5", "share or whole number"),
        ("--validation-eps 0.1", "needs --validation"),
        ("--patience 2", "needs validation"),
        ("--also l3=1", "a norm in --also"),
        ("--also l2", "write l2=NUMBER"),
        ("--combine mean", "needs further threats"),
        ("--eps 0.1 --interval-weight 0.5", "does not apply to pgd"),
        ("--net-options depth=3", "fc has no option depth; it has hidden"),
        ("--net-options hidden=wide", "whole number"),
        ("--augment crop=1.5", "crop=PIXELS"),
        ("--augment flip=1", "flip alone"),
        ("--curves images", ".png file"),
        ("--stream --eps 0.1 --bounds data", "--stream"),
    ],
)
def test_bad_options_are_named_and_write_nothing(train, options, cause):
    assert cause in train(options, status=1)
    assert not Path("net").exists()
