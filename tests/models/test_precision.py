import jax
import numpy as np
import pytest
from flax import nnx
from toys import linear, uniform

import jaxrobust as jrb
from jaxrobust.models.precision import with_bfloat16_gradients

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]


def test_gradients_are_rounded_and_logits_are_not():
    net = jrb.nets.CNN((10, 10, 1), 3, channels=(6, 4), hidden=8, rngs=nnx.Rngs(0))
    model, x = jrb.as_model(net), uniform(4, 10, 10, 1)
    measure = jax.jit(jax.value_and_grad(lambda x, model: model(x)[:, 0].sum()))
    (value, gradient), exact = measure(x, with_bfloat16_gradients(model)), measure(x, model)
    assert float(value) == pytest.approx(float(exact[0]), rel=1e-6)
    assert 1e-4 < np.linalg.norm(gradient - exact[1]) / np.linalg.norm(exact[1]) < 2e-2


def test_verdicts_resolve_what_bfloat16_cannot():
    # The two inputs are the same number in bfloat16, and eps reaches the boundary from one.
    model, threat = linear([[0, 1]], [0, -0.6]), jrb.Linf(0.1)
    x, y = np.float32([[0.4999], [0.5001]]), [0, 0]
    result = jrb.run_attack(model, x, y, threat, jrb.attacks.APGD(10), bfloat16=True)
    assert result.success.tolist() == [False, True]
    assert jrb.audit(model, x, y, threat, bfloat16=True).verdicts.tolist() == [
        "certified",
        "broken",
    ]


def test_training_learns_as_well_and_keeps_float32_weights(digits, tmp_path):
    start = jrb.nets.FC(hidden=(32,), rngs=nnx.Rngs(0))
    objective = jrb.training.SaddlePoint(jrb.Linf(0.05))
    options = {"epochs": 3, "learning_rate": 0.01}
    rounded = jrb.train(
        start, *digits, objective, bfloat16=True, checkpoint=tmp_path / "n", **options
    )
    exact = jrb.train(start, *digits, objective, **options)
    assert rounded.output.kernel.dtype == np.float32
    assert np.abs(rounded.output.kernel[...] - exact.output.kernel[...]).max() > 1e-4
    assert jrb.accuracy(rounded, *digits) == pytest.approx(jrb.accuracy(exact, *digits), abs=0.02)
    with pytest.raises(jrb.InputError, match="bfloat16 = True"):
        jrb.train(start, *digits, objective, checkpoint=tmp_path / "n", resume=True, **options)
