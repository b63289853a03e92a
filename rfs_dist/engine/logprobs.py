"""Log-probabilities of target tokens, in float32 and without materializing all logits."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rfs_dist.engine.model import is_plain_linear
from rfs_dist.engine.ops import Operators, WorkerPool
from rfs_dist.requests import Indices

GREEDY_LOGPROB_THRESHOLD = math.log(0.51)  # a token this likely must be the argmax


def gather_logprobs(logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """Return the log-probability of `targets[i]` under `logits[rows[i]]`."""
    # On a CPU, the sum in `log_softmax` loses the smallest terms, an error of 1e-5 a token.
    shifted = logits - logits.amax(1, keepdim=True)
    return shifted[rows, targets] - shifted.exp_().sum(1).log_()[rows]


def compute_target_logprobs(
    ops: Operators,
    workers: WorkerPool,
    hidden_states: Tensor,
    lm_head: Tensor,
    rows: Tensor,
    targets: Tensor,
) -> Tensor:
    """Return the log-probability of `targets[i]` at `hidden_states[rows[i]]`."""
    logits = _compute_target_logits(hidden_states, lm_head, rows, targets)
    # A half-precision matmul has a relative rounding error: up to 0.06 at a logit of 20. A bias is
    # added before that rounding, so shifting each row's highest target logit to zero keeps the
    # dominant terms of the logsumexp accurate.
    max_logits = logits.new_zeros(len(hidden_states)).scatter_reduce_(
        0, rows, logits, "amax", include_self=False
    )
    shift = (-max_logits).to(hidden_states.dtype)
    logsumexp = ops.compute_logsumexp(hidden_states, lm_head, shift, workers)
    return logits + (shift.float() - logsumexp).index_select(0, rows)


def upcast_logits(
    logits: Tensor, hidden_states: Tensor, lm_head: nn.Module, rows: Tensor, targets: Tensor
) -> Tensor:
    """Return `logits` in float32, with those at (`rows`, `targets`) recomputed without rounding."""
    if logits.dtype == torch.float32 or not is_plain_linear(lm_head):
        return logits.float()
    assert isinstance(lm_head, nn.Linear)
    exact = _compute_target_logits(hidden_states, lm_head.weight, rows, targets)
    logits = logits.float()
    logits[rows, targets] = exact if lm_head.bias is None else exact + lm_head.bias[targets]
    return logits


def _compute_target_logits(
    hidden_states: Tensor, lm_head: Tensor, rows: Tensor, targets: Tensor
) -> Tensor:
    selected_states = hidden_states.index_select(0, rows).float()
    return (selected_states * lm_head.index_select(0, targets).float()).sum(-1)


def append_is_greedy(
    logprobs: Tensor,
    scored_lengths: Sequence[int],
    is_argmax: Callable[[Indices], NDArray[np.bool]],
) -> Tensor:
    """Return `logprobs` with a second column: 1 if greedy decoding gives the token's request.

    `is_argmax` takes indices into `logprobs`. It is costly, so each request's least likely token,
    which nearly always decides the result, is tested first.
    """
    host_logprobs = logprobs.cpu().numpy()
    request_indices = np.repeat(np.arange(len(scored_lengths)), scored_lengths)
    request_starts = np.cumsum(scored_lengths) - scored_lengths
    least_likely = np.lexsort((host_logprobs, request_indices))[request_starts]
    is_greedy = np.ones(len(scored_lengths), bool)
    is_undecided = host_logprobs < GREEDY_LOGPROB_THRESHOLD
    for candidates in (least_likely, np.arange(len(host_logprobs))):
        tested = candidates[is_undecided[candidates] & is_greedy[request_indices[candidates]]]
        if len(tested):
            is_greedy[request_indices[tested[~is_argmax(tested)]]] = False
            is_undecided[tested] = False
    return torch.stack([logprobs, logprobs.new_tensor(is_greedy[request_indices])], 1)
