"""A model's weight files: predict their paths, and merge those that were saved as shards.

Importing this module does not import torch.
"""

import shlex
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
lazy import torch
lazy from safetensors.torch import save_file
lazy from torch import Tensor
lazy from torch.distributed import checkpoint as dcp

from rfs_dist.config import EvalConfig
from rfs_dist.errors import EvaluationError, summarize_error
from rfs_dist.filesystem import replace_atomically

WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")

MERGED_WEIGHT_PATTERNS = (
    "*.safetensors",
    "pytorch_model.bin",
    "pytorch_model-*.bin",
    "adapter_model.bin",
)


def get_book_weights_filename(eval_config: EvalConfig) -> str:
    return f"qwen3-0.6B-{eval_config.which_model or 'base'}.pth"


def predict_weight_files(eval_config: EvalConfig) -> list[Path]:
    """Return the first model's local weight files. A wrong prediction only wastes a prefetch."""
    with suppress(OSError, ValueError):  # `find_checkpoint` reports the error
        if not eval_config.model:
            return [Path(eval_config.local_dir, get_book_weights_filename(eval_config))]
        name = eval_config.model[0]
        path = Path(name)
        if path.is_file():
            return [path]
        if not path.is_dir():
            config_path = try_to_load_from_cache(name, "config.json", revision=eval_config.revision)
            path = Path(config_path).parent if isinstance(config_path, str) else path
        for pattern in WEIGHT_PATTERNS:
            if weight_paths := sorted(path.glob(pattern)):
                return weight_paths
    return []


def validate_merged(directory: Path) -> None:
    """Raise an error that names the merge command if `directory` holds only sharded weights."""
    if any(next(directory.glob(pattern), None) for pattern in MERGED_WEIGHT_PATTERNS):
        return
    quoted_directory = shlex.quote(str(directory))
    if _find_shard_directory(directory):
        command = f"rfs-dist merge {quoted_directory}"
    elif (script := directory / "zero_to_fp32.py").is_file():
        arguments = f"{quoted_directory} {quoted_directory} --safe_serialization"
        command = f"python {shlex.quote(str(script))} {arguments}"
    else:
        return
    raise EvaluationError(f"{directory} is a sharded checkpoint. Merge it first: `{command}`.")


def merge_checkpoint(directory: Path) -> str:
    """Write the model in `directory` to one file, and return a message on how to score it."""
    if (shard_directory := _find_shard_directory(directory)) is None:
        raise EvaluationError(f"{directory} holds no torch.distributed checkpoint (no .metadata).")
    try:
        tensors = _load_model_tensors(shard_directory)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # torch's CheckpointException does not derive from Exception
        raise EvaluationError(
            f"Cannot read {shard_directory}: {summarize_error(error)}."
        ) from error
    is_book_model = any(name.endswith("tok_emb.weight") for name in tensors)
    path = Path(f"{directory.resolve()}.pth") if is_book_model else directory / "model.safetensors"
    if path.exists():
        raise EvaluationError(f"{path} exists already. Score that file, or move it.")
    with replace_atomically(path) as temporary_path:
        (torch.save if is_book_model else save_file)(tensors, temporary_path)
    if is_book_model:
        return f"Wrote {path}. Score it with --model and --which_model."
    has_config = (directory / "config.json").is_file()
    hint = "" if has_config else " Copy the model's config.json beside it."
    return f"Wrote {path}.{hint} Score it with --model {shlex.quote(str(directory))}."


def _find_shard_directory(directory: Path) -> Path | None:
    # Accelerate and the Trainer write to the subdirectory.
    candidates = (directory / "pytorch_model_fsdp_0", directory)
    return next((path for path in candidates if (path / ".metadata").is_file()), None)


def _load_model_tensors(shard_directory: Path) -> dict[str, Tensor]:
    """Load the model's state dict, but not the optimizer's or any other saved state."""
    untyped_dcp: Any = dcp
    metadata = untyped_dcp.FileSystemReader(shard_directory).read_metadata()
    entries = metadata.state_dict_metadata
    # The path of each nested state dict -> its tensor names -> their keys in the checkpoint
    state_dicts: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for key, entry in entries.items():
        *parents, name = (metadata.planner_data or {}).get(key, [key])
        if hasattr(entry, "size") and "." in str(name):
            state_dicts[tuple(parents)][name] = key
    # There may be several, such as the weights and their moving average.
    candidates = [keys for path, keys in state_dicts.items() if path[-1:] == ("model",)]
    candidates = candidates or list(state_dicts.values())
    if len(candidates) != 1:
        raise ValueError(f"it holds {len(candidates)} models")
    [keys_by_name] = candidates
    tensors = {
        key: torch.empty(entries[key].size, dtype=entries[key].properties.dtype)
        for key in keys_by_name.values()
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that there is no process group
        untyped_dcp.load(tensors, checkpoint_id=shard_directory, no_dist=True)
    return {name: tensors[key] for name, key in keys_by_name.items()}
