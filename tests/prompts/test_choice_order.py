"""--rotate, and the cross-references that rule it out."""

import numpy as np
import pytest

from rfs_dist import evaluate
from rfs_dist.prompts.builder import has_cross_references
from tests.support.inputs import load_test_examples


@pytest.mark.parametrize(
    "choice",
    [
        "All of the above",
        "none of these.",
        "Both A and B",
        "both (a) and (c)",
        "A and B only",
        "a, b and c",
        "Neither A nor B",
        "All of these options.",
        "Both",
        "None of the other answers",
        "Option B is correct",
    ],
)
def test_cross_reference_is_detected(choice):
    assert has_cross_references(["one", "two", "three", choice])


@pytest.mark.parametrize(
    "choice",
    [
        "I and II only",
        "Vitamin A and vitamin D",
        "A cat and a dog",
        "None",
        "Above the clouds",
        "All of the money",
        "Both parents work",
        "P and Q",
        "Hepatitis B and C",
    ],
)
def test_independent_choice_is_not_a_cross_reference(choice):
    assert not has_cross_references(["one", "two", "three", choice])


def test_each_order_scores_as_a_question_written_in_that_order(book_dir, tmp_path):
    options = {"local_dir": book_dir, "protocol": "letter"}
    result = evaluate(data="sample", subsets="astronomy", rotate=True, **options)
    question = load_test_examples("sample", subsets="astronomy")[1]
    a, b, c, d = question.choices
    (tmp_path / "astronomy.csv").write_text(f"{question.question},{b},{c},{d},{a},D\n")
    [rotated] = evaluate(data=tmp_path / "astronomy.csv", **options).samples

    sample = result.samples[1]
    assert sample.rotated_scores[0] == sample.scores
    assert sample.rotated_scores[1] == pytest.approx(np.roll(rotated.scores, 1), abs=1e-4)
    assert sample.rotated_predictions[1] == "BCDA"["ABCD".index(rotated.prediction)]
    assert (result.rotation["num_rotated"], result.rotation["num_unrotated"]) == (7, 1)
    assert result.samples[7].rotated_predictions is None
