"""Distributed jobs in real processes, with several ranks, several machines and failures."""

import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from rfs_dist import evaluate, load_result
from rfs_dist.models.book import BOOK_REPOSITORY
from tests.support.inputs import MMLU, get_sample_scores, load_test_examples
from tests.support.models import write_hub_layout
from tests.support.processes import (
    ACCELERATE_COMMAND,
    ROOT,
    Process,
    count_journaled_examples,
    find_free_port,
    run_cli,
    start_ranks,
    wait_until,
)

CPU_RANKS_CONFIG = ROOT / "launch" / "cpu_ranks.yaml"


def launch_ranks(world_size, *job_arguments, env=None):
    return Process(
        *ACCELERATE_COMMAND,
        "--config_file",
        CPU_RANKS_CONFIG,
        f"--num_processes={world_size}",
        "-m",
        "rfs_dist",
        *job_arguments,
        env=env,
    )


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_scores_do_not_depend_on_the_number_of_ranks(world_size, job_arguments, reference_samples):
    finished = launch_ranks(world_size, *job_arguments).wait_for_exit()
    result = load_result("out")
    assert (result.samples, result.world_size) == (reference_samples, world_size)
    assert finished.out.count("no chat): accuracy") == 1
    assert finished.err.count(f"on {world_size} rank") == 1


PRINT_THREADS_SCRIPT = """
import atexit, pathlib, sys, rfs_dist
def get_thread_names():
    return [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
atexit.register(lambda: print("at exit", get_thread_names()))
rfs_dist.evaluate(sys.argv[1], data="sample", limit=1, device="cpu")
print("before", get_thread_names())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_gloo_worker_threads_are_joined_before_exit(pretrained_dir):
    with start_ranks(
        2, pretrained_dir, command=(sys.executable, "-c", PRINT_THREADS_SCRIPT)
    ) as processes:
        for process in processes:
            threads_before_exit, threads_at_exit = process.wait_for_exit().out.splitlines()
            assert "gloo" in threads_before_exit and "gloo" not in threads_at_exit


@pytest.mark.slow
def test_four_ranks_with_a_cold_cache_and_two_questions(hub, book_dir, tmp_path):
    data = write_hub_layout(tmp_path / "data", {"test": load_test_examples("sample")})
    hub.publish(MMLU.name, data, commit=MMLU.revision)
    hub.publish(BOOK_REPOSITORY, book_dir)
    launch_ranks(
        4, "--subsets", "astronomy", "--limit", 2, "--output", "out", env=hub.environment
    ).wait_for_exit()
    assert sorted(hub.get_downloaded_files()) == [
        "all/test-00000-of-00001.parquet",
        "qwen3-0.6B-base.pth",
        "tokenizer-base.json",
    ]
    expected = evaluate(local_dir=book_dir, data="sample", subsets="astronomy", limit=2)
    assert load_result("out").samples == expected.samples


@pytest.mark.slow
def test_two_machines_without_a_shared_file_system(
    hub, book_dir, large_question_file, reference_samples, tmp_path
):
    hub.publish(BOOK_REPOSITORY, book_dir)
    port, launchers = find_free_port(), []
    for machine_rank in (0, 1):
        home_directory = tmp_path / f"machine{machine_rank}"
        home_directory.mkdir()
        flags = [
            "--config_file",
            ROOT / "launch/multi_node.yaml",
            "--num_processes=4",
            f"--machine_rank={machine_rank}",
        ]
        flags += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", "-m", "rfs_dist"]
        job_arguments = [
            "--data",
            shutil.copy(large_question_file, home_directory),
            "--output",
            "out",
        ]
        launchers.append(
            Process(
                *ACCELERATE_COMMAND,
                *flags,
                *job_arguments,
                cwd=home_directory,
                env={**hub.environment, "HF_HUB_CACHE": home_directory / "cache"},
            )
        )
    try:
        outputs = [launcher.wait_for_exit().out for launcher in launchers]
    finally:
        launchers[1].kill_tree()
    result = load_result(tmp_path / "machine0/out")
    assert (result.samples, result.world_size) == (reference_samples, 4)
    assert "accuracy" in outputs[0] and not outputs[1]
    assert (
        0
        < count_journaled_examples(tmp_path / "machine1/out")
        < count_journaled_examples(tmp_path / "machine0/out")
        == 600
    )


@pytest.mark.slow
@pytest.mark.parametrize("omp_num_threads", [None, "1"])
def test_launcher_default_thread_count_is_overridden_unless_set_by_user(omp_num_threads, book_dir):
    job_arguments = ["--local_dir", book_dir, "--data", "sample", "--device", "cpu"]
    environment = {"OMP_NUM_THREADS": omp_num_threads}
    Process(
        *ACCELERATE_COMMAND,
        "-m",
        "rfs_dist",
        *job_arguments,
        "--output",
        "launched",
        env=environment,
    ).wait_for_exit()
    run_cli(*job_arguments, "--output", "direct", env=environment)
    assert load_result("launched").execution == load_result("direct").execution


@pytest.mark.slow
def test_ranks_with_different_weights_are_rejected(book_dir):
    arguments_source = "[*sys.argv[1:], '--model', os.environ['RANK'] + '.pth']"
    script = f"import os, sys; from rfs_dist.cli import main; main({arguments_source})"
    for rank, which_model in enumerate(("base", "reasoning")):
        shutil.copy(book_dir / f"qwen3-0.6B-{which_model}.pth", f"{rank}.pth")
    job_arguments = ["--local_dir", book_dir, "--which_model", "base", "--data", "sample"]
    with start_ranks(
        2, *job_arguments, command=(sys.executable, "-c", script), as_separate_nodes=True
    ) as processes:
        for process in processes:
            assert "Ranks 0 and 1 differ in: weights" in process.wait_for_exit(1).get_error_line()


def assert_resumes(job_arguments, reference_samples):
    assert not Path("out/results.json").exists()
    journaled_count = count_journaled_examples("out")
    run_cli(*job_arguments)
    result = load_result("out")
    assert (result.samples, result.num_resumed) == (reference_samples, journaled_count)
    assert 0 < journaled_count < len(reference_samples)


@pytest.mark.slow
def test_a_crash_on_another_machine_ends_the_job(job_arguments, reference_samples):
    with start_ranks(
        2,
        *job_arguments,
        env={"FAULT": "crash", "FAULTY_RANK": 1, "PAUSE": 0.3},
        as_separate_nodes=True,
    ) as processes:
        assert (
            "Rank 1 crashed: ZeroDivisionError: injected"
            in processes[0].wait_for_exit(1).get_error_line()
        )
        assert "Traceback" in processes[1].wait_for_exit(1).err
    assert count_journaled_examples("out") < 300  # rank 0 stopped before it finished its half
    assert_resumes(job_arguments, reference_samples)


@pytest.mark.slow
def test_rank_out_of_memory_splits_its_batch_and_continues(job_arguments, reference_samples):
    with start_ranks(2, *job_arguments, env={"FAULT": "memory", "FAULTY_RANK": 1}) as processes:
        for process in processes:
            process.wait_for_exit()
    expected = [sample.scores for sample in reference_samples]
    np.testing.assert_allclose(get_sample_scores(load_result("out")), expected, atol=1e-4)


@pytest.mark.slow
def test_full_disk_stops_the_job_and_keeps_the_journal(job_arguments, reference_samples):
    with start_ranks(2, *job_arguments, env={"FAULT": "disk_full", "FAULTY_RANK": 1}) as processes:
        assert "Rank 1: Cannot write to out" in processes[0].wait_for_exit(1).get_error_line()
    assert_resumes(job_arguments, reference_samples)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_heartbeat_timeout_names_the_rank(signal_number, job_arguments, reference_samples):
    with start_ranks(
        2, *job_arguments, env={"PAUSE": 0.1, "RFS_DIST_SILENCE_SECONDS": 3}
    ) as processes:
        wait_until(lambda: count_journaled_examples("out"))
        processes[1].send_signal(signal_number)
        assert "Rank 1 was killed or is frozen" in processes[0].wait_for_exit(1).get_error_line()
    assert_resumes(job_arguments, reference_samples)


@pytest.mark.slow
def test_frozen_store_host_times_out(job_arguments, reference_samples):
    environment = {"PAUSE": 0.1, "RFS_DIST_SILENCE_SECONDS": 3}
    with start_ranks(3, *job_arguments, env=environment, as_separate_nodes=True) as (
        main_process,
        *other_processes,
    ):
        wait_until(lambda: count_journaled_examples("out"))
        main_process.send_signal(signal.SIGSTOP)
        for process in other_processes:
            assert "is frozen or cut off" in process.wait_for_exit(1, timeout=60).get_error_line()
    assert_resumes(job_arguments, reference_samples)


@pytest.mark.slow
def test_slow_and_stalled_ranks_are_waited_for(job_arguments, reference_samples):
    with start_ranks(2, *job_arguments, env={"PAUSE": 0.1}) as processes:
        wait_until(lambda: count_journaled_examples("out"))
        processes[1].send_signal(signal.SIGSTOP)
        time.sleep(4)
        processes[1].send_signal(signal.SIGCONT)
        for process in processes:
            process.wait_for_exit()
    assert load_result("out").samples == reference_samples
