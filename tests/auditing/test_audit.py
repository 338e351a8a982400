import io
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from audited import MODEL, THREAT, X, Y
from scipy import stats
from toys import labels_of, lengths, mlp

import jaxrobust as jrb
from jaxrobust.auditing import display, methods, pipeline, proving

pytestmark = pytest.mark.usefixtures("compile_quickly")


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


def cancelling(x):
    """Two copies of a network cancel, which is far beyond linear bounds."""
    inner = mlp([6, 16, 16, 1])
    return (inner(x) - inner(x + 0))[:, 1] + 1e-3


def test_hopeless_bounds_are_never_compiled(monkeypatch):
    monkeypatch.setattr(proving, "Prover", None)
    result = jrb.audit(cancelling, X, [1] * 40, jrb.Linf(0.5))
    assert result.undecided.all()
    assert "far too loose" in str(result)


@pytest.mark.slow
def test_bounds_that_fail_on_the_safest_examples_are_given_up(monkeypatch):
    monkeypatch.setattr(proving, "_HOPELESS_LOOSENESS", np.inf)
    result = jrb.audit(cancelling, X, [1] * 40, jrb.Linf(0.5))
    assert np.isfinite(result.margin).sum() == 8
    assert "rest were not tried" in str(result)


def test_without_proofs_the_upper_end_is_the_same(plain):
    result = jrb.audit(MODEL, X, Y, THREAT, prove=False)
    assert result.bracket == (0, plain.bracket[1])
    np.testing.assert_array_equal(result.x_adv, plain.x_adv)


def test_the_upper_end_is_told_before_any_proof(plain):
    told = []
    jrb.audit(MODEL, X, Y, THREAT, on_upper_end=told.append)
    assert [so_far.bracket for so_far in told] == [(0, plain.bracket[1])]
    assert told[0].upper_end().startswith(f"At most {plain.bracket[1]:.2%} of these 40")


def test_one_display_shows_the_bracket_and_the_time_left(plain, monkeypatch):
    advance = display.Display.advance
    monkeypatch.setattr(display.Display, "advance", lambda d, done: (advance(d, done), d.draw()))
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    jrb.audit(MODEL, X, Y, THREAT, progress=True)
    lower, upper = (f"{end:.2%}" for end in plain.bracket)
    parts = "0.00% to 92.50%; search", f"At most {upper}", f"{lower} to {upper}; bounds, about"
    places = [shown.getvalue().index(part) for part in parts]
    assert places == sorted(places)


@pytest.mark.slow
def test_thorough_makes_all_of_autoattacks_runs_on_what_is_left(plain, monkeypatch):
    work, made = methods.Runs.work, {}

    def watched(runs, rows, budget):
        yield from work(runs, rows, budget)
        made[runs.stage] = runs.memory["runs"][rows].min()

    monkeypatch.setattr(methods.Runs, "work", watched)
    result = jrb.audit(MODEL, X, Y, THREAT, effort="thorough")
    assert result.undecided.any()
    assert result.broken[plain.broken].all()
    for stage in jrb.attacks.AutoAttack().stages(THREAT, 4, targeted=False):
        assert made[stage] == stage.runs


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"effort": "hard"}, "effort must be one of 'quick', 'standard', 'thorough'"),
        ({"prove": "no"}, "prove must be one of"),
        ({"seconds": -1}, "seconds must be a finite number"),
        ({"threat": []}, "number of threats"),
        ({"threat": [0.1, 0.2]}, "expected a threat"),
        ({"checkpoint": ""}, "is a folder"),
    ],
)
def test_bad_settings_are_named(options, cause):
    with pytest.raises(jrb.InputError, match=cause):
        jrb.audit(MODEL, X, Y, **{"threat": THREAT} | options)


@pytest.mark.slow
class TestSeveralEps:
    def test_each_is_as_if_alone_and_no_example_is_decided_twice(self, plain, findings):
        large, middle, small = jrb.audit(
            MODEL, X, Y, [THREAT.with_eps(e) for e in (0.3, 0.15, 0.05)]
        )
        np.testing.assert_array_equal(middle.verdicts, plain.verdicts)
        assert 0 < small.broken.sum() < middle.broken.sum() < large.broken.sum()
        for inner, outer in (small, middle), (middle, large):
            np.testing.assert_array_equal(outer.x_adv[inner.broken], inner.x_adv[inner.broken])
            np.testing.assert_array_equal(
                inner.margin[outer.certified], outer.margin[outer.certified]
            )
        found = [f.rows[f.broken] for f in findings if f.broken is not None and f.done > 0]
        assert sorted(np.concatenate(found)) == np.flatnonzero(large.broken).tolist()

    @pytest.mark.parametrize(
        "threats",
        [
            [jrb.L2(0.11), jrb.Linf(0.1)],
            [jrb.Linf(0.2, (0.49, 1)), jrb.Linf(0.1)],
            [jrb.Linf([[0.5, 0.01, 0.01, 0.01]], (0, 1)), jrb.Linf(0.1)],
        ],
    )
    def test_a_proof_is_not_handed_to_a_threat_that_it_does_not_cover(self, threats):
        results = jrb.audit(_sum_of_three, np.full((1, 4), 0.5), [1], threats)
        assert [result.verdicts[0] for result in results] == ["certified", "broken"]

    def test_nor_to_one_that_has_clipped_the_input(self):
        x, threats = [[0.5, -9e-4, 0.8, 0.7505]], [jrb.Linf(0.1, (end, 1000)) for end in (0, -1)]
        ledgers = pipeline._ledgers(_sum_of_three, x, [1], threats, 0, None)
        ledgers[1].record(methods.Finding(np.arange(1), "bounds", margin=np.float32([1])))
        assert ledgers[1].verdicts[0] == "certified"
        assert not len(ledgers[0].proofs_from(ledgers[1]).rows)


def _sum_of_three(x):
    return x[:, 1:].sum(axis=1) - 1.25
