"""Attention over a prefix tree, for scoring and for prefills.

The torch backends must gather and mask each tile's keys. Tiles with similar key counts are batched
into one call. Query heads are grouped by KV head, so keys and values are never repeated. Every
gather selects whole rows of a matrix, which is the only fast kind.
"""

import threading
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from rfs_dist.engine.attention import (
    AttentionBackend,
    AttentionMetadata,
    AttentionTiles,
    apply_soft_cap,
    compute_softmax,
)
from rfs_dist.engine.block_manager import ceil_div
from rfs_dist.engine.kv_cache import CacheReads, CacheWrites, SlotMapping
from rfs_dist.engine.model import AttentionParams
from rfs_dist.requests import Indices

# cuDNN is excluded: it builds a plan for every new shape, and nearly every batch has one.
SDPA_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
MAX_SCORE_ULP = 1 / 8  # scores that are rounded more coarsely are recomputed in float32
SCORE_SAMPLE_STRIDE = 8  # rows


@dataclass(kw_only=True)
class TreeAttentionMetadata(AttentionMetadata):
    tiles: AttentionTiles
    cache_reads: CacheReads | None
    cache_writes: CacheWrites | None  # None in scoring, which never returns to a layer
    device_tiles: tuple[Tensor, ...] = ()  # the arrays of `tiles`, if a kernel reads them
    # The keys and values of the current layer, each (slots, num_kv_heads, head_dim).
    layer_kv: tuple[Tensor, Tensor] | None = None
    num_attended_rows: int = 0  # in the current layer
    lock: threading.Lock = field(default_factory=threading.Lock)  # for the two fields above


class TreeAttention(
    AttentionBackend[[AttentionTiles, CacheReads | None, CacheWrites | None], TreeAttentionMetadata]
):
    """The base of tree backends, which hold a batch's keys and values for one layer at a time."""

    tile_size: ClassVar[int]

    def prepare_metadata(
        self,
        tiles: AttentionTiles,
        cache_reads: CacheReads | None = None,
        cache_writes: CacheWrites | None = None,
    ) -> TreeAttentionMetadata:
        return TreeAttentionMetadata(
            tile_size=tiles.tile_size,
            tiles=tiles,
            cache_reads=cache_reads,
            cache_writes=cache_writes,
        )

    def store_kv(
        self,
        metadata: TreeAttentionMetadata,
        layer_index: int,
        keys: Tensor,
        values: Tensor,
        start_row: int,
    ) -> None:
        num_rows, end_row = len(metadata.tiles.positions), start_row + len(keys)
        if len(keys) == num_rows and not metadata.cache_reads:  # a single chunk needs no copy
            metadata.layer_kv = keys, values
        else:
            with metadata.lock:
                if metadata.layer_kv is None:
                    metadata.layer_kv = _allocate_layer_kv(metadata, layer_index, keys)
            metadata.layer_kv[0][start_row:end_row] = keys
            metadata.layer_kv[1][start_row:end_row] = values
        if writes := metadata.cache_writes:
            chunk = slice(*writes.host_rows.searchsorted([start_row, end_row]).tolist())
            rows, (block_ids, block_offsets) = writes.device_rows[chunk], writes.slot_mapping
            keys, values = (tensor.index_select(0, rows) for tensor in metadata.layer_kv)
            slot_mapping = SlotMapping(block_ids[chunk], block_offsets[chunk])
            writes.kv_cache.get_slots(layer_index, slot_mapping).store(keys, values)

    def forward(
        self,
        metadata: TreeAttentionMetadata,
        layer_index: int,
        queries: Tensor,
        start_row: int,
        params: AttentionParams,
    ) -> Tensor:
        with metadata.lock:
            assert metadata.layer_kv is not None
            keys, values = metadata.layer_kv
            metadata.num_attended_rows += len(queries)
            # With offloading, many batches wait between layers, so none may keep its buffer.
            if metadata.num_attended_rows == len(metadata.tiles.positions):
                metadata.layer_kv, metadata.num_attended_rows = None, 0
        return self.compute_attention(metadata, queries, keys, values, start_row, params)

    @abstractmethod
    def compute_attention(
        self,
        metadata: TreeAttentionMetadata,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        start_row: int,
        params: AttentionParams,
    ) -> Tensor:
        """Implement `forward`, given the `keys` and `values` of all slots."""


def _allocate_layer_kv(
    metadata: TreeAttentionMetadata, layer_index: int, keys: Tensor
) -> tuple[Tensor, Tensor]:
    """Return buffers like `keys` for all slots, with those of the cached tokens filled in."""
    num_rows, reads = len(metadata.tiles.positions), metadata.cache_reads
    num_slots = num_rows + (len(reads.slot_mapping.block_ids) if reads else 0)
    buffer = keys.new_empty(2, num_slots, *keys.shape[1:])
    if reads:
        cached_kv = reads.kv_cache.get_slots(layer_index, reads.slot_mapping).load()
        buffer[0, num_rows:], buffer[1, num_rows:] = cached_kv
    return buffer[0], buffer[1]


class _TileBatch(NamedTuple):
    """Tiles with the same padded key count."""

    tiles: slice  # of the grouped queries
    kv_indices: Tensor  # (tiles * num_kv_heads * keys,) into the flattened (slots, num_kv_heads)
    mask: Tensor  # additive: (tiles, 1, 1, tile_size, keys)


class _GatherPlan(NamedTuple):
    """The indices for one chunk of rows, in all layers with the same window and head counts."""

    permutation: Tensor  # from (rows, num_heads) to (sorted tiles, num_heads, tile_size)
    inverse_permutation: Tensor
    tile_batches: list[_TileBatch]


class SdpaTreeAttention(TreeAttention):
    """The torch backend for accelerators, which makes a few large fused calls."""

    tile_size = 128
    uses_sdpa: ClassVar[bool] = True
    max_gathered_vectors: ClassVar[int] = 1 << 18  # in one call: 128 MB at head_dim=128

    def compute_attention(
        self,
        metadata: TreeAttentionMetadata,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        start_row: int,
        params: AttentionParams,
    ) -> Tensor:
        (num_rows, num_heads, head_dim), num_kv_heads = queries.shape, keys.shape[1]
        if (
            plan_key := (start_row, num_heads, num_kv_heads, params.sliding_window)
        ) not in metadata.index_cache:
            metadata.index_cache[plan_key] = self._build_plan(
                metadata.tiles, queries, num_kv_heads, start_row, params.sliding_window
            )
        plan: _GatherPlan = metadata.index_cache[plan_key]
        grouped = queries.reshape(-1, head_dim).index_select(0, plan.permutation)
        grouped = grouped.view(num_rows // metadata.tile_size, num_kv_heads, -1, head_dim)
        keys, values = keys.reshape(-1, head_dim), values.reshape(-1, head_dim)
        for tiles, kv_indices, mask in plan.tile_batches:
            shape = (len(mask), num_kv_heads, -1, head_dim)
            self._attend_in_place(
                grouped[tiles],
                keys.index_select(0, kv_indices).view(shape),
                values.index_select(0, kv_indices).view(shape),
                mask,
                params,
            )
        output = grouped.view(-1, head_dim).index_select(0, plan.inverse_permutation)
        return output.view(num_rows, -1)

    def _attend_in_place(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, params: AttentionParams
    ) -> None:
        """Overwrite `queries`, (tiles, num_kv_heads, group_size * tile_size, head_dim)."""
        # The fused kernels support neither a soft cap nor sinks.
        if self.uses_sdpa and not params.soft_cap and params.sinks is None:
            group_size = queries.shape[2] // mask.shape[3]
            mask = mask.expand(-1, 1, group_size, -1, -1).flatten(2, 3)
            with sdpa_kernel(SDPA_BACKENDS):
                queries[:] = functional.scaled_dot_product_attention(
                    queries, keys, values, attn_mask=mask, scale=params.scale
                )
            return
        probs = self._compute_probs(queries, keys, mask, params).to(values.dtype)
        torch.bmm(
            probs.flatten(2, 3).flatten(0, 1), values.flatten(0, 1), out=queries.flatten(0, 1)
        )

    def _compute_probs(
        self, queries: Tensor, keys: Tensor, mask: Tensor, params: AttentionParams
    ) -> Tensor:
        """Return the attention weights, (tiles, num_kv_heads, group_size, tile_size, keys)."""
        group_size = queries.shape[2] // mask.shape[3]
        scores = queries.new_empty(*queries.shape[:2], group_size, *mask.shape[3:])
        flat_scores = scores.flatten(2, 3).flatten(0, 1)
        operands = queries.flatten(0, 1), keys.flatten(0, 1).mT
        if params.soft_cap:
            flat_scores.baddbmm_(*operands, beta=0, alpha=params.scale)
            apply_soft_cap(flat_scores, params.soft_cap)
            scores.add_(mask)
        else:
            scores.copy_(mask)
            flat_scores.baddbmm_(*operands, alpha=params.scale)
            if self._needs_float32(flat_scores):
                return self._compute_probs(queries.float(), keys.float(), mask, params)
        sinks = None if params.sinks is None else params.sinks.view(-1, group_size, 1, 1)
        return compute_softmax(scores, sinks)

    def _needs_float32(self, scores: Tensor) -> bool:
        return False  # reading `scores` would synchronize with the device

    @staticmethod
    def _pad_key_count(count: int) -> int:
        """Round `count` up to 64, 128, 192, 256, 384, ..., as MPS keeps a buffer for each shape."""
        multiple = max(64, 1 << max(0, (count - 1).bit_length() - 2))
        return ceil_div(count, multiple) * multiple

    def _build_plan(
        self,
        tiles: AttentionTiles,
        queries: Tensor,
        num_kv_heads: int,
        start_row: int,
        window: int | None,
    ) -> _GatherPlan:
        num_rows, num_heads, _ = queries.shape
        first_tile, num_tiles = start_row // tiles.tile_size, num_rows // tiles.tile_size
        key_counts = np.diff(tiles.key_offsets[first_tile : first_tile + num_tiles + 1])
        padded_counts = [self._pad_key_count(count) for count in key_counts.tolist()]
        order = np.argsort(padded_counts, kind="stable")

        tile_batches, end = [], 0
        for num_keys, tile_count in sorted(Counter(padded_counts).items()):
            start, end = end, end + tile_count
            max_tiles = max(1, self.max_gathered_vectors // (num_keys * num_kv_heads))
            for batch_start in range(start, end, max_tiles):
                batch = slice(batch_start, min(batch_start + max_tiles, end))
                kv_indices, mask = self._build_gather(
                    tiles, first_tile + order[batch], num_keys, num_kv_heads, window, queries
                )
                tile_batches.append(_TileBatch(batch, kv_indices, mask))

        indices = torch.arange(num_rows * num_heads, dtype=torch.int32, device=queries.device)
        orders = self.copy_to_device(np.stack([order, np.argsort(order)]))
        permutation = indices.view(-1, tiles.tile_size, num_heads).mT.index_select(0, orders[0])
        inverse = indices.view(-1, num_heads, tiles.tile_size).mT.index_select(0, orders[1])
        return _GatherPlan(permutation.flatten(), inverse.flatten(), tile_batches)

    def _build_gather(
        self,
        tiles: AttentionTiles,
        tile_ids: Indices,
        num_keys: int,
        num_kv_heads: int,
        window: int | None,
        queries: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return `kv_indices` and `mask` for `tile_ids`, each padded to `num_keys` keys."""
        columns = tiles.key_offsets[tile_ids, None] + np.arange(num_keys)
        # Padding becomes slot 0 with an empty range of rows.
        is_valid = columns < tiles.key_offsets[tile_ids + 1, None]
        key_table = self.copy_to_device(tiles.key_table[:, columns * is_valid] * is_valid)
        slots, start_rows, end_rows, key_positions = key_table[:, :, None]
        host_rows = tile_ids[:, None] * tiles.tile_size + np.arange(tiles.tile_size)
        query_table = self.copy_to_device(np.stack([host_rows, tiles.positions[host_rows]]))
        rows, query_positions = query_table[..., None]
        is_masked = (rows < start_rows) | (rows >= end_rows)
        if window:
            is_masked |= query_positions - key_positions >= window
        kv_heads = torch.arange(num_kv_heads, device=queries.device)[:, None]
        mask = queries.new_zeros(is_masked.shape).masked_fill_(is_masked, -torch.inf)
        return (slots * num_kv_heads + kv_heads).flatten(), mask[:, None, None]


class CpuTreeAttention(SdpaTreeAttention):
    """The backend for CPUs, where fused attention is slow: two matmuls that fit the CPU cache."""

    tile_size = 64
    uses_sdpa = False
    max_gathered_vectors = 1 << 13

    def _needs_float32(self, scores: Tensor) -> bool:
        """Pythia's scores reach thousands, which half precision rounds to multiples of 8."""
        if scores.dtype == torch.float32:
            return False
        # Only scores near their row's maximum matter, and a few rows of each head show its size.
        max_score = scores[:, ::SCORE_SAMPLE_STRIDE].amax(-1).abs().max()
        return float(max_score) * torch.finfo(scores.dtype).eps >= MAX_SCORE_ULP

    @staticmethod
    def _pad_key_count(count: int) -> int:
        """Kernels need aligned key counts, and oneDNN compiles code for every new shape."""
        return ceil_div(count, 32) * 32


class UpcastTreeAttention(CpuTreeAttention):
    """Computes in float32, for CPUs where batched half-precision matmuls are 30 times slower."""

    def _attend_in_place(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, params: AttentionParams
    ) -> None:
        output = queries.float()
        super()._attend_in_place(output, keys.float(), values.float(), mask, params)
        queries.copy_(output)
