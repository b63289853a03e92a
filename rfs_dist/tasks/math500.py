"""MATH-500 (Hendrycks et al. 2021; Lightman et al. 2023), with the book's chapter 3 prompt."""

from rfs_dist.data.columns import Cells
from rfs_dist.data.sources import FREE_ANSWER_CHOICE_COUNTS, Benchmark, DataSource, ProcessedRow
from rfs_dist.hub import Repository
from rfs_dist.prompts.templates import MATH_GENERATION_TEMPLATE
from rfs_dist.tasks import Task


def _set_subject(cells: Cells) -> ProcessedRow:
    """Use one subject, so that --limit N is the first N problems, as the book's --dataset_size."""
    return ProcessedRow(cells | {"subject": "math500"})


BENCHMARK = Benchmark(
    title="MATH-500",
    repository=Repository(
        "HuggingFaceH4/MATH-500", "dataset", "6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be"
    ),
    subject_counts={"math500": 500},
    digests={"test": {"math500": "5c7f5ca8"}},
    split_files={"test": "test.jsonl"},
)
TASK = Task(
    name="math500",
    data_source=DataSource(
        BENCHMARK,
        shot_split=None,
        choice_counts=FREE_ANSWER_CHOICE_COUNTS,
        process_row=_set_subject,
    ),
    protocol="generate",
    generation_template=MATH_GENERATION_TEMPLATE,
    graders=("math", "boxed"),
)
