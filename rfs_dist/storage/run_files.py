"""The files of run and sweep directories. docs/run-folder.md describes their format."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rfs_dist.checkpoint_order import get_natural_sort_key, sort_by_step
from rfs_dist.errors import EvaluationError, summarize_error
from rfs_dist.filesystem import write_atomically
from rfs_dist.records import Result, RunIdentity, Sample, get_type_adapter
from rfs_dist.storage.migrations import (
    FORMAT_VERSION,
    JsonObject,
    RunHeader,
    upgrade_header,
    upgrade_results,
    upgrade_settings,
    validate_format_version,
)
lazy from rfs_dist.metrics.aggregation import find_inconsistent_metric
lazy from rfs_dist.metrics.samples import pool_marked_rows

RESULTS_FILE = "results.json"
SAMPLES_FILE = "samples.jsonl"
RUN_HEADER_FILE = "run.json"
LOCK_FILE = ".lock"
SWEEP_FILE = "sweep.json"
JOURNAL_DIRECTORY = "journal"

PARSE_ERRORS = (ValueError, KeyError, TypeError)  # from JSON that is invalid or has another schema


class _RunHeaderFile(BaseModel):
    format_version: int
    identity: RunIdentity


class _SweepFile(BaseModel):
    order: list[str]  # run directories, relative to the sweep directory


def build_results_record(result: Result) -> dict[str, Any]:
    """Return the content of results.json."""
    summary = get_type_adapter(Result).dump_python(
        result, exclude={"samples", "folder", "regraded_from", "identity"}
    )
    return {"format_version": FORMAT_VERSION, **summary}


def format_results_file(result: Result) -> str:
    return json.dumps(build_results_record(result), indent=2) + "\n"


def format_sample_lines(result: Result) -> Iterator[str]:
    dump_json = get_type_adapter(Sample).dump_json
    suffix = f',"run_id":{json.dumps(result.run_id)}}}\n'
    for sample in result.samples:
        # ASCII only, since some readers end a line at U+2028 and similar characters.
        line = dump_json(sample, exclude={"run_id"}, exclude_defaults=True, ensure_ascii=True)
        yield line[:-1].decode() + suffix


def write_result(directory: Path, result: Result) -> None:
    if result.identity:
        write_run_header(directory, result.identity)
    write_atomically(directory / SAMPLES_FILE, format_sample_lines(result))
    # results.json is written last, since it marks the run as finished.
    write_atomically(directory / RESULTS_FILE, format_results_file(result))


def write_run_header(directory: Path, identity: RunIdentity) -> None:
    content = _RunHeaderFile(format_version=FORMAT_VERSION, identity=identity)
    write_atomically(directory / RUN_HEADER_FILE, content.model_dump_json(indent=2) + "\n")


def write_sweep_order(root: Path, directories: list[Path]) -> None:
    content = _SweepFile(order=[path.relative_to(root).as_posix() for path in directories])
    write_atomically(root / SWEEP_FILE, content.model_dump_json(indent=2))


def read_run_header(directory: Path) -> RunHeader | None:
    """Return None if `directory` has no run.json. A damaged one raises one of `PARSE_ERRORS`."""
    path = directory / RUN_HEADER_FILE
    if not path.is_file():
        return None
    content = json.loads(path.read_bytes())
    validate_format_version(directory, content)
    validated = _RunHeaderFile.model_validate(content)
    return upgrade_header(validated.format_version, validated.identity)


def load_result(folder: str | Path) -> Result:
    """Load the finished run in the directory `folder`, of the current format or an earlier one."""
    directory = Path(folder)
    if directory.name in (RESULTS_FILE, SAMPLES_FILE):
        directory = directory.parent
    if not (directory / RESULTS_FILE).is_file():
        if (directory / JOURNAL_DIRECTORY).is_dir():
            raise build_unfinished_error(directory)
        nested_runs = RunIndex(directory).list_finished_runs()
        hint = f" It contains runs, such as {nested_runs[0]}." if nested_runs else ""
        raise EvaluationError(
            f"{directory} is not a run directory: it has no {RESULTS_FILE}.{hint}"
        )
    try:
        return _read_result(directory)
    except (OSError, *PARSE_ERRORS, IndexError, RecursionError) as error:
        raise EvaluationError(
            f"The results in {directory} are damaged ({_describe_read_error(error)}). "
            "Run its command again to rebuild them."
        ) from error


def build_unfinished_error(directory: Path) -> EvaluationError:
    return EvaluationError(f"{directory} is unfinished. Run its command again to finish it.")


def _read_result(directory: Path) -> Result:
    """Read a run's files, and verify that they are consistent with one another."""
    summary = json.loads((directory / RESULTS_FILE).read_bytes())
    validate_format_version(directory, summary)
    header = read_run_header(directory)  # optional, since users share just the two result files
    with (directory / SAMPLES_FILE).open(encoding="utf-8-sig") as file:
        lines = [line for line in file if line.strip()]
    count_error = f"{SAMPLES_FILE} has {len(lines)} of {summary['num_examples']} samples"
    if len(lines) < summary["num_examples"]:
        raise ValueError(count_error)

    upgraded = upgrade_results(summary, lines, header.run_id if header else None)
    result, samples = get_type_adapter(Result).validate_python(upgraded.summary), upgraded.samples
    if header and not _matches_header(result, header):
        raise ValueError(f"{RESULTS_FILE} is another run's")
    if any(sample.run_id != result.run_id for sample in samples):
        raise ValueError(f"{SAMPLES_FILE} is another run's")
    if len(questions := pool_marked_rows(samples)) != result.num_examples:
        raise ValueError(count_error)
    if abs(sum(sample.credit() for sample in questions) - result.num_correct) > 1e-6:
        raise ValueError(f"{SAMPLES_FILE} does not sum to num_correct in {RESULTS_FILE}")
    metric = find_inconsistent_metric(
        result, upgraded.aggregated_samples, upgraded.unverifiable_keys
    )
    if metric:
        raise ValueError(f"{metric} in {RESULTS_FILE} does not follow from {SAMPLES_FILE}")
    identity = header.identity if header else None
    return replace(result, samples=samples, folder=directory, identity=identity)


def _matches_header(result: Result, header: RunHeader) -> bool:
    # An upgrade may have copied the run id from the header, so the id alone proves nothing.
    return (
        result.run_id == header.run_id
        and result.model["fingerprint"] == header.identity["weights"]
        and result.data["fingerprint"] == header.identity["questions"]
        and result.settings["protocol"] == header.identity["protocol"]
    )


def _describe_read_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        details = error.errors()[0]
        return ": ".join(filter(None, [".".join(map(str, details["loc"])), details["msg"]]))
    return f"{error} is missing" if isinstance(error, KeyError) else summarize_error(error)


class RunEntry:
    """The metadata of one run directory, read on demand. What is unreadable counts as missing."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @cached_property
    def header(self) -> RunHeader | None:
        with suppress(OSError, *PARSE_ERRORS):
            return read_run_header(self.directory)
        return None

    @cached_property
    def settings(self) -> JsonObject:
        """The saved settings, which are empty until the run has finished."""
        settings = self.get_summary_section("settings")
        return settings and upgrade_settings(settings)

    def get_summary_section(self, key: str) -> JsonObject:
        """Return the object under `key` in results.json, without validating it."""
        with suppress(*PARSE_ERRORS):
            return dict(self._summary[key])
        return {}

    @cached_property
    def _summary(self) -> Any:
        with suppress(OSError, ValueError):
            return json.loads((self.directory / RESULTS_FILE).read_bytes())
        return {}


class RunIndex:
    """The runs under `root`, which holds one run, a sweep, or one of those for each task.

    An index caches what it has read, so create a new one after the directory changes.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def entries(self) -> list[RunEntry]:
        """The started runs in subdirectories, after that in `root` if a sweep began as one run."""
        return list(map(RunEntry, self._find_directories(RUN_HEADER_FILE, 0, 1)))

    @cached_property
    def saved_order(self) -> list[Path]:
        """The run directories that sweep.json lists. Some may have been deleted since."""
        with suppress(OSError, ValueError):
            content = _SweepFile.model_validate_json((self.root / SWEEP_FILE).read_bytes())
            return [self.root / name for name in content.order]
        return []

    def is_sweep(self) -> bool:
        if (self.root / SWEEP_FILE).is_file():
            return True
        # sweep.json can be missing, but each run's settings record the command's models.
        return any(
            entry.settings.get("output") and len(entry.settings["model"]) > 1
            for entry in self.entries
            if entry.directory != self.root
        )

    def list_finished_runs(self) -> list[Path]:
        """Return the directories of finished runs, by task and then in checkpoint order."""
        if (self.root / RESULTS_FILE).exists() and not self.saved_order:
            return [self.root]
        directories = self._find_directories(RESULTS_FILE, 0, 1)
        if not self.saved_order and (nested_runs := self._find_directories(RESULTS_FILE, 2)):
            task_roots = sorted({*directories, *(run.parent for run in nested_runs)})
            return [run for root in task_roots for run in RunIndex(root).list_finished_runs()]
        directories.sort(key=lambda path: get_natural_sort_key(str(path)))
        listed = [path for path in self.saved_order if path in directories]
        return sort_by_step(dict.fromkeys(listed + directories), get_checkpoint_name)

    def list_unfinished_runs(self) -> list[Path]:
        """Return the directories below `root` whose runs have started and not finished."""
        directories = self._find_directories(RUN_HEADER_FILE, 1, 2)
        return sorted(path for path in directories if not (path / RESULTS_FILE).exists())

    def _find_directories(self, file_name: str, *depths: int) -> list[Path]:
        """Return the directories that contain `file_name`, at each of `depths` below `root`."""
        return [
            path.parent
            for depth in depths
            for path in sorted(self.root.glob("*/" * depth + file_name))
        ]


def get_checkpoint_name(directory: Path) -> str:
    """Return the path of a run's `directory`, adjusted to sort by step as its checkpoint's does."""
    name = re.sub(r"-[0-9a-f]{10}$", "", str(directory))  # a default name ends in the run id
    model = RunEntry(directory).get_summary_section("model")
    with suppress(OSError, *PARSE_ERRORS):
        if any(entry.directory != directory for entry in RunIndex(directory).entries):
            name = str(directory / model["name"])  # a sweep's first run, saved in its root
        return f"{name}.pth" if model["source"].endswith((".pth", ".pt")) else name
    return name
