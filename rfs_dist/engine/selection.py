"""Select the fastest operators and runner that support a device, a dtype and a model."""

import os
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Literal, NamedTuple

import torch

from rfs_dist.engine.model import LoadedModel, UnsupportedModelError
from rfs_dist.engine.ops import Operators
from rfs_dist.engine.ops.cpu import CpuOperators, OneDnnOperators, UpcastOperators
from rfs_dist.engine.ops.cuda import CudaOperators
from rfs_dist.engine.runners import ModelRunner
from rfs_dist.engine.runners.attention_override import AttentionOverrideRunner
from rfs_dist.engine.runners.native_decoder import NativeDecoderRunner
from rfs_dist.engine.runners.padded_batch import CacheReuseRunner, PaddedBatchRunner
from rfs_dist.engine.validation import RunnerValidator, check_decoding
from rfs_dist.errors import EvaluationError, summarize_error

RunnerName = Literal["tuned", "shared", "cached", "plain"]  # saved as `execution.path`
RunnerFactory = Callable[[Operators], ModelRunner]
# Calls a function on every rank, and returns the first result that is not None.
FindFirstFailure = Callable[[Callable[[], str | None]], str | None]


class OperatorSelection(NamedTuple):
    torch: Operators
    triton: Operators | str | None  # a string describes an import error; None if not requested

    @property
    def preferred(self) -> Operators:
        return self.triton if isinstance(self.triton, Operators) else self.torch


def select_operators(device: torch.device, dtype: torch.dtype, kernels: str) -> OperatorSelection:
    """Return the torch operators, and Triton's if `kernels` is "triton", or "auto" on a new GPU."""
    if kernels == "triton":
        _validate_triton_support(device)
    uses_triton = kernels == "triton" or (kernels == "auto" and _is_triton_faster(device, dtype))
    return OperatorSelection(
        select_torch_operators(device, dtype),
        _load_triton_operators(device, dtype) if uses_triton else None,
    )


def select_torch_operators(device: torch.device, dtype: torch.dtype) -> Operators:
    if device.type == "cpu":
        if (onednn := OneDnnOperators(device, dtype)).is_supported():
            return onednn
        can_upcast = OneDnnOperators(device, torch.float32).is_supported()
        return (UpcastOperators if can_upcast else CpuOperators)(device, dtype)
    return (CudaOperators if device.type == "cuda" else Operators)(device, dtype)


def _is_triton_faster(device: torch.device, dtype: torch.dtype) -> bool:
    """The attention kernels need tensor cores, which they use in half precision from Ampere on."""
    if device.type != "cuda" or dtype == torch.float32 or find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _validate_triton_support(device: torch.device) -> None:
    if find_spec("triton") is None:
        raise EvaluationError("--kernels triton needs Triton: `pip install triton`, on Linux.")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise EvaluationError(
            "--kernels triton needs a GPU. To debug it on a CPU, set TRITON_INTERPRET=1."
        )


def _load_triton_operators(device: torch.device, dtype: torch.dtype) -> Operators | str:
    try:
        from rfs_dist.engine.ops.triton_operators import TritonCudaOperators, TritonOperators
    except Exception as error:  # for example, a Triton build for another version of torch
        return f"importing them raised {type(error).__name__}: {summarize_error(error)}"
    return (TritonCudaOperators if device.type == "cuda" else TritonOperators)(device, dtype)


class RunnerSelection(NamedTuple):
    name: RunnerName
    runner: ModelRunner
    fallback_reasons: dict[RunnerName, str]  # why each faster runner was rejected
    triton_failure: str | None


def select_runner(
    model: LoadedModel,
    operators: OperatorSelection,
    may_generate: bool,
    find_first_failure: FindFirstFailure,
) -> RunnerSelection:
    """Return the first runner that passes validation on all ranks, with Triton kernels if possible.

    All ranks must select the same runner, or scores would depend on the assignment of batches.
    With `may_generate`, decoding is validated too.
    """
    validator = RunnerValidator(model, operators.torch.tile_size)

    def validate(build_runner: RunnerFactory, ops: Operators | str) -> str | None:
        if isinstance(ops, str):  # the reason why these operators are unavailable
            return ops
        runner = build_runner(ops)
        failure = validator.check_runner(runner)
        if not failure and may_generate and runner.uses_prefix_tree:
            return check_decoding(runner)
        return failure

    any_rank_requests_triton = find_first_failure(lambda: "triton" if operators.triton else None)
    reasons: dict[RunnerName, str] = {}
    for name, build_runner in _list_factories(model).items():
        if reason := find_first_failure(partial(_check_support, build_runner, operators.torch)):
            reasons[name] = reason
            continue
        runner, triton_failure = build_runner(operators.torch), None
        if any_rank_requests_triton and runner.uses_prefix_tree:
            triton_ops = operators.triton or "some ranks cannot run them"
            if not (
                triton_failure := find_first_failure(partial(validate, build_runner, triton_ops))
            ):
                return RunnerSelection(name, build_runner(operators.preferred), reasons, None)
        if not (reason := find_first_failure(partial(validate, build_runner, operators.torch))):
            return RunnerSelection(name, runner, reasons, triton_failure)
        reasons[name] = f"the {name} path failed validation: {reason}"
    return RunnerSelection("plain", PaddedBatchRunner(model, operators.torch), reasons, None)


def _list_factories(model: LoadedModel) -> dict[RunnerName, RunnerFactory]:
    """Return a factory for each fast runner that `model` may support, fastest first."""
    get_weights = cache(model.get_decoder_weights)
    factories: dict[RunnerName, RunnerFactory] = {
        "tuned": lambda ops: NativeDecoderRunner(get_weights(), ops, model)
    }
    if model.build_override_model:
        get_override_model = cache(model.build_override_model)
        factories["shared"] = lambda ops: AttentionOverrideRunner(model, get_override_model(), ops)
    if model.build_cached_forward:
        get_cached_forward = cache(model.build_cached_forward)
        factories["cached"] = lambda ops: CacheReuseRunner(model, ops, get_cached_forward())
    return factories


def _check_support(build_runner: RunnerFactory, ops: Operators) -> str | None:
    """Return the reason why `build_runner` rejects the model, or None."""
    try:
        build_runner(ops)
    except UnsupportedModelError as error:
        return str(error)
    return None
