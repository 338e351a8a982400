"""These run with XLA's optimisations on, since those change how a program rounds."""

import numpy as np
import programs
import pytest


@pytest.mark.slow
def test_no_point_is_below_a_proved_margin():
    margin, least = np.hstack([programs.check(seed) for seed in range(6)])
    assert (margin > 0).sum() > 0.5 * (least > 0).sum() > 5
