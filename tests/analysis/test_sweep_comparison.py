import json
from dataclasses import replace

import pytest
from scipy.stats import binomtest
from statsmodels.stats.multitest import multipletests

from rfs_dist import compare, report
from tests.support.processes import run_cli
from tests.support.runs import build_rows, save_letter_run


@pytest.fixture
def sweep():
    correct_by_step = {0: range(156), 10: range(10, 180), 200: range(200), 1000: range(30, 202)}
    return {
        f"step{step}": save_letter_run(f"sweep/step{step}", build_rows(400, correct_indices))
        for step, correct_indices in correct_by_step.items()
    }


def test_best_checkpoint_and_regression_are_reported(sweep):
    comparison = compare("sweep")
    assert comparison.verdict == (
        "step200 is best, at 50.00%: 11.00 points above the baseline step0, which is more than "
        "chance would explain. Accuracy falls beyond chance at step1000 (-7.00)."
    )
    checkpoints = list(comparison.checkpoints.values())
    tests = [item.against_baseline for item in checkpoints[1:]]
    tests += [item.against_previous for item in checkpoints[2:]]
    flip_counts = [(24, 10), (44, 0), (46, 30), (30, 0), (2, 30)]
    p_values = [binomtest(gains, gains + losses).pvalue for gains, losses in flip_counts]
    expected = multipletests(p_values, method="holm")[1]
    assert [test.p_holm for test in tests] == pytest.approx(expected)
    assert compare(sweep) == compare(*sweep.values()) == comparison
    assert comparison.verdict in " ".join(run_cli("compare", "sweep").out.split())


def test_two_runs_and_a_mapping_keep_their_order(sweep):
    [path] = report("sweep/step200", "sweep/step0", output="r.html")
    assert compare("sweep/step200", "sweep/step0").verdict in path.read_text()
    assert compare({"old": sweep["step200"], "new": sweep["step0"]}).baseline == "old"
    assert compare(*reversed(sweep.values())).baseline == "step0"


def test_baseline_can_be_inside_or_outside_the_sweep(sweep):
    record = json.loads(run_cli("compare", "sweep", "--baseline", "step200", "--json").out)
    assert (record["best"], record["challenger"]) == ("step200", "step1000")
    assert compare("sweep", baseline="sweep/step10/").baseline == "step10"
    save_letter_run("released", build_rows(300, range(100)))
    comparison = compare("sweep", baseline="released")
    assert (comparison.baseline, comparison.num_examples) == ("released", 300)
    assert comparison.checkpoints["step200"].against_baseline.difference == pytest.approx(1 / 3)
    assert (
        "Did you mean"
        in run_cli("report", "sweep", "--baseline", "step20", status=2).get_error_line()
    )


def test_unsaved_results_get_distinct_labels(sweep):
    unsaved_results = [
        replace(result, folder=None, model=result.model | {"name": "live"})
        for result in sweep.values()
    ]
    assert compare(unsaved_results).best == "live #3"
    [path] = report(dict(enumerate(unsaved_results)), output="r.html")
    assert "2 is best" in path.read_text()


def test_no_checkpoint_is_best_at_chance_level():
    runs = {
        f"step{step}": save_letter_run(f"step{step}", build_rows(400, range(95 + step)))
        for step in (0, 5, 9)
    }
    verdict = compare(runs).verdict
    assert "is best" not in verdict and "No checkpoint is clearly above guessing" in verdict
