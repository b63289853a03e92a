"""Reference implementations of greedy generation, for one sequence at a time."""

import torch
from reasoning_from_scratch.ch02 import generate_text_basic_stream_cache


def generate_with_book(model, context, max_tokens, eos_token_id=None):
    token_ids = torch.tensor([list(context)], device=next(model.parameters()).device)
    tokens = generate_text_basic_stream_cache(model, token_ids, max_tokens, eos_token_id)
    return [token.item() for token in tokens]


def generate_with_transformers(model, context, max_tokens, **options):
    token_ids = torch.tensor([list(context)], device=model.device)
    output = model.generate(
        token_ids,
        attention_mask=torch.ones_like(token_ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        **options,
    )
    return output[0, len(context) :].tolist()


@torch.no_grad()
def generate_with_forward(model, context, max_tokens):
    """Generate with one full forward pass for each token, and no KV cache."""
    token_ids = list(map(int, context))
    for _ in range(max_tokens):
        output = model(torch.tensor([token_ids], device=next(model.parameters()).device))
        token_ids.append(int(getattr(output, "logits", output)[0, -1].argmax()))
    return token_ids[len(context) :]


def get_completion_texts(result):
    return [[completion["text"] for completion in sample.completions] for sample in result.samples]
