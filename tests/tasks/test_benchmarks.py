"""MMLU-Pro, MMLU-Redux and MMMLU, on their real rows and on a mock hub."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from datasets import Dataset
from scipy.stats import binomtest

from rfs_dist import EvaluationError, evaluate, load_result
from rfs_dist.evaluation.headlines import describe_dataset
from rfs_dist.tasks.registry import TASKS
from tests.support.inputs import load, load_test_examples
from tests.support.models import write_hub_layout
from tests.support.processes import ROOT, run_cli

LANGUAGES = ("DE_DE", "FR_FR")

MMLU_TASKS = ("mmlu", "mmlu_pro", "mmlu_redux", "mmmlu")


def write_card(directory, configs):
    """Write a dataset card. `configs` holds each config's file pattern by split."""

    entries = [
        {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in splits.items()]}
        for name, splits in configs.items()
    ]
    (directory / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': entries})}---\n")
    return directory


def write_mmlu_pro(directory):
    (directory / "data").mkdir(parents=True)
    for split, count in (("test", 3), ("validation", 2)):
        rows = [
            {
                "question": f"{category} {split} {n}?",
                "options": [f"option {k}" for k in range(10 - n)] + ["N/A"] * n,
                "answer": "ABCDEFGHIJ"[9 - n],
                "answer_index": 9 - n,
                "category": category,
            }
            for category in ("philosophy", "computer science")
            for n in range(count)
        ]
        pq.write_table(
            pa.Table.from_pylist(rows), directory / f"data/{split}-00000-of-00001.parquet"
        )
    return write_card(directory, {"default": {s: f"data/{s}-*" for s in ("test", "validation")}})


def write_mmlu_redux(directory):
    error_types = [("ok", None), ("bad_options_clarity", None), ("wrong_groundtruth", "3")]
    for subject in ("anatomy", "virology"):
        rows = [
            {"question": f"{subject} {n}?", "choices": list("wxyz"), "answer": 1}
            | {"error_type": error_type, "correct_answer": correction}
            for n, (error_type, correction) in enumerate(error_types)
        ]
        Dataset.from_list(rows).save_to_disk(directory / subject)
    return write_card(
        directory, {name: {"test": f"{name}/data-*"} for name in ("anatomy", "virology")}
    )


def write_mmmlu(directory):
    (directory / "test").mkdir(parents=True)
    files = {name: f"test/mmlu_{name.replace('_', '-')}.csv" for name in LANGUAGES}
    for language, name in files.items():
        with (directory / name).open("w", newline="") as file:
            rows = [
                [
                    n,
                    f"{language} {q.question}",
                    *q.choices[:3],
                    "None",
                    "ABCD"[q.answer],
                    q.subset.name,
                ]
                for n, q in enumerate(load_test_examples("sample"))
            ]
            csv.writer(file).writerows([["", "Question", *"ABCD", "Answer", "Subject"], *rows])
    configs = {name: {"test": path} for name, path in files.items()}
    return write_card(directory, {"default": {"test": "test/*.csv"}} | configs)


@pytest.fixture
def mmlu_hub(hub, tmp_path):
    directories = {
        "mmlu": write_hub_layout(tmp_path / "mmlu", {"test": load_test_examples("sample")}),
        "mmlu_pro": write_mmlu_pro(tmp_path / "pro"),
        "mmlu_redux": write_mmlu_redux(tmp_path / "redux"),
        "mmmlu": write_mmmlu(tmp_path / "mmmlu"),
    }
    for name, directory in directories.items():
        repository = TASKS[name].data_source.benchmark.repository
        hub.publish(repository.name, directory, commit=repository.revision)
    return hub


def test_all_of_mmlu_pro(benchmarks):
    directory = benchmarks / "TIGER-Lab/MMLU-Pro"
    rows = pq.read_table(next(directory.glob("data/test-*"))).to_pylist()
    data = load(tasks="mmlu_pro", data=directory)
    assert (data.title, len(data.examples), len(rows)) == ("MMLU-Pro", 12_032, 12_032)
    assert Counter(
        (q.subset.name, q.question, q.choices, q.answer) for q in data.examples
    ) == Counter(
        (row["category"], row["question"], tuple(row["options"]), row["answer_index"])
        for row in rows
    )
    assert sum(len(q.choices) == 1 for q in data.examples) == 5


def test_all_of_mmlu_redux(benchmarks):
    path = benchmarks / "mmlu_redux.jsonl"
    expected, excluded_count, corrected_count = [], 0, 0
    for row in map(json.loads, path.read_bytes().splitlines()):
        error_type = re.sub("[^a-z]", "", row["error_type"].lower())
        cell = {"ok": row["answer"], "wronggroundtruth": row["correct_answer"]}.get(error_type)
        if re.fullmatch("[0-3A-D]", target := str(cell).strip().removesuffix(".0").upper()):
            gold = "0123ABCD".index(target) % 4
            expected.append((row["subject"], row["question"], gold))
            corrected_count += error_type != "ok" and gold != int(row["answer"])
        else:
            excluded_count += 1
    data = load(tasks="mmlu_redux", data=path)
    assert sorted((q.subset.name, q.question, q.answer) for q in data.examples) == sorted(expected)
    assert (data.title, len(expected), excluded_count) == ("MMLU-Redux", 5432, 268)
    assert (sum(data.exclusion_counts.values()), data.num_corrected) == (
        excluded_count,
        corrected_count,
    )


@pytest.mark.slow
def test_four_tasks_from_the_hub_with_one_load(mmlu_hub, book_dir):
    arguments = ["--local_dir", book_dir, "--tasks", ",".join(MMLU_TASKS), "--output", "out"]
    first = run_cli(*arguments, env=mmlu_hub.environment)
    assert first.err.count("Scoring on the") == 1
    assert [line.split(" (")[0] for line in first.out.splitlines()[-4:]] == [
        "MMLU, 5 of 57 subjects",
        "MMLU-Pro, 2 of 14 subjects",
        "MMLU-Redux, 2 of 57 subjects",
        "MMMLU, DE_DE, FR_FR, 5 of 57 subjects",
    ]
    assert not any("validation" in name for name in mmlu_hub.get_downloaded_files())
    requested_paths = [path for _, path in mmlu_hub.requests if "datasets" in path]
    assert (
        requested_paths
        and [path for path in requested_paths if not re.search("/[0-9a-f]{40}", path)] == []
    )
    mmlu, pro, redux, mmmlu = (load_result(Path("out", name)) for name in MMLU_TASKS)

    assert mmlu.by_category and not pro.by_category  # though both have a "philosophy"
    assert [(len(s.choices), s.gold) for s in pro.samples[:3]] == [(10, "J"), (9, "I"), (8, "H")]
    assert [(s.index, s.gold) for s in redux.samples] == [(0, "B"), (2, "D")] * 2
    assert (redux.data["left_out"], redux.data["num_corrected"]) == ({"unclear choices": 2}, 2)
    assert "subjects: 2, for unclear choices (2). Scored with a corrected" in first.out
    for language in LANGUAGES:
        samples = [s for s in mmmlu.samples if s.question.startswith(language)]
        assert mmmlu.by_config[language]["num_correct"] == sum(s.is_correct for s in samples)
        assert [s.original for s in samples] == [
            f"{q.subset.name}/{q.index}" for q in load_test_examples("sample")
        ]
        assert len(samples) == 40 and all(s.choices[3] == "None" for s in samples)

    mmlu_hub.requests.clear()
    assert run_cli(*arguments, env=mmlu_hub.environment).out == first.out
    assert mmlu_hub.requests == []
    run_cli("report", "out")
    assert {path.name for path in Path().glob("*.html")} == {f"report-{n}.html" for n in MMLU_TASKS}


@pytest.mark.slow
def test_one_language_fetches_one_file(mmlu_hub, book_dir):
    arguments = ["--local_dir", book_dir, "--tasks", "mmmlu", "--data_config"]
    assert "MMMLU, FR_FR," in run_cli(*arguments, "fr-fr", env=mmlu_hub.environment).out
    assert mmlu_hub.get_downloaded_files() == ["README.md", "test/mmlu_FR-FR.csv"]
    failed = run_cli(*arguments, "FR_FX", status=1, env=mmlu_hub.environment)
    assert "Did you mean 'FR_FR'?" in failed.get_error_line()


def test_mmlu_pro_takes_its_shots_from_validation(tmp_path):
    data = load(
        tasks="mmlu_pro", data=write_mmlu_pro(tmp_path / "pro"), subsets="philosophy", shots=2
    )
    [shots] = data.shots.values()
    assert [shot.question for shot in shots] == [
        "philosophy validation 0?",
        "philosophy validation 1?",
    ]


def test_custom_data_with_an_mmlu_subject_gets_no_groups(book_dir):
    Path("quiz").mkdir()
    for subject in ("philosophy", "cooking"):
        Path(f"quiz/{subject}.csv").write_text("Q,a,b,c,d,A\n")
    assert evaluate(local_dir=book_dir, data="quiz").by_category == {}
    with pytest.raises(EvaluationError, match="Unknown subset 'humanities'"):
        load(data="quiz", subsets="humanities")


@pytest.fixture
def three_configs():
    """Write three configs with the same subject, each with a test file and a dev file."""
    names = ("easy", "hard", "odd")
    for name in names:
        Path("quiz", name).mkdir(parents=True)
        for split in ("test", "dev"):
            rows = "".join(f"{name} {split} {n}?,yes,no,A,law\n" for n in range(4))
            Path("quiz", name, f"{split}.csv").write_text(f"question,A,B,answer,subject\n{rows}")
    write_card(Path("quiz"), {n: {s: f"{n}/{s}.csv" for s in ("test", "dev")} for n in names})


def test_headline_names_the_configs(three_configs, book_dir):
    def describe_run(**flags):
        result = evaluate(local_dir=book_dir, data="quiz", **flags)
        return describe_dataset(result), result.num_examples

    assert describe_run(data_config="hard") == ("quiz, 1 of 3 configs (hard), law", 4)
    Path("quiz/odd/dev.csv").unlink()
    assert describe_run() == ("quiz, all 3 configs, law", 12)
    Path("quiz/odd/test.csv").unlink()
    assert describe_run() == ("quiz, 2 of 3 configs (easy, hard), law", 8)
    with pytest.raises(EvaluationError, match="no 'test' split"):
        describe_run(data_config="odd")


def test_configs_that_are_not_translations_are_independent(three_configs, book_dir):
    result = evaluate(local_dir=book_dir, data="quiz")
    expected = binomtest(result.num_correct, 12).proportion_ci(method="wilson")
    assert (result.ci_low, result.ci_high) == pytest.approx(expected)


def test_a_task_is_one_short_file():
    for name in TASKS:
        assert len((ROOT / f"rfs_dist/tasks/{name}.py").read_text().splitlines()) < 60
