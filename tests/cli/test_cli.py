import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from toys import STORED, without_optimizations, write_idx_folder

import jaxrobust as jrb
from jaxrobust.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, digit_net, digits):
    """Runs a command in a folder that holds `net` and a small data set, `few`."""
    monkeypatch.chdir(tmp_path)
    jrb.save_net("net", digit_net)
    write_idx_folder(tmp_path / "few", digits[0][:200], digits[1][:200])

    def run(command, status=0):
        assert main(shlex.split(command)) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


@pytest.mark.examples
def test_demo(cli, tmp_path):
    (tmp_path / "jaxrobust-demo").mkdir()
    table = cli("demo")
    standard, robust = (
        [float(n) for n in re.search(rf"{name} +([\d.]+)% +([\d.]+)%", table).groups()]
        for name in ("standard", "robust")
    )
    assert standard[1] < 15
    assert robust[0] >= 95
    assert robust[1] > 70
    assert matplotlib.image.imread("jaxrobust-demo-2/examples.png").std() > 0.1
    summary = json.loads(cli("attack jaxrobust-demo-2/robust.safetensors --steps 50 --json"))
    assert 100 * summary["robust_accuracy"] == pytest.approx(robust[1], abs=0.06)
    assert "Model Mimic" in table
    proved, unbroken = map(float, re.search(r"certified +([\d.]+)% +([\d.]+)%", table).groups())
    assert 88 < proved <= unbroken < proved + 3
    page = Path("jaxrobust-demo-2/report.html").read_text()
    assert "certified.safetensors" in page
    assert f"{proved:.2f}%" in page
    assert "already exists" in cli("demo --out jaxrobust-demo-2", status=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("threat", "words"),
    [
        ("--norm l0 --eps 8 --pixels", "every change to at most 8 pixels"),
        ("--patch 3x4", "every patch of 3x4"),
        ("--transform rotation=20", "every choice of rotation in degrees in [-20, 20]"),
        ("--eps 0.06 --noise 0.2", "in at least 50% of draws under every L-infinity"),
    ],
)
def test_other_threats_reach_the_report_and_comparisons(cli, threat, words):
    with without_optimizations():
        assert words in cli(f"audit net {threat} --limit 8 --effort quick --no-prove --out one")
    assert words in Path("one/report.html").read_text()
    saved = json.loads(Path("one/audit.json").read_text())
    assert 0 < saved["broken"] < 8
    shutil.copytree("one", "other")
    (group,) = json.loads(cli("compare one other --json"))["threats"]
    assert (saved.get("threat") or saved["when_noisy"]) in group["threat"]


@pytest.mark.slow
def test_attacks_and_upper_ends_for_other_threats(cli, digits):
    def run(command):
        with without_optimizations():
            return json.loads(cli(f"{command} --limit 16 --json --out found.npz --overwrite"))

    nearest = run("attack net --norm l0 --attack sigma-zero --steps 50")
    changed = np.load("found.npz")["x_adv"] != digits[0][:16]
    assert nearest["median_distance"] == np.median(changed.sum(axis=(1, 2, 3))) > 1
    universal = run("attack net --patch 6 --attack universal-patch --steps 20")
    assert universal["robust_accuracy"] < universal["clean_accuracy"]
    assert np.load("found.npz")["patch"].shape == (6, 6, 1)
    turned = run("certify net --transform rotation=30 --samples 700 --worst-case")
    assert turned["worst_case_accuracy"] == 1 - np.load("found.npz")["broken"].mean() < 1
    smooth = run("certify net --sigma 0.25 --radius 0.5 --samples 1000")
    assert 0 < smooth["certified_accuracy"] <= smooth["unbroken_accuracy"] < smooth["accuracy"]
    assert "epoch 1" in cli("train --data few --patch 3 --also l0=2 --epochs 1 --out robust")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--patch 3 --eps 0.1", "--patch and --eps do not go together"),
        ("--patch 3by3", "write HEIGHTxWIDTH"),
        ("--patch 30", "does not fit"),
        ("--norm l0", "needs --eps"),
        ("--norm l0 --eps 0.1", "whole number"),
        ("--pixels", "needs --norm l0"),
        ("--norm l0 --eps 1 --attack apgd", "L0 does not support APGD"),
        ("--attack universal-patch", "needs --patch"),
        ("--transform noise=0.1", "no parameters"),
        ("--alpha 0.1", "needs --noise"),
    ],
)
def test_threat_options_that_cannot_be_served(cli, options, message):
    assert message in cli(f"attack net --limit 2 {options}", status=1)


def test_attack_saves_what_the_library_returns(cli, digit_net, digits):
    summary = json.loads(cli("attack net --norm l2 --eps 255/255 --limit 50 --out adv.npz --json"))
    expected = jrb.run_attack(digit_net, digits[0][:50], digits[1][:50], jrb.L2(1))
    np.testing.assert_array_equal(np.load("adv.npz")["x_adv"], expected.x_adv)
    assert summary["robust_accuracy"] == expected.robust_accuracy
    assert "robust" not in cli("attack net --attack fgsm --target 3 --limit 50")


def test_minimum_norm_needs_no_eps(cli):
    summary = json.loads(cli("attack net --attack fmn --norm l2 --limit 16 --json --out adv.npz"))
    assert (summary["eps"], summary["failures"]) == (None, 0)
    assert summary["median_distance"] == np.median(np.load("adv.npz")["distance"])


@pytest.mark.parametrize("option", ["--eps 0.1", "--objective trades --beta 3", "--objective fast"])
@pytest.mark.slow
def test_robust_training(cli, option):
    cli(f"train --data few --init net {option} --out robust")
    cli("train --data few --init net --out plain")
    robust, plain = (
        json.loads(cli(f"attack {name} --data few --json"))["robust_accuracy"]
        for name in ("robust", "plain")
    )
    assert robust > plain + 0.1


@pytest.mark.parametrize(
    "method",
    [
        pytest.param("shared --max-queries 5 --surrogates net", marks=pytest.mark.slow),
        pytest.param("decision --max-queries 80", marks=pytest.mark.slow),
        "square --max-queries 50",
        "transfer --surrogates net",
    ],
)
def test_mimic(cli, digit_net, method):
    summary = json.loads(cli(f"mimic net --eps 0.2 --limit 8 --json --out r.npz --method {method}"))
    saved = np.load("r.npz")
    assert summary["total_queries"] == saved["queries"].sum() + summary["holdout_queries"]
    assert summary["fooled_rate"] > 0
    assert jrb.accuracy(digit_net, saved["x_adv"], saved["y"]) == 1 - saved["success"].mean()


def test_mimic_saves_what_was_paid_for_when_the_users_teacher_fails(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "service.py").write_text("quota = [7] * 3\nask = lambda x: [quota.pop()] * len(x)")
    error = cli("mimic service:ask --method square --limit 2 --out r.npz", status=1)
    assert "the teacher raised IndexError" in error
    assert np.load("r.npz")["queries"].tolist() == [4, 1]


def test_certify(cli, digit_net, digits):
    command = "certify net --limit 4 --json --transform rotation=10 brightness=0:0.1"
    fixed = json.loads(cli(f"{command} --samples 1000 --out c.npz"))
    transform = jrb.transforms.Compose(
        jrb.transforms.Rotation(10), jrb.transforms.Brightness(0, 0.1)
    )
    expected = jrb.certify.monte_carlo(digit_net, digits[0][:4], transform, 1000)
    np.testing.assert_array_equal(np.load("c.npz")["risk_bound"], expected.risk_bound)
    assert fixed["certified_accuracy"] == expected.certified_accuracy(digits[1][:4], 0.01) > 0
    assert json.loads(cli(f"{command} --sequential"))["mean_samples"] < 3000
    assert "With confidence 99.9%" in cli("certify net --limit 4 --sigma 0.25 --samples 200")


def test_audit_writes_its_results_resumes_and_gates(cli, digit_net, digits):
    command = "audit net --eps 0.02 --limit 12 --bfloat16 --out a --no-report --json"
    summary = json.loads(cli(command))
    saved, examples = json.loads(Path("a/audit.json").read_text()), np.load("a/examples.npz")
    assert summary["broken"] == saved["verdicts"].count("broken") == len(examples["index"]) > 0
    assert jrb.accuracy(digit_net, examples["x_adv"], digits[1][examples["index"]]) == 0
    assert summary["command"] == "jaxrobust audit net --limit 12 --eps 0.02 --bfloat16"
    assert "already exists" in cli(command, status=1)
    assert json.loads(cli(f"{command} --resume")) == summary
    cli(f"{command} --resume --fail-under {summary['certified_accuracy']}")
    assert "is under 100.00%" in cli(f"{command} --resume --fail-under 1 --gate unbroken", status=3)
    assert "different threat" in cli(f"{command} --resume --eps 0.03", status=1)


def test_a_cut_short_audit_fails_the_gate_on_attacks_until_it_is_finished(cli):
    command = "audit net --eps 0.02 --limit 12 --no-prove --out a --gate unbroken --fail-under 0.1"
    assert "the audit was cut short" in cli(f"{command} --seconds 1e-9", status=3)
    assert json.loads(Path("a/audit.json").read_text())["cut_short"] == ["search"]
    assert "The time limit cut this audit short" in Path("a/report.html").read_text()
    summary = json.loads(cli(f"{command} --resume --no-report --json"))
    assert (summary["cut_short"], summary["certified"]) == ([], 0)


def test_several_eps_get_a_folder_each(cli):
    command = "audit --eps 1/10,0.02 net --limit 12 --effort quick --no-prove --no-report --json"
    large, small = map(json.loads, cli(f"{command} --out a").splitlines())
    assert (large["eps"], small["eps"]) == (0.1, 0.02)
    assert large["broken"] > small["broken"]
    assert json.loads(Path("a/eps-0.02/audit.json").read_text())["broken"] == small["broken"]
    assert small["command"].endswith("--eps 1/10,0.02 --effort quick --no-prove")
    assert "decimals with a point" in cli("audit net --eps 0,03", status=1)
    assert "same value twice" in cli("audit net --eps 0.1,1/10", status=1)


def test_a_version_1_audit_resumes_and_keeps_its_results(cli):
    """The stored folder is what the first release wrote for this command. Never regenerate it."""
    stored = STORED
    shutil.copytree(stored / "audit-version1", "a")
    shutil.copy(stored / "version1.safetensors", "net.safetensors")
    x = np.float32(np.arange(12 * 64).reshape(12, 8, 8, 1) ** 2 % 23 / 22)
    np.savez("data.npz", x=x, y=np.int64([0, 0, 0, 2, 0, 2, 0, 0, 0, 0, 0, 0]))
    with without_optimizations():
        cli("audit net.safetensors --data data.npz --eps 0.02 --out a --no-report --resume")
    before, after = (
        json.loads((f / "audit.json").read_text()) for f in (stored / "audit-version1", Path("a"))
    )
    # The one example that it left undecided is now proved.
    stages = [stage or "bounds" for stage in before["stages"]]
    assert (after["stages"], after["certified"], after["undecided"]) == (stages, 6, 0)
    changed = {name for name in before if before[name] != after[name]} - {"jaxrobust", "stages"}
    assert all(
        name.startswith(("certified", "undecided", "population", "verdicts", "decided"))
        for name in changed
    )


def test_signs_of_masking_fail_the_gate_on_attacks(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "stairs.py").write_text("net = lambda x: ((4 * x).round() - 2.5).sum(axis=1)")
    np.savez("data.npz", x=np.float32([[0], [1]]), y=[0, 1])
    command = "audit stairs:net --data data.npz --no-report --gate unbroken --fail-under 0.5"
    assert "gradients may be masked, so 100.00% unbroken" in cli(command, status=3)


def test_a_users_model_with_normalisation_on_a_folder_sorted_by_class(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "mine.py").write_text("def build():\n    return lambda x: x[:, 0, 0, 2]")
    for name, grey in ("dark", 102), ("light", 204):
        (tmp_path / "images" / name).mkdir(parents=True)
        for index in range(4):
            Image.new("L", (2, 2), grey).save(tmp_path / "images" / name / f"{index}.png")
    command = "attack mine:build --data images --limit 4 --mean 0 0 0.5 --std 0.1 --attack fmn"
    cli(f"{command} --out r.npz")
    np.testing.assert_allclose(np.load("r.npz")["distance"], [0.1, 0.1, 0.3, 0.3], rtol=1e-3)
    (tmp_path / "images" / "another").mkdir()
    assert "names 3 classes and the model has 2" in cli(command, status=1)


@pytest.mark.slow
def test_killed_training_resumes_to_the_same_weights(cli, tmp_path):
    command = "train --data few --net logistic --dropout 0.1 --eps 0.1 --epochs 40 --out"
    arguments = [sys.executable, "-m", "jaxrobust", *command.split(), "killed"]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        while not (tmp_path / "killed").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert "epoch 40" in cli(f"{command} killed --resume")
    cli(f"{command} unbroken")
    np.testing.assert_equal(*map(safetensors.numpy.load_file, ("killed", "unbroken")))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("attack net --eps -0.1", "eps must be zero or positive"),
        ("attack net --norm l2", "needs --eps"),
        ("attack net --target 10", "0 to 9"),
        ("attack net --processes 2", "give all of --coordinator"),
        ("attack net --limit -1", "--limit"),
        ("attack net --attack fgsm --steps 3", "--steps does not apply to fgsm"),
        ("attack net --out net", "already exists"),
        ("attack net --out net/result.npz", "not a writable folder"),
        ("attack net --data no/where/", "no/where/ does not exist"),
        ("mimic nowhere:ask", "cannot import"),
        ("mimic net --method square --surrogates net", "--surrogates does not apply"),
        ("mimic net --log r.npz --out r.npz", "different files"),
        ("mimic net --method square --holdout 5", "--holdout does not apply"),
        ("certify net", "either --transform"),
        ("certify net --transform spin=3", "must be one of"),
        ("certify net --transform rotation", "cannot read rotation"),
        ("certify net --transform blur=1 --risk 1e-4", "at least 69075"),
        ("attack missing", "missing does not exist"),
        ("attack few/t10k-images-idx3-ubyte", "not a safetensors file"),
        ("train --data few --out net", "already exists"),
        ("train --data few --out net --resume", "no training run"),
        ("train --data few --out new --objective standard --eps 0.1", "do not apply"),
        ("train --data few --out new --dropout 1", "dropout"),
        ("train --data few --out new --learning-rate 1e30", "diverged"),
    ],
)
def test_errors_take_one_line(cli, command, cause):
    (line,) = cli(command, status=1).splitlines()
    assert line.startswith("error: ")
    assert cause in line


def test_help_into_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "jaxrobust", "audit", "--help"]
    assert subprocess.run(command, stdout=writing, stderr=subprocess.PIPE).stderr == b""
    os.close(writing)


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxrobust", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--resume" in done.stdout
    assert not re.search(r"\| +jax$", done.stderr, re.MULTILINE)
