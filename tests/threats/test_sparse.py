"""L0 and patches, against brute force over the places that may change."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx
from toys import labels_of, linear, mlp, uniform

import jaxrobust as jrb
from jaxrobust import attacks
from jaxrobust.auditing import stages
from jaxrobust.models import Card
from jaxrobust.runtime import Task

pytestmark = pytest.mark.usefixtures("compile_quickly")

SHAPE = 4, 3, 2
X = uniform(24, *SHAPE)
X[0], X[1] = 0, 1


def subsets(places, k):
    masks = [
        np.isin(range(np.prod(places)), c)
        for c in itertools.combinations(range(np.prod(places)), k)
    ]
    return np.reshape(masks, (-1, *places))


def windows(height, width):
    masks = np.zeros((SHAPE[0] - height + 1, SHAPE[1] - width + 1, *SHAPE[:2], 1), bool)
    for top, left in np.ndindex(masks.shape[:2]):
        masks[top, left, top : top + height, left : left + width] = True
    return masks.reshape(-1, *SHAPE[:2], 1)


FROZEN = uniform(1, *SHAPE, seed=5) < 0.5
CASES = {
    "features": (jrb.L0(2), subsets(SHAPE, 2)),
    "pixels": (jrb.L0(2, pixels=True), subsets((*SHAPE[:2], 1), 2)),
    "frozen": (jrb.L0(2 * ~FROZEN), subsets(SHAPE, 2) & ~FROZEN),
    "patch": (jrb.Patch((2, 1)), windows(2, 1)),
}
each_case = pytest.mark.parametrize(("threat", "masks"), CASES.values(), ids=CASES)


def worst_drops(g, x, masks):
    """For each example, over every allowed set of places and both ends of the box."""
    drops = np.float64(np.maximum(g * x, g * (x - 1)))
    return np.tensordot(drops, np.broadcast_to(masks, (len(masks), *SHAPE)), [[1, 2, 3]] * 2).max(1)


def linear_case(masks, classes=5):
    """A model, its labels, and each example's least lead."""
    rng = np.random.default_rng(1)
    w, b = np.float32(rng.normal(size=(X[0].size, classes))), np.zeros(classes)
    ideal = (w.T[np.arange(len(X)) % classes] > 0).reshape(X.shape)
    x = np.float32(ideal + np.linspace(0.8, 0, len(X)).reshape(-1, 1, 1, 1) * (X - ideal))
    y = labels_of(model := linear(w, b), x)
    gaps = (w.T[y][:, None] - w.T).reshape(len(x), classes, *SHAPE).swapaxes(0, 1)
    leads = np.array([(g * x).sum(axis=(1, 2, 3)) - worst_drops(g, x, masks) for g in gaps])
    least = np.where(np.arange(classes)[:, None] == y, np.inf, leads).min(axis=0)
    assert 0 < (least > 0).sum() < len(x)
    return model, x, y, least


@each_case
def test_projection_is_the_nearest_allowed_point(threat, masks):
    far = X + np.float32(np.random.default_rng(0).normal(size=X.shape))
    found = np.asarray(threat.project(far, X))
    options = np.where(masks[:, None], far.clip(0, 1), X)
    assert (options == found).all(axis=(2, 3, 4)).any(axis=0).all()
    nearest = ((options - far) ** 2).sum(axis=(2, 3, 4)).min(axis=0)
    np.testing.assert_allclose(((found - far) ** 2).sum(axis=(1, 2, 3)), nearest, rtol=1e-5)
    np.testing.assert_array_equal(threat.project(found, X), found)
    assert (threat.norm(found - X) <= threat.radius(X)).all()


@each_case
def test_the_worst_drop_is_exact_also_with_ties_and_zeros(threat, masks):
    g = np.float32(np.random.default_rng(0).integers(-1, 2, X.shape))
    exact = worst_drops(g, X, masks)
    bound = jax.vmap(threat.worst_drop)(g[:, None], X[:, None])
    assert (bound >= exact).all()
    np.testing.assert_allclose(bound, exact, rtol=1e-4)
    reached = (g * (X - threat.extreme(-g, X))).sum(axis=(1, 2, 3))
    np.testing.assert_allclose(reached, exact, rtol=1e-5)


@each_case
def test_on_a_linear_model_attack_and_bounds_meet_the_closed_form(threat, masks):
    model, x, y, least = linear_case(masks)
    found = jrb.run_attack(model, x, y, threat, attacks.SparsePGD(1))
    np.testing.assert_array_equal(found.success, least < 0)
    proof = jrb.certify.bounds(model, x, y, threat, stop_early=False)
    assert (proof.margin <= least).all()
    np.testing.assert_allclose(proof.margin, least, atol=2e-3)


@pytest.mark.slow
@each_case
def test_on_a_linear_model_the_audit_is_exact(threat, masks):
    model, x, y, least = linear_case(masks)
    result = jrb.audit(model, x, y, threat, effort="quick")
    np.testing.assert_array_equal(result.verdicts, np.where(least > 0, "certified", "broken"))
    assert not result.masking_signs


@pytest.mark.slow
def test_sigma_zero_finds_the_fewest_changes_on_a_linear_model():
    w = np.float32(np.random.default_rng(2).normal(size=(40, 1)))
    x = np.float32(0.6 * uniform(32, 40) + 0.4 * (w.T > 0))
    drops = np.sort(np.maximum(w.T * x, w.T * (x - 1)))[:, ::-1].cumsum(axis=1)
    fewest = 1 + (drops <= x @ w).sum(axis=1)
    found = jrb.run_attack(linear(w, [0]), x, np.ones(32), jrb.L0(), attacks.SigmaZero())
    assert fewest.min() > 2
    assert (found.distance >= fewest).all()
    assert (found.distance == fewest).mean() > 0.9


@pytest.mark.slow
def test_no_proof_on_a_relu_network_is_refuted_by_a_sweep_of_each_feature():
    model, x = mlp([6, 12, 3], seed=2), uniform(40, 6)
    y, levels = labels_of(model, x), np.linspace(0, 1, 201, dtype=np.float32)
    points = np.where(np.eye(6, dtype=bool)[:, None, None], levels[:, None, None], x)
    falls = (labels_of(model, points.reshape(-1, 6)).reshape(-1, len(x)) != y).any(axis=0)
    result = jrb.audit(model, x, y, jrb.L0(1), effort="quick")
    np.testing.assert_array_equal(result.broken, falls)
    assert result.certified.sum() > 0.7 * (~falls).sum() > 3


def test_channels_come_from_the_model_or_the_shape_or_are_asked_for():
    first = np.zeros((1, 3, 6, 5), np.float32)
    assert jrb.Patch(2).project(first + 1, first).sum() == 12
    assert jrb.L0(1, pixels=True).project(first + 1, first)[0, :, 0, 0].sum() == 3
    small, plain = np.zeros((1, 2, 3, 3), np.float32), linear(np.ones((18, 1)), [-1.5])
    turned = jrb.Model(plain.apply, plain.params, Card(channels_first=True))
    for model, count in (plain, 3), (turned, 2):
        found = jrb.run_attack(model, small, [0], jrb.L0(1, pixels=True), attacks.FGSM())
        assert found.x_adv.sum() == count
    for shape in (1, 7, 8, 8), (1, 3, 4, 4), (1, 3, 16):
        with pytest.raises(jrb.InputError, match="cannot tell where"):
            jrb.certify.bounds(MODEL, np.zeros(shape), [0], jrb.L0(1, pixels=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jrb.L0(0.1), "whole number"),
        (lambda: jrb.L0(2, None), "finite bounds"),
        (lambda: jrb.Patch((2, 0)), "width must be a whole number"),
        (lambda: jrb.Patch((1, 2, 3)), "is .height, width."),
        (lambda: run(jrb.Patch(4)), "does not fit in images of 4x3"),
        (lambda: run(jrb.L0(1 + FROZEN)), "one eps for each example"),
        (lambda: run(jrb.L0()), "finite eps"),
        (lambda: run(jrb.L0(1, (0.2, 1))), "outside the bounds"),
        (lambda: run(jrb.Patch(2), attacks.SigmaZero()), "Patch does not support SigmaZero"),
        (lambda: run(jrb.L2(1), attacks.SparsePGD()), "L2 does not support SparsePGD"),
        (lambda: run(jrb.L2(1), attacks.SparseRS()), "L2 does not support SparseRS"),
        (lambda: run(jrb.L2(1), attacks.ParameterSearch()), "L2 does not support Param"),
        *(
            (lambda attack=attack: run(jrb.L0(1), attack()), "L0 does not support")
            for attack in (
                *(attacks.APGD, attacks.AutoAttack, attacks.Square, attacks.IterativeSign),
                *(attacks.FMN, attacks.FAB, attacks.LBFGS, attacks.FirstSuccess),
            )
        ),
        (lambda: jrb.model_mimic(MODEL, X, None, jrb.L0(1), X), "does not support Model Mimic"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(jrb.InputError, match=message):
        call()


MODEL = mlp([X[0].size, 3])


def run(threat, attack=None):
    return jrb.run_attack(MODEL, X, None, threat, attack)


@pytest.mark.slow
@pytest.mark.parametrize("threat", [jrb.L0(2), jrb.Patch(2)], ids=["l0", "patch"])
def test_queries_alone_and_8_bit_images(threat):
    x = np.float32(np.rint(X * 255) / 255)
    by_queries = jrb.blackbox.square_attack(MODEL, x, None, threat, 200)
    found = jrb.run_attack(MODEL, x, None, threat, attacks.SparsePGD(5))
    assert by_queries.success.sum() >= found.success.sum() - 2 > 5
    rounded = jrb.round_to_8_bits(MODEL, x, None, threat, found)
    np.testing.assert_array_equal(rounded.success, found.success)
    assert (threat.norm(rounded.x_adv - x) <= threat.eps).all()


@pytest.mark.slow
def test_a_patch_proof_is_not_handed_to_another_shape_or_resumed_as_one(tmp_path):
    model, x, y, _ = linear_case(windows(2, 1))
    *_, least = linear_case(windows(1, 2))
    how = {"effort": "quick", "checkpoint": tmp_path / "progress"}
    _, wide = jrb.audit(model, x, y, [jrb.Patch((2, 1)), jrb.Patch((1, 2))], **how)
    np.testing.assert_array_equal(wide.certified, least > 0)
    with pytest.raises(jrb.InputError, match="different model or threat"):
        jrb.audit(model, x, y, [jrb.Patch((2, 2)), jrb.Patch((1, 2))], resume=True, **how)


def test_all_efforts_together_judge_fewer_points_than_share_alpha():
    model = jrb.smoothed(jrb.nets.FC(SHAPE, 20, hidden=(), rngs=nnx.Rngs(0)), 0.1)
    moves = jrb.transforms.Compose(*[jrb.transforms.Brightness(0.1)] * 9)
    for threat in jrb.L0(1), jrb.Linf(0.1), moves:
        task = Task.checked(model, X, None, threat)
        efforts = "quick", "standard", "thorough"
        runs = sum(one.runs for effort in efforts for one in stages.first_stages(task, effort))
        assert 0 < runs < stages.MOST_CANDIDATES
