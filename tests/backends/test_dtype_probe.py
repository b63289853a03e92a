"""Test models whose scores depend on rounding, on padding or on later tokens."""

import pytest
import torch
import transformers

from rfs_dist import EvaluationError, evaluate
from rfs_dist.models import devices
from tests.support.architectures import (
    DECODER,
    DEVICE,
    build_branching_requests,
    build_runners,
    compute_reference_scores,
    score_requests,
)
from tests.support.inputs import get_sample_scores
from tests.support.models import randomize_weights

EVAL_FLAGS = {"data": "sample", "subsets": "astronomy", "limit": 1, "protocol": "letter"}


@pytest.fixture
def native_bfloat16(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_has_hardware_support", lambda dtype, _: dtype == torch.bfloat16)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))


def test_auto_selects_float32_where_bfloat16_changes_the_scores(native_bfloat16, hub_model, capsys):
    source = hub_model("EleutherAI/pythia-160m")
    transformers.AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16").save_pretrained("m")
    flags = {"tokenizer": source, **EVAL_FLAGS}
    result = evaluate("m", output="out", **flags)
    assert result.model["dtype"] == "float32" and "Using float32" in capsys.readouterr().err
    assert get_sample_scores(result) == get_sample_scores(evaluate("m", dtype="float32", **flags))
    with pytest.MonkeyPatch.context() as patch:
        # A finished run must not load the model.
        patch.setattr("rfs_dist.backends.native.try_load_resident", None)
        assert evaluate("m", output="out", **flags).samples == result.samples


def test_auto_keeps_bfloat16_where_it_is_accurate(native_bfloat16, hub_model):
    assert (
        evaluate(hub_model("HuggingFaceTB/SmolLM2-135M"), **EVAL_FLAGS).model["dtype"] == "bfloat16"
    )


@pytest.mark.slow
def test_doge_matches_the_reference_beyond_its_attention_window():
    config = transformers.AutoConfig.for_model("doge", **DECODER, keep_window_size=24)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model = randomize_weights(model, seed=1, gain=1.5).to(DEVICE).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith(".A"):
            parameter.zero_()  # Restore the initial value, so that all keys tie.
    requests = build_branching_requests(6)
    for runner in build_runners(model):
        assert score_requests(runner, requests) == pytest.approx(
            compute_reference_scores(model, requests), abs=1e-3
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_weakly_non_causal_bert_is_rejected(dtype, pretrained_dir):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=1024, intermediate_size=32, **sizes)
    transformers.BertLMHeadModel(config).save_pretrained("bert")
    with pytest.raises(EvaluationError, match="change with later tokens"):
        evaluate("bert", tokenizer=pretrained_dir, dtype=dtype, **EVAL_FLAGS)
