"""A runner at the Qwen3-0.6B shape on meta tensors, and the batches that a GPU would get."""

import dataclasses

import torch
from reasoning_from_scratch.qwen3 import QWEN_CONFIG_06_B, Qwen3Model

from rfs_dist.config import EvalConfig
from rfs_dist.engine.ops.triton_operators import TritonOperators
from rfs_dist.engine.runners.native_decoder import NativeDecoderRunner
from rfs_dist.evaluation import batching
from rfs_dist.models import book
from tests.support.inputs import build_test_encoder, build_test_prompts


def build_meta_runner(num_layers=QWEN_CONFIG_06_B["n_layers"], operators_class=TritonOperators):
    with torch.device("meta"):
        model = Qwen3Model(QWEN_CONFIG_06_B).requires_grad_(False)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    weights = dataclasses.replace(
        book.adapt_model(model).get_decoder_weights(), num_layers=num_layers
    )
    return NativeDecoderRunner(weights, operators_class(torch.device("meta"), torch.bfloat16))


def generate_planned_requests(book_directory, data, protocol, shots=0):
    """Yield the requests of each batch that a GPU would get."""
    tokenizer, _ = book.BookLoader().find_tokenizer(None, EvalConfig(local_dir=str(book_directory)))
    prompts, encoder = (
        build_test_prompts(data, protocol, shots=shots),
        build_test_encoder(tokenizer, protocol),
    )
    for batch in batching.plan_batches(prompts, batching.CUDA_BATCH_BUDGET):
        encoded = encoder.encode([prompts[index] for index in batch.example_indices])
        yield encoded.requests
