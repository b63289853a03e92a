"""Normalize the many spellings of an answer into one LaTeX dialect, without evaluating it."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache

MAX_ANSWER_LENGTH = 2000  # characters; a longer answer can only equal its target literally
# They enclose what was set as text, which tells the unit in `6\text{ m}` from the variable in `6m`.
TEXT_START, TEXT_END = "\u27e6", "\u27e7"
DEGREES = f"{TEXT_START}degrees{TEXT_END}"

SCALE_EXPONENTS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_BELOW_TWENTY.split())}
_WORD_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_ORDINALS = "half third fourth fifth sixth seventh eighth ninth tenth"
_DENOMINATORS = {word: value for value, word in enumerate(_ORDINALS.split(), 2)}

_BELOW_HUNDRED = (
    rf"(?:(?:{_TENS.replace(' ', '|')})(?:[- ](?:{'|'.join(_BELOW_TWENTY.split()[1:10])})\b)?"
    rf"|{_BELOW_TWENTY.replace(' ', '|')})\b"
)
_BELOW_THOUSAND = rf"{_BELOW_HUNDRED}(?: hundred\b(?:(?: and)? {_BELOW_HUNDRED})?)?"
_SCALE = rf" (?:{'|'.join(SCALE_EXPONENTS)})\b"
_DENOMINATOR = "|".join(_DENOMINATORS)
_DIGIT_WORD = "|".join(_BELOW_TWENTY.split()[:10])
# A hyphen or an ordinal after the words makes them part of another value, as in "two quarters".
NUMBER_IN_WORDS = re.compile(
    rf"(?<![\w-])(?>(?P<numerator>one(?=[- ]\w+[dfh]\b)|(?:{_DIGIT_WORD})(?=[- ]\w+s\b))"
    rf"[- ](?P<denominator>{_DENOMINATOR})s?\b"
    rf"|(?P<integer>{_BELOW_THOUSAND}(?:{_SCALE}(?:(?:,| and)? {_BELOW_THOUSAND})?){{0,4}})"
    rf"(?:(?<!red|and|ion) and a (?P<half>half)\b"
    rf"| point(?P<decimals>(?: (?:{_DIGIT_WORD})\b)+))?)"
    r"(?!-| (?:and a |point |dozen|hal[fv]|third|quarter|\w+(?:[rfxn]th|ghth|ieth)s?\b(?<!month)"
    r"(?<!months)))",
    re.I,
)

_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2212\u2010\u2013\u2014", "-")
    | dict.fromkeys("\u00d7\u00b7\u22c5\u2217", r"\cdot ")
    | dict.fromkeys("\u20ac\u00a3\u00a5\u20b9\u200b", "")
    | {"\u00f7": "/", "\u2044": "/", "\u00b0": r"^\circ ", "\u3001": ",", "\u3002": "."}
    | {"\u03c0": r"\pi ", "\u03b8": r"\theta ", "\u03b1": r"\alpha ", "\u03b2": r"\beta "}
    | {"\u221a": "sqrt", "\u221e": r"\infty ", "\u00b1": r"\pm ", "\u222a": r"\cup "}
    | {"\u2264": r"\le ", "\u2265": r"\ge ", "\u2260": r"\ne ", "\u2248": r"\approx "}
    | {"\u00a2": " cents"}
    | {"\u2208": r"\in ", "\u2205": r"\{\}", "\u27e8": "(", "\u27e9": ")"}
)
_PRICE_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_ABBREVIATED_PRICE = re.compile(r"(\\?\$ ?[\d.,]*\d) ?(?:\\text\{([kKMB])\}|([kKMB]|bn|m$)\b)")
_FUNCTIONS = r"sqrt|pi|arc(?:sin|cos|tan)|(?:sin|cos|tan)h?|cot|sec(?=\()|csc|log|ln|exp"
_ORDINAL = rf"{TEXT_START}?(?:st|nd|rd|th)\b{TEXT_END}?"
_COMMAND_END = r"(?![A-Za-z])"
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_BRACE = re.compile(r"\\.|[{}]", re.S)
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|mbox|mathrm|emph)\s*\{")
_STYLE_COMMAND = re.compile(r"\\(?:math(?:bf|it|sf)|boldsymbol|bm|underline|boxed|fbox)\s*\{")
_ARGUMENT_COMMAND = re.compile(rf"\\(?:(frac|binom){_COMMAND_END}|sqrt(?:\s*\[[^\]]*\])?)")
_ARGUMENT = re.compile(r"\s*(?:([{(])|(\\[A-Za-z]+|\S))")

type Rule = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]


def _compile_rules(*rules: tuple[str, str | Callable[[re.Match[str]], str]]) -> list[Rule]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


def _expand_repeating_decimal(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    numerator = int(f"0{whole}{fixed}{period}") - int(f"0{whole}{fixed}")
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


_UNICODE_RULES = _compile_rules(  # NFKC alone would turn 2² into 22, and 1½ into 11/2
    (r"[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+", r"^{\g<0>}"),
    (r"[\u2080-\u2089]+", r"_{\g<0>}"),
    (r"[\u00bc-\u00be\u2150-\u215e]", r" \g<0>"),
    (r"\d", lambda match: str(int(match[0]))),
)
_MARKUP_RULES = _compile_rules(
    (rf"^\\?\$ ?([\d.,]*\d(?:{_SCALE})?)$", r"\1 \\text{dollars}"),
    (r"\\\\(?:\[\d+\w\w\])?", r"\\\\ "),  # so that a row's end never starts a command
    (r"(?<!\\)\\[()\[\]]|\\?\$|^\*+|\*+\.?$", ""),
    (rf"\\(?:(?:left|right)\.?|[bB]igg?[lr]?|displaystyle|textstyle|rm|bf){_COMMAND_END}", ""),
    (r"(?<=\d)(?:,\\!\s*|\{,\}\s*|\\[,; ]|[ ])(?=\d{3}(?![\d/]))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (rf"(?<!\\)\\[,;: ]|\\q?quad{_COMMAND_END}|~|\s", " "),
    (r"\\(?:begin|end)\{aligned\}|(?:\\\\ *)?& *(?==)|\\(?:pounds|euro)|\\forall \w$", ""),
    (r"\\!|\\(?:text)?color\{\w+\}|\b(?:np|math)\.(?=[a-z])", ""),
    (r"(?<=\d)\.(?=[/*e])", ""),
    (r"(?<=[\d}]) *\\Omega", r"\\text{ohm}"),
    (r"\\mu *(\\(?:text|mathrm)\{) *", r"\1micro"),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (rf"\\(le|ge|ne)q(?:slant)?{_COMMAND_END}", r"\\\1 "),
    (r"<=|>=", lambda match: r"\le " if match[0] == "<=" else r"\ge "),
    (rf"\\(?:emptyset|varnothing){_COMMAND_END}", r"\\{\\}"),
    (r"\\([lr])angle", lambda match: "(" if match[1] == "l" else ")"),
    (r"\\([lr])brace", lambda match: r"\{" if match[1] == "l" else r"\}"),
    (rf"\\[lr]?vert{_COMMAND_END}", "|"),
    (r"\\(?:times|ast)(?![A-Za-z])|(?<=\d) ?x ?(?=10\^)", r"\\cdot "),
    (r"\*\*", "^"),
    (r"\\%", "%"),
)
_NOTATION_RULES = _compile_rules(
    (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree", DEGREES),
    (rf"(?<=\d)(?:\^\{{{_ORDINAL}\}}|\^?{_ORDINAL})", ""),
    (
        rf"(\\(?:sin|cos|tan|cot|sec|csc)\s*\(?)\s*([\d.]+)\s*{DEGREES}",
        r"\1{\\frac{\2\\pi}{180}}",
    ),
    (rf"{TEXT_START}?(?:%|\bper ?cent\b){TEXT_END}?", "%"),
    (rf"(?:,\s*)?{TEXT_START}?,?\s*(?<![\w\\])(?:and|or)(?!\w)\s*{TEXT_END}?", ", "),
    (
        rf"(?<=\d)\s*({TEXT_START}?)({'|'.join(SCALE_EXPONENTS)})\b\s*",
        lambda match: rf"\cdot 10^{{{SCALE_EXPONENTS[match[2]]}}} {match[1]}",
    ),
    (rf"{TEXT_START}{TEXT_END}", ""),
    (rf"{TEXT_START}?(?<![A-Za-z\\])(?:inf(?:inity)?|oo){_COMMAND_END}{TEXT_END}?", r"\\infty "),
    (rf"(?<![A-Za-z\\{TEXT_START}])({_FUNCTIONS}){_COMMAND_END}", r"\\\1"),
    (r"\\sqrt\s*(\d{2,})", r"\\sqrt{\1}"),
    (r"\^\s*(-?\d+(?:\.\d+)?|\\[A-Za-z]+\b(?!\s*\{)|[A-Za-z])", r"^{\1}"),
    (r"(?<=\\log)_\s*(10|\w)", r"_{\1}"),
    (r"\^\s*\(([^()]*)\)", r"^{\1}"),
    (r"\{?([^{}]+)\\choose([^{}]+)\}?", r"\\binom{\1}{\2}"),
    # The domain of a parameter, as in "2k\pi, k \in \mathbb{Z}".
    (
        rf"(?<=\S)(?:,|\s*{TEXT_START}?(?:for (?:all|any|some)|where){TEXT_END}?)\s*"
        r"[a-z]\s*\\in\s*\\mathbb\s*\{?[RZN]\}?$",
        "",
    ),
    (r"\{([^{}]+)\\over(?![a-z])([^{}]+)\}", r"\\frac{\1}{\2}"),
    (r"(\d*)\.(\d*)\\(?:overline|bar|dot)\s*\{?(\d+)\}?", _expand_repeating_decimal),
    (r"(?<![\w.])(\d+\.?\d*)[eE]([-+]?\d+)(?![\w.])", r"\1\\cdot 10^{\2}"),
    (r"(?<![\d.])\.(?=\d)", "0."),
)
_MIXED_NUMBER_RULES = _compile_rules(
    (r"(?<![\w.^])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (
        r"(?<![\w.^])(\d+)\s*\\frac\{(\d+)\}\{(\d+)\}",
        lambda match: rf"\frac{{{int(match[1]) * int(match[3]) + int(match[2])}}}{{{match[3]}}}",
    ),
)


@lru_cache(maxsize=4096)
def normalize_latex(text: str) -> str:
    text = unicodedata.normalize("NFKC", _apply_rules(_UNICODE_RULES, text.strip()))
    text = expand_price_scales(text)
    text = _apply_rules(_MARKUP_RULES, text.translate(_SYMBOLS))
    text = _replace_commands(_STYLE_COMMAND, text, lambda content: content)
    text = _replace_commands(_TEXT_COMMAND, text, _mark_as_text)
    if number := NUMBER_IN_WORDS.fullmatch(
        remove_text_delimiters(text)
    ):  # its "and" is no separator
        return convert_words_to_digits(number)
    text = _add_argument_braces(_apply_rules(_NOTATION_RULES, text))
    return _apply_rules(_MIXED_NUMBER_RULES, text).strip(" .,;")


def expand_price_scales(text: str) -> str:
    """Return "$70 thousand" for "$70k". In the formula "$70k$", k is a variable."""
    if text.endswith("$"):
        return text
    return _ABBREVIATED_PRICE.sub(
        lambda match: f"{match[1]} {_PRICE_SCALES[(match[2] or match[3]).lower()]}", text
    )


def convert_words_to_digits(match: re.Match[str]) -> str:
    """Return the digits of a match of `NUMBER_IN_WORDS`."""
    words = {name: text.casefold() for name, text in match.groupdict("").items()}
    if words["denominator"]:
        return f"{_WORD_VALUES[words['numerator']]}/{_DENOMINATORS[words['denominator']]}"
    decimals = "".join(str(_WORD_VALUES[word]) for word in words["decimals"].split())
    fraction = ".5" if words["half"] else decimals and f".{decimals}"
    total = group = 0
    for word in re.findall(r"[a-z]+", words["integer"]):
        if word in SCALE_EXPONENTS:
            total, group = total + group * 10 ** SCALE_EXPONENTS[word], 0
        else:
            group = group * 100 if word == "hundred" else group + _WORD_VALUES.get(word, 0)
    return f"{total + group}{fraction}"


def remove_text_delimiters(text: str) -> str:
    return text.replace(TEXT_START, " ").replace(TEXT_END, " ").strip()


def remove_thousands_separators(text: str) -> str:
    return _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)


def compact_latex(text: str) -> str:
    """Remove from normalized `text` its marks, and the spaces that do not separate digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(" +", " ", remove_text_delimiters(text)))


def find_closing_brace(text: str, start: int) -> int | None:
    """Return the index of the brace that closes the group whose content begins at `start`."""
    depth = 1
    for match in _BRACE.finditer(text, start, start + 5 * MAX_ANSWER_LENGTH):
        depth += (match[0] == "{") - (match[0] == "}")
        if not depth:
            return match.start()
    return None


def _apply_rules(rules: list[Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _replace_commands(command: re.Pattern[str], text: str, convert: Callable[[str], str]) -> str:
    for match in reversed(list(command.finditer(text))):
        if (end := find_closing_brace(text, match.end())) is not None:
            text = text[: match.start()] + convert(text[match.end() : end]) + text[end + 1 :]
    return text


def _mark_as_text(content: str) -> str:
    content = remove_text_delimiters(content)
    if power := re.fullmatch(r"([A-Za-z /]+)(\^\{?\d\}?)", content):  # a unit, such as m^2
        return f"{TEXT_START}{power[1]}{TEXT_END}{power[2]}"
    is_formula = re.search(r"[\d,=]", content) or not any(map(str.isalpha, content))
    return f" {content} " if is_formula else f"{TEXT_START}{content}{TEXT_END}"


def _add_argument_braces(text: str) -> str:
    r"""Expand shorthand such as `\frac43`, `\sqrt2` and `\sqrt(2)`."""
    for match in reversed(list(_ARGUMENT_COMMAND.finditer(text))):
        index, arguments = match.end(), ""
        for _ in range(2 if match[1] else 1):
            if not (argument := _ARGUMENT.match(text, index)):
                break
            if argument[2]:
                arguments, index = f"{arguments}{{{argument[2]}}}", argument.end()
                continue
            # Parentheses nest as braces do.
            nested = text if argument[1] == "{" else text.translate(str.maketrans("()", "{}"))
            if (end := find_closing_brace(nested, argument.end())) is None:
                break
            arguments, index = f"{arguments}{{{text[argument.end() : end]}}}", end + 1
        text = text[: match.end()] + arguments + text[index:]
    return text
