"""Tokenize prompts into log-probability requests that fit the model's context."""

import re
from array import array
from bisect import bisect
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from rfs_dist.config import EvalConfig
from rfs_dist.engine.prefix_tree import get_common_prefix_length
from rfs_dist.errors import EvaluationError
from rfs_dist.prompts.builder import FewShotPrefix, Prompt, PromptVariant
from rfs_dist.prompts.chat import PromptRenderer
from rfs_dist.prompts.templates import EvalProtocol
from rfs_dist.requests import BYTES_PER_TOKEN_ID, PackedRequests, TokenIds
from rfs_dist.text import find_common_prefix
from rfs_dist.tokenizer import (
    Tokenizer,
    WordCache,
    build_word_cache,
    find_last_word_start,
    pack_token_ids,
)

MAX_TEMPLATE_SUFFIX_TOKENS = 16
_LETTER = re.compile("(?<![A-Za-z])[A-Z](?![a-z])")


# Run ids hash this tuple by position, so its fields must keep their order.
class RenderedPrompt(NamedTuple):
    """The context is `common_text + suffixes[0]`. Each later suffix includes one answer."""

    common_text: str
    suffixes: list[str]


class EncodedChoices(NamedTuple):
    """The requests that score the choices of some prompts."""

    requests: PackedRequests  # by prompt, then by variant, then by choice
    request_offsets: list[int]  # of each prompt's first request, and of the end
    truncated: list[bool]  # by prompt
    # For the `letter` grader: each request's number of scored tokens, up to and with the letter.
    letter_token_counts: list[int] | None


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        context_length: int,
        protocol: EvalProtocol,
        config: EvalConfig,
    ) -> None:
        self._tokenizer = tokenizer
        self._protocol = protocol
        self.renderer = PromptRenderer(tokenizer, protocol.prompt_template, config)
        self._context_length = context_length
        self._has_letter_grader = "letter" in protocol.graders
        self._bos_ids = pack_token_ids(tokenizer.prefix_token_ids)
        self._encoded_prefixes: dict[FewShotPrefix, tuple[str, bytes]] = {}
        self._scores_one_token = protocol.token_boundary_rule == "book_first"
        self._is_letter_token = cache(
            lambda packed_id: bool(_LETTER.search(tokenizer.decode(array("i", packed_id).tolist())))
        )

    @cached_property
    def _word_cache(self) -> WordCache | None:
        return build_word_cache(self._tokenizer.backend_tokenizer)

    def render(
        self, prefix: FewShotPrefix, variant: PromptVariant, reasoning: str | None = None
    ) -> RenderedPrompt:
        renderer, (stem, answers) = self.renderer, variant
        context = renderer.render_answer_context(prefix, stem, reasoning)
        if renderer.chat and self._protocol.prompt_template.answer_turn == "user":
            texts = [
                context,
                *(renderer.render_answer_context(prefix, stem + item) for item in answers),
            ]
            common_text = find_common_prefix(texts)
            return RenderedPrompt(common_text, [text[len(common_text) :] for text in texts])
        common_text = (
            context.rstrip() if self._protocol.token_boundary_rule == "lm_eval" else context
        )
        separator = context[len(common_text) :] + renderer.get_separator(reasoning is not None)
        return RenderedPrompt(common_text, ["", *[separator + answer for answer in answers]])

    def render_identity_probe(self) -> list[object]:
        """Return a rendered placeholder prompt, which stands for the templates in a run's id."""
        tokens = self._tokenizer.template_tokens if self.renderer.chat else ()
        return [
            self.render(FewShotPrefix("header", ()), PromptVariant("stem", ("answer",))),
            *tokens,
        ]

    def encode(self, prompts: Sequence[Prompt]) -> EncodedChoices:
        rendered = [
            [
                self.render(prompt.few_shot_prefix, variant, prompt.reasoning)
                for variant in prompt.variants
            ]
            for prompt in prompts
        ]
        texts_ids = iter(self._tokenize(prompts, rendered))
        request_ids: list[bytes] = []
        scored_counts: list[int] = []
        offsets = [0]
        for prompt in prompts:
            for variant in prompt.variants:
                context_ids = next(texts_ids)
                for full_ids in islice(texts_ids, len(variant.continuations)):
                    start = len(context_ids)
                    if not full_ids.startswith(context_ids) or self._scores_one_token:
                        full_ids, start = self._apply_boundary_rule(context_ids, full_ids)
                    request_ids.append(full_ids)
                    scored_counts.append((len(full_ids) - start) // BYTES_PER_TOKEN_ID)
            offsets.append(len(request_ids))
        self._validate_scored_counts(prompts, offsets, scored_counts)
        letter_token_counts = None
        if self._has_letter_grader:
            letter_token_counts = list(
                map(self._count_letter_tokens, request_ids, scored_counts, strict=True)
            )
        # Truncate from the left. The last token is never an input, so one more fits.
        max_bytes, lengths = (
            BYTES_PER_TOKEN_ID * (self._context_length + 1),
            list(map(len, request_ids)),
        )
        truncated = (np.maximum.reduceat(lengths, offsets[:-1]) > max_bytes).tolist()
        requests = PackedRequests([ids[-max_bytes:] for ids in request_ids], scored_counts)
        return EncodedChoices(requests, offsets, truncated, letter_token_counts)

    def validate_choice_lengths(self, prompts: Sequence[Prompt]) -> None:
        """Raise before a run starts if a choice in `prompts` cannot fit in the context."""
        # A token has at least one byte. The margin allows for a normalizer that expands the text,
        # and for the chat template's suffix.
        max_safe_bytes = (self._context_length - MAX_TEMPLATE_SUFFIX_TOKENS) // 2
        for prompt in prompts:
            answers = prompt.variants[0].continuations
            if len("".join(answers).encode()) > max_safe_bytes and any(
                len(answer.encode()) > max_safe_bytes for answer in answers
            ):
                self.encode([prompt])

    def encode_texts(self, prompts: Sequence[Prompt], texts: Sequence[str]) -> list[TokenIds]:
        """Tokenize `texts`, which hold one rendered context for each of `prompts`."""
        packed_ids = self._tokenize(prompts, [[RenderedPrompt(text, [""])] for text in texts])
        return [np.frombuffer(ids, np.int32) for ids in packed_ids]

    def _tokenize(
        self, prompts: Sequence[Prompt], rendered: list[list[RenderedPrompt]]
    ) -> list[bytes]:
        """Return the packed ids of every text in `rendered`, in order and after any BOS."""
        if self._word_cache and not self._has_special_token_syntax(prompts):
            return self._add_bos(self._tokenize_by_word(self._word_cache, prompts, rendered))
        texts = [
            common_text + suffix
            for variants in rendered
            for common_text, suffixes in variants
            for suffix in suffixes
        ]
        return self._add_bos([pack_token_ids(ids) for ids in self._tokenizer.encode(texts)])

    def _has_special_token_syntax(self, prompts: Sequence[Prompt]) -> bool:
        # The book's tokenizer splits text at anything like <|this|>, even if it contains spaces.
        prefixes = {prompt.few_shot_prefix for prompt in prompts}
        texts = list(map(self.renderer.render_plain_prefix, prefixes))
        for prompt in prompts:
            stem, answers = prompt.variants[0]
            texts += stem, prompt.reasoning or "", *answers
        return "<|" in " ".join(texts)

    def _tokenize_by_word(
        self, word_cache: WordCache, prompts: Sequence[Prompt], rendered: list[list[RenderedPrompt]]
    ) -> list[bytes]:
        """Tokenize each text in three segments: the few-shot prefix, the stem and the suffix."""
        segments: list[str] = []
        prefix_ids_and_counts: list[tuple[bytes, int]] = []
        for prompt, variants in zip(prompts, rendered, strict=True):
            for common_text, suffixes in variants:
                prefix_text, prefix_ids = self._encode_prefix(word_cache, prompt.few_shot_prefix)
                if not common_text.startswith(prefix_text + " "):
                    prefix_text, prefix_ids = "", b""
                word_start = find_last_word_start(common_text)
                segments.append(common_text[len(prefix_text) : word_start])
                segments += [common_text[word_start:] + suffix for suffix in suffixes]
                prefix_ids_and_counts.append((prefix_ids, len(suffixes)))
        segment_ids = iter(word_cache.encode(segments))
        packed_ids = []
        for prefix_ids, suffix_count in prefix_ids_and_counts:
            common_ids = prefix_ids + next(segment_ids)
            packed_ids += [common_ids + ids for ids in islice(segment_ids, suffix_count)]
        return packed_ids

    def _encode_prefix(self, word_cache: WordCache, prefix: FewShotPrefix) -> tuple[str, bytes]:
        """Return the rendered text before the stem, up to its last word, and its packed ids."""
        if prefix not in self._encoded_prefixes:
            text = find_common_prefix(
                [self.renderer.render_answer_context(prefix, stem) for stem in "ab"]
            )
            text = text[: find_last_word_start(text)]
            self._encoded_prefixes[prefix] = text, word_cache.encode([text])[0]
        return self._encoded_prefixes[prefix]

    def _add_bos(self, texts_ids: list[bytes]) -> list[bytes]:
        """Prepend the tokenizer's BOS, unless a chat template has already written it."""
        bos = self._bos_ids
        return (
            [ids if ids.startswith(bos) else bos + ids for ids in texts_ids] if bos else texts_ids
        )

    def _apply_boundary_rule(self, context_ids: bytes, full_ids: bytes) -> tuple[bytes, int]:
        """Return a request's packed ids, and the offset of the scored ones.

        `full_ids` encodes the context with one answer. See `TokenBoundaryRule`.
        """
        boundary = self._protocol.token_boundary_rule
        start = len(context_ids)
        if boundary != "lm_eval" and not full_ids.startswith(context_ids):
            arrays = (np.frombuffer(ids, np.int32) for ids in (context_ids, full_ids))
            start = BYTES_PER_TOKEN_ID * get_common_prefix_length(*arrays)
        if self._scores_one_token:
            full_ids = full_ids[: start + BYTES_PER_TOKEN_ID]
        if boundary == "divergence":
            return full_ids, start
        return context_ids + full_ids[start:], len(context_ids)

    def _validate_scored_counts(
        self, prompts: Sequence[Prompt], offsets: list[int], scored_counts: list[int]
    ) -> None:
        for count in (min(scored_counts), max(scored_counts)):
            if not 0 < count <= self._context_length:
                example = prompts[bisect(offsets, scored_counts.index(count)) - 1].example
                raise EvaluationError(
                    f"A choice of {example} is {count:,} tokens long; this model can score from 1 "
                    f"to {self._context_length:,}."
                )

    def _count_letter_tokens(self, packed_ids: bytes, scored_count: int) -> int:
        """Return 1, or more if the space before the letter is a separate token."""
        start = len(packed_ids) - BYTES_PER_TOKEN_ID * scored_count
        for count in range(1, scored_count):
            if self._is_letter_token(packed_ids[start : (start := start + BYTES_PER_TOKEN_ID)]):
                return count
        return scored_count
