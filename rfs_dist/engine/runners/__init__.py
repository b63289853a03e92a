"""The interface of model runners, each of which implements one kind of forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from rfs_dist.engine.model import LoadedModel
from rfs_dist.engine.offloading import LayerOffloader
from rfs_dist.engine.ops import Operators
from rfs_dist.engine.prefix_tree import build_prefix_tree
from rfs_dist.requests import LogprobRequest

PreparedBatch = Callable[[], Tensor]  # `ModelRunner.execute`, bound to the inputs of one batch


class ModelRunner(ABC):
    """Computes log-probabilities with one kind of forward pass.

    `prepare` runs on the host and `execute` launches kernels, so one batch can be prepared while
    the device executes another. Callers test the capabilities below, and not the runner's class.
    """

    model: LoadedModel | None  # None only for a runner that is built from bare weights
    ops: Operators
    return_is_greedy: bool

    # Whether this is a `TreeRunner`. It uses the engine's attention, so it can use Triton kernels,
    # and a model that passes validation on it is causal.
    uses_prefix_tree: ClassVar[bool] = False

    @property
    def supports_weight_packing(self) -> bool:
        """Whether `pack_weights_in_place` and `copy_packed_weights` have any effect."""
        return False

    def supports_paged_attention(self, max_length: int) -> bool:
        """Return whether a `GenerationRunner` can generate sequences of `max_length` tokens."""
        return False

    @property
    def vocab_size(self) -> int:
        assert self.model is not None
        return self.model.vocab_size

    @property
    def offloader(self) -> LayerOffloader | None:
        return self.model.offloader if self.model else None

    def prepare(self, requests: Sequence[LogprobRequest]) -> PreparedBatch:
        """Do the host's part of scoring `requests`, and return a function that does the rest."""
        return partial(self.execute, self.build_inputs(requests))

    @abstractmethod
    def build_inputs(self, requests: Sequence[LogprobRequest]) -> Any:
        """Return the argument of `execute` for `requests`, without using the device."""

    @abstractmethod
    def execute(self, inputs: Any) -> Tensor:
        """Launch the forward pass, and return the float32 log-probabilities on the device.

        This does not wait for the device, unless `return_is_greedy` or the model's code requires.
        """

    def count_tokens(self, requests: Sequence[LogprobRequest]) -> int:
        """Return the number of distinct prefixes of `requests`, as a measure of their memory."""
        return len(build_prefix_tree(requests))

    def open_forward_context(self) -> AbstractContextManager[Any]:
        """Return the thread-local context that `execute` runs the model in."""
        return self.ops.use_optimized_kernels()

    def pack_weights_in_place(self) -> Self:
        """Return a runner whose weights have the layout that the device multiplies fastest.

        The original weights may be freed, after which the model's own forward pass fails.
        """
        return self

    def copy_packed_weights(self, max_bytes: int) -> Self:
        """Return a runner with packed copies of the weights that fit in `max_bytes`."""
        return self

    def configure_for_validation(self) -> Self:
        """Return a runner that applies all its optimizations even to short requests."""
        return self


def restore_request_order(
    requests: Sequence[LogprobRequest],
    partitions: Sequence[Sequence[int]],
    logprobs: Sequence[Tensor],
) -> Tensor:
    """Concatenate `logprobs` in request order, given the request indices in `partitions`."""
    by_request: dict[int, Tensor] = {}
    for indices, partition_logprobs in zip(partitions, logprobs, strict=True):
        sizes = [requests[index].num_scored_tokens for index in indices]
        by_request.update(zip(indices, partition_logprobs.split_with_sizes(sizes), strict=True))
    return torch.cat([by_request[index] for index in range(len(requests))])
