"""Parse and validate the cells of one row: its question, choices, answer and completions."""

import ast
import json
import re
from typing import Any, NamedTuple

lazy import numpy as np

from rfs_dist.data import LETTERS, Conversation, ImportedCompletion
from rfs_dist.data.binary_formats import UNREADABLE_MARKER
from rfs_dist.data.columns import Cells, ResolvedColumns, RowError
from rfs_dist.grading.extraction import extract_boxed_answer, is_option_letter

MAX_QUESTION_CHARACTERS = 100_000  # including its choices; MMLU's longest has about 5,000
MAX_SHORT_FLOAT_CHARACTERS = 15  # the repr of an upcast float32 is longer than this

_TRAILING_ANSWER_PREFIX = re.compile(r"\n\s*Answer:\s*$")
_CHOICE_LABEL = re.compile(r"\s*(?:\(([A-Za-z])\)|([A-Za-z])(?:\)|[.:](?=\s)))\s*(?=\S)")


class ParsedRow(NamedTuple):
    """A parsed row. Its `answers` are still raw, since only the whole file shows their format."""

    row_number: int
    question: str
    choices: tuple[str, ...]
    answers: dict[str, str]  # by column
    columns: ResolvedColumns
    solution: str = ""
    conversation: Conversation | None = None
    completions: tuple[ImportedCompletion, ...] = ()


def is_blank_row(cells: object) -> bool:
    if not isinstance(cells, dict):
        raise RowError("expected an object with question, choices and answer")
    return all(cell in (None, "") for cell in cells.values())


def read_name_cell(cells: Cells, column: str | None) -> str:
    return _convert_to_text(cells[column]).strip() if column else ""


def parse_row(
    row_number: int, cells: Cells, columns: ResolvedColumns, min_choices: int
) -> ParsedRow:
    question: Any = cells[columns.question] if columns.question else ""
    conversation = None
    if _is_message_list(question) and not columns.choices:
        question, conversation = _parse_messages(question)
    text = _convert_to_text(question)
    if columns.passage:
        parts = [*(_convert_to_text(cells[name]) for name in columns.passage), text]
        text = "\n".join(filter(str.strip, parts))
    solution_cell = cells[columns.solution] if columns.solution else None
    solution = solution_cell if isinstance(solution_cell, str) else ""
    completions = _parse_completions(cells, columns)
    if columns.choices:
        choices, answers = _parse_choices(cells, columns)
        _validate_question(text, choices, min_choices)
    else:
        if not completions:
            _validate_question(text, [], min_choices=0)
        if re.fullmatch(r"\s*(grand |sub)?total\W*", text, re.IGNORECASE):
            raise RowError("this is a spreadsheet's total, and no problem; remove it")
        target, solution = _parse_free_answer(cells, columns, solution)
        choices, answers = [], {"answer": target}
    return ParsedRow(
        row_number, text, tuple(choices), answers, columns, solution, conversation, completions
    )


def extract_embedded_choices(entries: list[ParsedRow]) -> list[ParsedRow]:
    """Move lettered choices out of the text, if all `entries` have them and a letter as answer."""
    updated = []
    for entry in entries:
        is_candidate = not entry.choices and not entry.conversation
        if not (is_candidate and is_option_letter(entry.answers["answer"])):
            return entries
        if (parts := _split_lettered_choices(entry.question)) is None:
            return entries
        updated.append(entry._replace(question=parts[0], choices=parts[1]))
    return updated


def strip_choice_labels(entries: list[ParsedRow]) -> list[ParsedRow]:
    """Remove labels such as "(A)", which the prompt adds, if every choice of `entries` has one."""
    updated = []
    for entry in entries:
        choices = []
        for letter, choice in zip(LETTERS, entry.choices, strict=False):
            label = _CHOICE_LABEL.match(choice)
            if not label or (label[1] or label[2]).upper() != letter:
                return entries
            choices.append(choice[label.end() :])
        letters = dict(zip(entry.choices, LETTERS, strict=False))
        answers = {name: letters.get(answer, answer) for name, answer in entry.answers.items()}
        updated.append(entry._replace(choices=tuple(choices), answers=answers))
    return updated


def _is_message_list(cell: Any) -> bool:
    return (
        isinstance(cell, list)
        and bool(cell)
        and all(isinstance(item, dict) and isinstance(item.get("content"), str) for item in cell)
    )


def _parse_messages(messages: list[dict[str, Any]]) -> tuple[str, Conversation]:
    """Return the last user message, and the conversation before it."""
    roles = [message.get("role") for message in messages]
    contents = [message["content"] for message in messages]
    system = contents.pop(0) if roles[0] == "system" else ""
    if roles[roles[0] == "system" :] != ["user", "assistant"] * (len(contents) // 2) + ["user"]:
        raise RowError(
            f"the messages have the roles {', '.join(map(str, roles))}; expected an optional "
            "system message, then user and assistant in turn, ending with user"
        )
    turns = tuple(zip(contents[:-1:2], contents[1::2], strict=True))
    return contents[-1], Conversation(system, turns)


def _parse_choices(cells: Cells, columns: ResolvedColumns) -> tuple[list[str], dict[str, str]]:
    """Return the choices, and the answer cells by column."""
    answers = {name: _convert_to_text(cells[name]) for name in columns.answer}
    if isinstance(columns.choices, str):
        items, labels = _parse_choice_list(cells[columns.choices])
        choices = list(map(_convert_to_text, items))
        letters = dict(zip(map(_convert_to_text, labels), LETTERS, strict=False))
        return choices, {name: letters.get(answer, answer) for name, answer in answers.items()}
    items = [cells[name] for name in columns.choices]
    if columns.has_answer_among_choices:
        # Next to the answer column, one cell may list all the distractors.
        items = [item for cell in items for item in _convert_to_list(cell)]
        answers = {columns.answer[0]: LETTERS[columns.choices.index(columns.answer[0])]}
    choices = list(map(_convert_to_text, items))
    while choices and not choices[-1].strip():  # this row has fewer choices than others
        choices.pop()
    return choices, answers


def _parse_choice_list(cell: Any) -> tuple[list[Any], list[Any]]:
    """Return the choices in `cell`, and their labels if it has any."""
    if isinstance(cell, str):
        cell = _parse_list_literal(cell.strip())
    if isinstance(cell, list) and cell and all(isinstance(c, dict) and "text" in c for c in cell):
        return [item["text"] for item in cell], [item["label"] for item in cell if "label" in item]
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        return cell["text"], cell.get("label") or []
    if isinstance(cell, dict) and sorted(map(str.upper, cell)) == list(LETTERS[: len(cell)]):
        return [cell[label] for label in sorted(cell, key=str.upper)], []
    if not isinstance(cell, list):
        raise RowError('the choices must be a list such as ["Paris", "Rome"]')
    return cell, []


def _split_lettered_choices(text: str) -> tuple[str, tuple[str, ...]] | None:
    """Split `text` into the question and the choices that end it, such as "A. 36" or "(A) 36"."""
    text = _TRAILING_ANSWER_PREFIX.sub("", text)
    # Labels at the start of a line are tried first, since a choice can itself contain "B. ".
    for boundary in (r"\n[ \t]*", r"\s"):
        patterns = [
            re.compile(rf"{boundary}(?:\({letter}\)|{letter}[.):])\s+") for letter in LETTERS
        ]
        for first_label in reversed(list(patterns[0].finditer(text))):
            labels = [first_label]
            for pattern in patterns[1:]:
                if not (label := pattern.search(text, labels[-1].end())):
                    break
                labels.append(label)
            ends = [*(label.start() for label in labels[1:]), len(text)]
            choices = [
                text[label.end() : end].strip() for label, end in zip(labels, ends, strict=True)
            ]
            if len(choices) > 1 and all(choices):
                # Text after the last choice, such as an instruction, belongs to the question.
                is_multiline = any("\n" in choice for choice in choices[:-1])
                choices[-1], _, rest = choices[-1].partition("\n\n" if is_multiline else "\n")
                return f"{text[: first_label.start()]}\n{rest.strip()}".rstrip(), tuple(choices)
    return None


def _parse_free_answer(cells: Cells, columns: ResolvedColumns, solution: str) -> tuple[str, str]:
    """Return the target and the worked solution."""
    answers = {
        name: text for name in columns.answer if (text := _read_answer_cell(cells, name)).strip()
    }
    answer = next(iter(answers.values()), "")
    # In a file of completions, one of these columns may hold the model's answer.
    if (
        columns.completion
        and len({text.rpartition("####")[2].strip() for text in answers.values()}) > 1
    ):
        raise RowError(
            f"the columns {' and '.join(map(repr, answers))} give different answers; say which "
            "is the key with --columns answer=NAME"
        )
    if not columns.answer:
        if boxed := extract_boxed_answer(solution):
            return boxed, solution
        answer = solution
        if "####" not in solution and len(solution.split()) > 1 and solution.strip()[0] != "$":
            raise RowError(
                "there is no 'answer' column, and the solution has no \\boxed{} or #### answer"
            )
    # GSM8K and similar datasets end a worked solution with "#### answer".
    steps, _, target = answer.rpartition("####")
    if not target.strip():
        raise RowError("the answer is empty")
    return target.strip(), steps.removesuffix("\n") or solution


def _read_answer_cell(cells: Cells, column: str) -> str:
    """Return the free answer in `column`. OlympiadBench's is a list of required parts."""
    cell = cells[column]
    if (
        isinstance(cell, float)
        and len(repr(cell)) > MAX_SHORT_FLOAT_CHARACTERS
        and cell == float(np.float32(cell))
    ):
        return str(np.float32(cell))  # 0.1 from a float32 column is 0.10000000149011612
    if (items := _convert_to_list(cell)) == [cell]:
        return _convert_to_text(cell)
    if len(items) > 1 and str(cells.get("is_multiple_answer")).lower() != "true":
        raise RowError(
            f"the answer {str(cell)[:40]} could list alternatives or parts; write one answer, "
            "with commas between its parts"
        )
    parts = (_convert_to_text(item).strip() for item in items)
    return ", ".join(re.sub(r"^\$([^$]+)\$$", r"\1", part) for part in parts)


def _parse_completions(cells: Cells, columns: ResolvedColumns) -> tuple[ImportedCompletion, ...]:
    if columns.completion is None:
        return ()
    texts = _convert_to_list(cells[columns.completion])
    if not texts or None in texts:
        raise RowError(f'{columns.completion!r} is null or an empty list; write "" for no text')
    reasons = _convert_to_list(cells[columns.finish]) if columns.finish else [None] * len(texts)
    if len(reasons) != len(texts):
        raise RowError(f"{len(texts)} completions have {len(reasons)} values in {columns.finish!r}")
    return tuple(
        ImportedCompletion(
            _convert_to_text(text[-1]["content"] if _is_message_list(text) else text),
            str(reason).lower() in ("length", "max_tokens") if reason else None,
        )
        for text, reason in zip(texts, reasons, strict=True)
    )


def _validate_question(text: str, choices: list[str], min_choices: int) -> None:
    if not text.strip():
        raise RowError("the question is empty")
    if not min_choices <= len(choices) <= len(LETTERS):
        raise RowError(
            f"a question needs {min_choices} to {len(LETTERS)} choices, and has {len(choices)}"
        )
    for letter, choice in zip(LETTERS, choices, strict=False):
        if not choice.strip():
            raise RowError(f"choice {letter} is empty; fill it in, or move the later ones up")
    length = len(text) + sum(map(len, choices))
    if length > MAX_QUESTION_CHARACTERS:
        raise RowError(
            f"the question and its choices have {length:,} characters, and the limit is "
            f"{MAX_QUESTION_CHARACTERS:,}"
        )


def _convert_to_list(cell: Any) -> list[Any]:
    if isinstance(cell, str) and re.match(r"\[\s*['\"]", cell):  # a list within a CSV cell
        cell = _parse_list_literal(cell.strip()) or cell
    return cell if isinstance(cell, list) and not _is_message_list(cell) else [cell]


def _parse_list_literal(text: str) -> Any:
    """Parse `text` as JSON, or as a list of strings that Python or NumPy printed."""
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except ValueError, RecursionError:
        # NumPy prints ['a' 'b'], which Python would read as one string.
        literal = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
        if re.fullmatch(rf"\[\s*(?:(?:{literal})[\s,]*)+\]", text):
            try:
                return [ast.literal_eval(item) for item in re.findall(literal, text)]
            except SyntaxError, ValueError:
                pass
    return None


def _convert_to_text(cell: Any) -> str:
    if isinstance(cell, str):
        if cell.startswith(UNREADABLE_MARKER):
            raise RowError(
                f"a cell holds {cell[1:40]}, which the spreadsheet shows in its own way; format "
                "it as text and type it again"
            )
        if not cell.isascii():
            try:
                cell.encode()
            except UnicodeEncodeError:
                raise RowError(
                    "a cell holds half of a Unicode surrogate pair; remove the \\u escape"
                ) from None
        return cell
    if isinstance(cell, list | dict):
        raise RowError(f"expected text, and found {str(cell)[:40]}")
    if isinstance(cell, bool):
        return json.dumps(cell)
    return "" if cell is None else str(cell)
