"""The `math` grader's worker: whether an answer has the same value as its target."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import product

import sympy

from rfs_dist.grading import algebra
from rfs_dist.grading.latex import (
    TEXT_END,
    TEXT_START,
    compact_latex,
    normalize_latex,
    remove_text_delimiters,
    remove_thousands_separators,
)
from rfs_dist.grading.structure import (
    DEGREE,
    INEQUALITY,
    MIN_ROUNDED_DECIMALS,
    MIN_ROUNDED_DIGITS,
    PERCENT,
    Equation,
    Group,
    Node,
    Scalar,
    get_unit_name,
    parse_structure,
    parse_words,
)
from rfs_dist.grading.worker_pool import MatchResult, serve_requests

FLOAT_DIGITS = 15  # later digits of a target that was a float are noise

# (pattern, replacement) pairs. Each gives another interpretation of an answer or a target.
_SUBSTITUTIONS = (
    # In "250 g", the letter is more likely a unit than a factor.
    (r"^(\d+[.\d]\d* |\d (?=[gLh]))([mgLsh])$", rf"\1{TEXT_START}\2{TEXT_END}"),
    (rf"(?<=\S) +\((?:[\d.]+%|{TEXT_START}.*)\)$", ""),  # a remark after the value
    (r"\+ *c$", "+C"),  # a constant of integration
    (r"\\log(?!\s*_)", r"\\ln"),
    # An option's label before its value.
    (rf"^{TEXT_START}?(?:\([A-J]\)|[A-J][.)] ){TEXT_END}? *(?=\S)", ""),
)
# A target's "3,5" is a list, and its "70k" a product. An answer's may be 3.5 and 70,000.
_DECIMAL_COMMA = r"^(-?0|-?\d+(?!,\d{3}\b)),(\d+)\b(?!\s*,)", r"\1.\2"
_THOUSANDS_SUFFIX = r"^([\d.]+)[kK]$", r"\1\\cdot 1000"
_CONGRUENCE = r"^[^,]*\\equiv *(-?\d+) *(?:\\[pb]?mod|\(\W*mod)\b[^,]*$", r"\1"  # gives its residue
# Dates, ranges and chemical formulas only resemble arithmetic.
_LITERAL = re.compile(
    r"\d+(?:-\d+)+|\d+/\d+/\d+|(?:[A-Z][a-z]?\d*)+[A-Z][a-z]?\d+|[A-Z]\d+[A-Z]\w*"
)
_IN_BASE = re.compile(r"\(?([0-9A-F.]*\d[0-9A-F.]*)\)?(?:_\{?(\w+)\}?)?")
_CLOCK_TIME = re.compile(r"0?(\d{1,2}:[0-5]\d)")
_OPTION = re.compile(r"(?<![^\s,])\(?([A-Z])(?:\)|[.:] )")
_FUNCTION = re.compile(r"(\w)\(([a-z])\)")


def match_answer(answer: str, target: str) -> MatchResult:
    """Return whether `answer` is correct, and a text that equivalent answers share."""
    with suppress(Exception):  # SymPy raises any type on text that only resembles mathematics
        if (letter := _parse_option(answer, target)) is not None:
            return letter in compact_latex(normalize_latex(target)), letter.lower()
        substitutions = [*_SUBSTITUTIONS, _THOUSANDS_SUFFIX, _CONGRUENCE]
        if "." in target:  # against a fraction such as 6/5, "1,2" is two solutions
            substitutions.append(_DECIMAL_COMMA)
        answers = _parse_interpretations(answer, substitutions)
        targets = _parse_interpretations(target, _SUBSTITUTIONS)
        if any(_are_equivalent(*pair) for pair in product(answers, targets)):
            return True, answer
        return False, _format_node(answers[0])
    return False, answer


def _parse_option(answer: str, target: str) -> str | None:
    """Return the letter of an answer such as "(B) 12", if the target is an option's letter."""
    if not re.fullmatch(r"\(?[A-Z]\)?", compact_latex(normalize_latex(target))):
        return None
    letters = _OPTION.findall(text := remove_text_delimiters(normalize_latex(answer)))
    return letters[0] if len(set(letters)) == 1 and _OPTION.match(text) else None


def _parse_interpretations(text: str, substitutions: Sequence[tuple[str, str]]) -> list[Node]:
    """Parse `text` with commas that separate thousands or items, and after each substitution."""
    normalized = normalize_latex(text)
    variants = [remove_thousands_separators(normalized), normalized]
    variants += [re.sub(pattern, new, variants[0]) for pattern, new in substitutions]
    return list(map(parse_structure, dict.fromkeys(variants)))


def _are_equivalent(answer: Node, target: Node) -> bool:
    return _match_structures(answer, target) or (
        any(map(_describes_real_set, (answer, target)))
        and algebra.are_equal_real_sets(answer, target)
    )


def _match_structures(answer: Node, target: Node) -> bool:
    match answer, target:
        case Scalar(), Scalar():
            return _match_scalars(answer, target)
        case Equation(), Equation():
            return _match_equations(answer, target)
        case Group(), Group() if _match_groups(answer, target):
            return True
        case Group("list" | "set", items), _:  # one value, perhaps written in several ways
            return bool(items) and all(_are_equivalent(item, target) for item in items)
        case Equation(), _:
            return _are_equivalent(answer.right, target)
        case _, Equation():
            return target.is_assignment and _are_equivalent(answer, target.right)
        case _, Group("set", (item,)):
            return _are_equivalent(answer, item)
    return False


def _match_groups(answer: Group, target: Group) -> bool:
    kinds = {answer.kind, target.kind}
    if "matrix" in kinds and len(kinds) > 1:
        return kinds <= {"matrix", "()", "[]"} and any(
            _match_in_order(*(flatten(group) for group in (answer, target)))
            for flatten in (_get_vector_items, _get_rows)
        )
    if kinds <= {"list", "set"} or kinds == {"union"}:
        names = [{_get_name(item) for item in group.items} for group in (answer, target)]
        if len(names[1]) > 1 and names[0] == {None}:  # "x = 1, y = 2" fixes an order
            return _match_in_order(answer.items, target.items)
        return _match_in_any_order(answer.items, target.items, "set" in kinds)
    is_comparable = len(kinds) == 1 or kinds == {"list", "()"}
    return is_comparable and _match_in_order(*map(_sort_coordinates, (answer, target)))


def _sort_coordinates(group: Group) -> Sequence[Node]:
    """Return the items of "y = 1, x = 2" in the order of the tuple (x, y)."""
    names = set(map(_get_name, group.items))
    if names <= set("xyz") or names <= set("abcd"):
        return sorted(group.items, key=lambda item: _get_name(item) or "")
    return group.items


def _match_in_order(answers: Sequence[Node], targets: Sequence[Node]) -> bool:
    return 0 < len(answers) == len(targets) and all(
        map(_are_equivalent, answers, targets, strict=True)
    )


def _match_in_any_order(answers: Sequence[Node], targets: Sequence[Node], is_set: bool) -> bool:
    remaining = list(answers)
    for target in targets:
        matches = (
            item for item in (answers if is_set else remaining) if _are_equivalent(item, target)
        )
        if (match := next(matches, None)) is None:
            return False
        if match in remaining:
            remaining.remove(match)
    return all(any(_are_equivalent(item, target) for target in targets) for item in remaining)


def _match_equations(answer: Equation, target: Equation) -> bool:
    functions = [_FUNCTION.fullmatch(compact_latex(item.left)) for item in (answer, target)]
    if functions[0] and functions[1] and isinstance(answer.right, Scalar):
        # f(x) = x and f(n) = n are one function.
        old, new = functions[0][2], functions[1][2]
        body = re.sub(r"\\[A-Za-z]+|.", lambda m: new if m[0] == old else m[0], answer.right.text)
        if new not in re.sub(r"\\[A-Za-z]+", "", answer.right.text):
            answer = Equation(f"{functions[0][1]}({new})", Scalar(body, answer.right.unit))
    if answer.is_assignment and target.is_assignment:
        short, long = sorted((_get_name(answer) or "", _get_name(target) or ""), key=len)
        # A name may gain a qualifier, as "m" does in "m_{\max}", or be a description in words.
        is_same = re.match(rf"{re.escape(short)}(?:$|[_(])", long) or parse_words(answer.left)
        if is_same and _are_equivalent(answer.right, target.right):
            return True
    differences = [
        algebra.parse_expression(f"{item.left}-({item.right.text})")
        if isinstance(item.right, Scalar)
        else None
        for item in (answer, target)
    ]
    return None not in differences and algebra.are_equivalent_equations(*differences)


def _match_scalars(answer: Scalar, target: Scalar) -> bool:
    units = [get_unit_name(item.unit) for item in (answer, target)]
    if None not in units and units[0] != units[1]:
        return False
    if (is_equal := _match_notations(answer.text, target.text)) is not None:
        return is_equal
    values: list[algebra.Expression] = [algebra.parse_expression(i.text) for i in (answer, target)]
    if None in values:
        return False
    if algebra.are_equal_expressions(*values):
        return True
    if _is_rounding(answer.text, values[1]) or _is_rounding(target.text, values[0]):
        return True
    # 25% is also 0.25, and 90 degrees is also pi/2.
    for index, scalar in enumerate((answer, target)):
        other = (target, answer)[index]
        if scalar.unit == PERCENT and other.unit is None:
            return algebra.are_equal_expressions(values[index] / 100, values[1 - index])
        if units[index] == DEGREE and other.unit is None:
            return algebra.are_equal_expressions(values[index] * sympy.pi / 180, values[1 - index])
    return False


def _match_notations(answer: str, target: str) -> bool | None:
    """Compare what is not an expression: words, times and numerals in other bases."""
    first, second = compact_latex(answer), compact_latex(target)
    if first == second:
        return True
    if _LITERAL.fullmatch(second):
        return re.sub(r"[_{}]", "", first) == second
    words = [parse_words(answer), parse_words(target)]
    if any(words) and all(re.fullmatch(r"\(?[^\W\d_]+\)?", text) for text in (first, second)):
        # Spaces alone can show that letters are factors, as in "a b c".
        if all(words) or " " not in (target if words[0] else answer):
            return (words[0] or first.casefold()) == (words[1] or second.casefold())
    elif all(words):
        return words[0] == words[1]
    if (time := _CLOCK_TIME.fullmatch(first)) and (other_time := _CLOCK_TIME.fullmatch(second)):
        return time[1] == other_time[1]
    if (numeral := _IN_BASE.fullmatch(first)) and (other := _IN_BASE.fullmatch(second)):
        bases = {numeral[2], other[2]} - {None}
        if bases and numeral[1][0].isdigit():
            return len(bases) == 1 and numeral[1].lstrip("0") == other[1].lstrip("0")
    return None


def _is_rounding(text: str, value: algebra.Expression) -> bool:
    if not (re.fullmatch(r"-?\d+\.\d+", text) and value.is_number and value.is_real):
        return False
    digit_count, decimal_count = len(Decimal(text).as_tuple().digits), len(text.partition(".")[2])
    if digit_count < MIN_ROUNDED_DIGITS or decimal_count < MIN_ROUNDED_DECIMALS:
        return False
    decimal_count = max(MIN_ROUNDED_DECIMALS, decimal_count - max(0, digit_count - FLOAT_DIGITS))
    return bool(2 * abs(sympy.Rational(text) - value) * 10**decimal_count <= 1)


def _describes_real_set(node: Node) -> bool:
    match node:
        case Scalar(text):
            return bool(INEQUALITY.search(text) or re.search(r"\\mathbb|[Aa]ll real", text))
        case Equation():
            return _describes_real_set(node.right)
        case Group(kind, items):
            is_list_of_conditions = kind == "list" and any(map(_describes_real_set, items))
            return kind in ("union", "difference") or is_list_of_conditions


def _get_name(node: Node) -> str | None:
    if not isinstance(node, Equation):
        return None
    return re.sub(r"[{}]|\\angle|\\(?=m[ai])", "", compact_latex(node.left)).lower()


def _get_rows(group: Group) -> list[Node]:
    return [Group("()", row.items) if isinstance(row, Group) else row for row in group.items]


def _get_vector_items(group: Group) -> Sequence[Node]:
    """Return a tuple's items, or those of a matrix with one row or one column."""
    if group.kind != "matrix":
        return group.items
    rows = [row.items for row in group.items if isinstance(row, Group)]
    is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
    return [item for row in rows for item in row] if is_vector else []


def _format_node(node: Node) -> str:
    match node:
        case Equation():
            return f"{node.left}=" * (not node.is_assignment) + _format_node(node.right)
        case Group("list" | "set" | "union", items):
            return f"{{{','.join(sorted(map(_format_node, items)))}}}"
        case Group(kind, items):
            return f"{kind}:({','.join(map(_format_node, items))})"
        case Scalar(text):
            if words := parse_words(text):
                return words
            value = algebra.parse_expression(text)
            return compact_latex(text) if value is None else algebra.format_value(value)


if __name__ == "__main__":
    logging.disable()  # math-verify warns that its own wall-clock timeout is off
    serve_requests(match_answer)
