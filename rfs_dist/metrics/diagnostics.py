"""Detect signs that an accuracy measures something other than knowledge.

The warnings' text is saved in results.json, so rewording one makes finished runs save again.
"""

from collections.abc import Sequence
from itertools import compress
from math import exp
from statistics import fmean, median

import numpy as np

from rfs_dist.data import LETTERS
from rfs_dist.metrics.statistics import compute_wilson_interval
from rfs_dist.metrics.table import ChoiceColumns, Floats, SampleTable
from rfs_dist.prompts.templates import EvalProtocol
from rfs_dist.records import (
    CalibrationBin,
    DiagnosticMetrics,
    DiagnosticWarning,
    GenerationMetrics,
    LengthBiasCounts,
    Sample,
    SettingsRecord,
)
from rfs_dist.requests import Indices
from rfs_dist.tasks.registry import TASKS

MIN_SAMPLE_COUNT = 20  # to detect a bias
SINGLE_LETTER_THRESHOLD = 0.85  # fraction of predictions
MAX_UNANSWERED_FRACTION = 0.05  # of completions
MAX_TIED_FRACTION = 0.01
MIN_LETTER_PROBABILITY = 0.05
BIAS_THRESHOLD = 0.2  # by which a choice's frequency as prediction exceeds that as target
CALIBRATION_BIN_COUNT = 10
LETTER_BIAS_CAUSE = (
    "It is too small for lettered choices, or the prompt is not in the form it knows."
)


def compute_diagnostic_metrics(table: SampleTable, protocol: EvalProtocol) -> DiagnosticMetrics:
    """Compute the bias and calibration statistics of multiple-choice questions."""
    assert table.scored
    targets, predictions, _, scores, logprobs, token_counts = table.scored
    sample_count, letters = len(scores), LETTERS[: scores.shape[1]]
    prediction_counts, target_counts, correct_counts = (
        dict(zip(letters, np.bincount(indices, minlength=len(letters)).tolist(), strict=True))
        for indices in (predictions, targets, targets[predictions == targets])
    )
    bins = _compute_calibration_bins(table.scored)
    bin_errors = (
        item["num_examples"] * abs(item["accuracy"] - item["confidence"]) for item in bins
    )
    letter_probability = None
    # The book's protocols put a second space before the letter, which makes any letter improbable.
    if (
        protocol.prompt_template.answers_with_letter_alone
        and protocol.token_boundary_rule == "lm_eval"
    ):
        letter_probability = median(_sum_exponentials(logprobs).tolist())
    character_counts = table.questions.character_counts
    return {
        "predicted_share": {letter: prediction_counts[letter] / sample_count for letter in letters},
        "gold_share": {letter: target_counts[letter] / sample_count for letter in letters},
        "recall_by_gold": {
            letter: correct_counts[letter] / target_counts[letter]
            for letter in letters
            if target_counts[letter]
        },
        "num_tied": _count_ties(scores, table.questions.choices),
        "median_letter_probability": letter_probability,
        "num_truncated": table.truncated_count,
        "longest_choice": measure_length_bias(character_counts, predictions, targets),
        "most_tokens": measure_length_bias(token_counts, predictions, targets),
        "calibration_error": sum(bin_errors) / sample_count,
        "calibration_bins": bins,
    }


def measure_length_bias(
    lengths: Floats, predictions: Indices, targets: Indices
) -> LengthBiasCounts:
    """Count how often a uniquely longest choice is the prediction, and how often the target."""
    is_longest = lengths == lengths.max(1, keepdims=True)
    rows = (is_longest.sum(1) == 1) & (np.isfinite(lengths).sum(1) > 1)
    longest_choices = is_longest.argmax(1)[rows]
    return LengthBiasCounts(
        num_examples=len(longest_choices),
        num_predicted=int((predictions[rows] == longest_choices).sum()),
        num_gold=int((targets[rows] == longest_choices).sum()),
    )


def is_imported_run(settings: SettingsRecord) -> bool:
    """Return whether `grade` read the run's completions from a file, so that no model ran."""
    return settings["protocol"] == "generate" and settings["max_new_tokens"] is None


def run_diagnostics(
    table: SampleTable,
    samples: Sequence[Sample],
    metrics: DiagnosticMetrics | None,
    generation: GenerationMetrics | None,
    settings: SettingsRecord,
) -> list[DiagnosticWarning]:
    """`samples` are needed only for generated answers."""
    sample_count = len(table.credits)
    warnings = [_check_prompt_truncation(table, generation is not None, settings)]
    if metrics:
        warnings += [
            _check_single_letter_bias(metrics, sample_count, settings)
            or _check_letter_bias(metrics, sample_count, settings),
            _check_ties(metrics, sample_count),
            _check_letter_probability(metrics, settings),
            _check_length_bias(metrics, settings),
        ]
    elif generation:
        warnings += [
            _check_token_limit(generation, samples, settings),
            _check_missing_answers(generation, samples, settings),
            _check_grader_timeouts(generation),
        ]
    return [warning for warning in warnings if warning]


def _check_prompt_truncation(
    table: SampleTable, has_completions: bool, settings: SettingsRecord
) -> DiagnosticWarning | None:
    if not (truncated_count := table.truncated_count):
        return None
    return DiagnosticWarning(
        check="cut_prompts",
        observed=f"{truncated_count:,} of {len(table.credits):,} prompts were cut from the left.",
        cause="They are longer than the model's context"
        + (", less the tokens kept for the reply." if has_completions else "."),
        remedy=("Use fewer --shots, or compare" if settings["shots"] else "Compare")
        + " only with runs that have the same context length.",
    )


def _check_single_letter_bias(
    metrics: DiagnosticMetrics, sample_count: int, settings: SettingsRecord
) -> DiagnosticWarning | None:
    letter, predicted_fraction = max(metrics["predicted_share"].items(), key=lambda item: item[1])
    target_fraction = metrics["gold_share"][letter]
    threshold = max(SINGLE_LETTER_THRESHOLD, target_fraction + BIAS_THRESHOLD)
    if sample_count < MIN_SAMPLE_COUNT or predicted_fraction < threshold:
        return None
    return DiagnosticWarning(
        check="one_letter",
        observed=f"The model answers {letter} to {predicted_fraction:.0%} of the questions. "
        f"Always answering {letter} scores {target_fraction:.2%}.",
        cause=LETTER_BIAS_CAUSE,
        remedy=_suggest_cloze(settings),
    )


def _check_letter_bias(
    metrics: DiagnosticMetrics, sample_count: int, settings: SettingsRecord
) -> DiagnosticWarning | None:
    """Test the combined frequency of all letters that are predicted more often than correct."""
    predicted, targets = metrics["predicted_share"], metrics["gold_share"]
    letters = [letter for letter in predicted if predicted[letter] > targets[letter]]
    predicted_fraction = sum(predicted[letter] for letter in letters)
    target_fraction = sum(targets[letter] for letter in letters)
    ci_low, _ = compute_wilson_interval(min(predicted_fraction, 1) * sample_count, sample_count)
    if sample_count < MIN_SAMPLE_COUNT or ci_low < target_fraction + BIAS_THRESHOLD:
        return None
    pronoun = "that" if len(letters) == 1 else "one of those"
    return DiagnosticWarning(
        check="few_letters",
        observed=f"The model answers {' or '.join(letters)} to {predicted_fraction:.0%} of the "
        f"questions, where the key is {pronoun} on {target_fraction:.0%}.",
        cause=LETTER_BIAS_CAUSE,
        remedy=_suggest_cloze(settings),
    )


def _check_ties(metrics: DiagnosticMetrics, sample_count: int) -> DiagnosticWarning | None:
    if metrics["num_tied"] <= MAX_TIED_FRACTION * sample_count:
        return None
    return DiagnosticWarning(
        check="ties",
        observed=f"The best choices tie exactly on {metrics['num_tied']:,} of {sample_count:,} "
        "questions, and the first of them is taken.",
        cause="The output has collapsed, or the tokenizer maps the choices to the same tokens.",
        remedy="Check the head's weights, and the tokens that --show_prompt shows.",
    )


def _check_letter_probability(
    metrics: DiagnosticMetrics, settings: SettingsRecord
) -> DiagnosticWarning | None:
    probability = metrics["median_letter_probability"]
    if probability is None or probability >= MIN_LETTER_PROBABILITY:
        return None
    return DiagnosticWarning(
        check="no_letter_probability",
        observed=f"All the letters together typically get {probability:.2%} of the probability.",
        cause="The model wants to write something else: a wrong template, an open think block.",
        remedy=f"Try {_suggest_prompt_flags(settings)}"
        + ("; check --which_model." if settings["which_model"] else "."),
    )


def _check_length_bias(
    metrics: DiagnosticMetrics, settings: SettingsRecord
) -> DiagnosticWarning | None:
    counts = metrics["most_tokens"]
    sample_count = counts["num_examples"]
    if sample_count < MIN_SAMPLE_COUNT:
        return None
    target_fraction = counts["num_gold"] / sample_count
    ci_low, _ = compute_wilson_interval(counts["num_predicted"], sample_count)
    if ci_low < target_fraction + BIAS_THRESHOLD:
        return None
    return DiagnosticWarning(
        check="longest_choice",
        observed="The model picks the choice with the most tokens "
        f"{counts['num_predicted'] / sample_count:.0%} of the time, and it is right "
        f"{target_fraction:.0%} of the time.",
        cause="A mean over tokens rewards long answers, whose later tokens are copied with ease.",
        remedy="Go by the sum reading, or compare with --protocol letter."
        if settings["protocol"] == "cloze"
        else "Go by the letter reading, which is one token for each choice. If that is near "
        "chance too, use --protocol cloze.",
    )


def _check_token_limit(
    generation: GenerationMetrics, samples: Sequence[Sample], settings: SettingsRecord
) -> DiagnosticWarning | None:
    cut_off_count, completion_count = generation["num_cut_off"], generation["num_completions"]
    if cut_off_count <= MAX_UNANSWERED_FRACTION * completion_count:
        return None
    remedies = ["Read some in the report."]
    if not is_imported_run(settings):
        token_counts = [
            completion["num_tokens"]
            for sample in samples
            for completion in sample.completions or ()
            if completion["finish"] == "length"
        ]
        if median(token_counts) < (settings["max_new_tokens"] or 0):
            remedies.append("They filled the model's context, so no flag gives them more tokens.")
        else:
            remedies.append("If they are unfinished, raise --max_new_tokens.")
        if not settings["temperature"]:
            remedies.append("If they loop, add --temperature 0.6.")
        if not settings["chat"]:
            remedies.append(f"If they run on, add {_suggest_prompt_flags(settings)}.")
    return DiagnosticWarning(
        check="cut_off",
        observed=f"{cut_off_count:,} of {completion_count:,} replies reached the limit without "
        "the right answer.",
        cause="The model needs more tokens, repeats itself, or does not know when to stop.",
        remedy=" ".join(remedies),
    )


def _check_missing_answers(
    generation: GenerationMetrics, samples: Sequence[Sample], settings: SettingsRecord
) -> DiagnosticWarning | None:
    missing_count = generation["num_without_answer"]
    if missing_count <= MAX_UNANSWERED_FRACTION * generation["num_completions"]:
        return None
    completions = (completion for sample in samples for completion in sample.completions or ())
    if is_imported_run(settings):
        remedy = "Read some in the report."
    elif any(item.get("in_reasoning") and item["finish"] == "stop" for item in completions):
        remedy = (
            "Some ended without closing their reasoning. If the model never does, add --think 0."
        )
    else:
        remedy = f"Try {_suggest_prompt_flags(settings)}."
        if samples[0].choices:
            remedy += " --think in place of this protocol loses no answer."
    return DiagnosticWarning(
        check="no_answer",
        observed=f"{missing_count:,} of {generation['num_completions']:,} replies ended with no "
        "answer to extract.",
        cause="The model does not keep to the form that it is asked for.",
        remedy=remedy,
    )


def _check_grader_timeouts(generation: GenerationMetrics) -> DiagnosticWarning | None:
    if not generation["num_ungraded"]:
        return None
    return DiagnosticWarning(
        check="ungraded",
        observed=f"The grader ran out of time or memory on {generation['num_ungraded']:,} "
        "answers, which count as wrong.",
        cause="They, or their keys, are too large to work out, as a tower of powers is.",
        remedy="Read them in samples.jsonl.",
    )


def _suggest_prompt_flags(settings: SettingsRecord) -> str:
    """Name the flags that this run does not have yet, and that its protocol and task accept."""
    supports_shots = not settings["protocol"].startswith("book") and all(
        task.shot_split for name, task in TASKS.items() if name in settings["tasks"]
    )
    chat_flag = "--no_chat" if settings["chat"] else "--chat"
    return f"{chat_flag} or --shots 5" if supports_shots and not settings["shots"] else chat_flag


def _suggest_cloze(settings: SettingsRecord) -> str:
    if settings["protocol"] == "cloze":
        return "The model sees no letters, so check for ties and for sorted choices."
    return "Use --protocol cloze, which shows no letters."


def _count_ties(scores: Floats, choices: Sequence[Sequence[str]]) -> int:
    is_best = scores == scores.max(1, keepdims=True)
    # Under cloze, duplicate choices tie whatever the model, so they count as one.
    rows = np.flatnonzero(is_best.sum(1) > 1).tolist()
    return sum(len(set(compress(choices[row], is_best[row]))) > 1 for row in rows)


def _compute_calibration_bins(scored: ChoiceColumns) -> list[CalibrationBin]:
    """Bin the questions by confidence, which is the maximum of a softmax over their scores."""
    confidences = 1 / _sum_exponentials(scored.scores - scored.scores.max(1, keepdims=True))
    bins = np.minimum((confidences * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    is_correct = scored.predictions == scored.targets
    return [
        {
            "confidence": fmean(confidences[rows].tolist()),
            "accuracy": fmean(is_correct[rows].tolist()),
            "num_examples": int(rows.sum()),
        }
        for rows in bins == np.unique(bins)[:, None]
    ]


def _sum_exponentials(matrix: Floats) -> Floats:
    """Reduce each row. NumPy's rounding depends on the CPU, and saved metrics must not."""
    columns = [map(exp, column) for column in matrix.T.tolist()]
    return np.fromiter(map(sum, zip(*columns, strict=True)), np.float64)
