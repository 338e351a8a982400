"""A model's head: its last operations, which turn logits into probabilities or a decision."""

from jaxrobust.models.heads.head import Cut, Head, logits_of, read_head
