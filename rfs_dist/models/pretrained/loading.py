"""Load the weights of a transformers model and its PEFT adapter, and account for every tensor.

Both libraries initialize missing tensors at random and drop unexpected ones, with only a warning.
"""

import copy
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import filterfalse, repeat
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import patch_environment
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.integrations import deepspeed
from transformers.quantizers.auto import AutoHfQuantizer
lazy import peft
lazy from peft.utils.other import get_pattern_key

from rfs_dist.errors import EvaluationError
from rfs_dist.models.modules import WRAPPER_PREFIXES, build_device_map
from rfs_dist.models.pretrained import files
from rfs_dist.models.pretrained.files import ModelDirectory

# The tensors in a checkpoint that do not affect a text model's logits.
IGNORABLE_KEYS = re.compile(
    r"(attn|attention)\.(masked_)?bias$|inv_freq$"  # masks and tables that old versions saved
    r"|(^|\.)(v_head|mtp|visual|vision_\w+|audio_\w+|multi_modal_projector)\."
)
PEFT_PREFIX = "base_model.model."
# PEFT saves each fully trained module twice, with and without this in its keys.
PEFT_COPY_INFIX = ".modules_to_save."
# The text decoder's path in a multimodal model, in a causal model, and in the decoder itself.
DECODER_PREFIX = re.compile(
    r"^(model\.language_model\.|model\.|)(?=layers\.|embed_tokens\b|norm\b)"
)


def describe_quantization(config: Any) -> str | None:
    if not (quantization := getattr(config, "quantization_config", None)):
        return None
    options = quantization if isinstance(quantization, dict) else quantization.to_dict()
    method = options.get("quant_method") or "an unnamed method"
    bit_width = options.get("bits") or next(
        (bits for bits in (4, 8) if options.get(f"load_in_{bits}bit")), None
    )
    return f"{getattr(method, 'value', method)}{f' {bit_width}-bit' if bit_width else ''}"


def read_stored_dtype(path: Path) -> torch.dtype:
    tensors = _mmap_tensors([path]).values()
    return next(tensor.dtype for tensor in tensors if tensor.is_floating_point())


def validate_single_weight_set(directory: ModelDirectory) -> None:
    """Raise if two weight sets differ. Saving can leave old weights under a preferred name."""
    preferred_paths, *other_sets = files.find_weight_sets(directory.path)
    for other_paths in other_sets:
        try:
            preferred, other = _mmap_tensors(preferred_paths), _mmap_tensors(other_paths)
        except Exception:  # not weights: a Git clone often has LFS pointer files instead
            continue
        common_keys = preferred.keys() & other.keys()
        if not all(_are_equal_after_rounding(preferred[key], other[key]) for key in common_keys):
            raise EvaluationError(
                f"{directory.name} holds two different sets of weights, {preferred_paths[0].name} "
                f"and {other_paths[0].name}. Move the older one away."
            )


def _mmap_tensors(paths: list[Path]) -> dict[str, Tensor]:
    load_state_dict = transformers.modeling_utils.load_state_dict
    return {key: tensor for path in paths for key, tensor in load_state_dict(path).items()}


def _are_equal_after_rounding(first: Tensor, second: Tensor) -> bool:
    narrower_dtype = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(first.to(narrower_dtype), second.to(narrower_dtype))


def load_model(
    directory: ModelDirectory,
    config: Any,
    dtype: torch.dtype,
    trust_remote_code: bool,
    **placement_kwargs: Any,
) -> nn.Module:
    """Call `from_pretrained` with `placement_kwargs`, and raise if any tensor is unmatched."""
    name, path = directory
    quantization = describe_quantization(config)
    auto_quantizer: Any = AutoHfQuantizer
    if quantization and not auto_quantizer.supports_quant_method(config.quantization_config):
        raise EvaluationError(
            f"{name} is quantised with {quantization}, which transformers does not know. Score "
            "the original, or a copy in a format that transformers can load."
        )
    with (
        _disable_progress_bars(),
        _disable_sharded_loading(),
        _hide_adapter_config(path) as source_directory,
    ):
        model, loading_info = _get_auto_class(config).from_pretrained(
            source_directory,
            config=config,
            dtype=dtype,
            key_mapping={WRAPPER_PREFIXES.pattern: ""} if _has_wrapper_prefixes(path) else None,
            disable_mmap=bool(quantization) or None,  # `clone_weights` skips quantised tensors
            trust_remote_code=trust_remote_code,
            use_kernels=False,  # on a GPU, transformers would download code, or fail offline
            output_loading_info=True,
            **placement_kwargs,
        )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise EvaluationError(
            f"{name} lacks {len(missing_keys)} of its tensors, such as {missing_keys[0]}."
        )
    if unused_keys := sorted(filterfalse(IGNORABLE_KEYS.search, loading_info["unexpected_keys"])):
        raise EvaluationError(
            f"{name} holds {len(unused_keys)} tensors that {type(model).__name__} would not use, "
            f"such as {unused_keys[0]}. Check that its {files.CONFIG_FILE} matches these weights."
        )
    return cast(nn.Module, model.eval().requires_grad_(False))


def clone_weights(model: nn.Module) -> None:
    """Copy the memory-mapped weights of `model`, which would change with their file."""
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (Tensor, nn.Parameter):
            tensor.data = tensor.data.clone()


def _get_auto_class(config: Any) -> Any:
    is_text_model = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_text_model or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def _has_wrapper_prefixes(directory: Path) -> bool:
    keys = _mmap_tensors(files.find_weight_files(directory)[:1])
    return any(map(WRAPPER_PREFIXES.search, keys))


@contextmanager
def _hide_adapter_config(directory: Path) -> Iterator[Path]:
    """Yield `directory`, or symlinks to its files without the adapter config that a merge left.

    With that file, transformers would look for the adapter's weights.
    """
    if not (directory / files.ADAPTER_CONFIG_FILE).exists():
        yield directory
        return
    with tempfile.TemporaryDirectory() as link_directory:
        for path in directory.iterdir():
            if path.name != files.ADAPTER_CONFIG_FILE:
                Path(link_directory, path.name).symlink_to(path.resolve())
        yield Path(link_directory)


@contextmanager
def _disable_progress_bars() -> Iterator[None]:
    """Disable transformers' progress bars, which every rank would print."""
    original_hook = transformers.logging.set_tqdm_hook(
        lambda create_bar, args, kwargs: create_bar(*args, **{**kwargs, "disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(original_hook)


@contextmanager
def _disable_sharded_loading() -> Iterator[None]:
    """Hide a training job's ZeRO-3 and FSDP settings, under which a rank loads no whole model."""
    deepspeed_config = deepspeed._hf_deepspeed_config_weak_ref  # no public function restores it
    deepspeed._hf_deepspeed_config_weak_ref = None
    try:
        with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = deepspeed_config


def load_memory_mapped_model(
    directory: ModelDirectory, config: Any, dtype: torch.dtype, trust_remote_code: bool
) -> tuple[nn.Module, dict[Tensor, torch.dtype]]:
    """Return a model whose layers' matrices stay in their files, and each one's compute dtype.

    transformers' disk offloading locates the tensors. It first writes those that it converts, such
    as fused experts, to a temporary directory.
    """
    with torch.device("meta"), _disable_sharded_loading():
        meta_model = _get_auto_class(config).from_config(
            copy.deepcopy(config), trust_remote_code=trust_remote_code
        )
    device_map = build_device_map(meta_model, "cpu", repeat("disk"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as offload_directory:
        placement_kwargs = {"device_map": device_map, "offload_folder": offload_directory}
        with _disable_offload_warning():
            model = load_model(directory, config, dtype, trust_remote_code, **placement_kwargs)
        offload_index = _remove_offload_hooks(model)
        compute_dtypes = _mmap_offloaded_tensors(model, offload_index, directory.name)
    del model.hf_device_map
    return model, compute_dtypes


def _remove_offload_hooks(model: nn.Module) -> dict[str, Any]:
    """Remove Accelerate's hooks, and return their index of the offloaded tensors."""
    offload_index = {}
    for module in model.modules():
        hook = getattr(module, "_hf_hook", None)
        if hook is not None and getattr(hook, "offload", False):
            offload_index = hook.weights_map.dataset.index
            hook.offload = False  # otherwise removing the hook loads the weights
    remove_hook_from_module(model, recurse=True)
    for module in model.modules():
        # Accelerate leaves a bound `forward`, with which a shallow copy would run the original.
        vars(module).pop("forward", None)
    return offload_index


def _mmap_offloaded_tensors(
    model: nn.Module, offload_index: dict[str, Any], model_name: str
) -> dict[Tensor, torch.dtype]:
    """Replace the meta tensors of `model` with the stored ones, and return their compute dtypes."""
    open_file: Any = cache(partial(safe_open, framework="pt"))
    compute_dtypes = {}
    for key, meta_tensor in model.state_dict(keep_vars=True).items():
        if not meta_tensor.is_meta:
            continue
        entry = offload_index[key]
        tensor = open_file(entry["safetensors_file"]).get_tensor(entry["weight_name"])
        if tensor.shape != meta_tensor.shape:
            raise EvaluationError(
                f"{model_name} holds {key} with shape {tuple(tensor.shape)}, but its config "
                f"implies {tuple(meta_tensor.shape)}."
            )
        is_parameter = isinstance(meta_tensor, nn.Parameter)
        if not (is_parameter and tensor.ndim > 1):
            tensor = tensor.to(meta_tensor.dtype, copy=True)
        if is_parameter:
            tensor = nn.Parameter(tensor, requires_grad=False)
        module_name, _, attribute = key.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, tensor)
        compute_dtypes[tensor] = meta_tensor.dtype
    return compute_dtypes


@contextmanager
def _disable_offload_warning() -> Iterator[None]:
    """Disable Accelerate's warning about weights on the meta device, which get replaced."""
    logger = logging.getLogger("accelerate.big_modeling")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def apply_adapter(model: Any, adapter: ModelDirectory, device: torch.device) -> nn.Module:
    """Wrap `model` in `adapter`. Merging would round away most of an update in half precision."""
    name, path = adapter
    saved_tensors = peft.load_peft_weights(str(path), device="cpu")
    tensors = {WRAPPER_PREFIXES.sub("", key): tensor for key, tensor in saved_tensors.items()}
    config = peft.PeftConfig.from_pretrained(str(path))
    tensors = _remap_adapter_keys(model, config, tensors)
    added_token_id = _resize_vocabulary(model, tensors)
    _validate_adapter_config(name, files.read_json(path / files.ADAPTER_CONFIG_FILE), config)
    config.inference_mode = True
    peft_model = peft.PeftModel(model, config)
    with tempfile.TemporaryDirectory() as directory:  # `load_adapter` reads only directories
        copies = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(copies, Path(directory, files.ADAPTER_WEIGHT_FILES[0]))
        load_result = peft_model.load_adapter(
            directory, "default", torch_device=str(device), strict_adapter_check="ignore"
        )
    missing_keys = load_result.missing_keys
    unused_keys = [
        key
        for key in load_result.unexpected_keys
        if PEFT_COPY_INFIX not in key and not IGNORABLE_KEYS.search(key)
    ]
    unused_keys += [key for key in tensors if key.replace(PEFT_COPY_INFIX, ".") not in tensors]
    if unmatched_keys := [*missing_keys, *unused_keys]:
        raise EvaluationError(
            f"The adapter {name} does not fit its base model: {len(missing_keys)} tensors are "
            f"missing and {len(unused_keys)} would not be used, such as {unmatched_keys[0]}."
        )
    peft_model.eval().requires_grad_(False)
    if added_token_id is not None:
        logits = peft_model(input_ids=torch.tensor([[added_token_id]], device=device)).logits
        if logits.isnan().any():
            raise EvaluationError(
                f"The adapter {name} adds tokens, and lacks their rows of the embedding or the LM "
                "head. Save it with save_embedding_layers=True."
            )
    return cast(nn.Module, peft_model)


def _validate_adapter_config(name: str, saved_config: dict[str, Any], config: Any) -> None:
    for key, value in saved_config.items():
        if value and not hasattr(config, key):
            raise EvaluationError(
                f"The adapter {name} sets {key}, which this PEFT would ignore. Upgrade peft."
            )
    if "_niter_" in str(saved_config.get("init_lora_weights")):
        raise EvaluationError(
            f"The adapter {name} was trained on a base model that PiSSA changed at random, and "
            "that was not saved. Save it with path_initial_model_for_weight_conversion, or merged."
        )


def _remap_adapter_keys(model: Any, config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` under the module names of `model`, and update the PEFT `config` to match.

    The names differ if the base model has gained or lost a multimodal wrapper since training.
    """
    module_names = [name for name, _ in model.named_modules()]
    prefixes = {match[1] for name in module_names if (match := DECODER_PREFIX.match(name))}
    keys = [key.removeprefix(PEFT_PREFIX) for key in tensors]
    saved_prefixes = {match[1] for key in keys if (match := DECODER_PREFIX.match(key))}
    if len(prefixes) != 1 or len(saved_prefixes) != 1 or prefixes == saved_prefixes:
        return tensors
    [prefix], [saved_prefix] = prefixes, saved_prefixes

    def remap_name(name: str) -> str:
        is_in_decoder = name.startswith(saved_prefix) and DECODER_PREFIX.match(name)
        return prefix + name.removeprefix(saved_prefix) if is_in_decoder else name

    remapped = dict(zip(map(remap_name, keys), tensors.values(), strict=True))
    # Targets are full names, since a vision tower also has a `q_proj`, which was not trained.
    saved_modules = {key.rsplit(".", depth)[0] for key in keys for depth in (1, 2)}
    leaf_modules = {name for name, module in model.named_modules() if not any(module.children())}
    fully_trained = {key.removesuffix(".weight").removesuffix(".bias") for key in remapped}
    config.target_modules = set(map(remap_name, saved_modules)) & (leaf_modules - fully_trained)
    config.layers_to_transform = config.layers_pattern = None
    for field in ("rank_pattern", "alpha_pattern"):
        if pattern := getattr(config, field, None):
            # The keys of `pattern` are regular expressions over the names at training time.
            pattern_keys = {
                remap_name(name): get_pattern_key(pattern, name) for name in saved_modules
            }
            remapped_pattern = {
                re.escape(name): pattern[key]
                for name, key in pattern_keys.items()
                if key in pattern
            }
            setattr(config, field, remapped_pattern)
    return {PEFT_PREFIX + key: tensor for key, tensor in remapped.items()}


def _resize_vocabulary(model: Any, adapter_tensors: dict[str, Tensor]) -> int | None:
    """Resize the embeddings to those in `adapter_tensors`. If they differ, return the last id.

    New rows are NaN, so that the caller can detect rows that the adapter does not fill.
    """
    embeddings = [model.get_input_embeddings(), model.get_output_embeddings()]
    names = [name for name, module in model.named_modules() if module in embeddings]
    key_pattern = re.compile(rf"\.({'|'.join(map(re.escape, names))})\.(base_layer\.)?weight$")
    base_size = len(embeddings[0].weight)
    sizes = (len(tensor) for key, tensor in adapter_tensors.items() if key_pattern.search(key))
    adapter_size = max(sizes, default=base_size)
    if adapter_size == base_size:
        return None
    model.resize_token_embeddings(adapter_size, mean_resizing=False)
    for embedding in (model.get_input_embeddings(), model.get_output_embeddings()):
        embedding.weight.data[base_size:] = torch.nan
    return adapter_size - 1
