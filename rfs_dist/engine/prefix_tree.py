"""A prefix tree of requests, so that the model computes each distinct prefix once.

Nodes are numbered depth first. A node's subtree is then a range, and the attention mask is one
comparison: query `i` attends to key `j` if `j <= i < subtree_end[j]`.

    the cat sat         node         0    1    2    3    4
    the cat ran   ->    token        the  cat  sat  ran  dog
    the dog             depth        0    1    2    2    1
                        subtree_end  5    4    3    4    5
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rfs_dist.requests import BYTES_PER_TOKEN_ID, Indices, LogprobRequest, PackedRequests, TokenIds


@dataclass(frozen=True)
class PrefixTree:
    token_ids: Indices  # (nodes,)
    depth: Indices  # (nodes,)
    subtree_end: Indices  # (nodes,)
    targets: Indices  # (scored tokens,) in the order of the requests
    predicting_nodes: Indices  # (scored tokens,) the node whose output predicts each target

    def __len__(self) -> int:
        return len(self.token_ids)

    def pad(self, num_nodes: int) -> PrefixTree:
        """Return this tree followed by `num_nodes` childless roots."""
        zeros = np.zeros(num_nodes, np.int64)
        return replace(
            self,
            token_ids=np.concatenate([self.token_ids, zeros]),
            depth=np.concatenate([self.depth, zeros]),
            subtree_end=np.concatenate([self.subtree_end, len(self) + 1 + np.arange(num_nodes)]),
        )


def build_prefix_tree(requests: Sequence[LogprobRequest], pad_to_multiple: int = 1) -> PrefixTree:
    """Return the tree of the inputs of `requests`.

    Childless roots pad the number of nodes to a multiple of `pad_to_multiple`.
    """
    batch = PackedRequests.pack(requests)
    # Any lexicographic order makes shared prefixes adjacent, and bytes compare quickly.
    order = sorted(range(len(batch)), key=batch.packed_token_ids.__getitem__)
    sorted_ids = [batch.packed_token_ids[index] for index in order]
    tokens = np.array(sorted_ids).view(np.int32).reshape(len(batch), -1)  # padded with zeros
    lengths = np.fromiter(map(len, sorted_ids), np.int32) // BYTES_PER_TOKEN_ID - 1  # of the inputs

    # Each row adds the nodes from the depth at which it leaves the previous row.
    is_different = tokens[1:] != tokens[:-1]
    is_different[:, -1] = True
    fork_depths = np.zeros_like(lengths)
    fork_depths[1:] = np.minimum(is_different.argmax(1), np.minimum(lengths[1:], lengths[:-1]))
    rows, depth = _expand_ranges(fork_depths, lengths)
    num_nodes, new_counts = len(rows), lengths - fork_depths
    first_nodes = (new_counts.cumsum() - new_counts).astype(np.int32)

    # All rows share the columns before `start`, as in a few-shot prompt, so the tables omit them.
    start = max(0, int(fork_depths[1:].min(initial=lengths[0])) - 1)
    columns = np.arange(start, tokens.shape[1], dtype=np.int32)
    has_forked = columns >= fork_depths[:, None]
    # A subtree ends at the first later row that forks at or above its root.
    ends = np.full((len(batch) + 1, len(columns)), num_nodes, np.int32)
    np.copyto(ends[:-1], first_nodes[:, None], where=has_forked)
    ends = np.minimum.accumulate(ends[::-1])[::-1]
    # A row's node at each depth was added by the latest row that forks at or above it.
    owners = np.maximum.accumulate(has_forked * np.arange(len(batch), dtype=np.int32)[:, None])

    ranks = np.argsort(order)
    indices, target_depths = _expand_ranges(
        lengths[ranks] - batch.scored_token_counts, lengths[ranks]
    )
    target_owners = owners[ranks[indices], np.maximum(target_depths - start, 0)]
    return PrefixTree(
        token_ids=tokens[rows, depth].astype(np.int64),
        depth=depth,
        subtree_end=ends[rows + 1, np.maximum(depth - start, 0)].astype(np.int64),
        targets=tokens[ranks[indices], target_depths + 1].astype(np.int64),
        predicting_nodes=(first_nodes - fork_depths)[target_owners] + target_depths,
    ).pad(-num_nodes % pad_to_multiple)


def _expand_ranges(
    starts: NDArray[np.integer], ends: NDArray[np.integer]
) -> tuple[Indices, Indices]:
    """Concatenate the ranges from `starts` to `ends`. Return each value's range, and the values."""
    counts = ends - starts
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) + (ends - counts.cumsum())[indices]


def get_common_prefix_length(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    mismatches = (first[:length] != second[:length]).nonzero()[0]
    return int(mismatches[0]) if len(mismatches) else length
