"""Read a file of any supported format as rows of named cells, without converting text to types."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rfs_dist.data.binary_formats import (
    convert_sheets_to_csv,
    read_arrow_records,
    read_parquet_records,
    validate_expanded_size,
)
from rfs_dist.data.columns import (
    NAMES_BY_ROLE,
    QUESTION_PART_NAMES,
    ColumnMapping,
    is_header,
    normalize_name,
)
from rfs_dist.data.entries import MAX_QUESTION_CHARACTERS
from rfs_dist.errors import EvaluationError, wrap_read_errors

SPLIT_NAMES = ("test", "dev", "validation", "valid", "val", "train")
SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".json", ".parquet", ".arrow")
DELIMITERS = ",\t;|"
MAX_FILE_BYTES = 1_000_000_000
MAX_NESTING_DEPTH = 50
MAX_LINE_CHARACTERS = 20 * MAX_QUESTION_CHARACTERS  # allows for escapes and other columns
MAX_COMPLETION_LINE_CHARACTERS = 100_000_000  # one row can hold many long samples
MAX_SNIFFED_ROWS = 30  # searched for the start of a CSV table

# Numbers keep their spelling: 1.0 and 1.00 can be different choices.
_JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


class TableRow(NamedTuple):
    row_number: int  # from 1
    cells: Any  # by column name, unless the file is malformed
    sheet: str = ""  # set if the file has several sheets


class _CsvLayout(NamedTuple):
    delimiter: str
    first_row_number: int  # of the header, or else of the first example
    has_header: bool
    skip_initial_space: bool  # a space follows each delimiter


def read_rows(path: Path, mapping: ColumnMapping) -> Iterator[TableRow]:
    try:
        with wrap_read_errors(path):
            for row_number, cells, sheet in _read_raw_rows(path, mapping):
                if _exceeds_nesting_depth(cells):
                    raise RecursionError
                yield TableRow(row_number, _flatten_nested_columns(cells), sheet)
    except UnicodeDecodeError as error:
        raise EvaluationError(
            f'{path} is not UTF-8 text. Save it as UTF-8 (in Excel: "CSV UTF-8").'
        ) from error
    except MemoryError as error:
        raise EvaluationError(f"{path} is too large for this machine's memory.") from error
    except RecursionError as error:
        raise EvaluationError(
            f"{path} nests lists or objects past the limit of {MAX_NESTING_DEPTH} levels."
        ) from error


def _read_raw_rows(path: Path, mapping: ColumnMapping) -> Iterator[TableRow]:
    suffix = ".arrow" if path.is_dir() else path.suffix.lower()
    if suffix not in SUFFIXES:
        raise EvaluationError(
            f"{path}: unknown kind of file. Save it as one of {', '.join(SUFFIXES)}."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise EvaluationError(f"{path} is over the limit of 1 GB a file. Split it.")
    if suffix == ".json":  # it is read into memory at once
        validate_expanded_size(path, path.stat().st_size)
    if suffix == ".arrow":
        yield from _enumerate_rows(read_arrow_records(path))
    elif suffix == ".parquet":
        yield from _enumerate_rows(read_parquet_records(path))
    elif suffix == ".xlsx":
        yield from _read_xlsx_rows(path, mapping)
    else:  # `datasets` would turn the choice "None" into null, and "007" into 7
        with path.open(encoding="utf-8-sig", newline="") as file:
            if suffix in (".csv", ".tsv"):
                yield from _read_csv_rows(path, file, mapping)
            elif suffix == ".json":
                yield from _read_json_rows(path, file, mapping)
            else:
                yield from _read_json_lines_rows(path, file, mapping)


def _exceeds_nesting_depth(row: Any) -> bool:
    containers = [row] if isinstance(row, list | dict) else []
    for _ in range(MAX_NESTING_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in containers)
        containers = [
            item for items in children for item in items if isinstance(item, (list, dict))
        ]
        if not containers:
            return False
    return True


def _flatten_nested_columns(cells: Any) -> Any:
    """Lift ARC's stem and choices out of "question", and verl's target out of "reward_model"."""
    if not isinstance(cells, dict):
        return cells
    if isinstance(nested := cells.get("question"), dict):
        cells = cells | {"question" if name == "stem" else name: nested[name] for name in nested}
    if isinstance(reward := cells.get("reward_model"), dict) and "ground_truth" in reward:
        metadata_columns = ("reward_model", "extra_info", "data_source", "ability")
        cells = {name: cell for name, cell in cells.items() if name not in metadata_columns}
        cells["ground_truth"] = reward["ground_truth"]
    return cells


def _enumerate_rows(records: Iterable[Any]) -> Iterator[TableRow]:
    return (TableRow(row_number, record) for row_number, record in enumerate(records, 1))


def _get_line_limit(mapping: ColumnMapping) -> int:
    return MAX_COMPLETION_LINE_CHARACTERS if mapping.has_completions else MAX_LINE_CHARACTERS


def _read_bounded_lines(path: Path, file: TextIO, mapping: ColumnMapping) -> Iterator[str]:
    limit = _get_line_limit(mapping)
    for line_number, line in enumerate(iter(lambda: file.readline(limit), ""), 1):
        if len(line) == limit:
            raise EvaluationError(
                f"{path}, line {line_number}: over the limit of {limit:,} characters."
            )
        yield line


def _read_json_rows(path: Path, file: TextIO, mapping: ColumnMapping) -> Iterator[TableRow]:
    try:
        document = _JSON_DECODER.decode(file.read())
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise EvaluationError(f"{path}, line {error.lineno}: {error.msg} in JSON.") from error
        file.seek(0)  # it is JSON Lines, which `datasets` writes with this suffix
        return _read_json_lines_rows(path, file, mapping)
    if isinstance(document, dict):
        return _unwrap_json_object(document)
    return _enumerate_rows(document if isinstance(document, list) else [document])


def _unwrap_json_object(document: dict[str, Any]) -> Iterator[TableRow]:
    """Read `document` as one row, as a list of rows with shared fields, or as a list per split."""
    row_lists = {
        name: value
        for name, value in document.items()
        if isinstance(value, list) and value and type(value[0]) is dict
    }
    if len(row_lists) > 1 and all(name.lower() in SPLIT_NAMES for name in row_lists):
        return (
            row._replace(sheet=name)
            for name, records in row_lists.items()
            for row in _enumerate_rows(records)
        )
    if len(row_lists) != 1 or normalize_name(next(iter(row_lists))) in NAMES_BY_ROLE["choices"]:
        return _enumerate_rows([document])
    shared_names = {*NAMES_BY_ROLE["passage"], *QUESTION_PART_NAMES}
    shared = {name: cell for name, cell in document.items() if normalize_name(name) in shared_names}
    [records] = row_lists.values()
    return _enumerate_rows(shared | item if type(item) is dict else item for item in records)


def _read_json_lines_rows(path: Path, file: TextIO, mapping: ColumnMapping) -> Iterator[TableRow]:
    for row_number, line in enumerate(_read_bounded_lines(path, file, mapping), 1):
        if line.strip():
            try:
                yield TableRow(row_number, _JSON_DECODER.decode(line))
            except json.JSONDecodeError as error:
                raise EvaluationError(
                    f"{path}, row {row_number}: {error.msg} in JSON. Put one question on each line."
                ) from error


def _read_xlsx_rows(path: Path, mapping: ColumnMapping) -> Iterator[TableRow]:
    sheets = convert_sheets_to_csv(path, mapping)
    for title, text in sheets.items():
        display_path = Path(f"{path} (sheet {title})") if len(sheets) > 1 else path
        for row in _read_csv_rows(display_path, io.StringIO(text, newline=""), mapping):
            yield row._replace(sheet=title) if len(sheets) > 1 else row


def _read_csv_rows(path: Path, file: TextIO, mapping: ColumnMapping) -> Iterator[TableRow]:
    csv.field_size_limit(max(csv.field_size_limit(), _get_line_limit(mapping)))
    delimiter, first_row_number, has_header, skip_space = _sniff_layout(path, file, mapping)
    records = _read_csv_records(path, file, mapping, delimiter, skip_space)
    records = dropwhile(lambda record: record[0] < first_row_number, records)
    header, column_count = next(records)[1] if has_header else None, 0
    for name, count in Counter(header).items():
        if count > 1 and name.strip():
            raise EvaluationError(
                f"{path}, row {first_row_number}: the header has {name!r} twice. Rename one."
            )
    id_column_score = 0  # rows whose second cell looks like the question, minus the other rows
    for row_number, cells in records:
        if delimiter == "\t" and any(_contains_tsv_row(cell, len(cells)) for cell in cells):
            raise EvaluationError(
                f"{path}, row {row_number}: a quotation mark opens a cell that runs on into later "
                "rows. Put the cell in quotes, and double the quotation marks within it."
            )
        if cells == header:  # concatenated files repeat their header
            continue
        trimmed = _strip_trailing_blanks(cells)
        if header is None:
            if row_number == first_row_number and trimmed[0].strip().isdigit():
                raise EvaluationError(
                    f"{path}, row {row_number}: the first column looks like row numbers, not "
                    "questions. Remove it, or add a header."
                )
            # Without a header, a stray delimiter would be read as one more choice.
            if len(trimmed) != (column_count := column_count or len(trimmed)):
                raise EvaluationError(
                    f"{path}, row {row_number}: {len(trimmed)} cells, and row {first_row_number} "
                    f"has {column_count}. Fill in what is missing and put quotes around cells that "
                    f"contain {delimiter!r}; for varying numbers of choices, add a header."
                )
            id_column_score += 1 if _is_second_cell_question(trimmed) else -1
            row = {"question": trimmed[0], "choices": trimmed[1:-1], "answer": trimmed[-1]}
            yield TableRow(row_number, row)
        elif len(trimmed) > len(header):
            raise EvaluationError(
                f"{path}, row {row_number}: {len(trimmed)} cells under a header of {len(header)}. "
                f"Put quotes around cells that contain {delimiter!r}."
            )
        else:
            padded = [*cells, *[""] * len(header)]
            yield TableRow(row_number, dict(zip(header, padded, strict=False)))
    if id_column_score > 0:
        raise EvaluationError(
            f"{path}: the second column looks like the questions, and the first like ids or "
            "subjects. Remove the first, or add a header."
        )


def _read_csv_records(
    path: Path,
    file: TextIO,
    mapping: ColumnMapping,
    delimiter: str,
    skip_initial_space: bool = False,
    strict: bool = True,
) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not empty, with the row numbers that a spreadsheet shows."""
    has_cr_endings = False

    def read_lines() -> Iterator[str]:
        nonlocal has_cr_endings
        for line in _read_bounded_lines(path, file, mapping):
            if line.endswith(("\r", "\n")):
                has_cr_endings = line.endswith(("\r", "\r\n"))
            yield line

    file.seek(0)
    row_number = 0
    try:
        reader = csv.reader(
            read_lines(), delimiter=delimiter, skipinitialspace=skip_initial_space, strict=strict
        )
        for row_number, cells in enumerate(reader, 1):
            # If rows end in CR or CR LF, so do the lines within cells. Otherwise a CR is content,
            # as it is in one of MMLU's dev questions.
            if has_cr_endings:
                cells = [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in cells]
            if any(map(str.strip, cells)):
                yield row_number, cells
    except csv.Error as error:
        raise EvaluationError(
            f"{path}, row {row_number + 1}: {error}. Close each quoted cell, and double the "
            "quotation marks within it."
        ) from error


def _sniff_layout(path: Path, file: TextIO, mapping: ColumnMapping) -> _CsvLayout:
    """Detect the delimiter and the first row of the table, which may follow a title."""
    layouts = []
    for delimiter in DELIMITERS:
        records = _read_csv_records(path, file, mapping, delimiter, strict=False)
        try:
            if layout := _find_table_start(delimiter, islice(records, MAX_SNIFFED_ROWS), mapping):
                layouts.append(layout)
        except EvaluationError:  # with the wrong delimiter, a quoted cell may never end
            if delimiter == DELIMITERS[0]:
                raise
    if layouts:
        return min(layouts, key=lambda layout: (not layout.has_header, layout.first_row_number))
    raise EvaluationError(
        f"{path}: found no questions. Start with a header such as question,A,B,C,D,answer, or "
        "give rows of a question, its choices and the correct letter."
    )


def _find_table_start(
    delimiter: str, records: Iterable[tuple[int, list[str]]], mapping: ColumnMapping
) -> _CsvLayout | None:
    first_data_row = None
    for row_number, cells in records:
        trimmed = _strip_trailing_blanks(cells)
        if is_header(cells, mapping):
            skip_initial_space = all(cell.startswith(" ") for cell in trimmed[1:])
            return _CsvLayout(delimiter, row_number, True, skip_initial_space)
        # A row of four cells is data even if its answer is invalid, so it is never skipped.
        if len(trimmed) >= 4:
            first_data_row = first_data_row or row_number
            answer = normalize_name(trimmed[-1])
            if len(answer) == 1 or answer.isdigit():
                return _CsvLayout(delimiter, first_data_row, False, trimmed[-1].startswith(" "))
    return None


def _contains_tsv_row(cell: str, column_count: int) -> bool:
    return "\n" in cell and cell.count("\t") >= column_count - 1


def _is_second_cell_question(cells: list[str]) -> bool:
    if len(cells) < 5:  # an id, a question, two choices and an answer
        return False
    first, second, *rest = map(str.strip, cells)
    is_question = [bool(re.search(r"[?:\uff1f]$|__", cell)) for cell in (first, second, rest[0])]
    if is_question == [False, True, False]:
        return True
    return len(second) > 1.5 * max(map(len, [first, *rest])) > 9


def _strip_trailing_blanks(cells: list[str]) -> list[str]:
    end = len(cells)
    while not cells[end - 1].strip():
        end -= 1
    return cells[:end]
