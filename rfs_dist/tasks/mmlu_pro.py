"""MMLU-Pro (Wang et al. 2024): 12,032 harder questions with up to ten choices."""

from rfs_dist.data.columns import Cells
from rfs_dist.data.sources import Benchmark, DataSource, ProcessedRow
from rfs_dist.hub import Repository
from rfs_dist.prompts.templates import MMLU_PRO_GENERATION_TEMPLATE, GenerationDefaults
from rfs_dist.tasks import Task


def _remove_padding(cells: Cells) -> ProcessedRow:
    """Remove the "N/A" that pads short lists of options, as the authors do before scoring."""
    options = cells.get("options")
    if "answer_index" in cells:  # the letter in "answer" has been wrong in some releases
        cells = {name: cell for name, cell in cells.items() if name != "answer"}
    while isinstance(options, list) and options[-1:] == ["N/A"]:
        options = options[:-1]
        cells = {**cells, "options": options}
    return ProcessedRow(cells)


BENCHMARK = Benchmark(
    title="MMLU-Pro",
    repository=Repository(
        "TIGER-Lab/MMLU-Pro", "dataset", "b189ec765aa7ed75c8acfea42df31fdae71f97be"
    ),
    subject_counts={
        "biology": 717,
        "business": 789,
        "chemistry": 1132,
        "computer science": 410,
        "economics": 844,
        "engineering": 969,
        "health": 818,
        "history": 381,
        "law": 1101,
        "math": 1351,
        "other": 924,
        "philosophy": 499,
        "physics": 1299,
        "psychology": 798,
    },
)
TASK = Task(
    name="mmlu_pro",
    data_source=DataSource(
        BENCHMARK,
        shot_split="validation",
        choice_counts=range(1, 11),  # a few questions have one, and published figures count them
        process_row=_remove_padding,
    ),
    generation_template=MMLU_PRO_GENERATION_TEMPLATE,
    generation_defaults=GenerationDefaults(shots=5),
    graders=("last_letter", "answer_is"),
)
