"""Locate and download the files of a transformers model, a PEFT adapter or a tokenizer."""

import json
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

lazy import transformers

from rfs_dist.config import EvalConfig
from rfs_dist.errors import EvaluationError, build_missing_path_error, wrap_read_errors
from rfs_dist.hub import Repository, is_hub_name

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEKKEN_FILE = "tekken.json"
MODEL_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
VOCAB_PATTERNS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "*.tiktoken")
METADATA_PATTERNS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")


class ModelDirectory(NamedTuple):
    name: str  # as the user or an adapter's config names it: a path or a hub name
    path: Path  # for a hub model, the snapshot directory, which is named after its commit

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def short_name(self) -> str:
        return self.path.resolve().name if self.is_local else self.name.rpartition("/")[2]

    @property
    def source(self) -> str:
        return self.name if self.is_local else f"{self.name}@{self.path.name}"


def fetch_model_directory(
    name: str, revision: str | None, eval_config: EvalConfig, include_weights: bool = True
) -> Path:
    """Return the directory of the model or adapter `name`, downloading any missing files."""
    if Path(name).is_dir():
        _validate_config(name, Path(name), eval_config.trust_remote_code)
        return Path(name)
    if not is_hub_name(name):
        raise build_missing_path_error("model", name)

    repository = Repository(name, "model", revision).resolve_commit(eval_config.download_only)
    # The file list comes from the hub, since another tool may have cached only some files.
    if (commit_times := repository.fetch_file_commit_times()) is None:
        adapter_config_path = repository.find_cached_file(ADAPTER_CONFIG_FILE)
        directory = (adapter_config_path or repository.fetch_file(CONFIG_FILE)).parent
    elif metadata_paths := _fetch_metadata_files(repository, commit_times, eval_config):
        directory = metadata_paths[0].parent
    else:
        raise EvaluationError(f"{name} is not a transformers model: it has no {CONFIG_FILE}.")
    _validate_config(name, directory, eval_config.trust_remote_code)  # before the large downloads
    if include_weights and commit_times:
        for filename in _select_weights_to_fetch(directory, commit_times):
            repository.fetch_file(filename)
    return directory


def fetch_tokenizer_directory(name: str, eval_config: EvalConfig) -> Path:
    """Return the directory of --tokenizer `name`, which does not have to contain a model."""
    if Path(name).is_dir():
        return Path(name)
    if not is_hub_name(name):
        raise build_missing_path_error("tokenizer", name)
    repository = Repository(name, "model").resolve_commit(eval_config.download_only)
    if (commit_times := repository.fetch_file_commit_times()) is None:
        tekken_path = repository.find_cached_file(TEKKEN_FILE)
        return (tekken_path or repository.fetch_file(TOKENIZER_CONFIG_FILE)).parent
    if not (metadata_paths := _fetch_metadata_files(repository, commit_times, eval_config)):
        raise EvaluationError(f"{name} has no tokenizer.")
    return metadata_paths[0].parent


def _fetch_metadata_files(
    repository: Repository, filenames: Iterable[str], eval_config: EvalConfig
) -> list[Path]:
    """Download the configs, vocabularies, templates and trusted code among `filenames`."""
    patterns = (*METADATA_PATTERNS, "*.py") if eval_config.trust_remote_code else METADATA_PATTERNS
    return [
        repository.fetch_file(filename)
        for filename in filenames
        if any(fnmatch(filename, pattern) for pattern in patterns)
    ]


def _select_weights_to_fetch(directory: Path, commit_times: dict[str, float]) -> list[str]:
    """Return the weight set that transformers prefers, and any newer set to compare it with."""

    def get_latest_commit_time(filenames: list[str]) -> float:
        return max(commit_times[filename] for filename in filenames)

    for candidates in (_list_adapter_weight_sets(), _list_model_weight_sets(directory)):
        if complete_sets := [names for names in candidates if set(names) <= commit_times.keys()]:
            preferred_time = get_latest_commit_time(complete_sets[0])
            newer_sets = [
                names for names in complete_sets if get_latest_commit_time(names) > preferred_time
            ]
            return [name for names in (complete_sets[0], *newer_sets) for name in names]
    return []


def find_weight_sets(directory: Path) -> list[list[Path]]:
    """Return the complete sets of weight files, in transformers' order of preference."""
    candidates = (
        _list_adapter_weight_sets() if is_adapter(directory) else _list_model_weight_sets(directory)
    )
    path_sets = ([directory / filename for filename in filenames] for filenames in candidates)
    return [paths for paths in path_sets if all(path.is_file() for path in paths)]


def find_weight_files(directory: Path) -> list[Path]:
    """Return the weight files that transformers would load, or [] if no set is complete."""
    return next(iter(find_weight_sets(directory)), [])


def _list_adapter_weight_sets() -> list[list[str]]:
    return [[filename] for filename in ADAPTER_WEIGHT_FILES]


def _list_model_weight_sets(directory: Path) -> list[list[str]]:
    """Return the file names of each form, single or sharded, in which the weights may be saved."""
    config_path = directory / CONFIG_FILE
    config = read_json(config_path) if config_path.is_file() else {}
    override = config.get("transformers_weights")
    weight_sets = []
    for filename in [override.removesuffix(".index.json")] if override else MODEL_WEIGHT_FILES:
        weight_sets.append([filename])
        if (index_path := directory / f"{filename}.index.json").is_file():
            weight_sets.append(sorted(set(read_json(index_path)["weight_map"].values())))
    return weight_sets


def is_adapter(directory: Path) -> bool:
    """Return whether `directory` is an adapter, and not a merged model with a leftover config."""
    has_config = (directory / ADAPTER_CONFIG_FILE).is_file()
    has_weights = any((directory / filename).is_file() for filename in ADAPTER_WEIGHT_FILES)
    return has_config and (has_weights or not has_full_model(directory))


def has_full_model(directory: Path) -> bool:
    filenames = (name + suffix for name in MODEL_WEIGHT_FILES for suffix in ("", ".index.json"))
    has_config = (directory / CONFIG_FILE).is_file()
    return has_config and any((directory / filename).is_file() for filename in filenames)


def has_tokenizer(directory: Path) -> bool:
    return _has_matching_file(directory, (*VOCAB_PATTERNS, TEKKEN_FILE))


def has_only_tekken(directory: Path) -> bool:
    return (directory / TEKKEN_FILE).is_file() and not _has_matching_file(directory, VOCAB_PATTERNS)


def _has_matching_file(directory: Path, patterns: Iterable[str]) -> bool:
    return any(next(directory.glob(pattern), None) for pattern in patterns)


def read_json(path: Path) -> dict[str, Any]:
    try:
        with wrap_read_errors(path):
            return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError, RecursionError) as error:
        raise EvaluationError(f"{path} is not a JSON object: {error}.") from error


def _validate_config(name: str, directory: Path, trust_remote_code: bool) -> None:
    """Raise unless `directory` holds an adapter, or a model that may be a causal LM."""
    if is_adapter(directory):
        return
    if not (directory / CONFIG_FILE).is_file():
        hint = f" For a sweep, pass {name}/*.pth." if any(directory.glob("*.pth")) else ""
        raise EvaluationError(f"{name} is not a transformers model: it has no {CONFIG_FILE}.{hint}")

    config = read_json(directory / CONFIG_FILE)
    model_type = str(config.get("model_type"))
    if config.get("is_encoder_decoder"):
        raise EvaluationError(
            f"{name} is an encoder-decoder ({model_type}). Only causal language models can be "
            "scored."
        )
    # The start-up validation tests whether the model really is causal.
    if model_type in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[model_type]
        if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return
        if config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return
    if "AutoModelForCausalLM" not in config.get("auto_map", {}):
        raise EvaluationError(
            f"{name} is a {model_type!r} model, which transformers does not know as a causal "
            "language model."
        )
    if not trust_remote_code:
        raise EvaluationError(
            f"{name} needs its own Python code to run. If you trust it, add --trust_remote_code."
        )
