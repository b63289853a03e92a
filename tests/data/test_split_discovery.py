"""Every example of the requested split is loaded once, with its target, and no other is."""

import csv
import json
import shutil
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from datasets import Dataset

from rfs_dist import EvaluationError, evaluate
from tests.support.inputs import load, load_test_examples


def build_rows(name, count=3, **overrides):
    base_rows = ({"question": f"{name} {n}?", "choices": ["x", "y", "z"]} for n in range(count))
    return [row | {"answer": "ABCCB"[n * n % 5]} | overrides for n, row in enumerate(base_rows)]


def save_json_lines(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def load_texts(data, **flags):
    return [question.question for question in load_test_examples(data, **flags)]


def build_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for title, lines in sheets.items():
        sheet = workbook.create_sheet(title)
        for line in lines:
            sheet.append(line)
    return workbook


def test_a_scored_question_is_never_a_shot():
    save_json_lines("custom/law.jsonl", build_rows("law"))
    save_json_lines(
        "custom/law_dev.jsonl", build_rows("LAW", 1, choices=["z", "y", "x"]) + build_rows("dev", 1)
    )
    assert [q.question for [q] in load(data="custom", shots=1).shots.values()] == ["dev 0?"]
    with pytest.raises(EvaluationError, match="1 dev questions that are not among those scored"):
        load(data="custom", shots=2)


def test_mmlu_with_other_shots_loses_the_mmlu_title(mmlu):
    Path("custom").mkdir()
    shutil.copy(mmlu / "test/anatomy_test.csv", "custom")
    for shots, title in {"anatomy": "MMLU", "virology": "custom"}.items():
        shutil.copy(mmlu / f"dev/{shots}_dev.csv", "custom/anatomy_dev.csv")
        assert load(data="custom", shots=5).title == title


@pytest.mark.parametrize(
    ("answers", "targets"),
    [(["C", "B"], [2, 1]), (["yes", "No"], [0, 1]), (["2", "3"], [1, 2]), (["p", "qq"], [0, 1])],
)
def test_class_labels_are_decoded_by_name(answers, targets):
    labelled_rows = [build_rows(a, 1, choices=["Yes", "No", "Maybe"], answer=a)[0] for a in answers]
    Dataset.from_list(labelled_rows).class_encode_column("answer").save_to_disk("custom")
    assert [question.answer for question in load_test_examples("custom")] == targets


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("question,A,B,C,answer\nVitamin?,C,A,B,C", {"letter": 2, "text": 0}),
        ("question,choice0,choice1,choice2,answer\n1+1?,2,3,1,2", {"0": 2, "text": 0}),
    ],
)
def test_ambiguous_answer_format_requires_answers_from(text, targets):
    Path("q.csv").write_text(text)
    with pytest.raises(EvaluationError, match="or answers_from=text"):
        load(data="q.csv")
    for answers_from, gold in targets.items():
        assert load_test_examples("q.csv", columns=f"answers_from={answers_from}")[0].answer == gold


@pytest.mark.slow
def test_id_column_without_a_header_is_rejected(mmlu):
    for path in (mmlu / "test").iterdir():
        with path.open(newline="") as file, open("q.csv", "w", newline="") as copy:
            csv.writer(copy).writerows([f"id-{n}", *row] for n, row in enumerate(csv.reader(file)))
        with pytest.raises(EvaluationError, match="like ids or subjects"):
            load(data="q.csv")


@pytest.mark.parametrize(
    "names", ["test train_xl dev", "law_test_v2 law_train_v2", "testing training", "a/test a/dev"]
)
def test_split_name_variants_are_recognized(names):
    for name in names.split():
        save_json_lines(f"custom/{name}.jsonl", build_rows(name, 1))
    assert load_texts("custom") == [f"{names.split()[0]} 0?"]


@pytest.mark.parametrize("name", ["q.jsonl", "q.json", "q.xlsx"])
def test_several_splits_in_one_file(name):
    splits = {split: build_rows(split, 1) for split in ("train", "test")}
    save_json_lines("q.jsonl", [items[0] | {"split": split} for split, items in splits.items()])
    Path("q.json").write_text(json.dumps(splits))
    build_workbook(**{split: [[f"{split} 0?", "x", "y", "A"]] for split in splits}).save("q.xlsx")
    assert (load_texts(name), load_texts(name, split="train")) == (["test 0?"], ["train 0?"])
    assert load(data=name).exclusion_counts == {"another split": 1}
    with pytest.raises(EvaluationError, match="no 'dev' rows"):
        load(data=name, split="dev")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test-0-of-3", "test-2-of-3"], "should be 3 files"),
        (["test-0-of-1", "test-0-of-2", "test-1-of-2"], "should be 1 or 2 files"),
        (["quiz_v1", "quiz_v2"], "3 questions in common"),
    ],
)
def test_missing_or_duplicate_shards_are_rejected(names, message):
    for name in names:
        save_json_lines(f"custom/{name}.jsonl", build_rows("same"))
    with pytest.raises(EvaluationError, match=message):
        load(data="custom")


def test_unused_files_are_reported(book_dir, capsys):
    for name in ("law.jsonl", "science/bio.jsonl", "art.xls", ".git/x.csv"):
        save_json_lines(f"custom/{name}", build_rows(name))
    evaluate(local_dir=book_dir, data="custom")
    assert "Files not used: art.xls, science/bio.jsonl.\n" in capsys.readouterr().err


def test_shared_passage_is_added_to_each_example():
    Path("q.json").write_text(
        json.dumps({"passage": "Once.", "name": "x", "items": build_rows("q", 2)})
    )
    lines = [["passage", "question", "A", "B", "answer"], ["Once.", "q 0?", "x", "y", "A"]]
    workbook = build_workbook(law=[*lines, [None, "q 1?", "x", "y", "B"]])
    workbook["law"].merge_cells("A2:A3")
    workbook.save("q.xlsx")
    assert load_texts("q.json") == load_texts("q.xlsx") == ["Once.\nq 0?", "Once.\nq 1?"]
    with pytest.raises(EvaluationError, match="passage=hypothesis"):
        load(data=save_json_lines("q.jsonl", build_rows("q", hypothesis="It is.")))


def test_formulas_rounding_and_unclosed_quotes():
    workbook = build_workbook(
        law=[["question", *"ABC", "answer"], ["Half?", 0.5, 2.5, "=1+1", "A"]]
    )
    workbook.save("q.xlsx")
    with pytest.raises(EvaluationError, match=r"a cell holds =1\+1"):
        load(data="q.xlsx")
    workbook["law"]["D2"] = "x"
    workbook["law"]["B2"].number_format = workbook["law"]["C2"].number_format = "0"
    workbook.save("q.xlsx")
    assert load_test_examples("q.xlsx")[0].choices == ("1", "3", "x")
    Path("q.tsv").write_text('question\tA\tB\tanswer\n"Hi?\tx\ty\tA\nIs it 5"\tx\ty\tB\n')
    with pytest.raises(EvaluationError, match="runs on into later rows"):
        load(data="q.tsv")


def test_custom_translations_are_separate_subsets_and_count_once():
    header = ["subject", "question", "A", "B", "answer"]
    sheets = {
        name: [header, *(["law", f"{name} {n}?", "x", "y", "AB"[n % 3 > 0]] for n in range(12))]
        for name in ("English", "German")
    }
    build_workbook(**sheets).save("q.xlsx")
    questions = load_test_examples("q.xlsx")
    assert {question.subset.name for question in questions} == {"English/law", "German/law"}
    assert len({question.cluster_id for question in questions}) == 12


def test_arrow_file_format_is_read():
    pd.DataFrame(build_rows("q", 1)).to_feather("q.arrow")
    assert load_texts("q.arrow") == ["q 0?"]
