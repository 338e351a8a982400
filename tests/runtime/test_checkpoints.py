import json
import os
import pickle
import shutil

import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from toys import SMALL, STORED, uniform

import jaxrobust as jrb

pytestmark = pytest.mark.usefixtures("compile_quickly")

X = uniform(4, 8, 8, 1)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in SMALL))
        for name in jrb.nets.ARCHITECTURES
    ],
)
def test_a_built_in_network_is_rebuilt_and_trains_on(tmp_path, name):
    options = SMALL.get(name, {}) | {"dropout": 0.3, "rngs": nnx.Rngs(1)}
    net = jrb.nets.ARCHITECTURES[name]((8, 8, 1), 3, **options)
    net.output.kernel.set_value(np.asfortranarray(net.output.kernel[...]))
    jrb.save_net(tmp_path / "new folder" / "net", net)
    loaded = jrb.load_net(tmp_path / "new folder" / "net")
    assert loaded.config == net.config
    np.testing.assert_array_equal(loaded(X), jrb.as_model(net)(X))
    a, b = (jrb.train(start, X, [0, 1, 2, 0], epochs=1) for start in (net, loaded))
    np.testing.assert_array_equal(a(X), b(X))


def test_a_custom_network_needs_a_template(tmp_path):
    net = nnx.Linear(3, 2, param_dtype="bfloat16", rngs=nnx.Rngs(0))
    jrb.save_net(tmp_path / "net", net)
    with pytest.raises(jrb.InputError, match="like=net"):
        jrb.load_model(tmp_path / "net")
    with pytest.raises(jrb.InputError, match=r"net/kernel has shape \(3, 2\), not \(4, 2\)"):
        jrb.load_net(tmp_path / "net", nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    loaded = jrb.load_net(tmp_path / "net", nnx.Linear(3, 2, rngs=nnx.Rngs(1)))
    np.testing.assert_array_equal(loaded.kernel[...], net.kernel[...])


def test_a_failed_write_keeps_the_earlier_file(tmp_path, monkeypatch):
    path, net = tmp_path / "net", nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    path.write_bytes(b"earlier")
    with pytest.raises(jrb.InputError, match="already exists"):
        jrb.save_net(path, net)

    def disk_full(_):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="disk full"):
        jrb.save_net(path, net, overwrite=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def with_metadata(metadata):
    return safetensors.numpy.save({"net/a": np.zeros(1)}, {"jaxrobust": json.dumps(metadata)})


HUGE = {"name": "fc", "config": {"hidden": [10**6, 10**6]}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "truncated"),
        (lambda: (STORED / "version1.safetensors").read_bytes()[:-5], "truncated"),
        (lambda: pickle.dumps({"weights": [1.0]}), "not a safetensors file"),
        (lambda: safetensors.numpy.save({"a": np.zeros(1)}), "not a jaxrobust checkpoint"),
        (lambda: with_metadata([]), "damaged metadata"),
        (lambda: with_metadata({"version": 99}), "upgrade jaxrobust"),
        (lambda: with_metadata({"version": 1, "architecture": {"name": "x"}}), "unknown arch"),
        (lambda: with_metadata({"version": 1, "architecture": HUGE}), "does not fit"),
    ],
)
def test_bad_files_are_named(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content())
    with pytest.raises(jrb.InputError, match=cause):
        jrb.load_model(tmp_path / "file")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    net = jrb.nets.LogisticRegression((8, 8, 1), 2, rngs=nnx.Rngs(0))
    jrb.save_net("~/n", net)
    for _ in range(2):
        jrb.train(net, X, [0, 1, 0, 1], epochs=1, checkpoint="~/run", resume=True)
    assert sorted(str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*")) == [
        "home",
        "home/n",
        "home/run",
    ]


@pytest.mark.parametrize("last_bits", [0, 2e-7], ids=["the same CPU", "another CPU"])
def test_a_version_1_file_still_loads_and_resumes(tmp_path, last_bits):
    """The stored file is the first epoch of this run. Never regenerate it."""
    path = shutil.copy(STORED / "version1.safetensors", tmp_path)
    expected = json.loads((STORED / "version1.json").read_text())
    x = np.float32(np.arange(256).reshape(4, 8, 8, 1) % 17 / 16)
    np.testing.assert_allclose(jrb.load_model(path)(x), expected["saved"], atol=1e-5)
    start = jrb.load_net(STORED / "version1-start.safetensors")
    start.output.kernel[...] *= 1 + last_bits
    objective = jrb.training.SaddlePoint(jrb.Linf(0.1), jrb.attacks.FGSM())
    options = {"optimizer": optax.adam(0.01), "epochs": 2, "checkpoint": path, "resume": True}
    with pytest.raises(jrb.InputError, match="initial_weights"):
        jrb.train(
            type(start)(**start.config, rngs=nnx.Rngs(9)), x, [0, 1, 2, 0], objective, **options
        )
    net = jrb.train(start, x, [0, 1, 2, 0], objective, **options)
    np.testing.assert_allclose(net(x), expected["resumed"], atol=1e-4)


def test_a_version_2_run_resumes_to_the_weights_that_it_would_have_reached(tmp_path):
    """The stored run was stopped after one epoch. Never regenerate it."""
    path = shutil.copy(STORED / "version2.safetensors", tmp_path)
    net, x = jrb.nets.LogisticRegression((1,), 2, rngs=nnx.Rngs(0)), [[0.2], [0.55], [0.8], [0.9]]
    options = {"epochs": 3, "batch_size": 3, "ramp_epochs": 1, "weight_decay": 0.01}
    options |= {"learning_rate": 0.1, "augment": jrb.transforms.Brightness(0.1), "resume": True}
    epochs, objective = [], jrb.training.SaddlePoint(jrb.L2(0.1))
    options["on_epoch"] = lambda epoch, *_: epochs.append(epoch)
    net = jrb.train(net, x, [0, 1, 1, 1], objective, checkpoint=path, **options)
    assert epochs == [2, 3]
    expected = [-0.01227, -0.64045, -1.08915, -1.26863]
    np.testing.assert_allclose(jrb.predict(net, x)[:, 1], expected, atol=1e-4)
