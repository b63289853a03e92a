import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rfs_dist.engine.prefix_tree import build_prefix_tree
from rfs_dist.requests import LogprobRequest


@st.composite
def draw_request(draw):
    # Ids above 255 sort differently as bytes than as numbers.
    tokens = draw(st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=2, max_size=9))
    return LogprobRequest(np.array(tokens, np.int32), draw(st.integers(1, len(tokens) - 1)))


def get_node_prefix(tree, node):
    return tuple(tree.token_ids[np.flatnonzero(tree.subtree_end[: node + 1] > node)])


@given(st.lists(draw_request(), min_size=1, max_size=12))
def test_each_distinct_prefix_is_one_node(requests):
    tree = build_prefix_tree(requests)
    prefixes = {
        tuple(request.inputs[:end])
        for request in requests
        for end in range(1, len(request.token_ids))
    }
    actual = [get_node_prefix(tree, node) for node in range(len(tree))]
    assert sorted(actual) == sorted(prefixes)
    assert list(tree.depth) == [len(prefix) - 1 for prefix in actual]


@given(st.lists(draw_request(), min_size=1, max_size=12), st.sampled_from([1, 8]))
def test_each_target_is_predicted_from_its_prefix(requests, pad_to_multiple):
    tree = build_prefix_tree(requests, pad_to_multiple)
    assert len(tree) % pad_to_multiple == 0
    expected = [
        tuple(request.token_ids[: position + 1])
        for request in requests
        for position in range(
            len(request.token_ids) - request.num_scored_tokens, len(request.token_ids)
        )
    ]
    pairs = zip(tree.predicting_nodes, tree.targets, strict=True)
    assert [(*get_node_prefix(tree, node), target) for node, target in pairs] == expected
