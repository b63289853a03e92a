"""Select the `ModelLoader` for a model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from rfs_dist.config import EvalConfig
from rfs_dist.errors import EvaluationError, UsageError, build_missing_path_error
from rfs_dist.models.book import BookLoader, read_book_export
from rfs_dist.models.book import adapt_tokenizer as adapt_book_tokenizer
from rfs_dist.models.checkpoint import Checkpoint, ModelLoader
from rfs_dist.models.live import LiveCheckpoint, detect_quantization, unwrap_model
from rfs_dist.models.modules import get_model_dtype, has_user_hooks, normalize_eos_token_ids
from rfs_dist.models.sharded import UnshardedView, is_sharded
from rfs_dist.models.weight_files import validate_merged
from rfs_dist.tokenizer import Tokenizer
lazy from rfs_dist.models.pretrained import TransformersLoader
lazy from rfs_dist.models.pretrained.tokenizer import adapt_tokenizer

BOOK_SUFFIXES = (".pth", ".pt")


def get_model_loader(name: str | None, eval_config: EvalConfig) -> ModelLoader:
    """Return the loader for --model `name`, and raise any error that needs no download to find."""
    if name is not None:
        path = Path(name)
        if path.is_dir():
            validate_merged(path)
        if not (path.is_file() or read_book_export(path)):
            if path.suffix in BOOK_SUFFIXES and not path.exists():
                raise build_missing_path_error("model", name)
            return TransformersLoader()
    _validate_book_settings(name, eval_config)
    return BookLoader()


def _validate_book_settings(name: str | None, eval_config: EvalConfig) -> None:
    if eval_config.base_model:
        raise UsageError("--base_model goes with a PEFT adapter. Drop it.")
    if name is None or (path := Path(name)).is_dir():
        return
    if path.suffix in (".safetensors", ".json", ".gguf"):
        raise UsageError(f"--model takes a transformers model's directory, not {path.name}.")
    if eval_config.which_model is None:
        raise UsageError(
            f"Add --which_model base or --which_model reasoning: the weights in {name} do not "
            "reveal which tokenizer and chat template they were trained with."
        )


def find_checkpoint(name: str | None, eval_config: EvalConfig) -> Checkpoint:
    return get_model_loader(name, eval_config).find_checkpoint(name, eval_config)


def apply_chat_default(
    eval_config: EvalConfig, live_model: tuple[Any, Any] | None = None
) -> EvalConfig:
    """Enable `eval_config.chat` for the book's reasoning models, unless the user has set it.

    `live_model` is a live model and its tokenizer, which take the place of `eval_config.model`.
    """
    if eval_config.chat is not None or eval_config.which_model:
        return eval_config
    if live_model:
        model, tokenizer = live_model
        tokenizer_kind = getattr(getattr(model, "config", None), "tokenizer_kind", None)
        applies_template = getattr(tokenizer, "apply_chat_template", None) is True
        chat_defaults = {tokenizer_kind == "reasoning" or applies_template}
    else:
        exports = (read_book_export(Path(name)) for name in eval_config.model)
        chat_defaults = {bool(export and export.which_model == "reasoning") for export in exports}
    if len(chat_defaults) > 1:
        raise UsageError(
            "Only some of these models were trained with a chat template. Add --chat or --no_chat."
        )
    return replace(eval_config, chat=True) if any(chat_defaults) else eval_config


def build_live_checkpoint(
    wrapped_model: nn.Module, tokenizer: Any, eval_config: EvalConfig
) -> Checkpoint:
    """Return the checkpoint for the caller's model, which may be wrapped, and its `tokenizer`."""
    unsharded_view = UnshardedView(wrapped_model) if is_sharded(wrapped_model) else None
    model = unwrap_model(unsharded_view.model if unsharded_view else wrapped_model)
    if not hasattr(model, "cfg") and not hasattr(model, "config"):
        raise EvaluationError(f"{type(model).__name__} is not the book's or a transformers model.")
    loader = TransformersLoader() if hasattr(model, "config") else BookLoader()
    adapted_tokenizer = _adapt_live_tokenizer(tokenizer, eval_config.bos)
    model_config, context_length = loader.get_live_config(model, adapted_tokenizer)
    generation_config = getattr(model, "generation_config", None)
    return LiveCheckpoint(
        name=type(model).__name__,
        source="a live model",
        tokenizer=adapted_tokenizer,
        context_length=context_length,
        dtype=get_model_dtype(model),
        is_sharded=unsharded_view is not None,
        quantization=detect_quantization(model),
        has_hooks=has_user_hooks(model),
        eos_token_ids=normalize_eos_token_ids(getattr(generation_config, "eos_token_id", None)),
        model=model,
        model_config=model_config,
        loader=loader,
        unsharded_view=unsharded_view,
    )


def _adapt_live_tokenizer(tokenizer: Any, bos: bool | None) -> Tokenizer:
    if hasattr(tokenizer, "_tok"):
        if bos:
            raise EvaluationError("The book's tokenizer has no BOS token. Drop bos=.")
        return adapt_book_tokenizer(tokenizer)
    if not hasattr(tokenizer, "chat_template"):
        raise EvaluationError(
            "A live model needs tokenizer=, either the book's Qwen3Tokenizer or one from "
            "transformers."
        )
    return adapt_tokenizer(tokenizer, bos)
