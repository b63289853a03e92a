"""The operators of the decoder in plain torch, for any device. Subclasses override the slow ones.

A set of operators also has the batch limits and the execution contexts of its device.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from queue import SimpleQueue
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from rfs_dist.engine.attention.paged import EmbeddingBagPagedAttention, PagedAttention
from rfs_dist.engine.attention.tree import SDPA_BACKENDS, SdpaTreeAttention, TreeAttention
from rfs_dist.engine.block_manager import ceil_div
from rfs_dist.engine.kv_cache import LayerSlots
from rfs_dist.engine.model import (
    ModelDimensions,
    Projection,
    RMSNormParams,
    is_plain_linear,
    list_plain_linears,
)

INITIAL_TOP_P_CANDIDATES = 256

# Captures a function that never synchronizes, and returns a function that replays it on the
# current contents of its tensors. For any other function it returns None.
GraphCapture = Callable[[Callable[[], Tensor]], Callable[[], Tensor] | None]
# Not a ThreadPoolExecutor: Ctrl-C can leave one of its locks held, which deadlocks its threads.
TaskQueue = SimpleQueue[Callable[[], None] | None]


@dataclass(frozen=True)
class Linear:
    """A projection that is only a matmul and a bias."""

    weight: Tensor
    bias: Tensor | None
    matmul: Callable[[Tensor, Tensor, Tensor | None], Tensor] = functional.linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.matmul(x, self.weight, self.bias)


class Qkv(NamedTuple):
    """Each is (rows, heads, head_dim). They may be views of one matrix."""

    queries: Tensor
    keys: Tensor
    values: Tensor


class Rope(NamedTuple):
    """The RoPE tables of each row, in the layout of the operators that built them."""

    cos: Tensor
    sin: Tensor

    def select_rows(self, rows: slice) -> Rope:
        return Rope(self.cos[rows], self.sin[rows])


@dataclass(frozen=True)
class WorkerPool:
    """Maps a function over chunks of rows, in the threads that read `task_queue`."""

    worker_count: int = 1
    task_queue: TaskQueue | None = None  # if None, the calling thread runs the tasks in order

    def map[R](self, function: Callable[..., R], *iterables: Iterable[object]) -> list[R]:
        if self.task_queue is None:
            return list(map(function, *iterables, strict=True))
        results: list[Any] = list(zip(*iterables, strict=True))  # each holds its arguments at first
        errors: SimpleQueue[BaseException | None] = SimpleQueue()

        def run_task(index: int) -> None:
            try:
                results[index] = function(*results[index])
                errors.put(None)
            except BaseException as error:
                errors.put(error)

        for index in range(len(results)):
            self.task_queue.put(partial(run_task, index))
        for error in filter(None, [errors.get() for _ in results]):
            raise error
        return results

    def split_rows(self, num_rows: int, tile_size: int, max_chunk_rows: int) -> list[slice]:
        """Return nearly equal chunks of whole tiles, the same number for each worker."""
        num_tiles = ceil_div(num_rows, tile_size)
        num_chunks = min(
            num_tiles, self.worker_count * ceil_div(num_rows, self.worker_count * max_chunk_rows)
        )
        bounds = [tile_size * (num_tiles * index // num_chunks) for index in range(num_chunks + 1)]
        return [slice(start, end) for start, end in pairwise(bounds)]


def concatenate_chunks(chunks: list[Tensor]) -> Tensor:
    return torch.cat(chunks) if len(chunks) > 1 else chunks[0]


@dataclass(frozen=True)
class EngineConfig:
    """The engine's batching limits on one type of device."""

    # For a model's unmodified forward pass.
    max_micro_batch_tokens: int = 1024
    max_micro_batch_logits: int = 1 << 25
    # With offloading: enough to hide a read from disk. A group is saved only when it finishes.
    max_batch_group_tokens: int = 1 << 15
    # For generation.
    max_num_batched_tokens: int = 4096
    max_num_seqs: int = 128
    max_static_batch_size: int = 16
    # The rows at which a matmul's arithmetic takes as long as reading its weight.
    ridge_point_rows: int = 12


@dataclass(frozen=True)
class Operators:
    device: torch.device
    dtype: torch.dtype

    kernel_library: ClassVar[str] = "torch"
    tile_size: ClassVar[int] = SdpaTreeAttention.tile_size
    # Whether a batch can be launched before the result of the previous one has been read.
    supports_async_copy: ClassVar[bool] = False
    merges_gate_and_up: ClassVar[bool] = True

    # The working set of these operators.
    max_chunk_rows: ClassVar[int] = 1 << 30
    max_chunk_logits: ClassVar[int] = 1 << 26
    config: ClassVar[EngineConfig] = EngineConfig()

    def copy_to_device(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def copy_to_host(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Return a function that waits for `tensor` and returns it as an array."""

        def wait_for_copy() -> NDArray[Any]:
            return tensor.cpu().numpy()

        return wait_for_copy

    def use_optimized_kernels(self) -> AbstractContextManager[Any]:
        """Return the context in which a model's `nn.Module` code uses the fastest kernels."""
        return sdpa_kernel(SDPA_BACKENDS)

    def open_workers(self) -> AbstractContextManager[WorkerPool]:
        return nullcontext(WorkerPool())

    def release_workspace(self) -> None:
        """Return freed memory to the OS, if the allocator would not reuse it."""

    def build_warmup_tasks(self, dimensions: ModelDimensions) -> list[Callable[[], object]]:
        """Return first calls that are slow, which threads can make while the weights load."""
        return []

    def build_graph_capture(self) -> GraphCapture | None:
        """Return the function that captures decode steps, if they can be captured."""
        return None

    def get_tile_size(self, prompt_length: int) -> int:
        return self.tile_size

    def build_tree_attention(self) -> TreeAttention:
        return SdpaTreeAttention(self.copy_to_device)

    def build_paged_attention(self) -> PagedAttention:
        return EmbeddingBagPagedAttention(self.copy_to_device)

    def build_linear(self, weight: Tensor, bias: Tensor | None, packed: bool = False) -> Linear:
        """With `packed`, `weight` may be copied to a layout that is faster over many rows."""
        return Linear(weight, bias)

    def convert_projection(self, projection: Projection, packed: bool = False) -> Projection:
        """Return a `Linear` if `projection` is a plain `nn.Linear`, and otherwise `projection`."""
        if isinstance(projection, nn.Linear) and is_plain_linear(projection):
            return self.build_linear(projection.weight, projection.bias, packed)
        return projection

    def pack_projections(self, projections: tuple[Projection, ...]) -> tuple[Projection, ...]:
        """Return one packed `Linear` for `projections` of one input, or else pack each."""
        modules = list_plain_linears(projections)
        biases: list[Tensor] = [module.bias for module in modules if module.bias is not None]
        if not len(projections) == len(modules) > 1 or 0 < len(biases) < len(modules):
            return tuple(self.convert_projection(item, packed=True) for item in projections)
        weight = torch.cat([module.weight for module in modules])
        return (self.build_linear(weight, torch.cat(biases) if biases else None, packed=True),)

    def build_rope(self, cos: Tensor, sin: Tensor) -> Rope:
        """Convert `cos` and `sin`, each float32 (rows, head_dim / 2), for `norm_and_rotate`."""
        cos, sin = cos.to(self.dtype)[:, None], sin.to(self.dtype)[:, None]
        return Rope(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def add_projection(self, residual: Tensor, projection: Projection, x: Tensor) -> Tensor:
        """Return `residual + projection(x)`. `residual` may be overwritten."""
        if isinstance(projection, Linear) and projection.bias is None:
            return residual.addmm_(x, projection.weight.T)
        return residual.add_(projection(x))

    def add_and_norm(
        self, residual: Tensor, projection: Projection, x: Tensor, norm: RMSNormParams
    ) -> tuple[Tensor, Tensor]:
        """Return `residual + projection(x)` and its RMSNorm."""
        residual = self.add_projection(residual, projection, x)
        return residual, self.rms_norm(residual, norm)

    def swiglu(self, x: Tensor, gate_up_proj: Sequence[Projection]) -> Tensor:
        """Return `silu(gate) * up` for the outputs of `gate_up_proj`."""
        gate, up = project_gate_and_up(x, gate_up_proj)
        return functional.silu(gate).mul_(up)

    def rms_norm(self, x: Tensor, norm: RMSNormParams) -> Tensor:
        scale, eps = norm
        if scale.dtype == x.dtype:
            return functional.rms_norm(x, scale.shape, scale, eps)
        return functional.rms_norm(x, scale.shape, None, eps).mul_(scale)  # `scale` is not rounded

    def norm_and_rotate(
        self,
        qkv: Qkv,
        norms: Sequence[RMSNormParams | None],
        rope: Rope | None,
        slots: LayerSlots | None = None,
    ) -> Qkv:
        """Apply one of `norms` and then split-half `rope` to the queries and to the keys.

        `qkv` may be overwritten. With `slots`, the keys and values are stored there, and only the
        returned queries are valid.
        """

        def transform(x: Tensor, norm: RMSNormParams | None) -> Tensor:
            x = self.rms_norm(x, norm) if norm else x
            if rope is None:
                return x
            return x.roll(x.shape[-1] // 2, dims=-1).mul_(rope.sin).addcmul_(x, rope.cos)

        qkv = Qkv(transform(qkv.queries, norms[0]), transform(qkv.keys, norms[1]), qkv.values)
        if slots:
            slots.store(qkv.keys, qkv.values)
        return qkv

    def compute_logsumexp(
        self, hidden_states: Tensor, lm_head: Tensor, shift: Tensor, workers: WorkerPool
    ) -> Tensor:
        """Return for each of `hidden_states` the float32 logsumexp of its logits plus `shift`."""
        chunk_size = max(256, self.max_chunk_logits // len(hidden_states) // 256 * 256)
        # `lm_head` is the left operand, so that only the few hidden states are packed, once.
        compute_transposed_logits = self.build_linear(hidden_states, shift, packed=True)

        def reduce_chunk(lm_head_chunk: Tensor) -> Tensor:
            return self.reduce_logits(compute_transposed_logits(lm_head_chunk))

        partial_sums = workers.map(reduce_chunk, torch.split(lm_head, chunk_size))
        return _logsumexp_in_place(torch.cat(partial_sums))

    def reduce_logits(self, logits: Tensor) -> Tensor:
        """Reduce `logits`, (tokens, states), to a few float32 rows with the same logsumexp."""
        return _logsumexp_in_place(logits.float())[None]

    def compute_top_p_cutoff(self, probs: Tensor, top_p: float) -> Tensor:
        """Return the lowest of each row's `probs` that top-p keeps, as a column."""
        num_candidates, vocab_size = INITIAL_TOP_P_CANDIDATES, probs.shape[1]
        while True:
            top_probs = probs.topk(min(num_candidates, vocab_size)).values
            if num_candidates >= vocab_size or (top_probs[:, :-1].sum(1) >= top_p).all():
                return find_cumulative_cutoff(top_probs, top_p)
            num_candidates *= 16


def project_gate_and_up(x: Tensor, gate_up_proj: Sequence[Projection]) -> Sequence[Tensor]:
    outputs = [projection(x) for projection in gate_up_proj]
    return outputs if len(outputs) > 1 else outputs[0].chunk(2, 1)


def find_cumulative_cutoff(sorted_probs: Tensor, mass: Tensor | float) -> Tensor:
    """Return the probability at which each descending row of `sorted_probs` reaches `mass`."""
    is_excluded = sorted_probs.cumsum(1) - sorted_probs >= mass
    return sorted_probs.masked_fill(is_excluded, torch.inf).amin(1, keepdim=True)


def _logsumexp_in_place(logits: Tensor) -> Tensor:
    """Reduce the first dimension of `logits`, without the copy that `torch.logsumexp` makes."""
    maxima = logits.amax(0)
    return logits.sub_(maxima).exp_().sum(0).log_().add_(maxima)
