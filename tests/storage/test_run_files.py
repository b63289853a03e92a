import json
from pathlib import Path

import pytest

from rfs_dist import EvaluationError, load_result, report
from tests.support.runs import build_rows, save_letter_run


def test_damaged_and_newer_directories_are_rejected():
    save_letter_run("a", build_rows(4, {2, 3}))
    samples_path, results_path = Path("a/samples.jsonl"), Path("a/results.json")
    samples_path.write_text("".join(samples_path.read_text().splitlines(keepends=True)[:3]))
    with pytest.raises(EvaluationError, match=r"damaged.*3 of 4"):
        load_result("a")
    text = results_path.read_text()
    results_path.write_text(text.replace('"format_version": 3', '"format_version": 4'))
    with pytest.raises(EvaluationError, match="newer rfs_dist"):
        load_result("a")


@pytest.mark.parametrize("key", ["accuracy", "ci_low", "macro_accuracy", "by_subset", "readings"])
def test_edited_metric_is_rejected(key):
    save_letter_run("a", build_rows(4, {2, 3}))
    summary = json.loads(Path("a/results.json").read_text())
    if isinstance(summary[key], dict):
        next(iter(summary[key].values()))["accuracy"] = 0.9
    else:
        summary[key] = 0.9
    Path("a/results.json").write_text(json.dumps(summary))
    with pytest.raises(EvaluationError, match=f"damaged .{key}"):
        report("a")
