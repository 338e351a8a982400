import os
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from toys import uniform

import jaxrobust as jrb

pytestmark = pytest.mark.usefixtures("compile_quickly")

X, Pair = uniform(5, 3), namedtuple("Pair", "hidden logits")


@dataclass
class Returned:
    logits: object
    hidden: object
    note: str = "text"


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x,),
        lambda x: (x.argmax(axis=1), x, x.sum(), x[:, None] * x[..., None], None),
        lambda x: {"aux_logits": -x, "logits": x},
        lambda x: Pair(-x, x),
        lambda x: Returned(x, [-x]),
    ],
)
def test_logits_are_taken_where_that_is_plain(fn):
    np.testing.assert_array_equal(jrb.predict(fn, X), X)


def test_otherwise_the_user_is_asked():
    def fn(x):
        return -x, {"scores": x}

    with pytest.raises(jrb.InputError, match=r"'0' of shape \(3, 3\), '1.scores'.*output="):
        jrb.predict(fn, X)
    with pytest.raises(jrb.InputError, match="no output 1"):
        jrb.predict(jrb.as_model(fn, output=1), X)
    np.testing.assert_array_equal(jrb.predict(jrb.as_model(fn, output=0), X), -X)
    model = jrb.as_model(fn, output="1.scores")
    leads = np.diff(np.sort(X))[:, -1]
    found = jrb.certify.bounds(model, X, None, jrb.Linf(0.1, None), "ibp")
    np.testing.assert_array_equal(found.certified, leads > 0.2)


@pytest.mark.slow
def test_keras_on_jax_is_attacked_and_certified(tmp_path):
    program = """
import keras, numpy as np, jaxrobust as jrb
keras.utils.set_random_seed(0)
layers = keras.layers
net = keras.Sequential([keras.Input((4,)), layers.Dense(8, "relu"), layers.BatchNormalization(),
                        layers.Dropout(0.5), layers.Dense(3, "softmax")])
x = np.random.default_rng(0).random((8, 4), "f4")
audit = jrb.audit(net, x, net.predict(x).argmax(axis=1), jrb.Linf([1e-6, 9] * 4, None))
assert audit.verdicts.tolist() == ["certified", "broken"] * 4, audit
"""
    settings = {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)
