import jax
import numpy as np
import pytest

from jaxrobust.core.rows import padded


@pytest.mark.parametrize("pad", [padded, jax.jit(padded, static_argnums=1)])
def test_padding_repeats_whole_rows_from_the_first(pad):
    x, y = pad((np.arange(6).reshape(3, 2), np.arange(3)), 7)
    assert y.tolist() == [0, 1, 2, 0, 1, 2, 0]
    np.testing.assert_array_equal(x, np.stack([2 * y, 2 * y + 1], axis=1))
