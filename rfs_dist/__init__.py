"""Exact, fast, distributed MMLU evaluation."""

import time

# The earliest time that this package can observe. `total_seconds` counts from here.
IMPORT_TIME = time.perf_counter()

# ruff: noqa: E402
from rfs_dist.errors import EvaluationError
from rfs_dist.logs import install_default_handler
lazy from rfs_dist.api import compare, evaluate, evaluate_sweep, grade, report
lazy from rfs_dist.records import Result
lazy from rfs_dist.storage.run_files import load_result
lazy from rfs_dist.versions import __version__

__all__ = [
    "EvaluationError",
    "Result",
    "__version__",
    "compare",
    "evaluate",
    "evaluate_sweep",
    "grade",
    "load_result",
    "report",
]

install_default_handler()
