"""Sound bounds on a model's outputs over a threat, for one example at a time."""
