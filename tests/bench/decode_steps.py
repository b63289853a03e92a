"""Measure the host's overhead per decode step, and the tokens per step with n-gram drafts.

python -m tests.bench.decode_steps BENCHMARKS_DIRECTORY TOKENIZER_JSON

No model runs: the tokens come from Qwen3's recorded reasoning on MATH-500.
"""

import json
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np
import torch
from tokenizers import Tokenizer

from rfs_dist.backends.stopping import StopChecker
from rfs_dist.engine.block_manager import count_blocks
from rfs_dist.engine.generation import ContinuousBatchGenerator
from rfs_dist.engine.ops import Operators
from rfs_dist.engine.ops.cuda import CudaGraphRunner
from rfs_dist.engine.runners.generation import GenerationRunner
from rfs_dist.engine.scheduler import EngineRequest, Scheduler, SchedulerConfig
from rfs_dist.engine.speculation import DraftPolicy, propose_draft_tokens
from rfs_dist.requests import GenerationRequest, StopConditions


class OverlappedOperators(Operators):
    supports_async_copy = True


def count_replay_steps(prompt_ids, completion_ids, num_draft_tokens):
    """Return the number of decode steps in which speculative decoding yields `completion_ids`."""
    token_ids = torch.tensor([prompt_ids + completion_ids], dtype=torch.int32)
    length, step_count = len(prompt_ids), 0
    while length < token_ids.shape[1]:
        drafts = propose_draft_tokens(
            token_ids[:, :length], torch.tensor([length]), num_draft_tokens
        )
        expected = token_ids[0, length : length + num_draft_tokens]
        length += 1 + int((drafts[0, : len(expected)] == expected).cumprod(0).sum())
        step_count += 1
    return step_count


def measure_host_step(tokenizer, trace_ids, num_draft_tokens, num_seqs=500, length=8000):
    """Return the median seconds of a decode step whose CUDA graph is stubbed with `trace_ids`."""
    ops, max_length = OverlappedOperators(torch.device("cpu"), torch.float32), length + 2000
    config = SchedulerConfig(num_seqs * count_blocks(max_length), num_seqs, 1 << 30, max_length)
    model = SimpleNamespace(ops=ops, layer_dimensions=[], offloader=None)
    runner, generator = GenerationRunner(model, config), np.random.default_rng(0)
    outputs = torch.from_numpy(generator.choice(trace_ids, (500, 512, 1 + num_draft_tokens)))
    runner.graph_runner = CudaGraphRunner(lambda _: iter(outputs).__next__, ops, num_seqs)
    runner.prefill = lambda batch, _: torch.ones(len(batch.rows), 1, dtype=torch.int32)

    checker, stop = StopChecker(tokenizer.decode), StopConditions(frozenset([0]), ("\n\nProblem:",))
    prompts = generator.choice(trace_ids, (num_seqs, length))
    requests = [
        EngineRequest(ids, 2000, 0, partial(checker.check_stop, GenerationRequest(ids, 0, 0, stop)))
        for ids in prompts
    ]
    requests = [
        request._replace(prompt_token_ids=request.prompt_token_ids[index % 64 :])
        for index, request in enumerate(requests)
    ]
    policy = DraftPolicy(num_draft_tokens or None, 1, 0, shares_kv_reads=True)
    scheduler = Scheduler(
        config, checker.build_filter([stop], tokenizer.get_vocab_size()), policy.count_draft_tokens
    )
    timestamps = []

    def record_step(_):
        timestamps.append(time.perf_counter())
        if len(timestamps) == 400:
            raise TimeoutError

    with suppress(TimeoutError):
        loop = ContinuousBatchGenerator(scheduler, runner, None, policy)
        list(loop.generate(enumerate(requests), record_step))
    return median(np.diff(timestamps))


def main(benchmarks, tokenizer_path):
    tokenizer = Tokenizer.from_file(tokenizer_path)
    problems = json.loads(Path(benchmarks, "math500/math500_test.json").read_text())
    prompts = {row["unique_id"]: row["problem"] for row in problems}
    lines = Path(benchmarks, "replies/qwen3_thinking.jsonl").read_text().splitlines()
    traces = [
        [tokenizer.encode(text).ids for text in (prompts[row["unique_id"]], row["completion"])]
        for row in map(json.loads, lines)
    ]
    trace_ids = np.concatenate([completion_ids for _, completion_ids in traces], dtype=np.int32)
    for count in (0, 3):
        milliseconds = 1000 * measure_host_step(tokenizer, trace_ids, count)
        print(f"Host time per step with {count} draft tokens: {milliseconds:.2f} ms")
    step_count = sum(count_replay_steps(*trace, num_draft_tokens=3) for trace in traces)
    print(f"Tokens per step with 3 draft tokens: {len(trace_ids) / step_count:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
