"""Present a live FSDP or FSDP2 model as a plain one whose layers are gathered one at a time.

The plain model is a shallow copy, so FSDP's hooks never run and its state does not change.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rfs_dist.engine.offloading import (
    CollectiveLayerOffloader,
    TensorAssignments,
    TensorLocation,
    assign_tensors,
)
from rfs_dist.errors import EvaluationError
from rfs_dist.models.modules import shallow_copy_module
from rfs_dist.models.placement import collect_tensor_locations

# The attributes under which FSDP, activation checkpointing and torch.compile keep their module.
FSDP_CHILD_NAME = "_fsdp_wrapped_module"
WRAPPED_CHILD_NAMES = (FSDP_CHILD_NAME, "_checkpoint_wrapped_module", "_orig_mod")


def is_sharded(model: nn.Module) -> bool:
    return any(_is_fsdp1(module) or _is_fsdp2(type(module)) for module in model.modules())


def reshard_parameters(model: Any) -> None:
    """Free the gathered weights that FSDP2 keeps after a forward, possibly in another dtype.

    `state_dict` does the same, so training is not affected.
    """
    for module in model.modules():
        if _is_fsdp2(type(module)):
            module.reshard()


def get_sharded_compute_device(model: nn.Module) -> torch.device:
    """Return the device that `model` computes on. With CPU offload, its shards are elsewhere."""
    for module in filter(_is_fsdp1, model.modules()):
        return torch.device(vars(module)["compute_device"])
    meshes = (getattr(parameter, "device_mesh", None) for parameter in model.parameters())
    mesh = next(filter(None, meshes), None)
    if mesh and mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return next(model.parameters()).device


class _SourceModule(NamedTuple):
    module: nn.Module
    fsdp_unit: nn.Module | None  # the FSDP1 wrapper that holds the weights of `module`


class UnshardedView:
    """A plain `model` whose parameters are NaN placeholders until they are gathered."""

    def __init__(self, sharded_model: nn.Module) -> None:
        self.sharded_model = sharded_model
        self._device = get_sharded_compute_device(sharded_model)
        self._sources: dict[int, _SourceModule] = {}  # by the id of each copy's `_parameters`
        self._flattened_parameters: dict[nn.Module, dict[str, Tensor]] = defaultdict(dict)
        for fsdp_unit in filter(_is_fsdp1, sharded_model.modules()):
            for module, name, meta_tensor in _list_flattened_parameters(fsdp_unit):
                self._flattened_parameters[module][name] = meta_tensor
        self.model = self._copy_without_wrappers(sharded_model, None)

    def create_offloader(self, max_tokens: int) -> CollectiveLayerOffloader:
        """Gather the weights outside the layers, and return an offloader that gathers the rest.

        This is a collective. `max_tokens` limits the tokens that wait for a layer together.
        """
        locations = collect_tensor_locations(self.model)
        if _is_fsdp1(self.sharded_model):  # FSDP1 makes the first wrapper that is used its root
            with _summon_full_parameters(self.sharded_model):
                pass
        assign_tensors(self._gather_tensors(locations.resident_locations))

        def gather_layer(layer_index: int) -> TensorAssignments:
            return self._gather_tensors(locations.layer_locations[layer_index])

        return CollectiveLayerOffloader(locations.layers, gather_layer, self._device, max_tokens)

    def _copy_without_wrappers(self, module: nn.Module, fsdp_unit: nn.Module | None) -> nn.Module:
        for name in WRAPPED_CHILD_NAMES:
            if (child := module._modules.get(name)) is not None:
                child_unit = module if _is_fsdp1(module) else fsdp_unit
                return self._copy_without_wrappers(child, child_unit)
        original_class = next(base for base in type(module).__mro__ if not _is_fsdp2(base))
        module_copy = shallow_copy_module(module, original_class)
        if "forward" in vars(module_copy):
            raise EvaluationError(
                f"A {original_class.__name__} in this sharded model has a replaced forward, which "
                "cannot be run on gathered weights. Save the model, and pass its path."
            )
        _remove_fsdp_hooks(module_copy)
        module_copy._buffers = dict(module._buffers)
        module_copy._parameters = {}
        for name, tensor in (module._parameters | self._flattened_parameters[module]).items():
            vars(module_copy).pop(name, None)
            if name != "_flat_param":
                placeholder = None if tensor is None else self._create_placeholder(tensor)
                module_copy._parameters[name] = placeholder
        self._sources[id(module_copy._parameters)] = _SourceModule(module, fsdp_unit)
        for name, child in module._modules.items():
            if child is not None:
                module_copy._modules[name] = self._copy_without_wrappers(child, fsdp_unit)
        return module_copy

    def _create_placeholder(self, tensor: Tensor) -> nn.Parameter:
        """Return a NaN parameter with the shape of `tensor` and the storage of one element."""
        if not tensor.is_floating_point():
            raise EvaluationError("A quantised model cannot be scored while it is sharded.")
        nan = torch.full((), torch.nan, dtype=tensor.dtype, device=self._device)
        return nn.Parameter(nan.expand(tensor.shape), requires_grad=False)

    def _gather_tensors(self, locations: list[TensorLocation]) -> TensorAssignments:
        slots_by_unit = defaultdict(list)
        for location in locations:
            if source := self._sources.get(id(location.tensor_dict)):  # buffers are not sharded
                slots_by_unit[source.fsdp_unit].append((location, source.module))
        gathered: TensorAssignments = []
        for fsdp_unit, unit_slots in slots_by_unit.items():
            with _summon_full_parameters(fsdp_unit):
                shards = [
                    (location, getattr(module, location.name)) for location, module in unit_slots
                ]
                unique_shards = dict.fromkeys(shard for _, shard in shards)
                full_tensors = {shard: self._gather_parameter(shard) for shard in unique_shards}
                gathered += [(location, full_tensors[shard]) for location, shard in shards]
        return gathered

    def _gather_parameter(self, shard: Any) -> nn.Parameter:
        tensor = shard.detach().to(self._device)
        # FSDP2's shard is a DTensor. FSDP1's is already gathered, into a temporary buffer.
        full_tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()
        return nn.Parameter(full_tensor, requires_grad=False)


def _is_fsdp1(module: nn.Module) -> bool:
    return FSDP_CHILD_NAME in module._modules


def _is_fsdp2(module_class: type) -> bool:
    # Compared by name: importing FSDP takes a second, and some builds of torch lack it.
    return any(base.__name__ == "FSDPModule" for base in module_class.__mro__)


def _remove_fsdp_hooks(module: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if str(getattr(hook, "func", hook).__module__).startswith("torch.distributed"):
                del hooks[key]


def _summon_full_parameters(fsdp_unit: Any) -> AbstractContextManager[Any]:
    if fsdp_unit is None:
        return nullcontext()
    context: AbstractContextManager[Any] = fsdp_unit.summon_full_params(
        fsdp_unit, recurse=False, writeback=False
    )
    return context


def _list_flattened_parameters(fsdp_unit: Any) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yield the module, name and meta tensor of each parameter that `fsdp_unit` has flattened."""
    # This reads private attributes, because the public API for the shapes is a collective.
    if (flat_parameter := fsdp_unit._flat_param) is None:
        return
    infos_and_shapes = zip(flat_parameter._param_infos, flat_parameter._shapes, strict=True)
    meta_tensors = {
        (module, name): torch.empty(shape, dtype=flat_parameter.dtype, device="meta")
        for (name, module, _), shape in infos_and_shapes
    }
    for tied in flat_parameter._shared_param_infos:
        primary = meta_tensors[tied.prim_module, tied.prim_param_name]
        meta_tensors[tied.module, tied.param_name] = primary
    for (module, name), meta_tensor in meta_tensors.items():
        yield module, name, meta_tensor
