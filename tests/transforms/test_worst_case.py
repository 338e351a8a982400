"""A transformation as a threat, and the universal patch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import labels_of, linear, uniform

import jaxrobust as jrb
from jaxrobust import transforms
from jaxrobust.models import Card

pytestmark = pytest.mark.usefixtures("compile_quickly")


def test_brightness_on_a_linear_model_is_the_closed_form():
    x = np.float32(np.linspace(0.31, 0.79, 25)[:, None] * np.ones(4))
    model, y = linear(np.ones((4, 1)), [-2]), np.ones(25)
    result = jrb.run_attack(model, x, y, transforms.Brightness(-0.1, 0.2))
    np.testing.assert_array_equal(result.success, x[:, 0] < 0.6)
    moved = x[:, 0] > 0.5
    np.testing.assert_allclose(result.x_adv[moved], (x + result.parameters)[moved], atol=1e-6)
    assert np.isnan(result.parameters[~moved]).all()
    assert (np.abs(result.parameters[moved] - 0.05) <= 0.15 + 1e-7).all()


@pytest.mark.slow
def test_a_failure_too_narrow_for_a_grid_is_found():
    def model(x):
        return jnp.abs(x[:, 0] - 0.5371) - 2e-4

    x, light = np.full((4, 1), 0.5, np.float32), transforms.Brightness(0.3)
    assert jrb.certify.empirical_robust_accuracy(model, x, None, light, 101) == 1
    result = jrb.audit(model, x, None, light)
    assert result.broken.all()
    assert "every choice of added brightness in [-0.3, 0.3]" in result.headline()


@pytest.mark.slow
def test_it_is_as_strong_as_a_grid_in_either_layout_and_proves_nothing(digit_net, digits):
    x, y = (part[:64] for part in digits)
    change = transforms.Compose(transforms.Rotation(15), transforms.Crop(1))
    result = jrb.run_attack(digit_net, x, y, change)
    assert (
        0
        < result.robust_accuracy
        <= jrb.certify.empirical_robust_accuracy(digit_net, x, y, change, 7)
    )
    row = np.flatnonzero(result.success & (result.distance > 0))[0]
    angle, *shift = result.parameters[row]
    np.testing.assert_allclose(
        change.apply((angle, np.array(shift)), x[row]), result.x_adv[row], atol=1e-5
    )
    plain = jrb.as_model(digit_net)
    turned = jrb.Model(plain.apply, plain.params, Card(channels_first=True))
    audit = jrb.audit(turned, x.reshape(64, 1, 28, 28), y, change, effort="quick")
    assert abs(audit.bracket[1] - result.robust_accuracy) < 0.04
    assert audit.bracket[0] == 0


@pytest.mark.parametrize(
    "change", [transforms.GaussianNoise(0.1), transforms.Compose(lambda k, x: x)]
)
def test_a_transformation_without_parameters_is_refused(change):
    with pytest.raises(jrb.InputError, match="no parameters to search"):
        jrb.run_attack(lambda x: x, uniform(2, 2), None, change)


def test_bounds_refuse_a_transformation():
    with pytest.raises(jrb.InputError, match="do not apply to a transformation"):
        jrb.certify.bounds(lambda x: x, uniform(2, 2), None, transforms.Brightness(0.1))


def test_a_sticker_lands_whole_on_each_place_and_turns_about_its_centre():
    content, x = 0.1 + 0.9 * uniform(3, 3, 2), np.zeros((4, 5, 2), np.float32)
    keys = jax.random.split(jax.random.key(0), 100)
    stuck = np.asarray(jax.vmap(transforms.Sticker(content), (0, None))(keys, x))
    pads = (((top, 1 - top), (left, 2 - left), (0, 0)) for top, left in np.ndindex(2, 3))
    matches = np.array([(stuck == np.pad(content, pad)).all(axis=(1, 2, 3)) for pad in pads])
    assert matches.any(axis=0).all()
    assert matches.any(axis=1).all()
    turned = transforms.Sticker(content).apply(np.float32([0, 0, 90, 1, 0]), x)
    np.testing.assert_allclose(turned[:3, :3], np.rot90(content), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_first", [False, True])
def test_the_universal_patch_of_a_model_of_mean_colour_is_the_best_corner(is_first):
    def model(x):
        colour = x.mean(axis=(2, 3) if is_first else (1, 2))
        return 1e3 * (colour @ jnp.array([1.0, -1.0, 1.0]) - 0.6)

    x = 0.4 + 0.2 * uniform(16, *((3, 6, 6) if is_first else (6, 6, 3)))
    patch = jrb.fit_patch(model, x, None, jrb.Patch(2), rotation=10, scale=0.1, steps=40)
    np.testing.assert_array_equal(patch.content, np.broadcast_to([1, 0, 1], (2, 2, 3)))
    assert not labels_of(jrb.as_model(model), x).any()
    assert jrb.run_attack(model, x, None, patch, jrb.attacks.ParameterSearch(1)).success.all()
