"""Speculative decoding with draft tokens from a sequence's own n-grams.

The sampler is a function of the logits, the seed and the position. A draft token is therefore
accepted exactly when it equals the sampled one, and drafts never change the text.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rfs_dist.requests import TokenIds

MAX_NGRAM_LENGTH = 4
AUTOMATIC_DRAFT_TOKEN_COUNTS = (0, 1, 3)  # few, because each needs its own CUDA graphs
# How often a step yields its first, second, third and fourth token, on Qwen3's reasoning.
PRIOR_TOKEN_RATES = np.array([1, 0.38, 0.2, 0.12])
OBSERVATION_WEIGHT = 1 / 64  # of one step in the moving average of those rates
PRIOR_WEIGHT = 1 / 512  # so that drafts are tried again after they have been turned off


def propose_draft_tokens(token_ids: Tensor, num_tokens: Tensor, num_draft_tokens: int) -> Tensor:
    """Return the tokens that followed the latest occurrence of each row's longest repeated suffix.

    Only the first `num_tokens` of each row of `token_ids` count. This never synchronizes.
    """
    num_columns, last_positions = token_ids.shape[1], num_tokens[:, None] - 1
    columns = torch.arange(num_columns, dtype=torch.int32, device=token_ids.device)
    padded = functional.pad(token_ids, (MAX_NGRAM_LENGTH - 1, 0), value=-1)
    is_match, scores = columns < last_positions, columns.repeat(len(token_ids), 1)
    for offset in reversed(range(MAX_NGRAM_LENGTH)):
        shifted = padded[:, offset : offset + num_columns]
        is_match &= shifted == shifted.gather(1, last_positions)
        scores.add_(is_match, alpha=num_columns)
    match_ends = scores.argmax(1, keepdim=True).minimum(last_positions - 1)
    # A match near the end is a short period, which the draft repeats.
    offsets = torch.arange(num_draft_tokens, device=token_ids.device) % (
        last_positions - match_ends
    )
    return token_ids.gather(1, match_ends + 1 + offsets)


class DraftPolicy:
    """Selects the number of draft tokens that gives the most tokens for the time of a step.

    Time is estimated in units of one read of the weights. The matmuls add one unit for every
    `ridge_point_rows` rows, and attention adds `kv_cost` for each cached token that it reads.
    """

    def __init__(
        self,
        requested_count: int | None,
        ridge_point_rows: int,
        kv_cost: float,
        shares_kv_reads: bool,
    ) -> None:
        self._requested_count, self._ridge_point_rows = requested_count, ridge_point_rows
        self._kv_cost, self._shares_kv_reads = kv_cost, shares_kv_reads
        self._token_rates = PRIOR_TOKEN_RATES.copy()

    def count_draft_tokens(self, num_seqs: int, num_cached_tokens: int) -> int:
        if self._requested_count is not None:
            return self._requested_count
        expected_token_counts = self._token_rates.cumsum().tolist()

        def estimate_throughput(num_draft_tokens: int) -> float:
            num_queries = 1 + num_draft_tokens
            num_kv_reads = num_cached_tokens * (1 if self._shares_kv_reads else num_queries)
            cost = (
                1 + num_seqs * num_queries / self._ridge_point_rows + num_kv_reads * self._kv_cost
            )
            return float(expected_token_counts[num_draft_tokens] / cost)

        return max(AUTOMATIC_DRAFT_TOKEN_COUNTS, key=estimate_throughput)

    def record_output(self, token_ids: TokenIds) -> None:
        """Update the acceptance rates with the output of a step."""
        rates = self._token_rates
        rates += PRIOR_WEIGHT * (PRIOR_TOKEN_RATES - rates)
        if token_ids.shape[1] > 1:
            observed = (token_ids[:, : len(rates)] >= 0).mean(0)
            rates[: len(observed)] += OBSERVATION_WEIGHT * (observed - rates[: len(observed)])
            np.minimum.accumulate(rates, out=rates)
