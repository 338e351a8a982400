"""One device, four devices and two processes. Each needs a Python process of its own."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
import safetensors.numpy
import sharded_job

import jaxrobust as jrb
from jaxrobust.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

JOB = [sys.executable, sharded_job.__file__]
TRAIN = "train --net logistic --eps 0.1 --epochs 8 --json --out"
ADDRESS = "localhost:7654"


def environment(devices):
    quickly = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), **quickly}


@pytest.fixture(scope="module")
def network():
    """A command prefix that enters a new network namespace, which has only loopback."""
    user = [] if os.geteuid() == 0 else ["--user"]
    setup = "ip link set lo up && hostname localhost && echo ready && read _"
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("a network namespace needs util-linux and iproute2")
    command = ["unshare", "--net", "--uts", *["--map-root-user"] * len(user), "sh", "-c", setup]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout.readline() != b"ready\n":
            pytest.skip("this system does not allow a new network namespace")
        yield [
            "nsenter",
            f"--target={holder.pid}",
            "--net",
            "--uts",
            "--preserve-credentials",
            *user,
        ]


@pytest.fixture
def start(tmp_path):
    started = []

    def start(command, devices=1):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment(devices), **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process, status=0):
    out, errors = process.communicate(timeout=500)
    assert process.returncode == status, errors[-3000:]
    return out, errors


@pytest.fixture(scope="module")
def alone(tmp_path_factory, compile_quickly):
    return sharded_job.results(tmp_path_factory.mktemp("alone"))


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], value, err_msg=name)


def test_the_job_has_every_verdict(alone):
    assert {"clean", "PGD", "bounds"} <= set(alone["stage"])
    assert 0 < alone["success"].mean() < 1
    assert alone["failures"].any()


def test_four_devices_agree_with_one(start, tmp_path, alone):
    out, _ = finish(start(JOB, devices=4))
    assert json.loads(out)["rows_seen"] == [2]
    assert_same(dict(np.load(tmp_path / "results-0.npz")), alone)


def test_two_processes_agree_with_one_and_one_writes(network, start, tmp_path, alone):
    pair = [start([*network, *JOB, ADDRESS, str(index)], devices=2) for index in range(2)]
    first, second = (json.loads(finish(process)[0].splitlines()[-1]) for process in pair)
    for index in range(2):
        assert_same(dict(np.load(tmp_path / f"results-{index}.npz")), alone)
    assert first["written"] == ["audit", "net"]
    assert second["written"] == []
    assert first["batches"] == second["batches"] == 2 * 2
    assert "differ in their data" in first["refusal"]
    assert "differ in their data" in second["refusal"]


def test_when_a_process_dies_the_other_stops_and_the_run_resumes(network, start, tmp_path, capsys):
    def pair(options=""):
        command = f"-m jaxrobust {TRAIN} shared --coordinator {ADDRESS} --processes 2 {options}"
        words = [*network, sys.executable, *shlex.split(command), "--process"]
        return [start([*words, str(index)]) for index in range(2)]

    first, second = pair()
    while not (tmp_path / "shared").exists() and first.poll() is None:
        time.sleep(0.005)
    second.kill()
    assert "error: lost contact with another process" in finish(first, status=1)[1]
    first, second = pair("--resume")
    (out, log), (silent, _) = finish(first), finish(second)
    assert "epoch 1:" not in log
    assert json.loads(out)["train_accuracy"] > 0.5
    assert silent == ""
    assert main([*TRAIN.split(), str(tmp_path / "unbroken")]) == 0
    resumed, unbroken = (safetensors.numpy.load_file(tmp_path / n) for n in ("shared", "unbroken"))
    np.testing.assert_allclose(*(w["net/output/kernel"] for w in (resumed, unbroken)), atol=1e-3)


def test_importing_and_running_change_no_jax_setting():
    code = """
import jax, os
before = dict(jax.config.values), os.environ.get("XLA_FLAGS")
import jaxrobust as jrb, jaxrobust.cli
[getattr(jrb, name) for name in dir(jrb)]
jrb.predict(lambda x: x, [[0.2, 0.5]])
assert before == (dict(jax.config.values), os.environ.get("XLA_FLAGS"))
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_a_few_batches_are_ever_on_the_device():
    x, sizes = np.zeros((4096, 61), np.float32), []

    def model(x):
        jax.debug.callback(
            lambda: sizes.extend(a.size for a in jax.live_arrays() if a.shape[1:] == (61,))
        )
        return x[:, :2]

    jrb.run_attack(
        model, x, np.zeros(len(x), int), jrb.Linf(0.1), jrb.attacks.FGSM(), batch_size=32
    )
    assert 0 < max(sizes) <= 32 * 61
