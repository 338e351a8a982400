import jax
import numpy as np
import pytest
from toys import labels_of, mlp, uniform

import jaxrobust as jrb

MODEL, X, THREAT = mlp([5, 8, 3], seed=2), uniform(3, 5), jrb.Linf(0.3)
Y = labels_of(MODEL, X)


def run(x=X, y=Y, threat=THREAT, **options):
    return jrb.run_attack(MODEL, x, y, threat, **options)


@pytest.mark.parametrize("y", [Y[:, None], np.eye(3)[Y], Y.tolist(), np.float32(Y), np.uint8(Y)])
def test_label_layouts_agree_even_with_as_many_examples_as_classes(y):
    np.testing.assert_array_equal(run(y=y).x_adv, run().x_adv)


def test_one_example_and_none():
    np.testing.assert_allclose(run(X[:1], Y[:1]).x_adv, run().x_adv[:1], atol=1e-6)
    empty = run(X[:0], Y[:0])
    assert (empty.x_adv.shape, empty.success.shape) == ((0, 5), (0,))


def test_accuracy_and_predict():
    assert jrb.accuracy(MODEL, X, [Y[0], Y[1], (Y[2] + 1) % 3]) == pytest.approx(2 / 3)
    np.testing.assert_allclose(jrb.predict(MODEL, X, batch_size=2), MODEL(X), atol=1e-6)


def test_a_model_that_squeezes_its_logits():
    np.testing.assert_array_equal(jrb.predict(lambda x: x[:, None].squeeze(), X), X)


def test_a_value_that_rounding_put_outside_the_box_is_put_back():
    x = np.where(X < 0.2, np.float32(-3e-8), np.where(X > 0.8, np.float32(1 + 1e-7), X))
    np.testing.assert_array_equal(run(x).x_adv, run(x.clip(0, 1)).x_adv)
    assert np.isfinite(jax.jit(lambda x: jrb.attacks.FGSM()(MODEL, x, Y, THREAT).x_adv)(x)).all()


def test_progress_bar(capsys):
    run(progress=True)
    assert "PGD" in capsys.readouterr().err


def test_the_compilation_watcher_sees_a_new_shape(compilations):
    with compilations() as seen:
        jrb.predict(mlp([5, 7, 2]), X)
    assert seen


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": np.linspace(-2, 2.5, 15).reshape(3, 5)}, r"\[-2.0, 2.5\].*bounds=\(lower, upper\)"),
        ({"x": np.full((3, 5), 255, np.uint8)}, r"255.*outside the bounds \[0.0, 1.0\]"),
        ({"x": X * 0 - 1e-5}, "outside the bounds"),
        ({"x": X * [[1], [np.nan], [1]]}, "example 1 has NaN"),
        ({"x": X[0]}, "must have shape"),
        ({"x": [[0.0], [0.0, 1.0]]}, "different shapes"),
        ({"x": X[:, :4]}, r"shape \(4,\)"),
        ({"y": Y[:2]}, "each of 3 examples"),
        ({"y": [0, 3, 1]}, r"y\[1\] is 3.*0 to 2"),
        ({"y": [0, -1, 1]}, r"y\[1\] is -1"),
        ({"y": [0, 0.5, 1]}, "whole numbers"),
        ({"y": ["a", "b", "c"]}, "real numbers"),
        ({"y": np.full((3, 3), 1 / 3)}, "not one-hot"),
        ({"target": 3}, r"target\[0\] is 3"),
        ({"threat": jrb.L2()}, "finite eps"),
        ({"threat": 0.1}, "expected a threat"),
        ({"threat": jrb.L2([1, 2])}, "2 values for 3 examples"),
        ({"threat": jrb.L2(1, (np.zeros(4), 1))}, "do not fit"),
        ({"attack": jrb.attacks.PGD}, "expected an attack"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_input_is_named_in_one_line(change, cause):
    with pytest.raises(jrb.InputError, match=cause) as caught:
        run(**change)
    assert "\n" not in str(caught.value)
