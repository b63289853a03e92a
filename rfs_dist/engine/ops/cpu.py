"""The operators on a CPU: chunks that fit the cache, worker threads, and oneDNN's matmuls."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rfs_dist.engine.attention.tree import CpuTreeAttention, TreeAttention, UpcastTreeAttention
from rfs_dist.engine.block_manager import ceil_div
from rfs_dist.engine.memory import trim_heap
from rfs_dist.engine.model import Projection, RMSNormParams
from rfs_dist.engine.ops import EngineConfig, Linear, Operators, TaskQueue, WorkerPool

MAX_WORKERS = 16  # more would contend for the GIL, so each gets several OpenMP threads instead
MAX_SMALL_TILE_PROMPT_LENGTH = 320  # tokens
MAX_UPCAST_ELEMENTS = 1 << 21  # of each operand of a matmul at a time
MIN_ROWS_FOR_UPCAST = 4

_open_contexts = threading.local()


class CpuOperators(Operators):
    tile_size = CpuTreeAttention.tile_size
    max_chunk_rows = 2048
    max_chunk_logits = 1 << 20
    config = EngineConfig(max_batch_group_tokens=1 << 14)

    def open_workers(self) -> AbstractContextManager[WorkerPool]:
        return _enter_reentrant_context("workers", start_cpu_workers)

    def use_optimized_kernels(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def release_workspace(self) -> None:
        trim_heap()

    def get_tile_size(self, prompt_length: int) -> int:
        # Small tiles mask fewer keys, but each tile gathers its ancestors again.
        is_long = prompt_length > MAX_SMALL_TILE_PROMPT_LENGTH
        return self.tile_size if is_long else self.tile_size // 2

    def build_tree_attention(self) -> TreeAttention:
        return CpuTreeAttention(self.copy_to_device)

    def rms_norm(self, x: Tensor, norm: RMSNormParams) -> Tensor:
        # torch has no fused CPU kernel, and its fallback makes twice as many passes as this.
        is_half = x.dtype != torch.float32
        upcast = x.float() if is_half else x
        l2_norm = torch.linalg.vector_norm(upcast, dim=-1, keepdim=True)
        # Each operator costs more than its arithmetic in a decode step, so they are kept few.
        variance = torch.addcmul(_get_scalar(norm.eps), l2_norm, l2_norm, value=1 / x.shape[-1])
        output = (upcast.mul_ if is_half else upcast.mul)(variance.rsqrt_())
        output.mul_(norm.scale.float() if is_half else norm.scale)
        return output.to(x.dtype) if is_half else output

    def reduce_logits(self, logits: Tensor) -> Tensor:
        # `logits` are shifted so that a target's is zero, so `exp` rarely overflows.
        exp_sums = logits.to(torch.float32, copy=True).exp_().sum(0, keepdim=True)
        return exp_sums.log_() if exp_sums.isfinite().all() else super().reduce_logits(logits)


class OneDnnOperators(CpuOperators):
    """Calls oneDNN directly, which fuses a matmul with the operation that follows it.

    In float32 it is also twice as fast as torch's default, MKL, on AMD processors. torch has no
    public API for these operators.
    """

    merges_gate_and_up = False  # the separate matmuls fuse the activation and the product

    def is_supported(self) -> bool:
        """Run the private operators once, since any release of torch may change them."""
        is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        if not is_x86 or self.dtype == torch.float16:
            return False
        x = torch.ones(16, 16, dtype=self.dtype, device=self.device)
        try:
            linear = self.build_linear(x, None, packed=True)
            output = self.add_projection(x, linear, self.swiglu(x, (linear, linear)))
        except AttributeError, RuntimeError, TypeError:
            return False
        return bool(torch.allclose(output.float(), x.float() * 16**3, rtol=0.01))

    def use_optimized_kernels(self) -> AbstractContextManager[Any]:
        return _enter_reentrant_context(
            "matmul", partial(_MatmulOverrideMode, self.dtype, _onednn_matmul)
        )

    def build_linear(self, weight: Tensor, bias: Tensor | None, packed: bool = False) -> Linear:
        if packed:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, self.max_chunk_rows)
        return Linear(weight, bias, _onednn_matmul)

    def add_projection(self, residual: Tensor, projection: Projection, x: Tensor) -> Tensor:
        if not isinstance(projection, Linear):
            return super().add_projection(residual, projection, x)
        fused = torch.ops.mkldnn._linear_pointwise.binary
        return cast(Tensor, fused(x, residual, projection.weight, projection.bias, "add"))

    def swiglu(self, x: Tensor, gate_up_proj: Sequence[Projection]) -> Tensor:
        gate, up = gate_up_proj
        if not (isinstance(gate, Linear) and isinstance(up, Linear)):
            return super().swiglu(x, gate_up_proj)
        fused = torch.ops.mkldnn._linear_pointwise
        gated = fused.default(x, gate.weight, gate.bias, "swish", [], "")
        return cast(Tensor, fused.binary(x, gated, up.weight, up.bias, "mul"))


class UpcastOperators(CpuOperators):
    """Stores values in a half-precision dtype that the CPU lacks, and multiplies in float32.

    torch's matmuls are six times slower on such a CPU, and round the same way.
    """

    max_chunk_rows = 512  # equally fast, and leaves memory for the float32 copies

    def use_optimized_kernels(self) -> AbstractContextManager[Any]:
        return _enter_reentrant_context(
            "matmul", partial(_MatmulOverrideMode, self.dtype, _upcast_matmul)
        )

    def build_tree_attention(self) -> TreeAttention:
        return UpcastTreeAttention(self.copy_to_device)

    def build_linear(self, weight: Tensor, bias: Tensor | None, packed: bool = False) -> Linear:
        return Linear(weight, bias, _upcast_matmul)

    def add_projection(self, residual: Tensor, projection: Projection, x: Tensor) -> Tensor:
        return residual.add_(projection(x))


@cache
def _get_scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _onednn_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], ""))


def _upcast_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    inputs = x.reshape(-1, x.shape[-1])
    if min(len(inputs), len(weight)) < MIN_ROWS_FOR_UPCAST:
        return nn.functional.linear(x, weight, bias)
    output, step = x.new_empty(len(inputs), len(weight)), MAX_UPCAST_ELEMENTS // x.shape[-1]
    # One buffer for all chunks, because glibc often cannot reuse a freed aligned allocation.
    weight_buffer = x.new_empty(weight[:step].shape, dtype=torch.float32)
    for row_start in range(0, len(inputs), step):
        rows = slice(row_start, row_start + step)
        input_chunk = inputs[rows].float()
        for column_start in range(0, len(weight), step):
            columns = slice(column_start, column_start + step)
            bias_chunk = None if bias is None else bias[columns].float()
            weight_chunk = weight_buffer[: len(weight[columns])].copy_(weight[columns])
            output[rows, columns] = _onednn_matmul(input_chunk, weight_chunk, bias_chunk)
    return output.view(*x.shape[:-1], -1)


class _MatmulOverrideMode(TorchFunctionMode):
    """Redirects the linear layers of a model's modules to `matmul`."""

    def __init__(self, dtype: torch.dtype, matmul: Callable[..., Tensor]) -> None:
        super().__init__()
        self._dtype, self._matmul = dtype, matmul

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not kwargs and func is nn.functional.linear and self._supports_weight(args[1]):
            return self._matmul(*args)
        # GPT-2 stores its weights transposed, and calls addmm(bias, x, weight).
        is_addmm = not kwargs and func is torch.addmm
        if is_addmm and args[0].ndim == 1 and self._supports_weight(args[2]):
            return self._matmul(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))

    def _supports_weight(self, weight: Tensor) -> bool:
        is_plain = type(weight) in (Tensor, nn.Parameter)
        return is_plain and weight.ndim == 2 and weight.dtype in (self._dtype, torch.float32)


@contextmanager
def start_cpu_workers() -> Iterator[WorkerPool]:
    """Divide torch's threads among workers, which each process whole chunks of rows.

    OpenMP has a barrier after every operator. Most of ours are too small for that, and one thread
    that the OS has descheduled delays all the others at each barrier.
    """
    num_threads = torch.get_num_threads()
    threads_per_worker = ceil_div(num_threads, MAX_WORKERS)
    if (num_workers := num_threads // threads_per_worker) == 1:
        yield WorkerPool()
        return
    task_queue, start_signals = TaskQueue(), SimpleQueue[None]()

    def run_worker() -> None:
        torch.set_grad_enabled(False)
        torch.get_num_threads()  # a thread's first call initializes it, undoing the next line
        torch.set_num_threads(threads_per_worker)
        start_signals.put(None)
        while task := task_queue.get():
            task()
            del task  # frees its tensors

    threads: list[threading.Thread] = []
    try:
        for _ in range(num_workers):
            (thread := threading.Thread(target=run_worker, daemon=True)).start()
            threads.append(thread)
            start_signals.get()
        torch.set_num_threads(num_threads)  # this is also the default of new threads
        yield WorkerPool(num_workers, task_queue)
    finally:
        torch.set_num_threads(num_threads)
        for _ in range(num_workers):
            task_queue.put(None)
        for thread in threads:
            thread.join()


@contextmanager
def _enter_reentrant_context[T](
    name: str, build: Callable[[], AbstractContextManager[T]]
) -> Iterator[T]:
    """Enter `build()`, unless this thread is in a context called `name`; then yield its value.

    The batches of an offloaded group interleave, so they could not exit nested contexts in order.
    """
    values: dict[str, Any] = vars(_open_contexts)
    if name in values:
        yield values[name]
        return
    with build() as values[name]:
        try:
            yield values[name]
        finally:
            del values[name]
