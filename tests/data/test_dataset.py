"""Loading a dataset from each kind of source, and selecting its subsets."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from rfs_dist import EvaluationError, load_result
from rfs_dist.data import Subset
from rfs_dist.tasks.mmlu import CATEGORIES, TEST_COUNTS
from tests.support.inputs import EXHAUSTIVE, MMLU, load, load_test_examples
from tests.support.models import write_hub_layout
from tests.support.processes import NO_BACKOFF_COMMAND, Process, find_free_port, run_cli


@pytest.mark.slow
def test_all_of_mmlu_from_each_directory_layout(mmlu, mmlu_workdir, tmp_path):
    from_csv = load(data=mmlu, shots=5)
    assert (from_csv.title, len(from_csv.subsets), len(from_csv.examples)) == ("MMLU", 57, 14_042)
    assert Counter(question.subset.name for question in from_csv.examples) == TEST_COUNTS
    assert sum(question.choices.count("None") for question in from_csv.examples) == 10

    by_subject = shutil.copytree(mmlu_workdir / "cais/mmlu", tmp_path / "copy")
    (by_subject / "all").rename(by_subject / "auxiliary_train")
    for path in (by_subject / "auxiliary_train").iterdir():
        path.rename(path.with_name("train-00000-of-00001.parquet"))
    for directory in (mmlu_workdir / "cais/mmlu", by_subject):
        other = load(data=directory, shots=5)
        assert (other.title, other.examples, other.shots) == (
            "MMLU",
            from_csv.examples,
            from_csv.shots,
        )
    assert load_test_examples(mmlu / "test") == from_csv.examples


@pytest.mark.slow
def test_all_of_mmlu_from_the_hub_then_cached_then_offline(hub, mmlu, mmlu_workdir, book_dir):
    hub.publish(MMLU.name, mmlu_workdir / "cais/mmlu", commit=MMLU.revision)
    arguments = [
        "--local_dir",
        book_dir,
        "--subsets",
        "all",
        "--protocol",
        "cloze",
        "--output",
        "out",
    ]
    limit = 10_000 if EXHAUSTIVE else 5
    arguments += ["--limit", limit]
    first = run_cli(*arguments, env=hub.environment)
    assert first.out.splitlines()[-1].startswith(
        f"MMLU, all 57 subjects, first {limit:,} of each (cloze, 0-shot, no chat): accuracy "
    )
    assert hub.get_downloaded_files() == ["all/test-00000-of-00001.parquet"]
    assert all(MMLU.revision in path for _, path in hub.requests if "mmlu" in path)
    result = load_result("out")
    assert (len(result.subsets), result.num_examples) == (57, 14_042 if EXHAUSTIVE else 285)
    expected = load_test_examples(mmlu, limit=limit)
    assert [s.question for s in result.samples] == [q.question for q in expected]

    hub.requests.clear()
    for offline in ("0", "1"):  # the finished run is only recognised if the questions are the same
        assert (
            run_cli(*arguments, env={**hub.environment, "HF_HUB_OFFLINE": offline}).out == first.out
        )
    assert hub.requests == []


@pytest.mark.slow
def test_custom_hub_dataset(hub, book_dir, tmp_path):
    directory = write_hub_layout(tmp_path / "quiz", {"test": load_test_examples("sample")})
    hub.publish("someone/quiz", directory)
    arguments = ["--local_dir", book_dir, "--data", "someone/quiz"]
    missing = run_cli(*arguments, "--split", "tset", status=1, env=hub.environment)
    assert "no 'tset' split" in missing.get_error_line()
    assert (
        run_cli(*arguments, env=hub.environment)
        .out.splitlines()[-1]
        .startswith("quiz, all 5 subjects")
    )
    run_cli(*arguments, "--download_only", env=hub.environment)
    hub.requests.clear()
    run_cli(*arguments, env=hub.environment)
    assert hub.requests == []


@pytest.mark.slow
def test_an_unreachable_hub_names_the_flags(hub, book_dir):
    unreachable_environment = {
        **hub.environment,
        "HF_ENDPOINT": f"http://127.0.0.1:{find_free_port()}",
    }
    failed = Process(
        *NO_BACKOFF_COMMAND, "--local_dir", book_dir, env=unreachable_environment
    ).wait_for_exit(1)
    assert "--data and --model" in failed.get_error_line()
    assert (failed.out, len(failed.err.splitlines())) == ("", 1)


def test_subsets_keep_their_order_without_duplicates():
    data = load(data="sample", subsets="Nutrition, stem,astronomy,formal-logic", limit=2)
    assert [subset.name for subset in data.subsets] == [
        "nutrition",
        "astronomy",
        "elementary_mathematics",
        "formal_logic",
    ]
    assert [question.index for question in data.examples] == [0, 1] * 4
    assert [len(subjects) for subjects in CATEGORIES.values()] == [19, 13, 12, 13]


def test_only_mmlu_has_the_mmlu_title(tmp_path):
    assert "not MMLU" in load(data="sample").title
    (tmp_path / "mmlu").mkdir()
    (tmp_path / "mmlu" / "anatomy_test.csv").write_text("Q,a,b,c,d,A\n")
    assert load(data=tmp_path / "mmlu").title == "mmlu (not verified as MMLU)"


def test_directory_of_tables(tmp_path):
    directory = tmp_path / "custom"
    directory.mkdir()
    for name in (
        "law.csv",
        "law_dev.csv",
        "art.csv",
        "art_dev.csv",
        "~$law.csv",
        "._art.csv",
        "notes.txt",
    ):
        (directory / name).write_text(f"From {name},a,b,A\n")
    data = load(data=directory, shots=1)
    assert [question.question for question in data.examples] == ["From art.csv", "From law.csv"]
    assert data.shots[Subset("law")][0].question == "From law_dev.csv"
    with pytest.raises(EvaluationError, match="no 'dev' split"):
        load(data=directory / "law.csv", shots=1)
    shutil.copy(directory / "law.csv", directory / "law.tsv")
    with pytest.raises(EvaluationError, match="would count twice"):
        load(data=directory)


@pytest.mark.parametrize(
    ("scored", "others"),
    [
        (["test"], ["train", "valid"]),
        (["test_data"], ["train_data", "dev_data"]),
        (["test-00000-of-00001"], ["train-00000-of-00001"]),
        (["dev_ops", "law"], []),
    ],
)
def test_other_splits_never_count_as_test_questions(scored, others):
    for name in scored + others:
        Path(f"{name}.csv").write_text(f"{name},a,b,A\n")
    assert [question.question for question in load_test_examples(".")] == scored


def test_directory_saved_by_datasets(tmp_path):
    from datasets import ClassLabel, Dataset, DatasetDict

    rows = Dataset.from_list([{"question": "Q", "choices": ["None", "b", "c"], "answer": 1}])
    rows = rows.cast_column("answer", ClassLabel(names=list("ABC")))
    DatasetDict(test=rows, dev=rows.map(lambda _: {"question": "R"})).save_to_disk(
        tmp_path / "saved"
    )
    [question] = load(data=tmp_path / "saved", shots=1).examples
    assert (question.choices, question.answer) == (("None", "b", "c"), 1)
