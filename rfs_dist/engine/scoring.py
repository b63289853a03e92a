"""The scoring loop: it overlaps host and device, and splits a batch that runs out of memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from rfs_dist.engine.memory import is_out_of_memory
from rfs_dist.engine.offloading import LayerOffloader
from rfs_dist.engine.runners import ModelRunner, PreparedBatch
from rfs_dist.errors import EvaluationError
from rfs_dist.requests import LogprobRequest, Logprobs, PackedRequests


def score_batches[BatchId](
    runner: ModelRunner, batches: Iterable[tuple[BatchId, Sequence[LogprobRequest]]]
) -> Iterator[tuple[BatchId, Logprobs]]:
    """Yield the id of each of `batches` with the log-probabilities of its scored tokens.

    An accelerator executes one batch while the next is read and prepared, so the overlap needs no
    thread. A GPU also has the next batch queued while the caller handles a result.
    """
    if runner.offloader:
        yield from _score_batch_groups(runner, runner.offloader, batches)
        return
    in_flight: deque[tuple[BatchId, Callable[[], Logprobs]]] = deque()

    def drain(max_in_flight: int) -> Iterator[tuple[BatchId, Logprobs]]:
        while len(in_flight) > max_in_flight:
            batch_id, wait_for_logprobs = in_flight.popleft()
            yield batch_id, wait_for_logprobs()

    for batch_id, requests in batches:
        execute = _prepare_batch(runner, requests)
        yield from drain(max_in_flight=int(runner.ops.supports_async_copy))
        in_flight.append((batch_id, runner.ops.copy_to_host(execute())))
    yield from drain(max_in_flight=0)


def _score_batch_groups[BatchId](
    runner: ModelRunner,
    offloader: LayerOffloader,
    batches: Iterable[tuple[BatchId, Sequence[LogprobRequest]]],
) -> Iterator[tuple[BatchId, Logprobs]]:
    """Score `batches` in groups, so that `offloader` fetches each layer once for a group."""
    batch_group: list[tuple[BatchId, PreparedBatch]] = []
    group_tokens = 0
    max_group_tokens = min(offloader.max_group_tokens, runner.ops.config.max_batch_group_tokens)

    def score_group() -> Iterator[tuple[BatchId, Logprobs]]:
        # The batches interleave, so their thread-local contexts are entered once, outside them.
        with runner.ops.open_workers(), runner.open_forward_context():
            outputs = offloader.run_batch_group([execute for _, execute in batch_group])
        for (batch_id, _), logprobs in zip(batch_group, outputs, strict=True):
            yield batch_id, runner.ops.copy_to_host(logprobs)()

    for batch_id, requests in batches:
        num_tokens = runner.count_tokens(requests)
        if batch_group and group_tokens + num_tokens > max_group_tokens:
            yield from score_group()
            batch_group, group_tokens = [], 0
        batch_group.append((batch_id, _prepare_batch(runner, requests)))
        group_tokens += num_tokens
    yield from score_group()


def _prepare_batch(runner: ModelRunner, requests: Sequence[LogprobRequest]) -> PreparedBatch:
    requests = PackedRequests.pack(requests)
    validate_token_id(requests.max_token_id, runner.vocab_size)
    return partial(execute_or_split, runner, requests, runner.prepare(requests))


def execute_or_split(
    runner: ModelRunner, requests: Sequence[LogprobRequest], execute: PreparedBatch
) -> Tensor:
    """Return `execute()`. If that runs out of memory, score each half of `requests` separately."""
    try:
        return execute()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    # Retry outside the handler, whose traceback keeps the failed attempt's tensors alive.
    if len(requests) == 1:
        raise EvaluationError(
            f"Out of memory on a single prompt of {len(requests[0].token_ids):,} tokens. "
            "Use fewer --shots, a smaller --dtype, or a device with more memory."
        )
    middle = len(requests) // 2
    halves = (requests[:middle], requests[middle:])
    return torch.cat([execute_or_split(runner, half, runner.prepare(half)) for half in halves])


def validate_token_id(max_token_id: int, vocab_size: int) -> None:
    # On a GPU, an id out of range triggers a device-side assertion that ends the process.
    if max_token_id >= vocab_size:
        raise EvaluationError(
            f"Token id {max_token_id} is out of range for vocab_size={vocab_size}, so the "
            "tokenizer does not belong to this model. Check that --tokenizer matches --model."
        )
