"""Encode prompts as generation requests, and decode the generated tokens as completions."""

from collections.abc import Sequence
from typing import NamedTuple

from rfs_dist.backends import BackendInfo
from rfs_dist.backends.stopping import decode_completion, find_stop_string, has_stop_letter
from rfs_dist.config import EvalConfig
from rfs_dist.data import LETTERS
from rfs_dist.fingerprint import compute_fingerprint
from rfs_dist.prompts.builder import FewShotPrefix, Prompt
from rfs_dist.prompts.encoder import PromptEncoder
from rfs_dist.prompts.templates import EvalProtocol
from rfs_dist.reasoning import THINK_TAGS, find_open_format, is_truncated_in_reasoning
from rfs_dist.records import CompletionOutput, FinishReason
from rfs_dist.requests import GenerationRequest, StopConditions, TokenIds
from rfs_dist.tokenizer import Tokenizer


class EncodedPrompt(NamedTuple):
    prompt: Prompt
    token_ids: TokenIds
    max_tokens: int
    truncated: bool
    stop: StopConditions


class GenerationEncoder:
    """Requests an answer if `protocol` generates one, and otherwise the reasoning for --think."""

    def __init__(
        self, protocol: EvalProtocol, config: EvalConfig, encoder: PromptEncoder, info: BackendInfo
    ) -> None:
        template, renderer = protocol.generation_template, encoder.renderer
        tokenizer, reasoning = info.tokenizer, renderer.reasoning_format
        self._encoder, self._decode = encoder, tokenizer.decode
        self._context_length, self._seed = info.context_length, config.seed
        self._template, self._reasoning_format = template, reasoning
        self._render = (
            renderer.render_answer_context if template else renderer.render_reasoning_context
        )
        self._max_tokens = config.max_new_tokens or max(config.think)

        self._base_stop_strings = (
            template.stop_strings if template else renderer.reasoning_stop_strings
        )
        stop_token_ids = info.eos_token_ids | tokenizer.eos_token_ids
        stop_token_ids |= _find_end_of_turn_ids(tokenizer, renderer.render_turn_suffix())
        if reasoning and reasoning.channel_end:
            stop_token_ids |= _get_token_ids(tokenizer, *reasoning.end_tokens)
            stop_token_ids -= _get_token_ids(tokenizer, reasoning.channel_end)
            self._base_stop_strings += (reasoning.channel_end,) if template else ()
        few_shot_stop_strings = template.few_shot_stop_strings if template and config.shots else ()
        self._stop = StopConditions(
            stop_token_ids,
            self._base_stop_strings + few_shot_stop_strings,
            skip_reasoning=template is not None,
        )

    def get_identity_fields(self) -> list[object]:
        """Return what a run's identity hashes. Few-shot stops only save time, so it omits them."""
        text, reasoning = self._render(FewShotPrefix("header", ()), "stem"), self._reasoning_format
        format_names = [reasoning.name] if reasoning and reasoning is not THINK_TAGS else []
        return [text, self._base_stop_strings, sorted(self._stop.token_ids), *format_names]

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[EncodedPrompt]:
        texts = [
            self._render(prompt.few_shot_prefix, prompt.variants[0].stem) for prompt in prompts
        ]
        # A long prompt is truncated to leave tokens for the output, but keeps half of the context.
        # For --think the reserve is fixed, or one budget would change another's prompt.
        reserved_tokens = self._max_tokens if self._template else self._context_length // 4
        max_length = self._context_length - min(reserved_tokens, self._context_length // 2)
        token_ids = self._encoder.encode_texts(prompts, texts)
        return [
            EncodedPrompt(
                prompt,
                tokens[-max_length:],
                min(self._max_tokens, self._context_length - min(len(tokens), max_length)),
                truncated=len(tokens) > max_length,
                stop=self._build_stop_conditions(prompt, text),
            )
            for prompt, text, tokens in zip(prompts, texts, token_ids, strict=True)
        ]

    def build_request(
        self, encoded: EncodedPrompt, sample_index: int, resumed_token_ids: TokenIds | None
    ) -> GenerationRequest:
        example = encoded.prompt.example
        seed_inputs = [self._seed, example.question, example.choices, sample_index]
        seed_inputs += [example.duplicate_index] if example.duplicate_index else []
        seed = int(compute_fingerprint(seed_inputs)[:16], 16)
        resumed = () if resumed_token_ids is None else resumed_token_ids.tolist()
        return GenerationRequest(encoded.token_ids, encoded.max_tokens, seed, encoded.stop, resumed)

    def decode_completion(self, encoded: EncodedPrompt, tokens: list[int]) -> CompletionOutput:
        """Return the completion in `tokens`, without the token or string that stopped it."""
        stop = encoded.stop
        if tokens and tokens[-1] in stop.token_ids:
            text = decode_completion(self._decode, encoded.token_ids, tokens[:-1])
            in_reasoning = is_truncated_in_reasoning(text, stop.open_reasoning_format)
            return CompletionOutput(text, len(tokens) - 1, "stop", in_reasoning)
        text = decode_completion(self._decode, encoded.token_ids, tokens)
        end = find_stop_string(text, stop)
        is_stopped = end is not None or has_stop_letter(text, stop)
        in_reasoning = end is None and is_truncated_in_reasoning(text, stop.open_reasoning_format)
        finish: FinishReason = "stop" if is_stopped else "length"
        return CompletionOutput(text[:end], len(tokens), finish, in_reasoning)

    def _build_stop_conditions(self, prompt: Prompt, text: str) -> StopConditions:
        stops_at_letter = self._template and self._template.stops_at_letter
        letters = LETTERS[: len(prompt.example.choices)] if stops_at_letter else ""
        return self._stop._replace(
            stop_letters=letters, open_reasoning_format=find_open_format(text)
        )


def _get_token_ids(tokenizer: Tokenizer, *texts: str) -> set[int]:
    """Return the ids of those of `texts` that are single tokens."""
    return {ids[0] for ids in tokenizer.encode(list(texts)) if len(ids) == 1}


def _find_end_of_turn_ids(tokenizer: Tokenizer, turn_suffix: str) -> set[int]:
    """Return the token that ends a chat turn, which a fine-tuned model may not declare."""
    added_tokens = (
        tokenizer.backend_tokenizer.get_added_tokens_decoder()
        if tokenizer.backend_tokenizer
        else {}
    )
    return set(tokenizer.encode([turn_suffix.lstrip() or " "])[0][:1]) & added_tokens.keys()
