"""Every setting of a run, declared once. The flags and the saved record derive from these."""

import glob
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal, get_type_hints

from rfs_dist.checkpoint_order import get_natural_sort_key, sort_by_step
from rfs_dist.errors import (
    UsageError,
    format_suggestion,
    validate_choice,
    validate_flag_name,
    validate_limit,
)

BOOK_MODELS = ("base", "reasoning")
DTYPES = ("auto", "float32", "bfloat16", "float16")
MAX_SPECULATIVE_TOKENS = 15
KERNELS = ("auto", "torch", "triton")


@dataclass(frozen=True)
class SettingSpec:
    """What the parser, `EvalConfig.from_keywords` and comparisons need to know about a setting."""

    group: str  # the section of --help
    help: str
    metavar: str | None = None
    negation_help: str | None = None  # if given, the setting also has a --no_NAME flag
    normalize: Callable[[str, Any], Any] | None = None  # takes the name and the user's value
    minimum: int | None = None  # of an integer
    # Runs that differ in such a setting are not directly comparable.
    affects: Literal["prompt", "generation"] | None = None
    record_type: object = None  # in results.json, if that differs from the field's type


def _declare_setting(
    group: str, default: Any, help: str, metavar: str | None = None, **spec: Any
) -> Any:
    return field(default=default, metadata={"spec": SettingSpec(group, help, metavar, **spec)})


def _convert_to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _expand_path(name: str, value: Any) -> str:
    return str(os.path.expanduser(value))


def _remove_torch_prefix(name: str, value: object) -> str:
    return str(value).removeprefix("torch.")


def _convert_to_float(name: str, value: object) -> object:
    """1 and 1.0 must give one run id."""
    return float(value) if type(value) is int else value


def _split_names(name: str, value: Any) -> tuple[str, ...]:
    parts = (
        part.strip() for item in _convert_to_list(value) for part in os.fspath(item).split(",")
    )
    if distinct_names := tuple(dict.fromkeys(filter(None, parts))):
        return distinct_names
    raise UsageError(f"--{name} is empty. Give it a name, or drop it.")


def _parse_budgets(name: str, value: Any) -> tuple[int, ...]:
    budgets = _split_names(name, list(map(str, _convert_to_list(value))))
    if not all(map(str.isdecimal, budgets)):
        raise UsageError(f"--{name} takes numbers of tokens, such as 0,256, not {value!r}.")
    return tuple(sorted(set(map(int, budgets))))


def _serialize_json_object(name: str, value: object) -> str | None:
    with suppress(ValueError, TypeError, RecursionError):
        variables = json.loads(value) if isinstance(value, str) else value
        if isinstance(variables, Mapping):
            text = json.dumps(dict(variables), sort_keys=True, ensure_ascii=False)
            return text if variables else None
    raise UsageError(
        f"""--{name} takes a JSON object, such as '{{"reasoning_effort": "high"}}', """
        f"not {value!r}."
    )


def _parse_byte_size(name: str, value: object) -> int:
    """A string needs a unit: pydantic's ByteSize would take a mistyped "12" for 12 bytes."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B?", str(value).upper()):
        return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2]))
    if type(value) is int and value > 0:
        return value
    raise UsageError(f"--{name} takes a size such as 12GB, not {value!r}.")


def _expand_model_patterns(name: str, value: Any) -> tuple[str, ...]:
    """Return each model once, after expanding the patterns that no shell has expanded."""
    models = []
    for pattern in map(os.path.expanduser, _convert_to_list(value)):
        if not pattern:
            raise UsageError(f"--{name} is empty. Give a hub name, a directory or a .pth file.")
        matches = [] if os.path.exists(pattern) else glob.glob(pattern)
        models += sorted(matches, key=get_natural_sort_key) or [pattern]
    return tuple(sort_by_step(models))


_model_setting = partial(_declare_setting, "model")
_data_setting = partial(_declare_setting, "questions")
_scoring_setting = partial(_declare_setting, "scoring")
_generation_setting = partial(_declare_setting, "generating", affects="generation")
_runtime_setting = partial(_declare_setting, "running")


@dataclass(frozen=True)
class EvalConfig:
    """The command line's flags, which are also the keywords of `evaluate`.

    None leaves a value to the task or the model. The order of the generation settings is part of
    every run id. Help texts may list $tasks, $protocols and $graders.
    """

    model: tuple[str, ...] = _model_setting(
        (),
        "a hub name, a transformers or PEFT directory, or a .pth of the book's Qwen3; several "
        "make a sweep (default: the book's Qwen3-0.6B)",
        normalize=_expand_model_patterns,
    )
    which_model: str | None = _model_setting(
        None,
        "which of the book's models (default: base); required with a .pth, to choose its "
        "tokenizer and chat template",
        "|".join(BOOK_MODELS),
    )
    local_dir: str = _model_setting(
        "qwen3", "where the book keeps its files (default: qwen3)", "DIR", normalize=_expand_path
    )
    revision: str | None = _model_setting(None, "a branch, tag or commit of a hub model")
    trust_remote_code: bool = _model_setting(False, "run Python code that comes with a model")
    tokenizer: str | None = _model_setting(
        None,
        "a tokenizer.json, a directory or a hub name (default: the model's)",
        normalize=_expand_path,
    )
    base_model: str | None = _model_setting(
        None, "an adapter's base model (default: the one in its config)", normalize=_expand_path
    )
    bos: bool | None = _model_setting(
        None,
        "start prompts with BOS (default: as the model was trained)",
        negation_help="do not start prompts with BOS",
        affects="prompt",
    )

    tasks: tuple[str, ...] = _data_setting(
        (), "comma-separated: $tasks (default: mmlu)", "NAMES", normalize=_split_names
    )
    data: str | None = _data_setting(
        None,
        "a local copy of the task, a file or directory of your own questions, a hub name, or "
        "'sample' (default: the task's data set on the hub)",
        normalize=_expand_path,
    )
    data_config: tuple[str, ...] = _data_setting(
        (), "configs of the data set, such as a language of mmmlu", "NAMES", normalize=_split_names
    )
    columns: str | None = _data_setting(
        None, "the role of each column, such as passage=ctx,choices=endings,ignore=id"
    )
    subsets: tuple[str, ...] = _data_setting(
        (),
        "comma-separated subjects, a category (stem, humanities, social_sciences, other), "
        "'all' or 'list' (default: high_school_mathematics, as in the book; all with --tasks, "
        "--data, --data_config or --random_sample)",
        "NAMES",
        normalize=_split_names,
    )
    split: str = _data_setting("test", "test, validation or dev (default: test)", affects="prompt")
    limit: int | None = _data_setting(
        None, "only the first N questions of each subset", "N", minimum=1
    )
    random_sample: int | None = _data_setting(
        None, "N random questions, in proportion to the subjects", "N", minimum=1
    )
    seed: int = _data_setting(
        0, "seeds that sample, shuffled choices and sampled tokens (default: 0)", minimum=0
    )

    protocol: str | None = _scoring_setting(
        None,
        "$protocols (default: teacher_forced; generate for free answers)",
        affects="prompt",
        record_type=str,
    )
    shots: int | None = _scoring_setting(
        None,
        "few-shot examples before each question (default: 0; 5 to generate on gsm8k or mmlu_pro)",
        "N",
        minimum=0,
        affects="prompt",
        record_type=int,
    )
    chat: bool | None = _scoring_setting(
        None,
        "apply the chat template (default: only for --which_model reasoning)",
        negation_help="do not apply the chat template",
        affects="prompt",
        record_type=bool,
    )
    system: str | None = _scoring_setting(
        None, "the system message; without chat, text before the prompt", "TEXT", affects="prompt"
    )
    chat_template_kwargs: str | None = _scoring_setting(  # as text, so that it can be hashed
        None,
        """variables for the chat template, such as '{"reasoning_effort": "high"}'""",
        "JSON",
        normalize=_serialize_json_object,
        affects="prompt",
        record_type=dict[str, Any] | None,
    )
    rotate: bool = _scoring_setting(False, "also score every cyclic order of the choices")
    shuffle_choices: bool | None = _scoring_setting(
        None,
        "permute the choices (default: if the same one is always right)",
        negation_help="keep the file's order",
        affects="prompt",
    )

    think: tuple[int, ...] = _generation_setting(  # in ascending order
        (),
        "reason for up to N tokens, then score the choices; several budgets share one trace",
        "N",
        normalize=_parse_budgets,
    )
    max_new_tokens: int | None = _generation_setting(
        None, "the token limit of a completion (default: the task's)", "N", minimum=1
    )
    temperature: float = _generation_setting(
        0.0, "sample at this temperature (default: 0, greedy)", "T", normalize=_convert_to_float
    )
    top_p: float = _generation_setting(
        1.0, "sample from the likeliest tokens that add up to P", "P", normalize=_convert_to_float
    )
    top_k: int | None = _generation_setting(
        None, "sample from the K likeliest tokens", "K", minimum=1
    )
    repeats: int = _generation_setting(
        1, "samples for each question, for pass@1, majority and pass@N", "N", minimum=1
    )
    grader: str | None = _generation_setting(
        None,
        "the grader behind accuracy: $graders (default: math, or last_letter for choices)",
        "NAME",
        affects=None,
    )

    device: str = _runtime_setting(
        "auto",
        "cpu, cuda, cuda:N, mps, or auto: a GPU, else MPS, else the CPU (default)",
        normalize=_remove_torch_prefix,
    )
    dtype: str = _runtime_setting(
        "auto",
        f"{', '.join(DTYPES)} (default: auto, the checkpoint's if the device has it)",
        normalize=_remove_torch_prefix,
    )
    kernels: str = _runtime_setting(
        "auto", f"{', '.join(KERNELS)} (default: auto, Triton's where they are faster)"
    )
    max_memory: int | None = _runtime_setting(  # in bytes
        None,
        "memory limit of a rank's device, such as 12GB; larger models are offloaded (default: "
        "what is free)",
        "SIZE",
        normalize=_parse_byte_size,
    )
    speculative_tokens: int | None = _runtime_setting(
        None,
        f"draft tokens in each step of generation, up to {MAX_SPECULATIVE_TOKENS}; 0 turns them "
        "off (default: by the device and the batch)",
        "N",
        minimum=0,
    )
    output: str | None = _runtime_setting(
        None, "the run directory (default: runs/NAME-FINGERPRINT)", "DIR", normalize=_expand_path
    )
    download_only: bool = _runtime_setting(False, "fetch what this command needs, and stop")

    def __post_init__(self) -> None:
        validate_choice("dtype", self.dtype, DTYPES)
        validate_choice("kernels", self.kernels, KERNELS)
        if self.which_model == "instruct":
            raise UsageError(
                "The book's `--which_model instruct` is `--which_model reasoning --think 0` here."
            )
        validate_choice("which_model", self.which_model or "base", BOOK_MODELS)
        validate_limit(self.limit)
        for name, spec in SETTING_SPECS.items():
            if spec.minimum is None or (value := getattr(self, name)) is None:
                continue
            if type(value) is not int or value < spec.minimum:
                raise UsageError(
                    f"--{name} must be a whole number from {spec.minimum}, not {value!r}."
                )
        if (self.speculative_tokens or 0) > MAX_SPECULATIVE_TOKENS:
            raise UsageError(
                f"--speculative_tokens must be at most {MAX_SPECULATIVE_TOKENS}, "
                f"not {self.speculative_tokens}."
            )
        if self.system is not None and not (isinstance(self.system, str) and self.system.strip()):
            raise UsageError("--system takes some text. Give it, or drop the flag.")
        for name in ("system", "columns", "chat_template_kwargs"):
            # Python maps an argument's undecodable bytes to surrogates.
            if re.search("[\ud800-\udfff]", getattr(self, name) or ""):
                raise UsageError(f"--{name} holds bytes that are not UTF-8. Convert it to UTF-8.")
        self._validate_sampling()

    def _validate_sampling(self) -> None:
        if not (isinstance(self.temperature, int | float) and 0 <= self.temperature < math.inf):
            raise UsageError(f"--temperature must be 0 or more, not {self.temperature!r}.")
        if not (isinstance(self.top_p, int | float) and 0 < self.top_p <= 1):
            raise UsageError(f"--top_p must be above 0 and at most 1, not {self.top_p!r}.")
        for name in ("top_p", "top_k", "repeats") if not self.temperature else ():
            if getattr(self, name) != GENERATION_DEFAULTS[name]:
                raise UsageError(
                    f"--{name} needs sampling, and decoding is greedy. Add --temperature 0.8, say."
                )

    @classmethod
    def from_keywords(cls, **keywords: Any) -> EvalConfig:
        """Build a config from `keywords`, which may hold paths, torch objects or lists of names."""
        for name, spec in SETTING_SPECS.items():
            if spec.negation_help and keywords.pop(f"no_{name}", False):
                keywords[name] = False
        for name in keywords.keys() - SETTING_SPECS.keys():
            validate_flag_name(name)
            raise UsageError(f"Unknown setting {name!r}.{format_suggestion(name, SETTING_SPECS)}")
        values = {name: value for name, value in keywords.items() if value is not None}
        for name, value in values.items():
            if normalize := SETTING_SPECS[name].normalize:
                values[name] = normalize(name, value)
        return cls(**values)

    @property
    def is_sweep(self) -> bool:
        return len(self.model) > 1

    @property
    def uses_chat(self) -> bool:
        return self.which_model == "reasoning" if self.chat is None else self.chat


SETTING_SPECS: dict[str, SettingSpec] = {
    setting.name: setting.metadata["spec"] for setting in fields(EvalConfig)
}
SETTING_TYPES = get_type_hints(EvalConfig)
PROMPT_SETTING_NAMES = tuple(
    name for name, spec in SETTING_SPECS.items() if spec.affects == "prompt"
)
GENERATION_SETTING_NAMES = tuple(
    name for name, spec in SETTING_SPECS.items() if spec.affects == "generation"
)
# The settings that only a generating run uses. --think applies to scored choices.
GENERATION_DEFAULTS: dict[str, Any] = {
    name: getattr(EvalConfig, name) for name in GENERATION_SETTING_NAMES if name != "think"
}
