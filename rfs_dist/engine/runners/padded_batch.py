"""The "plain" and "cached" runners: a model's unmodified forward pass on padded batches.

Sequences are padded on the right, where a causal model cannot attend to the padding. That needs no
mask and no positions, so it is correct for sliding windows, ALiBi and recurrent layers alike.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from greenlet import getcurrent
from torch import Tensor, nn

from rfs_dist.engine.logprobs import gather_logprobs, upcast_logits
from rfs_dist.engine.model import CachedForward, LoadedModel
from rfs_dist.engine.ops import Operators
from rfs_dist.engine.prefix_tree import get_common_prefix_length
from rfs_dist.engine.runners import ModelRunner, restore_request_order
from rfs_dist.requests import LogprobRequest, TokenIds

# A row of a micro-batch is padded by at most the larger of these.
MAX_PADDING_FRACTION, MAX_PADDING_TOKENS = 0.15, 8

Forward = Callable[[Tensor], Tensor]  # token ids (batch, length) to logits


@dataclass
class InputRow:
    """A row of a micro-batch, shared by the requests that differ only in their last token."""

    token_ids: TokenIds
    request_indices: list[int] = field(default_factory=list)
    num_scored_tokens: int = 0
    cache_row: int = 0  # the row of the cache that it continues


class PaddedInputs(NamedTuple):
    requests: Sequence[LogprobRequest]
    rows: list[InputRow]


@dataclass(frozen=True)
class PaddedBatchRunner(ModelRunner):
    """Runs any causal model, on micro-batches of rows of similar length."""

    model: LoadedModel
    ops: Operators
    return_is_greedy: bool = field(default=False, kw_only=True)

    def build_inputs(self, requests: Sequence[LogprobRequest]) -> PaddedInputs:
        rows: dict[bytes, InputRow] = {}
        for index, request in enumerate(requests):
            row = rows.setdefault(request.inputs.tobytes(), InputRow(request.inputs))
            row.request_indices.append(index)
            row.num_scored_tokens = max(row.num_scored_tokens, request.num_scored_tokens)
        return PaddedInputs(requests, list(rows.values()))

    def execute(self, inputs: PaddedInputs) -> Tensor:
        partitions, logprobs = [], []
        for rows, forward in self._schedule_micro_batches(inputs.rows):
            partitions.append([index for row in rows for index in row.request_indices])
            logprobs.append(self._score_micro_batch(inputs.requests, rows, forward))
        return restore_request_order(inputs.requests, partitions, logprobs)

    def _schedule_micro_batches(
        self, rows: list[InputRow]
    ) -> Iterator[tuple[list[InputRow], Forward]]:
        """Yield each micro-batch of `rows` with the function that computes its logits."""
        for micro_batch in self._split_by_length(rows):
            yield micro_batch, self.model.forward

    def _split_by_length(self, rows: list[InputRow]) -> Iterator[list[InputRow]]:
        """Yield `rows` in micro-batches, by descending length."""
        micro_batch: list[InputRow] = []
        for row in sorted(rows, key=lambda row: -len(row.token_ids)):
            if micro_batch and not self._can_append(micro_batch, row):
                yield micro_batch
                micro_batch = []
            micro_batch.append(row)
        if micro_batch:
            yield micro_batch

    def _can_append(self, micro_batch: list[InputRow], candidate: InputRow) -> bool:
        threshold = self.model.longrope_threshold
        max_length, length = len(micro_batch[0].token_ids), len(candidate.token_ids)
        num_scored = sum(row.num_scored_tokens for row in micro_batch) + candidate.num_scored_tokens
        return (
            max_length * (len(micro_batch) + 1) <= self.ops.config.max_micro_batch_tokens
            and num_scored * self.vocab_size <= self.ops.config.max_micro_batch_logits
            and max_length - length <= max(MAX_PADDING_FRACTION * max_length, MAX_PADDING_TOKENS)
            and not (threshold and length <= threshold < max_length)
            and (length == max_length or not self._exceeds_sparse_top_k(max_length))
        )

    def _exceeds_sparse_top_k(self, length: int) -> bool:
        return length > (self.model.sparse_attention_top_k or length)

    def _score_micro_batch(
        self, requests: Sequence[LogprobRequest], rows: list[InputRow], forward: Forward
    ) -> Tensor:
        """Return the log-probabilities of the requests of `rows`, row by row."""
        max_length = len(rows[0].token_ids)
        token_ids = np.zeros((len(rows), max_length), np.int64)
        scored_indices, targets = [], []
        for row_index, row in enumerate(rows):
            token_ids[row_index, : len(row.token_ids)] = row.token_ids
            end = row_index * max_length + len(row.token_ids)
            for index in row.request_indices:
                scored_indices.append(np.arange(end - requests[index].num_scored_tokens, end))
                targets.append(requests[index].targets)
        output_indices, target_rows = np.unique(np.concatenate(scored_indices), return_inverse=True)

        arrays = token_ids, output_indices, target_rows, np.concatenate(targets, dtype=np.int64)
        tensors = [self.ops.copy_to_device(array) for array in arrays]
        logits = self._compute_logits(forward, *tensors)
        device_rows, device_targets = tensors[2:]
        logprobs = gather_logprobs(logits, device_rows, device_targets)
        if not self.return_is_greedy:
            return logprobs
        return torch.stack([logprobs, logits.argmax(1)[device_rows] == device_targets], 1)

    def _compute_logits(
        self,
        forward: Forward,
        token_ids: Tensor,
        output_indices: Tensor,
        target_rows: Tensor,
        targets: Tensor,
    ) -> Tensor:
        """Return the float32 logits at `output_indices` of the flattened `token_ids`.

        Hooks select the rows of the lm_head's input and upcast its output. The model then still
        applies its logit scale or soft cap.
        """
        rows_are_selected = False
        owner_greenlet = getcurrent()  # in a batch group, the hooks also fire for the other batches

        def select_rows(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
            nonlocal rows_are_selected
            if getcurrent() is not owner_greenlet:
                return None
            rows_are_selected = args[0].shape[:-1] == token_ids.shape
            if not rows_are_selected:
                return None
            return args[0].flatten(0, 1).index_select(0, output_indices)[None]

        def upcast_output(lm_head: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
            if not rows_are_selected or getcurrent() is not owner_greenlet:
                return logits
            return upcast_logits(logits[0], args[0][0], lm_head, target_rows, targets)[None]

        with ExitStack() as stack:
            if self.model.lm_head is not None:
                stack.enter_context(self.model.lm_head.register_forward_pre_hook(select_rows))
                stack.enter_context(self.model.lm_head.register_forward_hook(upcast_output))
            stack.enter_context(self.ops.use_optimized_kernels())
            logits = forward(token_ids).flatten(0, 1)
        return (logits if rows_are_selected else logits.index_select(0, output_indices)).float()


class _Prompt(NamedTuple):
    token_ids: TokenIds  # all before the first position that predicts a scored token
    rows: list[InputRow]  # one for each continuation, including the prompt


class _PromptGroup(NamedTuple):
    prefix_length: int  # of the tokens that all `prompts` share
    prompts: list[_Prompt]


@dataclass(frozen=True)
class CacheReuseRunner(PaddedBatchRunner):
    """Computes common prefixes once, and continues from copies of the model's cache.

    A recurrent state cannot be padded, so the prompts of a micro-batch are cut to one length, and
    the remainder of each is computed with its continuations:

        common prefix    prompts        continuations, padded on the right
        ssssssssssss     qqqqqqq        qq aaa
                                        qq bbbbb
                         rrrrrrr        ccc
                                        d
    """

    cached_forward: CachedForward
    # A prefix or a prompt gets a separate forward pass only if that saves this many tokens.
    min_saved_prefix_tokens: int = 256
    min_saved_prompt_tokens: int = 16

    def configure_for_validation(self) -> Self:
        return replace(self, min_saved_prefix_tokens=1, min_saved_prompt_tokens=1)

    def _schedule_micro_batches(
        self, rows: list[InputRow]
    ) -> Iterator[tuple[list[InputRow], Forward]]:
        if self._exceeds_sparse_top_k(max(len(row.token_ids) for row in rows)):
            yield from super()._schedule_micro_batches(rows)
            return
        for group in self._group_prompts(rows):
            for cache, suffixes in self._prefill_group(group):
                for micro_batch in self._split_by_length(suffixes):
                    yield micro_batch, partial(self._forward_suffixes, cache, micro_batch)

    def _can_append(self, micro_batch: list[InputRow], candidate: InputRow) -> bool:
        max_rows = 2 * self.ops.config.max_static_batch_size  # each row has a copy of the cache
        return len(micro_batch) < max_rows and super()._can_append(micro_batch, candidate)

    def _group_prompts(self, rows: list[InputRow]) -> Iterator[_PromptGroup]:
        """Yield the groups whose common prefix is worth caching, then a group of all the others."""
        rows_by_prompt = defaultdict(list)
        for row in rows:
            rows_by_prompt[row.token_ids[: -row.num_scored_tokens].tobytes()].append(row)
        groups: list[_PromptGroup] = []
        for prompt_bytes, prompt_rows in sorted(rows_by_prompt.items()):
            prompt = _Prompt(np.frombuffer(prompt_bytes, np.int32), prompt_rows)
            if groups:
                length, prompts = groups[-1]
                prefix = prompts[0].token_ids[:length]
                new_length = get_common_prefix_length(prefix, prompt.token_ids)
                if new_length * len(prompts) > length * (len(prompts) - 1):  # saves more tokens
                    groups[-1] = _PromptGroup(new_length, [*prompts, prompt])
                    continue
            groups.append(_PromptGroup(len(prompt.token_ids), [prompt]))
        ungrouped = []
        for group in groups:
            if group.prefix_length * (len(group.prompts) - 1) >= self.min_saved_prefix_tokens:
                yield group
            else:
                ungrouped += group.prompts
        yield _PromptGroup(0, ungrouped)

    def _prefill_group(self, group: _PromptGroup) -> Iterator[tuple[Any, list[InputRow]]]:
        """Yield each cache of `group` with the suffixes that remain to be computed from it."""
        start, prompts = group
        prefix_cache = self._prefill([prompts[0].token_ids[:start]], None) if start else None
        prefilled_prompts, suffixes = [], []
        for index, (token_ids, rows) in enumerate(prompts):
            if (len(token_ids) - start) * (len(rows) - 1) >= self.min_saved_prompt_tokens:
                prefilled_prompts.append(InputRow(token_ids[start:], [index]))  # into `prompts`
            else:
                suffixes += [replace(row, token_ids=row.token_ids[start:]) for row in rows]
        yield prefix_cache, suffixes
        for micro_batch in self._split_by_length(prefilled_prompts):
            length = len(micro_batch[-1].token_ids)
            cache = self._prefill([row.token_ids[:length] for row in micro_batch], prefix_cache)
            suffixes = [
                replace(row, token_ids=row.token_ids[start + length :], cache_row=cache_row)
                for cache_row, prompt_row in enumerate(micro_batch)
                for row in prompts[prompt_row.request_indices[0]].rows
            ]
            yield cache, suffixes

    def _prefill(self, sequences: list[TokenIds], cache: Any) -> Any:
        """Return the cache after `sequences`, which have one length and continue `cache`."""

        def forward(token_ids: Tensor) -> Tensor:
            nonlocal cache
            logits, cache = self.cached_forward(token_ids, cache, cache_rows)
            return logits

        token_ids = self.ops.copy_to_device(np.stack(sequences, dtype=np.int64))
        cache_rows = token_ids.new_zeros(len(sequences))
        first_row = token_ids.new_zeros(1)  # no logit is needed, but the lm_head needs an input
        self._compute_logits(forward, token_ids, first_row, first_row, first_row)
        return cache

    def _forward_suffixes(self, cache: Any, rows: list[InputRow], token_ids: Tensor) -> Tensor:
        if cache is None:
            return self.model.forward(token_ids)
        cache_rows = self.ops.copy_to_device(np.array([row.cache_row for row in rows]))
        logits, _ = self.cached_forward(token_ids, cache, cache_rows)
        return logits
