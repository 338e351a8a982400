"""Reading each form in which a teacher may answer."""

import jax
import numpy as np
import pytest
from scipy import special

import jaxrobust as jrb
from jaxrobust.blackbox import TeacherError
from jaxrobust.blackbox.answers import Reader, floored, gains
from jaxrobust.blackbox.teacher import call

CLASSES, SCORES = np.array([[3, 0], [1, 4]]), np.array([[0.6, 0.25], [0.5, 0.47]])


def read(reply, outputs="auto", classes=5):
    return Reader(outputs, classes, 1)(call(lambda x: reply, np.zeros((2, 1))))


@pytest.mark.parametrize(
    "reply",
    [
        [{3: 0.6, 0: 0.25}, {1: 0.5, 4: 0.47}],
        [{"3": 0.6, "0": 0.25}, {"4": 0.47, "1": 0.5}],
        (CLASSES, SCORES),
        (SCORES, CLASSES),
        [[0.25, 0, 0, 0.6, 0], [0, 0.5, 0, 0, 0.47]],
    ],
)
def test_the_top_few_share_out_what_is_left(reply):
    answers = read(reply)
    expected = [[0.25, 0.05, 0.05, 0.6, 0.05], [0.01, 0.5, 0.01, 0.01, 0.47]]
    np.testing.assert_allclose(special.softmax(answers.logits, axis=1), expected, 1e-5)
    assert answers.predicted.tolist() == [3, 1]


def test_one_probability_gives_the_exact_log_odds_even_of_unknown_classes():
    answers = read((np.array([0, 2]), np.array([0.9, 0.6])), classes=None)
    found = gains(answers.logits, answers.predicted, targeted=False)
    np.testing.assert_allclose(found, np.log([1 / 9, 4 / 6]), 1e-5)


def test_top_logits_and_a_tie_that_the_teacher_has_ranked():
    answers = read([{2: 7.0, 1: 7.0}, {0: -1.0, 3: -3.0}])
    assert answers.predicted.tolist() == [2, 0]
    assert answers.logits[1].tolist() == [0, -np.inf, -np.inf, -2, -np.inf]


def test_sorted_scores_are_never_taken_for_a_models_logits():
    with pytest.raises(jrb.InputError, match="which holds the logits is unknown"):
        jrb.predict(lambda x: jax.lax.top_k(x, 3), np.eye(4))


def test_a_logit_beside_a_column_of_zeros_is_no_probability():
    np.testing.assert_allclose(read([[0, 0.5], [0, 0.25]], classes=2).logits[:, 0], [-0.5, -0.25])


def test_gains_rise_as_rounded_probabilities_fall():
    rows = [[1.0, 0, 0], [0.99, 0, 0], [0.98, 0.01, 0], [0.97, 0.03, 0], [0.6, 0.2, 0.2]]
    logits = floored(Reader("auto", 3, 1)(rows).logits)
    assert (np.diff(gains(logits, np.zeros(5, int), targeted=False)) > 0).all()


def test_classes_first_named_later_are_judged():
    reader = Reader("auto", None, 1)
    reader([{0: 0.7, 1: 0.2}])
    assert reader([{40: 0.7, 1: 0.2}]).predicted.tolist() == [40]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ([{"cat": 0.9}, {"dog": 0.8}], "numbered from 0.*cat"),
        ([{1.5: 0.9}, {1: 0.8}], "numbered from 0"),
        ([{-1: 0.9}, {1: 0.8}], "class -1"),
        ([[-0.1, 0, 0, -3, 0], [0, 0, -0.2, -2, 0]], "zeros would win"),
        ([{1: 0.9}], "1 answers for 2 rows"),
        ([[0.5], [0.5, 0.5]], "must return an array"),
        ((CLASSES, SCORES[:, :1]), "pair of arrays"),
        (np.array([0, 10**9]), "below 100,000"),
    ],
)
def test_bad_answers_name_their_cause(reply, cause):
    with pytest.raises(TeacherError, match=cause):
        read(reply)


@pytest.mark.parametrize("row", [{}, {1: np.nan}])
def test_an_answer_with_no_class_is_unusable(row):
    assert read([{1: 0.9}, row]).usable.tolist() == [True, False]
