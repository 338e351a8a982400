"""Exact distances to a dense ReLU network's decision boundary, by mixed-integer programming."""

import numpy as np
from scipy import optimize


def distance(params, x, y, order):
    """In L-infinity or L1, within the box [0, 1]. Infinite if the whole box has the label."""
    return min(
        _distance_to(params, x, y, rival, order)
        for rival in range(len(params[-1][1]))
        if rival != y
    )


def _distance_to(params, x, y, rival, order):
    features, hidden = len(x), sum(len(bias) for _, bias in params[:-1])
    variables = np.eye(2 * features + 2 * hidden + 1)
    point, moves, outputs, is_on, (radius,) = np.split(
        variables, np.cumsum([features] * 2 + [hidden] * 2)
    )
    at_least = optimize.LinearConstraint
    rules = [at_least(moves - point, -x), at_least(moves + point, x)]
    rules.append(at_least(radius - (moves if order == np.inf else moves.sum(axis=0)), 0))
    values, lower, upper, start = point, np.zeros(features), np.ones(features), 0
    for w, b in params[:-1]:
        centre, spread = (lower + upper) / 2 @ w + b, (upper - lower) / 2 @ np.abs(w)
        lower, upper, own = centre - spread, centre + spread, slice(start, start := start + len(b))
        z, values, on = w.T @ values, outputs[own], is_on[own]
        rules += [at_least(values - z, b), at_least(upper[:, None] * on - values, 0)]
        rules.append(at_least(z - values + lower[:, None] * on, lower - b))
        lower, upper = np.maximum(lower, 0), np.maximum(upper, 0)
    w, b = params[-1]
    rules.append(at_least((w[:, rival] - w[:, y]) @ values, b[y] - b[rival]))
    most = np.where((point.sum(axis=0) + is_on.sum(axis=0)) > 0, 1, np.inf)
    found = optimize.milp(
        radius,
        constraints=rules,
        integrality=is_on.sum(axis=0),
        bounds=optimize.Bounds(0, most),
        options={"mip_rel_gap": 1e-7},
    )
    return found.fun if found.success else np.inf
