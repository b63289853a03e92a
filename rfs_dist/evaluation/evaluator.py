"""The whole run, in the order that the data flows.

task -> examples -> prompts -> batches -> | solver -> backend -> journal | -> gather -> metrics
                                          |   each rank, on its shard    |
"""

import gc
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

from rfs_dist.analysis.regrading import regrade_result
from rfs_dist.backends import Backend, WorkloadHints
from rfs_dist.errors import IncomparableRunError, UsageError
from rfs_dist.evaluation.batching import remove_finished_examples
from rfs_dist.evaluation.dispatcher import Dispatcher, Outputs
from rfs_dist.evaluation.headlines import format_start_line
from rfs_dist.evaluation.job import Job
from rfs_dist.evaluation.solvers import LogprobSolver, Solver, build_solver
from rfs_dist.evaluation.workload import Workload, build_workload, identify_run
from rfs_dist.metrics.aggregation import build_result, get_run_stats
from rfs_dist.models.live import use_exact_inference
from rfs_dist.records import ExampleOutput, Result, RunSpec, RunStats, TaskResult, Timing
from rfs_dist.storage.run_directory import RunStore
from rfs_dist.storage.run_files import SWEEP_FILE
from rfs_dist.tasks.registry import select_tasks
from rfs_dist.versions import get_library_versions


def run_job(job: Job) -> list[TaskResult]:
    """Evaluate every task on every model. Each task is read once, and each model loaded once."""
    distributed, checkpoint_finders = job.distributed, job.get_checkpoint_finders()
    tasks = select_tasks(job.config)
    workloads = [distributed.run_on_all_ranks(partial(build_workload, job, task)) for task in tasks]
    hints = WorkloadHints(
        needs_generation=any(workload.task.needs_generation for workload in workloads),
        token_count=sum(
            batch.estimated_tokens for workload in workloads for batch in workload.batches
        ),
    )
    results: list[TaskResult] = []
    new_sweep_roots = [root for task in tasks if (root := job.find_new_sweep_root(task.name))]
    for task in tasks:  # mark the sweeps now, so that one finished run cannot pass for the command
        job.save_sweep_order(task.name, results)
    for label, find_checkpoint in checkpoint_finders.items():
        backend = job.create_backend(find_checkpoint, hints)
        with use_exact_inference(distributed.device), closing(backend):
            for task, workload in zip(tasks, workloads, strict=True):
                result = job.run_with_error_handling(
                    label, partial(evaluate_task, job, workload, backend)
                )
                results.append(TaskResult(task.name, label, result))
                job.save_sweep_order(task.name, results)  # a sweep may be interrupted at any time
        if job.config.is_sweep:
            gc.collect()  # reference cycles may hold the model
    if all(isinstance(item.result, IncomparableRunError | UsageError) for item in results):
        for root in new_sweep_roots:  # a rejected sweep leaves no file
            (root / SWEEP_FILE).unlink(missing_ok=True)
    return results


def evaluate_task(job: Job, workload: Workload, backend: Backend) -> Result:
    """Run, resume or reopen the evaluation of `workload` on `backend`."""
    distributed, task, info = job.distributed, workload.task, backend.get_info()
    solver = build_solver(task, workload.prompts, info)
    identity, spec = identify_run(distributed, workload, backend.describe_model(), solver)

    with job.open_store(identity, spec) as store:
        outputs = store.load_completed_outputs(not info.has_hooks)
        if (previous := store.load_previous_result()) is None:
            outputs, stats = _solve_remaining(job, workload, backend, solver, spec, store, outputs)
        else:
            job.logger.info("This run is finished already.")
            if remove_finished_examples(workload.batches, outputs):  # its journal was deleted
                if previous.grader == spec.grader:
                    return previous
                regrade = partial(regrade_result, previous, task.graders[0])
                return distributed.run_on_main_and_broadcast(regrade)
            stats = replace(get_run_stats(previous), num_resumed=len(outputs))
        return store.save_result(
            _build_result(job, workload, outputs, spec, stats, previous), outputs
        )


def _solve_remaining(
    job: Job,
    workload: Workload,
    backend: Backend,
    solver: Solver,
    spec: RunSpec,
    store: RunStore,
    resumed_outputs: Outputs[ExampleOutput],
) -> tuple[Outputs[ExampleOutput], RunStats]:
    distributed, example_count = job.distributed, len(workload.prompts)
    distributed.run_on_all_ranks(solver.validate_prompts)
    store.acquire_lock()
    devices = backend.describe_devices()
    job.logger.info("%s", format_start_line(spec, example_count, len(resumed_outputs), devices))
    backend.load(workload.task.needs_generation)

    start_time = time.perf_counter() - workload.planning_seconds
    if isinstance(solver, LogprobSolver) and (job.is_library_call or job.config.is_sweep):
        solver.token_cache = workload.get_token_cache(backend.get_info(), solver.encoder)
    outputs = solver.solve(
        Dispatcher(backend, distributed, example_count),
        remove_finished_examples(workload.batches, resumed_outputs),
        store,
    )
    timing = Timing(
        scoring_seconds=time.perf_counter() - start_time, total_seconds=job.restart_timer()
    )
    execution = backend.collect_execution_stats()
    stats = RunStats(
        len(resumed_outputs), distributed.world_size, timing, execution, get_library_versions()
    )
    return resumed_outputs | outputs, stats


def _build_result(
    job: Job,
    workload: Workload,
    outputs: Outputs[ExampleOutput],
    spec: RunSpec,
    stats: RunStats,
    previous: Result | None,
) -> Result:
    build = partial(build_result, workload.task, workload.questions, outputs, spec, stats)
    if spec.grader is None:
        return build()
    if previous and previous.grader == spec.grader:  # saved grades never change
        spec = replace(spec, data=spec.data | {"graders": previous.data["graders"]})
        return replace(previous, **vars(spec), **vars(stats))
    # Grading uses every core, so only one rank does it.
    result = job.distributed.run_on_main_and_broadcast(build)
    return replace(result, regraded_from=previous.grader if previous else None)
