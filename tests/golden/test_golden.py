"""What no refactoring may change: run ids, saved files, seeded samples and `compare --json`.

These tests use only the public interface and no shared helper, so that they pass unchanged when
modules move. After an intended change, run them with RFS_DIST_UPDATE_GOLDEN=1 and review the diff.
"""

import json
import os
import random
import subprocess
import sys
from contextlib import chdir
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rfs_dist import evaluate

EXPECTED_DIRECTORY = Path(__file__).with_name("expected")
FLOAT_TOLERANCE = 1e-4  # float32 sums depend on the CPU's vector width
# Values that depend on the machine, and the wording of warnings.
MASKED_KEYS = {"timing", "versions", "devices", "observed", "cause", "remedy"}

HIDDEN_SIZE, HEAD_DIM, LAYER_COUNT = 32, 16, 2
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
ADDED_TOKENS = ["<|im_end|>", "<|im_start|>", "<think>", "</think>"]
EOS_TOKEN_ID, VOCAB_SIZE = len(ALPHABET), len(ALPHABET) + len(ADDED_TOKENS)
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)

GENERATION = {"data": "problems.jsonl", "max_new_tokens": 8}
SAMPLING = GENERATION | {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "repeats": 3, "seed": 7}
RUNS = {
    "teacher_forced": {"data": "choices"},
    "other_weights": {"data": "choices", "model": "model_1"},
    "letter_with_shots": {"data": "choices", "protocol": "letter", "shots": 2, "chat": True},
    "cloze_subsample": {"data": "choices", "protocol": "cloze", "random_sample": 3, "seed": 5},
    "rotation": {"data": "choices", "protocol": "letter", "rotate": True, "limit": 1},
    "budgets": {"data": "choices", "protocol": "letter", "chat": True, "think": [0, 4], "limit": 1},
    "greedy": GENERATION,
    "sampled": SAMPLING,
    "sampled_other_weights": SAMPLING | {"model": "model_1"},
}
COMPARISONS = {
    "compare_scores": ["teacher_forced", "other_weights"],
    "compare_samples": ["sampled", "sampled_other_weights"],
}


def build_weights(seed):
    """Unlike torch's generators, `random.random` is stable across versions."""
    generator, square = random.Random(seed), (HIDDEN_SIZE, HIDDEN_SIZE)
    layer_shapes = {
        **{f"self_attn.{name}_proj": square for name in "qkvo"},
        **{f"mlp.{name}_proj": square for name in ("gate", "up", "down")},
        **{f"self_attn.{name}_norm": (HEAD_DIM,) for name in "qk"},
        **{f"{name}_layernorm": (HIDDEN_SIZE,) for name in ("input", "post_attention")},
    }
    shapes = {
        "model.embed_tokens": (VOCAB_SIZE, HIDDEN_SIZE),
        "model.norm": (HIDDEN_SIZE,),
        "lm_head": (VOCAB_SIZE, HIDDEN_SIZE),
    }
    for index in range(LAYER_COUNT):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer_shapes.items()}
    weights = {}
    for name, shape in shapes.items():
        values = [generator.random() - 0.5 for _ in range(torch.Size(shape).numel())]
        weights[f"{name}.weight"] = torch.tensor(values).view(shape) + (len(shape) == 1)
    # Many completions then contain a digit and end, so that some are graded as correct.
    head, (one, five) = weights["lm_head.weight"], map(ALPHABET.index, "15")
    head[[one, five]] *= 2
    head[EOS_TOKEN_ID] = 0.8 * head[one] + 0.5 * head[five]
    return weights


def save_model(directory, seed):
    directory.mkdir()
    save_file(build_weights(seed), directory / "model.safetensors")
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(ALPHABET)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(ADDED_TOKENS)
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "TokenizersBackend",
        "eos_token": ADDED_TOKENS[0],
        "chat_template": CHAT_TEMPLATE,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    config = {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": VOCAB_SIZE,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": HIDDEN_SIZE,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": HIDDEN_SIZE // HEAD_DIM,
        "num_key_value_heads": HIDDEN_SIZE // HEAD_DIM,
        "head_dim": HEAD_DIM,
        "max_position_embeddings": 1024,
        "eos_token_id": EOS_TOKEN_ID,
    }
    (directory / "config.json").write_text(json.dumps(config))


def save_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def build_choice_rows(numbers):
    return [
        {
            "subject": ("even", "odd")[number % 2],
            "question": f"What is {number} + 1?",
            "choices": [str(number + 1 + index - number % 4) for index in range(4)],
            "answer": "ABCD"[number % 4],
        }
        for number in numbers
    ]


@pytest.fixture(scope="module")
def create_run(tmp_path_factory):
    """Return a function that evaluates an entry of `RUNS` once, and returns its directory."""
    root = tmp_path_factory.mktemp("golden")
    for seed in range(2):
        save_model(root / f"model_{seed}", seed)
    save_rows(root / "choices/test.jsonl", build_choice_rows(range(4, 8)))
    save_rows(root / "choices/dev.jsonl", build_choice_rows(range(10, 14)))
    # The target is the text of one seeded sample, so that both grades occur.
    problems = [{"problem": f"What is {n + 1} / {n + 1}?", "answer": "111"} for n in range(4)]
    save_rows(root / "problems.jsonl", problems)

    @cache
    def create(name):
        with chdir(root):
            arguments = {"model": "model_0", "device": "cpu", "dtype": "float32"} | RUNS[name]
            evaluate(**arguments, output=name)
        return root / name

    return create


def flatten_record(value, path=""):
    """Yield each leaf with its path, so that a failure names the key that changed."""
    if isinstance(value, dict | list):
        yield path, type(value).__name__
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_record(item, f"{path}/{key}")
    else:
        yield path, value


def assert_matches_golden(name, record, root):
    def mask_values(mapping):
        return {key: "*" if key in MASKED_KEYS else item for key, item in mapping.items()}

    text = json.dumps(record).replace(str(root), "ROOT")
    actual, path = json.loads(text, object_hook=mask_values), EXPECTED_DIRECTORY / name
    if os.environ.get("RFS_DIST_UPDATE_GOLDEN"):
        lines = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in actual.items())
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    expected = dict(flatten_record(json.loads(path.read_text())))
    assert dict(flatten_record(actual)) == pytest.approx(expected, abs=FLOAT_TOLERANCE)


@pytest.mark.parametrize("name", RUNS)
def test_run_directory_is_unchanged(create_run, name):
    directory, record = create_run(name), {}
    for path in sorted(directory.rglob("*.json*")):
        key, text = path.relative_to(directory).as_posix(), path.read_text()
        if path.suffix == ".json":
            record[key] = json.loads(text)
        else:
            record |= {f"{key}:{i}": json.loads(line) for i, line in enumerate(text.splitlines())}
    assert_matches_golden(f"{name}.json", record, directory.parent)


@pytest.mark.parametrize("name", COMPARISONS)
def test_comparison_json_is_unchanged(create_run, name):
    directories = [create_run(run_name) for run_name in COMPARISONS[name]]
    process = subprocess.run(
        [sys.executable, "-m", "rfs_dist", "compare", *directories, "--json", "--max_drop=1"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    record = {"exit_status": process.returncode, "stdout": json.loads(process.stdout)}
    assert_matches_golden(f"{name}.json", record, directories[0].parent)
