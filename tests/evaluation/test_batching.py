import pytest
from hypothesis import given
from hypothesis import strategies as st
from reasoning_from_scratch.qwen3 import Qwen3Tokenizer

from rfs_dist.engine.prefix_tree import build_prefix_tree
from rfs_dist.evaluation import batching
from rfs_dist.models.book import adapt_tokenizer as adapt_book_tokenizer
from rfs_dist.prompts.builder import FewShotPrefix, Prompt, PromptVariant
from tests.support.inputs import ONLY_EXHAUSTIVE, build_test_encoder, build_test_prompts

prompts = st.builds(
    lambda header, stem: Prompt(
        None, FewShotPrefix(header, ()), (PromptVariant(stem, ("a", "b")),)
    ),
    st.sampled_from(["", "short ", "a long header " * 5]),
    st.text("ab 1", max_size=60),
)


@given(st.lists(prompts, min_size=1, max_size=60), st.integers(1, 9), st.sets(st.integers(0, 59)))
def test_every_unfinished_example_is_assigned_once(prompts, world_size, finished_indices):
    batches = batching.plan_batches(prompts, batching.BatchBudget(60, 10, 4))
    shards = batching.assign_batches(
        batching.remove_finished_examples(batches, finished_indices), world_size
    )
    assert len(shards) == world_size
    assert all(batch.example_indices for shard in shards for batch in shard)
    assigned_indices = [
        index for shard in shards for batch in shard for index in batch.example_indices
    ]
    assert sorted(assigned_indices) == sorted(set(range(len(prompts))) - finished_indices)


@pytest.mark.slow
@pytest.mark.parametrize(
    "budget",
    [pytest.param(batching.HOST_BATCH_BUDGET, marks=ONLY_EXHAUSTIVE), batching.CUDA_BATCH_BUDGET],
)
@pytest.mark.parametrize(
    ("protocol", "shots", "max_total_tokens"), [("teacher_forced", 0, 1.9e6), ("letter", 5, 1.45e6)]
)
def test_eight_ranks_are_balanced_on_mmlu(
    protocol, shots, max_total_tokens, budget, mmlu, qwen_tokenizer_file
):
    prompts = build_test_prompts(mmlu, protocol, shots=shots)
    tokenizer = adapt_book_tokenizer(Qwen3Tokenizer(qwen_tokenizer_file))
    encoder = build_test_encoder(tokenizer, protocol)

    def count_tokens(batch):
        encoded = encoder.encode([prompts[index] for index in batch.example_indices])
        return len(build_prefix_tree(encoded.requests))

    token_counts = [
        sum(map(count_tokens, shard))
        for shard in batching.assign_batches(batching.plan_batches(prompts, budget), 8)
    ]
    assert max(token_counts) <= 1.03 * sum(token_counts) / 8
    assert sum(token_counts) < max_total_tokens
