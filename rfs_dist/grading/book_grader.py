"""The `boxed` grader: the grades of the book's chapter 3, including its faults.

The book passes an answer to SymPy's parser, which calls `eval`. Here that parser runs in a worker
process, and sees only arithmetic: no quotes, brackets, attributes or keywords, and no names but
`ALLOWED_NAMES`.
"""

import keyword
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

lazy import sympy
lazy from sympy.parsing import sympy_parser

from rfs_dist.grading import NO_ANSWER, Grade, GradingItem
from rfs_dist.grading.worker_pool import AnswerPair, MatchResult, grade_pairs, serve_requests

MAX_BARE_ANSWER_LENGTH = 100  # characters of a completion that has no box and no number
ARITHMETIC = re.compile(
    r"(?:[0-9a-z\u03b1-\u03c9+\-*/()! \t]|(?<=[a-z0-9])_(?=[a-z0-9])|\.(?!\s*[^\W\d])){1,2000}"
)
ALLOWED_NAMES = (
    *("Integer", "Float", "Rational", "Symbol", "Function", "factorial", "factorial2"),
    *("sqrt", "cbrt", "pi", "oo", "exp", "log", "ln", "floor", "ceiling", "binomial"),
    *("sin", "cos", "tan", "cot", "sec", "csc", "asin", "acos", "atan"),
)

_NUMBER = re.compile(r"-?\d+(?:/\d+|(?:\.\d+)?(?:[eE][+-]?\d+)?)")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_BOX_START = re.compile(r"\s*\{")


def grade_boxed(items: Sequence[GradingItem]) -> list[Grade]:
    answers = [_extract_answer(item.text) for item in items]
    pairs = []
    for item, answer in zip(items, answers, strict=True):
        bare = item.text.strip() if len(item.text) <= MAX_BARE_ANSWER_LENGTH else ""
        target = _extract_last_box(item.target) or item.target
        pairs.append(AnswerPair(answer or bare, target) if answer or bare else None)
    grades = grade_pairs(pairs, _match_integers, "rfs_dist.grading.book_grader")
    return [
        grade if answer or grade.correct else NO_ANSWER
        for answer, grade in zip(answers, grades, strict=True)
    ]


def _extract_answer(text: str) -> str:
    if content := _extract_last_box(text):
        return content.strip().strip("$ ")
    numbers = next(filter(None, map(_NUMBER.findall, reversed(text.splitlines()))), [""])
    return str(numbers[-1])


def _extract_last_box(text: str) -> str | None:
    """Return the content of the last box. Unlike LaTeX, the book counts escaped braces too."""
    _, command, rest = text.rpartition("\\boxed")
    if not (command and (start := _BOX_START.match(rest))):
        return None
    depth = 0
    for brace in re.finditer("[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[start.end() : brace.start()]
    return None


def _match_integers(answer: str, target: str) -> MatchResult | None:
    if _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(target):
        return answer == target, answer
    return None


@cache
def _import_book_module() -> Any:
    """Import chapter 3's module without torch, which its text functions do not use."""
    sys.set_lazy_imports("all")
    try:
        return import_module("reasoning_from_scratch.ch03")
    finally:
        sys.set_lazy_imports("normal")


def match_answer(answer: str, target: str) -> MatchResult:
    """Compare `answer` with `target` as the book does. This runs in the worker."""
    ch03 = _import_book_module()
    parts, target_parts = (
        ch03.split_into_parts(ch03.normalize_text(text)) for text in (answer, target)
    )
    if len(parts) == len(target_parts) > 0 and all(
        map(_are_equal, parts, target_parts, strict=True)
    ):
        return True, answer
    return False, ",".join(map(_normalize_part, parts))


@cache
def _parse_arithmetic(text: str) -> Any:
    if not ARITHMETIC.fullmatch(text) or any(map(keyword.iskeyword, re.findall("[a-z]+", text))):
        raise ValueError(text)
    names = {name: getattr(sympy, name) for name in ALLOWED_NAMES}
    names |= {"abs": sympy.Abs, "__builtins__": {}}
    transformations = (
        *sympy_parser.standard_transformations,
        sympy_parser.implicit_multiplication_application,
    )
    return sympy_parser.parse_expr(text, global_dict=names, transformations=transformations)


def _are_equal(answer: str, target: str) -> bool:
    if answer == target:
        return True
    with suppress(Exception):  # text that is not mathematics raises any type
        difference = _parse_arithmetic(target) - _parse_arithmetic(answer)
        return not _is_clearly_nonzero(difference) and bool(sympy.simplify(difference) == 0)
    return False


def _is_clearly_nonzero(difference: Any) -> bool:
    """Evaluate `difference` at one point, which rejects most wrong answers without `simplify`."""
    with suppress(Exception):
        symbols = enumerate(sorted(difference.free_symbols, key=str))
        point = {symbol: sympy.Rational(23 + 6 * index, 17) for index, symbol in symbols}
        value = abs(difference.xreplace(point).evalf(strict=True))
        return bool(value > 1e-6) and not difference.has(sympy.Float)
    return False


def _normalize_part(text: str) -> str:
    """Return the same text for 0.5 and 1/2, so that they vote together."""
    with suppress(Exception):
        value = _parse_arithmetic(text)
        return str(sympy.nsimplify(value, rational=True) if value.has(sympy.Float) else value)
    return text.replace(" ", "")


if __name__ == "__main__":
    # Resolve the lazy imports first, so that they count towards no comparison's CPU limit.
    _parse_arithmetic("0")
    _import_book_module()
    serve_requests(match_answer)
