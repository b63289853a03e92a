"""Convert lm-eval's requests to a backend's, by the tokenization rules of its `hf` model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from rfs_dist.backends.stopping import precedes_reasoning_end
from rfs_dist.errors import EvaluationError
from rfs_dist.evaluation.dispatcher import Outputs, TokenIdsBySample
from rfs_dist.reasoning import THINK_TAGS
from rfs_dist.requests import GenerationRequest, LogprobRequest, Logprobs, StopConditions, TokenIds
from rfs_dist.tokenizer import (
    Message,
    Tokenizer,
    build_word_cache,
    find_last_word_start,
    pack_token_ids,
    render_messages,
)

REQUEST_DESCRIPTION = "one of lm-eval's requests"


class HarnessTokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int,
        add_bos: bool | None,
        prefix_token_id: int | None,
    ) -> None:
        self.engine_tokenizer, self._max_length = tokenizer, max_length
        self._word_cache = build_word_cache(tokenizer.backend_tokenizer)
        original = tokenizer.wrapped_tokenizer
        self.hf_tokenizer = (
            original if hasattr(original, "chat_template") else None
        )  # or the book's
        self.eos_token_id: int | None = original.eos_token_id
        candidates = (prefix_token_id, getattr(original, "bos_token_id", None), self.eos_token_id)
        self._prefix_token_id = next((token for token in candidates if token is not None), None)
        bos_ids = list(tokenizer.prefix_token_ids)
        if bos_ids and add_bos is None and original.encode("a")[: len(bos_ids)] != bos_ids:
            bos_ids = []  # only its chat template adds one
        self._bos_bytes = pack_token_ids(bos_ids)

    def encode_prompt(self, text: str) -> TokenIds:
        """Return the tokens to generate from, with exactly one BOS if the model uses one."""
        return self._add_bos(self._encode_to_bytes(text, [""])[0], self._bos_bytes)

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[LogprobRequest]:
        """Return a request for each context and continuation in `pairs`."""
        indices_by_context = defaultdict(list)
        for index, (context, _) in enumerate(pairs):
            indices_by_context[context].append(index)
        requests: dict[int, LogprobRequest] = {}
        for context, indices in indices_by_context.items():
            encoded = self._encode_continuations(context, [pairs[index][1] for index in indices])
            for index, (context_ids, target_ids) in zip(indices, encoded, strict=True):
                if not len(context_ids) or not 0 < len(target_ids) <= self._max_length:
                    raise EvaluationError(
                        f"{pairs[index][1][:40]!r} is {len(target_ids):,} tokens after "
                        f"{len(context_ids):,} of context; from 1 to {self._max_length:,} can be "
                        "scored, after 1 or more."
                    )
                requests[index] = self._build_request(context_ids, target_ids)
        return [requests[index] for index in range(len(pairs))]

    def encode_rolling_windows(self, text: str) -> list[LogprobRequest]:
        """Return requests that score each token of `text` once."""
        [tokens] = self._encode_for_scoring(text, [""])
        windows = get_rolling_token_windows(
            tokens.tolist(), self._get_prefix_token_id(), self._max_length, 1
        )
        return [self._build_request(*make_disjoint_window(window)) for window in windows]

    def decode_completion(self, tokens: list[int]) -> str:
        decoder = self.hf_tokenizer or self.engine_tokenizer.backend_tokenizer
        return str(decoder and decoder.decode(tokens, skip_special_tokens=True))

    def render_chat(
        self, messages: list[Message], add_generation_prompt: bool, variables: dict[str, Any]
    ) -> str:
        """Without `add_generation_prompt`, the text continues the last message."""
        if (template := self.engine_tokenizer.chat_template) is None:
            raise EvaluationError("This model has no chat template. Drop --apply_chat_template.")
        if self.hf_tokenizer is None:
            if add_generation_prompt:
                return template(messages, variables)
            return template(messages[:-1], THINK_TAGS.disable_kwargs) + messages[-1]["content"]
        apply_template = partial(
            self.hf_tokenizer.apply_chat_template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **variables,
        )
        return render_messages(apply_template, messages)

    def _encode_continuations(
        self, context: str, continuations: list[str]
    ) -> list[tuple[TokenIds, TokenIds]]:
        """Return the context's and the continuation's tokens, for each of `continuations`."""
        if not context:
            context_ids = np.array([self._get_prefix_token_id()], np.int32)
            return [
                (context_ids, np.frombuffer(ids.removeprefix(context_ids.tobytes()), np.int32))
                for ids in self._encode_to_bytes("", continuations)
            ]
        stem = context.rstrip()
        suffixes = [context[len(stem) :] + continuation for continuation in continuations]
        context_ids, *sequences = self._encode_for_scoring(stem, ["", *suffixes])
        return [(context_ids, sequence[len(context_ids) :]) for sequence in sequences]

    def _encode_for_scoring(self, prefix: str, suffixes: Sequence[str]) -> list[TokenIds]:
        """BOS is added unless the text already starts with the prefix token."""
        token_id = self._prefix_token_id
        start_token_bytes = self._bos_bytes if token_id is None else pack_token_ids([token_id])
        return [
            self._add_bos(ids, start_token_bytes) for ids in self._encode_to_bytes(prefix, suffixes)
        ]

    def _add_bos(self, ids: bytes, start_token_bytes: bytes) -> TokenIds:
        return np.frombuffer(
            ids if ids.startswith(start_token_bytes) else self._bos_bytes + ids, np.int32
        )

    def _encode_to_bytes(self, prefix: str, suffixes: Sequence[str]) -> list[bytes]:
        # The book's tokenizer splits text at anything like <|this|>, even if it has spaces.
        has_special_text = self.hf_tokenizer is None and "<|" in "".join([prefix, *suffixes])
        if self._word_cache is None or has_special_text:
            return list(
                map(
                    pack_token_ids,
                    self.engine_tokenizer.encode([prefix + suffix for suffix in suffixes]),
                )
            )
        split_index = find_last_word_start(prefix)
        head, *tails = self._word_cache.encode(
            [prefix[:split_index], *(prefix[split_index:] + suffix for suffix in suffixes)]
        )
        return [head + tail for tail in tails]

    def _build_request(self, context_ids: Any, target_ids: Any) -> LogprobRequest:
        tokens = np.concatenate([context_ids, target_ids], dtype=np.int32)
        return LogprobRequest(tokens[-(self._max_length + 1) :], len(target_ids))

    def _get_prefix_token_id(self) -> int:
        if self._prefix_token_id is None:
            raise EvaluationError(
                "This tokenizer has no BOS or EOS to start a text with. Give prefix_token_id."
            )
        return self._prefix_token_id


@dataclass(frozen=True)
class LoglikelihoodCodec:
    """Gives each request's log-probability, and whether greedy decoding would generate it."""

    requests: Sequence[LogprobRequest]

    def encode_batch(self, indices: tuple[int, ...]) -> tuple[None, list[LogprobRequest]]:
        return None, [self.requests[index] for index in indices]

    def decode_batch(
        self, indices: tuple[int, ...], state: None, logprobs: Logprobs
    ) -> list[tuple[float, bool]]:
        offsets = [0, *accumulate(self.requests[index].num_scored_tokens for index in indices[:-1])]
        columns = logprobs.reshape(len(logprobs), -1)
        sums = np.add.reduceat(columns[:, 0], offsets, dtype=np.float64).tolist()
        is_greedy = (np.minimum.reduceat(columns[:, -1], offsets) == 1).tolist()
        return list(zip(sums, is_greedy, strict=True))

    def describe_example(self, index: int) -> str:
        return REQUEST_DESCRIPTION


@dataclass(frozen=True)
class GenerateUntilCodec:
    """Gives each request's text after its reasoning, and before its first stop string."""

    requests: Sequence[GenerationRequest]
    tokenizer: HarnessTokenizer

    def decode_samples(
        self, finished: Iterator[tuple[int, TokenIdsBySample]]
    ) -> Iterator[Outputs[str]]:
        for index, [tokens] in finished:
            yield {index: self._decode_answer(tokens, self.requests[index].stop)}

    def describe_example(self, index: int) -> str:
        return REQUEST_DESCRIPTION

    def _decode_answer(self, tokens: list[int], stop: StopConditions) -> str:
        base_tokenizer = self.tokenizer.engine_tokenizer
        if marker := stop.reasoning_end:
            is_truncated = tokens[-1] not in stop.token_ids
            if precedes_reasoning_end(base_tokenizer.decode(tokens), stop, is_truncated):
                return ""
            # A special token's text is skipped below, so the marker is located by its id.
            [marker_ids] = base_tokenizer.encode([marker])
            if len(marker_ids) == 1 and marker_ids[0] in tokens:
                tokens = tokens[len(tokens) - tokens[::-1].index(marker_ids[0]) :]
        stop_strings = [*stop.strings, *(base_tokenizer.decode([i]) for i in stop.token_ids)]
        text = self.tokenizer.decode_completion(tokens)
        return str(postprocess_generated_text(text, stop_strings, marker))
