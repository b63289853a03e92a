"""The Triton operators: on a GPU if there is one, and otherwise under Triton's interpreter."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from rfs_dist import EvaluationError, evaluate
from rfs_dist.engine.kv_cache import KVCache, SlotMapping
from rfs_dist.engine.model import ModelDimensions, RMSNormParams
from rfs_dist.engine.ops import Qkv
from rfs_dist.engine.runners.native_decoder import NativeDecoderRunner
from tests.support.architectures import (
    DEVICE,
    build_branching_requests,
    build_tiny_model,
    compute_reference_scores,
    get_triton_operators,
    get_weights,
    score_requests,
)
from tests.support.inputs import get_sample_scores

HALF = torch.float16


def draw_tensor(*shape, dtype=HALF):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def assert_rounded_once(actual, exact):
    torch.testing.assert_close(actual, exact.to(HALF), rtol=1.1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "head_dim", "group_size"),
    [
        ("qwen3", 128, 2),
        ("qwen3", 64, 1),
        ("llama3_rope", 64, 3),
        ("llama_biases", 128, 1),
        ("smollm3", 64, 2),
    ],
)
def test_the_decoder_matches_the_reference(architecture, head_dim, group_size):
    model = build_tiny_model(
        architecture, head_dim=head_dim, num_attention_heads=2 * group_size, hidden_size=96
    )
    requests = build_branching_requests(5, prefix_length=75)
    runner = NativeDecoderRunner(get_weights(model), get_triton_operators(torch.float32))
    assert score_requests(runner, requests) == pytest.approx(
        compute_reference_scores(model, requests), abs=1e-3
    )


@pytest.mark.slow
def test_a_few_shot_run_reports_its_kernels(book_dir, capsys):
    get_triton_operators(torch.float32)
    options = {
        "local_dir": book_dir,
        "data": "sample",
        "subsets": "astronomy",
        "limit": 3,
        "shots": 2,
    }
    results = [evaluate(kernels=kernels, **options) for kernels in ("torch", "triton")]
    assert [result.execution["kernels"] for result in results] == ["torch", "triton"]
    assert "with triton kernels" in capsys.readouterr().err
    np.testing.assert_allclose(*map(get_sample_scores, results), atol=1e-3)


def test_a_cpu_runs_triton_only_under_the_interpreter(book_dir, monkeypatch):
    get_triton_operators(torch.float32)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(EvaluationError, match="needs a GPU"):
        evaluate(local_dir=book_dir, data="sample", device="cpu", kernels="triton")


@pytest.mark.parametrize("size", [96, 1024, 5120])
@pytest.mark.parametrize("scale_dtype", [HALF, torch.float32])
def test_add_and_norm(size, scale_dtype):
    x, update, norm = (
        draw_tensor(7, size),
        draw_tensor(8, size)[1:],
        RMSNormParams(draw_tensor(size, dtype=scale_dtype), 0.1),
    )
    total = x + update
    expected = functional.rms_norm(total.float(), (size,), norm.scale.float(), norm.eps)
    residual, normed = get_triton_operators(HALF).add_and_norm(x, torch.clone, update, norm)
    assert torch.equal(residual, total)
    assert_rounded_once(normed, expected)
    assert torch.equal(get_triton_operators(HALF).rms_norm(total, norm), normed)


@pytest.mark.parametrize("size", [64, 80, 128])
@pytest.mark.parametrize(("has_norm", "has_rope"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("has_cache", [False, True])
def test_norm_and_rotate(size, has_norm, has_rope, has_cache):
    ops, angles = get_triton_operators(HALF), draw_tensor(19, size // 2).float()
    qkv = Qkv(*draw_tensor(19, 12, size).split([6, 3, 3], 1))
    norms = [RMSNormParams(draw_tensor(size + n)[n:], n / 10) if has_norm else None for n in (1, 8)]
    expected = [tensor.float() for tensor in qkv]
    for index, norm in enumerate(norms):
        if norm:
            scale = norm.scale.float()
            expected[index] = functional.rms_norm(expected[index], (size,), scale, norm.eps)
        if has_rope:
            rotated = torch.complex(*expected[index].chunk(2, -1)) * torch.exp(1j * angles)[:, None]
            expected[index] = torch.cat([rotated.real, rotated.imag], -1)
    rope = ops.build_rope(angles.cos(), angles.sin()) if has_rope else None
    cache = KVCache.allocate([ModelDimensions(0, 6, 3, size, False)], 3, HALF, DEVICE, False)
    indices = torch.arange(19, device=DEVICE)
    slots = cache.get_slots(0, SlotMapping(indices % 3, 3 * indices)) if has_cache else None
    queries, keys, values = ops.norm_and_rotate(qkv, norms, rope, slots)
    actual = (queries, *slots.load()) if has_cache else (queries, keys, values)
    for pair in zip(actual, expected, strict=True):
        assert_rounded_once(*pair)


@pytest.mark.parametrize("is_merged", [False, True])
def test_swiglu(is_merged):
    gate, up = draw_tensor(33, 600) * 8, draw_tensor(34, 600)[1:]
    expected = functional.silu(gate.float()) * up.float()
    projections = [lambda x: torch.cat([x, up], 1)] if is_merged else [torch.clone, lambda _: up]
    assert_rounded_once(get_triton_operators(HALF).swiglu(gate, projections), expected)


@pytest.mark.parametrize(("vocab_size", "num_states"), [(50, 16), (2500, 80)])
def test_reduce_logits(vocab_size, num_states):
    logits = draw_tensor(vocab_size, num_states) * 40  # large enough to overflow exp
    actual = get_triton_operators(HALF).reduce_logits(logits).logsumexp(0)
    torch.testing.assert_close(actual, logits.float().logsumexp(0), rtol=0, atol=3e-5)
