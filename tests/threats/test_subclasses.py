"""Threats of a user's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from toys import labels_of, linear, mlp, uniform

import jaxrobust as jrb
from jaxrobust import attacks
from jaxrobust.auditing import identity

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]

W, X, Y = np.float32([1, -2, 3, 0.5]), 0.25 + uniform(12, 4) / 2, np.ones(12, int)
MODEL, LEADS = linear(W[:, None], [0.1]), X @ W + 0.1


class Masked(jrb.Linf):
    def __init__(self, mask, eps, label="masked", sizes=(1, 2)):
        self.mask, self.label, self.sizes = np.float32(mask), label, list(sizes)
        super().__init__(eps)

    def project(self, x_adv, x):
        return super().project(x + (x_adv - x) * self.mask, x)

    def limits(self, x):
        return self.eps_for(x) * self.mask


class Box(jrb.Threat):
    """L-infinity, written as a user would. It does not fit in an L2 ball of radius eps."""

    def norm(self, delta):
        return jnp.abs(delta).reshape(len(delta), -1).max(axis=1)

    def project(self, x_adv, x):
        return jnp.clip(x_adv, x - self.eps, x + self.eps)

    def limits(self, x):
        return self.eps_for(x)


class Wider(jrb.L2):
    """It says nothing to bounds, and what L2 says is false of it."""

    def project(self, x_adv, x):
        return jnp.clip(x_adv, x - 3 * self.eps_for(x), x + 3 * self.eps_for(x))


def test_own_fields_survive_with_eps_pytrees_and_batches():
    threat = Masked([1, 0, 1, 0], 0.1, "mine")
    copies = [
        threat.with_eps(0.2),
        jax.tree.map(lambda leaf: leaf, threat),
        jax.jit(lambda threat: threat.with_eps(2 * threat.eps))(threat),
        jax.vmap(lambda threat: threat)(threat.take(np.arange(3), X.shape)),
    ]
    for copy in copies:
        assert (type(copy), copy.label, copy.sizes) == (Masked, "mine", [1, 2])
        assert (copy.mask == threat.mask).all()
    assert (threat.eps, copies[0].eps, copies[2].eps) == tuple(np.float32([0.1, 0.2, 0.2]))
    with pytest.raises(jrb.InputError, match="eps must be zero or positive"):
        threat.with_eps(-1)


@pytest.mark.parametrize("mask", [[1, 0, 1, 0], uniform(12, 4) > 0.5])
def test_an_audit_under_a_mask_equals_the_closed_form(mask):
    threat = Masked(mask, 0.25)
    least = LEADS - 0.25 * (threat.mask * np.abs(W)).sum(axis=-1)
    result = jrb.audit(MODEL, X, Y, threat, batch_size=8)
    assert 0 < (least > 0).sum() < 12
    np.testing.assert_array_equal([result.certified, result.broken], [least > 0, least < 0])
    assert not ((result.x_adv - X) * (1 - threat.mask)).any()


def test_bounds_do_not_take_a_new_threat_for_an_l2_ball():
    model, x = mlp([6, 16, 16, 3]), uniform(8, 6)
    own, built_in = (
        jrb.certify.bounds(model, x, labels_of(model, x), kind(0.05), "crown", stop_early=False)
        for kind in (Box, jrb.Linf)
    )
    np.testing.assert_allclose(own.margin, built_in.margin, atol=1e-4)


def test_a_new_projection_does_not_inherit_its_parents_certificates():
    margin = jrb.certify.bounds(MODEL, X, Y, Wider(0.05)).margin
    np.testing.assert_allclose(margin, 0.1 + W.clip(max=0).sum(), atol=1e-4)


def test_attacks_that_cannot_serve_a_threat_say_so_and_the_audit_does_without_them():
    for attack in attacks.APGD(), attacks.Square(), attacks.AutoAttack(), attacks.FMN():
        with pytest.raises(jrb.InputError, match="the threat Box does not support"):
            jrb.run_attack(MODEL, X, Y, Box(0.2), attack)
    result, least = jrb.audit(MODEL, X, Y, Box(0.2)), LEADS - 0.2 * np.abs(W).sum()
    np.testing.assert_array_equal([result.certified, result.broken], [least > 0, least < 0])
    assert "Only PGD attacked" in str(result)


def test_an_attack_stays_in_the_box_even_if_the_projection_does_not():
    x_adv = jrb.run_attack(MODEL, X, Y, Box(2)).x_adv
    assert (x_adv.min(), x_adv.max()) == (0, 1)


def test_training_keeps_to_it_and_resumes_only_with_the_same_fields(tmp_path):
    net = jrb.nets.LogisticRegression((4,), 2, rngs=nnx.Rngs(0))
    train = partial(jrb.train, net, X, X[:, 0] > 0.5, epochs=3, ramp_epochs=2, batch_size=8)
    saved = {"checkpoint": tmp_path / "run", "resume": True}
    mask = np.float32([[1, 0, 1, 0]])
    own = train(jrb.training.IntervalBound(Masked(mask, 0.1)), **saved)
    np.testing.assert_allclose(own(X), train(jrb.training.IntervalBound(jrb.Linf(0.1 * mask)))(X))
    with pytest.raises(jrb.InputError, match=r"objective\.threat\.mask"):
        train(jrb.training.IntervalBound(Masked(1 - mask, 0.1)), **saved)


def test_an_audit_resumes_only_with_the_same_set(tmp_path):
    audit = partial(jrb.audit, MODEL, X, Y, checkpoint=tmp_path / "state", resume=True)
    audit(Masked([1, 0, 0, 0], 0.01, object()))
    assert audit(Masked([1, 0, 0, 0], 0.01, object())).certified.all()
    with pytest.raises(jrb.InputError, match="different threat"):
        audit(Masked([0, 1, 0, 0], 0.01))


def test_an_array_that_does_not_fit_the_inputs_is_named():
    with pytest.raises(jrb.InputError, match=r"mask of shape \(3,\) do not fit"):
        jrb.run_attack(MODEL, X, Y, Masked([1, 0, 1], 0.1))


class Both(Masked, Wider):
    pass


class Halved(jrb.Linf):
    def eps_for(self, x):
        return super().eps_for(x) / 2


class Upwards(jrb.Linf):
    def room(self, x, direction):
        return super().room(x, direction) * (direction > 0)


@pytest.mark.parametrize("threat", [Both([1] * 4, 0.05), Halved(0.05), Upwards(0.05)])
def test_nor_does_any_other_change_to_the_set(threat):
    margin = jrb.certify.bounds(MODEL, X, Y, threat).margin
    np.testing.assert_allclose(margin, 0.1 + W.clip(max=0).sum(), atol=1e-4)


def test_limits_that_are_too_small_prove_nothing():
    class Mistaken(Box):
        def limits(self, x):
            return 0.9 * self.eps

    with pytest.raises(jrb.InputError, match="beyond its own limits"):
        jrb.certify.bounds(MODEL, X, Y, Mistaken(0.01))


def test_a_threat_whose_code_has_changed_is_neither_cached_nor_resumed(tmp_path, monkeypatch):
    class Scaled(Box):
        factor = 1

        def project(self, x_adv, x):
            return Box(self.factor * self.eps).project(x_adv, x)

        def limits(self, x):
            return self.factor * self.eps

    audit = partial(jrb.audit, MODEL, X, Y, Scaled(0.01))
    assert audit(checkpoint=tmp_path / "state").certified.all()
    Scaled.factor = 50
    assert audit().broken.all()
    with pytest.raises(jrb.InputError, match="different model or threat"):
        audit(checkpoint=tmp_path / "state", resume=True)

    # Other software's digest says nothing, so each stored example is held against the threat.
    audit(checkpoint=tmp_path / "wide")
    Scaled.factor = 1
    monkeypatch.setattr(identity, "software", lambda: "a later release")
    assert audit(checkpoint=tmp_path / "wide", resume=True).certified.all()


class Mixin:
    def project(self, x_adv, x):
        return jnp.clip(x_adv, x - self.eps, x + self.eps)


class Mixed(Mixin, jrb.Linf):
    pass


@pytest.mark.parametrize("kind", [Box, Mixed])
def test_an_eps_for_each_example_is_not_taken_for_one_for_each_feature(kind):
    eps = np.float32([[0.01], [0.02], [0.03], [0.04]])
    change = jrb.run_attack(MODEL, X[:4], Y[:4], kind(eps)).x_adv - X[:4]
    np.testing.assert_allclose(change, -np.sign(W) * eps, atol=1e-6)


def test_an_eps_for_each_feature_is_refused():
    for threat in Box([[0.1] * 4]), Wider([[0.1] * 4]):
        with pytest.raises(jrb.InputError, match="does not support an eps for each feature"):
            jrb.run_attack(MODEL, X, Y, threat)


def test_a_field_may_mix_arrays_and_numbers():
    threat = jrb.Linf(0.1)
    threat.extras = {"weights": np.ones(4), "power": 2.0}
    assert jrb.run_attack(MODEL, X, Y, threat).x_adv.shape == X.shape


@pytest.mark.parametrize("norm", [jrb.L1, jrb.L2])
def test_tighter_limits_do_not_shrink_the_ball(norm):
    class Tight(norm):
        def limits(self, x):
            return jnp.minimum(super().limits(x), 0.5)

    def model(x):
        return 1 - 4 * jax.nn.relu(x[:, :8].sum(axis=1) - 7)

    assert jrb.certify.bounds(model, np.full((1, 64), 0.5), [1], Tight(4)).margin <= -3


def test_bounds_do_not_find_the_box_by_a_users_clip():
    class Budget(jrb.Linf):
        def clip(self, x):
            return super().clip(x) / jnp.maximum(super().clip(x).sum(-1, keepdims=True), 1)

    def model(x):
        return 1 - 20 * jax.nn.relu(x[:, 0] - 0.2)

    assert jrb.certify.bounds(model, np.full((1, 16), 0.02), [1], Budget(0.3)).margin <= -1.4
