"""Tokenization for a model of any library, with a cache of each word's token ids."""

import json
import re
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import jinja2
import tokenizers

from rfs_dist.errors import EvaluationError, summarize_error

Message = dict[str, str]
# (messages, template variables) -> the prompt, up to the start of the assistant's reply
ChatTemplate = Callable[[list[Message], Mapping[str, object]], str]

PROBE_MESSAGE = "ProbeText"

_WORD_START = re.compile(r"(?= )(?<=[!-~])")
_INNER_SPACE = re.compile(r" (?<![!-~] )")  # one that starts no word
# These stand in a cache key for such a space, and for the start of a text. No valid text has them.
_INNER_SPACE_MARKER, _TEXT_START_MARKER = "\ud800", "\ud801"
_SAFE_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # Qwen; Llama 3
}


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[list[str]], list[list[int]]]  # adds no special tokens
    decode: Callable[[list[int]], str]  # keeps special tokens
    prefix_token_ids: tuple[int, ...]  # prepended to every text, such as BOS
    chat_template: ChatTemplate | None
    backend_tokenizer: (
        tokenizers.Tokenizer | None
    )  # the Rust tokenizer, if `encode` only calls that
    fingerprint: str
    chat_template_source: str = ""
    wrapped_tokenizer: Any = None  # the wrapped tokenizer, from transformers or the book's package
    eos_token_ids: frozenset[int] = frozenset()
    template_tokens: tuple[str, ...] = ()  # the template's special-token variables, except BOS
    max_length: int | None = None  # the context length, if the model's config has none


def render_messages(apply_template: Callable[[list[Any]], str], messages: list[Message]) -> str:
    """Render `messages` with `apply_template`, and verify that the last user message is included.

    Templates of multimodal models iterate over a list of content parts, and silently drop a
    string. So the content is passed as a string first, and then as a list.
    """
    user_indices = (index for index, message in enumerate(messages) if message["role"] == "user")
    last_user_index = max(user_indices, default=-1)
    probe_messages = list(messages)
    probe_messages[last_user_index] = messages[last_user_index] | {"content": PROBE_MESSAGE}
    errors = []
    for convert in (list, _convert_to_content_parts):
        try:
            text = _apply_with_optional_system(apply_template, convert(messages))
            # The probe covers templates that rewrite the content, such as its line endings.
            if messages[last_user_index]["content"].strip() in text or PROBE_MESSAGE in (
                _apply_with_optional_system(apply_template, convert(probe_messages))
            ):
                return text
        except (jinja2.TemplateError, TypeError) as error:
            errors.append(error)
    if errors:
        raise EvaluationError(
            f"The chat template failed: {summarize_error(errors[0])}."
        ) from errors[0]
    raise EvaluationError(
        "The chat template renders a prompt without the question. Name a tokenizer with another "
        "template in --tokenizer, or use --no_chat."
    )


def _apply_with_optional_system(
    apply_template: Callable[[list[Any]], str], messages: list[Any]
) -> str:
    """Retry without the system message if the template rejects `messages`, as lm-eval does."""
    try:
        return apply_template(messages)
    except jinja2.TemplateError:
        non_system_messages = [message for message in messages if message["role"] != "system"]
        if len(non_system_messages) == len(messages):
            raise
    return apply_template(non_system_messages)


def _convert_to_content_parts(messages: list[Message]) -> list[Any]:
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        for message in messages
    ]


def find_last_word_start(text: str) -> int:
    """Return the last index at which `text` and any extension of it can be split, or 0."""
    index = text.rfind(" ")
    while index > 0 and not _WORD_START.match(text, index):
        index = text.rfind(" ", 0, index)
    return max(index, 0)


def supports_word_cache(backend: tokenizers.Tokenizer) -> bool:
    """Return whether tokenizing each word separately gives the ids of the whole text.

    A byte-level tokenizer splits text into pre-tokens with a regular expression, and never merges
    across them. In `_SAFE_PATTERNS`, a space either starts a pre-token or belongs to a run
    of white space, and there is no lookbehind. So a pre-token always ends between a visible
    character and a space.

    A SentencePiece-style tokenizer merges across the whole text, with a marker for each space. The
    same split is safe if no token in the vocabulary has that marker after another character.
    """
    normalizer_steps, pre_tokenizer_steps = (
        _get_steps(backend.normalizer),
        _get_steps(backend.pre_tokenizer),
    )
    if any(step["type"] != "NFC" for step in normalizer_steps):
        return False
    if getattr(backend.model, "dropout", None):
        return False
    # Added tokens are matched before pre-tokenization, and can contain or strip a space.
    added_tokens = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or " " in token.content for token in added_tokens):
        return False
    if [step["type"] for step in pre_tokenizer_steps] == ["Metaspace"]:
        return _never_merges_across_spaces(pre_tokenizer_steps[0]["replacement"], backend)
    return any(map(_splits_before_spaces, pre_tokenizer_steps)) and all(
        map(_is_safe_step, pre_tokenizer_steps)
    )


def _get_steps(component: Any) -> list[dict[str, Any]]:
    """Return the serialized steps of `component`, a normalizer or a pre-tokenizer."""
    if component is None:
        return []
    state = json.loads(component.__getstate__())  # `to_str` would also serialize the vocabulary
    if state["type"] != "Sequence":
        return [state]
    return list(state.get("pretokenizers") or state.get("normalizers") or [])


def _never_merges_across_spaces(space_marker: str, backend: tokenizers.Tokenizer) -> bool:
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE):
        return False
    if model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    vocabulary = backend.get_vocab()
    return space_marker in vocabulary and not any(
        space_marker in token.lstrip(space_marker) for token in vocabulary
    )


def _splits_before_spaces(step: dict[str, Any]) -> bool:
    if step["type"] == "Split":
        is_safe_pattern = step["pattern"].get("Regex") in _SAFE_PATTERNS
        return is_safe_pattern and step["behavior"] == "Isolated" and not step["invert"]
    return step["type"] == "ByteLevel" and bool(step["use_regex"])  # GPT-2's expression


def _is_safe_step(step: dict[str, Any]) -> bool:
    if step["type"] == "ByteLevel":
        return not step["add_prefix_space"]
    return step["type"] == "Digits" or _splits_before_spaces(step)


class WordCache:
    """Caches each word's token ids as packed 32-bit integers so that joining them is one copy."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._ids_by_word: dict[str, bytes] = {}

    def encode(self, texts: Iterable[str]) -> list[bytes]:
        """Return the packed token ids of each of `texts`."""
        words_by_text = list(map(_split_words, texts))
        # A table of this call's words fits the CPU's cache, unlike that of all words.
        words = dict.fromkeys(chain.from_iterable(words_by_text))
        ids_by_word: dict[str, Any] = dict(
            zip(words, map(self._ids_by_word.get, words), strict=True)
        )
        new_words = [word for word, ids in ids_by_word.items() if ids is None]
        new_texts = list(map(_restore_word, new_words))
        encodings = self._backend.encode_batch_fast(new_texts, add_special_tokens=False)
        for word, encoding in zip(new_words, encodings, strict=True):
            ids_by_word[word] = self._ids_by_word[word] = pack_token_ids(encoding.ids)
        get_ids = ids_by_word.__getitem__
        return [b"".join(map(get_ids, words)) for words in words_by_text]


def _split_words(text: str) -> list[str]:
    """Split `text` at each `_WORD_START`. `str.split` is several times as fast as that pattern."""
    has_leading_space = text.startswith(" ")
    words = _INNER_SPACE.sub(_INNER_SPACE_MARKER, text[has_leading_space:]).split(" ")
    if not has_leading_space:
        words[0] = _TEXT_START_MARKER + words[0]
    return words


def _restore_word(word: str) -> str:
    text = word[1:] if word.startswith(_TEXT_START_MARKER) else " " + word
    return text.replace(_INNER_SPACE_MARKER, " ")


def build_word_cache(backend: tokenizers.Tokenizer | None) -> WordCache | None:
    return WordCache(backend) if backend and supports_word_cache(backend) else None


def pack_token_ids(token_ids: Iterable[int]) -> bytes:
    """Return `token_ids` as consecutive int32 values."""
    return array("i", token_ids).tobytes()
