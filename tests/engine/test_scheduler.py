"""The scheduler, with a simulated device in place of a model."""

import subprocess
import sys
import zlib
from collections import deque
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import rfs_dist
from rfs_dist.engine.block_manager import BLOCK_SIZE, count_blocks
from rfs_dist.engine.scheduler import (
    NON_FINITE_TOKEN_ID,
    REJECTED_TOKEN_ID,
    EngineRequest,
    Scheduler,
    SchedulerConfig,
)
from rfs_dist.requests import GenerationOutput

VOCAB_SIZE, EOS_TOKEN_ID = 100, 0
NO_REQUESTS = iter(())


def build_request(prompt, max_tokens):
    return EngineRequest(
        np.array(prompt, np.int32), max_tokens, 0, lambda tokens: tokens[-1] == EOS_TOKEN_ID
    )


def build_scheduler(num_blocks, max_num_seqs, max_num_batched_tokens=4096, num_draft_tokens=0):
    config = SchedulerConfig(num_blocks, max_num_seqs, max_num_batched_tokens, max_length=400)
    return Scheduler(config, lambda ids: ids == EOS_TOKEN_ID, lambda *_: num_draft_tokens)


def append_tokens(scheduler, batch, *token_ids):
    return scheduler.update_from_output(batch, np.array(token_ids).reshape(len(batch.rows), -1))


def predict_token(token_ids):
    """Return a token that depends on all of `token_ids`."""
    return zlib.crc32(np.array(token_ids, np.int32).tobytes()) % VOCAB_SIZE


def generate_alone(request):
    tokens = []
    while len(tokens) < request.max_tokens:
        tokens.append(predict_token([*request.prompt_token_ids, *tokens]))
        if tokens[-1] == EOS_TOKEN_ID:
            return GenerationOutput(tokens, "stop")
    return GenerationOutput(tokens, "length")


class SimulatedDevice:
    """Its cache holds token ids, and it predicts from what a sequence's blocks hold."""

    def __init__(self, num_blocks):
        self.cache, self.states = np.full((num_blocks, BLOCK_SIZE), -1), {}

    def execute(self, batch):
        for sequence, start, end in batch.chunks:
            for position in range(start, end):
                self.write(sequence.block_table, position, sequence.token_ids[position])
            state = [*sequence.token_ids], [*sequence.block_table], sequence.request.max_length
            self.states[sequence.row] = state
        for row, index, block_id in batch.new_blocks:
            self.states[row][1][index:] = [block_id]
        output = np.full((len(batch.rows), 1 + batch.num_draft_tokens), REJECTED_TOKEN_ID)
        for row, row_output in zip(batch.rows, output, strict=True):
            tokens, block_table, max_length = self.states[row]
            for offset in range(len(row_output)):
                position = min(len(tokens), max_length) - 1
                self.write(block_table, position, tokens[-1])
                row_output[offset] = predict_token(self.cache[block_table].flat[: position + 1])
                tokens.append(row_output[offset])
                if tokens[-1] % 3 == 0:  # the next draft token is rejected, but was written
                    if offset < batch.num_draft_tokens:
                        self.write(block_table, min(position + 1, max_length - 1), -1)
                    break
        return output

    def write(self, block_table, position, token_id):
        self.cache[block_table[position // BLOCK_SIZE], position % BLOCK_SIZE] = token_id


@st.composite
def draw_request(draw):
    prefix = [1] * draw(st.sampled_from([0, BLOCK_SIZE, 2 * BLOCK_SIZE]))
    suffix = [draw(st.integers(1, 2))] * draw(st.sampled_from([1, 30, BLOCK_SIZE - 1, BLOCK_SIZE]))
    return build_request(prefix + suffix, draw(st.sampled_from([1, 3, 40, 140])))


@settings(max_examples=80)
@given(
    requests=st.lists(draw_request(), min_size=1, max_size=14),
    num_extra_blocks=st.integers(0, 12),
    max_num_seqs=st.integers(1, 10),
    max_num_batched_tokens=st.sampled_from([7, 150, 4096]),
    num_draft_tokens=st.sampled_from([0, 3]),
    max_in_flight=st.integers(0, 1),
)
def test_outputs_are_independent_of_the_limits(
    requests,
    num_extra_blocks,
    max_num_seqs,
    max_num_batched_tokens,
    num_draft_tokens,
    max_in_flight,
):
    num_blocks = count_blocks(max(request.max_length for request in requests)) + num_extra_blocks
    scheduler = build_scheduler(num_blocks, max_num_seqs, max_num_batched_tokens, num_draft_tokens)
    device, in_flight, prefilled_ids, token_count = SimulatedDevice(num_blocks), deque(), [], 0
    new_requests = enumerate(requests)
    while (batch := scheduler.schedule(new_requests)) or in_flight:
        assert len(scheduler.running) <= max_num_seqs
        assert not any(sequence.block_table for sequence in scheduler.waiting)
        if batch:
            assert sum(end - start for _, start, end in batch.chunks) <= max_num_batched_tokens
            prefilled_ids += [chunk.sequence.request_id for chunk in batch.chunks]
            in_flight.append((batch, device.execute(batch)))
        while len(in_flight) > (max_in_flight if batch else 0):
            token_count += scheduler.update_from_output(*in_flight.popleft())
    outputs = [(sequence.request_id, sequence.build_output()) for sequence in scheduler.finished]
    assert sorted(outputs) == list(enumerate(map(generate_alone, requests)))
    assert token_count == sum(len(output.token_ids) for _, output in outputs)
    assert list(dict.fromkeys(prefilled_ids)) == list(range(len(requests)))
    assert scheduler.block_manager.num_free_blocks == num_blocks


def test_the_most_recent_sequence_is_preempted_and_keeps_its_tokens_and_cached_blocks():
    scheduler = build_scheduler(num_blocks=3, max_num_seqs=2)
    prefill = scheduler.schedule(enumerate(build_request([n] * BLOCK_SIZE, 2) for n in (1, 2)))
    first, second = (chunk.sequence for chunk in prefill.chunks)
    append_tokens(scheduler, prefill, 7, 8)
    decode = scheduler.schedule(NO_REQUESTS)
    assert decode.rows.tolist() == [first.row] and list(scheduler.waiting) == [second]
    assert [(key, ids.tolist()) for key, ids in scheduler.get_partial_outputs()] == [
        (0, [7]),
        (1, [8]),
    ]
    append_tokens(scheduler, decode, 9)
    assert list(scheduler.finished) == [first]
    assert scheduler.schedule(NO_REQUESTS).chunks == [(second, BLOCK_SIZE, BLOCK_SIZE + 1)]


def test_a_request_is_read_only_when_the_prefill_has_capacity():
    scheduler = build_scheduler(num_blocks=99, max_num_seqs=16)
    new_requests = enumerate([build_request([1], 9)] * 20)
    steps = []
    for _ in range(4):
        batch = scheduler.schedule(new_requests)
        steps.append((len(batch.rows), bool(batch.chunks)))
        append_tokens(scheduler, batch, EOS_TOKEN_ID, *[1] * (len(batch.rows) - 1))
    assert steps == [(16, True), (15, False), (2, True), (15, False)]
    assert next(new_requests)[0] == 18


def test_non_finite_logits_finish_a_sequence_without_a_token():
    scheduler = build_scheduler(num_blocks=1, max_num_seqs=1)
    batch = scheduler.schedule(enumerate([build_request([1], 9)]))
    append_tokens(scheduler, batch, NON_FINITE_TOKEN_ID)
    assert scheduler.finished[0].build_output() == ([], "not finite")


def test_a_resumed_request_that_has_finished_is_not_scheduled():
    scheduler, request = build_scheduler(num_blocks=1, max_num_seqs=1), build_request([1], 3)
    outputs = [([5, EOS_TOKEN_ID], "stop"), ([5, 6, 7], "length")]
    requests = [request._replace(resumed_token_ids=token_ids) for token_ids, _ in outputs]
    assert scheduler.schedule(enumerate(requests)) is None
    assert [sequence.build_output() for sequence in scheduler.finished] == outputs


def test_the_scheduler_and_the_block_manager_do_not_import_torch():
    modules = "sys, rfs_dist.engine.scheduler, rfs_dist.engine.block_manager"
    command = [sys.executable, "-c", f"import {modules}; sys.exit('torch' in sys.modules)"]
    subprocess.run(command, cwd=Path(rfs_dist.__file__).parents[1], check=True)
