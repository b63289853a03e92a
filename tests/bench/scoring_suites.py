"""Suites that compare log-likelihood scoring with a baseline, in throughput and in scores."""

from itertools import product
from statistics import median

import numpy as np
import torch
from transformers import AutoConfig

from tests.bench.llama_cpp import measure_prefill_throughput
from tests.bench.roofline import count_required_operations, measure_peak_flops

WORKLOADS = {  # name: (protocol, shots)
    "letter": ("letter", 0),
    "cloze": ("cloze", 0),
    "letter5": ("letter", 5),
    "teacher_forced": ("teacher_forced", 0),
}
FLOAT32_TOLERANCE = 2e-3


def _get_scores(run):
    return np.array([sample.scores for sample in run.result.samples])


def _compare_scores(workspace, run, baseline_scores, **flags):
    """Return the columns that show whether the scores of `run` agree with `baseline_scores`.

    In half precision, both are compared with a float32 run that otherwise has the same `flags`.
    """
    if flags["dtype"] == "float32":
        max_error = np.abs(_get_scores(run) - baseline_scores).max()
        return {"max abs error": max_error, "scores agree": bool(max_error < FLOAT32_TOLERANCE)}
    reference_scores = _get_scores(workspace.run_evaluation(**{**flags, "dtype": "float32"}))
    error = np.abs(_get_scores(run) - reference_scores).mean()
    baseline_error = np.abs(baseline_scores - reference_scores).mean()
    # A large baseline error would make the first condition hold trivially.
    is_close = (
        error < 1.5 * baseline_error and baseline_error < 0.1 * np.abs(reference_scores).mean()
    )
    return {
        "mean abs error": error,
        "baseline mean abs error": baseline_error,
        "scores agree": bool(is_close),
    }


def _measure_scoring(workspace, model_config, **flags):
    """Evaluate with `flags` --repeats times, and return the timing columns and the first run.

    Peak FLOP/s is measured before and after each run, because a shared machine's speed drifts.
    """
    dtype, runs, utilizations = getattr(torch, flags["dtype"]), [], []
    required = count_required_operations(model_config, data=workspace.mmlu_directory, **flags)
    peak_flops = [measure_peak_flops(workspace.device, dtype)]
    for _ in range(workspace.options.repeats):
        runs.append(workspace.run_evaluation(**flags))
        peak_flops.append(measure_peak_flops(workspace.device, dtype))
        utilizations.append(
            required.flop_count / runs[-1].scoring_seconds / np.mean(peak_flops[-2:])
        )
    seconds = median(run.scoring_seconds for run in runs)
    columns = {
        "seconds": seconds,
        "tokens/s": round(required.token_count / seconds),
        "peak GFLOP/s": round(median(peak_flops) / 1e9),
        "MFU": median(utilizations),
        "process seconds": median(run.process.seconds for run in runs),
        "peak GB": max(run.process.peak_bytes for run in runs) / 1e9,
    }
    return columns, runs[0]


def _add_baseline_columns(columns, baseline):
    return {
        "speed-up": baseline.result["seconds"] / columns["seconds"],
        "baseline seconds": baseline.result["seconds"],
        **columns,
        "baseline peak GB": baseline.process.peak_bytes / 1e9,
    }


def measure_book(workspace):
    """Compare with the book's script, which supports only bfloat16 and the `book` protocol."""
    options = workspace.options
    if not options.book_script:
        return
    model_config = AutoConfig.from_pretrained(workspace.get_model_directory("qwen"))
    baseline = workspace.run_worker(
        "scoring_baselines",
        "run_book",
        script_path=options.book_script.resolve(),
        device=workspace.device.type,
        subjects=workspace.subjects,
        limit=options.questions,
        repeats=options.repeats,
    )
    for protocol in ("book", "teacher_forced"):
        flags = {"local_dir": workspace.book_directory, "dtype": "bfloat16", "protocol": protocol}
        flags |= workspace.subset_flags
        columns, run = _measure_scoring(workspace, model_config, **flags)
        row = {"protocol": protocol, **_add_baseline_columns(columns, baseline)}
        if protocol == "book":
            row |= _compare_scores(workspace, run, baseline.result["scores"], **flags)
        yield row


def measure_lm_eval(workspace):
    """Compare with lm-eval's `hf` backend for each of --models, --dtypes and --workloads."""
    options = workspace.options
    for name in options.models:
        if model := workspace.get_model_directory(name):
            for dtype, workload in product(options.dtypes, options.workloads):
                yield _compare_with_lm_eval(
                    workspace, name, model, dtype, workload, options.questions
                )


def _compare_with_lm_eval(workspace, name, model, dtype, workload, limit):
    protocol, shots = WORKLOADS[workload]
    settings = {
        "model": model,
        "dtype": dtype,
        "protocol": protocol,
        "shots": shots,
        "limit": limit,
    }
    flags = workspace.subset_flags | settings
    columns, run = _measure_scoring(workspace, AutoConfig.from_pretrained(model), **flags)
    baseline = workspace.run_worker(
        "scoring_baselines",
        "run_lm_eval",
        device=workspace.device.type,
        subjects=workspace.subjects,
        repeats=workspace.options.repeats,
        **settings,
    )
    return {
        "model": name,
        "dtype": dtype,
        "workload": workload,
        "path": run.result.execution["path"],
        **_add_baseline_columns(columns, baseline),
        "baseline batch size": baseline.result["batch_size"],
        **_compare_scores(workspace, run, baseline.result["scores"], **flags),
    }


def measure_llama_cpp(workspace):
    """Compare with llama.cpp's bfloat16 prefill, which excludes the LM head and the tokenizer."""
    if not workspace.options.llama_bench:
        return
    for name in ("qwen", "smollm"):
        if not (model := workspace.get_model_directory(name)):
            continue
        model_config = AutoConfig.from_pretrained(model)
        flags = {"model": model, "dtype": "bfloat16", "protocol": "teacher_forced"}
        throughput_before = measure_prefill_throughput(workspace, model_config)
        columns, _ = _measure_scoring(workspace, model_config, **flags, **workspace.subset_flags)
        throughput_after = measure_prefill_throughput(workspace, model_config)
        baseline_throughput = (throughput_before + throughput_after) / 2
        yield {
            "model": name,
            "speed-up": columns["tokens/s"] / baseline_throughput,
            "baseline tokens/s": round(baseline_throughput),
            **columns,
        }
