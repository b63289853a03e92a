"""The built-in graders, by name. To add one, write its function and list it in `ALL_GRADERS`.

A `LogprobGrader` must also be named in the `graders` of a protocol, in prompts/templates.py.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

lazy import numpy as np
lazy from numpy.typing import NDArray

from rfs_dist.errors import UsageError, validate_choice
from rfs_dist.grading import NO_ANSWER, Grade, Grader, GradingItem

# Every command imports this module, and these compile many patterns.
lazy from rfs_dist.grading import book_grader, extraction, math_grader
lazy from rfs_dist.records import LogprobOutput

# It returns a score for each request, which is NaN if an older journal lacks a field that it needs.
type ScoreFunction = Callable[[LogprobBatch], NDArray[np.float64]]

DEFAULT_GRADERS = {False: "math", True: "last_letter"}  # by whether the examples have choices


@dataclass(frozen=True)
class LogprobGrader:
    """Scores each choice from its log-probabilities. The highest score is the prediction."""

    name: str
    description: str  # a short phrase, which tables and reports show
    score: ScoreFunction


@dataclass(frozen=True)
class LogprobBatch:
    """The outputs of some examples. An array has a value for each of their requests."""

    outputs: Sequence[LogprobOutput]
    choices: Sequence[Sequence[str]]  # of each example

    @cached_property
    def logprobs(self) -> NDArray[np.float64]:
        return _concatenate([output.logprobs for output in self.outputs])

    @cached_property
    def token_counts(self) -> NDArray[np.float64]:
        return _concatenate([output.num_tokens for output in self.outputs])


def score_mean(batch: LogprobBatch) -> NDArray[np.float64]:
    return (batch.logprobs / batch.token_counts).astype(np.float32).astype(np.float64)


def score_sum(batch: LogprobBatch) -> NDArray[np.float64]:
    return batch.logprobs


def score_letter(batch: LogprobBatch) -> NDArray[np.float64]:
    rows: list[list[float]] = []
    counts: list[int] = []
    for output in batch.outputs:
        rows += output.token_logprobs or [[np.nan]] * len(output.logprobs)
        counts += output.letter_tokens or [1] * len(output.logprobs)
    pairs = zip(rows, counts, strict=True)
    return np.array([row[0] if count == 1 else sum(row[:count]) for row, count in pairs], float)


def score_per_character(batch: LogprobBatch) -> NDArray[np.float64]:
    return batch.logprobs / _concatenate([map(len, choices) for choices in batch.choices])


def _concatenate(rows: Iterable[Iterable[float]]) -> NDArray[np.float64]:
    return np.fromiter(chain.from_iterable(rows), np.float64)


def _grade_math(items: Sequence[GradingItem]) -> list[Grade]:
    return math_grader.grade_math(items)


def _grade_boxed(items: Sequence[GradingItem]) -> list[Grade]:
    return book_grader.grade_boxed(items)


def _grade_last_number(items: Sequence[GradingItem]) -> list[Grade]:
    numbers = (re.findall(r"-?[$0-9.,]{2,}|-?[0-9]+", item.text_after_reasoning) for item in items)
    return _grade_exact_match(items, (next(reversed(matches), None) for matches in numbers))


def _grade_strict(items: Sequence[GradingItem]) -> list[Grade]:
    return _grade_first_match(items, r"#### (-?[0-9.,]+)")


def _grade_last_letter(items: Sequence[GradingItem]) -> list[Grade]:
    answers = (
        extraction.find_last_letter(item.text_after_reasoning, item.choices) for item in items
    )
    return _grade_exact_match(items, answers)


def _grade_answer_is(items: Sequence[GradingItem]) -> list[Grade]:
    return _grade_first_match(items, r"answer is \(?([A-J])")


def _grade_first_letter(items: Sequence[GradingItem]) -> list[Grade]:
    answers = (extraction.find_first_letter(item.text, item.choices) for item in items)
    return _grade_exact_match(items, answers)


ALL_GRADERS: dict[str, Grader | LogprobGrader] = {
    grader.name: grader
    for grader in (
        LogprobGrader("mean", "mean per token", score_mean),
        LogprobGrader("sum", "sum over tokens", score_sum),
        LogprobGrader("letter", "the letter alone", score_letter),
        LogprobGrader("per_character", "sum per character", score_per_character),
        Grader("math", 1, "the final answer, by value", _grade_math),
        Grader("boxed", 1, "the book's last box", _grade_boxed),
        Grader("flexible", 1, "lm-eval's last number", _grade_last_number),
        Grader("strict", 1, "lm-eval's number after ####", _grade_strict),
        Grader(
            "last_letter", 2, "the last stated letter", _grade_last_letter, is_multiple_choice=True
        ),
        Grader(
            "answer_is", 1, "lm-eval's first 'answer is'", _grade_answer_is, is_multiple_choice=True
        ),
        Grader(
            "first_letter",
            1,
            "the book's first letter",
            _grade_first_letter,
            is_multiple_choice=True,
        ),
    )
}
# The two kinds take different inputs. --grader accepts only the graders of completions.
COMPLETION_GRADERS = {name: item for name, item in ALL_GRADERS.items() if isinstance(item, Grader)}
LOGPROB_GRADERS = {
    name: item for name, item in ALL_GRADERS.items() if isinstance(item, LogprobGrader)
}


def order_graders(requested: str | None, defaults: Sequence[str]) -> tuple[str, ...]:
    """Return `requested`, the value of --grader, and then `defaults`. They must be of one kind."""
    if requested is None:
        return tuple(defaults)
    validate_choice("grader", requested, COMPLETION_GRADERS)
    has_choices = COMPLETION_GRADERS[defaults[0]].is_multiple_choice
    if COMPLETION_GRADERS[requested].is_multiple_choice != has_choices:
        names = [
            name
            for name, grader in COMPLETION_GRADERS.items()
            if grader.is_multiple_choice == has_choices
        ]
        raise UsageError(
            f"--grader {requested} cannot grade {'choices' if has_choices else 'free answers'}. "
            f"Use one of {', '.join(names)}."
        )
    return tuple(dict.fromkeys([requested, *defaults]))


def _grade_first_match(items: Sequence[GradingItem], pattern: str) -> list[Grade]:
    matches = (re.search(pattern, item.text_after_reasoning) for item in items)
    return _grade_exact_match(items, (match[1] if match else None for match in matches))


def _grade_exact_match(items: Sequence[GradingItem], answers: Iterable[str | None]) -> list[Grade]:
    """Compare `answers` with the targets of `items`, as lm-eval's exact match does."""

    def grade_item(item: GradingItem, answer: str | None) -> Grade:
        if answer is None or not any(map(str.isalnum, answer)):  # lm-eval's number can be "..."
            return NO_ANSWER
        normalized, target = _strip_formatting(answer), _strip_formatting(item.target)
        # A target from a column of floats is "18.0".
        return Grade(answer, normalized in (target, re.sub(r"\.0+$", "", target)), normalized)

    return list(map(grade_item, items, answers, strict=True))


def _strip_formatting(answer: str) -> str:
    return answer.replace(",", "").replace("$", "").removesuffix(".").lower()
