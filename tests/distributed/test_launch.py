"""The launch scripts, including with an old driver, a minimal torch or a loopback host name."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from rfs_dist import EvaluationError, load_result
from rfs_dist.distributed.context import find_network_interface
from rfs_dist.models.devices import choose_device, find_ranks_sharing_gpu
from tests.support.processes import (
    LAUNCHER_COMMAND,
    ROOT,
    Process,
    count_journaled_examples,
    find_free_port,
    start_ranks,
    wait_until,
)

OLD_DRIVER_PATCH = "torch.cuda.is_available = lambda: False; torch.cuda.device_count = lambda: 8"
# The launcher counts two GPUs, and its ranks find none.
# It must not call `is_available`, which initializes CUDA, so that no fork could use a GPU.
TWO_GPU_PATCH = (
    "import os; torch.cuda.device_count = lambda: 0 if 'RANK' in os.environ else 2; "
    "torch.cuda.is_available = lambda: False if 'RANK' in os.environ else os._exit(9)"
)
NO_DISTRIBUTED_PATCH = (
    "import torch.distributed as d; d.is_available = lambda: False; "
    "del d.is_initialized, d.get_world_size, d.DistError, d.group"
)


def start_patched(patch_source, *arguments):
    run_start = f"runpy.run_path({str(LAUNCHER_COMMAND[1])!r}, run_name='__main__')"
    script = f"import runpy, torch; {patch_source}; {run_start}"
    return Process(sys.executable, "-c", script, *arguments)


@pytest.mark.slow
def test_gpus_that_torch_cannot_use_stop_the_run(book_dir):
    job_arguments = ["--local_dir", book_dir, "--data", "sample", "--output", "out"]
    failed = start_patched(OLD_DRIVER_PATCH, *job_arguments).wait_for_exit(1)
    assert failed.err.splitlines() == [failed.get_error_line()]
    assert "has 8 GPUs" in failed.err and "pip install torch==2.14.1" in failed.err
    start_patched(OLD_DRIVER_PATCH, *job_arguments, "--device", "cpu").wait_for_exit()
    assert load_result("out").world_size == 1


@pytest.mark.slow
def test_start_script_forks_a_rank_for_each_gpu(job_arguments, reference_samples):
    finished = start_patched(TWO_GPU_PATCH, *job_arguments).wait_for_exit()
    result = load_result("out")
    assert (result.samples, result.world_size) == (reference_samples, 2)
    assert "accuracy" in finished.out.splitlines()[-1] and "Warning" not in finished.err


@pytest.mark.slow
def test_one_process_needs_no_torch_distributed(book_dir):
    finished = start_patched(
        NO_DISTRIBUTED_PATCH, "--local_dir", book_dir, "--data", "sample"
    ).wait_for_exit()
    assert "accuracy" in finished.out.splitlines()[-1]


@pytest.mark.parametrize(
    ("capability", "architectures", "advice"),
    [
        ((8, 9), ["sm_80", "sm_86", "sm_90"], None),
        ((12, 0), ["sm_80", "compute_90"], None),
        ((9, 4), ["gfx942"], None),
        ((10, 0), ["sm_80", "sm_90a"], "driver 580"),
        ((7, 0), ["sm_75", "compute_120"], "cu126"),
    ],
)
def test_the_gpu_is_checked_against_the_build(capability, architectures, advice, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    if advice is None:
        assert choose_device("auto").type == "cuda"
    else:
        with pytest.raises(EvaluationError, match=f"no kernels for this GPU.*{advice}"):
            choose_device("auto")


def test_ranks_that_share_a_gpu_are_detected():
    assert find_ranks_sharing_gpu(["a", "b", "c", "b"]) == [1, 3]
    assert find_ranks_sharing_gpu(["a", "b"]) == find_ranks_sharing_gpu([None, None]) == []


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_log_a_warning(book_dir):
    with start_ranks(
        2, "--local_dir", book_dir, "--data", "sample", "--device", "cuda:0"
    ) as processes:
        assert "Ranks 0, 1 share one GPU" in processes[0].wait_for_exit().err


FAKE_PYTHON = """#!/usr/bin/env bash
case $2 in
    *version_info*) exit "${TOO_OLD:-0}" ;;
    venv) mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/pip" ;;
    pip) grep -E '^(torch==|triton==|--)' "$5" | xargs echo >>installed ;;
esac
"""


def test_installed_torch_version_matches_the_driver():
    def run_install(nvidia_smi, status=0, **variables):
        for name, text in {
            "python3": FAKE_PYTHON,
            "nvidia-smi": f"#!/bin/sh\n{nvidia_smi}",
        }.items():
            Path(name).write_text(text)
            Path(name).chmod(0o755)
        Path("installed").write_text("")
        paths = {"PATH": f"{Path.cwd()}:/usr/bin:/bin", "RFS_DIST_VENV": Path("venv").resolve()}
        process = Process(ROOT / "launch/run.sh", env={**paths, "PYTHON": None, **variables})
        process.wait_for_exit(status)
        return process.get_error_line() if status else Path("installed").read_text().strip()

    assert "Set PYTHON" in run_install("exit 9", 1, TOO_OLD=1)
    default_packages = run_install("echo '580.65.06, 9.0'")
    cuda_12_packages = (
        "torch==2.14.1+cu126 --extra-index-url https://download.pytorch.org/whl/cu126"
    )
    assert (
        "triton==" in default_packages
        and "+" not in default_packages
        and "index" not in default_packages
    )
    assert run_install("echo '550.54.15, 9.0'; echo '550.54.15, 9.0'") == cuda_12_packages
    assert run_install("echo 'NVIDIA-SMI has failed'; exit 9") == ""  # a login node changes nothing
    assert "driver 580 or later for a Blackwell" in run_install("echo '570.86, 10.0'", 1)
    assert run_install("echo '590.1, 12.0'") == default_packages
    assert run_install("echo '580.65.06, 7.0'") == cuda_12_packages
    assert run_install("exit 9", RFS_DIST_TORCH="2.15.0") == "torch==2.15.0"
    assert "Delete" in run_install("exit 9", 1, RFS_DIST_TORCH="2.16.0", TOO_OLD=1)


def test_gloo_uses_the_interface_with_a_route_to_the_master(monkeypatch):
    def build_addresses(address):
        return [SimpleNamespace(address=address)]

    interfaces = {
        "lo": build_addresses("127.0.0.1"),
        "eth0": build_addresses("10.0.0.5"),
        "ib0": build_addresses("10.9.0.5"),
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    assert find_network_interface("127.0.0.1", 29500) == "lo"

    # The first machine's host name resolves to 127.0.1.1, and another has connected over ib0.
    def build_connection(local_address, port):
        return SimpleNamespace(
            laddr=SimpleNamespace(ip=local_address, port=port), raddr=("peer", 1)
        )

    connections = [build_connection("10.0.0.5", 22), build_connection("::ffff:10.9.0.5", 29500)]
    monkeypatch.setattr(psutil.Process, "net_connections", lambda *_: connections)
    assert find_network_interface("127.0.1.1", 29500) == "ib0"


FAKE_SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
[[ $* == *device_count* ]] && exec printf '3\\n2\\n'  # the GPUs that each node's step sees
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@" && wait $!
"""


@pytest.mark.slow
def test_slurm_job_with_a_shared_directory(job_arguments, reference_samples, tmp_path):
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    (bin_directory / "srun").write_text(FAKE_SRUN)
    (bin_directory / "scontrol").write_text("#!/bin/sh\nprintf '127.0.0.1\\nlocalhost\\n'\n")
    for executable in bin_directory.iterdir():
        executable.chmod(0o755)
    spooled_script = shutil.copy(ROOT / "launch/slurm.sbatch", tmp_path / "slurm_script")
    slurm_environment = {
        "SLURM_SUBMIT_DIR": ROOT,
        "SLURM_JOB_NODELIST": "n[0-1]",
        "SLURM_JOB_NUM_NODES": 2,
        "SLURM_JOB_ID": 41,
    }
    slurm_environment |= {
        "PATH": f"{bin_directory}:{Path(sys.executable).parent}:/usr/bin:/bin",
        "RFS_DIST_VENV": "none",
    }
    Process(
        "bash",
        spooled_script,
        *job_arguments,
        env={**slurm_environment, "MASTER_PORT": find_free_port()},
    ).wait_for_exit()
    result = load_result("out")
    assert (result.samples, result.world_size) == (reference_samples, 4)


def test_scripts_pass_shellcheck():
    scripts = [*ROOT.glob("launch/*.sh"), ROOT / "launch/slurm.sbatch", ROOT / ".ci/run"]
    completed = subprocess.run(
        [Path(sys.executable).with_name("shellcheck"), "-x", *scripts],
        cwd=ROOT,
        capture_output=True,
    )
    assert completed.returncode == 0, completed.stdout.decode()


@pytest.mark.slow
@pytest.mark.parametrize("config", ["one_process", "cpu_ranks", None])
@pytest.mark.parametrize("fault", ["interrupt", "kill a rank"])
def test_start_script_reports_interrupts_and_killed_ranks(
    config, fault, book_dir, large_question_file
):
    rows = [json.loads(line) for line in large_question_file.read_text().splitlines()]
    Path("long.jsonl").write_text(
        "".join(
            json.dumps({**row, "subject": str(index)}) + "\n" for index in range(8) for row in rows
        )
    )
    job_arguments = [
        "--local_dir",
        book_dir,
        "--data",
        "long.jsonl",
        "--protocol",
        "letter",
        "--output",
        "out",
    ]
    if config:
        variables = {"ACCELERATE_CONFIG": ROOT / f"launch/{config}.yaml"}
        launcher = Process(*LAUNCHER_COMMAND, *job_arguments, env=variables)
    else:
        launcher = start_patched(TWO_GPU_PATCH, *job_arguments)
    wait_until(lambda: count_journaled_examples("out") or launcher.poll())
    if fault == "interrupt":
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait_for_exit(130).err.count("Stopped by SIGINT") == 1
    else:
        psutil.Process(launcher.pid).children()[-1].kill()
        assert "was killed by SIGKILL" in launcher.wait_for_exit(1).get_error_line()
    assert "same command again to continue" in launcher.err
    assert "Traceback" not in launcher.err


@pytest.mark.slow
def test_start_script_prints_a_usage_error_once(book_dir):
    job_arguments = ["--local_dir", book_dir, "--data", "sample", "--subsets", "astronomie"]
    failed = Process(
        *LAUNCHER_COMMAND, *job_arguments, env={"ACCELERATE_CONFIG": ROOT / "launch/cpu_ranks.yaml"}
    ).wait_for_exit(2)
    assert failed.err.splitlines() == [failed.get_error_line()]


# Registers an exit handler when start.py parses its flags, which is before it runs the command.
EXIT_HANDLER_SCRIPT = f"""
import argparse, atexit, runpy
parse_args = argparse.ArgumentParser.parse_args
def register_and_parse(*args):
    argparse.ArgumentParser.parse_args = parse_args
    atexit.register(print, "ran")
    return parse_args(*args)
argparse.ArgumentParser.parse_args = register_and_parse
runpy.run_path({str(LAUNCHER_COMMAND[1])!r}, run_name="__main__")
"""


@pytest.mark.slow
def test_start_script_runs_library_exit_handlers(book_dir):
    """The script imports torch before the command. A skipped handler leaks tqdm's semaphore."""
    job_arguments = ["--local_dir", book_dir, "--data", "sample", "--limit", 1, "--device", "cpu"]
    assert (
        Process(LAUNCHER_COMMAND[0], "-c", EXIT_HANDLER_SCRIPT, *job_arguments)
        .wait_for_exit()
        .out.endswith("ran\n")
    )
