"""The timed parts of the integration suites. Each runs in a worker process."""

from functools import partial

import numpy as np
import torch

from tests.bench.scoring_baselines import measure_median_seconds


def run_harness(model, device, dtype, task_directory, task, limit, batch_sizes):
    """Return the seconds of the requests of `task` at each of `batch_sizes`.

    Batch sizes of None select rfs_dist's backend, and others select `hf`. Loading the model and
    building the prompts are excluded.
    """
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from rfs_dist.integrations.harness import RfsDistLM

    task_manager = TaskManager(include_path=task_directory, include_defaults=False)
    [loaded_task] = task_manager.load([task])["tasks"].values()
    loaded_task.set_fewshot_seed(1234)
    loaded_task.build_all_requests(limit=limit)
    lm = (HFLM if batch_sizes[0] else RfsDistLM)(model, device=device, dtype=dtype)
    run_requests, durations = getattr(lm, loaded_task.instances[0].request_type), []
    run_requests(loaded_task.instances[:1])  # warmup
    for batch_size in batch_sizes:
        lm.batch_size_per_gpu = batch_size
        durations.append(measure_median_seconds(lambda: run_requests(loaded_task.instances), 1)[0])
    return durations


def run_repeated_evaluations(model, data, question_count):
    """Time six calls of `evaluate`, with the forward pass stubbed except during validation."""
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from rfs_dist import evaluate
    from rfs_dist.engine.runners.tree import TreeRunner
    from rfs_dist.engine.validation import RunnerValidator

    lora_config = peft.LoraConfig(target_modules="all-linear")
    live_model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora_config)
    tokenizer = AutoTokenizer.from_pretrained(model)
    original_prepare, original_check_runner = TreeRunner.prepare, RunnerValidator.check_runner
    validation_seconds = []

    def prepare_without_forward(runner, requests):
        original_prepare(runner, requests)
        return lambda: torch.zeros(sum(request.num_scored_tokens for request in requests))

    def time_validation(*args):
        TreeRunner.prepare = original_prepare
        seconds, failure = measure_median_seconds(partial(original_check_runner, *args), 1)
        validation_seconds.append(seconds)
        TreeRunner.prepare = prepare_without_forward
        return failure

    RunnerValidator.check_runner = time_validation
    run_evaluation = partial(
        evaluate, live_model, tokenizer, data=data, random_sample=question_count
    )
    call_seconds = [measure_median_seconds(run_evaluation, 1)[0] for _ in range(6)]
    first_seconds, *later_seconds = np.subtract(call_seconds, validation_seconds)
    return {
        "first call seconds": first_seconds,
        "later call seconds": np.median(later_seconds),
        "validation seconds": np.median(validation_seconds),
    }
