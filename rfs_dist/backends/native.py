"""The backend that runs a model on this rank's device, with the package's engine."""

import gc
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from logging import Logger
from typing import Any

import torch

from rfs_dist.backends import BackendInfo, GenerationOptions, WorkloadHints
from rfs_dist.backends.stopping import StopChecker
from rfs_dist.config import EvalConfig
from rfs_dist.distributed.context import DistributedContext
from rfs_dist.distributed.environment import get_local_world_size
from rfs_dist.engine.generation import GenerationEngine, TokenGenerator
from rfs_dist.engine.model import LoadedModel
from rfs_dist.engine.offloading import CollectiveLayerOffloader
from rfs_dist.engine.ops import Operators
from rfs_dist.engine.runners.native_decoder import MIN_TOKENS_FOR_PACKING
from rfs_dist.engine.scheduler import EngineRequest
from rfs_dist.engine.scoring import score_batches, validate_token_id
from rfs_dist.engine.selection import (
    OperatorSelection,
    RunnerSelection,
    select_operators,
    select_runner,
)
from rfs_dist.engine.validation import attends_to_future_tokens
from rfs_dist.errors import EvaluationError
from rfs_dist.fingerprint import compute_fingerprint
from rfs_dist.logs import get_main_rank_logger
from rfs_dist.models.checkpoint import Checkpoint
from rfs_dist.models.devices import (
    MAX_ROUNDING_ERROR,
    choose_dtype,
    describe_device,
    find_ranks_sharing_gpu,
    format_dtype,
    get_gpu_uuid,
    get_unassigned_gpus,
    probe_rounding_error,
    read_cached_rounding_error,
    write_cached_rounding_error,
)
from rfs_dist.models.live import use_evaluation_mode
from rfs_dist.models.modules import wrap_mixed_dtype_errors
from rfs_dist.models.placement import (
    MemoryBudget,
    PlacedModel,
    get_free_device_bytes,
    get_free_host_bytes,
    get_kv_cache_budget,
    load_dispatched_or_offloaded,
    try_load_resident,
)
from rfs_dist.records import DeviceRecord, ExecutionRecord, ModelRecord
from rfs_dist.requests import (
    GenerationOutput,
    GenerationRequest,
    LogprobRequest,
    Logprobs,
    TokenIds,
)


@dataclass
class _LoadedState:
    """All that holds the weights, so that dropping it frees them."""

    model: LoadedModel
    weight_bytes: int
    operators: OperatorSelection
    ranks_per_device: int
    runner_selection: RunnerSelection | None = None
    engine: GenerationEngine | None = None
    generator: TokenGenerator | None = None  # of the latest call of `generate`


class NativeBackend:
    """Loads the model when it is first needed, and selects a runner that all ranks validated."""

    def __init__(
        self,
        find_checkpoint: Callable[[], Checkpoint],
        config: EvalConfig,
        distributed: DistributedContext,
        hints: WorkloadHints,
        *,
        is_live: bool = False,
        should_hash_weights: bool = False,
    ) -> None:
        """A model that `is_live` belongs to the caller, so its weights are never repacked."""
        self.distributed = distributed  # lm-eval keeps a backend across calls, and replaces this
        self._find_checkpoint, self._config, self._hints = find_checkpoint, config, hints
        self._is_live, self._should_hash_weights = is_live, should_hash_weights
        self._may_generate = hints.needs_generation or hints.token_count is None
        self._exit_stack = ExitStack()
        self._checkpoint: Checkpoint | None = None
        self._model_record: ModelRecord | None = None
        self._devices: list[DeviceRecord] | None = None
        self._state: _LoadedState | None = None
        self._needs_float32 = False

    def get_info(self) -> BackendInfo:
        checkpoint = self._get_checkpoint()
        return BackendInfo(
            checkpoint.tokenizer,
            checkpoint.context_length,
            checkpoint.eos_token_ids,
            checkpoint.has_hooks,
        )

    def describe_model(self) -> ModelRecord:
        if self._model_record is None:
            checkpoint = self._get_checkpoint()
            fingerprint = self._hash_weights(checkpoint) if self._should_hash_weights else None
            self._resolve_dtype(checkpoint, fingerprint)
            self._model_record = ModelRecord(
                name=checkpoint.name,
                source=checkpoint.source,
                fingerprint=fingerprint,
                tokenizer_fingerprint=checkpoint.tokenizer.fingerprint,
                quantization=checkpoint.quantization,
                dtype=format_dtype(self._get_dtype(checkpoint)),
                context_length=checkpoint.context_length,
            )
        return self._model_record

    def describe_devices(self) -> list[DeviceRecord]:
        if self._devices is None:
            device, gather = self.distributed.device, self.distributed.run_and_all_gather
            if ranks := find_ranks_sharing_gpu(gather(partial(get_gpu_uuid, device))):
                self._logger.warning(
                    "Ranks %s share one GPU, which gains no speed and takes a copy of the model "
                    "for each. Start one rank a GPU (--num_processes).",
                    ", ".join(map(str, ranks)),
                )
            local_record = DeviceRecord(
                host=socket.gethostname(), device=str(device), name=describe_device(device)
            )
            self._devices = gather(lambda: local_record)
        return self._devices

    def load(self, needs_generation: bool) -> None:
        self.describe_model()  # which settles the dtype
        state = self._load_weights()
        if state.runner_selection is None:
            state.runner_selection = self._select_runner(state)
        if not needs_generation:
            state.engine = state.generator = None  # scoring may need the KV cache's memory
        elif state.engine is None:
            state.engine = self.distributed.run_on_all_ranks(partial(self._build_engine, state))

    def compute_logprobs[BatchId](
        self,
        batches: Iterable[tuple[BatchId, Sequence[LogprobRequest]]],
        return_is_greedy: bool = False,
    ) -> Iterator[tuple[BatchId, Logprobs]]:
        runner, generator = self._runner_selection.runner, self._loaded_state.generator
        if return_is_greedy:
            runner = replace(runner, return_is_greedy=True)  # type: ignore[type-var]
        elif generator:  # as for --think, whose prompts continue the generated tokens
            runner = generator.build_scoring_runner() or runner
        return score_batches(runner, batches)

    def generate[RequestId](
        self,
        requests: Iterator[tuple[RequestId, GenerationRequest]],
        options: GenerationOptions,
        on_tokens: Callable[[int], None],
    ) -> Iterator[tuple[RequestId, GenerationOutput]]:
        state, all_requests = self._loaded_state, options.all_requests
        assert state.engine, "load(needs_generation=True) must be called first"
        state.generator = None  # it would keep a KV cache that is too small from being freed
        vocab_size = self._runner_selection.runner.vocab_size
        prompts = {id(item.prompt_token_ids): item.prompt_token_ids for item in all_requests}
        validate_token_id(max(int(ids.max()) for ids in prompts.values()), vocab_size)
        checker = StopChecker(self.get_info().tokenizer.decode)
        state.generator = state.engine.build_generator(
            options.sampling_params,
            [len(request.prompt_token_ids) + request.max_tokens for request in all_requests],
            options.max_num_seqs,
            checker.build_filter([request.stop for request in all_requests], vocab_size),
        )

        def convert_request(request: GenerationRequest) -> EngineRequest:
            return EngineRequest(
                request.prompt_token_ids,
                request.max_tokens,
                request.seed,
                partial(checker.check_stop, request),
                request.resumed_token_ids,
            )

        engine_requests = ((key, convert_request(request)) for key, request in requests)
        return state.generator.generate(engine_requests, on_tokens)

    def get_partial_outputs(self) -> Iterable[tuple[Any, TokenIds]]:
        generator = self._loaded_state.generator
        return generator.get_partial_outputs() if generator else []

    def collect_execution_stats(self) -> ExecutionRecord:
        (name, runner, fallback_reasons, triton_failure), fetched_bytes = self._runner_selection, 0
        if offloader := runner.offloader:
            fetched_bytes, offloader.fetched_bytes = offloader.fetched_bytes, 0
        return ExecutionRecord(
            path=name,
            why_plain="; ".join(fallback_reasons.values()) if name == "plain" else None,
            kernels=runner.ops.kernel_library,
            why_not_triton=triton_failure,
            fetched_bytes=sum(self.distributed.run_and_all_gather(lambda: fetched_bytes)),
            devices=self.describe_devices(),
        )

    def close(self) -> None:
        self._state = None
        self._exit_stack.close()

    @property
    def _logger(self) -> Logger:
        return get_main_rank_logger(__name__, self.distributed.is_main)

    @property
    def _loaded_state(self) -> _LoadedState:
        assert self._state, "load() must be called first"
        return self._state

    @property
    def _runner_selection(self) -> RunnerSelection:
        assert self._loaded_state.runner_selection
        return self._loaded_state.runner_selection

    def _build_engine(self, state: _LoadedState) -> GenerationEngine:
        config, weight_bytes = self._config, state.weight_bytes
        free_bytes = get_kv_cache_budget(
            weight_bytes, self.distributed.device, state.ranks_per_device, config.max_memory
        )
        runner = self._runner_selection.runner
        return GenerationEngine(runner, weight_bytes, free_bytes, config.speculative_tokens)

    def _get_checkpoint(self) -> Checkpoint:
        if self._checkpoint is None:
            self._checkpoint = self.distributed.run_on_all_ranks(self._find_checkpoint)
        return self._checkpoint

    def _hash_weights(self, checkpoint: Checkpoint) -> str:
        if checkpoint.is_sharded:
            return compute_fingerprint(
                self.distributed.run_and_all_gather(checkpoint.compute_fingerprint)
            )
        return self.distributed.run_on_all_ranks(checkpoint.compute_fingerprint)

    def _get_dtype(self, checkpoint: Checkpoint) -> torch.dtype:
        requested_dtype = "float32" if self._needs_float32 else self._config.dtype
        return choose_dtype(requested_dtype, checkpoint.dtype, self.distributed.device)

    def _resolve_dtype(self, checkpoint: Checkpoint, fingerprint: str | None) -> None:
        """Under --dtype auto, switch to float32 if half precision changes the scores."""
        dtype = self._get_dtype(checkpoint)
        if self._config.dtype != "auto" or checkpoint.quantization or dtype == torch.float32:
            return
        error = self._measure_rounding_error(checkpoint, fingerprint)
        if error > MAX_ROUNDING_ERROR:
            self._logger.warning(
                "Using float32, since %(dtype)s moves this model's log-probabilities by "
                "%(error).2g nats a token. --dtype %(dtype)s overrides this.",
                {"dtype": format_dtype(dtype), "error": error},
            )
            self._needs_float32 = True
            self.close()
            gc.collect()  # reference cycles may hold the model

    def _measure_rounding_error(self, checkpoint: Checkpoint, fingerprint: str | None) -> float:
        distributed, device = self.distributed, self.distributed.device
        dtype = str(self._get_dtype(checkpoint))
        cache_key = [fingerprint, checkpoint.tokenizer.fingerprint, dtype, device.type]
        error = distributed.run_on_main_and_broadcast(
            lambda: read_cached_rounding_error(cache_key) if fingerprint else None
        )
        if error is None:
            probe = partial(probe_rounding_error, checkpoint, self._load_weights().model, device)
            error = max(distributed.run_and_all_gather(probe))
            if fingerprint and distributed.is_main:
                write_cached_rounding_error(cache_key, error)
        return error

    def _load_weights(self) -> _LoadedState:
        if self._state:
            return self._state
        distributed, checkpoint = self.distributed, self._get_checkpoint()
        device = distributed.device
        device_id = (socket.gethostname(), get_gpu_uuid(device))
        ranks_per_device = distributed.run_and_all_gather(lambda: device_id).count(device_id)
        operators = distributed.run_on_all_ranks(
            partial(select_operators, device, self._get_dtype(checkpoint), self._config.kernels)
        )
        # A step of its own, so that every rank measures before any allocates.
        budget = distributed.run_on_all_ranks(partial(self._measure_memory, ranks_per_device))
        model, weight_bytes = distributed.run_on_all_ranks(
            partial(self._load_with_kernel_warmup, checkpoint, operators.preferred, budget)
        )
        self._exit_stack.enter_context(use_evaluation_mode(model.module))
        self._set_up_offloading(model)
        self._state = _LoadedState(model, weight_bytes, operators, ranks_per_device)
        return self._state

    def _measure_memory(self, ranks_per_device: int) -> MemoryBudget:
        device = self.distributed.device
        host_bytes = get_free_host_bytes() // get_local_world_size()
        device_bytes = get_free_device_bytes(device) // ranks_per_device
        return MemoryBudget({device: device_bytes}, host_bytes, self._config.max_memory)

    def _load_with_kernel_warmup(
        self, checkpoint: Checkpoint, ops: Operators, budget: MemoryBudget
    ) -> PlacedModel:
        device, dtype = self.distributed.device, self._get_dtype(checkpoint)

        def run_on_device(warm_up: Callable[[], object]) -> None:
            with torch.cuda.device(device):  # a new thread starts on GPU 0
                warm_up()

        # Errors of the warm-ups are ignored here: validation meets them again, and reports them.
        with ThreadPoolExecutor(max_workers=8) as executor:
            if checkpoint.dimensions and device.type == "cuda":
                for warm_up in ops.build_warmup_tasks(checkpoint.dimensions):
                    executor.submit(run_on_device, warm_up)
            if loaded := try_load_resident(checkpoint, dtype, budget):
                return loaded
        # With offloading, generation would fetch every layer for each token.
        may_use_other_gpus = self._hints.needs_generation and ":" not in self._config.device
        other_gpus = {
            gpu: get_free_device_bytes(gpu)
            for gpu in get_unassigned_gpus(device)
            if may_use_other_gpus
        }
        return load_dispatched_or_offloaded(
            checkpoint, dtype, replace(budget, device_bytes=budget.device_bytes | other_gpus)
        )

    def _set_up_offloading(self, model: LoadedModel) -> None:
        distributed, offloader = self.distributed, model.offloader
        if offloader:
            self._exit_stack.callback(offloader.close)
        if isinstance(offloader, CollectiveLayerOffloader):
            offloader.all_reduce_any = distributed.all_reduce_any
            self._exit_stack.callback(
                setattr, distributed, "on_local_step_end", distributed.on_local_step_end
            )
            distributed.on_local_step_end = offloader.serve_other_ranks
        elif any(distributed.run_and_all_gather(lambda: offloader is not None)):
            self._logger.warning(
                "The weights do not fit on the device, so its layers are offloaded.%s",
                " Each new token fetches them all, which is slow." * self._hints.needs_generation,
            )

    def _select_runner(self, state: _LoadedState) -> RunnerSelection:
        distributed, model = self.distributed, state.model

        def find_first_failure(check: Callable[[], str | None]) -> str | None:
            return next(filter(None, distributed.run_and_all_gather(check)), None)

        selection = select_runner(model, state.operators, self._may_generate, find_first_failure)
        runner = selection.runner
        if not runner.uses_prefix_tree:  # a model that matches a tree runner is causal
            distributed.run_on_all_ranks(partial(self._validate_causality, model, runner.ops))
        self._log_selection(selection)
        if model.offloader:
            model.offloader.fetched_bytes = 0
        token_count = self._hints.token_count or 0
        is_worth_packing = self._may_generate or token_count > MIN_TOKENS_FOR_PACKING
        # Every rank takes this step, even if its hints differ.
        packed_runner = distributed.run_on_all_ranks(
            lambda: (
                runner.pack_weights_in_place() if is_worth_packing and not self._is_live else runner
            )
        )
        return selection._replace(runner=packed_runner)

    def _log_selection(self, selection: RunnerSelection) -> None:
        name, runner, fallback_reasons, triton_failure = selection
        if triton_failure:
            self._logger.warning("The Triton kernels failed validation: %s.", triton_failure)
        activity = "Generating" if self._hints.needs_generation else "Scoring"
        kernels = f", with {runner.ops.kernel_library} kernels" * runner.uses_prefix_tree
        reasons = f": {'; '.join(fallback_reasons.values())}" * bool(fallback_reasons)
        self._logger.info("%s on the %s path%s%s.", activity, name, kernels, reasons)

    def _validate_causality(self, model: LoadedModel, ops: Operators) -> None:
        checkpoint = self._get_checkpoint()
        with wrap_mixed_dtype_errors(model.module):  # this is the model's first forward pass
            is_bidirectional = attends_to_future_tokens(model, ops, bool(checkpoint.quantization))
        if is_bidirectional:
            raise EvaluationError(
                f"{checkpoint.name} is not a causal language model: its predictions change "
                "with later tokens, so it would read the answers that it is scored on."
            )
