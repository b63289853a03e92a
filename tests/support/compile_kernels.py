"""Compile the kernels of a job for a GPU that is not present, and print each variant as JSON.

python -m tests.support.compile_kernels CAPABILITY BOOK_DIRECTORY DATA
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from rfs_dist.engine.kv_cache import KVCache
from rfs_dist.engine.model import AttentionParams
from rfs_dist.engine.runners.generation import GenerationRunner
from rfs_dist.engine.sampler import Sampler
from rfs_dist.engine.scheduler import ScheduledBatch, SchedulerConfig
from rfs_dist.engine.validation import RunnerValidator
from rfs_dist.requests import SamplingParams
from tests.support.dry_run import build_meta_runner, generate_planned_requests


def describe_kernel(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return {
        "name": kernel.name,
        "registers": usage["REG"],
        "spilled": usage["STACK"] + usage["LOCAL"],
        "shared": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
    }


def main(capability, book_directory, data):
    fake_driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
    )
    triton.runtime.driver.set_active(fake_driver)
    variants, run_kernel = {}, triton.JITFunction.run

    def compile_only(self, *args, **kwargs):
        kernel = run_kernel(self, *args, **kwargs | {"warmup": True})
        variants.setdefault(kernel.hash, (stage, kernel))

    triton.JITFunction.run = compile_only
    runner, stage = build_meta_runner(2), "warm-up"
    ops = runner.ops
    for task in ops.build_warmup_tasks(runner.layer_dimensions[0]):
        task()

    stage = "job"
    model = SimpleNamespace(vocab_size=1000, max_positions=None)
    RunnerValidator(model, 128).check_runner(runner)
    for protocol in ("teacher_forced", "letter"):
        for requests in generate_planned_requests(book_directory, data, protocol):
            runner.prepare(requests)()

    stage = "decoding"
    generation_runner = GenerationRunner(runner, SchedulerConfig(50, 40, 4096, max_length=20_000))
    sampler = Sampler(SamplingParams(0.6, 0.95), ops)
    for num_rows, num_draft_tokens, length in ((1, 0, 60), (16, 3, 16384), (37, 1, 200)):
        rows = np.arange(num_rows)
        generation_runner.decode(ScheduledBatch(rows, rows, (), num_draft_tokens, length), sampler)

    stage = "other models"
    x = runner.weights.lm_head[:64]
    ops.add_and_norm(x, lambda x: x, x, runner.weights.final_norm)
    tree_attention, paged_attention = ops.build_tree_attention(), ops.build_paged_attention()
    tree_metadata = tree_attention.prepare_metadata(runner.build_tree_and_tiles(requests)[1])
    for head_dim, params in {
        64: AttentionParams(1.0, 128, None, x[0, :8]),
        128: AttentionParams(1.0, 512, 50.0),
        256: AttentionParams(1.0, 512, 50.0),
    }.items():
        queries = x.new_empty(64, 8, head_dim)
        tree_attention.compute_attention(tree_metadata, queries, queries, queries, 0, params)
        blocks = [x.new_empty(2, 64, 2, head_dim)]
        ones = ops.copy_to_device(np.ones((64, 1), np.int32))
        metadata = paged_attention.prepare_metadata(KVCache(blocks, blocks), ones, ones.long())
        paged_attention.forward(metadata, 0, queries, 0, params)
    report = [{"stage": name, **describe_kernel(kernel)} for name, kernel in variants.values()]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
