"""Continuous batching: which sequences each step of generation runs.

A step is either a prefill or a decode of all running sequences. It may be scheduled before the
output of the previous step is known, so blocks are allocated for the most tokens that the steps in
flight can add. The state that each step changes is in arrays, with one row for each running
sequence. This module does not import torch, so it can be tested without a model.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rfs_dist.engine.block_manager import BLOCK_SIZE, BlockManager
from rfs_dist.requests import GenerationFinishReason, GenerationOutput, Indices, TokenIds

NON_FINITE_TOKEN_ID = -1  # the sampler's result for a row with a NaN or a positive infinite logit
REJECTED_TOKEN_ID = -2  # a step's output after a rejected draft token
# Each prefill has a fixed cost, so requests are scheduled only when this fraction of
# `max_num_seqs` is free.
MIN_FREE_FRACTION_FOR_PREFILL = 1 / 8

# Returns, for each token id, whether `check_stop` may be true for an output that ends with it.
type StopFilter = Callable[[TokenIds], NDArray[np.bool]]
# Maps the numbers of running sequences and of their tokens to the draft tokens for each sequence.
type DraftTokenCounter = Callable[[int, int], int]


class EngineRequest(NamedTuple):
    """A `GenerationRequest` whose stop conditions are bound to a tokenizer."""

    prompt_token_ids: TokenIds
    max_tokens: int
    seed: int
    check_stop: Callable[[TokenIds], bool]  # whether the last of the generated tokens ends them
    resumed_token_ids: Sequence[int] = ()

    @property
    def max_length(self) -> int:
        return len(self.prompt_token_ids) + self.max_tokens

    def get_finish_reason(self, token_ids: TokenIds) -> GenerationFinishReason | None:
        """Return why the last of `token_ids`, which include the prompt, ends this request."""
        output_token_ids = token_ids[len(self.prompt_token_ids) :]
        if len(output_token_ids) and self.check_stop(output_token_ids):
            return "stop"
        return "length" if len(output_token_ids) >= self.max_tokens else None


@dataclass(slots=True, eq=False)
class SequenceState:
    """The progress of one generation request."""

    request_id: Any
    request: EngineRequest
    # The prompt and the output. While the sequence has a `row`, only that receives new tokens.
    token_ids: TokenIds = field(init=False)
    finish_reason: GenerationFinishReason | None = field(init=False)
    row: int | None = None  # in the arrays of the scheduler and of the runner
    block_table: list[int] = field(default_factory=list)
    num_computed_tokens: int = 0  # of `token_ids`: cached, or scheduled in a prefill

    def __post_init__(self) -> None:
        resumed_token_ids = np.array(self.request.resumed_token_ids, np.int32)
        self.token_ids = np.concatenate([self.request.prompt_token_ids, resumed_token_ids])
        self.finish_reason = self.request.get_finish_reason(self.token_ids)

    def build_output(self) -> GenerationOutput:
        assert self.finish_reason is not None
        output_token_ids = self.token_ids[len(self.request.prompt_token_ids) :]
        return GenerationOutput(output_token_ids.tolist(), self.finish_reason)


class PrefillChunk(NamedTuple):
    """The tokens of `sequence` from `start` to `end`. Earlier ones are in its cached blocks."""

    sequence: SequenceState
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        return self.end == len(self.sequence.token_ids)


class ScheduledBatch(NamedTuple):
    """One step. Its output has a row of `1 + num_draft_tokens` token ids for each of `rows`."""

    rows: Indices  # of the sequences that get a token; in a decode, by ascending length
    admission_ids: Indices  # they differ if a row has gone to another sequence meanwhile
    chunks: Sequence[PrefillChunk] = ()  # empty in a decode
    num_draft_tokens: int = 0
    max_context_length: int = 0  # in a decode: an upper bound, including the draft tokens
    new_blocks: Sequence[tuple[int, int, int]] = ()  # (row, index in the block table, block id)


class SchedulerConfig(NamedTuple):
    num_blocks: int  # enough for the longest request alone
    max_num_seqs: int
    max_num_batched_tokens: int  # in one prefill
    max_length: int  # of a prompt and its output


class Scheduler:
    """A first-come, first-served scheduler that prefers prefills, and preempts the latest request.

    The caller removes sequences from `finished` once it has passed their outputs on.
    """

    def __init__(
        self, config: SchedulerConfig, may_stop: StopFilter, count_draft_tokens: DraftTokenCounter
    ) -> None:
        self.config, self._may_stop, self._count_draft_tokens = config, may_stop, count_draft_tokens
        self.block_manager = BlockManager(config.num_blocks)
        self.waiting: deque[SequenceState] = deque()
        self.running: dict[int, SequenceState] = {}  # by row, in the order of scheduling
        self.finished: deque[SequenceState] = deque()
        self._free_rows = list(reversed(range(config.max_num_seqs)))
        self._next_admission_id = count(1)
        self._last_prefill_hit_token_limit = False

        self._token_ids = np.zeros((config.max_num_seqs, config.max_length), np.int32)
        (
            self._admission_ids,  # 0 in a free row
            self._num_tokens,
            self._max_lengths,
            self._num_slots,  # in the allocated blocks
            self._num_pending_steps,  # scheduled, but without an output yet
            self._max_pending_tokens,  # that those steps can add
        ) = np.zeros((6, config.max_num_seqs), np.int64)

    def add_request(self, request_id: Any, request: EngineRequest) -> None:
        sequence = SequenceState(request_id, request)
        (self.finished if sequence.finish_reason else self.waiting).append(sequence)

    def schedule(self, new_requests: Iterator[tuple[Any, EngineRequest]]) -> ScheduledBatch | None:
        """Return the next step with its blocks allocated, or None if nothing can run now.

        An item is read from `new_requests` only when the waiting queue is empty and the prefill
        has capacity. Reading one claims it for this rank, so reading ahead would idle other ranks.
        """
        return self.schedule_prefill(new_requests) or self.schedule_decode()

    def schedule_prefill(
        self, new_requests: Iterator[tuple[Any, EngineRequest]]
    ) -> ScheduledBatch | None:
        """Continue a partial prefill, and then admit waiting sequences while they fit."""
        min_capacity = MIN_FREE_FRACTION_FOR_PREFILL * self.config.max_num_seqs
        has_capacity = self.config.max_num_seqs - len(self.running) >= min_capacity
        if not (has_capacity or self._last_prefill_hit_token_limit):
            return None
        chunks: list[PrefillChunk] = []
        token_budget = self.config.max_num_batched_tokens
        while token_budget and (sequence := self._get_partial() or self._admit(new_requests)):
            start = sequence.num_computed_tokens
            end = sequence.num_computed_tokens = min(len(sequence.token_ids), start + token_budget)
            # Later sequences of this batch can share these blocks, since it computes them.
            self.block_manager.cache_blocks(sequence.block_table, sequence.token_ids[:end])
            chunks.append(PrefillChunk(sequence, start, end))
            token_budget -= end - start
        self._last_prefill_hit_token_limit = not token_budget
        if not chunks:
            return None
        rows = np.array([chunk.sequence.row for chunk in chunks if chunk.is_last], np.int64)
        return self._mark_pending(ScheduledBatch(rows, self._admission_ids[rows], chunks))

    def schedule_decode(self) -> ScheduledBatch | None:
        """Give each running sequence the slots for its last token and its draft tokens.

        If no block is free, preempt the most recently scheduled sequence.
        """
        rows = np.flatnonzero(self._num_tokens + self._num_pending_steps < self._max_lengths)
        if not len(rows):
            return None
        num_draft_tokens = self._count_draft_tokens(len(rows), int(self._num_tokens[rows].sum()))
        num_required_slots = np.minimum(
            self._num_tokens + self._max_pending_tokens + num_draft_tokens, self._max_lengths
        )
        full_rows = rows[num_required_slots[rows] > self._num_slots[rows]]
        new_blocks = []
        for row in full_rows[self._admission_ids[full_rows].argsort()].tolist():
            while row in self.running and self._num_slots[row] < num_required_slots[row]:
                if not self.block_manager.num_free_blocks:
                    self.preempt()
                    continue
                block_table = self.running[row].block_table
                block_table.append(self.block_manager.allocate_block())
                new_blocks.append((row, len(block_table) - 1, block_table[-1]))
                self._num_slots[row] += BLOCK_SIZE
        if not len(rows := rows[self._admission_ids[rows] > 0]):
            return None
        rows = rows[self._num_tokens[rows].argsort(kind="stable")]
        batch = ScheduledBatch(
            rows,
            self._admission_ids[rows],
            num_draft_tokens=num_draft_tokens,
            max_context_length=int(num_required_slots[rows].max()),
            new_blocks=new_blocks,
        )
        return self._mark_pending(batch)

    def preempt(self) -> None:
        """Move the most recently scheduled sequence to the front of `waiting`.

        It keeps its tokens, and later recomputes those whose blocks have been evicted.
        """
        row = next(reversed(self.running))
        self.waiting.appendleft(self.running[row])
        self._release_row(row)

    def halve_batch_limits(self) -> bool:
        """Recover from a step that ran out of memory. Return False if no batch can be smaller."""
        config = self.config
        max_num_seqs = max(1, len(self.running) // 2)
        max_num_batched_tokens = max(BLOCK_SIZE, config.max_num_batched_tokens // 2)
        can_shrink = len(self.running) > 1 or max_num_batched_tokens < config.max_num_batched_tokens
        while self.running:
            self.preempt()
        self.block_manager = BlockManager(config.num_blocks)  # that step left cached blocks empty
        self.config = config._replace(
            max_num_seqs=max_num_seqs, max_num_batched_tokens=max_num_batched_tokens
        )
        return can_shrink

    def update_from_output(self, batch: ScheduledBatch, token_ids: TokenIds) -> int:
        """Append the `token_ids` of `batch`, and return how many were appended.

        Rows that have finished or been preempted since `batch` was scheduled are ignored.
        """
        is_current = self._admission_ids[batch.rows] == batch.admission_ids
        rows, token_ids = batch.rows[is_current], token_ids[is_current]
        self._num_pending_steps[rows] -= 1
        self._max_pending_tokens[rows] -= token_ids.shape[1]
        positions = self._num_tokens[rows, None] + np.arange(token_ids.shape[1])
        remaining_counts = self._max_lengths[rows, None] - positions
        is_valid = (token_ids >= 0) & (remaining_counts > 0)
        flat_indices = positions + rows[:, None] * self.config.max_length
        self._token_ids.put(flat_indices[is_valid], token_ids[is_valid])

        may_finish = is_valid & ((remaining_counts == 1) | self._may_stop(token_ids * is_valid))
        may_finish |= token_ids == NON_FINITE_TOKEN_ID
        finish_reasons: dict[int, GenerationFinishReason] = {}
        for index, column in np.argwhere(may_finish).tolist():
            if (row := int(rows[index])) in finish_reasons:
                continue
            reason: GenerationFinishReason | None = "not finite"
            if is_valid[index, column]:
                end = positions[index, column] + 1
                reason = self.running[row].request.get_finish_reason(self._token_ids[row, :end])
            if reason:
                finish_reasons[row], is_valid[index, column + 1 :] = reason, False
        self._num_tokens[rows] += is_valid.sum(1)
        for row, reason in finish_reasons.items():
            self.running[row].finish_reason = reason
            self.finished.append(self.running[row])
            self._release_row(row)
        return int(is_valid.sum())

    def get_partial_outputs(self) -> list[tuple[Any, TokenIds]]:
        """Return each sequence's request id and generated tokens.

        A signal may have interrupted any method, so a sequence joins a queue before it leaves one.
        """
        outputs = []
        for sequence in (*self.finished, *self.running.values(), *self.waiting):
            row, token_ids = sequence.row, sequence.token_ids
            if row is not None:
                token_ids = self._token_ids[row, : self._num_tokens[row]]
            prompt_length = len(sequence.request.prompt_token_ids)
            outputs.append((sequence.request_id, token_ids[prompt_length:]))
        return outputs

    def _get_partial(self) -> SequenceState | None:
        """Return the sequence whose prefill the token limit interrupted, if any."""
        sequence = next(reversed(self.running.values()), None)
        is_partial = sequence and sequence.num_computed_tokens < len(sequence.token_ids)
        return sequence if is_partial else None

    def _admit(self, new_requests: Iterator[tuple[Any, EngineRequest]]) -> SequenceState | None:
        """Give the next waiting sequence a row and blocks, and return it, if it fits."""
        if len(self.running) >= self.config.max_num_seqs:
            return None
        while not self.waiting:
            if (new_request := next(new_requests, None)) is None:
                return None
            self.add_request(*new_request)
        sequence, blocks = self.waiting[0], self.block_manager
        num_tokens = len(sequence.token_ids)
        cached_block_ids = blocks.match_prefix(sequence.token_ids[:-1])  # the last gives the logits
        # One block is reserved for each running sequence, or this one would be preempted at once.
        num_blocks = blocks.count_required_blocks(num_tokens, cached_block_ids) + len(self.running)
        if num_blocks > blocks.num_free_blocks:
            return None
        sequence.block_table = blocks.allocate(num_tokens, cached_block_ids)
        sequence.num_computed_tokens = len(cached_block_ids) * BLOCK_SIZE
        row = self._free_rows.pop()
        self._token_ids[row, :num_tokens], self._num_tokens[row] = sequence.token_ids, num_tokens
        self._admission_ids[row] = next(self._next_admission_id)
        self._max_lengths[row] = sequence.request.max_length
        self._num_slots[row] = len(sequence.block_table) * BLOCK_SIZE
        self._num_pending_steps[row] = self._max_pending_tokens[row] = 0
        sequence.row, self.running[row] = row, sequence
        return self.waiting.popleft()

    def _mark_pending(self, batch: ScheduledBatch) -> ScheduledBatch:
        self._num_pending_steps[batch.rows] += 1
        self._max_pending_tokens[batch.rows] += 1 + batch.num_draft_tokens
        return batch

    def _release_row(self, row: int) -> None:
        sequence = self.running[row]
        sequence.token_ids = self._token_ids[row, : self._num_tokens[row]].copy()
        sequence.row = None
        self.block_manager.cache_blocks(sequence.block_table, sequence.token_ids[:-1])
        self.block_manager.free(sequence.block_table)
        sequence.block_table, sequence.num_computed_tokens = [], 0
        self._admission_ids[row] = self._max_lengths[row] = 0
        self._free_rows.append(row)
        del self.running[row]
