"""The `math` grader: extract a completion's final answer, and compare it with the target by value.

Pairs that need algebra are compared in worker processes, by equivalence.py.
"""

import re
from collections.abc import Sequence

from rfs_dist.grading import Grade, GradingItem
from rfs_dist.grading.extraction import (
    extract_boxed_answer,
    find_last_letter,
    is_option_letter,
    remove_end_token,
    remove_text_after_answer,
)
from rfs_dist.grading.latex import (
    MAX_ANSWER_LENGTH,
    compact_latex,
    normalize_latex,
    remove_thousands_separators,
)
from rfs_dist.grading.prose import (
    AnswerForm,
    extract_last_value,
    extract_stated_answer,
    unescape_json,
    unwrap_sentence,
)
from rfs_dist.grading.question_context import (
    answers_another_question,
    find_named_person,
    negate_loss,
    remove_requested_scale,
)
from rfs_dist.grading.structure import (
    MIN_ROUNDED_DECIMALS,
    Group,
    Scalar,
    parse_rational,
    parse_structure,
    parse_words,
)
from rfs_dist.grading.worker_pool import AnswerPair, MatchResult, grade_pairs

_CORRECTED_ANSWER = re.compile(r"\b(?:Wait|Actually|Correction)\b.*\bcorrect answer is\b", re.S)


def grade_math(items: Sequence[GradingItem]) -> list[Grade]:
    # A target may be a worked solution.
    targets = {
        text: extract_boxed_answer(text) or text.strip() for text in {i.target for i in items}
    }
    forms = {text: _describe_form(target) for text, target in targets.items()}

    def extract_pair(item: GradingItem) -> AnswerPair | None:
        form, target = forms[item.target], targets[item.target]
        answer = _extract_answer(item, form)
        if not answer:
            return None
        if form.is_text and len(answer.split()) > len(target.split()) + 1:
            answer = find_named_person(answer, item.question) or answer
        answer = negate_loss(answer, item)
        return AnswerPair(remove_requested_scale(answer, item.question, target), target)

    def reject_if_other_question(item: GradingItem, pair: AnswerPair | None, grade: Grade) -> Grade:
        if pair and grade.correct and answers_another_question(*pair, item):
            return Grade(pair.answer, False, pair.answer)
        return grade

    pairs = list(map(extract_pair, items))
    grades = grade_pairs(pairs, _match_literals, "rfs_dist.grading.equivalence")
    return list(map(reject_if_other_question, items, pairs, grades, strict=True))


def _describe_form(target: str) -> AnswerForm:
    if len(target) > MAX_ANSWER_LENGTH:
        return AnswerForm()
    normalized = remove_thousands_separators(normalize_latex(target))
    if is_option_letter(compact_latex(normalized)):
        return AnswerForm(is_text=True, is_letter=True)
    match parse_structure(normalized):
        case Group("list" | "set", items):
            return AnswerForm(part_count=len(items))
        case Scalar(value):
            return AnswerForm(is_text=parse_words(value) is not None)
    return AnswerForm()


def _match_literals(answer: str, target: str) -> MatchResult | None:
    """Decide the pairs that need no algebra: equal texts, and two simple numbers."""
    if answer == target or max(len(answer), len(target)) > MAX_ANSWER_LENGTH:
        return answer == target, answer
    texts = normalize_latex(answer), normalize_latex(target)
    if compact_latex(texts[0]) == compact_latex(texts[1]):
        return bool(texts[0]), answer
    value, expected = map(parse_rational, texts)
    is_rounded = any(len(text.partition(".")[2]) >= MIN_ROUNDED_DECIMALS for text in texts)
    if value is None or expected is None or is_rounded:
        return None
    return value == expected, str(value)


def _extract_answer(item: GradingItem, form: AnswerForm) -> str | None:
    """Return the last box of `item`, or else its last stated answer, or else its last value.

    A truncated completion must state its answer, since its last value is an intermediate result.
    """

    def extract_explicit_answer(text: str) -> str | None:
        if boxed := extract_boxed_answer(unescape_json(text), form.part_count):
            after_box = text[-MAX_ANSWER_LENGTH:].rpartition("\\boxed")[2]
            if _CORRECTED_ANSWER.search(after_box):
                boxed = extract_stated_answer(after_box, form, item.question) or boxed
            return boxed if form.is_text else unwrap_sentence(boxed)
        if form.is_letter and (letter := find_last_letter(text)):
            return letter
        return extract_stated_answer(text, form, item.question)

    text = remove_text_after_answer(
        item.text_after_reasoning, extract_explicit_answer, form.part_count > 1
    )
    is_truncated = item.is_truncated and text == item.text_after_reasoning
    text = remove_end_token(text)
    if (explicit := extract_explicit_answer(text)) or is_truncated:
        return explicit
    return extract_last_value(text, form, item.question)
