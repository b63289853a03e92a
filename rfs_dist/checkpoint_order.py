"""Sort checkpoint and run paths by training step, and give them distinct labels."""

import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from rfs_dist.errors import EvaluationError

_KEYWORD = "(?:steps?|checkpoint|ckpt|iter|epoch)"
_STEP = re.compile(rf"[-_]?{_KEYWORD}[-_=]?(\d+)(k(?![a-z]))?", re.IGNORECASE)
_FINAL = re.compile(rf"[-_]?(?:{_KEYWORD}[-_])?(?<![a-z])(?:last|latest|final)$", re.IGNORECASE)
# The last number of a name, unless it is a model size, a version or a seed.
_NUMBER = re.compile(r"(?<!seed)[-_]?(?<!seed[-_])(?<![\d.v])(\d+)(?:\.0)?(?=(?:[-_/]\D*)?$)")
_FINAL_STEP = (math.inf,)


class _ParsedName(NamedTuple):
    series: str  # the name without its step
    step: tuple[float, ...]  # empty if the name has no step
    bare_number: str = ""  # digits without a keyword, which may not be a step


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a key that sorts step2 before step10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def sort_by_step[T](items: Iterable[T], get_name: Callable[[T], str] = str) -> list[T]:
    """Return the distinct `items`, reordering only those whose names differ in just the step.

    A shell sorts step1000 before step50. The book's final NAME.pth follows its NAME-stepNNNNN.pth.
    """
    parsed_names = {item: _parse_name(get_name(item)) for item in items}
    items_by_series: dict[object, list[T]] = {}
    for item, parsed in parsed_names.items():
        items_by_series.setdefault(parsed.series if parsed.step else (item,), []).append(item)
    replacements: dict[T, T] = {}
    for series in items_by_series.values():
        bare_numbers = [digits for item in series if (digits := parsed_names[item].bare_number)]
        if _is_in_glob_order(bare_numbers):  # any other order is the user's choice
            sorted_series = sorted(series, key=lambda item: parsed_names[item].step)
            replacements |= zip(series, sorted_series, strict=True)
    return [replacements.get(item, item) for item in parsed_names]


def has_step(name: str) -> bool:
    return _parse_name(name).step not in ((), _FINAL_STEP)


def build_distinct_labels(names: Sequence[str]) -> list[str]:
    """Return each path's base name, with as many parent directories as make the labels unique."""
    paths = [Path(os.path.abspath(name)) for name in names]
    stems = [path.with_suffix("") if path.is_file() else path for path in paths]
    for candidates in (stems, paths):
        for depth in range(1, max(len(path.parts) for path in candidates)):
            labels = ["-".join(path.parts[1:][-depth:]) for path in candidates]
            if len(set(labels)) == len(labels):
                return labels
    raise EvaluationError(f"The same path is given twice among {', '.join(names)}.")


def _parse_name(name: str) -> _ParsedName:
    stem, has_extension = re.subn(r"\.(pth|pt|ckpt)$", "", name.rstrip("/"))
    if matches := list(_STEP.finditer(stem)):
        start = matches[0].start()
        # Numbers after a step, such as a loss or a token count, vary within a series.
        suffix = re.sub(r"[\d.]+", "", _STEP.sub("", stem[start:]))
        step = tuple(int(match[1]) * (1000 if match[2] else 1) for match in matches)
        return _ParsedName(stem[:start] + suffix, step)
    if match := _FINAL.search(stem):
        return _ParsedName(stem[: match.start()], _FINAL_STEP)
    if has_extension and not stem[-1:].isdigit():
        return _ParsedName(stem, _FINAL_STEP)
    if match := _NUMBER.search(stem):
        return _ParsedName(stem[: match.start()] + stem[match.end() :], (int(match[1]),), match[1])
    return _ParsedName(stem, _FINAL_STEP if has_extension else ())


def _is_in_glob_order(numbers: list[str]) -> bool:
    # Depending on the locale, a shell sorts 10 before or after 100.
    return any(numbers == sorted(numbers, key=f"{{}}{suffix}".format) for suffix in ("", "z"))
