"""The records of a run. Their field names are the saved keys, which docs/run-folder.md explains.

pydantic checks these types when a file is read. A key that a release adds gets a default, so
that older files still open; a key whose meaning changes needs a new format and a migration.
"""

import json
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NotRequired,
    TypedDict,
    cast,
    get_args,
    get_origin,
)

from pydantic import GetPydanticSchema, TypeAdapter

from rfs_dist.config import SETTING_SPECS, SETTING_TYPES, EvalConfig
from rfs_dist.errors import EvaluationError

_build_type_adapter = cache(TypeAdapter)


def get_type_adapter[T](record_type: type[T]) -> TypeAdapter[T]:
    """Return the validator and serializer of `record_type`, which is built on first use."""
    return cast(TypeAdapter[T], _build_type_adapter(cast(Any, record_type)))


@dataclass(frozen=True, slots=True)
class LogprobOutput:
    """The scores of one example. Lists are ordered by prompt variant, and then by choice."""

    position: int  # the example's index in the run
    logprobs: list[float]  # summed over each continuation
    num_tokens: list[int]
    truncated: bool
    token_logprobs: list[list[float]] | None = None  # format 1 kept only their sums
    letter_tokens: list[int] | None = None  # the token count up to and including the letter


FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    text: str
    num_tokens: int
    finish: FinishReason
    in_thought: bool = False  # generation ended inside the reasoning block
    by_budget: list[LogprobOutput] | None = None  # with --think: the scores after each budget
    choice_order: list[int] | None = None  # if shuffled: the choice index of each letter


@dataclass(frozen=True, slots=True)
class GenerationRecord:
    """The completions of one example, one for each sample."""

    position: int
    replies: list[CompletionOutput]
    truncated: bool


ExampleOutput = LogprobOutput | GenerationRecord


@dataclass(frozen=True, slots=True)
class TokenChunk:
    """Tokens that were generated for one sample of an example that may be unfinished."""

    position: int
    sample: int
    # The CRC-32 of the tokens before these. It joins a chunk only to the text that it continued.
    prefix_checksum: int
    token_ids: str  # int32 values, compressed by zlib and encoded in Base64


class GradedCompletion(TypedDict):
    text: str
    answer: str | None
    correct: bool
    num_tokens: int
    finish: FinishReason
    in_reasoning: NotRequired[bool]  # only if true
    choice_order: NotRequired[list[int]]


@dataclass(frozen=True, kw_only=True)
class Sample:
    subset: str
    index: int
    gold: str
    prediction: str
    scores: list[float]
    logprobs: list[float]
    num_tokens: list[int]
    truncated: bool
    question: str
    choices: list[str]
    config: str | None = None
    category: str | None = None
    original: str | None = None  # for a translation or a repeated row, which count once
    pooled: bool = False  # in a graded file that repeats a question: metrics merge its rows
    predictions: dict[str, str]  # by reading
    scores_by_reading: dict[str, list[float]]
    gold_bits_per_byte: float | None
    prediction_norm: str | None = None
    # With --rotate, for each order: in the letters and order of the original choices.
    rotated_predictions: list[str] | None = None
    rotated_scores: list[list[float]] | None = None
    completions: list[GradedCompletion] | None = None
    # By grader, where `prediction` does not determine it: the fraction of correct completions.
    credits: dict[str, float] | None = None
    thought: str | None = None
    scores_by_budget: dict[str, list[float]] | None = None
    run_id: str | None = field(default=None, compare=False, repr=False)

    @property
    def is_correct(self) -> bool:
        return self.credit() == 1

    @property
    def readings(self) -> list[str]:
        return list(self.credits or self.predictions)

    def credit(self, reading: str | None = None) -> float:
        """Return the score from 0 to 1 under `reading`, by default the first."""
        if self.credits:
            return self.credits[reading or self.readings[0]]
        return (self.predictions[reading] if reading else self.prediction) == self.gold


class AccuracyMetrics(TypedDict):
    accuracy: float
    num_correct: int | float
    num_examples: int
    ci_low: float
    ci_high: float
    chance: float
    macro_accuracy: float
    accuracy_norm: float | None


class GraderMetrics(TypedDict):
    accuracy: float
    num_correct: int | float
    ci_low: float
    ci_high: float
    # Of the questions on which one choice has the most tokens: how often that one is picked.
    longest_share: float | None


class BudgetMetrics(AccuracyMetrics):
    readings: dict[str, GraderMetrics]
    mean_tokens: float  # of the reasoning, truncated to this budget


class GenerationMetrics(TypedDict):
    """Counts of completions. Each is correct, or else cut off, without an answer or wrong."""

    num_completions: int
    num_correct: int
    num_cut_off: int
    num_without_answer: int
    num_wrong: int
    num_at_limit: int  # those cut off, and those that were correct all the same
    num_ungraded: int  # of the wrong ones: the grader ran out of time
    num_tokens: int
    median_tokens: float


class RotationMetrics(TypedDict):
    order_averaged_accuracy: float
    consistent_share: float | None
    always_correct_share: float | None
    num_rotated: int
    num_unrotated: int


class LengthBiasCounts(TypedDict):
    num_examples: int
    num_predicted: int
    num_gold: int


class CalibrationBin(TypedDict):
    confidence: float
    accuracy: float
    num_examples: int


class DiagnosticMetrics(TypedDict):
    predicted_share: dict[str, float]
    gold_share: dict[str, float]
    recall_by_gold: dict[str, float]
    num_tied: int
    median_letter_probability: float | None
    num_truncated: int
    longest_choice: LengthBiasCounts  # in characters
    most_tokens: LengthBiasCounts
    calibration_error: float
    calibration_bins: list[CalibrationBin]


class DiagnosticWarning(TypedDict):
    """A diagnostic check that fired."""

    check: str
    observed: str
    cause: str
    remedy: str


class Timing(TypedDict):
    scoring_seconds: float
    total_seconds: float


def _build_settings_schema() -> Any:
    """Return a TypedDict of the saved settings, with lists for `EvalConfig`'s tuples."""
    types: dict[str, object] = {}
    for name, value_type in SETTING_TYPES.items():
        is_tuple = get_origin(value_type) is tuple
        json_type = GenericAlias(list, get_args(value_type)[0]) if is_tuple else value_type
        types[name] = SETTING_SPECS[name].record_type or json_type
    del types["download_only"]  # such a command saves no run
    del types["speculative_tokens"]  # by default it differs from step to step
    return cast(Any, TypedDict)("SettingsRecord", types)


_SETTINGS_SCHEMA = _build_settings_schema()
SettingsRecord = Annotated[
    dict[str, Any], GetPydanticSchema(lambda _, build_schema: build_schema(_SETTINGS_SCHEMA))
]


def build_settings_record(config: EvalConfig) -> SettingsRecord:
    template_kwargs = json.loads(config.chat_template_kwargs or "null")
    values = asdict(config) | {"chat_template_kwargs": template_kwargs}
    return cast(SettingsRecord, get_type_adapter(_SETTINGS_SCHEMA).validate_python(values))


class GraderRecord(TypedDict):
    name: str
    version: int


class ModelRecord(TypedDict):
    name: str
    source: str
    fingerprint: str | None  # None for a run that is not saved
    tokenizer_fingerprint: str
    quantization: str | None
    dtype: str
    context_length: int


class DataRecord(TypedDict):
    task: str
    title: str
    source: str
    fingerprint: str
    prompts_fingerprint: str
    prompt: str | None  # for generated answers: the name of the generation template
    graders: list[str]  # of generated answers; the first gives `accuracy`
    preambles: dict[str, str]  # by subset: a short hash of its header and shots
    subjects: list[str]  # as chosen; a random sample may miss some
    configs: list[str]
    num_configs_offered: int | None
    num_subjects_scored: int
    num_subjects_offered: int | None
    unused_columns: list[str]
    unused_files: list[str]
    num_drawn_from: int | None
    left_out: dict[str, int]
    num_corrected: int


class DeviceRecord(TypedDict):
    host: str
    device: str
    name: str


class ExecutionRecord(TypedDict):
    path: Literal["tuned", "shared", "cached", "plain"] | None  # None if no model ran
    why_plain: str | None
    kernels: str | None
    why_not_triton: str | None  # if they were tried
    fetched_bytes: int  # of layers that were offloaded or gathered, by all ranks
    devices: list[DeviceRecord]


class RunIdentity(TypedDict):
    """Everything that determines the scores. Its hash is the run id, so a new key changes ids."""

    weights: str | None
    tokenizer: str
    dtype: str
    context_length: int
    questions: str
    prompts: str
    protocol: str
    scoring_version: int
    generation: NotRequired[str]


@dataclass(frozen=True, kw_only=True)
class RunMetrics:
    """The metrics that are computed from the samples."""

    accuracy: float
    num_correct: int | float  # with --repeats, a question counts by its share
    num_examples: int
    ci_low: float
    ci_high: float
    chance: float
    macro_accuracy: float
    accuracy_norm: float | None
    readings: dict[str, GraderMetrics]
    gold_bits_per_byte: float | None
    subsets: list[str]
    by_config: dict[str, AccuracyMetrics]
    by_category: dict[str, AccuracyMetrics]
    by_subset: dict[str, AccuracyMetrics]
    rotation: RotationMetrics | None
    by_budget: dict[str, BudgetMetrics] | None = None
    generation: GenerationMetrics | None = None
    health: DiagnosticMetrics | None  # of scored choices
    warnings: list[DiagnosticWarning]
    num_truncated: int


@dataclass(frozen=True)
class RunStats:
    """Statistics of the attempt that finished a run."""

    num_resumed: int
    world_size: int
    timing: Timing
    execution: ExecutionRecord
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """The model, data and settings of a run."""

    run_id: str | None  # the hash of its identity; None for a run that is not saved
    split: str
    settings: SettingsRecord
    model: ModelRecord
    data: DataRecord
    grader: GraderRecord | None  # behind `accuracy`; None for scored choices
    identity: RunIdentity | None = field(default=None, repr=False)  # as in run.json


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(RunSpec, RunStats, RunMetrics):
    """The keys of results.json as attributes, and the lines of samples.jsonl."""

    samples: list[Sample] = field(default_factory=list)
    folder: Path | None = None
    regraded_from: GraderRecord | None = None  # the grader in `folder`, if that is another

    @property
    def metrics(self) -> dict[str, float]:
        """Return a flat dictionary for a logger, with keys such as `by_subset/astronomy`."""
        names = ("accuracy", "ci_low", "ci_high", "macro_accuracy", "accuracy_norm")
        values = {name: getattr(self, name) for name in (*names, "gold_bits_per_byte")}
        for group in ("readings", "by_budget", "by_config", "by_category", "by_subset"):
            metrics_by_name = getattr(self, group) or {}
            values |= {
                f"{group}/{name}": item["accuracy"] for name, item in metrics_by_name.items()
            }
        for group in ("rotation", "generation"):
            values |= {f"{group}/{key}": item for key, item in (getattr(self, group) or {}).items()}
        return {name: float(value) for name, value in values.items() if value is not None}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"samples": self.samples}  # they may be deferred

    def __repr__(self) -> str:
        return (
            f"<Result {self.model['name']} on {self.data['title']}: "
            f"{self.num_correct:g}/{self.num_examples} = {self.accuracy:.2%}>"
        )


class _DeferredField:
    """Replaces a field's value by the result of calling it on first use, if it is callable."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        if callable(value := vars(instance)[self._name]):
            value = vars(instance)[self._name] = value()
        return value

    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self._name] = value


Result.samples = _DeferredField("samples")  # type: ignore[assignment]


class TaskResult(NamedTuple):
    """The result of one task on one model. It can be an error only in a sweep."""

    task: str
    model: str
    result: Result | EvaluationError
