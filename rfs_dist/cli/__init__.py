"""The command line: it dispatches to a command, and prints each error as one line.

Slow imports are lazy, so that `--help`, `compare` and `report` start quickly.
"""

import atexit
import faulthandler
import gc
import io
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from rfs_dist import IMPORT_TIME, compare, grade, report
from rfs_dist.cli import parser
from rfs_dist.config import EvalConfig
from rfs_dist.distributed.environment import configure_thread_count, get_local_rank
from rfs_dist.errors import EvaluationError, LostRankError, UsageError, summarize_error
from rfs_dist.records import Result, TaskResult
from rfs_dist.storage.run_files import build_results_record
lazy from rfs_dist.data.dataset import list_subsets
lazy from rfs_dist.distributed.context import init_distributed
lazy from rfs_dist.evaluation.evaluator import run_job
lazy from rfs_dist.evaluation.job import Job
lazy from rfs_dist.evaluation.preview import download_inputs, format_first_prompts
lazy from rfs_dist.fingerprint import prefetch_file_hashes
lazy from rfs_dist.integrations.harness import run_lm_eval_command
lazy from rfs_dist.models.devices import choose_device
lazy from rfs_dist.models.loader import apply_chat_default
lazy from rfs_dist.models.weight_files import merge_checkpoint, predict_weight_files
lazy from rfs_dist.reporting.terminal import (
    format_comparisons,
    format_result,
    format_subsets,
    format_task_results,
)
lazy from rfs_dist.tasks.registry import select_tasks

EXIT_FAILURE, EXIT_USAGE, EXIT_GATE_FAILED = 1, 2, 3
RESUME_HINT = "Progress is saved: run the same command again to continue."
# Libraries read these variables on import.
DEFAULT_ENVIRONMENT = {
    # Their notices would bury this command's error line.
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "THP_MEM_ALLOC_ENABLE": "1",  # without huge pages, page faults dominate loading the weights
}
SHUTDOWN_TIMEOUT_SECONDS = 120  # after a signal, which may have left a library's lock held

logger = logging.getLogger(__name__)
_exit_statuses: list[int] = []


@cache
def prepare_process() -> None:
    """Configure the process for a command. Call this before torch is imported."""
    # The first handler registered runs last, and skips a second of interpreter teardown.
    atexit.register(_exit_without_teardown)
    gc.set_threshold(200_000)  # at the default, collections would take a second in all
    for name, value in DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    for name in ("torchao", "torch.utils._pytree"):  # they log warnings when torchao is imported
        logging.getLogger(name).setLevel(logging.ERROR)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    prepare_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does
    _exit_statuses.append(_dispatch_command(sys.argv[1:] if arguments is None else arguments))
    sys.exit(_exit_statuses[-1])


def _exit_without_teardown() -> None:
    if _exit_statuses:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(_exit_statuses[-1])


def _dispatch_command(arguments: Sequence[str]) -> int:
    """Run the command in `arguments`, and return its exit status."""
    advice = "" if "lm-eval" in arguments[:1] else f" {RESUME_HINT}"
    try:
        match list(arguments):
            case ["compare", *rest]:
                return _run_compare(rest)
            case ["grade", *rest]:
                _run_grade(rest)
            case ["lm-eval", *rest]:
                _run_lm_eval(rest)
            case ["report", *rest]:
                _run_report(rest)
            case ["merge", *rest]:
                _print_output(
                    merge_checkpoint(Path(parser.build_merge_parser().parse_args(rest).directory))
                )
            case _:
                _run_evaluation(arguments)
    except LostRankError as error:
        return _report_failure(f"error: {error}{advice}", EXIT_FAILURE)
    except EvaluationError as error:
        status = EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE
        return _report_failure(f"error: {error}", status)
    except KeyboardInterrupt as interrupt:
        cause = signal.Signals(interrupt.args[0] if interrupt.args else signal.SIGINT)
        return _report_failure(f"Stopped by {cause.name}.{advice}", 128 + cause)
    except OSError as error:  # such as a directory that cannot be listed
        return _report_failure(f"error: {summarize_error(error)}.", EXIT_FAILURE)
    return 0


def _report_failure(message: str, status: int) -> int:
    if get_local_rank() > 0:
        # Local rank 0 is about to print the same message, after which the launcher ends the other
        # ranks. If this rank exited now, the launcher would end rank 0 first.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if status > 128:  # stopped by a signal
            return status
        time.sleep(10)
    logger.error("%s", message)
    return status


def _print_output(text: str) -> None:
    with suppress(BrokenPipeError):  # the reader, such as `head`, has exited
        print(text, flush=True)


def _run_evaluation(arguments: Sequence[str]) -> None:
    options = vars(parser.build_run_parser().parse_args(arguments))
    show_prompt, as_json = options.pop("show_prompt"), options.pop("json")
    config = EvalConfig.from_keywords(**options)
    if not (config.subsets == ("list",) or config.download_only or show_prompt):
        _evaluate_models(config, as_json)
    elif as_json:
        raise UsageError("--json prints a run's results, and this command scores nothing. Drop it.")
    elif get_local_rank() == 0:
        _print_output(_perform_dry_run(config))


def _perform_dry_run(config: EvalConfig) -> str:
    if config.subsets == ("list",):
        return format_subsets(
            {task.title: list_subsets(task, config) for task in select_tasks(config)}
        )
    if config.download_only:
        return "\n".join(f"Ready: {source}" for source in download_inputs(config))
    return format_first_prompts(config)


def _evaluate_models(config: EvalConfig, as_json: bool) -> None:
    prefetch_file_hashes(predict_weight_files(config))
    configure_thread_count()
    with init_distributed(choose_device(config.device), owns_process=True) as distributed:
        signal.signal(signal.SIGINT, _handle_stop_signal)
        signal.signal(signal.SIGTERM, _handle_stop_signal)
        job = Job(apply_chat_default(config), distributed, IMPORT_TIME, default_root=Path("runs"))
        with redirect_stdout(sys.stderr):  # a model's remote code may print
            results = run_job(job)
        if distributed.is_main:
            _print_output(_format_json(results) if as_json else format_task_results(results))
    if failed := {item.model: None for item in results if not isinstance(item.result, Result)}:
        raise EvaluationError(
            f"{len(failed)} of {len(config.model)} checkpoints failed: {', '.join(failed)}."
        )


def _handle_stop_signal(signal_number: int, _: object) -> None:
    # A terminal and a launcher may each send a signal. The second must not interrupt cleanup.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.dump_traceback_later(SHUTDOWN_TIMEOUT_SECONDS, exit=True, file=2)
    raise KeyboardInterrupt(signal_number)


def _format_json(results: list[TaskResult]) -> str:
    """Nest `results` by task and then by model, omitting a level that has only one key."""
    by_task: dict[str, Any] = {}
    for task, model, result in results:
        record = (
            build_results_record(result) if isinstance(result, Result) else {"error": str(result)}
        )
        by_task.setdefault(task, {})[model] = record

    def unwrap_singleton(level: dict[str, Any]) -> Any:
        return level if len(level) > 1 else next(iter(level.values()))

    by_task = {task: unwrap_singleton(by_model) for task, by_model in by_task.items()}
    return json.dumps(unwrap_singleton(by_task), indent=2)


def _run_compare(arguments: Sequence[str]) -> int:
    options = parser.build_compare_parser().parse_args(arguments)
    output = compare(*options.runs, baseline=options.baseline, max_drop=options.max_drop)
    by_task = output if isinstance(output, dict) else {"": output}
    _print_output(
        json.dumps(output, indent=2, default=asdict)
        if options.json
        else format_comparisons(by_task)
    )
    gates = (getattr(comparison, "gate", None) for comparison in by_task.values())
    return EXIT_GATE_FAILED if any(gate and not gate.passed for gate in gates) else 0


def _run_grade(arguments: Sequence[str]) -> None:
    options = vars(parser.build_grade_parser().parse_args(arguments))
    as_json = options.pop("json")
    result = grade(**options)
    if result.folder:
        logger.info("Saved in %s", result.folder)
    _print_output(
        json.dumps(build_results_record(result), indent=2) if as_json else format_result(result)
    )


def _run_lm_eval(arguments: Sequence[str]) -> None:
    if find_spec("lm_eval") is None:
        raise EvaluationError("This needs lm-eval. In a clone, run `pip install '.[lm-eval]'`.")
    run_lm_eval_command(arguments)


def _run_report(arguments: Sequence[str]) -> None:
    options = parser.build_report_parser().parse_args(arguments)
    for path in report(*options.runs, output=options.output, baseline=options.baseline):
        _print_output(f"Wrote {path}")
