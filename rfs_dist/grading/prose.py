"""Extract a free answer from sentences, for a completion that has no box."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from rfs_dist.grading.latex import (
    MAX_ANSWER_LENGTH,
    NUMBER_IN_WORDS,
    SCALE_EXPONENTS,
    convert_words_to_digits,
)
from rfs_dist.grading.question_context import (
    find_named_person,
    find_requested_units,
    is_about_requested_entity,
    rewrite_value_phrases,
)
from rfs_dist.grading.structure import get_unit_name

MAX_PHRASE_LENGTH = 100
MAX_STATEMENTS = 4  # examined, from the end of the text

# Patterns for the numbers and formulas within sentences.
# An inline formula's closing dollar follows no space and precedes no digit, unlike a price's.
_DELIMITED = (
    r"\$\$[^$]{1,500}\$\$|\\\[.{1,500}?\\\]|\\\(.{1,500}?\\\)"
    r"|(?<!\\)\$(?:\\\$|[^\s$]){1,500}+(?: [^\s$]{1,99}+){0,50}?\$(?!\d)"
    r"|(?<!\\)\$ [^$\n]{1,500} \$(?!\d)"
)
_NUMBER = (
    r"\d+ \d+/\d+|\.\d+|(?<!\d,)\d+,\d\d?(?!,?\d)|(?:\d{1,3}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d)|\d+)"
    r"(?:\.\d+|(?::\d+)+)?(?:e[-+]?\d+)?"
)
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_FUNCTION = r"(?:sqrt|sin|cos|tan|log|ln|pi|inf)(?![a-z])"
_SYMBOL = r"[\u00b0\u00b2\u00b3\u00b9\u00bc-\u00be\u03c0\u2070-\u2089\u221a\u221e%]"
_ATOM = (
    rf"{_NUMBER}|\\begin\{{\w+\}}.{{1,500}}?\\end\{{\w+\}}|\\[A-Za-z]+|\\[%$!,]|\\?{_BRACES}"
    rf"|{_FUNCTION}|(?<![A-Za-z'\u2019])[A-Za-z](?![A-Za-z'\u2019])|{_SYMBOL}|[\^_]-?|!(?=[^\s*])"
    r"|\$(?=[\d.])"
)
_IN_BRACKETS = rf"(?:{_ATOM}|[-+*/, \u2212\u00d7=]|\((?:{_ATOM}|[-+*/, ])++\))++"
_TERM = rf"(?:{_ATOM}|[(\[]{_IN_BRACKETS}[)\]]| (?=\\[A-Za-z]))++"
_SIGN = r"(?:[-\u2212\u2013\u00b1](?=\S))?"
_OPERATOR = r" ?(?:[-+/=<>\u2212\u00d7\u00f7\u00b7\u2248\u2264\u2265\u00b1]|\*(?!\*)) ?| x (?=\d)"
_COMMAND_GAP = r"(?<=[a-z]{2}) (?=[-\d(\[]|[a-z]\b)"  # after a command, as in "\le 3"
_VALUE = re.compile(
    rf"(?P<delimited>{_DELIMITED})|(?<![A-Za-z\d])(?! ){_SIGN}{_TERM}"
    rf"(?:(?:{_OPERATOR}|{_COMMAND_GAP}){_SIGN}{_TERM})*+",
    re.S,
)
_HAS_QUANTITY = re.compile(r"[\d\u00bc-\u00be\u03c0\u221e]|\\[A-Za-z]|\bpi\b")
_UNIT = re.compile(r"\$? ?([ap]\.m\.|[A-Za-z]+(?:/[a-z]+)?(?:\^\d|[\u00b2\u00b3])?)")
_VARIABLE = re.compile(r"[$\\() ]+[A-Za-z]{1,3}[$\\() ]+")

# Patterns for the sentences that state an answer.
_JSON_FIELD = re.compile(
    r"""["'](?:final_?)?answer["']\s*:\s*(?:"((?:\\.|[^"\\])*)"|'([^']*)'|(\[[^\]]*\]|[^,}\n]+))""",
    re.I,
)
_STATEMENT = re.compile(
    r"(?:(?P<explicit>final answer\b|<answer>|答案[是为]"
    r"|(?<!whether the )(?<!if the )answers?\W{0,3}(?: to th\w+ \w+)? (?:is|are)\b)"
    r"|answers?[*_]{0,3}(?: ?[:=\uff1a]|(?=\n))|答案[:\uff1a]"
    r"|(?<!#)####(?! [^\d\n$-].*\n\s*\S| \d+[.):] ))"  # not a Markdown heading
    r"(?:[\s:\uff1a\u2014]|[-\u2013] |\*\*(?!\w)|is\b){0,12}",
    re.I,
)
# List markers and decoration, which could pass for a sign or a number.
_MARKUP = re.compile(
    r"^ *(?:[-*>\u2022]|\d+[.)]) +(?=\S)|__|[`\u2705\u2714\ufe0f\U0001f300-\U0001faff]"
    r"|\\(?:begin|end)\{(?:align|equation)\w*\*?\}",
    re.M,
)
_SENTENCE_END = re.compile(r"\n|</answer>|(?<![ap]\.m)(?<!\\)[.!](?:\*\*)?(?:\s|$)|\u3002")
_JUSTIFICATION_CLAUSE = re.compile(r"(?:,? \b(?:because|since)|, as)\b(?!.*\b(?:so|therefore)\b)")
# A clause that follows the answer, as in "pays $60 after a $20 discount".
_TRAILING_CLAUSE = re.compile(
    r"\bafter\b(?![^,]*,)|, saving\b|(?<=per )\w+,? or\b|\bnow,? and will\b"
)
_TRAILING_CHECK = re.compile(r"\n\W{0,4}(?:Check|Verif\w+)\W{0,3}:[^\n]*$")
# The lines of a list of results, such as "- x = 2" and "- Cows: 12".
_RESULT_LIST = re.compile(
    r"(\bare:|Answer\W{0,2}:\W{0,2})((?:\n{1,2}[-*] [^\n]{1,30}[:=][^\n:=]{1,20}){2,9})\s*$"
)
# Between the values of "12 cows and 18 chickens", or of "Ben is 8 years old and Amy is 24".
_PARALLEL_GAP = re.compile(r"(?: [a-z]+){0,2},? and (?:[A-Z][a-z]+(?::| [a-z]+) )?")
_VARIABLE_PREFIX = re.compile(r"\W{0,2}([a-z]) ?=")
_QUALIFIER_PREFIX = re.compile(
    r"[* ]*(?:(?:approximately|about|exactly|therefore|indeed|just)\b[*, ]*)*"
)
_WORD = re.compile(r"(?<![\\\w])(?!(?:sqrt|sin|cos|tan|log|ln|pi|inf|and|or)\b)[^\W\d_]{2,}")
_BOOLEAN = re.compile(r"\W*(yes|no|true|false)\b(?=[,.!*]|$)", re.I)
_DIGITS = re.compile(r"\d[\d,]*(?:\.\d+)?(?<!,)")
_CONCLUSION = re.compile(r"\b(?:so|therefore|thus|hence|leaves|left|remains?|total)\b", re.I)
# Words around a number that make it a pronoun or a reference, as in "the two roots".
_DETERMINER = re.compile(r"\b(?:the|these|those|this|that|all|each|any|no|which|both) $", re.I)
_PRONOUN = re.compile(r"one (?:of|can|could|must|may|way|more)\b", re.I)


class ValueSpan(NamedTuple):
    text: str  # with its unit, if that is a known one
    start: int
    end: int
    unit: str | None  # its canonical name

    @property
    def is_price(self) -> bool:
        return re.fullmatch(r"\$[\d.,]+", self.text) is not None


class AnswerForm(NamedTuple):
    """What a target shows about the form of its answer."""

    part_count: int = 1  # the length of its list
    is_text: bool = False
    is_letter: bool = False


def extract_last_value(text: str, form: AnswerForm, question: str) -> str | None:
    """Return the answer in the last sentence of `text` that has a value."""
    text = _MARKUP.sub("", _simplify_prose(text, question).rpartition("\\boxed{}")[2]).strip()
    if form.is_text:
        return _extract_last_phrase(text, question)
    if "\n" not in text and _is_formula(text):
        return text
    text = _convert_conclusion_number_words(_convert_number_words(text), question)
    if not (values := [value for value in _find_values(text) if not _is_variable_name(value)]):
        return None
    ends = _find_sentence_ends(text[: values[-1].start + 1], values)
    start = max((match.end() for match in ends), default=0)
    values = [value for value in values if value.start >= start]
    index = _choose_value(text, values, question)
    return None if index is None else _join_list(text, values, index, form)


def _simplify_prose(text: str, question: str) -> str:
    """Return the end of `text` without a final check, and with a list of results on one line."""
    text = _TRAILING_CHECK.sub("", text[-MAX_ANSWER_LENGTH:].rstrip()).rstrip()
    text = _RESULT_LIST.sub(
        lambda match: f"{match[1]} {' and '.join(re.split(r'\n+[-*] ', match[2])[1:])}", text
    )
    return rewrite_value_phrases(text, question)


def extract_stated_answer(text: str, form: AnswerForm, question: str) -> str | None:
    """Return the answer of the last statement such as "The answer is 5", if `text` has one."""
    text = _simplify_prose(text, question)
    if fields := _JSON_FIELD.findall(text):
        quoted, single_quoted, bare = fields[-1]
        if content := (quoted.replace("\\\\", "\\") or single_quoted or bare.strip("[] ")):
            return str(content)
    for statement in list(_STATEMENT.finditer(text))[: -MAX_STATEMENTS - 1 : -1]:
        rest = _MARKUP.sub("", text[statement.end() :]).strip()
        if statement["explicit"] and not form.is_text:
            first_line, newline, later_lines = rest.partition("\n")
            rest = _convert_number_words(first_line) + newline + later_lines
        values = _find_values(rest)
        end = next((match.start() for match in _find_sentence_ends(rest, values)), len(rest))
        sentence = rest[:end].strip(" *")
        stated_values = [value for value in values if value.start < end]
        if not sentence or "\\boxed" in sentence:
            continue
        if form.is_text:
            return _JUSTIFICATION_CLAUSE.split(sentence)[0].strip(" *")
        # After "Answer:", a sentence or a calculation may only be the solution's first step.
        is_listed = text.startswith(("1. ", "1) "), statement.end())
        is_step = is_listed or len(_WORD.findall(sentence)) > 2 or re.search(r"[=:]", sentence)
        if (
            is_step
            and len(stated_values) < len(values)
            and not statement["explicit"]
            and "**" not in rest[:end]
        ):
            continue
        if _is_formula(sentence) and not re.search(r"[\d*] \(", sentence):
            return sentence
        if stated_values:
            # The first value is the answer, unless the question selects another one.
            is_first = _QUALIFIER_PREFIX.fullmatch(rest, 0, stated_values[0].start) and not any(
                _is_conversion(rest, *pair) or _find_other_entity(rest, *pair, question) is pair[0]
                for pair in pairwise(stated_values[:2])
            )
            index = 0 if is_first else _choose_value(rest, stated_values, question)
            return sentence if index is None else _join_list(rest, stated_values, index, form)
    return None


def _convert_number_words(text: str) -> str:
    """Convert numbers in words, unless `text` has digits: "the two roots add to 5" states 5."""
    return text if _DIGITS.search(text) else NUMBER_IN_WORDS.sub(_format_number, text)


def _convert_conclusion_number_words(text: str, question: str) -> str:
    """Convert the numbers in words of a last sentence such as "So three apples are left"."""
    sentence = _SENTENCE_END.split(text.rstrip(".!* "))[-1]
    if _DIGITS.search(sentence) or not _CONCLUSION.search(sentence):
        return text

    def convert(match: re.Match[str]) -> str:
        is_reference = (
            _DETERMINER.search(sentence, 0, match.start())
            or _PRONOUN.match(sentence, match.start())
            or re.search(rf"\b{match[0]}\b", question, re.I)
        )
        return match[0] if is_reference else _format_number(match)

    return text[: text.rindex(sentence)] + NUMBER_IN_WORDS.sub(convert, sentence)


def _format_number(match: re.Match[str]) -> str:
    """Return "5 million" for "five million", since a question may ask in millions."""
    digits, scale = convert_words_to_digits(match), match[0].rpartition(" ")[2].lower()
    if scale not in SCALE_EXPONENTS:
        return digits
    return f"{digits[: -SCALE_EXPONENTS[scale]] or 0} {scale}"


def _find_sentence_ends(text: str, values: list[ValueSpan]) -> Iterator[re.Match[str]]:
    """Yield the ends of sentences in `text` that are not inside one of `values`."""
    for match in _SENTENCE_END.finditer(text):
        if not any(value.start < match.start() < value.end for value in values):
            yield match


def _choose_value(text: str, values: list[ValueSpan], question: str) -> int | None:
    """Return the index of the answer among a sentence's `values`."""
    reason = _JUSTIFICATION_CLAUSE.search(text, values[0].end, values[-1].start)
    trailing_clause = _TRAILING_CLAUSE.search(text, values[0].end)
    question_numbers = set(_DIGITS.findall(question))

    def is_result(value: ValueSpan) -> bool:
        return "=" in value.text or text[: value.start].rstrip().endswith("=")

    def is_from_question(value: ValueSpan) -> bool:
        return question_numbers.issuperset(_DIGITS.findall(value.text) or [None]) and not is_result(
            value
        )

    def is_parenthetical(value: ValueSpan) -> bool:
        in_parentheses = text.count("(", 0, value.start) > text.count(")", 0, value.start)
        return in_parentheses or re.fullmatch(r"\([^,]*\)", value.text) is not None

    other_entities = {_find_other_entity(text, *pair, question) for pair in pairwise(values)}
    has_price = any(value.is_price for value in values)
    requested_units = find_requested_units(question)
    # In descending priority. One that no candidate meets is skipped.
    preferences: tuple[Callable[[ValueSpan], bool], ...] = (
        lambda value: text.count("**", 0, value.start) % 2 == 1,  # it is bold
        lambda value: not reason or value.start < reason.start(),
        lambda value: not trailing_clause or value.start < trailing_clause.end(),
        lambda value: not is_parenthetical(value),
        lambda value: not is_from_question(value),
        lambda value: not value.unit or value.unit in requested_units or not requested_units,
        lambda value: not has_price or value.is_price or is_result(value),
        lambda value: value not in other_entities,
    )
    candidates = [v for v in values if not re.search(r"(?:\bnot|n't)[* ]*$", text[: v.start][-9:])]
    for is_preferred in preferences:
        candidates = list(filter(is_preferred, candidates)) or candidates
    return values.index(candidates[-1]) if candidates else None


def _join_list(text: str, values: list[ValueSpan], index: int, form: AnswerForm) -> str:
    """Return the value at `index` with those that are listed beside it, as in "5 or 6"."""
    first = last = index
    separator = r",? (?:and|or) |, " if form.part_count > 1 else ",? or "
    separator += "| and " * (index == 0)

    def are_listed(left: int) -> bool:
        gap = text[values[left].end : values[left + 1].start].replace("*", "")
        is_conversion = _is_conversion(text, values[left], values[left + 1])
        variables = [_VARIABLE_PREFIX.match(value.text) for value in values[left : left + 2]]
        if gap == " and " and variables[0] and variables[1] and variables[0][1] == variables[1][1]:
            return True  # "x = 2 and x = 3"
        return re.fullmatch(separator, gap) is not None and not is_conversion

    while first > 0 and are_listed(first - 1):
        first -= 1
    while last + 1 < len(values) and are_listed(last):
        last += 1
    return ", ".join(value.text for value in values[first : last + 1])


def _is_conversion(text: str, first: ValueSpan, second: ValueSpan) -> bool:
    """Return whether `second` restates `first` in another unit, as in "75 cents, or $0.75"."""
    has_two_units = len({first.unit, second.unit} - {None}) == 2
    return has_two_units and text[first.end : second.start].strip(" ,*") == "or"


def _find_other_entity(
    text: str, first: ValueSpan, second: ValueSpan, question: str
) -> ValueSpan | None:
    """Return the 12 of "12 chickens and 18 cows", if `question` asks for the cows."""
    if not _PARALLEL_GAP.fullmatch(text[first.end : second.start].replace("*", "")):
        return None
    others = [
        value
        for value in (first, second)
        if not is_about_requested_entity(text[: value.start], text[value.end :], question)
    ]
    return others[0] if len(others) == 1 else None


def unwrap_sentence(boxed: str) -> str:
    r"""Return the only value in a box such as `\text{She has 18 left}`, and else the box."""
    sentence = re.fullmatch(r"\\text\{([A-Z][a-z]+ [^{}]*)\}", boxed)
    values = _find_values(sentence[1]) if sentence and " not " not in boxed else []
    return values[0].text if len(values) == 1 else boxed


def _is_formula(text: str) -> bool:
    return 0 < len(text) <= MAX_PHRASE_LENGTH and not _WORD.search(
        re.sub(r"\\\w+\{[^{}]*\}", "", text)
    )


def _extract_last_phrase(text: str, question: str) -> str | None:
    if boolean := _BOOLEAN.match(text):
        return boolean[1]
    sentences = [item.strip(" *") for item in _SENTENCE_END.split(text) if item.strip(" *")]
    if not sentences:
        return None
    if re.search(r"\bWho\b", question) and (name := find_named_person(sentences[-1], question)):
        return name
    phrase = re.split(r"\b(?:is|are|was|were)\b:?", sentences[-1])[-1].strip(" *")
    return phrase if 0 < len(phrase) <= MAX_PHRASE_LENGTH else None


def _find_values(text: str) -> list[ValueSpan]:
    values, index = [], 0
    while match := _VALUE.search(text, index):
        content, index = match[0], match.end()
        if not match["delimited"] and not _HAS_QUANTITY.search(content):
            continue
        unit_name = "dollar" if content.startswith("$") and not match["delimited"] else None
        if (unit := _UNIT.match(text, index)) and _is_unit_or_scale(unit[1]):
            content, index = rf"{content} \text{{{unit[1]}}}", unit.end()
            unit_name = get_unit_name(unit[1]) or unit_name
        values.append(ValueSpan(content, match.start(), index, unit_name))
    return values


def _is_variable_name(value: ValueSpan) -> bool:
    return _VARIABLE.fullmatch(value.text) is not None


def _is_unit_or_scale(word: str) -> bool:
    is_scale = word in SCALE_EXPONENTS or word == "percent"
    return is_scale or (word not in ("in", "A") and get_unit_name(word) is not None)


def unescape_json(text: str) -> str:
    return text.replace("\\\\", "\\") if "\\\\boxed" in text and _JSON_FIELD.search(text) else text
