"""Budget device memory, and load a model as resident, offloaded or split across devices."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, nn
lazy from accelerate import dispatch_model

from rfs_dist.distributed.environment import read_cgroup_free_memory
from rfs_dist.engine.memory import is_out_of_memory
from rfs_dist.engine.model import LoadedModel, disable_fast_runners
from rfs_dist.engine.offloading import (
    LayerOffloader,
    TensorAssignments,
    TensorLocation,
    assign_tensors,
)
from rfs_dist.errors import EvaluationError
from rfs_dist.models.checkpoint import Checkpoint, HostModel
from rfs_dist.models.modules import build_device_map, find_layers

# The fraction of free memory for the KV cache. Host memory is shared with other programs.
CUDA_KV_CACHE_FRACTION = 0.9
HOST_KV_CACHE_FRACTION = 0.5
# The memory reserved for one batch's activations and logits.
CUDA_WORKSPACE_BYTES = 2_000_000_000
HOST_WORKSPACE_BYTES = 300_000_000
# What a batch holds for each token while it waits for an offloaded layer.
HIDDEN_STATES_PER_TOKEN = 3
MASK_BYTES_PER_TOKEN = 4096


class PlacedModel(NamedTuple):
    model: LoadedModel
    weight_bytes: int  # on the rank's device


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that are available to one rank, measured before any rank has loaded its model."""

    device_bytes: dict[torch.device, int]  # the rank's device, then any GPUs that have no rank
    host_bytes: int
    max_memory: int | None = None  # for each device

    @property
    def device(self) -> torch.device:
        return next(iter(self.device_bytes))

    def get_usable_bytes(self) -> dict[torch.device, int]:
        """Return each device's free bytes, capped at `max_memory`."""
        return {
            device: min(free_bytes, self.max_memory or free_bytes)
            for device, free_bytes in self.device_bytes.items()
        }

    def get_remaining_bytes(self, weight_bytes: int, device_count: int = 1) -> int:
        """Return what the first `device_count` devices have left after weights and workspaces.

        The result is negative if `weight_bytes` does not fit.
        """
        workspace_bytes = _estimate_workspace_bytes(weight_bytes, self.device)
        capacities = list(self.get_usable_bytes().values())[:device_count]
        return sum(capacity - workspace_bytes for capacity in capacities) - weight_bytes


class ModelTensorLocations(NamedTuple):
    """The locations of a model's parameters and buffers, grouped by decoder layer."""

    layers: nn.ModuleList
    layer_locations: list[list[TensorLocation]]
    resident_locations: list[TensorLocation]  # outside the layers, such as the embedding


def collect_tensor_locations(model: nn.Module) -> ModelTensorLocations:
    layers_name, layers = find_layers(model)
    resident_modules = dict.fromkeys(
        module
        for name, module in model.named_modules(remove_duplicate=False)
        if not name.startswith(f"{layers_name}.")
    )
    layer_locations = [
        _list_locations(module for module in layer.modules() if module not in resident_modules)
        for layer in layers
    ]
    return ModelTensorLocations(layers, layer_locations, _list_locations(resident_modules))


def get_free_host_bytes() -> int:
    return int(min([psutil.virtual_memory().available, *read_cgroup_free_memory()]))


def get_free_device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return min(get_free_host_bytes(), torch.mps.recommended_max_memory())
    return get_free_host_bytes()


def get_kv_cache_budget(
    weight_bytes: int, device: torch.device, ranks_per_device: int, max_memory: int | None
) -> int:
    """Return the KV cache bytes for one rank on `device`. `max_memory` includes `weight_bytes`."""
    fraction = CUDA_KV_CACHE_FRACTION if device.type == "cuda" else HOST_KV_CACHE_FRACTION
    available_bytes = int(get_free_device_bytes(device) * fraction) // ranks_per_device
    if max_memory:
        available_bytes = min(available_bytes, max_memory - weight_bytes)
    return available_bytes - _get_max_workspace_bytes(device)


def compute_max_group_tokens(free_bytes: int, model: nn.Module) -> int:
    """Return how many tokens of `model` can wait for an offloaded layer within `free_bytes`."""
    embedding = next(module for module in model.modules() if isinstance(module, nn.Embedding))
    hidden_state_bytes = embedding.weight[0].nbytes
    return free_bytes // (HIDDEN_STATES_PER_TOKEN * hidden_state_bytes + MASK_BYTES_PER_TOKEN)


def try_load_resident(
    checkpoint: Checkpoint, dtype: torch.dtype, budget: MemoryBudget
) -> PlacedModel | None:
    """Load all weights onto `budget.device`, or return None if they do not fit."""
    # Linux overcommits memory and then kills the process, so an allocation may not raise.
    if budget.get_remaining_bytes(_estimate_weight_bytes(checkpoint, dtype)) < 0:
        return None
    try:
        model = checkpoint.load(budget.device, dtype)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return None
        raise
    return PlacedModel(model, sum(parameter.nbytes for parameter in model.module.parameters()))


def load_dispatched_or_offloaded(
    checkpoint: Checkpoint, dtype: torch.dtype, budget: MemoryBudget
) -> PlacedModel:
    """Split the model across the devices of `budget` if it fits them, or else offload it."""
    weight_bytes, device = _estimate_weight_bytes(checkpoint, dtype), budget.device
    error_prefix = (
        f"The weights of {checkpoint.name} ({_format_bytes(weight_bytes)} in {dtype}) do not fit "
        f"in the {'--max_memory' if budget.max_memory else 'free memory'} of {device}"
    )
    host_model = checkpoint.load_on_host(dtype, _fits_in_host_memory(budget, weight_bytes))
    if host_model is None:
        raise EvaluationError(
            f"{error_prefix}, and quantised layers cannot be offloaded. Score the original, or use "
            "fewer ranks on the device."
        )
    device_count = len(budget.device_bytes)
    if device_count > 1 and budget.get_remaining_bytes(weight_bytes, device_count) >= 0:
        model = dispatch_across_devices(host_model, budget.get_usable_bytes())
        return PlacedModel(model, weight_bytes // device_count)
    min_weight_bytes = _count_offloading_bytes(host_model)
    if (remaining_bytes := budget.get_remaining_bytes(min_weight_bytes)) < 0:
        required_bytes = min_weight_bytes + _estimate_workspace_bytes(min_weight_bytes, device)
        raise EvaluationError(
            f"{error_prefix}, even when offloaded: its embedding, its LM head and two layers need "
            f"{_format_bytes(required_bytes)} with the workspace. Use fewer ranks on the device, "
            "or a smaller --dtype."
        )
    return PlacedModel(offload_layers(host_model, device, remaining_bytes), min_weight_bytes)


def offload_layers(host_model: HostModel, device: torch.device, free_bytes: int) -> LoadedModel:
    """Copy each layer to `device` only while it runs. `free_bytes` holds the waiting batches."""
    locations = collect_tensor_locations(host_model.module)
    layer_tensors = list(map(_read_tensors, locations.layer_locations))
    _move_to_device(host_model, locations.resident_locations, device)

    def fetch_layer(layer_index: int) -> TensorAssignments:
        return _copy_tensors(host_model, layer_tensors[layer_index], device)

    max_tokens = compute_max_group_tokens(free_bytes, host_model.module)
    layer_offloader = LayerOffloader(locations.layers, fetch_layer, device, max_tokens)
    return replace(host_model.build_loaded_model(), offloader=layer_offloader)


def dispatch_across_devices(
    host_model: HostModel, free_bytes: dict[torch.device, int]
) -> LoadedModel:
    """Assign layers to devices in proportion to `free_bytes`. The first holds all other weights."""
    locations, main_device = collect_tensor_locations(host_model.module), next(iter(free_bytes))
    resident_bytes = _count_bytes(host_model, locations.resident_locations)
    capacities = free_bytes | {main_device: max(0, free_bytes[main_device] - resident_bytes)}
    boundaries = {
        device: len(locations.layers) * cumulative_bytes / sum(capacities.values())
        for device, cumulative_bytes in zip(
            capacities, accumulate(capacities.values()), strict=True
        )
    }
    _move_to_device(host_model, locations.resident_locations, main_device)
    layer_devices = []
    for layer_index, layer_locations in enumerate(locations.layer_locations):
        device = next(device for device, end in boundaries.items() if layer_index + 0.5 <= end)
        _move_to_device(host_model, layer_locations, device)
        layer_devices.append(str(device))
    device_map = build_device_map(host_model.module, str(main_device), layer_devices)
    dispatch_model(host_model.module, device_map, main_device=str(main_device))
    reason = f"it is split across {len(capacities)} devices"
    return disable_fast_runners(host_model.build_loaded_model(), reason)


def _list_locations(modules: Iterable[nn.Module]) -> list[TensorLocation]:
    return [
        TensorLocation(tensors, name)
        for module in modules
        for tensors in (module._parameters, module._buffers)
        for name, tensor in tensors.items()
        if tensor is not None
    ]


def _read_tensors(locations: list[TensorLocation]) -> TensorAssignments:
    return [(location, location.tensor_dict[location.name]) for location in locations]


def _move_to_device(
    host_model: HostModel, locations: list[TensorLocation], device: torch.device
) -> None:
    assign_tensors(_copy_tensors(host_model, _read_tensors(locations), device))


def _copy_tensors(
    host_model: HostModel, tensors: TensorAssignments, device: torch.device
) -> TensorAssignments:
    """Copy `tensors` to `device`, even to a CPU, where a mapping would change with its file."""

    def copy_tensor(tensor: Tensor) -> Tensor:
        copied = tensor.detach() if device.type == "cpu" else tensor.detach().to(device)
        copied = copied.to(host_model.get_compute_dtype(tensor), copy=device.type == "cpu")
        is_parameter = isinstance(tensor, nn.Parameter)
        return nn.Parameter(copied, requires_grad=False) if is_parameter else copied

    host_model.validate_files_unchanged()  # reading a mapping of a truncated file raises SIGBUS
    copies = {tensor: copy_tensor(tensor) for tensor in {tensor for _, tensor in tensors}}
    host_model.validate_files_unchanged()
    return [(location, copies[tensor]) for location, tensor in tensors]


def _count_bytes(host_model: HostModel, locations: list[TensorLocation]) -> int:
    tensors = {tensor for _, tensor in _read_tensors(locations)}  # tied weights count once
    return sum(tensor.numel() * host_model.get_compute_dtype(tensor).itemsize for tensor in tensors)


def _count_offloading_bytes(host_model: HostModel) -> int:
    """Return the bytes of the resident parameters, the running layer and the prefetched layer."""
    locations = collect_tensor_locations(host_model.module)
    parameter_slots = [
        location
        for location, tensor in _read_tensors(locations.resident_locations)
        if isinstance(tensor, nn.Parameter)
    ]
    max_layer_bytes = max(_count_bytes(host_model, layer) for layer in locations.layer_locations)
    return _count_bytes(host_model, parameter_slots) + 2 * max_layer_bytes


def _estimate_weight_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    if checkpoint.quantization:
        return checkpoint.stored_bytes
    return checkpoint.stored_bytes * dtype.itemsize // checkpoint.dtype.itemsize


def _fits_in_host_memory(budget: MemoryBudget, weight_bytes: int) -> bool:
    # Loading needs up to twice `weight_bytes`. Other device types compute in host memory.
    return budget.device.type == "cuda" and 2 * weight_bytes <= budget.host_bytes


def _get_max_workspace_bytes(device: torch.device) -> int:
    return CUDA_WORKSPACE_BYTES if device.type == "cuda" else HOST_WORKSPACE_BYTES


def _estimate_workspace_bytes(weight_bytes: int, device: torch.device) -> int:
    return min(_get_max_workspace_bytes(device), weight_bytes // 2)


def _format_bytes(byte_count: int) -> str:
    """Round up to one decimal, so that the result is sufficient as --max_memory."""
    unit, unit_bytes = ("GB", 10**9) if byte_count > 10**9 else ("MB", 10**6)
    return f"{math.ceil(10 * byte_count / unit_bytes) / 10} {unit}"
