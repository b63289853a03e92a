"""Evaluating a model that the caller holds in memory."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MethodType

import kernels
import numpy as np
import pytest
import torch
from reasoning_from_scratch.qwen3 import Qwen3Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rfs_dist import EvaluationError, evaluate, load_result
from tests.support.inputs import get_sample_scores
from tests.support.models import build_book_model
from tests.support.processes import start_ranks
from tests.support.references import compute_summed_logprob

FLAGS = {"data": "sample", "limit": 2}


@pytest.fixture
def tokenizer(book_dir):
    return Qwen3Tokenizer(book_dir / "tokenizer-base.json")


def capture_state(model):
    return {
        "weights": {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        "modes": [module.training for module in model.modules()],
        "trainable": [parameter.requires_grad for parameter in model.parameters()],
        "hooks": [
            (len(module._forward_hooks), len(module._forward_pre_hooks))
            for module in model.modules()
        ],
        "random": (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        ),
        "torch": (
            torch.get_float32_matmul_precision(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
        ),
        "autocast": torch.is_autocast_enabled("cpu"),
        "files": list(Path().iterdir()),
    }


@pytest.mark.parametrize("architecture", ["book", "gpt2"])
def test_model_and_global_state_are_restored(architecture, tokenizer, pretrained_dir):
    if architecture == "book":
        model = build_book_model()
    else:  # with dropout, and without the native decoder
        config = AutoConfig.for_model("gpt2", vocab_size=1024, n_embd=16, n_layer=1, n_head=2)
        model, tokenizer = (
            AutoModelForCausalLM.from_config(config),
            AutoTokenizer.from_pretrained(pretrained_dir),
        )
    expected = get_sample_scores(evaluate(model.eval(), tokenizer, **FLAGS))
    model.train()
    next(model.children()).eval() if architecture == "book" else model.lm_head.eval()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            initial_state = capture_state(model)
            result = evaluate(model=model, tokenizer=tokenizer, **FLAGS)
            assert capture_state(model) == initial_state
    finally:
        torch.set_float32_matmul_precision("highest")
    assert get_sample_scores(result) == expected


def test_a_compiled_or_converted_model_scores_as_its_checkpoint(tokenizer, book_dir):
    expected = get_sample_scores(evaluate(local_dir=book_dir, device="cpu", **FLAGS))
    model = build_book_model()
    model.cfg = {**model.cfg, "dtype": torch.bfloat16}  # as after `.float()` on the book's model
    result = evaluate(torch.compile(model), tokenizer, **FLAGS)
    assert (get_sample_scores(result), result.execution["path"]) == (expected, "tuned")


def test_the_reasoning_tokenizer_turns_chat_on(book_dir):
    tokenizer = Qwen3Tokenizer(book_dir / "tokenizer-reasoning.json", True, True, True)
    expected = evaluate(local_dir=book_dir, which_model="reasoning", device="cpu", **FLAGS)
    assert get_sample_scores(
        evaluate(build_book_model(seed=1), tokenizer, **FLAGS)
    ) == get_sample_scores(expected)


def test_saved_scores_are_not_reused_after_a_step(tokenizer):
    model = build_book_model()
    assert evaluate(model, tokenizer, output="out", **FLAGS) == load_result("out")
    model.out_head.weight.data[0, 0] += 1e-3
    with pytest.raises(EvaluationError, match="differs in: weights"):
        evaluate(model, tokenizer, output="out", **FLAGS)


def test_invalid_arguments_are_rejected(tokenizer):
    model = build_book_model()
    for arguments, message in [
        ({}, "needs tokenizer="),
        ({"tokenizer": tokenizer, "dtype": torch.bfloat16}, "scored as it is"),
        ({"tokenizer": tokenizer, "subset": "x"}, "Did you mean 'subsets'"),
    ]:
        with pytest.raises(EvaluationError, match=message):
            evaluate(model, **arguments, **FLAGS)


@pytest.mark.slow
def test_two_rank_training_is_unaffected(book_dir, tokenizer, large_question_file):
    command = (sys.executable, "-m", "tests.support.training_loop")
    with start_ranks(2, book_dir, large_question_file, command=command) as processes:
        rank0, rank1 = (
            json.loads(process.wait_for_exit().out.splitlines()[-1]) for process in processes
        )
    for report in (rank0, rank1):
        assert report["losses_with"] == report["losses_without"]
    assert rank0["losses_with"] != rank1["losses_with"]
    assert rank0["scores"] == rank1["scores"]
    assert rank0["scores"][0] != rank0["scores"][1] != rank0["scores"][2]
    for step, scores in enumerate(rank0["scores"]):
        flags = {
            "which_model": "base",
            "local_dir": book_dir,
            "data": large_question_file,
            "limit": 40,
        }
        assert get_sample_scores(evaluate(f"step{step}.pth", device="cpu", **flags)) == scores


@pytest.mark.parametrize("module_name", ["trf_blocks.0.ff.fc1", "trf_blocks.1", "out_head", ""])
def test_hooks_are_part_of_the_model(module_name, tokenizer):
    model = build_book_model()
    unhooked_result = evaluate(model, tokenizer, **FLAGS)
    model.get_submodule(module_name).register_forward_hook(
        lambda _, __, output: halve_output(output)
    )
    hooked_result, sample = (
        evaluate(model, tokenizer, output="out", **FLAGS),
        unhooked_result.samples[0],
    )
    options = "".join(
        f"{letter}. {choice}\n" for letter, choice in zip("ABCD", sample.choices, strict=True)
    )
    token_ids = tokenizer.encode(f"{sample.question}\n{options}Answer: A. {sample.choices[0]}")
    expected = compute_summed_logprob(model, token_ids, sample.num_tokens[0])
    assert hooked_result.samples[0].logprobs[0] == pytest.approx(expected, abs=1e-3)
    assert hooked_result.execution["why_plain"] == "it has hooks"
    with pytest.raises(EvaluationError, match="hooks would give the same"):
        evaluate(model, tokenizer, output="out", **FLAGS)


def test_hub_kernel_is_not_a_user_hook(pretrained_dir):
    class Norm(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)

    class Repository:
        layer_name, load = Norm.__qualname__, staticmethod(lambda: Norm)

    model = AutoModelForCausalLM.from_pretrained(pretrained_dir)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": Repository()}}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")
    norm, tokenizer = model.model.norm, AutoTokenizer.from_pretrained(pretrained_dir)
    assert norm.forward.__func__ is Norm.forward
    assert evaluate(model, tokenizer, **FLAGS).execution["path"] == "tuned"
    norm.forward = MethodType(lambda self, x: Norm.forward(self, x), norm)
    assert evaluate(model, tokenizer, **FLAGS).execution["why_plain"] == "it has hooks"


def halve_output(output):
    return (halve_output(output[0]), *output[1:]) if isinstance(output, tuple) else output / 2


def test_switching_adapters_or_special_tokens_changes_the_run_id(pretrained_dir):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(pretrained_dir), config)
    model.add_adapter("other", config)
    model.enable_input_require_grads()  # a hook that changes nothing
    tokenizer, run_ids = AutoTokenizer.from_pretrained(pretrained_dir), []

    def record_run_id():
        result = evaluate(model, tokenizer, output=str(len(run_ids)), **FLAGS)
        assert result.execution["path"] == "tuned"
        run_ids.append(result.run_id)

    record_run_id()
    with model.disable_adapter():
        record_run_id()
    record_run_id()
    model.set_adapter("other")
    record_run_id()
    tokenizer.split_special_tokens = True
    record_run_id()
    assert run_ids[0] == run_ids[2] and len(set(run_ids)) == 4


def test_concurrent_calls_on_one_model(tokenizer):
    model = build_book_model()
    expected = get_sample_scores(evaluate(model, tokenizer, **FLAGS))
    initial_state = capture_state(model.train())
    with ThreadPoolExecutor(4) as executor:
        actual = list(
            executor.map(lambda _: get_sample_scores(evaluate(model, tokenizer, **FLAGS)), range(8))
        )
    assert actual == [expected] * 8 and capture_state(model) == initial_state


def test_hooks_on_a_wrapper_are_rejected(tokenizer):
    wrapped = torch.nn.DataParallel(build_book_model(), device_ids=[0])
    wrapped.register_forward_hook(lambda _, __, output: halve_output(output))
    with pytest.raises(EvaluationError, match="Register them on that"):
        evaluate(wrapped, tokenizer, **FLAGS)


def test_a_forward_set_after_accelerates_is_run(tokenizer):
    model = build_book_model()
    original_forward = model._original_forward = model.forward
    model.forward = lambda tokens: halve_output(original_forward(tokens))
    actual = get_sample_scores(evaluate(model, tokenizer, **FLAGS))
    del model._original_forward
    assert actual == get_sample_scores(evaluate(model, tokenizer, **FLAGS))


@pytest.mark.parametrize("change", ["table", "scale", "activation"])
def test_changes_outside_the_weights_change_the_run_id(change, pretrained_dir):
    model = AutoModelForCausalLM.from_pretrained(pretrained_dir)
    tokenizer, layer = AutoTokenizer.from_pretrained(pretrained_dir), model.model.layers[0]
    evaluate(model, tokenizer, output="out", **FLAGS)
    if change == "table":
        model.model.rotary_emb.inv_freq /= 2
    elif change == "scale":
        layer.self_attn.scaling *= 3
    else:
        layer.mlp.act_fn = torch.nn.ReLU()
    with pytest.raises(EvaluationError, match="differs in: weights"):
        evaluate(model, tokenizer, output="out", **FLAGS)


def test_unsupported_models_raise_with_the_cause(pretrained_dir):
    model = AutoModelForCausalLM.from_pretrained(pretrained_dir)
    tokenizer = AutoTokenizer.from_pretrained(pretrained_dir)
    with pytest.raises(EvaluationError, match="no head"):
        evaluate(model.model, tokenizer, **FLAGS)
    with pytest.raises(EvaluationError, match="offloaded"):
        evaluate(model.to("meta"), tokenizer, **FLAGS)


def test_mixed_dtypes_error_names_a_parameter(pretrained_dir):
    model = AutoModelForCausalLM.from_pretrained(pretrained_dir, dtype="bfloat16")
    model.model.norm.float()
    with pytest.raises(EvaluationError, match=r"model\.norm\.weight is torch\.float32"):
        evaluate(model, AutoTokenizer.from_pretrained(pretrained_dir), data="sample")
