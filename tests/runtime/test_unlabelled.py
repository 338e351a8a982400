import jax
import numpy as np
import pytest
from toys import uniform

import jaxrobust as jrb

pytestmark = pytest.mark.usefixtures("compile_quickly")

X, THREAT = uniform(12, 2), jrb.Linf(0.1, None)
MODEL, STABLE = jrb.as_model(lambda x: 2 * x), np.abs(X[:, 0] - X[:, 1]) > 0.2
SURVIVORS = {
    "run_attack": lambda y: (r := jrb.run_attack(MODEL, X, y, THREAT), ~r.success),
    "under jit": lambda y: (
        r := jax.jit(lambda x: jrb.attacks.FGSM()(MODEL, x, y, THREAT))(X),
        ~r.success,
    ),
    "audit": lambda y: (r := jrb.audit(MODEL, X, y, THREAT), r.certified),
    "bounds": lambda y: (r := jrb.certify.bounds(MODEL, X, y, THREAT), r.certified),
    "verify": lambda y: (r := jrb.certify.verify(MODEL, X, y, THREAT), r.certified),
    "queries": lambda y: (r := jrb.blackbox.square_attack(MODEL, X, y, THREAT, 50), ~r.success),
}


@pytest.mark.parametrize("name", SURVIVORS)
def test_predictions_stand_in_and_the_result_says_so(name):
    for y in None, X.argmax(axis=1):
        result, survivors = SURVIVORS[name](y)
        np.testing.assert_array_equal(survivors, STABLE)
        assert result.labelled == (y is not None)
        for shown in repr(result), result._repr_html_():
            assert ("stability, not accuracy" in shown) == (y is None)


def test_only_accuracy_near_chance_prompts_a_hint():
    x, threat = uniform(200, 2), jrb.Linf(0, None)
    y, common = x.argmax(axis=1), (np.arange(200) < 170).astype(int)

    def hint(x, y):
        return jrb.audit(MODEL, x, y, threat, effort="quick", prove=False).hint

    assert hint(x, y) == hint(x, None) == hint(x, np.where(np.arange(200) < 60, 1 - y, y)) == ""
    assert "classes are in the model's order" in hint(x, 1 - y)
    assert "85.0%, where guessing gives 85.0%" in hint(x + np.float32([0, 9]), common)
