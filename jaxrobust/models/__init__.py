"""One view of a classifier, whichever library it was written in."""

from jaxrobust.models.adapters import (
    ModelLike,
    as_model,
    evaluation_view,
    mode_flags,
    with_normalization,
)
from jaxrobust.models.model import Model, StaticPartial, exact_logits, jitted_logits
from jaxrobust.models.predictions import NO_CLASS, achieved, meets_goal, top_class
