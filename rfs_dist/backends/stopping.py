"""Evaluate a request's `StopConditions` on its generated tokens or text."""

from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from rfs_dist.reasoning import REASONING_FORMATS, find_answer_span
from rfs_dist.requests import GenerationRequest, StopConditions, TokenIds

REPLACEMENT_CHARACTER = "\ufffd"  # what a token that holds part of a character decodes to
# These are decoded before a completion, or its first word could lose its space.
DECODING_PREFIX_TOKEN_COUNT = 4

type DecodeFunction = Callable[[list[int]], str]


class StopChecker:
    """Detects the end of a request without decoding its whole completion after each token."""

    def __init__(self, decode: DecodeFunction) -> None:
        self._decode = decode

    def build_filter(
        self, conditions: Collection[StopConditions], vocab_size: int
    ) -> Callable[[TokenIds], NDArray[np.bool]]:
        """Return a fast test of whether token ids may end a request with any of `conditions`."""
        stop_token_ids = {token_id for stop in conditions for token_id in stop.token_ids}
        characters = {text[-1] for stop in conditions for text in stop.strings if text}
        characters |= {REPLACEMENT_CHARACTER} if characters else set()
        letters = {letter for stop in conditions for letter in stop.stop_letters}
        flags, is_unseen = np.zeros(vocab_size, bool), np.ones(vocab_size, bool)

        def may_stop(token_id: int) -> bool:
            if token_id in stop_token_ids or not (characters or letters):
                return token_id in stop_token_ids
            # Also after another token, since a first token may lose its space.
            text = self._decode([token_id]) + self._decode([token_id, token_id])
            return not (characters.isdisjoint(text) and letters.isdisjoint(text.upper()))

        def filter_token_ids(token_ids: TokenIds) -> NDArray[np.bool]:
            for token_id in set(token_ids[is_unseen[token_ids]].tolist()):
                flags[token_id], is_unseen[token_id] = may_stop(token_id), False
            return flags[token_ids]

        return filter_token_ids

    def check_stop(self, request: GenerationRequest, token_ids: TokenIds) -> bool:
        """Return whether the last of the generated `token_ids` ends `request`."""
        stop = request.stop
        if token_ids.item(-1) in stop.token_ids:
            return True
        if stop.stop_letters:
            return has_stop_letter(self._decode(token_ids[-1:].tolist()), stop)
        strings = list(filter(None, stop.strings))
        max_token_count = 1 + max((len(text.encode()) for text in strings), default=0)
        suffix = self._decode(token_ids[-max_token_count:].tolist())
        if not any(text in suffix for text in strings):
            return False
        if stop.skip_reasoning:  # a reasoning marker can start with a space
            text = decode_completion(self._decode, request.prompt_token_ids, token_ids.tolist())
        else:
            text = self._decode(token_ids.tolist())
        return find_stop_string(text, stop) is not None


def decode_completion(decode: DecodeFunction, context: TokenIds, tokens: list[int]) -> str:
    context_end = context[-DECODING_PREFIX_TOKEN_COUNT:].tolist()
    prefix, text = decode(context_end), decode(context_end + tokens)
    return text[len(prefix) :] if text.startswith(prefix) else decode(tokens)


def find_stop_string(text: str, stop: StopConditions) -> int | None:
    """Return the index of the first stop string that counts in the completion `text`."""
    start, end = 0, len(text)
    if stop.reasoning_end:
        if precedes_reasoning_end(text, stop, is_truncated=True):
            return None
        start = end - len(text.rpartition(stop.reasoning_end)[2].lstrip())
    elif stop.skip_reasoning:  # a model may restate the question while it reasons
        start, end, _ = find_answer_span(text, stop.open_reasoning_format)
    indices = (text.find(string, start, end) for string in stop.strings)
    return min((index for index in indices if index >= 0), default=None)


def has_stop_letter(text: str, stop: StopConditions) -> bool:
    return any(letter in text.upper() for letter in stop.stop_letters)


def precedes_reasoning_end(text: str, stop: StopConditions, is_truncated: bool) -> bool:
    """Return whether `text` is reasoning that has not reached `stop.reasoning_end` yet."""
    marker = stop.reasoning_end
    if not marker or marker in text:
        return False
    if find_answer_span(text, stop.open_reasoning_format).unclosed_format:
        return True
    # For an unknown format, only the token limit shows that the marker is still to come.
    return is_truncated and not any(marker in known.suffix for known in REASONING_FORMATS)
