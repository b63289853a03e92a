"""Tiny models of many architectures, branching requests, and helpers that score them."""

import numpy as np
import pytest
import torch
import transformers

from rfs_dist.engine.ops import Operators
from rfs_dist.engine.runners.padded_batch import PaddedBatchRunner
from rfs_dist.engine.scoring import score_batches
from rfs_dist.engine.selection import (
    OperatorSelection,
    select_operators,
    select_runner,
    select_torch_operators,
)
from rfs_dist.models import book, pretrained
from rfs_dist.models.devices import choose_device
from rfs_dist.requests import LogprobRequest
from tests.support.models import randomize_weights
from tests.support.references import compute_summed_logprob

DEVICE = choose_device("auto")
BASE_CONFIG = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 2}
DECODER = {
    **BASE_CONFIG,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
DECODER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 512}
SCALED_ROPE = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    **SCALED_ROPE,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    **SCALED_ROPE,
}
# Every window is shorter than the prompts.
WINDOWED = {**DECODER, "sliding_window": 40}
GEMMA = {**WINDOWED, "head_dim": 16, "query_pre_attn_scalar": 9}
ALTERNATING_LAYERS = ["sliding_attention", "full_attention"]
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
MLA |= {"v_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 1}
MLA |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
CHUNKED_ATTENTION = {
    "attention_chunk_size": 40,
    "intermediate_size_mlp": 96,
    "num_local_experts": 2,
}
BAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"]}
# For each name: the `model_type`, the options of its config, and the runner that it must get.
ARCHITECTURES = {
    "llama3_rope": ("llama", {**DECODER, "rope_parameters": LLAMA3_ROPE}, "tuned"),
    "llama_biases": ("llama", {**DECODER, "attention_bias": True, "mlp_bias": True}, "tuned"),
    "yarn": (
        "qwen3",
        {**DECODER, "rope_parameters": {"rope_type": "yarn", **SCALED_ROPE}},
        "tuned",
    ),
    "linear_rope": (
        "llama",
        {**DECODER, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        "tuned",
    ),
    "dynamic_rope": (
        "llama",
        {**DECODER, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
        "tuned",
    ),
    "qwen2": ("qwen2", DECODER, "tuned"),
    "qwen3": ("qwen3", {**DECODER, "head_dim": 32, "tie_word_embeddings": True}, "tuned"),
    "smollm3": ("smollm3", {**DECODER, "no_rope_layer_interval": 2}, "tuned"),
    "mistral": ("mistral", {**DECODER, "sliding_window": None}, "tuned"),
    "mistral_window": ("mistral", WINDOWED, "shared"),
    "qwen2_window": (
        "qwen2",
        {**WINDOWED, "use_sliding_window": True, "max_window_layers": 1},
        "shared",
    ),
    "longrope": ("llama", {**DECODER, "rope_parameters": LONG_ROPE}, "shared"),
    "gemma2": (
        "gemma2",
        {**GEMMA, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
        "shared",
    ),
    "gemma3": ("gemma3_text", {**GEMMA, "layer_types": ALTERNATING_LAYERS}, "shared"),
    "phi3": ("phi3", WINDOWED, "shared"),
    "head_bias": ("phi", DECODER, "shared"),
    "olmo2": ("olmo2", DECODER, "shared"),
    "gpt2": ("gpt2", {**BASE_CONFIG, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}, "shared"),
    "neox": ("gpt_neox", DECODER, "shared"),
    "starcoder2": ("starcoder2", WINDOWED, "shared"),
    "logit_scaling": ("granite", {**DECODER, "logits_scaling": 3.0}, "shared"),
    "cohere": ("cohere", {**DECODER, "logit_scale": 0.5}, "shared"),
    "mixtral": ("mixtral", {**WINDOWED, "num_local_experts": 4}, "shared"),
    "qwen3_moe": ("qwen3_moe", {**DECODER, **MOE, "num_experts": 4}, "shared"),
    "qwen2_moe": (
        "qwen2_moe",
        {**DECODER, **MOE, "num_experts": 4, "shared_expert_intermediate_size": 32},
        "shared",
    ),
    "gpt_oss": ("gpt_oss", {**WINDOWED, "head_dim": 16, "num_local_experts": 6}, "shared"),
    "latent": ("deepseek_v3", {**DECODER, **MOE, **MLA}, "shared"),
    "chunked": ("llama4_text", {**DECODER, **CHUNKED_ATTENTION}, "cached"),
    "alibi": ("bloom", {**BASE_CONFIG, "n_head": 4}, "cached"),
    "mamba2": (
        "mamba2",
        {
            **BASE_CONFIG,
            "num_heads": 8,
            "head_dim": 16,
            "n_groups": 2,
            "state_size": 8,
            "chunk_size": 16,
        },
        "cached",
    ),
    "qwen3_5": ("qwen3_5_text", {**DECODER, **DELTA_NET}, "cached"),
    "bamba": ("bamba", {**DECODER, **BAMBA}, "cached"),
    "convolved": ("lfm2", {**DECODER, "layer_types": ["conv", "full_attention"]}, "cached"),
    "mamba": ("mamba", {**BASE_CONFIG, "state_size": 4}, "plain"),
    "rwkv": ("rwkv", BASE_CONFIG, "plain"),
}


def build_tiny_model(architecture, dtype=torch.float32, **overrides):
    model_type, options, _ = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(model_type, **options | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return randomize_weights(model, seed=1, gain=1.5).to(DEVICE).requires_grad_(False)


def build_branching_requests(num_prompts, prefix_length=50, seed=0):
    """Return requests with a common prefix, prompts of various lengths, and four choices each."""
    rng = np.random.default_rng(seed)

    def draw_tokens(count):
        return rng.integers(3, 300, count, dtype=np.int32)

    prefix, requests = draw_tokens(prefix_length), []
    for index in range(num_prompts):
        context = np.concatenate([prefix, draw_tokens(8 + index * 7 % 40)])
        for length in (1, 1, 3, 6):
            requests.append(LogprobRequest(np.concatenate([context, draw_tokens(length)]), length))
    return requests


def adapt_module(module):
    """Return the `LoadedModel` of a transformers model or of one of the book's."""
    return (book if hasattr(module, "cfg") else pretrained).adapt_model(module)


def get_weights(module):
    return adapt_module(module).get_decoder_weights()


def select_runner_for_module(module, dtype=torch.float32, triton=None, may_generate=False):
    operators = OperatorSelection(select_torch_operators(DEVICE, dtype), triton)
    return select_runner(adapt_module(module), operators, may_generate, lambda check: check())


def build_runners(module, dtype=torch.float32):
    """Return the padded-batch runner and the fastest runner of `module`."""
    selection = select_runner_for_module(module, dtype)
    fastest = selection.runner
    return PaddedBatchRunner(fastest.model, fastest.ops), fastest


def score_requests(runner, requests):
    """Return the total log-probability of each of `requests`."""
    [(_, logprobs)] = score_batches(runner, [(None, requests)])
    starts = np.cumsum([0, *(request.num_scored_tokens for request in requests[:-1])])
    return np.add.reduceat(logprobs, starts)


def compute_reference_scores(module, requests):
    return [compute_summed_logprob(module, *request) for request in requests]


def get_triton_operators(dtype):
    """Return the Triton operators, or skip the test where they cannot run."""
    pytest.importorskip("triton")
    if DEVICE.type == "mps":
        pytest.skip("Triton does not run on MPS")
    ops = select_operators(DEVICE, dtype, "triton").triton
    assert isinstance(ops, Operators), ops
    return ops
