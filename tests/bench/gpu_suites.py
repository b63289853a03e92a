"""Suites for one GPU, in bfloat16 and in the order of their importance.

All models have random weights. With --tiny they and the workloads shrink, for a trial on a CPU.
"""

import json
import shutil
import sys
from contextlib import chdir
from unittest.mock import patch

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoTokenizer

from rfs_dist import evaluate
from rfs_dist.engine import sampler
from rfs_dist.requests import SamplingParams
from tests.bench.roofline import count_required_operations, measure_peak_flops
from tests.bench.scoring_baselines import run_lm_eval
from tests.bench.token_workloads import (
    build_requests,
    generate_tokens,
    open_backend,
    release_memory,
)
from tests.support.inputs import get_sample_scores
from tests.support.processes import ACCELERATE_COMMAND, MODULE_COMMAND, ROOT

ONE_RANK_COMMAND = (*ACCELERATE_COMMAND, "--num_processes=1", "-m", "rfs_dist")
GREEDY, RANDOM = SamplingParams(), SamplingParams(temperature=0.6)
PROFILED_KERNEL_COUNT = 12


def _get_mmlu_flags(workspace, limit=None):
    """Return the flags for all subjects, with at most `limit` questions of each."""
    flags = {"data": workspace.mmlu_directory, "subsets": "all", "limit": limit}
    return flags | ({"subsets": workspace.subjects[0], "limit": 4} if workspace.is_tiny else {})


def _get_model_flags(workspace):
    device = workspace.device.type
    return {"local_dir": workspace.book_directory, "dtype": "bfloat16", "device": device}


def _load_tokenizer(workspace):
    return AutoTokenizer.from_pretrained(workspace.get_model_directory("qwen"))


def _time_scoring(*model_and_tokenizer, **flags):
    """Return the result of a second call, whose kernels are compiled. It tokenizes again."""
    evaluate(*model_and_tokenizer, **flags | {"limit": 1})
    with patch.dict("rfs_dist.evaluation.workload._workload_cache", clear=True):
        return evaluate(*model_and_tokenizer, **flags)


def _compute_utilization(workspace, config, result, flags):
    """Return the share of the measured roof that the necessary FLOPs of `result` reached."""
    flags = {"local_dir": workspace.book_directory, "protocol": "teacher_forced"} | flags
    flop_count = count_required_operations(config, **flags).flop_count
    peak_flops = measure_peak_flops(workspace.device, torch.bfloat16)
    return {
        "MFU": flop_count / result.timing["scoring_seconds"] / peak_flops,
        "roof TFLOP/s": round(peak_flops / 1e12),
    }


def _draw_requests(workspace, count, min_length, max_length):
    """Return random prompts. Their lengths and those of the outputs are uniformly distributed."""
    if workspace.is_tiny:
        count, min_length, max_length = 3, 2, 6
    generator = np.random.default_rng(0)
    prompt_lengths, output_lengths = generator.integers(min_length, max_length + 1, (2, count))
    prompts = [generator.integers(0, 10_000, length) for length in prompt_lengths]
    return build_requests(prompts, output_lengths)


def _time_generation(backend, requests, sampling_params):
    outputs, timestamps = generate_tokens(backend, requests, sampling_params)
    seconds = timestamps[-1] - timestamps[0]
    throughput = round(sum(map(len, outputs)) / seconds)
    return {"seconds": seconds, "steps": len(timestamps) - 1, "tokens/s": throughput}


def measure_gpu_command(workspace):
    """Time the whole command on all of MMLU at the Qwen3-0.6B shape."""
    shutil.rmtree(workspace.triton_cache_directory, ignore_errors=True)
    flags = _get_mmlu_flags(workspace) | {"local_dir": workspace.book_directory}
    for name, launcher in {
        "accelerate launch, cold kernel cache": ONE_RANK_COMMAND,
        "accelerate launch": ONE_RANK_COMMAND,
        "rfs-dist": MODULE_COMMAND,
    }.items():
        run = workspace.run_evaluation(launcher=launcher, **flags)
        yield {
            "command": name,
            "kernels": run.result.execution["kernels"],
            "scoring seconds": run.scoring_seconds,
            "process seconds": run.process.seconds,
        }


def measure_gpu_decoding(workspace):
    """Run mini-sglang's benchmark, and decode one long sequence, at the Qwen3-0.6B shape."""
    requests = _draw_requests(workspace, 256, 100, 1024)
    with open_backend(**_get_model_flags(workspace)) as backend:
        for name in ("256 sequences, with graph capture", "256 sequences"):
            yield {"workload": name, **_time_generation(backend, requests, RANDOM)}
    prompt_length, output_length = (80, 4) if workspace.is_tiny else (16_384, 200)
    requests = build_requests([np.arange(prompt_length) % 10_000], [output_length])
    with open_backend(**_get_model_flags(workspace), speculative_tokens=0) as backend:
        _, timestamps = generate_tokens(backend, requests, RANDOM)
    step_seconds = np.median(np.diff(timestamps[-output_length:]))
    yield {"workload": f"one sequence of {prompt_length:,} tokens", "ms/token": 1000 * step_seconds}


def measure_gpu_scoring(workspace):
    """Score MMLU at two shapes. The scores must be close to those of torch's kernels."""
    config = AutoConfig.from_pretrained(workspace.get_model_directory("qwen"))
    for protocol, shots in (("teacher_forced", 0), ("letter", 5)):
        flags = _get_mmlu_flags(workspace) | {"protocol": protocol, "shots": shots}
        result = _time_scoring(**flags, **_get_model_flags(workspace))
        sample_flags = flags | _get_mmlu_flags(workspace, 10) | _get_model_flags(workspace)
        scores, torch_scores = (
            np.array(get_sample_scores(evaluate(**sample_flags, kernels=kernels)))
            for kernels in ("auto", "torch")
        )
        tolerance = torch.finfo(torch.bfloat16).eps * -torch_scores.mean()
        yield {
            "workload": f"0.6B, {protocol}, {shots}-shot",
            "seconds": result.timing["scoring_seconds"],
            **_compute_utilization(workspace, config, result, flags),
            "scores agree": bool(np.abs(scores - torch_scores).mean() < tolerance),
        }
    model, flags = workspace.build_random_model("qwen_8b"), _get_mmlu_flags(workspace, 50)
    result = _time_scoring(model, _load_tokenizer(workspace), **flags)
    yield {
        "workload": f"8B, live, {result.num_examples:,} questions",
        "seconds": result.timing["scoring_seconds"],
        **_compute_utilization(workspace, model.config, result, flags),
    }


def measure_gpu_drafts(workspace):
    """Replay Qwen3's reasoning: the sampler runs, and the recorded token replaces its result."""
    tokenizer, directory = _load_tokenizer(workspace), workspace.options.benchmarks
    problems = json.loads((directory / "math500/math500_test.json").read_text())
    problem_by_id = {row["unique_id"]: row["problem"] for row in problems}
    lines = (directory / "replies/qwen3_thinking.jsonl").read_text().splitlines()
    rows, max_length = list(map(json.loads, lines)), 8192
    if workspace.is_tiny:
        rows, max_length = rows[:2], 20
    prompts = tokenizer([problem_by_id[row["unique_id"]] for row in rows]).input_ids
    traces = [ids[:max_length] for ids in tokenizer([row["completion"] for row in rows]).input_ids]
    table = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, traces)), batch_first=True)
    table = table.to(workspace.device)
    # With these seeds, a row's RNG offset is gamma * (request index + RNG_DRAWS_PER_STEP * step).
    requests = build_requests(prompts, map(len, traces), seed_stride=sampler._GAMMA)
    inverse_gamma = (pow(sampler._GAMMA, -1, 2**64) + 2**63) % 2**64 - 2**63
    sample = sampler.Sampler.sample

    def replay_tokens(self, logits, rng_offsets):
        sample(self, logits, rng_offsets)
        counters, stride = rng_offsets * inverse_gamma, sampler.RNG_DRAWS_PER_STEP
        steps = (counters // stride).clamp(0, table.shape[1] - 1)
        return table[(counters % stride).clamp(max=len(table) - 1), steps]

    seconds = []
    for count in (0, None):
        with (
            open_backend(**_get_model_flags(workspace), speculative_tokens=count) as backend,
            patch.object(sampler.Sampler, "sample", replay_tokens),
        ):
            outputs, timestamps = generate_tokens(backend, requests, RANDOM)
        seconds.append(timestamps[-1] - timestamps[0])
        yield {
            "drafts": "automatic" if count is None else "off",
            "seconds": seconds[-1],
            "steps": len(timestamps) - 1,
            "tokens/s": round(sum(map(len, traces)) / seconds[-1]),
            "speed-up": seconds[0] / seconds[-1],
            "scores agree": outputs == traces,
        }


def measure_gpu_lm_eval(workspace):
    """Compare with lm-eval on a sample of each subject, since it takes minutes on all of MMLU."""
    model, flags = workspace.get_model_directory("qwen"), _get_mmlu_flags(workspace, 30)
    result = _time_scoring(model, dtype="bfloat16", device=workspace.device.type, **flags)
    with chdir(workspace.directory):
        baseline = run_lm_eval(
            str(model),
            workspace.device.type,
            "bfloat16",
            "teacher_forced",
            shots=0,
            subjects=result.subsets,
            limit=flags["limit"],
            repeats=1,
        )
    yield {
        "questions": result.num_examples,
        "speed-up": baseline["seconds"] / result.timing["scoring_seconds"],
        "baseline seconds": baseline["seconds"],
        "baseline batch size": baseline["batch_size"],
    }


def measure_gpu_architectures(workspace):
    """Score and generate with live models that run their own modules."""
    tokenizer, requests = _load_tokenizer(workspace), _draw_requests(workspace, 128, 100, 100)
    for name in ("qwen", "lora", "gemma", "moe", "hybrid"):
        release_memory()
        model = workspace.build_random_model(name)
        result = _time_scoring(model, tokenizer, **_get_mmlu_flags(workspace, 5))
        with open_backend((model, tokenizer)) as backend:
            generate_tokens(backend, [item._replace(max_tokens=2) for item in requests], RANDOM)
            throughput = _time_generation(backend, requests, RANDOM)["tokens/s"]
        yield {
            "model": name,
            "path": result.execution["path"],
            "kernels": result.execution["kernels"],
            "scored questions/s": round(result.num_examples / result.timing["scoring_seconds"]),
            "generated tokens/s": throughput,
        }
        del model


def measure_gpu_invariance(workspace):
    """Count the greedy completions that change with the batch size and with draft tokens."""
    requests, outputs = _draw_requests(workspace, 64, 100, 200), []
    for max_num_seqs, count, request_count in ((64, 0, 64), (64, 3, 64), (16, 0, 64), (1, 0, 8)):
        with open_backend(**_get_model_flags(workspace), speculative_tokens=count) as backend:
            outputs.append(
                generate_tokens(backend, requests[:request_count], GREEDY, max_num_seqs)[0]
            )
        yield {
            "batch size": max_num_seqs,
            "draft tokens": count,
            "completions": len(outputs[-1]),
            "changed": sum(a != b for a, b in zip(outputs[0], outputs[-1], strict=False)),
        }


def measure_gpu_profile(workspace):
    """List the kernels that take the most time in scoring and in decoding."""
    is_gpu, flags = workspace.device.type == "cuda", _get_model_flags(workspace)

    def list_kernels(workload, run):
        with profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as log:
            run()
        events = [
            (item.self_device_time_total if is_gpu else item.self_cpu_time_total, item)
            for item in log.key_averages()
        ]
        yield {"workload": workload, "ms": sum(duration for duration, _ in events) / 1000}
        for duration, item in sorted(events, key=lambda pair: -pair[0])[:PROFILED_KERNEL_COUNT]:
            yield {"ms": duration / 1000, "calls": item.count, "kernel": item.key[:70]}

    yield from list_kernels("MMLU", lambda: evaluate(**_get_mmlu_flags(workspace), **flags))
    requests = [
        request._replace(max_tokens=min(request.max_tokens, 100))
        for request in _draw_requests(workspace, 128, 400, 1400)
    ]
    with open_backend(**flags, speculative_tokens=0) as backend:
        yield from list_kernels("128 sequences", lambda: generate_tokens(backend, requests, RANDOM))


def measure_gpu_tests(workspace):
    """Run the tests that use a GPU if there is one."""
    release_memory()
    paths = ["tests/engine/test_triton_operators.py"] if workspace.is_tiny else ["tests/engine"]
    options = ["-q", "-n", "auto", "-k", "not kernel_compilation", "-m", "not network"]
    command = [sys.executable, "-m", "pytest", *options, *(ROOT / path for path in paths)]
    yield {"result": workspace.run_process(command).output.splitlines()[-1]}
