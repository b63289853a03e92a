"""Properties of the block manager under random sequences of allocations."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rfs_dist.engine.block_manager import BLOCK_SIZE, BlockManager

NUM_BLOCKS = 10


@st.composite
def draw_token_ids(draw):
    """Each block repeats one of two tokens, so that equal blocks follow different prefixes."""
    block_tokens = draw(st.lists(st.integers(0, 1), min_size=1, max_size=4))
    missing = draw(st.sampled_from([0, 1, BLOCK_SIZE - 1]))
    token_ids = np.repeat(np.array(block_tokens, np.int32), BLOCK_SIZE)
    return token_ids[: len(token_ids) - missing]


def count_common_blocks(first, second):
    ends = range(BLOCK_SIZE, min(len(first), len(second)) + 1, BLOCK_SIZE)
    return sum(np.array_equal(first[:end], second[:end]) for end in ends)


def assert_consistent(manager, allocations):
    references = Counter(block_id for _, table in allocations for block_id in table)
    assert manager.ref_counts == [references[block_id] for block_id in range(NUM_BLOCKS)]
    assert manager.num_free_blocks == NUM_BLOCKS - len(references)
    for index, (token_ids, table) in enumerate(allocations):
        assert (len(table) - 1) * BLOCK_SIZE < len(token_ids) <= len(table) * BLOCK_SIZE
        assert len(set(table)) == len(table)
        for other_token_ids, other_table in allocations[:index]:
            num_common = count_common_blocks(token_ids, other_token_ids)
            assert table[:num_common] == other_table[:num_common]
            assert len(set(table) & set(other_table)) == num_common


@given(st.lists(draw_token_ids() | st.integers(0, 9), min_size=5, max_size=30))
def test_exactly_the_full_blocks_of_common_prefixes_are_shared(operations):
    """An array is allocated, and an integer selects an allocation to free."""
    manager, allocations, contents = BlockManager(NUM_BLOCKS), [], {}
    for operation in operations:
        if isinstance(operation, np.ndarray):
            cached = manager.match_prefix(operation)
            matches = [count_common_blocks(operation, token_ids) for token_ids, _ in allocations]
            assert len(cached) >= max(matches, default=0)  # freed blocks may match too
            for index, block_id in enumerate(cached, 1):
                assert contents[block_id] == operation[: index * BLOCK_SIZE].tolist()
            if manager.count_required_blocks(len(operation), cached) <= manager.num_free_blocks:
                table = manager.allocate(len(operation), cached)
                manager.cache_blocks(table, operation)
                allocations.append((operation, table))
                for index, block_id in enumerate(table, 1):
                    contents[block_id] = operation[: index * BLOCK_SIZE].tolist()
        elif allocations:
            manager.free(allocations.pop(operation % len(allocations))[1])
        assert_consistent(manager, allocations)


@given(st.permutations(range(NUM_BLOCKS)), st.integers(1, NUM_BLOCKS))
def test_the_lowest_free_block_is_allocated_first(block_ids, count):
    manager = BlockManager(NUM_BLOCKS)
    assert [manager.allocate_block() for _ in range(NUM_BLOCKS)] == list(range(NUM_BLOCKS))
    manager.free(block_ids[:count])
    assert [manager.allocate_block() for _ in range(count)] == sorted(block_ids[:count])


def test_a_freed_prefix_stays_cached_until_it_is_evicted_from_its_end():
    manager, token_ids = BlockManager(4), np.arange(3 * BLOCK_SIZE, dtype=np.int32)
    table = manager.allocate(len(token_ids), [])
    manager.cache_blocks(table, token_ids)
    manager.free(table)
    match_lengths = []
    for _ in range(4):
        manager.allocate_block()
        match_lengths.append(len(manager.match_prefix(token_ids)))
    assert match_lengths == [3, 2, 1, 0]
