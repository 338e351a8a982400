"""What the search infers from answers, on functions whose slopes are known."""

import numpy as np
from scipy import fft

from jaxrobust.blackbox.belief import Belief, trust_in_guides
from jaxrobust.blackbox.prior import Prior, unit


def belief_of(prior, steps, logits, guides=()):
    """Linear logits, of which the first is the gain, and linear guides."""
    belief = Belief(prior, len(steps), max(len(guides), 1), logits.shape[1])
    for step, weighted in zip(steps, prior.covariance_times(steps), strict=True):
        guided = [step @ guide for guide in guides] or [0]
        belief.add(step, weighted, [step @ logits[:, 0], *guided], step @ logits)
        belief.solve()
        belief.note_surprise()
    return belief


def test_draws_have_the_priors_covariance():
    prior = Prior(np.zeros((1, 4, 3, 2)), np.random.default_rng(0))
    prior.envelope *= np.linspace(0.5, 1.5, 24, dtype="f4").reshape(4, 3, 2)
    covariance = prior.covariance_times(np.eye(24, dtype="f4"))
    np.testing.assert_allclose(prior.gram(np.eye(24, dtype="f4")), covariance, atol=1e-5)
    np.testing.assert_allclose(np.cov(prior.draw(50_000).T), covariance, atol=0.05)


def test_answers_reveal_the_slope_and_which_guide_to_trust():
    rng = np.random.default_rng(0)
    prior, (slope, wrong) = Prior(np.zeros((1, 20)), rng), np.float32(rng.normal(size=(2, 20)))
    belief = belief_of(prior, prior.draw(80), slope[:, None], [wrong, slope / 2])
    assert unit(prior.covariance_times(belief.unexplained(np.zeros(3)))) @ unit(slope) > 0.98
    np.testing.assert_allclose(trust_in_guides([belief])[0, :2], [0, 2], atol=0.25)


def test_the_prior_learns_that_a_teacher_reads_fine_detail():
    rng = np.random.default_rng(0)
    prior, fine = Prior(np.zeros((1, 16, 16)), rng), np.arange(16)[:, None] >= 10
    beliefs = []
    for _ in range(20):
        waves = fine * rng.normal(size=(5, 16, 16))
        logits = fft.idctn(waves, axes=(1, 2), norm="ortho").reshape(5, -1).T
        beliefs.append(belief_of(prior, unit(prior.draw(30, varied=True)), logits))
    assert prior.spectrum[10:].mean() < prior.spectrum[:6].mean()
    for _ in range(6):
        evidence = np.stack([belief.evidence(rng) for belief in beliefs], axis=1)
        prior.learn(*prior.covariance_times(evidence), rate=2)
        for belief in beliefs:
            belief.reweigh()
    assert prior.spectrum[10:].mean() > 3 * prior.spectrum[:6].mean()
