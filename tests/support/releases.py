"""Run the command of an earlier release, from the git history."""

import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from rfs_dist import load_result
from rfs_dist.storage.run_files import format_results_file, format_sample_lines
from tests.support.processes import ROOT, Process


def extract_release(commit, directory):
    """Extract `commit` into `directory`, and return a function that runs its command."""
    archive = shutil.which("git") and subprocess.run(
        ["git", "archive", "--format=zip", commit, "rfs_dist"], cwd=ROOT, capture_output=True
    )
    if not archive or archive.returncode:
        pytest.skip(f"{commit} is not in this copy's history")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(directory)
    command = (sys.executable, "-m", "tests.support.release_command", directory)

    def run_release(*arguments):
        return Process(*command, *arguments).wait_for_exit()

    return run_release


def assert_contains(saved, loaded):
    """Assert that `loaded` has every key of `saved`, at any depth, with the same value."""
    if isinstance(saved, dict):
        for key, value in saved.items():
            assert_contains(value, loaded[key])
    else:
        assert loaded == saved


def assert_loads_all_values(directory, format_version):
    """Load the run in `directory`, and assert that it keeps every saved value."""
    result = load_result(directory)
    saved = json.loads(Path(directory, "results.json").read_text())
    assert saved.pop("format_version") == format_version
    assert_contains(saved, json.loads(format_results_file(result)))
    lines = Path(directory, "samples.jsonl").read_text().splitlines()
    for line, loaded in zip(lines, format_sample_lines(result), strict=True):
        assert_contains(json.loads(line), json.loads(loaded))
    return result
