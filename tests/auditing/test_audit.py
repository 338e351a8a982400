import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from scipy import stats
from toys import STORED, labels_of, lengths, linear, mlp, uniform

import jaxrobust as jrb
from jaxrobust.auditing import identity, pipeline, progress
from jaxrobust.runtime.tasks import Task

pytestmark = pytest.mark.usefixtures("compile_quickly")

MODEL, X, THREAT = mlp([6, 16, 16, 16, 4], seed=5), uniform(40, 6), jrb.Linf(0.15)
Y = np.where(np.arange(40) < 3, (labels_of(MODEL, X) + 1) % 4, labels_of(MODEL, X))


@pytest.fixture(scope="module")
def plain():
    return jrb.audit(MODEL, X, Y, THREAT)


def test_verdicts_cover_the_data_and_broken_ones_come_with_examples(plain):
    masks = np.array([plain.misclassified, plain.broken, plain.certified, plain.undecided])
    assert (masks.sum(axis=0) == 1).all()
    assert masks.any(axis=1).all()
    np.testing.assert_array_equal(labels_of(MODEL, plain.x_adv) != Y, masks[:2].any(axis=0))
    assert (lengths(THREAT, plain.x_adv - X) <= THREAT.eps).all()
    np.testing.assert_array_equal(plain.margin > 0, plain.certified)
    assert not plain.masking_signs
    lower, upper = masks[2].sum(), masks[2:].sum()
    assert plain.bracket == (lower / 40, upper / 40)
    ends = [stats.binomtest(k, 40).proportion_ci()[i] for i, k in enumerate((lower, upper))]
    np.testing.assert_allclose(plain.population_bracket(), ends)


def test_scaled_logits_earn_nothing(plain):
    *hidden, w, b = MODEL.params
    scaled = jrb.audit(jrb.Model(MODEL.apply, [*hidden, 1000 * w, 1000 * b]), X, Y, THREAT)
    np.testing.assert_array_equal(scaled.verdicts, plain.verdicts)


def test_rounding_the_input_earns_nothing(digit_net, digits):
    model, (x, y) = jrb.as_model(digit_net), (part[:32] for part in digits)
    rounded = jrb.as_model(lambda x: model(jnp.round(x * 255) / 255))
    threat = jrb.Linf(15 / 255)
    result, honest = jrb.audit(rounded, x, y, threat), jrb.run_attack(model, x, y, threat)
    assert result.bracket[0] == 0
    assert result.bracket[1] <= honest.robust_accuracy < 0.6
    assert "gradient is zero" in str(result)
    assert "'round'" in str(result)


def test_a_black_box_attack_that_wins_is_reported():
    @jax.custom_jvp
    def misleading(x):
        return jnp.tanh(x[:, 1:].mean(axis=1) - 0.58)

    misleading.defjvp(lambda x, t: (misleading(*x), -t[0][:, 1:].mean(axis=1)))
    result = jrb.audit(misleading, np.full((8, 30), 0.5), np.zeros(8, int), jrb.Linf(0.1))
    assert result.stage.tolist() == ["Square"] * 8
    assert "uses no gradients, broke 8" in str(result)


def test_hopeless_bounds_are_given_up_early():
    # Two copies of a network cancel, which is far beyond linear bounds.
    inner = mlp([6, 16, 16, 1])
    result = jrb.audit(lambda x: (inner(x) - inner(x + 0))[:, 1] + 1e-3, X, [1] * 40, jrb.Linf(0.5))
    assert result.undecided.all()
    assert np.isfinite(result.margin).sum() == 8
    assert "rest were not tried" in str(result)


@pytest.mark.parametrize("calls", [0, 1, 4])
def test_resumes_without_repeating_work(plain, tmp_path, monkeypatch, calls):
    attack, done = Task.attack_survivors, []

    def counted(task, stage, *rest):
        for batch in attack(task, stage, *rest):
            if len(done) == calls:
                done.append(None)
                raise KeyboardInterrupt
            done.append((stage.name, batch.run, batch.rows[0]))
            yield batch

    monkeypatch.setattr(Task, "attack_survivors", counted)
    with pytest.raises(KeyboardInterrupt):
        jrb.audit(MODEL, X, Y, THREAT, checkpoint=tmp_path / "state")
    resumed = jrb.audit(MODEL, X, Y, THREAT, checkpoint=tmp_path / "state", resume=True)
    assert len(done) == len(set(done))
    for name in "stage", "x_adv", "margin":
        np.testing.assert_array_equal(getattr(resumed, name), getattr(plain, name))


def test_progress_is_saved_while_one_batch_is_under_way(tmp_path, monkeypatch):
    attack, path = Task.attack_survivors, tmp_path / "state"

    def stuck(task, stage, *rest):
        if stage.name == "PGD":
            return attack(task, stage, *rest)
        for _ in range(3000):
            if (safetensors.numpy.load_file(path)["margin"] > 0).any():
                raise KeyboardInterrupt
            time.sleep(0.01)
        pytest.fail("the certificates were not saved")

    monkeypatch.setattr(Task, "attack_survivors", stuck)
    monkeypatch.setattr(progress, "_SAVE_EVERY_SECONDS", 0.05)
    with pytest.raises(KeyboardInterrupt):
        jrb.audit(MODEL, X, Y, THREAT, checkpoint=path)


@pytest.mark.parametrize("same_software", [True, False])
def test_a_model_that_agrees_only_on_the_data_is_another_computation(
    tmp_path, monkeypatch, same_software
):
    net, x = linear([[1], [1]], [-1.9]), np.ones((2, 2))
    run = {"x": x, "y": [1, 1], "threat": jrb.Linf(0.1), "checkpoint": tmp_path / "state"}
    assert jrb.audit(lambda x: net(jnp.clip(10 * x - 4.5, 0, 1)), **run).certified.all()
    others = [lambda x: net(x)]
    if same_software:
        # This one differs only where no probe looks.
        others += [lambda x: net(jnp.clip(10 * x - 4.5, 0, 1) - 1e6 * jax.nn.relu(0.90001 - x))]
    else:
        monkeypatch.setattr(identity, "software", lambda: "a later release")
    for other in others:
        with pytest.raises(jrb.InputError, match="different model"):
            jrb.audit(other, **run, resume=True)


def test_the_same_bytes_of_another_type_are_other_weights(tmp_path):
    def net(w, x):
        return 0.1 - jax.nn.relu(x - 0.59999) @ w

    run = {"x": [[0.5]], "y": [1], "threat": jrb.Linf(0.1), "checkpoint": tmp_path / "state"}
    jrb.audit(jrb.as_model(net, np.int16([-1])), **run)
    with pytest.raises(jrb.InputError, match="different model"):
        jrb.audit(jrb.as_model(net, np.uint16([65535])), **run, resume=True)


def test_a_version_1_audit_keeps_its_examples_and_is_proved_again(tmp_path):
    """The stored file certifies the first row, wrongly. Never regenerate it."""
    path = shutil.copy(STORED / "audit-version1/false-certificate.safetensors", tmp_path)
    stored, weights = safetensors.numpy.load_file(path), np.int8([[1], [-1]])
    x = np.float32([[0.5, 0.5], [0.1, 0.9], [0.9, 0.1], [0.52, 0.5], [0.9, 0.7]])
    run = {
        "x": x,
        "y": [1, 1, 1, 1, 0],
        "threat": jrb.Linf(0.1),
        "checkpoint": path,
        "resume": True,
    }
    with pytest.raises(jrb.InputError, match="different model"):
        jrb.audit(jrb.as_model(lambda w, x: 0.5 - jax.nn.relu(x @ w), weights), **run)
    result = jrb.audit(jrb.as_model(lambda w, x: 0.05 - jax.nn.relu(x @ w), weights), **run)
    assert stored["margin"][0] > 0
    assert result.verdicts.tolist() == ["broken", "certified", "misclassified", "broken", "broken"]
    np.testing.assert_array_equal(result.x_adv[1:], stored["x_adv"][1:])


def test_another_audit_is_neither_resumed_nor_overwritten(tmp_path):
    run = {"model": MODEL, "x": X, "y": Y, "threat": THREAT, "checkpoint": tmp_path / "state"}
    jrb.audit(**run)
    for change, cause in [
        ({"resume": False}, "already exists"),
        ({"threat": jrb.Linf(0.2)}, "different threat"),
        ({"threat": jrb.L2(THREAT.eps)}, "different threat"),
        ({"threat": jrb.Linf(THREAT.eps, (0, 2))}, "different threat"),
        ({"x": X[::-1]}, "different data"),
        ({"model": mlp([6, 16, 16, 16, 4])}, "different weights"),
    ]:
        with pytest.raises(jrb.InputError, match=cause):
            jrb.audit(**{**run, "resume": True, **change})


def test_a_version_2_audit_keeps_its_examples_and_is_proved_again(tmp_path):
    """Never regenerate the stored file. Its example is moved here, to show that it is read."""
    with safetensors.safe_open(STORED / "audit-version2.safetensors", "numpy") as file:
        arrays, header = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    arrays["x_adv"][1], arrays["margin"][2:] = 0.46875, 99
    safetensors.numpy.save_file(arrays, tmp_path / "state", header)
    x, files = [[0.2], [0.55], [0.8], [0.9]], {"checkpoint": tmp_path / "state", "resume": True}
    for _ in "from version 2", "from what that wrote":
        result = jrb.audit(lambda x: x[:, 0] - 0.5, x, [1] * 4, jrb.Linf(0.1), **files)
        assert result.verdicts.tolist() == ["misclassified", "broken", "certified", "certified"]
        assert result.x_adv[1] == 0.46875
        np.testing.assert_allclose(result.margin[2:], [0.2, 0.3], atol=1e-4)


def test_a_verdict_does_not_follow_from_the_name_of_its_stage(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_BOUNDS", "verifier")
    monkeypatch.setattr(pipeline, "_CHEAP", pipeline._CHEAP._replace(name="bounds"))
    for resume in False, True:
        renamed = jrb.audit(MODEL, X, Y, THREAT, checkpoint=tmp_path / "state", resume=resume)
        assert renamed.bracket == plain.bracket
        np.testing.assert_array_equal(renamed.verdicts, plain.verdicts)
        np.testing.assert_array_equal(renamed.stage == "verifier", plain.certified)
        assert renamed.broken[renamed.stage == "bounds"].all()
