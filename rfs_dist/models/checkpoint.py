"""The interfaces that each model library implements, and the file checks that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor, nn

from rfs_dist.config import EvalConfig
from rfs_dist.engine.model import LoadedModel, ModelDimensions
from rfs_dist.errors import build_file_changed_error
from rfs_dist.fingerprint import compute_fingerprint, get_file_state
from rfs_dist.tokenizer import Tokenizer


class ModelLoader(ABC):
    """Support for the models of one library. `name` is --model, or None for the book's default."""

    @abstractmethod
    def find_checkpoint(self, name: str | None, eval_config: EvalConfig) -> Checkpoint:
        """Locate the model `name`, and download any of its files that are missing."""

    @abstractmethod
    def find_tokenizer(self, name: str | None, eval_config: EvalConfig) -> tuple[Tokenizer, int]:
        """Return the tokenizer and the context length of `name`, without reading its weights."""

    @abstractmethod
    def get_live_config(self, model: Any, tokenizer: Tokenizer) -> tuple[object, int]:
        """Return the config of `model` that is part of its fingerprint, and its context length."""

    @abstractmethod
    def adapt_model(self, model: Any) -> LoadedModel:
        """Describe `model` to the engine, without copying its weights."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint(ABC):
    """A model that has been located, but not yet loaded."""

    name: str  # a short name for tables and directories
    source: str  # the path, or the hub name and commit
    tokenizer: Tokenizer
    context_length: int
    dtype: torch.dtype  # of the stored weights
    is_sharded: bool = False  # a live model with a shard on each rank
    stored_bytes: int = 0  # zero for a live model, which is already in memory
    quantization: str | None = None
    has_hooks: bool = False  # hooks can change the scores, and the fingerprint omits their code
    eos_token_ids: frozenset[int] = frozenset()  # from the model's config, not its tokenizer
    # These let the native decoder's kernels compile during loading.
    dimensions: ModelDimensions | None = None

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Hash the weights and the config. For a sharded model, hash this rank's shard."""

    @abstractmethod
    def load(self, device: torch.device, dtype: torch.dtype) -> LoadedModel:
        """Load all weights onto `device` in `dtype`."""

    def load_on_host(self, dtype: torch.dtype, fits_in_host_memory: bool) -> HostModel | None:
        """Load the model for offloading, or return None if its layers cannot be offloaded.

        The weights must be memory-mapped unless `fits_in_host_memory`.
        """
        return None


@dataclass(frozen=True)
class HostModel:
    """A model in host memory, whose tensors may be memory-mapped and in their stored dtype."""

    module: nn.Module
    loader: ModelLoader
    compute_dtypes: Mapping[Tensor, torch.dtype]  # a tensor that is not listed keeps its dtype
    file_groups: Sequence[FileSnapshot]

    def get_compute_dtype(self, tensor: Tensor) -> torch.dtype:
        return self.compute_dtypes.get(tensor, tensor.dtype)

    def validate_files_unchanged(self) -> None:
        for group in self.file_groups:
            group.validate_unchanged()

    def build_loaded_model(self) -> LoadedModel:
        return self.loader.adapt_model(self.module)


class FileSnapshot:
    """Files that a training job may overwrite after they are hashed and before they are loaded."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self._initial_states = list(map(get_file_state, paths))
        self.total_bytes = sum(state.size for state in self._initial_states)

    def validate_unchanged(self) -> None:
        for path, initial_state in zip(self.paths, self._initial_states, strict=True):
            if get_file_state(path) != initial_state:
                raise build_file_changed_error(path)


# (backend, state, fingerprint) of the last call. Serializing a vocabulary takes 0.2 s.
_last_tokenizer_fingerprint: tuple[tokenizers.Tokenizer, object, str] | None = None


def fingerprint_tokenizer_backend(
    backend: tokenizers.Tokenizer, build_payload: Callable[[str], object] = str
) -> str:
    """Hash `build_payload` of the JSON of `backend`, or reuse the last hash if nothing changed."""
    global _last_tokenizer_fingerprint
    stages = (backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder)
    state = (
        [stage and stage.__getstate__() for stage in stages],
        backend.get_vocab_size(with_added_tokens=False),
        repr(backend.get_added_tokens_decoder()),
        build_payload(""),
    )
    last_backend, last_state, digest = _last_tokenizer_fingerprint or (None, None, "")
    if last_backend is not backend or last_state != state:
        digest = compute_fingerprint(build_payload(backend.to_str()))
        _last_tokenizer_fingerprint = backend, state, digest
    return digest
