"""The Python interface. Only `evaluate` and `evaluate_sweep` import torch, when called."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, overload

lazy import torch

from rfs_dist.analysis.run_sets import RunSources, build_run_sets, load_run_group, pair_runs_by_task
from rfs_dist.config import EvalConfig
from rfs_dist.errors import EvaluationError, UsageError
from rfs_dist.records import Result, TaskResult
lazy from rfs_dist.analysis import comparison
lazy from rfs_dist.analysis.comparison import Comparison, SweepComparison
lazy from rfs_dist.evaluation.evaluator import run_job
lazy from rfs_dist.evaluation.job import open_library_job
lazy from rfs_dist.evaluation.offline_grading import grade_source
lazy from rfs_dist.evaluation.preview import format_first_prompts
lazy from rfs_dist.fingerprint import prefetch_file_hashes
lazy from rfs_dist.models.loader import apply_chat_default
lazy from rfs_dist.models.weight_files import predict_weight_files
lazy from rfs_dist.reporting.report import render_notebook_summary, write_report

PathLike = str | os.PathLike[str]
# These are aliases, since a TypedDict evaluates its annotations at once, and would import torch.
type Device = str | torch.device
type Dtype = str | torch.dtype
TaskName = Literal["mmlu", "mmlu_pro", "mmlu_redux", "mmmlu", "math500", "gsm8k"]


class Flags(TypedDict, total=False):
    """The keyword types of `EvalConfig`'s settings, for type checkers. None is the default."""

    which_model: Literal["base", "reasoning"] | None
    local_dir: PathLike | None
    revision: str | None
    trust_remote_code: bool
    base_model: PathLike | None
    bos: bool | None
    no_bos: bool
    data: PathLike | None
    data_config: str | Iterable[str] | None
    columns: str | None
    subsets: str | Iterable[str] | None
    split: str | None
    limit: int | None
    random_sample: int | None
    seed: int | None
    protocol: str | None
    shots: int | None
    chat: bool | None
    no_chat: bool
    system: str | None
    chat_template_kwargs: str | Mapping[str, object] | None
    rotate: bool
    shuffle_choices: bool | None
    no_shuffle_choices: bool
    think: int | str | Iterable[int] | None
    max_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    repeats: int | None
    grader: str | None
    device: Device | None
    dtype: Dtype | None
    kernels: Literal["auto", "torch", "triton"] | None
    speculative_tokens: int | None
    max_memory: str | int | None
    output: PathLike | None


@overload
def evaluate(
    model: PathLike | torch.nn.Module | None = None,
    tokenizer: Any = None,
    *,
    tasks: TaskName | None = None,
    show_prompt: Literal[False] = False,
    **flags: Unpack[Flags],
) -> Result: ...
@overload
def evaluate(
    model: PathLike | torch.nn.Module | None = None,
    tokenizer: Any = None,
    *,
    tasks: list[str] | tuple[str, ...],
    show_prompt: Literal[False] = False,
    **flags: Unpack[Flags],
) -> dict[str, Result]: ...
@overload
def evaluate(
    model: PathLike | torch.nn.Module | None = None,
    tokenizer: Any = None,
    *,
    tasks: str,  # which may name several, as "math500,gsm8k" does
    show_prompt: Literal[False] = False,
    **flags: Unpack[Flags],
) -> Result | dict[str, Result]: ...
@overload
def evaluate(
    model: PathLike | torch.nn.Module | None = None,
    tokenizer: Any = None,
    *,
    tasks: str | Iterable[str] | None = None,
    show_prompt: Literal[True],
    **flags: Unpack[Flags],
) -> None: ...
def evaluate(
    model: PathLike | torch.nn.Module | None = None,
    tokenizer: Any = None,
    *,
    tasks: str | Iterable[str] | None = None,
    show_prompt: bool = False,
    **flags: Unpack[Flags],
) -> Result | dict[str, Result] | None:
    """Score one model. The keywords are the command line's flags.

    `model` is a hub name, a path, or a live model together with its `tokenizer`. A live model
    is left as it was, and so are the random state and torch's settings. Within a process group,
    call this on every rank: they share the work, and each gets the whole result. Nothing is
    written unless `output` is given. A list of `tasks`, or several, gives a result for each.
    """
    start_time = time.perf_counter()
    live_model = (model, tokenizer) if isinstance(model, torch.nn.Module) else None
    if not live_model and not isinstance(tokenizer, str | os.PathLike | None):
        raise UsageError("For a saved model, tokenizer= is a path or a name on the hub.")
    model_keywords = {} if live_model else {"model": model, "tokenizer": tokenizer}
    config = EvalConfig.from_keywords(tasks=tasks, **model_keywords, **flags)
    if config.is_sweep:
        raise UsageError("evaluate() scores one model. For several, call evaluate_sweep().")
    if show_prompt:
        print(format_first_prompts(config, live_model))
        return None

    task_results = _run_library_job(config, start_time, live_model)
    results = {item.task: item.result for item in task_results if isinstance(item.result, Result)}
    is_single_result = len(results) == 1 and (tasks is None or isinstance(tasks, str))
    return next(iter(results.values())) if is_single_result else results


def evaluate_sweep(
    models: PathLike | Iterable[PathLike],
    *,
    tokenizer: PathLike | None = None,
    tasks: str | Iterable[str] | None = None,
    **flags: Unpack[Flags],
) -> dict[str, Result | EvaluationError]:
    """Score several saved models, given as a list or a pattern such as "checkpoints/*.pth".

    Returns each one's result by name, in order, or the error that stopped it. With
    several tasks the names are "task/model".
    """
    start_time = time.perf_counter()
    config = EvalConfig.from_keywords(model=models, tokenizer=tokenizer, tasks=tasks, **flags)
    if not config.model:
        raise UsageError("evaluate_sweep() was given no models.")
    task_results = _run_library_job(config, start_time, continue_on_error=True)
    has_several_tasks = len(config.tasks) > 1
    return {
        f"{task}/{model}" if has_several_tasks else model: result
        for task, model, result in task_results
    }


def _run_library_job(
    config: EvalConfig,
    start_time: float,
    live_model: tuple[Any, Any] | None = None,
    continue_on_error: bool = False,
) -> list[TaskResult]:
    if config.output and not live_model:
        prefetch_file_hashes(predict_weight_files(config))
    if config.download_only:
        raise UsageError("--download_only is for the command line. Drop download_only=.")
    with open_library_job(apply_chat_default(config, live_model), start_time, live_model) as job:
        return run_job(replace(job, continue_on_error=continue_on_error))


def compare(
    *runs: RunSources, baseline: str | None = None, max_drop: float | None = None
) -> Comparison | SweepComparison | dict[str, Comparison | SweepComparison]:
    """Compare two `runs` question by question, or a sweep or more runs with their `baseline`.

    A run is a `Result` or a directory, and a sweep is a directory, a list or a dictionary by
    name. Directories of several tasks give a comparison for each. With `max_drop`, in points,
    read `gate.passed`.
    """
    if max_drop is not None and not (math.isfinite(max_drop) and 0 <= max_drop < 100):
        raise UsageError(f"--max_drop takes points of accuracy, such as 1.0, not {max_drop!r}.")
    groups = [load_run_group(run, for_gate=max_drop is not None and len(runs) == 2) for run in runs]

    comparisons: dict[str | None, Comparison | SweepComparison] = {}
    if baseline is None and (run_pairs := pair_runs_by_task(groups)):
        margin = None if max_drop is None else max_drop / 100
        comparisons = {
            task: comparison.compare_runs(a, b, margin) for task, (a, b) in run_pairs.items()
        }
    elif max_drop is not None:
        raise UsageError(
            "--max_drop takes two runs and no --baseline: the trusted one, and then the new one."
        )
    else:
        for task, run_set in build_run_sets(groups, baseline).items():
            if len(run_set.runs) < 2:
                raise UsageError("There is only one run to compare. Name another, or a sweep.")
            comparisons[task] = comparison.compare_sweep(*run_set)
    return (
        comparisons[None]
        if None in comparisons
        else {str(task): item for task, item in comparisons.items()}
    )


def report(
    *runs: RunSources, output: str | os.PathLike[str] = "report.html", baseline: str | None = None
) -> list[Path]:
    """Write an HTML page, or the subjects as .csv or .md. Returns one file for each task."""
    return write_report(runs, Path(output).expanduser(), baseline)


def grade(
    source: str | os.PathLike[str],
    *,
    grader: str | None = None,
    columns: str | None = None,
    output: str | os.PathLike[str] | None = None,
) -> Result:
    """Grade the question file or the run directory `source`. A file needs a `completion` column.

    Nothing is written unless `output` is given.
    """
    output_directory = None if output is None else Path(output).expanduser()
    return grade_source(Path(source).expanduser(), grader, columns, output_directory)


def _render_result_html(result: Result) -> str:
    return render_notebook_summary(result)


# Jupyter calls this method. It is attached here because `records` is a layer below `reporting`.
Result._repr_html_ = _render_result_html  # type: ignore[attr-defined]
