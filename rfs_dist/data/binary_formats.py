"""Read Arrow, Parquet and xlsx files. They are compressed, so their expanded size is limited."""

import csv
import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from typing import Any

lazy import openpyxl
lazy import pyarrow
lazy import pyarrow.compute
lazy import pyarrow.parquet
lazy from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

from rfs_dist.data.columns import ColumnMapping, is_header
from rfs_dist.errors import EvaluationError, summarize_error

MAX_EXPANDED_BYTES = 256_000_000
MIN_TABLE_ROW_CELLS = 3  # a question, choices and an answer; a sheet of notes has no such row
# The prefix of a cell whose displayed text cannot be reproduced. It is a Unicode noncharacter.
UNREADABLE_MARKER = "\uffff"


def validate_expanded_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_EXPANDED_BYTES:
        raise EvaluationError(
            f"{path} expands to over the limit of {MAX_EXPANDED_BYTES // 10**6} MB. Split it."
        )


def read_arrow_records(path: Path) -> Iterator[Any]:
    """Yield the rows of `path`, an Arrow file or a directory that `save_to_disk` wrote."""
    try:
        for file in _list_arrow_files(path):
            batches, byte_count = [], 0
            for batch in _open_arrow_file(file)[1]:
                byte_count += sum(map(_count_expanded_bytes, batch.columns))
                validate_expanded_size(file, byte_count)
                batches.append(batch)
            yield from (record for batch in batches for record in batch.to_pylist())
    except (ValueError, KeyError) as error:
        raise EvaluationError(
            f"{path} is not a whole Arrow table: {summarize_error(error)}."
        ) from error


def read_parquet_records(path: Path) -> Iterator[Any]:
    try:
        _validate_parquet_size(path)
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(4096):
            yield from batch.to_pylist()
        pyarrow.default_memory_pool().release_unused()  # the pool would keep 50 MB until exit
    except pyarrow.ArrowException as error:
        raise EvaluationError(
            f"{path} is not a whole Parquet file: {summarize_error(error)}."
        ) from error


def read_class_labels(path: Path) -> dict[str, list[str]]:
    """Return the class names of each column that `datasets` saved as a `ClassLabel`."""
    if path.suffix.lower() == ".parquet":
        schema = pyarrow.parquet.read_schema(path)
    elif path.is_dir() or path.suffix.lower() == ".arrow":
        schema = _open_arrow_file(_list_arrow_files(path)[0])[0]
    else:
        return {}
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        name: feature["names"]
        for name, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def convert_sheets_to_csv(path: Path, mapping: ColumnMapping) -> dict[str, str]:
    """Return each visible sheet that holds a table, with its cells as a spreadsheet shows them."""
    try:
        with zipfile.ZipFile(path) as archive:
            validate_expanded_size(path, sum(item.file_size for item in archive.infolist()))
            content = io.BytesIO(path.read_bytes())
            workbook = openpyxl.load_workbook(content, read_only=True, data_only=True)
            sheets, character_count = {}, 0
            for sheet in (item for item in workbook.worksheets if item.sheet_state == "visible"):
                text, has_table = io.StringIO(newline=""), False
                writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
                for cells in _read_sheet_rows(sheet, archive.read(sheet._worksheet_path)):
                    character_count += sum(map(len, cells)) + len(cells)
                    validate_expanded_size(path, character_count)
                    writer.writerow(cells)
                    is_table_row = sum(bool(cell.strip()) for cell in cells) >= MIN_TABLE_ROW_CELLS
                    has_table = has_table or is_table_row or is_header(cells, mapping)
                if has_table:
                    sheets[sheet.title] = text.getvalue()
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise EvaluationError(
            f"{path} is not a whole xlsx file: {summarize_error(error)}."
        ) from error
    return sheets


def _open_arrow_file(path: Path) -> tuple[Any, Iterable[Any]]:
    """Return the schema and the batches, in the stream format (`datasets`) or the file format."""
    source = pyarrow.memory_map(str(path))
    if source.read_at(min(6, source.size()), 0) != b"ARROW1":
        stream = pyarrow.ipc.open_stream(source)
        return stream.schema, stream
    reader = pyarrow.ipc.open_file(source)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _list_arrow_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    state = json.loads((path / "state.json").read_bytes())
    return [path / item["filename"] for item in state["_data_files"]]


def _validate_parquet_size(path: Path) -> None:
    """Check the size that the metadata declares, and then that of dictionary-encoded text."""
    metadata = pyarrow.parquet.read_metadata(path)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    validate_expanded_size(
        path, sum(max(chunk.total_uncompressed_size, 32 * chunk.num_values) for chunk in chunks)
    )
    columns, byte_count = list({chunk.path_in_schema for chunk in chunks}), 0
    for batch in pyarrow.parquet.ParquetFile(path, read_dictionary=columns).iter_batches():
        byte_count += sum(map(_count_expanded_bytes, batch.columns))
        validate_expanded_size(path, byte_count)


def _count_expanded_bytes(array: Any) -> int:
    """Return the size of `array` with its dictionaries decoded, without decoding them."""
    data_type, types = array.type, pyarrow.types
    if types.is_struct(data_type):
        return sum(map(_count_expanded_bytes, array.flatten()))
    if types.is_list(data_type) or types.is_large_list(data_type):
        return _count_expanded_bytes(array.flatten())
    if types.is_dictionary(data_type) and not types.is_primitive(data_type.value_type):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return int(pyarrow.compute.sum(lengths).as_py() or 0)
    return int(array.nbytes)


def _read_sheet_rows(sheet: Any, sheet_xml: bytes) -> Iterator[list[str]]:
    # openpyxl's streaming reader reports neither merged cells nor formulas without a value.
    merges_by_row, formulas_by_row = defaultdict(list), defaultdict(list)
    for cell_range in re.findall(rb'<mergeCell ref="(\w+:\w+)"', sheet_xml):
        column, first_row, _, last_row = range_boundaries(cell_range.decode())
        merges_by_row[first_row].append((column - 1, last_row))
    unevaluated = rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f>([^<]*)</f>(?:<v ?/>|<v></v>)?</c>'
    for coordinate, formula in re.findall(unevaluated, sheet_xml):
        row_number, column = coordinate_to_tuple(coordinate.decode())
        formulas_by_row[row_number].append((column - 1, f"{UNREADABLE_MARKER}={formula.decode()}"))

    sheet.reset_dimensions()  # some programs write wrong dimensions
    merged_cells: dict[int, tuple[str, int]] = {}  # by column: (text, last row)
    for row_number, row in enumerate(sheet.iter_rows(), 1):
        cells = dict(enumerate(map(_format_cell, row))) | dict(formulas_by_row.get(row_number, ()))
        if any(cells.values()):
            for column, (text, last_row) in merged_cells.items():
                if row_number <= last_row:
                    cells[column] = text
        for column, last_row in merges_by_row.get(row_number, ()):
            merged_cells[column] = cells.get(column, ""), last_row
        yield [cells.get(column, "") for column in range(max(cells, default=-1) + 1)]


def _format_cell(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        return f"{UNREADABLE_MARKER}{value}"
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if cell.number_format in ("General", "@"):
            return f"{value:.15g}"
        if match := re.fullmatch(r"(#,##)?0(?:\.(0+))?(%?)", cell.number_format):
            format_spec = f"{',' if match[1] else ''}.{len(match[2] or '')}{match[3] or 'f'}"
            with localcontext(rounding=ROUND_HALF_UP):
                return format(Decimal(f"{value:.15g}"), format_spec)
    return f"{UNREADABLE_MARKER}{value}"
