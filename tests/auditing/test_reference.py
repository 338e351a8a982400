"""Against a published network whose verdicts a mixed-integer solver has proved."""

import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust import attacks

pytestmark = pytest.mark.slow


def test_pgd_never_breaks_an_image_that_is_proved_robust(reference):
    model, x, y, verdicts = reference
    result = jrb.run_attack(model, x, y, jrb.Linf(0.1), attacks.PGD(50))
    assert np.flatnonzero(result.distance == 0).tolist() == verdicts["misclassified"]
    broken = set(np.flatnonzero(result.success)) - set(verdicts["misclassified"])
    assert broken <= {*verdicts["attackable"], *verdicts["unresolved"]}
    assert len(broken) >= 12  # Cross-entropy PGD is known to miss a few of the 16.


def test_fmn_finds_the_solvers_distance(reference):
    model, x, y, verdicts = reference
    exact = verdicts["exact_linf_distance"]["8"]
    (found,) = jrb.run_attack(model, x[8:9], y[8:9], jrb.Linf(), attacks.FMN()).distance
    assert exact <= found <= 1.03 * exact


def test_audit_agrees_with_the_solver(reference):
    model, x, y, verdicts = reference
    result = jrb.audit(model, x, y, jrb.Linf(0.1))
    assert np.flatnonzero(result.misclassified).tolist() == verdicts["misclassified"]
    assert set(np.flatnonzero(result.broken)) - set(verdicts["unresolved"]) == set(
        verdicts["attackable"]
    )
    assert result.undecided.sum() <= 1
    refuted = verdicts["attackable"] + verdicts["misclassified"]
    assert not jrb.certify.bounds(model, x[refuted], y[refuted], jrb.Linf(0.1)).certified.any()


def test_the_onnx_file_is_the_same_network(shared, reference):
    model, x, *_ = reference
    loaded = jrb.load_model(shared / "reference" / "wong_kolter_mnist.onnx")
    np.testing.assert_allclose(jrb.predict(loaded, x), jrb.predict(model, x), atol=1e-4)
