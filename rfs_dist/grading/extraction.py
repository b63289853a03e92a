"""Extract the answer that a completion states: its last boxes, or the letter of a choice."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from string import ascii_uppercase
from typing import NamedTuple

from rfs_dist.grading.latex import find_closing_brace

MAX_MARKERS = 16  # starts of a next question that are examined
MAX_BOXES = 64  # examined, from the end of the text
MAX_BOX_GAP = 160  # characters between boxes that hold the parts of one answer
SELF_CORRECTION_PATTERN = re.compile(
    r"\b(?:wait|actually|wrong|mistake|incorrect|instead|missed)\b", re.I
)

_NEXT_QUESTION = re.compile(
    r"\n(?:(?P<instruction>You are a helpful math assistant)"
    r"|(?:Question|Problem|Q|Human|User)(?P<number> ?\d+)?:|\[Question\])"
)
# After shots, a model may go on to list their answers too.
_SUMMARY = re.compile(
    r"\n[^\n]{0,60}(?:\ball (?:of )?the (?:answers|questions)|(?:所有|以上).{0,4}答案)"
)
_SUMMARY_SUBSTRINGS = ("the answers", "the questions", "答案")  # far faster to search for
_END_TOKEN = re.compile(r"(?:</s>|<\|\w{1,30}\|>|<end_of_turn>|<eos>)\s*$")


_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s{0,9}\{|[ ]([^\s${]{1,99}))")
_PLACEHOLDER = re.compile(r"(?:\\text|[\s{}$?]|\\[ ,;]|\.\.\.|(?:your |final )*answer)*", re.I)
# What can stand between the boxes of a list, such as "$ and $x = ".
_LIST_SEPARATOR = re.compile(
    r"(?:[\s$*{}()\[\],;&]|\\(?:text|q?quad|[ ,;()\[\]\\])|\b(?:and|or)\b|[a-z](?:_\w)? ?=)*+"
)
_CONJUNCTION = re.compile(r"[,;]|\b(?:and|or)\b")
_ROOT_PAIR = re.compile(r"([a-z]) ?= ?[-\d./]+\n\1 ?=")  # two values of one variable

DEFAULT_CHOICE_COUNT = 10  # for a file of completions that does not list the choices
_ANSWER_NOUNS = (
    r"answer(?: choice| option)?|antwort|réponse|respuesta|resposta|risposta|ответ"
    r"|jawaban(?:nya)?|jibu|答案|正确选项|答え|正解|정답|답|उत्तर|উত্তর|الإجابة|الجواب"
    r"|\b(?:correct|best|right|final|closest|nearest|most \w{1,15})"
    r" (?:choice|option|letter|statement)"
    r"|(?<=[\"'])(?:answer_|correct_)?(?:choice|letter|option)(?=[\"'])"
)
_QUALIFIERS = r"correct[ae]?|corretta|correta|finale?|to (?:the|this|your) question|here"
_COPULAS = (
    r"is|(?:should|must|will) be|ist|lautet|est(?: la)?|es(?: la(?: opción)?)?"
    r"|é(?: a letra)?|è|adalah|ni|选|是|为|為|は|은|는|هي|هو"
)
_ADVERBS = r"therefore|thus|then|clearly|actually|indeed|probably|(?:most )?likely"
# Every repetition is bounded, so that no text makes a search slow.
_PREFIX = (
    r"(?:[\s:*_$\"'`(\[{<>\u2014\u2705]|- |\\[(\[]|\\(?:boxed|text|math)[a-z]{0,2}\{"
    rf"|(?i:option|choice|letter|选项|{_ADVERBS})){{0,16}}+"
)
_SUFFIX = r"[*_$\"'`)\]}\\]{0,6}"
_LETTER = (
    # "A" and "I" are also words, as in "The answer is A lot".
    r"(?:(?![AI] (?!(?:because|since|as|and|or|which|given|due|based|not|so|but|for|in|with|is)\b)"
    r"[a-z]|I')(?P<upper>[A-Z])(?![A-Za-z0-9]|_[\w{]|\^|-[a-z]| ?(?:[=+*/] ?[\w(\\]|\\approx))"
    r"|(?P<lower>[a-z])(?=[)\]}*\"']|\.?[ ]{0,9}(?:\n|$)|\. [A-Z]))"
)
_ANSWER_PREFIX = (
    rf"(?i:(?<!incorrect )(?<!wrong )(?<!each )(?<!'t think the )"
    rf"(?:{_ANSWER_NOUNS})(?: (?:{_QUALIFIERS}))?"
    rf"(?:[*_\"' ]{{0,4}}(?:{_COPULAS}|[:=>\u2013\u2014]|-(?= ))|(?<=final answer)|(?=\**\n)))"
)
_STATEMENT = re.compile(
    rf"(?:{_ANSWER_PREFIX}|(?=\\boxed)|(?m:^####(?= .$))|(?=\[\[)|故选"
    rf"|(?i:\b(?:it is|it's) actually|\bactually,? it(?: is|'s)|\bno[.,] it should be))"
    rf"{_PREFIX}{_LETTER}"
)
_JSON_FIELD = re.compile(r'"answer"\s{0,9}:\s{0,9}"([A-Za-z])"')
_STATED_TEXT = re.compile(rf"{_ANSWER_PREFIX}[\s:*]{{0,9}}([^\n]{{2,200}})")
_ALTERNATIVE = re.compile(
    rf"{_SUFFIX}(?:,? or [*$(]{{0,3}}[A-Z]\b"
    rf"|(?:,|,? and|/) ?[*$(]{{0,3}}[A-Z]{_SUFFIX}(?:[.,\n]|$))"
)
# These count only where no answer is stated, since they also occur while options are discussed.
_IMPLICIT_ANSWER_PATTERNS = (
    re.compile(
        rf"(?<![\w'])(?P<upper>[A-Z]){_SUFFIX} is (?:the )?"
        r"(?:correct|right|best|answer|most appropriate)\b"
    ),
    re.compile(
        r"\b(?:I(?:'d|'ll| would| will)? (?:choose|pick|select|go with)|answer would be"
        r"|I (?:think|believe) it(?: is|'s)|^Answer(?= [A-Z]\b)"
        r"|(?:closest to|corresponds to|matches|which is)(?= \W{0,3}(?:[Oo]ption|[Cc]hoice))"
        rf"|answer is [^\n(]{{1,40}}(?= \((?:option )?[A-Z]\))"
        rf"|is:?(?=\s{{1,4}}\*\*\(?[A-Z][.)] )){_PREFIX}{_LETTER}"
    ),
    re.compile(
        r"(?m)^\W{0,4}(?P<upper>[A-Z])[.):] [^\n]{1,200}[-\u2013\u2014:(] ?\**[Cc]orrect\W{0,4}$"
    ),
)
_LINE_LABEL = re.compile(r"^(?:[*($ ]|Option ){0,4}([A-Z])(?:[.):*$,]| - |$)", re.M)
_INLINE_LABEL = re.compile(r"(?<=[.\n] )\(?([A-Z])[.)] ")


class Box(NamedTuple):
    content: str
    start: int
    end: int


def remove_text_after_answer(
    text: str, has_answer: Callable[[str], object], has_parts: bool = False
) -> str:
    """Cut `text` where it starts on another question after answering the first.

    With `has_parts`, numbered questions are parts of this one.
    """
    markers = [
        (match.start(), bool(match["instruction"]))
        for match in islice(_NEXT_QUESTION.finditer(text), MAX_MARKERS)
        if not (match["number"] and has_parts)
    ]
    if any(substring in text for substring in _SUMMARY_SUBSTRINGS):
        starts = (match.start() for match in islice(_SUMMARY.finditer(text), MAX_MARKERS))
        markers += [
            (start, False) for start in starts if not SELF_CORRECTION_PATTERN.search(text, start)
        ]
    for start, is_instruction in sorted(markers):
        before = text[:start]
        if before.strip() and (is_instruction or has_answer(before)):
            return before
    return text


def remove_end_token(text: str) -> str:
    """Remove an end-of-sequence token from `text`. Other programs' completions may keep one."""
    match = _END_TOKEN.search(text, max(0, len(text) - 80))
    return text[: match.start()] if match else text


def extract_boxed_answer(text: str, part_count: int = 1) -> str | None:
    """Return the last box's content, joined with the boxes that form a list with it."""
    boxes = _find_boxes_from_end(text)
    if (next_box := next(boxes, None)) is None:
        return None
    contents = [next_box.content]
    for box in boxes:
        if box.end > next_box.start:  # it encloses the later one
            continue
        gap = text[box.end : next_box.start]
        if len(gap) > MAX_BOX_GAP:
            break
        are_roots = _ROOT_PAIR.match(f"{box.content}\n{next_box.content}")
        is_listed = _LIST_SEPARATOR.fullmatch(gap) and (are_roots or _CONJUNCTION.search(gap))
        lacks_parts = len(contents) + sum(item.count(",") for item in contents) < part_count
        if not (is_listed or (lacks_parts and not SELF_CORRECTION_PATTERN.search(gap))):
            break
        if box.content not in contents:
            contents.insert(0, box.content)
        next_box = box
    return ", ".join(contents)


def _find_boxes_from_end(text: str) -> Iterator[Box]:
    for match in islice(reversed(list(_BOX.finditer(text))), MAX_BOXES):
        end = match.end() if match[1] else find_closing_brace(text, match.end())
        content = match[1] or text[match.end() : end]
        if end is not None and not _PLACEHOLDER.fullmatch(content[:40]):
            yield Box(content.strip(), match.start(), end + (not match[1]))


def find_last_letter(text: str, choices: Sequence[str] = ()) -> str | None:
    """Return the letter of the last choice that `text` states as its answer."""
    letters = ascii_uppercase[: len(choices) or DEFAULT_CHOICE_COUNT]
    text = remove_text_after_answer(unicodedata.normalize("NFKC", text), _has_answer)
    text = remove_end_token(text).strip()
    if (fields := _JSON_FIELD.findall(text)) and fields[-1].upper() in letters:
        return str(fields[-1].upper())
    text_start, stated_letter = _find_stated_choice(text, choices)
    for pattern in (_STATEMENT, *_IMPLICIT_ANSWER_PATTERNS):
        for match in reversed(list(pattern.finditer(text))):
            if match.start() <= text_start:
                return stated_letter
            letter = match[match.lastgroup or 0].upper()
            if letter in letters and not _starts_list_of_options(text, match.end()):
                return None if _ALTERNATIVE.match(text, match.end()) else letter
        if stated_letter:
            return stated_letter
    if bare := re.fullmatch(r"\W{0,3}([A-Za-z])\W{0,3}", text):
        text = bare[1].upper()
    if letter := _find_subject_choice(text, choices):
        return letter
    # A completion may only label its choice, on its first or its last line.
    labels = set(_LINE_LABEL.findall(text))
    if _LINE_LABEL.match(text):
        labels |= set(_INLINE_LABEL.findall(text))
    elif not _LINE_LABEL.match(text.rpartition("\n")[2]):
        return None
    return labels.pop() if len(labels) == 1 and labels <= set(letters) else None


def is_option_letter(text: str) -> bool:
    return re.fullmatch(r"\(?[A-J]\)?", text) is not None


def find_first_letter(text: str, choices: Sequence[str]) -> str | None:
    letters = ascii_uppercase[: len(choices) or DEFAULT_CHOICE_COUNT]
    return next((character for character in text.upper() if character in letters), None)


def _has_answer(text: str) -> bool:
    return bool(_STATEMENT.search(text) or _LINE_LABEL.match(text.strip()))


def _find_stated_choice(text: str, choices: Sequence[str]) -> tuple[int, str | None]:
    """Return the start and the letter of the last statement that spells out a choice, or -1."""
    spellings = [choice.strip(" .").casefold() for choice in choices]
    for match in reversed(list(_STATED_TEXT.finditer(text)) if choices else []):
        stated = match[1].strip(" .*").casefold()
        if len(stated.strip("()")) > 1 and spellings.count(stated) == 1:
            return match.start(), ascii_uppercase[spellings.index(stated)]
    return -1, None


def _find_subject_choice(text: str, choices: Sequence[str]) -> str | None:
    """Return the letter of the choice that is the subject of a one-sentence completion."""
    sentence = re.fullmatch(r"(.{2,80}?) (?:is|are) the ([^.\n]{1,200})\.?", text.replace("*", ""))
    spellings = [choice.strip(" .").casefold() for choice in choices]
    if not sentence or spellings.count(subject := sentence[1].casefold()) != 1:
        return None
    predicate = sentence[2].casefold()
    if re.search(r"\b(?:not|but|wrong|incorrect)\b", predicate) or any(
        spelling in predicate for spelling in spellings
    ):
        return None
    return ascii_uppercase[spellings.index(subject)]


def _starts_list_of_options(text: str, end: int) -> bool:
    """Return whether the letter before `end` is an A that labels a line, and more labels follow."""
    line_start = text.rfind("\n", 0, end) + 1
    labels = _LINE_LABEL.findall(text[line_start : line_start + 1000])
    is_label = _LINE_LABEL.match(text[line_start : end + 2]) is not None
    return (
        is_label
        and len(labels) > 1
        and labels[0] == "A"
        and " is" not in text[max(0, line_start - 9) : end]
    )
