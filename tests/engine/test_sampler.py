"""Sampling and log-probabilities, against transformers' warpers and float64."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rfs_dist.engine.logprobs import compute_target_logprobs, gather_logprobs
from rfs_dist.engine.ops import WorkerPool
from rfs_dist.engine.sampler import Sampler, get_rng_offset
from rfs_dist.engine.scheduler import NON_FINITE_TOKEN_ID
from rfs_dist.engine.selection import select_torch_operators
from rfs_dist.requests import SamplingParams
from tests.support.architectures import DEVICE, get_triton_operators


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(1.0),
        SamplingParams(0.6, 0.9),
        SamplingParams(2.0, 0.95),
        SamplingParams(1.3, 0.8, 40),
    ],
)
@pytest.mark.parametrize("varied", ["seeds", "steps"])
def test_tokens_follow_their_probabilities(sampling, varied):
    logits, num_draws = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0)), 20_000
    warped = TopKLogitsWarper(sampling.top_k or 700)(None, logits / sampling.temperature)
    probs = TopPLogitsWarper(sampling.top_p)(None, warped).double().softmax(1)[0].numpy()
    expected = probs * num_draws
    seeds = np.random.default_rng(0).integers(2**64, size=num_draws, dtype=np.uint64).tolist()
    counters = [(seed, 0) if varied == "seeds" else (7, step) for step, seed in enumerate(seeds)]
    rng_offsets = torch.tensor([get_rng_offset(*counter) for counter in counters], device=DEVICE)
    logits = logits.to(DEVICE).expand(num_draws, -1)
    sampler = Sampler(sampling, select_torch_operators(DEVICE, logits.dtype))
    actual = np.bincount(sampler.sample(logits, rng_offsets).cpu(), minlength=700)
    assert not actual[expected == 0].any()
    is_common = expected >= 5
    bins = [np.append(counts[is_common], counts[~is_common].sum()) for counts in (actual, expected)]
    assert stats.chisquare(*(counts[bins[1] > 0] for counts in bins)).pvalue > 0.001


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_nan_logit_gives_the_non_finite_token_id(temperature):
    logits = torch.zeros(2, 300)
    logits[0, 299], logits[1, 200] = 1e4, torch.nan
    ops = select_torch_operators(logits.device, logits.dtype)
    token_ids = Sampler(SamplingParams(temperature), ops).sample(logits, torch.arange(2))
    assert token_ids.tolist() == [299, NON_FINITE_TOKEN_ID]


@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.95])
def test_the_top_p_kernel_keeps_the_tokens_that_transformers_keeps(top_p):
    scales = torch.tensor([[0.1], [3], [40]])
    logits = scales * torch.randn(3, 2500, generator=torch.Generator().manual_seed(0))
    probs = logits.softmax(1).to(DEVICE)
    cutoffs = get_triton_operators(torch.float32).compute_top_p_cutoff(probs, top_p)
    expected = TopPLogitsWarper(top_p)(None, logits.double()).isfinite()
    assert torch.equal((probs >= cutoffs).cpu(), expected)


@pytest.mark.parametrize("offset", [0, 800])  # Pythia's logits are this large
def test_small_terms_of_a_large_vocabulary_are_not_lost(offset):
    logits = torch.randn(32, 151936, generator=torch.Generator().manual_seed(0)) * 4 + offset
    indices = torch.arange(32), logits.argmax(1)
    errors = gather_logprobs(logits, *indices) - logits.double().log_softmax(1)[indices]
    assert errors.abs().max() < 1e-6


class TensorSizeRecorder(TorchDispatchMode):
    max_elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.max_elements = max(self.max_elements, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_target_logprobs_are_accurate_in_bfloat16_without_materializing_all_logits():
    generator = torch.Generator().manual_seed(0)
    lm_head = torch.randn(50_000, 64, generator=generator).bfloat16()
    targets = torch.arange(0, 50_000, 100)
    states = (lm_head[targets] * 0.4).bfloat16()  # logits near 25, which bfloat16 rounds by 0.06
    rows = torch.arange(len(states))
    expected = (states.double() @ lm_head.double().T).log_softmax(-1)[rows, targets]
    with TensorSizeRecorder() as recorder:
        ops = select_torch_operators(lm_head.device, lm_head.dtype)
        actual = compute_target_logprobs(ops, WorkerPool(), states, lm_head, rows, targets)
    assert actual.dtype == torch.float32
    assert (actual - expected).abs().max() < 5e-3
    assert recorder.max_elements <= len(states) * len(lm_head) / 10


def test_a_target_hundreds_of_nats_below_the_argmax():
    lm_head, states, targets = 40 * torch.randn(900, 16), torch.randn(3, 16), torch.arange(3)
    ops = select_torch_operators(lm_head.device, lm_head.dtype)
    actual = compute_target_logprobs(ops, WorkerPool(), states, lm_head, targets, targets)
    expected = (states @ lm_head.T).log_softmax(-1)[targets, targets]
    assert expected.min() < -200 and torch.allclose(actual, expected)
