"""Token ids of prompts, compared with whole-string tokenization and with lm-eval."""

import dataclasses
from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reasoning_from_scratch.qwen3 import Qwen3Tokenizer
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, TokenizersBackend

from rfs_dist import EvaluationError
from rfs_dist.config import EvalConfig
from rfs_dist.data import Example, Subset
from rfs_dist.models.book import adapt_tokenizer as adapt_book_tokenizer
from rfs_dist.models.pretrained.tokenizer import adapt_tokenizer as adapt_pretrained_tokenizer
from rfs_dist.prompts.builder import build_prompts
from rfs_dist.prompts.templates import PROTOCOLS
from rfs_dist.tokenizer import supports_word_cache
from tests.support import references
from tests.support.inputs import (
    EXHAUSTIVE,
    ONLY_EXHAUSTIVE,
    build_test_encoder,
    build_test_prompts,
    load,
)

SAMPLE_DATASET = load(data="sample")
SCORED_PROTOCOLS = [
    name for name, protocol in PROTOCOLS.items() if not protocol.generation_template
]
CHAT_TEMPLATE = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{% endfor %}[a]"
get_cached_prompts = cache(build_test_prompts)


def encode_prompts(
    tokenizer, prompts, protocol="teacher_forced", chat=False, context_length=100_000
):
    """Return each choice's token ids and its number of scored tokens."""
    encoded = build_test_encoder(tokenizer, protocol, context_length, chat=chat).encode(prompts)
    return [(ids.tolist(), count) for ids, count in encoded.requests]


def build_prompt(protocol, text="Q", choices=("x", "y")):
    question = Example(Subset("s"), 0, text, tuple(choices), 0)
    data = dataclasses.replace(SAMPLE_DATASET, subsets=[question.subset], examples=[question])
    return build_prompts(data, PROTOCOLS[protocol], EvalConfig())


def build_sentencepiece_tokenizer(template=None, special_tokens_template="<s> $A"):
    """Return a tokenizer whose ids are ASCII codes, with merges for " A" and " B"."""
    vocabulary = {"<s>": 1, "</s>": 2, "▁": 32, "▁A": 200, "▁B": 201}
    vocabulary |= {chr(code): code for code in [10, *range(33, 127)]}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "A"), ("▁", "B")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(
        special_tokens_template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer = TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    return adapt_pretrained_tokenizer(tokenizer)


def train_sentencepiece_tokenizer(merges_across_words=False):
    backend = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(split=not merges_across_words)
    specials = ["<unk>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=specials, show_progress=False)
    trainer.initial_alphabet = list("[]")  # of the template: unknown, they would fuse with a choice
    backend.train_from_iterator(
        [item.variants[0].stem for item in build_test_prompts("sample")], trainer
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer = TokenizersBackend(tokenizer_object=backend, chat_template=CHAT_TEMPLATE)
    return adapt_pretrained_tokenizer(tokenizer)


def encode_ascii(text):
    return list(text.encode())


STEM_IDS = encode_ascii("Q\nA. x\nB. y\nAnswer:")


def test_ids_of_a_byte_level_tokenizer(hub_model):
    gpt2 = adapt_pretrained_tokenizer(
        AutoTokenizer.from_pretrained(hub_model("distilbert/distilgpt2"))
    )
    stem = [48, 198, 32, 13, 2124, 198, 33, 13, 331, 198, 33706, 25]
    assert encode_prompts(gpt2, build_prompt("teacher_forced")) == [
        ([*stem, 317, 13, 2124], 3),
        ([*stem, 347, 13, 331], 3),
    ]
    # The book's script keeps the prompt's trailing space (220), and then feeds " A" as well.
    assert encode_prompts(gpt2, build_prompt("book"), "book")[0] == ([*stem, 220, 317, 13, 2124], 3)


@pytest.mark.parametrize("special_tokens_template", ["<s> $A", "<s> $A </s>"])
def test_ids_of_a_tokenizer_that_adds_bos(special_tokens_template):
    assert encode_prompts(
        build_sentencepiece_tokenizer(special_tokens_template=special_tokens_template),
        build_prompt("teacher_forced"),
    ) == [
        ([1, 32, *STEM_IDS, 200, *encode_ascii(". x")], 4),
        ([1, 32, *STEM_IDS, 201, *encode_ascii(". y")], 4),
    ]


def test_bos_is_not_duplicated():
    actual = encode_prompts(
        build_sentencepiece_tokenizer("{{ bos_token }}" + CHAT_TEMPLATE),
        build_prompt("teacher_forced"),
        chat=True,
    )
    assert actual[0] == ([1, *encode_ascii("[u]"), *STEM_IDS, *encode_ascii("[a]A. x")], 4)


@pytest.mark.parametrize(
    "ending",
    [
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        "{{ '<think>\\n' }}",  # always opens a block
    ],
)
def test_a_thinking_template_gets_a_closed_block(ending):
    actual = encode_prompts(
        build_sentencepiece_tokenizer(CHAT_TEMPLATE + ending),
        build_prompt("teacher_forced"),
        chat=True,
    )
    assert actual[0] == (
        [1, 32, *encode_ascii("[u]"), *STEM_IDS, *encode_ascii("[a]<think>\n\n</think>\n\nA. x")],
        4,
    )


def test_unsupported_system_message_is_dropped():
    system_guard = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    actual = encode_prompts(
        build_sentencepiece_tokenizer(system_guard + CHAT_TEMPLATE),
        build_prompt("letter"),
        "letter",
        chat=True,
    )
    assert actual[1] == ([1, 32, *encode_ascii("[u]"), *STEM_IDS, *encode_ascii("[a]B")], 1)


@pytest.mark.parametrize("chat", [False, True])
def test_text_reaches_the_model_unchanged(chat, book_dir):
    tokenizer = Qwen3Tokenizer(book_dir / "tokenizer-base.json")
    text, choices = "  {0} {subject} {{ x }}\n\n%s\t? ", (" {a}\n", "None ")
    [(ids, _), _] = encode_prompts(
        adapt_book_tokenizer(tokenizer), build_prompt("teacher_forced", text, choices), chat=chat
    )
    assert f"{text}\nA.  {{a}}\n\nB. None \nAnswer:" in tokenizer.decode(ids)
    assert tokenizer.decode(ids).endswith("A.  {a}\n")


def test_truncation_is_from_the_left_and_keeps_the_answer():
    [(ids, count), _] = encode_prompts(
        build_sentencepiece_tokenizer(), build_prompt("teacher_forced"), context_length=6
    )
    assert (ids, count) == ([*encode_ascii("er:"), 200, *encode_ascii(". x")], 4)
    with pytest.raises(EvaluationError, match=r"s question 0 .* 4 tokens long"):
        encode_prompts(
            build_sentencepiece_tokenizer(), build_prompt("teacher_forced"), context_length=3
        )


def test_chat_needs_a_template():
    with pytest.raises(EvaluationError, match="no chat template"):
        encode_prompts(build_sentencepiece_tokenizer(), build_prompt("letter"), chat=True)


def test_only_safe_tokenizers_support_the_word_cache(book_dir):
    assert not supports_word_cache(
        train_sentencepiece_tokenizer(merges_across_words=True).backend_tokenizer
    )
    for token, expected in [("<x>", True), ("a b", False), (AddedToken("<x>", rstrip=True), False)]:
        backend = Tokenizer.from_file(str(book_dir / "tokenizer-base.json"))
        backend.add_tokens([token])
        assert supports_word_cache(backend) == expected


@pytest.fixture(
    scope="module",
    params=[
        "qwen",
        "sentencepiece",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
    ],
)
def any_tokenizer(request, hub_model):
    if request.param == "qwen":
        tokenizer = adapt_book_tokenizer(
            Qwen3Tokenizer(request.getfixturevalue("qwen_tokenizer_file"))
        )
    elif request.param == "sentencepiece":
        tokenizer = train_sentencepiece_tokenizer()
    else:
        tokenizer = adapt_pretrained_tokenizer(
            AutoTokenizer.from_pretrained(hub_model(request.param))
        )
    assert supports_word_cache(tokenizer.backend_tokenizer)
    return tokenizer


def assert_word_cache_matches_tokenizer(tokenizer, prompts, protocol, chat):
    chat = chat and tokenizer.chat_template is not None
    uncached_tokenizer = dataclasses.replace(tokenizer, backend_tokenizer=None)
    for start in range(0, len(prompts), 2000):
        chunk = prompts[start : start + 2000]
        assert encode_prompts(tokenizer, chunk, protocol, chat) == encode_prompts(
            uncached_tokenizer, chunk, protocol, chat
        )


EDGE_CASE_STRINGS = [
    "a",
    "B",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "'s",
    "'",
    "12",
    ".",
    "é",
    "e\u0301",
    "\u0301",
    "\xa0",
    "字",
]
EDGE_CASE_STRINGS += ["<|im_end|>", "<|endoftext|>", "<| x |>", "<think>", "\x1c"]
edge_case_texts = st.lists(st.sampled_from(EDGE_CASE_STRINGS), max_size=8).map("".join)


@pytest.mark.slow
@settings(max_examples=3000 if EXHAUSTIVE else 150)
@example("", "<| x |>", "cloze", False)
@given(edge_case_texts, edge_case_texts, st.sampled_from(SCORED_PROTOCOLS), st.booleans())
def test_word_cache_matches_the_tokenizer_on_edge_cases(
    any_tokenizer, text, choice, protocol, chat
):
    prompts = build_prompt(protocol, text, (choice + "x y z", "x y z" + choice))
    assert_word_cache_matches_tokenizer(any_tokenizer, prompts, protocol, chat)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "shots", "chat"),
    [("teacher_forced", 0, False), ("book", 0, True), ("cloze", 0, True), ("letter", 5, False)],
)
def test_word_cache_matches_the_tokenizer_on_mmlu(any_tokenizer, mmlu, protocol, shots, chat):
    limit = None if EXHAUSTIVE else 8 if protocol == "teacher_forced" else 2
    prompts = get_cached_prompts(mmlu, protocol, shots=shots, limit=limit)
    assert_word_cache_matches_tokenizer(any_tokenizer, prompts, protocol, chat)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "shots"), [("letter", 5), ("cloze", 0), ("letter", 0), ("cloze", 5)]
)
@pytest.mark.parametrize(
    ("name", "subsets", "count"),
    [
        ("sample", "all", 40),
        ("mmlu", "college_physics,us_foreign_policy", 202),
        pytest.param("mmlu", "all", 14_042, marks=ONLY_EXHAUSTIVE),
    ],
)
def test_prompts_equal_lm_evals(protocol, shots, name, subsets, count, request):
    workdir = request.getfixturevalue(f"{name}_workdir")
    prompts = build_test_prompts(workdir / "cais/mmlu", protocol, shots=shots, subsets=subsets)
    subjects = sorted({item.example.subset.name for item in prompts})
    requests = references.build_lm_eval_requests(workdir, protocol, subjects, shots)
    encoder = build_test_encoder(build_sentencepiece_tokenizer(), protocol)
    rendered = [encoder.render(item.few_shot_prefix, item.variants[0]) for item in prompts]
    actual = [
        (common_text + suffixes[0], ending)
        for common_text, suffixes in rendered
        for ending in suffixes[1:]
    ]
    assert len(actual) == 4 * count
    assert actual == [item.args for item in requests]
