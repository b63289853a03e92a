import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import weakref
import zipfile
from pathlib import Path

import pytest
import torch

from rfs_dist import EvaluationError, evaluate, evaluate_sweep, load_result
from rfs_dist.backends import native
from rfs_dist.evaluation import progress
from rfs_dist.models.book import BOOK_REPOSITORY
from rfs_dist.prompts.encoder import PromptEncoder
from tests.support.inputs import MMLU, load_test_examples
from tests.support.models import build_book_model
from tests.support.processes import (
    MODULE_COMMAND,
    ROOT,
    Process,
    build_python_path,
    run_cli,
    start_ranks,
)
from tests.support.scripted_models import save_rows, save_scripted_model


@pytest.mark.slow
def test_book_script_command_line_is_accepted(hub, book_dir, mmlu_workdir):
    hub.publish(MMLU.name, mmlu_workdir / "cais/mmlu", commit=MMLU.revision)
    Path("qwen3").symlink_to(book_dir)
    process = run_cli("--device", "cpu", "--which_model", "reasoning", env=hub.environment)
    summary = (
        r"MMLU, high_school_mathematics only \(teacher-forced, 0-shot, chat\): "
        r"accuracy \d+/270 = \d+\.\d\d% in \d+\.\ds"
    )
    assert re.fullmatch(summary, process.out.splitlines()[-1])
    assert process.err.startswith("qwen3-0.6B-reasoning in float32 on 1 rank")


def test_output_files_match_the_documented_format(book_dir):
    process = run_cli("--local_dir", book_dir, "--data", "sample", "--shots", 1, "--rotate")
    assert max(map(len, process.out.splitlines()[:-1])) <= 80
    assert "not MMLU" in process.out.splitlines()[-1]
    [directory] = Path("runs").iterdir()
    results = json.loads((directory / "results.json").read_text())
    samples = [json.loads(line) for line in (directory / "samples.jsonl").read_text().splitlines()]

    assert [(s["subset"], s["index"], s["question"]) for s in samples] == [
        (example.subset.name, example.index, example.question)
        for example in load_test_examples("sample")
    ]
    for sample in samples:
        means = [
            total / count
            for total, count in zip(sample["logprobs"], sample["num_tokens"], strict=True)
        ]
        assert sample["scores"] == pytest.approx(means)
        assert sample["prediction"] == "ABCD"[means.index(max(means))]
    correct_count = sum(sample["gold"] == sample["prediction"] for sample in samples)
    expected = {
        "format_version": 3,
        "accuracy": correct_count / 40,
        "num_correct": correct_count,
        "num_examples": 40,
    }
    expected |= {
        "split": "test",
        "world_size": 1,
        "num_resumed": 0,
        "num_truncated": 0,
        "chance": 0.25,
    }
    assert {key: results[key] for key in expected} == expected
    assert list(results["by_subset"]) == results["subsets"]
    assert (
        sum(metrics["num_correct"] for metrics in results["by_category"].values()) == correct_count
    )
    assert 0 < results["timing"]["scoring_seconds"] < results["timing"]["total_seconds"]


RUNTIME_ERRORS = {
    "--device cuda:99": "--device cuda:99 is not available",
    "--model nobody/nothing --data sample": "Unknown --model 'nobody/nothing'",
    "--model step1.pth": "Unknown --model 'step1.pth'",
    "--split tests": "no 'tests' split, only test, validation, dev. Did you mean 'test'?",
    "--data sampel": "Did you mean 'sample'?",
    "--data sample --shots 6": "astronomy has 5 dev questions",
    "compare a b": "a is not a run directory",
}
USAGE_ERRORS = {
    "--subsets high_school_mathmatics": "Did you mean 'high_school_mathematics'?",
    "--device gpu": "Unknown --device 'gpu'",
    f"--model {__file__}": "Add --which_model",
    "--protocol book --shots 1": "takes no --shots",
    "--protocol cloze --rotate": "Drop --rotate",
    "--protocol leter": "Did you mean 'letter'?",
    "--tasks mmlu-pro": "Did you mean 'mmlu_pro'?",
    "--tasks mmlu,mmmlu --data sample": "--data belongs to one task",
    "--tasks mmlu_pro --subsets stem": "Unknown subset 'stem' of MMLU-Pro",
    "--tasks mmlu_redux --shots 5": "no questions to take --shots from",
    "--tasks mmlu_pro --split val --shots 5": "give the answers away",
    "--split Dev --shots 5": "give the answers away",
    "--random_sample 0": "--random_sample must be",
    "--limit 0": "--limit must be",
    "--limit 2.5": "--limit must be",
    "--colour": "Unrecognized arguments",
    "--json --show_prompt": "scores nothing",
    "--batch_size 8": "sized by their tokens",
    "--model hf --num_fewshot 5": "`--shots N`",
    "--limit 0.1": "`--random_sample N`: that share of all of MMLU is 1404",
    "--tasks mmlu_anatomy": "`--tasks mmlu --subsets anatomy --protocol letter`",
    "--tasks mmlu_continuation": "`--tasks mmlu --subsets all --protocol cloze`",
    "--tasks piqa": "rfs-dist lm-eval",
}


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "message"), (RUNTIME_ERRORS | USAGE_ERRORS).items())
def test_invalid_command_prints_one_error_line_and_downloads_nothing(
    arguments, message, hub, book_dir
):
    hub.publish(BOOK_REPOSITORY, book_dir)
    process = run_cli(
        *arguments.split(), status=1 + (arguments in USAGE_ERRORS), env=hub.environment
    )
    assert message in process.get_error_line()
    assert (len(process.err.splitlines()), process.out, hub.get_downloaded_files()) == (1, "", [])


def test_json_output_equals_the_results_file(book_dir):
    arguments = ["--local_dir", book_dir, "--data", "sample", "--output", "out", "--json"]
    assert run_cli(*arguments).out == Path("out/results.json").read_text()


@pytest.mark.slow
def test_light_commands_do_not_import_torch(book_dir):
    evaluate(local_dir=book_dir, data="sample", output="run")
    for arguments in (
        ["--help"],
        ["--subsets", "list"],
        ["compare", "run", "run"],
        ["report", "run"],
    ):
        process = Process(
            sys.executable, "-X", "importtime", "-m", "rfs_dist", *arguments
        ).wait_for_exit()
        assert process.out
        assert not re.search(r"\| +torch$", process.err, re.MULTILINE)


@pytest.mark.slow
def test_book_model_does_not_import_transformers(book_dir):
    arguments = ["-m", "rfs_dist", "--local_dir", book_dir, "--data", "sample"]
    import_log = Process(sys.executable, "-X", "importtime", *arguments).wait_for_exit().err
    assert re.search(r"\| +torch$", import_log, re.MULTILINE)
    assert not re.search(r"\| +(transformers|datasets|torch\._dynamo)$", import_log, re.MULTILINE)


@pytest.mark.slow
def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_file(
    book_dir, large_question_file, monkeypatch, capsys
):
    master_fd, terminal_fd = pty.openpty()
    fcntl.ioctl(terminal_fd, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [*MODULE_COMMAND, "--local_dir", book_dir, "--data", "sample"]
    subprocess.run(command, stderr=terminal_fd, stdout=subprocess.DEVNULL, check=True)
    assert re.search(r"\r.*0/40", os.read(master_fd, 10_000).decode())

    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    evaluate(local_dir=book_dir, data=large_question_file, limit=40)
    log = capsys.readouterr().err
    assert "120/120 questions, 100% of the work" in log and "\r" not in log


@pytest.fixture
def checkpoints():
    Path("checkpoints").mkdir()
    paths = [Path(f"checkpoints/step{step}.pth") for step in (2, 10, 50, 100, 1000)]
    for seed, path in enumerate(paths):
        torch.save(build_book_model(seed=seed).state_dict(), path)
    return paths


@pytest.mark.slow
def test_sweep_matches_separate_runs_and_continues_after_a_corrupt_checkpoint(
    checkpoints, book_dir
):
    Path("checkpoints/step20.pth").write_bytes(checkpoints[0].read_bytes()[:5000])
    arguments = ["--model", *sorted(Path("checkpoints").iterdir()), "--which_model", "base"]
    arguments += ["--local_dir", book_dir, "--data", "sample", "--output", "sweep"]
    with start_ranks(2, *arguments) as processes:
        first_run = processes[0].wait_for_exit(1)
    assert "1 of 6 checkpoints failed: step20" in first_run.get_error_line()
    assert "step20.pth is cut short" in first_run.err
    rows = [line.split() for line in first_run.out.splitlines() if line.startswith("step")][:6]
    assert re.search(
        "scores highest, at .* clearly above guessing", " ".join(first_run.out.split())
    )
    assert [row[0] for row in rows] == [
        "step2",
        "step10",
        "step20",
        "step50",
        "step100",
        "step1000",
    ]
    assert rows[2][1] == "failed"
    for path in checkpoints:
        separate_result = evaluate(path, which_model="base", local_dir=book_dir, data="sample")
        assert load_result(Path("sweep", path.stem)).samples == separate_result.samples
    second_run = run_cli(*arguments, status=1)
    assert second_run.out == first_run.out and "Scoring" not in second_run.err
    results_by_name = json.loads(run_cli(*arguments, "--json", status=1).out)
    assert (
        "cut short" in results_by_name["step20"]["error"]
        and results_by_name["step1000"]["num_examples"] == 40
    )


@pytest.mark.slow
def test_sweep_tokenizes_once_and_keeps_one_model_in_memory(checkpoints, book_dir, monkeypatch):
    encode, load, encoded, weight_refs = PromptEncoder.encode, native.try_load_resident, [], []

    def check_and_load_model(*arguments):
        assert not any(weight_ref() is not None for weight_ref in weight_refs)
        model = load(*arguments)
        weight_refs.append(weakref.ref(model.model.lm_head.weight))
        return model

    monkeypatch.setattr(native, "try_load_resident", check_and_load_model)
    monkeypatch.setattr(
        PromptEncoder, "encode", lambda self, items: encoded.extend(items) or encode(self, items)
    )
    results = evaluate_sweep(
        "checkpoints/*.pth", which_model="base", local_dir=book_dir, data="sample"
    )
    assert list(results) == [path.stem for path in checkpoints]
    assert (len(encoded), len(weight_refs)) == (40, 5)


def test_api_rejects_an_empty_sweep_and_download_only():
    with pytest.raises(EvaluationError, match="given no models"):
        evaluate_sweep(Path().glob("*.pth"))
    with pytest.raises(EvaluationError, match="Drop download_only"):
        evaluate(download_only=True)


@pytest.mark.slow
def test_wheel_runs_outside_the_checkout(book_dir, tmp_path):
    Process(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT
    ).wait_for_exit()
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    environment = {"PYTHONPATH": build_python_path(tmp_path / "site")}
    process = Process(
        sys.executable, "-c", "import rfs_dist; print(rfs_dist.__file__)", env=environment
    )
    assert process.wait_for_exit().out.startswith(str(tmp_path / "site"))
    run_cli("--local_dir", book_dir, "--data", "sample", "--output", "out", env=environment)
    run_cli("report", "out", env=environment)
    assert "astronomy" in Path("report.html").read_text()


def test_non_utf_8_system_message_is_a_usage_error():
    assert "not UTF-8" in run_cli("--system", "caf\udce9", status=2).get_error_line()


def test_overlong_choice_fails_before_scoring(capsys):
    rows = [
        {"question": "Why " * n, "choices": ["a", "b"], "answer": "AB"[n % 2]} for n in range(2, 60)
    ]
    data = save_rows(*rows, {"question": "?", "choices": ["a", "b " * 200], "answer": "A"})
    with pytest.raises(EvaluationError, match="A choice of rows question 58"):
        evaluate(save_scripted_model(["x"], context_length=256), data=data, output="out")
    assert "Scoring" not in capsys.readouterr().err and not Path("out").exists()
