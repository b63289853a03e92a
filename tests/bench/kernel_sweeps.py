"""Sweep the launch parameters of the attention kernels. A CPU needs TRITON_INTERPRET=1."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, product

import numpy as np
import torch

from rfs_dist.engine.attention import build_attention_tiles
from rfs_dist.engine.block_manager import count_blocks
from rfs_dist.engine.kv_cache import KVCache
from rfs_dist.engine.model import AttentionParams, ModelDimensions
from rfs_dist.engine.prefix_tree import build_prefix_tree

SHAPES = {
    "0.6B": ModelDimensions(1024, 16, 8, 128, True),
    "8B": ModelDimensions(4096, 32, 8, 128, True),
}
PARAMS = AttentionParams(128**-0.5)
REPORTED_COUNT = 4  # of the fastest configurations, besides the current one


def _rank_configs(workspace, workload, launch_by_config, current_config):
    """Yield the times of the fastest configurations and of `current_config`."""
    from triton.testing import do_bench

    def time_launch(launch):
        if workspace.device.type == "cuda":
            return do_bench(launch, warmup=2, rep=10, return_mode="median")
        start_time = time.perf_counter()
        launch()
        return 1000 * (time.perf_counter() - start_time)

    if workspace.is_tiny:
        launch_by_config = {current_config: launch_by_config[current_config]}
    with ThreadPoolExecutor() as executor:  # the first launch compiles, unless it needs too much
        futures = {config: executor.submit(launch) for config, launch in launch_by_config.items()}
    futures[current_config].result()
    times = {
        config: time_launch(launch_by_config[config])
        for config, future in futures.items()
        if not future.exception()
    }
    for config in dict.fromkeys([*sorted(times, key=times.get)[:REPORTED_COUNT], current_config]):
        yield {
            "workload": workload,
            "configuration": f"{config[0]}, {tuple(config[1])}",
            "microseconds": 1000 * times[config],
            "speed-up": times[current_config] / times[config],
        }


def _draw_qkv(workspace, num_rows, shape):
    head_counts = [shape.num_heads, shape.num_kv_heads, shape.num_kv_heads]
    size = num_rows, sum(head_counts), shape.head_dim
    return torch.randn(size, device=workspace.device).half().split(head_counts, 1)


def measure_gpu_tree_kernel(workspace):
    """Sweep (tile size, `LaunchConfig`) on a batch from the middle of MMLU."""
    from rfs_dist.engine.ops.triton_operators import LaunchConfig, TritonTreeAttention
    from tests.support.dry_run import generate_planned_requests

    def build_launch(tiles, config, qkv):
        attention = TritonTreeAttention(lambda array: torch.from_numpy(array).to(workspace.device))
        attention.launch_config = config
        return partial(
            attention.compute_attention, attention.prepare_metadata(tiles), *qkv, 0, PARAMS
        )

    for name, protocol, shots in (
        ("0.6B", "teacher_forced", 0),
        ("0.6B", "letter", 5),
        ("8B", "teacher_forced", 0),
    ):
        data, index = ("sample", 0) if workspace.is_tiny else (workspace.mmlu_directory, 50)
        batches = generate_planned_requests(workspace.book_directory, data, protocol, shots)
        requests = next(islice(batches, index, None))[: 1 if workspace.is_tiny else None]
        tree, launches = build_prefix_tree(requests, 128), {}
        qkv = _draw_qkv(workspace, len(tree), SHAPES[name])
        for tile_size, max_heads in ((32, 2), (64, 1), (64, 2), (128, 1), (16, 4), (32, 4)):
            tiles = build_attention_tiles(tree, tile_size)
            warp_counts = (4, 8) if tile_size * max_heads > 64 else (4,)
            for options in product((32, 64), warp_counts, (1, 2, 3)):
                config = LaunchConfig(*options, max_heads)
                launches[tile_size, config] = build_launch(tiles, config, qkv)
        current_config = TritonTreeAttention.tile_size, TritonTreeAttention.launch_config
        workload = f"{name}, {protocol}, {len(tree):,} rows"
        yield from _rank_configs(workspace, workload, launches, current_config)


def measure_gpu_paged_kernel(workspace):
    """Sweep (split size, `LaunchConfig`) on decode steps at the 0.6B shape."""
    from rfs_dist.engine.ops.triton_operators import LaunchConfig, TritonPagedAttention

    shape, generator = SHAPES["0.6B"], np.random.default_rng(0)
    workloads = ((256, 1, 1600), (128, 4, 6000), (16, 4, 8000), (1, 1, 16384))
    for num_seqs, num_queries, max_length in [(1, 2, 80)] if workspace.is_tiny else workloads:
        lengths = generator.integers(max_length // 8, max_length, num_seqs)
        lengths[-1] = max_length
        num_blocks, launches = num_seqs * count_blocks(max_length), {}
        kv_cache = KVCache.allocate([shape], num_blocks, torch.half, workspace.device, False)
        kv_cache.keys[0].normal_(), kv_cache.values[0].normal_()
        block_tables = generator.permutation(num_blocks).astype(np.int32).reshape(num_seqs, -1)
        positions = np.sort(lengths)[:, None] - np.arange(num_queries, 0, -1)
        indices = [
            torch.from_numpy(item).to(workspace.device) for item in (block_tables, positions)
        ]
        queries, _, _ = _draw_qkv(workspace, positions.size, shape)
        for split_size, *options in product((256, 512, 1024), (32, 64), (2, 4), (2, 3, 4)):
            attention = TritonPagedAttention(None)
            attention.split_size, attention.launch_config = split_size, LaunchConfig(*options)
            metadata = attention.prepare_metadata(kv_cache, *indices)
            launch = partial(attention.forward, metadata, 0, queries, 0, PARAMS)
            launches[split_size, attention.launch_config] = launch
        current_config = TritonPagedAttention.split_size, TritonPagedAttention.launch_config
        kv_bytes = lengths.sum() * 4 * shape.num_kv_heads * shape.head_dim
        workload = f"{num_seqs} x {num_queries} queries, {kv_bytes / 1e6:.0f} MB"
        yield from _rank_configs(workspace, workload, launches, current_config)
