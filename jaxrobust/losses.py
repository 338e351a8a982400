"""Losses as pure functions of logits (N, K), with one value per example."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from jaxrobust.core.shapes import Labels, Logits, PerExample, Scalar, Targets

Loss = Callable[[Logits, Labels], PerExample]
"""What attacks take as `loss`: from logits and labels to a value for each example."""


def split_logits(logits: Logits, labels: Labels) -> tuple[PerExample, Logits]:
    """The label's logit, and all logits with the label's set to minus infinity."""
    chex.assert_rank(logits, 2)
    chex.assert_shape(labels, logits.shape[:1])
    is_label = labels[:, None] == jnp.arange(logits.shape[1])
    return jnp.sum(jnp.where(is_label, logits, 0.0), axis=1), jnp.where(is_label, -jnp.inf, logits)


def log_odds(logits: Logits, labels: Labels) -> PerExample:
    """The default loss of attacks: `log((1 - p) / p)`, for the label's probability p.

    Cross-entropy is the softplus of this, so the two have the same maximisers and gradient
    directions. Unlike cross-entropy's, this gradient does not vanish on confident examples.

    Examples:
        >>> import jax.numpy as jnp, jaxrobust as jrb
        >>> print(jrb.losses.log_odds(jnp.array([[200.0, 0.0]]), jnp.array([0])))
        [-200.]
    """
    own, others = split_logits(logits, labels)
    return jax.nn.logsumexp(others, axis=1) - own


def cross_entropy(logits: Logits, labels: Targets) -> PerExample:
    """`-log p`, for the label's probability p. For soft labels, its mean under them."""
    if jnp.ndim(labels) == 2:
        chex.assert_equal_shape([logits, labels])
        return -jnp.sum(labels * jnp.where(labels > 0, jax.nn.log_softmax(logits), 0.0), axis=1)
    return jax.nn.softplus(log_odds(logits, labels))


def margin(logits: Logits, labels: Labels) -> PerExample:
    """The best other logit minus the label's (Carlini and Wagner); positive when wrong."""
    own, others = split_logits(logits, labels)
    return jnp.max(others, axis=1) - own


def kl_divergence(reference_logits: Logits, logits: Logits) -> PerExample:
    """`KL(softmax(reference_logits) || softmax(logits))`. Reference entries may be -inf."""
    chex.assert_equal_shape([reference_logits, logits])
    log_p, log_q = jax.nn.log_softmax(reference_logits), jax.nn.log_softmax(logits)
    p = jnp.exp(log_p)
    return jnp.sum(p * jnp.where(p > 0, log_p - log_q, 0.0), axis=1)


def distillation(
    logits: Logits,
    teacher_logits: Logits,
    labels: Labels,
    label_weight: Scalar | float = 0.5,
    temperature: Scalar | float = 4.0,
) -> PerExample:
    """`a CE(student, labels) + (1 - a) tau^2 KL(teacher || student)`, both softened by tau.

    Hinton et al., arXiv:1503.02531.

    Args:
        logits: The student's.
        teacher_logits: These may be -inf where a probability is zero.
        labels: For the cross-entropy.
        label_weight: a.
        temperature: tau.

    Returns:
        The loss of each example.
    """
    soft = kl_divergence(teacher_logits / temperature, logits / temperature) * temperature**2
    return label_weight * cross_entropy(logits, labels) + (1 - label_weight) * soft


def dlr(logits: Logits, labels: Labels) -> PerExample:
    """The margin over the gap from the first logit to the third (arXiv:2003.01690).

    It does not change with the logits' scale. With two classes it is the plain margin.
    """
    if logits.shape[1] < 3:
        return margin(logits, labels)
    top = jax.lax.top_k(logits, 3)[0]
    return margin(logits, labels) / (top[:, 0] - top[:, 2] + 1e-12)


def targeted_dlr(logits: Logits, labels: Labels, rivals: Labels) -> PerExample:
    """The rival's lead over the label, scaled likewise; unscaled with fewer than four classes."""
    lead = split_logits(logits, rivals)[0] - split_logits(logits, labels)[0]
    if logits.shape[1] < 4:
        return lead
    top = jax.lax.top_k(logits, 4)[0]
    return lead / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)
