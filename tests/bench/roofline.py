"""The two terms of model FLOPs utilization (MFU): required FLOPs, and the peak FLOP/s."""

import time
from typing import NamedTuple

import numpy as np
import torch

from rfs_dist.config import EvalConfig
from rfs_dist.engine.prefix_tree import build_prefix_tree
from rfs_dist.engine.selection import select_torch_operators
from rfs_dist.models.loader import get_model_loader
from tests.support.inputs import build_test_encoder, build_test_prompts


class OperationCount(NamedTuple):
    token_count: int
    flop_count: float


def count_required_operations(config, **flags):
    """Count the work of an evaluation with `flags`, without padding or repeated prefixes."""
    eval_config = EvalConfig.from_keywords(**flags)
    name = next(iter(eval_config.model), None)
    tokenizer, context_length = get_model_loader(name, eval_config).find_tokenizer(
        name, eval_config
    )
    encoded = build_test_encoder(tokenizer, eval_config.protocol, context_length).encode(
        build_test_prompts(**flags)
    )
    tree = build_prefix_tree(encoded.requests)
    output_row_count = len(np.unique(tree.predicting_nodes))

    hidden_size, num_heads, num_layers = (
        config.hidden_size,
        config.num_attention_heads,
        config.num_hidden_layers,
    )
    head_dim = getattr(config, "head_dim", hidden_size // num_heads)
    kv_weight_count = 2 * hidden_size * getattr(config, "num_key_value_heads", num_heads) * head_dim
    is_gated = config.model_type not in ("gpt2", "gpt_neox")
    mlp_size = (2 + is_gated) * getattr(config, "intermediate_size", 4 * hidden_size)
    other_weight_count = 2 * hidden_size * num_heads * head_dim + hidden_size * mlp_size
    attention_multiply_count = 2 * num_heads * head_dim * int((tree.depth + 1).sum())
    # In the last layer, rows that predict no target need only the key and value projections.
    multiply_count = (
        len(tree) * (num_layers * kv_weight_count + (num_layers - 1) * other_weight_count)
        + output_row_count * other_weight_count
    )
    multiply_count += (
        num_layers - 1
    ) * attention_multiply_count + output_row_count * hidden_size * config.vocab_size
    return OperationCount(len(tree), 2.0 * multiply_count)


def measure_peak_flops(device, dtype):
    """Return the FLOP/s of the fastest available matmul, sustained for half a second."""
    shapes = [(1024, 1024, 3072), (2048, 2048, 2048)] if device.type == "cpu" else [(8192,) * 3]
    rates = []  # reading an element with `item` synchronizes the device
    for rows, inner_size, columns in shapes:
        x = torch.randn(rows, inner_size, device=device).to(dtype)
        weight = torch.randn(columns, inner_size, device=device).to(dtype)
        linear = select_torch_operators(device, dtype).build_linear(weight, None, packed=True)
        linear(x)[0, 0].item()
        matmul_count, start_time = 0, time.perf_counter()
        while time.perf_counter() - start_time < 0.5:
            [linear(x) for _ in range(4)][-1][0, 0].item()
            matmul_count += 4
        rates.append(
            2 * rows * inner_size * columns * matmul_count / (time.perf_counter() - start_time)
        )
    return max(rates)
