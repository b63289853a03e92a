"""Run rfs_dist with one rank for each GPU of this machine.

The ranks are forks of this process, so the libraries are imported once. With ACCELERATE_CONFIG or
ACCELERATE_FLAGS, `accelerate launch` starts them instead. A rank that fails prints its error in
one line, so the launcher's traceback is suppressed.
"""

import argparse
import logging
import os
import shlex
import signal
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from subprocess import CalledProcessError

import psutil
lazy import torch
lazy from accelerate.commands.launch import launch_command, launch_command_parser
lazy from torch.distributed import DistError
lazy from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
lazy from torch.distributed.elastic.utils.distributed import get_free_port
lazy from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from rfs_dist import cli
from rfs_dist.cli.parser import build_run_parser
from rfs_dist.errors import EvaluationError, summarize_error

CONFIG_DIRECTORY = Path(__file__).parent


def parse_device_flag(arguments: list[str]) -> str | None:
    """Return the --device in `arguments`, or None if the command runs no model."""
    if arguments[:1] == ["lm-eval"]:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--model", "-M")
        parser.add_argument("--device", default="auto")
        options = parser.parse_known_args(arguments)[0]
        return options.device if options.model == "rfs_dist" else None
    try:
        options = build_run_parser().parse_args(arguments)
    except EvaluationError:  # invalid flags, or a subcommand
        return None
    is_dry_run = options.download_only or options.show_prompt or options.subsets == ["list"]
    return None if is_dry_run else options.device or "auto"


def count_gpus(device_name: str) -> int:
    """Return the number of GPUs that `device_name` selects, without initializing CUDA here."""
    if device_name not in ("auto", "cuda") or sys.platform != "linux":
        return 0
    if not torch.distributed.is_available():
        return 0
    if (pid := os.fork()) == 0:  # if NVML fails, counting starts CUDA, which breaks later forks
        try:
            os._exit(torch.cuda.device_count())
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def build_launcher_flags(device_name: str) -> list[str]:
    """Return the flags for `accelerate launch`, or [] if the environment does not ask for it."""
    extra_flags = shlex.split(os.environ.get("ACCELERATE_FLAGS", ""))
    if config_path := os.environ.get("ACCELERATE_CONFIG"):
        return ["--config_file", config_path, *extra_flags]
    if not extra_flags:
        return []
    process_count = max(1, count_gpus(device_name))
    config_name = "multi_gpu.yaml" if process_count > 1 else "one_process.yaml"
    config_path = str(CONFIG_DIRECTORY / config_name)
    return ["--config_file", config_path, f"--num_processes={process_count}", *extra_flags]


def fork_ranks(world_size: int) -> Callable[[], None]:
    """Start the ranks, and return a function that waits for them, or ends all if one fails."""
    for module_name in ("rfs_dist.evaluation.evaluator", "accelerate.state"):
        import_module(module_name)
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(get_free_port()),  # type: ignore[no-untyped-call]
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
    )
    processes = start_processes(  # type: ignore[no-untyped-call]
        run_rank, nprocs=world_size, join=False, start_method="fork"
    )

    def join_ranks() -> None:
        while not processes.join():
            pass

    return join_ranks


def run_rank(rank: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    cli.main()


def run_accelerate(flags: list[str]) -> None:
    launch_command(launch_command_parser().parse_args([*flags, "-m", "rfs_dist", *sys.argv[1:]]))


def forward_signal(signal_number: int, _: object) -> None:
    """Send the signal to all children, as torchrun does and the single-process launcher omits."""
    for child in psutil.Process().children():
        child.send_signal(signal_number)


def supervise_ranks(launch: Callable[[], None]) -> int:
    """Call `launch`, and return the job's exit status."""
    logging.disable(logging.ERROR)
    signal.signal(signal.SIGINT, forward_signal)
    signal.signal(signal.SIGTERM, forward_signal)
    try:
        launch()
        return 0
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        exit_code = failure.exitcode
    except ProcessExitedException as error:
        rank, exit_code = error.error_index, error.exit_code
    except CalledProcessError as error:
        rank, exit_code = 0, error.returncode
    except (OSError, DistError) as error:
        print(
            f"error: The connection between the launchers failed: {summarize_error(error)}.",
            file=sys.stderr,
        )
        return 1
    if exit_code < 0:  # the rank could not print an error itself
        message = f"Rank {rank} was killed by {signal.Signals(-exit_code).name}."
        print(f"error: {message} {cli.RESUME_HINT}", file=sys.stderr)
    return max(exit_code, 1)


if __name__ == "__main__":
    cli.prepare_process()
    if device_flag := parse_device_flag(sys.argv[1:]):
        if launcher_flags := build_launcher_flags(device_flag):
            sys.exit(supervise_ranks(partial(run_accelerate, launcher_flags)))
        if (gpu_count := count_gpus(device_flag)) > 1:
            sys.exit(supervise_ranks(fork_ranks(gpu_count)))
    cli.main()
