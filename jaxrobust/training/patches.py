"""One patch that fools a model on many images (Brown et al., arXiv:1712.09665)."""

import copy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxrobust import losses
from jaxrobust.attacks import Problem, masking
from jaxrobust.attacks.base import finite
from jaxrobust.core.rows import example_keys, fold_keys
from jaxrobust.core.shapes import InputsLike, LabelsLike, TargetLike
from jaxrobust.errors import InputError, check_count, check_counts, check_positive, keeping
from jaxrobust.models import Model, ModelLike, one_draw
from jaxrobust.models.searchable import searchable
from jaxrobust.runtime import Batch, Task, progress_bar
from jaxrobust.threats import Patch
from jaxrobust.transforms import Sticker

_ADAM = optax.scale_by_adam()
# A lead this many times the batch's mean one is out of reach, and so is not worth a gradient.
_REACH = 0.5


def fit_patch(
    model: ModelLike,
    x: InputsLike,
    y: LabelsLike | None,
    threat: Patch,
    target: TargetLike | None = None,
    seed: int = 0,
    *,
    rotation: float = 0.0,
    scale: float = 0.0,
    brightness: float = 0.0,
    steps: int = 500,
    step_size: float = 0.2,
    batch_size: int = 32,
    progress: bool | None = None,
) -> Sticker:
    """Fit one patch that fools the model on as many images as it can, wherever it is put.

    Each step sticks it on a batch of the images, each at its own random place, and takes a step of
    Adam on its content (Brown et al., arXiv:1712.09665). Measure it on other images.

    Args:
        model: A classifier, or what `as_model` or `load_model` returned.
        x: The images to fit it to.
        y: Their labels. With None the model's predictions stand in.
        threat: The patch's size and the box, such as `Patch((5, 5))`.
        target: The class to aim for. Without it any wrong class will do.
        seed: The same seed gives the same patch.
        rotation: It is also turned by up to this many degrees either way.
        scale: And zoomed by a factor from 1 - scale to 1 + scale.
        brightness: And brightened or darkened by up to this.
        steps: Batches in all.
        step_size: The first step, as a share of the box. It falls to 0 along a cosine.
        batch_size: Images in a step.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        The patch as a random transformation, whose `content` is its picture. `run_attack` and
        `audit` take it as a threat, and find each image's worst place for it.

    Raises:
        Interrupted: On Ctrl-C, with the patch so far.

    Examples:
        >>> import numpy as np, jaxrobust as jrb
        >>> model = lambda x: x.mean(axis=(1, 2)) - 0.1  # Class 1 if the image is bright.
        >>> patch = jrb.fit_patch(model, np.zeros((8, 4, 4)), None, jrb.Patch(2), steps=20)
        >>> print(patch.content)
        [[1. 1.]
         [1. 1.]]
    """
    check_counts(steps=steps, batch_size=batch_size)
    check_positive("step_size", step_size)
    if type(threat) is not Patch or np.any(threat.eps != 1):
        raise InputError(f"expected a threat such as jaxrobust.Patch((5, 5)), got {threat!r}")
    task = Task.of(model, x, y, threat, target, seed)
    check_count("the number of examples", len(task.x))
    masking.refuse_disconnected(searchable(one_draw(task.model)), task.x[np.zeros(2, int)])
    draws, box = np.random.default_rng(seed), _Box(threat.lower.min(), threat.upper.max())
    sticker = _blank(task, rotation=rotation, scale=scale, brightness=brightness)
    content = np.float32(box.lower + draws.random(sticker.content.shape) * (box.upper - box.lower))
    state, order = _State(content, _ADAM.init(content)), np.zeros(0, int)

    def fitted() -> Sticker:
        return _with_content(sticker, np.asarray(state.content))

    with keeping(lambda: (fitted(), None)), progress_bar(steps, "patch", progress, "step") as bar:
        for step in range(steps):
            while len(order) < batch_size:
                order = np.r_[order, draws.permutation(len(task.x))]
            batch, order = task.batch(order[:batch_size]), order[batch_size:]
            length = step_size * (1 + np.cos(np.pi * step / steps)) / 2
            clock = np.uint32(seed), np.uint32(step), np.float32(length)
            # Waiting for the last step keeps the bar true, and this one is already under way.
            state, last = _step(task.model, sticker, box, batch, state, *clock), state
            jax.block_until_ready(last)
            bar.update()
    return fitted()


class _Box(NamedTuple):
    lower: Any
    upper: Any


class _State(NamedTuple):
    content: Any
    adam: optax.OptState


def _blank(task: Task, **ranges: float) -> Any:
    patch: Any = task.threat
    shape, axis = task.x.shape, patch.channel_axis(task.x.shape)
    if len(shape) != (3 if axis is None else 4) or patch.varies_by_example(shape):
        raise InputError(
            f"a universal patch needs images, with one box for all, got inputs of shape {shape}"
        )
    bounds = [end[0] if end.ndim == len(shape) else end for end in patch.bounds]
    content = np.zeros((*patch.size, *([] if axis is None else [shape[axis]])))
    sticker = Sticker(content, bounds=bounds, **ranges)
    return sticker._for_channels_first() if axis == 1 else sticker


def _with_content(sticker: Sticker, content: Any) -> Sticker:
    sticker = copy.copy(sticker)
    sticker.content = content
    return sticker


@jax.jit
def _step(
    model: Model,
    sticker: Sticker,
    box: _Box,
    batch: Batch,
    state: _State,
    seed: Array,
    step: Array,
    length: Array,
) -> _State:
    keys = example_keys(jax.random.fold_in(jax.random.key(seed), step), jnp.arange(len(batch.x)))
    problem = Problem.of(model, batch.x, batch.y, batch.target, batch.threat, keys)

    def gain(content: Array) -> Array:
        stuck = jax.vmap(_with_content(sticker, content))(fold_keys(keys, 0), batch.x)
        gains = problem.gain(losses.log_odds, problem.model(stuck))
        # Images that are well past the boundary count for little, whatever the logits' scale.
        typical = jax.lax.stop_gradient(jnp.abs(gains).mean()) + 1e-30
        return jax.nn.log_sigmoid(gains / (_REACH * typical)).mean()

    heading, adam = _ADAM.update(finite(jax.grad(gain)(state.content)), state.adam)
    return _State(jnp.clip(state.content + length * (box.upper - box.lower) * heading, *box), adam)
