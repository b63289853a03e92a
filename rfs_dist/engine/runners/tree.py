"""Forward passes over a prefix tree, with the engine's attention. A subclass supplies the model."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rfs_dist.engine.attention import (
    AttentionBackend,
    AttentionMetadata,
    AttentionTiles,
    build_attention_tiles,
)
from rfs_dist.engine.kv_cache import (
    CacheReads,
    CacheWrites,
    KVCache,
    SlotMapping,
    compute_slot_mapping,
)
from rfs_dist.engine.logprobs import append_is_greedy
from rfs_dist.engine.model import ModelDimensions
from rfs_dist.engine.ops import WorkerPool
from rfs_dist.engine.prefix_tree import PrefixTree, build_prefix_tree
from rfs_dist.engine.runners import ModelRunner
from rfs_dist.requests import Indices, LogprobRequest, PackedRequests

OUTPUT_ROW_MULTIPLE = 16  # keeps the shapes of the lm_head's input few and aligned


class CachedPrefix(NamedTuple):
    """The tokens of a request whose keys and values a forward pass need not compute."""

    block_table: Sequence[int]
    length: int


class TreeRows(NamedTuple):
    """The nodes of a prefix tree that a forward pass computes, one in each row."""

    token_ids: Indices
    tiles: AttentionTiles
    predicting_rows: Indices  # (scored tokens,)
    cache_reads: CacheReads | None = None


class TreeInputs(NamedTuple):
    requests: Sequence[LogprobRequest]
    rows: TreeRows
    targets: Indices
    output_indices: Indices  # the distinct rows that predict a target, padded
    target_rows: Indices  # (targets,) into `output_indices`

    @classmethod
    def build(cls, requests: Sequence[LogprobRequest], rows: TreeRows, targets: Indices) -> Self:
        is_output = np.zeros(len(rows.token_ids), bool)
        is_output[rows.predicting_rows] = True
        output_indices = is_output.nonzero()[0]
        target_rows = is_output.cumsum()[rows.predicting_rows] - 1
        output_indices = np.pad(output_indices, (0, -len(output_indices) % OUTPUT_ROW_MULTIPLE))
        return cls(requests, rows, targets, output_indices, target_rows)


class ForwardBatch(NamedTuple):
    """The inputs of one forward pass, on the device."""

    token_ids: Tensor  # (rows,)
    positions: Tensor  # (rows,)
    output_indices: Tensor  # the rows whose hidden states are returned
    attention: AttentionBackend[..., Any]
    metadata: AttentionMetadata


class TreeRunner(ModelRunner):
    """A runner that merges requests into a prefix tree, and computes each node once."""

    uses_prefix_tree = True

    @property
    @abstractmethod
    def layer_dimensions(self) -> list[ModelDimensions]:
        """The dimensions of each attention layer."""

    @abstractmethod
    def forward(self, batch: ForwardBatch, workers: WorkerPool) -> Tensor:
        """Return the final hidden states at `batch.output_indices`."""

    @abstractmethod
    def compute_logits(self, hidden_states: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_logprobs(
        self, hidden_states: Tensor, rows: Tensor, targets: Tensor, workers: WorkerPool
    ) -> Tensor:
        """Return the float32 log-probability of `targets[i]` at `hidden_states[rows[i]]`."""

    def supports_paged_attention(self, max_length: int) -> bool:
        return True

    def count_tokens(self, requests: Sequence[LogprobRequest]) -> int:
        tree, _ = self.build_tree_and_tiles(requests)
        return len(tree)

    def build_tree_and_tiles(
        self, requests: Sequence[LogprobRequest]
    ) -> tuple[PrefixTree, AttentionTiles]:
        """Return the tree and the tiles of `requests`, which a reused batch caches."""
        tile_size = self.ops.get_tile_size(len(requests[0].token_ids))
        if isinstance(requests, PackedRequests) and requests.cached_tree_and_tiles:
            tree, tiles = requests.cached_tree_and_tiles
            if tiles.tile_size == tile_size:
                return tree, tiles
        tree = build_prefix_tree(requests, tile_size)
        tiles = build_attention_tiles(tree, tile_size)
        if isinstance(requests, PackedRequests) and requests.is_reused:
            requests.cached_tree_and_tiles = tree, tiles
        return tree, tiles

    def build_uncached_rows(
        self,
        requests: Sequence[LogprobRequest],
        prefixes: Sequence[CachedPrefix],
        kv_cache: KVCache,
    ) -> TreeRows:
        """Return the nodes that some request has after its prefix. The others are in `kv_cache`."""
        # With every token scored, `predicting_nodes` lists each request's path through the tree.
        tree = build_prefix_tree([LogprobRequest(ids, len(ids) - 1) for ids, _ in requests])
        ends = np.cumsum([len(request.inputs) for request in requests])
        paths = np.split(tree.predicting_nodes, ends[:-1])
        is_cached, slots = np.ones(len(tree), bool), np.empty((2, len(tree)), np.int64)
        for path, (block_table, length) in zip(paths, prefixes, strict=True):
            is_cached[path[length:]] = False
            slots[:, path[:length]] = compute_slot_mapping(block_table, 0, length)
        cache_reads = None
        if is_cached.any():
            slot_mapping = SlotMapping(*self.ops.copy_to_device(slots.compress(is_cached, axis=1)))
            cache_reads = CacheReads(kv_cache, slot_mapping)

        tile_size = self.ops.get_tile_size(len(requests[0].token_ids))
        num_padding_rows = -int((~is_cached).sum()) % tile_size
        tree, is_cached = tree.pad(num_padding_rows), np.pad(is_cached, (0, num_padding_rows))
        predicting_nodes = [
            path[-request.num_scored_tokens :]
            for path, request in zip(paths, requests, strict=True)
        ]
        return TreeRows(
            tree.token_ids[~is_cached],
            build_attention_tiles(tree, tile_size, is_cached),
            np.cumsum(~is_cached)[np.concatenate(predicting_nodes)] - 1,
            cache_reads,
        )

    def build_inputs(self, requests: Sequence[LogprobRequest]) -> TreeInputs:
        tree, tiles = self.build_tree_and_tiles(requests)
        rows = TreeRows(tree.token_ids, tiles, tree.predicting_nodes)
        return TreeInputs.build(requests, rows, tree.targets)

    def execute(self, inputs: TreeInputs) -> Tensor:
        requests, tree_rows, host_targets, output_indices, target_rows = inputs
        batch = self.build_forward_batch(tree_rows, output_indices)
        rows, targets = self.ops.copy_to_device(np.stack([target_rows, host_targets]))
        with self.ops.open_workers() as workers:
            hidden_states = self.forward(batch, workers)
            del batch  # its masks and indices would add to the peak memory of the logits
            logprobs = self.compute_logprobs(hidden_states, rows, targets, workers)
        if not self.return_is_greedy:
            return logprobs

        def is_argmax(indices: Indices) -> NDArray[np.bool]:
            token_ids = self._compute_argmax(hidden_states, target_rows[indices])
            return np.equal(token_ids, host_targets[indices])

        return append_is_greedy(
            logprobs, [request.num_scored_tokens for request in requests], is_argmax
        )

    def build_forward_batch(
        self, rows: TreeRows, output_indices: Indices, cache_writes: CacheWrites | None = None
    ) -> ForwardBatch:
        ops, attention = self.ops, self.ops.build_tree_attention()
        token_ids, positions = ops.copy_to_device(np.stack([rows.token_ids, rows.tiles.positions]))
        metadata = attention.prepare_metadata(rows.tiles, rows.cache_reads, cache_writes)
        return ForwardBatch(
            token_ids, positions, ops.copy_to_device(output_indices), attention, metadata
        )

    def _compute_argmax(self, hidden_states: Tensor, rows: Indices) -> Indices:
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        selected_states = hidden_states.index_select(0, self.ops.copy_to_device(unique_rows))
        max_rows = max(1, self.ops.config.max_micro_batch_logits // self.vocab_size)
        chunks = torch.split(selected_states, max_rows)
        token_ids: Indices = (
            torch.cat([self.compute_logits(chunk).argmax(1) for chunk in chunks]).cpu().numpy()
        )
        return token_ids[inverse]
