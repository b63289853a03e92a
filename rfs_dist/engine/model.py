"""The description of a loaded model, which a model loader gives to the engine."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from rfs_dist.engine.offloading import LayerOffloader
from rfs_dist.errors import EvaluationError, summarize_error

Projection = Callable[[Tensor], Tensor]
# Maps logits (batch, vocab_size) to the next token ids (batch,), or to None to stop generating.
NextTokenCallback = Callable[[Tensor], Tensor | None]
# Maps token ids, a cache or None, and the cache's row for each input row to logits and a new cache.
CachedForward = Callable[[Tensor, Any, Tensor], tuple[Tensor, Any]]


class UnsupportedModelError(Exception):
    """A runner cannot run a model. The message is the reason."""


class RMSNormParams(NamedTuple):
    """The parameters of an RMSNorm."""

    scale: Tensor
    eps: float


class AttentionParams(NamedTuple):
    scale: float
    sliding_window: int | None = None  # in tokens, including the query's
    soft_cap: float | None = None
    sinks: Tensor | None = None  # (num_heads,) the score of an extra key whose value is zero


class ModelDimensions(NamedTuple):
    """The sizes that kernels are compiled for, which are known before the weights are loaded."""

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    has_qk_norm: bool


@dataclass(frozen=True)
class DecoderLayerWeights:
    attention_norm: RMSNormParams
    qkv_proj: tuple[Projection, ...]  # three, or one whose outputs are concatenated
    query_norm: RMSNormParams | None
    key_norm: RMSNormParams | None
    attention_params: AttentionParams
    o_proj: Projection
    mlp_norm: RMSNormParams
    gate_up_proj: tuple[Projection, ...]  # two, or one as for `qkv_proj`
    down_proj: Projection
    uses_rope: bool = True


@dataclass(frozen=True)
class DecoderWeights:
    """References to the weights of a model of the Qwen3 and Llama family.

    Nothing is copied, so this takes no memory and tracks a model that is still training.
    """

    embedding: Tensor  # (vocab_size, hidden_size)
    lm_head: Tensor  # (vocab_size, hidden_size)
    # Called at each use, because an offloader replaces the tensors of a layer.
    get_layer: Callable[[int], DecoderLayerWeights]
    num_layers: int
    final_norm: RMSNormParams
    dimensions: ModelDimensions
    # Maps positions to cos and sin, each (rows, head_dim / 2).
    compute_rope: Callable[[Tensor], tuple[Tensor, Tensor]]


def _apply_to_all_rows(module: Projection, hidden_states: Tensor) -> Tensor:
    return module(hidden_states)


class ModuleCallbacks(NamedTuple):
    """The functions of the engine that the modules of an `AttentionOverrideModel` call."""

    # Maps queries, keys and values, each (rows, heads, head_dim), to (rows, num_heads * head_dim).
    attend: Callable[[Tensor, Tensor, Tensor, AttentionParams], Tensor]
    # Applies a row-wise module, in chunks that suit the device.
    map_rows: Callable[[Projection, Tensor], Tensor] = _apply_to_all_rows


@dataclass(frozen=True)
class AttentionOverrideModel:
    """A model whose modules process each token separately and leave attention to the engine."""

    # Maps token ids and positions to the final hidden states.
    forward: Callable[[Tensor, Tensor, ModuleCallbacks], Tensor]
    layer_dimensions: list[ModelDimensions]  # one for each call of `ModuleCallbacks.attend`
    lm_head: nn.Module
    # The model applies these to the output of `lm_head`.
    logit_scale: float
    logit_soft_cap: float | None


@dataclass(frozen=True)
class LoadedModel:
    module: nn.Module
    forward: Callable[[Tensor], Tensor]  # unmodified: token ids (batch, length) to logits
    # The library's generation loop, which takes left-padded token ids and their attention mask.
    generate: Callable[[Tensor, Tensor, NextTokenCallback], None]
    lm_head: nn.Module | None
    vocab_size: int
    max_positions: int | None  # as stated in the model's configuration
    # What the three faster runners need. Each may raise `UnsupportedModelError`.
    get_decoder_weights: Callable[[], DecoderWeights]
    build_override_model: Callable[[], AttentionOverrideModel] | None = None
    build_cached_forward: Callable[[], CachedForward] | None = None
    # LongRoPE switches tables when a batch is longer than this, so padding must not cross it.
    longrope_threshold: int | None = None
    # Sparse attention keeps this many keys, and its tie-breaking depends on the row's length. So a
    # longer sequence must be neither padded nor split.
    sparse_attention_top_k: int | None = None
    # Whether left padding changes the output in a way that a short probe may miss.
    is_padding_sensitive: bool = False
    offloader: LayerOffloader | None = None  # set if layers are on the device only while they run


def disable_fast_runners(model: LoadedModel, reason: str) -> LoadedModel:
    """Return a copy of `model` that only `PaddedBatchRunner` accepts. The run reports `reason`."""

    def raise_unsupported() -> DecoderWeights:
        raise UnsupportedModelError(reason)

    return replace(
        model,
        get_decoder_weights=raise_unsupported,
        build_override_model=None,
        build_cached_forward=None,
    )


@contextmanager
def wrap_unsupported_errors(condition: str) -> Iterator[None]:
    """Convert errors from a model's code to `UnsupportedModelError`.

    `condition` says how the model was called, as in "with a cache".
    """
    try:
        yield
    except UnsupportedModelError, EvaluationError:
        raise
    except Exception as error:
        raise UnsupportedModelError(f"{condition} {describe_exception(error)}") from error


def describe_exception(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {summarize_error(error)}"


def is_plain_linear(module: object) -> bool:
    """Return whether `module` is an unmodified `nn.Linear`, unlike a LoRA or quantized layer."""
    return type(module) is nn.Linear and type(module.weight) in (Tensor, nn.Parameter)


def list_plain_linears(projections: Iterable[Projection]) -> list[nn.Linear]:
    return [item for item in projections if isinstance(item, nn.Linear) and is_plain_linear(item)]


def get_embedding_and_lm_head(embedding: nn.Module, lm_head: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the weights of `embedding` and `lm_head`, which must be plain and have no bias."""
    is_plain_embedding = type(embedding) is nn.Embedding and type(embedding.weight) is nn.Parameter
    if not is_plain_embedding or not is_plain_linear(lm_head) or lm_head.bias is not None:
        raise UnsupportedModelError("its embedding or lm_head is not a plain weight matrix")
    assert isinstance(embedding.weight, Tensor) and isinstance(lm_head.weight, Tensor)
    return embedding.weight, lm_head.weight
