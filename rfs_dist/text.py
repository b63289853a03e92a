"""Format text for a terminal: within 80 columns, and without control characters."""

import re
import textwrap
from bisect import bisect
from collections.abc import Collection, Sequence

from tabulate import SEPARATING_LINE, tabulate

TERMINAL_WIDTH = 80
NAME_WIDTH = 35  # MMLU's longest subject
TABLE_SEPARATOR: str = SEPARATING_LINE  # a table row that draws a horizontal line


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[str] | str], text_columns: int = 1
) -> str:
    """Align the first `text_columns` columns to the left, and the others to the right."""
    alignment = ["left"] * text_columns + ["right"] * (len(header) - text_columns)
    return tabulate(rows, header, disable_numparse=True, colalign=alignment)


def wrap_text(text: str, indent: str = "") -> str:
    return textwrap.fill(
        escape_control_characters(text),
        TERMINAL_WIDTH,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )


def truncate_for_display(text: str, width: int) -> str:
    """Return `text` on one line of at most `width` characters."""
    text = "".join(character if character.isprintable() else " " for character in text)
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[half + 3 - width :]}"


def shorten_names(names: Sequence[str], width: int) -> list[str]:
    """Fit `names` into `width`, first by removing the leading and trailing words they share."""
    if len(names) > 1 and max(map(len, names)) > width:
        prefix = re.sub(r"[^-_/ ]*$", "", find_common_prefix(names))
        tails = [name[len(prefix) :] for name in names]
        suffix = re.sub(r"[^-_/ ]*$", "", find_common_prefix([tail[::-1] for tail in tails]))
        names = [
            "..." * bool(prefix) + tail[: len(tail) - len(suffix)] + "..." * bool(suffix)
            for tail in tails
        ]
    return [truncate_for_display(name, width) for name in names]


def find_common_prefix(texts: Collection[str]) -> str:
    first, last = min(texts), max(texts)  # all the others sort between them
    lengths = range(1, len(first) + 1)
    return first[: bisect(lengths, False, key=lambda length: first[:length] != last[:length])]


def escape_control_characters(text: str) -> str:
    """Replace control characters with escape sequences, except for newlines and tabs."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def format_p_value(value: float) -> str:
    return f"{value:.2g}" if value > 1e-300 else "< 1e-300"


def format_correct_count(correct: float, total: int) -> str:
    """With --repeats, `correct` sums each question's fraction of correct samples."""
    return f"{round(correct, 2):.10g}/{total}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
