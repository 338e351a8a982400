import itertools

import numpy as np
import pytest

import jaxrobust as jrb

pytestmark = pytest.mark.usefixtures("compile_quickly")

SLOPE = np.float32([3, -2, 1])
MODEL = jrb.as_model(lambda x: 40 * ((x - 0.5) @ SLOPE))
LEVELS = np.random.default_rng(0).integers(122, 134, (64, 3))
STEPS = np.array(list(itertools.product(range(-4, 5), repeat=3)))


@pytest.mark.parametrize(
    ("kind", "order", "levels"),
    [(jrb.Linf, np.inf, 2), (jrb.Linf, np.inf, 1.7), (jrb.L2, 2, 2.9), (jrb.L1, 1, 3.5)],
)
def test_rounding_keeps_nearly_all_that_brute_force_can(kind, order, levels):
    x, threat = np.float32(LEVELS / 255), kind(levels / 255)
    leads = (LEVELS - 127.5) @ SLOPE
    reach = (STEPS[np.linalg.norm(STEPS, order, axis=1) <= levels] @ SLOPE).max()
    attacked = jrb.run_attack(MODEL, x, None, threat)
    found = jrb.round_to_8_bits(MODEL, x, None, threat, attacked)
    saved = np.rint(found.x_adv * 255)[found.success]
    np.testing.assert_array_equal(np.float32(saved) / np.float32(255), found.x_adv[found.success])
    assert (np.linalg.norm(saved - LEVELS[found.success], order, axis=1) <= levels).all()
    assert ((saved - 127.5) @ SLOPE * leads[found.success] <= 0).all()
    assert found.success.sum() >= 0.85 * (np.abs(leads) < reach).sum() > 0


def test_nearest_examples_that_plain_rounding_undoes_are_repaired():
    x = np.float32(LEVELS / 255) + np.float32([0.001, 0, 0])
    nearest, y = (
        jrb.run_attack(MODEL, x, None, jrb.L2(), jrb.attacks.FMN()),
        jrb.predict(MODEL, x).argmax(1),
    )
    plain = jrb.round_to_8_bits(MODEL, x, y, jrb.L2(), nearest, steps=0)
    repaired = jrb.round_to_8_bits(MODEL, x, y, jrb.L2(), nearest)
    assert plain.success.mean() < 0.8
    assert repaired.success.all()
    assert jrb.accuracy(MODEL, repaired.x_adv, y) == 0
    assert (repaired.distance < nearest.distance + 2 / 255).all()
