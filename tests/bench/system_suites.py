"""Suites for the costs around the forward pass: launch, preprocessing, memory and ranks."""

import json
import subprocess
import sys
import time
from functools import partial
from statistics import median

import numpy as np
import torch

from rfs_dist.config import EvalConfig
from rfs_dist.engine.attention import build_attention_tiles
from rfs_dist.engine.ops import Operators
from rfs_dist.engine.prefix_tree import build_prefix_tree
from rfs_dist.evaluation import batching
from rfs_dist.models.book import BookLoader
from rfs_dist.prompts.templates import PROTOCOLS
from tests.bench.workspace import BOOK_WEIGHTS_NAME, TWO_RANK_COMMAND, build_worker_command
from tests.support.inputs import build_test_encoder, build_test_prompts
from tests.support.models import TINY_BOOK_CONFIG, build_book_model, train_qwen_style_tokenizer
from tests.support.processes import ACCELERATE_COMMAND, MODULE_COMMAND


def _measure_medians(workspace, *timers):
    """Return the median of each of `timers`. Interleaving them cancels drift in machine speed."""
    rounds = [[timer() for timer in timers] for _ in range(workspace.options.repeats)]
    return [median(seconds) for seconds in zip(*rounds, strict=True)]


def _time_scoring(workspace, **flags):
    return workspace.run_evaluation(**flags).scoring_seconds


def _time_evaluation_process(workspace, **flags):
    return workspace.run_evaluation(**flags).process.seconds


def _time_command(workspace, command):
    return workspace.run_process(command).seconds


def _time_scoring_with_busy_core(workspace, **flags):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            return _time_scoring(workspace, **flags)
        finally:
            busy_process.kill()


def measure_contention(workspace):
    """Measure the slowdown of scoring while another process occupies one core."""
    for name in workspace.options.models:
        if not (model := workspace.get_model_directory(name)):
            continue
        flags = {"model": model, "dtype": "bfloat16", **workspace.subset_flags}
        idle_seconds, contended_seconds = _measure_medians(
            workspace,
            partial(_time_scoring, workspace, **flags),
            partial(_time_scoring_with_busy_core, workspace, **flags),
        )
        yield {
            "model": name,
            "slowdown": contended_seconds / idle_seconds,
            "idle seconds": idle_seconds,
        }


def measure_offloading(workspace):
    """Compare layer offloading under --max_memory 1GB with fully resident weights."""
    models = {"the book's .pth, Qwen3-0.6B shape": {"local_dir": workspace.book_directory}}
    if directory := workspace.get_model_directory("smollm_1.7b"):
        models["SmolLM2-1.7B-Instruct"] = {"model": directory}
    for name, model_flags in models.items():
        flags = {"dtype": "bfloat16", **model_flags, **workspace.subset_flags}
        resident_runs, offloaded_runs = [], []
        for _ in range(workspace.options.repeats):
            resident_runs.append(workspace.run_evaluation(**flags))
            offloaded_runs.append(workspace.run_evaluation(max_memory="1GB", **flags))
        resident_seconds = median(run.scoring_seconds for run in resident_runs)
        offloaded_seconds = median(run.scoring_seconds for run in offloaded_runs)
        yield {
            "model": name,
            "throughput / resident": resident_seconds / offloaded_seconds,
            "seconds": offloaded_seconds,
            "private GB": max(run.process.private_bytes for run in offloaded_runs) / 1e9,
            "private GB when resident": resident_runs[0].process.private_bytes / 1e9,
            "fetched GB": offloaded_runs[0].result.execution["fetched_bytes"] / 1e9,
            "scores agree": offloaded_runs[0].result.samples == resident_runs[0].result.samples,
        }


def measure_cold_start(workspace):
    """Time a five-question evaluation from process start to exit, against the baselines' CLIs."""
    subject, device = workspace.subjects[0], workspace.device.type

    def build_row(baseline_name, baseline_command, **flags):
        flags |= {"subsets": subject, "limit": 5, "dtype": "bfloat16"}
        seconds, baseline_seconds = _measure_medians(
            workspace,
            partial(_time_evaluation_process, workspace, **flags),
            partial(_time_command, workspace, baseline_command),
        )
        return {
            "baseline": baseline_name,
            "speed-up": baseline_seconds / seconds,
            "seconds": seconds,
            "baseline seconds": baseline_seconds,
        }

    if script := workspace.options.book_script:
        command = build_worker_command(
            "scoring_baselines",
            "run_book_command",
            script_path=script.resolve(),
            device=device,
            subject=subject,
            limit=5,
        )
        yield build_row("the book's script", command, local_dir=workspace.book_directory)
    for name in ("qwen", "smollm"):
        if model := workspace.get_model_directory(name):
            command = [sys.executable, "-m", "lm_eval", f"--tasks=mmlu_{subject}", "--limit=5"]
            command += [f"--model_args=pretrained={model},dtype=bfloat16", f"--device={device}"]
            yield build_row(f"lm-eval, {name}", command, model=model, protocol="letter")


def _preprocess_mmlu(workspace, tokenizer, protocol, shots):
    """Load, plan, tokenize and pack all of MMLU, and return the token count of each batch."""
    prompts = build_test_prompts(workspace.mmlu_directory, protocol, shots=shots)
    encoder = build_test_encoder(tokenizer, protocol)
    token_counts = {}
    for batch in batching.plan_batches(prompts, batching.CUDA_BATCH_BUDGET):
        encoded = encoder.encode([prompts[index] for index in batch.example_indices])
        requests = encoded.requests
        tree = build_prefix_tree(requests, Operators.tile_size)
        token_counts[batch] = len(build_attention_tiles(tree, Operators.tile_size).positions)
    return token_counts


def measure_preprocessing(workspace):
    """Time the host-side preprocessing of all of MMLU, with CUDA's batch budget."""
    eval_config = EvalConfig(local_dir=str(workspace.book_directory))
    tokenizer, _ = BookLoader().find_tokenizer(None, eval_config)
    protocols = [name for name, protocol in PROTOCOLS.items() if not protocol.generation_template]
    workloads = [(name, 0) for name in protocols]
    workloads += [(name, 5) for name in protocols if "book" not in name]
    for protocol, shots in workloads:
        durations = []
        for _ in range(workspace.options.repeats):
            start_time = time.perf_counter()
            token_counts = _preprocess_mmlu(workspace, tokenizer, protocol, shots)
            durations.append(time.perf_counter() - start_time)
        shards = batching.assign_batches(list(token_counts), 8)
        rank_loads = [sum(token_counts[batch] for batch in shard) for shard in shards]
        yield {
            "protocol": protocol,
            "shots": shots,
            "seconds": median(durations),
            "tokens": sum(rank_loads),
            "load imbalance of 8 ranks, %": 100 * (max(rank_loads) / np.mean(rank_loads) - 1),
        }


def measure_data_parallel(workspace):
    """Measure the overhead of a second rank, and that of `accelerate launch`."""
    model = workspace.get_model_directory("smollm") or workspace.get_model_directory("qwen")
    flags = {"model": model, "limit": 4, "dtype": "bfloat16"}
    time_scoring = partial(_time_scoring, workspace, **flags)

    def time_independent_processes():
        """Run the whole job twice concurrently, and return the seconds per job."""
        waiters = [workspace.start_evaluation(num_threads=1, **flags) for _ in range(2)]
        return np.mean([wait_for_run().scoring_seconds for wait_for_run in waiters]) / 2

    comparisons = {
        "two ranks / two independent processes": (
            partial(time_scoring, launcher=TWO_RANK_COMMAND, num_threads=1),
            time_independent_processes,
        ),
        "accelerate launch / python -m": (
            partial(time_scoring, launcher=(*ACCELERATE_COMMAND, "-m", "rfs_dist")),
            time_scoring,
        ),
    }
    for name, timers in comparisons.items():
        seconds, baseline_seconds = _measure_medians(workspace, *timers)
        yield {
            "comparison": name,
            "throughput ratio": baseline_seconds / seconds,
            "seconds": seconds,
        }


def _save_tiny_model(workspace):
    config = {**TINY_BOOK_CONFIG, "emb_dim": 32, "n_heads": 1, "n_kv_groups": 1, "n_layers": 1}
    directory = workspace.directory / "tiny"
    directory.mkdir(exist_ok=True)
    tokenizer = train_qwen_style_tokenizer(workspace.load_examples(), config["vocab_size"])
    tokenizer.save(str(directory / "tokenizer-base.json"))
    torch.save(build_book_model(config).state_dict(), directory / BOOK_WEIGHTS_NAME)
    return directory


def _save_mmlu_copies(workspace, copy_count):
    """Write `copy_count` copies of MMLU. Questions start with the copy's index, to be distinct."""
    path = workspace.directory / f"mmlu_{copy_count}x.jsonl"
    examples = workspace.load_examples()
    with path.open("w") as file:
        for copy_index in range(copy_count):
            for example in examples:
                row = {
                    "subject": example.subset.name,
                    "question": f"{copy_index}) {example.question}",
                    "choices": example.choices,
                    "answer_index": example.answer,
                }
                print(json.dumps(row), file=file)
    return path


def _build_metric_row(metric, value):
    return {"metric": metric, "value": value}


def measure_scaling(workspace):
    """Measure peak memory on the longest prompts, and time and memory as the dataset grows."""
    weight_bytes = (workspace.book_directory / BOOK_WEIGHTS_NAME).stat().st_size
    flags = {"subsets": "high_school_european_history", "shots": 5, "limit": 36}
    run = workspace.run_evaluation(local_dir=workspace.book_directory, dtype="bfloat16", **flags)
    overhead_bytes = run.process.peak_bytes - weight_bytes
    yield _build_metric_row(
        "peak GB excluding weights, longest 5-shot prompts", overhead_bytes / 1e9
    )

    paths = {copy_count: _save_mmlu_copies(workspace, copy_count) for copy_count in (1, 10, 13)}
    model_directory = _save_tiny_model(workspace)
    timing_1x, timing_10x = (
        workspace.run_evaluation(local_dir=model_directory, data=path).result.timing
        for path in (paths[1], paths[10])
    )
    for key in timing_1x:
        yield _build_metric_row(f"{key}, 10x MMLU / 1x", timing_10x[key] / timing_1x[key])
    for path in (paths[1], paths[13]):
        process = workspace.run_process([*MODULE_COMMAND, f"--data={path}", "--subsets=list"])
        dataset = f"a {path.stat().st_size / 1e6:.0f} MB dataset"
        yield _build_metric_row(f"seconds to load {dataset}", process.seconds)
        yield _build_metric_row(f"peak GB to load {dataset}", process.peak_bytes / 1e9)


def measure_features(workspace):
    """Time --rotate, a checkpoint sweep, `compare` and `report`."""
    model = workspace.get_model_directory("smollm") or workspace.get_model_directory("qwen")
    time_scoring = partial(_time_scoring, workspace, model=model, protocol="letter", limit=3)
    rotated_seconds, unrotated_seconds = _measure_medians(
        workspace, partial(time_scoring, rotate=True), time_scoring
    )
    yield _build_metric_row(
        "time with --rotate / without, letter, --limit 3", rotated_seconds / unrotated_seconds
    )

    model_directory = _save_tiny_model(workspace)
    checkpoints = [model_directory / f"step{step}.pth" for step in range(5)]
    for seed, checkpoint in enumerate(checkpoints):
        torch.save(build_book_model(seed=seed).state_dict(), checkpoint)
    time_process = partial(
        _time_evaluation_process, workspace, local_dir=model_directory, which_model="base", limit=20
    )
    sweep_seconds, separate_seconds = _measure_medians(
        workspace,
        lambda: time_process(model=model_directory / "step*.pth"),
        lambda: sum(time_process(model=checkpoint) for checkpoint in checkpoints),
    )
    yield _build_metric_row(
        "time of a sweep of five tiny checkpoints / five runs", sweep_seconds / separate_seconds
    )

    run_directories = []
    for checkpoint in checkpoints[:2]:
        run_directories.append(workspace.directory / "full" / checkpoint.stem)
        arguments = [f"--data={workspace.mmlu_directory}", f"--model={checkpoint}"]
        arguments += ["--which_model=base", f"--local_dir={model_directory}"]
        workspace.run_process([*MODULE_COMMAND, *arguments, f"--output={run_directories[-1]}"])
    for subcommand, run_count in (("compare", 2), ("report", 1), ("report", 2)):
        command = [*MODULE_COMMAND, subcommand, *run_directories[:run_count]]
        [seconds] = _measure_medians(workspace, partial(_time_command, workspace, command))
        yield _build_metric_row(f"seconds for {subcommand}, {run_count} x all of MMLU", seconds)
