"""Draft tokens against a plain search, and the policy that selects their number."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rfs_dist.engine.scheduler import REJECTED_TOKEN_ID
from rfs_dist.engine.speculation import MAX_NGRAM_LENGTH, DraftPolicy, propose_draft_tokens


def search_draft_tokens(tokens, count):
    matches = (
        end
        for length in range(MAX_NGRAM_LENGTH, 0, -1)
        for end in reversed(range(length, len(tokens)))
        if tokens[end - length : end] == tokens[-length:]
    )
    return (tokens[next(matches, -1) :] * count)[:count]


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=20), min_size=1, max_size=4))
def test_drafts_follow_the_latest_longest_match(sequences):
    table = torch.tensor([(tokens * 24)[:24] for tokens in sequences], dtype=torch.int32)
    actual = propose_draft_tokens(table, torch.tensor(list(map(len, sequences))), 3)
    assert actual.tolist() == [search_draft_tokens(tokens, 3) for tokens in sequences]


def test_drafts_are_used_only_where_memory_bounds_a_step():
    # Qwen3-0.6B in bfloat16 has 1.2 GB of weights, and 115 kB of keys and values a token.
    gpu_policy = DraftPolicy(None, 192, 115e3 / 1.2e9, shares_kv_reads=True)
    cases = [(1, 100), (500, 10), (500, 8000)]
    assert [gpu_policy.count_draft_tokens(n, n * length) for n, length in cases] == [3, 0, 3]
    cpu_policy = DraftPolicy(None, 12, 115e3 / 1.2e9, shares_kv_reads=False)
    assert cpu_policy.count_draft_tokens(1, 100) > 0 == cpu_policy.count_draft_tokens(96, 96_000)


def test_rejected_drafts_are_turned_off_and_later_tried_again():
    policy, counts = DraftPolicy(None, 12, 0, shares_kv_reads=False), []
    for _ in range(1000):
        counts.append(policy.count_draft_tokens(4, 400))
        policy.record_output(np.array([[5] + [REJECTED_TOKEN_ID] * counts[-1]]))
    assert 0 < np.count_nonzero(counts[500:]) < 100
