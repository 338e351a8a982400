"""Sound bounds on a model's outputs over a threat. `margins` is the way in.

A model is read once, as a `graph` of `layers` by the `rules`, and becomes a `network` of host
arrays. For each example, `folding` reduces that to a small `problem`. A `solver` then bounds it:
`ascent` searches for multipliers, and `check` turns them into a proof. A `tree` divides it.
"""
