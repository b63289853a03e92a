"""The text of a comparison's `verdict` and `notes`, which `compare --json` prints."""

from collections.abc import Mapping

from rfs_dist.records import GraderRecord, Result
from rfs_dist.storage.comparability import SettingDifferences, SettingValue, find_differing_settings
from rfs_dist.text import format_count

TIE_TOLERANCE = 1e-12

# These settings' values are hashes or long texts, so only a description is shown.
_OPAQUE_SETTING_DESCRIPTIONS = {
    "tokenizer": "tokenizer or chat template",
    "rendering": "how their releases applied the chat template or ended a reply",
    "bos": "--bos or --no_bos",
    "system": "system message",
    "preamble": "the header or shots before each question",
}
_VALUE_LABELS = {"None": "none", "True": "on", "False": "off"}


def format_pair_verdict(
    *,
    difference: float,
    is_significant: bool,
    example_count: int,
    flip_count: int,
    setting_differences: SettingDifferences,
    has_same_weights: bool,
    has_same_prompts: bool,
) -> str:
    """Summarize the `difference` in accuracy of run B from run A.

    Only a different model that had the same prompts is called better or worse.
    """
    points, questions = _format_points(difference), format_count(example_count, "question")
    direction = "higher" if difference > 0 else "lower"
    if not flip_count:
        text = "A and B get exactly the same questions right"
    elif not difference:
        text = f"A and B score the same on these {questions}"
    elif not is_significant:
        text = f"B scores {points} {direction} than A, which on {questions} may well be noise"
    elif has_same_prompts and not has_same_weights:
        quality = "better" if difference > 0 else "worse"
        text = f"B is {quality} than A by {points}, which is more than chance would explain"
    else:
        text = f"B scores {points} {direction} than A, which is more than chance would explain"
    if not setting_differences:
        return f"{text}."
    subject = "they are the same weights, and" if has_same_weights else "they"
    return f"{text}, but {subject} differ in {describe_setting_differences(setting_differences)}."


def format_sweep_verdict(
    *,
    baseline: str,
    challenger: str,
    accuracies: tuple[float, float],
    difference: float,
    is_significant: bool,
    has_same_prompts: bool,
    chance: float,
    is_above_chance: bool,
    regressions: Mapping[str, float],
) -> str:
    """Summarize a sweep by the `difference` in accuracy of `challenger` from `baseline`.

    `accuracies` are those of the baseline and the challenger, and `is_above_chance` applies to the
    higher one. `regressions` has each significant drop from the previous checkpoint, by label.
    """
    points = _format_points(difference)
    significance = "is more than chance would explain" if is_significant else "may well be noise"
    ranking = "is best" if has_same_prompts and is_above_chance else "scores highest"
    if difference > TIE_TOLERANCE:
        text = (
            f"{challenger} {ranking}, at {accuracies[1]:.2%}: {points} above the baseline "
            f"{baseline}, which {significance}"
        )
    else:
        text = f"The baseline {baseline} {ranking}, at {accuracies[0]:.2%}. "
        text += f"The next, {challenger}, "
        is_tie = difference >= -TIE_TOLERANCE
        text += "ties with it" if is_tie else f"is {points} lower, which {significance}"
    text += "." if has_same_prompts else ", but the runs were not asked alike."
    if chance and not is_above_chance:
        text += f" No checkpoint is clearly above guessing, which scores {chance:.2%}."
    if regressions:
        drops = (f"{label} ({100 * drop:+.2f})" for label, drop in regressions.items())
        text += f" Accuracy falls beyond chance at {', '.join(drops)}."
    return text


def format_pair_notes(a: Result, b: Result) -> list[str]:
    return [*describe_regrading("A", a), *describe_regrading("B", b)]


def format_sweep_notes(
    runs: Mapping[str, Result], baseline: str, shared_count: int, max_count: int
) -> list[str]:
    """List the caveats of comparing `runs` on `shared_count` questions, of up to `max_count`."""
    notes = [
        f"{label} (B) differs from the baseline (A) in {describe_setting_differences(differences)}."
        for label, result in runs.items()
        if (differences := find_differing_settings(runs[baseline], result))
    ]
    notes += [note for label, result in runs.items() for note in describe_regrading(label, result)]
    if max_count > shared_count:
        notes.append(
            f"The runs have different questions, and are compared on the {shared_count:,} in all "
            "of them."
        )
    return notes


def describe_setting_differences(differences: SettingDifferences) -> str:
    return " and ".join(_describe_setting(name, values) for name, values in differences.items())


def _describe_setting(name: str, values: tuple[SettingValue, SettingValue]) -> str:
    if name in _OPAQUE_SETTING_DESCRIPTIONS:
        return _OPAQUE_SETTING_DESCRIPTIONS[name]
    value_a, value_b = (_VALUE_LABELS.get(str(value), value) for value in values)
    return f"{name.replace('_', ' ')} ({value_a} in A, {value_b} in B)"


def _format_points(difference: float) -> str:
    return f"{100 * abs(difference):.2f} points"


def describe_regrading(label: str, result: Result) -> list[str]:
    """Return a note if `result` was graded again after it was loaded."""
    if not (result.regraded_from and result.grader):
        return []
    return [
        f"{label} was saved with the grader {_format_grader(result.regraded_from)}. Its text was "
        f"graded again here with {_format_grader(result.grader)}, and its files are unchanged."
    ]


def _format_grader(grader: GraderRecord) -> str:
    return f"{grader['name']} (version {grader['version']})"
