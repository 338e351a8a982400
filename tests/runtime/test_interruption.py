"""Stopping a command keeps what was paid for, and runs keep out of each other's files."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from toys import linear

import jaxrobust as jrb
from jaxrobust.cli import main, options
from jaxrobust.cli.outputs import with_own_output
from jaxrobust.runtime import batching

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

# Each says when it is reached, and then never returns.
STUCK = """
import pathlib, time
import jax, numpy as np

def hang():
    pathlib.Path("stuck").touch()
    time.sleep(1000)

def hang_near_the_last_input(x):
    if len(x) == 1 and np.isclose(abs(x - 0.9), 0.1).any():
        time.sleep(1)  # So that the batches before this one finish.
        hang()

def model(x):
    jax.debug.callback(hang_near_the_last_input, x)
    return x[:, 0] - 0.2

calls = []

def teacher(x):
    calls.append(len(x))
    return hang() if len(calls) > 5 else np.c_[x[:, 0] * 0, x[:, 0] + 1]
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("stuck.py").write_text(STUCK)
    np.savez("data.npz", x=np.float32([[0.25], [0.5], [0.9]]), y=[1, 1, 1])


def stop(command, number):
    """Returns what it printed. The process could never end by waiting for its work."""
    words = [sys.executable, "-m", "jaxrobust", *command.split(), "--data", "data.npz"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not Path("stuck").exists() and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(number)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130, errors
    return errors


@pytest.mark.slow
def test_attack_keeps_its_finished_examples():
    stop("attack stuck:model --attack square --queries 9 --batch-size 1 --out r.npz", signal.SIGINT)
    saved = np.load("r.npz")
    assert (saved["index"].tolist(), saved["success"].tolist()) == ([0, 1], [True, False])


@pytest.mark.slow
def test_audit_keeps_its_finished_batches():
    assert "--resume --out a" in stop("audit stuck:model --batch-size 1 --out a", signal.SIGTERM)
    assert [path.name for path in Path("a").iterdir()] == ["progress.safetensors"]
    saved = safetensors.numpy.load_file("a/progress.safetensors")
    assert saved["search/pending"].tolist() == [False, False, True]
    assert saved["x_adv"][0] < 0.2


def test_mimic_keeps_its_paid_queries():
    stop("mimic stuck:teacher --method square --out r.npz", signal.SIGTERM)
    assert np.load("r.npz")["queries"].tolist() == [6, 6, 6]


NOISE, ONE_BLOCK = jrb.transforms.GaussianNoise(0.01), {"batch_size": 16}


def interrupt_after(batches, monkeypatch):
    left = iter(range(batches))

    def interrupted(fn, items):
        for result in batching.overlapped(fn, items):
            if next(left, None) is None:
                raise KeyboardInterrupt
            yield result

    monkeypatch.setattr(jrb.certify.sampling, "overlapped", interrupted)


def test_certifiers_keep_what_they_finished_and_claim_nothing_else(monkeypatch):
    model, x = linear([[1]], [-0.5]), np.float32([[0.9], [0.1]])
    interrupt_after(15, monkeypatch)
    with pytest.raises(jrb.Interrupted) as fixed:
        jrb.certify.monte_carlo(model, x, NOISE, 160, **ONE_BLOCK)
    assert fixed.value.finished.tolist() == fixed.value.partial.certified(0.3).tolist() == [1, 0]

    interrupt_after(17, monkeypatch)
    with pytest.raises(jrb.Interrupted) as smooth:
        jrb.certify.smoothing(model, x, 0.01, 160, selection_samples=1, **ONE_BLOCK)
    assert smooth.value.finished.tolist() == (smooth.value.partial.radius > 0).tolist() == [1, 0]

    interrupt_after(5, monkeypatch)
    with pytest.raises(jrb.Interrupted) as stepwise:
        jrb.certify.sequential(model, [[0.5001], [0.9]], NOISE, 0.01, **ONE_BLOCK)
    assert stepwise.value.finished.tolist() == stepwise.value.partial.refuted.tolist() == [1, 0]


def test_runs_that_start_together_get_their_own_folders():
    audit = options.Audit(model=Path("net"))
    with with_own_output(audit) as first, with_own_output(audit) as second:
        assert (first.out.name, second.out.name) == ("jaxrobust-audit", "jaxrobust-audit-2")
    assert not first.out.exists()


def test_a_second_run_on_the_same_output_is_refused_before_it_works(capsys):
    for command in (
        options.Audit(model=Path("net"), out=Path("a")),
        options.Attack(model=Path("net"), out=Path("b")),
    ):
        with with_own_output(command):
            assert (
                main(
                    [
                        type(command).__name__.lower(),
                        "net",
                        "--out",
                        str(command.out),
                        "--overwrite",
                    ]
                )
                == 1
            )
        assert "another run is writing" in capsys.readouterr().err
