"""Allocation of KV cache blocks. The tensors themselves are in `KVCache`.

Sequences share a block if it is full and their tokens are equal up to its end, as with a common
few-shot prefix or the samples of one prompt. A partly filled block is never shared, because its
sequence still writes to it. A cached block stays available after its last sequence has finished,
until it is evicted.
"""

import heapq
from collections.abc import Iterator

import xxhash

from rfs_dist.requests import TokenIds

BLOCK_SIZE = 64  # tokens
# Beyond this many unreferenced cached blocks, one is evicted even if another block is free. A CPU
# commits memory when a block is first written, so the cache would otherwise grow to its full size.
NUM_RETAINED_BLOCKS = 128


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def count_blocks(num_tokens: int) -> int:
    return ceil_div(num_tokens, BLOCK_SIZE)


class BlockManager:
    """A reference-counted allocator of block ids, with an index of the cached prefixes."""

    def __init__(self, num_blocks: int) -> None:
        self.ref_counts = [0] * num_blocks
        self._free_block_ids = list(range(num_blocks))  # a min-heap
        self._evictable_block_ids: dict[int, None] = {}  # least recently used first
        self._block_id_by_hash: dict[bytes, int] = {}
        self._hash_by_block_id: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return len(self._free_block_ids) + len(self._evictable_block_ids)

    def match_prefix(self, token_ids: TokenIds) -> list[int]:
        """Return the ids of the cached blocks that hold the longest prefix of `token_ids`."""
        block_ids: list[int] = []
        for block_hash in _hash_blocks(token_ids):
            if block_hash not in self._block_id_by_hash:
                break
            block_ids.append(self._block_id_by_hash[block_hash])
        return block_ids

    def count_required_blocks(self, num_tokens: int, cached_block_ids: list[int]) -> int:
        """Return the number of free blocks that `allocate` would take."""
        return count_blocks(num_tokens) - sum(self.ref_counts[i] > 0 for i in cached_block_ids)

    def allocate(self, num_tokens: int, cached_block_ids: list[int]) -> list[int]:
        """Return a block table that starts with `cached_block_ids`, from `match_prefix`."""
        for block_id in cached_block_ids:
            self.ref_counts[block_id] += 1
            self._evictable_block_ids.pop(block_id, None)
        num_new_blocks = count_blocks(num_tokens) - len(cached_block_ids)
        return cached_block_ids + [self.allocate_block() for _ in range(num_new_blocks)]

    def allocate_block(self) -> int:
        """Return the id of an unused block. The caller checks `num_free_blocks` first."""
        if self._free_block_ids and len(self._evictable_block_ids) <= NUM_RETAINED_BLOCKS:
            block_id = heapq.heappop(self._free_block_ids)
        else:
            block_id = next(iter(self._evictable_block_ids))
            del self._evictable_block_ids[block_id]
            del self._block_id_by_hash[self._hash_by_block_id.pop(block_id)]
        self.ref_counts[block_id] = 1
        return block_id

    def cache_blocks(self, block_table: list[int], token_ids: TokenIds) -> None:
        """Index the full blocks of `token_ids`, whose keys and values `block_table` holds."""
        for block_hash, block_id in zip(_hash_blocks(token_ids), block_table, strict=False):
            if self._block_id_by_hash.setdefault(block_hash, block_id) == block_id:
                self._hash_by_block_id[block_id] = block_hash

    def free(self, block_table: list[int]) -> None:
        """Drop one reference to each block of `block_table`."""
        for block_id in reversed(block_table):  # so that a prefix is evicted from its end
            self.ref_counts[block_id] -= 1
            if self.ref_counts[block_id]:
                continue
            if block_id in self._hash_by_block_id:
                self._evictable_block_ids[block_id] = None
            else:
                heapq.heappush(self._free_block_ids, block_id)


def _hash_blocks(token_ids: TokenIds) -> Iterator[bytes]:
    """Yield, for each full block, a hash of all tokens up to its end."""
    hasher = xxhash.xxh3_128()
    for end in range(BLOCK_SIZE, len(token_ids) + 1, BLOCK_SIZE):
        hasher.update(token_ids[end - BLOCK_SIZE : end].tobytes())
        yield hasher.digest()
