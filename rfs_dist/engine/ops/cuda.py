"""The torch operators on a GPU, with asynchronous copies and CUDA graphs."""

import warnings
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rfs_dist.engine.model import ModelDimensions
from rfs_dist.engine.ops import EngineConfig, GraphCapture, Operators
from rfs_dist.requests import Indices

# Batches are padded to a multiple of this, or a smaller power of two, so that graphs are few.
GRAPH_ROW_MULTIPLE = 32


class CudaOperators(Operators):
    supports_async_copy = True
    config = EngineConfig(
        max_micro_batch_tokens=16384,
        max_micro_batch_logits=1 << 28,
        max_batch_group_tokens=1 << 17,
        max_num_batched_tokens=16384,
        max_num_seqs=512,
        max_static_batch_size=64,
        ridge_point_rows=192,  # an H100's matmuls have 260, and sampling adds to each row's cost
    )

    def copy_to_device(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def copy_to_host(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        host_tensor = tensor.to("cpu", non_blocking=True)
        copy_done = torch.Event(self.device)
        copy_done.record(torch.accelerator.current_stream(self.device))

        def wait_for_copy() -> NDArray[Any]:
            copy_done.synchronize()
            return host_tensor.numpy()

        return wait_for_copy

    def build_warmup_tasks(self, dimensions: ModelDimensions) -> list[Callable[[], object]]:
        def load_cublas() -> Tensor:
            size = dimensions.hidden_size
            # Filling the matrix gives this thread a CUDA context, without which cuBLAS warns.
            matrix = torch.zeros(size, size, dtype=self.dtype, device=self.device)
            return self.build_linear(matrix, matrix[0])(matrix)

        return [load_cublas]


class CudaGraphRunner:
    """Captures a decode step once for each padded batch size, and replays it on other rows.

    Python takes longer to launch the kernels of a decode step than a GPU takes to run them.
    """

    def __init__(self, capture: GraphCapture, ops: Operators, padding_row: int) -> None:
        """A step on `padding_row` must have no effect on any sequence."""
        self._capture, self._ops, self._padding_row = capture, ops, padding_row
        # For each batch size and arguments: the static input, and the function that replays.
        self._graphs: dict[Hashable, tuple[Tensor, Callable[[], Tensor]]] = {}

    def run(
        self, step: Callable[..., Tensor], arguments: tuple[Hashable, ...], rows: Indices
    ) -> Tensor | None:
        """Return `step(*arguments, rows)`, or None if it cannot be captured.

        `step` must be the same in each call.
        """
        padded_rows = np.full(_pad_batch_size(len(rows)), self._padding_row)
        if (key := (len(padded_rows), *arguments)) not in self._graphs:
            static_rows = self._ops.copy_to_device(padded_rows.copy())  # the warm-up runs on these
            if (replay := self._capture(partial(step, *arguments, static_rows))) is None:
                return None
            self._graphs[key] = static_rows, replay
        static_rows, replay = self._graphs[key]
        padded_rows[: len(rows)] = rows
        static_rows.copy_(self._ops.copy_to_device(padded_rows))
        return replay()[: len(rows)]


def _pad_batch_size(num_rows: int) -> int:
    multiple = min(GRAPH_ROW_MULTIPLE, 1 << (num_rows - 1).bit_length())
    return num_rows + -num_rows % multiple


def build_cuda_graph_capture(device: torch.device) -> GraphCapture:
    """Return a function that captures CUDA graphs on `device`.

    The graphs share a memory pool, so each output must be consumed before the next replay.
    """
    memory_pool, capture_stream = torch.cuda.graph_pool_handle(), _get_capture_stream(device)

    def capture(forward: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        graph, current_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
        capture_stream.wait_stream(current_stream)
        with torch.cuda.stream(capture_stream):
            # This is also the warm-up, since no kernel can be compiled or loaded during capture.
            # A module may synchronize only in its first call, to initialize itself.
            if is_capturable := not (
                _detect_synchronization(forward) and _detect_synchronization(forward)
            ):
                # Other threads, such as NCCL's watchdog, may use CUDA meanwhile.
                with torch.cuda.graph(
                    graph, memory_pool, capture_stream, capture_error_mode="thread_local"
                ):
                    output = forward()
        current_stream.wait_stream(capture_stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay if is_capturable else None

    return capture


def _detect_synchronization(function: Callable[[], object]) -> bool:
    """Call `function`, and return whether it waited for the GPU."""
    original_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(original_mode)
    return any("synchronizing CUDA operation" in str(item.message) for item in caught_warnings)


@cache  # cuBLAS keeps a workspace for each stream
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
