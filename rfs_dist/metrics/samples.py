"""Build a `Sample` for each example from its graded completions, and pool repeated rows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median, mode
from typing import Any

from rfs_dist.data import LETTERS, Example
from rfs_dist.grading import Grade, GradingItem
from rfs_dist.grading.registry import ALL_GRADERS, COMPLETION_GRADERS
from rfs_dist.reasoning import closes_unopened_block, find_answer_span, is_truncated_in_reasoning
from rfs_dist.records import (
    CompletionOutput,
    GenerationMetrics,
    GradedCompletion,
    GraderRecord,
    Sample,
)

MIN_TRUNCATED_LENGTH = 1000  # characters
MIN_UNOPENED_END_MARKER_FRACTION = 0.1  # of all completions; fewer are taken to be stray
VOTE_DESCRIPTIONS = {
    "pass_at_1": "a single sample",
    "majority": "the commonest answer",
    "pass_at_n": "any sample",
}


def describe_grader(name: str) -> str:
    """Return the description of a key of `Result.readings`, or `name` if it is unknown."""
    grader = ALL_GRADERS.get(name)
    return grader.description if grader else VOTE_DESCRIPTIONS.get(name, name)


def build_grader_record(name: str) -> GraderRecord:
    return GraderRecord(name=name, version=COMPLETION_GRADERS[name].version)


def list_common_graders(samples: Sequence[Sample]) -> list[str]:
    """Return the readings that all `samples` have. Some need per-token log-probabilities."""
    distinct_names = {tuple(sample.readings) for sample in samples}
    return [name for name in samples[0].readings if all(name in names for names in distinct_names)]


def merge_reasoning_samples(
    samples: Sequence[Sample], outputs: Sequence[CompletionOutput]
) -> Sample:
    """Merge one example's `samples`, each scored after the reasoning in one of `outputs`.

    The result has the scores of the first sample.
    """
    grades = [Grade(sample.prediction, sample.is_correct, sample.prediction) for sample in samples]
    if len(samples) == 1:
        return replace(samples[0], completions=_build_completions(outputs, grades))
    bits_per_byte = fmean(sample.gold_bits_per_byte or 0 for sample in samples)
    merged = replace(samples[0], gold_bits_per_byte=bits_per_byte, prediction_norm=None)
    return _attach_grades(merged, outputs, {"": grades}, has_repeats=True)


def build_ungraded_sample(example: Example, category: str | None, truncated: bool) -> Sample:
    return Sample(
        **get_example_fields(example, category),
        prediction="",
        scores=[],
        logprobs=[],
        num_tokens=[],
        truncated=truncated,
        predictions={},
        scores_by_reading={},
        gold_bits_per_byte=None,
    )


def mark_truncated_reasoning(
    outputs_by_example: list[list[CompletionOutput]], is_finish_known: bool
) -> list[list[CompletionOutput]]:
    """Flag the completions that ended inside their reasoning, when the prompts are unavailable.

    If some completions close a block that they did not open, the prompts opened it. One without a
    closing is then unfinished reasoning, unless it is too short to have reached a token limit.
    """
    texts = [output.text for outputs in outputs_by_example for output in outputs]
    closed_lengths = [len(text) for text in texts if closes_unopened_block(text)]
    min_length = max(MIN_TRUNCATED_LENGTH, median(closed_lengths or [0]) / 2)
    is_opened_by_prompt = len(closed_lengths) >= MIN_UNOPENED_END_MARKER_FRACTION * len(texts)
    is_usually_closed = 2 * len(closed_lengths) >= len(texts)

    def mark_output(output: CompletionOutput) -> CompletionOutput:
        if is_finish_known:
            may_be_truncated = output.finish == "length"
        else:
            may_be_truncated = is_usually_closed or len(output.text) >= min_length
        if is_truncated_in_reasoning(output.text) or (
            is_opened_by_prompt and may_be_truncated and not find_answer_span(output.text).start
        ):
            finish = output.finish if is_finish_known else "length"
            return replace(output, in_thought=True, finish=finish)
        return output

    return [list(map(mark_output, outputs)) for outputs in outputs_by_example]


def grade_samples(
    samples: Sequence[Sample],
    outputs_by_example: Sequence[Sequence[CompletionOutput]],
    grader_names: Sequence[str],
) -> tuple[list[Sample], int]:
    """Return `samples` with graded completions, and the number of grades that timed out.

    The first of `grader_names` gives the predictions and the timeout count.
    """
    rows = list(zip(samples, outputs_by_example, strict=True))
    items = [_build_grading_item(sample, output) for sample, outputs in rows for output in outputs]
    all_grades = {name: COMPLETION_GRADERS[name].grade(items) for name in grader_names}
    has_repeats = len(items) > len(samples)
    graded_samples, primary_grades, start = [], [], 0
    for sample, outputs in rows:
        end = start + len(outputs)
        grades_by_grader = {
            name: list(map(_restore_choice_order, grades[start:end], outputs, strict=True))
            for name, grades in all_grades.items()
        }
        graded_samples.append(_attach_grades(sample, outputs, grades_by_grader, has_repeats))
        primary_grades.append(grades_by_grader[grader_names[0]])
        start = end
    timeout_count = sum(grade.timed_out for grade in all_grades[grader_names[0]])
    return _vote_across_rows(graded_samples, primary_grades), timeout_count


def mark_repeated_rows(samples: list[Sample]) -> list[Sample]:
    """Set `pooled` if a question has several rows, which would otherwise add to its weight."""
    if len(_group_rows(samples)) == len(samples):
        return samples
    return [replace(sample, pooled=True) for sample in samples]


def pool_marked_rows(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Return one sample for each question if `samples` are `pooled`, and otherwise `samples`."""
    if not samples[0].pooled:
        return samples
    return [pool_rows([samples[index] for index in rows]) for rows in _group_rows(samples)]


def pool_rows(rows: Sequence[Sample]) -> Sample:
    """Merge the graded `rows` of one question, as if one row had all their completions."""
    counts = [len(row.completions or ()) for row in rows]
    completions = [completion for row in rows for completion in row.completions or ()]
    answers = [completion["answer"] for completion in completions if completion["answer"]]
    return replace(
        rows[0],
        prediction=mode(answers or [""]) if len(rows) > 1 else rows[0].prediction,
        completions=completions,
        credits={
            name: fmean([row.credit(name) for row in rows], counts) for name in rows[0].readings
        },
        pooled=False,
    )


def compute_generation_metrics(samples: Sequence[Sample], timeout_count: int) -> GenerationMetrics:
    """Count the completions of `samples` by outcome."""
    completions = [completion for sample in samples for completion in sample.completions or ()]
    incorrect = [completion for completion in completions if not completion["correct"]]
    # With --think the choices are scored however the reasoning ended, so no answer is cut off.
    cut_off_count = (
        0 if samples[0].scores else sum(item["finish"] == "length" for item in incorrect)
    )
    no_answer_count = sum(item["answer"] is None and item["finish"] == "stop" for item in incorrect)
    token_counts = [completion["num_tokens"] for completion in completions]
    return GenerationMetrics(
        num_completions=len(completions),
        num_correct=len(completions) - len(incorrect),
        num_cut_off=cut_off_count,
        num_without_answer=no_answer_count,
        num_wrong=len(incorrect) - cut_off_count - no_answer_count,
        num_at_limit=sum(completion["finish"] == "length" for completion in completions),
        num_ungraded=timeout_count,
        num_tokens=sum(token_counts),
        median_tokens=median(token_counts),
    )


def get_example_fields(example: Example, category: str | None) -> dict[str, Any]:
    """Return the fields of a `Sample` that do not depend on the model."""
    return {
        "subset": example.subset.name,
        "index": example.index,
        "gold": example.target,
        "question": example.question,
        "choices": list(example.choices),
        "config": example.subset.config or None,
        "category": category,
        "original": example.cluster_id,
    }


def _build_grading_item(sample: Sample, output: CompletionOutput) -> GradingItem:
    text_after_reasoning = ""
    if not output.in_thought:
        start, end, _ = find_answer_span(output.text)
        text_after_reasoning = output.text[start:end]
    target, choices = sample.gold, sample.choices
    if output.choice_order:
        choices = [choices[index] for index in output.choice_order]
        target = LETTERS[output.choice_order.index(LETTERS.index(target))]
    is_truncated = output.finish == "length"
    return GradingItem(
        output.text, text_after_reasoning, target, sample.question, choices, is_truncated
    )


def _restore_choice_order(grade: Grade, output: CompletionOutput) -> Grade:
    """Map the letter that the model was shown to that choice's letter in the sample."""
    if not output.choice_order:
        return grade
    original_indices = dict(zip(LETTERS, output.choice_order, strict=False))
    if grade.answer not in original_indices:
        return grade
    letter = LETTERS[original_indices[grade.answer]]
    return grade._replace(answer=letter, normalized_answer=letter)


def _attach_grades(
    sample: Sample,
    outputs: Sequence[CompletionOutput],
    grades_by_grader: dict[str, list[Grade]],
    has_repeats: bool,
) -> Sample:
    credits = {
        name: fmean([grade.correct for grade in grades])
        for name, grades in grades_by_grader.items()
    }
    primary_name, primary_grades = next(iter(grades_by_grader.items()))
    if has_repeats:
        pass_at_1 = credits.pop(primary_name)
        credits = {"pass_at_1": pass_at_1, **_compute_vote_credits(primary_grades), **credits}
    return replace(
        sample,
        prediction=_find_majority(primary_grades).answer or "",
        completions=_build_completions(outputs, primary_grades),
        credits=credits,
    )


def _vote_across_rows(samples: list[Sample], grades_by_row: list[list[Grade]]) -> list[Sample]:
    """If rows are samples of their question, give each row the vote over all of those."""
    groups, voted = _group_rows(samples), list(samples)
    if not samples[0].pooled and min(map(len, groups)) == 1:
        return samples
    for rows in groups:
        credits = _compute_vote_credits([grade for row in rows for grade in grades_by_row[row]])
        for row in rows:
            voted[row] = replace(samples[row], credits=(samples[row].credits or {}) | credits)
    return voted


def _group_rows(samples: Sequence[Sample]) -> list[list[int]]:
    """Return the indices of each question's rows. Each subset has its own questions."""
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        groups[sample.original or index, sample.subset, sample.question].append(index)
    return list(groups.values())


def _compute_vote_credits(grades: Sequence[Grade]) -> dict[str, float]:
    return {
        "majority": float(_find_majority(grades).correct),
        "pass_at_n": float(any(grade.correct for grade in grades)),
    }


def _find_majority(grades: Sequence[Grade]) -> Grade:
    """Return the earliest grade with the most frequent answer. A missing answer has no vote."""
    votes = Counter(grade.normalized_answer for grade in grades if grade.answer is not None)
    return max(grades, key=lambda grade: votes[grade.normalized_answer])


def _build_completions(
    outputs: Sequence[CompletionOutput], grades: Sequence[Grade]
) -> list[GradedCompletion]:
    completions = []
    for output, grade in zip(outputs, grades, strict=True):
        completion = GradedCompletion(
            text=output.text,
            answer=grade.answer,
            correct=grade.correct,
            num_tokens=output.num_tokens,
            finish=output.finish,
        )
        if output.in_thought:
            completion["in_reasoning"] = True
        if output.choice_order:
            completion["choice_order"] = output.choice_order
        completions.append(completion)
    return completions
