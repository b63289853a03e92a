"""Distribute requests over the ranks' backends, and gather the outputs on every rank.

Both the evaluator and the lm-eval integration dispatch through this module.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rfs_dist.backends import Backend, GenerationOptions
from rfs_dist.distributed.context import DistributedContext
from rfs_dist.errors import EvaluationError
from rfs_dist.evaluation.batching import Batch, assign_batches
from rfs_dist.evaluation.progress import ProgressTotals, ProgressTracker, track_progress
from rfs_dist.requests import (
    GenerationRequest,
    LogprobRequest,
    Logprobs,
    SampleId,
    SamplingParams,
    TokenIds,
)

PARTIAL_SAVE_INTERVAL_SECONDS = 30

type Outputs[Output] = dict[int, Output]  # by example index
type SaveOutputs[Output] = Callable[[Outputs[Output]], None]
type SavePartialOutputs = Callable[[Iterable[tuple[SampleId, TokenIds]]], None]
type TokenIdsBySample = list[list[int]]  # the generated token ids of each sample of one example


class LogprobCodec[State, Output](Protocol):
    """Converts examples to log-probability requests, and the results to one output for each."""

    def encode_batch(self, indices: tuple[int, ...]) -> tuple[State, Sequence[LogprobRequest]]: ...

    def decode_batch(
        self, indices: tuple[int, ...], state: State, logprobs: Logprobs
    ) -> Sequence[Output]: ...

    def describe_example(self, index: int) -> str: ...


class GenerationCodec[Output](Protocol):
    """Converts finished samples to one output for each example."""

    def decode_samples(
        self, finished: Iterator[tuple[int, TokenIdsBySample]]
    ) -> Iterator[Outputs[Output]]: ...

    def describe_example(self, index: int) -> str: ...


@dataclass(frozen=True)
class Dispatcher:
    """`backend` must be loaded. `run_scoring` and `run_generation` are collectives."""

    backend: Backend
    distributed: DistributedContext
    example_count: int  # including those that an earlier attempt finished
    example_noun: str = "questions"

    def run_scoring[State, Output](
        self,
        batches: Sequence[Batch],
        codec: LogprobCodec[State, Output],
        save_outputs: SaveOutputs[Output],
        return_is_greedy: bool = False,
    ) -> Outputs[Output]:
        """Score `batches`, which are assigned to ranks in advance by their estimated cost."""

        def score_shard(progress: ProgressTracker) -> Generator[Outputs[Output]]:
            shard = self.distributed.get_local_shard(
                assign_batches(batches, self.distributed.world_size)
            )
            for batch, outputs in self.score_local_batches(shard, codec, return_is_greedy):
                yield dict(zip(batch.example_indices, outputs, strict=True))
                progress.advance(round(batch.estimated_tokens))

        remaining_count = sum(len(batch.example_indices) for batch in batches)
        total_cost = sum(round(batch.estimated_tokens) for batch in batches)
        return self._run_shards(score_shard, save_outputs, remaining_count, total_cost)

    def score_local_batches[State, Output](
        self,
        batches: Sequence[Batch],
        codec: LogprobCodec[State, Output],
        return_is_greedy: bool = False,
    ) -> Iterator[tuple[Batch, Sequence[Output]]]:
        for (batch, state), logprobs in self.backend.compute_logprobs(
            _encode_batches(batches, codec), return_is_greedy
        ):
            if not np.isfinite(logprobs).all():
                index = self._find_non_finite_example(batch, codec)
                raise self._build_non_finite_error(codec.describe_example(index))
            yield batch, codec.decode_batch(batch.example_indices, state, logprobs)

    def run_generation[Output](
        self,
        requests: Mapping[int, Sequence[GenerationRequest]],
        sampling_params: SamplingParams,
        codec: GenerationCodec[Output],
        save_outputs: SaveOutputs[Output],
        save_partial_outputs: SavePartialOutputs = lambda _: None,
    ) -> Outputs[Output]:
        """Generate each example's `requests`, one for each sample.

        Lengths are unknown in advance, so a rank claims the next example when it has capacity.
        `save_partial_outputs` gets each finished sample, and at intervals and after an exception
        the unfinished ones.
        """
        if not requests:
            return {}
        all_requests = [request for samples in requests.values() for request in samples]
        # Without this limit, the first rank to start would claim every example.
        shard_size = math.ceil(len(requests) / self.distributed.world_size)
        max_num_seqs = shard_size * max(map(len, requests.values()))
        options = GenerationOptions(sampling_params, all_requests, max_num_seqs)

        def generate_shard(progress: ProgressTracker) -> Generator[Outputs[Output]]:
            samples = self._generate_local_samples(
                requests, options, codec, progress, save_partial_outputs
            )
            try:
                yield from codec.decode_samples(samples)
            except BaseException:  # such as the KeyboardInterrupt of a signal
                with suppress(EvaluationError):  # the first error is the one to report
                    save_partial_outputs(self.backend.get_partial_outputs())
                raise

        total_cost = sum(item.max_tokens - len(item.resumed_token_ids) for item in all_requests)
        return self._run_shards(generate_shard, save_outputs, len(requests), total_cost)

    def _generate_local_samples[Output](
        self,
        requests: Mapping[int, Sequence[GenerationRequest]],
        options: GenerationOptions,
        codec: GenerationCodec[Output],
        progress: ProgressTracker,
        save_partial_outputs: SavePartialOutputs,
    ) -> Iterator[tuple[int, TokenIdsBySample]]:
        last_save_time = time.monotonic()

        def on_tokens(token_count: int) -> None:
            nonlocal last_save_time
            progress.add_generated_tokens(token_count)
            if time.monotonic() - last_save_time >= PARTIAL_SAVE_INTERVAL_SECONDS:
                save_partial_outputs(self.backend.get_partial_outputs())
                last_save_time = time.monotonic()

        claimed_requests = (
            ((index, sample_index), request)
            for index in self._claim_indices(list(requests))
            for sample_index, request in enumerate(requests[index])
        )
        outputs = self.backend.generate(claimed_requests, options, on_tokens)
        finished: dict[int, dict[int, list[int]]] = defaultdict(dict)
        for (index, sample_index), (tokens, finish_reason) in outputs:
            if finish_reason == "not finite":
                raise self._build_non_finite_error(codec.describe_example(index))
            progress.advance(requests[index][sample_index].max_tokens - len(tokens))
            save_partial_outputs([((index, sample_index), np.array(tokens, np.int32))])
            finished[index][sample_index] = tokens
            if len(finished[index]) == len(requests[index]):
                yield index, [tokens for _, tokens in sorted(finished.pop(index).items())]

    def _claim_indices(self, indices: Sequence[int]) -> Iterator[int]:
        """Yield the next of `indices` that no rank has claimed yet."""
        while (claim_count := self.distributed.increment_counter("claimed", 1)) <= len(indices):
            yield indices[claim_count - 1]

    def _run_shards[Output](
        self,
        run_shard: Callable[[ProgressTracker], Generator[Outputs[Output]]],
        save_outputs: SaveOutputs[Output],
        remaining_count: int,
        total_cost: int,
    ) -> Outputs[Output]:
        totals = ProgressTotals(self.example_count, remaining_count, total_cost, self.example_noun)
        with track_progress(totals, self.distributed) as progress:

            def run_local_shard() -> Outputs[Output]:
                local_outputs: Outputs[Output] = {}
                with closing(run_shard(progress)) as shard:
                    for outputs in shard:
                        save_outputs(outputs)
                        local_outputs |= outputs
                        progress.add_examples(len(outputs))
                progress.synchronize()
                return local_outputs

            shards = self.distributed.run_and_all_gather(run_local_shard, progress.synchronize)
            if self.distributed.is_main:  # for another rank, the store's host may have exited
                progress.synchronize()
        return {index: output for shard in shards for index, output in shard.items()}

    def _find_non_finite_example[State, Output](
        self, batch: Batch, codec: LogprobCodec[State, Output]
    ) -> int:
        """Score each example alone, since a NaN spreads within a batch, even through a mask."""
        singletons = _encode_batches([Batch((index,), 0) for index in batch.example_indices], codec)
        for (singleton, _), logprobs in self.backend.compute_logprobs(singletons):
            if not np.isfinite(logprobs).all():
                return singleton.example_indices[0]
        return batch.example_indices[0]

    def _build_non_finite_error(self, example: str) -> EvaluationError:
        is_float16 = self.backend.describe_model()["dtype"] == "float16"  # cached by `load`
        return EvaluationError(
            f"The model gave a NaN or infinite score for {example}. Its weights may have diverged"
            f"{'; in float16 it may have overflowed, so try --dtype float32' * is_float16}."
        )


def _encode_batches[State, Output](
    batches: Sequence[Batch], codec: LogprobCodec[State, Output]
) -> Iterator[tuple[tuple[Batch, State], Sequence[LogprobRequest]]]:
    for batch in batches:
        state, requests = codec.encode_batch(batch.example_indices)
        yield (batch, state), requests
