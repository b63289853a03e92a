"""Every runner, against each model's forward pass on one sequence at a time."""

import numpy as np
import pytest
import torch
import transformers
from reasoning_from_scratch import qwen3_batched, qwen3_optimized

from rfs_dist import EvaluationError
from rfs_dist.engine.ops import Operators
from rfs_dist.engine.ops.cpu import CpuOperators
from rfs_dist.engine.prefix_tree import build_prefix_tree
from rfs_dist.engine.runners.native_decoder import NativeDecoderRunner
from rfs_dist.engine.runners.padded_batch import PaddedBatchRunner
from rfs_dist.engine.selection import select_torch_operators
from rfs_dist.requests import LogprobRequest
from tests.support.architectures import (
    ARCHITECTURES,
    DECODER,
    DEVICE,
    build_branching_requests,
    build_runners,
    build_tiny_model,
    compute_reference_scores,
    get_triton_operators,
    get_weights,
    score_requests,
    select_runner_for_module,
)
from tests.support.models import TINY_BOOK_CONFIG, build_book_model, randomize_weights


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_scores_match_the_reference(architecture):
    model, requests = build_tiny_model(architecture), build_branching_requests(5)
    selection = select_runner_for_module(model, may_generate=True)
    assert selection.name == ARCHITECTURES[architecture][2], selection.fallback_reasons
    expected = compute_reference_scores(model, requests)
    for runner in (
        PaddedBatchRunner(selection.runner.model, selection.runner.ops),
        selection.runner,
    ):
        assert score_requests(runner, requests) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gemma2", "gpt_oss", "latent"])
def test_attention_override_with_triton_kernels(architecture):
    model, requests = build_tiny_model(architecture), build_branching_requests(3)
    selection = select_runner_for_module(
        model, triton=get_triton_operators(torch.float32), may_generate=True
    )
    assert (selection.name, selection.runner.ops.kernel_library) == ("shared", "triton"), selection
    assert score_requests(selection.runner, requests) == pytest.approx(
        compute_reference_scores(model, requests), abs=1e-3
    )


@pytest.mark.parametrize("module", [qwen3_batched, qwen3_optimized])
def test_the_books_other_classes_use_the_native_decoder(module):
    model = randomize_weights(module.Qwen3Model(TINY_BOOK_CONFIG), 0, 1.5).to(DEVICE)
    selection, requests = select_runner_for_module(model), build_branching_requests(2)
    assert selection.name == "tuned", selection.fallback_reasons
    assert score_requests(selection.runner, requests) == pytest.approx(
        compute_reference_scores(model, requests), abs=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["neox", "qwen3_5"])
def test_prefixes_and_prompts_are_computed_about_once(architecture):
    model, token_counts = build_tiny_model(architecture), []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: token_counts.append(ids[0].numel())
    )
    requests = (
        build_branching_requests(12, prefix_length=200)
        + build_branching_requests(9, prefix_length=150, seed=1)
        + build_branching_requests(2, 0, 2)
    )
    runner, expected = build_runners(model)[1], compute_reference_scores(model, requests)
    token_counts.clear()
    assert score_requests(runner, requests) == pytest.approx(expected, abs=1e-3)
    assert sum(token_counts) < 1.5 * len(build_prefix_tree(requests))


def test_an_ignored_recurrent_state_is_detected_despite_a_small_effect():
    model = build_tiny_model("mamba", torch.bfloat16)
    for layer in model.backbone.layers:
        layer.mixer.D *= 1000  # the skip connection now dominates the state
    assert "forgets" in select_runner_for_module(model, torch.bfloat16).fallback_reasons["cached"]


def test_a_position_offset_is_detected_despite_a_small_effect():
    config = transformers.AutoConfig.for_model("roberta", **DECODER, is_decoder=True)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    assert (
        "start at zero"
        in select_runner_for_module(model.to(DEVICE), model.dtype).fallback_reasons["shared"]
    )


def test_a_cache_that_reorders_rows_wrongly_is_not_used(monkeypatch):
    reorder = transformers.Cache.reorder_cache
    monkeypatch.setattr(
        transformers.Cache, "reorder_cache", lambda cache, rows: reorder(cache, rows * 0)
    )
    assert (
        "differs"
        in select_runner_for_module(build_tiny_model("qwen3_5")).fallback_reasons["cached"]
    )


def test_attention_override_does_not_modify_the_model_or_its_config():
    model = build_tiny_model("gemma3")
    original = model.config.to_dict(), model.config._attn_implementation
    score_requests(build_runners(model)[1], build_branching_requests(1))
    assert (model.config.to_dict(), model.config._attn_implementation) == original
    assert not model.lm_head._forward_pre_hooks


@pytest.mark.parametrize("build_ops", [Operators, CpuOperators, select_torch_operators])
def test_every_set_of_operators_on_a_tree_of_several_chunks(build_ops):
    device = torch.device("cpu") if build_ops is CpuOperators else DEVICE
    model, requests = build_book_model().to(device), build_branching_requests(70, prefix_length=200)
    runner = NativeDecoderRunner(get_weights(model), build_ops(device, torch.float32))
    expected = compute_reference_scores(model, requests[::7])
    assert score_requests(runner, requests)[::7] == pytest.approx(expected, abs=1e-3)


def test_execute_never_synchronizes_with_the_device():
    # Meta tensors hold no values, so any synchronization raises.
    weights = get_weights(build_book_model().to("meta"))
    runner = NativeDecoderRunner(weights, Operators(torch.device("meta"), torch.float32))
    assert runner.prepare(build_branching_requests(400))().shape == (11 * 400,)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "logit_scaling", "alibi"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_close_and_never_ties(architecture, dtype):
    model = build_tiny_model(architecture, dtype)
    selection = select_runner_for_module(model, dtype)
    assert selection.name == ARCHITECTURES[architecture][2]
    context = build_branching_requests(1)[0].inputs
    requests = [LogprobRequest(np.append(context, np.int32(token)), 1) for token in range(300)]
    actual = score_requests(selection.runner, requests)
    assert len(set(actual)) == 300
    assert actual[:20] == pytest.approx(
        compute_reference_scores(model.float(), requests[:20]), abs=0.15
    )


def test_padded_runner_computes_a_prompt_once_for_single_token_choices():
    model, shapes = build_tiny_model("gpt2"), []
    padded_runner, _ = build_runners(model)
    model.transformer.wte.register_forward_hook(lambda _, args, __: shapes.append(args[0].shape))
    model.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape))
    score_requests(padded_runner, build_branching_requests(1)[:2])
    assert shapes == [(1, 58), (1, 1, 300)]


def inject_error(monkeypatch, max_batch_size, error):
    prepare = NativeDecoderRunner.prepare

    def raise_error():
        raise error

    monkeypatch.setattr(
        NativeDecoderRunner,
        "prepare",
        lambda self, batch: raise_error if len(batch) > max_batch_size else prepare(self, batch),
    )


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_out_of_memory_splits_the_batch(error, monkeypatch):
    model, requests = build_tiny_model("qwen3"), build_branching_requests(5)
    runner = build_runners(model)[1]
    inject_error(monkeypatch, 3, error)
    assert score_requests(runner, requests) == pytest.approx(
        compute_reference_scores(model, requests), abs=1e-3
    )
    inject_error(monkeypatch, 0, error)
    with pytest.raises(EvaluationError, match="Out of memory on a single prompt"):
        score_requests(runner, requests)
