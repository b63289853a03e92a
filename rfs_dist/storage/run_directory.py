"""The output directory of a run in progress: selecting it, locking it and saving to it.

A sweep's directory outlives any one command, since checkpoints are added, deleted and overwritten.
"""

import errno
import os
import re
import uuid
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, replace
from itertools import chain, count, takewhile
from pathlib import Path

import filelock

from rfs_dist.checkpoint_order import has_step, sort_by_step
from rfs_dist.config import EvalConfig
from rfs_dist.distributed.context import DistributedContext
from rfs_dist.distributed.environment import get_slurm_attempt
from rfs_dist.errors import EvaluationError
from rfs_dist.filesystem import write_atomically
from rfs_dist.fingerprint import compute_fingerprint
from rfs_dist.records import ExampleOutput, Result, RunIdentity, RunMetrics, RunSpec, TokenChunk
from rfs_dist.requests import SampleId, TokenIds
from rfs_dist.storage.comparability import validate_sweep_compatibility
from rfs_dist.storage.journal import (
    Journal,
    build_token_chunk,
    join_token_chunks,
    read_journal,
    read_run_lines,
)
from rfs_dist.storage.migrations import RunHeader
from rfs_dist.storage.run_files import (
    JOURNAL_DIRECTORY,
    LOCK_FILE,
    PARSE_ERRORS,
    RESULTS_FILE,
    RUN_HEADER_FILE,
    SAMPLES_FILE,
    RunIndex,
    get_checkpoint_name,
    load_result,
    read_run_header,
    write_result,
    write_run_header,
    write_sweep_order,
)

OWNER_FILE = ".owner"  # holds the id of the job that has the lock


def validate_output_directory(config: EvalConfig) -> None:
    if config.output and len(config.tasks) > 1 and Path(config.output, RUN_HEADER_FILE).exists():
        raise EvaluationError(
            f"{config.output} holds a single run. Choose another --output for several tasks."
        )


def select_run_directory(
    spec: RunSpec, config: EvalConfig, default_root: Path | None
) -> Path | None:
    """Return the directory for `spec`, or None if there is no --output and no `default_root`."""
    if not config.output:
        return default_root and default_root / _build_default_name(spec)
    if root := find_sweep_root(spec.data["task"], config):
        return _select_directory_in_sweep(root, spec)
    return _get_task_root(spec.data["task"], config)


def find_sweep_root(task_name: str, config: EvalConfig) -> Path | None:
    """Return the task's output directory, if this command or an earlier one made it a sweep."""
    if not config.output:
        return None
    root = _get_task_root(task_name, config)
    return root if config.is_sweep or RunIndex(root).is_sweep() else None


def save_sweep_order(root: Path, directories: list[Path], has_steps: bool) -> None:
    """Merge this command's order of runs into sweep.json, keeping the indices of earlier runs.

    `directories` are the runs that the command has finished so far. `has_steps` says whether any
    of its models, finished or not, has a step in its name.
    """
    # Copies and links of a checkpoint share one run, which is listed at the last of them.
    current_runs = list(dict.fromkeys(reversed(directories)))[::-1]
    index = RunIndex(root)
    saved_runs, finished_runs = index.saved_order, index.list_finished_runs()
    names = {run: get_checkpoint_name(run) for run in {*saved_runs, *finished_runs, *current_runs}}

    def is_new_baseline(run: Path) -> bool:
        return has_steps and run not in saved_runs and not has_step(names[run])

    baselines = takewhile(is_new_baseline, current_runs)
    earlier_runs = (run for run in finished_runs if run not in current_runs)
    ordered_runs = dict.fromkeys([*baselines, *saved_runs, *earlier_runs, *current_runs])
    remaining_runs = iter(current_runs)
    merged_runs = [next(remaining_runs) if run in current_runs else run for run in ordered_runs]
    order = sort_by_step(merged_runs, names.__getitem__)
    if order != saved_runs:
        with suppress(OSError):  # a finished sweep can be repeated in a read-only directory
            write_sweep_order(root, order)


class RunDirectory(ExitStack):
    """The store of a saved run. Call every method on every rank.

    The machines of a job may or may not share a file system.
    """

    def __init__(self, path: Path, identity: RunIdentity, distributed: DistributedContext) -> None:
        super().__init__()
        self.path, self._identity, self._distributed = path, identity, distributed
        run_id = compute_fingerprint(identity)
        self._journal = Journal(path / JOURNAL_DIRECTORY, run_id, distributed.rank)
        self._job_id: str | None = None  # set by `acquire_lock`
        self._previous_result: Result | None = None
        self._journaled_token_counts: dict[SampleId, int] = {}

    def load_completed_outputs(self, may_reuse: bool) -> dict[int, ExampleOutput]:
        """Return the journaled outputs of all machines, by example index.

        If `may_reuse` is false, a directory that already holds this run is an error.
        """

        def read_local_outputs() -> list[ExampleOutput]:
            with self._wrap_os_errors():
                if not self._distributed.is_local_main or not (
                    header := self._read_matching_header()
                ):
                    return []
                if not may_reuse:
                    raise EvaluationError(
                        f"{self.path} holds a run already, and it is unknown whether this "
                        "model's hooks would give the same scores. Choose another output."
                    )
                return read_journal(self._journal.directory, header.journal_run_ids)

        outputs_by_rank = self._distributed.run_and_all_gather(read_local_outputs)
        return {output.position: output for outputs in outputs_by_rank for output in outputs}

    def load_partial_outputs(self, example_indices: Container[int]) -> dict[SampleId, TokenIds]:
        """Return the tokens that earlier attempts generated for `example_indices`."""

        def read_local_chunks() -> list[TokenChunk]:
            if not self._distributed.is_local_main:
                return []
            with self._wrap_os_errors():
                lines = read_run_lines(self._journal.directory, [self._journal.run_id])
                chunks = (chunk for line in lines for chunk in line.chunks or ())
                return [chunk for chunk in chunks if chunk.position in example_indices]

        chunks_by_rank = self._distributed.run_and_all_gather(read_local_chunks)
        outputs = join_token_chunks(chain.from_iterable(chunks_by_rank))
        self._journaled_token_counts = {key: len(token_ids) for key, token_ids in outputs.items()}
        return outputs

    def load_previous_result(self) -> Result | None:
        """Return the saved result, or None if it is missing or damaged."""

        def read_result() -> Result | None:
            with suppress(EvaluationError):
                self._previous_result = load_result(self.path)
            return self._previous_result

        return self._distributed.run_on_main_and_broadcast(read_result)

    def acquire_lock(self) -> None:
        """Lock the directory against other jobs. A lock ends with its process."""
        if self._job_id is not None:
            return
        self._job_id = self._distributed.run_and_all_gather(_build_job_id)[0]
        # If machines share the directory, one gets the lock and the others find their job's id.
        self._distributed.run_on_all_ranks(self._try_lock)
        error_message = f"Another live run is writing {self.path}. Wait"
        self._distributed.run_on_all_ranks(lambda: self._validate_owner(error_message))

    def append_outputs(self, batch: list[ExampleOutput]) -> None:
        self._validate_lock_held()
        with self._wrap_os_errors():
            self._journal.append(batch)

    def append_partial_outputs(self, outputs: Iterable[tuple[SampleId, TokenIds]]) -> None:
        """Journal the part of each sample's tokens that is new since the previous call."""
        counts = self._journaled_token_counts
        grown = {key: ids for key, ids in outputs if len(ids) > counts.get(key, 0)}
        if chunks := [
            build_token_chunk(key, ids, counts.get(key, 0)) for key, ids in grown.items()
        ]:
            self._validate_lock_held()
            with self._wrap_os_errors():
                self._journal.append([], chunks)
            counts |= {key: len(token_ids) for key, token_ids in grown.items()}

    def save_result(self, result: Result, outputs: dict[int, ExampleOutput]) -> Result:
        """Save `result` unless the directory is up to date, and return it with `folder` set."""

        def is_up_to_date() -> bool:
            if self._previous_result is None:
                return False
            header = read_run_header(self.path)
            return bool(header and header.is_legacy) or _has_same_content(
                self._previous_result, result
            )

        def write_files() -> None:
            if not self._distributed.is_main:
                return
            self._validate_lock_held()
            with self._wrap_os_errors():
                self._journal.compact([outputs[index] for index in sorted(outputs)])
                write_result(self.path, result)

        if self._distributed.run_and_all_gather(is_up_to_date)[0]:
            return replace(result, folder=self.path)
        self.acquire_lock()
        self._distributed.run_on_all_ranks(write_files)
        return replace(result, folder=self.path, regraded_from=None)

    def _try_lock(self) -> None:
        if not self._distributed.is_local_main:
            return
        with self._wrap_os_errors():
            self._read_matching_header()  # raises before anything is modified
            self.path.mkdir(parents=True, exist_ok=True)
            if self._is_owned_by_earlier_attempt():  # without `flock`, its lock outlives it
                (self.path / LOCK_FILE).unlink(missing_ok=True)
            try:
                self.enter_context(filelock.FileLock(self.path / LOCK_FILE, timeout=0))
            except filelock.Timeout:
                return
            header = self._read_matching_header()  # another job may have run since the first read
            write_atomically(self.path / OWNER_FILE, str(self._job_id))
            if header is None:
                write_run_header(self.path, self._identity)
            self._journal.directory.mkdir(exist_ok=True)
            if not os.access(self._journal.directory, os.W_OK):
                raise PermissionError(errno.EACCES, "Permission denied")

    def _is_owned_by_earlier_attempt(self) -> bool:
        """Return whether the owner is this Slurm job before it was requeued."""
        with suppress(OSError, ValueError):
            _, job_id, restart_count = (self.path / OWNER_FILE).read_text().split()
            if attempt := get_slurm_attempt():
                return job_id == attempt[0] and int(restart_count) < attempt[1]
        return False

    def _validate_lock_held(self) -> None:
        self._validate_owner(
            f"{self.path} was deleted or taken over during this run. Start it again"
        )

    def _validate_owner(self, error_message: str) -> None:
        with suppress(OSError):
            if (self.path / OWNER_FILE).read_text() == self._job_id:
                return
        raise EvaluationError(f"{error_message}, or choose another --output.")

    def _read_matching_header(self) -> RunHeader | None:
        """Return this run's saved header, or None if nothing is saved. Raise for other content."""
        file_names = (RUN_HEADER_FILE, RESULTS_FILE, SAMPLES_FILE)
        if not any((self.path / name).exists() for name in file_names):
            return None
        advice = "It is untouched. Choose another --output, or delete the directory."
        header = None
        with suppress(*PARSE_ERRORS):
            header = read_run_header(self.path)
        if header is None:
            raise EvaluationError(f"{self.path} holds another program's results. {advice}")
        saved, expected = dict(header.identity), dict(self._identity)
        if differences := [key for key in expected | saved if saved.get(key) != expected.get(key)]:
            raise EvaluationError(
                f"{self.path} holds a different run, which differs in: {', '.join(differences)}. "
                + advice
            )
        return header

    @contextmanager
    def _wrap_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EvaluationError(
                f"Cannot write to {self.path}: {error.strerror or error}. Fix that and run the "
                "same command again, which keeps what was finished, or choose another --output."
            ) from error


class NullRunStore(ExitStack):
    """The store of a run that is not saved, with the interface of `RunDirectory`."""

    def load_completed_outputs(self, may_reuse: bool) -> dict[int, ExampleOutput]:
        return {}

    def load_partial_outputs(self, example_indices: Container[int]) -> dict[SampleId, TokenIds]:
        return {}

    def load_previous_result(self) -> Result | None:
        return None

    def acquire_lock(self) -> None:
        pass

    def append_outputs(self, batch: list[ExampleOutput]) -> None:
        pass

    def append_partial_outputs(self, outputs: Iterable[tuple[SampleId, TokenIds]]) -> None:
        pass

    def save_result(self, result: Result, outputs: dict[int, ExampleOutput]) -> Result:
        return result


RunStore = RunDirectory | NullRunStore


def _build_job_id() -> str:
    return " ".join([uuid.uuid4().hex, *map(str, get_slurm_attempt() or ())])


def _has_same_content(a: Result, b: Result) -> bool:
    names = [*(field.name for field in fields(RunMetrics)), "samples", "grader"]
    return a.data["title"] == b.data["title"] and all(
        getattr(a, name) == getattr(b, name) for name in names
    )


def _get_task_root(task_name: str, config: EvalConfig) -> Path:
    return Path(str(config.output), task_name if len(config.tasks) > 1 else "")


def _select_directory_in_sweep(root: Path, spec: RunSpec) -> Path:
    """Return the directory that has the run `spec` under any name, or else an unused one."""
    entries, preferred = RunIndex(root).entries, root / spec.model["name"]
    matches = [
        entry.directory for entry in entries if entry.header and entry.header.run_id == spec.run_id
    ]
    if matches:
        return preferred if preferred in matches else matches[0]
    for entry in entries:
        validate_sweep_compatibility(entry, spec)
    directory, suffixes = preferred, count(2)
    while (directory / RUN_HEADER_FILE).exists():
        directory = preferred.with_name(f"{preferred.name}.{next(suffixes)}")
    return directory


def _build_default_name(spec: RunSpec) -> str:
    task_name, subjects, settings = spec.data["task"], spec.data["subjects"], spec.settings
    parts = [
        spec.model["name"],
        task_name if settings["tasks"] and task_name != "mmlu" else "",
        subjects[0] if len(subjects) == 1 else f"{len(subjects)}_subjects",
        settings["protocol"],
        f"{settings['shots']}shot" if settings["shots"] else "",
        f"think{settings['think'][-1]}" if settings["think"] else "",
    ]
    prefix = "-".join(re.sub(r"[^\w.-]+", "_", part)[:60] for part in parts if part)
    return f"{prefix}-{str(spec.run_id)[:10]}"
