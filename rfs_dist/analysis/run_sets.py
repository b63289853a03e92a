"""Resolve the arguments of `compare` and `report` to ordered, labeled runs for each task.

An unfinished or failed run is never skipped silently: it is a warning, and for a gate an error.
"""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from rfs_dist.checkpoint_order import build_distinct_labels, sort_by_step
from rfs_dist.errors import EvaluationError, UsageError, format_suggestion
from rfs_dist.records import Result
from rfs_dist.storage.run_files import (
    RESULTS_FILE,
    RunIndex,
    build_unfinished_error,
    get_checkpoint_name,
    load_result,
)
lazy from rfs_dist.analysis.regrading import align_graders

logger = logging.getLogger(__name__)

RunSource = Result | str | os.PathLike[str]
RunSources = (
    RunSource | Mapping[str, RunSource | EvaluationError] | Iterable[RunSource | EvaluationError]
)
# The results of one argument, each with its key if the argument is a mapping.
LabeledResults = list[tuple[str | None, Result]]


class RunSet(NamedTuple):
    runs: dict[str, Result]  # by label, in order
    baseline: str


def load_run_group(source: RunSources | EvaluationError, for_gate: bool = False) -> LabeledResults:
    """Load the finished runs of `source`. With `for_gate`, raise if it is incomplete."""
    if isinstance(source, EvaluationError):  # `evaluate_sweep` has logged it already
        if for_gate:
            raise EvaluationError(f"A gate needs finished runs, and one failed: {source}")
        return []
    if isinstance(source, Result):
        return [(None, source)]
    if isinstance(source, str | os.PathLike):
        return [(None, result) for result in _load_directory(Path(source), for_gate)]
    if isinstance(source, Mapping):
        return [
            (str(key), result)
            for key, item in source.items()
            for _, result in load_run_group(item, for_gate)
        ]
    return [entry for item in source for entry in load_run_group(item, for_gate)]


def pair_runs_by_task(groups: list[LabeledResults]) -> dict[str | None, tuple[Result, Result]]:
    """Return runs A and B by task name, which is None if each group has one run.

    The result is empty unless `groups` are two, each with at most one run of a task.
    """
    if not _is_pairwise_comparison(groups):
        return {}
    runs_a, runs_b = (
        {result.data["task"] if len(group) > 1 else None: result for _, result in group}
        for group in groups
    )
    if runs_a.keys() != runs_b.keys():
        raise UsageError("These hold different tasks. Name one task's directory in each.")
    return {task_name: (runs_a[task_name], runs_b[task_name]) for task_name in runs_a}


def build_run_sets(
    groups: list[LabeledResults], baseline: str | None = None
) -> dict[str | None, RunSet]:
    """Return a run set by task name, or one under None if no group has several tasks.

    `baseline` is a label, a model's path or a run directory. It defaults to the first run.
    """
    label_by_id = {id(result): label for group in groups for label, result in group if label}
    results = _deduplicate_results(result for group in groups for _, result in group)
    if not results:
        raise UsageError("No finished run was given.")
    # The order of a mapping is kept, and so is that of two arguments, which are A and B.
    if not label_by_id and not _is_pairwise_comparison(groups):
        results = _sort_results_by_step(results)
    has_several_tasks = any(_count_tasks(group) > 1 for group in groups)
    results_by_task = defaultdict(list)
    for result in results:
        results_by_task[result.data["task"] if has_several_tasks else None].append(result)
    run_sets = {}
    for task_name, task_results in results_by_task.items():
        labeled_runs = _label_results(task_results, label_by_id)
        runs, baseline_label = _resolve_baseline(labeled_runs, baseline, task_name)
        aligned_runs = dict(zip(runs, align_graders(list(runs.values())), strict=True))
        run_sets[task_name] = RunSet(aligned_runs, baseline_label)
    return run_sets


def _load_directory(root: Path, for_gate: bool = False) -> Collection[Result]:
    index = RunIndex(root)
    results = {directory: load_result(directory) for directory in index.list_finished_runs()}
    for directory in index.list_unfinished_runs():
        if for_gate:
            raise build_unfinished_error(directory)
        logger.warning("%s is unfinished, and is left out.", directory)
    if for_gate:
        _validate_single_model(root, results)
    # `root` may also be a result file. If it is not, `load_result` raises the appropriate error.
    return results.values() or [load_result(root)]


def _validate_single_model(root: Path, results: dict[Path, Result]) -> None:
    """Raise unless `root` holds one run, or one for each task of the command that wrote it."""
    for directory, result in results.items():
        is_sweep_root = bool(RunIndex(directory).saved_order)
        if is_sweep_root or directory not in (root, root / result.data["task"]):
            path = directory / RESULTS_FILE if is_sweep_root else directory
            raise UsageError(f"A gate takes one model's run, and no sweep. Name one, like {path}.")
        missing_tasks = [name for name in result.settings["tasks"] if root / name not in results]
        if missing_tasks and directory != root:
            raise EvaluationError(
                f"{root} lacks {missing_tasks[0]}. Run its command again to add it."
            )


def _count_tasks(group: LabeledResults) -> int:
    return len({result.data["task"] for _, result in group})


def _is_pairwise_comparison(groups: list[LabeledResults]) -> bool:
    return len(groups) == 2 and all(0 < len(group) == _count_tasks(group) for group in groups)


def _deduplicate_results(results: Iterable[Result]) -> list[Result]:
    unique = {item.folder.resolve() if item.folder else id(item): item for item in results}
    return list(unique.values())


def _sort_results_by_step(results: list[Result]) -> list[Result]:
    names = [get_checkpoint_name(item.folder) if item.folder else "unsaved" for item in results]
    return [results[index] for index in sort_by_step(range(len(results)), names.__getitem__)]


def _label_results(results: list[Result], label_by_id: dict[int, str]) -> dict[str, Result]:
    """Label by key or model name. If those collide, use directory names, or else add a number."""
    labels = [label_by_id.get(id(result), result.model["name"]) for result in results]
    if len(set(labels)) < len(labels) and all(result.folder for result in results):
        labels = build_distinct_labels([str(result.folder) for result in results])
    label_counts = Counter(labels)
    return {
        f"{label} #{index + 1}" if label_counts[label] > 1 else label: result
        for index, (label, result) in enumerate(zip(labels, results, strict=True))
    }


def _resolve_baseline(
    runs: dict[str, Result], baseline: str | None, task_name: str | None
) -> RunSet:
    """Find `baseline` among `runs`, or else load it as a directory and prepend it."""
    if baseline is None or baseline in runs:
        return RunSet(runs, baseline or next(iter(runs)))
    for label, result in runs.items():
        if _matches_baseline(result, baseline, task_name):
            return RunSet(runs, label)
    path = Path(baseline)
    loaded = _load_directory(path) if RunIndex(path).list_finished_runs() else []
    candidates = [result for result in loaded if task_name in (None, result.data["task"])]
    if len(candidates) != 1:
        raise UsageError(
            f"--baseline {baseline!r} is none of these runs, nor one run's directory."
            f"{format_suggestion(baseline, runs)} They are {', '.join(runs)}."
        )
    return RunSet({baseline: candidates[0], **runs}, baseline)


def _matches_baseline(result: Result, baseline: str, task_name: str | None) -> bool:
    """Return whether `baseline` names the model or the directory of `result`."""
    path = Path(baseline).resolve()
    if Path(result.model["source"]).resolve() == path:
        return True
    if result.folder is None:
        return False
    directory = result.folder.resolve()
    output_directory = directory.parent if directory.name == task_name else directory
    return baseline == output_directory.name or path in (directory, output_directory)
