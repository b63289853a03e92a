"""Turn a run's outputs into samples, and aggregate the samples into its metrics."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import islice
from statistics import fmean
from typing import Any, cast

from rfs_dist.data.dataset import find_subject_group
from rfs_dist.metrics.diagnostics import (
    compute_diagnostic_metrics,
    measure_length_bias,
    run_diagnostics,
)
from rfs_dist.metrics.samples import (
    build_ungraded_sample,
    compute_generation_metrics,
    grade_samples,
    merge_reasoning_samples,
)
from rfs_dist.metrics.statistics import compute_proportion_interval
from rfs_dist.metrics.table import (
    ChoiceQuestions,
    QuestionGroup,
    SampleTable,
    ScoredExamples,
    number_clusters,
    read_sample_table,
)
from rfs_dist.prompts.templates import EvalProtocol
from rfs_dist.records import (
    AccuracyMetrics,
    BudgetMetrics,
    ExampleOutput,
    GenerationRecord,
    GraderMetrics,
    Result,
    RotationMetrics,
    RunMetrics,
    RunSpec,
    RunStats,
    Sample,
    SettingsRecord,
)
from rfs_dist.tasks.resolution import ResolvedTask

METRIC_TOLERANCE = 1e-6


def build_choice_questions(task: ResolvedTask) -> ChoiceQuestions:
    dataset = task.dataset
    category_by_subset = {
        subset: subset.qualify_name(group)
        for subset in dataset.subsets
        if (group := find_subject_group(subset.subject, dataset.groups))
    }
    categories = [category_by_subset.get(example.subset) for example in dataset.examples]
    return ChoiceQuestions(dataset.examples, categories, task.protocol, task.config.uses_chat)


def build_result(
    task: ResolvedTask,
    questions: ChoiceQuestions,
    outputs: Mapping[int, ExampleOutput],
    spec: RunSpec,
    stats: RunStats,
) -> Result:
    """Grade and aggregate `outputs`, which are keyed by example index."""
    dataset, protocol = task.dataset, task.protocol
    examples, categories = questions.examples, questions.categories
    records: list[Any] = [outputs[index] for index in range(len(examples))]
    by_budget, timeout_count, table = None, 0, None
    samples: list[Sample] | Callable[[], list[Sample]]
    if protocol.generation_template:
        ungraded_samples = [
            build_ungraded_sample(example, category, record.truncated)
            for example, record, category in zip(examples, records, categories, strict=True)
        ]
        completions = [record.replies for record in records]
        samples, timeout_count = grade_samples(ungraded_samples, completions, task.graders)
    elif task.needs_generation:
        samples, by_budget = _aggregate_budgets(questions, records, task.config.think)
    else:
        scored = ScoredExamples(questions, records)
        table = scored.build_table()
        # A training loop often reads only the metrics, so the samples are built on first use.
        samples = scored.build_samples() if task.config.rotate else scored.build_samples
    category_order = (
        subset.qualify_name(group) for subset in dataset.subsets for group in dataset.groups
    )
    metrics = compute_run_metrics(
        [] if callable(samples) else samples,
        protocol,
        spec.settings,
        category_order,
        timeout_count,
        table,
    )
    metrics = replace(metrics, by_budget=by_budget)
    return Result(**vars(metrics), **vars(stats), **vars(spec), samples=cast(list[Sample], samples))


def compute_run_metrics(
    samples: list[Sample],
    protocol: EvalProtocol,
    settings: SettingsRecord,
    category_order: Iterable[str],
    timeout_count: int = 0,
    table: SampleTable | None = None,
) -> RunMetrics:
    """Aggregate `samples`. `timeout_count` is the number of grades that timed out.

    With their `table`, `samples` are needed only for their completions and rotations.
    """
    table = table or read_sample_table(samples)
    groups = _compute_grouped_accuracy(table)
    by_subset, by_category = groups["by_subset"], groups["by_category"]
    health = None if protocol.generation_template else compute_diagnostic_metrics(table, protocol)
    generation = None
    if samples and samples[0].completions:
        generation = compute_generation_metrics(samples, timeout_count)
    return RunMetrics(
        **compute_table_accuracy(table),
        readings=compute_grader_metrics(table),
        gold_bits_per_byte=compute_mean_bits_per_byte(table.bits_per_byte),
        subsets=list(by_subset),
        by_config=groups["by_config"],
        by_category={name: by_category[name] for name in category_order if name in by_category},
        by_subset=by_subset,
        rotation=_compute_rotation_metrics(samples) if settings["rotate"] else None,
        generation=generation,
        health=health,
        warnings=run_diagnostics(table, samples, health, generation, settings),
        num_truncated=table.truncated_count,
    )


def compute_accuracy(samples: Sequence[Sample]) -> AccuracyMetrics:
    return compute_table_accuracy(read_sample_table(samples))


def compute_table_accuracy(
    table: SampleTable, group: QuestionGroup | None = None
) -> AccuracyMetrics:
    """Return the metrics of `group`, by default all of `table`."""
    rows, rows_by_subset, cluster_ids, chance = group or table.questions.overall_group
    credits, normalized = table.credits[rows].tolist(), table.normalized_credits
    ci_low, ci_high = compute_proportion_interval(credits, cluster_ids)
    return AccuracyMetrics(
        accuracy=sum(credits) / len(rows),
        num_correct=_sum_credits(credits),
        num_examples=len(rows),
        ci_low=ci_low,
        ci_high=ci_high,
        chance=chance,
        macro_accuracy=fmean([fmean(table.credits[item].tolist()) for item in rows_by_subset]),
        accuracy_norm=None if normalized is None else fmean(normalized[rows].tolist()),
    )


def compute_grader_metrics(table: SampleTable) -> dict[str, GraderMetrics]:
    cluster_ids, metrics = table.questions.overall_group.cluster_ids, {}
    for name, credit_array in table.credits_by_grader.items():
        credits, longest_share = credit_array.tolist(), None
        ci_low, ci_high = compute_proportion_interval(credits, cluster_ids)
        if (scored := table.scored) and name in scored.predictions_by_grader:
            bias = measure_length_bias(
                scored.token_counts, scored.predictions_by_grader[name], scored.targets
            )
            longest_share = (
                bias["num_predicted"] / bias["num_examples"] if bias["num_examples"] else None
            )
        metrics[name] = GraderMetrics(
            accuracy=sum(credits) / len(credits),
            num_correct=_sum_credits(credits),
            ci_low=ci_low,
            ci_high=ci_high,
            longest_share=longest_share,
        )
    return metrics


def compute_mean_bits_per_byte(values: Sequence[float | None]) -> float | None:
    return None if None in values else fmean(cast(list[float], values))


def get_cluster_ids(samples: Sequence[Sample]) -> list[str | int] | None:
    """Return an id for each sample's question, or None if no two samples share one."""
    return number_clusters([sample.original for sample in samples])


def get_overall_accuracy(metrics: RunMetrics) -> AccuracyMetrics:
    values = {key: getattr(metrics, key) for key in AccuracyMetrics.__annotations__}
    return cast(AccuracyMetrics, values)


def get_run_stats(result: Result) -> RunStats:
    return RunStats(**{field.name: getattr(result, field.name) for field in fields(RunStats)})


def find_inconsistent_metric(
    result: Result, samples: Sequence[Sample], ignored_keys: Collection[str]
) -> str | None:
    """Return the path of a metric in `result` that differs from its value for `samples`, if any."""
    table = read_sample_table(samples)
    expected_groups: dict[str, Mapping[str, Mapping[str, Any]]] = {
        "readings": compute_grader_metrics(table),
        **_compute_grouped_accuracy(table),
    }
    checks: list[tuple[str, Mapping[str, Any], Mapping[str, Any]]] = [
        ("", get_overall_accuracy(result), compute_table_accuracy(table))
    ]
    for group, expected_by_name in expected_groups.items():
        checks += [
            (f"{group}/{name}/", saved, expected_by_name[name])
            for name, saved in getattr(result, group).items()
        ]
    checks += [
        (f"by_budget/{budget}/", saved, {"accuracy": saved["num_correct"] / len(samples)})
        for budget, saved in (result.by_budget or {}).items()
    ]
    for prefix, saved, expected in checks:
        for key, value in expected.items():
            if key in ignored_keys or key == "longest_share":
                continue
            if not abs((saved[key] or 0) - (value or 0)) < METRIC_TOLERANCE:  # true for NaN too
                return prefix + key
    return None


def _aggregate_budgets(
    questions: ChoiceQuestions, records: list[GenerationRecord], budgets: Sequence[int]
) -> tuple[list[Sample], dict[str, BudgetMetrics]]:
    """Return the samples of the largest --think budget, and the metrics of every budget."""
    completions = [completion for record in records for completion in record.replies]
    example_indices = [index for index, record in enumerate(records) for _ in record.replies]
    repeated_questions = replace(
        questions,
        examples=[questions.examples[index] for index in example_indices],
        categories=[questions.categories[index] for index in example_indices],
    )

    def build_samples(budget_index: int) -> list[Sample]:
        outputs = [item.by_budget[budget_index] for item in completions if item.by_budget]
        samples = iter(ScoredExamples(repeated_questions, outputs).build_samples())
        return [
            merge_reasoning_samples(list(islice(samples, len(record.replies))), record.replies)
            for record in records
        ]

    samples_by_budget = {budget: build_samples(index) for index, budget in enumerate(budgets)}
    tables = {budget: read_sample_table(samples) for budget, samples in samples_by_budget.items()}
    metrics_by_budget = {
        str(budget): BudgetMetrics(
            **compute_table_accuracy(table),
            readings=compute_grader_metrics(table),
            mean_tokens=fmean(min(item.num_tokens, budget) for item in completions),
        )
        for budget, table in tables.items()
    }
    final_samples = [
        replace(
            sample,
            thought=records[index].replies[0].text,
            truncated=sample.truncated or records[index].truncated,
            scores_by_budget={
                str(budget): samples[index].scores for budget, samples in samples_by_budget.items()
            },
        )
        for index, sample in enumerate(samples_by_budget[budgets[-1]])
    ]
    return final_samples, metrics_by_budget


def _compute_grouped_accuracy(table: SampleTable) -> dict[str, dict[str, AccuracyMetrics]]:
    return {
        key: {name: compute_table_accuracy(table, group) for name, group in groups.items()}
        for key, groups in table.questions.groups.items()
    }


def _compute_rotation_metrics(samples: list[Sample]) -> RotationMetrics:
    rows = [(sample.rotated_predictions or [sample.prediction], sample.gold) for sample in samples]
    rotated_rows = [(set(letters), target) for letters, target in rows if len(letters) > 1]
    is_consistent = [len(letters) == 1 for letters, _ in rotated_rows]
    is_always_correct = [letters == {target} for letters, target in rotated_rows]
    accuracies = [letters.count(target) / len(letters) for letters, target in rows]
    return RotationMetrics(
        order_averaged_accuracy=fmean(accuracies),
        consistent_share=fmean(is_consistent) if rotated_rows else None,
        always_correct_share=fmean(is_always_correct) if rotated_rows else None,
        num_rotated=len(rotated_rows),
        num_unrotated=len(samples) - len(rotated_rows),
    )


def _sum_credits(credits: Sequence[float]) -> int | float:
    total = round(sum(credits), 9)
    return int(total) if total == int(total) else total
