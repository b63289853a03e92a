"""Resource limits from the environment, and the CPU worker threads that they determine."""

import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from rfs_dist import evaluate
from rfs_dist.distributed import environment
from rfs_dist.engine.ops import cpu
from rfs_dist.models.placement import get_free_host_bytes
from tests.support.inputs import get_sample_scores


@pytest.fixture
def set_thread_count():
    original_thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_thread_count)


CGROUP_V1_FILES = {
    "cgroup": "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n0::/\n",
    "cpu/job/cpu.cfs_quota_us": "600000\n",
    "cpu/job/cpu.cfs_period_us": "100000\n",
    "cpu/job/step/cpu.cfs_quota_us": "-1\n",
    "cpu/job/step/cpu.cfs_period_us": "100000\n",
    "memory/job/memory.limit_in_bytes": "1500\n",
    "memory/job/memory.usage_in_bytes": "800\n",
    "memory/job/memory.stat": "inactive_file 0\ntotal_inactive_file 200\ntotal_active_file 100\n",
}
CGROUP_V2_FILES = {
    "cgroup": "0::/job/step\n",
    "job/cpu.max": "600000 100000\n",
    "job/step/cpu.max": "max 100000\n",
    "job/memory.max": "max\n",
    "job/memory.current": "900\n",
    "job/memory.stat": "anon 900\n",
    "job/step/memory.max": "1500\n",
    "job/step/memory.current": "800\n",
    "job/step/memory.stat": "anon 500\ninactive_file 200\nactive_file 100\n",
}


def test_a_cluster_job_compiles_into_a_private_local_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(environment.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(environment.os, "environ", variables := {})
    environment.configure_triton_cache()
    assert not variables
    variables["SLURM_JOB_ID"] = "7"
    environment.configure_triton_cache()
    directory = Path(variables["TRITON_CACHE_DIR"])
    assert (directory.parent, directory.stat().st_mode & 0o777) == (tmp_path, 0o700)


@pytest.mark.parametrize("files", [CGROUP_V1_FILES, CGROUP_V2_FILES])
def test_cgroup_limits_cap_threads_and_memory(files, tmp_path, monkeypatch, set_thread_count):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(environment, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(environment, "CGROUP_MOUNT_POINT", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(environment.os, "process_cpu_count", lambda: 128)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    environment.configure_thread_count()
    assert torch.get_num_threads() == 1  # as OMP_NUM_THREADS says
    monkeypatch.delenv("OMP_NUM_THREADS")
    environment.configure_thread_count()
    assert (torch.get_num_threads(), get_free_host_bytes()) == (3, 1000)


@pytest.mark.parametrize(("thread_count", "max_workers"), [(3, 16), (4, 2)])
def test_workers_match_single_thread_scores_and_restore_thread_state(
    thread_count, max_workers, book_dir, large_question_file, set_thread_count, monkeypatch
):
    flags = {"local_dir": book_dir, "data": large_question_file, "limit": 20, "device": "cpu"}
    expected = get_sample_scores(evaluate(**flags))
    monkeypatch.setattr(cpu, "MAX_WORKERS", max_workers)
    set_thread_count(thread_count)
    active_thread_count = threading.active_count()
    np.testing.assert_allclose(get_sample_scores(evaluate(**flags)), expected, atol=1e-4)
    assert (torch.get_num_threads(), threading.active_count()) == (
        thread_count,
        active_thread_count,
    )
    with cpu.start_cpu_workers() as pool:
        assert (
            sum(pool.map(lambda _: torch.get_num_threads(), range(pool.worker_count)))
            == thread_count
        )


def test_workers_shut_down_after_an_interrupt_at_any_time():
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    original_thread_count, original_handler = (
        torch.get_num_threads(),
        signal.signal(signal.SIGALRM, raise_interrupt),
    )
    torch.set_num_threads(3)
    try:
        for iteration in range(300):
            with pytest.raises(KeyboardInterrupt), cpu.start_cpu_workers() as pool:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + iteration * 1e-5)
                while True:
                    assert pool.map(abs, range(-9, 0)) == list(range(9, 0, -1))
        assert torch.get_num_threads() == 3
    finally:
        signal.signal(signal.SIGALRM, original_handler)
        torch.set_num_threads(original_thread_count)
