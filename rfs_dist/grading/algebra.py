"""Compare expressions, equations and sets of reals, using math-verify and its LaTeX parser.

Expressions are compared by their values at fixed points, with a relative tolerance. math-verify's
own test rounds to six decimal places, so that any two small numbers are equal to it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from random import Random
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify

from rfs_dist.grading.latex import remove_text_delimiters
from rfs_dist.grading.structure import INEQUALITY, Equation, Group, Node, Scalar, parse_rational

EVALUATION_PRECISION_DIGITS = 120
TOLERANCE = sympy.Rational(1, 10**100)
POINT_COUNT = 12

type Expression = Any  # SymPy ships no types

# The parser hands only digits to `sympify`. Without quotes, not even a name can hold code.
_SAFE_TEXT = re.compile(r"[A-Za-z0-9\\{}()\[\]+\-*/^_!|<>=.,: ]+")
_LETTER = re.compile(r"\\[A-Za-z]+|_\{[^{}]*\}|_\w|([A-Za-z])(?=\s*([A-Za-z(])?)")
_CONVERSION = ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)
_INTEGER_FUNCTIONS = (sympy.floor, sympy.ceiling, sympy.factorial, sympy.binomial, sympy.Mod)
_ALL_REALS = re.compile(r"\\mathbb\s*\{?R\}?|all real(?:s| numbers)", re.I)


@cache
def parse_expression(text: str) -> Expression | None:
    """Return the exact value of normalized LaTeX, or None if it is not mathematics."""
    if (rational := parse_rational(text)) is not None:
        return sympy.Rational(rational)
    text = remove_text_delimiters(text)
    if not _SAFE_TEXT.fullmatch(text) or re.search(r"\d +\d", text):
        return None
    text = _LETTER.sub(_isolate_variable, text.replace(r"\pi(", r"\pi \cdot ("))
    with suppress(Exception):  # the parser raises no narrower type
        parsed = latex2sympy(text, normalization_config=None, conversion_config=_CONVERSION)
        exact = {number: sympy.Rational(str(number)) for number in parsed.atoms(sympy.Float)}
        exact |= {
            symbol: sympy.I if symbol.name == "i" else sympy.Symbol(symbol.name, real=True)
            for symbol in parsed.free_symbols
        }
        if INEQUALITY.search(text):
            return parsed.xreplace(exact)
        # SymPy's cube root of -8 is complex.
        real = parsed.xreplace(exact).replace(_is_odd_root, lambda p: -((-p.base) ** p.exp))
        return real.doit()
    return None


def are_equal_expressions(first: Expression, second: Expression) -> bool:
    if not (isinstance(first, sympy.Expr) and isinstance(second, sympy.Expr)):
        return bool(verify(second, first, timeout_seconds=None))
    if first.has(sympy.nan, sympy.zoo):
        return False
    first, second = _fold_case(first, second)
    if first == second:
        return True
    if (first - second).is_Rational:  # however large the values are
        return bool(first - second == 0)
    values = list(_evaluate_at_points(first, second))
    return bool(values) and all(_are_close(*pair) for pair in values)


def are_equivalent_equations(first: Expression, second: Expression) -> bool:
    """Return whether `first = 0` and `second = 0` differ only by a constant factor."""
    values = list(_evaluate_at_points(*_fold_case(first, second)))
    ratios = [a / b for a, b in values if b != 0]
    if len(ratios) < 2 or ratios[0] == 0:
        return False
    return all(_are_close(ratio, ratios[0]) for ratio in ratios)


def are_equal_real_sets(first: Node, second: Node) -> bool:
    """Compare intervals, their unions and inequalities by the numbers that they contain."""
    with suppress(ValueError):
        sets = _convert_to_real_set(first), _convert_to_real_set(second)
        # math-verify would take the interval (1, 2) for the set {1, 2}.
        if isinstance(sets[0], sympy.FiniteSet) == isinstance(sets[1], sympy.FiniteSet):
            return bool(verify(*sets, timeout_seconds=None))
    return False


def format_value(expression: Expression) -> str:
    """Return a text that equivalent expressions share."""
    if expression.is_Rational or not isinstance(expression, sympy.Expr):
        return str(expression)
    point = {symbol: _sample_value(symbol, 0, False) for symbol in expression.free_symbols}
    return str(expression.evalf(20, subs=point))


def _isolate_variable(match: re.Match[str]) -> str:
    """The parser would read `n(n+1)` as a call, and `dx` as a differential."""
    return ("{d}" if match[1] == "d" else match[0]) + r" \cdot " * bool(match[2])


def _is_odd_root(power: Expression) -> bool:
    if not (power.is_Pow and power.base.is_negative):
        return False
    return bool((index := (1 / power.exp).doit()).is_Integer and index.is_odd)


def _fold_case(*expressions: Expression) -> list[Expression]:
    """Make `N` and `n` one variable if it is the only one. In physics, `M` is not `m`."""
    if any(len(item.free_symbols) > 1 for item in expressions):
        return list(expressions)
    return [
        item.xreplace({s: sympy.Symbol(s.name.lower(), real=True) for s in item.free_symbols})
        for item in expressions
    ]


def _evaluate_at_points(*expressions: Expression) -> Iterator[list[Expression]]:
    """Yield the values at each point where all of `expressions` are defined."""
    symbols = sorted(set().union(*(item.free_symbols for item in expressions)), key=str)
    is_discrete = any(
        item.has(*_INTEGER_FUNCTIONS) or any(p.base.is_negative for p in item.atoms(sympy.Pow))
        for item in expressions
    )
    is_complex = any(item.has(sympy.I) for item in expressions)
    for index in range(POINT_COUNT if symbols else 1):
        point = {symbol: _sample_value(symbol, index, is_discrete) for symbol in symbols}
        # A negative value tells |x| from x. Roots and logarithms are not defined there.
        has_negative = bool(symbols) and index % 2 == 1 and not is_discrete
        if has_negative:
            point[symbols[index // 2 % len(symbols)]] *= -1
        values = [item.xreplace(point).evalf(EVALUATION_PRECISION_DIGITS) for item in expressions]
        is_defined = all(value.is_number and value.is_finite for value in values)
        if is_defined and (is_complex or not has_negative or all(v.is_real for v in values)):
            yield values


def _sample_value(symbol: Expression, index: int, is_discrete: bool) -> Expression:
    generator = Random(symbol.name)
    if is_discrete and symbol.name not in "xyzt":  # consecutive, so that every residue occurs
        return sympy.Integer(generator.sample(range(2, 2 + POINT_COUNT), POINT_COUNT)[index])
    return sympy.Rational(generator.sample(range(100, 1000), POINT_COUNT)[index], 101)


def _are_close(first: Expression, second: Expression) -> bool:
    # evalf returns a number with one bit of precision where terms cancel to zero.
    magnitudes = [
        0 if all(number._prec == 1 for number in value.atoms(sympy.Float)) else abs(value)
        for value in (first, second)
    ]
    return not any(magnitudes) or bool(abs(first - second) <= TOLERANCE * max(magnitudes))


def _convert_to_real_set(node: Node) -> Expression:
    match node:
        case Equation(right=Scalar() as value) if not _ALL_REALS.match(value.text):
            return sympy.FiniteSet(_convert_to_number(value))
        case Equation():
            return _convert_to_real_set(node.right)
        case Group("()" | "[]" | "(]" | "[)" as brackets, (low, high)):
            is_open = brackets[0] == "(", brackets[1] == ")"
            if interval := sympy.Interval(
                _convert_to_number(low), _convert_to_number(high), *is_open
            ):
                return interval
        case Group("set", items):
            return sympy.FiniteSet(*map(_convert_to_number, items))
        case Group("union" | "list" as kind, items):
            parts = list(map(_convert_to_real_set, items))
            union = sympy.Union(*parts)
            # "x > 1, x < 3" are both to hold, unlike "x < 1, x > 3".
            return sympy.Intersection(*parts) if kind == "list" and union == sympy.Reals else union
        case Group("difference", (whole, excluded)):
            return _convert_to_real_set(whole) - _convert_to_real_set(excluded)
        case Scalar(text) if _ALL_REALS.fullmatch(remove_text_delimiters(text)):
            return sympy.Interval(-sympy.oo, sympy.oo)
        case Scalar(text):
            relation = parse_expression(text) if INEQUALITY.search(text) else None
            if relation is not None and len(relation.free_symbols) == 1:
                return relation.as_set()
    raise ValueError(f"{node} is not a set of real numbers")


def _convert_to_number(node: Node) -> Expression:
    value = parse_expression(node.text.strip()) if isinstance(node, Scalar) else None
    if not (isinstance(value, sympy.Expr) and value.is_extended_real):
        raise ValueError(f"{node} is not a real number")
    return value
