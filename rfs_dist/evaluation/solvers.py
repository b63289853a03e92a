"""Solvers turn prompts into a backend's requests, and its results into journal outputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from rfs_dist.backends import BackendInfo
from rfs_dist.evaluation.batching import Batch, get_batch_budget
from rfs_dist.evaluation.dispatcher import Dispatcher, Outputs, TokenIdsBySample
from rfs_dist.prompts.builder import Prompt
from rfs_dist.prompts.encoder import EncodedChoices, PromptEncoder
from rfs_dist.prompts.generation import EncodedPrompt, GenerationEncoder
from rfs_dist.records import ExampleOutput, GenerationRecord, LogprobOutput
from rfs_dist.requests import Logprobs, PackedRequests, SamplingParams
from rfs_dist.storage.run_directory import RunStore
from rfs_dist.tasks.resolution import ResolvedTask

type EncodedBatch = tuple[EncodedChoices, PackedRequests]
type TokenCache = dict[tuple[int, ...], EncodedBatch]  # by a batch's example indices


class Solver(ABC):
    generation_encoder: GenerationEncoder | None = None

    def __init__(self, task: ResolvedTask, prompts: Sequence[Prompt], info: BackendInfo) -> None:
        self._config, self._prompts = task.config, prompts
        self.encoder = PromptEncoder(
            info.tokenizer, info.context_length, task.protocol, task.config
        )

    def validate_prompts(self) -> None:
        """Raise before the run starts if a prompt cannot be solved."""
        self.encoder.validate_choice_lengths(self._prompts)

    @abstractmethod
    def solve(
        self, dispatcher: Dispatcher, batches: Sequence[Batch], store: RunStore
    ) -> Outputs[ExampleOutput]:
        """Journal and return the outputs of the examples in `batches`. This is a collective."""


class LogprobSolver(Solver):
    """Computes the log-probability of each choice."""

    token_cache: TokenCache | None = None

    def solve(
        self, dispatcher: Dispatcher, batches: Sequence[Batch], store: RunStore
    ) -> Outputs[ExampleOutput]:
        codec = ChoiceCodec(self._prompts, self.encoder, self.token_cache)
        return dispatcher.run_scoring(batches, codec, partial(_save_outputs, store))


class GenerationSolver(Solver):
    """Generates a completion for each sample, to be graded afterwards."""

    generation_encoder: GenerationEncoder

    def __init__(self, task: ResolvedTask, prompts: Sequence[Prompt], info: BackendInfo) -> None:
        super().__init__(task, prompts, info)
        self.generation_encoder = GenerationEncoder(task.protocol, task.config, self.encoder, info)

    def validate_prompts(self) -> None:
        """Accept every prompt: no choice is scored, and long prompts are truncated."""

    def solve(
        self, dispatcher: Dispatcher, batches: Sequence[Batch], store: RunStore
    ) -> Outputs[ExampleOutput]:
        if not (indices := [index for batch in batches for index in batch.example_indices]):
            return {}
        config, build_request = self._config, self.generation_encoder.build_request
        encoded = dispatcher.distributed.run_on_all_ranks(lambda: self._encode_samples(indices))
        resumed = store.load_partial_outputs(set(indices))
        requests = {
            index: [
                build_request(prompt, sample_index, resumed.get((index, sample_index)))
                for sample_index, prompt in enumerate(prompts)
            ]
            for index, prompts in encoded.items()
        }
        sampling_params = SamplingParams(config.temperature, config.top_p, config.top_k)
        codec = self._build_codec(dispatcher, encoded)
        return dispatcher.run_generation(
            requests,
            sampling_params,
            codec,
            partial(_save_outputs, store),
            store.append_partial_outputs,
        )

    def _build_codec(
        self, dispatcher: Dispatcher, encoded: dict[int, list[EncodedPrompt]]
    ) -> CompletionCodec:
        return CompletionCodec(self.generation_encoder, encoded)

    def _encode_samples(self, indices: list[int]) -> dict[int, list[EncodedPrompt]]:
        """Return each sample's prompt. Samples differ only if each has its own choice order."""
        prompts = [self._prompts[index] for index in indices]
        variant_count = len(prompts[0].variants)
        encoded = self.generation_encoder.encode_prompts(
            [
                prompt._replace(variants=(variant,))
                for prompt in prompts
                for variant in prompt.variants
            ]
        )
        return {
            index: encoded[start : start + variant_count] * (self._config.repeats // variant_count)
            for index, start in zip(indices, range(0, len(encoded), variant_count), strict=True)
        }


class ReasoningSolver(GenerationSolver):
    """Generates reasoning, and scores the choices after each --think budget of it."""

    def validate_prompts(self) -> None:
        self.encoder.validate_choice_lengths(self._prompts)

    def _build_codec(
        self, dispatcher: Dispatcher, encoded: dict[int, list[EncodedPrompt]]
    ) -> CompletionCodec:
        return ReasoningBudgetCodec(
            self.generation_encoder, encoded, self.encoder, dispatcher, self._config.think
        )


def _save_outputs(store: RunStore, outputs: Outputs[Any]) -> None:
    store.append_outputs(list(outputs.values()))


def build_solver(task: ResolvedTask, prompts: Sequence[Prompt], info: BackendInfo) -> Solver:
    if task.protocol.generation_template:
        return GenerationSolver(task, prompts, info)
    return (ReasoningSolver if task.needs_generation else LogprobSolver)(task, prompts, info)


@dataclass(frozen=True)
class ChoiceCodec:
    """The `LogprobCodec` for prompts with choices."""

    prompts: Sequence[Prompt]
    encoder: PromptEncoder
    token_cache: TokenCache | None = None

    def encode_batch(self, indices: tuple[int, ...]) -> EncodedBatch:
        cache = {} if self.token_cache is None else self.token_cache
        if indices not in cache:
            encoded = self.encoder.encode([self.prompts[index] for index in indices])
            encoded.requests.is_reused = self.token_cache is not None
            cache[indices] = encoded, encoded.requests
        return cache[indices]

    def decode_batch(
        self, indices: tuple[int, ...], state: EncodedChoices, logprobs: Logprobs
    ) -> list[LogprobOutput]:
        token_counts = state.requests.scored_token_counts
        offsets, values = [0, *accumulate(token_counts)], logprobs.tolist()
        token_logprobs = [values[start:end] for start, end in pairwise(offsets)]
        # A device's scatter-add has no fixed order, so sums are computed on the host.
        sums = np.add.reduceat(logprobs, offsets[:-1]).tolist()
        request_spans, letter_counts = pairwise(state.request_offsets), state.letter_token_counts
        return [
            LogprobOutput(
                index,
                sums[start:end],
                token_counts[start:end],
                truncated,
                token_logprobs[start:end],
                letter_counts and letter_counts[start:end],
            )
            for index, truncated, (start, end) in zip(
                indices, state.truncated, request_spans, strict=True
            )
        ]

    def describe_example(self, index: int) -> str:
        return str(self.prompts[index].example)


@dataclass(frozen=True)
class CompletionCodec:
    """The `GenerationCodec` for generated answers."""

    generation_encoder: GenerationEncoder
    encoded_prompts: dict[int, list[EncodedPrompt]]  # by example index, one for each sample

    def decode_samples(
        self, finished: Iterator[tuple[int, TokenIdsBySample]]
    ) -> Iterator[Outputs[ExampleOutput]]:
        for index, samples in finished:
            yield {index: self._build_record(index, samples)}

    def describe_example(self, index: int) -> str:
        return str(self.encoded_prompts[index][0].prompt.example)

    def _build_record(self, index: int, samples: TokenIdsBySample) -> GenerationRecord:
        prompts, completions = self.encoded_prompts[index], []
        for sample_index, (encoded, tokens) in enumerate(zip(prompts, samples, strict=True)):
            completion = self.generation_encoder.decode_completion(encoded, tokens)
            if choice_orders := encoded.prompt.choice_orders:
                completion = replace(completion, choice_order=list(choice_orders[sample_index]))
            completions.append(completion)
        return GenerationRecord(index, completions, any(encoded.truncated for encoded in prompts))


@dataclass(frozen=True)
class ReasoningBudgetCodec(CompletionCodec):
    """The `GenerationCodec` for --think, which scores the choices once enough traces finish."""

    encoder: PromptEncoder
    dispatcher: Dispatcher
    budgets: tuple[int, ...]

    def decode_samples(
        self, finished: Iterator[tuple[int, TokenIdsBySample]]
    ) -> Iterator[Outputs[ExampleOutput]]:
        min_tokens = get_batch_budget(self.dispatcher.distributed.device.type).min_tokens
        pending, token_count = {}, 0
        for index, samples in finished:
            pending[index] = samples
            token_count += len(self.encoded_prompts[index][0].token_ids) + sum(map(len, samples))
            if token_count >= min_tokens:
                yield self._score_budgets(pending)
                pending, token_count = {}, 0
        if pending:
            yield self._score_budgets(pending)

    def _score_budgets(
        self, reasoning_by_example: dict[int, TokenIdsBySample]
    ) -> Outputs[ExampleOutput]:
        """Score one prefix tree, in which each budget's choices branch off the trace."""
        prompts = [
            self._append_reasoning(self.encoded_prompts[index][0], tokens, budget)
            for index, samples in reasoning_by_example.items()
            for tokens in samples
            for budget in self.budgets
        ]
        [(_, outputs)] = self.dispatcher.score_local_batches(
            [Batch(tuple(range(len(prompts))), 0)], ChoiceCodec(prompts, self.encoder)
        )
        remaining_outputs = iter(outputs)
        records: Outputs[ExampleOutput] = {}
        for index, samples in reasoning_by_example.items():
            record = self._build_record(index, samples)
            completions = [
                replace(
                    completion,
                    by_budget=[
                        replace(next(remaining_outputs), position=index) for _ in self.budgets
                    ],
                )
                for completion in record.replies
            ]
            records[index] = replace(record, replies=completions)
        return records

    def _append_reasoning(self, encoded: EncodedPrompt, tokens: list[int], budget: int) -> Prompt:
        if not budget:
            return encoded.prompt
        completion = self.generation_encoder.decode_completion(encoded, tokens[:budget])
        return encoded.prompt._replace(reasoning=completion.text)
