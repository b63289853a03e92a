"""MMLU (Hendrycks et al. 2021): 14,042 questions with four choices, in 57 subjects.

mmlu_subjects.csv has each subject's category, its number of test questions, and `compute_digest`
of its test and dev questions as the authors published them.
"""

import csv
from pathlib import Path

from rfs_dist.data.sources import Benchmark, DataSource
from rfs_dist.hub import Repository
from rfs_dist.tasks import Task

with Path(__file__).with_name("mmlu_subjects.csv").open(encoding="utf-8", newline="") as _file:
    _ROWS = list(csv.DictReader(_file))

CATEGORIES = {
    category: [row["subject"] for row in _ROWS if row["category"] == category]
    for category in ("stem", "humanities", "social_sciences", "other")
}
TEST_COUNTS = dict(sorted((row["subject"], int(row["test_count"])) for row in _ROWS))

BENCHMARK = Benchmark(
    title="MMLU",
    repository=Repository("cais/mmlu", "dataset", "c30699e8356da336a370243923dbaf21066bb9fe"),
    subject_counts=TEST_COUNTS,
    digests={
        split: {row["subject"]: row[f"{split}_digest"] for row in _ROWS}
        for split in ("test", "dev")
    },
    groups=CATEGORIES,
    split_files={
        split: f"all/{split}-00000-of-00001.parquet" for split in ("test", "validation", "dev")
    },
)
TASK = Task(name="mmlu", data_source=DataSource(BENCHMARK))
