import json
import shutil
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from rfs_dist import EvaluationError, compare, evaluate, evaluate_sweep
from rfs_dist.analysis.comparison import evaluate_gate
from tests.support.processes import run_cli
from tests.support.runs import build_rows, save_letter_run


@cache
def evaluate_counts(gain_count, loss_count, total, max_drop):
    differences = [1] * gain_count + [-1] * loss_count + [0] * (total - gain_count - loss_count)
    return evaluate_gate(differences, None, max_drop)


def simulate_pass_rate(total, gain_rate, loss_rate, max_drop, trial_count):
    rates = [gain_rate, loss_rate, 1 - gain_rate - loss_rate]
    tables = np.random.default_rng(0).multinomial(total, rates, trial_count)
    frequencies = Counter((gains, losses) for gains, losses, _ in tables.tolist())
    pass_count = sum(
        frequency * evaluate_counts(*counts, total, max_drop).passed
        for counts, frequency in frequencies.items()
    )
    return pass_count / trial_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("total", "gain_rate", "max_drop"),
    [(100, 0.05, 0.05), (400, 0, 0.01), (500, 0.1, 0.02), (2000, 0.01, 0.01), (3000, 0.002, 0.005)],
)
def test_false_pass_rate_at_the_margin(total, gain_rate, max_drop):
    assert simulate_pass_rate(total, gain_rate, gain_rate + max_drop, max_drop, 20_000) <= 0.03


def test_false_pass_rate_with_clustered_questions():
    generator, cluster_ids = np.random.default_rng(0), np.arange(150).repeat(4).tolist()
    trials = generator.choice([1, -1, 0], (4000, 150), p=[0.05, 0.1, 0.85])
    # The order of the questions does not matter, so each distinct trial is evaluated once.
    distinct_trials, frequencies = np.unique(np.sort(trials), axis=0, return_counts=True)
    passes = [
        evaluate_gate(trial, cluster_ids, 0.05).passed
        for trial in distinct_trials.repeat(4, axis=1).tolist()
    ]
    assert np.average(passes, weights=frequencies) <= 0.03


def test_num_needed_gives_the_planned_power():
    gate = evaluate_counts(10, 10, 200, 0.02)
    assert (gate.outcome, gate.assumed_difference) == ("undecided", 0)
    assert 0.75 < simulate_pass_rate(gate.num_needed, 0.05, 0.05, 0.02, 1000) < 0.85
    assert evaluate_counts(0, 0, evaluate_counts(0, 0, 40, 0.01).num_needed, 0.01).passed
    assert evaluate_counts(0, 100, 10_000, 0.01).num_needed is None


def test_num_needed_gives_the_planned_power_with_repeats():
    generator = np.random.default_rng(0)

    def draw_differences(count):
        rates = generator.beta(0.5, 0.5, count)
        return ((generator.binomial(16, rates) - generator.binomial(16, rates)) / 16).tolist()

    count = evaluate_gate(draw_differences(100), None, 0.02).num_needed
    passes = [evaluate_gate(draw_differences(count), None, 0.02).passed for _ in range(200)]
    assert 0.7 < np.mean(passes) < 0.97


@pytest.mark.slow
@pytest.mark.parametrize(
    ("correct_indices", "max_drop", "status", "expected"),
    [
        (range(1, 201), 2, 0, "Gate passed"),
        (range(150), 2, 3, "the whole interval is a drop of over 2 points"),
        (range(20, 220), 1, 3, "About 8,200 would decide, if the true difference is zero"),
    ],
)
def test_exit_status(correct_indices, max_drop, status, expected):
    save_letter_run("a", build_rows(400, range(200)))
    save_letter_run("b", build_rows(400, correct_indices))
    process = run_cli("compare", "a", "b", "--max_drop", max_drop, status=status)
    assert expected in " ".join(process.out.split())
    assert compare("a", "b", max_drop=max_drop).gate.passed == (status == 0)


def test_incomparable_runs_and_invalid_margins_are_rejected():
    a = save_letter_run("a", build_rows(50, range(25)) + build_rows(50, range(25), "law"))
    b = save_letter_run("b", build_rows(50, range(50)))
    with pytest.raises(EvaluationError, match="needs the same questions"):
        compare(a, b, max_drop=1)
    with pytest.raises(EvaluationError, match="asked alike"):
        compare(a, replace(a, settings=a.settings | {"shots": 5}), max_drop=1)
    for max_drop in (-1, float("nan")):
        with pytest.raises(EvaluationError, match="takes points"):
            compare(a, a, max_drop=max_drop)
    assert "two runs" in run_cli("compare", ".", "--max_drop", 1, status=2).get_error_line()


def test_bos_is_a_prompt_setting_only_if_it_changes_the_tokenizer():
    a = save_letter_run("a", build_rows(50, range(25)))
    b = replace(a, settings=a.settings | {"bos": False})
    assert compare(a, b, max_drop=50).gate.passed
    with pytest.raises(EvaluationError, match=r"asked alike.*--no_bos"):
        compare(a, replace(b, model=b.model | {"tokenizer_fingerprint": "other"}), max_drop=50)


def test_each_task_is_gated_separately():
    correct_counts = {"a/mmlu": 300, "a/gsm8k": 300, "b/mmlu": 300, "b/gsm8k": 200}
    for directory, count in correct_counts.items():
        save_letter_run(directory, build_rows(400, range(count)), task_name=Path(directory).name)
    records = json.loads(run_cli("compare", "a", "b", "--max_drop", 1, "--json", status=3).out)
    passed_by_task = {name: record["gate"]["passed"] for name, record in records.items()}
    assert passed_by_task == {"mmlu": True, "gsm8k": False}


@pytest.mark.slow
def test_partially_finished_commands_are_rejected(book_dir, monkeypatch):
    kwargs = {"which_model": "base", "local_dir": book_dir, "data": "sample", "limit": 1}
    checkpoint = book_dir / "qwen3-0.6B-base.pth"
    Path("broken.pth").write_bytes(b"truncated")
    trusted = evaluate(checkpoint, output="trusted", **kwargs)
    results = evaluate_sweep([checkpoint, "broken.pth"], output="new", **kwargs)
    for candidate in (results, [results], results["broken"]):
        with pytest.raises(EvaluationError, match=r"one failed.*broken"):
            compare(trusted, candidate, max_drop=99)
    assert compare(trusted, list(results.values())).difference == 0

    Path("new/sweep.json").unlink()  # as if the sweep had been interrupted
    shutil.copytree("trusted", "extended")
    evaluate_sweep([checkpoint, "broken.pth"], output="extended", **kwargs)
    shutil.copytree("trusted", "interrupted")
    interrupt = Mock(side_effect=KeyboardInterrupt)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("rfs_dist.evaluation.job.NativeBackend", interrupt)
        evaluate_sweep([checkpoint, "broken.pth"], output="interrupted", **kwargs)
    for candidate in ("new", ["new"], {"latest": "new"}, "extended", "interrupted"):
        with pytest.raises(EvaluationError, match="no sweep"):
            compare(trusted, candidate, max_drop=99)
    assert compare(trusted, "extended/results.json", max_drop=99).gate.passed
    assert compare(trusted, f"new/{checkpoint.stem}", max_drop=99).gate.passed

    for task_name in ("mmlu", "gsm8k"):
        shutil.copytree("trusted", f"tasks/{task_name}")
    Path("tasks/gsm8k/results.json").unlink()
    with pytest.raises(EvaluationError, match="gsm8k is unfinished"):
        compare(trusted, "tasks", max_drop=99)
    shutil.rmtree("tasks/gsm8k")  # as if the task had never started
    path = Path("tasks/mmlu/results.json")
    path.write_text(path.read_text().replace('"tasks": []', '"tasks": ["mmlu", "gsm8k"]'))
    with pytest.raises(EvaluationError, match="lacks gsm8k"):
        compare(trusted, "tasks", max_drop=99)


def test_rejected_sweep_leaves_a_run_usable_by_a_gate(book_dir):
    kwargs = {"which_model": "base", "local_dir": book_dir, "data": "sample", "limit": 1}
    evaluate(output="run", **kwargs)
    errors = evaluate_sweep(sorted(book_dir.glob("*.pth")), output="run", shots=1, **kwargs)
    assert all("differs in: shots" in str(error) for error in errors.values())
    assert compare("run", "run", max_drop=99).gate.passed
