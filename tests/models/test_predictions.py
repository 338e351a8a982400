import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.models import NO_CLASS, achieved, top_class

pytestmark = pytest.mark.usefixtures("compile_quickly")

LOGITS = np.float32([[0, 2, 1], [3, 3, 0], [0, np.nan, 0], [np.inf, 0, 0], [0, 1, -np.inf]])


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_ties_go_to_the_first_class_unless_strict_and_what_is_not_finite_to_none(array):
    logits = array(LOGITS)
    assert top_class(logits).tolist() == [1, 0, *[NO_CLASS] * 3]
    assert top_class(logits, strict=True).tolist() == [1, *[NO_CLASS] * 4]
    assert achieved(logits, 1).tolist() == [False, True, True, True, True]
    assert achieved(logits, 2, target=1).tolist() == [True, False, True, True, True]


@pytest.mark.parametrize(
    ("target", "won"), [(None, [False, True]), (0, [True] * 2), (1, [False] * 2)]
)
def test_white_box_and_query_attacks_read_a_tie_alike(target, won):
    x, y, threat = np.full((2, 2), 0.5), [0, 1], jrb.Linf(0.1)
    white = jrb.run_attack(lambda x: 0 * x, x, y, threat, jrb.attacks.Square(3), target)
    queried = jrb.blackbox.square_attack(np.zeros_like, x, y, threat, 3, target=target)
    assert white.success.tolist() == queried.success.tolist() == won
