from functools import partial

import jax
import numpy as np
import pytest
from toys import linear

import jaxrobust as jrb

pytestmark = pytest.mark.usefixtures("compile_quickly")

MODEL, THREAT, LIGHT = linear([[1]], [-0.5]), jrb.Linf(0.1), jrb.transforms.Brightness(0.1)
X, Y = np.float32([[0.55], [0.9], [0.9], [0.9]]), np.ones(4, int)


def teacher(batch):
    return np.asarray(MODEL(batch))


@pytest.mark.parametrize(
    ("result", "headline"),
    [
        (lambda: jrb.run_attack(MODEL, X, Y, THREAT), "succeeded on 1 of 4 (25.0%)"),
        (lambda: jrb.run_attack(MODEL, X[:0], Y[:0], THREAT), "succeeded on 0 of 0 examples"),
        (lambda: jrb.attacks.PGD()(MODEL, X, Y, THREAT), "succeeded on 1 of 4"),
        (lambda: jrb.audit(MODEL, X, Y, THREAT), "Exactly 75.00%"),
        (lambda: jrb.certify.bounds(MODEL, X, Y, THREAT), "certify 3 of 4"),
        (lambda: jrb.certify.monte_carlo(MODEL, X, LIGHT, 1000), "of 4 inputs is 0.006884"),
        (lambda: jrb.certify.sequential(MODEL, X, LIGHT), "3 of 4 (75.0%), refuted 1 of 4"),
        (lambda: jrb.certify.smoothing(MODEL, X, 0.01, 100), "abstained on 0 of 4"),
        (lambda: jrb.blackbox.square_attack(teacher, X, Y, THREAT, 20), "fooled on 1 of 4"),
        (lambda: jrb.load_dataset("mnist-sample"), "2,000 examples of shape (28, 28, 1), in 10"),
    ],
)
def test_results_print_and_display_as_a_short_summary(result, headline):
    result = result()
    assert headline in repr(result).splitlines()[0]
    assert headline in result._repr_html_()
    assert len(repr(result)) < 400


def test_users_text_stays_text():
    def draw(key, x):
        return x

    draw.__name__ = "<script>"
    page = jrb.certify.sequential(MODEL, X, draw, 0.5)._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_a_result_without_values_can_be_printed():
    printed = []
    attack = partial(jrb.attacks.PGD(), MODEL, y=Y, threat=THREAT)
    printed.append(repr(jax.eval_shape(lambda x: printed.append(repr(r := attack(x))) or r, X)))
    assert all(text.startswith("AttackResult(") for text in printed)


def test_a_closed_bracket_is_never_rounded_up():
    audit = jrb.audit(lambda x: x[:, 0] - 0.5, [[0.9], [0.8], [0.55]], [1, 1, 1], jrb.Linf(0.1))
    assert audit.headline().startswith("Exactly 66.66% of these 3")
