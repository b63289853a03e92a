"""Saved one-layer models that always generate the same tokens, with a chosen chat template."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, TokenizersBackend

CHATML_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)
CHATML = CHATML_TURNS + "<|im_start|>assistant{{ '\\n' }}"


def build_byte_tokenizer(added_tokens=(), template=CHATML, eos_token="<|im_end|>", **options):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens([eos_token, "<|im_start|>", *added_tokens])
    return TokenizersBackend(
        tokenizer_object=backend, eos_token=eos_token, chat_template=template, **options
    )


def save_scripted_model(
    script, directory="model", extra_tokens=(), context_length=1024, **tokenizer_options
):
    """Save a model that generates `script`, one token for each text, after any other token."""
    tokenizer = build_byte_tokenizer([*script, *extra_tokens], **tokenizer_options)
    token_ids = tokenizer.convert_tokens_to_ids(list(script))
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=context_length,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(parameter.ndim == 1)
    state_indices = torch.zeros(len(tokenizer), dtype=torch.int64)
    state_indices[token_ids] = torch.arange(1, len(script) + 1)
    model.model.embed_tokens.weight.copy_(torch.eye(32)[state_indices])
    model.lm_head.weight[[*token_ids, tokenizer.eos_token_id], range(len(script) + 1)] = 10
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def save_rows(*rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name
