"""A run's samples as columns, from which its metrics are computed.

A table is read from samples, or built from log-probabilities without an object for each sample.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import isnan, log
from statistics import fmean
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from rfs_dist.data import LETTERS, Example
from rfs_dist.grading.registry import LOGPROB_GRADERS, LogprobBatch
from rfs_dist.metrics.samples import get_example_fields, list_common_graders, pool_marked_rows
from rfs_dist.prompts.templates import EvalProtocol
from rfs_dist.records import LogprobOutput, Sample
from rfs_dist.requests import Indices

type Floats = NDArray[np.float64]


class ChoiceColumns(NamedTuple):
    """The scored choices. A matrix has a column for each letter, and is padded with -inf."""

    targets: Indices
    predictions: Indices
    predictions_by_grader: dict[str, Indices]  # empty if a vote makes the predictions
    scores: Floats
    logprobs: Floats
    token_counts: Floats


class QuestionGroup(NamedTuple):
    """Some rows of a table, with what their accuracy needs besides the credits."""

    rows: Indices
    rows_by_subset: list[Indices]
    cluster_ids: list[str | int] | None
    chance: float


@dataclass(frozen=True)
class QuestionColumns:
    """The columns that do not depend on the model, so that repeated calls can share them."""

    subsets: list[str]
    categories: list[str | None]
    configs: list[str | None]
    originals: list[str | None]
    choices: Sequence[Sequence[str]]

    @cached_property
    def overall_group(self) -> QuestionGroup:
        return self._build_group(range(len(self.subsets)))

    @cached_property
    def groups(self) -> dict[str, dict[str, QuestionGroup]]:
        """The groups of each name, under their key in results.json."""
        columns: dict[str, Sequence[str | None]] = {
            "by_subset": self.subsets,
            "by_category": self.categories,
            "by_config": self.configs,
        }
        return {
            key: {
                name: self._build_group(rows)
                for name, rows in _group_rows(range(len(names)), names).items()
            }
            for key, names in columns.items()
        }

    @cached_property
    def choice_counts(self) -> Indices:
        return np.fromiter(map(len, self.choices), np.int64)

    @cached_property
    def character_counts(self) -> Floats:
        return _pad_rows([list(map(len, choices)) for choices in self.choices])

    def _build_group(self, rows: Sequence[int]) -> QuestionGroup:
        indices = np.array(rows)
        return QuestionGroup(
            indices,
            list(map(np.array, _group_rows(rows, self.subsets).values())),
            number_clusters([self.originals[row] for row in rows]),
            fmean([count and 1 / count for count in self.choice_counts[indices].tolist()]),
        )


@dataclass(frozen=True)
class ChoiceQuestions:
    """Examples whose choices are scored under `protocol`."""

    examples: Sequence[Example]
    categories: list[str | None]
    protocol: EvalProtocol
    chat: bool

    @cached_property
    def columns(self) -> QuestionColumns:
        return QuestionColumns(
            [example.subset.name for example in self.examples],
            self.categories,
            [example.subset.config or None for example in self.examples],
            [example.cluster_id for example in self.examples],
            [example.choices for example in self.examples],
        )

    @cached_property
    def targets(self) -> Indices:
        return np.array([example.answer for example in self.examples])

    @cached_property
    def target_byte_counts(self) -> Indices:
        format_continuation = self.protocol.prompt_template.format_continuation
        texts = (
            format_continuation(item.target, item.choices[int(item.answer)], self.chat)
            for item in self.examples
        )
        return np.array([len(text.encode()) for text in texts])


class SampleTable(NamedTuple):
    """Each column has a value for each question."""

    questions: QuestionColumns
    truncated_count: int
    credits: Floats
    credits_by_grader: dict[str, Floats]
    normalized_credits: Floats | None
    bits_per_byte: Sequence[float | None]
    scored: ChoiceColumns | None  # None for generated answers


def read_sample_table(samples: Sequence[Sample]) -> SampleTable:
    samples = pool_marked_rows(samples)
    readings, scored, normalized_credits = list_common_graders(samples), None, None
    if samples[0].prediction_norm is not None:
        normalized_credits = np.array(
            [item.prediction_norm == item.gold for item in samples], float
        )
    if samples[0].scores:
        scored = ChoiceColumns(
            _index_letters(sample.gold for sample in samples),
            _index_letters(sample.prediction for sample in samples),
            {
                name: _index_letters(sample.predictions[name] for sample in samples)
                for name in readings
                if not samples[0].credits
            },
            _pad_rows([sample.scores for sample in samples]),
            _pad_rows([sample.logprobs for sample in samples]),
            _pad_rows([sample.num_tokens for sample in samples]),
        )
    questions = QuestionColumns(
        [sample.subset for sample in samples],
        [sample.category for sample in samples],
        [sample.config for sample in samples],
        [sample.original for sample in samples],
        [sample.choices for sample in samples],
    )
    return SampleTable(
        questions,
        sum(sample.truncated for sample in samples),
        np.array([sample.credit() for sample in samples], float),
        {name: np.array([sample.credit(name) for sample in samples], float) for name in readings},
        normalized_credits,
        [sample.gold_bits_per_byte for sample in samples],
        scored,
    )


@dataclass(frozen=True)
class ScoredExamples:
    """Scores `outputs` by each of the protocol's graders. The first gives the prediction."""

    questions: ChoiceQuestions
    outputs: Sequence[LogprobOutput]

    def build_table(self) -> SampleTable:
        targets, batch = self.questions.targets, self._batch
        scores = {
            name: self._select_first_order(values)
            for name, values in self._scores.items()
            if not np.isnan(values).any()
        }
        predictions = {name: matrix.argmax(1) for name, matrix in scores.items()}
        credits = {name: (item == targets).astype(float) for name, item in predictions.items()}
        primary_name = next(iter(self._scores))
        return SampleTable(
            self.questions.columns,
            sum([output.truncated for output in self.outputs]),
            credits[primary_name],
            credits,
            credits.get("per_character"),
            self._bits_per_byte,
            ChoiceColumns(
                targets,
                predictions[primary_name],
                predictions,
                scores[primary_name],
                self._select_first_order(batch.logprobs),
                self._select_first_order(batch.token_counts),
            ),
        )

    def build_samples(self) -> list[Sample]:
        all_scores = {name: values.tolist() for name, values in self._scores.items()}
        primary_name, offsets, samples = next(iter(all_scores)), self._offsets.tolist(), []
        examples, categories = self.questions.examples, self.questions.categories
        for index, (example, output) in enumerate(zip(examples, self.outputs, strict=True)):
            start, end, choice_count = offsets[index], offsets[index + 1], len(example.choices)
            scores = {
                name: values[start : start + choice_count]
                for name, values in all_scores.items()
                if not isnan(values[start])
            }
            predictions = {name: LETTERS[_argmax(values)] for name, values in scores.items()}
            rotation_fields = {}
            if end - start > choice_count:
                rotation_fields = _undo_rotations(all_scores[primary_name][start:end], choice_count)
            sample = Sample(
                **get_example_fields(example, categories[index]),
                prediction=predictions[primary_name],
                scores=scores[primary_name],
                logprobs=output.logprobs[:choice_count],
                num_tokens=output.num_tokens[:choice_count],
                truncated=output.truncated,
                predictions=predictions,
                scores_by_reading=scores,
                gold_bits_per_byte=self._bits_per_byte[index],
                prediction_norm=predictions.get("per_character"),
                **rotation_fields,
            )
            samples.append(sample)
        return samples

    @cached_property
    def _batch(self) -> LogprobBatch:
        return LogprobBatch(self.outputs, self.questions.columns.choices)

    @cached_property
    def _scores(self) -> dict[str, Floats]:
        return {
            name: LOGPROB_GRADERS[name].score(self._batch)
            for name in self.questions.protocol.graders
        }

    @cached_property
    def _offsets(self) -> Indices:
        """The index of each example's first request, and then the number of requests."""
        return np.cumsum([0, *[len(output.logprobs) for output in self.outputs]])

    @cached_property
    def _bits_per_byte(self) -> list[float]:
        logprobs = self._batch.logprobs[self._offsets[:-1] + self.questions.targets]
        return cast(list[float], (-logprobs / log(2) / self.questions.target_byte_counts).tolist())

    def _select_first_order(self, values: Floats) -> Floats:
        """Return the matrix of each example's `values` with its choices in their original order."""
        return _gather_rows(values, self._offsets[:-1], self.questions.columns.choice_counts)


def number_clusters(originals: Sequence[str | None]) -> list[str | int] | None:
    """Return an id for each row's question, or None if no two rows share one."""
    cluster_ids = [original or index for index, original in enumerate(originals)]
    return cluster_ids if len(set(cluster_ids)) < len(cluster_ids) else None


def _group_rows(rows: Iterable[int], names: Sequence[str | None]) -> dict[str, list[int]]:
    rows_by_name = defaultdict(list)
    for row in rows:
        if (name := names[row]) is not None:
            rows_by_name[name].append(row)
    return rows_by_name


def _pad_rows(rows: Sequence[Sequence[float]]) -> Floats:
    lengths = np.fromiter(map(len, rows), np.int64)
    values = np.fromiter(chain.from_iterable(rows), np.float64)
    return _gather_rows(values, lengths.cumsum() - lengths, lengths)


def _gather_rows(values: Floats, starts: Indices, lengths: Indices) -> Floats:
    columns = np.arange(lengths.max())
    gathered = values.take(starts[:, None] + columns, mode="clip")
    return np.where(columns < lengths[:, None], gathered, -np.inf)


def _index_letters(letters: Iterable[str]) -> Indices:
    return np.fromiter(map(LETTERS.index, letters), np.int64)


def _undo_rotations(scores: list[float], choice_count: int) -> dict[str, Any]:
    """Return each rotation's prediction and scores, mapped to the original order of the choices."""
    predictions, unrotated_scores = [], []
    for shift, start in enumerate(range(0, len(scores), choice_count)):
        rotated = scores[start : start + choice_count]
        # A tie goes to the choice that was displayed first, so the argmax precedes the mapping.
        predictions.append(LETTERS[(_argmax(rotated) + shift) % choice_count])
        unrotated_scores.append(rotated[-shift:] + rotated[:-shift])
    return {"rotated_predictions": predictions, "rotated_scores": unrotated_scores}


def _argmax(scores: list[float]) -> int:
    return scores.index(max(scores))
