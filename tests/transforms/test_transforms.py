import jax
import numpy as np
import pytest
from flax import nnx
from scipy import ndimage, stats
from toys import uniform

import jaxrobust as jrb
from jaxrobust import transforms as tf

pytestmark = pytest.mark.usefixtures("compile_quickly")

FILL = {"order": 1, "mode": "grid-constant"}
KEYS = jax.random.split(jax.random.key(0), 2000)


def zoomed(plane, factor):
    centre = (np.array(plane.shape) - 1) / 2
    return ndimage.affine_transform(plane, np.eye(2) / factor, centre - centre / factor, **FILL)


@pytest.mark.parametrize("shape", [(9, 9), (8, 13, 1), (12, 7, 3)])
@pytest.mark.parametrize(
    ("function", "parameters", "reference"),
    [
        (tf.rotate, [0, 17.5, -90, 200], lambda p, a: ndimage.rotate(p, a, reshape=False, **FILL)),
        (tf.translate, [[0, 0], [1.3, -2.6], [30, 0]], lambda p, s: ndimage.shift(p, s, **FILL)),
        (tf.scale, [1, 0.6, 1.45], zoomed),
        (tf.blur, [0, 0.1, 0.7, 2.5, 7], ndimage.gaussian_filter),
    ],
)
def test_agrees_with_scipy_under_jit_and_vmap(function, parameters, reference, shape):
    x = uniform(*shape)
    planes = np.float64(x).reshape(*shape[:2], -1).transpose(2, 0, 1)
    expected = [
        np.dstack([reference(p, value) for p in planes]).reshape(shape) for value in parameters
    ]
    found = jax.jit(jax.vmap(function, (None, 0)))(x, np.float32(parameters))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_photometric_changes_are_clipped_to_the_box():
    x = np.float32([[0, 0.25], [0.75, 1]])
    np.testing.assert_allclose(tf.Brightness(1).apply(0.5, x), [[0.5, 0.75], [1, 1]])
    np.testing.assert_allclose(tf.Brightness(1, bounds=None).apply(0.5, x), x + 0.5)
    np.testing.assert_allclose(tf.Contrast(1).apply(1.5, x), [[0, 0.125], [0.875, 1]])
    np.testing.assert_allclose(tf.Gamma(0.5).apply(0.5, x), np.sqrt(x), rtol=1e-6)


def test_draws_follow_the_stated_distribution():
    def draws(transform):
        return np.ravel(jax.vmap(transform, (0, None))(KEYS, np.zeros(1, np.float32)))

    shift, noise = tf.Brightness(0.1, 0.3), tf.GaussianNoise(0.5, bounds=None)
    assert stats.kstest(draws(shift), stats.uniform(0.1, 0.2).cdf).pvalue > 0.01
    assert stats.kstest(draws(noise), stats.norm(0, 0.5).cdf).pvalue > 0.01
    assert (
        stats.kstest(draws(tf.Compose(shift, shift)), stats.triang(0.5, 0.2, 0.4).cdf).pvalue > 0.01
    )
    assert str(tf.Compose(tf.Scale(0.2), noise)) == (
        "zoom factor uniform in [0.8, 1.2], then Gaussian noise with sigma 0.5"
    )


def draws_of(transform, x):
    return np.asarray(jax.vmap(transform, (0, None))(KEYS, x))


@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 3)])
def test_crop_draws_each_window_of_the_padded_image_evenly(shape):
    x = uniform(*shape)
    frame = np.pad(x, [(2, 2), (2, 2), (0, 0)][: x.ndim])
    windows = [frame[a : a + 6, b : b + 5] for a in range(5) for b in range(5)]
    found, counts = np.unique(draws_of(tf.Crop(2), x), axis=0, return_counts=True)
    np.testing.assert_array_equal(found, np.unique(windows, axis=0))
    assert stats.chisquare(counts).pvalue > 0.01


def test_flip_mirrors_half_of_the_time():
    x = uniform(6, 5, 3)
    found, counts = np.unique(draws_of(tf.Flip(), x), axis=0, return_counts=True)
    np.testing.assert_array_equal(found, np.unique([x, x[:, ::-1]], axis=0))
    assert stats.chisquare(counts).pvalue > 0.01


def test_cutout_blacks_out_a_square_round_any_pixel():
    expected = np.ones((6, 5, 6, 5, 3))
    for row, column in np.ndindex(6, 5):
        expected[row, column, max(row - 2, 0) : row + 2, max(column - 2, 0) : column + 2] = 0
    found = np.unique(draws_of(tf.Cutout(4), np.ones((6, 5, 3), "f4")), axis=0)
    np.testing.assert_array_equal(found, np.unique(expected.reshape(-1, 6, 5, 3), axis=0))


@pytest.mark.parametrize("transform", [tf.Crop(1), tf.Flip(), tf.Cutout(2)], ids=str)
def test_a_grid_holds_only_what_can_be_drawn(transform):
    x = uniform(6, 5, 1)
    drawn = {image.tobytes() for image in draws_of(transform, x)}
    assert {np.asarray(transform.apply(row, x)).tobytes() for row in transform.grid(5)} <= drawn


def test_a_composition_has_the_product_grid():
    shifts, angles = tf.Compose(tf.Translation(1), tf.Rotation(5)).grid(3)
    assert len(np.unique(np.column_stack([shifts, angles]), axis=0)) == 27


def test_augmentation_draws_afresh_and_is_part_of_a_run(tmp_path):
    x, y = np.full((1, 4), 0.5), [0]
    run = {"net": jrb.nets.FC((4,), 2, rngs=nnx.Rngs(0)), "x": x, "y": y, "epochs": 3}
    seen = []

    def augment(key, one):
        noisy = tf.GaussianNoise(0.1)(key, one)
        jax.debug.callback(lambda value: seen.append(float(value)), noisy[0])
        return noisy

    jrb.train(**run, augment=augment)
    assert len(set(seen[-3:])) == 3
    jrb.train(**run, augment=tf.Brightness(0.1), checkpoint=tmp_path / "run")
    for other in None, tf.Brightness(0.2):
        with pytest.raises(jrb.InputError, match="augment"):
            jrb.train(**run, augment=other, checkpoint=tmp_path / "run", resume=True)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: tf.Scale(1.2), "cannot range from -0.2"),
        (lambda: tf.Rotation(5, -5), "cannot range"),
        (lambda: tf.Rotation(-5), "spread"),
        (lambda: tf.rotate(uniform(3, 8, 8), 1), "channels first"),
        (lambda: tf.blur(uniform(8), 1), "one image"),
        (lambda: tf.GaussianNoise(1).grid(3), "no parameter grid"),
    ],
)
def test_bad_input(attempt, cause):
    with pytest.raises(jrb.InputError, match=cause):
        attempt()
