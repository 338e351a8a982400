"""Sound bounds on a model's outputs over a threat. `margins` is the way in."""
