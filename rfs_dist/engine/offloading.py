"""Layer offloading, for a model whose weights do not fit in the memory of the device.

Scoring never returns to a layer, so a group of batches passes through the layers together, and
each layer is fetched once for the group. Every batch runs its usual code in a greenlet, which is
suspended when it needs the next layer:

    fetch     layer 0    layer 1    layer 2    ...
    compute              a0 b0 c0   a1 b1 c1   a2 b2 c2
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from rfs_dist.engine.memory import trim_heap


class TensorLocation(NamedTuple):
    """The location of a parameter or a buffer in a module."""

    tensor_dict: dict[str, Any]  # the module's `_parameters` or `_buffers`
    name: str


TensorAssignments = list[tuple[TensorLocation, Tensor]]


def assign_tensors(assignments: TensorAssignments) -> TensorAssignments:
    """Apply `assignments`, and return the assignments that undo them."""
    previous = [(location, location.tensor_dict[location.name]) for location, _ in assignments]
    for (table, name), tensor in assignments:
        table[name] = tensor
    return previous


class LayerOffloader:
    """Keeps one of `layers` on `device`, and prefetches the next while that one runs.

    `fetch_layer` returns the device tensors for a layer index. `max_group_tokens` is the number of
    tokens whose hidden states fit in the remaining memory.
    """

    def __init__(
        self,
        layers: nn.ModuleList,
        fetch_layer: Callable[[int], TensorAssignments],
        device: torch.device,
        max_group_tokens: int,
    ) -> None:
        self.max_group_tokens = max_group_tokens
        self.fetched_bytes = 0
        self._fetch_layer, self._device, self._num_layers = fetch_layer, device, len(layers)
        self._loaded_index: int | None = None
        self._host_tensors: TensorAssignments = []  # restored when the layer is unloaded
        self._prefetch: tuple[int, Future[TensorAssignments]] | None = None
        self._executor = ThreadPoolExecutor(1)
        self._group_greenlet: greenlet | None = None  # the one that is in `run_batch_group`
        for layer_index, layer in enumerate(layers):
            hook = partial(self._run_forward_pre_hook, layer_index)
            layer.register_forward_pre_hook(hook, prepend=True)

    def load_layer(self, layer_index: int) -> None:
        """Return once the layer at `layer_index` is on the device."""
        if self._group_greenlet is not None:
            self._group_greenlet.switch(layer_index)
        elif layer_index != self._loaded_index:
            self._swap_in(layer_index)

    def run_batch_group[T](self, forward_passes: Sequence[Callable[[], T]]) -> list[T]:
        """Run `forward_passes` layer by layer in lockstep, and return their results."""
        results: dict[int, T] = {}
        awaited_layers: dict[greenlet, int] = {}
        layer_index = -1

        def run_pass(index: int) -> None:
            results[index] = forward_passes[index]()

        def resume(task: greenlet) -> None:
            awaited_layers.pop(task, None)
            if (requested_index := task.switch()) is not None:
                awaited_layers[task] = requested_index

        def count_layers_until(requested_index: int) -> int:
            # A batch that is split, or needs several passes, wraps around to the first layer.
            return (requested_index - layer_index - 1) % self._num_layers

        self._group_greenlet = getcurrent()
        try:
            for index in range(len(forward_passes)):
                resume(greenlet(partial(run_pass, index)))
            while awaited_layers:
                layer_index = min(awaited_layers.values(), key=count_layers_until)
                if layer_index != self._loaded_index:
                    self._swap_in(layer_index)
                ready = [task for task, index in awaited_layers.items() if index == layer_index]
                for task in ready:
                    resume(task)
        finally:
            self._group_greenlet = None
            for task in awaited_layers:
                task.throw()
        return [results[index] for index in range(len(forward_passes))]

    def close(self) -> None:
        self._executor.shutdown()
        self._prefetch = None
        self._unload_layer()

    def _run_forward_pre_hook(self, layer_index: int, *_: object) -> None:
        self.load_layer(layer_index)

    def _swap_in(self, layer_index: int) -> None:
        self._unload_layer()
        (prefetched_index, future), self._prefetch = self._prefetch or (None, None), None
        if future is None or prefetched_index != layer_index:
            future = self._executor.submit(self._fetch_on_copy_stream, layer_index)
        self._install_layer(layer_index, future.result())
        next_index = (layer_index + 1) % self._num_layers
        self._prefetch = next_index, self._executor.submit(self._fetch_on_copy_stream, next_index)

    def _fetch_on_copy_stream(self, layer_index: int) -> TensorAssignments:
        with _use_copy_stream(self._device):
            return self._fetch_layer(layer_index)

    def _install_layer(self, layer_index: int, tensors: TensorAssignments) -> None:
        self._loaded_index, self._host_tensors = layer_index, assign_tensors(tensors)
        self.fetched_bytes += sum(tensor.nbytes for _, tensor in tensors)

    def _unload_layer(self) -> None:
        if self._device.type == "cuda":  # the copy stream is about to reuse the layer's memory
            torch.cuda.current_stream(self._device).synchronize()
        assign_tensors(self._host_tensors)
        self._loaded_index, self._host_tensors = None, []
        if self._device.type == "cpu":
            trim_heap()


class CollectiveLayerOffloader(LayerOffloader):
    """An offloader for sharded weights, where each fetch is a collective.

    Every rank fetches all layers in order, in as many rounds as any rank needs.
    """

    all_reduce_any: Callable[[bool], bool] = staticmethod(bool)

    def serve_other_ranks(self) -> None:
        """Join the other ranks' fetches until they finish, after this rank finished or failed."""
        self._finish_round()
        while self.all_reduce_any(False):
            self._fetch_through_layer(self._num_layers - 1)
            self._unload_layer()

    def _swap_in(self, layer_index: int) -> None:
        if self._loaded_index is None or layer_index < self._loaded_index:
            self._finish_round()
            self.all_reduce_any(True)
        self._fetch_through_layer(layer_index)

    def _finish_round(self) -> None:
        if self._loaded_index is not None:
            self._fetch_through_layer(self._num_layers - 1)
            self._unload_layer()

    def _fetch_through_layer(self, last_index: int) -> None:
        first_index = 0 if self._loaded_index is None else self._loaded_index + 1
        for layer_index in range(first_index, last_index + 1):
            self._unload_layer()
            self._install_layer(layer_index, self._fetch_layer(layer_index))


@contextmanager
def _use_copy_stream(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_device(device)  # a new thread defaults to GPU 0, and would allocate there
    with torch.cuda.stream(copy_stream := _get_copy_stream(device)):
        yield
    copy_stream.synchronize()


@cache  # the allocator reuses memory only on the stream that allocated it
def _get_copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
