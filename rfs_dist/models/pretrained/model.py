"""Describe a transformers model, with or without a PEFT adapter, as a `LoadedModel`."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import Cache

from rfs_dist.engine.model import (
    AttentionParams,
    CachedForward,
    DecoderLayerWeights,
    DecoderWeights,
    LoadedModel,
    ModelDimensions,
    NextTokenCallback,
    RMSNormParams,
    UnsupportedModelError,
    get_embedding_and_lm_head,
    wrap_unsupported_errors,
)
from rfs_dist.errors import EvaluationError
from rfs_dist.models.modules import bypass_autocast, generate_without_cache
from rfs_dist.models.pretrained.attention_override import (
    get_sparse_attention_top_k,
    override_attention,
)
from rfs_dist.tokenizer import Tokenizer

NATIVE_DECODER_CLASSES = {
    f"{family}ForCausalLM" for family in ("Llama", "Qwen2", "Qwen3", "SmolLM3", "Mistral")
}
# "dynamic" differs from "default" only beyond the context length, at which prompts are truncated.
NATIVE_DECODER_ROPE_TYPES = {"default", "linear", "dynamic", "llama3", "yarn"}
DEFAULT_CONTEXT_LENGTH = 2048  # as in lm-eval
UNLIMITED_NEW_TOKENS = 1 << 30  # the engine's sampler ends the generation


def get_context_length(config: Any, tokenizer: Tokenizer) -> int:
    """Return the context length that lm-eval uses, so that prompts are truncated identically."""
    return _get_max_positions(config) or int(tokenizer.max_length or DEFAULT_CONTEXT_LENGTH)


def _get_max_positions(config: Any) -> int | None:
    config = getattr(config, "text_config", None) or config
    names = ("n_positions", "max_position_embeddings", "n_ctx", "max_seq_len", "seq_length")
    return next((int(value) for name in names if (value := getattr(config, name, None))), None)


def is_native_decoder_architecture(config: Any) -> bool:
    return f"{type(config).__name__.removesuffix('Config')}ForCausalLM" in NATIVE_DECODER_CLASSES


def get_dimensions(config: Any) -> ModelDimensions:
    hidden_size, num_heads = config.hidden_size, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or hidden_size // num_heads
    return ModelDimensions(
        hidden_size, num_heads, config.num_key_value_heads, head_dim, config.model_type == "qwen3"
    )


def adapt_model(model: Any) -> LoadedModel:
    """Describe `model`, which is a transformers model or a `PeftModel`, to the engine."""
    base_model = _unwrap_peft_model(model)
    config = base_model.config.get_text_config()
    if base_model.get_output_embeddings() is None and not hasattr(base_model, "generate"):
        raise EvaluationError(
            f"{type(base_model).__name__} has no head that predicts the next token."
        )
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    is_long_rope = rope_parameters.get("rope_type") == "longrope"
    longrope_threshold = rope_parameters.get("original_max_position_embeddings")
    top_k = get_sparse_attention_top_k(config)
    reference = _ReferenceModel(model, base_model)
    return LoadedModel(
        model,
        reference.forward,
        reference.generate,
        base_model.get_output_embeddings(),
        config.vocab_size,
        _get_max_positions(config),
        get_decoder_weights=partial(_extract_weights, base_model),
        build_override_model=partial(override_attention, base_model),
        build_cached_forward=None if is_long_rope else reference.build_cached_forward,
        longrope_threshold=longrope_threshold if is_long_rope else None,
        sparse_attention_top_k=top_k,
        is_padding_sensitive=is_long_rope
        or bool(top_k)
        or _is_padding_sensitive(base_model, config),
    )


def _unwrap_peft_model(model: Any) -> Any:
    if not hasattr(model, "get_base_model"):
        return model
    config = model.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise EvaluationError(
            "This adapter changes the model's input, as prompt tuning does. Only adapters that "
            "change its weights, such as LoRA, can be scored."
        )
    return model.get_base_model()  # it contains the adapter's layers


def _is_padding_sensitive(model: Any, config: Any) -> bool:
    """Return whether left padding changes the logits of `model` despite the attention mask."""
    # Llama 4 scales attention by the index in the padded sequence.
    if getattr(config, "attn_temperature_tuning", False):
        return True
    # A bias turns masked padding into nonzero input for a recurrent layer.
    modules = list(model.get_decoder().modules())
    is_recurrent = any(isinstance(module, nn.Conv1d) for module in modules)
    has_bias = any(isinstance(module, nn.Linear) and module.bias is not None for module in modules)
    return is_recurrent and has_bias


class _ReferenceModel:
    """Runs the unmodified forward and `generate` of `model`: `base_model` or its PEFT wrapper."""

    def __init__(self, model: Any, base_model: Any) -> None:
        self._model = model
        self._base_model = base_model
        self._call_model = bypass_autocast(model, model)

    def forward(self, token_ids: Tensor) -> Any:
        return self._call_model(input_ids=token_ids, use_cache=False, return_dict=True).logits

    def generate(
        self, token_ids: Tensor, attention_mask: Tensor, select_next_tokens: NextTokenCallback
    ) -> None:
        """Run transformers' loop with `select_next_tokens`, until that returns None."""
        model, base_model = self._model, self._base_model
        if not hasattr(base_model, "generate"):
            generate_without_cache(self.forward, token_ids, select_next_tokens)
            return
        is_finished = False

        def force_sampled_tokens(_: Tensor, logits: Tensor) -> Tensor:
            nonlocal is_finished
            if is_finished or (next_token_ids := select_next_tokens(logits)) is None:
                is_finished = True
                return logits
            return torch.zeros_like(logits).scatter_(1, next_token_ids[:, None], 1)

        def get_stop_mask(input_ids: Tensor, *_: object, **__: object) -> Tensor:
            return input_ids.new_full((len(input_ids),), is_finished, dtype=torch.bool)

        untyped_transformers: Any = transformers
        # Unset options, such as a repetition penalty, would come from the model's config.
        original_config = base_model.generation_config
        base_model.generation_config = untyped_transformers.GenerationConfig()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                bypass_autocast(model, model.generate)(
                    input_ids=token_ids,
                    attention_mask=attention_mask,
                    max_new_tokens=UNLIMITED_NEW_TOKENS,
                    use_cache=True,
                    logits_processor=untyped_transformers.LogitsProcessorList(
                        [force_sampled_tokens]
                    ),
                    stopping_criteria=untyped_transformers.StoppingCriteriaList([get_stop_mask]),
                    synced_gpus=False,
                )
        finally:
            base_model.generation_config = original_config

    def build_cached_forward(self) -> CachedForward:
        """Return a forward that continues from a copy of the cache, if the model supports that."""
        device = next(self._base_model.get_input_embeddings().parameters()).device
        probe_ids = torch.arange(3, 7, device=device)[None]
        with wrap_unsupported_errors("with a cache"):
            pass_position_ids = _accepts_zero_based_positions(self._call_model, probe_ids)
            cached_forward = partial(_forward_from_cache, self._call_model, pass_position_ids)
            _validate_recurrent_state_is_used(cached_forward, probe_ids)
        return cached_forward


class _CacheState(NamedTuple):
    caches: dict[str, Any]  # by the keyword argument of the model's forward
    token_count: int


def _forward_from_cache(
    call_model: Callable[..., Any],
    pass_position_ids: bool,
    token_ids: Tensor,
    state: _CacheState | None,
    row_indices: Tensor,
) -> tuple[Tensor, _CacheState]:
    """Continue row `row_indices[i]` of a copy of `state` with `token_ids[i]`."""
    kwargs, cached_token_count = copy.deepcopy(state or _CacheState({}, 0))
    for cache in kwargs.values():
        cache.reorder_cache(row_indices)
    if pass_position_ids:  # otherwise Bamba restarts at position zero
        kwargs["position_ids"] = _build_position_ids(token_ids) + cached_token_count
    output = call_model(input_ids=token_ids, use_cache=True, return_dict=True, **kwargs)
    if not (caches := {name: value for name, value in output.items() if isinstance(value, Cache)}):
        raise UnsupportedModelError("it keeps no cache that can be copied")
    return output.logits, _CacheState(caches, cached_token_count + token_ids.shape[1])


def _build_position_ids(token_ids: Tensor) -> Tensor:
    return torch.ones_like(token_ids).cumsum(1) - 1


def _accepts_zero_based_positions(call_model: Callable[..., Any], token_ids: Tensor) -> bool:
    forward = partial(call_model, input_ids=token_ids, use_cache=False, return_dict=True)
    try:
        position_ids = _build_position_ids(token_ids)
        return torch.equal(forward().logits, forward(position_ids=position_ids).logits)
    except TypeError:  # the model has no `position_ids` parameter
        return False


def _validate_recurrent_state_is_used(cached_forward: CachedForward, token_ids: Tensor) -> None:
    """Fill the recurrent state with NaN, and raise unless that reaches the logits.

    Mamba 1 ignores its state when it gets several tokens, which half precision could conceal.
    """
    row_indices = token_ids.new_zeros(1)
    _, state = cached_forward(token_ids, None, row_indices)
    nan_states = [
        tensor.fill_(torch.nan)
        for cache in state.caches.values()
        for layer in cache.layers
        for tensor in getattr(layer, "recurrent_states", {}).values()
        if tensor is not None
    ]
    if nan_states and not cached_forward(token_ids, state, row_indices)[0].isnan().any():
        raise UnsupportedModelError(
            "it forgets its recurrent state when it continues with several tokens"
        )


def _extract_weights(model: Any) -> DecoderWeights:
    _validate_native_decoder_config(model)
    decoder = model.model
    try:
        rotary_embedding, num_layers = decoder.rotary_emb, len(decoder.layers)
        for layer_index in range(num_layers):
            _extract_layer(decoder, layer_index)
        final_norm = _extract_norm(decoder.norm)
    except AttributeError as error:  # some adapters replace modules, such as the norms
        raise UnsupportedModelError(f"a {type(error.obj).__name__} is among its layers") from error
    return DecoderWeights(
        *get_embedding_and_lm_head(decoder.embed_tokens, model.lm_head),
        get_layer=partial(_extract_layer, decoder),
        num_layers=num_layers,
        final_norm=final_norm,
        dimensions=get_dimensions(model.config),
        compute_rope=partial(_compute_rope, rotary_embedding),
    )


def _validate_native_decoder_config(model: Any) -> None:
    """Reject the features that the short start-up validation cannot detect."""
    class_name, config = type(model).__name__, model.config
    is_builtin = type(model).__module__.startswith("transformers.models.")
    if class_name not in NATIVE_DECODER_CLASSES or not is_builtin:
        raise UnsupportedModelError(f"{class_name} is outside the Qwen3 and Llama family")
    layer_types = getattr(config, "layer_types", None)
    if "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", 0):
        raise UnsupportedModelError("it has a sliding window")
    if (rope_type := config.rope_parameters["rope_type"]) not in NATIVE_DECODER_ROPE_TYPES:
        raise UnsupportedModelError(f"it has {rope_type} RoPE")
    if config.hidden_act != "silu":
        raise UnsupportedModelError(f"its activation is {config.hidden_act}")


def _extract_layer(decoder: Any, layer_index: int) -> DecoderLayerWeights:
    block = decoder.layers[layer_index]
    attention = block.self_attn
    has_qk_norm = hasattr(attention, "q_norm")
    return DecoderLayerWeights(
        attention_norm=_extract_norm(block.input_layernorm),
        qkv_proj=(attention.q_proj, attention.k_proj, attention.v_proj),
        query_norm=_extract_norm(attention.q_norm) if has_qk_norm else None,
        key_norm=_extract_norm(attention.k_norm) if has_qk_norm else None,
        attention_params=AttentionParams(attention.scaling),
        o_proj=attention.o_proj,
        mlp_norm=_extract_norm(block.post_attention_layernorm),
        gate_up_proj=(block.mlp.gate_proj, block.mlp.up_proj),
        down_proj=block.mlp.down_proj,
        uses_rope=bool(getattr(attention, "use_rope", True)),
    )


def _extract_norm(module: Any) -> RMSNormParams:
    return RMSNormParams(module.weight, module.variance_epsilon)


def _compute_rope(rotary_embedding: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
    angles = positions[:, None].float() * rotary_embedding.original_inv_freq.float()
    scale = rotary_embedding.attention_scaling
    return angles.cos() * scale, angles.sin() * scale
