"""Format results and comparisons as text for a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rfs_dist.analysis.comparison import (
    AdjustedDifference,
    Comparison,
    SweepComparison,
    compare_sweep,
)
from rfs_dist.evaluation.headlines import (
    describe_dataset,
    describe_method,
    format_headline,
    get_config_noun,
)
from rfs_dist.metrics.aggregation import get_overall_accuracy
from rfs_dist.metrics.samples import describe_grader
from rfs_dist.prompts.templates import PROTOCOLS
from rfs_dist.records import AccuracyMetrics, GraderMetrics, Result, TaskResult
from rfs_dist.reporting import sentences
from rfs_dist.text import (
    NAME_WIDTH,
    TABLE_SEPARATOR,
    TERMINAL_WIDTH,
    format_correct_count,
    format_count,
    format_p_value,
    format_table,
    shorten_names,
    truncate_for_display,
    wrap_text,
)

MIN_GROUP_ROWS = 10  # of a comparison's table, which also shows every significant group
MAX_LISTED_FLIPS = 5  # in each direction


def format_task_results(task_results: Sequence[TaskResult]) -> str:
    """Format a job's results task by task. For one model, the tasks' headlines come last."""
    by_task: dict[str, dict[str, Result | None]] = defaultdict(dict)
    for task_name, model_label, result in task_results:
        by_task[task_name][model_label] = result if isinstance(result, Result) else None
    if len(task_results) > len(by_task):
        return _join_sections(map(_format_sweep_results, by_task.values()))
    results = [item.result for item in task_results if isinstance(item.result, Result)]
    if len(results) == 1:
        return format_result(results[0])
    details = [
        f"== {wrap_text(describe_dataset(result))} ==\n\n{_format_details(result)}"
        for result in results
    ]
    return _join_sections([*details, "\n".join(map(format_headline, results))])


def format_result(result: Result) -> str:
    return f"{_format_details(result)}\n\n{format_headline(result)}"


def format_comparisons(by_task: Mapping[str, Comparison | SweepComparison]) -> str:
    return _join_task_sections(
        {
            task_name: format_comparison(comparison)
            if isinstance(comparison, Comparison)
            else _format_sweep_comparison(comparison)
            for task_name, comparison in by_task.items()
        }
    )


def format_comparison(comparison: Comparison) -> str:
    run_names = "\n".join(
        f"{label}: {truncate_for_display(name, TERMINAL_WIDTH - 3)}"
        for label, name in (("A", comparison.run_a), ("B", comparison.run_b))
    )
    paragraphs = [
        sentences.describe_agreement(comparison),
        sentences.describe_bits_per_byte_change(comparison),
        sentences.describe_difference(comparison),
        comparison.verdict,
        sentences.describe_disagreement(comparison),
        sentences.describe_gate(comparison),
    ]
    sections = [
        run_names,
        "\n".join(map(wrap_text, sentences.list_caveats(comparison))),
        _format_group_differences(comparison.by_config, "config"),
        _format_group_differences(comparison.by_subset, "subject"),
        _format_flips(comparison),
        _format_grader_differences(comparison),
        *map(wrap_text, paragraphs),
    ]
    return _join_sections(sections)


def format_subsets(by_task: Mapping[str, Sequence[tuple[str, str, int]]]) -> str:
    """Format each task's subsets, given as (name, category, question count)."""
    tables = {}
    for title, subsets in by_task.items():
        rows = [
            [truncate_for_display(name, 50), category, str(question_count)]
            for name, category, question_count in subsets
        ]
        tables[title] = format_table(["subset", "category", "questions"], rows, text_columns=2)
    return _join_task_sections(tables)


def _format_details(result: Result) -> str:
    warnings = (
        wrap_text(f"Warning: {item['observed']} {item['cause']} {item['remedy']}", indent="  ")
        for item in result.warnings
    )
    sections = [
        _format_accuracy_table(result),
        _format_grader_table(result),
        _format_budget_table(result),
        _format_notes(result),
        *warnings,
    ]
    return _join_sections(sections)


def _format_accuracy_table(result: Result) -> str:
    """Format a row for each subject, or for each config if there are several."""
    has_configs = len(result.by_config) > 1
    groups = [result.by_config] if has_configs else [result.by_subset, result.by_category]
    groups = [*groups, {"all": get_overall_accuracy(result)}] if len(groups[0]) > 1 else groups[:1]
    rows: list[list[str] | str] = []
    for group in filter(None, groups):
        rows += [
            TABLE_SEPARATOR,
            *(_format_accuracy_row(name, metrics) for name, metrics in group.items()),
        ]
    header = [
        get_config_noun(result) if has_configs else "subject",
        "correct",
        "accuracy",
        "95% CI",
    ]
    if result.accuracy_norm is not None:
        header.append("norm")
    return format_table(header, rows[1:])


def _format_accuracy_row(name: str, metrics: AccuracyMetrics) -> list[str]:
    accuracy_norm = metrics["accuracy_norm"]
    return [
        truncate_for_display(name, NAME_WIDTH),
        format_correct_count(metrics["num_correct"], metrics["num_examples"]),
        *_format_accuracy_cells(metrics),
        *([] if accuracy_norm is None else [f"{accuracy_norm:.2%}"]),
    ]


def _format_accuracy_cells(metrics: AccuracyMetrics | GraderMetrics) -> list[str]:
    interval = f"{100 * metrics['ci_low']:.1f}-{100 * metrics['ci_high']:.1f}"
    return [f"{metrics['accuracy']:.2%}", interval]


def _format_grader_table(result: Result) -> str:
    if len(result.readings) < 2:
        return ""
    header = ["reading", "score", "accuracy", "95% CI", "picks longest"]
    rows = [
        [
            name,
            describe_grader(name),
            *_format_accuracy_cells(metrics),
            "" if metrics["longest_share"] is None else f"{metrics['longest_share']:.0%}",
        ]
        for name, metrics in result.readings.items()
    ]
    if result.samples[0].credits:  # graded completions have no length bias
        header, rows = header[:-1], [row[:-1] for row in rows]
    return format_table(header, rows, text_columns=2)


def _format_budget_table(result: Result) -> str:
    if not result.by_budget:
        return ""
    other_graders = list(result.readings)[1:]
    rows = [
        [
            budget,
            f"{metrics['mean_tokens']:,.0f}",
            *_format_accuracy_cells(metrics),
            *(f"{metrics['readings'][name]['accuracy']:.2%}" for name in other_graders),
        ]
        for budget, metrics in result.by_budget.items()
    ]
    return format_table(["budget", "mean tokens", "accuracy", "95% CI", *other_graders], rows)


def _format_notes(result: Result) -> str:
    summary = []
    if result.chance:
        suffix = ", within the interval" if result.ci_low <= result.chance <= result.ci_high else ""
        summary.append(f"Chance is {result.chance:.2%}{suffix}.")
    if len(result.subsets) > 1:
        summary.append(f"The mean over subjects (macro) is {result.macro_accuracy:.2%}.")
    protocol, first_sample = PROTOCOLS[result.settings["protocol"]], result.samples[0]
    logprob_graders = protocol.graders if first_sample.scores else ()
    missing_graders = set(logprob_graders) - set(first_sample.predictions)
    missing_graders |= set(first_sample.readings) - set(result.readings)
    lines = [
        " ".join([*summary, sentences.describe_bits_per_byte(result)]).strip(),
        sentences.describe_completions(result),
        sentences.describe_data_corrections(result),
        sentences.describe_rotation(result),
        *(
            f"There is no {name} reading: rfs_dist 0.1 did not keep what that needs. Another "
            "--output scores afresh."
            for name in sorted(missing_graders)
        ),
    ]
    return "\n".join(map(wrap_text, filter(None, lines)))


def _format_sweep_results(results: Mapping[str, Result | None]) -> str:
    """Format one task's `results` by checkpoint label. None stands for a checkpoint that failed."""
    runs = {label: result for label, result in results.items() if result}
    other_graders = list(
        dict.fromkeys(name for run in runs.values() for name in list(run.readings)[1:])
    )
    has_bits_per_byte = all(run.gold_bits_per_byte is not None for run in runs.values())

    def format_row(label: str, result: Result | None) -> list[str]:
        if result is None:
            return [label, "failed"]
        grader_metrics = map(result.readings.get, other_graders)
        return [
            label,
            *_format_accuracy_cells(get_overall_accuracy(result)),
            *(f"{metrics['accuracy']:.2%}" if metrics else "" for metrics in grader_metrics),
            *([f"{result.gold_bits_per_byte or 0:.4f}"] if has_bits_per_byte else []),
            f"{len(result.warnings) or ''}",
        ]

    header = [
        "checkpoint",
        "accuracy",
        "95% CI",
        *other_graders,
        *["bits"] * has_bits_per_byte,
        "warns",
    ]
    labels = shorten_names(list(results), 24 if other_graders else NAME_WIDTH)
    table = format_table(header, list(map(format_row, labels, results.values(), strict=True)))
    if not runs:
        return table
    baseline, first_run = next(iter(runs.items()))
    caption = f"{describe_dataset(first_run)} ({describe_method(first_run)}): "
    caption += format_count(first_run.num_examples, "question")
    caption += f", on which chance is {first_run.chance:.2%}." if first_run.chance else "."
    if has_bits_per_byte:
        caption += " Bits are per byte of the right answer: fewer is a closer fit."
    comparison = _format_sweep_comparison(compare_sweep(runs, baseline)) if len(runs) > 1 else ""
    return _join_sections([wrap_text(caption), table, comparison])


def _format_sweep_comparison(sweep: SweepComparison) -> str:
    short_labels = shorten_names(list(sweep.checkpoints), 22)
    rows = [
        [
            f"{short_label} <" if label == sweep.best else short_label,
            f"{item.accuracy:.2%}",
            *sentences.format_test_cells(item.against_baseline),
            *sentences.format_test_cells(item.against_previous),
        ]
        for short_label, (label, item) in zip(short_labels, sweep.checkpoints.items(), strict=True)
    ]
    header = ["checkpoint", "accuracy", "vs base", "p", "vs before", "p"]
    notes = "\n".join(map(wrap_text, [sentences.describe_sweep_tests(sweep), *sweep.notes]))
    return _join_sections([format_table(header, rows), notes, wrap_text(sweep.verdict)])


def _format_group_differences(tests: dict[str, AdjustedDifference], group_noun: str) -> str:
    if len(tests) < 2:
        return ""
    row_count = max(MIN_GROUP_ROWS, sum(test.is_significant for test in tests.values()))
    rows = [
        [
            truncate_for_display(name, NAME_WIDTH),
            f"{test.accuracy_a:.1%}",
            f"{test.accuracy_b:.1%}",
            f"{100 * test.difference:+.1f}",
            format_p_value(test.p_holm),
        ]
        for name, test in sorted(tests.items(), key=lambda item: item[1].p_value)[:row_count]
    ]
    note = sentences.describe_changed_groups(tests, group_noun)
    if len(rows) < len(tests):
        note += f" These are the {len(rows)} clearest; --json has them all."
    return f"{format_table([group_noun, 'A', 'B', 'B - A', 'p (Holm)'], rows)}\n{wrap_text(note)}"


def _format_flips(comparison: Comparison) -> str:
    if not comparison.flipped:
        return ""
    gains = [flip for flip in comparison.flipped if flip.gained]
    losses = [flip for flip in comparison.flipped if not flip.gained]
    listed_flips = gains[:MAX_LISTED_FLIPS] + losses[:MAX_LISTED_FLIPS]
    lines = [
        f"B gains (+) {comparison.num_gained:,} questions and loses (-) {comparison.num_lost:,}:"
    ]
    for flip in listed_flips:
        sign, question = "+" if flip.gained else "-", " ".join(flip.question.split())
        line = f"  {sign} {flip.subset} {flip.index}: {question}"
        line = line if len(line) <= TERMINAL_WIDTH else line[: TERMINAL_WIDTH - 3] + "..."
        lines.append(truncate_for_display(line, TERMINAL_WIDTH))  # replaces unprintable characters
    if omitted_count := len(comparison.flipped) - len(listed_flips):
        lines.append(f"  and {omitted_count:,} more, which --json and the report list.")
    return "\n".join(lines)


def _format_grader_differences(comparison: Comparison) -> str:
    if len(comparison.readings) < 2:
        return ""
    rows = [
        [
            name,
            f"{test.accuracy_a:.2%}",
            f"{test.accuracy_b:.2%}",
            f"{100 * test.difference:+.2f}",
            f"{100 * test.ci_low:+.2f} to {100 * test.ci_high:+.2f}",
            format_p_value(test.p_value),
        ]
        for name, test in comparison.readings.items()
    ]
    return format_table(["reading", "A", "B", "B - A", "95% interval", "p"], rows)


def _join_task_sections(text_by_task: Mapping[str, str]) -> str:
    """Join the texts, under their tasks' names if there are several."""
    return _join_sections(
        f"== {name} ==\n\n{text}" if len(text_by_task) > 1 else text
        for name, text in text_by_task.items()
    )


def _join_sections(sections: Iterable[str]) -> str:
    return "\n\n".join(filter(None, sections))
