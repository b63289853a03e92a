"""Resuming and locking: no finished batch is lost, and no stale result is returned."""

import os
import random
import shutil
import signal
import time
from pathlib import Path

import filelock
import pytest
import torch

from rfs_dist import EvaluationError, evaluate, load_result
from rfs_dist.evaluation import workload
from tests.support.inputs import EXHAUSTIVE, get_sample_scores
from tests.support.models import build_book_model
from tests.support.processes import (
    MODULE_COMMAND,
    Process,
    count_journaled_examples,
    run_cli,
    snapshot_directory,
    start_ranks,
    wait_until,
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5 if EXHAUSTIVE else 1))
def test_run_resumes_after_kills_with_changing_world_size(seed, job_arguments, reference_samples):
    generator, world_size, journaled_count = random.Random(seed), 0, 0
    for attempt in range(5):
        world_size = generator.choice([other for other in (1, 2, 3) if other != world_size])
        is_last = attempt == 4
        with start_ranks(
            world_size, *job_arguments, env={"PAUSE": 0 if is_last else 0.5}
        ) as processes:
            if is_last:
                for process in processes:
                    process.wait_for_exit()
            elif attempt == 1:  # during start-up
                time.sleep(generator.uniform(0, 3 if EXHAUSTIVE else 1))
            else:
                wait_until(
                    lambda journaled_count=journaled_count: (
                        count_journaled_examples("out") > journaled_count
                    )
                )
                time.sleep(generator.uniform(0, 0.2))
        if not is_last:
            assert count_journaled_examples("out") >= journaled_count
            if attempt == 2:
                newest = max(Path("out/journal").iterdir(), key=os.path.getmtime)
                os.truncate(newest, max(0, newest.stat().st_size - generator.randint(2, 200)))
            journaled_count = count_journaled_examples("out")
    result = load_result("out")
    assert (result.samples, result.num_resumed, result.world_size) == (
        reference_samples,
        journaled_count,
        world_size,
    )
    assert 0 < journaled_count < len(reference_samples)


@pytest.mark.slow
def test_finished_run_is_not_scored_again(job_arguments, reference_samples):
    first, original_files, repeated = (
        run_cli(*job_arguments),
        snapshot_directory("out"),
        run_cli(*job_arguments),
    )
    assert (repeated.out, snapshot_directory("out")) == (first.out, original_files)
    assert "Scoring" in first.err and "Scoring" not in repeated.err
    Path("out/samples.jsonl").write_text("damaged")
    run_cli(*job_arguments)
    assert (load_result("out").samples, load_result("out").num_resumed) == (reference_samples, 600)


@pytest.mark.slow
def test_overwritten_checkpoint_never_returns_stale_scores(book_dir):
    arguments = ["--model", "latest.pth", "--which_model", "base", "--local_dir", book_dir]
    arguments += ["--data", "sample"]
    model = build_book_model()
    torch.save(model.state_dict(), "latest.pth")
    original_stat = os.stat("latest.pth")
    run_cli(*arguments)
    [old_directory] = Path("runs").iterdir()
    model.trf_blocks[1].ff.fc2.weight.data[40, 7] += 1  # one value in the middle of the file
    torch.save(model.state_dict(), "latest.pth")
    os.utime("latest.pth", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert os.stat("latest.pth").st_size == original_stat.st_size

    assert (
        "differs in: weights"
        in run_cli(*arguments, "--output", old_directory, status=1).get_error_line()
    )
    run_cli(*arguments)
    [new_directory] = set(Path("runs").iterdir()) - {old_directory}
    assert load_result(new_directory).num_resumed == 0
    assert get_sample_scores(load_result(new_directory)) != get_sample_scores(
        load_result(old_directory)
    )


def test_different_run_is_rejected_and_unmodified(book_dir, monkeypatch):
    kwargs = {"local_dir": book_dir, "data": "sample", "limit": 2, "output": "out"}
    evaluate(**kwargs)
    original_files = snapshot_directory("out")
    other = Path(shutil.copytree(book_dir, "other"))
    text = (other / "tokenizer-base.json").read_text()
    (other / "tokenizer-base.json").write_text(text.replace('"NFC"', '"NFKC"'))
    for overrides, identity_key in [
        ({"local_dir": other}, "tokenizer"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"limit": 3}, "questions"),
        ({"shots": 1}, "prompts"),
        ({"chat": True}, "prompts"),
        ({"rotate": True}, "prompts"),
        ({"protocol": "letter"}, "protocol"),
    ]:
        with pytest.raises(EvaluationError, match=f"different run.*{identity_key}"):
            evaluate(**kwargs | overrides)
    monkeypatch.setattr(workload, "SCORING_VERSION", 0)
    with pytest.raises(EvaluationError, match="scoring_version"):
        evaluate(**kwargs)
    assert snapshot_directory("out") == original_files


def test_results_of_another_program_are_not_overwritten(book_dir):
    Path("results.json").write_text("precious")
    with pytest.raises(EvaluationError, match="another program's results"):
        evaluate(local_dir=book_dir, data="sample", output=".")
    assert [path.read_text() for path in Path().iterdir()] == ["precious"]


@pytest.mark.slow
def test_locked_directory_is_rejected(job_arguments):
    with start_ranks(1, *job_arguments, env={"PAUSE": 2}):
        wait_until(Path("out/journal").exists)
        assert (
            "Another live run is writing out" in run_cli(*job_arguments, status=1).get_error_line()
        )


def test_a_requeued_job_takes_over_its_stale_lock(fake_backend, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)  # as without `flock`
    Path("out").mkdir()
    Path("out/.lock").write_text("1\nanother-node\n")
    Path("out/.owner").write_text("0123 41 0")
    for job_id, restart_count in (("42", "1"), ("41", "0")):
        monkeypatch.setenv("SLURM_JOB_ID", job_id)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restart_count)
        with pytest.raises(EvaluationError, match="Another live run"):
            evaluate(data="sample", output="out")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert evaluate(data="sample", output="out").num_examples == 40


def test_unwritable_directory_is_detected_before_scoring(job_arguments):
    Path("out").write_text("a file, so that not even root can make the directory")
    failed = run_cli(*job_arguments, status=1)
    assert failed.err.splitlines() == [failed.get_error_line()]
    assert "Cannot write to out" in failed.err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["results.json", "samples.jsonl", "journal/complete.jsonl"])
def test_file_of_another_run_is_detected(name, book_dir):
    kwargs = {"local_dir": book_dir, "data": "sample"}
    expected = evaluate(**kwargs, output="current")
    evaluate(**kwargs, which_model="reasoning", output="other")
    shutil.copy(Path("other", name), Path("current", name))
    if "journal" not in name:
        with pytest.raises(EvaluationError, match="is another run's"):
            load_result("current")
    repeated = evaluate(**kwargs, output="current")
    assert repeated.num_resumed == (0 if "journal" in name else 40)
    assert repeated.samples == load_result("current").samples == expected.samples


def test_user_files_in_the_journal_directory_are_kept(book_dir):
    Path("out/journal/plots").mkdir(parents=True)
    Path("out/journal/notes.jsonl").write_text('{"batch": "mine"}')
    original_files = snapshot_directory("out")
    evaluate(local_dir=book_dir, data="sample", output="out")
    assert (
        original_files.items() < snapshot_directory("out").items()
        and Path("out/journal/plots").is_dir()
    )


@pytest.mark.slow
def test_job_stops_writing_when_its_directory_is_replaced(job_arguments, book_dir):
    with start_ranks(1, *job_arguments, env={"PAUSE": 0.3}) as [paused]:
        wait_until(lambda: count_journaled_examples("out"))
        paused.send_signal(signal.SIGSTOP)
        shutil.rmtree("out")
        other = evaluate(local_dir=book_dir, data="sample", output="out")
        paused.send_signal(signal.SIGCONT)
        assert "deleted or taken over" in paused.wait_for_exit(1).get_error_line()
    assert evaluate(local_dir=book_dir, data="sample", output="out").samples == other.samples


def test_finished_run_without_journal_stays_finished(book_dir):
    kwargs = {"local_dir": book_dir, "data": "sample", "limit": 1, "output": "out"}
    Path("out/journal").mkdir(parents=True)
    Path("out/journal/complete.jsonl").write_text('{"my": "own"}\n')
    first = evaluate(**kwargs)
    assert Path("out/journal/complete.jsonl").read_text() == '{"my": "own"}\n'
    assert count_journaled_examples("out") == first.num_examples
    shutil.rmtree("out/journal")
    original_files = snapshot_directory("out")
    assert evaluate(**kwargs) == first and snapshot_directory("out") == original_files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second_model", "status"), [("qwen3-0.6B-reasoning.pth", 0), ("none.pth", 1)]
)
def test_closed_pipe_changes_neither_results_nor_exit_status(second_model, status, book_dir):
    arguments = ["--local_dir", book_dir, "--which_model=base", "--data=sample", "--output=out"]
    arguments += ["--model", book_dir / "qwen3-0.6B-base.pth", book_dir / second_model]
    pipeline = Process(
        "bash", "-c", 'set -o pipefail; "$@" 2>&1 | true', "-", *MODULE_COMMAND, *arguments
    )
    pipeline.wait_for_exit(status)
    assert len(list(Path("out").glob("*/results.json"))) == 2 - status
