"""Checkpoints as real tools save them give the reference scores, or an error with the cause."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rfs_dist import EvaluationError, evaluate
from rfs_dist.analysis.comparison import compare_runs
from tests.support.inputs import get_sample_scores, load_test_examples
from tests.support.models import build_book_model, convert_to_transformers, randomize_weights
from tests.support.references import compute_summed_logprob

FLAGS = {"data": "sample", "subsets": "astronomy", "limit": 2, "device": "cpu"}
DIMENSIONS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
DIMENSIONS |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


@pytest.fixture
def model_directory(pretrained_dir):
    return Path(shutil.copytree(pretrained_dir, "model"))


@pytest.fixture
def model(model_directory):
    return convert_to_transformers(build_book_model())


def assert_scores_match(model, result, tokenizer="model", prefix_ids=()):
    encode, expected = AutoTokenizer.from_pretrained(tokenizer).encode, []
    for example in load_test_examples("sample", subsets="astronomy", limit=2):
        answers = [
            f"{letter}. {choice}" for letter, choice in zip("ABCD", example.choices, strict=True)
        ]
        context = "\n".join([example.question, *answers, "Answer:"])
        for token_ids in (encode(f"{context} {answer}") for answer in answers):
            expected.append(
                compute_summed_logprob(
                    model, [*prefix_ids, *token_ids], len(token_ids) - len(encode(context))
                )
            )
    np.testing.assert_allclose(
        np.ravel([sample.logprobs for sample in result.samples]), expected, atol=1e-3
    )


def rewrite_tensors(path, transform):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(transform(tensors), path, {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_lora_adapter(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    peft_model = peft.get_peft_model(model, config)
    peft_model.save_pretrained("adapter", save_embedding_layers=False)
    edit_json(Path("adapter/adapter_config.json"), base_model_name_or_path="model")
    return peft_model


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod."])
def test_wrapper_prefixes_are_removed(prefix, model, model_directory):
    def add_prefix(tensors):
        return {prefix + name: tensor for name, tensor in tensors.items()}

    rewrite_tensors(model_directory / "model.safetensors", add_prefix)
    assert_scores_match(model, evaluate(model_directory, **FLAGS))
    peft_model = save_lora_adapter(model)
    rewrite_tensors("adapter/adapter_model.safetensors", add_prefix)
    assert_scores_match(peft_model, evaluate("adapter", **FLAGS))


def test_unused_tensors_are_rejected_unless_ignorable(model, model_directory):
    extra_tensor = torch.ones(1, 64)
    rewrite_tensors(
        model_directory / "model.safetensors",
        lambda tensors: tensors | {"v_head.summary.weight": extra_tensor},
    )
    assert_scores_match(model, evaluate(model_directory, **FLAGS))
    edit_json(model_directory / "config.json", num_hidden_layers=1, layer_types=["full_attention"])
    with pytest.raises(EvaluationError, match=r"would not use, such as model\.layers\.1"):
        evaluate(model_directory, **FLAGS)
    edit_json(model_directory / "config.json", quantization_config={"quant_method": "homemade"})
    with pytest.raises(EvaluationError, match="quantised with homemade"):
        evaluate(model_directory, **FLAGS)


def test_a_trained_head_is_used_though_the_config_ties_it(model, model_directory):
    edit_json(model_directory / "config.json", tie_word_embeddings=True)
    assert_scores_match(model, evaluate(model_directory, **FLAGS))


@pytest.mark.parametrize("change", ["renamed", "one missing"])
def test_an_adapter_that_does_not_fit(change, model):
    save_lora_adapter(model)
    changes = {
        "renamed": lambda tensors: {
            name.replace("layers", "blocks"): tensors[name] for name in tensors
        },
        "one missing": lambda tensors: dict(list(tensors.items())[1:]),
    }
    rewrite_tensors("adapter/adapter_model.safetensors", changes[change])
    with pytest.raises(EvaluationError, match="does not fit its base"):
        evaluate("adapter", **FLAGS)


def test_an_adapter_that_adds_tokens(model):
    model.resize_token_embeddings(1030)
    peft_model = save_lora_adapter(model, modules_to_save=["embed_tokens", "lm_head"])
    assert_scores_match(peft_model, evaluate("adapter", **FLAGS))
    edit_json(Path("adapter/adapter_config.json"), modules_to_save=["embed_tokens"])
    path = "adapter/adapter_model.safetensors"
    rewrite_tensors(
        path, lambda tensors: {name: tensors[name] for name in tensors if "lm_head" not in name}
    )
    with pytest.raises(EvaluationError, match="adds tokens, and lacks"):
        evaluate("adapter", **FLAGS)


def test_an_adapter_whose_base_moved_and_then_was_merged(model, model_directory):
    peft_model = save_lora_adapter(model)
    edit_json(Path("adapter/adapter_config.json"), base_model_name_or_path="/gone/base")
    with pytest.raises(EvaluationError, match=r"trained on /gone/base.*--base_model"):
        evaluate("adapter", **FLAGS)
    assert_scores_match(peft_model, evaluate("adapter", base_model=model_directory, **FLAGS))
    merged = peft_model.merge_and_unload()
    merged.save_pretrained(model_directory)
    shutil.copy("adapter/adapter_config.json", model_directory)
    assert_scores_match(merged, evaluate(model_directory, **FLAGS))


@pytest.mark.parametrize("new_format", ["shards", "bin"])
def test_old_weights_beside_new_ones(new_format, model, model_directory):
    def save_in_new_format(model):
        if new_format == "bin":
            return torch.save(model.state_dict(), model_directory / "pytorch_model.bin")
        model.save_pretrained("shards", max_shard_size="300KB")
        return shutil.copytree("shards", model_directory, dirs_exist_ok=True)

    save_in_new_format(model)
    assert_scores_match(model, evaluate(model_directory, **FLAGS))
    save_in_new_format(convert_to_transformers(build_book_model(seed=5)))
    with pytest.raises(
        EvaluationError, match=r"model\.safetensors and (model-00001|pytorch_model)"
    ):
        evaluate(model_directory, **FLAGS)


def test_a_trainers_checkpoint_and_a_named_tokenizer(model, model_directory):
    for name in ("model/checkpoint-10", "bare"):
        model.save_pretrained(name)
    assert_scores_match(model, evaluate(model_directory / "checkpoint-10", **FLAGS))
    with pytest.raises(EvaluationError, match="--tokenizer"):
        evaluate("bare", **FLAGS)
    for tokenizer in (model_directory, model_directory / "tokenizer.json"):
        assert_scores_match(model, evaluate("bare", tokenizer, **FLAGS))


def test_bos_follows_the_template_unless_overridden(model, model_directory):
    edit_json(model_directory / "tokenizer_config.json", bos_token="<|im_start|>")
    assert_scores_match(model, evaluate(model_directory, **FLAGS))
    assert_scores_match(model, evaluate(model_directory, bos=True, **FLAGS), prefix_ids=[1])
    (model_directory / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    assert_scores_match(model, evaluate(model_directory, **FLAGS), prefix_ids=[1])
    assert_scores_match(model, evaluate(model_directory, no_bos=True, **FLAGS))


def test_chat_template_date_is_fixed(model_directory, capsys):
    template = "{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}"
    (model_directory / "chat_template.jinja").write_text(template)
    evaluate(model_directory, chat=True, show_prompt=True, **FLAGS)
    assert "\n26 Jul 2024 " in capsys.readouterr().out


def test_a_text_model_inside_a_multimodal_one(model_directory):
    config = transformers.Mistral3Config(
        text_config={"model_type": "mistral", "vocab_size": 1024, **DIMENSIONS},
        vision_config={"model_type": "pixtral", **DIMENSIONS},
    )
    model = randomize_weights(transformers.Mistral3ForConditionalGeneration(config), seed=0)
    model.save_pretrained(model_directory)
    assert_scores_match(model, evaluate(model_directory, **FLAGS))


def test_encoder_decoder_is_rejected(model_directory):
    transformers.BartConfig().save_pretrained(model_directory)
    with pytest.raises(EvaluationError, match="encoder-decoder"):
        evaluate(model_directory, **FLAGS)


def test_context_length_is_read_from_max_seq_len(model_directory):
    config = transformers.MptConfig(d_model=32, n_heads=2, n_layers=1, max_seq_len=24)
    AutoModelForCausalLM.from_config(config).save_pretrained(model_directory)
    result = evaluate(model_directory, protocol="letter", **FLAGS)
    assert (result.model["context_length"], result.num_truncated) == (24, 2)


def test_a_sentencepiece_model_alone(model):
    import sentencepiece

    model.save_pretrained("llama")
    texts = (example.question for example in load_test_examples("sample"))
    options = {"model_type": "bpe", "vocab_size": 500, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_prefix="llama/tokenizer", **options
    )
    Path("llama/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    assert_scores_match(model, evaluate("llama", **FLAGS), tokenizer="llama")


def test_a_torchao_model_loads_and_is_named(model_directory):
    quantization = pytest.importorskip("torchao.quantization")
    original = evaluate(model_directory, **FLAGS)
    config = transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig(version=2))
    model = AutoModelForCausalLM.from_pretrained(model_directory, quantization_config=config)
    model.save_pretrained("int8")
    result = evaluate("int8", model_directory, **FLAGS)
    assert_scores_match(model, result)
    assert compare_runs(original, result).differing_settings == {"quantization": (None, "torchao")}
    live_result = evaluate(
        model, AutoTokenizer.from_pretrained(model_directory), output="live", **FLAGS
    )
    assert live_result.model["quantization"] and live_result.run_id


@pytest.mark.parametrize("layout", ["export", "wrapper"])
@pytest.mark.parametrize("which_model", ["base", "reasoning"])
def test_book_export_matches_its_pth_file(layout, which_model, book_dir):
    source_model = build_book_model(seed=int(which_model == "reasoning"))
    tensors, config = source_model.state_dict(), {"tokenizer_kind": which_model}
    Path("export").mkdir()
    if layout == "export":
        tensors |= {"cos": source_model.cos, "sin": source_model.sin}
        config |= {"model_type": "qwen3_from_scratch", "rope_theta": source_model.cfg["rope_base"]}
        config |= {"max_position_embeddings": source_model.cfg["context_length"]}
        shutil.copy(book_dir / f"tokenizer-{which_model}.json", "export/tokenizer.json")
    else:
        tensors = {f"model.{name}": tensor for name, tensor in tensors.items()}
        config |= {
            "model_type": "qwen3_local_wrapper",
            "qwen_cfg": source_model.cfg | {"dtype": "float32"},
        }
    save_file(tensors, "export/model.safetensors")
    Path("export/config.json").write_text(json.dumps(config))
    expected = evaluate(local_dir=book_dir, which_model=which_model, **FLAGS)
    assert get_sample_scores(evaluate("export", local_dir=book_dir, **FLAGS)) == get_sample_scores(
        expected
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "changed at random"),
        ({"use_next_years_scaling": True}, "sets use_next_years_scaling"),
        ("a head", "would not be used"),
        ("old weights", "two different sets"),
    ],
)
@pytest.mark.filterwarnings("ignore:Unexpected keyword")
def test_adapter_that_would_load_incorrectly_is_rejected(change, message, model):
    save_lora_adapter(model)
    path = "adapter/adapter_model.safetensors"
    if change == "a head":
        head = {"base_model.model.lm_head.modules_to_save.weight": torch.ones(1024, 64)}
        rewrite_tensors(path, lambda tensors: tensors | head)
    elif change == "old weights":
        doubled = {name: 2 * tensor for name, tensor in load_file(path).items()}
        torch.save(doubled, "adapter/adapter_model.bin")
    else:
        edit_json(Path("adapter/adapter_config.json"), **change)
    with pytest.raises(EvaluationError, match=message):
        evaluate("adapter", **FLAGS)


def test_adapter_that_replaces_norms_matches_the_reference(model):
    peft = pytest.importorskip("peft")
    config = peft.LNTuningConfig(target_modules=["input_layernorm"])
    peft_model = peft.get_peft_model(model, config)
    assert_scores_match(
        peft_model, evaluate(peft_model, AutoTokenizer.from_pretrained("model"), **FLAGS)
    )


def test_adapter_chat_template_applies_to_the_base_tokenizer(model, capsys):
    save_lora_adapter(model)
    Path("adapter/chat_template.jinja").write_text("As trained: {{ messages[-1].content }}")
    evaluate("adapter", chat=True, show_prompt=True, **FLAGS)
    assert "As trained: " in capsys.readouterr().out


def test_identity_follows_the_weights_and_tokens_that_a_config_names(model_directory):
    (model_directory / "chat_template.jinja").write_text(
        "{{ messages[-1].content }}{{ eos_token[:0] }}"
    )
    edit_json(model_directory / "config.json", transformers_weights="ema.safetensors")
    shutil.copy(model_directory / "model.safetensors", model_directory / "ema.safetensors")
    run_ids = []
    for eos, scale in [("<|im_end|>", 1), ("<|endoftext|>", 1), ("<|endoftext|>", 2)]:
        edit_json(model_directory / "tokenizer_config.json", eos_token=eos)
        rewrite_tensors(
            model_directory / "ema.safetensors",
            lambda tensors, scale=scale: {name: tensors[name] * scale for name in tensors},
        )
        run_ids.append(
            evaluate(model_directory, chat=True, output=str(len(run_ids)), **FLAGS).run_id
        )
    assert len(set(run_ids)) == 3
