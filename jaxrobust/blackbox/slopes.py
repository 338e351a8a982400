"""One student for all targets, which learns how the answers change round each of them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxrobust.blackbox.architectures import SmoothStudent, finite_overall
from jaxrobust.blackbox.ledger import Ledger
from jaxrobust.blackbox.student import LEARNING_RATE, Start, Student, at_rate
from jaxrobust.training import Objective, Recipe, TrainState, train_step
from jaxrobust.training.objectives import training_logits

# A batch has rows whose logits are matched, and then clusters of queries about one target each.
_SINGLES, _CLUSTERS, _CLUSTER_SIZE = 24, 12, 4
# Strong decay clears the default student of all that the answers do not support. A user's student
# may be pretrained, so it gets none, and the usual rate.
_OWN_RATE, _OWN_DECAY = 6e-3, 1.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SlopeMatching:
    """Adds to an objective the squared error of the differences within each cluster."""

    objective: Objective
    weight: Array | float

    def __call__(self, net: nnx.Module, x: Array, y: Array, key: Array, strength: Array) -> Array:
        values: Any = self.objective(net, x[:_SINGLES], y[:_SINGLES], key, strength)
        errors = training_logits(net, x[_SINGLES:]) - y[_SINGLES:]
        return values.mean() + self.weight * _variation(
            errors.reshape(_CLUSTERS, _CLUSTER_SIZE, -1)
        )


class SharedStudent(Student):
    def __init__(self, ledger: Ledger, start: Start, objective: Objective, each: int) -> None:
        """There is room for `each` answers about every target."""
        x, logits = start.data()
        is_own, seed = start.net is None, ledger.terms.seed
        net = SmoothStudent(x, logits, nnx.Rngs(seed)) if start.net is None else start.net
        super().__init__(net, x, logits, len(ledger.x) * each)
        self.rate, self.decay = (_OWN_RATE, _OWN_DECAY) if is_own else (LEARNING_RATE, 0.0)
        self.ledger, self.objective = ledger, Recipe(objective).objective
        self.random = np.random.default_rng(seed)
        # The target that each row is about. A hold-out input is alone in its cluster.
        self.owners = np.zeros(len(self.x), int)
        self.owners[: len(x)] = np.arange(len(x)) - len(start.holdout.x)

    def add_answers(self, rows: np.ndarray, x: np.ndarray, logits: np.ndarray) -> None:
        self.owners[self.add(x, logits)] = rows

    def learn(self, steps: int) -> None:
        """Slopes get as much weight as values, however small the threat makes them."""
        logits, (singles, clusters) = finite_overall(self.logits[: self.size]), self._draw(steps)
        variation = float(_variation(logits[clusters[:_CLUSTERS].reshape(-1, _CLUSTER_SIZE)]))
        weight = logits[: self.kept].var(axis=1).mean() / variation if variation else 0.0
        recipe, state = Recipe(SlopeMatching(self.objective, jnp.float32(weight))), self.state
        key = self.ledger.key
        for step, rows in enumerate(np.hstack([singles, clusters.reshape(steps, -1)])):
            rate = self.rate * min(1.0, 2 * (1 - step / steps))
            state = _step(state, recipe, self.x[rows], logits[rows], key, rate, self.decay)
        self.adopt(state)
        self.ledger.students[:] = [state.net]

    def _draw(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        # Most singles come from the first data, which the queries would soon outnumber.
        limits = np.where(np.arange(_SINGLES) % 3, self.kept, self.size)
        singles = self.random.integers(limits, size=(steps, _SINGLES))
        order = np.argsort(self.owners[: self.size], kind="stable")
        first = self.kept if self.size > self.kept else 0
        owners = self.owners[self.random.integers(first, self.size, (steps, _CLUSTERS, 1))]
        low, high = (
            np.searchsorted(self.owners[order], owners, side) for side in ("left", "right")
        )
        places: Any = self.random.integers(low, high, (steps, _CLUSTERS, _CLUSTER_SIZE))
        return singles, order[places]


def _variation(clusters: Array | np.ndarray) -> Array | np.ndarray:
    """Within clusters, of logits that are known only up to a constant in each row."""
    return (clusters - clusters.mean(axis=1, keepdims=True)).var(axis=2).mean()


@jax.jit
def _step(
    state: TrainState, recipe: Recipe, x: Array, y: Array, key: Array, rate: float, decay: float
) -> TrainState:
    return train_step(at_rate(state, rate, decay), recipe, x, jnp.asarray(y), key)[0]
