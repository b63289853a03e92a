"""Loading a transformers tokenizer from a tokenizer.json or a tekken.json."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import MistralConfig

from rfs_dist import EvaluationError, evaluate, evaluate_sweep
from rfs_dist.config import EvalConfig
from rfs_dist.models.pretrained import TransformersLoader
from tests.support.architectures import build_tiny_model
from tests.support.inputs import get_sample_scores
from tests.support.scripted_models import CHATML, build_byte_tokenizer

FLAGS = {"data": "sample", "limit": 1}


@pytest.fixture
def model_with_bos():
    build_tiny_model("qwen3").save_pretrained("model")
    build_byte_tokenizer(template="{{ bos_token }}" + CHATML, bos_token="<s>").save_pretrained(
        "model"
    )
    return "model"


def test_a_tokenizer_file_keeps_bos(model_with_bos):
    expected = get_sample_scores(evaluate(model_with_bos, **FLAGS))
    assert expected != get_sample_scores(evaluate(model_with_bos, bos=False, **FLAGS))
    for path in ("model/tokenizer.json", shutil.copy("model/tokenizer.json", "bare.json")):
        assert get_sample_scores(evaluate(model_with_bos, tokenizer=path, **FLAGS)) == expected


@pytest.mark.slow
def test_sweep_rejects_a_bos_mismatch_and_writes_no_sweep_file(model_with_bos):
    evaluate(model_with_bos, output="out", **FLAGS)
    models = [shutil.copytree("model", name) for name in ("step1", "step2")]
    for result in evaluate_sweep(models, bos=False, output="out", **FLAGS).values():
        assert isinstance(result, EvaluationError) and "differs in: bos" in str(result)
    assert not Path("out/sweep.json").exists()


def test_tekken_json_matches_the_mistral_tokenizer():
    MistralConfig().save_pretrained("model")
    tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
    # Converting all 131,072 tokens takes many seconds, so only the first 8,000 are kept.
    tekken["vocab"] = tekken["vocab"][:8000]
    tekken["config"]["default_vocab_size"] = 8000 + tekken["config"]["default_num_special_tokens"]
    path = "model/tekken.json"
    Path(path).write_text(json.dumps(tekken))
    tokenizer, _ = TransformersLoader().find_tokenizer("model", EvalConfig())
    reference, text = MistralTokenizer.from_file(path), "Größe: 12 × 3?\n  A. 36"  # noqa: RUF001
    expected = reference.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
    assert [*tokenizer.prefix_token_ids, *tokenizer.encode([text])[0]] == expected
    messages = [{"role": "user", "content": text}]
    expected = reference.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    assert tokenizer.encode([tokenizer.chat_template(messages, {})]) == [expected]
    assert tokenizer.eos_token_ids == {2}
