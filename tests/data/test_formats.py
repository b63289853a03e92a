"""Each way of saving a table gives the same examples, or an error that names the cause."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rfs_dist import EvaluationError
from rfs_dist.data import formats
from tests.support.inputs import load_test_examples

EXPECTED = [
    ("Which, of these; is\nnothing?", ("None", "NA", "007", "1.0"), 0),
    (' Say "é" ', ("TRUE", " b ", "null", "1e3"), 2),
    ("Last?", ("a", "b", "c", "d"), 1),
]
LETTERED_HEADER = ["question", "A", "B", "C", "D", "answer"]
NUMBERED_HEADER = ["question", "choice0", "choice1", "choice2", "choice3", "answer"]


def format_csv(
    header=None, gold="ABCD", title_rows=(), separator_rows=(), extra_cells=(), **dialect
):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n", **dialect})
    writer.writerows([*title_rows, *([header] if header else [])])
    for question, choices, index in EXPECTED:
        writer.writerows([[question, *choices, gold[index], *extra_cells], *separator_rows])
    return text.getvalue()


def build_records(choices="choices", answer="answer", convert_choices=list):
    return [{"question": q, choices: convert_choices(c), answer: gold} for q, c, gold in EXPECTED]


def format_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def format_csv_with_lists(format_list):
    text = io.StringIO()
    rows = [[q, format_list(list(c)), gold] for q, c, gold in EXPECTED]
    csv.writer(text).writerows([["question", "options", "answer_index"], *rows])
    return text.getvalue()


def read_examples(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(q.question, q.choices, q.answer) for q in load_test_examples(tmp_path / name)]


VARIANTS = {
    "authors.csv": format_csv(),
    "numbered.csv": format_csv(NUMBERED_HEADER, "0123"),
    "floats.csv": format_csv(NUMBERED_HEADER, ["0.0", "1.0", "2.0", "3.0"]),
    "lettered.csv": format_csv(LETTERED_HEADER),
    "tabs.tsv": format_csv(LETTERED_HEADER, delimiter="\t"),
    "semicolons.csv": format_csv(LETTERED_HEADER, delimiter=";"),
    "semicolons_headless.csv": format_csv(delimiter=";"),
    "excel_hint.csv": "sep=;\n" + format_csv(LETTERED_HEADER, delimiter=";"),
    "mark.csv": "\ufeff" + format_csv(LETTERED_HEADER),
    "windows.csv": format_csv().replace("\n", "\r\n"),
    "mac.csv": format_csv(LETTERED_HEADER).replace("\n", "\r"),
    "CAPITALS.CSV": format_csv([name.upper() for name in LETTERED_HEADER], "abcd"),
    "words.csv": format_csv(
        ["Question ", "Option 1", "Option 2", "Option 3", "Option 4", "Correct answer"]
    ),
    "empty_rows.csv": format_csv(LETTERED_HEADER, separator_rows=[[], [""] * 6]),
    "title.csv": format_csv(LETTERED_HEADER, title_rows=[["My quiz, week 3"], []]),
    "title_headless.csv": format_csv(title_rows=[["My quiz", "", "", "", "", ""]]),
    "blank_columns.csv": format_csv([*LETTERED_HEADER, "", ""], extra_cells=["", ""]),
    "other_columns.csv": format_csv([*LETTERED_HEADER, "notes"], extra_cells=["hard"]),
    "typed.csv": format_csv(LETTERED_HEADER, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "json_lists.csv": format_csv_with_lists(json.dumps),
    "python_lists.csv": format_csv_with_lists(repr),
    "numpy_lists.csv": format_csv_with_lists(lambda cells: repr(cells).replace("', '", "' '")),
    "rows.jsonl": format_json_lines(build_records()),
    "gaps.jsonl": "\ufeff" + format_json_lines(build_records()).replace("\n", "\r\n\r\n"),
    "number_cells.jsonl": format_json_lines(build_records())
    .replace('"1.0"', "1.0")
    .replace('"1e3"', "1e3"),
    "by_letter.jsonl": format_json_lines(
        build_records(convert_choices=lambda c: dict(zip("ABCD", c, strict=True)))
    ),
    "by_text.jsonl": format_json_lines(
        {**row, "answer": row["choices"][row["answer"]]} for row in build_records()
    ),
    "array.json": json.dumps(build_records("options", "answer_index"), indent=2),
    "wrapped.json": json.dumps({"title": "x", "questions": build_records()}),
    "lines.json": format_json_lines(build_records()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_the_expected_examples(name, tmp_path):
    assert read_examples(tmp_path, name, VARIANTS[name]) == EXPECTED


def test_mmlu_pro_columns(tmp_path):
    row = {"question_id": 7, "question": "Q", "options": list("abcdefghij"), "answer": "J"}
    rows = [{**row, "answer_index": 9, "category": name} for name in ("other", "computer science")]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "pro.parquet")
    [question] = load_test_examples(tmp_path / "pro.parquet", subsets="computer_science")
    assert (question.subset.name, len(question.choices), question.answer) == (
        "computer science",
        10,
        9,
    )
    assert [
        q.subset.name for q in load_test_examples(tmp_path / "pro.parquet", subsets="other")
    ] == ["other"]


def test_choice_count_can_vary_between_rows(tmp_path):
    text = "question,A,B,C,answer\nQ1,yes,no,,2\nQ2,a,b,c,3\n"
    assert read_examples(tmp_path, "q.csv", text) == [
        ("Q1", ("yes", "no"), 1),
        ("Q2", ("a", "b", "c"), 2),
    ]


def test_carriage_return_is_kept_if_rows_end_in_line_feeds(tmp_path):
    assert read_examples(tmp_path, "q.csv", '"Q\r\nR",a,b,A\n')[0][0] == "Q\r\nR"


HEADER = "question,A,B,C,answer\n"
INVALID_FILES = {
    "either_base.csv": (
        HEADER + "Q,a,b,c,1\nR,a,b,c,2\n",
        r"row 2: .*from 0 or .*from 1.*answer_index",
    ),
    "text_or_number.csv": (HEADER + "Q,3,1,2,3\n", r"row 2: .*from 1 or a choice's text"),
    "both_bases.csv": (HEADER + "Q,a,b,c,0\nR,a,b,c,3\n", r"row 3: the answer '3' names none"),
    "beyond.csv": (HEADER + "Q,a,b,c,A\n\nR,a,b,c,D\n", r"row 4: the answer 'D' .* A to C"),
    "first_unanswered.csv": ("Q,aa,bb,cc,dd,\nR,a,b,c,d,A\n", "row 2: 6 cells, and row 1 has 5"),
    "no_answer.csv": (HEADER + "Q,a,b,c,A\nR,a,b,c,\n", r"row 3: the answer ''"),
    "hole.csv": (HEADER + "Q,a,,c,A\n", "row 2: choice B is empty"),
    "one_choice.csv": (HEADER + "Q,a,,,A\n", "row 2: a question needs 2 to 26"),
    "unquoted.csv": (HEADER + "Q, or R,a,b,c,A\n", "row 2: 6 cells under a header of 5"),
    "unquoted_headless.csv": ("Q,a,b,c,d,A\nR, or S,a,b,c,d,A\nT,a,b,c,d,A\n", "row 2: 7 cells"),
    "indexed.csv": ("0,Q,a,b,c,d,A\n1,R,a,b,c,d,B\n", "row 1: the first column looks like row"),
    "twice.csv": ("question,A,B,B,answer\nQ,a,b,c,A\n", "row 1: .*'B' twice"),
    "open_quote.csv": (HEADER + '"Q,a,b,c,A\nR,a,b,c,A\n', "row 2: .*quoted cell"),
    "unlabelled.csv": ("question,A,B\nQ,a,b\n", "row 2: no 'answer' column"),
    "header_only.csv": (HEADER, "holds no questions"),
    "empty.csv": ("", "found no questions"),
    "legacy.csv": ((HEADER + "é,a,b,c,A\n").encode("cp1252"), "not UTF-8.*CSV UTF-8"),
    "wide.csv": ((HEADER + "Q,a,b,c,A\n").encode("utf-16"), "not UTF-8"),
    "long.csv": (HEADER + "Q" * 100_001 + ",a,b,c,A\n", "row 2: .* the limit is 100,000"),
    "endless.jsonl": ("x" * 3_000_000, "line 1: over the limit"),
    "many.jsonl": (
        format_json_lines([{"question": "Q", "choices": ["x"] * 27, "answer": "A"}]),
        "has 27",
    ),
    "null.jsonl": (
        format_json_lines([{"question": "Q", "choices": ["a", "b", None], "answer": "A"}]),
        "choice C is empty",
    ),
    "torn.jsonl": (format_json_lines(build_records())[:-9], "row 3: .* in JSON"),
    "scalars.json": ("[1, 2]", "row 1: expected an object"),
    "torn.parquet": (b"PAR1 and no more", "not a whole Parquet file"),
    "torn.xlsx": (b"PK", "not a whole xlsx file"),
    "book.ods": (b"PK", "Save it as one of .csv"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_error_names_the_file_and_the_cause(name, tmp_path):
    content, message = INVALID_FILES[name]
    with pytest.raises(EvaluationError, match=rf"{name}.*{message}"):
        read_examples(tmp_path, name, content)


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(formats.MAX_FILE_BYTES + 1)
    with pytest.raises(EvaluationError, match="limit of 1 GB"):
        load_test_examples(tmp_path / "huge.json")
