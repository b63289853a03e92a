"""The requests that a backend takes and the outputs that it returns. All are plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from rfs_dist.reasoning import ReasoningFormat

TokenIds = NDArray[np.int32]
BYTES_PER_TOKEN_ID = 4
Indices = NDArray[np.int64]
# One value for each scored token, request after request. `return_is_greedy` adds a column, which
# is 1 throughout a request only if greedy decoding would generate its continuation.
Logprobs = NDArray[np.float32]


class LogprobRequest(NamedTuple):
    """A context followed by a continuation, which has `num_scored_tokens` tokens."""

    token_ids: TokenIds
    num_scored_tokens: int

    @property
    def inputs(self) -> TokenIds:
        """The tokens that the model reads. The last token is only predicted."""
        return self.token_ids[:-1]

    @property
    def targets(self) -> TokenIds:
        return self.token_ids[-self.num_scored_tokens :]


@dataclass(eq=False)
class PackedRequests(Sequence[LogprobRequest]):
    """A batch of requests without an array for each, which would cost more than tokenizing it."""

    packed_token_ids: list[bytes]  # int32 values
    scored_token_counts: list[int]
    is_reused: bool = False  # it will be scored again, so a runner may cache its prefix tree
    cached_tree_and_tiles: Any = None

    @classmethod
    def pack(cls, requests: Sequence[LogprobRequest]) -> PackedRequests:
        if isinstance(requests, PackedRequests):
            return requests
        return cls(
            [np.asarray(token_ids, np.int32).tobytes() for token_ids, _ in requests],
            [request.num_scored_tokens for request in requests],
        )

    def __len__(self) -> int:
        return len(self.packed_token_ids)

    @overload
    def __getitem__(self, index: int) -> LogprobRequest: ...
    @overload
    def __getitem__(self, index: slice) -> PackedRequests: ...
    def __getitem__(self, index: int | slice) -> LogprobRequest | PackedRequests:
        if isinstance(index, slice):
            return PackedRequests(self.packed_token_ids[index], self.scored_token_counts[index])
        token_ids = np.frombuffer(self.packed_token_ids[index], np.int32)
        return LogprobRequest(token_ids, self.scored_token_counts[index])

    @cached_property
    def max_token_id(self) -> int:
        return int(np.frombuffer(b"".join(self.packed_token_ids), np.int32).max())


class SamplingParams(NamedTuple):
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None


class StopConditions(NamedTuple):
    token_ids: frozenset[int]
    strings: tuple[str, ...] = ()
    stop_letters: str = ""  # stop at a token that contains one of these, in either case
    skip_reasoning: bool = False  # `strings` count only outside a reasoning block
    open_reasoning_format: ReasoningFormat | None = None  # of a block that the prompt opened
    reasoning_end: str | None = None  # a marker from the user, after which `strings` count


class GenerationRequest(NamedTuple):
    prompt_token_ids: TokenIds
    max_tokens: int
    seed: int  # 64 bits; sampling depends only on this and the token's position
    stop: StopConditions
    resumed_token_ids: Sequence[int] = ()  # the start of the output, from an earlier attempt


GenerationFinishReason = Literal["stop", "length", "not finite"]


type SampleId = tuple[int, int]  # an example's index, and the index of one of its samples


class GenerationOutput(NamedTuple):
    token_ids: list[int]  # including the one that stopped generation
    finish_reason: GenerationFinishReason
