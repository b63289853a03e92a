"""The operators and attention backends that launch Triton kernels. Matmuls stay in torch.

Launch parameters are fixed, because autotuning would take longer than most jobs.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from rfs_dist.engine.attention import AttentionTiles, build_attention_tiles
from rfs_dist.engine.attention.paged import PagedAttention, PagedAttentionMetadata
from rfs_dist.engine.attention.tree import TreeAttention, TreeAttentionMetadata
from rfs_dist.engine.block_manager import BLOCK_SIZE
from rfs_dist.engine.kv_cache import CacheReads, CacheWrites, LayerSlots
from rfs_dist.engine.model import AttentionParams, ModelDimensions, Projection, RMSNormParams
from rfs_dist.engine.ops import (
    GraphCapture,
    Linear,
    Operators,
    Qkv,
    Rope,
    project_gate_and_up,
    triton_kernels,
)
from rfs_dist.engine.ops.cuda import CudaOperators, build_cuda_graph_capture
from rfs_dist.engine.prefix_tree import build_prefix_tree
from rfs_dist.requests import LogprobRequest

ELEMENTS_PER_PROGRAM = 2048  # in memory-bound kernels
VOCAB_SPLIT_SIZE, STATES_PER_PROGRAM = 1024, 64  # in the logsumexp kernel
HEADS_PER_PROGRAM = 8  # in the kernel that merges attention splits
MAX_SMALL_HEAD_DIM = 128  # a larger head needs more registers, and fewer keys in each iteration
SWIGLU_COLUMNS = 512  # of one program
MAX_REGISTERS = 255  # without a stated limit, ptxas spills a few registers for occupancy
MIN_DOT_SIZE = 16  # of each dimension in `tl.dot`


class LaunchConfig(NamedTuple):
    keys_per_iteration: int
    num_warps: int
    num_stages: int
    max_heads: int = 1  # of one group, in one program


class TritonTreeAttention(TreeAttention):
    """Reads keys and values in place, with no gather and no mask in memory."""

    tile_size = 64
    launch_config = LaunchConfig(64, num_warps=4, num_stages=2)
    large_head_config = LaunchConfig(32, num_warps=8, num_stages=2)

    def prepare_metadata(
        self,
        tiles: AttentionTiles,
        cache_reads: CacheReads | None = None,
        cache_writes: CacheWrites | None = None,
    ) -> TreeAttentionMetadata:
        metadata = super().prepare_metadata(tiles, cache_reads, cache_writes)
        arrays = tiles.key_offsets, tiles.key_table, tiles.positions
        metadata.device_tiles = tuple(map(self.copy_to_device, arrays))
        return metadata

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
        [queries], (keys, values) = _align_rows(queries), _align_rows(keys, values)
        config = self.launch_config if head_dim <= MAX_SMALL_HEAD_DIM else self.large_head_config
        heads_per_program = math.gcd(config.max_heads, num_heads // num_kv_heads)
        triton_kernels.tree_attention[
            (num_rows // metadata.tile_size * num_heads // heads_per_program,)
        ](
            queries,
            keys,
            values,
            *metadata.device_tiles,
            start_row,
            metadata.tiles.key_table.shape[1],
            queries.stride(0),
            keys.stride(0),
            *params,
            NUM_HEADS=num_heads,
            NUM_KV_HEADS=num_kv_heads,
            HEAD_DIM=head_dim,
            PADDED_HEAD_DIM=_pad_dot_size(head_dim),
            TILE_SIZE=metadata.tile_size,
            BLOCK_H=heads_per_program,
            maxnreg=MAX_REGISTERS,
            BLOCK_N=config.keys_per_iteration,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )
        return queries.flatten(1)


class TritonPagedAttention(PagedAttention):
    """Splits the keys among programs, so that one long sequence still fills a GPU."""

    shares_kv_reads = True
    split_size = 1024  # tokens; it is fixed, so that results do not depend on the batch
    launch_config = LaunchConfig(BLOCK_SIZE, num_warps=4, num_stages=2)
    large_head_config = LaunchConfig(BLOCK_SIZE, num_warps=8, num_stages=2)

    def forward(
        self,
        metadata: PagedAttentionMetadata,
        layer_index: int,
        queries: Tensor,
        start_row: int,
        params: AttentionParams,
    ) -> Tensor:
        keys, values = metadata.kv_cache.keys[layer_index], metadata.kv_cache.values[layer_index]
        [queries], block_tables, positions = (
            _align_rows(queries),
            metadata.block_tables,
            metadata.positions,
        )
        (num_rows, num_heads, head_dim), num_kv_heads = queries.shape, keys.shape[2]
        (num_seqs, num_queries), max_blocks = positions.shape, block_tables.shape[1]
        config = self.launch_config if head_dim <= MAX_SMALL_HEAD_DIM else self.large_head_config
        num_splits = triton.cdiv(max_blocks * BLOCK_SIZE, self.split_size)
        num_tiles = triton.cdiv(num_queries * num_heads // num_kv_heads, MIN_DOT_SIZE)
        partials = [
            queries.new_empty(num_rows, num_heads, num_splits, size, dtype=torch.float32)
            for size in (head_dim, 2)
        ]
        sizes = {
            "HEAD_DIM": head_dim,
            "PADDED_HEAD_DIM": _pad_dot_size(head_dim),
            "SPLIT_SIZE": self.split_size,
        }
        triton_kernels.paged_attention[(num_tiles * num_kv_heads, num_splits, num_seqs)](
            queries,
            keys,
            values,
            block_tables,
            positions,
            *partials,
            num_queries,
            max_blocks,
            queries.stride(0),
            params.scale,
            params.sliding_window,
            params.soft_cap,
            GROUP_SIZE=num_heads // num_kv_heads,
            NUM_KV_HEADS=num_kv_heads,
            KV_BLOCK_SIZE=BLOCK_SIZE,
            BLOCK_M=MIN_DOT_SIZE,
            BLOCK_N=config.keys_per_iteration,
            maxnreg=MAX_REGISTERS,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **sizes,
        )
        triton_kernels.merge_attention_splits[
            (num_rows, triton.cdiv(num_heads, HEADS_PER_PROGRAM))
        ](
            queries,
            *partials,
            positions,
            num_splits,
            queries.stride(0),
            params.sinks,
            NUM_HEADS=num_heads,
            BLOCK_M=HEADS_PER_PROGRAM,
            **sizes,
        )
        return queries.flatten(1)


class TritonOperators(Operators):
    """The operators for any device that Triton supports, including a CPU under its interpreter."""

    kernel_library = "triton"
    tile_size = TritonTreeAttention.tile_size
    max_chunk_logits = 1 << 27

    def build_tree_attention(self) -> TreeAttention:
        return TritonTreeAttention(self.copy_to_device)

    def build_paged_attention(self) -> PagedAttention:
        return TritonPagedAttention(self.copy_to_device)

    def build_rope(self, cos: Tensor, sin: Tensor) -> Rope:
        return Rope(cos.float().contiguous(), sin.float().contiguous())

    def rms_norm(self, x: Tensor, norm: RMSNormParams) -> Tensor:
        return _launch_add_and_norm(x.contiguous(), None, norm)

    def add_and_norm(
        self, residual: Tensor, projection: Projection, x: Tensor, norm: RMSNormParams
    ) -> tuple[Tensor, Tensor]:
        if isinstance(projection, Linear) and projection.bias is None:  # `addmm_` fuses the add
            return super().add_and_norm(residual, projection, x, norm)
        residual, update = residual.contiguous(), projection(x).to(residual.dtype).contiguous()
        return residual, _launch_add_and_norm(residual, update, norm)

    def norm_and_rotate(
        self,
        qkv: Qkv,
        norms: Sequence[RMSNormParams | None],
        rope: Rope | None,
        slots: LayerSlots | None = None,
    ) -> Qkv:
        qkv = Qkv(*_align_rows(qkv.queries), *_align_rows(qkv.keys, qkv.values))
        (num_rows, num_heads, head_dim), num_kv_heads = qkv.queries.shape, qkv.keys.shape[1]
        padded_half_dim = triton.next_power_of_2(head_dim // 2)
        vectors_per_program = ELEMENTS_PER_PROGRAM // (2 * padded_half_dim)
        num_programs = sum(
            triton.cdiv(num_rows * count, vectors_per_program)
            for count in (num_heads, num_kv_heads)
        )
        triton_kernels.norm_and_rotate[(num_programs,)](
            *qkv,
            *(norms[0] or (None, 0.0)),
            *(norms[1] or (None, 0.0)),
            *(rope or (None, None)),
            *(slots or (None,) * 4),
            num_rows,
            qkv.queries.stride(0),
            qkv.keys.stride(0),
            NUM_HEADS=num_heads,
            NUM_KV_HEADS=num_kv_heads,
            HALF_DIM=head_dim // 2,
            PADDED_HALF_DIM=padded_half_dim,
            KV_BLOCK_SIZE=BLOCK_SIZE,
            BLOCK_M=vectors_per_program,
        )
        return qkv

    def swiglu(self, x: Tensor, gate_up_proj: Sequence[Projection]) -> Tensor:
        gate, up = _align_rows(*project_gate_and_up(x, gate_up_proj))
        (num_rows, size), rows_per_program = gate.shape, ELEMENTS_PER_PROGRAM // SWIGLU_COLUMNS
        num_programs = triton.cdiv(num_rows, rows_per_program) * triton.cdiv(size, SWIGLU_COLUMNS)
        triton_kernels.swiglu[(num_programs,)](
            gate, up, num_rows, size, gate.stride(0), rows_per_program, SWIGLU_COLUMNS
        )
        return gate

    def reduce_logits(self, logits: Tensor) -> Tensor:
        vocab_size, num_states = logits.shape
        num_splits = triton.cdiv(vocab_size, VOCAB_SPLIT_SIZE)
        output = logits.new_empty(num_splits, num_states, dtype=torch.float32)
        triton_kernels.logsumexp[(triton.cdiv(num_states, STATES_PER_PROGRAM), num_splits)](
            logits.contiguous(),
            output,
            vocab_size,
            num_states,
            SPLIT_SIZE=VOCAB_SPLIT_SIZE,
            BLOCK_M=128,
            BLOCK_N=STATES_PER_PROGRAM,
        )
        return output

    def compute_top_p_cutoff(self, probs: Tensor, top_p: float) -> Tensor:
        output = probs.new_empty(len(probs), 1)
        triton_kernels.top_p_cutoff[(len(probs),)](
            probs.contiguous(), output, top_p, probs.shape[1], BLOCK_N=2048, num_warps=16
        )
        return output

    def build_warmup_tasks(self, dimensions: ModelDimensions) -> list[Callable[[], object]]:
        def build_zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=self.dtype, device=self.device)

        rows, hidden_size, head_dim = self.tile_size, dimensions.hidden_size, dimensions.head_dim
        tree = build_prefix_tree([LogprobRequest(np.zeros(rows + 1, np.int32), 1)])
        tiles = build_attention_tiles(tree, rows)
        queries = build_zeros(rows, dimensions.num_heads, head_dim)
        keys = build_zeros(rows, dimensions.num_kv_heads, head_dim)
        qk_norm = RMSNormParams(build_zeros(head_dim), 1.0) if dimensions.has_qk_norm else None
        rope = self.build_rope(build_zeros(rows, head_dim // 2), build_zeros(rows, head_dim // 2))

        def compile_attention() -> None:
            attention = self.build_tree_attention()
            metadata = attention.prepare_metadata(tiles)
            attention.compute_attention(metadata, queries, keys, keys, 0, AttentionParams(1.0))

        def compile_rms_norm() -> None:
            self.rms_norm(
                build_zeros(rows, hidden_size), RMSNormParams(build_zeros(hidden_size), 1.0)
            )

        return [
            compile_attention,
            compile_rms_norm,
            lambda: self.norm_and_rotate(Qkv(queries, keys, keys), (qk_norm, qk_norm), rope),
            lambda: self.swiglu(build_zeros(rows, rows), (torch.clone, torch.clone)),
            lambda: self.reduce_logits(build_zeros(rows, rows)),
            *super().build_warmup_tasks(dimensions),
        ]


class TritonCudaOperators(TritonOperators, CudaOperators):
    def build_graph_capture(self) -> GraphCapture:
        return build_cuda_graph_capture(self.device)


def _launch_add_and_norm(x: Tensor, update: Tensor | None, norm: RMSNormParams) -> Tensor:
    output, (num_rows, hidden_size) = torch.empty_like(x), x.shape
    padded_size = triton.next_power_of_2(hidden_size)
    rows_per_program = max(1, ELEMENTS_PER_PROGRAM // padded_size)
    triton_kernels.add_and_norm[(triton.cdiv(num_rows, rows_per_program),)](
        x,
        update,
        output,
        *norm,
        num_rows,
        HIDDEN_SIZE=hidden_size,
        PADDED_HIDDEN_SIZE=padded_size,
        BLOCK_M=rows_per_program,
    )
    return output


def _pad_dot_size(size: int) -> int:
    return max(MIN_DOT_SIZE, int(triton.next_power_of_2(size)))


def _align_rows(*tensors: Tensor) -> Sequence[Tensor]:
    """Return `tensors`, copied unless their rows are contiguous and have one stride."""
    strides = tensors[0].stride()
    is_dense = strides[-1] == 1 and (len(strides) == 2 or strides[1] == tensors[0].shape[2])
    if is_dense and tensors[-1].stride() == strides:
        return tensors
    return [tensor.contiguous() for tensor in tensors]
