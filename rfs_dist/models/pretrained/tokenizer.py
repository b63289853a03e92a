"""Load a transformers tokenizer, and wrap it in this package's `Tokenizer`."""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

import tokenizers
import transformers
lazy from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from rfs_dist.errors import EvaluationError
from rfs_dist.fingerprint import compute_fingerprint
from rfs_dist.models.checkpoint import fingerprint_tokenizer_backend
from rfs_dist.models.pretrained import files
from rfs_dist.tokenizer import Message, Tokenizer, render_messages

# Replaces the current date in chat templates. Llama 3's template has the same fallback.
TEMPLATE_DATE = datetime(2024, 7, 26)
_CONFIG_FILES = (files.TOKENIZER_CONFIG_FILE, "special_tokens_map.json", "chat_template.jinja")
_PROBE_TEXT = "It's 12 {x}\n\n  A. é"
_UNSET_LENGTH_THRESHOLD = 10**12  # transformers sets `model_max_length` to 1e30 by default


def load_tokenizer_directory(directory: Path, trust_remote_code: bool) -> Any:
    if files.has_only_tekken(directory):
        return _load_tekken(directory / files.TEKKEN_FILE)
    # mistral-common's tokenizer class cannot encode a rendered template.
    return transformers.AutoTokenizer.from_pretrained(
        directory, trust_remote_code=trust_remote_code, mistral_format=False
    )


def load_tokenizer_file(
    path: Path, model_directories: Sequence[Path], trust_remote_code: bool
) -> Any:
    """Load `path` with the tokenizer config beside it, or else with one in `model_directories`.

    A tokenizer.json alone does not say which of its tokens are BOS and EOS.
    """
    if "tekken" in path.name:
        return _load_tekken(path)
    if path.name == "tokenizer.json" and path.with_name(files.TOKENIZER_CONFIG_FILE).is_file():
        return load_tokenizer_directory(path.parent, trust_remote_code)
    tokenizer_class: Any = transformers.TokenizersBackend
    unconfigured = tokenizer_class(tokenizer_file=str(path))
    for directory in (path.parent, *model_directories):
        if (directory / files.TOKENIZER_CONFIG_FILE).is_file():
            with tempfile.TemporaryDirectory() as merged_directory:
                shutil.copyfile(path, Path(merged_directory, "tokenizer.json"))
                for source in filter(Path.is_file, map(directory.joinpath, _CONFIG_FILES)):
                    shutil.copyfile(source, Path(merged_directory, source.name))
                configured = tokenizer_class.from_pretrained(merged_directory)
            if len(configured) == len(unconfigured):  # another tokenizer's config adds tokens
                return configured
    return unconfigured


def _load_tekken(path: Path) -> Any:
    tokenizer: Any = convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True  # as Mistral's reference encoder does
    return tokenizer


def adapt_tokenizer(tokenizer: Any, bos: bool | None = None) -> Tokenizer:
    """Wrap a transformers `tokenizer`. `bos` is True for --bos, False for --no_bos, else None."""
    template = tokenizer.chat_template  # a dictionary if there are several
    template_adds_bos = bool(tokenizer.bos_token) and "bos_token" in str(template)
    render_chat = partial(_render_chat, tokenizer, bos is False and template_adds_bos)

    # This call also resets any truncation that was left enabled on the Rust tokenizer.
    [probe_ids] = _encode_texts(tokenizer, [_PROBE_TEXT])
    backend: tokenizers.Tokenizer | None = getattr(tokenizer, "backend_tokenizer", None)
    if backend and backend.encode(_PROBE_TEXT, add_special_tokens=False).ids != probe_ids:
        backend = None  # the Python class does more than call it

    prefix_ids = () if bos is False else _find_prefix_ids(tokenizer.encode(_PROBE_TEXT), probe_ids)
    if not prefix_ids and (template_adds_bos if bos is None else bos):
        if tokenizer.bos_token_id is None:
            raise EvaluationError("This model's tokenizer has no BOS token. Drop --bos.")
        prefix_ids = (tokenizer.bos_token_id,)

    def build_fingerprint_payload(vocabulary: object) -> object:
        options = ["split_special_tokens"] if tokenizer.split_special_tokens else []
        return [vocabulary, prefix_ids, probe_ids, template, *options]

    if backend:
        digest = fingerprint_tokenizer_backend(backend, build_fingerprint_payload)
    else:
        digest = compute_fingerprint(build_fingerprint_payload(tokenizer.get_vocab()))
    default_template = template.get("default") if isinstance(template, dict) else template
    max_length = tokenizer.model_max_length
    return Tokenizer(
        encode=partial(_encode_texts, tokenizer),
        decode=partial(tokenizer.decode, clean_up_tokenization_spaces=False),
        prefix_token_ids=prefix_ids,
        chat_template=render_chat if template else None,
        chat_template_source=default_template or "",
        backend_tokenizer=backend,
        fingerprint=digest,
        wrapped_tokenizer=tokenizer,
        eos_token_ids=frozenset({tokenizer.eos_token_id} - {None}),
        template_tokens=tuple(
            str(token)
            for name, token in tokenizer.special_tokens_map.items()
            if name != "bos_token" and name in str(template)
        ),
        max_length=max_length if max_length < _UNSET_LENGTH_THRESHOLD else None,
    )


def _encode_texts(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    batch = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return list(batch["input_ids"])


def _render_chat(
    tokenizer: Any, strip_bos: bool, messages: list[Message], variables: Mapping[str, object]
) -> str:
    def apply_template(conversation: list[Any]) -> str:
        template = _freeze_template_date(tokenizer.get_chat_template())
        kwargs = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
        return str(tokenizer.apply_chat_template(conversation, **kwargs, **variables))

    text = render_messages(apply_template, messages)
    return text.removeprefix(tokenizer.bos_token) if strip_bos else text


@cache
def _freeze_template_date(template: str) -> str:
    """Replace each `strftime_now` call in `template` with its result on `TEMPLATE_DATE`."""
    pattern = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(pattern, lambda match: json.dumps(TEMPLATE_DATE.strftime(match[2])), template)


def _find_prefix_ids(ids_with_special_tokens: list[int], text_ids: list[int]) -> tuple[int, ...]:
    """Return the ids before `text_ids`. Those after it would separate context and continuation."""
    for start in range(len(ids_with_special_tokens) - len(text_ids) + 1):
        if ids_with_special_tokens[start : start + len(text_ids)] == text_ids:
            return tuple(ids_with_special_tokens[:start])
    return ()
