import inspect
from typing import Any

import numpy as np
import pytest
from jaxtyping import TypeCheckError
from shape_checks import checked, public_members, public_names

import jaxrobust as jrb
from jaxrobust.core.shapes import Inputs, PerExample


def test_public_calls_are_checked_here():
    with pytest.raises(TypeCheckError, match="labels"):
        jrb.losses.margin(np.zeros((2, 3), np.float32), np.zeros(2, np.float32))


def test_a_result_must_agree_with_the_arguments():
    @checked
    def first_row(x: Inputs) -> PerExample:
        return x[0]

    assert len(first_row(np.zeros((2, 2)))) == 2
    with pytest.raises(TypeCheckError, match="return value"):
        first_row(np.zeros((2, 3)))


def test_no_public_array_is_annotated_as_any():
    arrays = {"x", "y", "x_adv", "target", "logits", "labels", "key", "keys", "eps", "return"}
    for name, value in public_names():
        members = [m for *_, m in public_members(value)] if inspect.isclass(value) else []
        for part in value, *(getattr(member, "fget", member) for member in members):
            loose = {n for n, hint in inspect.get_annotations(part).items() if hint is Any}
            assert not loose & arrays, f"{name}: {part}"
