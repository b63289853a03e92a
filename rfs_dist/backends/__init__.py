"""The `Backend` interface. Its inputs and outputs are plain data, without torch types."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from rfs_dist.records import DeviceRecord, ExecutionRecord, ModelRecord
from rfs_dist.requests import (
    GenerationOutput,
    GenerationRequest,
    LogprobRequest,
    Logprobs,
    SamplingParams,
    TokenIds,
)
from rfs_dist.tokenizer import Tokenizer


class BackendInfo(NamedTuple):
    """What the evaluator needs to build requests."""

    tokenizer: Tokenizer
    context_length: int
    eos_token_ids: frozenset[int] = frozenset()  # the model's, in addition to the tokenizer's
    has_hooks: bool = False  # code that changes the scores, and that no fingerprint covers


class WorkloadHints(NamedTuple):
    """What is known about the requests when the model is loaded."""

    needs_generation: bool
    token_count: float | None  # to score; None if more requests of any kind may follow


class GenerationOptions(NamedTuple):
    sampling_params: SamplingParams
    # All that this rank may be given, so that a backend can validate them and size its KV cache.
    all_requests: Sequence[GenerationRequest]
    max_num_seqs: int


class Backend(Protocol):
    """A model that computes log-probabilities and generates tokens.

    `compute_logprobs` and `generate` run on one rank. They pull their inputs lazily, because
    pulling a request claims it, and because encoding a batch overlaps with computing the previous
    one. The other methods but `get_partial_outputs` and `close` are collectives, which all ranks
    must call. After `load`, `get_info` and `describe_model` must return without communication.
    """

    def get_info(self) -> BackendInfo: ...

    def describe_model(self) -> ModelRecord:
        """Return the model's identity. A finished run calls this and never `load`."""

    def describe_devices(self) -> list[DeviceRecord]: ...

    def load(self, needs_generation: bool) -> None:
        """Prepare for requests, and if `needs_generation`, for generation. This may be repeated."""

    def compute_logprobs[BatchId](
        self,
        batches: Iterable[tuple[BatchId, Sequence[LogprobRequest]]],
        return_is_greedy: bool = False,
    ) -> Iterator[tuple[BatchId, Logprobs]]:
        """Yield the log-probabilities of each batch's scored tokens, in order."""

    def generate[RequestId](
        self,
        requests: Iterator[tuple[RequestId, GenerationRequest]],
        options: GenerationOptions,
        on_tokens: Callable[[int], None],
    ) -> Iterator[tuple[RequestId, GenerationOutput]]:
        """Yield outputs as they finish. `on_tokens` receives each step's number of new tokens."""

    def get_partial_outputs(self) -> Iterable[tuple[Any, TokenIds]]:
        """Return the id and the tokens of each request that the latest `generate` has not yielded.

        It runs on one rank: from `on_tokens`, or after an exception has ended `generate`.
        """

    def collect_execution_stats(self) -> ExecutionRecord:
        """Return how the requests since the previous call were executed."""

    def close(self) -> None:
        """Release the model, or restore the state of a live one."""
