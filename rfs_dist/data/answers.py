"""Infer how a file writes its correct answers, and parse them. One format must fit every row."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import starmap, takewhile
from pathlib import Path
from typing import cast

from rfs_dist.data import LETTERS
from rfs_dist.data.columns import ResolvedColumns, normalize_name
from rfs_dist.data.entries import ParsedRow
from rfs_dist.errors import EvaluationError
from rfs_dist.grading.extraction import is_option_letter

# An answer format is named by its value of `--columns answers_from`.
_INDEX_FORMATS = ("0", "1")
_FORMAT_DESCRIPTIONS = {
    "letter": "a letter",
    "0": "a number from 0",
    "1": "a number from 1",
    "text": "a choice's text",
}

# The index format that files have shown. Each applies to other files with the same columns.
InferredIndexFormats = frozenset[tuple[ResolvedColumns, str]]


def _parse_letter(cell: str, choices: Sequence[str]) -> int | None:
    match = re.fullmatch(r"\s*\(?([A-Za-z])[.)]?\s*", cell)
    return _get_index_in_range(LETTERS.index(match[1].upper()), choices) if match else None


def _parse_index(base: int, cell: str, choices: Sequence[str]) -> int | None:
    match = re.fullmatch(r"\s*([0-9]{1,3})(?:[.,]0+)?\s*", cell)
    return _get_index_in_range(int(match[1]) - base, choices) if match else None


def _parse_text(cell: str, choices: Sequence[str]) -> int | None:
    texts = [choice.strip() for choice in choices]
    return texts.index(cell.strip()) if texts.count(cell.strip()) == 1 else None


def _get_index_in_range(index: int, choices: Sequence[str]) -> int | None:
    return index if 0 <= index < len(choices) else None


# Each parser takes a cell and the row's choices, and returns the choice's index or None.
_PARSERS: dict[str, Callable[[str, Sequence[str]], int | None]] = {
    "letter": _parse_letter,
    "0": partial(_parse_index, 0),
    "1": partial(_parse_index, 1),
    "text": _parse_text,
}


def convert_to_letter(cell: object) -> str | None:
    """Return the letter for `cell`, in a column that mixes letters with indices from 0."""
    indices = (_PARSERS[name](str(cell), LETTERS) for name in ("letter", "0"))
    return next((LETTERS[index] for index in indices if index is not None), None)


class ChoiceAnswerParser:
    """Converts the answer cells of one file to the indices of choices."""

    def __init__(
        self,
        path: Path,
        entries: Sequence[ParsedRow],
        answers_from: str | None,
        class_labels: Mapping[str, list[str]],
    ) -> None:
        if class_labels:
            entries = [_decode_class_labels(entry, class_labels) for entry in entries]
        self._path, self._entries = path, entries
        nonempty_columns = {
            name for entry in entries for name, cell in entry.answers.items() if cell.strip()
        }
        # Each entry's answer is in the first candidate column that is not empty in every row.
        self._answer_columns = [
            next((n for n in entry.answers if n in nonempty_columns), next(iter(entry.answers)))
            for entry in entries
        ]
        is_zero_based = all(
            entry.columns.has_zero_based_choices or normalize_name(name) == "answerindex"
            for entry, name in zip(entries, self._answer_columns, strict=True)
        )
        formats = _get_candidate_formats(answers_from or ("0" if is_zero_based else None))
        self._golds_by_format = self._parse_in_formats(formats)
        column_names = set(self._answer_columns)
        is_index = all(normalize_name(name) == "answerindex" for name in column_names)
        is_decoded = "letter" in self._golds_by_format and class_labels.keys() & column_names
        if answers_from or is_index or is_decoded:  # then a match with a choice's text is chance
            self._golds_by_format = dict(list(self._golds_by_format.items())[:1])

    def infer_index_formats(self) -> InferredIndexFormats:
        """Return this file's index format, if exactly one of them fits every row."""
        formats = [name for name in _INDEX_FORMATS if name in self._golds_by_format]
        if len(formats) != 1 or not self._entries:
            return frozenset()
        return frozenset({(self._entries[0].columns, formats[0])})

    def parse_targets(self, index_formats: InferredIndexFormats) -> list[int]:
        """Return each entry's correct index. If both index formats fit, `index_formats` decides."""
        golds_by_format = dict(self._golds_by_format)
        if self._entries and set(_INDEX_FORMATS) <= golds_by_format.keys():
            columns = self._entries[0].columns
            ruled_out = [name for name in _INDEX_FORMATS if (columns, name) not in index_formats]
            if len(ruled_out) == 1:
                del golds_by_format[ruled_out[0]]
        for entry, column, *candidates in zip(
            self._entries, self._answer_columns, *golds_by_format.values(), strict=True
        ):
            if len(set(candidates)) > 1:
                descriptions = " or ".join(_FORMAT_DESCRIPTIONS[name] for name in golds_by_format)
                flags = " or ".join(f"answers_from={name}" for name in golds_by_format)
                raise EvaluationError(
                    f"{self._path}, row {entry.row_number}: the answer {entry.answers[column]!r} "
                    f"could be {descriptions}. Add --columns {flags}, or count from 0 in a "
                    "column named answer_index."
                )
        answer_format, targets = next(iter(golds_by_format.items()))
        self._validate_other_columns(targets, answer_format)
        return targets

    def _parse_in_formats(self, formats: list[str]) -> dict[str, list[int]]:
        """Return the indices in each of `formats` that fits every row. At least one must."""
        rows = [
            (entry.answers[column], entry.choices)
            for entry, column in zip(self._entries, self._answer_columns, strict=True)
        ]
        golds_by_format = {}
        for name in formats:
            targets = list(takewhile(lambda gold: gold is not None, starmap(_PARSERS[name], rows)))
            if len(targets) == len(rows):
                golds_by_format[name] = cast(list[int], targets)
        if golds_by_format:
            return golds_by_format
        parsed = {name: list(starmap(_PARSERS[name], rows)) for name in formats}
        closest_format = min(parsed, key=lambda name: parsed[name].count(None))
        index = parsed[closest_format].index(None)
        cell, choices = rows[index]
        last_letter = LETTERS[len(choices) - 1]
        raise EvaluationError(
            f"{self._path}, row {self._entries[index].row_number}: the answer {cell[:40]!r} names "
            f"none of the {len(choices)} choices as {_FORMAT_DESCRIPTIONS[closest_format]}. Write "
            f"every answer in the same way, best as a letter (here A to {last_letter})."
        )

    def _validate_other_columns(self, targets: list[int], answer_format: str) -> None:
        """Reject a second column of answers, such as corrections, that disagrees with `targets`."""
        rows = list(zip(self._entries, self._answer_columns, targets, strict=True))
        formats = _get_candidate_formats(answer_format if answer_format in _INDEX_FORMATS else None)
        for other_column in {
            name for entry, column, _ in rows for name in entry.answers if name != column
        }:
            filled_rows = [row for row in rows if row[0].answers.get(other_column, "").strip()]
            mismatches_by_format = []
            for parse in (_PARSERS[name] for name in formats):
                indices = [
                    parse(entry.answers[other_column], entry.choices) for entry, *_ in filled_rows
                ]
                if None not in indices:
                    pairs = zip(filled_rows, indices, strict=True)
                    mismatches_by_format.append([row for row, index in pairs if index != row[2]])
            if mismatches_by_format and all(mismatches_by_format):
                entry, column, _ = mismatches_by_format[0][0]
                raise EvaluationError(
                    f"{self._path}, row {entry.row_number}: the columns {column!r} and "
                    f"{other_column!r} give different answers. Say which is right with "
                    "--columns answer=NAME, or name the benchmark with --tasks."
                )


class FreeAnswerParser:
    """The counterpart of `ChoiceAnswerParser` for a file without choices."""

    def __init__(self, path: Path, entries: Sequence[ParsedRow]) -> None:
        self._answers = [text for entry in entries for text in entry.answers.values()]
        # Completions can be graded by their letter alone, but a model needs the choices.
        has_completions = any(entry.completions for entry in entries)
        if all(map(is_option_letter, self._answers)) and not has_completions:
            raise EvaluationError(
                f"{path}: every answer is a letter, and there is no 'choices' column. Say where "
                "the choices are with --columns choices=NAME."
            )

    def infer_index_formats(self) -> InferredIndexFormats:
        return frozenset()

    def parse_targets(self, index_formats: InferredIndexFormats) -> list[str]:
        return self._answers


def _get_candidate_formats(answers_from: str | None) -> list[str]:
    """Return the formats to try, in order. An index format only rules out the other one."""
    if answers_from is None:
        return list(_PARSERS)
    return ["letter", answers_from, "text"] if answers_from in _INDEX_FORMATS else [answers_from]


def _decode_class_labels(entry: ParsedRow, class_labels: Mapping[str, list[str]]) -> ParsedRow:
    """Decode the answers of `entry` that index class names, whose order may not be the choices'."""

    def decode_cell(cell: str, class_names: list[str]) -> str:
        if (index := _parse_index(0, cell, class_names)) is None:
            return cell
        if all(map(str.isdigit, class_names)):
            base = int(class_names[0])
            offsets = [int(name) - base for name in class_names]
            are_choice_numbers = base < 2 and offsets == list(range(len(entry.choices)))
            return LETTERS[index] if are_choice_numbers else class_names[index]
        if all(len(name) == 1 for name in class_names):
            return class_names[index]
        choices = [choice.lower() for choice in entry.choices]
        choice_index = _parse_text(class_names[index].lower(), choices)
        return LETTERS[min(index, len(LETTERS) - 1) if choice_index is None else choice_index]

    return entry._replace(
        answers={
            name: decode_cell(cell, class_labels[name]) if name in class_labels else cell
            for name, cell in entry.answers.items()
        }
    )
