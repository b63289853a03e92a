"""Published column layouts are parsed correctly, or rejected with an error that names the fix."""

import csv
import datetime
import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rfs_dist import EvaluationError, evaluate
from rfs_dist.prompts.builder import has_cross_references
from tests.support.inputs import load, load_test_examples
from tests.support.processes import MODULE_COMMAND, UNPRIVILEGED_PREFIX, Process, run_cli

PASSAGE = "The ferry sails at nine on weekdays, and at noon on every other day."
ROW = {"question": "When?", "choices": ["Nine", "Ten", "Noon"], "answer": "C"}
EXPECTED = ("When?", ("Nine", "Ten", "Noon"), 2)


def save_table(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name, compression="zstd")
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read_examples(data, **flags):
    return [(q.question, q.choices, q.answer) for q in load_test_examples(data, **flags)]


@pytest.mark.parametrize("name", ["q.jsonl", "q.parquet"])
@pytest.mark.parametrize(
    "overrides",
    [
        {"choices": ["(A)Nine", "(B)Ten", "(C)Noon"], "passage": None},
        {"choices": ["a. Nine", "b. Ten", "c. Noon"], "answer": "c. Noon"},
        {"answer": None, "label": "C"},
        {"choices": {"text": ROW["choices"], "label": ["1", "2", "3"]}, "answer": "3"},
        {"answer_index": 2, "correct_answer": "Noon", "label": "hard"},
        {"explanation": PASSAGE, "url": "https://example.org/" + "x" * 80},
    ],
)
def test_equivalent_rows_give_the_same_example(name, overrides):
    assert read_examples(save_table(name, [ROW | overrides])) == [EXPECTED]


def test_nested_stem_and_choices_are_flattened():
    choices = [{"text": t, "label": a} for t, a in zip(ROW["choices"], "ABC", strict=True)]
    row = {"question": {"stem": "When?", "choices": choices}, "answerKey": "C"}
    assert read_examples(save_table("q.jsonl", [row])) == [EXPECTED]


def test_labels_are_kept_unless_every_row_has_them():
    names = ROW | {"choices": ["A. Smith", "B. Jones", "C. Brown"]}
    assert read_examples(save_table("q.jsonl", [names, ROW]))[0][1] == tuple(names["choices"])


def test_passage_is_included_or_raises(book_dir, capsys):
    with_passage = [(f"{PASSAGE}\nWhen?", *EXPECTED[1:])]
    assert read_examples(save_table("q.jsonl", [ROW | {"Context": PASSAGE}])) == with_passage
    save_table("q.jsonl", [ROW | {"body": PASSAGE, "id": 7}])
    with pytest.raises(EvaluationError, match="--columns passage=body"):
        read_examples("q.jsonl")
    assert read_examples("q.jsonl", columns="passage=body") == with_passage
    result = evaluate(local_dir=book_dir, data="q.jsonl", columns="ignore=body")
    assert result.samples[0].question == "When?"
    assert capsys.readouterr().err.count("Columns not used: id.") == 1


def test_columns_flag_maps_arbitrary_names():
    Path("q.csv").write_text("Frage,x1,x2,x3,richtig\nWhen?,Nine,Ten,Noon,2\n")
    mapping = "question=Frage,choices=x1+x2+x3,answer=richtig,answers_from=0"
    assert read_examples("q.csv", columns=mapping) == [EXPECTED]
    for columns, message in {
        mapping.replace("x3", "x4"): "'x4', which is not among",
        "pasage=x1": "Did you mean 'passage'",
        "answers_from=2": "answers_from=0 or",
    }.items():
        with pytest.raises(EvaluationError, match=message):
            read_examples("q.csv", columns=columns)


def test_conflicting_answer_columns_are_rejected():
    rows = [ROW | {"answer": 0, "correct_answer": 1}, ROW | {"answer": 2, "correct_answer": None}]
    with pytest.raises(EvaluationError, match="row 1: the columns 'answer' and 'correct_answer'"):
        read_examples(save_table("q.jsonl", rows))
    assert [gold for *_, gold in read_examples("q.jsonl", columns="answer=answer")] == [0, 2]


def test_index_base_is_inferred_from_the_answers():
    def build_rows(*answers):
        return [ROW | {"question": f"{answers}?", "answer": a, "subject": "law"} for a in answers]

    save_table("quiz/data/test-00000-of-00001.parquet", build_rows(2, 1))
    with pytest.raises(EvaluationError, match="answers_from=1"):
        read_examples("quiz")
    save_table("quiz/data/test-00000-of-00001.parquet", build_rows(2, 3))
    save_table("quiz/data/validation-00000-of-00001.parquet", build_rows(2, 1))
    data = load(data="quiz", shots=2)
    assert [[q.answer for q in examples] for examples in (data.examples, *data.shots.values())] == [
        [1, 2],
        [1, 0],
    ]
    with pytest.raises(EvaluationError, match="no 'dev' split"):
        load(data="quiz", shots=1, split="val", columns="answers_from=1")
    save_table("quiz/data/train-00000-of-00001.parquet", build_rows(3))
    [[shot]] = load(data="quiz", shots=1, split="val", columns="answers_from=1").shots.values()
    assert shot.answer == 2
    with pytest.raises(EvaluationError, match="give the answers away"):
        load(data="quiz", shots=1, split="Dev")


@pytest.mark.parametrize("layout", ["files", "directories", "column"])
def test_each_language_has_its_subset_and_shots(layout):
    for split in ("test", "dev"):
        rows = {
            language: [ROW | {"question": f"{language} {split}", "subject": "law"}]
            for language in ("de", "fr")
        }
        if layout == "column":
            save_table(
                f"quiz/{split}.jsonl", [items[0] | {"lang": name} for name, items in rows.items()]
            )
        for name, items in rows.items() if layout != "column" else ():
            paths = {
                "files": f"{split}/{name}.jsonl",
                "directories": f"{name}/{split}-0-of-1.parquet",
            }
            save_table(f"quiz/{paths[layout]}", items)
    shots = load(data="quiz", shots=1).shots
    assert {subset.name: items[0].question for subset, items in shots.items()} == {
        "de/law": "de dev",
        "fr/law": "fr dev",
    }


def test_numbered_files_are_shards_and_all_is_a_valid_subject():
    for index, subjects in enumerate([("law", "All"), ("law", "art")]):
        save_table(f"quiz/part{index}.jsonl", [ROW | {"subject": subject} for subject in subjects])
    assert [q.subset.name for q in load_test_examples("quiz")] == ["All", "art", "law", "law"]


def test_mmlu_is_recognized_by_its_digest(mmlu):
    with (mmlu / "test/anatomy_test.csv").open(newline="") as file:
        rows = list(csv.reader(file))

    def get_title(rows):
        with open("anatomy.csv", "w", newline="") as file:
            csv.writer(file).writerows(rows)
        return load(data="anatomy.csv").title

    assert get_title(rows[::-1]) == "MMLU"
    assert get_title([["Übersetzt?", *rows[0][1:]], *rows[1:]]) == "anatomy.csv"
    assert (
        get_title([[*rows[0][:-1], "B" if rows[0][-1] == "A" else "A"], *rows[1:]]) == "anatomy.csv"
    )


def test_xlsx_cells_are_read_as_displayed():
    workbook = openpyxl.Workbook()
    for sheet in (workbook.active, workbook.create_sheet("art")):
        for row in (["Week 3"], [], ["Question", *"ABCDE", "Answer"]):
            sheet.append(row)
        sheet.append(["How\nmuch?", 7, 0.5, 1.5, True, "007", "b"])
        sheet["C4"].number_format, sheet["D4"].number_format = "0%", "0.00"
    workbook.active.title = "law"
    workbook.create_sheet("Read me", 0).append(["Written by", "the class of 3b"])
    workbook.save("q.xlsx")
    assert read_examples("q.xlsx") == [("How\nmuch?", ("7", "50%", "1.50", "TRUE", "007"), 1)] * 2
    assert [q.subset.name for q in load_test_examples("q.xlsx")] == ["art", "law"]
    workbook["law"]["B4"] = datetime.date(2026, 1, 2)  # as typing 1/2 gives
    workbook.save("q.xlsx")
    with pytest.raises(EvaluationError, match=r"row 4: .*format it as text"):
        read_examples("q.xlsx")


@pytest.mark.parametrize("column", ["question", "choices"])
@pytest.mark.parametrize("name", ["q.parquet", "q.arrow"])
def test_expanded_size_is_limited(column, name):
    long_texts = pa.DictionaryArray.from_arrays(pa.array([0] * 40_000), ["word " * 18_000])
    lists = pa.ListArray.from_arrays(range(0, 40_001, 2), long_texts)
    table = pa.table({column: long_texts if column == "question" else lists})
    pq.write_table(table, "q.parquet", compression="zstd", store_schema=False)
    with pa.ipc.new_stream("q.arrow", table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(EvaluationError, match="expands to over the limit"):
        read_examples(name)


def test_json_has_the_expanded_size_limit():
    with open("q.json", "w") as file:
        file.truncate(257_000_000)
    with pytest.raises(EvaluationError, match="limit of 256 MB"):
        read_examples("q.json")


def test_class_labels_are_zero_based():
    from datasets import ClassLabel, Dataset

    saved = Dataset.from_list([ROW | {"answer": 1}] * 2)
    saved.cast_column("answer", ClassLabel(names=list("ABC"))).save_to_disk("custom", num_shards=2)
    assert read_examples("custom") == [(*EXPECTED[:2], 1)] * 2


def test_long_list_of_letters_is_not_a_cross_reference():
    assert not has_cross_references(["A, B, C, D, " * 400 + "A in turn", "x", "y", "z"])


@pytest.mark.slow
def test_control_characters_in_names_are_escaped(book_dir):
    save_table("q.jsonl", [ROW | {"subject": "\x1b[2J字", "\x1b[31m": 1}])
    arguments, ascii_only = (
        ["--local_dir", book_dir, "--data", "q.jsonl"],
        {"PYTHONIOENCODING": "ascii"},
    )
    for process in (
        run_cli(*arguments, env=ascii_only),
        run_cli(*arguments, "--shots=1", "--split=\x1b[2J", status=1),
    ):
        assert "\x1b" not in process.out + process.err and "Traceback" not in process.err


@pytest.mark.parametrize("name", ["q.json", "q.jsonl"])
@pytest.mark.parametrize("depth", [50, 51, 200_000])
def test_nesting_depth_is_limited(name, depth):
    inner = "[" * (depth - 1) + "]" * (depth - 1)
    Path(name).write_text(json.dumps(ROW | {"notes": "@"}).replace('"@"', inner))
    if depth == 50:
        assert read_examples(name) == [EXPECTED]
    else:
        with pytest.raises(EvaluationError, match="limit of 50 levels"):
            read_examples(name)


@pytest.mark.slow
@pytest.mark.parametrize("unreadable_path", ["custom", "custom/test", "custom/test/art.jsonl"])
def test_unreadable_path_is_reported(unreadable_path):
    save_table("custom/test/law.jsonl", [ROW])
    save_table("custom/test/art.jsonl", [ROW])
    Path(unreadable_path).chmod(0)
    try:
        failed = Process(
            *UNPRIVILEGED_PREFIX, *MODULE_COMMAND, "--data=custom", "--subsets=list"
        ).wait_for_exit(1)
    finally:
        Path(unreadable_path).chmod(0o700)
    assert "Permission denied" in failed.get_error_line() and unreadable_path in failed.err
