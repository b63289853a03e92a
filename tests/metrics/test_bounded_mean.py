"""Intervals for several samples of each question, checked in seeded simulations."""

import numpy as np
import pytest

from rfs_dist.analysis.comparison import evaluate_gate
from rfs_dist.metrics.statistics import (
    Z_95,
    BoundedMean,
    compare_paired_proportions,
    compute_proportion_interval,
    compute_tango_interval,
    compute_wilson_interval,
)
from tests.bench.gate_simulation import simulate_error_rates


def test_binary_values_give_wilson_and_tango_intervals():
    for success_count in (0, 7, 20):
        interval = BoundedMean(
            [1] * success_count + [0] * (20 - success_count), None, 0
        ).compute_interval(Z_95)
        assert interval == pytest.approx(compute_wilson_interval(success_count, 20), abs=1e-6)
    for gain_count, loss_count in [(0, 0), (5, 0), (0, 3), (9, 4)]:
        differences = [1] * gain_count + [-1] * loss_count + [0] * (40 - gain_count - loss_count)
        interval = BoundedMean(differences, None, -1).compute_interval(Z_95)
        assert interval == pytest.approx(
            compute_tango_interval(gain_count, loss_count, 40), abs=1e-6
        )


def test_one_more_wrong_sample_does_not_narrow_the_interval():
    equal, worse = [0.0] * 30, [-1 / 64] + [0.0] * 29
    assert not evaluate_gate(equal, None, 0.01).passed
    assert not evaluate_gate(worse, None, 0.01).passed
    lows = [compare_paired_proportions(differences, None)[0].low for differences in (equal, worse)]
    assert lows[0] - 0.001 < lows[1] < lows[0]


def test_clustered_rows_equal_the_means_of_their_questions():
    rows = np.random.default_rng(0).binomial(1, 0.7, (25, 8))
    by_row = compute_proportion_interval(rows.flatten().tolist(), np.arange(25).repeat(8).tolist())
    assert by_row == pytest.approx(compute_proportion_interval(rows.mean(1).tolist(), None))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "question_count", "sample_count", "margin"),
    [("outright", 30, 64, 0.05), ("outright", 500, 8, 0.01), ("uniform", 100, 4, 0.05)],
)
def test_false_pass_rate_and_coverage(scenario, question_count, sample_count, margin):
    rates = simulate_error_rates(
        scenario, "mixed", question_count, sample_count, margin, trial_count=1500
    )
    assert rates["false passes"] <= 0.035
    assert min(rates["difference coverage"], rates["accuracy coverage"]) >= 0.935
