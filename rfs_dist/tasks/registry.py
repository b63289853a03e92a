"""The built-in tasks by name, and the selection of a command's tasks."""

from rfs_dist.config import EvalConfig
from rfs_dist.data.dataset import slugify
from rfs_dist.data.sources import DataSource
from rfs_dist.errors import (
    LM_EVAL_COMMAND_HINT,
    UsageError,
    format_suggestion,
    translate_lm_eval_task,
)
from rfs_dist.tasks import Task, gsm8k, math500, mmlu, mmlu_pro, mmlu_redux, mmmlu

TASKS = {
    task.name: task
    for task in (mmlu.TASK, mmlu_pro.TASK, mmlu_redux.TASK, mmmlu.TASK, math500.TASK, gsm8k.TASK)
}
# Saved runs have this as `data.task` for a user's data, so changing it would break comparisons.
CUSTOM_TASK_NAME = "mmlu"


def select_tasks(config: EvalConfig) -> list[Task]:
    """Return the tasks that --tasks names, or else the task for --data, or else MMLU."""
    for name in config.tasks:
        if name not in TASKS:
            raise _build_unknown_task_error(name)
    if len(config.tasks) > 1 and (config.data or config.data_config):
        raise UsageError(
            f"--{'data' if config.data else 'data_config'} belongs to one task, and --tasks "
            f"names {len(config.tasks)}. Run them one at a time."
        )
    if config.tasks:
        return [TASKS[name] for name in config.tasks]
    if not config.data:
        return [mmlu.TASK]
    for task in TASKS.values():
        if (benchmark := task.data_source.benchmark) and benchmark.repository.name == config.data:
            return [task]
    return [build_custom_task(config.data)]


def build_custom_task(path: str) -> Task:
    """Return the task for a user's data at `path`. A copy of MMLU is still reported as MMLU."""
    return Task(CUSTOM_TASK_NAME, DataSource(benchmark=mmlu.BENCHMARK, path=path))


def _build_unknown_task_error(name: str) -> UsageError:
    subsets = {task.name: [*map(slugify, task.subjects), *task.groups] for task in TASKS.values()}
    if flags := translate_lm_eval_task(name, subsets):
        return UsageError(f"lm-eval's `--tasks {name}` is `{flags}` here.")
    return UsageError(
        f"Unknown --tasks {name!r}.{format_suggestion(name, TASKS)} The choices are "
        f"{', '.join(TASKS)}. {LM_EVAL_COMMAND_HINT}"
    )
