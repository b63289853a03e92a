"""Compare end-to-end float32 scores with the book's script, lm-eval and a reference loop."""

from itertools import zip_longest

import numpy as np
import pytest
import torch
from reasoning_from_scratch.qwen3 import Qwen3Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from rfs_dist import evaluate
from tests.support import references
from tests.support.inputs import EXHAUSTIVE, ONLY_EXHAUSTIVE, get_sample_scores, load_test_examples
from tests.support.models import TINY_BOOK_CONFIG, build_book_model

SMOL, SMOL_CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_OVERFLOW_CASE = ("distilbert/distilgpt2", "high_school_european_history", 3, 1)


def load_book_tokenizer(path, which_model, thinking=True):
    chat = which_model == "reasoning"
    return Qwen3Tokenizer(path, chat, add_generation_prompt=chat, add_thinking=thinking)


def format_stem(example):
    a, b, c, d = example.choices
    return f"{example.question}\nA. {a}\nB. {b}\nC. {c}\nD. {d}\nAnswer:"


def compute_reference_scores(model, encode, contexts, examples, separator):
    scores = []
    for context, example in zip(contexts, examples, strict=True):
        answers = [
            f"{separator}{letter}. {text}"
            for letter, text in zip("ABCD", example.choices, strict=True)
        ]
        sequences = [encode(context + answer) for answer in answers]
        token_counts = [len(sequence) - len(encode(context)) for sequence in sequences]
        scores.append(
            [
                references.compute_summed_logprob(model, ids, n) / n
                for ids, n in zip(sequences, token_counts, strict=True)
            ]
        )
    return scores


@pytest.mark.slow
@pytest.mark.parametrize("which_model", ["base", "reasoning"])
def test_book_protocol_matches_the_script(
    which_model, book_script, mmlu, qwen_tokenizer_file, tmp_path
):
    model = build_book_model({**TINY_BOOK_CONFIG, "vocab_size": 151_936, "emb_dim": 32})
    torch.save(model.state_dict(), tmp_path / f"qwen3-0.6B-{which_model}.pth")
    (tmp_path / f"tokenizer-{which_model}.json").symlink_to(qwen_tokenizer_file)
    selection = {"subsets": "high_school_mathematics,virology,college_computer_science", "limit": 2}
    result = evaluate(
        which_model=which_model, local_dir=tmp_path, protocol="book", data=mmlu, **selection
    )
    tokenizer = load_book_tokenizer(qwen_tokenizer_file, which_model)
    expected = references.compute_book_script_scores(
        book_script, model, tokenizer, load_test_examples(mmlu, **selection)
    )
    np.testing.assert_allclose(get_sample_scores(result), expected, atol=1e-3)


@pytest.mark.parametrize("name", [SMOL, SMOL_CHAT])
def test_book_protocol_matches_the_script_on_real_weights(name, book_script, hub_model):
    directory, chat = hub_model(name), name == SMOL_CHAT
    selection = {"subsets": "astronomy" if chat else "elementary_mathematics", "limit": 1}
    result = evaluate(name, data="sample", protocol="book", chat=chat, dtype="float32", **selection)
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(directory)

    class BookStyleTokenizer:
        def encode(self, text):
            turn = [{"role": "user", "content": text}]
            apply_template = tokenizer.apply_chat_template
            return tokenizer.encode(
                apply_template(turn, tokenize=False, add_generation_prompt=True) if chat else text
            )

    examples = load_test_examples("sample", **selection)
    expected = references.compute_book_script_scores(
        book_script, lambda ids: model(ids).logits, BookStyleTokenizer(), examples
    )
    np.testing.assert_allclose(get_sample_scores(result), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("which_model", ["base", "reasoning"])
@pytest.mark.parametrize("shots", [0, 2])
def test_teacher_forced_matches_the_reference(which_model, shots, book_dir):
    result = evaluate(
        which_model=which_model, local_dir=book_dir, data="sample", shots=shots, limit=3
    )
    tokenizer = load_book_tokenizer(
        book_dir / f"tokenizer-{which_model}.json", which_model, thinking=False
    )
    examples, contexts = load_test_examples("sample", limit=3), []
    for example in examples:
        context = ""
        for shot in load_test_examples("sample", split="dev", subsets=example.subset.name)[:shots]:
            gold = f"{'ABCD'[shot.answer]}. {shot.choices[shot.answer]}"
            turns = f"<|im_start|>user\n{format_stem(shot)}<|im_end|>\n"
            turns += f"<|im_start|>assistant\n{gold}<|im_end|>\n"
            context += f"{format_stem(shot)} {gold}\n\n" if which_model == "base" else turns
        contexts.append(
            context
            + (
                format_stem(example)
                if which_model == "base"
                else tokenizer._wrap_chat(format_stem(example))
            )
        )
    model = build_book_model(seed=int(which_model == "reasoning"))
    separator = " " if which_model == "base" else ""
    expected = compute_reference_scores(
        model, lambda text: tokenizer.encode(text, False), contexts, examples, separator
    )
    np.testing.assert_allclose(get_sample_scores(result), expected, atol=1e-3)
    assert [s.prediction for s in result.samples] == ["ABCD"[np.argmax(row)] for row in expected]


@pytest.mark.parametrize("name", [SMOL, SMOL_CHAT])
def test_every_scoring_rule_matches_the_reference_on_real_weights(name, hub_model):
    selection = {"limit": 1, "subsets": "all" if EXHAUSTIVE else "astronomy,nutrition"}
    directory, examples, chat = (
        hub_model(name),
        load_test_examples("sample", **selection),
        name == SMOL_CHAT,
    )
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    token_logprobs, bits = [], []
    for example in examples:
        turns = [{"role": "system", "content": "Be brief."}]
        turns += [{"role": "user", "content": format_stem(example)}]
        context = f"Be brief.\n\n{format_stem(example)}"
        if chat:
            apply_template = tokenizer.apply_chat_template
            context = apply_template(turns, tokenize=False, add_generation_prompt=True)
        answers = [
            " " * (not chat) + f"{letter}. {text}"
            for letter, text in zip("ABCD", example.choices, strict=True)
        ]
        sequences = [tokenizer.encode(context + answer) for answer in answers]
        context_length = len(tokenizer.encode(context))
        token_logprobs.append(
            [
                references.compute_token_logprobs(model, ids, len(ids) - context_length)
                for ids in sequences
            ]
        )
        byte_count = len(answers[example.answer].encode())
        bits.append(-sum(token_logprobs[-1][example.answer]) / np.log(2) / byte_count)

    flags = {"data": "sample", "chat": chat, "system": "Be brief.", **selection}
    result = evaluate(name, dtype="float32", **flags)
    for rule, reduce in {"mean": np.mean, "sum": sum, "letter": lambda actual: actual[0]}.items():
        expected = [list(map(reduce, choices)) for choices in token_logprobs]
        actual = [sample.scores_by_reading[rule] for sample in result.samples]
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        is_correct = np.argmax(expected, 1) == [example.answer for example in examples]
        assert result.readings[rule]["accuracy"] == is_correct.mean()
    assert result.accuracy == result.readings["mean"]["accuracy"]
    assert result.gold_bits_per_byte == pytest.approx(np.mean(bits), abs=1e-4)
    bfloat16_result = evaluate(name, dtype="bfloat16", **flags)
    assert result.execution["path"] == bfloat16_result.execution["path"] == "tuned"
    np.testing.assert_allclose(
        get_sample_scores(bfloat16_result), get_sample_scores(result), atol=0.1
    )


@pytest.mark.slow
@pytest.mark.parametrize("which_model", ["base", "reasoning"])
def test_book_logprob_scores_the_first_new_token_after_the_book_prompt(which_model, book_dir):
    result = evaluate(
        which_model=which_model, local_dir=book_dir, data="sample", protocol="book_logprob"
    )
    encode = load_book_tokenizer(book_dir / f"tokenizer-{which_model}.json", which_model).encode
    model, expected = build_book_model(seed=int(which_model == "reasoning")), []
    for text in (f"{format_stem(example)} " for example in load_test_examples("sample")):
        context = encode(text)
        sequences = [encode(text + letter) for letter in "ABCD"]
        pairs = (zip_longest(sequence, context) for sequence in sequences)
        first_tokens = [
            next(token for token, context_token in pair if token != context_token) for pair in pairs
        ]
        expected.append(
            [
                references.compute_summed_logprob(model, [*context, token_id], 1)
                for token_id in first_tokens
            ]
        )
    np.testing.assert_allclose(get_sample_scores(result), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("protocol", "name", "subject", "shots", "limit"),
    [
        ("letter", SMOL, "astronomy", 2, 2),
        ("cloze", SMOL_CHAT, "formal_logic", 1, 1),
        ("cloze", SMOL, "college_mathematics", 0, 2),
        ("letter", SMOL_CHAT, "virology", 0, 2),
        ("letter", *CONTEXT_OVERFLOW_CASE),
        pytest.param("cloze", *CONTEXT_OVERFLOW_CASE, marks=ONLY_EXHAUSTIVE),
        pytest.param("cloze", SMOL, "astronomy", 3, 2, marks=ONLY_EXHAUSTIVE),
        pytest.param("letter", SMOL_CHAT, "formal_logic", 2, 2, marks=ONLY_EXHAUSTIVE),
    ],
)
def test_scores_match_lm_eval(protocol, name, subject, shots, limit, hub_model, request):
    from lm_eval.models.huggingface import HFLM

    in_sample = subject in {example.subset.name for example in load_test_examples("sample")}
    data = "sample" if in_sample else request.getfixturevalue("mmlu")
    workdir = request.getfixturevalue("sample_workdir" if in_sample else "mmlu_workdir")
    lm, chat = HFLM(str(hub_model(name)), device="cpu", dtype="float32"), name == SMOL_CHAT
    template = lm.apply_chat_template if chat else None
    requests = references.build_lm_eval_requests(
        workdir, protocol, [subject], shots, limit, template
    )
    expected = references.compute_lm_eval_scores(lm, requests)
    flags = {"protocol": protocol, "subsets": subject, "shots": shots, "limit": limit, "chat": chat}
    result = evaluate(name, data=data, dtype="float32", **flags)
    np.testing.assert_allclose(get_sample_scores(result), expected, atol=2e-3, rtol=0)
    assert result.num_truncated == (limit if "gpt2" in name else 0)

    docs = [item.doc for item in requests[::4]]
    lengths = [[len(choice) for choice in doc["choices"]] for doc in docs]
    accuracy_norm = np.mean(
        np.argmax(np.divide(expected, lengths), 1) == [doc["answer"] for doc in docs]
    )
    assert result.accuracy_norm == (pytest.approx(accuracy_norm) if protocol == "cloze" else None)
    assert result.readings.get("per_character", {}).get("accuracy") == result.accuracy_norm
