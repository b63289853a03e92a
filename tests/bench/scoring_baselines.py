"""The scoring baselines: lm-eval and the book's script. Each runs in a worker process."""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

from tests.support import references


def measure_median_seconds(function, repeats):
    """Return the median seconds and the last result of `function`, which must synchronize."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations), result


def _build_teacher_forced_requests(subjects, limit):
    """Build the requests directly, since lm-eval has no task for this protocol."""
    from lm_eval.api.instance import Instance

    from tests.support.inputs import build_test_prompts

    prompts = build_test_prompts(Path("cais/mmlu"), subsets=subjects, limit=limit)
    variants = (prompt.variants[0] for prompt in prompts)
    pairs = ((stem, f" {answer}") for stem, answers in variants for answer in answers)
    return [Instance("loglikelihood", {}, pair, 0) for pair in pairs]


def _rank_batch_sizes(lm, requests, device, shots):
    """Return the batch sizes to try for `requests`: the timed ones by speed, then the fallbacks.

    The trials use questions of median length, since lm-eval batches requests of similar length.
    """
    questions = [requests[start : start + 4] for start in range(0, len(requests), 4)]
    questions.sort(key=lambda group: len(group[0].args[0]))
    batch_sizes, question_count = ((1, 4, 16), 16) if device == "cpu" else ((16, 32, 64, 128), 512)
    question_count //= 2 if shots else 1
    start = max(0, len(questions) - question_count) // 2
    trial_requests = [
        request for group in questions[start : start + question_count] for request in group
    ]
    trial_seconds = {}
    for batch_size in batch_sizes:
        lm.batch_size_per_gpu = batch_size
        trial_seconds[batch_size], _ = measure_median_seconds(
            lambda: references.compute_lm_eval_scores(lm, trial_requests), 1
        )
        if trial_seconds[batch_size] > min(trial_seconds.values()):
            break
    fallbacks = [size for size in range(max(trial_seconds), 0, -1) if size not in trial_seconds]
    return sorted(trial_seconds, key=trial_seconds.get) + fallbacks


def run_lm_eval(model, device, dtype, protocol, shots, subjects, limit, repeats):
    """Time lm-eval's requests alone, although rfs_dist's time includes building the prompts."""
    from lm_eval.models.huggingface import HFLM

    if protocol == "teacher_forced":
        requests = _build_teacher_forced_requests(subjects, limit)
    else:
        requests = references.build_lm_eval_requests(".", protocol, subjects, shots, limit)
    lm = HFLM(model, device=device, dtype=dtype, batch_size=1)
    references.compute_lm_eval_scores(lm, requests[:4])  # warmup
    for batch_size in _rank_batch_sizes(lm, requests, device, shots):
        lm.batch_size_per_gpu = batch_size
        try:
            seconds, scores = measure_median_seconds(
                lambda: references.compute_lm_eval_scores(lm, requests), repeats
            )
        except torch.OutOfMemoryError:  # lm-eval runs the longest prompts first
            continue
        if protocol == "teacher_forced":
            token_counts = [len(lm._encode_pair(*request.args)[1]) for request in requests]
            scores = (np.array(scores) / np.reshape(token_counts, (-1, 4))).tolist()
        return {"seconds": seconds, "scores": scores, "batch_size": batch_size}
    raise MemoryError("lm-eval ran out of memory at every batch size.")


def _import_offline_book_script(script_path):
    from reasoning_from_scratch import ch03

    ch03.download_qwen3_small = lambda **_: None  # it connects even if the file exists
    return references.import_book_script(script_path)


def run_book(script_path, device, subjects, limit, repeats):
    from tests.support.inputs import load_test_examples

    script = _import_offline_book_script(script_path)
    model, tokenizer = script.load_model_and_tokenizer("base", device, use_compile=False)
    model.eval()
    torch.set_float32_matmul_precision("high")
    questions = load_test_examples(Path("cais/mmlu"), subsets=subjects, limit=limit)
    seconds, scores = measure_median_seconds(
        lambda: references.compute_book_script_scores(script, model, tokenizer, questions, device),
        repeats,
    )
    return {"seconds": seconds, "scores": scores}


def run_book_command(script_path, device, subject, limit):
    """Run the whole script. It has no --limit, so its dataset is truncated."""
    script = _import_offline_book_script(script_path)
    load_dataset = script.load_dataset
    script.load_dataset = lambda *args, **options: load_dataset(*args, **options).select(
        range(limit)
    )
    sys.argv = ["book", "--device", device, "--subsets", subject]
    script.main()
