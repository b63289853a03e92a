"""Run a transformers model's modules with the engine's attention in place of the model's.

Each token is passed as a separate sequence, with its position id. Any other operation that mixes
tokens, or depends on their index, then gives an error that the start-up validation detects.
"""

import copy
import inspect
import re
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from rfs_dist.engine.attention import apply_soft_cap
from rfs_dist.engine.model import (
    AttentionOverrideModel,
    AttentionParams,
    ModelDimensions,
    ModuleCallbacks,
    Projection,
    UnsupportedModelError,
    wrap_unsupported_errors,
)
from rfs_dist.models.modules import shallow_copy_module

ATTENTION_IMPLEMENTATION = "rfs_dist"
SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}
SUPPORTED_TENSOR_KWARGS = {"position_ids", "cache_position", "s_aux", "sinks"}
# The first value measures the logit scale, and the second saturates any soft cap.
PROBE_LOGITS = (2.0**-12, 2.0**24, -40, -3, 0.5, 7, 25)

_active_callbacks: ContextVar[ModuleCallbacks] = ContextVar(ATTENTION_IMPLEMENTATION)


class _MaskSpec(NamedTuple):
    """What the model passes from `_create_mask` to `_compute_attention` instead of a tensor."""

    window: int | None
    is_supported: bool  # checked on use, since some models create masks that no layer uses


class _EarlyExit(Exception):
    """Ends a forward pass early. Its argument, if any, is the result."""


def override_attention(model: Any) -> AttentionOverrideModel:
    """Return a view of `model` that calls the engine's attention. `model` is not changed."""
    _validate_config(model)
    transformers.AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_attention)
    transformers.AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, _create_mask)
    model_copy: Any = _copy_with_override(model, {})
    with wrap_unsupported_errors("with a registered attention"):
        attention_dimensions, logit_scale, logit_soft_cap = _probe_model(model_copy)
        if attention_dimensions and not _has_zero_based_positions(model_copy):
            raise UnsupportedModelError("its positions do not start at zero")
    if len(attention_dimensions) < getattr(model.config.get_text_config(), "num_hidden_layers", 1):
        raise UnsupportedModelError("it does not take a registered attention")
    model_copy.get_output_embeddings().register_forward_pre_hook(_exit_with_hidden_states)
    return AttentionOverrideModel(
        partial(_compute_hidden_states, model_copy),
        attention_dimensions,
        model.get_output_embeddings(),
        logit_scale,
        logit_soft_cap,
    )


def get_sparse_attention_top_k(config: Any) -> int | None:
    """Return how many keys a query keeps under top-k attention, as in Doge and DeepSeek-V3.2."""
    return getattr(config, "keep_window_size", None) or getattr(config, "index_topk", None)


def _validate_config(model: Any) -> None:
    """Reject the features that the short start-up validation cannot detect."""
    config = model.config.get_text_config()
    unsupported_types = set(getattr(config, "layer_types", None) or ()) - SUPPORTED_LAYER_TYPES
    has_convolution = any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules())
    if unsupported_types or has_convolution or getattr(model, "_is_stateful", False):
        layer_type = min(unsupported_types, default="recurrent").replace("_", " ")
        raise UnsupportedModelError(f"it has {layer_type} layers")
    if getattr(config, "attn_temperature_tuning", False):
        raise UnsupportedModelError("its attention is scaled by a token's index")
    if get_sparse_attention_top_k(config):
        raise UnsupportedModelError("it has sparse attention")
    if model.get_output_embeddings() is None:
        raise UnsupportedModelError("its LM head is not a module")


def _copy_with_override(module: nn.Module, config_copies: dict[int, Any]) -> nn.Module:
    """Copy `module` recursively. `config_copies` memoizes configs, so they stay shared."""
    module_copy = shallow_copy_module(module)
    for name, value in vars(module).items():
        if isinstance(value, transformers.PreTrainedConfig):
            if id(value) not in config_copies:
                config_copies[id(value)] = copy.deepcopy(value)
                config_copies[id(value)]._attn_implementation = ATTENTION_IMPLEMENTATION
            vars(module_copy)[name] = config_copies[id(value)]
    for name, child in module._modules.items():
        if child is not None:
            module_copy._modules[name] = _copy_with_override(child, config_copies)
    if (mlp := module._modules.get("mlp")) is not None and _is_chunkable(mlp):
        vars(module_copy._modules["mlp"])["forward"] = partial(_forward_in_chunks, mlp.forward)
    return module_copy


def _is_chunkable(mlp: nn.Module) -> bool:
    """Return whether `mlp` takes one tensor and has no experts, which prefer one large batch."""
    is_dense = not any(re.search("expert|router", name) for name, _ in mlp.named_modules())
    return is_dense and len(inspect.signature(mlp.forward).parameters) == 1


def _forward_in_chunks(forward: Projection, hidden_states: Tensor) -> Tensor:
    return _active_callbacks.get().map_rows(forward, hidden_states)


def _run_model(
    model: Any, token_ids: Tensor, positions: Tensor | None, callbacks: ModuleCallbacks
) -> Any:
    reset_token = _active_callbacks.set(callbacks)
    try:
        return model(
            input_ids=token_ids[:, None],
            position_ids=None if positions is None else positions[:, None],
            attention_mask=torch.ones_like(token_ids)[:, None],
            use_cache=False,
            return_dict=True,
        )
    finally:
        _active_callbacks.reset(reset_token)


def _compute_hidden_states(
    model: Any, token_ids: Tensor, positions: Tensor, callbacks: ModuleCallbacks
) -> Any:
    """Return the input of the LM head, which `_exit_with_hidden_states` intercepts."""
    try:
        _run_model(model, token_ids, positions, callbacks)
    except _EarlyExit as early_exit:
        return early_exit.args[0]


def _exit_with_hidden_states(_: nn.Module, args: tuple[Tensor, ...]) -> NoReturn:
    raise _EarlyExit(args[0].flatten(0, -2))


def _probe_model(model: Any) -> tuple[list[ModelDimensions], float, float | None]:
    """Return the dimensions of each attention call, the logit scale and the logit soft cap."""
    embedding = model.get_input_embeddings().weight
    probe_logits = torch.tensor(PROBE_LOGITS, device=embedding.device)
    attention_dimensions = []

    def record_dimensions(queries: Tensor, keys: Tensor, *_: object) -> Tensor:
        num_heads, head_dim = queries.shape[1:]
        attention_dimensions.append(
            ModelDimensions(
                embedding.shape[1], num_heads, keys.shape[1], head_dim, has_qk_norm=False
            )
        )
        return torch.zeros_like(queries).flatten(1)

    def inject_logits(_: nn.Module, __: object, logits: Tensor) -> Tensor:
        return probe_logits[:, None, None].expand(logits.shape).clone()

    zeros = probe_logits.new_zeros(len(probe_logits), dtype=torch.int64)
    with model.get_output_embeddings().register_forward_hook(inject_logits):
        actual = (
            _run_model(model, zeros, zeros, ModuleCallbacks(record_dimensions)).logits[:, 0].float()
        )
    logit_scale, max_logit = float(actual[0, 0] / probe_logits[0]), float(actual[1, 0])
    logit_soft_cap = max_logit if max_logit < logit_scale * float(probe_logits[1]) / 2 else None
    vocab_size = model.config.get_text_config().vocab_size
    expected = apply_soft_cap(probe_logits * logit_scale, logit_soft_cap)[:, None].expand(
        -1, vocab_size
    )
    if actual.shape != expected.shape or not torch.allclose(actual, expected, rtol=1e-5):
        raise UnsupportedModelError("it changes its logits by more than a scale and a soft cap")
    return attention_dimensions, logit_scale, logit_soft_cap


def _has_zero_based_positions(model: Any) -> bool:
    """Return whether the default positions start at 0. RoBERTa's offset could pass as rounding."""
    token_ids = torch.tensor([5], device=model.get_input_embeddings().weight.device)
    first_layer_queries = []

    def record_queries(queries: Tensor, *_: object) -> NoReturn:
        first_layer_queries.append(queries)
        raise _EarlyExit

    for positions in (None, torch.zeros_like(token_ids)):
        with suppress(_EarlyExit):
            _run_model(model, token_ids, positions, ModuleCallbacks(record_queries))
    return torch.equal(*first_layer_queries)


def _create_mask(mask_function: Any, local_size: int | None = None, **kwargs: Any) -> _MaskSpec:
    """Test `mask_function` at the edges of a causal mask with a window of `local_size`."""
    window = local_size or 1 << 12
    query_positions = torch.tensor([[window + 1], [2 * window]])
    key_positions = query_positions - torch.tensor([-1, 0, window - 1, window])
    expected = [[False, True, True, local_size is None]] * 2
    is_visible = partial(mask_function, *torch.zeros(2, dtype=torch.int64))  # batch 0, head 0
    is_supported = (
        not kwargs.get("use_vmap")
        and is_visible(query_positions, key_positions).tolist() == expected
    )
    return _MaskSpec(local_size, is_supported)


def _compute_attention(
    _: nn.Module,
    query: Tensor,  # (num_tokens, num_heads, 1, head_dim)
    key: Tensor,
    value: Tensor,
    attention_mask: _MaskSpec | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    tensor_kwargs = {name for name, argument in kwargs.items() if isinstance(argument, Tensor)}
    unsupported_kwargs = tensor_kwargs - SUPPORTED_TENSOR_KWARGS
    if unsupported_kwargs or not isinstance(attention_mask, _MaskSpec) or key.shape[2] != 1:
        raise UnsupportedModelError(
            f"its attention takes {min(unsupported_kwargs, default='a custom mask or extra keys')}"
        )
    if not attention_mask.is_supported:
        raise UnsupportedModelError("its mask is neither causal nor a sliding window")
    sinks = kwargs.get("s_aux", kwargs.get("sinks"))
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    params = AttentionParams(scale, attention_mask.window, softcap and float(softcap), sinks)
    head_dim = max(key.shape[-1], value.shape[-1])  # they differ in latent attention
    queries, keys, values = (_pad_heads(part[:, :, 0], head_dim) for part in (query, key, value))
    output = _active_callbacks.get().attend(queries, keys, values, params)
    return output.view(len(query), 1, -1, head_dim)[..., : value.shape[-1]].contiguous(), None


def _pad_heads(tensor: Tensor, head_dim: int) -> Tensor:
    padding = head_dim - tensor.shape[-1]
    return functional.pad(tensor, (0, padding)) if padding else tensor
