"""A model that draws noise: an average for searches, and a test on fresh draws for verdicts."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.core.rows import example_keys, flat_rows, fold_keys
from jaxrobust.models import NO_CLASS, Model, top_class
from jaxrobust.models.noise import Noise, noise_of, with_noise
from jaxrobust.models.searchable import Searchable, searchable

# Searches fold small numbers into an example's key, so these streams meet none of theirs.
_FOR_VALUES, _FOR_GRADIENTS, _FOR_VERDICTS, _FOR_PREDICTIONS = range(2**31 - 4, 2**31)
_BLOCK, MOST_DRAWS, PREDICTING_DRAWS = 32, 4096, 256
# The test's evidence is the mean likelihood ratio of these multiples of the odds that it rejects.
_ODDS = np.array([1.15, 1.35, 1.8, 4, 50])
# It gives up on an example once it has this much evidence the other way.
_GIVING_UP = math.log(100)


def for_search(model: Model, keys: Array) -> Model:
    """What an attack sees: `searchable`, and if the model draws noise, averaged over draws."""
    model = searchable(model)
    return model if noise_of(model) is None else Searchable(_averaged, (model, keys))


@jax.custom_vjp
def _averaged(params: tuple[Model, Array], x: Array) -> Array:
    """Values share their draws, so they compare. Gradients have new ones, so none is overfitted."""
    model, keys = params
    return _mean_logits(model, fold_keys(keys, _FOR_VALUES), x)


def _pull_back(kept: tuple[tuple[Model, Array], Array], cotangent: Array) -> tuple[None, Array]:
    (model, keys), x = kept
    # A hash of the point stands in for the step's number, which the model is not told.
    bits = lax.bitcast_convert_type(flat_rows(x), jnp.uint32)
    weights = np.random.default_rng(0).integers(2**32, size=bits.shape[1], dtype=np.uint32) | 1
    hashes = ((bits ^ (bits >> 16)) * weights).sum(axis=1, dtype=jnp.uint32)
    keys = jax.vmap(jax.random.fold_in)(fold_keys(keys, _FOR_GRADIENTS), hashes)
    return None, jax.vjp(lambda point: _mean_logits(model, keys, point), x)[1](cotangent)[0]


_averaged.defvjp(lambda params, x: (_averaged(params, x), (params, x)), _pull_back)


def _mean_logits(model: Model, keys: Array, x: Array) -> Array:
    """Weighted, so that a few loud draws cannot outvote the rest. NaN if too many are."""
    draws, risk = _noise(model).draws, _noise(model).risk
    keys = jax.vmap(example_keys, (0, None))(keys, jnp.arange(draws))
    logits = with_noise(model, keys=lax.collapse(keys, 0, 2))(jnp.repeat(x, draws, axis=0))
    logits = logits.reshape(len(x), draws, -1)
    is_finite = jnp.isfinite(logits).all(axis=2, keepdims=True)
    logits = jnp.where(is_finite, logits, 0)
    spreads = lax.stop_gradient(jnp.ptp(logits, axis=2, keepdims=True))
    usual = jnp.median(spreads, axis=1, keepdims=True) + 1e-6 * spreads.max(axis=1, keepdims=True)
    weights = is_finite * jnp.where(usual > 0, usual / (spreads + usual), 1)
    mean = (weights * logits).sum(axis=1) / jnp.maximum(weights.sum(axis=1), 1e-30)
    return jnp.where(is_finite.mean(axis=1) < 1 - risk, jnp.nan, mean)


def vote_shares(model: Model, x: Array) -> Array:
    """Each class's share of some draws; NaN if more of them have no class than any one class."""
    key = jax.random.fold_in(jax.random.key(0), _FOR_PREDICTIONS)

    def shares(one: Array) -> Array:
        firsts = jnp.arange(0, PREDICTING_DRAWS, _BLOCK)
        votes = lax.map(lambda first: _votes(model, key, first, one), firsts).sum(axis=0)
        return jnp.where(votes[-1] > votes[:-1].max(), jnp.nan, votes[:-1] / PREDICTING_DRAWS)

    return lax.map(shares, x)


class _Count(NamedTuple):
    drawn: Array
    votes: Array
    holds: Array
    is_over: Array


def goal_holds(model: Model, y: Array, target: Array | None, keys: Array, x: Array) -> Array:
    """Whether fresh draws show that the attacker's goal is met at each point.

    For a point that does not depend on those draws, it is wrongly true with probability at most
    alpha / tests, whenever it stops (Ville's inequality). Each example stops on its own.
    """
    noise = _noise(model)
    needed = math.log(noise.tests / noise.alpha)

    def decide(row: tuple[Array, Array | None, Array, Array]) -> Array:
        label, aim, key, one = row

        def draw_more(count: _Count) -> _Count:
            votes = count.votes + _votes(model, key, count.drawn, one)
            (met, missed), drawn = _contest(noise, votes, label, aim), count.drawn + _BLOCK
            # Under a vote, any of the outcomes may be the one that seems to win by luck.
            spare = math.log(len(votes)) if noise.by_vote else 0
            holds = _evidence(met, missed, noise.risk) >= needed + spare
            is_lost = _evidence(missed, met, 1 - noise.risk) >= _GIVING_UP
            return _Count(drawn, votes, holds, holds | is_lost | (drawn >= MOST_DRAWS))

        none = jnp.zeros_like(jax.eval_shape(_votes, model, key, 0, one))
        start = _Count(jnp.int32(0), none, jnp.bool_(False), jnp.bool_(False))
        return lax.while_loop(lambda count: ~count.is_over, draw_more, start).holds

    return lax.map(decide, (y, target, fold_keys(keys, _FOR_VERDICTS), x))


def _votes(model: Model, key: Array, first: Any, one: Array) -> Array:
    """Of one block of draws, for each class, and last for none."""
    keys = example_keys(key, first + jnp.arange(_BLOCK))
    with jax.default_matmul_precision("highest"):
        logits = with_noise(model, keys=keys)(jnp.broadcast_to(one, (_BLOCK, *one.shape)))
    outcomes = jnp.array([*range(logits.shape[1]), NO_CLASS])
    return (top_class(logits)[:, None] == outcomes).sum(axis=0, dtype=jnp.int32)


def _contest(noise: Noise, votes: Array, y: Array, target: Array | None) -> tuple[Array, Array]:
    """The draws that speak for the attacker, and those that speak against."""
    outcomes = jnp.arange(len(votes))
    wanted = outcomes != y if target is None else (outcomes == target) | (outcomes == outcomes[-1])
    combine = jnp.max if noise.by_vote else jnp.sum
    return combine(votes * wanted), combine(votes * ~wanted)


def _evidence(wins: Array, losses: Array, share: float) -> Array:
    """The log of the evidence that the chance of a win is above `share`."""
    scale = np.log1p(share * (_ODDS - 1))
    ratios = wins * np.float32(np.log(_ODDS) - scale) - losses * np.float32(scale)
    return jax.nn.logsumexp(ratios) - math.log(len(_ODDS))


def _noise(model: Model) -> Noise:
    noise = noise_of(model)
    assert noise is not None
    return noise
