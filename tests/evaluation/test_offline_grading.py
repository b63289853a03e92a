import csv
import json
import random
from pathlib import Path

import pytest

from rfs_dist import EvaluationError, compare, evaluate, grade, load_result, report
from rfs_dist.reporting.terminal import format_result
from tests.support.processes import run_cli, snapshot_directory
from tests.support.runs import save_letter_run
from tests.support.scripted_models import save_rows, save_scripted_model

ROWS = [
    {"problem": "Half of 1?", "answer": "0.5", "subject": "b", "completion": r"\boxed{\frac12}"},
    {"problem": "Five squared?", "answer": "025", "subject": "a", "completion": "It is 25."},
    {"problem": "Two and two?", "answer": "4", "subject": "b", "completion": "<think>4"},
]


@pytest.mark.slow
def test_graded_file_becomes_a_run_directory_in_row_order():
    output = run_cli("grade", save_rows(*ROWS), "--output", "out").out
    result = load_result("out")
    assert [(s.question, s.credit()) for s in result.samples] == [
        ("Half of 1?", 1),
        ("Five squared?", 1),
        ("Two and two?", 0),
    ]
    assert "graded by math): accuracy 2/3" in output and result.generation["num_cut_off"] == 1
    assert "Half of 1?" in report("out")[0].read_text()
    assert compare("out", grade("rows.jsonl"), max_drop=99).gate.passed


@pytest.mark.slow
def test_completion_lists_are_samples_and_may_differ_in_length():
    rows = [ROWS[0] | {"completion": ["0.5", "3", "1/2", "no"]}, ROWS[1]]
    result = grade(save_rows(*rows))
    assert (result.accuracy, result.readings["majority"]["accuracy"]) == (0.75, 1)
    with Path("rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    assert grade("rows.csv").samples == result.samples


@pytest.mark.slow
def test_rows_of_one_question_vote_and_count_once():
    rows = [row | {"completion": text} for text in ("0.5", "0.5", "7") for row in ROWS[:2]]
    by_row = grade(save_rows(*rows))
    by_list = grade(save_rows(*(row | {"completion": ["0.5", "0.5", "7"]} for row in ROWS[:2])))
    for name in ("majority", "pass_at_n"):
        assert by_row.readings[name]["accuracy"] == by_list.readings[name]["accuracy"] == 0.5
    assert (by_row.ci_low, by_row.ci_high) == pytest.approx((by_list.ci_low, by_list.ci_high))


def test_questions_with_unequal_numbers_of_rows_have_equal_weight():
    texts = {index: ["5"] if index < 4 else ["4"] * 7 + ["5"] * (index == 9) for index in range(10)}
    questions = [{"id": index, "answer": "4", "completion": item} for index, item in texts.items()]
    by_list = grade(save_rows(*questions))
    rows = [row | {"completion": text} for row in questions for text in row["completion"]]
    grade(save_rows(*rows), output="rows")
    for by_row in load_result("rows"), grade("rows", grader="math"):
        assert len(by_row.samples) == len(rows)
        assert (by_row.accuracy, by_row.num_examples) == (pytest.approx(0.5875), 10)
        assert list(by_row.readings) == ["math", "boxed", "majority", "pass_at_n"]
        assert by_row.readings["majority"] == by_list.readings["majority"]
        assert by_row.by_subset == by_list.by_subset
    comparison = compare("rows", "rows")
    assert (comparison.accuracy_a, comparison.num_examples) == (pytest.approx(0.5875), 10)


def grade_rows(output, columns, rows):
    """Grade `rows`, whose values are those of `columns` and then the completion. The key is 4."""
    names = [*columns.split(), "completion"]
    records = ({"answer": "4"} | dict(zip(names, row, strict=True)) for row in rows)
    return grade(save_rows(*records), output=output)


def test_rows_with_lists_of_unequal_length_weight_their_completions_equally():
    a, b = (
        grade_rows(name, "id", [(index, texts) for index in range(50) for texts in lists])
        for name, lists in (("a", (["4"] * 9, ["5"])), ("b", (["4"], ["5"] * 9)))
    )
    assert (a.accuracy, b.accuracy) == pytest.approx((0.9, 0.1))
    assert compare(a, b, max_drop=10).gate.outcome == "worse"


def test_comparison_ignores_the_layout_of_rows():
    a = grade_rows("a", "id", [(0, ["4"] * 3), (0, ["5"]), (0, ["5"]), (1, ["4"]), (1, ["5"])])
    b = grade_rows("b", "id", [(0, ["4"] * 3 + ["5"] * 2), (1, ["4", "5"])])
    c = grade_rows("c", "id", [(0, ["5"] * 2), (0, ["4"] * 3), (1, ["5"]), (1, ["4"])])
    assert compare(a, b).agreement == 1
    assert compare(a, b).flipped == compare(a, c).flipped == []


def test_a_question_is_one_cluster_across_models_in_any_row_order():
    rows = [
        (index, model, str(index), str(index + (index < 3)))
        for model in "wxyz"
        for index in range(40)
    ]
    ordered = grade_rows("a", "id model answer", rows)
    shuffled = grade_rows("b", "id model answer", random.Random(0).sample(rows, len(rows)))
    assert shuffled.ci_low == pytest.approx(ordered.ci_low) and shuffled.ci_low < 0.85


def test_rows_are_pooled_within_their_subject():
    rows = [("p", "t", "5"), *[("p", "s", "4")] * 3, ("q", "t", "5")]
    result = grade_rows("a", "question subject", rows)
    assert [item["accuracy"] for item in result.by_subset.values()] == [0, 1]
    assert result.num_examples == compare(result, result).num_examples == 3


def test_repeated_rows_do_not_make_subjects_translations():
    rows = [
        (f"{subject}{key}", subject, key, key if subject == "s" else "0")
        for subject in "st"
        for key in "11111" + "22222"
    ]
    result = grade_rows("a", "question subject answer", rows)
    assert result.readings["majority"]["accuracy"] == result.accuracy == 0.5
    assert len({sample.original for sample in result.samples}) == 4


def test_letters_are_graded_with_or_without_the_choices():
    row = {"question": "Which?", "answer": "B", "output": "The answer is (b)."}
    for extra_columns in ({}, {"choices": ["x", "y"]}):
        result = grade(save_rows(row | extra_columns), columns="completion=output")
        assert (result.accuracy, result.grader["name"]) == (1, "last_letter")


def test_reasoning_that_the_prompt_opened_is_recognised():
    texts = ["Hm.</think>It is 4", "So far 4", "Well.</think>4"]
    rows = [{"id": n, "answer": "4", "completion": text} for n, text in enumerate(texts)]
    assert [sample.credit() for sample in grade(save_rows(*rows)).samples] == [1, 0, 1]
    rows = [row | {"finish_reason": "stop"} for row in rows]
    assert grade(save_rows(*rows)).accuracy == 1


def test_one_unmatched_closing_tag_marks_no_completion_as_cut_off():
    texts = ["Well. " * 300 + "</think>" * (n == 0) + "It is 4." for n in range(20)]
    rows = [{"id": n, "gt": "4", "correct": True, "response": text} for n, text in enumerate(texts)]
    assert grade(save_rows(*rows)).accuracy == 1


@pytest.mark.slow
def test_saved_run_is_regraded_into_another_directory():
    data = save_rows({"problem": "Five squared?", "answer": "025"})
    evaluate(save_scripted_model([r"\boxed{25}"]), data=data, output="math")
    snapshot = snapshot_directory("math")
    json_output = json.loads(
        run_cli("grade", "math", "--grader=boxed", "--output=book", "--json").out
    )
    assert (json_output["accuracy"], load_result("book").readings["math"]["accuracy"]) == (0, 1)
    comparison = compare("math", "book")
    assert comparison.accuracy_b == 1 and "B was saved with the grader boxed" in comparison.notes[0]
    for source, output in [("math", "math"), (save_rows(*ROWS), "math")]:
        with pytest.raises(EvaluationError, match="Choose another"):
            grade(source, output=output)
    assert snapshot_directory("math") == snapshot


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"problem": "?", "answer": "1"}, "no 'completion' column"),
        (ROWS[0] | {"ground_truth": "7"}, "give different answers"),
        (ROWS[0] | {"completion": None}, "row 1: 'completion' is null"),
        (ROWS[0] | {"finish_reason": ["stop", "stop"]}, "1 completions have 2 values"),
    ],
)
def test_invalid_row_is_rejected(row, message):
    with pytest.raises(EvaluationError, match=message):
        grade(save_rows(row))


def test_scored_choices_cannot_be_graded():
    save_letter_run(Path("scored"), [("anatomy", "Why?", True)])
    with pytest.raises(EvaluationError, match="no completions to grade"):
        grade("scored")


def test_a_comparison_uses_every_row_of_a_question_when_the_counts_differ():
    def grade_rows(*answers):
        rows = [
            {"problem": f"Problem {index}?", "answer": "1", "completion": answer}
            for index in range(30)
            for answer in answers
        ]
        return grade(save_rows(*rows))

    comparison = compare(grade_rows("1", "2"), grade_rows("1", "1", "2", "2", "2"), max_drop=5)
    assert (comparison.accuracy_a, comparison.accuracy_b) == pytest.approx((0.5, 0.4))
    assert (comparison.num_only_in_b, comparison.gate.passed) == (0, False)


def test_questions_with_fewer_rows_keep_their_weight_in_a_gate():
    def grade_rows(lost_count):
        rows = [
            {"problem": f"Problem {index}?", "answer": "1", "completion": answer}
            for index in range(400)
            for answer in (["2"] if index < lost_count else ["1"] * 8)
        ]
        return grade(save_rows(*rows))

    comparison = compare(grade_rows(0), grade_rows(40), max_drop=5)
    assert (comparison.difference, comparison.gate.passed) == (pytest.approx(-0.1), False)


def test_graded_letters_are_not_reported_as_a_missing_reading():
    path = save_rows({"question": "Which?", "answer": "B", "completion": "The answer is B."})
    assert "There is no" not in format_result(grade(path))
