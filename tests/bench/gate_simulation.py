"""Simulate the gate's error rates and power: python -m tests.bench.gate_simulation"""

from itertools import product

import numpy as np
from tabulate import tabulate

from rfs_dist.metrics.statistics import Z_95, BoundedMean

# The beta distribution of a question's probability of being answered correctly.
DIFFICULTIES = {"all or nothing": (0.03, 0.02), "mixed": (0.6, 0.4), "alike": (30, 10)}
SCENARIOS = ("outright", "uniform", "unrelated")
# (questions, samples, margin) of the table of power in docs/comparing.md.
POWER_CASES = ((30, 64, 0.05), (30, 64, 0.12), (100, 16, 0.05), (500, 8, 0.02), (500, 64, 0.01))


def draw_accuracies(generator, scenario, difficulty, shape, sample_count, drop):
    """Return each question's accuracy in A and in B, which is worse by `drop`."""
    alpha, beta = DIFFICULTIES[difficulty]
    rates_a, loss_rate = generator.beta(alpha, beta, shape), drop * (alpha + beta) / alpha
    if scenario == "outright":  # B loses random questions entirely
        rates_b = rates_a * (generator.random(shape) >= loss_rate)
    elif scenario == "uniform":
        rates_b = rates_a * (1 - loss_rate)
    else:
        rates_b = generator.beta(alpha, beta, shape) * (1 - loss_rate)
    return [generator.binomial(sample_count, item) / sample_count for item in (rates_a, rates_b)]


def compute_naive_pass_rate(differences, margin):
    """Return the pass rate of an interval that uses only the observed variance of each row."""
    standard_errors = differences.std(1, ddof=1) / np.sqrt(differences.shape[1])
    return np.mean(differences.mean(1) - Z_95 * standard_errors > -margin)


def simulate_error_rates(scenario, difficulty, question_count, sample_count, margin, trial_count):
    # An interval covers a value if and only if the z-score of that value is at most `Z_95`.
    generator, shape = np.random.default_rng(0), (trial_count, question_count)
    arguments = (generator, scenario, difficulty, shape, sample_count)

    def compute_z_scores(rows, lower_bound, mean):
        tests = [BoundedMean(row, None, lower_bound) for row in rows.tolist()]
        return np.array([np.sign(test.mean - mean) * test.compute_z_score(mean) for test in tests])

    a, b = draw_accuracies(*arguments, drop=margin)
    alpha, beta = DIFFICULTIES[difficulty]
    difference_z_scores = compute_z_scores(b - a, -1, -margin)
    accuracy_z_scores = compute_z_scores(b, 0, alpha / (alpha + beta) - margin)
    naive_false_pass_rate = compute_naive_pass_rate(b - a, margin)
    a, b = draw_accuracies(*arguments, drop=0)
    return {
        "false passes": np.mean(difference_z_scores > Z_95),
        "difference coverage": np.mean(abs(difference_z_scores) <= Z_95),
        "accuracy coverage": np.mean(abs(accuracy_z_scores) <= Z_95),
        "equal models pass": np.mean(compute_z_scores(b - a, -1, -margin) > Z_95),
        "naive: equal models pass": compute_naive_pass_rate(b - a, margin),
        "naive: false passes": naive_false_pass_rate,
    }


def main():
    names = ("scenario", "difficulty", "questions", "samples", "margin")
    grid = product(SCENARIOS, DIFFICULTIES, (30, 100, 500), (1, 4, 64), (0.01, 0.05, 0.12))
    cases = [*grid, *(("outright", "mixed", *case) for case in POWER_CASES)]
    rows = [
        dict(zip(names, case, strict=True)) | simulate_error_rates(*case, 5000) for case in cases
    ]
    print(tabulate(rows, "keys", "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
