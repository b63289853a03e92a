"""Inspect, copy and call a torch module, whichever library defines it."""

import copy
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rfs_dist.engine.model import NextTokenCallback
from rfs_dist.errors import EvaluationError

# The prefixes that torch.compile and DDP add to the tensor names of a saved model.
WRAPPER_PREFIXES = re.compile(r"^(?:_orig_mod\.|module\.)+|(?<=\.)_orig_mod\.")


def get_model_dtype(model: nn.Module) -> torch.dtype:
    """Return the dtype of the weight matrices, or of any parameter if FSDP has flattened them."""
    parameters = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    return next((parameter for parameter in parameters if parameter.ndim == 2), parameters[0]).dtype


def find_layers(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """Return the name and the `ModuleList` of the decoder layers: the list with most weights."""
    candidates = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
    ]
    if not candidates:
        raise EvaluationError(f"{type(model).__name__} has no ModuleList of layers to offload.")
    return max(candidates, key=lambda pair: sum(tensor.numel() for tensor in pair[1].parameters()))


def build_device_map(
    model: nn.Module, default_device: str, layer_devices: Iterable[str]
) -> dict[str, str]:
    """Map each layer to its entry in `layer_devices`, and everything else to `default_device`.

    Accelerate requires entries that do not overlap, so the layers' ancestors get none.
    """
    layers_name, layers = find_layers(model)
    device_map = {
        f"{layers_name}.{key}": device
        for key, device in zip(layers._modules, layer_devices, strict=False)
    }
    components = layers_name.split(".")
    for depth, component in enumerate(components):
        parent = model.get_submodule(".".join(components[:depth]))
        siblings = {*parent._modules, *parent._parameters, *parent._buffers} - {component}
        for sibling in sorted(siblings):
            device_map[".".join([*components[:depth], sibling])] = default_device
    return device_map


def shallow_copy_module(
    module: nn.Module, module_class: type[nn.Module] | None = None
) -> nn.Module:
    """Return a copy of `module`, as a `module_class` if given, that shares tensors and children.

    Its attributes, hooks and children can be replaced without affecting `module`.
    """
    module_copy = object.__new__(module_class or type(module))
    for name, value in vars(module).items():
        needs_copy = name == "_modules" or "hooks" in name
        vars(module_copy)[name] = copy.copy(value) if needs_copy else value
    # These callables are bound to `module`.
    if not _has_user_forward(module):
        for name in ("forward", "_original_forward"):
            vars(module_copy).pop(name, None)
    module_copy._compiled_call_impl = None
    return module_copy


def bypass_autocast(model: nn.Module, function: Any) -> Any:
    """Wrap `function`, which runs `model`, to skip Accelerate's `forward` that enables autocast."""
    if not _has_accelerate_forward(model):
        return function

    def call_without_autocast(*args: Any, **kwargs: Any) -> Any:
        accelerate_forward, model.forward = model.forward, vars(model)["_original_forward"]
        try:
            return function(*args, **kwargs)
        finally:
            model.forward = accelerate_forward

    return call_without_autocast


@contextmanager
def wrap_mixed_dtype_errors(model: nn.Module) -> Iterator[None]:
    """Turn a dtype mismatch in `model` into an error that names a parameter of each dtype."""
    try:
        yield
    except RuntimeError as error:
        names_by_dtype = {
            parameter.dtype: name
            for name, parameter in model.named_parameters()
            if parameter.is_floating_point()
        }
        if len(names_by_dtype) < 2 or "type" not in str(error):
            raise
        examples = ", ".join(f"{name} is {dtype}" for dtype, name in names_by_dtype.items())
        raise EvaluationError(
            f"This model mixes dtypes ({examples}), and runs only under autocast, which is off "
            "while scoring. Convert its weights to one dtype, or save it and pass the path."
        ) from error


def generate_without_cache(
    forward: Callable[[Tensor], Tensor], token_ids: Tensor, select_next_tokens: NextTokenCallback
) -> None:
    """Recompute the whole sequence for each new token, until `select_next_tokens` returns None."""
    while (next_token_ids := select_next_tokens(forward(token_ids)[:, -1])) is not None:
        token_ids = torch.cat([token_ids, next_token_ids[:, None]], 1)


def normalize_eos_token_ids(eos_token_id: int | list[int] | None) -> frozenset[int]:
    token_ids = eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
    return frozenset(token_id for token_id in token_ids if token_id is not None)


def has_user_hooks(model: nn.Module) -> bool:
    """Return whether a user's forward hook or replaced `forward` runs when `model` is called."""
    registry = nn.modules.module  # torch has no public way to list hooks
    hooks = [*registry._global_forward_hooks.values(), *registry._global_forward_pre_hooks.values()]
    for module in model.modules():
        hooks += get_user_hooks(module)
        if _has_user_forward(module):
            hooks.append(_get_unwrapped_forward(module))
    return any(map(_is_user_defined, hooks))


def get_user_hooks(module: nn.Module) -> list[Any]:
    """Return the user's forward hooks on `module` itself, without those on its children."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return list(filter(_is_user_defined, hooks))


def _is_user_defined(hook: object) -> bool:
    # The hooks of transformers and PEFT do not change any output.
    return str(getattr(hook, "__module__", "")).partition(".")[0] not in ("transformers", "peft")


def _has_user_forward(module: nn.Module) -> bool:
    forward = getattr(_get_unwrapped_forward(module), "__func__", None)
    # TRL's trainers set a `forward` that differs from the model's only when it computes their loss.
    is_trl_forward = getattr(getattr(forward, "__code__", None), "co_name", "") == "_fused_forward"
    is_replaced = "forward" in vars(module) and forward is not type(module).forward
    return is_replaced and not is_trl_forward and not _is_hub_kernel(module, forward)


def _is_hub_kernel(module: nn.Module, forward: object) -> bool:
    """Return whether `forward` is an equivalent kernel, which transformers installs on a GPU."""
    layer_name = getattr(vars(module).get("_kernel_repo"), "layer_name", None)
    qualified_name = getattr(forward, "__qualname__", "")
    return layer_name is not None and qualified_name == f"{layer_name}.forward"


def _get_unwrapped_forward(module: nn.Module) -> Any:
    return vars(module)["_original_forward"] if _has_accelerate_forward(module) else module.forward


def _has_accelerate_forward(module: nn.Module) -> bool:
    """Return whether `module.forward` is Accelerate's wrapper, and has not been replaced since."""
    if "_original_forward" not in vars(module):
        return False
    current, original = (
        inspect.unwrap(getattr(forward, "__func__", forward))
        for forward in (module.forward, vars(module)["_original_forward"])
    )
    return current is original
