"""The tensors of the paged KV cache. `BlockManager` decides which blocks a sequence uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rfs_dist.engine.block_manager import BLOCK_SIZE
from rfs_dist.engine.model import ModelDimensions
from rfs_dist.requests import Indices

CopyToDevice = Callable[[NDArray[np.generic]], Tensor]


class SlotMapping(NamedTuple):
    """The cache slot of each token."""

    block_ids: Tensor  # (tokens,)
    block_offsets: Tensor  # (tokens,)


class LayerSlots(NamedTuple):
    """The tensors of one layer of a `KVCache`, and a slot for each of some tokens."""

    key_cache: Tensor
    value_cache: Tensor
    block_ids: Tensor
    block_offsets: Tensor

    def store(self, keys: Tensor, values: Tensor) -> None:
        """Write `keys` and `values`, each (tokens, num_kv_heads, head_dim)."""
        self.key_cache[self.block_ids, self.block_offsets] = keys
        self.value_cache[self.block_ids, self.block_offsets] = values

    def load(self) -> tuple[Tensor, Tensor]:
        """Return copies of the keys and the values."""
        slots = self.block_ids, self.block_offsets
        return self.key_cache[slots], self.value_cache[slots]


class CacheReads(NamedTuple):
    """The cached tokens that a forward pass attends to, besides its own rows."""

    kv_cache: KVCache
    slot_mapping: SlotMapping


class CacheWrites(NamedTuple):
    """The rows of a prefill whose keys and values go to `kv_cache`, in ascending order."""

    kv_cache: KVCache
    host_rows: Indices
    device_rows: Tensor
    slot_mapping: SlotMapping


@dataclass(frozen=True)
class KVCache:
    # For each layer: (blocks, BLOCK_SIZE, num_kv_heads, head_dim). Heads precede slots in memory.
    keys: Sequence[Tensor]
    values: Sequence[Tensor]

    @classmethod
    def allocate(
        cls,
        layers: Sequence[ModelDimensions],
        num_blocks: int,
        dtype: torch.dtype,
        device: torch.device,
        transpose_keys: bool,
    ) -> KVCache:
        """Return an uninitialized cache.

        With `transpose_keys`, the keys of a block are stored as (head_dim, BLOCK_SIZE).
        """

        def allocate_layer(layer: ModelDimensions, transpose: bool) -> Tensor:
            shape = (layer.head_dim, BLOCK_SIZE) if transpose else (BLOCK_SIZE, layer.head_dim)
            blocks = torch.empty(num_blocks, layer.num_kv_heads, *shape, dtype=dtype, device=device)
            return (blocks.mT if transpose else blocks).transpose(1, 2)

        return cls(
            keys=[allocate_layer(layer, transpose_keys) for layer in layers],
            values=[allocate_layer(layer, False) for layer in layers],
        )

    def get_slots(self, layer_index: int, slot_mapping: SlotMapping) -> LayerSlots:
        return LayerSlots(self.keys[layer_index], self.values[layer_index], *slot_mapping)

    def build_writes(self, rows: Indices, slots: Indices, copy: CopyToDevice) -> CacheWrites:
        """Map each of `rows` to its column of `slots`, from `compute_slot_mapping`."""
        table = np.vstack([rows, slots]).take(rows.argsort(kind="stable"), axis=1)
        device_rows, *slot_mapping = copy(table)
        return CacheWrites(self, table[0], device_rows, SlotMapping(*slot_mapping))


def compute_slot_mapping(block_table: Sequence[int], start: int, end: int) -> Indices:
    """Return a row of block ids and a row of offsets, for the positions from `start` to `end`."""
    block_indices, offsets = np.divmod(np.arange(start, end), BLOCK_SIZE)
    return np.stack([np.array(block_table, np.int64)[block_indices], offsets])


def compute_block_bytes(layers: Sequence[ModelDimensions], dtype: torch.dtype) -> int:
    """Return the size of one block's keys and values in all `layers`."""
    elements_per_token = 2 * sum(layer.num_kv_heads * layer.head_dim for layer in layers)
    return BLOCK_SIZE * elements_per_token * dtype.itemsize
