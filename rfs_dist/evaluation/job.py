"""A job is one command or call: its config, ranks and models."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from logging import Logger
from pathlib import Path
from typing import Any

from rfs_dist.analysis.verdicts import describe_regrading
from rfs_dist.backends import Backend, WorkloadHints
from rfs_dist.backends.native import NativeBackend
from rfs_dist.checkpoint_order import build_distinct_labels, has_step
from rfs_dist.config import EvalConfig
from rfs_dist.distributed.context import DistributedContext, init_distributed
from rfs_dist.errors import EvaluationError, LostRankError
from rfs_dist.logs import get_main_rank_logger
from rfs_dist.models.checkpoint import Checkpoint
from rfs_dist.models.devices import choose_device, get_live_device_and_dtype
from rfs_dist.models.live import preserve_random_state
from rfs_dist.models.loader import build_live_checkpoint, find_checkpoint, get_model_loader
from rfs_dist.models.sharded import reshard_parameters
from rfs_dist.records import Result, RunIdentity, RunSpec, TaskResult
from rfs_dist.storage.run_directory import (
    NullRunStore,
    RunDirectory,
    RunStore,
    find_sweep_root,
    save_sweep_order,
    select_run_directory,
    validate_output_directory,
)
from rfs_dist.storage.run_files import SWEEP_FILE

# Imports and examples create millions of long-lived objects. At the default threshold, the garbage
# collector would spend a second traversing them, and all of a caller's objects too.
GC_THRESHOLD = 200_000

type CheckpointFinder = Callable[[], Checkpoint]

# A call changes its model's mode and torch's settings, so calls from threads are serialized.
_call_lock = threading.RLock()


@dataclass
class Job:
    config: EvalConfig
    distributed: DistributedContext
    start_time: float  # of the current run, by `time.perf_counter`
    default_root: Path | None = None  # for runs without --output; if None, they are not saved
    find_live_checkpoint: CheckpointFinder | None = None  # replaces --model
    continue_on_error: bool = False  # as a sweep does, even with one checkpoint
    is_library_call: bool = False  # started through the Python API or lm-eval

    @property
    def logger(self) -> Logger:
        return get_main_rank_logger("rfs_dist.evaluation", self.distributed.is_main)

    def get_checkpoint_finders(self) -> dict[str, CheckpointFinder]:
        """Return the function that finds each model, by its label in a sweep."""
        config, names = self.config, self.config.model
        self.distributed.run_on_all_ranks(partial(validate_output_directory, config))
        if self.find_live_checkpoint:
            return {"": self.find_live_checkpoint}
        # A pattern can match other files on another machine, or a moment later.
        if len(set(self.distributed.run_and_all_gather(lambda: len(names)))) > 1:
            raise EvaluationError("--model matches more files on some ranks than on others.")
        if not config.is_sweep:
            name = next(iter(names), None)
            loader = self.distributed.run_on_all_ranks(partial(get_model_loader, name, config))
            label = build_distinct_labels(names)[0] if names else ""
            return {label: partial(loader.find_checkpoint, name, config)}

        def find_labeled_checkpoint(name: str, label: str) -> Checkpoint:
            return replace(find_checkpoint(name, config), name=label)

        pairs = zip(names, build_distinct_labels(names), strict=True)
        return {label: partial(find_labeled_checkpoint, name, label) for name, label in pairs}

    def create_backend(self, find_checkpoint: CheckpointFinder, hints: WorkloadHints) -> Backend:
        return NativeBackend(
            find_checkpoint,
            self.config,
            self.distributed,
            hints,
            is_live=self.find_live_checkpoint is not None,
            should_hash_weights=bool(self.config.output or self.default_root),
        )

    def open_store(self, identity: RunIdentity, spec: RunSpec) -> RunStore:
        directory = self.distributed.run_on_main_and_broadcast(
            partial(select_run_directory, spec, self.config, self.default_root)
        )
        return RunDirectory(directory, identity, self.distributed) if directory else NullRunStore()

    def run_with_error_handling(
        self, label: str, evaluate: Callable[[], Result]
    ) -> Result | EvaluationError:
        """Call `evaluate`. A sweep returns the error of the checkpoint `label`, and continues."""
        try:
            result = evaluate()
        except EvaluationError as error:
            may_continue = self.config.is_sweep or self.continue_on_error
            if not may_continue or isinstance(error, LostRankError):
                raise
            self.logger.error("%s failed: %s", label, error)
            return type(error)(str(error))  # the original's traceback would hold the model
        finally:
            self.restart_timer()
        if directory := result.folder:
            if notes := describe_regrading(str(directory), result):
                advice = f"`rfs-dist grade {directory} --output DIR` saves new grades."
                self.logger.warning("%s %s", " ".join(notes), advice)
            else:
                self.logger.info("Saved in %s", directory)
        return result

    def find_new_sweep_root(self, task_name: str) -> Path | None:
        """Return, on the main rank, a directory that this job is the first to mark as a sweep."""
        root = find_sweep_root(task_name, self.config) if self.distributed.is_main else None
        return root if root and not (root / SWEEP_FILE).exists() else None

    def save_sweep_order(self, task_name: str, results: list[TaskResult]) -> None:
        """Save the order of `results`, so that a report agrees with the command's table."""
        if self.distributed.is_main and (root := find_sweep_root(task_name, self.config)):
            directories = [
                result.folder
                for name, _, result in results
                if name == task_name and isinstance(result, Result) and result.folder
            ]
            save_sweep_order(root, directories, any(map(has_step, self.config.model)))

    def restart_timer(self) -> float:
        """Return the seconds since the job began, or since the previous call."""
        previous_time, self.start_time = self.start_time, time.perf_counter()
        return self.start_time - previous_time


@contextmanager
def open_library_job(
    config: EvalConfig,
    start_time: float,
    live_model: tuple[Any, Any] | None,
    owns_process: bool = False,
) -> Iterator[Job]:
    """Open a job inside a caller's process, whose state is restored on exit.

    `live_model` is a model in memory and its tokenizer.
    """
    if live_model:
        reshard_parameters(live_model[0])
        device, dtype = get_live_device_and_dtype(live_model[0], config)
        config = replace(config, dtype=dtype)
    else:
        device = choose_device(config.device)
    find_live_checkpoint = live_model and partial(build_live_checkpoint, *live_model, config)
    with (
        _call_lock,
        _raise_gc_threshold(),
        preserve_random_state(device),
        init_distributed(device, owns_process) as distributed,
    ):
        yield Job(
            config,
            distributed,
            start_time,
            find_live_checkpoint=find_live_checkpoint,
            is_library_call=True,
        )


@contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], GC_THRESHOLD), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
