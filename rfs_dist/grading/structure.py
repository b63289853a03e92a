"""Parse a normalized answer into lists, tuples, sets, matrices, equations and values with units."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from rfs_dist.grading.latex import (
    NUMBER_IN_WORDS,
    TEXT_END,
    TEXT_START,
    convert_words_to_digits,
    remove_text_delimiters,
)

MAX_DEPTH = 8
# A number with this many significant digits and decimals matches any value that rounds to it.
MIN_ROUNDED_DIGITS, MIN_ROUNDED_DECIMALS = 6, 4
INEQUALITY = re.compile(r"[<>]|\\[lgn]e(?![A-Za-z])")

_OPENING, _CLOSING = rf"\\begin|\\?\{{|[(\[{TEXT_START}]", rf"\\end|\\?\}}|[)\]{TEXT_END}]"
_MATRIX = re.compile(
    r"([^=,&]*?)[(\[]?\s*\\begin\{(?:[pbB]?matrix\}|array\}\{[lcr| ]*\})(.*)\\end\{\w+\}\s*[)\]]?"
)
_BRACKETED = re.compile(rf"(\\\{{|[(\[{{{TEXT_START}])(.*?)(\\\}}|[)\]}}{TEXT_END}])")
_RATIONAL = re.compile(
    r"(?P<sign>[-+]?) *(?:(?P<decimal>[0-9]+(?:\.[0-9]+)?)(?: */ *(?P<divisor>0*[1-9][0-9]*))?"
    r"|\\frac\{(?P<numerator>-?[0-9]+)\}\{(?P<denominator>0*[1-9][0-9]*)\})"
)

PERCENT, DEGREE = "%", "degree"
# Commas separate the units of a dimension, and spaces their spellings, without a plural's "s".
_UNIT_SPELLINGS = {
    "length": "mm millimeter millimetre, cm centimeter centimetre, m meter metre, "
    "km kilometer kilometre, in inch inche, ft foot feet, yd yard, mi mile",
    "mass": "mg milligram, g gram, kg kilogram, lb pound, oz ounce",
    "volume": "ml milliliter millilitre, l liter litre, gal gallon",
    "duration": "s sec second, min minute, h hr hour, day, week, month, yr year",
    "money": "dollar usd, cent",
    "angle": "degree deg, rad radian",
    "time of day": "am, pm",
}
_UNITS = {
    spelling: unit.split()[0]
    for units in _UNIT_SPELLINGS.values()
    for unit in units.split(",")
    for spelling in unit.split()
}
UNIT_DIMENSIONS = {
    unit.split()[0]: dimension
    for dimension, units in _UNIT_SPELLINGS.items()
    for unit in units.split(",")
}
_UNIT_SYMBOLS = {*"NJWVKCFA", "mph", "kph", "Hz", "Pa", "kJ", "kW", "mol", "sq", "ohm"}
# These words change a value's meaning, so they are part of no unit or label.
_QUALIFIERS = re.compile(
    r"\b(?:not|no|least|most|than|plus|minus|negative|if|(?<!\w )squared$|(?<!\w )cubed$|half"
    r"|hundred|dozen|factorial|pi|twice|over|under|above|below)\b"
)
_UNIT_START = re.compile(
    rf"(?<=[\w}})!%])\s*/?\s*{TEXT_START}|(?<=[\d}})%])\s*(?=[^\W\d_])|(?<=\\pi) "
)
_UNIT = re.compile(r"[^\W\d_](?:[^\W\d_]|[ ./'()-]|\^\{-?[123]\}|\\cdot)*")
_LABEL = re.compile(rf"{TEXT_START}([^{TEXT_END}]{{2,}}){TEXT_END}\s*:?\s*(?=[-\d(\[\\])")


@dataclass(frozen=True)
class Scalar:
    """A number, an expression, an inequality or words."""

    text: str
    unit: str | None = None


@dataclass(frozen=True)
class Group:
    # "list" has no brackets and "set" has braces. A tuple or an interval is named by its
    # brackets, such as "(]". The other kinds are "union", "difference" and "matrix".
    kind: str
    items: tuple[Node, ...]


@dataclass(frozen=True)
class Equation:
    left: str
    right: Node  # the last side of a chain

    @property
    def is_assignment(self) -> bool:
        """Whether the left side only names something, as `x`, `f(n)` and `a_{1}` do."""
        return not re.search(
            r"^\d|[-+*/^]|\\(?:frac|sqrt|cdot)", re.sub(r"_\{.*?\}", "", self.left)
        )


type Node = Scalar | Group | Equation


@lru_cache(maxsize=4096)
def parse_structure(text: str, depth: int = 0) -> Node:
    text = _remove_label(text.strip(" ."))
    if depth > MAX_DEPTH:
        return Scalar(text)

    def parse_all(parts: list[str]) -> tuple[Node, ...]:
        return tuple(parse_structure(part, depth + 1) for part in parts)

    if len(parts := _split_list(text)) > 1:
        return Group("list", parse_all(parts))
    exact, *approximations = split_top_level(text, r"\\approx")
    if approximations:
        is_name = not re.search(r"\d|\\pi", exact)
        return parse_structure(approximations[-1] if is_name else exact, depth + 1)
    sides = split_top_level(text, r"=|\\in(?![A-Za-z])")
    if len(sides) > 1 and not INEQUALITY.search(text):
        # In "x = 1/3 = 0.33", the last side is only an approximation.
        is_rounded = re.fullmatch(r"-?\d+\.\d+", sides[-1]) and re.fullmatch(
            r"(?:\\frac|\\sqrt|\\pi|[-+\d{}/ ])+", sides[-2]
        )
        return Equation(sides[0], parse_structure(sides[-2 if is_rounded else -1], depth + 1))
    if len(parts := split_top_level(text, r"\\cup|(?<=[)\]])\s*U\s*(?=[(\[])")) > 1:
        return Group("union", parse_all(parts))
    if len(parts := split_top_level(text, r"\\setminus|\\backslash|-(?=\s*\\\{)")) == 2:
        return Group("difference", parse_all(parts))
    if (matrix := _MATRIX.fullmatch(text)) and text.count(r"\begin") == 1:
        factor = re.sub(r"\\cdot$", "", matrix[1].strip())
        factor = "-1" if factor == "-" else factor
        rows = [
            [rf"({factor})\cdot({cell})" if factor else cell for cell in row.split("&")]
            for row in filter(None, split_top_level(matrix[2], r"\\\\"))
        ]
        return Group("matrix", tuple(Group("()", parse_all(row)) for row in rows))
    if (bracketed := _BRACKETED.fullmatch(text)) and _is_one_group(text):
        opening, content, closing = bracketed.groups()
        if opening == r"\{":
            *_, condition = split_top_level(content, r"\\mid|[|:](?=.*(?:[<>]|\\[lgn]e))")
            if condition != content.strip():
                return parse_structure(condition, depth + 1)
            return Group("set", parse_all(_split_list(content)))
        if len(parts := split_top_level(content, "[,;]")) > 1:
            kind = opening + closing if opening in "([" else "set"
            return Group(kind, parse_all(parts))
        if opening != TEXT_START:
            return parse_structure(content, depth + 1)
    if number := NUMBER_IN_WORDS.fullmatch(remove_text_delimiters(text)):
        return Scalar(convert_words_to_digits(number))
    return Scalar(*_split_unit(text))


def parse_rational(text: str) -> Fraction | None:
    """Return the value of an integer, a decimal or a simple fraction."""
    if not (match := _RATIONAL.fullmatch(text)):
        return None
    value = Fraction(match["decimal"] or match["numerator"])
    value /= int(match["divisor"] or match["denominator"] or 1)
    return -value if match["sign"] == "-" else value


def parse_words(text: str) -> str | None:
    """Return `text` in a canonical spelling if it is words, and not a product of variables."""
    plain = remove_text_delimiters(text)
    is_words = re.fullmatch(r"[^\W\d_](?:[^\W\d_]|[ .'\u2019!]|(?<=\w\w)-(?=\w\w))*", plain)
    if TEXT_START in text:
        plain, is_words = plain.strip("()"), is_words or re.fullmatch(r"\(\w\)", plain)
    elif not re.search(r"^[Nn][Oo]$|[^\W\d_]{3}|[^\0-\u03ff]", plain):
        return None
    if not is_words:
        return None
    return re.sub(r"^(?:an?|the) (?=\w\w)|[\W_]", "", plain.casefold())


def split_top_level(text: str, separator: str) -> list[str]:
    """Split `text` at the matches of the pattern `separator` that are outside all brackets."""
    parts, start, depth = [], 0, 0
    for match in re.finditer(rf"({separator})|({_OPENING})|{_CLOSING}", text):
        if match[1] is None:
            depth += 1 if match[2] else -1
        elif depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def _split_list(text: str) -> list[str]:
    """Split at commas, and write each item that has a plus-minus sign as two."""
    items = []
    for part in filter(None, split_top_level(text, "[,;]")):
        if re.search(r"\\(?:pm|mp)", part) and not part.startswith(r"\{"):
            items += [part.replace(r"\pm", a).replace(r"\mp", b) for a, b in ("+-", "-+")]
        else:
            items.append(part)
    return items


def _is_one_group(text: str) -> bool:
    """Return whether the first bracket closes at the end, which it does not in `(a+1)(b+2)`."""
    depth = 0
    for match in re.finditer(f"({_OPENING})|{_CLOSING}", text):
        depth += 1 if match[1] else -1
        if depth == 0:
            return match.end() == len(text)
    return False


def _remove_label(text: str) -> str:
    """Remove words before a value, such as "Area:" or "Rs.", unless they change it."""
    label = _LABEL.match(text)
    is_function = label and re.fullmatch(r"sin|cos|tan|cot|sec|csc|log|ln|arc\w+", label[1])
    return (
        text[label.end() :] if label and not (is_function or _QUALIFIERS.search(label[1])) else text
    )


def _split_unit(text: str) -> tuple[str, str | None]:
    """Return the value and the unit of a normalized scalar."""
    for match in _UNIT_START.finditer(text):
        value, unit = text[: match.start()].strip(), remove_text_delimiters(text[match.end() :])
        if not _UNIT.fullmatch(unit) or _QUALIFIERS.search(unit):
            continue
        if _is_unit(unit, TEXT_START in match[0]) and not re.fullmatch(r"[^\W\d_]{3,}", value):
            return (value[:-1].strip(), PERCENT) if value.endswith(PERCENT) else (value, unit)
    return (text[:-1].strip(), PERCENT) if text.endswith(PERCENT) else (text, None)


def get_unit_name(unit: str | None) -> str | None:
    """Return a known unit's canonical name, such as "km/h" or "m^2", and None for "apples"."""
    text = re.sub(r"[.{}]", "", unit or "").replace("\u00b2", "^2").replace("\u00b3", "^3")
    text = re.sub(r"^(?:square|sq) +(\w+)", r"\1^2", re.sub(r"^cubic +(\w+)", r"\1^3", text))
    text = re.sub(r"^degrees? +([CF])(?:elsius|ahrenheit)?$", r"\1", text.replace("mph", "mi/h"))
    names = []
    for part in re.split(r" *(?:/|\bper\b) *", text):
        word, caret, exponent = part.replace(" ", "").partition("^")
        name = (
            word
            if word in _UNIT_SYMBOLS
            else _UNITS.get(word.lower()) or _UNITS.get(word.lower().removesuffix("s"))
        )
        if name is None:
            return None
        names.append(name + caret + exponent)
    return "/".join(names)


def _is_unit(unit: str, is_set_as_text: bool) -> bool:
    word = re.split(r"[ /^\\]", unit)[0]
    is_known = get_unit_name(word) is not None or word in _UNIT_SYMBOLS
    if is_set_as_text:
        return is_known or len(word) > 1 or word.isupper() or not word.isascii()
    # Bare letters may be variables, as in "6m" and "2ab".
    is_word = len(word) > 2 and re.search("[aeiou].", word[1:]) is not None
    return (is_known and (len(word) > 1 or "/s" in unit)) or is_word or not word.isascii()
