"""Extracting the chosen letter from a completion."""

import json

import pytest

from rfs_dist.grading.extraction import find_last_letter
from rfs_dist.reasoning import find_answer_span


def find_letter(text, choices=("Iron", "E. coli", "B cells", "Tin")):
    start, end, _ = find_answer_span(text)
    return find_last_letter(text[start:end], choices)


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("The answer is (B). No, the answer is **C**.", "C"),
        ("<think>The answer is A.</think>Answer: $\\boxed{\\text{D}}$", "D"),
        ("<think>The answer is A.</think>I cannot say.", None),
        ("The correct answer is option B", "B"),
        (" C. Paris", "C"),
        ("Tin is the softest of these.", "D"),
        ("Tin is the wrong one.", None),
        ("A. Iron - incorrect\nB. E. coli - correct\nD. Tin - incorrect", "B"),
        ("The answer is B. The incorrect option is A. An incorrect answer is C.", "B"),
        ("Answer: B\nExplanation of each answer:\nA. wrong", "B"),
        ("A. is wrong. B. is wrong. So C.", None),
        ("The answer is A which is right", "A"),
        (r"\boxed{\mathrm{C}}", "C"),
        ("**Final Answer**\nC", "C"),
        ("The answer is A because of that", "A"),
        ("The answer is A lot of things", None),
        ("The answer is Berlin", None),
        ("The answer is (X)", None),
        ("The answer is E. coli.", "B"),
        ("The answer is (C).\n\nQuestion: Why?\nThe answer is (A).", "C"),
        ("The answer is (C).\n\nNow, combining all the answers:\nThe answer is (A).", "C"),
        ("To find the correct answer:\n\nA. No.\nB. No.\nSo C is correct.", "C"),
        ("The answer is C. If x were 2, the answer would be B.", "C"),
        ("Answer: A, C", None),
        ("The most appropriate option is C.", "C"),
        ("C\n\nIt conducts heat.", "C"),
        ("<think>x</think>The answer is C.</think>", "C"),
        ("The answer is (A) or (B).", None),
        ("The answer is C. If the angle were larger, option D is correct.", "C"),
        ("Therefore, (B) is the correct choice.", "B"),
        ("The answer is therefore (c).", "C"),
        ("<answer>D</answer>", "D"),
        ('{"answer":"b"}', "B"),
        ("Die richtige Antwort ist D.", "D"),
        ("\u7b54\u6848\u662f\uff08\uff23\uff09", "C"),
        ("It sinks in water, so:\n\n**B) Iron**", "B"),
        (r"\boxed{A = 3}", None),
        ("answer is " + "* " * 200_000, None),
    ],
    ids=lambda item: str(item)[:30],
)
def test_a_stated_letter(text, letter):
    assert find_letter(text) == letter


def test_labelled_cases(cases):
    rows = list(map(json.loads, (cases / "generation/letters.jsonl").read_text().splitlines()))
    assert [find_letter(row["completion"]) for row in rows] == [r["expected_letter"] for r in rows]
