"""The "shared" runner: a model's modules, with its attention replaced by the engine's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rfs_dist.engine.attention import apply_soft_cap
from rfs_dist.engine.logprobs import compute_target_logprobs, gather_logprobs, upcast_logits
from rfs_dist.engine.model import (
    AttentionOverrideModel,
    AttentionParams,
    LoadedModel,
    ModelDimensions,
    ModuleCallbacks,
    Projection,
    is_plain_linear,
)
from rfs_dist.engine.ops import Operators, WorkerPool, concatenate_chunks
from rfs_dist.engine.runners import PreparedBatch, restore_request_order
from rfs_dist.engine.runners.tree import ForwardBatch, TreeRunner
from rfs_dist.requests import LogprobRequest


@dataclass(frozen=True)
class AttentionOverrideRunner(TreeRunner):
    model: LoadedModel
    override_model: AttentionOverrideModel
    ops: Operators
    return_is_greedy: bool = False

    def supports_paged_attention(self, max_length: int) -> bool:
        # At its threshold, LongRoPE invalidates all cached keys.
        return max_length <= (self.model.longrope_threshold or max_length)

    @property
    def layer_dimensions(self) -> list[ModelDimensions]:
        return self.override_model.layer_dimensions

    def prepare(self, requests: Sequence[LogprobRequest]) -> PreparedBatch:
        # LongRoPE selects its tables by the deepest node, so long requests need a separate tree.
        threshold = self.model.longrope_threshold or 0
        short_indices = [
            index for index, request in enumerate(requests) if len(request.inputs) <= threshold
        ]
        if len(short_indices) in (0, len(requests)):
            return super().prepare(requests)
        partitions = [short_indices, sorted(set(range(len(requests))) - set(short_indices))]
        prepared = [self.prepare([requests[index] for index in indices]) for indices in partitions]

        def execute_partitions() -> Tensor:
            return restore_request_order(requests, partitions, [execute() for execute in prepared])

        return execute_partitions

    def forward(self, batch: ForwardBatch, workers: WorkerPool) -> Tensor:
        state = _ForwardState(self.ops, workers, batch, num_layers=len(self.layer_dimensions))
        callbacks = ModuleCallbacks(state.attend, state.map_rows)
        with self.ops.use_optimized_kernels():
            hidden_states = self.override_model.forward(batch.token_ids, batch.positions, callbacks)
        return hidden_states.index_select(0, batch.output_indices)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        with self.ops.use_optimized_kernels():
            return self._process_logits(self.override_model.lm_head(hidden_states))

    def compute_logprobs(
        self, hidden_states: Tensor, rows: Tensor, targets: Tensor, workers: WorkerPool
    ) -> Tensor:
        lm_head, ops = self.override_model.lm_head, self.ops
        is_matmul = is_plain_linear(lm_head) and lm_head.bias is None
        if is_matmul and not self._processes_logits and hidden_states.dtype == ops.dtype:
            assert isinstance(lm_head, nn.Linear)
            weight = lm_head.weight
            return compute_target_logprobs(ops, workers, hidden_states, weight, rows, targets)
        logprobs = hidden_states.new_empty(len(rows), dtype=torch.float32)
        max_rows = max(1, ops.config.max_micro_batch_logits // self.vocab_size)
        for chunk_index, chunk in enumerate(torch.split(hidden_states, max_rows)):
            indices = (rows // max_rows == chunk_index).nonzero()[:, 0]
            selection = rows[indices] - chunk_index * max_rows, targets[indices]
            with ops.use_optimized_kernels():
                logits = upcast_logits(lm_head(chunk), chunk, lm_head, *selection)
            logprobs[indices] = gather_logprobs(self._process_logits(logits), *selection)
        return logprobs

    @property
    def _processes_logits(self) -> bool:
        return self.override_model.logit_scale != 1 or bool(self.override_model.logit_soft_cap)

    def _process_logits(self, logits: Tensor) -> Tensor:
        if not self._processes_logits:
            return logits
        scaled = logits.float().mul_(self.override_model.logit_scale)
        return apply_soft_cap(scaled, self.override_model.logit_soft_cap)


class _ForwardState:
    """Implements `ModuleCallbacks` for one forward pass, and counts its attention layers."""

    def __init__(
        self, ops: Operators, workers: WorkerPool, batch: ForwardBatch, num_layers: int
    ) -> None:
        self._ops, self._workers, self._batch, self._num_layers = ops, workers, batch, num_layers
        self._num_rows = len(batch.token_ids)
        tile_size = batch.metadata.tile_size
        self._chunks = workers.split_rows(self._num_rows, tile_size, ops.max_chunk_rows)
        self._num_attended_layers = 0

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        attention, metadata, dtype = self._batch.attention, self._batch.metadata, self._ops.dtype
        layer_index = self._num_attended_layers
        self._num_attended_layers += 1

        def attend_chunk(rows: slice) -> Tensor:
            # The backend may overwrite its queries.
            chunk = queries[rows].to(dtype, copy=True, memory_format=torch.contiguous_format)
            return attention.forward(metadata, layer_index, chunk, rows.start, params)

        attention.store_kv(
            metadata, layer_index, keys.to(dtype).contiguous(), values.to(dtype).contiguous(), 0
        )
        return concatenate_chunks(self._workers.map(attend_chunk, self._chunks)).to(values.dtype)

    def map_rows(self, module: Projection, hidden_states: Tensor) -> Tensor:
        def apply_to_chunk(chunk: Tensor) -> Tensor:
            with self._ops.use_optimized_kernels():
                return module(chunk)

        if len(hidden_states) != self._num_rows:  # the rows that are routed to one expert
            return module(hidden_states)
        if self._num_attended_layers < self._num_layers:
            chunks = [hidden_states[rows] for rows in self._chunks]
            return concatenate_chunks(self._workers.map(apply_to_chunk, chunks))
        # After the last attention, only the output rows are needed.
        indices = self._batch.output_indices
        output = module(hidden_states.index_select(0, indices))
        return output.new_zeros(self._num_rows, *output.shape[1:]).index_copy_(0, indices, output)
