"""Upgrade the files of earlier formats in memory, so that other modules know only the current one.

Nothing here writes to disk, and every saved value is kept.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rfs_dist.config import GENERATION_DEFAULTS
from rfs_dist.errors import EvaluationError
from rfs_dist.fingerprint import compute_fingerprint
from rfs_dist.records import LogprobOutput, Result, RunIdentity, Sample, get_type_adapter
lazy from rfs_dist.data import LETTERS, Example, Subset, find_first_occurrences
lazy from rfs_dist.data.dataset import find_subject_group
lazy from rfs_dist.metrics.aggregation import (
    compute_grader_metrics,
    compute_mean_bits_per_byte,
    get_cluster_ids,
)
lazy from rfs_dist.metrics.diagnostics import compute_diagnostic_metrics
lazy from rfs_dist.metrics.table import ChoiceQuestions, ScoredExamples
lazy from rfs_dist.prompts.templates import PROTOCOLS
lazy from rfs_dist.tasks import mmlu
lazy from rfs_dist.tasks.registry import TASKS

FORMAT_VERSION = 3

type JsonObject = dict[str, Any]  # parsed, and not yet validated

_SETTINGS_ADDED_IN_FORMAT_2: JsonObject = {
    "tasks": [],
    "data_config": [],
    "random_sample": None,
    "seed": 0,
    "system": None,
    "kernels": "auto",
    "tokenizer": None,
    "base_model": None,
    "bos": None,
    "columns": None,
    "think": [],
    "max_memory": None,
    **GENERATION_DEFAULTS,
}
_SETTINGS_ADDED_IN_FORMAT_3: JsonObject = {
    "chat_template_kwargs": None,
    "shuffle_choices": False,
    "grader": None,
}
# Format 2 saved no prompt name, but each prompt had a different grader.
_FORMAT_2_PROMPT_BY_GRADER = {
    "boxed": "math500",
    "flexible": "gsm8k",
    "answer_is": "mmlu_pro",
    "last_letter": "choices",
    "first_letter": "book_letter",
}


@dataclass(frozen=True)
class RunHeader:
    """The content of run.json, whatever its format."""

    identity: RunIdentity
    run_id: str
    journal_run_ids: tuple[str | None, ...]  # the values of `run_id` in this run's journal lines
    # An earlier release wrote the run. Its results are never rewritten, so that it can still
    # read them, and its prompts may differ from today's under equal settings.
    is_legacy: bool


@dataclass(frozen=True)
class UpgradedResults:
    """The content of results.json and samples.jsonl in the current format."""

    summary: JsonObject
    samples: list[Sample]
    aggregated_samples: list[Sample]  # as they were when the metrics in `summary` were computed
    unverifiable_keys: tuple[str, ...] = ()  # of metrics that were computed by another method


def validate_format_version(directory: Path, content: JsonObject) -> None:
    if content["format_version"] > FORMAT_VERSION:
        raise EvaluationError(f"{directory} was written by a newer rfs_dist. Upgrade to read it.")


def upgrade_header(format_version: int, identity: RunIdentity) -> RunHeader:
    run_id = compute_fingerprint(identity)
    # Journal lines of format 1 have no run id, so they are trusted only beside their own run.json.
    journal_run_ids = (run_id, None) if format_version == 1 else (run_id,)
    return RunHeader(identity, run_id, journal_run_ids, format_version < FORMAT_VERSION)


def upgrade_settings(settings: JsonObject) -> JsonObject:
    """Return saved `settings` with defaults for the keys that their format lacked."""
    return _SETTINGS_ADDED_IN_FORMAT_2 | _SETTINGS_ADDED_IN_FORMAT_3 | settings


def upgrade_results(summary: JsonObject, lines: list[str], run_id: str | None) -> UpgradedResults:
    """Upgrade results.json (`summary`) and samples.jsonl (`lines`). `run_id` is from run.json."""
    format_version, sample_adapter = summary["format_version"], get_type_adapter(Sample)
    if format_version == 1:
        summary, rows = _upgrade_format_1(summary, list(map(json.loads, lines)), run_id)
        samples = list(map(sample_adapter.validate_python, rows))
    else:
        samples = list(map(sample_adapter.validate_json, lines))
    if format_version == FORMAT_VERSION:
        return UpgradedResults(summary, samples, samples)
    # Of the intervals of earlier formats, only Wilson's is still in use.
    uses_wilson = get_cluster_ids(samples) is None and summary["settings"]["repeats"] == 1
    unverifiable_keys = () if uses_wilson else ("ci_low", "ci_high")
    return UpgradedResults(*_upgrade_format_2(summary, samples), samples, unverifiable_keys)


def may_lack_reasoning_flags(result: Result) -> bool:
    """Return whether only the journal of `result` records which reasoning was unfinished."""
    # The release is tested, since `grade` saves such samples again in the current format.
    return bool(
        result.versions["rfs_dist"].startswith("0.2")
        and result.settings["chat"]
        and result.generation
        and result.generation["num_at_limit"]
    )


def _upgrade_format_1(
    summary: JsonObject, rows: list[JsonObject], run_id: str | None
) -> tuple[JsonObject, list[JsonObject]]:
    """Convert to format 2, deriving new values from the summed log-probabilities."""
    settings, data = summary["settings"], summary["data"]
    examples, outputs, categories = zip(*map(_parse_format_1_row, rows), strict=True)
    protocol = PROTOCOLS[settings["protocol"]]
    scored = ScoredExamples(
        ChoiceQuestions(examples, list(categories), protocol, settings["chat"]), outputs
    )
    samples, table = scored.build_samples(), scored.build_table()
    is_mmlu = data["title"] == mmlu.TASK.title
    added_data = {
        "task": mmlu.TASK.name,
        "subjects": summary["subsets"],
        "configs": [],
        "num_configs_offered": None,
        "num_subjects_scored": len(summary["subsets"]),
        "num_subjects_offered": len(mmlu.TASK.subjects) if is_mmlu else None,
        "num_drawn_from": None,
        "unused_columns": [],
        "unused_files": [],
        "preambles": {},
        "graders": [],
        "left_out": {},
        "num_corrected": 0,
    }
    added_execution = {"kernels": "torch", "why_not_triton": None, "fetched_bytes": 0}
    updates = {
        "run_id": run_id,
        "readings": compute_grader_metrics(table),
        "gold_bits_per_byte": compute_mean_bits_per_byte(table.bits_per_byte),
        "by_config": {},
        "health": summary["health"]
        | {"most_tokens": compute_diagnostic_metrics(table, protocol)["most_tokens"]},
        "execution": summary["execution"] | added_execution,
        "settings": settings | _SETTINGS_ADDED_IN_FORMAT_2,
        "model": summary["model"] | {"quantization": None},
        "data": data | added_data,
    }
    upgraded_rows = [
        vars(sample) | row | {"run_id": run_id} for sample, row in zip(samples, rows, strict=True)
    ]
    return summary | updates, upgraded_rows


def _parse_format_1_row(row: JsonObject) -> tuple[Example, LogprobOutput, str | None]:
    subject, target_index = row["subset"], LETTERS.index(row["gold"])
    return (
        Example(
            Subset(subject), row["index"], row["question"], tuple(row["choices"]), target_index
        ),
        LogprobOutput(0, row["logprobs"], row["num_tokens"], row["truncated"]),
        find_subject_group(subject, mmlu.TASK.groups),  # format 1 applied these to any data
    )


def _upgrade_format_2(
    summary: JsonObject, samples: list[Sample]
) -> tuple[JsonObject, list[Sample]]:
    """Convert to format 3, linking duplicate rows so that comparisons count them once."""
    data = summary["data"]
    grader_name = next(iter(data["graders"]), None)
    updates = {
        "grader": grader_name and {"name": grader_name, "version": 1},
        "data": data | {"prompt": grader_name and _FORMAT_2_PROMPT_BY_GRADER[grader_name]},
        "settings": summary["settings"] | _SETTINGS_ADDED_IN_FORMAT_3,
    }
    if data["title"] not in {task.title for task in TASKS.values()}:
        keys = [(item.config, item.question, tuple(item.choices), item.gold) for item in samples]
        samples = [
            sample
            if first is None or sample.original
            else replace(sample, original=f"{samples[first].subset}/{samples[first].index}")
            for sample, first in zip(samples, find_first_occurrences(keys), strict=True)
        ]
    return summary | updates, samples
