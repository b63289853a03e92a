"""Load and continue run directories that earlier releases wrote."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from rfs_dist import EvaluationError, compare, evaluate, evaluate_sweep, grade, load_result, report
from tests.support.inputs import get_sample_scores
from tests.support.models import build_book_model
from tests.support.processes import run_cli, snapshot_directory
from tests.support.releases import assert_loads_all_values, extract_release
from tests.support.scripted_models import CHATML, save_rows, save_scripted_model

ROWS = [{"problem": f"Problem {index}?", "answer": "072" if index else "72"} for index in range(4)]


@pytest.fixture(scope="module")
def run_format_1(tmp_path_factory):
    return extract_release("5d1dd06", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def run_format_2(tmp_path_factory):
    return extract_release("a9c836c", tmp_path_factory.mktemp("release"))


def revert_to_unfinished(journal_line):
    """Replace the results and the merged journal in out/ with one rank's `journal_line`."""
    Path("out/journal/rank0-0123456789ab.jsonl").write_text(json.dumps(journal_line) + "\n")
    for name in ("journal/complete.jsonl", "results.json", "samples.jsonl"):
        Path("out", name).unlink()


def test_format_1_fixture_loads_all_values():
    result = assert_loads_all_values(Path(__file__).parent / "format_1", format_version=1)
    assert next(iter(result.readings.values()))["accuracy"] == result.accuracy


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"rotate": True, "protocol": "letter", "shots": 2},
        {"protocol": "cloze", "which_model": "reasoning"},
        {"protocol": "book"},
    ],
)
def test_format_1_run_matches_a_new_run_and_is_unmodified(flags, run_format_1, book_dir):
    flags = {"local_dir": book_dir, "data": "sample", **flags}
    arguments = [f"--{name}" + f"={value}" * (value is not True) for name, value in flags.items()]
    run_format_1(*arguments)
    [directory] = Path("runs").iterdir()
    old = assert_loads_all_values(directory, format_version=1)
    new, original_files = evaluate(**flags, output="new"), snapshot_directory("runs")
    np.testing.assert_allclose(get_sample_scores(new), get_sample_scores(old), atol=1e-4, rtol=0)
    assert old.readings == {name: new.readings[name] for name in new.readings if name != "letter"}
    assert old.gold_bits_per_byte == pytest.approx(new.gold_bits_per_byte, abs=1e-4)
    assert old.run_id == new.run_id

    comparison = compare(old, new)
    assert (comparison.num_examples, comparison.flipped) == (40, [])
    assert (comparison.differing_settings, list(comparison.readings)) == ({}, list(old.readings))
    report(directory, "new", output="report.html")
    assert "exactly the same questions right" in Path("report.html").read_text()
    assert "finished already" in run_cli(*arguments).err
    assert snapshot_directory("runs") == original_files


@pytest.mark.slow
def test_format_1_run_is_not_rewritten_with_new_categories(run_format_1, book_dir):
    Path("custom.csv").write_text("question,A,B,answer,subject\nQ,a,b,A,anatomy\nR,a,b,B,mine\n")
    arguments = ["--local_dir", book_dir, "--data=custom.csv", "--output=out"]
    run_format_1(*arguments)
    original_files = snapshot_directory("out")
    run_cli(*arguments)
    assert snapshot_directory("out") == original_files
    assert list(assert_loads_all_values("out", format_version=1).by_category) == ["stem"]


@pytest.mark.slow
def test_format_1_sweep_is_extended(run_format_1, book_dir):
    arguments = [
        "--model=step*.pth",
        "--which_model=base",
        "--local_dir",
        book_dir,
        "--data=sample",
    ]
    for step in (2, 10):
        torch.save(build_book_model(seed=step).state_dict(), f"step{step}.pth")
    run_format_1(*arguments, "--output=sweep")
    original_files = snapshot_directory("sweep")
    torch.save(build_book_model(seed=30).state_dict(), "step30.pth")
    assert run_cli(*arguments, "--output=sweep").err.count("Scoring on") == 1
    assert original_files.items() < snapshot_directory("sweep").items()
    for name in ("step2", "step10"):
        assert_loads_all_values(Path("sweep", name), format_version=1)
    run_cli("report", "sweep", "--output=table.csv")
    assert all(name in Path("table.csv").read_text() for name in ("step2", "step10", "step30"))


@pytest.mark.slow
def test_format_1_unfinished_run_keeps_its_scores(run_format_1, book_dir, large_question_file):
    arguments = ["--local_dir", book_dir, "--data", large_question_file, "--output=out"]
    run_format_1(*arguments)
    expected = load_result("out")
    line = json.loads(Path("out/journal/complete.jsonl").read_text())
    revert_to_unfinished({"batch": line["batch"][::2]})

    assert "There is no letter reading" in run_cli(*arguments).out
    result = load_result("out")
    assert (result.num_resumed, get_sample_scores(result)[::2]) == (
        300,
        get_sample_scores(expected)[::2],
    )
    np.testing.assert_allclose(
        get_sample_scores(result), get_sample_scores(expected), atol=1e-4, rtol=0
    )
    assert "finished already" in run_cli(*arguments).err


@pytest.mark.slow
def test_format_2_run_keeps_its_metrics_and_is_regraded_for_comparison(run_format_2):
    model, data = save_scripted_model([r"\boxed{72}"]), save_rows(*ROWS)
    arguments = ["--model", model, "--data", data, "--temperature=0.1", "--repeats=2"]
    run_format_2(*arguments, "--output=old")
    original_files, old = (
        snapshot_directory("old"),
        assert_loads_all_values("old", format_version=2),
    )
    assert (old.accuracy, old.grader) == (0.25, {"name": "boxed", "version": 1})

    new = evaluate(model, data=data, temperature=0.1, repeats=2, output="new")
    assert new.run_id == old.run_id and grade("old").samples == new.samples
    comparison = compare("old", "new", max_drop=99)
    assert (comparison.accuracy_a, comparison.differing_settings, comparison.gate.passed) == (
        1,
        {},
        True,
    )
    assert "graded again" in run_cli("compare", "old", "new").out.replace("\n", " ")
    sweep = compare({"old": "old", "new": "new"})
    assert sweep.checkpoints["old"].accuracy == 1 and "graded again" in sweep.notes[0]
    assert "graded again" in report("old", "new")[0].read_text()

    repeated = run_cli(*arguments, "--output=old")
    assert "4/4" in repeated.out and "its files are unchanged" in repeated.err
    assert "1/4" in run_cli(*arguments, "--output=old", "--grader=boxed").out
    assert snapshot_directory("old") == original_files


@pytest.mark.slow
def test_format_2_cut_off_reasoning_survives_regrading(run_format_2):
    model = save_scripted_model([r"\boxed{72}", "</think>"], template=CHATML + "<think>\n")
    arguments = ["--model", model, "--data", save_rows(ROWS[0]), "--chat", "--max_new_tokens=1"]
    run_format_2(*arguments, "--output=old")
    assert (load_result("old").accuracy, grade("old", output="new").accuracy) == (1, 0)
    assert grade("new").accuracy == 0


@pytest.mark.slow
def test_format_2_prompt_change_is_detected_by_gate_and_sweep(run_format_2):
    template = CHATML + "<think>{% if not enable_thinking %}</think>{% endif %}"
    for name in "ab":
        save_scripted_model(["x"], directory=name, template=template)
    Path("b/config.json").write_text(Path("a/config.json").read_text() + " ")
    run_format_2("--model=a", "--data", save_rows(*ROWS), "--chat", "--output=old")
    new = evaluate("b", data="rows.jsonl", chat=True)
    with pytest.raises(EvaluationError, match="applied the chat template"):
        compare("old", new, max_drop=99)
    errors = evaluate_sweep(["a", "b"], data="rows.jsonl", chat=True, output="old")
    assert all("applied the chat template" in str(error) for error in errors.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--data=problems", "--shots=1", "--max_new_tokens=5", "--temperature=1"],
        ["--data=sample", "--limit=2", "--which_model=reasoning", "--think=0,4"],
        ["--data=sample", "--limit=2", "--which_model=reasoning"],
    ],
)
def test_format_2_unfinished_run_resumes(flags, run_format_2, book_dir):
    Path("problems").mkdir()
    save_rows(*ROWS[1:], name="problems/sums.jsonl")
    save_rows(ROWS[0], name="problems/sums_dev.jsonl")
    arguments = ["--local_dir", book_dir, "--output=out", *flags]
    run_format_2(*arguments)
    expected = assert_loads_all_values("out", format_version=2)
    line = json.loads(Path("out/journal/complete.jsonl").read_text())
    revert_to_unfinished(line | {"batch": line["batch"][:2]})

    run_cli(*arguments)
    result = load_result("out")
    assert result.num_resumed == 2
    for old, new in zip(expected.samples, result.samples, strict=True):
        assert new.scores == pytest.approx(old.scores, abs=1e-4)
        expected_texts = [completion["text"] for completion in old.completions or ()]
        assert [completion["text"] for completion in new.completions or ()] == expected_texts
