"""The loader for transformers' causal models and PEFT adapters. Importing it takes seconds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from rfs_dist.config import EvalConfig
from rfs_dist.engine.memory import is_out_of_memory
from rfs_dist.engine.model import LoadedModel
from rfs_dist.errors import EvaluationError, summarize_error
from rfs_dist.fingerprint import compute_files_fingerprint, compute_fingerprint
from rfs_dist.hub import is_hub_name
from rfs_dist.models.checkpoint import Checkpoint, FileSnapshot, HostModel, ModelLoader
from rfs_dist.models.modules import normalize_eos_token_ids
from rfs_dist.models.pretrained import files, loading
from rfs_dist.models.pretrained.files import ModelDirectory
from rfs_dist.models.pretrained.model import (
    adapt_model,
    get_context_length,
    get_dimensions,
    is_native_decoder_architecture,
)
from rfs_dist.models.pretrained.tokenizer import (
    adapt_tokenizer,
    load_tokenizer_directory,
    load_tokenizer_file,
)
from rfs_dist.tokenizer import Tokenizer

__all__ = ["TransformersLoader", "adapt_model", "load_named_tokenizer"]

# Saving a model rewrites these, and the Trainer saves on one rank only.
_VOLATILE_CONFIG_KEYS = ("architectures", "dtype", "transformers_version")


class TransformersLoader(ModelLoader):
    def find_checkpoint(self, name: str | None, eval_config: EvalConfig) -> Checkpoint:
        assert name is not None
        directories = _fetch_directories(name, eval_config, include_weights=True)
        *adapters, base = directories
        weight_paths = _require_weight_files(base)
        code_paths = sorted(base.path.glob("*.py")) if eval_config.trust_remote_code else []
        file_groups = [FileSnapshot([base.path / files.CONFIG_FILE, *code_paths, *weight_paths])]
        for adapter in adapters:
            config_path = adapter.path / files.ADAPTER_CONFIG_FILE
            file_groups.append(FileSnapshot([config_path, *_require_weight_files(adapter)]))
        tokenizer, config = (
            _select_tokenizer(directories, eval_config),
            _load_config(base, eval_config),
        )
        with _wrap_load_errors(base.name):
            stored_dtype = config.dtype or loading.read_stored_dtype(weight_paths[0])
            for directory in directories:
                loading.validate_single_weight_set(directory)
        return TransformersCheckpoint(
            name=directories[0].short_name,
            source=" on ".join(directory.source for directory in directories),
            tokenizer=tokenizer,
            context_length=get_context_length(config, tokenizer),
            dtype=stored_dtype,
            stored_bytes=file_groups[0].total_bytes,
            quantization=loading.describe_quantization(config),
            eos_token_ids=_read_eos_token_ids(directories, config),
            dimensions=get_dimensions(config) if is_native_decoder_architecture(config) else None,
            base=base,
            adapters=adapters,
            model_config=config,
            file_groups=file_groups,
            trust_remote_code=eval_config.trust_remote_code,
        )

    def find_tokenizer(self, name: str | None, eval_config: EvalConfig) -> tuple[Tokenizer, int]:
        assert name is not None
        directories = _fetch_directories(name, eval_config, include_weights=False)
        tokenizer = _select_tokenizer(directories, eval_config)
        return tokenizer, get_context_length(_load_config(directories[-1], eval_config), tokenizer)

    def get_live_config(self, model: Any, tokenizer: Tokenizer) -> tuple[object, int]:
        entries = vars(model.config).items()
        config = {key: value for key, value in entries if key not in _VOLATILE_CONFIG_KEYS}
        return config, get_context_length(model.config, tokenizer)

    def adapt_model(self, model: Any) -> LoadedModel:
        return adapt_model(model)


@dataclass(frozen=True, kw_only=True)
class TransformersCheckpoint(Checkpoint):
    base: ModelDirectory
    adapters: list[ModelDirectory]  # at most one
    model_config: Any
    file_groups: list[FileSnapshot]  # of `base`, then of each adapter
    trust_remote_code: bool

    def compute_fingerprint(self) -> str:
        digests = [compute_files_fingerprint(group.paths) for group in self.file_groups]
        return compute_fingerprint(digests) if self.adapters else digests[0]

    def load(self, device: torch.device, dtype: torch.dtype) -> LoadedModel:
        model = self._load_base_model(device, dtype)
        # Files in the hub cache never change, so they can stay memory-mapped.
        if device.type == "cpu" and self.base.is_local:
            loading.clone_weights(model)
        return adapt_model(self._finish_loading(model, device))

    def load_on_host(self, dtype: torch.dtype, fits_in_host_memory: bool) -> HostModel | None:
        if self.quantization:
            return None
        cpu = torch.device("cpu")
        compute_dtypes: dict[torch.Tensor, torch.dtype] = {}
        if fits_in_host_memory:
            model = self._load_base_model(cpu, dtype)
        else:
            with _wrap_load_errors(self.base.name):
                model, compute_dtypes = loading.load_memory_mapped_model(
                    self.base, self.model_config, dtype, self.trust_remote_code
                )
        model = self._finish_loading(model, cpu)
        return HostModel(model, TransformersLoader(), compute_dtypes, self.file_groups)

    def _load_base_model(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        device_map = None if device.type == "cpu" else {"": device}
        with _wrap_load_errors(self.base.name):
            return loading.load_model(
                self.base, self.model_config, dtype, self.trust_remote_code, device_map=device_map
            )

    def _finish_loading(self, model: nn.Module, device: torch.device) -> nn.Module:
        """Apply the adapter to `model`, and raise if any file changed since it was located."""
        for adapter in self.adapters:
            with _wrap_load_errors(adapter.name):
                model = loading.apply_adapter(model, adapter, device)
        for group in self.file_groups:
            group.validate_unchanged()
        return model


def _fetch_directories(
    name: str, eval_config: EvalConfig, include_weights: bool
) -> list[ModelDirectory]:
    """Return the directory of `name`, followed by its base model's if `name` is an adapter."""

    def fetch_model(model_name: str, revision: str | None) -> ModelDirectory:
        path = files.fetch_model_directory(model_name, revision, eval_config, include_weights)
        return ModelDirectory(model_name, path)

    directory = fetch_model(name, eval_config.revision)
    if not files.is_adapter(directory.path):
        if eval_config.base_model:
            raise EvaluationError(f"{name} is not an adapter. Drop --base_model.")
        return [directory]
    if find_spec("peft") is None:
        raise EvaluationError(f"{name} is a PEFT adapter. Run `pip install peft` to score it.")
    if eval_config.base_model:
        return [directory, fetch_model(eval_config.base_model, None)]
    if files.has_full_model(directory.path):
        raise EvaluationError(
            f"{name} holds both a full model and an adapter. Move one away, or name the "
            "adapter's base model with --base_model."
        )
    adapter_config = files.read_json(directory.path / files.ADAPTER_CONFIG_FILE)
    if not (base_name := adapter_config.get("base_model_name_or_path")):
        raise EvaluationError(f"The adapter {name} names no base model. Pass it as --base_model.")
    try:
        return [directory, fetch_model(base_name, adapter_config.get("revision"))]
    except EvaluationError as error:
        cause = str(error).rstrip(".") if is_hub_name(base_name) else "there is no such directory"
        raise EvaluationError(
            f"The adapter {name} was trained on {base_name}, which cannot be loaded ({cause}). "
            "Pass its current location as --base_model."
        ) from error


def _require_weight_files(directory: ModelDirectory) -> list[Path]:
    if weight_paths := files.find_weight_files(directory.path):
        return weight_paths
    raise EvaluationError(
        f"{directory.name} has no weights, or not all of them (model.safetensors)."
    )


def _load_config(directory: ModelDirectory, eval_config: EvalConfig) -> Any:
    with _wrap_load_errors(directory.name):
        return transformers.AutoConfig.from_pretrained(
            directory.path, trust_remote_code=eval_config.trust_remote_code
        )


def _read_eos_token_ids(directories: list[ModelDirectory], config: Any) -> frozenset[int]:
    """Return the ids that `generate` would stop at. No other generation setting is used."""
    for directory in directories:
        if (path := directory.path / "generation_config.json").is_file():
            return normalize_eos_token_ids(files.read_json(path).get("eos_token_id"))
    return normalize_eos_token_ids(getattr(config.get_text_config(), "eos_token_id", None))


def _select_tokenizer(directories: list[ModelDirectory], eval_config: EvalConfig) -> Tokenizer:
    paths = [directory.path for directory in directories]
    if eval_config.tokenizer:
        return load_named_tokenizer(eval_config.tokenizer, eval_config, model_directories=paths)
    for path in paths:
        # The Trainer saves the tokenizer once, in the parent directory of its checkpoints.
        parents = [path.resolve().parent] if path.resolve().match("checkpoint-*") else []
        for candidate in filter(files.has_tokenizer, [path, *parents]):
            return load_named_tokenizer(
                str(candidate), eval_config, paths[0] / "chat_template.jinja"
            )
    raise EvaluationError(f"{directories[0].name} has no tokenizer. Name one with --tokenizer.")


def load_named_tokenizer(
    name: str,
    eval_config: EvalConfig,
    template_path: Path | None = None,
    model_directories: Sequence[Path] = (),
) -> Tokenizer:
    """Load `name`: a tokenizer.json, a tekken.json, a directory or a hub name.

    The chat template at `template_path`, such as an adapter's, replaces the tokenizer's. A
    tokenizer.json without a tokenizer_config.json takes the one in `model_directories`.
    """
    trust_remote_code = eval_config.trust_remote_code
    with _wrap_load_errors(name):
        if Path(name).is_file():
            tokenizer = load_tokenizer_file(Path(name), model_directories, trust_remote_code)
        elif files.has_tokenizer(directory := files.fetch_tokenizer_directory(name, eval_config)):
            tokenizer = load_tokenizer_directory(directory, trust_remote_code)
        else:
            raise EvaluationError(f"{name} has no tokenizer.")
        if template_path and template_path.is_file() and template_path.parent != Path(name):
            tokenizer.chat_template = template_path.read_text(encoding="utf-8")
    return adapt_tokenizer(tokenizer, eval_config.bos)


@contextmanager
def _wrap_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers and the file formats raise many types
        if isinstance(error, EvaluationError) or is_out_of_memory(error):
            raise
        raise EvaluationError(f"Cannot load {name}: {summarize_error(error)}.") from error
