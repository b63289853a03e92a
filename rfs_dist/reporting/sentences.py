"""Sentences about results and comparisons, shared by the terminal output and the HTML report.

A `describe_*` function returns an empty string if its subject does not apply.
"""

from rfs_dist.analysis.comparison import (
    AdjustedDifference,
    Comparison,
    SweepComparison,
    get_significant_sign,
)
from rfs_dist.records import Result
from rfs_dist.text import format_count, format_p_value

MAX_LISTED_GROUPS = 10


def describe_completions(result: Result) -> str:
    if not (counts := result.generation):
        return ""
    length_clause = (
        f"a median of {counts['median_tokens']:,.0f} tokens, and {counts['num_at_limit']:,} reached"
    )
    if result.by_budget:
        trace_count = counts["num_completions"]
        return f"The {trace_count:,} reasoning traces have {length_clause} the largest budget."
    text = (
        f"Of {counts['num_completions']:,} replies, {counts['num_correct']:,} are right and "
        f"{counts['num_wrong']:,} wrong; {counts['num_cut_off']:,} more were cut off, and "
        f"{counts['num_without_answer']:,} held no answer."
    )
    if counts["num_tokens"]:  # imported completions have no token counts
        text += f" They have {length_clause} the limit."
    return text


def describe_bits_per_byte(result: Result) -> str:
    if result.gold_bits_per_byte is None:
        return ""
    return (
        f"The right answers cost {result.gold_bits_per_byte:.4f} bits a byte (lower fits better)."
    )


def describe_data_corrections(result: Result) -> str:
    """Describe the questions that the task excluded, and the targets that it corrected."""
    excluded_counts, corrected_count = result.data["left_out"], result.data["num_corrected"]
    sentences = []
    if excluded_counts:
        reasons = ", ".join(f"{reason} ({count:,})" for reason, count in excluded_counts.items())
        total = sum(excluded_counts.values())
        sentences.append(f"Left out of these subjects: {total:,}, for {reasons}.")
    if corrected_count:
        sentences.append(f"Scored with a corrected key: {corrected_count:,}.")
    return " ".join(sentences)


def describe_rotation(result: Result) -> str:
    if not (rotation := result.rotation):
        return ""
    text = (
        f"Averaged over the choices' orders, accuracy is {rotation['order_averaged_accuracy']:.2%}."
    )
    if rotation["num_rotated"]:
        text += (
            f" The answer survives every order on {rotation['consistent_share']:.2%} of "
            f"{rotation['num_rotated']:,} rotated questions."
        )
    if rotation["num_unrotated"]:
        text += f" Unrotated, as their choices refer to one another: {rotation['num_unrotated']:,}."
    return text


def list_caveats(comparison: Comparison) -> list[str]:
    caveats = list(comparison.notes)
    if comparison.num_only_in_a or comparison.num_only_in_b:
        caveats.append(
            "The runs have different questions. They are compared on the "
            f"{comparison.num_examples:,} that they share, leaving out "
            f"{comparison.num_only_in_a:,} of A and {comparison.num_only_in_b:,} of B."
        )
    return caveats


def describe_difference(comparison: Comparison) -> str:
    test_name = "exact McNemar"
    if comparison.has_repeats:
        test_name = "with each question's samples as one cluster, McNemar"
    elif comparison.repeats_across_languages:
        test_name = "with each question's languages or copies as one cluster, McNemar"
    return (
        f"On {comparison.num_examples:,} questions A scores {comparison.accuracy_a:.2%} and B "
        f"{comparison.accuracy_b:.2%}. B minus A is {100 * comparison.difference:+.2f} points "
        f"(95% interval {100 * comparison.ci_low:+.2f} to {100 * comparison.ci_high:+.2f}); "
        f"{test_name} {_describe_p_value(comparison.p_value)}."
    )


def describe_disagreement(comparison: Comparison) -> str:
    if not comparison.readings_disagree:
        return ""
    text_by_sign = {1: "B is higher", 0: "the difference may be noise", -1: "B is lower"}
    clauses = (
        f"by {name}, {text_by_sign[get_significant_sign(test)]}"
        for name, test in comparison.readings.items()
    )
    return f"But the readings disagree: {'; '.join(clauses)}."


def describe_bits_per_byte_change(comparison: Comparison) -> str:
    if (change := comparison.gold_bits_per_byte) is None:
        return ""
    text_by_sign = {
        -1: "B fits the right answers more closely",
        0: "Neither clearly fits the right answers more closely",
        1: "B fits the right answers less closely",
    }
    uncertainty = f"95% interval {change.ci_low:+.4f} to {change.ci_high:+.4f}"
    if change.standard_error:
        uncertainty += f"; {abs(change.difference) / change.standard_error:.1f} standard errors"
    return (
        f"{text_by_sign[get_significant_sign(change)]}: they cost {change.mean_a:.4f} bits a byte "
        f"in A and {change.mean_b:.4f} in B. B minus A is {change.difference:+.4f} "
        f"({uncertainty}); paired t-test {_describe_p_value(change.p_value)}. That measures fit, "
        "and not how often a model is right."
    )


def describe_agreement(comparison: Comparison) -> str:
    if comparison.agreement is None:
        return ""
    text = f"They give the same answer to {comparison.agreement:.2%} of the questions"
    if comparison.divergence is None:
        return f"{text}."
    return f"{text}; over the choices, B diverges from A by {comparison.divergence:.3g} nats (KL)."


def describe_changed_groups(tests: dict[str, AdjustedDifference], group_noun: str) -> str:
    """Name the groups in `tests` that changed significantly. `group_noun` is, say, "subject"."""
    changes = {name: 100 * test.difference for name, test in tests.items() if test.is_significant}
    text = (
        f"{len(changes)} of {format_count(len(tests), group_noun)} changed beyond chance, after "
        "Holm's correction"
    )
    if names := sorted(changes, key=lambda name: -abs(changes[name]))[:MAX_LISTED_GROUPS]:
        text += ": " + ", ".join(f"{name} ({changes[name]:+.1f})" for name in names)
    if len(changes) > MAX_LISTED_GROUPS:
        text += ", and smaller ones that the table has"
    return f"{text}."


def describe_gate(comparison: Comparison) -> str:
    if (gate := comparison.gate) is None:
        return ""
    drop = f"a drop of over {100 * gate.max_drop:g} point{'s' * (gate.max_drop != 0.01)}"
    if gate.passed:
        return f"Gate passed: the interval rules out {drop}."
    if gate.outcome == "worse":
        return f"Gate failed: the whole interval is {drop}."
    questions = format_count(comparison.num_examples, "question")
    text = f"Gate failed: {questions} cannot rule out {drop}."
    if gate.num_needed is None:
        return f"{text} The difference is at that margin, where no number of questions would do."
    assumption = "what it is here" if gate.assumed_difference else "zero"
    # The factor ensures that rounding to two significant digits never lowers the count.
    rounded_count = int(float(f"{gate.num_needed * 1.05:.2g}"))
    return f"{text} About {rounded_count:,} would decide, if the true difference is {assumption}."


def describe_sweep_tests(sweep: SweepComparison) -> str:
    return (
        f"Changes are in points, on {format_count(sweep.num_examples, 'question')}. p is "
        f"McNemar's, with Holm's correction for {format_count(sweep.num_tests, 'test')}, and * "
        "marks those below 0.05. The best of many is partly lucky: confirm its score on other "
        "questions."
    )


def format_test_cells(test: AdjustedDifference | None) -> tuple[str, str]:
    """Return the table cells for the difference in points and for the adjusted p-value."""
    if test is None:
        return "", ""
    marker = "* " if test.is_significant else ""
    return f"{marker}{100 * test.difference:+.2f}", format_p_value(test.p_holm)


def _describe_p_value(p_value: float) -> str:
    return f"p = {format_p_value(p_value)}".replace("= <", "<")
