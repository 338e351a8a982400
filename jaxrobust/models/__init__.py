"""One view of a classifier, whichever library it was written in."""

from jaxrobust.models.adapters import ModelLike, as_model, evaluation_view, is_pytorch, mode_flags
from jaxrobust.models.deferred import ready
from jaxrobust.models.labels import by_position, labels_for
from jaxrobust.models.model import Card, Framing, Model, StaticPartial, exact_logits, jitted_logits
from jaxrobust.models.noise import noise_of, one_draw, randomized, smoothed, with_noise
from jaxrobust.models.outputs import Output, logits_among
from jaxrobust.models.predictions import NO_CLASS, achieved, meets_goal, top_class
from jaxrobust.models.preprocessing import with_channels_last, with_normalization
