"""Read the files of one split as examples, grouped by subset."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from rfs_dist.data import Example, Subset, link_repeated_rows
from rfs_dist.data.answers import ChoiceAnswerParser, FreeAnswerParser, InferredIndexFormats
from rfs_dist.data.binary_formats import read_class_labels
from rfs_dist.data.columns import (
    ColumnMapping,
    RowError,
    UnusedColumns,
    parse_column_mapping,
    resolve_columns,
)
from rfs_dist.data.discovery import (
    DEFAULT_SUBJECT,
    DataFile,
    parse_split_name,
    validate_distinct_stems,
)
from rfs_dist.data.entries import (
    ParsedRow,
    extract_embedded_choices,
    is_blank_row,
    parse_row,
    read_name_cell,
    strip_choice_labels,
)
from rfs_dist.data.formats import read_rows
from rfs_dist.data.sources import DataSource
from rfs_dist.errors import EvaluationError

# A file duplicates another if they share this fraction and this number of examples. Two of MMLU's
# subjects have 45% in common.
MIN_DUPLICATE_FRACTION, MIN_DUPLICATE_COUNT = 0.6, 3
MIN_TRANSLATION_EXAMPLES = 10  # shorter sequences of answers can be equal by chance


@dataclass
class SubsetData:
    examples: list[Example] = field(default_factory=list)
    row_count: int = 0  # includes excluded rows, so that `Example.index` is a row of the source
    exclusion_counts: Counter[str] = field(default_factory=Counter)  # by reason
    corrected_indices: set[int] = field(default_factory=set)
    source_names: set[str] = field(default_factory=set)  # the names of its files or sheets
    has_answer_among_choices: bool = False  # one of the choice columns is the answer column


class Split(NamedTuple):
    subsets: dict[Subset, SubsetData]
    unused_columns: list[str]
    index_formats: InferredIndexFormats  # it also resolves ambiguous answers in the shot split


class _SubsetRow(NamedTuple):
    subset: Subset
    parsed_row: ParsedRow | None  # None if the row is excluded
    source_name: str  # the name of its sheet, or else of its file
    split: str | None  # if its sheet or its split column names one
    exclusion_reason: str | None
    is_corrected: bool


class _ParsedFile(NamedTuple):
    file: DataFile
    rows: list[_SubsetRow]
    answer_parser: ChoiceAnswerParser | FreeAnswerParser
    unused_columns: list[str]


def read_split(
    split_name: str,
    files: list[DataFile],
    source: DataSource,
    mapping: ColumnMapping,
    index_formats: InferredIndexFormats = frozenset(),
) -> Split:
    """Read `files` in order. `index_formats` holds what another split has already shown."""
    validate_distinct_stems(files)
    parsed_files = [_parse_file(file, split_name, source, mapping) for file in files]
    _validate_no_duplicate_files(parsed_files)
    index_formats = index_formats.union(
        *(item.answer_parser.infer_index_formats() for item in parsed_files)
    )
    origins_are_configs = _origins_share_subject(parsed_files)
    subsets: dict[Subset, SubsetData] = defaultdict(SubsetData)
    row_indices = count()
    for file, rows, answer_parser, _ in parsed_files:
        targets: Iterator[int | str] = iter(answer_parser.parse_targets(index_formats))
        for subset, entry, source_name, _, exclusion_reason, is_corrected in rows:
            if origins_are_configs and not subset.config:
                subset = Subset(subset.subject, source_name)
            data = subsets[subset]
            data.source_names.add(DEFAULT_SUBJECT if file.is_listed_in_card else source_name)
            if entry:
                data.has_answer_among_choices |= entry.columns.has_answer_among_choices
                cluster_id = f"{subset.subject}/{data.row_count}" if source.parse_language else None
                data.examples.append(
                    Example(
                        subset,
                        data.row_count,
                        entry.question,
                        entry.choices,
                        next(targets),
                        cluster_id,
                        entry.solution,
                        entry.conversation,
                        entry.completions,
                        next(row_indices),
                    )
                )
            if exclusion_reason:
                data.exclusion_counts[exclusion_reason] += 1
            if is_corrected:
                data.corrected_indices.add(data.row_count)
            data.row_count += 1
    if not source.parse_language:
        _link_translations(subsets)
    unused_columns = dict.fromkeys(name for item in parsed_files for name in item.unused_columns)
    return Split(dict(subsets), list(unused_columns), index_formats)


def read_completion_file(path: Path, columns: str | None) -> list[Example]:
    """Return the rows of `path` in order, each with its `completions`, for `rfs-dist grade`."""
    mapping = replace(parse_column_mapping(columns), free_answers="yes", has_completions=True)
    split = read_split("test", [DataFile(path, "completions")], DataSource(path=str(path)), mapping)
    examples = [example for data in split.subsets.values() for example in data.examples]
    # A config may be a model, whose answers to one question are not independent of the others'.
    return link_repeated_rows(
        sorted(examples, key=lambda item: item.row_index), across_configs=True
    )


def have_matching_origins(first: SubsetData, second: SubsetData) -> bool:
    """Return False if the subsets' files are named differently, as `de_dev` and `en_test` are."""
    first_names, second_names = (
        set(map(_remove_digits, data.source_names)) for data in (first, second)
    )
    return bool(first_names & second_names) or DEFAULT_SUBJECT in first_names | second_names


def _parse_file(
    file: DataFile, split_name: str, source: DataSource, mapping: ColumnMapping
) -> _ParsedFile:
    rows, unused_columns, subsets = [], UnusedColumns(), dict[tuple[str, str], Subset]()
    min_choices = 1 if 1 in source.choice_counts else 2
    for row_number, raw_cells, sheet in read_rows(file.path, mapping):
        try:
            if is_blank_row(raw_cells):
                continue
            cells, exclusion_reason, is_corrected = source.process_row(raw_cells)
            columns = resolve_columns(tuple(cells), mapping)
            entry = None if exclusion_reason else parse_row(row_number, cells, columns, min_choices)
            sheet_split = parse_split_name(sheet)
            source_name = file.subject if not sheet or sheet_split else sheet
            subject = read_name_cell(cells, columns.subject) or source_name
            language = read_name_cell(cells, columns.language)
            row_split = sheet_split or parse_split_name(read_name_cell(cells, columns.split))
        except RowError as error:
            raise EvaluationError(f"{file.path}, row {row_number}: {error}.") from None
        unused_columns.add_row(cells, columns.unused)
        if (subset := subsets.get((subject, language))) is None:
            names = dict.fromkeys(name for name in (file.config, language) if name != subject)
            subset = subsets[subject, language] = Subset(subject, "-".join(filter(None, names)))
        rows.append(
            _SubsetRow(subset, entry, source_name, row_split, exclusion_reason, is_corrected)
        )
    if not rows:
        raise EvaluationError(f"{file.path} holds no questions.")
    unused_columns.validate_ignorable(file.path)
    rows = _exclude_other_splits(file.path, rows, split_name)
    entries = strip_choice_labels(
        extract_embedded_choices([row.parsed_row for row in rows if row.parsed_row])
    )
    updated_entries = iter(entries)
    rows = [
        row._replace(parsed_row=next(updated_entries)) if row.parsed_row else row for row in rows
    ]
    answer_parser = _build_answer_parser(file.path, entries, mapping)
    return _ParsedFile(file, rows, answer_parser, unused_columns.names)


def _build_answer_parser(
    path: Path, entries: list[ParsedRow], mapping: ColumnMapping
) -> ChoiceAnswerParser | FreeAnswerParser:
    without_choices = [entry for entry in entries if not entry.choices]
    if not without_choices:
        return ChoiceAnswerParser(path, entries, mapping.answers_from, read_class_labels(path))
    if len(without_choices) == len(entries):
        return FreeAnswerParser(path, entries)
    raise EvaluationError(
        f"{path}, row {without_choices[0].row_number}: no choices, and other rows have some."
    )


def _exclude_other_splits(path: Path, rows: list[_SubsetRow], split_name: str) -> list[_SubsetRow]:
    """If `rows` belong to several splits, exclude those that are not in `split_name`."""
    split_names = {row.split for row in rows} - {None}
    if len(split_names) < 2:
        return rows
    if split_name not in split_names:
        raise EvaluationError(
            f"{path} has no {split_name!r} rows, only {', '.join(sorted(map(str, split_names)))}. "
            "Choose with --split."
        )
    return [
        row
        if row.split in (split_name, None)
        else row._replace(parsed_row=None, exclusion_reason="another split", is_corrected=False)
        for row in rows
    ]


def _validate_no_duplicate_files(parsed_files: list[_ParsedFile]) -> None:
    if len(parsed_files) < 2:
        return
    files_by_key: dict[object, DataFile] = {}
    for file, rows, *_ in parsed_files:
        keys = {
            (row.subset.config, row.parsed_row.question, row.parsed_row.choices)
            for row in rows
            if row.parsed_row
        }
        shared_counts = Counter(files_by_key[key] for key in keys if key in files_by_key)
        for other, shared_count in shared_counts.items():
            row_count = min(len(item.rows) for item in parsed_files if item.file in (file, other))
            if shared_count >= max(MIN_DUPLICATE_COUNT, MIN_DUPLICATE_FRACTION * row_count):
                raise EvaluationError(
                    f"{other.path} and {file.path.name} have {shared_count:,} questions in common, "
                    "which would count twice. Remove one, or pass one of them as --data."
                )
        files_by_key |= dict.fromkeys(keys, file)


def _origins_share_subject(parsed_files: list[_ParsedFile]) -> bool:
    """Return whether one subject occurs in several files or sheets, as in translations.

    Names that differ only in a number are shards of one origin.
    """
    origins_by_subset = defaultdict(set)
    for subset, source_name in {
        (row.subset, row.source_name) for item in parsed_files for row in item.rows
    }:
        if not subset.config:
            origins_by_subset[subset].add(_remove_digits(source_name))
    return any(len(source_names) > 1 for source_names in origins_by_subset.values())


def _remove_digits(source_name: str) -> str:
    return re.sub(r"\d+", "", source_name)


def _link_translations(subsets: dict[Subset, SubsetData]) -> None:
    """Set `cluster_id` in subsets with the same sequence of answers, which are translations."""
    subsets_by_golds = defaultdict(list)
    for subset, data in subsets.items():
        subsets_by_golds[tuple(example.answer for example in data.examples)].append(subset)
    for targets, matches in subsets_by_golds.items():
        if len(matches) == 1:
            continue
        # A constant answer is no evidence, unless the subsets are one subject in several configs.
        is_evidence = len(set(targets)) > 1 or len({subset.subject for subset in matches}) == 1
        examples = subsets[matches[0]].examples
        question_count = len({(item.question or item.index, item.choices) for item in examples})
        if question_count >= MIN_TRANSLATION_EXAMPLES and is_evidence:
            for subset in matches:
                subsets[subset].examples = [
                    replace(example, cluster_id=f"{matches[0].subject}/{index}")
                    for index, example in enumerate(subsets[subset].examples)
                ]
