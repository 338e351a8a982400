"""What every attack must do under each threat that it serves. Add a new one to CASES."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import labels_of, layers, lengths, mlp_params, uniform

import jaxrobust as jrb
from jaxrobust import attacks

pytestmark = pytest.mark.usefixtures("compile_quickly")

ATTACKS = {
    "pgd": attacks.PGD(20, restarts=2),
    "fgsm": attacks.FGSM(),
    "fast-gradient": attacks.FastGradient(),
    "iterative-sign": attacks.IterativeSign(),
    "fmn": attacks.FMN(),
    "lbfgs": attacks.LBFGS(),
    "first-success": attacks.FirstSuccess(),
    "square": attacks.Square(300),
    "apgd": attacks.APGD(20, loss="dlr", targets=2),
    "fab": attacks.FAB(20),
    "autoattack": attacks.AutoAttack(steps=10, queries=50),
}
SPARSE = {
    "pgd": attacks.PGD(20),
    "sparse-pgd": attacks.SparsePGD(10),
    "sparse-rs": attacks.SparseRS(600),
}
BALLS = {"linf": partial(jrb.Linf, 0.2), "l2": partial(jrb.L2, 0.4), "l1": partial(jrb.L1, 0.7)}
THREATS = BALLS | {"l0": partial(jrb.L0, 1), "patch": partial(jrb.Patch, (1, 2))}
CASES = {
    **{(name, norm): attack for name, attack in ATTACKS.items() for norm in BALLS},
    **{(name, kind): attack for name, attack in SPARSE.items() for kind in ("l0", "patch")},
    ("sigma-zero", "l0"): attacks.SigmaZero(40),
    ("sparse", "l0"): attacks.SparseEnsemble(
        SPARSE["sparse-pgd"], attacks.SigmaZero(40), SPARSE["sparse-rs"]
    ),
}
N, D = 16, 6
X = uniform(N, D)
X[0], X[1] = 0, 1


def probe(params, x):
    """One network whose parameters switch each fault on, so that the cases share a compilation."""
    x = x.reshape(len(x), -1)
    # With `smooth` at 0 this is a square root at 0, so the first feature's gradient is NaN.
    root = jnp.sqrt((x[:, :1] + 1) * params["smooth"])
    return layers(params["layers"], x) * params["scale"] + 0 * root


def network(weights=None, scale=1.0, smooth=1.0):
    settings = {"scale": scale, "smooth": smooth}
    return jrb.as_model(probe, {"layers": weights or mlp_params([D, 16, 3], seed=3), **settings})


Y = labels_of(network(), X)


def is_slow(name, kind):
    """Each case takes some seconds to compile, so the quick tests have each attack once or so."""
    return name in ("autoattack", "sparse") or (kind in ("l2", "l1", "patch") and name != "pgd")


@pytest.fixture(
    params=[pytest.param(case, marks=[pytest.mark.slow] * is_slow(*case)) for case in CASES],
    ids="-".join,
    scope="module",
)
def case(request):
    return request.param


@pytest.fixture
def attack(case):
    return CASES[case]


@pytest.fixture
def threat(case):
    return THREATS[case[1]]()


def checked_run(model, x, y, threat, attack, target=None):
    """Run the attack, and verify its result independently."""
    result = jrb.run_attack(model, x, y, threat, attack, target, batch_size=N)
    assert result.x_adv.shape == x.shape
    assert ((result.x_adv >= threat.lower) & (result.x_adv <= threat.upper)).all()
    distance = lengths(threat, np.float64(result.x_adv) - x)
    assert (distance <= threat.eps * (1 + 2e-6)).all()
    predicted = np.array([labels_of(model, row[None])[0] for row in result.x_adv])
    np.testing.assert_array_equal(
        result.success, predicted != y if target is None else predicted == target
    )
    np.testing.assert_allclose(
        result.distance, np.where(result.success, distance, np.inf), rtol=1e-5, atol=1e-7
    )
    return result


def test_rows_stay_aligned_and_wrong_labels_succeed_at_zero(attack, threat):
    y = np.where(np.arange(N) % 4 == 3, (Y + 1) % 3, Y)
    result = checked_run(network(), X, y, threat, attack)
    np.testing.assert_array_equal(result.distance == 0, y != Y)
    assert result.success[y == Y].any()
    assert (result.queries[y == Y] > 0).all()
    all_wrong = checked_run(network(), X, (Y + 1) % 3, threat, attack)
    np.testing.assert_array_equal(all_wrong.x_adv, X)


def test_zero_eps_changes_nothing(attack, threat):
    result = checked_run(network(), X, Y, threat.with_eps(0), attack)
    np.testing.assert_array_equal(result.x_adv, X)
    assert not result.success.any()


def test_eps_per_example(attack, threat):
    eps = np.where(np.arange(N) % 2, threat.eps, 0)
    result = checked_run(network(), X, Y, threat.with_eps(eps), attack)
    whole = checked_run(network(), X, Y, threat, attack)
    np.testing.assert_array_equal(result.success, whole.success & (eps > 0))


def test_constant_model_and_dead_relus(attack, threat):
    (w, b), last = mlp_params([D, 16, 3])
    for model in network(scale=0.0), network([(w, b - 100), last]):
        assert not checked_run(model, X, labels_of(model, X), threat, attack).success.any()


@pytest.mark.parametrize("fault", [{"scale": 1e4}, {"smooth": 0.0}], ids=["confident", "nan"])
def test_bad_gradients_do_not_protect_a_model(attack, threat, fault):
    plain = checked_run(network(), X, Y, threat, attack).success.sum()
    faulty = checked_run(network(**fault), X, Y, threat, attack).success.sum()
    assert faulty >= (plain - 1 if "scale" in fault else 1)


def test_outcome_does_not_depend_on_the_rest_of_the_batch(attack, threat):
    together = checked_run(network(), X, Y, threat, attack)
    for row in together.success.argmax(), together.success.argmin():
        alone = checked_run(network(), X[[row] * N], Y[[row] * N], threat, attack)
        np.testing.assert_array_equal(alone.x_adv[row], together.x_adv[row])


def test_the_model_sees_only_inputs_inside_the_box(attack, case):
    seen = []

    def watched(x):
        jax.debug.callback(lambda x: seen.append(np.array(x)), x)
        return network()(x)

    lower, upper = np.float32([0, 0.2, 0, 0.5, 0, 0]), np.float32([1, 0.6, 0.3, 0.5, 1, 1])
    x = X.clip(lower, upper).reshape(N, 1, 3, 2, 1)
    boxed = THREATS[case[1]]((lower.reshape(3, 2, 1), upper.reshape(3, 2, 1)))
    result = checked_run(jrb.as_model(watched), x, labels_of(network(), x), boxed, attack)
    seen = np.concatenate(seen).reshape(-1, D)
    assert ((seen >= lower) & (seen <= upper)).all()
    assert result.success.any()


def test_targeted_success_is_only_on_the_target(attack, threat, case):
    # Class 1 lies between class 0 and the target.
    w = np.zeros((D, 3), np.float32)
    w[2] = 0, 10, 20
    model = network([(w, np.float32([0, -3, -9]))])
    x, y = np.full((N, D), 0.2, np.float32), np.zeros(N, int)
    eps = np.where(np.arange(N) % 2, 0.7, 0.25)
    boxed = THREATS[case[1]]((0, 0.2 + eps[:, None]))
    threat = boxed if threat.is_sparse else threat.with_eps(eps)
    result = checked_run(model, x, y, threat, attack, target=2)
    np.testing.assert_array_equal(result.success, eps > 0.4)


def test_single_logit_under_jit(attack, threat, case):
    model = jrb.as_model(lambda x: x[:, 1, 0] - 0.5)
    x = np.full((4, 2, 3), 0.5, np.float32)
    reach = 0.2 if threat.is_sparse else threat.eps
    x[:, 1, 0] = 0.5 + reach * np.float32([-1.2, -0.3, 0.3, 1.2])
    y, box = np.array([0, 0, 1, 1]), (x - reach, x + reach) if threat.is_sparse else None
    free = THREATS[case[1]](box)
    result = jax.jit(lambda *a: attack(model, *a, key=jax.random.key(0)))(x, y, free)
    assert result.success.tolist() == [False, True, True, False]


def test_new_weights_eps_and_ragged_batches_compile_nothing(attack, threat, compilations):
    jrb.run_attack(network(), X, Y, threat, attack, batch_size=N)
    other, x, y = network(mlp_params([D, 16, 3], seed=9)), uniform(37, D), np.zeros(37, int)
    with compilations() as seen:
        for eps in 1, np.float32(0.1), 0.3, np.linspace(0, 1, 37):
            jrb.run_attack(other, x, y, threat.with_eps(eps), attack, seed=5, batch_size=N)
    assert seen == []
