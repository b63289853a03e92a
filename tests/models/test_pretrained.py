"""`TransformersLoader` on local directories: weight formats, remote code and adapters."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BertConfig,
    BertForMaskedLM,
    modeling_utils,
)

from rfs_dist import EvaluationError, evaluate, load_result
from rfs_dist.config import EvalConfig
from rfs_dist.models.loader import find_checkpoint
from tests.support.inputs import get_sample_scores
from tests.support.models import build_book_model, convert_to_transformers, randomize_weights
from tests.support.processes import run_cli

FLAGS = {"data": "sample", "limit": 2}


@pytest.fixture
def model_directory(pretrained_dir):
    return Path(shutil.copytree(pretrained_dir, "model"))


def edit_config(directory, **changes):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | changes))


def test_hub_kernels_are_not_requested(pretrained_dir, monkeypatch):
    kernelize_calls = []
    monkeypatch.setattr(
        modeling_utils, "kernelize", lambda *args, **_: kernelize_calls.append(args)
    )
    evaluate(pretrained_dir, **FLAGS)
    assert not kernelize_calls
    AutoModelForCausalLM.from_pretrained(pretrained_dir)
    assert kernelize_calls


def test_every_weight_format_matches_the_book_model(book_dir, model_directory):
    expected = get_sample_scores(evaluate(local_dir=book_dir, **FLAGS))
    np.testing.assert_allclose(
        get_sample_scores(evaluate(model_directory, **FLAGS)), expected, atol=1e-4
    )
    model = convert_to_transformers(build_book_model())
    (model_directory / "model.safetensors").unlink()
    torch.save(model.state_dict(), model_directory / "pytorch_model.bin")
    np.testing.assert_allclose(
        get_sample_scores(evaluate(model_directory, **FLAGS)), expected, atol=1e-4
    )
    (model_directory / "pytorch_model.bin").unlink()
    model.save_pretrained(model_directory, max_shard_size="300KB")
    np.testing.assert_allclose(
        get_sample_scores(evaluate(model_directory, **FLAGS)), expected, atol=1e-4
    )
    next(model_directory.glob("model-00002*")).unlink()
    with pytest.raises(EvaluationError, match="not all of them"):
        evaluate(model_directory, **FLAGS)


def test_missing_tensors_are_never_filled_at_random(model_directory):
    tensors = load_file(model_directory / "model.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if name != "model.norm.weight"},
        model_directory / "model.safetensors",
    )
    with pytest.raises(EvaluationError, match=r"lacks 1 of its tensors.*model\.norm"):
        evaluate(model_directory, **FLAGS)


def test_loaded_weights_outlive_their_file(model_directory):
    model = find_checkpoint(str(model_directory), EvalConfig()).load(
        torch.device("cpu"), torch.float32
    )
    weights = model_directory / "model.safetensors"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert torch.equal(model.lm_head.weight, build_book_model().out_head.weight)
    with pytest.raises(EvaluationError, match="Cannot load model"):
        evaluate(model_directory, **FLAGS)


def test_masked_language_model_is_rejected(model_directory):
    sizes = {
        "vocab_size": 1024,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    randomize_weights(BertForMaskedLM(BertConfig(**sizes)), seed=0).save_pretrained(model_directory)
    edit_config(model_directory, architectures=None)  # so that only running it can tell
    with pytest.raises(EvaluationError, match="change with later tokens"):
        evaluate(model_directory, **FLAGS)


REMOTE_CODE = """
import pathlib
from transformers import Qwen3Config, Qwen3ForCausalLM
pathlib.Path("ran").touch()
class OwnConfig(Qwen3Config):
    model_type = "own"
class OwnModel(Qwen3ForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.slow
def test_remote_code_runs_only_when_trusted(model_directory, tmp_path):
    expected = get_sample_scores(evaluate(model_directory, **FLAGS))
    (model_directory / "own.py").write_text(REMOTE_CODE)
    edit_config(
        model_directory,
        model_type="own",
        auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    )
    with pytest.raises(EvaluationError, match="--trust_remote_code"):
        evaluate(model_directory, **FLAGS)
    assert not Path("ran").exists()
    arguments = ["--model", model_directory, "--data", "sample", "--limit", 2, "--output", "out"]
    trusted = run_cli(
        *arguments, "--trust_remote_code", env={"HF_MODULES_CACHE": tmp_path / "modules"}
    )
    assert Path("ran").exists()
    assert "OwnModel is outside" in trusted.err
    np.testing.assert_allclose(get_sample_scores(load_result("out")), expected, atol=1e-4)


def test_a_lora_adapter_scores_as_its_merged_model(pretrained_dir):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft_model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(pretrained_dir), config)
    peft_model.save_pretrained("adapter")
    tokenizer = AutoTokenizer.from_pretrained(pretrained_dir)
    saved_result, live_result = (
        evaluate("adapter", **FLAGS),
        evaluate(peft_model, tokenizer, **FLAGS),
    )
    merged_scores = get_sample_scores(evaluate(peft_model.merge_and_unload(), tokenizer, **FLAGS))
    for result in (saved_result, live_result):
        assert result.execution["path"] == "tuned"
        np.testing.assert_allclose(get_sample_scores(result), merged_scores, atol=1e-3)
    assert not np.allclose(
        merged_scores, get_sample_scores(evaluate(pretrained_dir, **FLAGS)), atol=0.01
    )
