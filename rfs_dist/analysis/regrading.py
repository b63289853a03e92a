"""Grade a run's saved completions again, so that runs are never compared across graders."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rfs_dist.errors import EvaluationError
from rfs_dist.grading.registry import COMPLETION_GRADERS, DEFAULT_GRADERS, order_graders
from rfs_dist.metrics.aggregation import compute_run_metrics
from rfs_dist.metrics.samples import build_grader_record, grade_samples, mark_truncated_reasoning
from rfs_dist.prompts.templates import PROTOCOLS
from rfs_dist.records import (
    CompletionOutput,
    GenerationRecord,
    GradedCompletion,
    GraderRecord,
    Result,
)
from rfs_dist.storage.journal import read_journal
from rfs_dist.storage.migrations import may_lack_reasoning_flags
from rfs_dist.storage.run_files import JOURNAL_DIRECTORY

logger = logging.getLogger(__name__)


def regrade_result(result: Result, grader_name: str | None = None) -> Result:
    """Return `result` as graded by `grader_name`, by default `math` or `last_letter`."""
    if result.grader is None:
        raise EvaluationError(
            f"{result.folder or result.model['name']} scored choices by their log-probabilities, "
            "so it has no completions to grade."
        )
    saved_names = [name for name in result.data["graders"] if name in COMPLETION_GRADERS]
    if not saved_names:
        raise EvaluationError(f"{result.folder} has the unknown grader {result.grader['name']!r}.")
    default_name = DEFAULT_GRADERS[COMPLETION_GRADERS[saved_names[0]].is_multiple_choice]
    names = order_graders(grader_name or default_name, saved_names)
    samples, timeout_count = grade_samples(result.samples, _load_completions(result), names)
    protocol = PROTOCOLS[result.settings["protocol"]]
    metrics = compute_run_metrics(
        samples, protocol, result.settings, result.by_category, timeout_count
    )
    return replace(
        result,
        **vars(metrics),
        samples=samples,
        grader=build_grader_record(names[0]),
        data=result.data | {"graders": list(names)},
        regraded_from=result.regraded_from or result.grader,
    )


def align_graders(results: Sequence[Result]) -> list[Result]:
    """Give the runs of each protocol one grader: the default if any has it, else the last run's."""
    aligned = list(results)
    groups: dict[tuple[str, bool], dict[int, GraderRecord]] = defaultdict(dict)
    for index, result in enumerate(results):
        if result.grader and (grader := COMPLETION_GRADERS.get(result.grader["name"])):
            groups[result.settings["protocol"], grader.is_multiple_choice][index] = result.grader
    for (_, is_multiple_choice), record_by_index in groups.items():
        records = list(record_by_index.values())
        if all(record == records[0] for record in records):
            continue
        names, default_name = (
            [record["name"] for record in records],
            DEFAULT_GRADERS[is_multiple_choice],
        )
        name = default_name if default_name in names else names[-1]
        for index, record in record_by_index.items():
            if record != build_grader_record(name):
                aligned[index] = regrade_result(results[index], name)
    return aligned


def _load_completions(result: Result) -> list[list[CompletionOutput]]:
    """Return each sample's completions from the journal, or from the samples if it was deleted."""
    outputs = []
    if result.folder:
        outputs = read_journal(result.folder / JOURNAL_DIRECTORY, [result.run_id])
    completions_by_index = {
        output.position: output.replies
        for output in outputs
        if isinstance(output, GenerationRecord)
    }
    if len(completions_by_index) == len(result.samples):
        return [completions_by_index[index] for index in range(len(result.samples))]
    if may_lack_reasoning_flags(result):
        logger.warning(
            "%s has no journal, so unfinished reasoning is recognised by its text alone.",
            result.folder,
        )
    completions = [
        list(map(_build_completion_output, sample.completions or ())) for sample in result.samples
    ]
    return mark_truncated_reasoning(completions, is_finish_known=True)


def _build_completion_output(completion: GradedCompletion) -> CompletionOutput:
    return CompletionOutput(
        completion["text"],
        completion["num_tokens"],
        completion["finish"],
        completion.get("in_reasoning", False),
        choice_order=completion.get("choice_order"),
    )
