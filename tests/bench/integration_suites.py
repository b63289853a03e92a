"""Suites for the lm-eval backend and for evaluation during training."""

import shutil
from functools import partial
from itertools import product
from statistics import median

from tests.support import references


def measure_harness(workspace):
    """Send the same requests to rfs_dist's backend, and to `hf` at several batch sizes."""
    options = workspace.options
    if not options.benchmarks or not (model := workspace.get_model_directory("smollm")):
        return
    shutil.rmtree(directory := workspace.directory / "tasks", ignore_errors=True)
    references.write_lm_eval_tasks(directory, options.benchmarks.resolve())
    for dtype, task in product(options.dtypes, options.harness_tasks):
        is_generation = task == "gsm8k"
        run_harness = partial(
            workspace.run_worker,
            "integration_workers",
            "run_harness",
            model=model,
            device=workspace.device.type,
            dtype=dtype,
            task_directory=directory,
            task=task,
            limit=options.problems if is_generation else options.questions,
        )
        seconds = median(run_harness(batch_sizes=[None] * options.repeats).result)
        batch_sizes = options.batch_sizes if is_generation else [8, 16, 32, 64]
        baseline_seconds = run_harness(batch_sizes=batch_sizes).result
        yield {
            "task": task,
            "dtype": dtype,
            "speed-up": min(baseline_seconds) / seconds,
            "seconds": seconds,
            "baseline seconds by batch size": {
                batch_size: round(duration, 1)
                for batch_size, duration in zip(batch_sizes, baseline_seconds, strict=True)
            },
        }


def measure_training(workspace):
    """Time repeated calls of `evaluate` on a live LoRA model, excluding its forward passes."""
    if model := workspace.get_model_directory("smollm"):
        for question_count in (100, 1000, None):
            run = workspace.run_worker(
                "integration_workers",
                "run_repeated_evaluations",
                model=model,
                data=workspace.mmlu_directory,
                question_count=question_count,
            )
            yield {"questions": question_count or "all", **run.result}
