"""Build models with random weights, tokenizers and data sets for offline tests and benchmarks."""

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml
from reasoning_from_scratch.qwen3 import QWEN_CONFIG_06_B, Qwen3Model
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
TINY_BOOK_CONFIG = {
    **QWEN_CONFIG_06_B,
    "vocab_size": 1024,
    "emb_dim": 64,
    "n_heads": 4,
    "n_kv_groups": 2,
    "head_dim": 32,
    "hidden_dim": 96,
    "n_layers": 2,
    "dtype": torch.float32,
}


def train_qwen_style_tokenizer(examples, vocab_size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=QWEN_SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = (
        f"{example.question} {' '.join(example.choices)}\nAnswer: A B C D\n\n"
        for example in examples
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def randomize_weights(model, seed, gain=1.0):
    """Randomize all parameters of `model`, at a scale that exposes a wrong mask or position."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * gain * parameter.shape[-1] ** -0.5)
            else:
                parameter.copy_(0.2 * noise + ("bias" not in name))
    return model.eval()


def build_book_model(config=TINY_BOOK_CONFIG, seed=0, gain=1.5):
    return randomize_weights(Qwen3Model(config), seed, gain)


def convert_to_transformers(source_model):
    """Return transformers' Qwen3 with the weights of `source_model`, which is the book's."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    source_config = source_model.cfg
    config = Qwen3Config(
        vocab_size=source_config["vocab_size"],
        hidden_size=source_config["emb_dim"],
        intermediate_size=source_config["hidden_dim"],
        num_hidden_layers=source_config["n_layers"],
        num_attention_heads=source_config["n_heads"],
        num_key_value_heads=source_config["n_kv_groups"],
        head_dim=source_config["head_dim"],
        max_position_embeddings=source_config["context_length"],
        rope_parameters={"rope_type": "default", "rope_theta": source_config["rope_base"]},
        tie_word_embeddings=False,
    )
    renames = {
        "tok_emb": "model.embed_tokens",
        "trf_blocks": "model.layers",
        "final_norm": "model.norm",
        "out_head": "lm_head",
        "att": "self_attn",
        "W_query": "q_proj",
        "W_key": "k_proj",
        "W_value": "v_proj",
        "out_proj": "o_proj",
        "ff": "mlp",
        "fc1": "gate_proj",
        "fc2": "up_proj",
        "fc3": "down_proj",
        "norm1": "input_layernorm",
        "norm2": "post_attention_layernorm",
        "scale": "weight",
    }
    tensors = {
        ".".join(renames.get(part, part) for part in name.split(".")): tensor
        for name, tensor in source_model.state_dict().items()
    }
    return Qwen3ForCausalLM.from_pretrained(
        None, config=config, state_dict=tensors, dtype=source_config["dtype"]
    )


def write_hub_layout(directory, splits):
    """Write `splits`, the examples by split name, to `directory` in the layout of cais/mmlu."""
    subjects = sorted({example.subset.name for example in splits["test"]})
    configs = []
    for config in [*subjects, "all"]:
        (directory / config).mkdir(parents=True)
        for split, examples in splits.items():
            rows = [
                {
                    "question": example.question,
                    "subject": example.subset.name,
                    "choices": example.choices,
                    "answer": example.answer,
                }
                for example in examples
                if config in ("all", example.subset.name)
            ]
            path = directory / config / f"{split}-00000-of-00001.parquet"
            pq.write_table(pa.Table.from_pylist(rows), path)
        files = [{"split": split, "path": f"{config}/{split}-*"} for split in splits]
        configs.append({"config_name": config, "data_files": files})
    (directory / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    return directory
