"""The device's part of generation: prefill and decode steps over the paged KV cache.

The tokens, lengths and block tables of running sequences stay on the device. A decode step drafts,
runs the model, samples and appends there, so the host can launch it before it has read the last.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfs_dist.engine.block_manager import BLOCK_SIZE, BlockManager, count_blocks
from rfs_dist.engine.kv_cache import KVCache, compute_slot_mapping
from rfs_dist.engine.model import LoadedModel
from rfs_dist.engine.ops import Operators, WorkerPool
from rfs_dist.engine.ops.cuda import CudaGraphRunner
from rfs_dist.engine.runners import ModelRunner
from rfs_dist.engine.runners.tree import CachedPrefix, ForwardBatch, TreeInputs, TreeRunner
from rfs_dist.engine.sampler import RNG_STEP_STRIDE, Sampler, get_rng_offset
from rfs_dist.engine.scheduler import (
    REJECTED_TOKEN_ID,
    PrefillChunk,
    ScheduledBatch,
    SchedulerConfig,
)
from rfs_dist.engine.speculation import propose_draft_tokens
from rfs_dist.requests import Indices, LogprobRequest

MIN_GRAPH_CONTEXT_LENGTH = 4096  # a graph serves contexts up to a power of two, from this one on


class GenerationRunner:
    """Runs the steps of generation on `runner`, and owns their KV cache and CUDA graphs."""

    def __init__(self, runner: TreeRunner, config: SchedulerConfig) -> None:
        self.runner, self.config, self.ops = runner, config, runner.ops
        ops, num_rows = runner.ops, config.max_num_seqs + 1
        self.attention = ops.build_paged_attention()
        self.kv_cache = KVCache.allocate(
            runner.layer_dimensions,
            config.num_blocks + 1,
            ops.dtype,
            ops.device,
            transpose_keys=self.attention.transposes_keys,
        )
        # The last row and the last block belong to the padding of CUDA graphs. A sequence's
        # column `max_length` receives the tokens that exceed its limit.
        build_table = partial(torch.full, dtype=torch.int32, device=ops.device)
        self._token_ids = build_table((num_rows, config.max_length + 1), 0)
        table_shape = num_rows, count_blocks(config.max_length)
        self._block_tables = build_table(table_shape, config.num_blocks)
        # For each row: its number of tokens, its `max_length`, and the RNG offset of position 0.
        self._counters = torch.ones(3, num_rows, dtype=torch.int64, device=ops.device)
        capture = None if runner.offloader else ops.build_graph_capture()
        self.graph_runner = capture and CudaGraphRunner(capture, ops, padding_row=num_rows - 1)

    def can_serve(self, config: SchedulerConfig) -> bool:
        return (
            config.num_blocks <= self.config.num_blocks
            and config.max_num_seqs <= self.config.max_num_seqs
            and config.max_length <= self.config.max_length
        )

    def execute(self, batch: ScheduledBatch, sampler: Sampler) -> Tensor:
        """Launch the step `batch`, and return its token ids on the device."""
        return self.prefill(batch, sampler) if batch.chunks else self.decode(batch, sampler)

    def prefill(self, batch: ScheduledBatch, sampler: Sampler) -> Tensor:
        hidden_states = self._forward_chunks(batch.chunks)
        if not len(batch.rows):
            return self._token_ids.new_empty(0, 1)
        rows = self._load_sequences(batch)
        num_tokens, _, rng_offsets = self._counters[:, rows]
        # Only the final chunk of a batch can be incomplete.
        logits = self.runner.compute_logits(hidden_states[: len(rows)])
        token_ids = sampler.sample(logits, rng_offsets + num_tokens * RNG_STEP_STRIDE).int()
        self._token_ids[rows, num_tokens] = token_ids.clamp(min=0)
        self._counters[0, rows] = num_tokens + 1
        return token_ids[:, None]

    def decode(self, batch: ScheduledBatch, sampler: Sampler) -> Tensor:
        if batch.new_blocks:
            indices = self.ops.copy_to_device(np.array(batch.new_blocks, np.int32).T.copy())
            self._block_tables.index_put_((indices[0], indices[1]), indices[2])
        max_length = batch.max_context_length
        if self.graph_runner:
            graph_length = max(MIN_GRAPH_CONTEXT_LENGTH, 1 << (max_length - 1).bit_length())
            arguments = sampler, batch.num_draft_tokens, graph_length
            output = self.graph_runner.run(self._run_decode_step, arguments, batch.rows)
            if output is not None:
                return output
            self.graph_runner = None  # the model's modules synchronize
        rows = self.ops.copy_to_device(batch.rows)
        return self._run_decode_step(sampler, batch.num_draft_tokens, max_length, rows)

    def _forward_chunks(self, chunks: Sequence[PrefillChunk]) -> Tensor:
        """Compute and cache `chunks`, and return the hidden state of each one's last token."""
        requests = [
            LogprobRequest(np.pad(sequence.token_ids[:end], (0, 1)), end - start)
            for sequence, start, end in chunks
        ]
        prefixes = [CachedPrefix(sequence.block_table, start) for sequence, start, _ in chunks]
        rows = self.runner.build_uncached_rows(requests, prefixes, self.kv_cache)
        slots = [
            compute_slot_mapping(sequence.block_table, start, end)
            for sequence, start, end in chunks
        ]
        cache_writes = self.kv_cache.build_writes(
            rows.predicting_rows, np.concatenate(slots, axis=1), self.ops.copy_to_device
        )
        ends = np.cumsum([request.num_scored_tokens for request in requests])
        batch = self.runner.build_forward_batch(rows, rows.predicting_rows[ends - 1], cache_writes)
        with self.ops.open_workers() as workers:
            hidden_states = self.runner.forward(batch, workers)
        self.ops.release_workspace()  # decoding needs little, and the KV cache is about to grow
        return hidden_states

    def _load_sequences(self, batch: ScheduledBatch) -> Tensor:
        """Copy the state of the prefilled sequences to their rows, and return those."""
        sequences = [chunk.sequence for chunk in batch.chunks if chunk.is_last]
        self._write_rows(self._token_ids, batch.rows, [item.token_ids for item in sequences])
        self._write_rows(self._block_tables, batch.rows, [item.block_table for item in sequences])
        counters = [
            (
                len(sequence.token_ids),
                sequence.request.max_length,
                get_rng_offset(sequence.request.seed, -len(sequence.request.prompt_token_ids)),
            )
            for sequence in sequences
        ]
        rows = self.ops.copy_to_device(batch.rows)
        self._counters[:, rows] = self.ops.copy_to_device(np.array(counters, np.int64)).T
        return rows

    def _write_rows(
        self, table: Tensor, rows: Indices, values: Sequence[np.typing.ArrayLike]
    ) -> None:
        """Write each of `values` to the start of its row of `table`, in one transfer."""
        indices = [
            row * table.shape[1] + np.arange(np.size(row_values))
            for row, row_values in zip(rows, values, strict=True)
        ]
        copy = self.ops.copy_to_device
        table.view(-1)[copy(np.concatenate(indices))] = copy(np.concatenate(values, dtype=np.int32))

    def _run_decode_step(
        self, sampler: Sampler, num_draft_tokens: int, max_context_length: int, rows: Tensor
    ) -> Tensor:
        """Append at least one token to each of `rows`. A CUDA graph captures all of this."""
        num_tokens, max_lengths, rng_offsets = self._counters.index_select(1, rows)[:, :, None]
        input_ids = self._token_ids[rows[:, None], num_tokens - 1]
        if num_draft_tokens:
            history = self._token_ids[:, :max_context_length].index_select(0, rows)
            drafts = propose_draft_tokens(history, num_tokens[:, 0], num_draft_tokens)
            input_ids = torch.cat([input_ids, drafts], 1)
        # A sequence's last possible token is never an input, so excess drafts can use its slot.
        offsets = torch.arange(1 + num_draft_tokens, device=rows.device)
        output_positions = (num_tokens + offsets).minimum(max_lengths)
        block_tables = self._block_tables[:, : count_blocks(max_context_length)]
        metadata = self.attention.prepare_metadata(
            self.kv_cache, block_tables.index_select(0, rows), output_positions - 1
        )
        forward_batch = ForwardBatch(
            input_ids.flatten().long(),
            metadata.positions.flatten(),
            torch.arange(input_ids.numel(), device=rows.device),
            self.attention,
            metadata,
        )
        logits = self.runner.compute_logits(self.runner.forward(forward_batch, WorkerPool()))
        rng_offsets = (rng_offsets + output_positions * RNG_STEP_STRIDE).flatten()
        token_ids = sampler.sample(logits, rng_offsets).int().view_as(input_ids)

        num_accepted = (token_ids[:, :-1] == input_ids[:, 1:]).cumprod(1).sum(1, keepdim=True)
        self._token_ids[rows[:, None], output_positions] = token_ids.clamp(min=0)
        self._counters[0, rows] = (num_tokens + 1 + num_accepted).minimum(max_lengths)[:, 0]
        return token_ids.masked_fill(offsets > num_accepted, REJECTED_TOKEN_ID)


@dataclass(frozen=True)
class PrefixCacheRunner(ModelRunner):
    """Scores requests between steps of generation, and reads their prefixes from its KV cache."""

    runner: TreeRunner
    kv_cache: KVCache
    block_manager: BlockManager
    model: LoadedModel | None
    ops: Operators

    def build_inputs(self, requests: Sequence[LogprobRequest]) -> TreeInputs:
        block_tables = [
            self.block_manager.match_prefix(request.inputs[: -request.num_scored_tokens])
            for request in requests
        ]
        prefixes = [CachedPrefix(table, len(table) * BLOCK_SIZE) for table in block_tables]
        rows = self.runner.build_uncached_rows(requests, prefixes, self.kv_cache)
        targets = np.concatenate([request.targets for request in requests], dtype=np.int64)
        return TreeInputs.build(requests, rows, targets)

    def execute(self, inputs: TreeInputs) -> Tensor:
        return self.runner.execute(inputs)

    def open_forward_context(self) -> AbstractContextManager[Any]:
        return self.runner.open_forward_context()
