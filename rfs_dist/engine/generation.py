"""The generation loops: continuous batching, and static batching as the fallback."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from rfs_dist.engine.block_manager import BLOCK_SIZE, count_blocks
from rfs_dist.engine.kv_cache import compute_block_bytes
from rfs_dist.engine.memory import is_out_of_memory
from rfs_dist.engine.model import LoadedModel, NextTokenCallback
from rfs_dist.engine.ops import Operators
from rfs_dist.engine.runners import ModelRunner
from rfs_dist.engine.runners.generation import GenerationRunner, PrefixCacheRunner
from rfs_dist.engine.runners.tree import TreeRunner
from rfs_dist.engine.sampler import Sampler, get_rng_offset
from rfs_dist.engine.scheduler import (
    NON_FINITE_TOKEN_ID,
    EngineRequest,
    ScheduledBatch,
    Scheduler,
    SchedulerConfig,
    SequenceState,
    StopFilter,
)
from rfs_dist.engine.speculation import DraftPolicy
from rfs_dist.engine.validation import describe_mismatch, draw_probe_tokens
from rfs_dist.errors import EvaluationError
from rfs_dist.requests import GenerationOutput, SamplingParams, TokenIds

MAX_PACKED_COPY_BYTES = 300_000_000  # packing a larger lm_head would save only 4% of a step
PROBE_LENGTH, PADDED_PROBE_LENGTH = 5, 12  # tokens

logger = logging.getLogger(__name__)


class GenerationEngine:
    """Builds generators on `runner`, and keeps their KV cache and CUDA graphs for the next one.

    The KV cache fits in `free_bytes`, unless the longest request alone needs more.
    `num_draft_tokens` is None to select it for each step.
    """

    def __init__(
        self, runner: ModelRunner, weight_bytes: int, free_bytes: int, num_draft_tokens: int | None
    ) -> None:
        if runner.supports_weight_packing:
            copy_bytes = min(MAX_PACKED_COPY_BYTES, free_bytes // 4)
            runner, free_bytes = runner.copy_packed_weights(copy_bytes), free_bytes - copy_bytes
        self._runner, self._weight_bytes, self._free_bytes = runner, weight_bytes, free_bytes
        self._num_draft_tokens = num_draft_tokens
        self._generation_runner: GenerationRunner | None = None

    def build_generator(
        self,
        sampling_params: SamplingParams,
        max_lengths: Sequence[int],
        max_num_seqs: int,
        may_stop: StopFilter,
    ) -> TokenGenerator:
        """Return the fastest generator for requests whose `max_length`s are `max_lengths`."""
        runner, ops = self._runner, self._runner.ops
        sampler = Sampler(sampling_params, ops)
        if not runner.supports_paged_attention(max(max_lengths)):
            assert runner.model is not None
            self._generation_runner = None
            batch_size = min(max_num_seqs, ops.config.max_static_batch_size)
            return StaticBatchGenerator(runner.model, ops, sampler, batch_size)

        max_num_seqs = min(max_num_seqs, ops.config.max_num_seqs)
        block_bytes = compute_block_bytes(cast(TreeRunner, runner).layer_dimensions, ops.dtype)
        block_counts = sorted(map(count_blocks, max_lengths), reverse=True)[:max_num_seqs]
        # The runner has one more block, for padding.
        num_blocks = min(self._free_bytes // block_bytes - 1, sum(block_counts) + max_num_seqs)
        config = SchedulerConfig(
            max(block_counts[0], num_blocks),
            max_num_seqs,
            ops.config.max_num_batched_tokens,
            max(max_lengths),
        )
        generation_runner = self._get_generation_runner(config)
        config = config._replace(num_blocks=generation_runner.config.num_blocks)
        draft_policy = DraftPolicy(
            self._num_draft_tokens,
            ops.config.ridge_point_rows,
            kv_cost=block_bytes / BLOCK_SIZE / self._weight_bytes,
            shares_kv_reads=generation_runner.attention.shares_kv_reads,
        )
        scheduler = Scheduler(config, may_stop, draft_policy.count_draft_tokens)
        return ContinuousBatchGenerator(scheduler, generation_runner, sampler, draft_policy)

    def _get_generation_runner(self, config: SchedulerConfig) -> GenerationRunner:
        """Reuse the last runner, or else allocate one, with fewer blocks if memory runs out."""
        if self._generation_runner and self._generation_runner.can_serve(config):
            return self._generation_runner
        self._generation_runner, min_blocks = None, count_blocks(config.max_length)
        while self._generation_runner is None:
            try:
                self._generation_runner = GenerationRunner(cast(TreeRunner, self._runner), config)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if config.num_blocks == min_blocks:
                    raise _build_out_of_memory_error(config.max_length) from None
                config = config._replace(num_blocks=max(min_blocks, config.num_blocks // 2))
        return self._generation_runner


@dataclass(frozen=True)
class ContinuousBatchGenerator:
    """The engine loop over a paged KV cache. A GPU runs one step while the host reads the last."""

    scheduler: Scheduler
    generation_runner: GenerationRunner
    sampler: Sampler
    draft_policy: DraftPolicy

    def generate(
        self,
        requests: Iterator[tuple[Any, EngineRequest]],
        on_tokens: Callable[[int], None],
    ) -> Iterator[tuple[Any, GenerationOutput]]:
        """Yield the id and the output of each of `requests` as it finishes.

        `requests` is read lazily. `on_tokens` receives the number of tokens of each step.
        """
        scheduler, ops = self.scheduler, self.generation_runner.ops
        in_flight: deque[tuple[ScheduledBatch, Callable[[], TokenIds]]] = deque()
        while True:
            if batch := scheduler.schedule(requests):
                if (output := self._try_execute(batch)) is not None:
                    in_flight.append((batch, ops.copy_to_host(output)))
            elif not (in_flight or scheduler.finished):
                return
            while len(in_flight) > (batch is not None and ops.supports_async_copy):
                executed_batch, wait_for_token_ids = in_flight.popleft()
                token_ids = wait_for_token_ids()
                self.draft_policy.record_output(token_ids)
                on_tokens(scheduler.update_from_output(executed_batch, token_ids))
            while scheduler.finished:
                yield scheduler.finished[0].request_id, scheduler.finished[0].build_output()
                scheduler.finished.popleft()

    def get_partial_outputs(self) -> list[tuple[Any, TokenIds]]:
        return self.scheduler.get_partial_outputs()

    def build_scoring_runner(self) -> ModelRunner | None:
        """Return a runner that reads the KV cache. It is valid until `generate` continues."""
        runner, kv_cache = self.generation_runner.runner, self.generation_runner.kv_cache
        if runner.model and runner.model.longrope_threshold:  # a request may cross it
            return None
        block_manager = self.scheduler.block_manager
        return PrefixCacheRunner(runner, kv_cache, block_manager, runner.model, runner.ops)

    def _try_execute(self, batch: ScheduledBatch) -> Tensor | None:
        """Return None if `batch` runs out of memory. Its sequences then run in smaller batches."""
        try:
            return self.generation_runner.execute(batch, self.sampler)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if not self.scheduler.halve_batch_limits():
            raise _build_out_of_memory_error(self.scheduler.waiting[0].request.max_length)
        max_num_seqs = self.scheduler.config.max_num_seqs
        logger.warning("Out of memory. Continuing with max_num_seqs=%d.", max_num_seqs)
        return None


@dataclass(frozen=True)
class StaticBatchGenerator:
    """Runs the generation loop of the model's library, with our sampler and stop conditions."""

    model: LoadedModel
    ops: Operators
    sampler: Sampler
    max_num_seqs: int
    _sequences: list[SequenceState] = field(default_factory=list)  # of the current batch

    def generate(
        self,
        requests: Iterator[tuple[Any, EngineRequest]],
        on_tokens: Callable[[int], None],
    ) -> Iterator[tuple[Any, GenerationOutput]]:
        """Yield the id and the output of each of `requests` when its batch finishes."""
        batch = self._sequences
        for request_id, request in requests:
            if (sequence := SequenceState(request_id, request)).finish_reason:
                yield request_id, sequence.build_output()
                continue
            if batch and not self._can_batch(batch[0], sequence):
                yield from self._generate_batch(batch, on_tokens)
                batch.clear()
            batch.append(sequence)
            if len(batch) == self.max_num_seqs:
                yield from self._generate_batch(batch, on_tokens)
                batch.clear()
        if batch:
            yield from self._generate_batch(batch, on_tokens)

    def get_partial_outputs(self) -> list[tuple[Any, TokenIds]]:
        return [
            (item.request_id, item.token_ids[len(item.request.prompt_token_ids) :])
            for item in self._sequences
        ]

    def build_scoring_runner(self) -> ModelRunner | None:
        return None

    def _generate_batch(
        self, batch: list[SequenceState], on_tokens: Callable[[int], None]
    ) -> Iterator[tuple[Any, GenerationOutput]]:
        """Generate `batch`. After an out-of-memory error, continue its rest in two halves."""

        def select_next_tokens(logits: Tensor) -> Tensor | None:
            rng_offsets = [
                get_rng_offset(
                    item.request.seed, len(item.token_ids) - len(item.request.prompt_token_ids)
                )
                for item in batch
            ]
            token_ids = self.sampler.sample(logits, self.ops.copy_to_device(np.array(rng_offsets)))
            pairs = zip(batch, token_ids.tolist(), strict=True)
            unfinished = [(item, token_id) for item, token_id in pairs if not item.finish_reason]
            for sequence, token_id in unfinished:
                _append_token(sequence, token_id)
            on_tokens(len(unfinished))
            return None if all(item.finish_reason for item in batch) else token_ids.clamp(min=0)

        try:
            self._run_model([sequence.token_ids for sequence in batch], select_next_tokens)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise _build_out_of_memory_error(batch[0].request.max_length) from None
        yield from ((item.request_id, item.build_output()) for item in batch if item.finish_reason)
        remaining = [sequence for sequence in batch if not sequence.finish_reason]
        middle = len(remaining) // 2
        for half in filter(None, (remaining[:middle], remaining[middle:])):
            yield from self._generate_batch(half, on_tokens)

    def _run_model(
        self, prompts: Sequence[TokenIds], select_next_tokens: NextTokenCallback
    ) -> None:
        padded = np.zeros((2, len(prompts), max(map(len, prompts))), np.int64)
        for row, prompt in enumerate(prompts):
            padded[0, row, -len(prompt) :], padded[1, row, -len(prompt) :] = prompt, 1
        token_ids, attention_mask = self.ops.copy_to_device(padded)
        with self.ops.use_optimized_kernels():
            self.model.generate(token_ids, attention_mask, select_next_tokens)

    def _can_batch(self, first: SequenceState, other: SequenceState) -> bool:
        # All rows run until the last one ends, so a longer limit could overrun another's context.
        if len({item.request.max_length - len(item.token_ids) for item in (first, other)}) > 1:
            return False
        needs_padding = len(first.token_ids) != len(other.token_ids)
        return self._supports_padding if needs_padding else self._supports_batching

    @cached_property
    def _supports_batching(self) -> bool:
        """RWKV mixes the rows of a batch."""
        return self._is_batch_invariant(other_length=PROBE_LENGTH)

    @cached_property
    def _supports_padding(self) -> bool:
        """Some models ignore the attention mask."""
        if self.model.is_padding_sensitive:
            return False
        return self._is_batch_invariant(other_length=PADDED_PROBE_LENGTH)

    def _is_batch_invariant(self, other_length: int) -> bool:
        """Return whether a row's logits are unchanged by a row of `other_length` tokens."""
        other, probe = draw_probe_tokens(self.model.vocab_size, (2, PADDED_PROBE_LENGTH))
        expected = self._compute_two_steps([probe[:PROBE_LENGTH]])
        actual = self._compute_two_steps([other[:other_length], probe[:PROBE_LENGTH]])
        return describe_mismatch(actual, expected, self.ops.dtype, "an unbatched row") is None

    def _compute_two_steps(self, prompts: list[TokenIds]) -> Tensor:
        """Return the logits of the last of `prompts` in the prefill and in one decode step."""
        step_logits: list[Tensor] = []

        def record_logits(logits: Tensor) -> Tensor | None:
            step_logits.append(logits[-1].float())
            token_ids = np.array([prompt[-2] for prompt in prompts], np.int64)
            return self.ops.copy_to_device(token_ids) if len(step_logits) == 1 else None

        self._run_model(prompts, record_logits)
        return torch.cat(step_logits)


TokenGenerator = ContinuousBatchGenerator | StaticBatchGenerator


def _append_token(sequence: SequenceState, token_id: int) -> None:
    if token_id == NON_FINITE_TOKEN_ID:
        sequence.finish_reason = "not finite"
        return
    sequence.token_ids = np.append(sequence.token_ids, np.int32(token_id))
    sequence.finish_reason = sequence.request.get_finish_reason(sequence.token_ids)


def _build_out_of_memory_error(max_length: int) -> EvaluationError:
    return EvaluationError(
        f"Out of memory on a single sequence of up to {max_length:,} tokens. Lower "
        "--max_new_tokens, or use a smaller --dtype or a device with more memory."
    )
