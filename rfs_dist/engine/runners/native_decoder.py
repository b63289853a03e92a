"""The "tuned" runner: the engine's decoder for the Qwen3 and Llama family."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from rfs_dist.engine.logprobs import compute_target_logprobs
from rfs_dist.engine.model import (
    DecoderLayerWeights,
    DecoderWeights,
    LoadedModel,
    ModelDimensions,
    Projection,
    list_plain_linears,
)
from rfs_dist.engine.offloading import LayerOffloader
from rfs_dist.engine.ops import Linear, Operators, Qkv, Rope, WorkerPool, concatenate_chunks
from rfs_dist.engine.runners.tree import ForwardBatch, TreeRunner

# On a CPU, packed weights make scoring 5% faster and decoding up to twice as fast. Packing pays
# for itself after this many scored tokens.
MIN_TOKENS_FOR_PACKING = 12_000


@dataclass(frozen=True)
class Decoder:
    """One forward pass. Each layer runs in chunks of rows: one on an accelerator, many on a CPU."""

    weights: DecoderWeights
    ops: Operators
    workers: WorkerPool
    batch: ForwardBatch
    layer_offloader: LayerOffloader | None

    def forward(self) -> Tensor:
        """Return the final hidden states at `batch.output_indices`."""
        weights, token_ids = self.weights, self.batch.token_ids
        chunks = self._split_rows(len(token_ids))
        hidden_states = [weights.embedding.index_select(0, token_ids[rows]) for rows in chunks]
        rope = self.ops.build_rope(*weights.compute_rope(self.batch.positions))
        ropes = [rope.select_rows(rows) for rows in chunks]
        for layer_index in range(weights.num_layers):
            hidden_states = self._forward_layer(layer_index, hidden_states, ropes, chunks)
        return self.ops.rms_norm(concatenate_chunks(hidden_states), weights.final_norm)

    def _forward_layer(
        self, layer_index: int, hidden_states: list[Tensor], ropes: list[Rope], chunks: list[slice]
    ) -> list[Tensor]:
        if self.layer_offloader:
            self.layer_offloader.load_layer(layer_index)
        layer = convert_layer(self.weights.get_layer(layer_index), self.ops)
        map_chunks, attend = self.workers.map, partial(self._attend, layer_index, layer)

        def finish_chunk(residual: Tensor, queries: Tensor, rows: slice) -> Tensor:
            return self._apply_output_and_mlp(layer, residual, attend(queries, rows))

        project_qkv = partial(self._project_qkv, layer_index, layer)
        queries = map_chunks(project_qkv, hidden_states, ropes, chunks)
        if layer_index < self.weights.num_layers - 1:
            return map_chunks(finish_chunk, hidden_states, queries, chunks)
        # After the last attention, only the output rows are needed.
        attended = self._select_output_rows(map_chunks(attend, queries, chunks))
        residuals = self._select_output_rows(hidden_states)
        return map_chunks(partial(self._apply_output_and_mlp, layer), residuals, attended)

    def _project_qkv(
        self,
        layer_index: int,
        layer: DecoderLayerWeights,
        hidden_states: Tensor,
        rope: Rope,
        rows: slice,
    ) -> Tensor:
        """Store the keys and values of `rows`, and return their queries."""
        ops, dimensions, batch = self.ops, self.weights.dimensions, self.batch
        normed = ops.rms_norm(hidden_states, layer.attention_norm)
        shape = len(normed), -1, dimensions.head_dim
        outputs: Sequence[Tensor] = [item(normed).view(shape) for item in layer.qkv_proj]
        if len(outputs) == 1:
            head_counts = dimensions.num_heads, dimensions.num_kv_heads, dimensions.num_kv_heads
            outputs = outputs[0].split_with_sizes(head_counts, 1)
        slots = batch.attention.get_slots(batch.metadata, layer_index)
        queries, keys, values = ops.norm_and_rotate(
            Qkv(*outputs),
            (layer.query_norm, layer.key_norm),
            rope if layer.uses_rope else None,
            slots,
        )
        if not slots:
            batch.attention.store_kv(batch.metadata, layer_index, keys, values, rows.start)
        return queries

    def _attend(
        self, layer_index: int, layer: DecoderLayerWeights, queries: Tensor, rows: slice
    ) -> Tensor:
        return self.batch.attention.forward(
            self.batch.metadata, layer_index, queries, rows.start, layer.attention_params
        )

    def _apply_output_and_mlp(
        self, layer: DecoderLayerWeights, residual: Tensor, attended: Tensor
    ) -> Tensor:
        ops = self.ops
        residual, normed = ops.add_and_norm(residual, layer.o_proj, attended, layer.mlp_norm)
        return ops.add_projection(residual, layer.down_proj, ops.swiglu(normed, layer.gate_up_proj))

    def _select_output_rows(self, chunks: list[Tensor]) -> list[Tensor]:
        selected = concatenate_chunks(chunks).index_select(0, self.batch.output_indices)
        return [selected[rows] for rows in self._split_rows(len(selected))]

    def _split_rows(self, num_rows: int) -> list[slice]:
        tile_size = self.batch.metadata.tile_size
        return self.workers.split_rows(num_rows, tile_size, self.ops.max_chunk_rows)


@dataclass(frozen=True)
class NativeDecoderRunner(TreeRunner):
    weights: DecoderWeights
    ops: Operators
    model: LoadedModel | None = None
    packed_lm_head: Linear | None = None
    return_is_greedy: bool = False

    @property
    def supports_weight_packing(self) -> bool:
        return not self.offloader

    @property
    def vocab_size(self) -> int:
        return len(self.weights.embedding)

    @property
    def layer_dimensions(self) -> list[ModelDimensions]:
        return [self.weights.dimensions] * self.weights.num_layers

    def forward(self, batch: ForwardBatch, workers: WorkerPool) -> Tensor:
        return Decoder(self.weights, self.ops, workers, batch, self.offloader).forward()

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        lm_head = self.packed_lm_head or self.ops.build_linear(self.weights.lm_head, None)
        return lm_head(hidden_states)

    def compute_logprobs(
        self, hidden_states: Tensor, rows: Tensor, targets: Tensor, workers: WorkerPool
    ) -> Tensor:
        lm_head = self.weights.lm_head
        return compute_target_logprobs(self.ops, workers, hidden_states, lm_head, rows, targets)

    def open_forward_context(self) -> AbstractContextManager[Any]:
        return nullcontext()  # the decoder calls `ops` directly

    def pack_weights_in_place(self) -> Self:
        if not self.supports_weight_packing:
            return self
        layers = list(map(self.weights.get_layer, range(self.weights.num_layers)))
        # Weights may be tied, so each is freed only after its last use is packed.
        ref_counts = Counter[Tensor]([self.weights.embedding, self.weights.lm_head])
        for layer in layers:
            ref_counts.update(module.weight for module in _list_linear_modules(layer))
        for layer_index, layer in enumerate(layers):
            layers[layer_index] = pack_layer(layer, self.ops)
            projections = list_projections(layers[layer_index])
            ref_counts.update(item.weight for item in projections if isinstance(item, Linear))
            for module in _list_linear_modules(layer):
                ref_counts[module.weight] -= 1
                if not ref_counts[module.weight]:
                    module.weight.data = module.weight.new_empty(0)
            self.ops.release_workspace()
        return replace(self, weights=replace(self.weights, get_layer=layers.__getitem__))

    def copy_packed_weights(self, max_bytes: int) -> Self:
        if not self.supports_weight_packing:
            return self
        weights, ops = self.weights, self.ops
        modules = _list_linear_modules(weights.get_layer(0))
        layer_bytes = sum(module.weight.nbytes for module in modules)
        remaining_bytes = max_bytes - layer_bytes * weights.num_layers
        convert = pack_layer if remaining_bytes >= 0 else convert_layer
        layers = [convert(weights.get_layer(index), ops) for index in range(weights.num_layers)]
        lm_head_fits = weights.lm_head.nbytes <= remaining_bytes
        return replace(
            self,
            weights=replace(weights, get_layer=layers.__getitem__),
            packed_lm_head=ops.build_linear(weights.lm_head, None, packed=lm_head_fits),
        )


def convert_layer(layer: DecoderLayerWeights, ops: Operators) -> DecoderLayerWeights:
    """Return `layer` with each plain `nn.Linear` replaced by a `Linear` of `ops`."""
    if isinstance(layer.qkv_proj[0], Linear):  # already converted, as in each step of generation
        return layer
    return replace(
        layer,
        qkv_proj=tuple(map(ops.convert_projection, layer.qkv_proj)),
        o_proj=ops.convert_projection(layer.o_proj),
        gate_up_proj=tuple(map(ops.convert_projection, layer.gate_up_proj)),
        down_proj=ops.convert_projection(layer.down_proj),
    )


def pack_layer(layer: DecoderLayerWeights, ops: Operators) -> DecoderLayerWeights:
    """Like `convert_layer`, but copy weights to the fastest layout, merging those of one input."""
    pack = partial(ops.convert_projection, packed=True)
    gate_up_proj = layer.gate_up_proj
    return replace(
        layer,
        qkv_proj=ops.pack_projections(layer.qkv_proj),
        o_proj=pack(layer.o_proj),
        gate_up_proj=(
            ops.pack_projections(gate_up_proj)
            if ops.merges_gate_and_up
            else tuple(map(pack, gate_up_proj))
        ),
        down_proj=pack(layer.down_proj),
    )


def list_projections(layer: DecoderLayerWeights) -> list[Projection]:
    return [*layer.qkv_proj, layer.o_proj, *layer.gate_up_proj, layer.down_proj]


def _list_linear_modules(layer: DecoderLayerWeights) -> list[nn.Linear]:
    return list_plain_linears(list_projections(layer))
