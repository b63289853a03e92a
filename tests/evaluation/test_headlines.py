import pytest

from rfs_dist import evaluate
from rfs_dist.evaluation.headlines import format_headline


@pytest.mark.parametrize(
    ("flags", "expected_selection", "expected_method"),
    [
        ({}, "all 5 subjects", "teacher-forced, 0-shot, no chat"),
        (
            {"subsets": "astronomy", "limit": 2, "protocol": "letter", "shots": 3},
            "astronomy only, first 2",
            "letter, 3-shot, no chat",
        ),
        (
            {"subsets": "stem", "limit": 2, "chat": True, "system": "Be brief."},
            "2 of 5 subjects (stem), first 2 of each",
            "teacher-forced, 0-shot, chat, system message",
        ),
        (
            {"random_sample": 3, "seed": 3, "split": "dev", "protocol": "cloze"},
            "dev split, all 5 subjects, random 3 of 25 with seed 3, reaching 3 subjects",
            "cloze, 0-shot, no chat",
        ),
    ],
)
def test_headline_and_first_log_line_describe_the_run(
    flags, expected_selection, expected_method, book_dir, capsys
):
    result = evaluate(local_dir=book_dir, data="sample", **flags)
    expected = f"Sample (not MMLU), {expected_selection} ({expected_method})"
    assert format_headline(result).startswith(f"{expected}: accuracy {result.num_correct}/")
    assert capsys.readouterr().err.splitlines()[0].endswith(f" questions of {expected}")
