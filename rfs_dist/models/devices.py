"""Select the device and the dtype of a rank."""

import platform
import re
import warnings
from contextlib import suppress

import torch

from rfs_dist.config import EvalConfig
from rfs_dist.distributed.environment import get_local_rank, get_local_world_size
from rfs_dist.engine.model import LoadedModel
from rfs_dist.engine.validation import measure_rounding_error
from rfs_dist.errors import EvaluationError, UsageError, summarize_error
from rfs_dist.fingerprint import compute_fingerprint
from rfs_dist.hub import get_cache_path, write_cache_entry
from rfs_dist.models.checkpoint import Checkpoint
from rfs_dist.models.live import get_input_device
from rfs_dist.models.modules import get_model_dtype

CUDA_12_INSTALL_COMMAND = (
    "pip install torch==2.14.1 --index-url https://download.pytorch.org/whl/cu126"
)

# Nats a token. In bfloat16, SmolLM2 and GPT-2 have 0.01 to 0.03, and Pythia-160M has 0.15.
MAX_ROUNDING_ERROR = 0.08
PROBE_TEXT = """The following are multiple choice questions (with answers) about science.

Which gas do plants take from the air to make sugar in sunlight?
A. Oxygen
B. Carbon dioxide
C. Nitrogen
D. Helium
Answer: B. Carbon dioxide

A train travels 120 km in 2 hours. What is its average speed?
A. 40 km/h
B. 60 km/h
C. 90 km/h
D. 240 km/h
Answer: B. 60 km/h"""


def choose_device(name: str) -> torch.device:
    """Resolve --device `name`. A GPU without an index gets one in `init_distributed`."""
    if name.partition(":")[0] in ("auto", "cuda"):
        _validate_cuda_driver()
    if name == "auto":
        has_mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UsageError(
            f"Unknown --device {name!r}. Use auto, cpu, cuda, cuda:N or mps."
        ) from error
    if device.type == "cpu":
        return torch.device("cpu")

    backend = getattr(torch, device.type, None)
    is_available = backend and hasattr(backend, "device_count") and backend.is_available()
    device_count = backend.device_count() if backend and is_available else 0
    if (device.index or 0) >= device_count:
        raise EvaluationError(
            f"--device {name} is not available: torch {torch.__version__} sees {device_count} "
            f"{device.type} devices. --device auto selects the best available one."
        )
    if device.type == "cuda":
        _validate_gpu_architecture(device.index or get_local_rank() % device_count)
    return device


def _validate_gpu_architecture(index: int) -> None:
    """Raise if torch has no code for the GPU `index`, on which every kernel would then fail."""
    (major, minor), architectures = (
        torch.cuda.get_device_capability(index),
        torch.cuda.get_arch_list(),
    )
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))  # none with ROCm
    # A binary runs on later GPUs of its major version, and PTX on all later GPUs.
    if targets and not any(
        (int(target_major), int(target_minor)) <= (major, minor)
        and (kind == "compute" or int(target_major) == major)
        for kind, target_major, target_minor in targets
    ):
        is_too_old = major < 8
        advice = (
            f"`{CUDA_12_INSTALL_COMMAND}`" if is_too_old else "PyPI's, with driver 580 or later"
        )
        raise EvaluationError(
            f"torch {torch.__version__} has no kernels for this GPU's sm_{major}{minor}, only for "
            f"{', '.join(architectures)}. Install a build that has: {advice}."
        )


def _validate_cuda_driver() -> None:
    """Raise if torch counts GPUs but cannot use them, since it would silently use the CPU."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        if torch.cuda.is_available() or not (gpu_count := torch.cuda.device_count()):
            return
    reason = ""
    if caught_warnings:
        reason = f" ({summarize_error(Warning(caught_warnings[0].message))[:120]})"
    raise EvaluationError(
        f"This machine has {gpu_count} GPU{'s' if gpu_count > 1 else ''}, which torch "
        f"{torch.__version__} cannot use{reason}. Update the driver, or install a matching torch: "
        f"below NVIDIA's driver 580, `{CUDA_12_INSTALL_COMMAND}`. To use the CPU instead, add "
        "--device cpu."
    )


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        thread_count = torch.get_num_threads()
        return f"{platform.machine()} CPU, {thread_count} thread{'s' * (thread_count > 1)}"
    return device.type


def get_gpu_uuid(device: torch.device) -> str | None:
    """Identify the GPU of `device`. Its index cannot: under Slurm, every rank's may be 0."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def find_ranks_sharing_gpu(gpu_uuids: list[str | None]) -> list[int]:
    """Return the ranks on the first GPU that occurs more than once in `gpu_uuids`."""
    shared_uuid = next((uuid for uuid in gpu_uuids if uuid and gpu_uuids.count(uuid) > 1), None)
    return [rank for rank, uuid in enumerate(gpu_uuids) if shared_uuid and uuid == shared_uuid]


def get_unassigned_gpus(device: torch.device) -> list[torch.device]:
    """Divide the GPUs that have no rank round-robin, and return those for the rank on `device`."""
    gpu_count = torch.cuda.device_count() if device.type == "cuda" else 0
    stride = get_local_world_size()
    indices = range((device.index or 0) + stride, gpu_count, stride)
    return [torch.device("cuda", index) for index in indices]


def get_live_device_and_dtype(
    model: torch.nn.Module, eval_config: EvalConfig
) -> tuple[torch.device, str]:
    """Return the device and dtype name of `model`, or raise if `eval_config` requests others."""
    device, dtype = get_input_device(model), format_dtype(get_model_dtype(model))
    if eval_config.device != "auto" and choose_device(eval_config.device).type != device.type:
        raise UsageError(f"A live model is scored where it is, on {device}. Drop device=.")
    if eval_config.dtype not in ("auto", dtype):
        raise UsageError(f"A live model is scored as it is, in {dtype}. Drop dtype=.")
    return device, dtype


def choose_dtype(name: str, stored_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Resolve --dtype `name`. "auto" is `stored_dtype` if `device` supports it, else float32."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    return stored_dtype if _has_hardware_support(stored_dtype, device) else torch.float32


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _has_hardware_support(dtype: torch.dtype, device: torch.device) -> bool:
    if dtype == torch.float16:
        return device.type != "cpu"
    if dtype != torch.bfloat16:
        return False
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    return device.type != "cpu" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def probe_rounding_error(checkpoint: Checkpoint, model: LoadedModel, device: torch.device) -> float:
    """Return the mean error on `PROBE_TEXT`, or 0 for a model that cannot run in float32."""
    tokenizer = checkpoint.tokenizer
    token_ids = [*tokenizer.prefix_token_ids, *tokenizer.encode([PROBE_TEXT])[0]]
    # A tokenizer that does not match the model is reported later, with its cause.
    token_ids = [token % model.vocab_size for token in token_ids[: checkpoint.context_length]]
    return measure_rounding_error(model, torch.tensor([token_ids], device=device)) or 0.0


def read_cached_rounding_error(key: object) -> float | None:
    """Return the error saved under `key`, so that repeating a finished run loads no model."""
    with suppress(OSError, ValueError):
        return float(get_cache_path(f"rounding-{compute_fingerprint(key)}").read_text())
    return None


def write_cached_rounding_error(key: object, error: float) -> None:
    with suppress(OSError):  # a read-only cache only costs the next run the probe
        write_cache_entry(get_cache_path(f"rounding-{compute_fingerprint(key)}"), repr(error))
