"""The sampler, which selects each sequence's next token from its logits.

A token is sampled in two stages: first a chunk of the vocabulary, then a token in that chunk. For
greedy decoding, this replaces a slow argmax by a fast maximum. For random sampling, it needs about
a thousand random numbers instead of one for each token. Each stage takes the argmax of probability
over exponential noise, which rounding changes less often than a search in a cumulative sum.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rfs_dist.engine.ops import Operators, find_cumulative_cutoff
from rfs_dist.engine.scheduler import NON_FINITE_TOKEN_ID
from rfs_dist.requests import SamplingParams

VOCAB_CHUNK_SIZE = 128
MIN_TEMPERATURE = 1e-20  # a lower one would overflow the logits, and select the same token
RNG_DRAWS_PER_STEP = 1 << 20  # the stride between steps in a request's random sequence

# SplitMix64 (Steele et al. 2014) is a counter-based generator. torch's integers are signed.
_GAMMA, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = (
    constant - 2**64 for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
RNG_STEP_STRIDE = (RNG_DRAWS_PER_STEP * _GAMMA + 2**63) % 2**64 - 2**63


@dataclass(frozen=True)
class Sampler:
    params: SamplingParams
    ops: Operators

    def sample(self, logits: Tensor, rng_offsets: Tensor) -> Tensor:
        """Return a token id for each row of `logits`, or `NON_FINITE_TOKEN_ID`."""
        if padding := -logits.shape[1] % VOCAB_CHUNK_SIZE:
            logits = functional.pad(logits, (0, padding), value=-torch.inf)
        if not self.params.temperature:
            return _sample_greedy(torch.unflatten(logits, 1, (-1, VOCAB_CHUNK_SIZE)))
        num_chunks = logits.shape[1] // VOCAB_CHUNK_SIZE
        exponential_noise = _draw_exponential_noise(rng_offsets, VOCAB_CHUNK_SIZE + num_chunks)
        max_rows = max(1, self.ops.max_chunk_logits // logits.shape[1])  # to upcast at a time
        parts = zip(
            torch.split(logits, max_rows), torch.split(exponential_noise, max_rows), strict=True
        )
        return torch.cat([self._sample_random(*part) for part in parts])

    def _sample_random(self, logits: Tensor, exponential_noise: Tensor) -> Tensor:
        params = self.params
        probs = (logits.float() / max(params.temperature, MIN_TEMPERATURE)).softmax(1)
        if params.top_k or params.top_p < 1:
            probs *= probs >= self._compute_probability_cutoff(probs)
        chunked_probs = probs.view(len(logits), -1, VOCAB_CHUNK_SIZE)
        chunk_probs = chunked_probs.sum(2)
        chunk_ids = (chunk_probs / exponential_noise[:, VOCAB_CHUNK_SIZE:]).argmax(1)
        token_probs = _select_chunks(chunked_probs, chunk_ids)
        offsets = (token_probs / exponential_noise[:, :VOCAB_CHUNK_SIZE]).argmax(1)
        return _build_token_ids(chunk_ids, offsets, chunk_probs.sum(1).isfinite())

    def _compute_probability_cutoff(self, probs: Tensor) -> Tensor:
        """Return the lowest probability in each row that top-k and then top-p keep."""
        top_k, top_p = self.params.top_k, self.params.top_p
        if not top_k:
            return self.ops.compute_top_p_cutoff(probs, top_p)
        top_probs = probs.topk(min(top_k, probs.shape[1])).values
        if top_p == 1:
            return top_probs[:, -1:]
        return find_cumulative_cutoff(top_probs, top_p * top_probs.sum(1, keepdim=True))


def get_rng_offset(seed: int, step: int) -> int:
    """Return the generator's counter for `seed` at `step`, as a signed 64-bit integer."""
    return (seed + step * RNG_STEP_STRIDE + 2**63) % 2**64 - 2**63


def _sample_greedy(chunked_logits: Tensor) -> Tensor:
    chunk_maxima = chunked_logits.amax(2)
    chunk_ids = chunk_maxima.argmax(1)
    offsets = _select_chunks(chunked_logits, chunk_ids).argmax(1)
    return _build_token_ids(chunk_ids, offsets, chunk_maxima.amax(1).isfinite())


def _draw_exponential_noise(rng_offsets: Tensor, count: int) -> Tensor:
    bits = rng_offsets[:, None] + torch.arange(1, count + 1, device=rng_offsets.device) * _GAMMA
    bits = (bits ^ _shift_right_unsigned(bits, 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ _shift_right_unsigned(bits, 27)) * _SECOND_MULTIPLIER
    # Small noise decides the argmax, so the precision of float32 is spent near zero.
    uniform = ((_shift_right_unsigned(bits, 32).float() + 0.5) / 2**32).clamp_(max=1 - 2**-24)
    return -(-uniform).log1p_()


def _shift_right_unsigned(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift) & ((1 << (64 - shift)) - 1)


def _select_chunks(chunked: Tensor, chunk_ids: Tensor) -> Tensor:
    return chunked[torch.arange(len(chunk_ids), device=chunk_ids.device), chunk_ids]


def _build_token_ids(chunk_ids: Tensor, offsets: Tensor, is_finite: Tensor) -> Tensor:
    return torch.where(is_finite, chunk_ids * VOCAB_CHUNK_SIZE + offsets, NON_FINITE_TOKEN_ID)
