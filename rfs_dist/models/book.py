"""The loader for the book's Qwen3, from the `reasoning_from_scratch` package.

It reads the published weights, a .pth file of any model size, and the transformers directories
that chapter 8 exports, which hold the same tensors.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from reasoning_from_scratch.qwen3 import QWEN_CONFIG_06_B, KVCache, Qwen3Model, Qwen3Tokenizer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rfs_dist.config import EvalConfig
from rfs_dist.engine.memory import is_out_of_memory
from rfs_dist.engine.model import (
    AttentionParams,
    DecoderLayerWeights,
    DecoderWeights,
    LoadedModel,
    ModelDimensions,
    NextTokenCallback,
    RMSNormParams,
    UnsupportedModelError,
    get_embedding_and_lm_head,
)
from rfs_dist.errors import EvaluationError, summarize_error, wrap_read_errors
from rfs_dist.fingerprint import compute_files_fingerprint, compute_fingerprint
from rfs_dist.hub import Repository
from rfs_dist.models.checkpoint import (
    Checkpoint,
    FileSnapshot,
    HostModel,
    ModelLoader,
    fingerprint_tokenizer_backend,
)
from rfs_dist.models.modules import (
    WRAPPER_PREFIXES,
    bypass_autocast,
    generate_without_cache,
    get_model_dtype,
)
from rfs_dist.models.weight_files import get_book_weights_filename
from rfs_dist.reasoning import THINK_TAGS
from rfs_dist.tokenizer import Message, Tokenizer
lazy from rfs_dist.models.pretrained import load_named_tokenizer

BOOK_REPOSITORY = "rasbt/qwen3-from-scratch"
EXPORT_MODEL_TYPE, WRAPPER_MODEL_TYPE = "qwen3_from_scratch", "qwen3_local_wrapper"
NATIVE_DECODER_CLASSES = {
    f"reasoning_from_scratch.qwen3{suffix}.Qwen3Model" for suffix in ("", "_batched", "_optimized")
}


class BookLoader(ModelLoader):
    def find_checkpoint(self, name: str | None, eval_config: EvalConfig) -> Checkpoint:
        published_files = _PublishedFiles(eval_config)
        export = read_book_export(Path(name)) if name else None
        tokenizer = _select_tokenizer(published_files, export, eval_config)
        path = Path(name) if name else published_files.fetch(get_book_weights_filename(eval_config))
        is_from_hub = name is None and path.parent != Path(eval_config.local_dir)
        weight_files = FileSnapshot(export.weight_paths if export else [path])
        config = _infer_config(path, _read_state_dict(path, export, mmap=True))
        config |= export.config_overrides if export else {}
        return BookCheckpoint(
            name=path.resolve().name if export else path.stem,
            source=f"{BOOK_REPOSITORY}@{path.parent.name}" if is_from_hub else str(path),
            tokenizer=tokenizer,
            context_length=config["context_length"],
            dtype=config["dtype"],
            stored_bytes=weight_files.total_bytes,
            dimensions=_get_dimensions(config),
            path=path,
            export=export,
            model_config=config,
            weight_files=weight_files,
        )

    def find_tokenizer(self, name: str | None, eval_config: EvalConfig) -> tuple[Tokenizer, int]:
        export = read_book_export(Path(name)) if name else None
        config = export.config_overrides if export else QWEN_CONFIG_06_B
        tokenizer = _select_tokenizer(_PublishedFiles(eval_config), export, eval_config)
        return tokenizer, config["context_length"]  # the same for all model sizes

    def get_live_config(self, model: Any, tokenizer: Tokenizer) -> tuple[object, int]:
        return model.cfg, model.cfg["context_length"]

    def adapt_model(self, model: Any) -> LoadedModel:
        return adapt_model(model)


@dataclass(frozen=True, kw_only=True)
class BookCheckpoint(Checkpoint):
    path: Path  # a weight file, or the directory of `export`
    export: BookExport | None
    model_config: dict[str, Any]
    weight_files: FileSnapshot

    def compute_fingerprint(self) -> str:
        digest = compute_files_fingerprint(self.weight_files.paths)
        if self.export:
            return compute_fingerprint([digest, self.export.config_overrides])
        return digest

    def load(self, device: torch.device, dtype: torch.dtype) -> LoadedModel:
        # On a CPU, memory-mapped weights would change if their file were overwritten.
        tensors = _read_state_dict(self.path, self.export, mmap=device.type != "cpu")
        for name, tensor in tensors.items():
            tensors[name] = tensor.to(device, _select_weight_dtype(tensor, dtype))
        self.weight_files.validate_unchanged()
        model = _build_model(self.path, self.model_config | {"dtype": dtype}, tensors)
        return adapt_model(model.to(device))

    def load_on_host(self, dtype: torch.dtype, fits_in_host_memory: bool) -> HostModel:
        tensors = _read_state_dict(self.path, self.export, mmap=True)
        model = _build_model(self.path, self.model_config | {"dtype": dtype}, tensors)
        compute_dtypes: dict[Tensor, torch.dtype] = {
            parameter: _select_weight_dtype(parameter, dtype) for parameter in model.parameters()
        }
        return HostModel(model, BookLoader(), compute_dtypes, [self.weight_files])


class BookExport(NamedTuple):
    """A transformers directory that chapter 8 of the book wrote."""

    which_model: str  # selects the tokenizer and the chat template
    config_overrides: dict[str, Any]  # the config entries that tensor shapes do not determine
    weight_paths: list[Path]


def read_book_export(directory: Path) -> BookExport | None:
    # `TransformersLoader` gets any other directory, and reports what is wrong with it.
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads((directory / "config.json").read_text(encoding="utf-8-sig"))
        if config["model_type"] == WRAPPER_MODEL_TYPE:
            rope_base = config["qwen_cfg"]["rope_base"]
            context_length = config["qwen_cfg"]["context_length"]
        elif config["model_type"] == EXPORT_MODEL_TYPE and config.get("rms_norm_eps", 1e-6) == 1e-6:
            rope_base = config.get("rope_theta") or config["rope_parameters"]["rope_theta"]
            context_length = config["max_position_embeddings"]
        else:
            return None
        paths = sorted(directory.glob("model*.safetensors")) or list(directory.glob("pytorch*.bin"))
        if paths:
            overrides = {"rope_base": rope_base, "context_length": context_length}
            return BookExport(config["tokenizer_kind"], overrides, paths)
    return None


class _PublishedFiles:
    """The book's published files. The hub is queried only if one is missing from --local_dir."""

    def __init__(self, eval_config: EvalConfig) -> None:
        self._eval_config = eval_config

    def fetch(self, filename: str) -> Path:
        local_path = Path(self._eval_config.local_dir) / filename
        return local_path if local_path.is_file() else self._repository.fetch_file(filename)

    @cached_property
    def _repository(self) -> Repository:
        repository = Repository(BOOK_REPOSITORY, "model", self._eval_config.revision)
        return repository.resolve_commit(self._eval_config.download_only)


def _read_state_dict(path: Path, export: BookExport | None, mmap: bool) -> dict[str, Tensor]:
    if export is None:
        return _read_weight_file(path, mmap)
    tensors: dict[str, Tensor] = {}
    for weight_path in export.weight_paths:
        for key, tensor in _read_weight_file(weight_path, mmap).items():
            if (name := key.removeprefix("model.")) in tensors:
                raise EvaluationError(
                    f"{path} holds two sets of weights, {export.weight_paths[0].name} and "
                    f"{weight_path.name}. Move the older one away."
                )
            tensors[name] = tensor
    # The model computes its RoPE tables from the config.
    return {name: tensor for name, tensor in tensors.items() if name not in ("cos", "sin")}


def _read_weight_file(path: Path, mmap: bool) -> dict[str, Tensor]:
    with wrap_read_errors(path):
        path.open("rb").close()  # `torch.load` also raises OSError for a corrupt file
    content: Any
    try:
        if path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path, backend="mmap" if mmap else "pread")
        else:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # the zip reader and the unpickler raise many types
        if is_out_of_memory(error):
            raise
        raise EvaluationError(
            f"{path} holds Python objects, which are not safe to load. Save model.state_dict()."
            if "Unsupported global" in str(error)
            else f"{path} is cut short, still being written, or not a PyTorch checkpoint."
        ) from error
    for key in ("model", "model_state_dict", "state_dict"):  # when saved with an optimizer
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    return {
        WRAPPER_PREFIXES.sub("", str(key)): value
        for key, value in (content.items() if isinstance(content, dict) else ())
        if isinstance(value, Tensor)
    }


def _infer_config(path: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Infer the config from the shapes of `tensors`. Qwen3's sizes differ in nothing else."""
    try:
        vocab_size, hidden_size = tensors["tok_emb.weight"].shape
        head_dim = len(tensors["trf_blocks.0.att.q_norm.scale"])
        return {
            **QWEN_CONFIG_06_B,
            "vocab_size": vocab_size,
            "emb_dim": hidden_size,
            "head_dim": head_dim,
            "n_heads": len(tensors["trf_blocks.0.att.W_query.weight"]) // head_dim,
            "n_kv_groups": len(tensors["trf_blocks.0.att.W_key.weight"]) // head_dim,
            "hidden_dim": len(tensors["trf_blocks.0.ff.fc1.weight"]),
            "n_layers": sum(name.endswith(".norm1.scale") for name in tensors),
            "dtype": tensors["tok_emb.weight"].dtype,
        }
    except KeyError as error:
        raise EvaluationError(
            f"{path} is not a checkpoint of the book's Qwen3: it has no tensor {error}. "
            "For a transformers model, pass its directory."
        ) from error


def _select_weight_dtype(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return float32 for a norm scale that `dtype` would round. The book trains them in float32."""
    is_lossy = weight.ndim == 1 and not torch.equal(weight.to(dtype).float(), weight.float())
    return torch.float32 if is_lossy else dtype


def _build_model(path: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    with _SkipWeightInit():
        model: nn.Module = Qwen3Model(config)
    try:
        model.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()[:200]
        raise EvaluationError(f"{path} does not fit the book's Qwen3. {reason}") from error
    return model.eval().requires_grad_(False)


class _SkipWeightInit(TorchFunctionMode):
    """Creates weights on the meta device, and skips their initialization.

    Unlike `torch.device("meta")`, it keeps the RoPE tables on the CPU and does not import the
    compiler stack, which takes longer than reading the weights.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return None
        if func is torch.empty:
            kwargs = {**(kwargs or {}), "device": "meta"}
        return func(*args, **(kwargs or {}))


def _select_tokenizer(
    published_files: _PublishedFiles, export: BookExport | None, eval_config: EvalConfig
) -> Tokenizer:
    if eval_config.tokenizer and not Path(eval_config.tokenizer).is_file():
        return load_named_tokenizer(eval_config.tokenizer, eval_config)
    if eval_config.bos:
        raise EvaluationError("The book's tokenizer has no BOS token. Drop --bos.")
    if eval_config.tokenizer:
        path = Path(eval_config.tokenizer)
    elif not (export and (path := export.weight_paths[0].with_name("tokenizer.json")).is_file()):
        which_model = export.which_model if export else eval_config.which_model or "base"
        path = published_files.fetch(f"tokenizer-{which_model}.json")
    return _load_tokenizer(path, compute_files_fingerprint([path]))


@lru_cache(maxsize=1)  # the checkpoints of a sweep share their tokenizer
def _load_tokenizer(path: Path, digest: str) -> Tokenizer:
    try:
        return adapt_tokenizer(Qwen3Tokenizer(path), digest)
    except Exception as error:  # the tokenizers library raises no narrower type
        raise EvaluationError(
            f"{path} is not a tokenizer file ({summarize_error(error)}). "
            "Delete it to fetch a new one."
        ) from error


def adapt_tokenizer(tokenizer: Any, file_fingerprint: str | None = None) -> Tokenizer:
    """Wrap the book's `tokenizer`. Without `file_fingerprint`, its vocabulary is hashed."""

    def encode_texts(texts: list[str]) -> list[list[int]]:
        return [tokenizer.encode(text, chat_wrapped=False) for text in texts]

    backend = tokenizer._tok  # the book's class has no public attribute for it
    return Tokenizer(
        encode=encode_texts,
        decode=tokenizer.decode,
        prefix_token_ids=(),
        chat_template=_render_chat,
        # The source is used only to detect the reasoning format, for which this suffices.
        chat_template_source="{{ enable_thinking }}" + THINK_TAGS.empty_block,
        backend_tokenizer=backend,
        wrapped_tokenizer=tokenizer,
        eos_token_ids=frozenset({tokenizer.eos_token_id, tokenizer.pad_token_id} - {None}),
        fingerprint=file_fingerprint or fingerprint_tokenizer_backend(backend),
    )


def _render_chat(messages: list[Message], variables: Mapping[str, object]) -> str:
    """Apply the book's single-turn chat template, extended to any number of `messages`."""
    turns = "".join(
        f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in messages
    )
    is_thinking_disabled = variables.get("enable_thinking") is False
    return f"{turns}<|im_start|>assistant\n" + THINK_TAGS.empty_block * is_thinking_disabled


def adapt_model(model: Any) -> LoadedModel:
    reference = _ReferenceModel(model)
    return LoadedModel(
        model,
        reference.forward,
        reference.generate,
        model.out_head,
        model.cfg["vocab_size"],
        model.cfg["context_length"],
        partial(_extract_weights, model),
    )


class _ReferenceModel:
    """Runs the model's unmodified forward."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._call_model = bypass_autocast(model, model)
        self._dtype = get_model_dtype(model)

    def forward(self, token_ids: Tensor, **kwargs: object) -> Any:
        # The model casts to the dtype in its config, which `model.float()` does not update.
        config = self._model.cfg
        self._model.cfg = {**config, "dtype": self._dtype}
        try:
            return self._call_model(token_ids, **kwargs)
        finally:
            self._model.cfg = config

    def generate(
        self, token_ids: Tensor, _attention_mask: Tensor, select_next_tokens: NextTokenCallback
    ) -> None:
        model = self._model
        if type(model) is not Qwen3Model or "forward" in vars(model):
            generate_without_cache(self.forward, token_ids, select_next_tokens)
            return
        cache = KVCache(model.cfg["n_layers"])
        original_position, model.current_pos = model.current_pos, 0
        try:
            while (
                new_ids := select_next_tokens(self.forward(token_ids, cache=cache)[:, -1])
            ) is not None:
                token_ids = new_ids[:, None]
        finally:
            model.current_pos = original_position


def _get_dimensions(config: dict[str, Any]) -> ModelDimensions:
    hidden_size, num_heads = config["emb_dim"], config["n_heads"]
    head_dim = config["head_dim"] or hidden_size // num_heads
    num_kv_heads = config["n_kv_groups"]
    return ModelDimensions(hidden_size, num_heads, num_kv_heads, head_dim, config["qk_norm"])


def _extract_weights(model: Any) -> DecoderWeights:
    class_name = f"{type(model).__module__}.{type(model).__name__}"
    if class_name not in NATIVE_DECODER_CLASSES:
        raise UnsupportedModelError(f"{class_name} is not one of the book's classes")
    dimensions = _get_dimensions(model.cfg)
    half_dim = dimensions.head_dim // 2

    def look_up_rope(positions: Tensor) -> tuple[Tensor, Tensor]:
        return model.cos[positions, :half_dim], model.sin[positions, :half_dim]

    return DecoderWeights(
        *get_embedding_and_lm_head(model.tok_emb, model.out_head),
        get_layer=partial(_extract_layer, model),
        num_layers=len(model.trf_blocks),
        final_norm=_extract_norm(model.final_norm),
        dimensions=dimensions,
        compute_rope=look_up_rope,
    )


def _extract_layer(model: Any, layer_index: int) -> DecoderLayerWeights:
    block = model.trf_blocks[layer_index]
    return DecoderLayerWeights(
        attention_norm=_extract_norm(block.norm1),
        qkv_proj=(block.att.W_query, block.att.W_key, block.att.W_value),
        query_norm=block.att.q_norm and _extract_norm(block.att.q_norm),
        key_norm=block.att.k_norm and _extract_norm(block.att.k_norm),
        attention_params=AttentionParams(block.att.head_dim**-0.5),
        o_proj=block.att.out_proj,
        mlp_norm=_extract_norm(block.norm2),
        gate_up_proj=(block.ff.fc1, block.ff.fc2),
        down_proj=block.ff.fc3,
    )


def _extract_norm(module: Any) -> RMSNormParams:
    return RMSNormParams(module.scale, module.eps)
