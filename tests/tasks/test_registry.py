"""Selecting tasks, and resolving a task that has no benchmark."""

from dataclasses import replace

import pytest

from rfs_dist.config import EvalConfig
from rfs_dist.data.sources import DataSource
from rfs_dist.prompts.templates import GenerationDefaults
from rfs_dist.tasks import Task
from rfs_dist.tasks.registry import TASKS, select_tasks
from rfs_dist.tasks.resolution import resolve_task
from tests.support.scripted_models import save_rows


def test_custom_data_gets_a_separate_task_with_the_saved_name():
    [task] = select_tasks(EvalConfig.from_keywords(data="quiz.csv"))
    assert task is not TASKS["mmlu"]
    assert (task.name, task.data_source.path) == ("mmlu", "quiz.csv")


def test_benchmark_repository_selects_its_task():
    assert select_tasks(EvalConfig.from_keywords(data="openai/gsm8k")) == [TASKS["gsm8k"]]


def test_task_needs_only_a_name_and_a_path():
    path = save_rows({"question": "Which?", "choices": ["x", "y"], "answer": "B"})
    task = Task("quiz", DataSource(path=path))
    resolved = resolve_task(task, EvalConfig())
    assert (resolved.dataset.title, resolved.protocol.name) == ("rows.jsonl", "teacher_forced")

    defaults = GenerationDefaults(max_new_tokens=7)
    task = replace(task, protocol="generate", graders=("answer_is",), generation_defaults=defaults)
    resolved = resolve_task(task, EvalConfig())
    assert (resolved.graders, resolved.config.max_new_tokens) == (("answer_is",), 7)


def test_data_source_needs_a_location():
    with pytest.raises(ValueError, match="a benchmark or a path"):
        resolve_task(Task("quiz", DataSource()), EvalConfig())
