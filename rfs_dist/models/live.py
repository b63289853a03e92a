"""Evaluate a live model, one that the caller holds in memory, without changing its state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rfs_dist.engine.model import LoadedModel, disable_fast_runners
from rfs_dist.errors import EvaluationError
from rfs_dist.fingerprint import compute_bytes_fingerprint, compute_fingerprint
from rfs_dist.models.book import WRAPPER_MODEL_TYPE
from rfs_dist.models.checkpoint import Checkpoint, ModelLoader
from rfs_dist.models.modules import get_user_hooks
from rfs_dist.models.placement import compute_max_group_tokens, get_free_device_bytes
from rfs_dist.models.sharded import UnshardedView, get_sharded_compute_device, is_sharded


@dataclass(frozen=True, kw_only=True)
class LiveCheckpoint(Checkpoint):
    model: nn.Module  # without its wrappers
    model_config: object
    loader: ModelLoader
    unsharded_view: UnshardedView | None

    def compute_fingerprint(self) -> str:
        view = self.unsharded_view
        return compute_fingerprint(
            [
                _fingerprint_weights(view.sharded_model if view else self.model),
                repr(self.model_config),
                list(map(_describe_module, self.model.modules())),
                _describe_peft_state(self.model),
                ["hooks"] if self.has_hooks else [],
            ]
        )

    def load(self, device: torch.device, dtype: torch.dtype) -> LoadedModel:
        """Describe the model to the engine. It is already on `device` and in `dtype`."""
        loaded_model = self.loader.adapt_model(self.model)
        if self.unsharded_view:
            # The other half of the free memory is for the gathered layers and the workspace.
            max_tokens = compute_max_group_tokens(get_free_device_bytes(device) // 2, self.model)
            layer_offloader = self.unsharded_view.create_offloader(max_tokens)
            loaded_model = replace(loaded_model, offloader=layer_offloader)
        if self.has_hooks:
            return disable_fast_runners(replace(loaded_model, lm_head=None), "it has hooks")
        return loaded_model


def unwrap_model(model: nn.Module) -> nn.Module:
    """Remove DDP, whose forward runs collectives, `torch.compile` and the book's wrapper."""
    while True:
        wrapper = model
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif getattr(getattr(model, "config", None), "model_type", None) == WRAPPER_MODEL_TYPE:
            model = model.get_submodule("model")
        elif "_orig_mod" in dict(model.named_children()):
            model = model.get_submodule("_orig_mod")
        else:
            return model
        if get_user_hooks(wrapper):
            raise EvaluationError(
                f"The {type(wrapper).__name__} around this model has hooks, but only the wrapped "
                "model is run. Register them on that model."
            )


def get_input_device(model: nn.Module) -> torch.device:
    """Return the device for the inputs of `model`, or raise if its placement is unsupported."""
    if is_sharded(model):
        return get_sharded_compute_device(model)
    devices = list(dict.fromkeys(parameter.device for parameter in model.parameters()))
    is_deepspeed_partitioned = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
    has_device_map = any(hasattr(module, "hf_device_map") for module in model.modules())
    if (
        is_deepspeed_partitioned
        or torch.device("meta") in devices
        or (len(devices) != 1 and not has_device_map)
    ):
        raise EvaluationError(
            "This live model is offloaded, partitioned by DeepSpeed, or on several devices without "
            "a device_map. Save it, and pass the checkpoint's path."
        )
    return devices[0]


def detect_quantization(model: nn.Module) -> str | None:
    """Return the names of the tensor subclasses among the parameters of `model`, if any."""
    class_names = {type(parameter).__name__ for parameter in model.parameters()} - {"Parameter"}
    return ", ".join(sorted(class_names)) or None


def _fingerprint_weights(model: nn.Module) -> str:
    """Hash the parameters and buffers of `model`, or this rank's shards of them."""
    tensors = dict(model.named_parameters()) if is_sharded(model) else model.state_dict()
    tensors |= dict(model.named_buffers())  # the state dict omits the RoPE tables
    plain_tensors = (inner for tensor in tensors.values() for inner in _flatten_subclass(tensor))
    return compute_bytes_fingerprint(
        tensor.detach().cpu().flatten().view(torch.uint8).numpy().data for tensor in plain_tensors
    )


def _flatten_subclass(value: Any) -> Iterator[Tensor]:
    """Yield the plain tensors in `value`, such as the data and scales of a quantised tensor."""
    if hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _flatten_subclass(getattr(value, name))
    elif isinstance(value, tuple):
        for element in value:
            yield from _flatten_subclass(element)
    elif isinstance(value, Tensor):
        yield value.dequantize() if value.is_quantized else value


def _describe_module(module: nn.Module) -> str:
    """Return the class, the `forward` and the float attributes, such as scales, of `module`."""
    forward_name = getattr(type(module).forward, "__qualname__", "")
    float_attributes = {name: value for name, value in vars(module).items() if type(value) is float}
    return f"{type(module).__name__} {forward_name} {float_attributes}"


def _describe_peft_state(model: nn.Module) -> list[str]:
    """Return each PEFT layer's active adapters and their scaling, which no tensor records."""
    attributes = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
    return [
        repr([getattr(module, attribute, None) for attribute in attributes])
        for module in model.modules()
        if hasattr(type(module), "disable_adapters")
        and isinstance(getattr(module, "disable_adapters", None), bool)
    ]


@contextmanager
def use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Call `model.eval()`, and restore each module's `training` flag on exit."""
    training_flags = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, is_training in training_flags:
            module.training = is_training


@contextmanager
def use_exact_inference(device: torch.device) -> Iterator[None]:
    """Disable gradients, autocast on `device`, and reduced-precision float32 matmuls."""
    # Under inference_mode, a tensor that the model cached would break later training steps.
    with torch.no_grad(), torch.autocast(device.type, enabled=False), _force_float32_matmul():
        yield


@contextmanager
def _force_float32_matmul() -> Iterator[None]:
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    original_precisions = [backend.fp32_precision for backend in backends]
    if not {"tf32", "bf16"}.intersection(original_precisions):
        yield
        return
    # torch also has a legacy setting, whose getter raises if it disagrees with `fp32_precision`.
    try:
        legacy_precision = torch.get_float32_matmul_precision()
    except RuntimeError:
        legacy_precision = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(legacy_precision)
        for backend, precision in zip(backends, original_precisions, strict=True):
            backend.fp32_precision = precision


@contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore the RNGs of Python, NumPy and torch on exit. Imports and some models advance them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # A GPU without an index is not in use yet. Accelerate also gives CPU devices an index.
    devices = [] if device.index is None or device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
