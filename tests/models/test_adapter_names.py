"""Remapping the module names of an adapter when its base gains or loses a multimodal wrapper."""

import numpy as np
import peft
import pytest
import transformers

from rfs_dist import evaluate
from tests.support.architectures import DECODER, DELTA_NET, GEMMA
from tests.support.inputs import get_sample_scores
from tests.support.models import randomize_weights
from tests.support.scripted_models import build_byte_tokenizer

VISION_CONFIG = {"hidden_size": 32, "intermediate_size": 32}
CONFIG_FACTORIES = {
    "gemma3": lambda: transformers.Gemma3Config(
        text_config=GEMMA,
        vision_config=VISION_CONFIG
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    ),
    "qwen3_5": lambda: transformers.Qwen3_5Config(
        text_config=DECODER | DELTA_NET,
        vision_config=VISION_CONFIG | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", CONFIG_FACTORIES)
@pytest.mark.parametrize("trained_on", ["text model", "decoder", "wrapper"])
def test_an_adapter_fits_with_or_without_the_multimodal_wrapper(model_type, trained_on):
    config, flags = CONFIG_FACTORIES[model_type](), {"data": "sample", "limit": 1}
    wrapper = randomize_weights(transformers.AutoModelForImageTextToText.from_config(config), 0)
    wrapper.save_pretrained("base")
    (tokenizer := build_byte_tokenizer()).save_pretrained("base")
    text_model = transformers.AutoModelForCausalLM.from_config(config.text_config)
    text_model.model, text_model.lm_head = wrapper.model.language_model, wrapper.lm_head
    trainable_models = {"text model": text_model, "decoder": text_model.model, "wrapper": wrapper}
    lora_config = peft.LoraConfig(
        target_modules=["q_proj", "down_proj", "qkv"],
        rank_pattern={"down_proj": 2},
        alpha_pattern={r"^(model\.)?(language_model\.)?layers\.1\.mlp\.down_proj": 64},
        init_lora_weights=False,
    )
    peft_model = peft.get_peft_model(trainable_models[trained_on], lora_config)
    peft_model.save_pretrained("adapter")
    peft_model.merge_and_unload()
    expected = get_sample_scores(evaluate(text_model, tokenizer, **flags))
    actual = get_sample_scores(evaluate("adapter", base_model="base", **flags))
    np.testing.assert_allclose(actual, expected, atol=1e-3)
