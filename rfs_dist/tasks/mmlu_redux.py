"""MMLU-Redux 2.0 (Gema et al. 2024): 100 questions of each MMLU subject, checked by its authors."""

from rfs_dist.data.answers import convert_to_letter
from rfs_dist.data.columns import Cells, RowError, normalize_column_names, normalize_name
from rfs_dist.data.sources import Benchmark, DataSource, ProcessedRow
from rfs_dist.hub import Repository
from rfs_dist.tasks import Task
from rfs_dist.tasks.mmlu import CATEGORIES, TEST_COUNTS

_EXCLUSION_REASONS = {
    "badquestionclarity": "an unclear question",
    "badoptionsclarity": "unclear choices",
    "nocorrectanswer": "no correct answer",
    "multiplecorrectanswers": "several correct answers",
    "expert": "left for an expert",
}


def _apply_error_type(cells: Cells) -> ProcessedRow:
    """Keep, correct or exclude the row, according to its `error_type` column."""
    cells = normalize_column_names(cells)
    if "errortype" not in cells:
        raise RowError("no 'error_type' column, which MMLU-Redux's form has")
    raw_error_type = cells.pop("errortype")
    error_type = normalize_name(str(raw_error_type))  # the authors' case and spacing vary
    answer = convert_to_letter(cells.get("answer"))
    correction = convert_to_letter(cells.pop("correctanswer", None))
    if error_type == "ok":
        return ProcessedRow(cells | {"answer": answer} if answer else cells)
    if error_type == "wronggroundtruth":
        if correction is None:
            return ProcessedRow(cells, exclusion_reason="a wrong key with no correction")
        return ProcessedRow(cells | {"answer": correction}, is_corrected=correction != answer)
    if error_type not in _EXCLUSION_REASONS:
        raise RowError(f"the error_type {raw_error_type!r} is not one of MMLU-Redux's")
    return ProcessedRow(cells, exclusion_reason=_EXCLUSION_REASONS[error_type])


BENCHMARK = Benchmark(
    title="MMLU-Redux",
    repository=Repository(
        "edinburgh-dawg/mmlu-redux-2.0", "dataset", "372ea425445d51e1ba1188c56e5e893f8138621f"
    ),
    subject_counts=dict.fromkeys(TEST_COUNTS, 100),
    groups=CATEGORIES,
)
TASK = Task(
    name="mmlu_redux",
    data_source=DataSource(BENCHMARK, shot_split=None, process_row=_apply_error_type),
)
