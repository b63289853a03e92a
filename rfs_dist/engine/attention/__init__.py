"""The interface of attention backends, and the score transformations that they share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rfs_dist.engine.kv_cache import CopyToDevice, LayerSlots
from rfs_dist.engine.model import AttentionParams
from rfs_dist.engine.prefix_tree import PrefixTree


@dataclass(kw_only=True)
class AttentionMetadata:
    """The state of a backend for one batch, which all layers share."""

    tile_size: int  # a chunk of rows must start at a multiple of this
    # Index tensors that a backend builds on first use, by the layer parameters they depend on.
    index_cache: dict[tuple[int | None, ...], Any] = field(default_factory=dict)


class AttentionBackend[**Inputs, Metadata: AttentionMetadata](ABC):
    """An implementation of attention. It holds no state of a batch.

    Rows may be passed in chunks, also from several threads. In each layer, `store_kv` must have
    received all rows before the first call of `forward`.
    """

    def __init__(self, copy_to_device: CopyToDevice) -> None:
        self.copy_to_device = copy_to_device

    @abstractmethod
    def prepare_metadata(self, *args: Inputs.args, **kwargs: Inputs.kwargs) -> Metadata:
        """Return the metadata of one batch."""

    def get_slots(self, metadata: Metadata, layer_index: int) -> LayerSlots | None:
        """Return the slots of all rows, if a caller may fill them instead of calling `store_kv`."""
        return None

    @abstractmethod
    def store_kv(
        self, metadata: Metadata, layer_index: int, keys: Tensor, values: Tensor, start_row: int
    ) -> None:
        """Store `keys` and `values`, each (rows, num_kv_heads, head_dim), from `start_row` on."""

    @abstractmethod
    def forward(
        self,
        metadata: Metadata,
        layer_index: int,
        queries: Tensor,
        start_row: int,
        params: AttentionParams,
    ) -> Tensor:
        """Return the attention output, (rows, num_heads * head_dim), from `start_row` on.

        `queries` is (rows, num_heads, head_dim), and may be overwritten.
        """


@dataclass(frozen=True)
class AttentionTiles:
    """For each tile of consecutive queries, the list of the keys that it may attend to.

    In a prefix tree, these are the ancestors of the tile's first node and the tile itself, so the
    cost depends on the depth of the tree and not on its size. One range of rows sees each key:

                   ancestors   tile
                   a a a a   | t t t t
        query t    x x x x   | x
        query t    x x x x   | x x
        query t    x x . .   | . . x        a sibling branch, which forks after two ancestors
        query t    x x . .   | . . x x
    """

    tile_size: int  # queries in a tile
    key_offsets: NDArray[np.int32]  # (tiles + 1,) the first column of each tile in `key_table`
    # (4, keys): the key's slot, the start and the end of the rows that see it, and its position.
    key_table: NDArray[np.int32]
    positions: NDArray[np.int32]  # (rows,) of the queries


def build_attention_tiles(
    tree: PrefixTree, tile_size: int, is_cached: NDArray[np.bool] | None = None
) -> AttentionTiles:
    """Return the tiles of `tree`.

    The nodes that are not `is_cached` are the rows, and have the first slots. Cached nodes are only
    keys, and have the remaining slots.
    """
    is_cached = np.zeros(len(tree), bool) if is_cached is None else is_cached
    num_earlier_rows = np.concatenate([[0], np.cumsum(~is_cached)])
    start_rows, end_rows = num_earlier_rows[:-1], num_earlier_rows[tree.subtree_end]
    slots = np.where(
        is_cached, num_earlier_rows[-1] + np.arange(len(tree)) - start_rows, start_rows
    )
    first_tiles = start_rows // tile_size
    tile_counts = (end_rows - 1) // tile_size - first_tiles + 1
    nodes = np.repeat(np.arange(len(tree)), tile_counts)
    run_offsets = np.cumsum(tile_counts) - tile_counts - first_tiles
    tile_ids = np.arange(len(nodes)) - np.repeat(run_offsets, tile_counts)
    # In the narrowest dtype, the stable sort is a radix sort.
    nodes = nodes[np.argsort(tile_ids.astype(np.min_scalar_type(first_tiles[-1])), kind="stable")]
    return AttentionTiles(
        tile_size,
        key_offsets=np.concatenate([[0], np.cumsum(np.bincount(tile_ids))], dtype=np.int32),
        key_table=np.stack([slots, start_rows, end_rows, tree.depth], dtype=np.int32).take(
            nodes, 1
        ),
        positions=tree.depth[~is_cached].astype(np.int32),
    )


def apply_soft_cap(scores: Tensor, soft_cap: float | None) -> Tensor:
    """Limit `scores` to (-`soft_cap`, `soft_cap`) with tanh, in place."""
    return scores.div_(soft_cap).tanh_().mul_(soft_cap) if soft_cap else scores


def compute_softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Return the softmax over the last dimension, with `sinks` as one more score for each query."""
    if sinks is None:
        return scores.softmax(-1)
    sink_scores = sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sink_scores], -1).softmax(-1)[..., :-1]
