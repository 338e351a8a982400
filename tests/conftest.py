import contextlib
import json
import os
from pathlib import Path

import audited
import jax
import pytest
import safetensors.numpy
import shape_checks
from flax import nnx
from toys import reference_network, without_optimizations

import jaxrobust as jrb
from jaxrobust.auditing.ledger import Ledger

shape_checks.enforce()


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_code():
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def shared():
    if "JAXROBUST_TEST_DATA" not in os.environ:
        pytest.skip("JAXROBUST_TEST_DATA does not name the folder with MNIST and the reference net")
    return Path(os.environ["JAXROBUST_TEST_DATA"])


@pytest.fixture(scope="session")
def reference(shared):
    """Wong and Kolter's network, the first 500 test images, and the solver's verdicts on them."""
    stem = shared / "reference" / "wong_kolter_mnist"
    model = jrb.as_model(reference_network, safetensors.numpy.load_file(f"{stem}.safetensors"))
    x, y = jrb.load_data("mnist-sample")
    return model, x[:500], y[:500], json.loads(stem.with_suffix(".json").read_text())


@pytest.fixture(scope="session")
def digits():
    return jrb.load_data("mnist-sample")


@pytest.fixture(scope="session")
def digit_net():
    net = jrb.nets.FC(hidden=(64,), rngs=nnx.Rngs(0))
    return jrb.train(net, *jrb.load_data("mnist-sample", "train"), epochs=4, learning_rate=5e-3)


@pytest.fixture
def compilations():
    """A context that lists every trace and compilation made inside it."""

    @contextlib.contextmanager
    def watch():
        seen = []

        def listen(event, duration, **details):
            if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
                seen.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return watch


@pytest.fixture(scope="module")
def plain(compile_quickly):
    """The audit in audited.py, with defaults."""
    return jrb.audit(audited.MODEL, audited.X, audited.Y, audited.THREAT)


@pytest.fixture
def findings(monkeypatch):
    """Every finding that an audit takes."""
    taken, record = [], Ledger.record
    monkeypatch.setattr(Ledger, "record", lambda own, one: (record(own, one), taken.append(one)))
    return taken


@pytest.fixture(scope="module")
def compile_quickly():
    with without_optimizations():
        yield
