"""The interfaces of graders, which registry.py lists. This package never imports torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

CORRECT_NORMALIZED_ANSWER = "<correct>"  # answers that equal the target also equal one another


class GradingItem(NamedTuple):
    text: str  # the whole completion, including any reasoning
    text_after_reasoning: str  # the part after the reasoning; empty if the reasoning never ended
    target: str  # a letter, or a free answer
    question: str = ""
    choices: Sequence[str] = ()  # in the order that the model saw
    is_truncated: bool = False  # generation reached the token limit


class Grade(NamedTuple):
    answer: str | None  # as extracted from the completion
    correct: bool
    normalized_answer: str | None  # equal for equivalent answers, which vote together
    timed_out: bool = False


NO_ANSWER = Grade(None, False, None)


@dataclass(frozen=True)
class Grader:
    """Grades generated text. `grade` returns one `Grade` for each item, in order."""

    name: str  # the value of --grader
    version: int  # increment it whenever any grade changes, so that saved runs are graded again
    description: str  # a short phrase, which tables and reports show
    grade: Callable[[Sequence[GradingItem]], list[Grade]]
    is_multiple_choice: bool = False  # it grades choices, and not free answers
