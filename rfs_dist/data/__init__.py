"""The `Example` record. This package reads datasets of them, from the hub or from local files.

The modules run in this order: `sources` and `discovery` find a split's files, `formats` reads
their rows, `columns`, `entries` and `answers` parse each row, `splits` assembles the examples,
and `dataset` selects those of a run.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import NamedTuple

LETTERS = ascii_uppercase


@dataclass(frozen=True, slots=True)
class Subset:
    """A group of examples that share their shots and have one row in the results."""

    subject: str
    config: str = ""  # such as a language, where the subject alone would pool several configs

    def qualify_name(self, name: str) -> str:
        """Return `name`, prefixed with this subset's config if it has one."""
        return f"{self.config}/{name}" if self.config else name

    @property
    def name(self) -> str:
        return self.qualify_name(self.subject)


class Conversation(NamedTuple):
    """The messages before the last one, for a row whose prompt is a list of messages."""

    system: str
    turns: tuple[tuple[str, str], ...]  # (user, assistant)


class ImportedCompletion(NamedTuple):
    text: str
    is_truncated: bool | None  # None if the file has no finish reason


@dataclass(frozen=True, slots=True)
class Example:
    subset: Subset
    index: int  # from 0 within the subset; `question` can repeat, so it is no identifier
    question: str
    choices: tuple[str, ...]
    answer: int | str  # the index of the correct choice, or the free answer
    cluster_id: str | None = None  # an id shared by its translations and by rows that repeat it
    solution: str = ""  # the worked solution, which is shown when the example is a shot
    conversation: Conversation | None = None
    completions: tuple[ImportedCompletion, ...] = ()
    row_index: int = 0  # among the examples of all subsets
    duplicate_index: int = 0  # the number of earlier rows that repeat it

    @property
    def target(self) -> str:
        """The correct letter, or the free answer."""
        return self.answer if isinstance(self.answer, str) else LETTERS[self.answer]

    @property
    def dedup_key(self) -> tuple[str, ...]:
        """A key that is equal for copies that differ in case, spacing or choice order."""
        text, *choices = ("".join(item.lower().split()) for item in (self.question, *self.choices))
        return text, *sorted(choices)

    def __str__(self) -> str:
        excerpt = " ".join(self.question.split())
        excerpt = excerpt if len(excerpt) <= 50 else excerpt[:47] + "..."
        return f"{self.subset.name} question {self.index} ({excerpt!r})"


def find_first_occurrences(keys: Sequence[Hashable]) -> list[int | None]:
    """Return the index of each key's first occurrence, or None for a key that occurs once."""
    counts, first_indices = Counter(keys), dict[Hashable, int]()
    return [
        first_indices.setdefault(key, index) if counts[key] > 1 else None
        for index, key in enumerate(keys)
    ]


def link_repeated_rows(examples: list[Example], across_configs: bool = False) -> list[Example]:
    """Mark repeated `examples` as samples of one question.

    Copies share one `cluster_id`, so that statistics count them once. Each gets a different
    `duplicate_index`, which varies its sampling seed.
    """
    keys = [
        (
            across_configs or example.subset.config,
            example.question,
            example.choices,
            example.answer,
            example.conversation,
        )
        if example.question
        else index
        for index, example in enumerate(examples)
    ]
    linked, occurrences = list(examples), Counter[int]()
    for index, first_index in enumerate(find_first_occurrences(keys)):
        if first_index is not None:
            first = examples[first_index]
            cluster_id = first.cluster_id or f"{first.subset.name}/{first.index}"
            linked[index] = replace(
                examples[index], cluster_id=cluster_id, duplicate_index=occurrences[first_index]
            )
            occurrences[first_index] += 1
    return linked
