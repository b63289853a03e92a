"""MMMLU (OpenAI 2024): MMLU's test questions, translated into 14 languages."""

import re

from rfs_dist.data.columns import Cells, normalize_column_names
from rfs_dist.data.sources import Benchmark, DataSource, ProcessedRow
from rfs_dist.hub import Repository
from rfs_dist.tasks import Task
from rfs_dist.tasks.mmlu import CATEGORIES, TEST_COUNTS


def _parse_language(name: str) -> str | None:
    """Return "DE_DE" for both the config DE_DE and its file, mmlu_DE-DE.csv."""
    match = re.search(r"(?<![A-Z])([A-Z]{2})[-_]([A-Z]{2})(?![A-Z])", name.upper())
    return f"{match[1]}_{match[2]}" if match else None


def _clean_row(cells: Cells) -> ProcessedRow:
    cells = normalize_column_names(cells)
    if isinstance(subject := cells.get("subject"), str):  # some subjects are file names
        cells["subject"] = re.sub(r"_test[.-].*", "", subject)
    required = [cells[name] for name in ("question", "a", "b", "c", "d", "answer") if name in cells]
    is_complete = all(cell is not None and str(cell).strip() for cell in required)
    return ProcessedRow(cells, exclusion_reason=None if is_complete else "an empty cell")


BENCHMARK = Benchmark(
    title="MMMLU",
    repository=Repository("openai/MMMLU", "dataset", "325a01dc3e173cac1578df94120499aaca2e2504"),
    subject_counts=TEST_COUNTS,
    groups=CATEGORIES,
)
TASK = Task(
    name="mmmlu",
    data_source=DataSource(
        BENCHMARK, shot_split=None, process_row=_clean_row, parse_language=_parse_language
    ),
)
