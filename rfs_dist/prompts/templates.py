"""Prompt templates, and the protocols that combine one with a token boundary and graders.

A protocol is plain data. To add one, add an entry to `PROTOCOLS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from rfs_dist.data import LETTERS, Example

# Where the context's tokens end and the scored tokens begin. Both are tokenized as one string, so
# a token can span the join.
#   divergence: at the first token that differs from the tokens of the context alone
#   lm_eval:    after as many tokens as the context has, without its trailing white space
#   book:       the context keeps all its tokens, and those from the divergence follow
#   book_first: the same as "book", but only the first token is scored
TokenBoundaryRule = Literal["divergence", "lm_eval", "book", "book_first"]


@dataclass(frozen=True)
class PromptTemplate:
    """How an example is written as a stem, and each of its choices as a continuation."""

    format_stem: Callable[[str, Sequence[str]], str]  # (question, choices)
    format_answer: Callable[[str, str], str]  # (letter, choice)
    header: str = ""  # may contain {subject}; in chat, it is the system message
    separator: str = " "  # between the stem and the answer, except in chat
    # The chat turn that holds the answer. After a user turn, the chat template's ending follows.
    answer_turn: Literal["assistant", "user"] = "assistant"
    # The state of the reasoning block in chat. "default" leaves it to the chat template.
    reasoning_mode: Literal["closed", "open", "default"] = "closed"

    @property
    def shows_choices(self) -> bool:
        return self.format_stem("", ["a", "b"]) != self.format_stem("", ["b", "a"])

    @property
    def answers_with_letter_alone(self) -> bool:
        return self.format_answer("A", "choice") == "A"

    def format_continuation(self, letter: str, choice: str, chat: bool) -> str:
        """Return the answer with a leading space, unless it starts the assistant's turn."""
        starts_turn = chat and self.answer_turn == "assistant"
        return ("" if starts_turn else " ") + self.format_answer(letter, choice)


@dataclass(frozen=True)
class GenerationTemplate:
    """How a model is prompted to generate its answer, and where that answer stops."""

    name: str  # saved as `data.prompt`, which comparisons check
    format_stem: Callable[[str, Sequence[str]], str]  # (question, choices)
    format_solution: Callable[[Example], str]  # the answer that a shot shows
    header: str = ""  # may contain {subject}
    stop_strings: tuple[str, ...] = ()
    few_shot_stop_strings: tuple[str, ...] = ()  # added with shots, which invite a next question
    stops_at_letter: bool = False


@dataclass(frozen=True)
class GenerationDefaults:
    """The values of the flags with these names, if a command omits them."""

    shots: int = 0
    max_new_tokens: int = 2048


@dataclass(frozen=True)
class EvalProtocol:
    name: str
    title: str
    prompt_template: PromptTemplate
    token_boundary_rule: TokenBoundaryRule
    graders: tuple[str, ...]  # names in grading/registry.py; the first decides `accuracy`
    generation_template: GenerationTemplate | None = None  # None if the choices are scored
    defaults: GenerationDefaults = field(default_factory=GenerationDefaults)


def build_generation_protocol(
    template: GenerationTemplate,
    graders: tuple[str, ...],
    defaults: GenerationDefaults,
    enable_reasoning: bool = True,
) -> EvalProtocol:
    prompt_template = PromptTemplate(
        template.format_stem,
        _format_letter,
        template.header,
        reasoning_mode="open" if enable_reasoning else "closed",
    )
    return EvalProtocol(
        "generate", "generated", prompt_template, "divergence", graders, template, defaults
    )


def format_verbatim_stem(question: str, choices: Sequence[str]) -> str:
    return question


def _format_choices(choices: Sequence[str]) -> str:
    return "".join([f"{letter}. {text}\n" for letter, text in zip(LETTERS, choices, strict=False)])


def _format_lettered_stem(question: str, choices: Sequence[str]) -> str:
    return f"{question}\n{_format_choices(choices)}Answer:"


def _format_book_stem(question: str, choices: Sequence[str]) -> str:
    return _format_lettered_stem(question, choices) + " "


def _format_stripped_stem(question: str, choices: Sequence[str]) -> str:
    return _format_lettered_stem(question.strip(), choices)


def _format_cloze_stem(question: str, choices: Sequence[str]) -> str:
    return f"Question: {question.strip()}\nAnswer:"


def _format_letter(letter: str, choice: str) -> str:
    return letter


def _format_choice(letter: str, choice: str) -> str:
    return choice


def _format_letter_and_choice(letter: str, choice: str) -> str:
    return f"{letter}. {choice}"


_TEACHER_FORCED = PromptTemplate(_format_lettered_stem, _format_letter_and_choice)
_BOOK = PromptTemplate(
    _format_book_stem,
    _format_letter_and_choice,
    separator="",
    answer_turn="user",
    reasoning_mode="default",
)
_BOOK_LETTER = replace(_BOOK, format_answer=_format_letter)
_LETTER = PromptTemplate(
    _format_stripped_stem,
    _format_letter,
    header="The following are multiple choice questions (with answers) about {subject}.\n\n",
)
_CLOZE = PromptTemplate(
    _format_cloze_stem,
    _format_choice,
    header="The following are questions (with answers) about {subject}.\n\n",
)


def _format_target(example: Example) -> str:
    return example.target


_BOOK_GENERATION_TEMPLATE = GenerationTemplate(
    "book_letter", _format_book_stem, _format_target, stops_at_letter=True
)


def _format_step_by_step_stem(question: str, choices: Sequence[str]) -> str:
    return (
        f"Question: {question.strip()}\n{_format_choices(choices)}Think step by step, and end "
        'with "The answer is (X)", where X is the right letter.\nAnswer:'
    )


def _format_step_by_step_solution(example: Example) -> str:
    return f"{example.solution}\nThe answer is ({example.target}).".lstrip()


# The default for examples with choices.
CHOICE_GENERATION_TEMPLATE = GenerationTemplate(
    "choices",
    _format_step_by_step_stem,
    _format_step_by_step_solution,
    stop_strings=("\nQuestion:",),
)


def _format_math_stem(question: str, choices: Sequence[str]) -> str:
    return (
        "You are a helpful math assistant.\n"
        "Answer the question and write the final result on a new line as:\n"
        f"\\boxed{{ANSWER}}\n\nQuestion:\n{question}\n\nAnswer:"
    )


def _format_math_solution(example: Example) -> str:
    if "\\boxed" in example.solution:
        return example.solution
    return f"{example.solution}\n\\boxed{{{example.target}}}".lstrip()


# The default for examples with free answers. It is the prompt of the book's chapter 3.
MATH_GENERATION_TEMPLATE = GenerationTemplate(
    "math500",
    _format_math_stem,
    _format_math_solution,
    few_shot_stop_strings=("You are a helpful math assistant", "\nQuestion:"),
)


def _format_mmlu_pro_stem(question: str, choices: Sequence[str]) -> str:
    options = _format_choices([choice.strip() for choice in choices])
    return f"Question:\n{question}\nOptions:\n{options}Answer: Let's think step by step."


def _format_mmlu_pro_solution(example: Example) -> str:
    steps = example.solution.replace("A: Let's think step by step. ", "")
    return steps or f"The answer is ({example.target})."


# The chain-of-thought prompt of lm-eval's `mmlu_pro` task.
MMLU_PRO_GENERATION_TEMPLATE = GenerationTemplate(
    "mmlu_pro",
    _format_mmlu_pro_stem,
    _format_mmlu_pro_solution,
    header="The following are multiple choice questions (with answers) about {subject}. Think step "
    'by step and then finish your answer with "the answer is (X)" where X is the correct letter '
    "choice.\n",
    stop_strings=("Question:",),
)

_TEACHER_FORCED_GRADERS = ("mean", "sum", "letter")
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        EvalProtocol(
            "teacher_forced",
            "teacher-forced",
            _TEACHER_FORCED,
            "divergence",
            _TEACHER_FORCED_GRADERS,
        ),
        EvalProtocol("book", "book's teacher-forced", _BOOK, "book", _TEACHER_FORCED_GRADERS),
        EvalProtocol("book_logprob", "book's log-prob", _BOOK_LETTER, "book_first", ("sum",)),
        EvalProtocol("letter", "letter", _LETTER, "lm_eval", ("sum",)),
        EvalProtocol("cloze", "cloze", _CLOZE, "lm_eval", ("sum", "per_character")),
        EvalProtocol(
            "book_letter",
            "book's letter matching",
            _BOOK,
            "book",
            ("first_letter",),
            _BOOK_GENERATION_TEMPLATE,
            GenerationDefaults(max_new_tokens=8),
        ),
        build_generation_protocol(
            CHOICE_GENERATION_TEMPLATE, ("last_letter",), GenerationDefaults()
        ),
    )
}
