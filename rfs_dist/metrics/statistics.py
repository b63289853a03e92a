"""Confidence intervals and paired significance tests.

`cluster_ids` gives the question of each value when a question is observed several times, as in
several languages or in repeated rows. Those values are not independent. None means that all are.

`scipy.stats` is slow to import, so the distributions come from `scipy.special`.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import ceil, inf, sqrt
from statistics import fmean
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import brentq
lazy from scipy.special import betainc, ndtr, stdtr, stdtrit

EPSILON = 1e-12
SIGNIFICANCE_LEVEL = 0.05
Z_95 = 1.959963984540054  # the standard normal's quantile at 0.975
Z_POWER = 0.8416212335729143  # and at 0.8

ClusterIds = Sequence[Hashable] | None


class Estimate(NamedTuple):
    """A point estimate with the limits of its 95% confidence interval."""

    value: float
    low: float
    high: float


class TTestResult(NamedTuple):
    estimate: Estimate
    standard_error: float
    p_value: float


def compute_proportion_interval(
    values: Sequence[float], cluster_ids: ClusterIds
) -> tuple[float, float]:
    """Return the 95% interval of the mean of `values`, which lie between 0 and 1."""
    if cluster_ids is None and set(values) <= {0, 1}:
        return compute_wilson_interval(sum(values), len(values))
    return BoundedMean(values, cluster_ids, lower_bound=0).compute_interval(Z_95)


def compare_paired_proportions(
    differences: Sequence[float], cluster_ids: ClusterIds
) -> tuple[Estimate, float]:
    """Return the mean of `differences`, which lie between -1 and 1, and its p-value.

    The differences are weighted so that the binomial variance equals that of a sign-flip test over
    questions. For single samples of independent questions the weight is 1: McNemar's exact test.
    """
    nonzero_differences = differences if any(differences) else [1] * len(differences)
    weight = sum(map(abs, nonzero_differences)) / _sum_squares(nonzero_differences, cluster_ids)
    gain_count, loss_count = (
        weight * sum(max(0, sign * difference) for difference in differences) for sign in (1, -1)
    )
    mean = sum(differences) / len(differences)
    p_value = compute_mcnemar_p_value(gain_count, loss_count)
    if _are_independent_binary_pairs(differences, cluster_ids):
        interval = compute_tango_interval(gain_count, loss_count, len(differences))
        return Estimate(mean, *interval), p_value
    # A sign-flip test assumes symmetry, which many small gains and a few total losses violate.
    bounded_mean = BoundedMean(differences, cluster_ids, lower_bound=-1)
    p_value = max(p_value, 2 * float(ndtr(-bounded_mean.compute_z_score(0))))
    return Estimate(mean, *bounded_mean.compute_interval(Z_95)), p_value


def compare_paired_means(
    differences: Sequence[float], cluster_ids: ClusterIds
) -> TTestResult | None:
    """Return a cluster-robust t-test of `differences`, or None if there is only one cluster."""
    mean = fmean(differences)
    residuals = _sum_by_cluster([difference - mean for difference in differences], cluster_ids)
    degrees_of_freedom = len(residuals) - 1
    if degrees_of_freedom < 1:
        return None
    sum_of_squares = sum(residual * residual for residual in residuals)
    standard_error = sqrt(sum_of_squares * len(residuals) / degrees_of_freedom) / len(differences)
    margin = float(stdtrit(degrees_of_freedom, 0.975)) * standard_error
    p_value = float(not mean)
    if standard_error:
        p_value = 2 * float(stdtr(degrees_of_freedom, -abs(mean) / standard_error))
    return TTestResult(Estimate(mean, mean - margin, mean + margin), standard_error, p_value)


def estimate_sample_size(
    differences: Sequence[float], cluster_ids: ClusterIds, effect_size: float
) -> int:
    """Return how many values like `differences` detect `effect_size` with a power of 80%."""
    variance = _sum_squares(differences, cluster_ids) / len(differences)
    # Even if every difference is zero, the interval extends to Z^2 / n.
    sample_size = max((Z_95 + Z_POWER) ** 2 * variance / effect_size**2, Z_95**2 / effect_size)
    if _are_independent_binary_pairs(differences, cluster_ids):
        return ceil(sample_size)
    # The null hypothesis may involve total losses, which the observed variance does not reflect.
    bounded_mean = BoundedMean(differences, cluster_ids, lower_bound=-1)
    z_score = bounded_mean.compute_z_score(max(bounded_mean.mean - effect_size, -1 + 1e-9))
    null_variance = len(differences) * (effect_size / z_score) ** 2
    margin = Z_95 * sqrt(null_variance) + Z_POWER * sqrt(variance)
    return ceil(max(sample_size, margin**2 / effect_size**2))


def compute_wilson_interval(success_count: float, total: float) -> tuple[float, float]:
    """Return the 95% score interval of `success_count / total`."""
    center = success_count + Z_95**2 / 2
    margin = Z_95 * sqrt(success_count * (total - success_count) / total + Z_95**2 / 4)
    scale = total + Z_95**2
    low = (center - margin) / scale if success_count > 0 else 0.0
    high = (center + margin) / scale if success_count < total else 1.0
    return low, high


def compute_mcnemar_p_value(gain_count: float, loss_count: float) -> float:
    """Return the exact two-sided p-value for these counts of discordant pairs."""
    smaller, larger = sorted((gain_count, loss_count))
    return min(1.0, 2 * float(betainc(larger, smaller + 1, 0.5))) if larger else 1.0


def compute_tango_interval(
    gain_count: float, loss_count: float, total: float
) -> tuple[float, float]:
    """Return the 95% score interval of `(gain_count - loss_count) / total`.

    Unlike the Wald interval, it keeps its coverage when few pairs are discordant.
    """

    def compute_residual(difference: float, sign: int) -> float:
        # The maximum-likelihood loss rate under `difference` is the root of a quadratic.
        linear = (2 * total - gain_count + loss_count) * difference - gain_count - loss_count
        constant = -loss_count * difference * (1 - difference)
        loss_rate = (sqrt(max(0.0, linear**2 - 8 * total * constant)) - linear) / (4 * total)
        variance = max(0.0, total * (2 * loss_rate + difference * (1 - difference)))
        return sign * (total * difference - gain_count + loss_count) - Z_95 * sqrt(variance)

    def find_limit(sign: int) -> float:
        if sign * (gain_count - loss_count) == total:
            return float(sign)
        start = (gain_count - loss_count) / total + sign * EPSILON
        return float(brentq(compute_residual, start, sign, args=(sign,)))

    return find_limit(-1), find_limit(1)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted to control the family-wise error rate."""
    adjusted = [0.0] * len(p_values)
    running_max = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, min(1.0, (len(p_values) - rank) * p_values[index]))
        adjusted[index] = running_max
    return adjusted


class BoundedMean:
    """A score test for the mean of `values`, which lie between `lower_bound` and 1.

    The variance is that of the most likely distribution with the hypothesized mean: the observed
    values reweighted (Owen's empirical likelihood), plus any mass at the bound. So a small observed
    variance does not shrink the interval past what a few unobserved values at the bound could
    change. For values of 0 and 1 this gives Wilson's interval, and for -1, 0 and 1 Tango's.
    """

    def __init__(
        self, values: Sequence[float], cluster_ids: ClusterIds, lower_bound: float
    ) -> None:
        index_by_id: dict[Hashable, int] = {}
        indices = [
            index_by_id.setdefault(cluster_id, len(index_by_id))
            for cluster_id in cluster_ids or range(len(values))
        ]
        self._sums, self._sizes = np.bincount(indices, values), np.bincount(indices)
        self._lower_bound = lower_bound
        self.mean = float(self._sums.sum() / len(values))
        # An unobserved cluster has the expected size of the cluster that a random value is in.
        self._unobserved_size = float(self._sizes @ self._sizes) / len(values)

    def compute_z_score(self, hypothesized_mean: float) -> float:
        """Return the distance of the observed mean from `hypothesized_mean`, in standard errors."""
        distance = self.mean - hypothesized_mean
        if abs(distance) < EPSILON:
            return 0.0
        sign, bound = (1, self._lower_bound) if distance > 0 else (-1, 1)
        residuals = sign * (self._sums - self._sizes * hypothesized_mean)
        bound_residual = sign * self._unobserved_size * (bound - hypothesized_mean)
        min_residual = min(residuals.min(), bound_residual)
        if min_residual >= 0:
            return inf

        def compute_weighted_sum(multiplier: float) -> float:
            return float((residuals / (1 + multiplier * residuals)).sum())

        multiplier = -(1 - EPSILON) / min_residual
        if compute_weighted_sum(multiplier) < 0:  # no mass at the bound is needed
            multiplier = brentq(compute_weighted_sum, 0, multiplier)
        # That distribution's variance is the mean residual over the Lagrange multiplier.
        return sqrt(residuals.sum() * multiplier)

    def compute_interval(self, critical_value: float) -> tuple[float, float]:
        """Return the range of means whose z-score is at most `critical_value`."""

        def compute_residual(hypothesized_mean: float) -> float:
            return self.compute_z_score(hypothesized_mean) - critical_value

        def find_limit(bound: float) -> float:
            near_bound = bound + (self.mean - bound) * 1e-9
            if abs(self.mean - bound) < EPSILON or compute_residual(near_bound) <= 0:
                return float(bound)
            return float(brentq(compute_residual, self.mean, near_bound))

        return find_limit(self._lower_bound), find_limit(1)


def _are_independent_binary_pairs(differences: Sequence[float], cluster_ids: ClusterIds) -> bool:
    return cluster_ids is None and set(differences) <= {-1, 0, 1}


def _sum_squares(values: Sequence[float], cluster_ids: ClusterIds) -> float:
    """Return the sum of squares of `values` or of their cluster sums, whichever is larger."""
    return max(
        sum(value * value for value in terms)
        for terms in (values, _sum_by_cluster(values, cluster_ids))
    )


def _sum_by_cluster(values: Sequence[float], cluster_ids: ClusterIds) -> Sequence[float]:
    if cluster_ids is None:
        return values
    sums: dict[Hashable, float] = defaultdict(float)
    for cluster_id, value in zip(cluster_ids, values, strict=True):
        sums[cluster_id] += value
    return list(sums.values())
