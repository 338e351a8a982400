"""APGD's schedule, against Algorithm 1 of Croce and Hein (arXiv:2003.01690)."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.attacks.apgd import MomentumAscent, SparseAscent, checkpoints

X = jnp.zeros((1, 1))


def run(form, threat, values, start=X, slope=None):
    """The state after each step of a run of 100 that meets these values, the start's first."""
    script = iter(values)

    def score(x):
        rising = (x * (1 if slope is None else slope)).sum(axis=1)
        return rising - jax.lax.stop_gradient(rising) + next(script), jnp.zeros(len(x), bool)

    ascent = form(score, 0 * start, threat, 100)
    states = [ascent.init(start)]
    for _ in values:
        states.append(ascent.step(states[-1]))
    return states[1:]


def halvings(values):
    sizes = [float(state.size[0]) for state in run(MomentumAscent, jrb.Linf(1, None), values)]
    assert sizes[0] == 2
    return [step for step in range(1, len(sizes)) if sizes[step] == sizes[step - 1] / 2]


def test_checkpoints_are_the_papers():
    lengths = checkpoints(100)
    assert np.flatnonzero(lengths).tolist() == [22, 41, 57, 70, 80, 87, 93, 99]
    assert lengths[lengths > 0].tolist() == [22, 19, 16, 13, 10, 7, 6, 6]
    assert checkpoints(3).tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(("rises", "halved"), [(16, [22]), (17, [])])
def test_the_step_halves_unless_over_three_quarters_of_a_stretch_rose(rises, halved):
    assert halvings(np.minimum(np.arange(25.0), rises)) == halved


def test_the_step_halves_when_a_stretch_rises_without_beating_the_last():
    assert halvings([*np.arange(23.0), *np.arange(-30.0, -10)]) == [41]


def test_halving_returns_to_the_best_point():
    states = run(MomentumAscent, jrb.Linf(1, None), [5.0, *[0.0] * 22])
    assert [float(state.trail.at.x[0, 0]) for state in states[20:]] == [1, 1, 0]


def test_a_quarter_of_each_move_after_the_first_repeats_the_last():
    ascent = MomentumAscent(lambda x: (-abs(x[:, 0]), x[:, 0] > 9), X, jrb.Linf(1, None), 100)
    state, points = ascent.init(X - 0.5), []
    for _ in range(3):
        state = ascent.step(state)
        points.append(float(state.trail.at.x[0, 0]))
    assert points == [-0.5, 1, 1 + 0.75 * (-1 - 1) + 0.25 * (1 + 0.5)]


@pytest.mark.slow
def test_in_l1_the_step_shrinks_to_a_tenth_of_eps_once_the_support_has_settled():
    threat, start = jrb.L1([1.0], None), jnp.float32([[1, 0, 0]])
    states = run(SparseAscent, threat, np.zeros(33), start, jnp.float32([3, 2, 1]))
    sizes = [float(state.size[0]) for state in states[::4]]
    np.testing.assert_allclose(sizes, np.maximum(1.5 ** -np.arange(9.0), 0.1), rtol=1e-6)
