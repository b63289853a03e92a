import numpy as np
import pytest
from scipy import optimize, special, stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

from rfs_dist.metrics.statistics import (
    apply_holm_correction,
    compute_mcnemar_p_value,
    compute_tango_interval,
    compute_wilson_interval,
)


@pytest.mark.parametrize(
    ("success_count", "total"), [(86, 270), (0, 5), (5, 5), (1, 1), (3600, 14_042)]
)
def test_wilson_interval_matches_statsmodels(success_count, total):
    expected = proportion_confint(success_count, total, method="wilson")
    assert compute_wilson_interval(success_count, total) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("gain_count", "loss_count"), [(0, 0), (0, 6), (7, 7), (30, 38), (1500, 1380)]
)
def test_mcnemar_p_value_matches_statsmodels(gain_count, loss_count):
    assert compute_mcnemar_p_value(gain_count, loss_count) == pytest.approx(
        mcnemar([[9, gain_count], [loss_count, 9]]).pvalue
    )


def test_holm_correction_matches_statsmodels():
    p_values = [0.04, 0.001, 0.9, 0.012, 0.012, 0.3]
    assert apply_holm_correction(p_values) == pytest.approx(
        multipletests(p_values, method="holm")[1]
    )


@pytest.mark.parametrize(
    ("gain_count", "loss_count", "total"), [(30, 38, 270), (9, 1, 20), (0, 3, 50), (0, 0, 40)]
)
def test_tango_limits_are_where_the_score_test_rejects(gain_count, loss_count, total):
    counts = np.array([gain_count, loss_count, total - gain_count - loss_count])

    def compute_chi_square(difference):
        """Test against the maximum-likelihood table for `difference`, fitted numerically."""

        def compute_probabilities(loss):
            return np.array([loss + difference, loss, 1 - 2 * loss - difference])

        optimum = optimize.minimize_scalar(
            lambda loss: -special.xlogy(counts, compute_probabilities(loss)).sum(),
            bounds=(max(0, -difference), (1 - difference) / 2),
            options={"xatol": 1e-12},
        )
        expected = total * compute_probabilities(optimum.x)
        return ((counts - expected) ** 2 / expected).sum()

    low, high = compute_tango_interval(gain_count, loss_count, total)
    assert low < (gain_count - loss_count) / total < high
    assert [compute_chi_square(low), compute_chi_square(high)] == pytest.approx(
        [stats.chi2.ppf(0.95, 1)] * 2, abs=1e-4
    )


def test_tango_interval_when_all_pairs_are_discordant():
    low, high = compute_tango_interval(5, 0, 5)
    assert (low, high) == pytest.approx((2 * compute_wilson_interval(5, 5)[0] - 1, 1))
    assert compute_tango_interval(0, 5, 5) == pytest.approx((-high, -low))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("total", "gain", "loss"),
    [(100, 0.15, 0.10), (270, 0.11, 0.14), (270, 0.03, 0.03), (14_042, 0.06, 0.05)],
)
def test_tango_interval_has_nominal_coverage(total, gain, loss):
    tables = np.random.default_rng(0).multinomial(total, [gain, loss, 1 - gain - loss], 10_000)
    intervals = np.array(
        [
            compute_tango_interval(gain_count, loss_count, total)
            for gain_count, loss_count, _ in tables.tolist()
        ]
    )
    coverage = np.mean((intervals[:, 0] <= gain - loss) & (gain - loss <= intervals[:, 1]))
    assert 0.94 <= coverage <= 0.96
