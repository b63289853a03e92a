"""Each check warns about a model built to have its fault, and none about a correct model."""

import re
from dataclasses import replace

import pytest
import torch
from reasoning_from_scratch.qwen3 import Qwen3Tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers

from rfs_dist import evaluate
from rfs_dist.reporting.terminal import format_result
from tests.support.inputs import load_test_examples
from tests.support.runs import build_letter_samples, build_rows, save_samples

EXAMPLES = load_test_examples("sample")


class PolicyModel(torch.nn.Module):
    """A byte-level model whose logits are `policy(prefix)`, a mapping from character to logit."""

    def __init__(self, tokenizer, policy, context_length=4096):
        super().__init__()
        self.cfg = {"vocab_size": 256, "context_length": context_length}
        self.out_head = torch.nn.Linear(256, 256, bias=False)
        torch.nn.init.eye_(self.out_head.weight)
        vocab, self.policy = tokenizer._tok.get_vocab(), policy
        self.characters = {
            token_id: {"Ġ": " ", "Ċ": "\n"}.get(name, name) for name, token_id in vocab.items()
        }
        self.token_ids = {character: token_id for token_id, character in self.characters.items()}

    def forward(self, token_ids):
        logits = torch.zeros(*token_ids.shape, 256)
        for row, ids in enumerate(token_ids.tolist()):
            text = "".join(self.characters[token_id] for token_id in ids)
            for index in range(text.rfind("Answer:") + 6, len(text)):
                for character, logit in self.policy(text[: index + 1]).items():
                    logits[row, index, self.token_ids[character]] = logit
        return self.out_head(logits)


def build_letter_policy(choose_letter):
    return lambda text: {" ": 12.0} if text.endswith(":") else {choose_letter(text): 12.0}


def choose_target_letter(text):
    example = next((item for item in EXAMPLES if item.question in text), None)
    match = example and re.search(
        rf"\n([A-D])\. {re.escape(example.choices[example.answer])}\n", text
    )
    return match[1] if match else "C"


def continue_started_choice(text):
    prompt, _, answer = text.rpartition("Answer: ")
    lines = [
        line
        for line in prompt.splitlines()
        if answer and line.startswith(answer) and line != answer
    ]
    return {lines[-1][len(answer)]: 12.0} if lines else {}


@pytest.fixture
def evaluate_policy(tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({name: token_id for token_id, name in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.save(str(tmp_path / "bytes.json"))
    tokenizer = Qwen3Tokenizer(tmp_path / "bytes.json")

    def evaluate_policy(policy, protocol="letter", context_length=4096, **flags):
        model = PolicyModel(tokenizer, policy, context_length)
        return evaluate(model, tokenizer, data="sample", protocol=protocol, **flags)

    return evaluate_policy


def get_warning_names(result):
    return {warning["check"] for warning in result.warnings}


def test_correct_model_has_no_warnings(evaluate_policy):
    result = evaluate_policy(build_letter_policy(choose_target_letter), rotate=True)
    assert (result.accuracy, get_warning_names(result)) == (1, set())
    assert "Warning" not in format_result(result)
    assert result.health["calibration_error"] < 0.01
    assert result.rotation["consistent_share"] == result.rotation["order_averaged_accuracy"] == 1


def test_single_letter_bias(evaluate_policy):
    result = evaluate_policy(build_letter_policy(lambda _: "A"), rotate=True)
    assert get_warning_names(result) == {"one_letter"}
    assert "Always answering A scores 25.00%" in " ".join(format_result(result).split())
    assert result.health["recall_by_gold"] == {"A": 1, "B": 0, "C": 0, "D": 0}
    assert result.health["calibration_error"] == pytest.approx(0.75, abs=0.01)
    assert result.rotation["consistent_share"] == 0
    assert result.rotation["order_averaged_accuracy"] == pytest.approx(39 * 0.25 / 40)


def test_two_letter_bias(evaluate_policy):
    result = evaluate_policy(build_letter_policy(lambda text: "AC"[len(text) % 2]))
    assert get_warning_names(result) == {"few_letters"}
    assert "A or C to 100%" in result.warnings[0]["observed"]


def test_tied_scores(evaluate_policy):
    correct_policy = build_letter_policy(choose_target_letter)
    result = evaluate_policy(
        lambda text: correct_policy(text) | ({"D": 12.0} if text.endswith(" ") else {})
    )
    assert get_warning_names(result) == {"ties"}
    assert (result.health["num_tied"], result.accuracy) == (30, 1)


def test_low_letter_probability(evaluate_policy):
    correct_policy = build_letter_policy(choose_target_letter)
    result = evaluate_policy(lambda text: correct_policy(text) | {"<": 20.0})
    assert get_warning_names(result) == {"no_letter_probability"}


def test_truncated_prompts(evaluate_policy):
    result = evaluate_policy(build_letter_policy(choose_target_letter), context_length=240)
    assert get_warning_names(result) == {"cut_prompts"}
    assert 0 < result.num_truncated == sum(sample.truncated for sample in result.samples) < 40


def test_length_bias(evaluate_policy):
    result = evaluate_policy(continue_started_choice, "teacher_forced")
    assert "longest_choice" in get_warning_names(result)


def test_remedies_omit_flags_that_are_set():
    samples = build_letter_samples(build_rows(4, range(4)))
    samples = [replace(sample, logprobs=[-9.0] * 4) for sample in samples]
    result = save_samples("run", samples, shots=5)
    remedies = {item["check"]: item["remedy"] for item in result.warnings}
    assert remedies["no_letter_probability"] == "Try --chat."
