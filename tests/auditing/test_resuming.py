"""An audit that is killed, or runs out of time, keeps its work and says so."""

import shutil
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from audited import MISLED, MODEL, THREAT, X, Y
from toys import STORED, linear, mlp

import jaxrobust as jrb
from jaxrobust.auditing import identity, pipeline, progress, proving
from jaxrobust.auditing.ledger import Ledger
from jaxrobust.runtime import timing

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compile_quickly")]


def assert_same(found, expected):
    for name in "verdicts", "stage", "x_adv", "margin", "without_gradients", "zero_gradient":
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name)
    assert (found.notes, found.cut_short) == (expected.notes, expected.cut_short)


@pytest.mark.parametrize(
    "job",
    [(MODEL, X, Y, [THREAT, jrb.Linf(0.1)]), (*MISLED[:3], [MISLED[3]])],
    ids=["two", "misled"],
)
def test_killed_again_and_again_it_ends_as_an_unbroken_run(job, findings, tmp_path, monkeypatch):
    def pieces():
        return [found.rows.tolist() for found in findings if found.done > 0 and len(found.rows)]

    expected, unbroken_pieces, record, kills = jrb.audit(*job), pieces(), Ledger.record, []
    findings.clear()

    def record_or_die(ledger, found):
        if len(pieces()) >= 5 * (len(kills) + 1):
            kills.append(found)
            raise KeyboardInterrupt
        record(ledger, found)

    monkeypatch.setattr(Ledger, "record", record_or_die)
    while True:
        try:
            resumed = jrb.audit(*job, checkpoint=tmp_path / "state", resume=True)
            break
        except KeyboardInterrupt:
            pass
    assert len(kills) >= 3
    assert sum(map(len, pieces())) == sum(map(len, unbroken_pieces))
    for pair in zip(resumed, expected, strict=True):
        assert_same(*pair)


def test_progress_is_saved_while_one_batch_is_under_way(tmp_path, monkeypatch):
    path = tmp_path / "state"

    def stuck(*_):
        for _ in range(3000):
            if (safetensors.numpy.load_file(path)["x_adv"] != X).any():
                raise KeyboardInterrupt
            time.sleep(0.01)
        pytest.fail("the examples were not saved")

    monkeypatch.setattr(proving.Proving, "work", stuck)
    monkeypatch.setattr(progress, "_SAVE_EVERY_SECONDS", 0.05)
    with pytest.raises(KeyboardInterrupt):
        jrb.audit(MODEL, X, Y, THREAT, checkpoint=path)


def test_with_no_time_it_says_so_and_resumes(plain, tmp_path):
    result = jrb.audit(MODEL, X, Y, THREAT, seconds=0, checkpoint=tmp_path / "state")
    assert (result.bracket, result.cut_short) == ((0, 37 / 40), ("search", "bounds"))
    assert "Cut short by the time limit: search, bounds." in str(result)
    report = jrb.report.audit_report(MODEL, X, result, seconds=0)
    assert "The time limit cut this audit short" in report.html
    assert "left out of this report: the bracket against eps" in report.text
    assert_same(jrb.audit(MODEL, X, Y, THREAT, checkpoint=tmp_path / "state", resume=True), plain)


def test_a_call_that_never_ends_is_left_behind_and_changes_nothing(plain, monkeypatch):
    work, returned, clock = proving.Proving.work, threading.Event(), [0.0]

    def stuck(*arguments):
        found = next(work(*arguments))
        clock[0] = 1000.0
        assert returned.wait(60)
        yield found

    monkeypatch.setattr(proving.Proving, "work", stuck)
    monkeypatch.setattr(timing, "monotonic", lambda: clock[0])
    result = jrb.audit(MODEL, X, Y, THREAT, seconds=100)
    returned.set()
    while timing.is_under_way():
        time.sleep(0.01)
    assert (result.bracket, result.cut_short) == ((0, plain.bracket[1]), ("bounds",))
    assert not (result.margin > 0).any()


def test_too_little_time_to_classify_the_examples_is_an_error(monkeypatch):
    monkeypatch.setattr(pipeline, "_SECONDS_TO_START", 0)
    with pytest.raises(jrb.InputError, match="0 seconds are too few to check the model"):
        jrb.audit(MODEL, X, Y, THREAT, seconds=0)


def test_a_quick_audit_without_proofs_can_be_taken_further(plain, tmp_path):
    files = {"checkpoint": tmp_path / "state", "resume": True}
    quick = jrb.audit(MODEL, X, Y, THREAT, effort="quick", prove=False, **files)
    further = jrb.audit(MODEL, X, Y, THREAT, **files)
    np.testing.assert_array_equal(further.x_adv[quick.broken], quick.x_adv[quick.broken])
    np.testing.assert_array_equal(further.verdicts, plain.verdicts)
    with pytest.raises(jrb.InputError, match="repeat its effort, standard"):
        jrb.audit(MODEL, X, Y, THREAT, effort="quick", **files)


def test_a_finished_audit_resumes_with_no_more_work(plain, findings, tmp_path):
    files = {"checkpoint": tmp_path / "state", "resume": True}
    jrb.audit(MODEL, X, Y, THREAT, **files)
    findings.clear()
    assert_same(jrb.audit(MODEL, X, Y, THREAT, **files), plain)
    assert not findings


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


def test_a_version_3_audit_keeps_its_examples_and_its_sign_of_masking(tmp_path):
    """Never regenerate the stored file."""
    path = shutil.copy(STORED / "audit-version3.safetensors", tmp_path)
    stored = safetensors.numpy.load_file(path)
    for _ in "from version 3", "from what that wrote":
        result = jrb.audit(*MISLED, checkpoint=path, resume=True)
        np.testing.assert_array_equal(result.x_adv, stored["x_adv"])
        assert "uses no gradients, broke 8" in str(result)


def test_a_verdict_does_not_follow_from_the_name_of_its_stage(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(proving.Proving, "name", "Square")
    for resume in False, True:
        renamed = jrb.audit(MODEL, X, Y, THREAT, checkpoint=tmp_path / "state", resume=resume)
        np.testing.assert_array_equal(renamed.verdicts, plain.verdicts)
        np.testing.assert_array_equal(renamed.stage == "Square", plain.stage == "bounds")
        assert not renamed.masking_signs
