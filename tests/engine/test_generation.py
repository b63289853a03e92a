"""The generation loops, against a plain loop over each model's forward pass."""

from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from rfs_dist.engine.block_manager import BLOCK_SIZE
from rfs_dist.engine.generation import GenerationEngine, StaticBatchGenerator
from rfs_dist.engine.ops import EngineConfig, Operators
from rfs_dist.engine.runners.generation import GenerationRunner
from rfs_dist.engine.runners.native_decoder import NativeDecoderRunner, list_projections
from rfs_dist.engine.sampler import Sampler
from rfs_dist.engine.scheduler import EngineRequest, Scheduler
from rfs_dist.engine.scoring import score_batches
from rfs_dist.engine.validation import check_decoding
from rfs_dist.errors import EvaluationError
from rfs_dist.requests import LogprobRequest, SamplingParams
from tests.support.architectures import (
    ARCHITECTURES,
    DEVICE,
    build_runners,
    build_tiny_model,
    get_triton_operators,
    get_weights,
)
from tests.support.reference_generation import generate_with_forward

AMPLE_BYTES = 1 << 30
GREEDY = SamplingParams()
ANY_TOKEN_MAY_STOP = partial(np.ones_like, dtype=bool)


def build_requests(lengths, max_tokens, prefix_length=0):
    rng = np.random.default_rng(0)
    prefix = rng.integers(3, 300, prefix_length, np.int32)
    contexts = [np.append(prefix, rng.integers(3, 300, length, np.int32)) for length in lengths]
    return [
        EngineRequest(context, max_tokens, seed, lambda _: False)
        for seed, context in enumerate(contexts)
    ]


def build_generator(
    runner, sampling, max_lengths, max_num_seqs, free_bytes=AMPLE_BYTES, num_draft_tokens=None
):
    engine = GenerationEngine(runner, 1 << 20, free_bytes, num_draft_tokens)
    return engine.build_generator(sampling, max_lengths, max_num_seqs, ANY_TOKEN_MAY_STOP)


def run_generator(generator, requests):
    outputs = dict(generator.generate(enumerate(requests), lambda _: None))
    return [outputs[index].token_ids for index in range(len(requests))]


def generate_tokens(runner, requests, sampling=GREEDY, max_num_seqs=4, **options):
    lengths = [request.max_length for request in requests]
    return run_generator(
        build_generator(runner, sampling, lengths, max_num_seqs, **options), requests
    )


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the arguments of each call of the method `name`."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args[1:]) or method(*args))
    return calls


def generate_reference(model, requests):
    return [
        generate_with_forward(model, item.prompt_token_ids, item.max_tokens) for item in requests
    ]


def build_qwen3_runner():
    return build_runners(build_tiny_model("qwen3"))[1]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_tokens_match_the_reference(architecture):
    model = build_tiny_model(architecture)
    requests = build_requests([3, 13, 14, 14, 40], max_tokens=6, prefix_length=45)
    model.generation_config.repetition_penalty = 5.0  # which the engine must ignore
    expected = generate_reference(model, requests)
    for runner in build_runners(model):
        assert generate_tokens(runner, requests) == expected
    assert model.generation_config.repetition_penalty == 5.0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [("chunked", {"floor_scale": 16}), ("convolved", {"conv_bias": True})],
)
def test_padding_that_a_probe_could_miss_is_not_used(architecture, overrides, monkeypatch):
    monkeypatch.setattr(StaticBatchGenerator, "_is_batch_invariant", lambda *_, **__: True)
    model = build_tiny_model(architecture, **overrides)
    requests = build_requests([3, 13, 60], max_tokens=12)
    assert generate_tokens(build_runners(model)[1], requests) == generate_reference(model, requests)


@cache
def build_preemption_case():
    """Return requests with a duplicate and an early stop, and their expected tokens."""
    requests = build_requests([1, 1, 58, 57, 5, 122, 30], max_tokens=70, prefix_length=70)
    requests[1] = requests[0]
    expected = generate_reference(build_tiny_model("qwen3"), requests)
    eos_token_id = expected[4][9]
    requests[4] = requests[4]._replace(check_stop=lambda tokens: tokens[-1] == eos_token_id)
    expected[4] = expected[4][: expected[4].index(eos_token_id) + 1]
    return requests, expected


@pytest.mark.slow
@pytest.mark.parametrize("free_bytes", [AMPLE_BYTES, 7 * 2 * 2 * BLOCK_SIZE * 64 * 4, 0])
@pytest.mark.parametrize("is_overlapped", [False, True])
def test_preemption_does_not_change_the_output(free_bytes, is_overlapped, monkeypatch):
    (requests, expected), runner = build_preemption_case(), build_qwen3_runner()
    monkeypatch.setattr(type(runner.ops), "supports_async_copy", is_overlapped)
    preemptions = record_calls(monkeypatch, Scheduler, "preempt")
    options = {"free_bytes": free_bytes, "num_draft_tokens": 3 * is_overlapped}
    assert generate_tokens(runner, requests, **options) == expected
    assert bool(preemptions) == (free_bytes != AMPLE_BYTES)


@pytest.mark.parametrize("sampling", [GREEDY, SamplingParams(0.1, 0.9)])
def test_drafts_save_steps_and_do_not_change_the_output(sampling, monkeypatch):
    runner, requests = build_qwen3_runner(), build_requests([1, 20, 62], max_tokens=80)
    steps = record_calls(monkeypatch, GenerationRunner, "decode")
    expected = generate_tokens(runner, requests, sampling, 1, num_draft_tokens=0)
    assert len(steps) == 3 * 79
    assert generate_tokens(runner, requests, sampling, 1, num_draft_tokens=3) == expected
    assert len(steps) < 2 * 3 * 79 - 10


def test_a_step_is_launched_before_the_previous_one_is_read(monkeypatch):
    runner, events = build_qwen3_runner(), []
    copy_to_host = runner.ops.copy_to_host

    def record_launch(_, token_ids):
        step, wait = sum(name == "launch" for name, _ in events), copy_to_host(token_ids)
        events.append(("launch", step))
        return lambda: events.append(("read", step)) or wait()

    monkeypatch.setattr(type(runner.ops), "supports_async_copy", True)
    monkeypatch.setattr(type(runner.ops), "copy_to_host", record_launch)
    generate_tokens(runner, build_requests([5], max_tokens=3), num_draft_tokens=0)
    launches, reads = ([(name, step) for step in range(3)] for name in ("launch", "read"))
    assert events == [*launches[:2], reads[0], launches[2], *reads[1:]]


@pytest.mark.parametrize("max_num_seqs", [1, 8])
def test_a_common_prefix_is_computed_and_cached_once(max_num_seqs, monkeypatch):
    runner = build_qwen3_runner()
    requests = build_requests([9, 9], max_tokens=2, prefix_length=3 * BLOCK_SIZE) * 4
    prefills, free_counts = (
        record_calls(monkeypatch, NativeDecoderRunner, "build_forward_batch"),
        [],
    )
    generator = build_generator(runner, GREEDY, [300] * 8, max_num_seqs)
    blocks = generator.scheduler.block_manager
    num_blocks = blocks.num_free_blocks
    outputs = dict(
        generator.generate(
            enumerate(requests), lambda _: free_counts.append(blocks.num_free_blocks)
        )
    )
    expected = generate_reference(build_tiny_model("qwen3"), requests[:2]) * 4
    assert [outputs[index].token_ids for index in range(8)] == expected
    num_tokens = sum(np.count_nonzero(rows.token_ids) for rows, *_ in prefills)
    assert num_tokens == 3 * BLOCK_SIZE + 9 * (8 if max_num_seqs == 1 else 2)
    assert num_blocks - min(free_counts) == 3 + max_num_seqs
    assert blocks.num_free_blocks == num_blocks


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_a_long_prompt_is_prefilled_in_chunks(architecture, monkeypatch):
    model, requests = build_tiny_model(architecture), build_requests([130, 7], 3, prefix_length=70)
    runner = build_runners(model)[1]
    monkeypatch.setattr(type(runner.ops), "config", EngineConfig(max_num_batched_tokens=90))
    prefills = record_calls(monkeypatch, GenerationRunner, "prefill")
    assert generate_tokens(runner, requests) == generate_reference(model, requests)
    assert [[chunk[1:] for chunk in batch.chunks] for batch, _ in prefills] == [
        [(0, 90)],
        [(90, 180)],
        [(180, 200), (BLOCK_SIZE, 77)],
    ]


def test_scoring_reads_generated_tokens_from_the_cache(monkeypatch):
    runner, [request] = build_qwen3_runner(), build_requests([30], max_tokens=120)
    generator = build_generator(runner, GREEDY, [150], 1)
    trace = np.append(request.prompt_token_ids, run_generator(generator, [request])).astype(
        np.int32
    )
    requests = [LogprobRequest(np.append(trace[:end], np.int32([7, 8])), 2) for end in (70, 150)]
    [(_, expected)] = score_batches(runner, [(0, requests)])
    batches = record_calls(monkeypatch, NativeDecoderRunner, "build_forward_batch")
    [(_, actual)] = score_batches(generator.build_scoring_runner(), [(0, requests)])
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert np.count_nonzero(batches[0][0].tiles.positions) == (71 - 64) + (151 - 128)


def test_the_kv_cache_is_reused_until_it_is_too_small():
    engine = GenerationEngine(build_qwen3_runner(), 1 << 20, AMPLE_BYTES, None)
    first, smaller, larger = (
        engine.build_generator(GREEDY, [length], 1, ANY_TOKEN_MAY_STOP).generation_runner
        for length in (200, 100, 300)
    )
    assert first is smaller is not larger


@pytest.mark.parametrize("runner_index", [0, 1])
def test_out_of_memory_shrinks_the_batch_or_is_reported(runner_index, monkeypatch):
    model, requests = build_tiny_model("qwen3"), build_requests([70, 70, 70, 70], max_tokens=5)
    runner, sample, call_count = build_runners(model)[runner_index], Sampler.sample, 0

    def sample_within_memory(self, logits, rng_offsets):
        nonlocal call_count
        if (call_count := call_count + 1) > 2 and len(logits) > max_rows:
            raise torch.OutOfMemoryError
        return sample(self, logits, rng_offsets)

    monkeypatch.setattr(Sampler, "sample", sample_within_memory)
    max_rows, expected = 1, generate_reference(model, requests)
    assert generate_tokens(runner, requests, num_draft_tokens=0) == expected
    max_rows = 0
    with pytest.raises(EvaluationError, match="Out of memory on a single sequence of up to 75"):
        generate_tokens(runner, requests)


def test_a_prefill_that_hits_the_token_limit_is_followed_by_another(monkeypatch):
    runner, batch_sizes = build_qwen3_runner(), []
    monkeypatch.setattr(type(runner.ops), "config", EngineConfig(max_num_batched_tokens=16 * 5))
    generator = build_generator(runner, GREEDY, [9] * 17, 17, num_draft_tokens=0)
    list(generator.generate(enumerate(build_requests([5] * 17, max_tokens=4)), batch_sizes.append))
    assert batch_sizes == [16, 1, 17, 17, 17]


def test_packed_copies_count_towards_free_bytes():
    runner = build_qwen3_runner()
    for free_bytes in (200_000, 8_000_000):
        executor = build_generator(
            runner, GREEDY, [BLOCK_SIZE] * 2000, 128, free_bytes
        ).generation_runner
        weights = executor.runner.weights
        layers = map(weights.get_layer, range(weights.num_layers))
        linears = [item for layer in layers for item in list_projections(layer)]
        linears.append(executor.runner.packed_lm_head)
        copies = [linear.weight for linear in linears if linear.weight.is_mkldnn]
        allocated = [*copies, *executor.kv_cache.keys, *executor.kv_cache.values]
        assert sum(tensor.numel() * tensor.itemsize for tensor in allocated) <= free_bytes


def test_packing_in_place_frees_the_weights_and_keeps_the_output():
    model, requests = build_tiny_model("llama_biases"), build_requests([5, 9], max_tokens=4)
    weight = model.model.layers[0].mlp.up_proj.weight = model.model.layers[1].mlp.up_proj.weight
    runner, original = build_runners(model)[1], weight.clone()
    expected = generate_tokens(runner, requests)
    assert torch.equal(weight, original)
    packed_runner = runner.pack_weights_in_place()
    assert len(packed_runner.weights.get_layer(0).qkv_proj) == 1
    assert generate_tokens(packed_runner, requests) == expected
    assert weight.numel() == 0


@pytest.mark.slow
def test_samples_depend_only_on_their_seed():
    padded, native = build_runners(build_tiny_model("qwen3"))
    requests = build_requests([5, 5, 9, 70, 3], max_tokens=40)
    requests[1] = requests[0]._replace(seed=2**64 - 1)
    sampling = SamplingParams(0.9, 0.95, 50)
    expected = generate_tokens(native, requests, sampling)
    assert expected[0] != expected[1]
    actual = generate_tokens(native, requests[::-1], sampling, max_num_seqs=2, free_bytes=0)
    assert actual == expected[::-1]
    assert generate_tokens(padded, requests, sampling) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "head_dim", "group_size"), [("qwen3", 128, 2), ("llama3_rope", 64, 3)]
)
def test_triton_kernels_generate_the_reference_tokens(architecture, head_dim, group_size):
    model = build_tiny_model(
        architecture, head_dim=head_dim, num_attention_heads=2 * group_size, hidden_size=96
    )
    runner = NativeDecoderRunner(get_weights(model), get_triton_operators(torch.float32))
    requests = build_requests([2, 60], max_tokens=4, prefix_length=66)
    assert check_decoding(runner) is None
    expected = generate_reference(model, requests)
    for count in (0, 3):
        assert generate_tokens(runner, requests, num_draft_tokens=count) == expected


@pytest.mark.slow
def test_replayed_steps_generate_the_reference_tokens(monkeypatch):
    """A GPU replays CUDA graphs. Elsewhere, a replay reruns the step on its static inputs."""
    is_cuda = DEVICE.type == "cuda"
    ops = get_triton_operators(torch.float32) if is_cuda else Operators(DEVICE, torch.float32)
    capture, captured_shapes = ops.build_graph_capture() or (lambda forward: forward), []

    def record_capture(forward):
        captured_shapes.append(forward.args[-1].shape)
        forward()  # as the warm-up does
        return capture(forward)

    monkeypatch.setattr(type(ops), "build_graph_capture", lambda _: record_capture)
    model = build_tiny_model("qwen3")
    requests = [
        request._replace(max_tokens=3 + 2 * index)
        for index, request in enumerate(build_requests(range(2, 42, 2), 0, prefix_length=66))
    ]
    runner = NativeDecoderRunner(get_weights(model), ops)
    actual = generate_tokens(runner, requests, max_num_seqs=18, num_draft_tokens=1)
    assert actual == generate_reference(model, requests)
    assert captured_shapes == sorted(set(captured_shapes), reverse=True)
    assert captured_shapes[:3] == [(32,), (16,), (8,)]


def test_steps_that_cannot_be_captured_run_without_graphs(monkeypatch):
    monkeypatch.setattr(Operators, "build_graph_capture", lambda _: lambda forward: None)
    model, requests = build_tiny_model("qwen3"), build_requests([2, 9], max_tokens=4)
    runner = NativeDecoderRunner(get_weights(model), Operators(DEVICE, torch.float32))
    assert generate_tokens(runner, requests) == generate_reference(model, requests)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
@pytest.mark.parametrize("synchronizes", [False, True])
def test_custom_modules_are_captured_unless_they_synchronize(architecture, synchronizes):
    model, requests = build_tiny_model(architecture), build_requests([2, 9], max_tokens=6)
    mlp = model.model.layers[1].mlp
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj)
    if synchronizes:
        mlp.up_proj.register_forward_hook(lambda _, __, output: output + 0 * output.sum().item())
    runner = replace(build_runners(model)[1], ops=get_triton_operators(torch.float32))
    with patch.object(torch.cuda, "graph", wraps=torch.cuda.graph) as graph:
        assert generate_tokens(runner, requests) == generate_reference(model, requests)
    assert graph.called != synchronizes
