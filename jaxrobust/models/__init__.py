"""One view of a classifier, whichever library it was written in."""

from jaxrobust.models.adapters import ModelLike, as_model, with_normalization
from jaxrobust.models.model import Model

__all__ = ["Model", "ModelLike", "as_model", "with_normalization"]
