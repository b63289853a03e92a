import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binomtest, entropy, ttest_rel

from rfs_dist import EvaluationError
from rfs_dist.analysis.comparison import compare_runs
from rfs_dist.data import Example, Subset
from rfs_dist.records import LogprobOutput
from rfs_dist.reporting.terminal import format_comparison
from tests.support.processes import run_cli
from tests.support.runs import build_scored_samples, save_letter_run, save_samples


def parse_rows(bits, subset="law"):
    """Return a row for each character of `bits`, which is correct if that is "1"."""
    return [(subset, f"Question {index}?", bit == "1") for index, bit in enumerate(bits)]


def save_two_token_run(directory, logprobs, languages=("",)):
    """`logprobs` has the shape (questions, 2 choices, 2 tokens). The first choice is the target."""
    rows = [
        (
            Example(Subset("law", language), index, f"Q{index}", ("yés", "no"), 0, f"law/{index}"),
            LogprobOutput(index, row.sum(1).tolist(), [2, 2], False, row.tolist(), [1, 1]),
            None,
        )
        for language in languages
        for index, row in enumerate(logprobs)
    ]
    return save_samples(directory, build_scored_samples(rows, "teacher_forced"), "teacher_forced")


@pytest.mark.slow
def test_significant_gain_in_one_subject():
    save_letter_run("a", parse_rows("0" * 14 + "1" * 6) + parse_rows("0011", "art"))
    save_letter_run("b", parse_rows("1" * 19 + "0") + parse_rows("0101", "art"))
    record = json.loads(run_cli("compare", "a", "b", "--json").out)
    assert record["difference"] == pytest.approx(13 / 24)
    assert 0 < record["ci_low"] < record["difference"] < record["ci_high"]
    assert record["p_value"] == pytest.approx(binomtest(15, 17).pvalue)
    assert record["by_subset"]["law"]["p_holm"] == pytest.approx(2 * binomtest(14, 15).pvalue)
    losses = [flip["question"] for flip in record["flipped"] if not flip["gained"]]
    assert losses == ["Question 19?", "Question 2?"]
    lines = run_cli("compare", "b", "a").out.splitlines()
    assert lines[-1].startswith("B is worse than A by 54.17 points")
    assert max(map(len, lines)) <= 80


def test_small_difference_is_insignificant():
    a, b = save_letter_run("a", parse_rows("0011")), save_letter_run("b", parse_rows("0111"))
    assert "may well be noise" in compare_runs(a, b).verdict
    assert (compare_runs(a, a).p_value, compare_runs(a, a).flipped) == (1, [])


def test_samples_are_paired_by_content_and_differences_are_reported():
    duplicates = [("law", "Twice?", True), ("law", "Twice?", False)]
    a = save_letter_run("a", parse_rows("01101") + duplicates)
    b = save_letter_run("b", parse_rows("011")[::-1] + duplicates + parse_rows("1", "art"), shots=5)
    comparison = compare_runs(a, b)
    assert (comparison.num_examples, comparison.flipped) == (5, [])
    text = " ".join(format_comparison(comparison).split())
    assert "on the 5 that they share, leaving out 2 of A and 1 of B" in text
    assert "shots (0 in A, 5 in B)" in text
    with pytest.raises(EvaluationError, match="no question in common"):
        compare_runs(a, save_letter_run("c", parse_rows("1", "art") + parse_rows("1", "music")))
    assert compare_runs(a, save_letter_run("d", parse_rows("111", "renamed"))).num_examples == 3


def test_verdict_names_differing_settings_and_ranks_only_equal_prompts():
    a, b = save_letter_run("a", parse_rows("0" * 20)), save_letter_run("b", parse_rows("1" * 20))
    a = replace(a, model=a.model | {"fingerprint": "1"})

    def get_verdict(settings=(), **model):
        modified = replace(b, settings=b.settings | dict(settings), model=b.model | model)
        return compare_runs(a, modified).verdict

    assert get_verdict({"protocol": "cloze"}, fingerprint="1") == (
        "B scores 100.00 points higher than A, which is more than chance would explain, but they "
        "are the same weights, and differ in protocol (letter in A, cloze in B)."
    )
    verdict = get_verdict({"chat": True})
    assert "better" not in verdict and "chat (off in A, on" in verdict
    verdict = get_verdict(tokenizer_fingerprint="f00")
    assert verdict.startswith("B is better")
    assert verdict.endswith("differ in tokenizer or chat template.")


def test_each_reading_and_the_fit_match_scipy():
    logprobs_a, logprobs_b = np.random.default_rng(0).normal(-9, 1, (2, 200, 2, 2))
    logprobs_b[:, 0] += [-1, 3]  # in B the target's letter is less likely, and its text more
    a, b = save_two_token_run("a", logprobs_a), save_two_token_run("b", logprobs_b)
    comparison = compare_runs(a, b)
    for name, score in {"sum": lambda x: x.sum(2), "letter": lambda x: x[:, :, 0]}.items():
        differences = score(logprobs_a).argmax(1) - score(logprobs_b).argmax(1)
        assert comparison.readings[name].difference == pytest.approx(differences.mean())
        expected = binomtest((differences > 0).sum(), (differences != 0).sum()).pvalue
        assert comparison.readings[name].p_value == pytest.approx(expected)

    bits = [-x[:, 0].sum(1) / np.log(2) / len(" A. yés".encode()) for x in (logprobs_b, logprobs_a)]
    fit, expected = comparison.gold_bits_per_byte, ttest_rel(*bits)
    assert fit.difference / fit.standard_error == pytest.approx(expected.statistic)
    assert (fit.ci_low, fit.ci_high) == pytest.approx(expected.confidence_interval())
    assert fit.p_value == pytest.approx(expected.pvalue, rel=1e-6, abs=0)
    text = " ".join(format_comparison(comparison).split())
    assert "by sum, B is higher; by letter, B is lower." in text
    assert "B fits the right answers more closely" in text
    assert not compare_runs(a, a).readings_disagree and "exact McNemar" in text
    chat_run = replace(b, settings=b.settings | {"chat": True})
    assert compare_runs(a, chat_run).gold_bits_per_byte is None  # its targets are a byte shorter


def test_equal_outcomes_in_more_languages_add_no_evidence():
    logprobs_a, logprobs_b = np.random.default_rng(1).normal(-9, 1, (2, 60, 2, 2))

    def compute_statistics(languages):
        a = save_two_token_run(f"a{len(languages)}", logprobs_a, languages)
        b = save_two_token_run(f"b{len(languages)}", logprobs_b, languages)
        comparison = compare_runs(a, b)
        assert ("exact" in format_comparison(comparison)) == (len(languages) == 1)
        fit = comparison.gold_bits_per_byte
        return a.ci_low, a.ci_high, comparison.ci_low, comparison.p_value, fit.p_value

    assert compute_statistics(("de", "fr", "it")) == pytest.approx(compute_statistics(("",)))


def test_agreement_and_divergence_match_scipy():
    logprobs_a, logprobs_b = np.random.default_rng(2).normal(-9, 1, (2, 40, 2, 2))
    a, b = save_two_token_run("a", logprobs_a), save_two_token_run("b", logprobs_b)
    comparison, pairs = compare_runs(a, b), list(zip(a.samples, b.samples, strict=True))
    assert comparison.agreement == np.mean([x.prediction == y.prediction for x, y in pairs])
    expected = np.mean([entropy(softmax(x.scores), softmax(y.scores)) for x, y in pairs])
    assert comparison.divergence == pytest.approx(expected) and expected > 0
