"""Paired comparisons of two runs or of a sweep, and the release gate.

The fields of the dataclasses here are the keys of `compare --json`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import fmean
from typing import Literal, NamedTuple

from scipy.special import log_softmax

from rfs_dist.analysis import verdicts
from rfs_dist.analysis.regrading import align_graders
from rfs_dist.data import LETTERS
from rfs_dist.errors import EvaluationError
from rfs_dist.metrics.aggregation import (
    compute_accuracy,
    compute_mean_bits_per_byte,
    get_cluster_ids,
)
from rfs_dist.metrics.samples import list_common_graders, pool_rows
from rfs_dist.metrics.statistics import (
    SIGNIFICANCE_LEVEL,
    ClusterIds,
    apply_holm_correction,
    compare_paired_means,
    compare_paired_proportions,
    estimate_sample_size,
)
from rfs_dist.records import Result, Sample
from rfs_dist.storage.comparability import (
    SettingDifferences,
    find_differing_settings,
    find_prompt_differences,
)


class SamplePair(NamedTuple):
    a: Sample
    b: Sample


@dataclass(frozen=True)
class Difference:
    """The accuracy of run B minus that of run A, as a fraction."""

    num_examples: int
    accuracy_a: float
    accuracy_b: float
    num_gained: int  # wrong in A and right in B; with --repeats, more often right in B
    num_lost: int
    difference: float
    ci_low: float
    ci_high: float
    p_value: float


@dataclass(frozen=True)
class AdjustedDifference(Difference):
    """A difference with its p-value adjusted for multiple comparisons."""

    p_holm: float

    @property
    def is_significant(self) -> bool:
        return self.p_holm < SIGNIFICANCE_LEVEL


@dataclass(frozen=True)
class BitsPerByteDifference:
    """B minus A in `gold_bits_per_byte`. A negative value means that B fits the targets better."""

    mean_a: float
    mean_b: float
    difference: float
    ci_low: float
    ci_high: float
    standard_error: float
    p_value: float


@dataclass(frozen=True)
class ChangedExample:
    """A question whose credit differs between the runs."""

    subset: str
    index: int  # in run B
    gained: bool
    gold: str
    prediction_a: str
    prediction_b: str
    question: str


@dataclass(frozen=True)
class Gate:
    """A non-inferiority test: it passes if B is shown to be less than `max_drop` below A."""

    max_drop: float  # as a fraction
    passed: bool
    outcome: Literal["passed", "worse", "undecided"]
    # If undecided: the number of questions that would decide, given `assumed_difference`.
    num_needed: int | None = None
    assumed_difference: float | None = None


@dataclass(frozen=True, repr=False)
class Comparison(Difference):
    verdict: str
    run_a: str
    run_b: str
    num_only_in_a: int
    num_only_in_b: int
    differing_settings: SettingDifferences
    # If either of these is true, the tests treat each question as one cluster.
    repeats_across_languages: bool  # or across duplicate rows
    has_repeats: bool
    # The next three need runs of one protocol, and the third needs equal `chat` settings.
    readings: dict[str, Difference]
    readings_disagree: bool
    gold_bits_per_byte: BitsPerByteDifference | None
    by_config: dict[str, AdjustedDifference]
    by_subset: dict[str, AdjustedDifference]
    flipped: list[ChangedExample]
    # The next two need runs of one protocol, and the second needs scored choices.
    agreement: float | None  # the fraction of questions with equal predictions
    divergence: float | None  # the mean KL divergence of B's choices from A's, in nats
    gate: Gate | None
    notes: list[str]  # on runs that were graded again

    def __repr__(self) -> str:
        return f"<Comparison: {self.verdict}>"


@dataclass(frozen=True)
class CheckpointComparison:
    accuracy: float  # on the questions that all runs have
    against_baseline: AdjustedDifference | None
    against_previous: AdjustedDifference | None


@dataclass(frozen=True, repr=False)
class SweepComparison:
    verdict: str
    best: str  # the checkpoint with the highest accuracy; the baseline wins a tie
    baseline: str
    challenger: str  # the first with the highest accuracy apart from the baseline
    num_examples: int
    num_tests: int
    checkpoints: dict[str, CheckpointComparison]
    notes: list[str]

    def __repr__(self) -> str:
        return f"<SweepComparison: {self.verdict}>"


def compare_runs(a: Result, b: Result, max_drop: float | None = None) -> Comparison:
    """Compare the runs on their shared questions. The fraction `max_drop` adds a gate."""
    a, b = align_graders([a, b])
    samples_a, samples_b = index_samples([a, b])
    pairs = pair_samples(samples_a, samples_b)
    row_counts = len(samples_a), len(samples_b)
    if not pairs:
        raise EvaluationError("These runs have no question in common, so they cannot be compared.")
    cluster_ids, gate = get_cluster_ids([pair.b for pair in pairs]), None
    if max_drop is not None:
        _validate_gate_runs(a, b, len(pairs), row_counts)
        credit_differences = [pair.b.credit() - pair.a.credit() for pair in pairs]
        gate = evaluate_gate(credit_differences, cluster_ids, max_drop)

    readings, bits_per_byte, agreement, divergence = {}, None, None, None
    if a.settings["protocol"] == b.settings["protocol"]:
        grader_names = list_common_graders([sample for pair in pairs for sample in pair])
        readings = {name: _compare_pairs(pairs, name) for name in grader_names}
        # In chat a target has no leading space, which changes its length in bytes.
        if a.settings["chat"] == b.settings["chat"]:
            bits_per_byte = _compare_bits_per_byte(pairs, cluster_ids)
        if all(pair.a.choices == pair.b.choices for pair in pairs):
            agreement = fmean(pair.a.prediction == pair.b.prediction for pair in pairs)
            divergence = _compute_kl_divergence(pairs)

    overall, setting_differences = _compare_pairs(pairs), find_differing_settings(a, b)
    verdict = verdicts.format_pair_verdict(
        difference=overall.difference,
        is_significant=get_significant_sign(overall) != 0,
        example_count=len(pairs),
        flip_count=overall.num_gained + overall.num_lost,
        setting_differences=setting_differences,
        has_same_weights=_has_same_weights(a, b),
        has_same_prompts=not find_prompt_differences(a, b),
    )
    return Comparison(
        **vars(overall),
        verdict=verdict,
        run_a=str(a.folder or a.model["name"]),
        run_b=str(b.folder or b.model["name"]),
        num_only_in_a=len(samples_a) - len(pairs),
        num_only_in_b=len(samples_b) - len(pairs),
        differing_settings=setting_differences,
        repeats_across_languages=cluster_ids is not None,
        has_repeats=max(a.settings["repeats"], b.settings["repeats"]) > 1,
        readings=readings,
        readings_disagree=len(set(map(get_significant_sign, readings.values()))) > 1,
        gold_bits_per_byte=bits_per_byte,
        by_config=_compare_groups(pairs, "config"),
        by_subset=_compare_groups(pairs, "subset"),
        flipped=[
            _build_changed_example(*pair) for pair in pairs if pair.a.credit() != pair.b.credit()
        ],
        agreement=agreement,
        divergence=divergence,
        gate=gate,
        notes=verdicts.format_pair_notes(a, b),
    )


def compare_sweep(runs: Mapping[str, Result], baseline: str) -> SweepComparison:
    """Compare each of `runs` with the one labeled `baseline`, and with its predecessor."""
    indexed = dict(zip(runs, index_samples(list(runs.values())), strict=True))
    samples = _select_shared_samples(indexed, baseline)
    shared_count, cluster_ids = len(samples[baseline]), get_cluster_ids(samples[baseline])
    credits = {label: [sample.credit() for sample in samples[label]] for label in runs}
    # Without rounding, the summation order of fractional credits would break ties.
    accuracies = {label: round(sum(credits[label]), 9) / shared_count for label in runs}

    other_labels = [label for label in runs if label != baseline]
    label_pairs = dict.fromkeys([*((baseline, label) for label in other_labels), *pairwise(runs)])
    tests = _adjust_p_values(
        {(a, b): _compare_credits(credits[a], credits[b], cluster_ids) for a, b in label_pairs}
    )
    consecutive_tests = {b: tests[a, b] for a, b in pairwise(runs)}
    checkpoints = {
        label: CheckpointComparison(
            accuracies[label], tests.get((baseline, label)), consecutive_tests.get(label)
        )
        for label in runs
    }

    challenger = max(other_labels, key=accuracies.__getitem__)
    best = max([baseline, challenger], key=accuracies.__getitem__)
    challenger_test, best_metrics = tests[baseline, challenger], compute_accuracy(samples[best])
    verdict = verdicts.format_sweep_verdict(
        baseline=baseline,
        challenger=challenger,
        accuracies=(challenger_test.accuracy_a, challenger_test.accuracy_b),
        difference=challenger_test.difference,
        is_significant=challenger_test.is_significant,
        has_same_prompts=not any(
            find_prompt_differences(runs[baseline], runs[label]) for label in other_labels
        ),
        chance=best_metrics["chance"],
        is_above_chance=best_metrics["ci_low"] > best_metrics["chance"],
        regressions={
            label: test.difference
            for label, test in consecutive_tests.items()
            if test.is_significant and test.difference < 0
        },
    )
    return SweepComparison(
        verdict=verdict,
        best=best,
        baseline=baseline,
        challenger=challenger,
        num_examples=shared_count,
        num_tests=len(tests),
        checkpoints=checkpoints,
        notes=verdicts.format_sweep_notes(
            runs, baseline, shared_count, max(map(len, indexed.values()))
        ),
    )


def evaluate_gate(differences: Sequence[float], cluster_ids: ClusterIds, max_drop: float) -> Gate:
    """Test `differences`, each question's credit in B minus that in A, against `-max_drop`."""
    estimate, p_value = compare_paired_proportions(differences, cluster_ids)
    if estimate.low > -max_drop:
        return Gate(max_drop, True, "passed")
    if estimate.high < -max_drop:
        return Gate(max_drop, False, "worse")
    # An insignificant difference is unreliable, so the sample size for equal models comes first.
    candidates = [0.0, estimate.value] if p_value >= SIGNIFICANCE_LEVEL else [estimate.value]
    for assumed_difference in candidates:
        effect_size = abs(assumed_difference + max_drop)
        if effect_size > 1e-9:
            sample_size = estimate_sample_size(differences, cluster_ids, effect_size)
            if sample_size > len(differences):
                return Gate(max_drop, False, "undecided", sample_size, assumed_difference)
    return Gate(max_drop, False, "undecided")


def get_significant_sign(test: Difference | BitsPerByteDifference) -> int:
    """Return the sign of the difference if it is significant, and otherwise 0."""
    return 0 if test.p_value >= SIGNIFICANCE_LEVEL else 1 if test.difference > 0 else -1


def index_samples(results: Sequence[Result]) -> list[dict[object, Sample]]:
    """Return each run's samples by a key that is equal for the same question in any of `results`.

    The key is the content, since a data file may have been edited, reordered or renamed. Duplicate
    questions are matched in their order of occurrence. Generated duplicates are samples of one
    question, so they are pooled into one in a graded file, or if their numbers differ between runs.
    """
    includes_subset = any(len(result.subsets) > 1 for result in results)
    is_shuffled = any(result.settings["shuffle_choices"] for result in results)

    def get_content(sample: Sample) -> object:
        choices, target = sample.choices, sample.gold
        if is_shuffled and choices:
            choices, target = sorted(choices), choices[LETTERS.index(target)]
        return includes_subset and sample.subset, sample.question, tuple(choices), target

    contents = [list(map(get_content, result.samples)) for result in results]
    should_pool = any(result.samples[0].pooled for result in results) or any(
        first[key] != second[key]
        for first, second in combinations(map(Counter, contents), 2)
        for key in first.keys() & second.keys()
    )

    def index_run(samples: list[Sample], keys: list[object]) -> dict[object, Sample]:
        rows: dict[object, list[Sample]] = defaultdict(list)
        indexed: dict[object, Sample] = {}
        for key, sample in zip(keys, samples, strict=True):
            indexed[key, len(rows[key])] = sample
            rows[key].append(sample)
        if not (should_pool and samples[0].completions):
            return indexed
        return {(key, 0): pool_rows(group) for key, group in rows.items()}

    return list(map(index_run, (result.samples for result in results), contents, strict=True))


def pair_samples(
    samples_a: Mapping[object, Sample], samples_b: Mapping[object, Sample]
) -> list[SamplePair]:
    """Return the samples of the questions in both results of `index_samples`, in B's order."""
    return [
        SamplePair(samples_a[key], sample) for key, sample in samples_b.items() if key in samples_a
    ]


def _select_shared_samples(
    indexed: Mapping[str, Mapping[object, Sample]], baseline: str
) -> dict[str, list[Sample]]:
    """Return each run's samples of the questions that all have, in the order of `baseline`."""
    keys = [key for key in indexed[baseline] if all(key in samples for samples in indexed.values())]
    if not keys:
        raise EvaluationError("No question is in all of these runs, so they cannot be compared.")
    return {label: [samples[key] for key in keys] for label, samples in indexed.items()}


def _validate_gate_runs(
    a: Result, b: Result, shared_count: int, row_counts: tuple[int, int]
) -> None:
    """Raise where a comparison would only add a caveat, since scripts read just the exit status."""
    if not _has_same_weights(a, b) and (differences := find_prompt_differences(a, b)):
        raise EvaluationError(
            "A gate needs models that were asked alike, and these differ in "
            f"{verdicts.describe_setting_differences(differences)}. Score both with the same flags."
        )
    is_subsample = (
        shared_count == min(row_counts)
        and set(a.data["subjects"]) == set(b.data["subjects"])
        and set(a.data["configs"]) == set(b.data["configs"])
    )
    if shared_count < max(a.num_examples, b.num_examples) and not is_subsample:
        raise EvaluationError(
            "A gate needs the same questions, or a sample of them, and these share "
            f"{shared_count:,} of A's {a.num_examples:,} and B's {b.num_examples:,}. Score both on "
            "the same subsets."
        )


def _has_same_weights(a: Result, b: Result) -> bool:
    return a.model["fingerprint"] is not None and a.model["fingerprint"] == b.model["fingerprint"]


def _compare_credits(
    credits_a: Sequence[float], credits_b: Sequence[float], cluster_ids: ClusterIds
) -> Difference:
    differences = [b - a for a, b in zip(credits_a, credits_b, strict=True)]
    estimate, p_value = compare_paired_proportions(differences, cluster_ids)
    return Difference(
        num_examples=len(differences),
        accuracy_a=fmean(credits_a),
        accuracy_b=fmean(credits_b),
        num_gained=sum(difference > 0 for difference in differences),
        num_lost=sum(difference < 0 for difference in differences),
        difference=estimate.value,
        ci_low=estimate.low,
        ci_high=estimate.high,
        p_value=p_value,
    )


def _compare_pairs(pairs: list[SamplePair], reading: str | None = None) -> Difference:
    return _compare_credits(
        [pair.a.credit(reading) for pair in pairs],
        [pair.b.credit(reading) for pair in pairs],
        get_cluster_ids([pair.b for pair in pairs]),
    )


def _compare_groups(
    pairs: list[SamplePair], field_name: Literal["subset", "config"]
) -> dict[str, AdjustedDifference]:
    groups = defaultdict(list)
    for pair in pairs:
        if (name := getattr(pair.b, field_name)) is not None:
            groups[name].append(pair)
    return _adjust_p_values({name: _compare_pairs(group) for name, group in groups.items()})


def _adjust_p_values[Key](tests: dict[Key, Difference]) -> dict[Key, AdjustedDifference]:
    p_values = apply_holm_correction([test.p_value for test in tests.values()])
    return {
        key: AdjustedDifference(**vars(test), p_holm=p_holm)
        for (key, test), p_holm in zip(tests.items(), p_values, strict=True)
    }


def _compare_bits_per_byte(
    pairs: list[SamplePair], cluster_ids: ClusterIds
) -> BitsPerByteDifference | None:
    mean_a, mean_b = (
        compute_mean_bits_per_byte([sample.gold_bits_per_byte for sample in samples])
        for samples in zip(*pairs, strict=True)
    )
    if mean_a is None or mean_b is None:
        return None
    differences = [(b.gold_bits_per_byte or 0) - (a.gold_bits_per_byte or 0) for a, b in pairs]
    if (test := compare_paired_means(differences, cluster_ids)) is None:
        return None
    return BitsPerByteDifference(mean_a, mean_b, *test.estimate, test.standard_error, test.p_value)


def _compute_kl_divergence(pairs: list[SamplePair]) -> float | None:
    """Return the mean KL(A || B) of a softmax over each question's scores, if all have scores."""
    scores_by_choice_count = defaultdict(list)
    for a, b in pairs:
        scores_by_choice_count[len(b.scores)].append((a.scores, b.scores))
    if 0 in scores_by_choice_count:
        return None
    # Each array has the shape (questions, 2, choices).
    arrays = (log_softmax(scores, axis=2) for scores in scores_by_choice_count.values())
    total = sum((math.e ** array[:, 0] * (array[:, 0] - array[:, 1])).sum() for array in arrays)
    return max(0.0, float(total) / len(pairs))


def _build_changed_example(a: Sample, b: Sample) -> ChangedExample:
    is_gain = b.credit() > a.credit()
    return ChangedExample(
        b.subset, b.index, is_gain, b.gold, a.prediction, b.prediction, b.question
    )
