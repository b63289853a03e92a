"""The rank and the resource limits that a launcher, Slurm or a container gives this process.

Importing this module does not import torch.
"""

import math
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

lazy import psutil
lazy import torch

PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_MOUNT_POINT = Path("/sys/fs/cgroup")


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def get_local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def configure_thread_count() -> None:
    """Divide the usable cores among this machine's ranks, unless the user set a thread count."""
    if not _is_thread_count_set_by_user():
        torch.set_num_threads(max(1, count_usable_cores() // get_local_world_size()))


def count_usable_cores() -> int:
    affinity_count = os.process_cpu_count() or 1
    physical_count = psutil.cpu_count(logical=False) or affinity_count
    return min(affinity_count, physical_count, *map(math.ceil, read_cgroup_cpu_limits()))


def configure_triton_cache() -> None:
    """On a cluster, compile into this node's disk, since ranks can corrupt a cache on NFS."""
    is_cluster = "SLURM_JOB_ID" in os.environ or get_world_size() > get_local_world_size()
    if not is_cluster or sys.platform != "linux" or "TRITON_CACHE_DIR" in os.environ:
        return
    directory = Path(tempfile.gettempdir(), f"rfs_dist-triton-{os.getuid()}")
    with suppress(OSError):
        directory.mkdir(mode=0o700, exist_ok=True)
        if directory.lstat().st_uid == os.getuid():  # Triton loads code from it
            os.environ["TRITON_CACHE_DIR"] = str(directory)


def get_slurm_attempt() -> tuple[str, int] | None:
    """Return the Slurm job's id, and how often it has been requeued."""
    job_id = os.environ.get("SLURM_JOB_ID")
    return (job_id, int(os.environ.get("SLURM_RESTART_COUNT", "0"))) if job_id else None


def read_cgroup_cpu_limits() -> list[float]:
    """Return every CPU quota that applies to this process, in cores."""
    limits = [text.split() for [text] in _read_cgroup_files("", "cpu.max")]
    limits += _read_cgroup_files("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return [int(quota) / int(period) for quota, period in limits if quota.isdecimal()]


def read_cgroup_free_memory() -> list[int]:
    """Return the bytes that remain under each memory limit. The page cache counts as free."""
    readings = [
        *_read_cgroup_files("", "memory.max", "memory.current", "memory.stat"),
        *_read_cgroup_files(
            "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "memory.stat"
        ),
    ]
    free_bytes = []
    for limit, usage, statistics in readings:
        values = dict(line.split() for line in statistics.splitlines())
        # In version 1, only the "total_" values include descendants.
        page_cache_bytes = sum(
            int(values.get(f"total_{name}", values.get(name, 0)))
            for name in ("active_file", "inactive_file")
        )
        if limit.isdecimal():
            free_bytes.append(max(0, int(limit) - int(usage) + page_cache_bytes))
    return free_bytes


def _read_cgroup_files(controller: str, *filenames: str) -> Iterator[list[str]]:
    """Yield the texts of `filenames` in this process's cgroup and in each ancestor that has them.

    `controller` names a hierarchy of cgroup version 1, and is empty for version 2.
    """
    with suppress(OSError):
        for line in PROCESS_CGROUP_FILE.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            for cgroup in (Path(path), *Path(path).parents):
                directory = Path(f"{CGROUP_MOUNT_POINT / controller}{cgroup}")
                with suppress(OSError):
                    yield [(directory / name).read_text().strip() for name in filenames]


def _is_thread_count_set_by_user() -> bool:
    has_launcher = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    # `accelerate launch` and torchrun set OMP_NUM_THREADS=1 if the user did not set it.
    if has_launcher and os.environ.get("OMP_NUM_THREADS") == "1":
        with suppress(psutil.Error):
            launcher = psutil.Process(os.getppid())
            command_line = " ".join(launcher.cmdline()).replace("-", "_")
            return "OMP_NUM_THREADS" in launcher.environ() or "num_cpu_threads" in command_line
    return "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ
