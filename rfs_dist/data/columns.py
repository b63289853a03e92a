"""Assign a role to each column of a table, from --columns or else from the column's name."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rfs_dist.errors import EvaluationError, UsageError, format_suggestion

Cells = dict[str, Any]  # one row, by column name

# The normalized names of each role's column, in order of preference.
NAMES_BY_ROLE = {
    "question": (
        *("question", "questiontext", "questionstem", "prompt"),
        *("input", "stem", "query", "problem"),
    ),
    "passage": ("passage", "context", "premise", "article", "paragraph", "story"),
    "choices": ("choices", "options"),
    "answer": (
        *("answerindex", "answer", "answerkey", "correctanswer"),
        *("correct", "gold", "label", "target", "finalanswer", "groundtruth"),
    ),
    "subject": ("subject", "subset", "category"),
    "language": ("language", "lang", "locale", "languagecode", "langcode", "dialect"),
    "split": ("split",),
    "solution": ("solution", "cotcontent"),
    "completion": ("completion", "completions", "response", "responses", "generatedtext"),
    "finish": ("finishreason", "finishreasons", "finish", "stopreason"),
}
ANSWERS_FROM_VALUES = ("0", "1", "letter", "text")
# These columns are part of the question, however short their cells are.
QUESTION_PART_NAMES = {"hypothesis", "instruction", "input", "taskprefix"}
# An unused column is an error if this fraction of its cells has at least this many bytes.
MIN_LONG_CELL_FRACTION, MIN_LONG_CELL_BYTES = 0.1, 50

_SINGLE_COLUMN_ROLES = (
    *("question", "subject", "language", "split"),
    *("solution", "completion", "finish"),
)
_FREE_ANSWER_NAMES = ("finalanswer", "groundtruth")
# In a file of completions, "correct" and "label" are more often an earlier grade than the target.
_COMPLETION_FILE_TARGET_NAMES = (
    *(name for name in NAMES_BY_ROLE["answer"] if name not in ("correct", "label")),
    *("gt", "gtanswer", "goldanswer", "expectedanswer", "referenceanswer", "reference"),
)
_ID_NAMES = ("uniqueid", "questionid", "problemid", "id")
# These columns hold long text that is never part of the question.
_ANNOTATION_NAMES = {
    *("explanation", "rationale", "reasoning", "potentialreason"),
    *("note", "notes", "comment", "comments", "source", "src"),
}
_METADATA = re.compile(r"|\w*id|i(nde)?x|level|difficulty|type|year|source|url|notes?|explanation")
_DISTRACTOR = re.compile(r"(?:(?:incorrect|wrong)(?:answer|choice|option)|distractor)s?\d*")
_CHOICE = re.compile(r"(?:choices?|options?|answer)?([a-z])|(?:choices?|options?|answer)(\d+)")


class RowError(Exception):
    """An invalid row. The caller adds the file and the row number to the message."""


@dataclass(frozen=True)
class ColumnMapping:
    """The value of --columns, and the kinds of row that the caller accepts."""

    columns: tuple[tuple[str, tuple[str, ...]], ...] = ()  # (role or "ignore", column names)
    answers_from: str | None = None  # one of ANSWERS_FROM_VALUES
    # Whether rows without choices have free answers. With "auto", they do only if no unrecognized
    # column could hold a choice.
    free_answers: Literal["no", "auto", "yes"] = "no"
    has_completions: bool = False  # the rows are only graded, so no model reads the question


class ResolvedColumns(NamedTuple):
    """The names of the columns that have each role."""

    question: str | None
    passage: tuple[str, ...]
    choices: str | tuple[str, ...]  # one column of lists, or one column for each choice, or none
    answer: tuple[str, ...]  # all candidates, which must agree; none if `solution` has the answer
    subject: str | None
    language: str | None
    split: str | None
    solution: str | None
    completion: str | None
    finish: str | None
    unused: tuple[str, ...]
    has_zero_based_choices: bool  # the first choice column is named like "choice0"

    @property
    def has_answer_among_choices(self) -> bool:
        return isinstance(self.choices, tuple) and any(
            name in self.choices for name in self.answer[:1]
        )


def parse_column_mapping(text: str | None) -> ColumnMapping:
    """Parse `text`, the value of --columns."""
    names_by_role: dict[str, tuple[str, ...]] = {}
    roles = [*NAMES_BY_ROLE, "ignore", "answers_from"]
    for item in filter(str.strip, (text or "").split(",")):
        role, _, names = (part.strip() for part in item.partition("="))
        if role not in roles or not names:
            raise UsageError(
                f"--columns takes ROLE=COLUMN pairs, not {item!r}.{format_suggestion(role, roles)} "
                f"The roles are {', '.join(roles)}."
            )
        names_by_role[role] = (*names_by_role.get(role, ()), *map(str.strip, names.split("+")))
    for role in ("answer", *_SINGLE_COLUMN_ROLES):
        if len(names_by_role.get(role, ())) > 1:
            raise UsageError(f"--columns can name only one {role} column.")
    answers_from = "+".join(names_by_role.pop("answers_from", ())) or None
    if answers_from not in (None, *ANSWERS_FROM_VALUES):
        raise UsageError(
            f"--columns takes answers_from=0 or 1, or else letter or text, not {answers_from!r}."
        )
    return ColumnMapping(tuple(names_by_role.items()), answers_from)


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def normalize_column_names(cells: Cells) -> Cells:
    return {normalize_name(name): cell for name, cell in cells.items()}


def is_header(cells: Sequence[str], mapping: ColumnMapping) -> bool:
    names = set(map(normalize_name, cells))
    # A name of one character could also be a cell of data, such as the answer "A".
    mapped_names = (name for _, columns in mapping.columns for name in columns if len(name) > 1)
    if any(normalize_name(name) in names for name in mapped_names):
        return True
    text_names = {*NAMES_BY_ROLE["question"], *NAMES_BY_ROLE["passage"]}
    answer_names = {*NAMES_BY_ROLE["choices"], *NAMES_BY_ROLE["answer"]}
    answer_names |= {"solution", "a", "choice0", "choice1"}
    if mapping.has_completions:
        text_names.update(NAMES_BY_ROLE["completion"])
        answer_names.update(_COMPLETION_FILE_TARGET_NAMES)
    return bool(names & text_names and names & answer_names)


@lru_cache(maxsize=64)
def resolve_columns(names: tuple[str, ...], mapping: ColumnMapping) -> ResolvedColumns:
    """Assign roles to the columns `names`. Those in `mapping` take precedence."""
    mapped = {role: _match_columns(requested, names, role) for role, requested in mapping.columns}
    mapped_names = {name for columns in mapped.values() for name in columns}
    unmapped = [name for name in names if name not in mapped_names]

    def find_by_name(candidates: Sequence[str]) -> tuple[str, ...]:
        return tuple(
            name
            for candidate in candidates
            for name in unmapped
            if normalize_name(name) == candidate
        )

    def find_by_role(role: str) -> tuple[str, ...]:
        return mapped.get(role) or find_by_name(NAMES_BY_ROLE[role])

    def build_missing_column_error(role: str, alternatives: str = "") -> RowError:
        message = (
            f"no {role!r} column{alternatives} among {', '.join(map(repr, names))}; name one so, "
            f"or say which it is with --columns {role}=NAME"
        )
        if role == "choices" and mapping.free_answers != "yes":
            message += ". For problems with free answers, add --protocol generate"
        return RowError(message)

    single_columns = {role: next(iter(find_by_role(role)), None) for role in _SINGLE_COLUMN_ROLES}
    passages, answers = find_by_role("passage"), find_by_role("answer")
    if not mapping.has_completions:
        single_columns |= {"completion": None, "finish": None}
        if single_columns["question"] is None and not passages:
            raise build_missing_column_error("question")
    elif single_columns["completion"] is None:
        raise build_missing_column_error("completion")
    else:
        answers = (
            mapped.get("answer")
            or find_by_name(_COMPLETION_FILE_TARGET_NAMES)
            or find_by_name(["label"])
        )
        single_columns |= {
            "question": single_columns["question"] or next(iter(find_by_name(_ID_NAMES)), None),
            # The completions of several models go into separate subsets, as languages do.
            "language": single_columns["language"] or next(iter(find_by_name(["model"])), None),
            "split": None,
        }
    if not answers and single_columns["solution"] is None:
        raise build_missing_column_error("answer")

    numbered_choices = _find_numbered_choices(unmapped)
    choices = mapped.get("choices") or find_by_role("choices")[:1]
    distractors = [name for name in unmapped if _DISTRACTOR.fullmatch(normalize_name(name))]
    if distractors and not choices and len(numbered_choices) < 2:  # as in GPQA and SciQ
        if mapping.has_completions:
            raise RowError(
                "the columns of choices do not show the order that the model saw; give that as "
                "'choices', with the right letter as 'answer'"
            )
        choices = (*answers[:1], *sorted(distractors, key=normalize_name))
    used = {*single_columns.values(), *passages, *answers}
    unused = [name for name in unmapped if name not in used]
    if not choices and (
        len(numbered_choices) > 1 or not _has_free_answers(mapping, answers, unused)
    ):
        numbers = sorted(numbered_choices)
        choices = tuple(numbered_choices[number] for number in numbers)
        if len(choices) < 2:
            alternatives = ", or A, B, ... or choice0, choice1, ... columns,"
            raise build_missing_column_error("choices", alternatives)
        if numbers[0] > 1 or numbers[-1] - numbers[0] >= len(numbers):
            raise RowError(f"the choice columns {', '.join(choices)} have a gap; rename them")
    if choices and not answers:
        raise build_missing_column_error("answer")
    return ResolvedColumns(
        passage=tuple(name for name in names if name in passages),
        choices=choices[0] if len(choices) == 1 else choices,
        answer=answers,
        **single_columns,
        unused=() if mapping.has_completions else tuple(n for n in unused if n not in choices),
        has_zero_based_choices=(numbered_choices.get(0),) == choices[:1],
    )


def _match_columns(requested: Sequence[str], names: Sequence[str], role: str) -> tuple[str, ...]:
    """Return the columns among `names` that --columns means by `requested`."""
    by_normalized_name = {normalize_name(name): name for name in names}
    matches = [
        name if name in names else by_normalized_name.get(normalize_name(name))
        for name in requested
    ]
    if None in matches and role != "ignore":
        name = requested[matches.index(None)]
        raise RowError(
            f"--columns names {name!r}, which is not among {', '.join(map(repr, names))}"
        )
    return tuple(name for name in matches if name is not None)


def _find_numbered_choices(names: Sequence[str]) -> dict[int, str]:
    """Return the columns such as "choice0" or "B" by their number, where "A" is 1."""
    return {
        int(match[2]) if match[2] else ord(match[1]) - ord("a") + 1: name
        for name in names
        if normalize_name(name) not in NAMES_BY_ROLE["choices"]
        and (match := _CHOICE.fullmatch(normalize_name(name)))
    }


def _has_free_answers(
    mapping: ColumnMapping, answer_columns: Sequence[str], unused_columns: Sequence[str]
) -> bool:
    if mapping.free_answers != "auto":
        return mapping.free_answers == "yes"
    return all(_METADATA.fullmatch(normalize_name(name)) for name in unused_columns) or all(
        normalize_name(name) in _FREE_ANSWER_NAMES for name in answer_columns
    )


class UnusedColumns:
    """Tracks a file's columns without a role, since one with long text may be a passage."""

    def __init__(self) -> None:
        self._long_cell_counts: Counter[str] = Counter()  # has every column that is not empty
        self._row_count = 0

    @property
    def names(self) -> list[str]:
        return [name for name in self._long_cell_counts if name.strip()]

    def add_row(self, cells: Cells, unused_names: tuple[str, ...]) -> None:
        self._row_count += 1
        for name in unused_names:
            if (cell := cells[name]) not in (None, ""):
                self._long_cell_counts[name] += _is_long_text(str(cell))

    def validate_ignorable(self, path: Path) -> None:
        for name, count in self._long_cell_counts.items():
            is_long = count >= MIN_LONG_CELL_FRACTION * self._row_count
            is_annotation = normalize_name(name) in _ANNOTATION_NAMES
            if (is_long and not is_annotation) or normalize_name(name) in QUESTION_PART_NAMES:
                raise EvaluationError(
                    f"{path}: the column {name!r} holds text that the model would not see. "
                    f"Add --columns passage={name} to put it before each question, or --columns "
                    f"ignore={name}."
                )


def _is_long_text(text: str) -> bool:
    is_url_or_id = text.isascii() and " " not in text
    return len(text.encode(errors="replace")) >= MIN_LONG_CELL_BYTES and not is_url_or_id
