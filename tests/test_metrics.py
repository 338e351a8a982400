import numpy as np
import pytest

import jaxrobust as jrb

X = np.zeros((5, 2, 2), np.float32)
SIZES = np.float32([0, 0.1, 0.2, 0.3, 0.5])
RESULT = jrb.AttackResult(
    x_adv=SIZES[:, None, None] * np.float32([[1, 0], [0, 0.75]]),
    success=SIZES < 0.5,
    distance=np.where(SIZES < 0.5, SIZES, np.inf),
    queries=np.ones(5, int),
)


def test_accuracy_curve_counts_the_boundary_as_broken_and_stops_at_the_cap():
    curve = jrb.metrics.accuracy_curve(RESULT, jrb.Linf(0.5), [0, 0.1, 0.25, 0.5])
    np.testing.assert_allclose(curve, [0.8, 0.6, 0.4, 0.2])
    with pytest.raises(jrb.InputError, match=r"stopped at 0\.5"):
        jrb.metrics.accuracy_curve(RESULT, jrb.Linf(0.5), [0.6])


def test_failures_are_counted_and_not_averaged_away():
    zeros, ones = jrb.metrics.class_distortion(X, [0, 0, 1, 1, 1], RESULT).values()
    assert (zeros.examples, zeros.failures, zeros.at_zero) == (2, 0, 1)
    assert (ones.examples, ones.failures, ones.at_zero) == (3, 1, 0)
    unit = {"l1": 1.75, "l2": 1.25, "linf": 1, "rms": 0.625}
    unit |= {"l1_per_pixel": 1.75 / 4, "l2_per_pixel": 1.25 / 4}
    assert zeros.mean == pytest.approx({name: 0.05 * size for name, size in unit.items()})
    assert ones.median == pytest.approx({name: 0.3 * size for name, size in unit.items()})
    assert set(ones.mean.values()) == {np.inf}
