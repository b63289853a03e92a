"""Split prompts into batches, and assign the batches to ranks.

Batches depend only on the text, and not on the number of ranks. An example is therefore in the
same batch on one rank and on 64, and gets bitwise identical scores.
"""

import heapq
from collections import Counter
from collections.abc import Container, Sequence
from itertools import pairwise
from typing import NamedTuple

from rfs_dist.engine.prefix_tree import get_common_prefix_length
from rfs_dist.prompts.builder import FewShotPrefix, Prompt
from rfs_dist.requests import TokenIds
from rfs_dist.text import find_common_prefix

# Each batch recomputes its few-shot prefix, so a long prefix gets a larger batch, up to a limit.
TOKENS_PER_PREFIX_TOKEN = 16
MAX_TOKENS_WITH_LONG_PREFIX = 16384


class BatchBudget(NamedTuple):
    """The tokens of a batch. Batches shrink towards the end, so that ranks finish together."""

    max_tokens: int
    min_tokens: int
    taper_divisor: int  # a batch takes at most the remaining tokens divided by this

    def get_target_size(self, remaining_tokens: float, prefix_tokens: float) -> float:
        """`prefix_tokens` is what the next batch would have to recompute."""
        size = min(self.max_tokens, max(self.min_tokens, remaining_tokens / self.taper_divisor))
        return max(size, min(TOKENS_PER_PREFIX_TOKEN * prefix_tokens, MAX_TOKENS_WITH_LONG_PREFIX))


HOST_BATCH_BUDGET = BatchBudget(6144, 2048, taper_divisor=2)  # CPUs, and a Mac's unified memory
CUDA_BATCH_BUDGET = BatchBudget(16384, 4096, taper_divisor=16)


class Batch(NamedTuple):
    example_indices: tuple[int, ...]
    estimated_tokens: float


def get_batch_budget(device_type: str) -> BatchBudget:
    return CUDA_BATCH_BUDGET if device_type == "cuda" else HOST_BATCH_BUDGET


def plan_batches(prompts: Sequence[Prompt], budget: BatchBudget) -> list[Batch]:
    """Put the longest prompts first, so that running out of memory happens at the start."""
    prefix_costs = {
        prefix: estimate_tokens(prefix.format_text(" "))
        for prefix in {prompt.few_shot_prefix for prompt in prompts}
    }

    def get_sort_key(index: int) -> tuple[float, FewShotPrefix, int, str]:
        # Sorting by text makes shared prefixes adjacent, and length buckets limit padding.
        prefix, stem = prompts[index].few_shot_prefix, prompts[index].variants[0].stem
        return -prefix_costs[prefix], prefix, -len(stem).bit_length(), stem

    order = sorted(range(len(prompts)), key=get_sort_key)
    marginal_costs = []
    remaining_by_prefix: Counter[FewShotPrefix] = Counter()
    for index, previous_index in zip(order, [None, *order], strict=False):
        previous = None if previous_index is None else prompts[previous_index]
        marginal_costs.append(_estimate_marginal_cost(prompts[index], previous))
        remaining_by_prefix[prompts[index].few_shot_prefix] += round(marginal_costs[-1])

    batches: list[Batch] = []
    indices: list[int] = []
    cost, remaining_cost = 0.0, sum(marginal_costs)
    for index, marginal_cost in zip(order, marginal_costs, strict=True):
        prefix = prompts[index].few_shot_prefix
        shares_prefix = bool(indices) and prompts[indices[-1]].few_shot_prefix == prefix
        shared_cost = prefix_costs[prefix] if shares_prefix else 0
        # A small remainder of a subject, or of the job, does not justify another batch.
        if (
            cost >= budget.get_target_size(remaining_cost, shared_cost)
            and remaining_by_prefix[prefix] > 2 * shared_cost
            and remaining_cost > budget.min_tokens / 2
        ):
            batches.append(Batch(tuple(indices), cost))
            indices, cost, shares_prefix = [], 0.0, False
        indices.append(index)
        cost += marginal_cost + (0 if shares_prefix else prefix_costs[prefix])
        remaining_cost -= marginal_cost
        remaining_by_prefix[prefix] -= round(marginal_cost)
    return [*batches, Batch(tuple(indices), cost)]


def plan_tokenized_batches(sequences: Sequence[TokenIds], budget: BatchBudget) -> list[Batch]:
    """Plan batches for `sequences`, whose text and few-shot structure are unknown."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    shared_lengths = [
        0,
        *(get_common_prefix_length(sequences[a], sequences[b]) for a, b in pairwise(order)),
    ]
    batches: list[Batch] = []
    indices: list[int] = []
    cost, remaining_cost = 0, sum(map(len, sequences)) - sum(shared_lengths)
    for index, shared_length in zip(order, shared_lengths, strict=True):
        marginal_cost = len(sequences[index]) - shared_length
        is_full = cost >= budget.get_target_size(remaining_cost, shared_length)
        if is_full and remaining_cost > max(shared_length, budget.min_tokens / 2):
            batches.append(Batch(tuple(indices), cost))
            indices, cost = [], shared_length
        indices.append(index)
        cost, remaining_cost = cost + marginal_cost, remaining_cost - marginal_cost
    batches.append(Batch(tuple(indices), cost))
    return sorted(batches, key=lambda batch: -max(len(sequences[i]) for i in batch.example_indices))


def remove_finished_examples(
    batches: Sequence[Batch], finished_indices: Container[int]
) -> list[Batch]:
    """Return the rest of `batches`. Only a journal from another device type splits a batch."""
    remaining_batches = []
    for indices, cost in batches:
        if remaining := tuple(index for index in indices if index not in finished_indices):
            remaining_batches.append(Batch(remaining, cost * len(remaining) / len(indices)))
    return remaining_batches


def assign_batches(batches: Sequence[Batch], world_size: int) -> list[list[Batch]]:
    """Give the costliest batch to the least loaded rank, repeatedly. Shards keep batch order."""
    shards: list[list[int]] = [[] for _ in range(world_size)]
    loads = [(0.0, rank) for rank in range(world_size)]
    for index in sorted(range(len(batches)), key=lambda index: -batches[index].estimated_tokens):
        load, rank = loads[0]
        shards[rank].append(index)
        heapq.heapreplace(loads, (load + batches[index].estimated_tokens, rank))
    return [[batches[index] for index in sorted(shard)] for shard in shards]


def estimate_tokens(text: str) -> float:
    return sum(text.encode().translate(_BYTE_COSTS)) / 100


def _estimate_marginal_cost(prompt: Prompt, previous: Prompt | None) -> float:
    """Return the tokens that `prompt` adds to a prefix tree that holds `previous`."""
    shares_prefix = previous and previous.few_shot_prefix == prompt.few_shot_prefix
    previous_stem = previous.variants[0].stem if previous and shares_prefix else ""
    new_texts = []
    for stem, answers in prompt.variants:
        new_texts += [stem[len(find_common_prefix([previous_stem, stem])) :], *answers]
        previous_stem = stem
    answer_count = sum(len(variant.continuations) for variant in prompt.variants)
    # An answer's last token is only predicted.
    return max(1.0, estimate_tokens(" ".join(new_texts)) - answer_count)


def _get_byte_cost(byte: int) -> int:
    """Return hundredths of a token, from a least-squares fit to Qwen's tokenizer on MMLU."""
    character = chr(byte)
    if byte > 127 or character.isupper() or character == "_":
        return 25
    if character.isalnum():
        return 107 if character.isdigit() else 5
    return 198 if character == "\n" else 79


_BYTE_COSTS = bytes(map(_get_byte_cost, range(256)))
