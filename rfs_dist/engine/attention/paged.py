"""Attention for decoding: each sequence's last token and draft tokens, over its cached blocks."""

from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rfs_dist.engine.attention import (
    AttentionBackend,
    AttentionMetadata,
    apply_soft_cap,
    compute_softmax,
)
from rfs_dist.engine.block_manager import BLOCK_SIZE
from rfs_dist.engine.kv_cache import KVCache, LayerSlots, SlotMapping
from rfs_dist.engine.model import AttentionParams


@dataclass(kw_only=True)
class PagedAttentionMetadata(AttentionMetadata):
    kv_cache: KVCache
    block_tables: Tensor  # int32 (sequences, max_blocks)
    positions: Tensor  # int64 (sequences, queries), ascending; each query is one row
    slot_mapping: SlotMapping  # of the rows' tokens


class PagedAttention(AttentionBackend[[KVCache, Tensor, Tensor], PagedAttentionMetadata]):
    """The base of decoding backends. A decode step is one chunk, so `start_row` is always 0."""

    transposes_keys: ClassVar[bool] = False  # the layout that `KVCache.allocate` must use
    shares_kv_reads: ClassVar[bool] = False  # among the queries of a sequence
    split_size: ClassVar[int] = 2 * BLOCK_SIZE  # the keys of one program, if a kernel splits them

    def prepare_metadata(
        self, kv_cache: KVCache, block_tables: Tensor, positions: Tensor
    ) -> PagedAttentionMetadata:
        # This runs during CUDA graph capture, so it must not read a tensor on the host.
        block_ids = block_tables.gather(1, positions // BLOCK_SIZE).long()
        return PagedAttentionMetadata(
            tile_size=1,
            kv_cache=kv_cache,
            block_tables=block_tables,
            positions=positions,
            slot_mapping=SlotMapping(block_ids.flatten(), positions.flatten() % BLOCK_SIZE),
        )

    def get_slots(self, metadata: PagedAttentionMetadata, layer_index: int) -> LayerSlots:
        return metadata.kv_cache.get_slots(layer_index, metadata.slot_mapping)

    def store_kv(
        self,
        metadata: PagedAttentionMetadata,
        layer_index: int,
        keys: Tensor,
        values: Tensor,
        start_row: int,
    ) -> None:
        self.get_slots(metadata, layer_index).store(keys, values)


class _EmbeddingBagIndices(NamedTuple):
    """The indices for `embedding_bag`. Scores are ordered by row, then head, then block."""

    query_indices: Tensor  # (score blocks,) into the flattened (rows, num_heads)
    key_indices: Tensor  # (score blocks * head_dim,)
    key_offsets: Tensor  # (score blocks,)
    value_indices: Tensor  # (scores,)
    score_offsets: Tensor  # (queries,) the first score of each query
    distances: Tensor  # (scores,) query position minus key position; negative in unwritten slots
    # (queries, scores a query) of adjacent queries with equal counts
    equal_length_groups: list[tuple[int, int]]
    masked_indices: dict[int | None, Tensor]  # the scores to mask, by sliding window


class EmbeddingBagPagedAttention(PagedAttention):
    """Computes both matmuls with `embedding_bag`, which reads the cache without a gather.

    A block's scores are the sum of the rows of its transposed keys, weighted by the query. On a CPU
    this is four times as fast as torch's attention, even on keys that are already contiguous.
    """

    transposes_keys = True

    def forward(
        self,
        metadata: PagedAttentionMetadata,
        layer_index: int,
        queries: Tensor,
        start_row: int,
        params: AttentionParams,
    ) -> Tensor:
        keys, values = metadata.kv_cache.keys[layer_index], metadata.kv_cache.values[layer_index]
        num_rows, num_heads, head_dim = queries.shape
        if (plan_key := (num_heads, keys.shape[2], head_dim)) not in metadata.index_cache:
            metadata.index_cache[plan_key] = self._build_plan(metadata, *plan_key)
        plan: _EmbeddingBagIndices = metadata.index_cache[plan_key]
        if params.sliding_window not in plan.masked_indices:
            is_masked = (plan.distances < 0) | (
                plan.distances >= (params.sliding_window or 1 << 30)
            )
            plan.masked_indices[params.sliding_window] = is_masked.nonzero()[:, 0]

        scaled_queries = (queries * params.scale).reshape(-1, head_dim)
        # Unlike `functional.embedding_bag`, this does not repeat its checks in each layer.
        scores, *_ = torch.embedding_bag(
            keys.permute(0, 2, 3, 1).view(-1, BLOCK_SIZE),
            plan.key_indices,
            plan.key_offsets,
            per_sample_weights=scaled_queries.index_select(0, plan.query_indices).view(-1),
        )
        scores = apply_soft_cap(scores, params.soft_cap).view(-1)
        scores.index_fill_(0, plan.masked_indices[params.sliding_window], -torch.inf)
        sizes = [count * length for count, length in plan.equal_length_groups]
        scores_by_run = scores.split_with_sizes(sizes) if len(sizes) > 1 else [scores]
        sinks = None if params.sinks is None else params.sinks[:, None]
        probs = [
            compute_softmax(run_scores.view(-1, num_heads, length), sinks).flatten()
            for run_scores, (_, length) in zip(scores_by_run, plan.equal_length_groups, strict=True)
        ]
        output, *_ = torch.embedding_bag(
            values.transpose(1, 2).view(-1, head_dim),
            plan.value_indices,
            plan.score_offsets,
            per_sample_weights=torch.cat(probs) if len(probs) > 1 else probs[0],
        )
        return output.view(num_rows, -1)

    def _build_plan(
        self, metadata: PagedAttentionMetadata, num_heads: int, num_kv_heads: int, head_dim: int
    ) -> _EmbeddingBagIndices:
        block_tables = metadata.block_tables.cpu().numpy()
        last_positions = metadata.positions.cpu().numpy().ravel()
        block_counts = np.repeat(last_positions // BLOCK_SIZE + 1, num_heads)  # of each query
        block_offsets = np.cumsum(block_counts) - block_counts
        query_indices = np.repeat(np.arange(len(block_counts)), block_counts)
        columns = np.arange(len(query_indices)) - block_offsets[query_indices]
        rows, heads = np.divmod(query_indices, num_heads)
        kv_heads = heads // (num_heads // num_kv_heads)
        block_metadata = [
            block_tables[rows // metadata.positions.shape[1], columns] * num_kv_heads + kv_heads,
            last_positions[rows] - columns * BLOCK_SIZE,
        ]
        device_block_metadata = self.copy_to_device(np.stack(block_metadata).astype(np.int32))
        head_blocks, first_distances = device_block_metadata[..., None]

        slots = torch.arange(BLOCK_SIZE, dtype=torch.int32, device=device_block_metadata.device)
        channels = torch.arange(head_dim, dtype=torch.int32, device=device_block_metadata.device)
        distances = first_distances - slots
        # An unwritten slot may hold a NaN, which a zero weight would not remove. So it is replaced
        # by the last written slot.
        value_indices = head_blocks * BLOCK_SIZE + slots + distances.clamp(max=0)
        runs = groupby(block_counts.tolist())
        return _EmbeddingBagIndices(
            query_indices=self.copy_to_device(query_indices),
            key_indices=(head_blocks * head_dim + channels).view(-1),
            key_offsets=self.copy_to_device(np.arange(len(rows), dtype=np.int32) * head_dim),
            value_indices=value_indices.view(-1),
            score_offsets=self.copy_to_device((block_offsets * BLOCK_SIZE).astype(np.int32)),
            distances=distances.view(-1),
            equal_length_groups=[(len(list(run)), count * BLOCK_SIZE) for count, run in runs],
            masked_indices={},
        )
