"""Start-up validation: a fast runner must agree with references that use none of its operators.

The probe requests form a small version of the tree that real batches have:

    |-- tile --|-- tile --|-- tile --|
    ppppppppppppppAAAA                  a prefix longer than a tile, and its first branch
                      BBB               a second branch, which must not attend to the first
                         rrrrrr         another root, which crosses a tile boundary

In half precision, the rounding error of a whole model hides one missing key or one wrong position.
So RoPE and attention are also validated in isolation, on inputs that amplify such errors.

Each `check_*` function returns a description of the failure, or None.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rfs_dist.engine.block_manager import BLOCK_SIZE, count_blocks
from rfs_dist.engine.model import (
    AttentionParams,
    LoadedModel,
    RMSNormParams,
    describe_exception,
    is_plain_linear,
)
from rfs_dist.engine.ops import Operators, Qkv
from rfs_dist.engine.runners import ModelRunner
from rfs_dist.engine.runners.generation import GenerationRunner
from rfs_dist.engine.runners.tree import TreeRunner
from rfs_dist.engine.sampler import Sampler
from rfs_dist.engine.scheduler import EngineRequest, Scheduler, SchedulerConfig
from rfs_dist.engine.scoring import execute_or_split
from rfs_dist.requests import LogprobRequest, SamplingParams, TokenIds

# The RMS error, relative to the spread of the log-probabilities. Each is a few times the rounding
# noise of its dtype, and far below the effect of a wrong mask or RoPE table.
RELATIVE_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.12}
ROUNDING_NOISE_FACTOR = 2  # an error within this multiple of the model's measured noise also passes
PERTURBATION_COUNT = 4  # one token may cause most of the noise, so one measurement is unreliable
ATTENTION_TOLERANCE = 0.3  # the maximum absolute error, for values of unit variance
PROBE_SCORED_TOKEN_COUNT = 12  # tokens at the end of each probe request
PROBE_CONFIG = SchedulerConfig(4, 1, max_num_batched_tokens=BLOCK_SIZE, max_length=BLOCK_SIZE)
LM_HEAD_CHUNK_ROWS = 4096
# Operations whose operands must have one dtype. Elementwise operations promote by themselves.
_UPCAST_OPERATIONS = {
    *("linear", "matmul", "__matmul__", "addmm", "bmm", "baddbmm", "conv1d"),
    *("layer_norm", "rms_norm", "group_norm", "scaled_dot_product_attention"),
}


@dataclass
class RunnerValidator:
    """Compares the scores of runners with those of the unmodified forward pass of `model`."""

    model: LoadedModel
    tile_size: int  # the largest among the runners that will be validated
    _reference_cache: dict[bytes, Tensor] = field(default_factory=dict)

    def check_runner(self, runner: ModelRunner) -> str | None:
        if self._probe_length < 3 * PROBE_SCORED_TOKEN_COUNT + 2:
            return f"the model's context length, {self.model.max_positions}, is too short for it"
        try:
            if not runner.uses_prefix_tree:
                return self._check_logprobs(runner, self._build_choice_requests())
            failure = self._check_tree_attention(cast(TreeRunner, runner))
            return failure or self._check_logprobs(runner, self._build_tree_requests())
        except Exception as error:  # a kernel that cannot compile or run may raise any type
            return describe_exception(error)

    @property
    def _probe_length(self) -> int:
        """At most a tile. On a GPU, a position past the model's table breaks all later kernels."""
        return min(
            self.tile_size, (self.model.max_positions or 1 << 30) - PROBE_SCORED_TOKEN_COUNT - 4
        )

    def _build_probe_sequences(
        self, tile_size: int, branch_length: int, root_length: int
    ) -> list[TokenIds]:
        """Return the three sequences of the diagram in the module's docstring."""
        prefix_length = tile_size + 4
        tokens = draw_probe_tokens(self.model.vocab_size, (3, prefix_length + branch_length))
        tokens[1, :prefix_length] = tokens[0, :prefix_length]
        tokens[:, 0], tokens[:, prefix_length] = (1, 1, 2), (1, 2, 2)  # fixes the order of nodes
        return [tokens[0], tokens[1], tokens[2, :root_length]]

    def _build_tree_requests(self) -> list[LogprobRequest]:
        """Return two tiles of requests. The first branch is not compared, to save a reference."""
        root_length = self._probe_length - 2 * PROBE_SCORED_TOKEN_COUNT - 1
        first_branch, *others = self._build_probe_sequences(
            self._probe_length, PROBE_SCORED_TOKEN_COUNT, root_length
        )
        compared = [LogprobRequest(tokens, PROBE_SCORED_TOKEN_COUNT) for tokens in others]
        return [*compared, LogprobRequest(first_branch, 1)]

    def _build_choice_requests(self) -> list[LogprobRequest]:
        """Return two prompts with two choices each, so short that a lost cache changes them."""
        tokens = draw_probe_tokens(self.model.vocab_size, (4, 8 + PROBE_SCORED_TOKEN_COUNT))
        tokens[:, :4], tokens[1::2, 4:8] = tokens[0, :4], tokens[::2, 4:8]
        return [LogprobRequest(row, PROBE_SCORED_TOKEN_COUNT) for row in tokens]

    def _check_logprobs(self, runner: ModelRunner, requests: list[LogprobRequest]) -> str | None:
        runner, ops = runner.configure_for_validation(), runner.ops
        compared = [
            request for request in requests if request.num_scored_tokens == PROBE_SCORED_TOKEN_COUNT
        ]
        # The reference runs first, because a lazily initialized layer may not be thread-safe.
        if (
            key := b"".join(item.token_ids.tobytes() for item in compared)
        ) not in self._reference_cache:
            self._reference_cache[key] = self._compute_reference(compared, ops)
        expected, reference_name = self._reference_cache[key], "the model's own forward"
        actual = execute_or_split(runner, requests, runner.prepare(requests)).cpu()[: len(expected)]
        if describe_mismatch(actual, expected, ops.dtype, reference_name) is None:
            return None
        expected, noise = self._measure_rounding_noise(compared, ops)
        min_tolerance = ROUNDING_NOISE_FACTOR * noise
        return describe_mismatch(actual, expected, ops.dtype, reference_name, min_tolerance)

    def _compute_reference(self, requests: list[LogprobRequest], ops: Operators) -> Tensor:
        """Return the log-probabilities of `requests`, of which the first is the longest."""
        if self.model.longrope_threshold and len(requests) > 1:  # padding could cross it
            return torch.cat([self._compute_reference([request], ops) for request in requests])
        padded = np.zeros((len(requests), len(requests[0].token_ids)), np.int64)
        for row, request in zip(padded, requests, strict=True):
            row[: len(request.token_ids)] = request.token_ids
        logits, target_logprobs = self.model.forward(ops.copy_to_device(padded)[:, :-1]), []
        for row_logits, request in zip(logits, requests, strict=True):
            end = len(request.inputs)
            logprobs = (
                row_logits[end - PROBE_SCORED_TOKEN_COUNT : end].cpu().float().log_softmax(-1)
            )
            target_logprobs.append(
                logprobs[range(PROBE_SCORED_TOKEN_COUNT), request.targets.tolist()]
            )
        return torch.cat(target_logprobs)

    def _measure_rounding_noise(
        self, requests: list[LogprobRequest], ops: Operators
    ) -> tuple[Tensor, float]:
        """Return the reference with a float32 lm_head, and its RMS change per ULP of embedding.

        Pythia's log-probabilities move by most of a nat in half precision, and by 0.04 in float32.
        """
        modules = self.model.module.modules()
        embedding = next((module for module in modules if isinstance(module, nn.Embedding)), None)
        with _use_float32_lm_head(self.model):
            expected = self._compute_reference(requests, ops)
            if embedding is None:
                return expected, 0
            perturbed = []
            for offset in range(PERTURBATION_COUNT):
                with embedding.register_forward_hook(partial(_perturb_embeddings, offset)):
                    perturbed.append(self._compute_reference(requests, ops))
        return expected, _compute_rms(torch.stack(perturbed) - expected)

    def _check_tree_attention(self, runner: TreeRunner) -> str | None:
        # With every token scored, `predicting_nodes` lists each request's path through the tree.
        probe = self._build_probe_sequences(
            self.tile_size, self.tile_size + 20, root_length=self.tile_size
        )
        requests = [LogprobRequest(tokens, len(tokens) - 1) for tokens in probe]
        tree, tiles = runner.build_tree_and_tiles(requests)
        ops, layer = runner.ops, runner.layer_dimensions[0]
        params, generator = (
            _build_high_scale_params(layer.head_dim),
            torch.Generator().manual_seed(0),
        )
        qkv = [
            torch.randn(len(tree), num_heads, layer.head_dim, generator=generator).to(ops.dtype)
            for num_heads in (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)
        ]
        for tensor in qkv[:2]:  # normalized already, so that a QK norm changes nothing
            tensor.copy_(functional.rms_norm(tensor.float(), tensor.shape[-1:]))
        frequencies = torch.rand(layer.head_dim // 2, generator=generator) * torch.pi

        angles = (torch.from_numpy(tree.depth)[:, None] * frequencies).to(ops.device)
        rope = ops.build_rope(angles.cos(), angles.sin())
        device_qkv = Qkv(*(tensor.to(ops.device, copy=True) for tensor in qkv))
        norm = RMSNormParams(device_qkv.keys.new_ones(layer.head_dim), 0.0)
        norms = [norm if layer.has_qk_norm else None] * 2
        queries, keys, values = ops.norm_and_rotate(device_qkv, norms, rope)
        attention = ops.build_tree_attention()
        metadata = attention.prepare_metadata(tiles)
        attention.store_kv(metadata, 0, keys, values, 0)
        actual = attention.forward(metadata, 0, queries, 0, params).cpu()

        nodes = torch.from_numpy(tree.predicting_nodes)
        expected = [
            _compute_causal_attention([tensor[path] for tensor in qkv], frequencies, params)
            for path in nodes.split_with_sizes([request.num_scored_tokens for request in requests])
        ]
        return _describe_attention_mismatch(actual[nodes], torch.cat(expected))


def check_decoding(runner: ModelRunner) -> str | None:
    """Check that a decode step agrees with a prefill. `runner` must use a prefix tree."""
    try:
        generation_runner = GenerationRunner(cast(TreeRunner, runner), PROBE_CONFIG)
        return _check_paged_attention(generation_runner) or _check_decode_step(generation_runner)
    except Exception as error:  # a kernel that cannot compile or run may raise any type
        return describe_exception(error)


def _check_paged_attention(generation_runner: GenerationRunner) -> str | None:
    """Check a short sequence, and one whose draft token is in another split of the keys."""
    ops, kv_cache = generation_runner.ops, generation_runner.kv_cache
    attention, layer_index = generation_runner.attention, len(kv_cache.keys) - 1
    layer = generation_runner.runner.layer_dimensions[-1]
    params, generator = _build_high_scale_params(layer.head_dim), torch.Generator().manual_seed(0)
    cache_shape = kv_cache.keys[layer_index].shape
    queries, keys, values = (
        torch.randn(shape, generator=generator).to(ops.dtype)
        for shape in ((4, layer.num_heads, layer.head_dim), cache_shape, cache_shape)
    )
    kv_cache.keys[layer_index][:] = keys.to(ops.device)
    kv_cache.values[layer_index][:] = values.to(ops.device)
    block_tables = np.zeros((2, count_blocks(attention.split_size) + 1), np.int32)
    block_tables[:, 0], block_tables[1, -1] = (1, 3), 2
    positions = np.array([[2, 3], [attention.split_size - 1, attention.split_size + 20]])
    metadata = attention.prepare_metadata(
        kv_cache, ops.copy_to_device(block_tables), ops.copy_to_device(positions)
    )
    actual = attention.forward(metadata, layer_index, queries.to(ops.device, copy=True), 0, params)

    expected = []
    tables = block_tables.repeat(2, axis=0).tolist()
    for query, table, position in zip(queries, tables, positions.flat, strict=True):
        row_keys, row_values = (
            blocks[table].flatten(0, 1)[: position + 1].float().transpose(0, 1)
            for blocks in (keys, values)
        )
        output = functional.scaled_dot_product_attention(
            query[:, None].float(), row_keys, row_values, scale=params.scale, enable_gqa=True
        )
        expected.append(output.flatten())
    return _describe_attention_mismatch(actual.cpu(), torch.stack(expected))


@dataclass(frozen=True)
class _RecordingSampler(Sampler):
    logits: list[Tensor] = field(default_factory=list, compare=False)  # a replay overwrites them

    def sample(self, logits: Tensor, rng_offsets: Tensor) -> Tensor:
        self.logits.append(logits)
        return super().sample(logits, rng_offsets)


def _check_decode_step(generation_runner: GenerationRunner) -> str | None:
    sampler = _RecordingSampler(SamplingParams(), generation_runner.ops)

    def generate(prompt: TokenIds, max_tokens: int) -> tuple[TokenIds, Tensor]:
        """Return all tokens, and the logits of the last one."""
        scheduler = Scheduler(
            generation_runner.config, partial(np.zeros_like, dtype=bool), lambda *_: 0
        )
        scheduler.add_request(None, EngineRequest(prompt, max_tokens, 0, lambda _: False))
        while batch := scheduler.schedule(iter(())):
            token_ids = generation_runner.execute(batch, sampler).cpu().numpy()
            scheduler.update_from_output(batch, token_ids)
        return scheduler.finished[0].token_ids, sampler.logits[-1][0].clone()

    [prompt] = draw_probe_tokens(generation_runner.runner.vocab_size, (1, 11))
    num_decode_steps = 2 if generation_runner.graph_runner else 1  # a replay must read new inputs
    token_ids, actual = generate(prompt, 1 + num_decode_steps)
    _, expected = generate(token_ids[:-1], 1)
    return describe_mismatch(actual, expected, generation_runner.ops.dtype, "a prefill")


def attends_to_future_tokens(model: LoadedModel, ops: Operators, is_quantized: bool) -> bool:
    """Return whether the end of a sequence changes earlier logits by more than rounding."""
    tokens = draw_probe_tokens(model.vocab_size, (2, 12))
    tokens[1, :4] = tokens[0, :4]
    token_ids = ops.copy_to_device(tokens.astype(np.int64))
    logits = model.forward(token_ids).float()
    # A quantized layer may scale its input by the largest value in the batch.
    precision = torch.bfloat16 if is_quantized else ops.dtype
    if precision != torch.float32 and not is_quantized:
        # The tolerance of half precision would hide a weak dependence.
        float32_logits = _forward_in_float32(model, token_ids)
        if float32_logits is not None:
            logits, precision = float32_logits, torch.float32
    difference = (logits[0] - logits[1]).abs()
    return bool(difference[:4].mean() > RELATIVE_TOLERANCE[precision] * difference[4:].mean())


def measure_rounding_error(model: LoadedModel, token_ids: Tensor) -> float | None:
    """Return the mean absolute error, in nats, of the log-probabilities of `token_ids`.

    The reference is a forward pass in float32. Return None if `model` cannot run one.
    """
    if (expected_logits := _forward_in_float32(model, token_ids[:, :-1])) is None:
        return None
    with _use_float32_lm_head(model):  # as scoring does
        actual_logits = model.forward(token_ids[:, :-1]).float()
    actual, expected = (
        logits.log_softmax(-1).gather(-1, token_ids[:, 1:, None])
        for logits in (actual_logits, expected_logits)
    )
    return float((actual - expected).abs().nan_to_num(torch.inf).mean())


def describe_mismatch(
    actual: Tensor,
    expected: Tensor,
    dtype: torch.dtype,
    reference_name: str,
    min_tolerance: float = 1e-5,
) -> str | None:
    """Describe how `actual` differs from `expected`, unless rounding to `dtype` explains it."""
    expected = expected.float()
    # The scaled median absolute deviation, which one extremely unlikely token does not inflate.
    spread = 1.48 * float((expected - expected.median()).abs().median())
    tolerance = max(RELATIVE_TOLERANCE[dtype] * spread, min_tolerance)
    if (error := _compute_rms(actual.float() - expected)) <= tolerance:
        return None
    return f"output differs from {reference_name}: rms_error={error:.2g}, tolerance={tolerance:.2g}"


def draw_probe_tokens(vocab_size: int, shape: tuple[int, int]) -> TokenIds:
    """Return fixed pseudorandom low ids: common tokens, which have the least rounding noise."""
    low, high = vocab_size // 500, min(vocab_size, 2000)
    return np.random.default_rng(0).integers(low, high, shape, np.int32)


def _describe_attention_mismatch(actual: Tensor, expected: Tensor) -> str | None:
    if (error := float((actual - expected).abs().max())) <= ATTENTION_TOLERANCE:
        return None
    return (
        "attention output differs from the float32 reference: "
        f"max_abs_error={error:.2g}, tolerance={ATTENTION_TOLERANCE}"
    )


def _build_high_scale_params(head_dim: int) -> AttentionParams:
    """Return parameters with so large a scale that a few keys determine each output."""
    return AttentionParams(scale=3 * head_dim**-0.5)


def _compute_causal_attention(
    qkv: list[Tensor], frequencies: Tensor, params: AttentionParams
) -> Tensor:
    """Return causal attention with RoPE over one sequence, in float32 on the CPU."""
    queries, keys, values = (tensor.float().transpose(0, 1) for tensor in qkv)
    rotations = torch.exp(1j * torch.arange(queries.shape[1])[:, None] * frequencies)
    rotated = (torch.complex(*tensor.chunk(2, -1)) * rotations for tensor in (queries, keys))
    queries, keys = (torch.cat([tensor.real, tensor.imag], -1) for tensor in rotated)
    output = functional.scaled_dot_product_attention(
        queries, keys, values, is_causal=True, scale=params.scale, enable_gqa=True
    )
    return output.transpose(0, 1).flatten(1)


def _compute_rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def _perturb_embeddings(offset: int, _: nn.Module, __: object, embeddings: Tensor) -> Tensor:
    """Scale every `PERTURBATION_COUNT`-th channel from `offset` on by 1 + eps, as a hook."""
    perturbed = embeddings.clone()
    perturbed[..., offset::PERTURBATION_COUNT] *= 1 + torch.finfo(embeddings.dtype).eps
    return perturbed


def _use_float32_lm_head(model: LoadedModel) -> AbstractContextManager[Any]:
    """Return a context in which a plain `model.lm_head` computes its logits in float32."""
    if model.lm_head is None or not is_plain_linear(model.lm_head):
        return nullcontext()
    return model.lm_head.register_forward_hook(_compute_float32_logits)


def _compute_float32_logits(lm_head: Any, args: tuple[Tensor, ...], _: Tensor) -> Tensor:
    hidden_states, chunks = args[0].float(), torch.split(lm_head.weight, LM_HEAD_CHUNK_ROWS)
    logits = torch.cat([hidden_states @ chunk.float().T for chunk in chunks], -1)
    return logits if lm_head.bias is None else logits + lm_head.bias


def _forward_in_float32(model: LoadedModel, token_ids: Tensor) -> Tensor | None:
    """Return the logits, or None if an operation of `model` requires its original dtype."""
    with suppress(RuntimeError), _Float32Mode():
        return model.forward(token_ids).float()
    return None


class _Float32Mode(TorchFunctionMode):
    """Upcasts one operand at a time, so that no float32 copy of the model is needed."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _UPCAST_OPERATIONS:
            return func(*map(_upcast, args), **{key: _upcast(item) for key, item in kwargs.items()})
        output = func(*args, **kwargs)
        return _upcast(output) if name == "embedding" else output


def _upcast(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value
