"""Every attention backend, against dense attention in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rfs_dist.engine.attention import build_attention_tiles
from rfs_dist.engine.block_manager import BLOCK_SIZE
from rfs_dist.engine.kv_cache import CacheWrites, KVCache, SlotMapping
from rfs_dist.engine.model import AttentionParams
from rfs_dist.engine.ops import Operators
from rfs_dist.engine.ops.cpu import CpuOperators, UpcastOperators
from rfs_dist.engine.prefix_tree import build_prefix_tree
from rfs_dist.requests import LogprobRequest
from tests.support.architectures import DEVICE, get_triton_operators

OPERATOR_FACTORIES = {
    "upcast": lambda dtype: UpcastOperators(torch.device("cpu"), dtype),
    "cpu": lambda dtype: CpuOperators(torch.device("cpu"), dtype),
    "torch": lambda dtype: Operators(DEVICE, dtype),
    "triton": get_triton_operators,
}


def build_random_tree(seed, pad_to_multiple):
    """Each request forks from an earlier one at any depth, or starts a root."""
    rng, sequences = np.random.default_rng(seed), [np.zeros(0, np.int32)]
    for _ in range(rng.integers(1, 9)):
        parent = sequences[rng.integers(len(sequences))]
        suffix = rng.integers(0, 999, rng.choice([2, 9, 40, 140]), np.int32)
        sequences.append(np.append(parent[: rng.integers(len(parent) + 1)], suffix))
    return build_prefix_tree(
        [LogprobRequest(tokens, 1) for tokens in sequences[1:]], pad_to_multiple
    )


def draw_qkv(tree, num_heads, num_kv_heads, head_dim, dtype):
    generator = torch.Generator().manual_seed(len(tree))
    return [
        torch.randn(len(tree), head_count, head_dim, generator=generator).to(dtype)
        for head_count in (num_heads, num_kv_heads, num_kv_heads)
    ]


def compute_dense_attention(tree, queries, keys, values, params):
    nodes, group_size = np.arange(len(tree)), queries.shape[1] // keys.shape[1]
    is_visible = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.subtree_end)
    if params.sliding_window:
        is_visible &= tree.depth[:, None] - tree.depth < params.sliding_window
    keys, values = (tensor.double().repeat_interleave(group_size, 1) for tensor in (keys, values))
    scores = torch.einsum("qhw,khw->hqk", queries.double(), keys) * params.scale
    if params.soft_cap:
        scores = (scores / params.soft_cap).tanh() * params.soft_cap
    weights = scores.masked_fill(~torch.from_numpy(is_visible), -torch.inf).exp()
    sink_weights = 0 if params.sinks is None else params.sinks.exp()[:, None, None]
    weights /= weights.sum(-1, keepdim=True) + sink_weights
    return torch.einsum("hqk,khw->qhw", weights, values).flatten(1)


def run_tree_attention(ops, tiles, queries, keys, values, params):
    attention = ops.build_tree_attention()
    metadata = attention.prepare_metadata(tiles)
    return attention.compute_attention(metadata, queries, keys, values, 0, params).cpu()


def run_paged_attention(ops, kv_cache, block_tables, positions, queries, params):
    attention = ops.build_paged_attention()
    tensors = map(ops.copy_to_device, (block_tables, positions))
    return attention.forward(attention.prepare_metadata(kv_cache, *tensors), 0, queries, 0, params)


@pytest.mark.slow
@pytest.mark.parametrize("backend", OPERATOR_FACTORIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 1e-2)])
@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((2, 1, 128), AttentionParams(0.1)),
        ((3, 1, 64), AttentionParams(0.2, sliding_window=37)),
        ((2, 2, 80), AttentionParams(0.3, soft_cap=2.5)),
        ((4, 2, 160), AttentionParams(0.1, sinks=torch.tensor([3.0, -1, 0, 5]))),
    ],
)
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
def test_tree_attention_on_random_trees(backend, dtype, tolerance, shape, params, seed):
    ops = OPERATOR_FACTORIES[backend](dtype)
    tree = build_random_tree(seed, ops.tile_size)
    qkv = draw_qkv(tree, *shape, dtype)
    # Heads precede rows in memory, as in a transformers model.
    strided = [tensor.transpose(0, 1).contiguous().to(ops.device).transpose(0, 1) for tensor in qkv]
    expected = compute_dense_attention(tree, *qkv, params)
    if params.sinks is not None:
        params = params._replace(sinks=params.sinks.to(ops.device))
    actual = run_tree_attention(ops, build_attention_tiles(tree, ops.tile_size), *strided, params)
    assert (actual - expected).abs().max() < tolerance


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_chunks_attend_to_earlier_chunks_and_fill_the_kv_cache(backend):
    ops, params = (
        OPERATOR_FACTORIES[backend](torch.float32),
        AttentionParams(0.2, sliding_window=90),
    )
    tree = build_random_tree(4, ops.tile_size)
    qkv = draw_qkv(tree, 2, 1, 32, ops.dtype)
    expected, starts = compute_dense_attention(tree, *qkv, params), range(0, len(tree), 128)
    queries, keys, values = (tensor.to(ops.device) for tensor in qkv)
    cached_rows = np.arange(1, len(tree), 3)
    kv_cache = KVCache(*keys.new_zeros(2, 1, len(cached_rows), BLOCK_SIZE, 1, 32))
    block_ids = torch.arange(len(cached_rows), device=ops.device)
    slot_mapping = SlotMapping(block_ids, torch.full_like(block_ids, 5))
    cache_writes = CacheWrites(kv_cache, cached_rows, ops.copy_to_device(cached_rows), slot_mapping)

    attention = ops.build_tree_attention()
    metadata = attention.prepare_metadata(build_attention_tiles(tree, 64), None, cache_writes)
    for start in reversed(starts):
        attention.store_kv(metadata, 0, keys[start:][:128], values[start:][:128], start)
    actual = [
        attention.forward(metadata, 0, queries[start:][:128], start, params) for start in starts
    ]
    assert len(starts) > 1 and (torch.cat(actual).cpu() - expected).abs().max() < 2e-5
    assert torch.equal(kv_cache.keys[0][:, 5], keys[1::3])
    assert torch.equal(kv_cache.values[0][:, 5], values[1::3])
    assert metadata.layer_kv is None


def test_scores_in_the_thousands_are_not_rounded_on_a_cpu():
    ops, params = OPERATOR_FACTORIES["cpu"](torch.bfloat16), AttentionParams(0.2)
    tree = build_random_tree(4, 64)
    queries, keys, values = draw_qkv(tree, 2, 1, 32, ops.dtype)
    queries[..., 0] = keys[..., 0] = 0
    expected = compute_dense_attention(tree, queries, keys, values, params)
    queries[..., 0], keys[..., 0] = 100, -100  # a constant offset, which softmax cancels
    actual = run_tree_attention(ops, build_attention_tiles(tree, 64), queries, keys, values, params)
    assert (actual - expected).abs().max() < 0.03


def test_tree_attention_reads_slots_beyond_two_to_the_31_elements():
    ops, params = get_triton_operators(torch.float16), AttentionParams(0.1)
    tree, first_slot = build_random_tree(1, ops.tile_size), 2**31 // 128
    tiles = build_attention_tiles(tree, 64)
    queries, keys, _ = draw_qkv(tree, 2, 1, 128, ops.dtype)
    expected = compute_dense_attention(tree, queries, keys, keys, params)
    tiles.key_table[0] += first_slot
    # A CPU commits only the pages that are written.
    buffer = torch.empty(first_slot + len(tree), 1, 128, dtype=ops.dtype, device=DEVICE)
    buffer[0], buffer[first_slot:] = 0, keys
    actual = run_tree_attention(ops, tiles, queries.to(DEVICE), buffer, buffer, params)
    assert (actual - expected).abs().max() < 1e-2


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 1e-2)])
@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((2, 1, 128), AttentionParams(0.1)),
        ((6, 2, 64), AttentionParams(0.2, sliding_window=70)),
        ((2, 2, 80), AttentionParams(0.3, soft_cap=2.5)),
        ((10, 2, 32), AttentionParams(0.1, sinks=torch.linspace(-1, 5, 10))),
    ],
)
@pytest.mark.parametrize("num_queries", [1, 4])
def test_paged_attention(backend, dtype, tolerance, shape, params, num_queries, monkeypatch):
    ops, (num_heads, num_kv_heads, head_dim) = OPERATOR_FACTORIES[backend](dtype), shape
    monkeypatch.setattr(type(ops.build_paged_attention()), "split_size", 2 * BLOCK_SIZE)
    generator, lengths = torch.Generator().manual_seed(0), np.array([1, 64, 65, 130, 250])
    query_positions = np.maximum(0, lengths[:, None] + np.arange(-num_queries, 0))
    block_tables = torch.randperm(20, generator=generator).view(5, 4).int().numpy()
    queries = torch.randn(5 * num_queries, num_heads, head_dim, generator=generator).to(dtype)
    blocks = torch.full((2, 20, BLOCK_SIZE, num_kv_heads, head_dim), torch.nan, dtype=dtype)
    expected = []
    for index, (block_table, length) in enumerate(zip(block_tables, lengths, strict=True)):
        kv = torch.randn(2, length, num_kv_heads, head_dim, generator=generator).to(dtype)
        positions = np.arange(length)
        blocks[:, block_table[positions // BLOCK_SIZE], positions % BLOCK_SIZE] = kv
        chain = build_prefix_tree([LogprobRequest(np.zeros(length + 1, np.int32), 1)])
        all_queries = queries.new_zeros(length, num_heads, head_dim)
        for position in query_positions[index]:
            all_queries[position] = queries[len(expected)]
            expected.append(compute_dense_attention(chain, all_queries, *kv, params)[position])

    if params.sinks is not None:
        params = params._replace(sinks=params.sinks.to(DEVICE))
    keys, values = blocks.to(DEVICE).transpose(2, 3).contiguous()
    keys = keys.mT.contiguous().mT if ops.build_paged_attention().transposes_keys else keys
    kv_cache = KVCache([keys.transpose(1, 2)], [values.transpose(1, 2)])
    actual = run_paged_attention(
        ops, kv_cache, block_tables, query_positions, queries.to(DEVICE), params
    )
    assert (actual.cpu() - torch.stack(expected)).abs().max() < tolerance


def test_paged_attention_reads_blocks_beyond_two_to_the_31_elements():
    ops, block_id = get_triton_operators(torch.float16), 2**31 // (BLOCK_SIZE * 128)
    blocks = torch.empty(block_id + 1, BLOCK_SIZE, 1, 128, dtype=ops.dtype, device=DEVICE)
    blocks[block_id] = 3
    block_tables, positions = np.array([[block_id]], np.int32), np.array([[8]])
    kv_cache, queries = KVCache([blocks], [blocks]), blocks.new_zeros(1, 2, 128)
    actual = run_paged_attention(
        ops, kv_cache, block_tables, positions, queries, AttentionParams(1.0)
    )
    assert (actual == 3).all()


def test_one_long_sequence_starts_a_program_for_each_split_and_kv_head(monkeypatch):
    ops, grids = get_triton_operators(torch.float16), []
    from rfs_dist.engine.ops import triton_kernels

    monkeypatch.setattr(
        type(triton_kernels.paged_attention),
        "__getitem__",
        lambda _, grid: lambda *args, **kwargs: grids.append(grid),
    )
    blocks = torch.empty(1, BLOCK_SIZE, 8, 128, dtype=ops.dtype, device=DEVICE)
    block_tables, positions = np.zeros((1, 16384 // BLOCK_SIZE), np.int32), np.array([[16383]])
    kv_cache, queries = KVCache([blocks], [blocks]), blocks.new_zeros(1, 16, 128)
    run_paged_attention(ops, kv_cache, block_tables, positions, queries, AttentionParams(1.0))
    assert np.prod(grids[0]) >= 128
