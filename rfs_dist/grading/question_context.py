"""Interpret an extracted answer in the context of its question and of the text around it."""

import re

from rfs_dist.grading import GradingItem
from rfs_dist.grading.latex import (
    MAX_ANSWER_LENGTH,
    SCALE_EXPONENTS,
    compact_latex,
    expand_price_scales,
    normalize_latex,
    remove_thousands_separators,
)
from rfs_dist.grading.structure import (
    PERCENT,
    UNIT_DIMENSIONS,
    Equation,
    Group,
    Node,
    Scalar,
    get_unit_name,
    parse_rational,
    parse_structure,
)

_SCALE = "|".join(SCALE_EXPONENTS)
_REQUESTED_SCALE = re.compile(rf"\b(?:in|how many) ({_SCALE})s?\b", re.I)
_REQUESTED_UNIT = re.compile(r"\b(?:in|(?:how many|number of)(?: more| fewer| total)?) (\w{3,})")
_REQUEST = r"(?:find|solvefor|whatis|compute|determine|evaluate|calculate|valueof)"
_LINEAR_EXPRESSION = re.compile(
    r"(?:[-+*\d.(){]|[a-z](?!\()|\\cdot|\\frac|/\d|\}(?!\{[^}]*[a-z]))+"
)
_ASKS_FOR_GAIN = re.compile(r"\b(?:profit|gain)\b")
_LOSS = r"\b(?:loss(?: of| is)?|lost|loses)"
_COUNTED_NOUN = re.compile(r"\bhow many (?:more )?([a-z]+?)(?:e?s)?\b", re.I)
# (pattern, replacement, a pattern that the question must contain) for values in several words.
_PHRASE_RULES = tuple(
    (re.compile(pattern), replacement, re.compile(condition))
    for pattern, replacement, condition in (
        (r"(?<![\d.])(\d+) and a half\b", r"\1.5", ""),
        (r"(?<![-\d.])(\d[\d.]*)( degrees?|\u00b0[CF]?) below zero", r"-\1\2", ""),
        (r"\b(\d+) out of (\d+)", r"\1/\2", "probability|fraction"),
        (r"\b(\d+) hours?,?(?: and)? (\d+) minutes?", r"\1 \2/60 hours", "(?:many|in) hours"),
        (r"\b(\d+) minutes?,?(?: and)? (\d+) seconds?", r"\1 \2/60 minutes", "(?:many|in) minutes"),
        (
            r"\b(\d+) (?:feet|foot),?(?: and)? (\d+) inch(?:es)?",
            r"\1 \2/12 feet",
            "(?:many|in) feet",
        ),
        (r"\b(\d+) dollars?,? and (\d+) cents?", r"\1 \2/100 dollars", ""),
    )
)
_NAME = re.compile(r"\b[A-Z][a-z]+(?: [A-Z][a-z]+)*\b")
_NEGATION = re.compile(r"\b(?:not|no|never|neither|nor|cannot)\b|n['\u2019]t\b")
_COMPARISON = re.compile(r"\b(?:most|least|more|less|worse|worst|[a-z]{2,}(?:er|est))\b")
_ASKS_FOR_NAME = re.compile(r"\b(?:who|whom|whose|which)\b", re.I)


def remove_requested_scale(answer: str, question: str, target: str) -> str:
    """Return "5" for "5 million" if `question` asks in millions and `target` is in them."""
    expanded = expand_price_scales(answer)
    if not (re.search(_SCALE, expanded) and (request := _REQUESTED_SCALE.search(question))):
        return answer
    scale = request[1].lower()
    if scale in target or re.search(rf"[\d,]{{{SCALE_EXPONENTS[scale] + 1}}}", target):
        return answer
    return re.sub(rf"\b{scale}s?\b(?: of\b)?", "", expanded)


def negate_loss(answer: str, item: GradingItem) -> str:
    """Return "-$5" for the "$5" of "a loss of $5", if the question asks for a profit."""
    if not _ASKS_FOR_GAIN.search(item.question) or re.search(r"\blos[est]", item.question):
        return answer
    value = re.fullmatch(r"(?:\\?\$)?([\d.,]+)(?: ?\\text\{[a-z ]+\})?", answer)
    if not (value and _ASKS_FOR_GAIN.search(_get_last_sentence(item.question))):
        return answer
    before, _, after = item.text_after_reasoning.rpartition(value[1])
    is_loss = re.search(rf"{_LOSS}(?:[ :*$\\(]|boxed\{{)*$", before[-40:]) or re.match(
        r"[ *$}\\)]*(?:dollars? )?loss\b", after
    )
    return f"-{answer}" if is_loss else answer


def rewrite_value_phrases(text: str, question: str) -> str:
    """Write phrases such as "2 and a half" and "7 degrees below zero" as one number."""
    for pattern, replacement, condition in _PHRASE_RULES:
        if condition.search(question):
            text = pattern.sub(replacement, text)
    return text


def is_about_requested_entity(before: str, after: str, question: str) -> bool:
    """Return whether a value between `before` and `after` counts or describes what is asked for.

    For "How many cows?", that is the 12 of "12 cows". For "How old is Ben?", it follows "Ben".
    """
    request = _get_last_sentence(question)
    if noun := _COUNTED_NOUN.search(request):
        is_labeled = re.search(rf"\b{noun[1]}(?:e?s)?[*]*[:=][* ]*$", before[-60:], re.I)
        if is_labeled or re.match(rf"[* ]+{noun[1]}(?:e?s)?\b", after, re.I):
            return True
    names = _find_names(question)
    requested_names = names.intersection(_NAME.findall(request[1:]))
    mentions = [name for name in _NAME.findall(before[-200:]) if name in names]
    return len(requested_names) == 1 and bool(mentions) and mentions[-1] in requested_names


def find_requested_units(question: str) -> set[str]:
    """Return the canonical names of the units that the last sentence of `question` asks for."""
    words = _REQUESTED_UNIT.findall(_get_last_sentence(question).lower())
    return {name for word in words if (name := get_unit_name(word)) in UNIT_DIMENSIONS}


def answers_another_question(answer: str, target: str, item: GradingItem) -> bool:
    """Return whether `answer`, whose value equals `target`, is not what the question asks for.

    Examples are "0.75 cents" where dollars are requested, and "x^2 = 16" where x is.
    """
    if answer == target or len(answer) > MAX_ANSWER_LENGTH or not re.search("[a-z\xa2%]", answer):
        return False
    node = parse_structure(remove_thousands_separators(normalize_latex(answer)))
    if isinstance(node, Scalar):
        return _has_other_unit(node, target, item.question)
    if "=" in target:
        return False
    # A chain such as "2x = 2 * 12 = 24", or "the largest is n + 2 = 25", evaluates its left side.
    is_evaluated = (isinstance(node, Equation) and answer.count("=") > 1) or (
        f" is {answer}" in item.text_after_reasoning
        and f"equation is {answer}" not in item.text_after_reasoning
    )
    return _is_unsolved(node, item.question, is_evaluated)


def find_named_person(sentence: str, question: str) -> str | None:
    """Return "Ann" for "Ann runs fastest", if that answers `question` with one of its names."""
    sentence = re.sub(r"\\text\{|[{}*]", "", sentence).strip()
    sentence = re.sub(r"^(?:Therefore|Thus|Hence|So),? ", "", sentence)
    subject = _NAME.match(sentence)
    if not (subject and _ASKS_FOR_NAME.search(question)) or _NEGATION.search(sentence):
        return None
    predicate = sentence[subject.end() :]
    # "Ann runs slowest" does not answer who is fastest.
    if not set(_COMPARISON.findall(predicate)) <= set(_COMPARISON.findall(question)):
        return None
    names = _find_names(question)
    mentions = [name for name in _NAME.findall(sentence) if name in names]
    has_verb = re.match(r" (?!(?:and|or)\b)[a-z]+ ", predicate)
    return subject[0] if has_verb and mentions == [subject[0]] else None


def _find_names(question: str) -> set[str]:
    """Return the capitalized words that are never in lower case, unlike a sentence's first word."""
    return {name for name in _NAME.findall(question) if name.lower() not in question}


def _get_last_sentence(question: str) -> str:
    """Return the last sentence that has a question mark, and else the last sentence."""
    head = question.rpartition("?")[0] or question.rstrip()
    return re.split(r"[.?!]\s+", head)[-1]


def _has_other_unit(answer: Scalar, target: str, question: str) -> bool:
    if answer.unit == PERCENT:  # "0.375%" is not the probability 3/8
        value = parse_rational(normalize_latex(target))
        is_proportion = value is not None and 0 < value < 1 and value == parse_rational(answer.text)
        return is_proportion and bool(question) and not re.search("%|percent", question)
    unit = get_unit_name(answer.unit)
    if unit not in UNIT_DIMENSIONS or re.search("[a-z]{2}", target.replace("frac", "")):
        return False
    dimension = UNIT_DIMENSIONS[unit]
    requested = {u for u in find_requested_units(question) if UNIT_DIMENSIONS[u] == dimension}
    return bool(requested) and unit not in requested


def _is_unsolved(node: Node, question: str, is_evaluated: bool) -> bool:
    """Return whether `node` constrains one unknown, as 2x+1=5 does. a+b=5 states a value."""
    if isinstance(node, Group):
        return any(_is_unsolved(item, question, is_evaluated) for item in node.items)
    if not isinstance(node, Equation) or node.is_assignment or not isinstance(node.right, Scalar):
        return False
    left, unknowns = compact_latex(node.left), _find_variables(node.left)
    if len(unknowns) != 1 or _find_variables(node.right.text):
        return False
    if _is_requested(left, question):
        return False
    if _is_requested(unknowns.pop(), question) or node.right == Scalar("0"):
        return True
    # A power or a reciprocal, as in "x^2+1/x^2 = 7", is more often what a problem asks for.
    return not is_evaluated and _LINEAR_EXPRESSION.fullmatch(left) is not None


def _find_variables(expression: str) -> set[str]:
    return set(re.findall(r"[A-Za-z](?:_\{?\w+)?", re.sub(r"\\[A-Za-z]+", "", expression)))


def _is_requested(expression: str, question: str) -> bool:
    """Return whether `question` has a phrase such as "find `expression`"."""

    def simplify(text: str) -> str:
        return re.sub(r"\\[()\[\]]|\\(?:left|right)|[\s${}]", "", text).replace("dfrac", "frac")

    end = r"(?:[.,?:]|$|if|when|given|such|for|in)"
    pattern = f"(?i:{_REQUEST}){re.escape(simplify(expression))}{end}"
    return re.search(pattern, simplify(question)) is not None
