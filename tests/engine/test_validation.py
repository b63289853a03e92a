"""Validation detects injected faults, and the run then falls back and reports the reason."""

import dataclasses
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rfs_dist import evaluate
from rfs_dist.engine.attention.paged import EmbeddingBagPagedAttention
from rfs_dist.engine.attention.tree import TreeAttention
from rfs_dist.engine.ops import Operators, cpu
from rfs_dist.engine.runners import tree as tree_runner
from rfs_dist.engine.runners.attention_override import AttentionOverrideRunner
from rfs_dist.engine.runners.generation import GenerationRunner
from rfs_dist.engine.runners.native_decoder import NativeDecoderRunner
from rfs_dist.engine.selection import select_operators
from rfs_dist.engine.validation import RunnerValidator, check_decoding, describe_mismatch
from rfs_dist.requests import LogprobRequest
from tests.support.architectures import (
    DEVICE,
    adapt_module,
    build_tiny_model,
    compute_reference_scores,
    get_triton_operators,
    get_weights,
    score_requests,
    select_runner_for_module,
)
from tests.support.inputs import get_sample_scores, load_test_examples


def patch_result(monkeypatch, name, transform):
    original = getattr(tree_runner, name)
    monkeypatch.setattr(tree_runner, name, lambda *arguments: transform(original(*arguments)))


def ignore_strides(monkeypatch):
    """After the first tile, read row-major values as if they were head-major."""
    store_kv = TreeAttention.store_kv

    def store_permuted(self, metadata, layer_index, keys, values, start_row):
        tail = values[metadata.tile_size :]
        tail.copy_(tail.clone().view(tail.shape[1], len(tail), keys.shape[2]).transpose(0, 1))
        store_kv(self, metadata, layer_index, keys, values, start_row)

    monkeypatch.setattr(TreeAttention, "store_kv", store_permuted)


def drop_an_ancestor(monkeypatch):
    def mask_key(tiles):
        tiles.key_table[2, tiles.key_offsets[1] + 41] = 0  # only in the second tile
        return tiles

    patch_result(monkeypatch, "build_attention_tiles", mask_key)


def unmask_an_adjacent_root(monkeypatch):
    def extend_row_range(tiles):
        tiles.key_table[2, tiles.key_table[3] == 0] += tiles.tile_size
        return tiles

    patch_result(monkeypatch, "build_attention_tiles", extend_row_range)


def use_rows_as_positions(monkeypatch):
    patch_result(
        monkeypatch,
        "build_prefix_tree",
        lambda tree: dataclasses.replace(tree, depth=np.arange(len(tree))),
    )


def shift_one_position(monkeypatch):
    def increment_depth(tree):
        tree.depth[80] += 1
        return tree

    patch_result(monkeypatch, "build_prefix_tree", increment_depth)


@pytest.fixture(scope="module")
def validate_real_model(hub_model):
    directory = hub_model("HuggingFaceTB/SmolLM2-135M")
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).to(DEVICE)
    loaded, operators = adapt_module(model), select_operators(DEVICE, model.dtype, "auto")
    validator = RunnerValidator(loaded, operators.torch.tile_size)

    @torch.no_grad()
    def validate():
        return validator.check_runner(NativeDecoderRunner(get_weights(model), operators.preferred))

    assert validate() is None
    return validate


@pytest.fixture(scope="module")
def pythia_float32(hub_model):
    directory = hub_model("EleutherAI/pythia-160m")
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).to(DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        ignore_strides,
        drop_an_ancestor,
        unmask_an_adjacent_root,
        use_rows_as_positions,
        shift_one_position,
    ],
)
def test_a_fault_is_detected_in_bfloat16_on_real_weights(fault, validate_real_model, monkeypatch):
    fault(monkeypatch)
    assert "differs from" in (validate_real_model() or "")


def test_one_outlier_does_not_increase_the_tolerance():
    expected = torch.cat([torch.linspace(-15, -5, 23), torch.tensor([-800.0])])
    assert describe_mismatch(expected + 0.1, expected, torch.bfloat16, "it") is None
    failure = describe_mismatch(expected + 1, expected, torch.bfloat16, "it")
    assert failure == "output differs from it: rms_error=1, tolerance=0.48"


def test_a_model_with_large_rounding_noise_passes_and_is_closer_to_float32(
    hub_model, pythia_float32
):
    directory = hub_model("EleutherAI/pythia-160m")
    half = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).to(DEVICE)
    # Real text: on random tokens, rounding moves this model by tens of nats on any runner.
    selection, encode = (
        select_runner_for_module(half, half.dtype),
        AutoTokenizer.from_pretrained(directory).encode,
    )
    requests = [
        LogprobRequest(
            np.array(encode(f"Question: {example.question}\nAnswer:") + continuation, np.int32),
            len(continuation),
        )
        for example in load_test_examples("sample")[:4]
        for continuation in (encode(f" {choice}") for choice in example.choices[:2])
    ]
    expected = np.array(compute_reference_scores(pythia_float32, requests))
    actual, half_reference = (
        score_requests(selection.runner, requests),
        compute_reference_scores(half, requests),
    )
    assert selection.name == "shared"
    assert np.abs(actual - expected).mean() < np.abs(half_reference - expected).mean() / 2


@pytest.mark.slow
def test_float32_rounding_is_distinguished_from_a_fault(pythia_float32, monkeypatch):
    loaded = adapt_module(pythia_float32)
    operators = select_operators(DEVICE, torch.float32, "auto")
    validator = RunnerValidator(loaded, operators.torch.tile_size)
    runner = AttentionOverrideRunner(loaded, loaded.build_override_model(), operators.preferred)
    assert validator.check_runner(runner) is None
    # Only the comparison of the whole model remains.
    monkeypatch.setattr(validator, "_check_tree_attention", lambda _: None)
    shift_one_position(monkeypatch)
    assert "the model's own forward" in validator.check_runner(runner)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_faulty_native_decoder_falls_back_to_padded_batches(book_dir, dtype, monkeypatch, capsys):
    options = {"local_dir": book_dir, "data": "sample", "dtype": dtype, "kernels": "torch"}
    expected = evaluate(**options)
    build_rope = Operators.build_rope
    monkeypatch.setattr(Operators, "build_rope", lambda self, cos, sin: build_rope(self, cos, -sin))
    actual = evaluate(**options)
    assert (expected.execution["path"], actual.execution["path"]) == ("tuned", "plain")
    assert "failed validation" in capsys.readouterr().err
    tolerance = 1e-3 if dtype == "float32" else 0.1
    np.testing.assert_allclose(
        get_sample_scores(actual), get_sample_scores(expected), atol=tolerance
    )


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["wrong", "no compiler", "no import"])
def test_faulty_triton_kernels_fall_back_to_torch(fault, book_dir, monkeypatch, capsys):
    ops_class = type(get_triton_operators(torch.float32))

    def swiglu(self, x, gate_up_proj):
        if fault == "no compiler":
            raise FileNotFoundError("gcc")
        return gate_up_proj[1](x)

    monkeypatch.setattr(ops_class, "swiglu", swiglu)
    if fault == "no import":
        monkeypatch.setitem(sys.modules, ops_class.__module__, None)
    options = {"local_dir": book_dir, "data": "sample", "limit": 2}
    result = evaluate(kernels="triton", **options)
    assert (result.execution["path"], result.execution["kernels"]) == ("tuned", "torch")
    reason = result.execution["why_not_triton"]
    assert {"wrong": "differs", "no compiler": "gcc", "no import": "importing"}[fault] in reason
    assert reason in capsys.readouterr().err
    assert result.samples == evaluate(kernels="torch", **options).samples


def test_a_torch_without_the_private_operators_still_scores(book_dir, monkeypatch):
    options = {"local_dir": book_dir, "data": "sample", "limit": 2, "device": "cpu"}
    expected = get_sample_scores(evaluate(**options))
    monkeypatch.setattr(cpu.torch.ops, "mkldnn", object())
    result = evaluate(**options)
    assert result.execution["path"] == "tuned"
    np.testing.assert_allclose(get_sample_scores(result), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("positions", "expected"), [(128, "shared"), (54, "shared"), (53, "plain")]
)
def test_probes_fit_a_short_position_table(positions, expected):
    selection = select_runner_for_module(
        build_tiny_model("gpt2", n_positions=positions), may_generate=True
    )
    assert selection.name == expected and "raised" not in str(selection.fallback_reasons)


def capture_once(forward):
    output = forward()
    return lambda: output


def test_a_graph_replay_that_ignores_its_inputs_is_detected(monkeypatch):
    weights = get_weights(build_tiny_model("qwen3"))
    runner = NativeDecoderRunner(weights, Operators(DEVICE, torch.float32))
    monkeypatch.setattr(Operators, "build_graph_capture", lambda _: lambda forward: forward)
    assert check_decoding(runner) is None
    monkeypatch.setattr(Operators, "build_graph_capture", lambda _: capture_once)
    assert "differs" in check_decoding(runner)


@pytest.mark.parametrize("fault", ["a lost block", "a wrong position"])
def test_a_decoding_fault_is_detected_in_bfloat16(fault, monkeypatch):
    weights = get_weights(build_tiny_model("qwen3", torch.bfloat16))
    runner = NativeDecoderRunner(weights, Operators(DEVICE, torch.bfloat16))
    prepare_metadata, decode = EmbeddingBagPagedAttention.prepare_metadata, GenerationRunner.decode
    assert check_decoding(runner) is None

    def prepare_wrong_blocks(self, kv_cache, block_tables, positions):
        block_tables = torch.maximum(block_tables, block_tables[:, :1])
        return prepare_metadata(self, kv_cache, block_tables, positions)

    def compute_shifted_rope(positions):
        return weights.compute_rope(positions + 1)

    def decode_shifted(self, *args):
        shifted = dataclasses.replace(weights, compute_rope=compute_shifted_rope)
        self.runner = dataclasses.replace(runner, weights=shifted)
        token_ids, self.runner = decode(self, *args), runner
        return token_ids

    if fault == "a lost block":
        monkeypatch.setattr(EmbeddingBagPagedAttention, "prepare_metadata", prepare_wrong_blocks)
    else:
        monkeypatch.setattr(GenerationRunner, "decode", decode_shifted)
    assert "differs" in check_decoding(runner)
