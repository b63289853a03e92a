"""Reports of finished runs: a self-contained HTML page, or a CSV or Markdown table of subjects."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from tabulate import tabulate

from rfs_dist.analysis.comparison import (
    AdjustedDifference,
    Difference,
    compare_runs,
    compare_sweep,
    index_samples,
    pair_samples,
)
from rfs_dist.analysis.run_sets import RunSet, RunSources, build_run_sets, load_run_group
from rfs_dist.errors import EvaluationError, UsageError
from rfs_dist.evaluation import headlines
from rfs_dist.filesystem import write_atomically
from rfs_dist.metrics.aggregation import compute_accuracy
from rfs_dist.metrics.samples import describe_grader
from rfs_dist.records import AccuracyMetrics, Result, Sample
from rfs_dist.reporting import charts, sentences
from rfs_dist.text import format_correct_count, format_p_value

CSV_METRICS = (
    "num_correct",
    "num_examples",
    "accuracy",
    "ci_low",
    "ci_high",
    "chance",
    "accuracy_norm",
)


@dataclass(frozen=True)
class _PairSection:
    """What the page shows of the comparison of runs A and B."""

    verdict: str
    notes: list[str] = field(default_factory=list)
    readings: dict[str, Difference] = field(default_factory=dict)
    by_subset: dict[str, AdjustedDifference] = field(default_factory=dict)
    charts: list[Markup] = field(default_factory=list)


def write_report(
    runs: Iterable[RunSources], output: Path, baseline: str | None = None
) -> list[Path]:
    """Write the format that the suffix of `output` names. Return the paths, one for each task."""
    renderers = {".html": render_html, ".csv": render_csv, ".md": render_markdown}
    if (suffix := output.suffix.lower()) not in renderers:
        raise UsageError(f"--output must end in {', '.join(renderers)}, and is {output.name!r}.")
    paths = []
    for task_name, run_set in build_run_sets(list(map(load_run_group, runs)), baseline).items():
        paths.append(output.with_stem(f"{output.stem}-{task_name}") if task_name else output)
        _write_file(paths[-1], renderers[suffix](run_set))
    return paths


def render_html(run_set: RunSet) -> str:
    """Render a page with details of the baseline (A) and of the best of the other runs (B)."""
    runs, baseline = run_set
    other_labels = [label for label in runs if label != baseline]
    sweep = None
    if len(runs) > 2:
        with suppress(EvaluationError):  # no question is in all runs
            sweep = compare_sweep(runs, baseline)
    name_by_series_label = {"the model": baseline}
    if other_labels:
        label_b = sweep.challenger if sweep else other_labels[-1]
        name_by_series_label = {"run A": baseline, "run B": label_b}
    run_by_series_label = {
        series_label: runs[label] for series_label, label in name_by_series_label.items()
    }
    results = list(run_by_series_label.values())
    with charts.use_chart_style():
        run_charts = charts.draw_run_charts(
            runs, run_by_series_label, sweep.best if sweep else None
        )
        pair_section = _build_pair_section(*results) if other_labels else None
    return _render_template(
        "report.html",
        runs=runs,
        name_by_series_label=name_by_series_label,
        run_by_series_label=run_by_series_label,
        sweep=sweep,
        pair=pair_section,
        charts=run_charts,
        subject_metrics=_compute_subject_metrics(results),
        questions=_serialize_examples(results),
        max_charted_subjects=charts.MAX_CHARTED_SUBJECTS,
    )


def render_notebook_summary(result: Result) -> str:
    return _render_template("notebook.html", run=result)


def render_csv(run_set: RunSet) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["run", "subject", "category", *CSV_METRICS])
    for names, metrics in _iterate_subject_rows(run_set.runs):
        writer.writerow([*map(_escape_formula, names), *map(metrics.get, CSV_METRICS)])
    return buffer.getvalue()


def render_markdown(run_set: RunSet) -> str:
    rows = [
        [
            *map(_escape_markdown, names),
            format_correct_count(metrics["num_correct"], metrics["num_examples"]),
            f"{metrics['accuracy']:.2%}",
            f"{metrics['ci_low']:.1%} to {metrics['ci_high']:.1%}",
        ]
        for names, metrics in _iterate_subject_rows(run_set.runs)
    ]
    header = ["run", "subject", "category", "correct", "accuracy", "95% interval"]
    alignment = ["left"] * 3 + ["right"] * 3
    return tabulate(rows, header, "pipe", disable_numparse=True, colalign=alignment) + "\n"


def _write_file(path: Path, text: str) -> None:
    is_csv = path.suffix.lower() == ".csv"
    try:
        if is_csv and path.is_file() and path.stat().st_size and not _has_report_header(path):
            raise EvaluationError(
                f"{path} is not a report, and may hold questions. Choose another --output."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        # Without a byte-order mark, Excel reads a CSV file in a legacy encoding.
        write_atomically(path, text, "utf-8-sig" if is_csv and not text.isascii() else "utf-8")
    except OSError as error:
        raise EvaluationError(f"Cannot write {path}: {error.strerror}.") from error


def _has_report_header(csv_path: Path) -> bool:
    with csv_path.open(encoding="utf-8-sig", errors="replace") as file:
        return bool(re.match(r"\W*run\W+subject", file.readline()))


def _render_template(name: str, **variables: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rfs_dist.reporting", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent="{:.2%}".format, p_value=format_p_value)
    environment.globals.update(
        headlines=headlines,
        sentences=sentences,
        describe_grader=describe_grader,
        format_correct_count=format_correct_count,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(name).render(**variables)


def _build_pair_section(a: Result, b: Result) -> _PairSection:
    try:
        comparison = compare_runs(a, b)
    except EvaluationError as error:
        return _PairSection(verdict=str(error))
    by_subset = comparison.by_subset
    flips = f"B gains {comparison.num_gained:,} questions and loses {comparison.num_lost:,}."
    notes = [
        sentences.describe_disagreement(comparison),
        f"{sentences.describe_difference(comparison)} {flips}",
        *sentences.list_caveats(comparison),
        sentences.describe_changed_groups(by_subset, "subject") if len(by_subset) > 1 else "",
        sentences.describe_agreement(comparison),
        sentences.describe_bits_per_byte_change(comparison),
    ]
    return _PairSection(
        verdict=comparison.verdict,
        notes=list(filter(None, notes)),
        readings=comparison.readings,
        by_subset=by_subset,
        charts=charts.draw_subject_differences(by_subset),
    )


def _compute_subject_metrics(results: Sequence[Result]) -> list[dict[str, AccuracyMetrics]]:
    """Return each run's metrics by subject, over just the shared questions where there are any."""
    pairs_by_subset = defaultdict(list)
    for pair in pair_samples(*index_samples(results)) if len(results) == 2 else ():
        pairs_by_subset[pair.b.subset].append(pair)
    return [
        result.by_subset
        | {
            subset: compute_accuracy([pair[run_index] for pair in pairs])
            for subset, pairs in pairs_by_subset.items()
        }
        for run_index, result in enumerate(results)
    ]


def _serialize_examples(results: Sequence[Result]) -> list[list[Any]]:
    """Return the rows that report.js reads: [subset, index, question, choices, gold, answers].

    `answers` has an element for each run, which is None if the run lacks the question.
    """
    rows: dict[object, list[Any]] = {}
    for run_index, samples in enumerate(index_samples(results)):
        for key, sample in samples.items():
            question = [sample.subset, sample.index, sample.question, sample.choices, sample.gold]
            row = rows.setdefault(key, [*question, [None] * len(results)])
            row[-1][run_index] = _serialize_answer(sample)
    return list(rows.values())


def _serialize_answer(sample: Sample) -> list[object]:
    scores = [f"{score:.3f}" for score in sample.scores]
    return [sample.prediction, scores, float(sample.credit()), sample.completions or []]


def _iterate_subject_rows(
    runs: Mapping[str, Result],
) -> Iterator[tuple[list[str], AccuracyMetrics]]:
    """Yield each [run label, subject, category] with its metrics."""
    for label, result in runs.items():
        categories = {sample.subset: sample.category for sample in result.samples}
        for subset, metrics in result.by_subset.items():
            yield [label, subset, categories.get(subset) or ""], metrics


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escape_markdown(text: str) -> str:
    # An underscore within a word is not markup, and MMLU's subject names have many.
    special_characters = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special_characters, r"\\\g<0>", " ".join(text.split()))
