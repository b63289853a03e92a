"""Suites for generation. They run MATH-500, except for `thinking_budgets`."""

import json
from functools import partial
from operator import itemgetter

from transformers import AutoConfig, AutoTokenizer

from rfs_dist.engine.block_manager import BLOCK_SIZE, ceil_div, count_blocks
from rfs_dist.engine.ops.cpu import CpuOperators
from rfs_dist.requests import SamplingParams
from tests.bench.llama_cpp import measure_decode_throughput
from tests.bench.token_workloads import build_requests, generate_tokens, open_backend
from tests.support.inputs import build_test_prompts

TRANSFORMERS_BASELINES = ("generate", "lm_eval", "generate_batch")
MAX_SLOWDOWN = 2  # a baseline this many times slower than the fastest skips larger batch sizes


def _generate_jobs(workspace):
    """Yield the name, the directory and the MATH-500 flags of each of --models but GPT-2."""
    options = workspace.options
    flags = {"tasks": "math500", "data": options.math500, "limit": options.problems}
    for name in options.models if options.math500 else ():
        name = {"smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}.get(name, name)
        if name != "gpt2" and (model := workspace.get_model_directory(name)):
            chat = {"chat": True} if "Instruct" in name else {}
            yield name, model, flags | chat | {"data": options.math500.resolve()}


def _render_prompts(model, flags):
    texts = [prompt.variants[0].stem for prompt in build_test_prompts(protocol=None, **flags)]
    if not flags.get("chat"):
        return texts
    conversations = [[{"role": "user", "content": text}] for text in texts]
    template = AutoTokenizer.from_pretrained(model).apply_chat_template
    return template(conversations, tokenize=False, add_generation_prompt=True)


def _count_weight_and_kv_bytes(model, texts, new_tokens):
    """Return the bytes of the weights and of the KV cache blocks that `texts` can fill."""
    config, encoded = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)(texts)
    slot_count = BLOCK_SIZE * sum(count_blocks(len(row) + new_tokens) for row in encoded.input_ids)
    # A key and a value of two bytes each.
    kv_cache_bytes = (
        4 * slot_count * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    )
    return kv_cache_bytes + (model / "model.safetensors").stat().st_size


def _measure_baseline(
    workspace, name, model, prompts_path, engine_seconds, baseline, batch_size, batch_count
):
    result = workspace.run_worker(
        "generation_baselines",
        "run_baseline",
        baseline=baseline,
        model_directory=model,
        device=workspace.device.type,
        prompts_path=prompts_path,
        new_tokens=workspace.options.new_tokens,
        batch_size=batch_size,
        batch_count=batch_count,
    ).result
    speed_up = result["seconds"] / engine_seconds
    return {
        "model": name,
        "engine": baseline,
        "batch size": batch_size,
        "speed-up": speed_up,
        **result,
    }


def _search_baselines(measure_baseline, baselines, batch_sizes):
    """Yield one-batch estimates for `baselines`, and then full runs of the fastest one."""
    estimates = []
    for batch_size in batch_sizes:
        rows = [measure_baseline(baseline, batch_size, 1) for baseline in baselines]
        yield from rows
        estimates += rows
        fastest = min(estimates, key=itemgetter("seconds"))
        baselines = [
            row["engine"] for row in rows if row["seconds"] < MAX_SLOWDOWN * fastest["seconds"]
        ]
    # An estimate omits the padding of the longest prompts, so it is a lower bound of a full run.
    min_seconds = float("inf")
    for estimate in sorted(estimates, key=itemgetter("seconds")):
        if estimate["engine"] == fastest["engine"] and estimate["seconds"] < min_seconds:
            row = measure_baseline(fastest["engine"], estimate["batch size"], None)
            yield row
            min_seconds = min(min_seconds, row["seconds"])


def measure_generation(workspace):
    """Compare greedy generation with the book's loops, transformers and lm-eval."""
    new_tokens = workspace.options.new_tokens
    for name, model, flags in _generate_jobs(workspace):
        run = workspace.run_evaluation(
            model=model, dtype="bfloat16", max_new_tokens=new_tokens, **flags
        )
        texts = _render_prompts(model, flags)
        yield {
            "model": name,
            "engine": "rfs_dist",
            "seconds": run.scoring_seconds,
            "tokens": run.result.generation["num_tokens"],
            "peak GB": run.process.peak_bytes / 1e9,
            "weights and KV cache GB": _count_weight_and_kv_bytes(model, texts, new_tokens) / 1e9,
        }
        prompts_path = workspace.directory / "prompts.json"
        prompts_path.write_text(json.dumps(texts))
        measure_baseline = partial(
            _measure_baseline, workspace, name, model, prompts_path, run.scoring_seconds
        )
        baselines = TRANSFORMERS_BASELINES
        if name == "qwen":  # the book's loops support only this model
            yield measure_baseline("book_loop", batch_size=1, batch_count=2)
            baselines += ("book_batched",)
        yield from _search_baselines(measure_baseline, baselines, workspace.options.batch_sizes)


def measure_decoding(workspace):
    """Compare decode throughput with llama.cpp. Subtracting a one-token run excludes prefill."""
    if not workspace.options.llama_bench:
        return
    for name, model, flags in _generate_jobs(workspace):
        prefill_run, full_run = (
            workspace.run_evaluation(model=model, dtype="bfloat16", max_new_tokens=limit, **flags)
            for limit in (1, workspace.options.new_tokens)
        )
        token_count = (
            full_run.result.generation["num_tokens"] - prefill_run.result.generation["num_tokens"]
        )
        throughput = token_count / (full_run.scoring_seconds - prefill_run.scoring_seconds)
        prompt_ids = AutoTokenizer.from_pretrained(model)(_render_prompts(model, flags)).input_ids
        mean_prompt_length = sum(map(len, prompt_ids)) // len(prompt_ids)
        batch_size, baseline_throughput = measure_decode_throughput(
            workspace, AutoConfig.from_pretrained(model), mean_prompt_length
        )
        yield {
            "model": name,
            "speed-up": throughput / baseline_throughput,
            "tokens/s": throughput,
            "baseline tokens/s": baseline_throughput,
            "baseline batch size": batch_size,
        }


def measure_few_sequences(workspace):
    """Compare greedy decoding in float32 with llama.cpp's, and with and without draft tokens."""
    options = workspace.options
    if not (options.llama_bench and options.math500):
        return
    flags = {"tasks": "math500", "data": options.math500, "limit": 96, "chat": True}
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"):
        if not (model := workspace.get_model_directory(name)):
            continue
        prompts = AutoTokenizer.from_pretrained(model)(_render_prompts(model, flags)).input_ids
        requests = build_requests(prompts, [options.new_tokens] * len(prompts))
        for count in (1, 4):
            throughputs = [_time_decoding(model, requests[:4], count, item) for item in (0, None)]
            prompt_length = sum(map(len, prompts[:4])) // 4
            _, baseline = measure_decode_throughput(
                workspace, AutoConfig.from_pretrained(model), prompt_length, [count], "float32"
            )
            yield {
                "model": name,
                "sequences": count,
                "llama.cpp tokens/s": baseline,
                "speed-up": throughputs[0] / baseline,
                "speed-up with drafts": throughputs[1] / baseline,
                "gain of drafts": throughputs[1] / throughputs[0],
            }
        requests = [request._replace(max_tokens=options.new_tokens // 4) for request in requests]
        throughputs = [_time_decoding(model, requests, 96, item) for item in (0, None)]
        yield {"model": name, "sequences": 96, "gain of drafts": throughputs[1] / throughputs[0]}


def _time_decoding(model, requests, batch_size, speculative_tokens):
    """Return the tokens a second in batches of `batch_size`, without the time of the prefills."""
    seconds = token_count = 0
    flags = {"dtype": "float32", "device": "cpu", "speculative_tokens": speculative_tokens}
    with open_backend(model=model, **flags) as backend:
        for start in range(0, len(requests), batch_size):
            batch = requests[start : start + batch_size]
            prefill_count = ceil_div(
                sum(len(item.prompt_token_ids) for item in batch),
                CpuOperators.config.max_num_batched_tokens,
            )
            outputs, timestamps = generate_tokens(backend, batch, SamplingParams())
            seconds += timestamps[-1] - timestamps[prefill_count]
            token_count += sum(map(len, outputs)) - len(batch)
    return token_count / seconds


def measure_thinking_budgets(workspace):
    """Compare three --think budgets, which share one reasoning trace, with the largest alone."""
    if model := workspace.get_model_directory("HuggingFaceTB/SmolLM2-135M-Instruct"):
        flags = {
            "model": model,
            "chat": True,
            "subsets": workspace.subjects[0],
            "limit": workspace.options.questions,
        }
        max_budget = workspace.options.new_tokens
        one_budget_seconds, three_budget_seconds = (
            workspace.run_evaluation(think=budgets, **flags).scoring_seconds
            for budgets in (max_budget, f"0,{max_budget // 4},{max_budget}")
        )
        yield {
            "time of three budgets / the largest": three_budget_seconds / one_budget_seconds,
            "seconds": one_budget_seconds,
        }
